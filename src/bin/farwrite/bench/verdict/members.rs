//! What is wrong with the ranks themselves: those that are missing, and NICs that their fellows have and they lack.

use std::collections::BTreeSet;

use super::Finding;
use super::kind::Kind;
use crate::bench::messages::{Account, Member};
use crate::bench::output::format::count;
use crate::bench::plan::Plan;

pub fn findings(account: &Account, plan: &Plan) -> Vec<Finding> {
    let of_the_run = |kind, text| Finding { kind, hosts: Vec::new(), text };
    let mut findings = Vec::new();
    let are_all_lost =
        account.members.len() > 2 && account.members.keys().skip(1).all(|rank| account.lost.contains_key(rank));
    if let Some(leader) = account.members.get(&0).filter(|_| are_all_lost) {
        let text = format!("rank 0 ({}) has lost every other rank, so the fault is likely its own", leader.host);
        findings.push(Finding { kind: Kind::Missing, hosts: vec![leader.host.clone()], text });
    }
    findings.extend(account.absent.as_ref().map(|ranks| of_the_run(Kind::Missing, format!("{ranks} never came"))));
    for (rank, what) in &account.lost {
        let hosts = Vec::from_iter(account.members.get(rank).map(|member| member.host.clone()));
        let named = hosts.first().map_or(String::new(), |host| format!(" ({host})"));
        findings.push(Finding { kind: Kind::Missing, hosts, text: format!("rank {rank}{named} {what}") });
    }
    findings.extend(account.slow_connects.iter().map(|text| of_the_run(Kind::Stall, text.clone())));
    if plan.each_device {
        findings.extend(of_nics(account));
    }
    findings
}

/// A port that is down on every host is taken to be unused on purpose.
fn of_nics(account: &Account) -> Vec<Finding> {
    fn working(member: &Member) -> impl Iterator<Item = &String> {
        member.nics.iter().filter(|nic| nic.works()).map(|nic| &nic.name)
    }
    let works_somewhere: BTreeSet<_> = account.members.values().flat_map(working).collect();
    let counts: Vec<_> = account.members.values().map(|member| working(member).count()).collect();
    let most = counts.iter().copied().max().unwrap_or(0);
    let (mut findings, mut hosts) = (Vec::new(), BTreeSet::new());
    for (rank, member) in account.members.iter().filter(|(_, member)| hosts.insert((&member.host, &member.ips))) {
        let finding = |kind, what: String| Finding {
            kind,
            hosts: vec![member.host.clone()],
            text: format!("rank {rank} ({}) {what}", member.host),
        };
        let (known, has) = (findings.len(), working(member).count());
        for nic in member.nics.iter().filter(|nic| !nic.is_private && (works_somewhere.contains(&nic.name) || has == 0))
        {
            findings.extend(
                nic.fault.as_ref().map(|fault| finding(Kind::NicDown, format!("cannot use {}: {fault}", nic.name))),
            );
        }
        match has {
            _ if findings.len() > known => {}
            0 => findings.push(finding(Kind::NicDown, "has no NIC to test".into())),
            _ if has < most => {
                let is_odd_one_out = 2 * counts.iter().filter(|&&others| others > has).count() > counts.len();
                let kind = if is_odd_one_out { Kind::NicDown } else { Kind::FewerNics };
                findings.push(finding(kind, format!("has {}, and others have {most}", count(has, "NIC"))));
            }
            _ => {}
        }
    }
    findings
}
