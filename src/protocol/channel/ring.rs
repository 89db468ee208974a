//! The message ring of a channel: reserve and commit at one end, peek and consume at the other.
//!
//! A ring is 256 slots of one cache line each, a word of credit for shm senders, and a data area. A slot holds a header word and, if it fits, the
//! message. Larger messages lie in the data area, each in one piece, at places that both ends work out from the
//! lengths. Headers have lines of their own, so an old payload is never taken for one.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::memory::{Extent, Handover, Span, SpanMut};

pub(crate) const SLOTS: u64 = crate::transport::MAX_CREDIT;
pub(crate) const LINE: usize = 64;
pub(crate) const HEADER: usize = 8;
/// The largest message that travels on its header's line.
pub(crate) const INLINE: usize = LINE - HEADER;
const CREDIT: usize = SLOTS as usize * LINE;
const DATA: usize = CREDIT + 4 * LINE;
const SPINS: u32 = 2048;
const LAP_BITS: u32 = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    /// The largest message, in bytes.
    capacity: usize,
    data_len: usize,
}

impl Layout {
    /// The layout for messages of up to `capacity` bytes, if a header can hold that length.
    pub fn new(capacity: usize) -> Option<Self> {
        (capacity >> (63 - LAP_BITS) == 0).then(|| {
            let record = if capacity <= INLINE { 0 } else { capacity.next_multiple_of(LINE) };
            // With two records, an empty ring takes a full message wherever its position is. More keep both ends busy,
            // and the collectives count on the four that the manual promises up to 2 MiB.
            let roomy = (4 * record).clamp(256 << 10, 8 << 20).min(SLOTS as usize * record);
            Self { capacity, data_len: roomy.max(2 * record) }
        })
    }

    pub fn bytes(&self) -> usize {
        DATA + self.data_len
    }
}

/// Where the next message goes.
#[derive(Debug, Clone, Copy, Default)]
struct Cursor {
    messages: u64,
    /// Bytes of the data area passed so far, skipped ones included.
    passed: u64,
    offset: usize,
}

/// Where one message lies, as offsets into the ring.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub slot: usize,
    pub payload: usize,
    pub len: usize,
    pub header: u64,
    next: Cursor,
}

impl Cursor {
    #[inline(always)]
    fn slot(self) -> usize {
        (self.messages % SLOTS) as usize * LINE
    }

    #[inline(always)]
    fn lap(self) -> u64 {
        (self.messages / SLOTS + 1) % (1 << LAP_BITS)
    }

    #[inline(always)]
    fn place(self, len: usize, layout: &Layout) -> Place {
        let mut next = Self { messages: self.messages + 1, ..self };
        let mut payload = self.slot() + HEADER;
        if len > INLINE {
            let (record, left) = (len.next_multiple_of(LINE), layout.data_len - self.offset);
            let (start, skipped) = if record <= left { (self.offset, 0) } else { (0, left) };
            (payload, next.offset) = (DATA + start, start + record);
            next.passed += (skipped + record) as u64;
        }
        Place { slot: self.slot(), payload, len, header: (len as u64) << LAP_BITS | self.lap(), next }
    }
}

/// The sender's account of the ring.
pub(crate) struct Writer {
    layout: Layout,
    cursor: Cursor,
    consumed: u64,
    /// `Cursor::passed` before each message that may still be unread.
    starts: Box<[u64; SLOTS as usize]>,
    handover: Handover,
}

impl Writer {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            cursor: Cursor::default(),
            consumed: 0,
            starts: Box::new([0; SLOTS as usize]),
            handover: Handover::default(),
        }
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

    /// Copies a message to its place in a ring that the reader maps.
    pub fn fill_shared(&mut self, memory: &Extent, place: &Place, message: Span<'_>) {
        self.handover.copy(message, writable(memory).part(place.payload, place.len));
    }

    /// The bytes of a reserved place in `memory`, which is the ring or the sender's private copy of it.
    #[inline(always)]
    pub fn view_mut<'a>(&'a mut self, memory: &'a Extent, place: &Place) -> &'a mut [u8] {
        let span = writable(memory).part(place.payload, place.len);
        // SAFETY: the reader leaves a place alone from its credit to its commit, `memory` keeps it mapped and has no
        // name in any pool, and the borrow of this writer allows one view at a time.
        unsafe { std::slice::from_raw_parts_mut(span.ptr(), span.len()) }
    }

    #[inline(always)]
    pub fn view<'a>(&'a self, memory: &'a Extent, place: &Place) -> &'a [u8] {
        let span = memory.span().part(place.payload, place.len);
        // SAFETY: as for `view_mut`, which this borrow rules out.
        unsafe { std::slice::from_raw_parts(span.ptr(), span.len()) }
    }
}

impl Place {
    #[inline(always)]
    pub fn fill(&self, memory: &Extent, message: Span<'_>) {
        writable(memory).part(self.payload, self.len).copy_from(message);
    }

    /// Shows the message to a reader that maps the same memory.
    #[inline(always)]
    pub fn publish(&self, memory: &Extent) {
        writable(memory).word(self.slot).expect("slots are aligned").store(self.header, Release);
    }
}

#[inline(always)]
fn writable(memory: &Extent) -> SpanMut<'_> {
    memory.span_mut().expect("rings are writable")
}

/// The count of consumed messages that a reader of this same memory has [published](Reader::publish_credit).
#[inline]
pub(crate) fn published_credit(memory: &Extent) -> u64 {
    writable(memory).word(CREDIT).expect("the word is aligned").load(Acquire)
}

/// Whether every header is zero, so that zeroing the whole ring would change nothing that a reader sees.
pub(crate) fn was_never_written(memory: &Extent) -> bool {
    let is_zero = |slot: u64| writable(memory).word(slot as usize * LINE).is_some_and(|word| word.load(Acquire) == 0);
    (0..SLOTS).all(is_zero)
}

/// A header gave a length over the capacity.
#[derive(Debug)]
pub(crate) struct Corrupt;

/// The receiver's account of the ring.
pub(crate) struct Reader {
    layout: Layout,
    memory: Extent,
    cursor: Cursor,
    credited: Cursor,
    /// Credit for more bytes than this is due at once, or a drained ring might refuse a full message.
    slack: u64,
}

impl Reader {
    pub fn new(layout: Layout, memory: Extent) -> Self {
        let spare = layout.data_len.saturating_sub(2 * layout.capacity.next_multiple_of(LINE));
        let slack = spare.min((layout.data_len / 4).saturating_sub(1)) as u64;
        Self { layout, memory, cursor: Cursor::default(), credited: Cursor::default(), slack }
    }

    pub fn consumed(&self) -> u64 {
        self.cursor.messages
    }

    /// The next message, if its header is there.
    #[inline(always)]
    pub fn peek(&self) -> Result<Option<Place>, Corrupt> {
        let header = writable(&self.memory).word(self.cursor.slot()).ok_or(Corrupt)?.load(Acquire);
        let len = (header >> LAP_BITS) as usize;
        if header % (1 << LAP_BITS) != self.cursor.lap() {
            Ok(None)
        } else if len > self.layout.capacity {
            Err(Corrupt)
        } else {
            Ok(Some(self.cursor.place(len, &self.layout)))
        }
    }

    /// Polls for about a round trip between cores. A header that is not whole `elements` is left for the caller's
    /// slower path to report.
    #[inline(always)]
    pub fn spin(&self, element: usize) -> Option<Place> {
        let (header, lap) = (writable(&self.memory).word(self.cursor.slot())?, self.cursor.lap());
        let header = (0..SPINS).map(|_| header.load(Acquire)).find(|header| header % (1 << LAP_BITS) == lap)?;
        let len = (header >> LAP_BITS) as usize;
        (len <= self.layout.capacity && len & (element - 1) == 0).then(|| self.cursor.place(len, &self.layout))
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

    pub fn publish_credit(&self) {
        writable(&self.memory).word(CREDIT).expect("the word is aligned").store(self.cursor.messages, Release);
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
            let (mut writer, mut reader) = (Writer::new(layout), Reader::new(layout, memory.clone()));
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
                    let place = reader.peek().unwrap();
                    prop_assert!(place.map(|place| reader.view(&place)) == model.pop_front().as_deref());
                    place.inspect(|place| reader.consume(place));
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
        assert!(Reader::new(layout, memory).peek().is_err());
    }
}
