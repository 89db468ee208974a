//! The bytes that are moved, and proving that they were.
//!
//! A payload is a pattern with a stamp at each end. Where a receiver sees every message it checks each one's stamps,
//! and in all cases the whole payload is compared after the last, outside the timing.

use farwrite::{Result, Segment};

/// Prime, so that a slip by any power of two shows.
const PERIOD: usize = 65_521;

pub struct Pattern {
    period: Vec<u8>,
    len: usize,
}

impl Pattern {
    pub fn new(len: usize, seed: u64) -> Self {
        let byte = |i: u64| ((i + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8 | 1;
        Self { period: (0..len.min(PERIOD) as u64).map(byte).collect(), len }
    }

    fn pieces(&self) -> impl Iterator<Item = (usize, &[u8])> {
        (0..self.len).step_by(PERIOD).map(|at| (at, &self.period[..PERIOD.min(self.len - at)]))
    }

    pub fn fill(&self, segment: &Segment<u8>) -> Result<()> {
        self.pieces().try_for_each(|(at, piece)| segment.copy_from(at, piece))
    }

    /// Whether `segment` holds this from `offset` on, with `stamp` at both ends.
    pub fn is_in(&self, segment: &Segment<u8>, offset: usize, stamp: u64) -> Result<bool> {
        let (stamps, mut found) = (Stamps::new(self.len), vec![0; self.period.len()]);
        for (at, piece) in self.pieces() {
            segment.copy_to(offset + at, &mut found[..piece.len()])?;
            let clamp = |edge: usize| edge.saturating_sub(at).min(piece.len());
            let body = clamp(stamps.width)..clamp(stamps.tail.unwrap_or(self.len));
            if found[body.clone()] != piece[body] {
                return Ok(false);
            }
        }
        stamps.are_in(segment, offset, stamp)
    }
}

/// Where a payload carries its sequence number.
#[derive(Clone, Copy)]
pub struct Stamps {
    width: usize,
    tail: Option<usize>,
}

impl Stamps {
    pub fn new(len: usize) -> Self {
        Self { width: len.min(8), tail: (len >= 16).then(|| len - 8) }
    }

    #[inline(always)]
    pub fn put(self, segment: &Segment<u8>, stamp: u64) -> Result<()> {
        let bytes = stamp.to_le_bytes();
        if self.width < 8 {
            return segment.copy_from(0, &bytes[..self.width]);
        }
        segment.copy_from(0, &bytes)?;
        self.tail.map_or(Ok(()), |tail| segment.copy_from(tail, &bytes))
    }

    #[inline(always)]
    pub fn are_in(self, segment: &Segment<u8>, offset: usize, stamp: u64) -> Result<bool> {
        let (mut found, expected) = ([0; 8], stamp.to_le_bytes());
        if self.width < 8 {
            return segment
                .copy_to(offset, &mut found[..self.width])
                .map(|()| found[..self.width] == expected[..self.width]);
        }
        // The tail first, since polling the head would fight the writer for a line that it has yet to fill.
        let mut is_at = |at| segment.copy_to(offset + at, &mut found).map(|()| found == expected);
        Ok(self.tail.map_or(Ok(true), &mut is_at)? && is_at(0)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_noticed() -> Result<()> {
        let node = farwrite::Node::listen("127.0.0.1:0")?;
        for len in [1, 8, 12, 16, PERIOD + 3, 3 * PERIOD] {
            let (segment, pattern) = (node.pool().alloc::<u8>(&len.to_string(), len)?, Pattern::new(len, 1));
            pattern.fill(&segment)?;
            Stamps::new(len).put(&segment, 77)?;
            assert!(pattern.is_in(&segment, 0, 77)? && !pattern.is_in(&segment, 0, 78)?);
            for at in [0, len / 2, len.saturating_sub(9), len - 1] {
                let right = segment.get(at)?;
                segment.copy_from(at, &[right ^ 4])?;
                assert!(!pattern.is_in(&segment, 0, 77)?, "byte {at} of {len}");
                segment.copy_from(at, &[right])?;
            }
        }
        Ok(())
    }
}
