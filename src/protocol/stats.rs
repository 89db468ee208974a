//! A queue's counts, which are for people to read. No protocol depends on them.

/// What this node has done towards one peer, over all its queues and channels.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Writes, notifications, reads, atomics and messages that were accepted.
    pub operations: u64,
    /// The payload of those operations.
    pub bytes: u64,
    /// Times that a post had to wait for room or for credit.
    pub stalls: u64,
    /// Operations that timed out or failed. Bad arguments are not counted.
    pub errors: u64,
}

impl Stats {
    #[inline(always)]
    pub(crate) fn count(&mut self, bytes: usize) {
        self.operations += 1;
        self.bytes += bytes as u64;
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.operations += other.operations;
        self.bytes += other.bytes;
        self.stalls += other.stalls;
        self.errors += other.errors;
    }
}
