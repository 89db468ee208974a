//! The bytes that are moved, and finding the first that came wrong.

use std::cell::Cell;
use std::ops::Range;

use farwrite::{Result, Segment};
use serde::{Deserialize, Serialize};

/// A payload that starts a whole number of lines further on, up to `SHIFTS`, differs in every byte.
pub const LINE: usize = 64;
/// Prime, so that a slip by any power of two shows.
pub const SHIFTS: usize = 251;
const PERIOD: usize = LINE * SHIFTS;
/// What is copied at once.
const PIECE: usize = 16 * PERIOD;

/// A byte that is not what was sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrong {
    /// The rank that received it.
    pub rank: usize,
    /// The row's messages or calls are numbered from 0, warm-up included.
    pub message: u64,
    /// Within the message.
    pub offset: usize,
    pub expected: u8,
    pub found: u8,
}

/// The place of a wrong byte, what belongs there, and what is there.
pub type Difference = (usize, u8, u8);

pub fn difference(expected: &[u8], found: &[u8]) -> Option<Difference> {
    if expected == found {
        return None;
    }
    let at = expected.iter().zip(found).position(|(expected, found)| expected != found)?;
    Some((at, expected[at], found[at]))
}

/// Counts one rank's wrong messages in one row, and tells of the first at once, in case the row then fails.
pub struct Checker<'a> {
    rank: usize,
    count: Cell<u64>,
    tell: &'a dyn Fn(Wrong),
}

impl<'a> Checker<'a> {
    pub fn new(rank: usize, tell: &'a dyn Fn(Wrong)) -> Self {
        Self { rank, count: Cell::new(0), tell }
    }

    pub fn note(&self, message: u64, difference: Option<Difference>) {
        if let Some((offset, expected, found)) = difference
            && self.count.replace(self.count.get() + 1) == 0
        {
            (self.tell)(Wrong { rank: self.rank, message, offset, expected, found });
        }
    }

    pub fn wrong_messages(&self) -> u64 {
        self.count.get()
    }
}

/// An endless run of bytes, none of which is zero.
pub struct Payload {
    /// Long enough for a piece that starts anywhere in the first period.
    start: Vec<u8>,
    scratch: Vec<u8>,
}

pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

impl Payload {
    pub fn new(seed: u64) -> Self {
        let line: Vec<_> = (0..LINE as u64).map(|index| mix(seed << 6 | index) as usize % SHIFTS).collect();
        let period: Vec<_> = (0..PERIOD).map(|at| ((line[at % LINE] + 97 * (at / LINE)) % SHIFTS + 1) as u8).collect();
        Self { start: period.repeat(PIECE / PERIOD + 1), scratch: vec![0; PIECE] }
    }

    pub fn fill(&self, segment: &Segment<u8>) -> Result<()> {
        let len = segment.len();
        (0..len).step_by(PIECE).try_for_each(|at| segment.copy_from(at, &self.start[..PIECE.min(len - at)]))
    }

    /// The first byte of `place` that is not as this is from byte `from` on.
    pub fn compare(&mut self, from: usize, segment: &Segment<u8>, place: Range<usize>) -> Result<Option<Difference>> {
        for done in (0..place.len()).step_by(PIECE) {
            let found = &mut self.scratch[..PIECE.min(place.len() - done)];
            segment.copy_to(place.start + done, &mut *found)?;
            if let Some((at, expected, found)) = difference(&self.start[from % PERIOD..][..found.len()], found) {
                return Ok(Some((done + at, expected, found)));
            }
        }
        Ok(None)
    }
}

/// Where a message carries its sequence number, at each end.
#[derive(Clone, Copy)]
pub struct Stamps {
    len: usize,
    width: usize,
    tail: Option<usize>,
}

impl Stamps {
    pub fn new(len: usize) -> Self {
        Self { len, width: len.min(8), tail: (len >= 16).then(|| len - 8) }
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
    pub fn are_in(self, segment: &Segment<u8>, stamp: u64) -> Result<bool> {
        let (mut found, expected) = ([0; 8], stamp.to_le_bytes());
        if self.width < 8 {
            segment.copy_to(0, &mut found[..self.width])?;
            return Ok(found[..self.width] == expected[..self.width]);
        }
        // The tail first, since polling the head would fight the writer for a line that it has yet to fill.
        let mut is_at = |at| segment.copy_to(at, &mut found).map(|()| found == expected);
        Ok(self.tail.map_or(Ok(true), &mut is_at)? && is_at(0)?)
    }

    /// The first wrong byte of the message at `start`, which should be `payload` with `stamp` at both ends.
    pub fn compare(
        self,
        payload: &mut Payload,
        segment: &Segment<u8>,
        start: usize,
        stamp: u64,
    ) -> Result<Option<Difference>> {
        let moved = |by: usize| move |(at, expected, found): Difference| (by + at, expected, found);
        let stamp_at = |at: usize| {
            let found = &mut [0; 8][..self.width];
            segment.copy_to(start + at, &mut *found)?;
            Ok(difference(&stamp.to_le_bytes()[..self.width], found).map(moved(at)))
        };
        let body = payload.compare(self.width, segment, start + self.width..start + self.tail.unwrap_or(self.len))?;
        let tail: Result<_> = self.tail.map_or(Ok(None), stamp_at);
        Ok(stamp_at(0)?.or(body.map(moved(self.width))).or(tail?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_found_where_it_is() -> Result<()> {
        let node = farwrite::Node::listen("127.0.0.1:0")?;
        for len in [1, 8, 12, 16, PERIOD + 3, 2 * PIECE + 100] {
            let (segment, mut payload) = (node.pool().alloc::<u8>(&len.to_string(), len)?, Payload::new(1));
            payload.fill(&segment)?;
            Stamps::new(len).put(&segment, 77)?;
            let mut compare = |stamp| Stamps::new(len).compare(&mut payload, &segment, 0, stamp);
            assert_eq!((compare(77)?, compare(78)?), (None, Some((0, 78, 77))));
            for at in [0, len / 2, len.saturating_sub(9), len - 1] {
                let right = segment.get(at)?;
                segment.copy_from(at, &[right ^ 4])?;
                assert_eq!(compare(77)?, Some((at, right, right ^ 4)), "byte {at} of {len}");
                segment.copy_from(at, &[right])?;
            }
        }
        Ok(())
    }

    #[test]
    fn a_shifted_payload_differs_in_every_byte_and_none_is_zero() {
        let bytes = Payload::new(5).start;
        for shift in 1..SHIFTS {
            assert!(bytes.iter().zip(&bytes[shift * LINE..]).take(PERIOD).all(|(a, b)| a != b && *a != 0));
        }
    }
}
