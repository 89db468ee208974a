//! The ranks' reports of who had gone before them, from which the first failure is told from those that it caused.

use std::fs::File;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};

/// A file in memory, to which a rank's `Job` appends lines `REPORTER GONE`. A sandbox may refuse to make one, and
/// then the order of the exits is all that is known.
pub struct Losses(Option<File>);

impl Losses {
    pub const VARIABLE: &str = "FARWRITE_RUN_LOSSES";

    pub fn new() -> Self {
        Self(memfd_create("farwrite-losses-1", MemfdFlags::CLOEXEC).ok().map(File::from))
    }

    /// Empty without a file.
    pub fn path(&self) -> String {
        self.0.as_ref().map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())).unwrap_or_default()
    }

    /// Pairs of a rank that reports and a rank that it saw gone.
    pub fn read(&self) -> Vec<(u32, u32)> {
        let pair = |line: &str| {
            let (reporter, gone) = line.split_once(' ')?;
            reporter.parse().ok().zip(gone.parse().ok())
        };
        std::fs::read_to_string(self.path()).unwrap_or_default().lines().filter_map(pair).collect()
    }
}
