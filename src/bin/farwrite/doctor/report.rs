//! Findings, and printing them.

use std::fmt::{Display, Write as _};
use std::io::Write as _;

use serde::{Deserialize, Serialize};

use crate::host::{host_name, plain};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// A job would run, but slower than it could or not at every size.
    Warn,
    Fail,
}

impl Status {
    pub fn fail_if(is_needed: bool) -> Self {
        if is_needed { Self::Fail } else { Self::Warn }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Row {
    pub host: String,
    pub device: Option<String>,
    pub check: String,
    pub status: Status,
    pub value: String,
    /// There is one unless all is well.
    pub fix: Option<String>,
}

impl Row {
    pub fn mark(&mut self, status: Status, fix: impl Into<String>) {
        (self.status, self.fix) = (status, Some(fix.into()));
    }
}

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Row>,
}

impl Report {
    /// Adds a finding about this host, which is fine unless it is [marked](Row::mark).
    pub fn add(&mut self, device: Option<&str>, check: &str, value: impl Display) -> &mut Row {
        let (device, check, value) = (device.map(Into::into), check.into(), value.to_string());
        self.rows.push(Row { host: host_name(), device, check, status: Status::Ok, value, fix: None });
        self.rows.last_mut().expect("a row was just added")
    }
}

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints the rows, and says whether none of them is a failure.
    pub fn print(self, rows: &[Row]) -> bool {
        let text = match self {
            Self::Text => table(rows),
            Self::Json => rows.iter().map(|row| serde_json::to_string(row).expect("it is all text") + "\n").collect(),
        };
        // A reader that has left, such as `head`, does not change the verdict.
        let _ = std::io::stdout().write_all(text.as_bytes());
        rows.iter().all(|row| row.status != Status::Fail)
    }
}

fn table(rows: &[Row]) -> String {
    let subject = |row: &Row| plain(format!("{} {}", row.device.as_deref().unwrap_or_default(), row.check).trim());
    let width = rows.iter().map(|row| subject(row).chars().count()).max().unwrap_or(0);
    let mut text = String::new();
    for host in rows.chunk_by(|a, b| a.host == b.host) {
        let _ = writeln!(text, "{}", plain(&host[0].host));
        for row in host {
            let status = ["ok", "warn", "FAIL"][row.status as usize];
            let _ = writeln!(text, "  {status:4}  {:width$}  {}", subject(row), plain(&row.value));
            if let Some(fix) = &row.fix {
                let _ = writeln!(text, "{:indent$}fix: {}", "", plain(fix), indent = width + 10);
            }
        }
    }
    let count = |status| rows.iter().filter(|row| row.status == status).count();
    text + &format!("{} ok, {} warned, {} failed\n", count(Status::Ok), count(Status::Warn), count(Status::Fail))
}
