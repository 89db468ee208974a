//! The error, retry and congestion counters of RDMA ports, and of TCP and its interfaces.

use std::fs;
use std::path::{Path, PathBuf};

use super::row::Counters;

pub const RETRANSMISSIONS: &str = "tcp_retransmissions";
/// What retransmissions are a share of. It is given only beside them.
const SEGMENTS: &str = "tcp_segments_sent";
/// A sound TCP path retransmits now and then. It takes this many, and this share of the segments, to mean loss.
const FEWEST_RETRANSMISSIONS: u64 = 10;
const LEAST_SHARE: f64 = 0.001;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Any sound fabric counts these under load.
    Congestion,
    Retry,
    Error,
}

/// Drivers name their counters as they like, so the kind comes from the words in a name. The first match holds.
const WORDS: [(Kind, &[&str]); 3] = [
    (Kind::Congestion, &["cnp", "ecn", "xmit_wait", "slow_restart", "rnr", "out_of_buffer", "interface_drops"]),
    (Kind::Retry, &["retry", "retrans", "seq", "duplicate", "dup_req", "timeout", "nak", "oos", "missing_resp"]),
    (Kind::Error, &["err", "discard", "drop", "downed", "icrc"]),
];

fn kind_of(name: &str) -> Option<Kind> {
    // A word starts after an underscore, or at a capital as in `InProtoErrors`. So `ack_deferred` is no error.
    let is_start = |at: usize| {
        let (before, rest) = name.as_bytes().split_at(at);
        before.last().is_none_or(|&last| last == b'_' || rest[0].is_ascii_uppercase())
    };
    let lower = name.to_ascii_lowercase();
    let has = |word: &&str| lower.match_indices(word).any(|(at, _)| is_start(at));
    WORDS.iter().find(|(_, words)| words.iter().any(has)).map(|&(kind, _)| kind)
}

/// Those of `counters` that are of this kind and mean something.
pub fn notable(counters: &Counters, kind: Kind) -> Counters {
    let segments = counters.get(SEGMENTS).copied().unwrap_or(0) as f64;
    let is_notable = |name: &str, count: u64| {
        name != RETRANSMISSIONS || count >= FEWEST_RETRANSMISSIONS && count as f64 >= LEAST_SHARE * segments
    };
    let of_kind = counters.iter().filter(|&(name, &count)| kind_of(name) == Some(kind) && is_notable(name, count));
    of_kind.map(|(name, &count)| (name.clone(), count)).collect()
}

/// As in `packet_seq_err +12, symbol_error +1`.
pub fn describe(counters: &Counters) -> String {
    let shown = counters.iter().filter(|(name, _)| *name != SEGMENTS);
    shown.map(|(name, count)| format!("{name} +{count}")).collect::<Vec<_>>().join(", ")
}

pub fn add(sum: &mut Counters, more: &Counters) {
    for (name, count) in more {
        *sum.entry(name.clone()).or_default() += count;
    }
}

/// Where one end of a row has its counters. Each counts for all users of the port or of the network namespace.
#[derive(Clone)]
pub enum Source {
    /// The ports' directories in sysfs.
    Ports(Vec<PathBuf>),
    /// The interfaces' names.
    Tcp(Vec<String>),
}

/// The counters at one time.
pub struct Snapshot(Counters);

impl Source {
    pub fn read(&self) -> Snapshot {
        let mut counters = Counters::new();
        match self {
            Self::Ports(ports) => ports.iter().for_each(|port| add(&mut counters, &read_port(port))),
            Self::Tcp(interfaces) => {
                let read = |file| fs::read_to_string(Path::new("/proc/self/net").join(file)).unwrap_or_default();
                counters.extend(tcp_counters(&read("snmp")));
                for name in interfaces {
                    add(&mut counters, &interface_counters(&read("dev"), name));
                }
            }
        }
        Snapshot(counters)
    }
}

impl Snapshot {
    /// What has risen since `earlier`, or `None` if there are no counters to read.
    pub fn since(&self, earlier: &Self) -> Option<Counters> {
        let rise = |(name, now): (&String, &u64)| Some((name.clone(), now.checked_sub(*earlier.0.get(name)?)?));
        let mut risen: Counters = self.0.iter().filter_map(rise).filter(|&(_, rise)| rise > 0).collect();
        if !risen.contains_key(RETRANSMISSIONS) {
            risen.remove(SEGMENTS);
        }
        (!self.0.is_empty()).then_some(risen)
    }
}

fn read_port(port: &Path) -> Counters {
    let files = ["counters", "hw_counters"].into_iter().flat_map(|folder| fs::read_dir(port.join(folder))).flatten();
    let read = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok().filter(|name| kind_of(name).is_some())?;
        Some((name, fs::read_to_string(file.path()).ok()?.trim().parse().ok()?))
    };
    files.flatten().filter_map(read).collect()
}

/// The table has a line of names and a line of values for each protocol.
fn tcp_counters(snmp: &str) -> Counters {
    let mut lines = snmp.lines().filter_map(|line| line.strip_prefix("Tcp:")).map(str::split_whitespace);
    let counter = |(name, value): (&str, &str)| {
        let name = match name {
            "RetransSegs" => RETRANSMISSIONS,
            "OutSegs" => SEGMENTS,
            "InCsumErrors" => "tcp_checksum_errors",
            _ => return None,
        };
        Some((name.to_owned(), value.parse().ok()?))
    };
    lines.next().into_iter().flatten().zip(lines.next().into_iter().flatten()).filter_map(counter).collect()
}

/// An interface has eight columns for receiving and eight for sending. In each the third is errors, and the fourth
/// drops.
fn interface_counters(table: &str, interface: &str) -> Counters {
    let line = table.lines().find_map(|line| line.trim_start().strip_prefix(interface)?.strip_prefix(':'));
    let columns: Vec<u64> = line.unwrap_or_default().split_whitespace().map_while(|word| word.parse().ok()).collect();
    let both_ways =
        |(name, column): (&str, usize)| Some((name.into(), columns.get(column)? + columns.get(column + 8)?));
    [("interface_errors", 2), ("interface_drops", 3)].into_iter().filter_map(both_ways).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ports_faults_are_told_from_its_load_and_from_its_traffic() {
        let port = tempfile::tempdir().unwrap();
        let set = |value: u64| {
            let hardware =
                "packet_seq_err local_ack_timeout_err np_cnp_sent rnr_nak_retry_err rx_write_requests lifespan";
            for (folder, names) in
                [("counters", "symbol_error port_xmit_wait port_xmit_data"), ("hw_counters", hardware)]
            {
                fs::create_dir_all(port.path().join(folder)).unwrap();
                for name in names.split(' ') {
                    fs::write(port.path().join(folder).join(name), format!("{value}\n")).unwrap();
                }
            }
            Source::Ports(vec![port.path().into()]).read()
        };
        let (before, after) = (set(5), set(7));
        let risen = after.since(&before).unwrap();
        assert_eq!(risen.len(), 6, "{risen:?}");
        assert_eq!(describe(&notable(&risen, Kind::Retry)), "local_ack_timeout_err +2, packet_seq_err +2");
        assert_eq!(describe(&notable(&risen, Kind::Error)), "symbol_error +2");
        // Someone has reset them.
        assert_eq!(before.since(&after), Some(Counters::new()));
        assert_eq!(Source::Ports(vec![port.path().join("none")]).read().since(&before), None);
    }

    #[test]
    fn only_the_start_of_a_word_tells_a_counters_kind() {
        let kinds = ["ack_deferred", "bytes_transferred", "InProtoErrors", "RxECNMrkd", "RetransSegs"].map(kind_of);
        assert_eq!(kinds, [None, None, Some(Kind::Error), Some(Kind::Congestion), Some(Kind::Retry)]);
    }

    #[test]
    fn a_few_retransmissions_are_no_fault() {
        let sent = |again, all| Counters::from([(RETRANSMISSIONS.into(), again), (SEGMENTS.into(), all)]);
        let is_notable = |again, all| !notable(&sent(again, all), Kind::Retry).is_empty();
        assert!(is_notable(100, 10_000) && !is_notable(9, 100) && !is_notable(100, 1_000_000));
    }
}
