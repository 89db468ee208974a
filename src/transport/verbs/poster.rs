//! Turning operations into work requests: inline, split, or through the bounce buffer.

use std::time::{Duration, Instant};

use super::bounce::{Bounce, CHUNK};
use super::device::{WorkRequest, flag, opcode};
use super::nic::{ANCHOR_VALUE, Nic};
use super::send_queue::{Local, SendQueue};
use super::{QpAddress, QueuePair};
use crate::error::Result;
use crate::memory::{Extent, Span, SpanMut};
use crate::registry::{Atomic, Entry, SLOT_BITS};
use crate::transport::{Action, CompletionPoint, Fault, Operation, Step, Target};

/// A write of this size is signalled, since its sender probably waits to reuse the source.
const SIGNAL_FROM: usize = 16 << 10;
const PROBE_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Poster {
    /// Declared before the memory that its requests use, so that it stops first.
    pub(super) queue: SendQueue,
    last_read: u64,
    /// The read that proved, or will prove, everything before it visible.
    last_flush: u64,
    /// A flush found no room. It goes before further posts, or a poster that keeps the queue full would starve it.
    owes_flush: bool,
    inline: usize,
    max_message: usize,
    nic_serial: u32,
    far: QpAddress,
    swaps_atomics: Option<bool>,
    probed: Instant,
    bounce: Option<Bounce>,
    /// Where flushes and atomics land, and its key.
    scratch: Option<(Extent, u32)>,
}

impl Poster {
    pub(super) fn new(pair: QueuePair, far: QpAddress) -> Self {
        Self {
            last_read: 0,
            last_flush: 0,
            owes_flush: false,
            inline: pair.inline,
            max_message: pair.route.near.max_message.min(pair.route.far.max_message).clamp(256, 1 << 30),
            nic_serial: pair.nic.serial,
            far,
            swaps_atomics: None,
            probed: Instant::now(),
            queue: SendQueue::new(pair),
            bounce: None,
            scratch: None,
        }
    }

    pub fn has_atomics(&self) -> bool {
        self.far.has_atomics && self.queue.pair.address.has_atomics
    }

    pub fn is_flushed(&self) -> bool {
        self.last_flush == self.queue.posted && self.queue.completed == self.queue.posted
    }

    #[inline(always)]
    fn stage_write(
        &mut self,
        flags: u32,
        local: Local,
        remote: (u64, u32),
        immediate: Option<u32>,
    ) -> &mut WorkRequest {
        let Some(immediate) = immediate else { return self.queue.stage(opcode::WRITE, flags, local, remote) };
        // A notification follows earlier reads too, and only a fence makes a write wait for them.
        let fence = if self.last_read > self.queue.completed { flag::FENCE } else { 0 };
        let request = self.queue.stage(opcode::WRITE_WITH_IMMEDIATE, flags | fence, local, remote);
        request.immediate = immediate.to_be();
        request
    }

    #[inline(always)]
    fn write_inline(&mut self, signal: u32, from: Span<'_>, remote: (u64, u32), immediate: Option<u32>) -> bool {
        let flags = signal | flag::INLINE;
        if self.queue.submits_next() {
            self.stage_write(flags, Local::new(from, 0), remote, immediate);
            return self.queue.commit();
        }
        self.defer_inline(flags, from, remote, immediate);
        self.queue.open_batch();
        true
    }

    #[inline(always)]
    fn defer_inline(&mut self, flags: u32, from: Span<'_>, remote: (u64, u32), immediate: Option<u32>) {
        let copy = self.queue.keep_inline(from);
        self.stage_write(flags, copy, remote, immediate);
        self.queue.defer();
    }

    /// Adds a small write to a batch that an earlier one has opened, if that needs no signal and no doorbell.
    #[inline(always)]
    pub fn join_batch(&mut self, from: Span<'_>, target: &Target, offset: usize) -> bool {
        let joins = self.queue.batch_has_room() && from.len() <= self.inline;
        if joins {
            self.defer_inline(flag::INLINE, from, remote(target, offset), None);
        }
        joins
    }

    /// Nothing joins a batch until another write has gone the long way.
    pub fn close_batch(&mut self) {
        self.queue.close_batch();
    }

    #[inline(always)]
    fn write_registered(&mut self, local: Local, remote: (u64, u32), immediate: Option<u32>) -> bool {
        let signal = self.queue.signal(local.len >= SIGNAL_FROM);
        self.stage_write(signal, local, remote, immediate);
        self.queue.commit()
    }

    /// A write that is one work request with room for it. After `None`, [`step`](Self::step) does it or says why not.
    #[inline(always)]
    pub fn write_now(
        &mut self,
        from: Span<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
        notify: Option<u32>,
    ) -> Option<CompletionPoint> {
        if from.len() <= self.inline {
            let signal = self.queue.claim_slot()?;
            return self
                .write_inline(signal, from, remote(target, offset), immediate(target, notify))
                .then_some(CompletionPoint::Done);
        }
        let key = Nic::cached_key(self.nic_serial, entry?)
            .filter(|_| from.len() <= self.max_message && self.queue.has_slot())?;
        let (remote, immediate) = (remote(target, offset), immediate(target, notify));
        self.write_registered(Local::new(from, key), remote, immediate)
            .then_some(CompletionPoint::Verbs(self.queue.posted))
    }

    pub fn has_room_for_message(&mut self, len: usize) -> Result<bool, Fault> {
        // Up to a quarter of the slots may be unsignalled, and so stay in use however long we wait.
        self.queue.has_room((len.div_ceil(self.max_message) as u64 + 1).min(self.queue.pair.depth as u64 / 2))
    }

    pub fn hold(&mut self, holding: bool) {
        self.queue.hold(holding);
    }

    /// Fails if the path has. For a poster that waits on its peer: an idle queue pair would never notice.
    pub fn reap(&mut self) -> Result<(), Fault> {
        self.queue.reap()?;
        if self.queue.completed >= self.queue.signalled && self.probed.elapsed() >= PROBE_EVERY {
            self.probed = Instant::now();
            self.post_marker()?;
        }
        Ok(())
    }

    /// An empty write whose completion vouches for all before it. A full queue has such a request already.
    fn post_marker(&mut self) -> Result<(), Fault> {
        if self.queue.has_room(1)? {
            self.queue.stage_signalled(opcode::WRITE, Local::EMPTY, self.far.anchor);
            self.queue.commit();
        }
        Ok(())
    }

    pub fn arm(&mut self) {
        self.queue.arm();
    }

    pub fn is_done(&mut self, number: u64) -> Step<()> {
        if self.queue.signalled < number {
            // Nothing would tell us of an unsignalled tail.
            self.post_marker()?;
        }
        if self.queue.completed < number {
            self.queue.reap()?;
        }
        Ok((self.queue.completed >= number).then_some(()))
    }

    /// A write's completion does not prove that the remote CPU sees it. That of a later read does.
    pub fn post_flush(&mut self, covers: &mut Option<u64>) -> Step<CompletionPoint> {
        if self.last_flush < *covers.get_or_insert(self.queue.posted) && self.read_anchor()?.is_none() {
            self.owes_flush = true;
            return Ok(None);
        }
        Ok(Some(CompletionPoint::Verbs(self.last_flush)))
    }

    /// Proves that the path works, once the mark is done.
    pub fn read_anchor(&mut self) -> Step<u64> {
        let scratch = self.scratch(0)?;
        if !self.queue.has_room(1)? {
            return Ok(None);
        }
        self.queue.stage_signalled(opcode::READ, scratch, self.far.anchor);
        self.queue.commit();
        self.queue.submit();
        (self.last_flush, self.owes_flush) = (self.queue.posted, false);
        self.queue.check().map(|()| Some(self.queue.posted))
    }

    /// Word `index` of the scratch memory. Flushes use the first, atomics the second, and the byte-order probe the third.
    fn scratch(&mut self, index: usize) -> Result<Local, Fault> {
        let (memory, key) = match &mut self.scratch {
            Some(scratch) => scratch,
            empty => empty.insert(self.queue.pair.nic.private_memory(3 * 8, "a queue's bookkeeping")?),
        };
        Ok(Local::new(memory.span().part(index * 8, 8), *key))
    }

    /// Registers now what a flush needs, so that no flush can fail for want of it.
    pub fn prepare(&mut self) -> Result<(), Fault> {
        self.scratch(0).map(drop)
    }

    pub fn add_to_counter(&mut self, slot: u32, amount: u64) -> Step<()> {
        if !self.queue.has_room(1)? {
            return Ok(None);
        }
        let immediate = (slot % (1 << SLOT_BITS)) | ((amount as u32 - 1) << SLOT_BITS);
        let signal = self.queue.signal(false);
        self.stage_write(signal, Local::EMPTY, self.far.anchor, Some(immediate));
        self.queue.commit();
        self.queue.check().map(Some)
    }

    pub fn step(&mut self, operation: &mut Operation<'_>) -> Step<CompletionPoint> {
        if self.owes_flush && operation.awaits.is_none() && self.read_anchor()?.is_none() {
            return Ok(None);
        }
        let step = match operation.action {
            Action::Write { from, notify } => self.write(operation, from, immediate(operation.target, notify)),
            Action::Read { into } => self.read(operation, into),
            Action::Atomic(atomic) => {
                let step = self.atomic(remote(operation.target, operation.offset), atomic, &mut operation.awaits);
                operation.accepted = operation.awaits.is_some();
                step.map(|old| old.map(CompletionPoint::Value))
            }
        };
        self.queue.check().and(step)
    }

    fn write(
        &mut self,
        operation: &mut Operation<'_>,
        from: Span<'_>,
        immediate: Option<u32>,
    ) -> Step<CompletionPoint> {
        while self.queue.has_room(1)? {
            let (rest, remote) =
                (from.after(operation.done), remote(operation.target, operation.offset + operation.done));
            if from.len() <= self.inline {
                operation.accepted = true;
                let signal = self.queue.signal(false);
                self.write_inline(signal, from, remote, immediate);
                return Ok(Some(CompletionPoint::Done));
            }
            let local = if operation.entry.is_some() {
                Local::new(rest.part(0, rest.len().min(self.max_message)), operation.local_key)
            } else {
                let chunk = rest.part(0, rest.len().min(CHUNK).min(self.max_message));
                let Some(local) = self.bounce(chunk.len(), Some(chunk), None)? else { return Ok(None) };
                local
            };
            let is_last = local.len == rest.len();
            self.write_registered(local, remote, immediate.filter(|_| is_last));
            (operation.accepted, operation.done) = (true, operation.done + local.len);
            if is_last {
                return Ok(Some(
                    operation.entry.map_or(CompletionPoint::Done, |_| CompletionPoint::Verbs(self.queue.posted)),
                ));
            }
        }
        Ok(None)
    }

    fn read(&mut self, operation: &mut Operation<'_>, into: SpanMut<'_>) -> Step<CompletionPoint> {
        if let Some(bounce) = self.bounce.as_mut().filter(|_| !operation.accepted) {
            bounce.forget_destinations();
        }
        while operation.done < into.len() {
            if !self.queue.has_room(1)? {
                return Ok(None);
            }
            let len = (into.len() - operation.done).min(self.max_message);
            let local = match operation.entry {
                Some(_) => Some(Local::new(into.as_span().part(operation.done, len), operation.local_key)),
                None => self.bounce(len.min(CHUNK), None, Some((into, operation.done)))?,
            };
            let Some(local) = local else { return Ok(None) };
            self.queue.stage_signalled(
                opcode::READ,
                local,
                remote(operation.target, operation.offset + operation.done),
            );
            self.queue.commit();
            (self.last_read, operation.accepted, operation.done) =
                (self.queue.posted, true, operation.done + local.len);
        }
        if operation.entry.is_some() || into.len() == 0 {
            return Ok(Some(if into.len() == 0 {
                CompletionPoint::Done
            } else {
                CompletionPoint::Verbs(self.last_read)
            }));
        }
        operation.awaits = Some(CompletionPoint::Verbs(self.last_read));
        let done = self.is_done(self.last_read)?;
        if let Some(bounce) = &mut self.bounce {
            bounce.reclaim(self.queue.completed, Some(into));
        }
        Ok(done.map(|()| CompletionPoint::Done))
    }

    /// Bounce memory for the next work request: a copy of `source`, or room for what belongs at `destination`.
    fn bounce(
        &mut self,
        len: usize,
        source: Option<Span<'_>>,
        destination: Option<(SpanMut<'_>, usize)>,
    ) -> Step<Local> {
        let bounce = match &mut self.bounce {
            Some(bounce) => bounce,
            empty => empty.insert(Bounce::new(&self.queue.pair.nic, self.queue.pair.depth)?),
        };
        bounce.reclaim(self.queue.completed, destination.map(|(into, _)| into));
        let key = bounce.key;
        if let Some(span) = bounce.reserve(len, self.queue.posted + 1, destination.map(|(_, at)| at)) {
            source.inspect(|&source| span.copy_from(source));
            return Ok(Some(Local::new(span.as_span(), key)));
        }
        let oldest = bounce.oldest_request().unwrap_or(0);
        match self.is_done(oldest)? {
            Some(()) => self.bounce(len, source, destination),
            None => Ok(None),
        }
    }

    /// Posts an atomic, notes it in `awaits`, and gives the old value once it is back.
    pub(super) fn atomic(
        &mut self,
        word: (u64, u32),
        atomic: Atomic,
        awaits: &mut Option<CompletionPoint>,
    ) -> Step<u64> {
        if awaits.is_none() {
            let (probe, result) = (self.scratch(2)?, self.scratch(1)?);
            if !self.queue.has_room(2)? {
                return Ok(None);
            }
            if self.swaps_atomics.is_none() {
                self.post_atomic(self.far.anchor, Atomic::FetchAdd(0), probe);
            }
            // The flush before an atomic covers all that came earlier, and its own reply covers the atomic.
            let was_flushed = self.swaps_atomics.is_some() && self.last_flush == self.queue.posted;
            self.post_atomic(word, atomic, result);
            if was_flushed {
                self.last_flush = self.queue.posted;
            }
            *awaits = Some(CompletionPoint::Verbs(self.queue.posted));
        }
        let Some(CompletionPoint::Verbs(number)) = *awaits else { return Ok(None) };
        if self.is_done(number)?.is_none() {
            return Ok(None);
        }
        let mut words = [0u64; 3];
        if let Some((memory, _)) = &self.scratch {
            SpanMut::new(bytemuck::cast_slice_mut(&mut words)).copy_from(memory.span());
        }
        let swaps = *self.swaps_atomics.get_or_insert(words[2] != ANCHOR_VALUE);
        Ok(Some(if swaps { words[1].swap_bytes() } else { words[1] }))
    }

    fn post_atomic(&mut self, (address, key): (u64, u32), atomic: Atomic, result: Local) {
        let (opcode, operand, swap) = match atomic {
            Atomic::FetchAdd(amount) => (opcode::FETCH_ADD, amount, 0),
            Atomic::CompareSwap { expected, new } => (opcode::COMPARE_SWAP, expected, new),
        };
        let request = self.queue.stage_signalled(opcode, result, (address, key));
        (request.key_or_operand, request.swap, request.atomic_key) = (bytemuck::cast(operand), swap, key);
        self.queue.commit();
    }
}

#[inline]
fn remote(target: &Target, offset: usize) -> (u64, u32) {
    (target.address.wrapping_add(offset as u64), target.remote_key)
}

#[inline]
fn immediate(target: &Target, notify: Option<u32>) -> Option<u32> {
    notify.map(|counter| target.first_counter.wrapping_add(counter) % (1 << SLOT_BITS))
}
