//! Turning the faults of rows into few findings, each laid on the fabric, a host or a link.

use std::collections::{BTreeMap, BTreeSet};

use super::Finding;
use super::faults::Fault;
use super::kind::Kind;
use crate::bench::output::format::count;
use crate::bench::results::{End, Results};

/// A fault on over this share of the links is no one host's.
const EVERYWHERE: f64 = 0.9;

type Link<'a> = [End<'a>; 2];
/// The gravest fault of each link, and how many it has.
type BadLinks<'a> = BTreeMap<Link<'a>, (&'a Fault<'a>, usize)>;

pub fn findings<'a>(faults: &'a [Fault<'a>], results: &'a Results) -> Vec<Finding> {
    let links: BTreeSet<_> = results.pair_rows().map(|row| results.link(row)).collect();
    let mut kinds = BTreeMap::<(Kind, bool), BadLinks<'a>>::new();
    for fault in faults {
        let bad = kinds.entry((fault.kind, fault.row.op.is_collective())).or_default();
        let (gravest, rows) = bad.entry(results.link(fault.row)).or_insert((fault, 0));
        *rows += 1;
        if fault.gravity > gravest.gravity {
            *gravest = fault;
        }
    }
    let mut findings = Vec::new();
    for ((kind, is_collective), mut bad) in kinds {
        if !is_collective {
            findings.extend(on_the_fabric(kind, &mut bad, links.len()));
            findings.extend(on_hosts(kind, &mut bad, &links));
        }
        let mut rest = Vec::from_iter(bad.into_values());
        rest.sort_by(|(a, _), (b, _)| b.gravity.total_cmp(&a.gravity));
        findings.extend(rest.into_iter().map(|(fault, rows)| on_a_link(fault, rows)));
    }
    findings
}

fn gravest<'a>(faults: impl Iterator<Item = &'a Fault<'a>>) -> &'a Fault<'a> {
    faults.reduce(|a, b| if b.gravity > a.gravity { b } else { a }).expect("there are faults")
}

fn on_the_fabric(kind: Kind, bad: &mut BadLinks<'_>, links: usize) -> Option<Finding> {
    if links <= 2 || bad.len() as f64 <= EVERYWHERE * links as f64 {
        return None;
    }
    let (bad_count, worst) = (bad.len(), gravest(std::mem::take(bad).into_values().map(|(fault, _)| fault)));
    let text = format!("{bad_count} of {links} links {}. From {}, {}", kind.of_links(), worst.row.ends(), worst.text);
    Some(Finding { kind, hosts: Vec::new(), text })
}

/// How many of `links` each end sends on, and how many it receives on.
fn degrees<'a>(links: impl Iterator<Item = Link<'a>>) -> BTreeMap<End<'a>, [usize; 2]> {
    let mut degrees = BTreeMap::<_, [usize; 2]>::new();
    for (way, end) in links.flat_map(|link| link.into_iter().enumerate()) {
        degrees.entry(end).or_default()[way] += 1;
    }
    degrees
}

/// An end is to blame if several of its links are bad in one direction, and they are most of them.
fn on_hosts<'a>(kind: Kind, bad: &mut BadLinks<'a>, links: &BTreeSet<Link<'a>>) -> Vec<Finding> {
    let (all, mut left) = (degrees(links.iter().copied()), degrees(bad.keys().copied()));
    let mut findings = Vec::new();
    loop {
        let is_guilty =
            |end: &End<'_>, bad: &[usize; 2]| (0..2).any(|way| bad[way] >= 2 && 2 * bad[way] > all[end][way]);
        let guilty = left.iter().rev().filter(|(end, bad)| is_guilty(end, bad));
        let Some((&end, &ways)) = guilty.max_by_key(|(_, [sends, receives])| sends + receives) else { return findings };
        let own: Vec<_> = bad.extract_if(.., |link, _| link.contains(&end)).collect();
        for (way, end) in own.iter().flat_map(|(link, _)| link.iter().enumerate()) {
            left.entry(*end).or_default()[way] -= 1;
        }
        let worst = gravest(own.iter().map(|(_, (fault, _))| *fault));
        let place = if worst.row.src.rank == end.0 { &worst.row.src } else { &worst.row.dst };
        let share = match (ways, all[&end]) {
            ([0, bad], [_, all]) => format!("{bad} of the {all} links to it"),
            ([bad, 0], [all, _]) => format!("{bad} of the {all} links from it"),
            (_, [sends, receives]) => format!("{} of its {} links", own.len(), sends + receives),
        };
        let text = format!("{place}: {share} {}. From {}, {}", kind.of_links(), worst.row.ends(), worst.text);
        findings.push(Finding { kind, hosts: vec![place.host.clone()], text });
    }
}

fn on_a_link(fault: &Fault<'_>, rows: usize) -> Finding {
    let more = if rows > 1 { format!(" (and {})", count(rows - 1, "more row")) } else { String::new() };
    let ends = [&fault.row.src, &fault.row.dst].into_iter().filter(|_| !fault.row.op.is_collective());
    let hosts = ends.map(|end| end.host.clone()).collect();
    Finding { kind: fault.kind, hosts, text: format!("{}: {}{more}", fault.row.ends(), fault.text) }
}
