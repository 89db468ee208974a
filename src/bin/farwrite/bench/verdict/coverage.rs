//! What a run did not cover, so that a pass is not taken for more than it is.

use std::collections::BTreeSet;

use super::Limits;
use crate::bench::messages::Account;
use crate::bench::output::format::count;
use crate::bench::plan::{Memory, Verify};
use crate::bench::results::Results;

pub fn gaps(results: &Results, account: &Account, limits: &Limits) -> Vec<String> {
    let (plan, rows) = (&results.plan, &results.rows);
    let unless = |is_covered: bool, text: &str| (!is_covered).then(|| text.to_owned());
    let has_counters = account.signal.is_some()
        || rows.iter().all(|row| row.transport == "shm" || row.error.is_some() || row.src.counters.is_some());
    let has_floor = limits.min_gb_per_s.is_some() || limits.has_baseline;
    let gaps = [
        (rows.len() < account.planned_rows)
            .then(|| format!("{} of the {} planned rows.", account.planned_rows - rows.len(), account.planned_rows)),
        links(results, account),
        nics(results, account),
        unless(plan.verify == Verify::All, "Most bytes: the data was sampled. --verify all checks every one."),
        unless(plan.competes(), "Streams that compete. See --pattern."),
        unless(plan.ops.iter().any(|op| op.is_collective()), "Collectives. Name one, such as allreduce."),
        unless(plan.memory == Memory::Cuda, "GPU memory. See --memory."),
        unless(plan.interval.is_some(), "Faults that come and go. --interval runs a soak."),
        unless(has_floor, "Whether the rates are good enough. See --min-gb-per-s and --baseline."),
        unless(has_counters, "Errors and retries, where a port's counters cannot be read."),
    ];
    gaps.into_iter().flatten().collect()
}

fn links(results: &Results, account: &Account) -> Option<String> {
    let ranks = account.members.len();
    let all = ranks * ranks.saturating_sub(1);
    let measured = results.pair_rows().map(|row| (row.src.rank, row.dst.rank)).collect::<BTreeSet<_>>().len();
    if results.pair_rows().next().is_none() {
        return Some("Single links. Name an operation such as write, with --all-pairs.".into());
    }
    let advice = if results.plan.each_device { "--each-device takes one rank of each host" } else { "See --all-pairs" };
    (measured < all).then(|| format!("{} of the {all} links between the {ranks} ranks. {advice}.", all - measured))
}

fn nics(results: &Results, account: &Account) -> Option<String> {
    let hosts: BTreeSet<_> = account.members.values().map(|member| (&member.host, &member.ips)).collect();
    if hosts.len() == 1 {
        return Some("The network: all ranks are on one host.".into());
    }
    // A collective's row names only two of its ranks.
    results.pair_rows().next()?;
    let mut used = BTreeSet::new();
    for row in results.rows.iter().filter(|row| row.error.is_none()) {
        used.extend([&row.src, &row.dst].into_iter().filter_map(|place| Some((&place.host, place.nic()?))));
        let rails = row.rails.iter().filter(|rail| rail.bytes > 0);
        used.extend(rails.flat_map(|rail| [(&row.src.host, rail.src.as_str()), (&row.dst.host, rail.dst.as_str())]));
    }
    let of_members = account.members.values().flat_map(|member| member.nics.iter().map(move |nic| (member, nic)));
    // The far end of a TCP rail is known by its address.
    let is_used = |host, name: &str| used.contains(&(host, name));
    let unused: BTreeSet<_> = of_members
        .filter(|(member, nic)| {
            !nic.is_private
                && !is_used(&member.host, &nic.name)
                && !nic.ip.as_ref().is_some_and(|ip| is_used(&member.host, ip))
        })
        .map(|(member, nic)| (&member.host, &nic.name))
        .collect();
    let (host, name) = unused.first()?;
    let advice = if results.plan.each_device { "" } else { " See --each-device." };
    Some(format!("{}, such as {name} of {host}.{advice}", count(unused.len(), "NIC")))
}
