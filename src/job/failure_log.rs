//! Telling `farwrite run` which ranks had gone before this one.
//!
//! A rank that fails closes its connections before it exits, so the ranks that fail for that reason often exit before
//! it. The order of exits alone would blame one of them.

use std::fs::{self, OpenOptions};
use std::io::Write;

use crate::config::variable;

/// One rank's handle on the file in memory that `farwrite run` keeps for the whole job. The rank's `Job` owns it.
///
/// Each rank appends a line `REPORTER GONE` for each rank that it has seen go, and the supervisor reads them all.
pub(super) struct FailureLog {
    path: String,
    rank: usize,
}

impl FailureLog {
    /// `None` unless `farwrite run` started this process as `rank`.
    pub fn open(rank: usize) -> Option<Self> {
        let path = variable("FARWRITE_RUN_LOSSES")?;
        if variable("FARWRITE_RANK")? != rank.to_string() {
            return None;
        }
        // In another PID namespace the path could lead to some other process's file.
        let file = fs::read_link(&path).ok()?;
        let is_ours = file.to_str()?.starts_with("/memfd:farwrite-losses-1 ");
        is_ours.then_some(Self { path, rank })
    }

    /// Records that these ranks have gone. A failure is ignored, since the supervisor then only knows less.
    pub fn report(&self, gone: impl IntoIterator<Item = usize>) {
        let lines: String = gone.into_iter().map(|gone| format!("{} {gone}\n", self.rank)).collect();
        if lines.is_empty() {
            return;
        }
        if let Ok(mut file) = OpenOptions::new().append(true).open(&self.path) {
            // One write, so that the lines of different ranks do not mix.
            let _ = file.write(lines.as_bytes());
        }
    }
}
