//! Choosing the stores for memory that another core reads next.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::copy::STREAM_FROM;
use super::{Span, SpanMut, Stores};

/// Fills memory that another core reads next, by whichever kind of store has been faster of late.
///
/// Ordinary stores win where the two cores share a cache. Where they do not, as across sockets or chiplets, each line
/// must first be taken back from the reader, and streaming stores are twice as fast. A guest cannot ask which it is.
#[derive(Debug, Default)]
pub(crate) struct Handover {
    /// Seconds per byte, for ordinary and for streaming stores.
    cost: [f32; 2],
    streams: bool,
    /// Fills count by their length, up to [`Self::TIME_EVERY`] each.
    since_timed: usize,
    timed: u32,
}

impl Handover {
    /// Below this size, the fence after streaming stores costs more than they could save.
    const FROM: usize = 4 << 10;
    /// The clock is read once in this many bytes.
    const TIME_EVERY: usize = 128 << 10;
    const TRY_OTHER_EVERY: u32 = 32;

    #[inline]
    pub fn copy(&mut self, from: Span<'_>, to: SpanMut<'_>) {
        if (Self::FROM..STREAM_FROM).contains(&from.len()) {
            self.fill(from.len(), |stores| stores.copy(from, to));
        } else {
            to.copy_from(from);
        }
    }

    /// Has `body` store `len` bytes.
    #[inline]
    pub fn fill(&mut self, len: usize, body: impl FnOnce(Stores<'_>)) {
        let is_long = len >= Self::FROM;
        self.since_timed += if is_long { len } else { 0 };
        let is_timed = self.since_timed >= Self::TIME_EVERY;
        let tries_other = is_timed && self.timed % Self::TRY_OTHER_EVERY == 1;
        let streams = is_long && self.streams ^ tries_other;
        let start = is_timed.then(Instant::now);
        Stores::scope(streams, body);
        if let Some(start) = start {
            // Ordinary stores may still be waiting for their lines.
            fence(Ordering::SeqCst);
            self.learn(streams, start.elapsed().as_secs_f32() / len as f32);
        }
    }

    fn learn(&mut self, streamed: bool, seen: f32) {
        self.since_timed = 0;
        self.timed = self.timed.wrapping_add(1);
        let cost = &mut self.cost[usize::from(streamed)];
        // A page fault or a preemption makes one fill slow, and nothing makes one fast, so the cost rises slowly.
        *cost = if *cost == 0.0 { seen } else { seen.min(*cost * 1.25) };
        // Streaming also makes the reader fetch from memory, so it must win clearly.
        self.streams = self.cost[1] > 0.0 && self.cost[1] * 1.3 < self.cost[0];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handover_copies_right_whichever_stores_it_tries() {
        let (mut handover, mut target) = (Handover::default(), vec![0; Handover::FROM + 9]);
        for round in 0..3 * Handover::TIME_EVERY / Handover::FROM {
            let source = vec![round as u8; Handover::FROM + 7];
            handover.copy(Span::new(&source), SpanMut::new(&mut target[1..]));
            assert!(target[1..=source.len()] == source && target[0] == 0 && target[source.len() + 1] == 0);
        }
        assert!(handover.cost.iter().all(|&cost| cost > 0.0));
    }

    #[test]
    fn the_choice_follows_the_cores_and_ignores_one_slow_fill() {
        let mut handover = Handover::default();
        handover.learn(false, 1.0);
        handover.learn(true, 2.0);
        handover.learn(false, 1000.0);
        assert!(!handover.streams);
        (0..5).for_each(|_| handover.learn(false, 5.0));
        assert!(handover.streams);
        handover.learn(false, 1.0);
        assert!(!handover.streams);
    }
}
