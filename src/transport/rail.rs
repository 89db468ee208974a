//! What a path does beside [`Path`], when it is one of several that a queue has to its peer.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{AnyPath, Atomics, Capabilities, LockedPath, Ordering, Path};
use crate::memory::Extent;

/// A path on one rail, whose work can move to another.
pub(crate) trait RailPath: Path {
    /// Has the next flush make a round trip, even if nothing has been posted.
    fn ping(&mut self);
    /// A number that rises while the far end is heard from.
    fn heard(&mut self) -> u64;
    /// Whether it should fail by itself in silence. Such a path is heard from only when a whole request completes.
    fn has_own_timer(&mut self) -> bool {
        false
    }
    /// The key under which `memory` can be used where it is.
    fn key(&mut self, memory: &Extent) -> Option<u32>;
}

/// What one end of a path has applied. It outlives that end, and is final once that has been dropped.
///
/// The far end counts notifications, notices and atomics. The near end counts a channel's credit.
#[derive(Default)]
pub(crate) struct Tally {
    applied: AtomicU64,
    /// The old value that the last atomic found.
    pub last_value: AtomicU64,
    /// Why the far end refused a command, which it would refuse on any other path too.
    pub refusal: OnceLock<String>,
}

impl Tally {
    /// One thread at a time serves an end, so this needs no locked instruction.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.applied.store(self.applied.load(Relaxed) + amount, Release);
    }

    pub fn applied(&self) -> u64 {
        self.applied.load(Acquire)
    }
}

/// What several paths can do as one. A NIC keeps no record of its atomics, so one whose answer is lost could be neither
/// repeated nor given up. They all go to the owner, on streams.
pub(crate) fn striped_capabilities(are_streams: bool) -> Capabilities {
    Capabilities {
        ordering: Ordering::WritesPass,
        needs_mapping: false,
        atomics: if are_streams { &[Atomics::Cpu, Atomics::SameNic, Atomics::OtherNic] } else { &[] },
        carries_notices: are_streams,
        longest_held: usize::MAX,
    }
}

/// A rail as its route describes it.
#[derive(Debug, Clone)]
pub(crate) struct RailEnds {
    pub local: String,
    pub remote: String,
    /// It carries nothing while another rail works.
    pub is_standby: bool,
}

impl AnyPath {
    fn on_rail(&mut self) -> &mut dyn RailPath {
        match self {
            Self::Verbs(path) => path,
            Self::Locked(LockedPath::Stream(path)) => path,
            Self::Shm(_) | Self::Locked(_) => unreachable!("no rail has such a path"),
        }
    }
}

impl RailPath for AnyPath {
    fn ping(&mut self) {
        self.on_rail().ping();
    }

    fn heard(&mut self) -> u64 {
        self.on_rail().heard()
    }

    fn has_own_timer(&mut self) -> bool {
        self.on_rail().has_own_timer()
    }

    fn key(&mut self, memory: &Extent) -> Option<u32> {
        self.on_rail().key(memory)
    }
}
