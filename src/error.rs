//! The one error type. Each message says what was tried, with whom, why it failed and what to do.

use std::sync::LazyLock;
use std::time::Duration;
use std::{fmt, io};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. [`Error::kind`] sorts the variants into a few classes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages in `Display` show what the fields mean")]
pub enum Error {
    /// A wait reached its deadline.
    #[non_exhaustive]
    Timeout { what: String, after: Duration },

    /// A peer died, left, fell silent or cannot be reached. `peer_id` is its [`id`](crate::Peer::id), unless it was
    /// never learnt, and `rank` is its rank if it is in a job.
    ///
    /// This is no fence: a peer that maps our memory, and was only stopped, may write when it resumes. The fences are
    /// [`Release::wait`](crate::Release::wait) and [`Peer::close`](crate::Peer::close).
    #[non_exhaustive]
    PeerLost { peer: String, reason: String, peer_id: Option<u64>, rank: Option<usize> },

    /// The channel, queue or node is closed, or belongs to the process that this one was forked from.
    Closed(String),

    /// [`Node::abort`](crate::Node::abort) was called.
    Aborted,

    /// The check given to [`interruptible`](crate::interruptible) ended a wait.
    Interrupted,

    /// The other side holds another secret, or the secret's file is unusable.
    AccessDenied(String),

    /// A range does not lie inside its segment. The numbers count elements.
    #[non_exhaustive]
    OutOfBounds { name: String, start: usize, end: usize, len: usize },

    /// The two sides of a copy differ in length.
    #[non_exhaustive]
    LengthMismatch { name: String, from: usize, to: usize },

    /// A segment or channel holds another element type than the one asked for.
    #[non_exhaustive]
    TypeMismatch { name: String, actual: &'static str, requested: &'static str },

    /// A tensor does not fit the segment of its name.
    #[non_exhaustive]
    ShapeMismatch { name: String, actual: Vec<usize>, requested: Vec<usize>, start: Vec<usize> },

    /// The two ends of a channel disagree on its capacity.
    #[non_exhaustive]
    CapacityMismatch { name: String, actual: usize, requested: usize },

    /// The name is not published.
    #[non_exhaustive]
    UnknownName { name: String, owner: String },

    /// The name is longer than a name may be.
    #[non_exhaustive]
    NameTooLong { start: String, len: usize, limit: usize },

    /// The name is already published as something else.
    #[non_exhaustive]
    NameTaken { name: String, existing: String, requested: String },

    /// The segment was released after this handle was made.
    #[non_exhaustive]
    Released { name: String },

    /// A message is larger than its channel's capacity, or than the buffer given for it.
    #[non_exhaustive]
    MessageTooLarge { len: usize, capacity: usize },

    /// An address is not aligned for its element type or for an atomic.
    #[non_exhaustive]
    Misaligned { name: String, offset: usize, alignment: usize },

    /// The segment may not be written.
    #[non_exhaustive]
    ReadOnly { name: String },

    /// The segment has no such notification counter.
    #[non_exhaustive]
    NoSuchCounter { name: String, counter: u32, counters: u32 },

    /// The job has no such rank.
    #[non_exhaustive]
    NoSuchRank { rank: usize, size: usize },

    /// A variable, or its field in [`Config`](crate::Config), has a bad value.
    #[non_exhaustive]
    BadSetting { variable: String, value: String, reason: String },

    /// Any other bad argument.
    InvalidArgument(String),

    /// Memory, descriptors or a stated limit ran out.
    Exhausted(String),

    /// A transport, device or feature cannot be used here.
    Unavailable(String),

    /// The other side speaks another protocol version, broke the protocol, or disagrees about the job.
    Protocol(String),

    /// A file is damaged, cut off, or of another kind or version.
    #[non_exhaustive]
    Corrupt { path: String, offset: u64, reason: String },

    /// The handler of a tensor service returned an error or panicked. Its worker carries on.
    #[non_exhaustive]
    Handler { worker: String, reason: String },

    /// A system call failed. The message names it, and [`source`](std::error::Error::source) gives its error.
    System(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout { what, after } => write!(f, "timed out after {after:.1?} waiting for {what}"),
            Self::PeerLost { peer, reason, .. } => write!(f, "lost {peer}: {reason}"),
            Self::Aborted => write!(f, "the node was aborted"),
            Self::Interrupted => write!(f, "the wait was interrupted"),
            Self::OutOfBounds { name, start, end, len } => {
                write!(f, "the range {start}..{end} is out of bounds for {name:?}, which has {len} elements")
            }
            Self::LengthMismatch { name, from, to } => write!(
                f,
                "the lengths differ for {name:?}: the source has {from} elements and the destination has {to}"
            ),
            Self::TypeMismatch { name, actual, requested } => write!(f, "{name:?} holds {actual}, not {requested}"),
            Self::ShapeMismatch { name, actual, requested, start } => {
                write!(f, "{name:?} has shape {actual:?}, which does not take shape {requested:?}{}", at(start))
            }
            Self::CapacityMismatch { name, actual, requested } => {
                write!(f, "{name:?} has a capacity of {actual} elements at its sender, not {requested}")
            }
            Self::UnknownName { name, owner } => write!(f, "{owner} has published no segment named {name:?}"),
            Self::NameTooLong { start, len, limit } => {
                write!(f, "a name of {len} bytes is over the limit of {limit}; it starts with {start:?}")
            }
            Self::NameTaken { name, existing, requested } => {
                write!(f, "{name:?} is already published as {existing}, so it cannot be {requested}; release it first")
            }
            Self::Released { name } => write!(f, "{name:?} has been released; look the name up again"),
            Self::MessageTooLarge { len, capacity } => {
                write!(f, "a message of {len} elements does not fit a capacity of {capacity}")
            }
            Self::Misaligned { name, offset, alignment } => {
                write!(f, "byte {offset} of {name:?} is not aligned to {alignment} bytes")
            }
            Self::ReadOnly { name } => write!(f, "{name:?} is read-only"),
            Self::NoSuchCounter { name, counter, counters } => {
                write!(f, "{name:?} has {counters} counters, so there is no counter {counter}")
            }
            Self::NoSuchRank { rank, size } => write!(f, "there is no rank {rank} in a job of {size}"),
            Self::BadSetting { variable, value, reason } => write!(f, "{variable}={value:?}: {reason}"),
            Self::Corrupt { path, offset, reason } => write!(f, "{path}: at byte {offset}: {reason}"),
            Self::Handler { worker, reason } => write!(f, "the handler of {worker} failed: {reason}"),
            Self::Closed(message)
            | Self::AccessDenied(message)
            | Self::InvalidArgument(message)
            | Self::Exhausted(message)
            | Self::Unavailable(message)
            | Self::Protocol(message)
            | Self::System(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for Error {
    /// The [`io::Error`] of the system call that failed, if one did.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        static CAUSES: LazyLock<Vec<io::Error>> =
            LazyLock::new(|| (0..=libc::EHWPOISON).map(io::Error::from_raw_os_error).collect());
        Some(CAUSES.get(self.errno()? as usize)?)
    }
}

fn at(start: &[usize]) -> String {
    if start.is_empty() { String::new() } else { format!(" starting at {start:?}") }
}

/// The class of an [`Error`]. The C status codes and the Python exceptions follow it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A wait reached its deadline.
    Timeout,
    /// A peer is gone.
    PeerLost,
    /// A channel, queue or node is closed or aborted.
    Closed,
    /// A wait was interrupted.
    Interrupted,
    /// The secrets differ.
    AccessDenied,
    /// Bad input. No byte moved.
    InvalidArgument,
    /// A resource or limit ran out.
    Exhausted,
    /// A transport or device cannot be used.
    Unavailable,
    /// The other side disagrees or misbehaves.
    Protocol,
    /// A system call failed.
    System,
    /// A file is damaged, or of another kind or version.
    Corrupt,
    /// A tensor service's handler failed.
    Handler,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Timeout { .. } => ErrorKind::Timeout,
            Self::PeerLost { .. } => ErrorKind::PeerLost,
            Self::Closed(_) | Self::Aborted => ErrorKind::Closed,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::AccessDenied(_) => ErrorKind::AccessDenied,
            Self::Exhausted(_) => ErrorKind::Exhausted,
            Self::Unavailable(_) => ErrorKind::Unavailable,
            Self::Protocol(_) => ErrorKind::Protocol,
            Self::System(_) => ErrorKind::System,
            Self::Corrupt { .. } => ErrorKind::Corrupt,
            Self::Handler { .. } => ErrorKind::Handler,
            _ => ErrorKind::InvalidArgument,
        }
    }

    /// The [`id`](crate::Peer::id) of the peer that was lost, if this is a loss and the id is known.
    pub fn peer_id(&self) -> Option<u64> {
        if let Self::PeerLost { peer_id, .. } = self { *peer_id } else { None }
    }

    /// The rank that was lost, if this is the loss of a job's rank.
    pub fn rank(&self) -> Option<usize> {
        if let Self::PeerLost { rank, .. } = self { *rank } else { None }
    }

    /// The number of a failed system call's error. These variants hold only text, so it is kept there, in the words
    /// with which an [`io::Error`] ends.
    pub(crate) fn errno(&self) -> Option<i32> {
        let (Self::System(message) | Self::Exhausted(message)) = self else { return None };
        let (_, rest) = message.rsplit_once("(os error ")?;
        rest.split_once(')')?.0.parse().ok()
    }

    /// A loss with its reason reworded, or any other error as it is.
    #[cfg(feature = "train")]
    pub(crate) fn map_reason(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        if let Self::PeerLost { reason, .. } = &mut self {
            *reason = reword(reason);
        }
        self
    }

    pub(crate) fn node_closed() -> Self {
        Self::Closed("the node is closed".into())
    }

    pub(crate) fn out_of_memory(count: usize) -> Self {
        Self::Exhausted(format!("cannot allocate {}: out of memory", bytes(count as u64)))
    }

    /// The failure of the system call `call`, made in order to `action`, with the remedy where a limit ran out.
    pub(crate) fn os(action: impl fmt::Display, call: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS) => {
                let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
                Self::Exhausted(format!(
                    "cannot {action}: out of file descriptors, of which the limit is {limit} ({call}: {cause}). \
                     Raise it with `ulimit -n`."
                ))
            }
            Some(libc::ENOMEM | libc::ENOSPC | libc::ENOBUFS) => {
                Self::Exhausted(format!("cannot {action}: out of memory ({call}: {cause})"))
            }
            _ => Self::System(format!("cannot {action}: {call}: {cause}")),
        }
    }
}

/// A byte count as people read it: `512 MiB`, `1.5 KiB`, `8 B`.
pub(crate) fn bytes(count: u64) -> String {
    let step = (count.max(1).ilog2() / 10).min(4);
    let value = count as f64 / f64::from(1024u32).powi(step as i32);
    format!("{} {}", (value * 10.0).round() / 10.0, ["B", "KiB", "MiB", "GiB", "TiB"][step as usize])
}
