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
}

impl Runs {
    pub fn clear(&mut self) {
        self.runs.clear();
        self.bytes = 0;
    }

    /// Adds `len` bytes, as a part of the last run if they follow it at both ends.
    pub fn push(&mut self, near: usize, far: usize, len: usize) {
        self.bytes += len;
        match self.runs.last_mut() {
            Some(last) if near == last.near + last.len && far == last.far + last.len => last.len += len,
            _ if len == 0 => {}
            _ => self.runs.push(Run { near, far, len }),
        }
    }

    /// As [`push`](Self::push) for each of `count` blocks of `len` bytes, whose two offsets `place` gives. It stops at
    /// the first for which that gives nothing, and returns its number.
    #[inline]
    pub fn push_blocks(
        &mut self,
        len: usize,
        count: usize,
        place: impl Fn(usize) -> Option<(usize, usize)>,
    ) -> Result<Option<usize>> {
        heap::reserve(&mut self.runs, count)?;
        let mut run = Run { near: 0, far: 0, len: 0 };
        for number in 0..count {
            let Some((near, far)) = place(number) else { return Ok(Some(number)) };
            if near == run.near + run.len && far == run.far + run.len {
                run.len += len;
                continue;
            }
            if run.len > 0 {
                self.runs.push(run);
            }
            run = Run { near, far, len };
        }
        self.runs.extend(Some(run).filter(|run| run.len > 0));
        self.bytes += len * count;
        Ok(None)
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
        assert_eq!(runs.push_blocks(10, 6, |at| Some((near[at] * 10, far[at] * 10))), Ok(None));
        let run = |near, far, len| Run { near, far, len };
        assert_eq!(*runs, [run(0, 40, 30), run(70, 70, 10), run(80, 90, 10), run(30, 100, 10)]);
        assert_eq!(*runs.packed().unwrap(), [run(0, 40, 40), run(40, 90, 20)]);
        assert_eq!(runs.bytes(), 60);
    }
}
