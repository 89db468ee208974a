//! What is wrong with single rows.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Limits;
use super::kind::Kind;
use super::median::{latency_ratios, rate_shares};
use crate::bench::baseline::Baseline;
use crate::bench::counters;
use crate::bench::output::format::{self, digits, percent, time};
use crate::bench::plan::{Op, Pattern};
use crate::bench::results::{Results, upper_quartile};
use crate::bench::row::Row;

/// A link under this share of the median rate, or over this many times the median latency, is an outlier.
pub const SLOW: f64 = 0.7;
const LAGGING: f64 = 3.0;
/// A row under this share of its baseline's speed has got worse.
const WORSE: f64 = 0.8;
/// An interval under this share of its row's upper quartile is a dip. A median would miss one that lasts.
const DIP: f64 = 0.5;
/// A stall this long is an outage.
const OUTAGE: Duration = Duration::from_secs(2);

pub struct Fault<'a> {
    pub kind: Kind,
    pub row: &'a Row,
    /// Orders the faults of one kind.
    pub gravity: f64,
    pub text: String,
}

#[derive(Default)]
pub struct Faults<'a> {
    pub list: Vec<Fault<'a>>,
    /// The operations that had a median or a baseline to be held against.
    pub compared: BTreeSet<Op>,
    /// How many rows the baseline lacks.
    pub not_in_baseline: usize,
}

impl<'a> Faults<'a> {
    pub fn find(results: &'a Results, limits: &Limits, baseline: Option<&Baseline>) -> Self {
        let mut faults = Self::default();
        for row in &results.rows {
            faults.of_outcome(row);
            faults.of_timeline(row, results, limits.outage.unwrap_or(OUTAGE));
            faults.of_counters(row);
        }
        let largest = results.largest();
        for rows in largest.values() {
            faults.of_rates(rows, limits);
        }
        for rows in results.smallest().values() {
            faults.of_latencies(rows, results, limits);
        }
        for (row, baseline) in results.rows.iter().filter(|row| row.verified).filter_map(|row| Some((row, baseline?))) {
            let is_largest = largest.get(&row.op).is_some_and(|rows| rows[0].bytes == row.bytes);
            faults.against_baseline(row, baseline, limits.min_percent.filter(|_| is_largest));
        }
        faults
    }

    fn note(&mut self, kind: Kind, row: &'a Row, gravity: f64, what: String) {
        self.list.push(Fault { kind, row, gravity, text: format!("{} {what}", format::case(row.case())) });
    }

    fn of_outcome(&mut self, row: &'a Row) {
        if let Some(wrong) = row.wrong {
            let count = row.wrong_messages.unwrap_or(1);
            let what = format!(
                "delivered wrong data in {}. The first wrong byte is at offset {} of message {}: rank {} found {:#04x} \
                 for {:#04x}",
                format::count(count as usize, "message"),
                wrong.offset,
                wrong.message,
                wrong.rank,
                wrong.found,
                wrong.expected,
            );
            self.note(Kind::WrongData, row, count as f64, what);
        }
        if let Some(error) = &row.error {
            self.note(Kind::Failed, row, 0.0, format!("failed: {error}"));
        }
        if let Some(reason) = &row.fallback {
            self.note(Kind::Fallback, row, 0.0, format!("fell back from verbs: {reason}"));
        }
        if let Some(rail) = row.rails.iter().find(|rail| !rail.up) {
            self.note(Kind::RailDown, row, 0.0, format!("ran with the rail from {} to {} down", rail.src, rail.dst));
        }
    }

    fn of_timeline(&mut self, row: &'a Row, results: &Results, outage: Duration) {
        let moments = results.moments(row);
        if let Some(ns) = row.stall_ns() {
            let kind = if Duration::from_nanos(ns) >= outage { Kind::Outage } else { Kind::Stall };
            let when = match moments.iter().max_by_key(|moment| moment.max_ns) {
                Some(moment) => format!("until about {} s into the row that ended at", moment.span[1]),
                None => "in the row that ended at".into(),
            };
            return self.note(
                kind,
                row,
                ns as f64,
                format!("stood still for {}, {when} {}", time(ns as f64), row.date),
            );
        }
        let usual = upper_quartile(moments.iter().map(|moment| moment.gb_per_s)).unwrap_or(0.0);
        let slowest = moments.iter().min_by(|a, b| a.gb_per_s.total_cmp(&b.gb_per_s));
        if let Some(dip) = slowest.filter(|moment| moment.gb_per_s < DIP * usual) {
            let (share, [from, to]) = (dip.gb_per_s / usual, dip.span);
            self.note(
                Kind::Dip,
                row,
                -share,
                format!("fell to {} of its usual rate from {from} to {to} s", percent(share)),
            );
        }
    }

    fn of_counters(&mut self, row: &'a Row) {
        for (kind, counted, verb) in
            [(Kind::Errors, counters::Kind::Error, "counts errors"), (Kind::Retries, counters::Kind::Retry, "retries")]
        {
            let mut notable = counters::notable(&row.counters, counted);
            // TCP finds its share of a link by losing packets.
            notable.retain(|name, _| name != counters::RETRANSMISSIONS || !row.pattern.is_some_and(Pattern::competes));
            if !notable.is_empty() {
                let sum = notable.values().sum::<u64>() as f64;
                self.note(kind, row, sum, format!("{verb}: {}", counters::describe(&notable)));
            }
        }
    }

    fn of_rates(&mut self, rows: &[&'a Row], limits: &Limits) {
        for (&row, share) in rows.iter().zip(rate_shares(rows)) {
            let Some(rate) = row.rate() else { continue };
            let reached = format!("reached {} GB/s", digits(rate));
            if let Some(least) = limits.min_gb_per_s.filter(|&least| rate < least) {
                self.note(Kind::UnderRate, row, -rate, format!("{reached}, under {least}"));
            }
            let Some(share) = share else { continue };
            self.compared.insert(row.op);
            let is_refused = limits.min_percent.is_some_and(|least| share * 100.0 < least);
            if is_refused || share < SLOW {
                let kind = if is_refused { Kind::UnderMedian } else { Kind::Slow };
                self.note(kind, row, -share, format!("{reached}, {} of the median link's", percent(share)));
            }
        }
    }

    fn of_latencies(&mut self, rows: &[&'a Row], results: &Results, limits: &Limits) {
        // A ping-pong over a slow link takes long from either end, and that need not be said too.
        let outliers = self.list.iter().filter(|fault| fault.kind.is_outlier() && fault.row.op == rows[0].op);
        let slow: BTreeSet<_> =
            outliers.map(|fault| results.link(fault.row)).flat_map(|[a, b]| [[a, b], [b, a]]).collect();
        for (&row, ratio) in rows.iter().zip(latency_ratios(rows)) {
            let Some((p50, p99)) = row.p50_ns.zip(row.p99_ns).map(|(p50, p99)| (p50 as f64, p99 as f64)) else {
                continue;
            };
            if let Some(most) = limits.max_p99.map(|most| most.as_nanos() as f64).filter(|&most| p99 > most) {
                self.note(Kind::OverLatency, row, p99, format!("has a p99 of {}, over {}", time(p99), time(most)));
            }
            if let Some(ratio) = ratio.filter(|&ratio| ratio > LAGGING && !slow.contains(&results.link(row))) {
                self.note(
                    Kind::Lagging,
                    row,
                    ratio,
                    format!("takes {}, {ratio:.1} times the median link's", time(p50)),
                );
            }
        }
    }

    fn against_baseline(&mut self, row: &'a Row, baseline: &Baseline, min_percent: Option<f64>) {
        let line = serde_json::to_value(row).and_then(serde_json::from_value).expect("a row is a baseline's line");
        let Some(earlier) = baseline.counterpart(&line) else { return self.not_in_baseline += 1 };
        self.compared.extend(min_percent.map(|_| row.op));
        let then = match earlier.transport == row.transport {
            true => "in the baseline".into(),
            false => format!("in the baseline, over {}", earlier.transport),
        };
        if let Some((old, new)) = earlier.gb_per_s.zip(row.gb_per_s).filter(|&(old, _)| old > 0.0) {
            let share = new / old;
            let is_refused = min_percent.is_some_and(|least| share * 100.0 < least);
            if is_refused || share < WORSE {
                let kind = if is_refused { Kind::UnderBaseline } else { Kind::Worse };
                let what = format!("reached {} GB/s, {} of the {} {then}", digits(new), percent(share), digits(old));
                return self.note(kind, row, -share, what);
            }
        }
        let latencies = earlier.p50_ns.zip(row.p50_ns.map(|ns| ns as f64));
        if let Some((old, new)) = latencies.filter(|&(old, new)| old < WORSE * new) {
            self.note(Kind::Worse, row, -old / new, format!("takes {}, and took {} {then}", time(new), time(old)));
        }
    }
}
