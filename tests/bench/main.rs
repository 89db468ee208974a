//! `farwrite bench` as its users run it. No test depends on the machine's speed: a link that must be slow is shaped.
#![cfg(feature = "cli")]

mod damage;
mod fabric;
mod guests;
mod operations;
mod usage;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

const FARWRITE: &str = env!("CARGO_BIN_EXE_farwrite");

/// Its rows are short, unless `arguments` say how long.
fn bench(arguments: &str) -> Command {
    let mut command = Command::new(FARWRITE);
    command.arg("bench").args(arguments.split_whitespace());
    if !arguments.contains("--duration") {
        command.args(["--duration", "0.01"]);
    }
    command
        .args(["--outage", "100"])
        .env("FARWRITE_SECRET", "bench")
        .env("FARWRITE_TIMEOUT", "240")
        .env("FARWRITE_LIVENESS", "120");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(arguments: &str) -> Run {
    bench(arguments).output().unwrap().into()
}

/// Starts a command that has `--listen`, and gives the address that it prints.
fn listening(command: &mut Command) -> (Child, String) {
    let (mut child, mut greeting) = (command.spawn().unwrap(), String::new());
    BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).read_line(&mut greeting).unwrap();
    let address = greeting.split_once("--connect ").expect(&greeting).1.trim().into();
    (child, address)
}

/// What a run has left.
struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Run {
    fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.text());
        self
    }

    /// Some line has all these words.
    #[track_caller]
    fn says(self, words: &[&str]) -> Self {
        let text = self.text();
        assert!(text.lines().any(|line| words.iter().all(|word| line.contains(word))), "no {words:?} in:\n{text}");
        self
    }

    #[track_caller]
    fn never_says(self, word: &str) -> Self {
        assert!(!self.text().contains(word), "{word:?} is in:\n{}", self.text());
        self
    }

    #[track_caller]
    fn rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

/// The ranks at the ends of each row, in order of rank.
fn links<'a>(rows: impl IntoIterator<Item = &'a Value>) -> Vec<[u64; 2]> {
    let link = |row: &Value| ["src", "dst"].map(|end| row[end]["rank"].as_u64().unwrap());
    let mut links: Vec<_> = rows.into_iter().map(link).collect();
    links.sort();
    links
}

fn every_link(ranks: u64) -> Vec<[u64; 2]> {
    (0..ranks).flat_map(|src| (0..ranks).map(move |dst| [src, dst])).filter(|[src, dst]| src != dst).collect()
}

#[track_caller]
fn number(row: &Value, key: &str) -> f64 {
    row[key].as_f64().unwrap_or_else(|| panic!("no {key} in {row}"))
}
