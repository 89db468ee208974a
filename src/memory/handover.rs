//! Choosing the stores for a copy that another core reads next.

use std::time::Instant;

use super::copy::{BEST, Kernel, STREAM_FROM};
use super::{Span, SpanMut};

/// Copies large messages to memory that another core reads next, by whichever kind of store has been faster of late.
///
/// Ordinary stores win where the two cores share a cache. Where they do not, as across sockets or chiplets, each line
/// must first be taken back from the reader, and streaming stores are twice as fast. A guest cannot ask which it is.
#[derive(Debug, Default)]
pub(crate) struct Handover {
    /// Seconds per byte, for ordinary and for streaming stores.
    cost: [f32; 2],
    streams: bool,
    copies: u32,
}

impl Handover {
    /// Below this size, reading the clock would cost more than the choice could save.
    const FROM: usize = 64 << 10;
    const TRY_OTHER_EVERY: u32 = 32;

    #[inline]
    pub fn copy(&mut self, from: Span<'_>, to: SpanMut<'_>) {
        let is_apart = from.ptr().addr().abs_diff(to.ptr().addr()) >= from.len();
        if !((Self::FROM..STREAM_FROM).contains(&from.len()) && from.len() <= to.len() && is_apart) {
            return to.copy_from(from);
        }
        self.copies = self.copies.wrapping_add(1);
        let streams = self.streams ^ self.copies.is_multiple_of(Self::TRY_OTHER_EVERY);
        let start = Instant::now();
        // SAFETY: both spans are valid for this length and do not overlap, and `BEST` is available.
        unsafe { if streams { *BEST } else { Kernel::Portable }.run(from.ptr(), to.ptr(), from.len()) };
        let seen = start.elapsed().as_secs_f32() / from.len() as f32;
        let cost = &mut self.cost[usize::from(streams)];
        // A page fault or a preemption makes one copy slow, and nothing makes one fast, so the cost rises slowly.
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
        for round in 0..3 * Handover::TRY_OTHER_EVERY {
            let source = vec![round as u8; Handover::FROM + 7];
            handover.copy(Span::new(&source), SpanMut::new(&mut target[1..]));
            assert!(target[1..=source.len()] == source && target[0] == 0 && target[source.len() + 1] == 0);
        }
        assert!(handover.cost.iter().all(|&cost| cost > 0.0));
    }
}
