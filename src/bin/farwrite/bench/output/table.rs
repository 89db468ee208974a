//! The columns of a row, for the terminal and the page.

use super::format::{digits, scaled, size, time};
use crate::bench::counters;
use crate::bench::plan::{Plan, Verify};
use crate::bench::row::{Place, Row};

pub struct Column {
    pub heading: &'static str,
    /// In the terminal.
    width: usize,
    pub is_figure: bool,
    pub cell: fn(&Row) -> String,
}

pub struct Table(pub Vec<Column>);

impl Table {
    pub fn for_plan(plan: &Plan) -> Self {
        let text = |heading, width, cell| Some(Column { heading, width, is_figure: false, cell });
        let figure = |heading, width, cell| Some(Column { heading, width, is_figure: true, cell });
        let op_width = plan.ops.iter().map(|op| op.to_string().len()).fold("operation".len(), usize::max);
        let columns = [
            text("pair", 9, |row| pair(row, |end| end.rank.to_string())).filter(|_| plan.pattern.is_some()),
            text("NICs", 19, |row| pair(row, |end| end.nic().unwrap_or("-").into())).filter(|_| plan.each_device),
            figure("until", 7, |row| row.interval_s.map_or("all".into(), |[_, until]| format!("{until} s")))
                .filter(|_| plan.interval.is_some()),
            text("operation", op_width, |row| row.op.to_string()),
            text("transport", 9, |row| row.transport.clone()),
            figure("size", 7, |row| size(row.bytes)),
            figure("p50", 7, |row| latency(row.p50_ns)),
            figure("p99", 7, |row| latency(row.p99_ns)),
            figure("worst", 7, |row| latency(row.max_ns)),
            figure("GB/s", 7, |row| rate(row.gb_per_s)),
            figure("Gb/s", 7, |row| rate(row.gbit_per_s)),
            figure("bus GB/s", 8, |row| rate(row.bus_gb_per_s))
                .filter(|_| plan.ops.iter().any(|op| op.is_collective())),
            figure("all GB/s", 8, |row| rate(row.total_gb_per_s)).filter(|_| plan.competes()),
            figure("ops/s", 6, |row| row.msgs_per_s.map_or("-".into(), |rate| scaled(rate, &["", " k", " M", " G"]))),
            text("data", 8, data),
            text("notes", 0, notes),
        ];
        Self(columns.into_iter().flatten().collect())
    }

    pub fn heading(&self) -> String {
        self.line(|column| column.heading.into())
    }

    pub fn row(&self, row: &Row) -> String {
        self.line(|column| (column.cell)(row))
    }

    fn line(&self, cell: impl Fn(&Column) -> String) -> String {
        let padded = |column: &Column| match (cell(column), column.width) {
            (text, width) if column.is_figure => format!("{text:>width$}"),
            (text, width) => format!("{text:<width$}"),
        };
        self.0.iter().map(padded).collect::<Vec<_>>().join("  ")
    }
}

fn pair(row: &Row, name: fn(&Place) -> String) -> String {
    if row.op.is_collective() { "all".into() } else { format!("{} > {}", name(&row.src), name(&row.dst)) }
}

fn latency(ns: Option<u64>) -> String {
    ns.map_or("-".into(), |ns| time(ns as f64))
}

fn rate(rate: Option<f64>) -> String {
    rate.map_or("-".into(), digits)
}

fn data(row: &Row) -> String {
    let word = match row.checked {
        _ if row.wrong.is_some() => "WRONG",
        _ if !row.verified => "FAILED",
        Verify::Sampled => "sampled",
        Verify::All => "verified",
    };
    word.into()
}

fn notes(row: &Row) -> String {
    let notes = [
        row.stall_ns().map(|_| "STALLED".into()),
        row.route.clone(),
        row.blocks.map(|blocks| format!("lists of {blocks}")),
        (!row.rails.is_empty()).then(|| {
            format!(
                "{} of {} rails",
                row.rails.iter().filter(|rail| rail.up && rail.bytes > 0).count(),
                row.rails.len()
            )
        }),
        (!row.counters.is_empty()).then(|| counters::describe(&row.counters)),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
