//! The seam between the transports and all that is above them.
//!
//! A queue state is the posting end of one queue and an [`Endpoint`] its far end. Neither blocks: a step that cannot go
//! on returns `None`, and the caller waits in the [reactor](crate::reactor).

pub(crate) mod shm;
pub(crate) mod stream;
pub(crate) mod verbs;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::protocol::queue::Flush;

use crate::error::Error;
use crate::memory::{BorrowedBuffer, Extent, Span, SpanMut};
use crate::reactor::Token;
use crate::registry::{Atomic, Entry, Meta};

/// The most credit that a channel's reader returns at once.
pub(crate) const MAX_CREDIT: u64 = 256;

/// A peer's segment, and how to reach it.
pub(crate) struct Target {
    pub id: u64,
    /// The session through which it was looked up.
    pub session: Token,
    pub name: Arc<str>,
    pub meta: Meta,
    /// Where it lies in its owner's address space.
    pub address: u64,
    pub remote_key: u32,
    pub first_counter: u32,
    pub atomics: Atomics,
    /// Our own mapping of it, over shm.
    pub shared: Option<Extent>,
    pub revoked: AtomicBool,
    /// `session` while it may be written, else zero: three of a write's checks in one word.
    pub writer: AtomicU64,
}

impl Target {
    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Relaxed)
    }

    pub fn revoke(&self) {
        self.writer.store(0, SeqCst);
        self.revoked.store(true, SeqCst);
    }

    /// Whether `session` may write `len` bytes to it now. A read-only segment takes a notification alone.
    #[inline(always)]
    pub fn takes_write(&self, session: Token, len: usize) -> bool {
        self.writer.load(Relaxed) == session || len == 0 && self.session == session && !self.is_revoked()
    }
}

/// What does a segment's atomics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Atomics {
    Cpu,
    /// The owner's device through which this peer reaches it.
    SameNic,
    OtherNic,
}

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    /// A notification alone is an empty write.
    Write {
        from: Span<'a>,
        notify: Option<u32>,
    },
    Read {
        into: SpanMut<'a>,
    },
    Atomic(Atomic),
}

impl Action<'_> {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Write { from, .. } => from.len(),
            Self::Read { into } => into.len(),
            Self::Atomic(_) => 8,
        }
    }
}

/// One operation, checked against its target, and how far it has got.
pub(crate) struct Operation<'a> {
    pub action: Action<'a>,
    /// The pool entry that the local bytes lie in. Without one they are the caller's again when the call returns.
    pub entry: Option<&'a Entry>,
    pub target: &'a Target,
    pub offset: usize,
    pub local_key: u32,
    pub loan: Option<&'a BorrowedBuffer>,
    /// Some part has been handed to a transport, so giving up now leaves the queue in an unknown state.
    pub accepted: bool,
    /// Bytes handed over so far.
    pub done: usize,
    /// All is handed over, and the call may return once this completes.
    pub awaits: Option<CompletionPoint>,
    pub flush: Flush,
}

impl<'a> Operation<'a> {
    pub fn new(action: Action<'a>, entry: Option<&'a Entry>, target: &'a Target, offset: usize) -> Self {
        let flush = Flush::default();
        Self { action, entry, target, offset, local_key: 0, loan: None, accepted: false, done: 0, awaits: None, flush }
    }

    pub fn len(&self) -> usize {
        self.action.len()
    }
}

/// A point in a link's history.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CompletionPoint {
    Done,
    /// A work request's number.
    Verbs(u64),
    /// A position in a stream's output.
    Sent(u64),
    /// The number of a stream's reply.
    Answered(u64),
    /// The old value that an atomic found.
    Value(u64),
}

pub(crate) enum Fault {
    /// The path to the peer has failed, for this reason.
    Broken(String),
    Refused(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// For a path that no session depends on yet.
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Broken(reason) => Self::Unavailable(reason),
            Fault::Refused(error) => error,
        }
    }
}

/// The outcome of a step that does not block: `None` asks for another try.
pub(crate) type Step<T> = Result<Option<T>, Fault>;

/// The far end of a peer's queue.
pub(crate) enum Endpoint {
    Verbs(Box<verbs::Poster>),
    Stream(stream::Responder),
}

impl Endpoint {
    /// Adds `amount`, from 1 to 256, to the poster's credit counter in `slot`. False means no room yet.
    pub fn send_credit(&mut self, slot: u32, amount: u64) -> bool {
        match self {
            // A failed path shows at the sender, which then ends the channel.
            Self::Verbs(poster) => poster.add_to_counter(slot, amount).map_or(true, |sent| sent.is_some()),
            Self::Stream(responder) => responder.send_credit(amount),
        }
    }
}
