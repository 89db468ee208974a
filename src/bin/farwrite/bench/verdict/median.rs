//! Holding each link against the median of those that are like it.

use std::collections::BTreeMap;

use crate::bench::results::median;
use crate::bench::row::Row;

/// Each row's rate over the median link's. `None` if it failed, or if no other link is like it.
pub fn rate_shares(rows: &[&Row]) -> Vec<Option<f64>> {
    shares(rows, Row::rate)
}

/// Likewise each row's median latency over the median link's.
pub fn latency_ratios(rows: &[&Row]) -> Vec<Option<f64>> {
    let speeds = shares(rows, |row| Some(1.0 / row.p50_ns?.max(1) as f64));
    speeds.into_iter().map(|share| share.map(f64::recip)).collect()
}

fn shares(rows: &[&Row], speed: fn(&Row) -> Option<f64>) -> Vec<Option<f64>> {
    // Neither shared memory nor a host's own loopback may shame the network.
    let kind = |row: &Row| (row.transport.clone(), row.src.host == row.dst.host);
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for &row in rows {
        kinds.entry(kind(row)).or_default().extend(speed(row).map(|speed| (row, speed)));
    }
    let usual: BTreeMap<_, _> = kinds.into_iter().map(|(kind, links)| (kind, usual_speed(&links))).collect();
    rows.iter().map(|row| Some(speed(row)? / usual[&kind(row)]?)).collect()
}

/// One slow host of three has most of the links, so the median among the faster half counts if it is higher.
fn usual_speed(links: &[(&Row, f64)]) -> Option<f64> {
    let of_all = median(links.iter().map(|&(_, speed)| speed))?;
    let of_hosts = among_the_faster_half(links, |row| [&row.src.host, &row.dst.host]);
    let of_ranks = among_the_faster_half(links, |row| [row.src.rank, row.dst.rank]);
    let usual = of_hosts.into_iter().chain(of_ranks).fold(of_all, f64::max);
    (links.len() > 1 && usual > 0.0).then_some(usual)
}

fn among_the_faster_half<'a, E: Ord>(links: &[(&'a Row, f64)], ends_of: impl Fn(&'a Row) -> [E; 2]) -> Option<f64> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for (end, speed) in links.iter().flat_map(|&(row, speed)| ends_of(row).map(|end| (end, speed))) {
        let (sum, count) = sums.entry(end).or_default();
        (*sum, *count) = (*sum + speed, *count + 1.0);
    }
    let middle = median(sums.values().map(|(sum, count)| sum / count))?;
    sums.retain(|_, (sum, count)| *sum / *count >= middle);
    let is_among = |row| ends_of(row).iter().all(|end| sums.contains_key(end));
    // The lower median, so that of just two links one that is fast by itself sets no standard.
    median(links.iter().filter(|&&(row, _)| is_among(row)).map(|&(_, speed)| -speed)).map(|negated| -negated)
}
