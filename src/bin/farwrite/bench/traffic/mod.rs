//! The timed loops, and the checks of what they moved. They use the library as any program would.

mod allreduce;
mod check;
mod collective;
mod memory;
mod meter;
mod pace;
mod pair;
mod slots;
mod stamped;

use std::time::Duration;

use farwrite::{Group, Peer, Result};

pub use check::{Checker, Wrong};
pub use memory::{Allocator, prepare};
pub use meter::{Meter, Timings};
pub use pace::Leader;

use super::plan::{Case, Op, Plan, Verify};

/// One rank's part in one row.
pub struct Work<'a> {
    /// The same at every rank of the row, and at no other row.
    pub id: u64,
    pub plan: &'a Plan,
    pub case: Case,
    pub allocator: &'a Allocator,
    pub checker: &'a Checker<'a>,
    /// At the rank that starts each exchange, and whose clock counts.
    pub leader: Option<Leader<'a>>,
}

/// The longest that a sound rank takes to set up the memory of a row.
pub fn set_up_time(plan: &Plan, case: Case) -> Duration {
    let bytes = case.bytes * plan.queues * plan.blocks(case).unwrap_or(1);
    Duration::from_secs_f64(bytes as f64 / pace::SET_UP_BYTES_PER_SECOND)
}

/// `crowd` is how many rows the busier of the two ranks has at once.
pub fn between(work: &Work<'_>, peer: &Peer, crowd: usize) -> Result<()> {
    match (work.case.op, work.plan.verify) {
        // Every value that an atomic returns is checked anyway.
        (Op::Atomic, _) => pace::run(work, &mut stamped::Stamped::new(work, peer, crowd)?),
        (Op::Blocks, _) | (_, Verify::All) => pace::run(work, &mut slots::Slots::new(work, peer, crowd)?),
        _ => pace::run(work, &mut stamped::Stamped::new(work, peer, crowd)?),
    }
}

pub fn among(work: &Work<'_>, group: Group) -> Result<()> {
    match (work.case.op, work.plan.verify) {
        (Op::Allreduce, Verify::Sampled) => pace::run(work, &mut allreduce::Sums::new(work, group)?),
        _ => pace::run(work, &mut collective::Calls::new(work, group)?),
    }
}
