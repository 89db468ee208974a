//! Rank 0's part. It takes the ranks through the plan a step at a time, and makes rows of what they report.

mod flow;
mod roll_call;
mod schedule;
mod team;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use farwrite::{Node, Result};

use super::messages::{Account, Cause, Failure, Order, Outcome, Report, Role};
use super::output::{Output, format};
use super::plan::{Case, Plan};
use super::row::Row;
use super::traffic::set_up_time;
use super::work::Seat;
use flow::{End, Flow};
use team::{News, Team};

/// A row that takes this much longer than its rounds, and than setting up its memory explains, has stood still.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const SLOW_CONNECT: Duration = Duration::from_secs(2);

/// Leads the ranks that have `addresses`. If the other one `is_listener`, it prints the rows too.
pub fn run(
    node: &Node,
    addresses: &[Option<String>],
    absent: Option<String>,
    plan: Plan,
    seat: Seat,
    mut output: Output,
    is_listener: bool,
) -> Result<u8> {
    let mut team = Team::start(node, addresses, seat)?;
    team.account.absent = absent;
    if let Err(error) = team.gather((0..addresses.len()).filter(|&rank| addresses[rank].is_some()).collect(), &plan) {
        team.dismiss(None);
        return Err(error);
    }
    output.begin(&plan);
    let (size, next_id, dead_links) = (addresses.len(), 0, HashMap::new());
    let mut leader = Leader { plan, size, team, output, is_listener, next_id, dead_links, printing: Duration::ZERO };
    leader.measure_all();
    let Leader { team, output, .. } = leader;
    // Printed first, because a launcher may end this rank as soon as another has exited.
    let ending = output.finish(&team.account);
    let callers_failure = match &ending {
        Ok(ending) => ending.failure.clone(),
        Err(error) => Some(format!("it could not finish: {error}")),
    };
    let account = is_listener.then(|| Account { callers_failure, ..team.account.clone() });
    team.dismiss(account);
    ending.map(|ending| ending.status)
}

struct Leader {
    plan: Plan,
    /// The ranks that were started, whether or not they came.
    size: usize,
    team: Team,
    output: Output,
    is_listener: bool,
    next_id: u64,
    /// Pairs that have failed for good, so that their other rows need not wait to fail too.
    dead_links: HashMap<Vec<End>, Failure>,
    /// The time that this step has spent on output, for which a slow reader may be to blame.
    printing: Duration,
}

impl Leader {
    fn measure_all(&mut self) {
        let (ranks, ends) = (self.live_ranks(), self.pair_ranks());
        if ranks.len() < 2 {
            return;
        }
        let cases = self.plan.cases(ranks.len());
        let (collectives, in_pairs): (Vec<_>, Vec<_>) = cases.into_iter().partition(|case| case.op.is_collective());
        let steps =
            |plan: &Plan| schedule::steps(plan, ends.len()).take(if in_pairs.is_empty() { 0 } else { usize::MAX });
        let links: usize = steps(&self.plan).map(|step| self.through_nics(&ends, &step).concat().len()).sum();
        self.team.account.planned_rows = links * in_pairs.len() + collectives.len();
        self.output.expect(self.team.account.planned_rows);

        for step in steps(&self.plan) {
            for links in self.through_nics(&ends, &step) {
                for &case in &in_pairs {
                    if !self.measure(case, &links) {
                        return;
                    }
                }
            }
        }
        // A rank that has been lost since is left out. With one left, the rows fail.
        let group = Some(self.live_ranks()).filter(|live| live.len() > 1).unwrap_or(ranks);
        let addresses: Vec<_> = group.iter().map(|rank| self.team.account.members[rank].address.clone()).collect();
        for (place, &rank) in group.iter().enumerate().filter(|_| !collectives.is_empty()) {
            self.team.tell(rank, Order::Group(addresses.clone(), place));
        }
        let ends = [group.iter().map(|&rank| End { rank, nic: None }).collect()];
        for case in self.plan.cases(group.len()).into_iter().filter(|case| case.op.is_collective()) {
            if !self.measure(case, &ends) {
                return;
            }
        }
    }

    fn live_ranks(&self) -> Vec<usize> {
        let account = &self.team.account;
        account.members.keys().copied().filter(|rank| !account.lost.contains_key(rank)).collect()
    }

    /// The ranks that measure in pairs. Under `--each-device` that is the first of each host, if there are several.
    fn pair_ranks(&self) -> Vec<usize> {
        let (members, mut hosts) = (&self.team.account.members, HashSet::new());
        let mut firsts = self.live_ranks();
        firsts.retain(|rank| hosts.insert((&members[rank].host, &members[rank].ips)));
        if self.plan.each_device && firsts.len() > 1 { firsts } else { self.live_ranks() }
    }

    /// The links of a step. Under `--each-device` the step is repeated, with each link on its next pair of NICs.
    fn through_nics(&self, ranks: &[usize], step: &schedule::Step) -> Vec<Vec<Vec<End>>> {
        let mut turns = Vec::new();
        for (src, dst) in step.iter().map(|&(src, dst)| (ranks[src], ranks[dst])) {
            let nics = |rank| &self.team.account.members[&rank].nics;
            let pairs = match self.plan.each_device {
                true => {
                    schedule::pair_nics(nics(src), nics(dst)).into_iter().map(|(a, b)| (Some(a), Some(b))).collect()
                }
                false => vec![(None, None)],
            };
            turns.resize(turns.len().max(pairs.len()), Vec::new());
            for (turn, (near, far)) in turns.iter_mut().zip(pairs) {
                turn.push(vec![End { rank: src, nic: near }, End { rank: dst, nic: far }]);
            }
        }
        turns
    }

    /// Measures one case on all `links` at once. Says whether the run goes on.
    fn measure(&mut self, case: Case, links: &[Vec<End>]) -> bool {
        let began = Instant::now();
        let mut flows = self.assign(case, links);
        let mut meetings = 0;
        self.printing = Duration::ZERO;
        while flows.values().any(|flow| !flow.is_done()) && self.team.account.signal.is_none() {
            let news = self.team.news();
            for flow in flows.values_mut().filter(|flow| !flow.is_done()) {
                flow.took = began.elapsed().saturating_sub(self.printing);
            }
            match news {
                // What fails after a signal is no fault of the fabric's.
                _ if self.team.account.signal.is_some() => {}
                Some(News::Report(rank, report)) => self.hear(&mut flows, rank, report),
                Some(News::Lost(rank)) => {
                    for (&id, flow) in &mut flows {
                        self.end_part(id, flow, rank, Outcome { failure: self.loss_of(rank), ..Outcome::default() });
                    }
                }
                None => {}
            }
            let sound = || flows.iter().filter(|(_, flow)| flow.failure.is_none());
            if sound().all(|(_, flow)| flow.arrivals > meetings) {
                for (&id, flow) in sound() {
                    self.team.tell(flow.leader(), Order::Proceed(id));
                }
                meetings += 1;
            }
            self.remark_on_silence(&mut flows);
        }
        // An interrupted soak keeps what it has measured, and any row its wrong data.
        flows.retain(|_, flow| flow.is_done() || flow.timings.is_some() || flow.wrong.is_some());
        self.conclude(case, &flows);
        self.team.account.signal.is_none()
    }

    fn loss_of(&self, rank: usize) -> Option<Failure> {
        let what = self.team.account.lost.get(&rank)?;
        Some(Failure { text: format!("rank {rank} {what}"), cause: Cause::Link })
    }

    fn assign(&mut self, case: Case, links: &[Vec<End>]) -> BTreeMap<u64, Flow> {
        let mut rows_at = HashMap::<usize, usize>::new();
        for end in links.iter().flatten() {
            *rows_at.entry(end.rank).or_default() += 1;
        }
        let mut flows = BTreeMap::new();
        for ends in links {
            self.next_id += 1;
            let ranks = if case.op.is_collective() { ends.len() } else { self.size };
            let flow = flows.entry(self.next_id).or_insert(Flow::new(case, ends, ranks));
            let known = ends.iter().find_map(|end| self.loss_of(end.rank));
            if let Some(failure) = known.or_else(|| self.dead_links.get(&either_way(flow)).cloned()) {
                flow.skip(failure);
                continue;
            }
            for (index, end) in ends.iter().enumerate() {
                let role = match case.op.is_collective() {
                    true => Role::Collective,
                    false => {
                        let other = ends[1 - index];
                        let member = &self.team.account.members[&other.rank];
                        let address =
                            other.nic.and_then(|nic| member.nics[nic].address.as_ref()).unwrap_or(&member.address);
                        let crowd = rows_at[&end.rank].max(rows_at[&other.rank]);
                        Role::Pair { leads: index == 0, nic: end.nic, other: (other.rank, address.clone()), crowd }
                    }
                };
                self.team.tell(end.rank, Order::Measure(self.next_id, case, role));
            }
        }
        flows
    }

    fn hear(&mut self, flows: &mut BTreeMap<u64, Flow>, rank: usize, report: Report) {
        let Some((id, flow)) = report.row().and_then(|id| Some((id, flows.get_mut(&id)?))) else { return };
        match report {
            Report::Path(_, path) => flow.note_path(rank, path),
            Report::Arrived(_) => flow.arrivals += 1,
            // Each rank tells of its own first, and the reports may cross.
            Report::Wrong(_, wrong) if flow.wrong.is_none_or(|known| wrong.message < known.message) => {
                flow.wrong = Some(wrong);
            }
            Report::Interval(_, sample) => {
                flow.last_heard = Some(Instant::now());
                if let Some(sample) = sample {
                    flow.timings = Some(sample.whole);
                    self.publish(flow.interval_row(&self.plan, &self.team.account, *sample));
                }
            }
            Report::Done(_, outcome) => self.end_part(id, flow, rank, outcome),
            _ => {}
        }
    }

    fn end_part(&self, id: u64, flow: &mut Flow, rank: usize, outcome: Outcome) {
        if flow.note_outcome(rank, outcome) {
            for other in flow.busy_ranks() {
                self.team.tell(other, Order::Cancel(id));
            }
        }
    }

    /// A leader whose link is out cannot report that, so its silence is the news.
    fn remark_on_silence(&mut self, flows: &mut BTreeMap<u64, Flow>) {
        let Some(interval) = self.plan.interval else { return };
        for flow in flows.values_mut().filter(|flow| flow.busy_ranks().next() == Some(flow.leader())) {
            if let Some(since) = flow.last_heard.take_if(|since| since.elapsed() > interval + Duration::from_secs(1)) {
                let (rank, time) = (flow.leader(), format::time(since.elapsed().as_nanos() as f64));
                let host = &self.team.account.members[&rank].host;
                let text = format!("STALLED: nothing has come from rank {rank} ({host}) for {time}");
                self.output.remark(&text);
                if self.is_listener {
                    self.team.tell(1, Order::Remark(text));
                }
            }
        }
    }

    /// Prints the rows of a step.
    fn conclude(&mut self, case: Case, flows: &BTreeMap<u64, Flow>) {
        let mut rows: Vec<_> = flows.values().map(|flow| flow.row(&self.plan, &self.team.account)).collect();
        if self.plan.competes() && !case.op.is_collective() {
            let total = rows.iter().filter_map(|row| row.gb_per_s).sum();
            for row in &mut rows {
                row.total_gb_per_s = row.gb_per_s.and(Some(total));
            }
        }
        for flow in flows.values() {
            if let Some(failure) = flow.failure.clone().filter(|failure| failure.cause == Cause::Link) {
                self.dead_links.insert(either_way(flow), failure);
            }
        }
        if self.team.account.signal.is_none() && flows.values().all(|flow| flow.failure.is_none()) {
            self.note_pauses(case, flows, &mut rows);
        }
        for row in rows {
            self.publish(row);
        }
    }

    /// A link may also stand still while a row is set up or ended, where its leader's clock does not look.
    fn note_pauses(&mut self, case: Case, flows: &BTreeMap<u64, Flow>, rows: &mut [Row]) {
        let set_up = set_up_time(&self.plan, case);
        let explained = |flow: &Flow| flow.connecting + flow.timings.map_or(flow.took, |timings| timings.busy);
        // Rows that compete wait for each other before they stream, and then stream until the last is done.
        let longest = flows.values().map(explained).max().filter(|_| self.plan.competes());
        for (flow, row) in flows.values().zip(rows) {
            let pause = flow.took.saturating_sub(longest.unwrap_or(explained(flow)) + set_up);
            if pause > SHORTEST_PAUSE {
                row.max_ns = row.max_ns.max(Some(pause.as_nanos() as u64));
            }
            if flow.connecting > SLOW_CONNECT {
                let time = format::time(flow.connecting.as_nanos() as f64);
                self.team.account.slow_connects.push(format!("{} took {time} to connect", row.ends()));
            }
        }
    }

    fn publish(&mut self, row: Row) {
        if self.is_listener {
            self.team.tell(1, Order::Row(Box::new(row.clone())));
        }
        let began = Instant::now();
        self.output.row(row);
        self.printing += began.elapsed();
    }
}

fn either_way(flow: &Flow) -> Vec<End> {
    let mut ends: Vec<_> = flow.ends().collect();
    ends.sort();
    ends
}
