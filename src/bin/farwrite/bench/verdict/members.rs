//! What is wrong with the ranks themselves: those that are missing, and NICs that their fellows have and they lack.

use std::collections::BTreeSet;

use super::Finding;
use super::kind::Kind;
use crate::bench::messages::{Account, Member};
use crate::bench::output::format::count;
use crate::bench::plan::Plan;

pub fn findings(account: &Account, plan: &Plan) -> Vec<Finding> {
    let mut findings = Vec::new();
    let absent = |ranks| Finding { kind: Kind::Missing, host: None, text: format!("{ranks} never came") };
    findings.extend(account.absent.as_ref().map(absent));
    for (rank, what) in &account.lost {
        let host = account.members.get(rank).map(|member| member.host.clone());
        let named = host.as_ref().map_or(String::new(), |host| format!(" ({host})"));
        findings.push(Finding { kind: Kind::Missing, host, text: format!("rank {rank}{named} {what}") });
    }
    let pause = |pause| Finding { kind: Kind::Stall, host: None, text: format!("the run stood still for {pause}") };
    findings.extend(account.pauses.iter().map(pause));
    if plan.each_device {
        findings.extend(of_nics(account));
    }
    findings
}

/// A port that is down on every host is taken to be unused on purpose.
fn of_nics(account: &Account) -> Vec<Finding> {
    fn working(member: &Member) -> impl Iterator<Item = &String> {
        member.nics.iter().filter(|nic| nic.fault.is_none()).map(|nic| &nic.name)
    }
    let works_somewhere: BTreeSet<_> = account.members.values().flat_map(working).collect();
    let most = account.members.values().map(|member| working(member).count()).max().unwrap_or(0);
    let (mut findings, mut hosts) = (Vec::new(), BTreeSet::new());
    for (rank, member) in account.members.iter().filter(|(_, member)| hosts.insert((&member.host, &member.ips))) {
        let finding = |kind, what: String| Finding {
            kind,
            host: Some(member.host.clone()),
            text: format!("rank {rank} ({}) {what}", member.host),
        };
        let (known, has) = (findings.len(), working(member).count());
        for nic in member.nics.iter().filter(|nic| works_somewhere.contains(&nic.name) || has == 0) {
            findings.extend(
                nic.fault.as_ref().map(|fault| finding(Kind::NicDown, format!("cannot use {}: {fault}", nic.name))),
            );
        }
        match has {
            _ if findings.len() > known => {}
            0 => findings.push(finding(Kind::NicDown, "has no NIC to test".into())),
            _ if has < most => {
                findings.push(finding(Kind::FewerNics, format!("has {}, and others have {most}", count(has, "NIC"))));
            }
            _ => {}
        }
    }
    findings
}
