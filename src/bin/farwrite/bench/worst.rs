//! Naming the worst hosts and links among all pairs.

use std::collections::BTreeMap;

use super::args::Op;
use super::print::{digits, size};
use super::row::Row;

const NAMED: usize = 5;

/// The rows that pairs are compared by: those of the first operation at its largest size.
pub fn compared(rows: &[Row]) -> Vec<&Row> {
    let op = rows.iter().map(|row| row.op).find(|&op| op != Op::Allreduce);
    let of_op = || rows.iter().filter(move |row| Some(row.op) == op);
    let largest = of_op().map(|row| row.bytes).max();
    of_op().filter(|row| Some(row.bytes) == largest).collect()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// Each row's rate over the median of its transport, so that shm does not shame the network. A failure is 0.
pub fn shares(rows: &[&Row]) -> Vec<f64> {
    let rate = |row: &Row| row.gb_per_s.filter(|_| row.verified);
    let mut by_transport = BTreeMap::<&str, Vec<f64>>::new();
    rows.iter().for_each(|row| by_transport.entry(&row.transport).or_default().extend(rate(row)));
    let medians: BTreeMap<_, _> = by_transport.into_iter().map(|(name, rates)| (name, median(rates))).collect();
    rows.iter().map(|row| rate(row).map_or(0.0, |rate| rate / medians[row.transport.as_str()])).collect()
}

pub fn describe(rows: &[Row]) -> Vec<String> {
    let rows = compared(rows);
    let Some(first) = rows.first() else { return Vec::new() };
    let mut links: Vec<_> = shares(&rows).into_iter().zip(rows.iter().copied()).collect();
    links.sort_by(|a, b| a.0.total_cmp(&b.0));
    // Sending and receiving are judged apart, since a fault in one would be halved by the other.
    let mut ends = BTreeMap::<_, (_, usize, [Vec<f64>; 2])>::new();
    for (share, row) in &links {
        for (way, place) in [&row.src, &row.dst].into_iter().enumerate() {
            let (_, failures, ways) = ends.entry(place.rank).or_insert((place, 0, Default::default()));
            if *share > 0.0 { ways[way].push(*share) } else { *failures += 1 }
        }
    }
    let mut hosts: Vec<_> =
        ends.into_values().map(|(place, failures, ways)| (failures, ways.map(median), place)).collect();
    hosts.sort_by(|(x, a, _), (y, b, _)| y.cmp(x).then(a[0].min(a[1]).total_cmp(&b[0].min(b[1]))));
    let percent = |share: f64| format!("{:.0}%", share * 100.0);
    let mut lines = vec![format!("Worst hosts, by {} of {} against the median link:", first.op, size(first.bytes))];
    lines.extend(hosts.iter().take(NAMED).map(|(failures, [sends, receives], place)| {
        let failed = if *failures > 0 { format!("{failures} of its links failed; ") } else { String::new() };
        format!("  {place}: {failed}sends at {}, receives at {}", percent(*sends), percent(*receives))
    }));
    lines.push("Worst links:".into());
    lines.extend(links.iter().take(NAMED).map(|(share, row)| match row.gb_per_s.filter(|_| row.verified) {
        Some(rate) => format!("  {} to {}: {} GB/s, {}", row.src, row.dst, digits(rate), percent(*share)),
        None => format!("  {} to {}: failed", row.src, row.dst),
    }));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_receives_slowly_and_a_failed_link_come_first() {
        let pairs = (0..4).flat_map(|src| (0..4).map(move |dst| (src, dst))).filter(|(src, dst)| src != dst);
        let mut rows: Vec<_> =
            pairs.map(|(src, dst)| Row::sample(src, dst, if dst == 2 { 1.0 } else { 10.0 })).collect();
        rows[0].verified = false;
        let lines = describe(&rows);
        assert_eq!(lines[1], "  rank 0 (host0): 1 of its links failed; sends at 100%, receives at 100%");
        assert_eq!(lines[3], "  rank 2 (host2): sends at 100%, receives at 10%");
        assert_eq!(lines[6], "  rank 0 (host0) to rank 1 (host1): failed");
        assert_eq!(lines[7], "  rank 0 (host0) to rank 2 (host2): 1.00 GB/s, 10%");
    }
}
