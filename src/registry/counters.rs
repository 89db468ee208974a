//! The node-wide table of notification counters, which shm peers map and RDMA immediates index.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::error::{Error, Result};
use crate::memory::{Mapping, Ranges};
use crate::sys::fork::Epoch;
use crate::sys::{Doorbell, EventCount, lock};

/// A slot's number fits in the low 24 bits of an immediate.
pub(crate) const SLOT_BITS: u32 = 24;
const SLOTS: usize = 1 << SLOT_BITS;
/// Counters are handed out in blocks, so that two segments never share a cache line.
const BLOCK: usize = 16;
const EVENTS: usize = 256;
/// Segments take the event counts in turn, except the first ones. Two of those are for the channels that one thread
/// waits on together, and the others are the [`NodeEvent`]s.
const SHARED_EVENTS: u64 = NodeEvent::Notices as u64 + 1;
const WORDS_PER_LINE: usize = 8;

// The table has three parts, measured here in words: the event counts and the doorbell, each on a cache line of its
// own; the number of each block's event count; and the counters.
const DOORBELL: usize = EVENTS * WORDS_PER_LINE;
const EVENT_NUMBERS: usize = DOORBELL + WORDS_PER_LINE;
const COUNTERS: usize = EVENT_NUMBERS + SLOTS / BLOCK;
const BYTES: usize = (COUNTERS + SLOTS) * 8;

/// The events that belong to a node as a whole.
#[derive(Debug, Clone, Copy)]
pub(crate) enum NodeEvent {
    /// An operation of some queue may have got further.
    Completions = 2,
    /// The control plane has got further.
    News,
    /// A notice, or word of a loss, has come.
    Notices,
}

/// One of a table's event counts, which threads and tasks can wait on.
#[derive(Clone, Copy)]
pub(crate) struct Event<'a> {
    table: &'a Table,
    pub number: usize,
}

impl<'a> Event<'a> {
    #[inline]
    pub fn count(self) -> &'a EventCount {
        self.table.mapping.event(self.number * WORDS_PER_LINE)
    }

    /// Wakes whoever may have missed what this thread has just stored. It runs no waker, so any lock may be held.
    #[inline]
    pub fn wake(self) {
        if self.count().wake() {
            self.table.ring();
        }
    }
}

/// A node's table, ours or a shm peer's. Only the pages in use take memory.
pub(crate) struct Table {
    mapping: Mapping,
    /// Ends the sleep of its owner's progress thread.
    ringer: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Table {
    fn new(mapping: Mapping) -> Self {
        Self { mapping, ringer: OnceLock::new() }
    }

    pub fn of_peer(file: &OwnedFd) -> Result<Self> {
        let mapping = Mapping::of_peer(file, true)?;
        if mapping.len() < BYTES {
            return Err(Error::Protocol("a peer's counter table is too short".into()));
        }
        Ok(Self::new(mapping))
    }

    pub fn share(&self) -> Result<OwnedFd> {
        self.mapping.share()
    }

    /// Lets go of a peer's table. Nothing that is done to it afterwards reaches that peer.
    pub fn detach(&self) {
        self.mapping.detach();
    }

    /// Says how the doorbell is rung. It is called once, before anything is woken.
    pub fn ring_with(&self, ringer: impl Fn() + Send + Sync + 'static) {
        let _ = self.ringer.set(Box::new(ringer));
    }

    pub fn doorbell(&self) -> &Doorbell {
        self.mapping.doorbell(DOORBELL)
    }

    #[cold]
    fn ring(&self) {
        if let Some(ringer) = self.ringer.get()
            && self.doorbell().disarm()
        {
            ringer();
        }
    }

    /// Has every wait of the node look again. It is for failures, which are rare and may concern any of them.
    pub fn wake_all(&self) {
        for number in 0..EVENTS {
            self.numbered_event(number as u64).wake();
        }
    }

    #[inline]
    fn counter(&self, slot: u32) -> &AtomicU64 {
        &self.mapping.words()[COUNTERS + slot as usize % SLOTS]
    }

    /// The event count that all counters of this slot's segment share.
    #[inline]
    pub fn event(&self, slot: u32) -> Event<'_> {
        self.numbered_event(self.event_number(slot).load(Relaxed))
    }

    #[inline]
    fn event_number(&self, slot: u32) -> &AtomicU64 {
        &self.mapping.words()[EVENT_NUMBERS + slot as usize % SLOTS / BLOCK]
    }

    #[inline]
    pub fn numbered_event(&self, number: u64) -> Event<'_> {
        Event { table: self, number: number as usize % EVENTS }
    }

    #[inline]
    pub fn add(&self, slot: u32, amount: u64) {
        if self.event(slot).count().add_and_wake(self.counter(slot), amount) {
            self.ring();
        }
    }
}

/// Hands out the slots of a node's own [`Table`]. Every [`Counters`] holds it, so the table outlives them all.
pub(crate) struct CounterAllocator {
    pub table: Table,
    state: Mutex<State>,
    epoch: Epoch,
}

struct State {
    free: Ranges,
    committed_blocks: usize,
    next_event: u64,
}

impl CounterAllocator {
    pub fn new() -> Result<Arc<Self>> {
        let mapping = Mapping::sparse(BYTES)?;
        mapping.commit(0, EVENT_NUMBERS * 8)?;
        let state = State { free: Ranges::new(SLOTS / BLOCK), committed_blocks: 0, next_event: 0 };
        Ok(Arc::new(Self { table: Table::new(mapping), state: Mutex::new(state), epoch: Epoch::now() }))
    }

    /// `count` counters at zero.
    pub fn take(self: &Arc<Self>, count: u32) -> Result<Counters> {
        let blocks = blocks(count);
        let mapping = &self.table.mapping;
        let mut state = lock(&self.state);
        let first = state.free.take(blocks).ok_or_else(|| {
            Error::Exhausted(format!("cannot have {count} more counters: a node has {SLOTS}. Release some names."))
        })?;
        if first + blocks > state.committed_blocks {
            let from = state.committed_blocks;
            let to = (first + blocks).next_multiple_of(32);
            mapping
                .commit((EVENT_NUMBERS + from) * 8, (to - from) * 8)
                .and_then(|()| mapping.commit((COUNTERS + from * BLOCK) * 8, (to - from) * BLOCK * 8))
                .inspect_err(|_| _ = state.free.give_back(first, blocks))?;
            state.committed_blocks = to;
        }
        state.next_event += 1;
        let fill = |start: usize, len, value| {
            mapping.words()[start..][..len].iter().for_each(|word| word.store(value, Relaxed))
        };
        fill(EVENT_NUMBERS + first, blocks, SHARED_EVENTS + state.next_event % (EVENTS as u64 - SHARED_EVENTS));
        fill(COUNTERS + first * BLOCK, count as usize, 0);
        Ok(Counters { allocator: self.clone(), first: (first * BLOCK) as u32, count, served_at: OnceLock::new() })
    }
}

fn blocks(count: u32) -> usize {
    (count as usize).div_ceil(BLOCK).max(1)
}

/// One segment's counters.
pub(crate) struct Counters {
    allocator: Arc<CounterAllocator>,
    pub first: u32,
    pub count: u32,
    /// When [`take_turn`](Self::take_turn) last chose each counter.
    served_at: OnceLock<Box<[AtomicU64]>>,
}

impl Counters {
    #[inline]
    pub fn get(&self, id: u32) -> u64 {
        self.allocator.table.counter(self.first + id).load(Acquire)
    }

    #[inline]
    pub fn add(&self, id: u32, amount: u64) {
        self.allocator.table.add(self.first + id, amount);
    }

    /// Makes the first counter wake one of the shared event counts. It is called before anything can add to that
    /// counter.
    pub fn share_event(&self, number: u64) {
        self.allocator.table.event_number(self.first).store(number, Relaxed);
    }

    /// Chooses the counter among `ready` that has waited longest since it was last chosen.
    pub fn take_turn(&self, ready: impl Iterator<Item = u32>) -> Option<u32> {
        // The last word is the clock.
        let served_at = self.served_at.get_or_init(|| (0..=self.count).map(|_| AtomicU64::new(0)).collect());
        let id = ready.min_by_key(|&id| served_at[id as usize].load(Relaxed))?;
        served_at[id as usize].store(served_at[self.count as usize].fetch_add(1, Relaxed) + 1, Relaxed);
        Some(id)
    }

    #[inline]
    pub fn event(&self) -> Event<'_> {
        self.allocator.table.event(self.first)
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        if self.allocator.epoch.is_current() {
            lock(&self.allocator.state).free.give_back(self.first as usize / BLOCK, blocks(self.count));
        }
    }
}
