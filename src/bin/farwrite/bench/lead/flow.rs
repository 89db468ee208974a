//! A row while it is measured: what each of its ranks has reported.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::bench::counters;
use crate::bench::messages::{Account, Cause, Failure, Member, Outcome, Path, Sample};
use crate::bench::plan::{Case, Plan};
use crate::bench::row::{Counters, Place, Row};
use crate::bench::traffic::{Timings, Wrong};

/// A rank, and under `--each-device` which of its NICs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct End {
    pub rank: usize,
    pub nic: Option<usize>,
}

struct Part {
    end: End,
    path: Option<Path>,
    counters: Option<Counters>,
    is_done: bool,
}

pub struct Flow {
    case: Case,
    /// The leader first. A pair's receiver is the second.
    parts: Vec<Part>,
    /// The `ranks` of its row.
    ranks: usize,
    pub timings: Option<Timings>,
    pub failure: Option<Failure>,
    pub wrong: Option<Wrong>,
    wrong_messages: u64,
    /// How often its leader has arrived at a point where it meets the rows that compete with it.
    pub arrivals: u32,
    /// The longest that a rank took to connect, and how long after the step's start the last one was done.
    pub connecting: Duration,
    pub took: Duration,
    /// When its leader last reported an interval, unless its silence since has been remarked on.
    pub last_heard: Option<Instant>,
}

impl Flow {
    pub fn new(case: Case, ends: &[End], ranks: usize) -> Self {
        let parts = ends.iter().map(|&end| Part { end, path: None, counters: None, is_done: false }).collect();
        let (timings, failure, wrong, wrong_messages, arrivals, connecting, took, last_heard) = Default::default();
        Self { case, parts, ranks, timings, failure, wrong, wrong_messages, arrivals, connecting, took, last_heard }
    }

    pub fn ends(&self) -> impl Iterator<Item = End> {
        self.parts.iter().map(|part| part.end)
    }

    pub fn leader(&self) -> usize {
        self.parts[0].end.rank
    }

    /// The ranks that have yet to report their outcome.
    pub fn busy_ranks(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter(|part| !part.is_done).map(|part| part.end.rank)
    }

    pub fn is_done(&self) -> bool {
        self.busy_ranks().next().is_none()
    }

    /// Ends it before it has begun.
    pub fn skip(&mut self, failure: Failure) {
        self.failure = Some(failure);
        for part in &mut self.parts {
            part.is_done = true;
        }
    }

    fn part(&mut self, rank: usize) -> Option<&mut Part> {
        self.parts.iter_mut().find(|part| part.end.rank == rank && !part.is_done)
    }

    pub fn note_path(&mut self, rank: usize, path: Path) {
        if let Some(part) = self.part(rank) {
            part.path = Some(path);
        }
    }

    /// Says whether this is the first failure, upon which the other ranks must be stopped.
    pub fn note_outcome(&mut self, rank: usize, outcome: Outcome) -> bool {
        let Some(part) = self.part(rank) else { return false };
        (part.is_done, part.counters) = (true, outcome.counters);
        self.timings = outcome.timings.or(self.timings);
        self.connecting = self.connecting.max(outcome.connecting);
        self.wrong_messages += outcome.wrong_messages;
        let Some(mut failure) = outcome.failure else { return false };
        if failure.cause == Cause::Local {
            failure.text = format!("at rank {rank}: {}", failure.text);
        }
        let is_first = self.failure.is_none();
        if self.failure.as_ref().is_none_or(|known| failure.cause < known.cause) {
            self.failure = Some(failure);
        }
        is_first
    }

    /// A row with all but its figures and counters.
    fn bare_row(&self, plan: &Plan, account: &Account) -> Row {
        let [src, dst] = [self.parts.first(), self.parts.last()].map(|part| part.expect("a row has two ranks"));
        let mut row = Row::new(plan, self.case, self.ranks, place(src, account), place(dst, account));
        let mut paths = self.parts.iter().filter_map(|part| part.path.as_ref());
        if let Some(path) = paths.clone().next() {
            row.transport.clone_from(&path.transport);
        }
        row.fallback = paths.find_map(|path| path.fallback.clone());
        row.wrong = self.wrong;
        row
    }

    /// An interval has the counters of its leader alone.
    pub fn interval_row(&self, plan: &Plan, account: &Account, sample: Sample) -> Row {
        let mut row = self.bare_row(plan, account);
        row.interval_s = Some(sample.span.map(|time| time.as_millis() as f64 / 1e3));
        row.set_figures(&sample.timings);
        row.counters = sample.counters.unwrap_or_default();
        row
    }

    pub fn row(&self, plan: &Plan, account: &Account) -> Row {
        let mut row = self.bare_row(plan, account);
        row.wrong_messages = Some(self.wrong_messages).filter(|&count| count > 0);
        row.rails = self.parts[0].path.as_ref().map(|path| path.rails.clone()).unwrap_or_default();
        // Ranks of one host may have read the same counters.
        let mut seen = HashSet::new();
        for part in &self.parts {
            let Member { host, ips, .. } = &account.members[&part.end.rank];
            if seen.insert((host, ips, part.path.as_ref().map(|path| &path.device))) {
                counters::add(&mut row.counters, part.counters.as_ref().unwrap_or(&Counters::new()));
            }
        }
        match (&self.failure, &self.timings) {
            (None, Some(timings)) => row.set_figures(timings),
            (failure, _) => row.error = failure.as_ref().map(|failure| failure.text.clone()),
        }
        row
    }
}

fn place(part: &Part, account: &Account) -> Place {
    let (member, path) = (&account.members[&part.end.rank], part.path.as_ref());
    let named = part.end.nic.map(|nic| member.nics[nic].name.clone());
    Place {
        rank: part.end.rank,
        host: member.host.clone(),
        device: named.or_else(|| path?.device.clone()),
        interface: path.and_then(|path| path.interface.clone()),
        link_gbit_per_s: path.and_then(|path| path.link_gbit_per_s),
        counters: part.counters.clone(),
    }
}
