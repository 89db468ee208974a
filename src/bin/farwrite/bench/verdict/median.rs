//! Holding each link against the median of those that are like it.

use std::collections::BTreeMap;

use crate::bench::results::{End, Results, median};
use crate::bench::row::Row;

/// Each row's rate over the median link's. `None` if it failed, or if no other link is like it.
pub fn rate_shares(rows: &[&Row], results: &Results) -> Vec<Option<f64>> {
    shares(rows, results, Row::rate)
}

/// Likewise each row's median latency over the median link's.
pub fn latency_ratios(rows: &[&Row], results: &Results) -> Vec<Option<f64>> {
    let speeds = shares(rows, results, |row| Some(1.0 / row.p50_ns?.max(1) as f64));
    speeds.into_iter().map(|share| share.map(f64::recip)).collect()
}

fn shares(rows: &[&Row], results: &Results, speed: fn(&Row) -> Option<f64>) -> Vec<Option<f64>> {
    // Neither shared memory nor a host's own loopback may shame the network.
    let kind = |row: &Row| (row.transport.clone(), row.src.host == row.dst.host);
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for &row in rows {
        kinds.entry(kind(row)).or_default().extend(speed(row).map(|speed| (results.link(row), speed)));
    }
    let usual: BTreeMap<_, _> = kinds.into_iter().map(|(kind, links)| (kind, usual_speed(&links))).collect();
    rows.iter().map(|row| Some(speed(row)? / usual[&kind(row)]?)).collect()
}

/// One slow host of three has most of the links, so the median without the slowest host counts if it is higher.
fn usual_speed(links: &[([End<'_>; 2], f64)]) -> Option<f64> {
    let mut ends = BTreeMap::<_, (f64, f64)>::new();
    for (end, speed) in links.iter().flat_map(|&(link, speed)| link.map(|end| (end, speed))) {
        let (sum, count) = ends.entry(end).or_default();
        (*sum, *count) = (*sum + speed, *count + 1.0);
    }
    let (slowest, _) = ends.into_iter().min_by(|(_, a), (_, b)| (a.0 / a.1).total_cmp(&(b.0 / b.1)))?;
    let of_others = median(links.iter().filter(|(link, _)| !link.contains(&slowest)).map(|&(_, speed)| speed));
    let of_all = median(links.iter().map(|&(_, speed)| speed))?;
    Some(of_all.max(of_others.unwrap_or(0.0))).filter(|&usual| links.len() > 1 && usual > 0.0)
}
