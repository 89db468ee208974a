//! One result, as `--json` prints it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::output::record;
use super::plan::{Case, Memory, Op, Pattern, Plan, Verify};
use super::traffic::{Timings, Wrong};

/// A wait this long is a stall, unless it is under `STALL_FACTOR` times the median latency.
const SHORTEST_STALL_NS: u64 = 500_000_000;
const STALL_FACTOR: u64 = 10;

/// By how much each counter has risen. One that has not is left out.
pub type Counters = BTreeMap<String, u64>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Place {
    pub rank: usize,
    pub host: String,
    /// The RDMA port, or under `--each-device` the NIC of either kind.
    pub device: Option<String>,
    /// Over TCP, the one that the connection left by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// What the driver says of the port or interface.
    pub link_gbit_per_s: Option<f64>,
    /// This end's part of the row's counters. `None` if it has none that can be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counters>,
}

impl Place {
    pub fn nic(&self) -> Option<&str> {
        self.device.as_deref().or(self.interface.as_deref())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        match (self.host.as_str(), &self.device) {
            ("", _) => Ok(()),
            (host, None) => write!(f, " ({host})"),
            (host, Some(device)) => write!(f, " ({host} {device})"),
        }
    }
}

/// One of several rails, with the bytes that `src` has sent on it in this row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rail {
    pub src: String,
    pub dst: String,
    pub up: bool,
    pub bytes: u64,
}

/// The figures are null where `error` is set.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    pub op: Op,
    pub transport: String,
    pub memory: Memory,
    /// The route to the GPU memory at `dst`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    pub bytes: usize,
    /// The blocks in a list. `bytes` and `msgs_per_s` are of single blocks, and the latencies of whole lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<usize>,
    pub ranks: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<Pattern>,
    /// In a soak, the seconds of the row that this line covers. The line for the whole row has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_s: Option<[f64; 2]>,
    pub min_ns: Option<u64>,
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub p999_ns: Option<u64>,
    pub max_ns: Option<u64>,
    pub gb_per_s: Option<f64>,
    pub gbit_per_s: Option<f64>,
    pub msgs_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bus_gb_per_s: Option<f64>,
    /// The sum of the rows that competed with this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_gb_per_s: Option<f64>,
    /// Whether the bytes that were `checked` were right.
    pub verified: bool,
    pub checked: Verify,
    /// The first wrong byte, and how many messages had one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong: Option<Wrong>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong_messages: Option<u64>,
    pub counters: Counters,
    pub src: Place,
    pub dst: Place,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<Rail>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// When it ended, in UTC.
    pub date: String,
    pub command: String,
    pub version: String,
}

impl Row {
    /// A row with no figures yet.
    pub fn new(plan: &Plan, case: Case, ranks: usize, src: Place, dst: Place) -> Self {
        Self {
            op: case.op,
            transport: "none".into(),
            memory: plan.memory,
            route: None,
            bytes: case.bytes,
            blocks: plan.blocks(case),
            ranks,
            pattern: plan.pattern.filter(|_| !case.op.is_collective()),
            interval_s: None,
            min_ns: None,
            p50_ns: None,
            p99_ns: None,
            p999_ns: None,
            max_ns: None,
            gb_per_s: None,
            gbit_per_s: None,
            msgs_per_s: None,
            bus_gb_per_s: None,
            total_gb_per_s: None,
            verified: false,
            checked: plan.verify,
            wrong: None,
            wrong_messages: None,
            counters: Counters::new(),
            src,
            dst,
            rails: Vec::new(),
            fallback: None,
            error: None,
            date: record::now(),
            command: record::command(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    pub fn set_figures(&mut self, timings: &Timings) {
        [self.min_ns, self.p50_ns, self.p99_ns, self.p999_ns] = timings.latency_ns.map_or([None; 4], |ns| ns.map(Some));
        let rate = timings.per_second * self.bytes as f64 / 1e9;
        (self.gb_per_s, self.gbit_per_s, self.msgs_per_s) = (Some(rate), Some(rate * 8.0), Some(timings.per_second));
        self.max_ns = Some(timings.max_ns).filter(|&ns| ns > 0);
        self.bus_gb_per_s = self.op.bus_factor(self.ranks).map(|factor| factor * rate);
        self.route = timings.route.map(|route| route.to_string());
        self.verified = self.wrong.is_none();
    }

    pub fn case(&self) -> Case {
        Case { op: self.op, bytes: self.bytes }
    }

    /// Its rate, if its data was right.
    pub fn rate(&self) -> Option<f64> {
        self.gb_per_s.filter(|_| self.verified)
    }

    /// Its longest wait, if that is far more than its messages explain.
    pub fn stall_ns(&self) -> Option<u64> {
        self.max_ns.filter(|&ns| ns >= SHORTEST_STALL_NS.max(STALL_FACTOR * self.p50_ns.unwrap_or(0)))
    }

    /// Whose row it is, in words.
    pub fn ends(&self) -> String {
        match self.op.is_collective() {
            true => format!("the group of {} ranks", self.ranks),
            false => format!("{} to {}", self.src, self.dst),
        }
    }

    #[cfg(test)]
    pub fn sample(src: usize, dst: usize, gb_per_s: f64) -> Self {
        let place = |rank| Place { rank, host: format!("host{rank}"), ..Place::default() };
        let mut row = Self::new(&Plan::sample(), Case { op: Op::Write, bytes: 1000 }, 4, place(src), place(dst));
        let (latency_ns, busy) = (Some([1, 2, 3, 4]), Default::default());
        row.set_figures(&Timings { latency_ns, max_ns: 5, per_second: gb_per_s * 1e6, route: None, busy });
        Self { transport: "tcp".into(), ..row }
    }

    /// A row each way between any two of `ranks`, at the rate that `rate` gives them.
    #[cfg(test)]
    pub fn all_pairs(ranks: usize, rate: impl Fn(usize, usize) -> f64) -> Vec<Self> {
        let pairs = (0..ranks).flat_map(|src| (0..ranks).map(move |dst| (src, dst))).filter(|(src, dst)| src != dst);
        pairs.map(|(src, dst)| Self::sample(src, dst, rate(src, dst))).collect()
    }
}
