//! An earlier run, read from what `--json` printed.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use serde::Deserialize;

const LONGEST_LINE: u64 = 1 << 20;

/// What is read of a row. Every release has printed the keys that are not optional here.
#[derive(Debug, Clone, Deserialize)]
pub struct Line {
    op: String,
    bytes: usize,
    ranks: usize,
    memory: Option<String>,
    blocks: Option<usize>,
    pattern: Option<String>,
    interval_s: Option<[f64; 2]>,
    src: Place,
    dst: Place,
    verified: bool,
    pub transport: String,
    pub gb_per_s: Option<f64>,
    pub p50_ns: Option<f64>,
}

#[derive(Debug, Clone, Deserialize)]
struct Place {
    rank: usize,
    host: String,
    device: Option<String>,
}

/// Which of rank, host and NIC two ends must share, from the closest match on. A launcher may order hosts anew.
const MATCHES: [[bool; 3]; 5] =
    [[true, true, true], [false, true, true], [true, true, false], [true, false, true], [true, false, false]];

impl Line {
    fn keys(&self, is_collective: bool) -> [String; MATCHES.len()] {
        // Streams that do not compete compare, in whatever order they ran.
        let pattern = self.pattern.as_deref().filter(|pattern| !["pairs", "serial"].contains(pattern));
        let memory = self.memory.as_deref().unwrap_or("pool");
        let work = (&self.op, self.bytes, memory, self.blocks, pattern, is_collective.then_some(self.ranks));
        MATCHES.map(|[rank, host, device]| {
            let ends = [&self.src, &self.dst]
                .map(|end| (rank.then_some(end.rank), host.then_some(&end.host), device.then_some(&end.device)));
            format!("{work:?}{ends:?}")
        })
    }
}

pub struct Baseline {
    lines: Vec<Line>,
    /// Of rows that are alike, the last counts.
    by_key: HashMap<String, usize>,
    is_collective: fn(&str) -> bool,
}

impl Baseline {
    pub fn read(mut text: impl BufRead, is_collective: fn(&str) -> bool) -> Result<Self, String> {
        let mut baseline = Self { lines: Vec::new(), by_key: HashMap::new(), is_collective };
        for number in 1.. {
            let mut line = String::new();
            let at_line = |cause: &dyn std::fmt::Display| format!("line {number} is not a row of --json: {cause}");
            match text.by_ref().take(LONGEST_LINE).read_line(&mut line).map_err(|cause| at_line(&cause))? as u64 {
                0 => break,
                LONGEST_LINE => return Err(at_line(&"it is over 1 MiB long")),
                _ => {}
            }
            let line = line.trim_start_matches('\u{feff}').trim();
            if !line.is_empty() {
                baseline.add(serde_json::from_str(line).map_err(|cause| at_line(&cause))?);
            }
        }
        if baseline.lines.is_empty() { Err("it has no finished row with right data".into()) } else { Ok(baseline) }
    }

    fn add(&mut self, line: Line) {
        if line.verified && line.interval_s.is_none() && line.gb_per_s.is_some() {
            self.by_key.extend(line.keys((self.is_collective)(&line.op)).map(|key| (key, self.lines.len())));
            self.lines.push(line);
        }
    }

    /// The earlier row that measured what this one has.
    pub fn counterpart(&self, line: &Line) -> Option<&Line> {
        let index = line.keys((self.is_collective)(&line.op)).iter().find_map(|key| self.by_key.get(key))?;
        Some(&self.lines[*index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release printed it.
    fn line([src, dst]: [&str; 2], rate: f64) -> String {
        format!(r#"{{"op":"write","transport":"tcp","bytes":8,"ranks":2,"p50_ns":9,"gb_per_s":{rate},"verified":true,"#)
            + &format!(r#""src":{{"rank":0,"host":"{src}","device":null}},"dst":{{"rank":1,"host":"{dst}"}}}}"#)
    }

    fn read(text: impl AsRef<[u8]>) -> Result<Baseline, String> {
        Baseline::read(text.as_ref(), |_| false)
    }

    #[test]
    fn a_row_is_matched_by_its_hosts_and_else_by_its_ranks() {
        let swapped = line(["b", "a"], 2.0).replace("\"rank\":0", "\"rank\":7");
        let baseline = read(format!("\u{feff}{}\r\n\r\n{swapped}", line(["a", "b"], 1.0))).unwrap();
        let earlier = |text: String| baseline.counterpart(&serde_json::from_str(&text).unwrap())?.gb_per_s;
        assert_eq!(
            [["a", "b"], ["b", "a"], ["c", "d"]].map(|ends| earlier(line(ends, 0.0))),
            [1.0, 2.0, 1.0].map(Some)
        );
        assert_eq!(earlier(line(["a", "b"], 0.0).replace("write", "read")), None);
        assert_eq!(earlier(line(["a", "b"], 0.0).replace("\"op\"", "\"pattern\":\"incast\",\"op\"")), None);
    }

    #[test]
    fn what_is_no_baseline_is_refused_with_its_line() {
        let good = line(["a", "b"], 1.0);
        for (text, clue) in [
            (Vec::new(), "no finished row"),
            (good.replace("true", "false").into(), "no finished row"),
            (format!("{good}\n{}", &good[..40]).into(), "line 2"),
            ("operation  transport".into(), "line 1"),
            (vec![0xff, 0xfe, b'{', 0], "UTF-8"),
            (vec![b' '; 2 << 20], "1 MiB"),
        ] {
            let error = read(text).err().unwrap();
            assert!(error.contains(clue), "{error}");
        }
    }
}
