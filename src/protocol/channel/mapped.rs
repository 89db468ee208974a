//! The form of a channel whose sender maps the ring.
//!
//! The sender stores a message and then its header, and the receiver polls that header. The receiver stores its credit
//! in the ring. Neither makes a system call unless the other sleeps.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::credit::ReceiveWindow;
use super::ring::{CREDIT, Corrupt, Place, word, writable};
use crate::memory::{Extent, Handover, Span};
use crate::registry::Table;

/// About a round trip between cores.
const SPINS: u32 = 2048;

/// What a sender has of a ring that it maps. The mapping lasts as long as this does, even if the receiver has gone.
pub(crate) struct MappedSender {
    ring: Extent,
    /// The receiver's counters, and the ring's slot among them, whose event count the receiver sleeps on.
    counters: Arc<Table>,
    slot: u32,
    handover: Handover,
}

impl MappedSender {
    pub fn new(ring: Extent, counters: Arc<Table>, slot: u32) -> Self {
        Self { ring, counters, slot, handover: Handover::default() }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Extent {
        &self.ring
    }

    /// How many messages the receiver has given credit for.
    #[inline]
    pub fn credit(&self) -> u64 {
        word(&self.ring, CREDIT).load(Acquire)
    }

    /// Copies a message to its place, with the stores that suit a reader on another core.
    pub fn fill(&mut self, place: &Place, message: Span<'_>) {
        self.handover.copy(message, writable(&self.ring).part(place.payload, place.len));
    }

    /// Follows [`Place::publish`].
    #[inline(always)]
    pub fn wake_receiver(&self) {
        self.counters.event(self.slot).wake();
    }
}

/// How a receiver finds messages and returns credit when its sender maps the ring.
pub(crate) struct MappedReceiver {
    /// The sender's counters, unless it had gone when this was made, and the slot whose event count it sleeps on.
    pub counters: Option<Arc<Table>>,
    pub credit_slot: u32,
}

impl MappedReceiver {
    #[inline(always)]
    pub fn peek(&self, window: &ReceiveWindow) -> Result<Option<Place>, Corrupt> {
        window.look(1)
    }

    /// As [`peek`](Self::peek), but it waits for a moment. A corrupt header is left for `peek` to report.
    #[inline(always)]
    pub fn spin(&self, window: &ReceiveWindow) -> Option<Place> {
        window.look(SPINS).ok()?
    }

    pub fn return_credit(&self, window: &mut ReceiveWindow) {
        if let Some(counters) = &self.counters {
            word(window.memory(), CREDIT).store(window.consumed(), Release);
            counters.event(self.credit_slot).wake();
        }
        window.credit_sent();
    }
}
