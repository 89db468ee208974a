//! Telling `farwrite run` which ranks had gone before this one.
//!
//! A rank that fails closes its connections before it exits, so the ranks that fail for that reason often exit before
//! it. The order of exits alone would blame one of them.

use std::fs::{self, OpenOptions};
use std::io::Write;

use crate::config::variable;

/// The supervisor's file in memory, which has a line `WITNESS GONE` for each report.
pub(super) struct Witness {
    path: String,
    rank: usize,
}

impl Witness {
    /// `None` unless `farwrite run` started this process as `rank`.
    pub fn new(rank: usize) -> Option<Self> {
        let path = variable("FARWRITE_RUN_LOSSES").filter(|_| variable("FARWRITE_RANK") == Some(rank.to_string()))?;
        // In another PID namespace the path could lead to some other process's file.
        fs::read_link(&path).ok()?.to_str()?.starts_with("/memfd:farwrite-losses-1 ").then_some(Self { path, rank })
    }

    pub fn report(&self, gone: impl IntoIterator<Item = usize>) {
        let lines: String = gone.into_iter().map(|gone| format!("{} {gone}\n", self.rank)).collect();
        if !lines.is_empty() {
            // Without it the supervisor only knows less.
            let _ = OpenOptions::new().append(true).open(&self.path).and_then(|mut file| file.write(lines.as_bytes()));
        }
    }
}
