//! How large a slice is, and how long a path will take over it.

use std::time::Duration;

/// Up to this size an operation stays on one rail. No slice but the last is smaller.
pub(super) const SMALL: usize = 64 << 10;
const LARGEST_SLICE: usize = 512 << 10;
/// A path's speed is that of about this many of its latest bytes.
const HISTORY: f64 = (4 << 20) as f64;
/// What is left of the slowness of a path each time that it has been passed over for a tick and for so many bytes.
const FORGIVEN: f64 = 0.7;
const FORGIVEN_AFTER: u64 = 8 << 20;

pub(crate) fn is_cut(len: usize) -> bool {
    len > SMALL
}

/// The size of the slices of `len` bytes, unless they are not cut. Two for each path let a slow one take less.
pub(super) fn slice_size(len: usize, paths: usize) -> Option<usize> {
    is_cut(len).then(|| len.div_ceil(2 * paths.max(1)).next_multiple_of(4096).clamp(SMALL, LARGEST_SLICE))
}

/// The speed at which one path has delivered slices, over the time in which it had any.
#[derive(Default)]
pub(super) struct Pace {
    bytes: f64,
    seconds: f64,
    /// The last delivery, or when the path last ceased to be idle.
    since: Duration,
    /// The bytes that all paths had delivered in slices when this one last did, or was last forgiven.
    passed_over_since: u64,
}

impl Pace {
    pub fn is_known(&self) -> bool {
        self.bytes > 0.0
    }

    /// In seconds. A path of unknown speed takes none, so that it is tried.
    pub fn time_for(&self, bytes: usize) -> f64 {
        if self.is_known() { bytes as f64 * self.seconds / self.bytes } else { 0.0 }
    }

    pub fn start(&mut self, now: Duration) {
        self.since = now;
    }

    /// `total` is what all paths have delivered in slices.
    pub fn deliver(&mut self, bytes: usize, now: Duration, total: u64) {
        let kept = HISTORY / (HISTORY + bytes as f64);
        self.bytes = self.bytes * kept + bytes as f64;
        self.seconds = self.seconds * kept + now.saturating_sub(self.since).as_secs_f64();
        self.since = now;
        self.passed_over_since = total;
    }

    /// Without this, a path that was slow once would never get the slice that shows it to be fast again. It goes by
    /// bytes, so that such trials are a small share of the work however slow the links are.
    pub fn forgive(&mut self, total: u64) {
        if self.is_known() && total - self.passed_over_since >= FORGIVEN_AFTER {
            self.passed_over_since = total;
            // A guess weighs little beside the next trial.
            (self.bytes, self.seconds) = (1.0, self.time_for(1) * FORGIVEN);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_path_is_forgiven_only_as_others_carry_much_and_one_trial_corrects_that() {
        let (mut pace, second) = (Pace::default(), Duration::from_secs(1));
        let seconds = |pace: &Pace| (pace.time_for(SMALL) * 100.0).round() / 100.0;
        (1..=100).for_each(|slices| pace.deliver(SMALL, second * slices, 0));
        (0..100).for_each(|_| pace.forgive(1 << 20));
        assert_eq!(seconds(&pace), 1.0);
        (1..=2).for_each(|times| pace.forgive(times * FORGIVEN_AFTER));
        assert_eq!(seconds(&pace), 0.49);
        pace.deliver(SMALL, second * 101, 2 * FORGIVEN_AFTER);
        assert_eq!(seconds(&pace), 1.0);
    }
}
