//! How large a slice is, and how long a path will take over it.

use std::time::Duration;

/// Up to this size an operation stays on one rail. No slice but the last is smaller.
pub(super) const SMALL: usize = 64 << 10;
const LARGEST_SLICE: usize = 512 << 10;
/// A path's speed is that of about this many of its latest bytes.
const HISTORY: f64 = (4 << 20) as f64;
/// What a tick leaves of the slowness of a path that has carried no slice in it.
const FORGIVEN: f64 = 0.7;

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
    /// It has delivered a slice since the last tick.
    pub was_used: bool,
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

    pub fn deliver(&mut self, bytes: usize, now: Duration) {
        let kept = HISTORY / (HISTORY + bytes as f64);
        self.bytes = self.bytes * kept + bytes as f64;
        self.seconds = self.seconds * kept + now.saturating_sub(self.since).as_secs_f64();
        self.since = now;
        self.was_used = true;
    }

    /// Without this, a path that was slow once would never get the slice that shows it to be fast again.
    pub fn forgive(&mut self) {
        self.seconds *= FORGIVEN;
    }
}
