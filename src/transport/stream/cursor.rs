//! How far a payload has got that lies in many places.

use std::ops::Range;
use std::sync::Arc;

use crate::transport::Runs;

/// A place in the near ends of some runs of a list.
pub(super) struct Cursor {
    runs: Arc<Runs>,
    left: Range<usize>,
    /// The bytes that have been passed of the first run that is left.
    passed: usize,
}

impl Cursor {
    pub fn new(runs: &Arc<Runs>, range: Range<usize>) -> Self {
        Self { runs: runs.clone(), left: range, passed: 0 }
    }

    pub fn is_at_end(&self) -> bool {
        self.left.is_empty()
    }

    /// The offset and length of each piece that is left, up to `most` bytes in all.
    pub fn pieces(&self, mut most: usize) -> impl Iterator<Item = (usize, usize)> {
        let mut passed = self.passed;
        self.runs[self.left.clone()].iter().map_while(move |run| {
            let passed = std::mem::take(&mut passed);
            let len = most.min(run.len - passed);
            most -= len;
            (len > 0).then_some((run.near + passed, len))
        })
    }

    pub fn advance(&mut self, bytes: usize) {
        self.passed += bytes;
        while !self.is_at_end() && self.passed >= self.runs[self.left.start].len {
            self.passed -= self.runs[self.left.start].len;
            self.left.start += 1;
        }
    }
}
