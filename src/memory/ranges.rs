//! A best-fit allocator of ranges, for bytes in an arena and for slots in the counter table.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Default)]
pub(crate) struct Ranges {
    len_at: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    used: usize,
}

impl Ranges {
    pub fn new(len: usize) -> Self {
        let mut ranges = Self::default();
        ranges.insert(0, len);
        ranges
    }

    /// The start of a free range of `len`, which must not be zero.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let &(free, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start, free);
        if free > len {
            self.insert(start + len, free - len);
        }
        self.used += len;
        Some(start)
    }

    /// Returns the start and the length of the free range that this one has become a part of.
    pub fn give_back(&mut self, mut start: usize, mut len: usize) -> (usize, usize) {
        self.used -= len;
        if let Some(&after) = self.len_at.get(&(start + len)) {
            self.remove(start + len, after);
            len += after;
        }
        if let Some((&at, &before)) = self.len_at.range(..start).next_back()
            && at + before == start
        {
            self.remove(at, before);
            start = at;
            len += before;
        }
        self.insert(start, len);
        (start, len)
    }

    pub fn is_unused(&self) -> bool {
        self.used == 0
    }

    fn insert(&mut self, start: usize, len: usize) {
        self.len_at.insert(start, len);
        self.by_len.insert((len, start));
    }

    fn remove(&mut self, start: usize, len: usize) {
        self.len_at.remove(&start);
        self.by_len.remove(&(len, start));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranges_never_overlap_and_are_refused_only_when_no_gap_fits(
            steps in prop::collection::vec((any::<bool>(), 1..40usize), 0..200),
        ) {
            let mut ranges = Ranges::new(256);
            let mut model = [false; 256];
            let mut held = Vec::new();
            for (takes, n) in steps {
                if takes {
                    let fits = model.split(|&taken| taken).any(|gap| gap.len() >= n);
                    let start = ranges.take(n);
                    prop_assert_eq!(start.is_some(), fits);
                    if let Some(start) = start {
                        prop_assert!(!model[start..start + n].contains(&true));
                        model[start..start + n].fill(true);
                        held.push((start, n));
                    }
                } else if !held.is_empty() {
                    let (start, len) = held.swap_remove(n % held.len());
                    ranges.give_back(start, len);
                    model[start..start + len].fill(false);
                }
                prop_assert_eq!(ranges.is_unused(), held.is_empty());
            }
        }
    }
}
