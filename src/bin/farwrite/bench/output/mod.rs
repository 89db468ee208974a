//! What the user sees: each row as it comes, and then the verdict and the page.

pub mod format;
mod page;
pub mod record;
mod report;
mod table;

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use clap::ValueEnum;
use farwrite::{Error, Result};
use indicatif::{ProgressBar, ProgressStyle};

use super::Args;
use super::baseline::Baseline;
use super::messages::Account;
use super::plan::{Op, Plan};
use super::results::Results;
use super::row::Row;
use super::verdict::{Limits, Ranking, Verdict};
use crate::host::plain;
use report::Report;
use table::Table;

/// The most failures, and the most warnings, that the terminal lists.
const LISTED: usize = 20;

pub struct Ending {
    pub status: u8,
    /// The gravest.
    pub failure: Option<String>,
}

pub struct Output {
    is_json: bool,
    limits: Limits,
    baseline: Option<Baseline>,
    report: Option<Report>,
    bar: ProgressBar,
    began: String,
    /// Made when the plan is known.
    run: Option<(Results, Table)>,
    has_heading: bool,
}

impl Output {
    pub fn open(args: &Args) -> Result<Self> {
        let Args { min_gb_per_s, min_percent, max_p99, outage, .. } = *args;
        Ok(Self {
            is_json: args.json,
            limits: Limits { min_gb_per_s, min_percent, max_p99, outage, has_baseline: args.baseline.is_some() },
            baseline: args.baseline.as_deref().map(read_baseline).transpose()?,
            report: args.report.as_deref().map(Report::at).transpose()?,
            bar: ProgressBar::hidden(),
            began: record::now(),
            run: None,
            has_heading: false,
        })
    }

    /// Fails as `open` would in another process. A pipe can be read only once, so a baseline in one is left alone.
    pub fn check(args: &Args) -> Result<()> {
        let is_pipe = |path: &&Path| path.metadata().is_ok_and(|known| !known.is_file() && !known.is_dir());
        args.baseline.as_deref().filter(|path| !is_pipe(path)).map(read_baseline).transpose()?;
        args.report.as_deref().map(Report::at).transpose().map(drop)
    }

    pub fn begin(&mut self, plan: &Plan) {
        self.run = Some((Results::new(plan.clone()), Table::for_plan(plan)));
    }

    /// Shows a bar, if standard error is a terminal. It is drawn between measurements only.
    pub fn expect(&mut self, rows: usize) {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len}, {eta} left").expect("the template is valid");
        self.bar = ProgressBar::new(rows as u64).with_style(style);
        self.bar.tick();
    }

    pub fn row(&mut self, row: Row) {
        let Some((mut results, table)) = self.run.take() else { return };
        if self.is_json {
            self.print(&serde_json::to_string(&row).expect("plain data can be encoded"));
        } else {
            if !std::mem::replace(&mut self.has_heading, true) {
                self.remark(&record::heading(&row, &self.began));
                if results.plan.pattern.is_none() && !row.op.is_collective() {
                    self.remark(&format!("{} to {}", row.src, row.dst));
                }
                self.remark(&table.heading());
            }
            self.remark(&table.row(&row));
        }
        self.bar.inc(row.interval_s.is_none().into());
        results.add(row);
        self.run = Some((results, table));
    }

    /// A line for people, kept out of JSON output.
    pub fn remark(&self, text: &str) {
        if self.is_json { self.complain(text) } else { self.print(plain(text).trim_end()) }
    }

    // A reader that has gone, as `head` does, is no reason to leave the other ranks waiting.
    fn print(&self, line: &str) {
        let _ = self.bar.suspend(|| writeln!(std::io::stdout(), "{line}"));
    }

    fn complain(&self, text: &str) {
        let _ = self.bar.suspend(|| std::io::stderr().write_all(format!("{}\n", plain(text)).as_bytes()));
    }

    pub fn finish(self, account: &Account) -> Result<Ending> {
        self.bar.finish_and_clear();
        let (results, table) = self.run.as_ref().ok_or_else(|| Error::Protocol("rank 0 has sent no plan".into()))?;
        let (verdict, ranking) =
            (Verdict::of(results, account, &self.limits, self.baseline.as_ref()), Ranking::of(results));
        // The page first, since a launcher that has had a signal may not wait long.
        let is_worth_a_page = !results.rows.is_empty() || account.signal.is_none();
        let report = self.report.as_ref().filter(|_| is_worth_a_page);
        let written = report.map(|report| report.write(&page::page(results, table, &verdict, &ranking, &self.began)));
        self.summarise(results, &verdict, &ranking);
        written.transpose()?;
        let failure = verdict.findings.first().filter(|first| first.kind.fails()).map(|first| first.text.clone());
        Ok(Ending { status: verdict.status(), failure })
    }

    /// Ends with the verdict, because the end is what a terminal shows.
    fn summarise(&self, results: &Results, verdict: &Verdict, ranking: &Ranking<'_>) {
        let list = |heading: &str, lines: &[String]| {
            if !lines.is_empty() {
                self.remark(heading);
            }
            for line in lines {
                self.remark(&format!("  {line}"));
            }
        };
        self.remark("");
        list("Devices:", &record::devices(&results.rows));
        for line in &ranking.describe() {
            self.remark(line);
        }
        list("Not covered:", &verdict.gaps);
        for (word, fails) in [("WARNING", false), ("FAILED", true)] {
            let findings: Vec<_> = verdict.findings.iter().filter(|finding| finding.kind.fails() == fails).collect();
            for finding in findings.iter().take(LISTED) {
                self.complain(&format!("{word}: {}", finding.text));
            }
            if findings.len() > LISTED {
                self.complain(&format!("{word}: {} more, which --report lists", findings.len() - LISTED));
            }
        }
        list(&format!("Verdict: {}", verdict.title()), &verdict.headline());
        if let Some(first) = verdict.findings.first() {
            self.remark(&format!("  What to do: {}", first.kind.remedy()));
        }
    }
}

fn read_baseline(path: &Path) -> Result<Baseline> {
    let is_collective = |op: &str| Op::from_str(op, false).is_ok_and(Op::is_collective);
    let read = File::open(path).map_err(|cause| cause.to_string());
    read.and_then(|file| Baseline::read(BufReader::new(file), is_collective))
        .map_err(|cause| Error::InvalidArgument(format!("cannot use {} as a baseline: {cause}", path.display())))
}
