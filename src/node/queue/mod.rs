//! An ordered stream of one-sided operations to one peer.

mod async_handle;
mod blocks;
mod futures;
mod handle;
mod lists;
mod spare;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use async_handle::{Far, HasQueue, Near, owned};
pub use blocks::BlockIndex;
pub(super) use handle::{ClosesOnDrop, QueueHandle};
pub(super) use spare::SpareQueue;

use super::local::Range;
use super::steps::Steps;
use super::{Destination, Life, PeerHandle, RemoteSegment, RemoteSlice, Source};
use crate::control::{Session, open_queue};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::protocol::Completion;
use crate::registry::{Atomic, Element};
use crate::sys::task::block_on;
use crate::transport::{Action, Target};

/// A posted operation. When it is [done](Queue::wait), its source may be reused, or the data read has arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    completion: Completion,
    queue: u32,
}

/// An ordered stream of one-sided operations to one [`Peer`](crate::Peer), with one poster.
///
/// - A notification or atomic takes effect after all earlier operations of its queue, and a read sees its earlier
///   writes. Nothing else is ordered: writes that overlap need a [`flush`](Self::flush) between them.
/// - What is posted makes progress with no further call. A full queue waits for room.
/// - A bad argument moves no byte and leaves the queue usable, as does a time-out before an operation was accepted.
/// - A write from a segment, or a read into one, belongs to the queue once it is accepted. Its post returns then, and
///   the queue finishes it. So inside [`within`](crate::within) a limit of zero gives a post that waits for nobody.
/// - A time-out in the middle of an atomic, or of an operation on plain memory, fails the queue for good. What was
///   posted before still lands.
/// - An operation on local GPU memory comes after the work that is queued on the [caller's stream](crate::on_stream),
///   and its post does not wait for that. So does a notification or a notice, once the node has had GPU memory.
/// - Dropping a queue flushes it, for as long as the peer is taking delivery, up to the node's time-out. It does not
///   wait after [`close_in_background`](Self::close_in_background), or once an `_async` call has opened or used it.
///
/// ```
/// # let node = farwrite::Node::listen("127.0.0.1:0")?;
/// # let peer = node.connect(node.address())?;
/// # let inbox = node.pool().alloc::<f32>("inbox", 8)?;
/// let source = node.pool().adopt("source", vec![0.5f32; 4])?;
/// let target = peer.segment::<f32>("inbox")?;
/// let mut queue = peer.queue()?;
/// queue.batch(|queue| {
///     queue.write(&source, target.slice(..4))?;
///     queue.write_notify(&[1.0, 2.0], target.slice(6..), 0)
/// })?;
/// let mut tail = [0.0; 2];
/// queue.read(target.slice(6..), &mut tail)?;
/// assert_eq!(tail, [1.0, 2.0]);
/// # Ok::<(), farwrite::Error>(())
/// ```
pub struct Queue {
    handle: ClosesOnDrop,
    serial: u32,
    /// Declared last, so that the queue is flushed before its node may close.
    _life: Arc<Life>,
}

impl Queue {
    pub(super) async fn new(peer: &PeerHandle) -> Result<Self> {
        static NEXT_SERIAL: AtomicU32 = AtomicU32::new(0);
        let handle = ClosesOnDrop(QueueHandle::new(&peer.state, open_queue(&peer.state).await?));
        let serial = NEXT_SERIAL.fetch_add(1, Relaxed);
        Ok(Self { handle, serial, _life: peer.life.clone() })
    }

    /// Its calls as futures.
    pub(crate) fn steps(&mut self) -> Steps<&mut Self> {
        Steps { session: self.handle.session.clone(), holder: self }
    }

    /// As [`steps`](Self::steps), for a future that the program is given.
    pub(super) fn in_task(&mut self) -> Steps<&mut Self> {
        self.handle.is_async = true;
        self.steps()
    }

    /// Copies `source` to `destination`, which must be as long.
    #[inline(always)]
    pub fn write<'a, 'r, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        destination: impl Into<RemoteSlice<'r, T>>,
    ) -> Result<Ticket> {
        self.post_write(source, destination.into(), None)
    }

    /// As [`write`](Self::write), and then adds one to counter `id` of the destination's segment.
    #[inline(always)]
    pub fn write_notify<'a, 'r, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        destination: impl Into<RemoteSlice<'r, T>>,
        id: u32,
    ) -> Result<Ticket> {
        self.post_write(source, destination.into(), Some(id))
    }

    #[inline(always)]
    fn post_write<'a, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        destination: RemoteSlice<'_, T>,
        notify: Option<u32>,
    ) -> Result<Ticket> {
        match self.write_now(source, destination, notify) {
            Some(completion) => Ok(Ticket { completion, queue: self.serial }),
            None => {
                // Made anew from its parts, or the compiler would keep the source in memory on the fast path too.
                let source = source.rebuilt();
                let Range { start, end, limit } = destination.range;
                self.write_slowly(source, destination.target, start, end, limit, notify)
            }
        }
    }

    /// Gives `None` for anything that is wrong or would wait, with nothing done.
    #[inline(always)]
    fn write_now<'a, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        to: RemoteSlice<'_, T>,
        notify: Option<u32>,
    ) -> Option<Completion> {
        let (from, target) = (source.readable_now()?, to.target);
        let (offset, len) = to.range.within::<T>(target.meta.bytes)?;
        // The queue checks the target's session and access, but lets a notification alone reach a read-only one.
        let is_refused = len == 0 && target.meta.read_only || notify.is_some_and(|id| id >= target.meta.counters);
        if len != from.span.len() || is_refused {
            return None;
        }
        self.handle.post_now(Action::Write { from: from.span, notify }, from.entry, target, offset)
    }

    #[cold]
    #[inline(never)]
    fn write_slowly<'a, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        target: &Target,
        start: usize,
        end: usize,
        limit: usize,
        notify: Option<u32>,
    ) -> Result<Ticket> {
        let destination = RemoteSlice::<T>::new(target, Range { start, end, limit });
        let from = source.readable()?;
        let offset = destination.offset(from.span.len(), true)?;
        check_write(&self.handle.session, target, notify)?;
        let completion =
            self.handle.post_slowly(Action::Write { from: from.span, notify }, from.entry, target, offset)?;
        Ok(Ticket { completion, queue: self.serial })
    }

    /// Adds one to counter `id` of `segment`, after all earlier operations of this queue.
    #[inline]
    pub fn notify<T: Element>(&mut self, segment: &RemoteSegment<T>, id: u32) -> Result<Ticket> {
        let target = &*segment.target;
        check_target(&self.handle.session, target, false)?;
        target.meta.check_counter(&target.name, id)?;
        self.handle.follow_caller()?;
        Ok(Ticket {
            completion: self.handle.post(Action::Write { from: Span::EMPTY, notify: Some(id) }, None, target, 0)?,
            queue: self.serial,
        })
    }

    /// Copies `source` to `destination`, which must be as long. Unless that is a segment, this waits for the data,
    /// even in a batch. [`read_many`](Self::read_many) fills many slices in one round trip.
    #[inline]
    pub fn read<'a, 'r, T: Element>(
        &mut self,
        source: impl Into<RemoteSlice<'r, T>>,
        destination: impl Destination<'a, T>,
    ) -> Result<Ticket> {
        let (source, into) = (source.into(), destination.writable()?);
        let offset = source.offset(into.span.len(), false)?;
        check_target(&self.handle.session, source.target, false)?;
        let completion = self.handle.post(Action::Read { into: into.span }, into.entry, source.target, offset)?;
        Ok(Ticket { completion, queue: self.serial })
    }

    /// Adds `amount` to a 64-bit word, wrapping, and returns its old value.
    ///
    /// The word is element `index` of a segment of `u64` or `i64`, or starts at byte `index` of one seen as bytes.
    pub fn fetch_add<T: Element>(&mut self, segment: &RemoteSegment<T>, index: usize, amount: u64) -> Result<u64> {
        self.atomic(&segment.target, index, size_of::<T>(), Atomic::FetchAdd(amount))
    }

    /// Stores `new` in a word if it holds `expected`, and returns its old value. See [`fetch_add`](Self::fetch_add).
    pub fn compare_swap<T: Element>(
        &mut self,
        segment: &RemoteSegment<T>,
        index: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.atomic(&segment.target, index, size_of::<T>(), Atomic::CompareSwap { expected, new })
    }

    fn atomic(&mut self, target: &Target, index: usize, size: usize, atomic: Atomic) -> Result<u64> {
        let offset = check_atomic(&self.handle.session, target, index, size)?;
        match self.handle.post(Action::Atomic(atomic), None, target, offset)? {
            Completion::Value(old) => Ok(old),
            _ => unreachable!("an atomic ends with its value"),
        }
    }

    /// Sends the peer's node up to 64 KiB, which it can [read](crate::Node::read_notice) once all earlier operations of
    /// this queue have taken effect. Like a write, it returns when it is accepted, and a flush covers it.
    ///
    /// It waits while the notices that the peer has not read, from all of this node's queues, fill 1 MiB. Each counts
    /// as at least 256 bytes.
    pub fn send_notice(&mut self, data: &[u8]) -> Result<()> {
        block_on(self.steps().post_notice(data))
    }

    /// Runs `body` and hands all that it posts to the transport together: one doorbell, or one system call.
    ///
    /// A batch is no transaction. What was posted before an error stays posted.
    #[inline]
    pub fn batch<R>(&mut self, body: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        struct Restore<'a>(&'a mut Queue, bool);
        impl Drop for Restore<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.handle.set_holding(self.1);
            }
        }
        let was_holding = self.handle.set_holding(true);
        body(Restore(self, was_holding).0)
    }

    /// Waits until the source of that operation may be reused, or the data that it reads has arrived.
    #[inline(always)]
    pub fn wait(&mut self, ticket: Ticket) -> Result<()> {
        match self.completion(ticket)? {
            Completion::Done => Ok(()),
            completion => self.wait_for(completion),
        }
    }

    #[inline(never)]
    fn wait_for(&mut self, completion: Completion) -> Result<()> {
        self.handle.until(&|| "an operation".into(), |state| state.poll(completion))
    }

    /// As [`wait`](Self::wait), without waiting.
    pub fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        let completion = self.completion(ticket)?;
        self.handle.poll(|state| state.poll(completion)).map(|done| done.is_some())
    }

    #[inline(always)]
    fn completion(&self, ticket: Ticket) -> Result<Completion> {
        if ticket.queue == self.serial {
            Ok(ticket.completion)
        } else {
            Err(Error::InvalidArgument("the ticket is another queue's".into()))
        }
    }

    /// Waits until everything posted is visible at the target, and every read has arrived.
    pub fn flush(&mut self) -> Result<()> {
        self.handle.flush()
    }

    /// Starts a [`flush`](Self::flush), or goes on with one, and says whether it is complete.
    ///
    /// True covers all that was posted before this very call, so a caller that posts between tries may never see it.
    pub fn try_flush(&mut self) -> Result<bool> {
        self.handle.check_whole()?;
        let step = self.handle.flush_step();
        self.handle.poll(step).map(|done| done.is_some())
    }

    /// Drops it without waiting for the peer. What was posted is still delivered, and a close of the node waits for
    /// that.
    pub fn close_in_background(mut self) {
        self.handle.close_in_background();
    }

    /// Registers the segment of `part`, as its first operation would.
    pub(crate) fn prepare(&mut self, part: super::Slice<'_, u8>) -> Result<()> {
        self.handle.check_usable()?;
        self.handle.prepare(part.entry).map(drop)
    }

    /// Gives up what is under way. No read lands after this.
    pub(crate) fn stop(mut self) {
        self.handle.stop(crate::control::queue_closed(), crate::control::message::Closing::Failed);
    }
}

impl HasQueue for Queue {
    fn queue(&mut self) -> &mut QueueHandle {
        &mut self.handle
    }
}

#[inline(always)]
fn check_target(session: &Session, target: &Target, writes: bool) -> Result<()> {
    let may_use = target.session == session.token && !(writes && target.meta.read_only);
    if may_use { Ok(()) } else { Err(refuse(session, target)) }
}

#[cold]
fn refuse(session: &Session, target: &Target) -> Error {
    if target.session == session.token {
        return Error::ReadOnly { name: target.name.to_string() };
    }
    let (name, peer) = (&target.name, session.name());
    Error::InvalidArgument(format!(
        "{name:?} was not looked up on this queue's connection to {peer}, but at another peer or on another connection"
    ))
}

fn check_write(session: &Session, target: &Target, notify: Option<u32>) -> Result<()> {
    check_target(session, target, true)?;
    notify.map_or(Ok(()), |id| target.meta.check_counter(&target.name, id))
}

/// Gives the offset of the word at element `index`, for elements of `size` bytes.
fn check_atomic(session: &Session, target: &Target, index: usize, size: usize) -> Result<usize> {
    let offset = target.meta.check_word(&target.name, target.keys.address as usize, index, size)?;
    check_target(session, target, true).map(|()| offset)
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue(to process {})", self.handle.session.identity.pid)
    }
}
