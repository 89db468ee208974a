//! The posting end of one queue: which path an operation takes, and the order between paths.
//!
//! A link has a direct path (shm or verbs) or none, and a stream for all that the owner must do on our behalf: every
//! operation over TCP, memory that shm cannot map, and atomics that are not ours to do.

use std::sync::Arc;

use crate::error::Error;
use crate::memory::Span;
use crate::reactor::Token;
use crate::registry::Entry;
use crate::transport::{Action, Atomics, CompletionPoint, Fault, Operation, Step, Target, shm, stream, verbs};

/// What this node has done towards one peer, over all its queues and channels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Writes, notifications, reads, atomics and messages that were accepted.
    pub operations: u64,
    /// The payload of those operations.
    pub bytes: u64,
    /// Times that a post had to wait for room or for credit.
    pub stalls: u64,
    /// Operations that timed out or failed. Bad arguments are not counted.
    pub errors: u64,
}

impl Stats {
    pub(crate) fn add(&mut self, other: Self) {
        self.operations += other.operations;
        self.bytes += other.bytes;
        self.stalls += other.stalls;
        self.errors += other.errors;
    }
}

#[expect(clippy::large_enum_variant, reason = "a box would cost every post a load")]
#[derive(Default)]
#[repr(u8)]
pub(crate) enum Direct {
    #[default]
    None,
    Shm(shm::Poster),
    Verbs(verbs::Poster),
}

/// How far a flush has got.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Flush {
    operations: Option<u64>,
    /// How many work requests had been posted at its first step.
    requests: Option<u64>,
    verbs: Option<CompletionPoint>,
    stream: Option<CompletionPoint>,
}

#[derive(Default)]
pub(crate) struct QueueState {
    session: Token,
    direct: Direct,
    stream: Option<stream::Poster>,
    /// Unnamed memory that operations in flight may use. Declared after the paths, so that it outlives them.
    kept: Vec<Arc<Entry>>,
    /// Why nothing more may be posted.
    refusal: Option<Box<Error>>,
    stopped: bool,
    mid_operation: bool,
    /// Steps that continued an operation. A visitor's flush may fall between two of them.
    later_parts: u64,
    /// The history that a flush has shown to be visible.
    flushed: u64,
    /// The history up to the last operation that took the stream.
    streamed: u64,
    holding: bool,
    pub stats: Stats,
}

impl QueueState {
    pub fn new(session: Token) -> Self {
        Self { session, ..Self::default() }
    }

    pub fn keep(&mut self, entry: Arc<Entry>) {
        self.kept.push(entry);
    }

    /// Adds paths, unless the link was stopped while they were being opened.
    pub fn attach(&mut self, direct: Option<Direct>, stream: Option<stream::Poster>) {
        if !self.stopped {
            self.direct = direct.unwrap_or_else(|| std::mem::take(&mut self.direct));
            self.stream = stream.inspect(|stream| stream.hold(self.holding));
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// A write that needs no waiting, splitting or set-up. If this gives `None`, nothing has happened.
    #[inline(always)]
    fn write_now(
        &mut self,
        from: Span<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
        notify: Option<u32>,
    ) -> Option<CompletionPoint> {
        if !target.takes_write(self.session, from.len()) {
            return None;
        }
        if let Direct::Verbs(poster) = &mut self.direct
            && notify.is_none()
            && poster.join_batch(from, target, offset)
        {
            self.count(from.len());
            return Some(CompletionPoint::Done);
        }
        if self.refusal.is_some() {
            return None;
        }
        let mark = match &mut self.direct {
            Direct::Verbs(poster) => poster.write_now(from, entry, target, offset, notify)?,
            Direct::Shm(poster) if notify.is_none() || self.streamed <= self.flushed => {
                poster.write(from, target, offset, notify)?
            }
            Direct::Shm(_) => return None,
            Direct::None => return self.stream_now(from, target, offset, notify),
        };
        self.count(from.len());
        Some(mark)
    }

    #[inline(never)]
    fn stream_now(
        &mut self,
        from: Span<'_>,
        target: &Target,
        offset: usize,
        notify: Option<u32>,
    ) -> Option<CompletionPoint> {
        self.stream.as_ref()?.write_small(from, target, offset, notify).then(|| {
            self.count(from.len());
            self.streamed = self.history();
            CompletionPoint::Done
        })
    }

    /// As [`write_now`](Self::write_now), and also a read or an atomic on memory that is mapped here.
    #[inline(always)]
    pub fn post_now(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Option<CompletionPoint> {
        if let Action::Write { from, notify } = action {
            return self.write_now(from, entry, target, offset, notify);
        }
        let Direct::Shm(poster) = &self.direct else { return None };
        if self.refusal.is_some() || target.is_revoked() || self.streamed > self.flushed {
            return None;
        }
        poster.apply(action, target, offset).inspect(|_| self.count(action.len()))
    }

    #[inline]
    pub fn count(&mut self, bytes: usize) {
        self.stats.operations += 1;
        self.stats.bytes += bytes as u64;
    }

    /// Makes the counts those of a message and its payload, after its header went with it or as a write of its own.
    pub fn discount_header(&mut self, bytes: usize, was_separate: bool) {
        self.stats.bytes -= bytes as u64;
        self.stats.operations -= u64::from(was_separate);
        self.later_parts += u64::from(was_separate);
    }

    /// Fails if a path has.
    pub fn health(&mut self) -> Step<()> {
        if let Direct::Verbs(poster) = &mut self.direct {
            poster.reap()?;
        }
        self.stream.as_ref().map_or(Ok(true), stream::Poster::has_room).map(|_| Some(()))
    }

    #[inline]
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_deref()
    }

    pub fn takes_stream(&self, operation: &Operation<'_>) -> bool {
        let target = operation.target;
        match (&self.direct, operation.action) {
            (Direct::None, _) => true,
            (Direct::Verbs(poster), Action::Atomic(_)) => target.atomics != Atomics::SameNic || !poster.has_atomics(),
            (Direct::Verbs(_), _) => false,
            (Direct::Shm(_), Action::Atomic(_)) => target.shared.is_none() || target.atomics != Atomics::Cpu,
            (Direct::Shm(_), _) => target.shared.is_none() && operation.len() > 0,
        }
    }

    pub fn lacks_stream(&self) -> bool {
        self.refusal.is_none() && self.stream.is_none()
    }

    /// Takes `operation` as far as it goes without waiting.
    pub fn step(&mut self, operation: &mut Operation<'_>) -> Step<CompletionPoint> {
        let step = self.advance(operation);
        self.mid_operation = operation.accepted && matches!(step, Ok(None));
        step
    }

    fn advance(&mut self, operation: &mut Operation<'_>) -> Step<CompletionPoint> {
        if self.stopped || self.refusal.is_some() && !operation.accepted {
            return Err(self.why_stopped());
        }
        // Checked inside the gate, so that a release either stops this step or waits for it.
        if operation.awaits.is_none() {
            operation.entry.map_or(Ok(()), Entry::check_live)?;
            if operation.target.is_revoked() {
                return Err(Error::Released { name: operation.target.name.to_string() }.into());
            }
        }
        let (was_accepted, was_done) = (operation.accepted, operation.done);
        let on_stream = self.takes_stream(operation);
        if !was_accepted && self.must_flush_before(operation, on_stream) && self.flush(&mut operation.flush)?.is_none()
        {
            return Ok(None);
        }
        let behind_stream =
            self.streamed > self.flushed && matches!(operation.action, Action::Write { notify: Some(_), .. });
        let step = match (&mut self.direct, &self.stream) {
            (_, Some(stream)) if on_stream => stream.step(operation),
            (Direct::Shm(poster), Some(stream)) if behind_stream => poster.write_then_notify_on(stream, operation),
            (Direct::Shm(poster), _) if !on_stream => poster.step(operation),
            (Direct::Verbs(poster), _) if !on_stream => poster.step(operation),
            _ => unreachable!("the caller attaches a stream first"),
        };
        if operation.accepted && !was_accepted {
            self.count(operation.len());
        } else if operation.done > was_done {
            self.later_parts += 1;
        }
        // An atomic is answered before the next post, so it leaves nothing behind.
        if operation.accepted && (on_stream || behind_stream) && !matches!(operation.action, Action::Atomic(_)) {
            self.streamed = self.history();
        }
        step
    }

    fn must_flush_before(&self, operation: &Operation<'_>, on_stream: bool) -> bool {
        match (&self.direct, operation.action) {
            // With relaxed ordering even the same queue pair's atomic could pass earlier data.
            (Direct::Verbs(poster), Action::Atomic(_)) => !poster.is_flushed(),
            // Names may overlap, so a read on one path may depend on a write on the other.
            (Direct::Shm(_), Action::Read { .. } | Action::Atomic(_)) => !on_stream && self.streamed > self.flushed,
            _ => false,
        }
    }

    /// Whether a channel message of `len` bytes and its header would be accepted now.
    pub fn has_room(&mut self, len: usize) -> Result<bool, Fault> {
        match (&mut self.direct, &self.stream) {
            (Direct::Verbs(poster), _) => poster.has_room_for_message(len),
            (Direct::None, Some(stream)) => stream.has_room_for_message(len),
            _ => Ok(true),
        }
    }

    /// Whether a write of this length leaves even while the link is holding.
    pub fn sends_at_once(&self, len: usize) -> bool {
        matches!(self.direct, Direct::None) && len > stream::SMALL
    }

    pub fn is_done(&mut self, mark: CompletionPoint) -> Step<()> {
        let flushed = self.is_flushed();
        match (mark, &mut self.direct, &self.stream) {
            (CompletionPoint::Done | CompletionPoint::Value(_), ..) => Ok(Some(())),
            _ if flushed => Ok(Some(())),
            (CompletionPoint::Verbs(number), Direct::Verbs(poster), _) => poster.is_done(number),
            (CompletionPoint::Sent(_) | CompletionPoint::Answered(_), _, Some(stream)) => stream.is_done(mark),
            _ => Err(self.why_stopped()),
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.flushed == self.history()
    }

    /// Rises with everything that a flush would have to cover.
    fn history(&self) -> u64 {
        self.stats.operations + self.later_parts
    }

    /// Whether the poster has yet to collect the end of an operation that it began.
    pub fn is_mid_operation(&self) -> bool {
        self.mid_operation && !self.stopped
    }

    /// Finishes when all that was posted before its first step is visible at the target.
    pub fn flush(&mut self, flush: &mut Flush) -> Step<()> {
        let operations = *flush.operations.get_or_insert(self.history());
        if self.flushed >= operations {
            return Ok(Some(()));
        }
        if self.stopped {
            return Err(self.why_stopped());
        }
        if flush.verbs.is_none() {
            flush.verbs = match &mut self.direct {
                Direct::Verbs(poster) => poster.post_flush(&mut flush.requests)?,
                _ => Some(CompletionPoint::Done),
            };
        }
        if flush.stream.is_none() {
            flush.stream = match &self.stream {
                // A visitor may find an atomic under way, which `streamed` does not count.
                Some(stream) if self.streamed > self.flushed || self.mid_operation => Some(stream.post_flush()?),
                _ => Some(CompletionPoint::Done),
            };
        }
        for mark in [flush.verbs, flush.stream] {
            if mark.map_or(Ok(None), |mark| self.is_done(mark))?.is_none() {
                return Ok(None);
            }
        }
        // Over shm nothing else takes our stores out of this core's buffer before the caller's next load.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.flushed = self.flushed.max(operations);
        Ok(Some(()))
    }

    /// While held, posts gather for one doorbell or one system call. Returns the earlier setting.
    pub fn hold(&mut self, holding: bool) -> bool {
        if let Direct::Verbs(poster) = &mut self.direct {
            poster.hold(holding);
        }
        if let Some(stream) = &self.stream {
            stream.hold(holding);
        }
        std::mem::replace(&mut self.holding, holding)
    }

    /// Has the next completion ring the reactor's event.
    pub fn arm(&mut self) {
        if let Direct::Verbs(poster) = &mut self.direct {
            poster.arm();
        }
    }

    /// Refuses new operations, and lets those in flight finish.
    pub fn seal(&mut self, reason: Error) {
        self.refusal.get_or_insert_with(|| Box::new(reason));
        if let Direct::Verbs(poster) = &mut self.direct {
            poster.close_batch();
        }
    }

    /// Gives up the operation in hand, whose mark is `unsent` if it has one, and refuses new ones. Earlier operations
    /// go on, and a flush says when they have landed. False means that it is a write that has left after all.
    pub fn abandon(&mut self, reason: Error, unsent: Option<CompletionPoint>) -> bool {
        self.mid_operation = false;
        if self.stream.as_ref().is_some_and(|stream| !stream.cut(unsent)) {
            return false;
        }
        self.seal(reason);
        self.hold(false);
        self.later_parts += 1;
        self.streamed = self.history();
        true
    }

    /// Ends both paths, after which neither touches any memory. Says whether they were running.
    pub fn stop(&mut self, reason: Error) -> bool {
        self.seal(reason);
        (self.direct, self.stream) = (Direct::None, None);
        self.kept.clear();
        !std::mem::replace(&mut self.stopped, true)
    }

    fn why_stopped(&self) -> Fault {
        self.refusal().cloned().unwrap_or_else(|| Error::Closed("the queue is closed".into())).into()
    }
}
