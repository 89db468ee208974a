//! The credit protocol, which both forms of a channel share.
//!
//! The sender may use a place again only when the receiver has given credit for the message that was there. Credit is a
//! count of consumed messages. The receiver returns it in batches, but never holds back so much that an empty ring
//! would refuse a full message. So each place belongs to one end at a time, which may view it as an ordinary slice.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Acquire;

use super::ring::{Corrupt, Cursor, LINE, Layout, Place, SLOTS, word, writable};
use crate::memory::{Extent, Span};

/// The sender's account of a ring: where the next message goes, and which places are free.
pub(crate) struct SendWindow {
    layout: Layout,
    cursor: Cursor,
    consumed: u64,
    /// `Cursor::passed` before each message that may still be unread.
    starts: Box<[u64; SLOTS as usize]>,
}

impl SendWindow {
    pub fn new(layout: Layout) -> Self {
        Self { layout, cursor: Cursor::default(), consumed: 0, starts: Box::new([0; SLOTS as usize]) }
    }

    /// A place for `len` bytes, at most the capacity, if one is free. `consumed` gives the reader's count of
    /// messages, and is asked only if the last answer leaves no room.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, consumed: impl FnOnce() -> u64) -> Option<Place> {
        let place = self.cursor.place(len, &self.layout);
        if !self.fits(&place) {
            self.consumed = consumed().clamp(self.consumed, self.cursor.messages);
            return self.fits(&place).then_some(place);
        }
        Some(place)
    }

    #[inline(always)]
    fn fits(&self, place: &Place) -> bool {
        let unread = self.cursor.messages - self.consumed;
        let oldest = self.starts[(self.consumed % SLOTS) as usize];
        unread == 0 || unread < SLOTS && place.next.passed - oldest <= self.layout.data_len as u64
    }

    #[inline(always)]
    pub fn commit(&mut self, place: &Place) {
        self.starts[(self.cursor.messages % SLOTS) as usize] = self.cursor.passed;
        self.cursor = place.next;
    }

    /// The bytes of a reserved place in `memory`, which is the ring or the sender's private copy of it.
    #[inline(always)]
    pub fn view_mut<'a>(&'a mut self, memory: &'a Extent, place: &Place) -> &'a mut [u8] {
        let span = writable(memory).part(place.payload, place.len);
        // SAFETY: the reader leaves a place alone from its credit to its commit, `memory` keeps it mapped and has no
        // name in any pool, and the borrow of this window allows one view at a time.
        unsafe { std::slice::from_raw_parts_mut(span.ptr(), span.len()) }
    }

    #[inline(always)]
    pub fn view<'a>(&'a self, memory: &'a Extent, place: &Place) -> &'a [u8] {
        let span = memory.span().part(place.payload, place.len);
        // SAFETY: as for `view_mut`, which this borrow rules out.
        unsafe { std::slice::from_raw_parts(span.ptr(), span.len()) }
    }
}

/// The receiver's account of a ring: where the next message lies, and how much credit it owes.
pub(crate) struct ReceiveWindow {
    layout: Layout,
    memory: Extent,
    /// The size of an element.
    size: usize,
    cursor: Cursor,
    credited: Cursor,
    /// Credit for more bytes than this is due at once, or a drained ring might refuse a full message.
    slack: u64,
}

impl ReceiveWindow {
    pub fn new(layout: Layout, memory: Extent, size: usize) -> Self {
        let spare = layout.data_len.saturating_sub(2 * layout.capacity.next_multiple_of(LINE));
        let slack = spare.min((layout.data_len / 4).saturating_sub(1)) as u64;
        Self { layout, memory, size, cursor: Cursor::default(), credited: Cursor::default(), slack }
    }

    pub fn consumed(&self) -> u64 {
        self.cursor.messages
    }

    #[inline(always)]
    pub(super) fn memory(&self) -> &Extent {
        &self.memory
    }

    /// The next message, if its header is there within `polls` looks.
    #[inline(always)]
    pub(super) fn look(&self, polls: u32) -> Result<Option<Place>, Corrupt> {
        let slot = word(&self.memory, self.cursor.slot());
        for _ in 0..polls {
            let header = slot.load(Acquire);
            if self.cursor.is_current(header) {
                return self.cursor.place_of(header, &self.layout, self.size).map(Some);
            }
        }
        Ok(None)
    }

    #[inline(always)]
    pub fn span(&self, place: &Place) -> Span<'_> {
        self.memory.span().part(place.payload, place.len)
    }

    #[inline(always)]
    pub fn view(&self, place: &Place) -> &[u8] {
        let span = self.span(place);
        // SAFETY: the sender leaves a committed place alone until it has credit for it, which takes `&mut self`.
        unsafe { std::slice::from_raw_parts(span.ptr(), span.len()) }
    }

    #[inline(always)]
    pub fn consume(&mut self, place: &Place) {
        self.cursor = place.next;
    }

    /// Consumed messages that the sender has not been told of.
    #[inline(always)]
    pub fn owed(&self) -> u64 {
        self.cursor.messages - self.credited.messages
    }

    #[inline(always)]
    pub fn credit_is_due(&self) -> bool {
        self.owed() >= SLOTS / 4 || self.cursor.passed - self.credited.passed > self.slack
    }

    #[inline(always)]
    pub fn credit_sent(&mut self) {
        self.credited = self.cursor;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn a_ring_is_a_queue_that_takes_a_full_message_whenever_it_is_drained(
            capacity in prop::sample::select(vec![0, 8, 56, 57, 1000, 70_000, 130_000, 5 << 20]),
            write_share in 30..90u8,
            steps in prop::collection::vec((0..100u8, 0..=8usize, 0..70usize), 0..1500),
        ) {
            let layout = Layout::new(capacity).unwrap();
            let memory = Extent::new(layout.bytes()).unwrap();
            let (mut writer, mut reader) = (SendWindow::new(layout), ReceiveWindow::new(layout, memory.clone(), 1));
            let (mut model, mut credit) = (VecDeque::new(), 0);
            for (step, (kind, eighths, less)) in steps.into_iter().enumerate().take((200 << 20) / (capacity + 1)) {
                if kind < write_share {
                    let len = (capacity * eighths / 8).saturating_sub(less);
                    let Some(place) = writer.reserve(len, || credit) else {
                        prop_assert!(!model.is_empty());
                        continue;
                    };
                    writer.view_mut(&memory, &place).fill(step as u8);
                    place.publish(&memory);
                    writer.commit(&place);
                    model.push_back(vec![step as u8; len]);
                } else {
                    let place = reader.look(1).unwrap();
                    prop_assert!(place.map(|place| reader.view(&place)) == model.pop_front().as_deref());
                    if let Some(place) = &place {
                        reader.consume(place);
                    }
                    if reader.credit_is_due() {
                        credit += reader.owed();
                        reader.credit_sent();
                    }
                }
            }
        }
    }

    #[test]
    fn a_length_over_the_capacity_is_corrupt() {
        let layout = Layout::new(100).unwrap();
        let memory = Extent::new(layout.bytes()).unwrap();
        Cursor::default().place(101, &layout).publish(&memory);
        assert!(ReceiveWindow::new(layout, memory, 1).look(1).is_err());
    }
}
