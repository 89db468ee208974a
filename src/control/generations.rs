//! How two nodes tell apart the jobs that they share. [`jobs`](super::jobs) has the rules.

use std::collections::{HashMap, VecDeque};

use super::message::{Label, News};

/// What one session knows of those jobs.
#[derive(Default)]
pub(super) struct Generations {
    /// By key, the generation of the next job.
    pub next: HashMap<u64, u64>,
    /// What the peer has said about jobs that are not made here yet.
    pub early: VecDeque<(Label, News)>,
}
