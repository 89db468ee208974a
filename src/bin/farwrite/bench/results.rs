//! The rows of a run, kept for its verdict and its page.

use std::collections::{BTreeMap, HashMap};

use super::plan::{Case, Op, Plan};
use super::row::{Place, Row};

/// A rank, with its NIC if the run tests each alone.
pub type End<'a> = (usize, Option<&'a str>);

/// What is kept of an interval. A long soak has millions.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub span: [f64; 2],
    pub gb_per_s: f64,
    pub max_ns: u64,
}

type SoakKey = (Case, [(usize, Option<String>); 2]);

pub struct Results {
    pub plan: Plan,
    /// Whole rows, without their intervals.
    pub rows: Vec<Row>,
    moments: HashMap<SoakKey, Vec<Moment>>,
}

impl Results {
    pub fn new(plan: Plan) -> Self {
        Self { plan, rows: Vec::new(), moments: HashMap::new() }
    }

    pub fn add(&mut self, row: Row) {
        let Some(span) = row.interval_s else { return self.rows.push(row) };
        let moment = Moment { span, gb_per_s: row.gb_per_s.unwrap_or(0.0), max_ns: row.max_ns.unwrap_or(0) };
        self.moments.entry(self.soak_key(&row)).or_default().push(moment);
    }

    fn soak_key(&self, row: &Row) -> SoakKey {
        (row.case(), self.link(row).map(|(rank, nic)| (rank, nic.map(str::to_owned))))
    }

    /// The intervals of a row, in order.
    pub fn moments(&self, row: &Row) -> &[Moment] {
        self.moments.get(&self.soak_key(row)).map_or(&[], Vec::as_slice)
    }

    pub fn end<'a>(&self, place: &'a Place) -> End<'a> {
        (place.rank, place.device.as_deref().filter(|_| self.plan.each_device))
    }

    pub fn link<'a>(&self, row: &'a Row) -> [End<'a>; 2] {
        [self.end(&row.src), self.end(&row.dst)]
    }

    /// The rows between two ranks.
    pub fn pair_rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| !row.op.is_collective())
    }

    /// For each operation, the rows whose rates are judged: those at its largest size.
    ///
    /// An atomic's 8 bytes say nothing of bandwidth, so it counts only if nothing else was asked for.
    pub fn largest(&self) -> BTreeMap<Op, Vec<&Row>> {
        let has_sizes = self.plan.ops.iter().any(|op| op.has_size());
        let mut rows = self.at_size(|bytes| bytes >= self.plan.sizes.iter().copied().max().unwrap_or(0));
        rows.retain(|&op, _| op.has_size() || op == Op::Atomic && !has_sizes);
        rows
    }

    /// For each operation, the rows whose latencies are judged: those at its smallest size.
    pub fn smallest(&self) -> BTreeMap<Op, Vec<&Row>> {
        let mut least = HashMap::<Op, usize>::new();
        for row in &self.rows {
            least.entry(row.op).and_modify(|bytes| *bytes = row.bytes.min(*bytes)).or_insert(row.bytes);
        }
        let mut rows = self.at_size(|_| true);
        for (op, rows) in &mut rows {
            rows.retain(|row| row.bytes == least[op]);
        }
        rows
    }

    fn at_size(&self, is_wanted: impl Fn(usize) -> bool) -> BTreeMap<Op, Vec<&Row>> {
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for row in self.rows.iter().filter(|row| !row.op.has_size() || is_wanted(row.bytes)) {
            rows.entry(row.op).or_default().push(row);
        }
        rows
    }

    /// The rows that hosts and links are ranked by: those of the first operation in pairs, at its largest size.
    pub fn ranked(&self) -> Vec<&Row> {
        let mut largest = self.largest();
        self.plan.ops.iter().filter(|op| !op.is_collective()).find_map(|op| largest.remove(op)).unwrap_or_default()
    }

    #[cfg(test)]
    pub fn sample(rows: Vec<Row>) -> Self {
        Self { rows, ..Self::new(Plan::sample()) }
    }
}

/// The upper one, if there are two.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quartile(values, 2)
}

pub fn upper_quartile(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quartile(values, 3)
}

fn quartile(values: impl IntoIterator<Item = f64>, number: usize) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() * number / 4).copied()
}
