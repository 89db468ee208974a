//! Doctors on several hosts. They talk over TCP, so that a broken fabric cannot keep them from reporting it.
//!
//! Each introduces itself to rank 0, is told whom to visit, sends what it found there, and gets the verdict.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use farwrite::__private::Attendance;
use farwrite::{Config, Error, Launcher, Node, Peer, Rail, Result, Transport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::report::{Format, Report, Row, Status};
use super::{compare, trial};
use crate::host::host_name;
use crate::run::within_any;

/// The bytes in one message. A value takes as many as it needs, and then an empty one.
const PIECE: usize = 8 << 10;
const LARGEST_VALUE: usize = 16 << 20;
/// The channel's tag is also the version of what crosses it.
const TAG: u64 = u64::from_be_bytes(*b"\0doctor1");

/// Where a doctor can be visited.
#[derive(Clone, Serialize, Deserialize)]
struct Door {
    rank: usize,
    host: String,
    address: Option<String>,
    has_rdma: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Plan {
    visit: Option<Door>,
    visitors: Vec<usize>,
}

/// Whether nothing failed, and the rows if the one who gets it is to print them too.
type Verdict = (bool, Option<Vec<Row>>);

/// The channel between the doctor that leads and one other. A value travels as JSON, in pieces, and an empty message
/// ends it.
struct DoctorChannel(farwrite::Duplex<u8>);

/// A rank other than 0, and the channel to it.
type Follower = (usize, Result<DoctorChannel>);

impl DoctorChannel {
    fn new(peer: &Peer) -> Result<Self> {
        Peer::connect_to(peer, peer, TAG, PIECE).map(Self)
    }

    fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(value).expect("it is all text and numbers");
        bytes.chunks(PIECE).chain([&[][..]]).try_for_each(|piece| self.0.write_remote(piece))
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let (mut bytes, mut piece) = (Vec::new(), [0; PIECE]);
        while bytes.len() <= LARGEST_VALUE
            && let len @ 1.. = self.0.read_remote(&mut piece)?
        {
            bytes.extend(&piece[..len]);
        }
        serde_json::from_slice(&bytes).map_err(|cause| Error::Protocol(format!("the peer is no doctor: {cause}")))
    }
}

/// This doctor, and what it found on its own host.
pub struct Member<'a> {
    pub config: &'a Config,
    pub format: Format,
    pub rows: &'a [Row],
    pub has_rdma: bool,
    /// How long it waits for the others to come, if not for the usual time-out.
    pub patience: Option<Duration>,
}

impl Member<'_> {
    /// Visits come to the same port, so a firewall needs only that one open.
    pub fn listen(&self, address: &str) -> Result<bool> {
        let node = Node::listen_with(address, &trial::with_transport(self.config, Transport::Auto))?;
        eprintln!("waiting for: farwrite doctor --connect {}", node.address());
        let peer = within_any(self.patience, || node.accept())?;
        self.lead(&node, vec![(1, Ok(DoctorChannel::new(&peer)?))], None, true)
    }

    pub fn connect(&self, address: &str) -> Result<bool> {
        let node = trial::private_node(self.config, Transport::Tcp)?;
        let peer = within_any(self.patience, || node.connect(address))?;
        // The address that the user gave is known to work, which the listener's own idea of it is not.
        self.follow(DoctorChannel::new(&peer)?, 1, None, Some(address))
    }

    pub fn join(&self, launcher: &Launcher) -> Result<bool> {
        let ranks = Attendance::take(launcher, &trial::with_transport(self.config, Transport::Tcp), self.patience)?;
        let (node, _) = ranks.another_node(&trial::with_transport(self.config, Transport::Auto))?;
        let channel = |rank| DoctorChannel::new(&ranks.peer(rank)?);
        if ranks.rank > 0 {
            return self.follow(channel(0)?, ranks.rank, Some(&node), None);
        }
        let others = (1..launcher.size()).filter(|&rank| ranks.addresses[rank].is_some());
        self.lead(&node, others.map(|rank| (rank, channel(rank))).collect(), ranks.absent(), false)
    }

    fn door(&self, rank: usize, node: Option<&Node>) -> Door {
        Door { rank, host: host_name(), address: node.map(|node| node.address().into()), has_rdma: self.has_rdma }
    }

    fn follow(
        &self,
        mut channel: DoctorChannel,
        rank: usize,
        node: Option<&Node>,
        address: Option<&str>,
    ) -> Result<bool> {
        channel.send(&(self.door(rank, node), self.rows))?;
        let mut plan: Plan = channel.receive()?;
        if let Some((door, address)) = plan.visit.as_mut().zip(address) {
            door.address = Some(address.into());
        }
        channel.send(&self.carry_out(&plan, rank, node)?)?;
        let (passed, rows): Verdict = channel.receive()?;
        Ok(rows.map_or(passed, |rows| self.format.print(&rows)))
    }

    /// A channel that breaks is a finding, as are the `absent` ranks, and the others go on.
    fn lead(&self, node: &Node, mut channels: Vec<Follower>, absent: Option<String>, all_print: bool) -> Result<bool> {
        let mut introductions = vec![(self.door(0, Some(node)), self.rows.to_vec())];
        each(&mut channels, |_, channel| channel.receive().map(|introduction| introductions.push(introduction)));
        let (doors, findings): (Vec<_>, Vec<_>) = introductions.into_iter().unzip();
        let plans = plans(&doors);
        each(&mut channels, |rank, channel| channel.send(&plans.get(&rank).cloned().unwrap_or_default()));
        let mut visits = self.carry_out(&plans[&0], 0, Some(node))?;
        each(&mut channels, |_, channel| channel.receive().map(|rows: Vec<Row>| visits.extend(rows)));

        let mut lost = Report::default();
        if let Some(ranks) = absent {
            let fix = "See whether the launcher started them, and whether they reach rank 0 and have its secret.";
            lost.add(None, "peer", format_args!("{ranks} never came")).mark(Status::Fail, fix);
        }
        for (rank, error) in channels.iter().filter_map(|(rank, channel)| Some((rank, channel.as_ref().err()?))) {
            let fix = "See that rank's own output, and let TCP through between all hosts.";
            lost.add(None, "peer", format_args!("rank {rank} did not report: {error}")).mark(Status::Fail, fix);
        }
        let rows = merge(&doors, findings, [visits, lost.rows].concat());
        // Printed first, because a launcher may end this rank as soon as another exits with a failure.
        let verdict: Verdict = (self.format.print(&rows), all_print.then_some(rows));
        each(&mut channels, |_, channel| channel.send(&verdict));
        Ok(verdict.0)
    }

    fn carry_out(&self, plan: &Plan, rank: usize, node: Option<&Node>) -> Result<Vec<Row>> {
        node.map_or(Ok(()), |node| plan.visitors.iter().try_for_each(|&visitor| trial::expect(node, visitor)))?;
        let mut report = Report::default();
        let Some(Door { host, address: Some(address), has_rdma, .. }) = &plan.visit else { return Ok(report.rows) };
        for transport in [Transport::Tcp, Transport::Shm, Transport::Verbs] {
            let outcome = match transport {
                // A try would only have the other doctor log a lost peer.
                Transport::Shm if *host != host_name() => Err(Error::Unavailable("it is another host".into())),
                _ => trial::visit(self.config, transport, address, rank),
            };
            let said = outcome.as_ref().map_or_else(Error::to_string, |(said, _)| said.clone());
            if let Ok((_, rails)) = &outcome {
                check_rails(&mut report, host, rails);
            }
            let row = report.add(None, &format!("peer {transport}"), format_args!("{host}: {said}"));
            let (Err(error), is_asked_for) = (outcome, self.config.transport == Some(transport)) else { continue };
            let (is_expected, fix) = match transport {
                Transport::Shm if !is_asked_for && matches!(error, Error::Unavailable(_)) => {
                    row.value = format!("{host}: not used, as it is another host or network namespace");
                    continue;
                }
                Transport::Shm => (true, "shm works within one host and network namespace. Unset FARWRITE_TRANSPORT."),
                Transport::Verbs if self.has_rdma && *has_rdma => (
                    true,
                    "Check that both ports are on one fabric and partition, that the GIDs can ping each other, and \
                     that every switch takes the MTU. FARWRITE_DEVICE and FARWRITE_GID_INDEX choose others.",
                ),
                Transport::Verbs => (false, "Both hosts need a usable RDMA port: see their `devices` rows."),
                _ => {
                    // Every transport shakes hands over TCP, so the others would only fail alike.
                    let fix = "Let TCP through to every port, or name the right network with FARWRITE_INTERFACE.";
                    row.mark(Status::Fail, trial::remedy(&error, fix));
                    break;
                }
            };
            let is_needed = is_asked_for || is_expected && trial::may_use(self.config, transport);
            row.mark(Status::fail_if(is_needed), trial::remedy(&error, fix));
        }
        Ok(report.rows)
    }
}

/// A row for each of several rails to `host`.
fn check_rails(report: &mut Report, host: &str, rails: &[Rail]) {
    for Rail { local, remote, up, .. } in rails.iter().filter(|_| rails.len() > 1) {
        let state = if *up { "up" } else { "down" };
        let row = report.add(Some(local), "peer rail", format_args!("{host}: to {remote}, {state}"));
        if !up {
            row.mark(Status::Warn, "Check both cables and their switch. Until then the other rails carry its share.");
        }
    }
}

/// Runs `step` on each channel that works, with its rank. A channel keeps its first error.
fn each(channels: &mut [Follower], mut step: impl FnMut(usize, &mut DoctorChannel) -> Result<()>) {
    for (rank, slot) in channels {
        if let Ok(channel) = slot
            && let Err(error) = step(*rank, channel)
        {
            *slot = Err(error);
        }
    }
}

/// Each rank visits one of the next host, so that a bad host shows on two links. That one has the next local rank, and
/// so prefers another rail. On one host it visits the next rank.
fn plans(doors: &[Door]) -> HashMap<usize, Plan> {
    let mut hosts: Vec<Vec<&Door>> = Vec::new();
    for door in doors {
        match hosts.iter_mut().find(|ranks| ranks[0].host == door.host) {
            Some(ranks) => ranks.push(door),
            None => hosts.push(vec![door]),
        }
    }
    if hosts.len() == 1 {
        hosts = doors.iter().map(|door| vec![door]).collect();
    }
    let mut plans: HashMap<_, _> = doors.iter().map(|door| (door.rank, Plan::default())).collect();
    for (ranks, next) in hosts.iter().zip(hosts.iter().cycle().skip(1)) {
        for (from, &to) in ranks.iter().zip(next.iter().cycle().skip(1)).filter(|(from, to)| from.rank != to.rank) {
            plans.entry(from.rank).or_default().visit = Some(to.clone());
            plans.entry(to.rank).or_default().visitors.push(from.rank);
        }
    }
    plans
}

/// All rows, host by host. A host's first rank speaks for it, and its others add only their problems.
fn merge(doors: &[Door], findings: Vec<Vec<Row>>, between_hosts: Vec<Row>) -> Vec<Row> {
    let (mut order, mut rows, mut problems) = (HashMap::new(), Vec::new(), Vec::new());
    for (door, found) in doors.iter().zip(findings) {
        if *order.entry(&door.host).or_insert(door.rank) == door.rank {
            rows.extend(found);
        } else {
            problems.extend(found.into_iter().filter(|row| row.status != Status::Ok));
        }
    }
    let (differences, mut seen) = (compare::differences(&rows), HashSet::new());
    rows.extend([problems, between_hosts, differences].concat());
    rows.retain(|row| seen.insert(row.clone()));
    rows.sort_by_key(|row| order.get(&row.host).copied());
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_visits_another_local_rank_of_the_next_host() {
        let door = |rank| Door { rank, host: format!("n{}", rank / 4), address: None, has_rdma: true };
        let plans = plans(&(0..8).map(door).collect::<Vec<_>>());
        let visited: Vec<_> = (0..8).map(|rank| plans[&rank].visit.as_ref().unwrap().rank).collect();
        assert_eq!(visited, [5, 6, 7, 4, 1, 2, 3, 0]);
    }
}
