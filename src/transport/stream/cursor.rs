//! How far a payload has got that lies in many places.

use std::ops::Range;
use std::sync::Arc;

use crate::memory::{Span, SpanMut, Stores};
use crate::transport::{Run, Runs};

/// Scattered blocks miss the cache, so one is fetched while this many earlier ones are copied.
const RUNS_AHEAD: usize = 4;

/// A place in the near ends of some runs of a list.
#[derive(Clone)]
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

    /// The mean length of a run in the whole list.
    pub fn mean_run(&self) -> usize {
        self.runs.bytes() / self.runs.len().max(1)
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

    /// Fills `packed` from the next pieces of `memory`, and passes them.
    pub fn gather(&mut self, memory: Span<'_>, packed: SpanMut<'_>, stores: Stores<'_>) {
        let fetch = |run: &Run| memory.prefetch(run.near, run.len);
        self.walk(packed.len(), fetch, |offset, at, len| stores.copy(memory.part(offset, len), packed.after(at)));
    }

    /// Copies the start of `packed` to the next pieces of `memory`, and passes them. It gives their bytes.
    pub fn scatter(&mut self, packed: Span<'_>, memory: SpanMut<'_>, stores: Stores<'_>) -> usize {
        let fetch = |run: &Run| stores.prefetch(memory, run.near, run.len);
        self.walk(packed.len(), fetch, |offset, at, len| {
            if at + RUNS_AHEAD * len < packed.len() {
                packed.prefetch(at + RUNS_AHEAD * len, len);
            }
            stores.copy(packed.part(at, len), memory.part(offset, len));
        })
    }

    /// Passes up to `most` bytes. `copy` gets each piece's offset, the bytes passed before it, and its length.
    #[inline]
    fn walk(&mut self, most: usize, fetch: impl Fn(&Run), copy: impl Fn(usize, usize, usize)) -> usize {
        let mut done = 0;
        while done < most && !self.is_at_end() {
            if let Some(ahead) = self.runs.get(self.left.start + RUNS_AHEAD) {
                fetch(ahead);
            }
            let run = self.runs[self.left.start];
            let len = (run.len - self.passed).min(most - done);
            copy(run.near + self.passed, done, len);
            done += len;
            self.passed += len;
            if self.passed == run.len {
                self.passed = 0;
                self.left.start += 1;
            }
        }
        done
    }
}
