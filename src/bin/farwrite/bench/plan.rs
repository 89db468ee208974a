//! What is to be measured. Rank 0 gives its plan to every other rank.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The most blocks in a list, and the bytes above which a list has fewer.
const LIST_BLOCKS: usize = 1024;
const LIST_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    Write,
    WriteNotify,
    Read,
    Atomic,
    Channel,
    Blocks,
    Allreduce,
    Allgather,
    ReduceScatter,
    Broadcast,
    AllToAll,
    Reduce,
    Gather,
    Scatter,
    Barrier,
}

impl Op {
    pub fn is_collective(self) -> bool {
        self >= Self::Allreduce
    }

    /// Whether its size is the user's to choose.
    pub fn has_size(self) -> bool {
        !matches!(self, Self::Atomic | Self::Barrier)
    }

    /// Whether it cuts its longer buffer into a part for each rank.
    pub fn has_parts(self) -> bool {
        matches!(self, Self::Allgather | Self::ReduceScatter | Self::AllToAll | Self::Gather | Self::Scatter)
    }

    /// Its bus bandwidth over its rate, as nccl-tests defines that: what the busiest link must carry for each byte.
    pub fn bus_factor(self, ranks: usize) -> Option<f64> {
        let others = (ranks as f64 - 1.0) / ranks as f64;
        match self {
            Self::Allreduce => Some(2.0 * others),
            _ if self.has_parts() => Some(others),
            _ => self.is_collective().then_some(1.0),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pattern {
    /// Every pair in each direction, in rounds of disjoint pairs
    Pairs,
    /// Every pair in each direction, one at a time
    Serial,
    /// Every pair in both directions at once, in rounds of disjoint pairs
    Bidirectional,
    /// All other ranks to one at once, for each rank in turn
    Incast,
    /// The lower half of the ranks to the upper half at once, and then back
    Bisection,
}

impl Pattern {
    /// Whether its point is that streams compete, so that they must start together and their rates add up.
    pub fn competes(self) -> bool {
        !matches!(self, Self::Pairs | Self::Serial)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verify {
    /// The last message of each half whole, and the ends of those that a receiver sees
    Sampled,
    /// Every byte of every message. The link rests while they are checked
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// Allocated by the pool
    Pool,
    /// The program's own, registered
    Own,
    /// On a GPU: each rank of a host takes the next
    Cuda,
}

macro_rules! display_as_typed {
    ($($kind:ty),*) => {$(
        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.to_possible_value().expect("no value is hidden").get_name())
            }
        }
    )*};
}

display_as_typed!(Op, Pattern, Verify, Memory);

/// One operation at one size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Case {
    pub op: Op,
    pub bytes: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub ops: Vec<Op>,
    pub sizes: Vec<usize>,
    pub memory: Memory,
    pub verify: Verify,
    pub queues: usize,
    pub batch: usize,
    pub duration: Duration,
    pub warmup: Duration,
    /// Makes each row a soak.
    pub interval: Option<Duration>,
    /// With none, the first rank measures towards the last.
    pub pattern: Option<Pattern>,
    pub all_pairs: bool,
    pub each_device: bool,
}

impl Plan {
    /// The cases in their order, with each size rounded up to what its operation takes among `ranks`.
    pub fn cases(&self, ranks: usize) -> Vec<Case> {
        let mut cases = Vec::new();
        for &op in &self.ops {
            for &size in &self.sizes {
                let bytes = match op {
                    Op::Atomic => 8,
                    Op::Barrier => 0,
                    _ if op.has_parts() => size.next_multiple_of(4 * ranks),
                    _ if op.is_collective() => size.next_multiple_of(4),
                    _ => size,
                };
                if !cases.contains(&Case { op, bytes }) {
                    cases.push(Case { op, bytes });
                }
            }
        }
        cases
    }

    /// How many blocks a list has, if this case has lists.
    pub fn blocks(&self, case: Case) -> Option<usize> {
        (case.op == Op::Blocks).then(|| match self.batch {
            1 => (LIST_BYTES / case.bytes).clamp(2, LIST_BLOCKS),
            batch => batch,
        })
    }

    pub fn competes(&self) -> bool {
        self.pattern.is_some_and(Pattern::competes)
    }

    #[cfg(test)]
    pub fn sample() -> Self {
        Self {
            ops: vec![Op::Write],
            sizes: vec![1000],
            memory: Memory::Pool,
            verify: Verify::Sampled,
            queues: 1,
            batch: 1,
            duration: Duration::from_millis(500),
            warmup: Duration::ZERO,
            interval: None,
            pattern: Some(Pattern::Pairs),
            all_pairs: true,
            each_device: false,
        }
    }
}
