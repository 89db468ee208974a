//! Ranking hosts and links.

use std::collections::BTreeMap;

use super::median::rate_shares;
use crate::bench::output::format::{self, digits, percent};
use crate::bench::results::{Results, median};
use crate::bench::row::{Place, Row};

const NAMED: usize = 5;

pub struct Ranking<'a> {
    /// Worst first, each with its share of the median link's rate. One that failed has none.
    pub links: Vec<(&'a Row, Option<f64>)>,
    /// Worst first.
    pub ends: Vec<Standing<'a>>,
}

pub struct Standing<'a> {
    pub place: &'a Place,
    failures: usize,
    /// Its median share in sending and in receiving. They are kept apart, since a fault in one would be halved.
    ways: [Option<f64>; 2],
}

impl Standing<'_> {
    /// In the direction in which it is worse.
    pub fn share(&self) -> f64 {
        self.ways.into_iter().flatten().reduce(f64::min).unwrap_or(0.0)
    }
}

impl<'a> Ranking<'a> {
    pub fn of(results: &'a Results) -> Self {
        let rows = results.ranked();
        let shares = rate_shares(&rows);
        let link = |(row, share): (&'a Row, Option<f64>)| (row, row.rate().map(|_| share.unwrap_or(1.0)));
        let mut links: Vec<_> = rows.into_iter().zip(shares).map(link).collect();
        links.sort_by(|(_, a), (_, b)| a.unwrap_or(-1.0).total_cmp(&b.unwrap_or(-1.0)));

        let mut ends = BTreeMap::<_, (_, usize, [Vec<f64>; 2])>::new();
        for &(row, share) in links.iter().rev() {
            for (way, place) in [&row.src, &row.dst].into_iter().enumerate() {
                let (_, failures, ways) = ends.entry(results.end(place)).or_insert((place, 0, Default::default()));
                *failures += usize::from(share.is_none());
                ways[way].extend(share);
            }
        }
        let standing =
            |(place, failures, ways): (_, _, [Vec<f64>; 2])| Standing { place, failures, ways: ways.map(median) };
        let mut ends: Vec<_> = ends.into_values().map(standing).collect();
        ends.sort_by(|a, b| b.failures.cmp(&a.failures).then(a.share().total_cmp(&b.share())));
        Self { links, ends }
    }

    pub fn describe(&self) -> Vec<String> {
        let [(first, _), _, ..] = self.links[..] else { return Vec::new() };
        let mut lines = vec![format!("Worst hosts, by {} against the median link:", format::case(first.case()))];
        for Standing { place, failures, ways } in self.ends.iter().take(NAMED) {
            let failed = if *failures > 0 { format!("{failures} of its links failed; ") } else { String::new() };
            let [sends, receives] = ways.map(|share| share.map_or("-".into(), percent));
            lines.push(format!("  {place}: {failed}sends at {sends}, receives at {receives}"));
        }
        lines.push("Worst links:".into());
        lines.extend(self.links.iter().take(NAMED).map(|(row, share)| match row.rate().zip(*share) {
            Some((rate, share)) => format!("  {}: {} GB/s, {}", row.ends(), digits(rate), percent(share)),
            None => format!("  {}: failed", row.ends()),
        }));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_receives_slowly_and_a_failed_link_come_first() {
        let mut rows = Row::all_pairs(4, |_, dst| if dst == 2 { 1.0 } else { 10.0 });
        rows[0].verified = false;
        let lines = Ranking::of(&Results::sample(rows)).describe();
        assert_eq!(lines[1], "  rank 0 (host0): 1 of its links failed; sends at 100%, receives at 100%");
        assert_eq!(lines[3], "  rank 2 (host2): sends at 100%, receives at 10%");
        assert_eq!(lines[6], "  rank 0 (host0) to rank 1 (host1): failed");
        assert_eq!(lines[7], "  rank 0 (host0) to rank 2 (host2): 1.00 GB/s, 10%");
    }
}
