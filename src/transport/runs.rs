//! The pieces of an operation that moves many at once.

use crate::error::Result;
use crate::memory::heap;

/// Bytes that are contiguous at both ends. The offsets count from the operation's local memory and from its offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Run {
    pub near: usize,
    pub far: usize,
    pub len: usize,
}

/// The runs of one operation, in the order given. None is empty, and none continues the one before it.
#[derive(Debug, Default)]
pub(crate) struct Runs {
    runs: Vec<Run>,
    bytes: usize,
    /// It is one list of a transfer that is too large for the cache, however short it is itself.
    pub is_part_of_huge: bool,
    /// No run ends past this at the near end, and none is longer than `longest`.
    near_end: usize,
    longest: usize,
}

impl Runs {
    /// `len` bytes at the start of both ends.
    pub fn one(len: usize) -> Self {
        let mut runs = Self::default();
        runs.push(0, 0, len);
        runs
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        (self.bytes, self.near_end, self.longest) = (0, 0, 0);
    }

    /// Adds `len` bytes, as a part of the last run if they follow it at both ends.
    pub fn push(&mut self, near: usize, far: usize, len: usize) {
        if len == 0 {
            return;
        }
        let run_len = match self.runs.last_mut() {
            Some(last) if near == last.near + last.len && far == last.far + last.len => {
                last.len += len;
                last.len
            }
            _ => {
                self.runs.push(Run { near, far, len });
                len
            }
        };
        self.bytes += len;
        self.near_end = self.near_end.max(near.saturating_add(len));
        self.longest = self.longest.max(run_len);
    }

    /// Becomes the runs of `blocks` of `len` bytes, which is not 0. Each is a pair of a near and a far index. False
    /// means that one is not below its limit, and then no run is left. Each index is read once, so it may be changing.
    #[inline(never)]
    pub fn set_blocks(
        &mut self,
        len: usize,
        blocks: impl ExactSizeIterator<Item = (usize, usize)>,
        limits: (usize, usize),
    ) -> Result<bool> {
        let count = blocks.len();
        // The last list's runs serve as room, which is much quicker to fill than to push to.
        let missing = count.saturating_sub(self.runs.len());
        heap::reserve(&mut self.runs, missing)?;
        self.runs.resize(count, Run { near: 0, far: 0, len: 0 });
        self.longest = len;
        let (room, mut used) = (&mut self.runs[..], 0);
        // Where the last run ends at the far end. No block starts here.
        let mut far_end = usize::MAX;
        for (near, far) in blocks {
            if near >= limits.0 || far >= limits.1 {
                self.clear();
                return Ok(false);
            }
            let (near, far) = (near * len, far * len);
            if far == far_end && near == room[used - 1].near + room[used - 1].len {
                std::hint::cold_path();
                room[used - 1].len += len;
                self.longest = self.longest.max(room[used - 1].len);
            } else {
                room[used] = Run { near, far, len };
                used += 1;
            }
            far_end = far + len;
        }
        self.runs.truncate(used);
        self.bytes = len * count;
        self.near_end = limits.0 * len;
        Ok(true)
    }

    /// The same runs at the far end, with their bytes side by side at the near one.
    pub fn packed(&self) -> Result<Self> {
        let mut packed = Self::default();
        heap::reserve(&mut packed.runs, self.runs.len())?;
        for run in &self.runs {
            packed.push(packed.bytes, run.far, run.len);
        }
        Ok(packed)
    }

    /// The runs of up to `len` bytes from `place`, and no more than `most` of them. A place is a run's index and an
    /// offset into that run, and this moves it past them.
    pub fn part(&self, place: &mut (usize, usize), len: usize, most: usize) -> Self {
        let (index, passed) = place;
        let mut part = Self { near_end: self.near_end, longest: self.longest.min(len), ..Self::default() };
        part.runs.reserve(most.min(self.runs.len() - *index).min(len / self.longest + 2));
        while part.bytes < len && part.runs.len() < most {
            let run = self.runs[*index];
            let taken = (run.len - *passed).min(len - part.bytes);
            part.runs.push(Run { near: run.near + *passed, far: run.far + *passed, len: taken });
            part.bytes += taken;
            *passed += taken;
            if *passed == run.len {
                (*index, *passed) = (*index + 1, 0);
            }
        }
        part
    }

    /// Whether every run lies in `local` bytes at the near end, and has no more than `most`.
    pub fn all_fit(&self, local: usize, most: usize) -> bool {
        self.near_end <= local && self.longest <= most
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn capacity(&self) -> usize {
        self.runs.capacity()
    }
}

impl std::ops::Deref for Runs {
    type Target = [Run];

    #[inline]
    fn deref(&self) -> &[Run] {
        &self.runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_are_neighbours_at_both_ends_become_one_run() {
        let (near, far) = ([0, 1, 2, 7, 8, 3], [4, 5, 6, 7, 9, 10]);
        let mut runs = Runs::default();
        assert_eq!(runs.set_blocks(10, near.into_iter().zip(far), (9, 11)), Ok(true));
        let run = |near, far, len| Run { near, far, len };
        assert_eq!(*runs, [run(0, 40, 30), run(70, 70, 10), run(80, 90, 10), run(30, 100, 10)]);
        assert_eq!(*runs.packed().unwrap(), [run(0, 40, 40), run(40, 90, 20)]);
        assert_eq!(runs.bytes(), 60);
        assert!(runs.all_fit(90, 30) && !runs.all_fit(89, 30) && !runs.all_fit(90, 29));
        let packed = runs.packed().unwrap();
        assert!(packed.all_fit(60, 40) && !packed.all_fit(59, 40) && !packed.all_fit(60, 39));
    }
}
