//! The one error type. Each message says what was tried, with whom, why it failed and what to do.

use std::io;
use std::time::Duration;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. [`Error::kind`] sorts the variants into a few classes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields mean")]
pub enum Error {
    /// A wait reached its deadline.
    #[error("timed out after {after:.1?} waiting for {what}")]
    #[non_exhaustive]
    Timeout { what: String, after: Duration },

    /// A peer died, left, fell silent or cannot be reached.
    #[error("lost {peer}: {reason}")]
    #[non_exhaustive]
    PeerLost { peer: String, reason: String },

    /// The channel, queue or node is closed, or belongs to the process that this one was forked from.
    #[error("{0}")]
    Closed(String),

    /// [`Node::abort`](crate::Node::abort) was called.
    #[error("the node was aborted")]
    Aborted,

    /// The check given to [`interruptible`](crate::interruptible) ended a wait.
    #[error("the wait was interrupted")]
    Interrupted,

    /// The other side holds another secret, or the secret's file is unusable.
    #[error("{0}")]
    AccessDenied(String),

    /// A range does not lie inside its segment. The numbers count elements.
    #[error("the range {start}..{end} is out of bounds for {name:?}, which has {len} elements")]
    #[non_exhaustive]
    OutOfBounds { name: String, start: usize, end: usize, len: usize },

    /// The two sides of a copy differ in length.
    #[error("the lengths differ for {name:?}: the source has {from} elements and the destination has {to}")]
    #[non_exhaustive]
    LengthMismatch { name: String, from: usize, to: usize },

    /// A segment or channel holds another element type than the one asked for.
    #[error("{name:?} holds {actual}, not {requested}")]
    #[non_exhaustive]
    TypeMismatch { name: String, actual: &'static str, requested: &'static str },

    /// A tensor does not fit the segment of its name.
    #[error("{name:?} has shape {actual:?}, which does not take shape {requested:?}{}", at(.start))]
    #[non_exhaustive]
    ShapeMismatch { name: String, actual: Vec<usize>, requested: Vec<usize>, start: Vec<usize> },

    /// The two ends of a channel disagree on its capacity.
    #[error("{name:?} has a capacity of {actual} elements at its sender, not {requested}")]
    #[non_exhaustive]
    CapacityMismatch { name: String, actual: usize, requested: usize },

    /// The name is not published.
    #[error("{owner} has published no segment named {name:?}")]
    #[non_exhaustive]
    UnknownName { name: String, owner: String },

    /// The name is longer than a name may be.
    #[error("a name of {len} bytes is over the limit of {limit}; it starts with {start:?}")]
    #[non_exhaustive]
    NameTooLong { start: String, len: usize, limit: usize },

    /// The name is already published as something else.
    #[error("{name:?} is already published as {existing}, so it cannot be {requested}; release it first")]
    #[non_exhaustive]
    NameTaken { name: String, existing: String, requested: String },

    /// The segment was released after this handle was made.
    #[error("{name:?} has been released; look the name up again")]
    #[non_exhaustive]
    Released { name: String },

    /// A message is larger than its channel's capacity, or than the buffer given for it.
    #[error("a message of {len} elements does not fit a capacity of {capacity}")]
    #[non_exhaustive]
    MessageTooLarge { len: usize, capacity: usize },

    /// An address is not aligned for its element type or for an atomic.
    #[error("byte {offset} of {name:?} is not aligned to {alignment} bytes")]
    #[non_exhaustive]
    Misaligned { name: String, offset: usize, alignment: usize },

    /// The segment may not be written.
    #[error("{name:?} is read-only")]
    #[non_exhaustive]
    ReadOnly { name: String },

    /// The segment has no such notification counter.
    #[error("{name:?} has {counters} counters, so there is no counter {counter}")]
    #[non_exhaustive]
    NoSuchCounter { name: String, counter: u32, counters: u32 },

    /// The job has no such rank.
    #[error("there is no rank {rank} in a job of {size}")]
    #[non_exhaustive]
    NoSuchRank { rank: usize, size: usize },

    /// A variable, or its field in [`Config`](crate::Config), has a bad value.
    #[error("{variable}={value:?}: {reason}")]
    #[non_exhaustive]
    BadSetting { variable: String, value: String, reason: String },

    /// Any other bad argument.
    #[error("{0}")]
    InvalidArgument(String),

    /// Memory, descriptors or a stated limit ran out.
    #[error("{0}")]
    Exhausted(String),

    /// A transport, device or feature cannot be used here.
    #[error("{0}")]
    Unavailable(String),

    /// The other side speaks another protocol version, broke the protocol, or disagrees about the job.
    #[error("{0}")]
    Protocol(String),

    /// A file is damaged, cut off, or of another kind or version.
    #[error("{path}: at byte {offset}: {reason}")]
    #[non_exhaustive]
    Corrupt { path: String, offset: u64, reason: String },

    /// The handler of a tensor service returned an error or panicked. Its worker carries on.
    #[error("the handler of {worker} failed: {reason}")]
    #[non_exhaustive]
    Handler { worker: String, reason: String },

    /// A system call failed.
    #[error("{0}")]
    System(String),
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

    pub(crate) fn node_closed() -> Self {
        Self::Closed("the node is closed".into())
    }

    /// The failure of a system call made in order to `action`, with the remedy where a limit ran out.
    pub(crate) fn os(action: impl std::fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS) => {
                let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
                Self::Exhausted(format!(
                    "cannot {action}: out of file descriptors, of which the limit is {limit}. Raise it with `ulimit -n`."
                ))
            }
            Some(libc::ENOMEM | libc::ENOSPC | libc::ENOBUFS) => {
                Self::Exhausted(format!("cannot {action}: out of memory ({cause})"))
            }
            _ => Self::System(format!("cannot {action}: {cause}")),
        }
    }
}

/// A byte count as people read it: `512 MiB`, `1.5 KiB`, `8 B`.
pub(crate) fn bytes(count: u64) -> String {
    let step = (count.max(1).ilog2() / 10).min(4);
    let value = count as f64 / f64::from(1024u32).powi(step as i32);
    format!("{} {}", (value * 10.0).round() / 10.0, ["B", "KiB", "MiB", "GiB", "TiB"][step as usize])
}
