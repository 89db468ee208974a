//! What was run, when, and on what.

use std::collections::{BTreeMap, BTreeSet};

use super::format::count;
use crate::bench::row::Row;

/// Of the hosts that share a NIC's name and rate.
const NAMED_HOSTS: usize = 4;

/// The time in UTC.
pub fn now() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}

/// This program's command line, as a shell would take it.
pub fn command() -> String {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    shlex::try_join(["farwrite"].into_iter().chain(words.iter().map(String::as_str))).expect("an argument has no NUL")
}

pub fn heading(first: &Row, began: &str) -> String {
    format!("{}  (version {}, {began})", first.command, first.version)
}

/// A line for each NIC's name and rate, with the hosts that have it. One that has come up slower stands out.
pub fn devices(rows: &[Row]) -> Vec<String> {
    let mut kinds = BTreeMap::<_, BTreeSet<_>>::new();
    for place in rows.iter().filter(|row| row.error.is_none()).flat_map(|row| [&row.src, &row.dst]) {
        let Some(nic) = place.nic() else { continue };
        let rate = place.link_gbit_per_s.map_or("an unknown rate".into(), |rate| format!("{rate} Gb/s"));
        kinds.entry((nic, rate)).or_default().insert(place.host.as_str());
    }
    let line = |((nic, rate), hosts): (_, BTreeSet<_>)| match hosts.len() {
        ..=NAMED_HOSTS => format!("{nic} at {rate} on {}", Vec::from_iter(hosts).join(", ")),
        many => format!("{nic} at {rate} on {}", count(many, "host")),
    };
    kinds.into_iter().map(line).collect()
}
