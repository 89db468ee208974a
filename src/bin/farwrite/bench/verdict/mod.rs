//! Judging a run: what fails it, what is only odd, and what it did not cover.

mod blame;
mod coverage;
mod faults;
mod kind;
mod median;
mod members;
#[cfg(test)]
mod tests;
mod worst;

use std::time::Duration;

pub use faults::SLOW;
pub use kind::Kind;
pub use worst::Ranking;

use super::baseline::Baseline;
use super::messages::Account;
use super::output::format::count;
use super::plan::Verify;
use super::results::Results;
use crate::run::signal_name;
use faults::Faults;

/// How many outliers the headline spells out.
const IN_HEADLINE: usize = 3;

#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    pub min_gb_per_s: Option<f64>,
    pub min_percent: Option<f64>,
    pub max_p99: Option<Duration>,
    pub outage: Option<Duration>,
    pub has_baseline: bool,
}

#[derive(Debug)]
pub struct Finding {
    pub kind: Kind,
    /// The host that it is laid on, or both of a link. One of the whole run has none.
    pub hosts: Vec<String>,
    pub text: String,
}

pub struct Verdict {
    /// Failures first.
    pub findings: Vec<Finding>,
    pub gaps: Vec<String>,
    /// What was measured and checked, in a sentence.
    extent: String,
    signal: Option<i32>,
}

impl Verdict {
    pub fn of(results: &Results, account: &Account, limits: &Limits, baseline: Option<&Baseline>) -> Self {
        let faults = Faults::find(results, limits, baseline);
        let mut findings = members::findings(account, &results.plan);
        findings.extend(blame::findings(&faults.list, results));
        let mut note = |kind, text: &str| findings.push(Finding { kind, hosts: Vec::new(), text: text.into() });
        if results.rows.is_empty() && account.signal.is_none() {
            note(Kind::Failed, "nothing could be measured");
        }
        let uncompared = results.largest().into_keys().filter(|op| !faults.compared.contains(op));
        let uncompared: Vec<_> = uncompared.map(|op| op.to_string()).collect();
        if limits.min_percent.is_some() && (faults.compared.is_empty() || !uncompared.is_empty()) {
            let what = if uncompared.is_empty() { "anything".into() } else { uncompared.join(", ") };
            note(Kind::Unjudged, &format!("--min-percent had nothing to compare {what} with"));
        }
        if limits.min_gb_per_s.is_some() && results.largest().is_empty() {
            note(Kind::Unjudged, "--min-gb-per-s had no rate to judge");
        }
        if faults.not_in_baseline > 0 {
            note(Kind::Unjudged, &format!("the baseline lacks {}", count(faults.not_in_baseline, "row")));
        }
        if let Some(text) =
            account.callers_failure.as_ref().filter(|_| !findings.iter().any(|found| found.kind.fails()))
        {
            findings.push(Finding {
                kind: Kind::AtCaller,
                hosts: Vec::new(),
                text: format!("the caller found that {text}"),
            });
        }
        findings.sort_by_key(|finding| finding.kind);
        let data = if results.plan.verify == Verify::All { "every byte checked" } else { "the data sampled" };
        let measured = results.rows.iter().filter(|row| row.error.is_none()).count();
        let extent = format!("{}, with {data}.", count(measured, "measurement"));
        Self { findings, gaps: coverage::gaps(results, account, limits), extent, signal: account.signal }
    }

    fn failures(&self) -> usize {
        self.findings.iter().filter(|finding| finding.kind.fails()).count()
    }

    pub fn has_failed(&self) -> bool {
        self.failures() > 0
    }

    pub fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.signal.is_none()
    }

    pub fn status(&self) -> u8 {
        self.signal.map_or(u8::from(self.has_failed()), |signal| 128 + signal as u8)
    }

    /// The verdict in a few words.
    pub fn title(&self) -> String {
        let outliers = self.findings.iter().filter(|finding| finding.kind.is_outlier()).count();
        let warnings =
            self.findings.iter().filter(|finding| !finding.kind.fails() && !finding.kind.is_outlier()).count();
        let faults = self.findings.len() - outliers - warnings;
        let counts = [(faults, "fault"), (outliers, "outlier"), (warnings, "warning")];
        let counts: Vec<_> = counts.into_iter().filter(|&(n, _)| n > 0).map(|(n, what)| count(n, what)).collect();
        let word = match self.signal {
            Some(signal) => format!("INTERRUPTED by {}", signal_name(signal)),
            None if self.has_failed() => "FAILED".into(),
            None => "PASSED".into(),
        };
        if counts.is_empty() {
            word
        } else {
            format!("{word}, with {}", counts.join(" and ").replacen(" and", ",", counts.len() / 3))
        }
    }

    /// What goes with the title: the first finding, the outliers, and the extent of the run.
    pub fn headline(&self) -> Vec<String> {
        let outliers: Vec<_> = self.findings.iter().filter(|finding| finding.kind.is_outlier()).collect();
        let first = self.findings.first().filter(|finding| !finding.kind.is_outlier());
        let mut lines: Vec<_> = first.iter().map(|finding| finding.text.clone()).collect();
        lines.extend(outliers.iter().take(IN_HEADLINE).map(|finding| format!("Outlier: {}", finding.text)));
        if outliers.len() > IN_HEADLINE {
            lines.push(format!("And {}.", count(outliers.len() - IN_HEADLINE, "more outlier")));
        }
        lines.push(self.extent.clone());
        lines
    }
}
