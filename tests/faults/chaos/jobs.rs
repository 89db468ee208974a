//! Chaos for jobs. Ranks run collectives, groups and tables, catch their errors, stay up, and go on in a new job.
//!
//! Each fault must end the job at every survivor with an error that names the victim, while the other survivors keep
//! all that they have open. The ranks keep their addresses, and all the jobs of a run have the same list.

mod rank;

use std::time::Duration;

use farwrite::Transport;
use rustix::process::Signal;

use super::{Member, Random, length_and_seed};
use crate::holdings::is_within;
use crate::relay::Relay;
use crate::support::depth;

const RANKS: usize = 4;
/// The seed of the job that runs before the first census.
const FIRST_SEED: u64 = 0;

struct Run {
    members: Vec<Member>,
    /// Each rank is reached through its own.
    relays: Vec<Relay>,
    random: Random,
    jobs: u64,
    /// Whether data goes through the relays, and a silent peer is soon lost.
    is_relayed: bool,
}

impl Run {
    fn start(&mut self, rank: usize) {
        let address = self.members[rank].ask(format!("start {}", self.relays[rank].address));
        self.relays[rank].lead_to(&address);
    }

    fn ask_all(&mut self, order: &str, ranks: impl Iterator<Item = usize> + Clone) -> Vec<String> {
        ranks.clone().for_each(|rank| self.members[rank].process.line.say(order));
        ranks.map(|rank| self.members[rank].process.line.hear()).collect()
    }

    /// Has all ranks leave their job for a new one, and waits for some steps of it.
    fn rebuild(&mut self) {
        let addresses: Vec<_> = self.relays.iter().map(|relay| &*relay.address).collect();
        let addresses = addresses.join(" ");
        // A job may begin on a dead connection that one end has yet to notice.
        for _ in 0..if self.is_relayed { 4 } else { 1 } {
            self.jobs += 1;
            self.ask_all("leave", 0..RANKS);
            let (seed, steps) = (self.random.next(), 1 + self.random.below(8));
            let seed = if self.jobs == 1 { FIRST_SEED } else { seed };
            self.ask_all(&format!("join {seed} {addresses}"), 0..RANKS);
            if self.ask_all(&format!("steps {steps}"), 0..RANKS).iter().all(|answer| answer == "done") {
                return;
            }
            self.ask_all("error", 0..RANKS);
        }
        panic!("a new job failed: {:?}", self.ask_all("error", 0..RANKS));
    }

    fn inflict_fault(&mut self) -> &'static str {
        let victim = 1 + self.random.below(RANKS - 1);
        let kinds = ["kill", "kill", "abort", "close", "leave", "stop and kill", "silence", "sever"];
        let kind = kinds[self.random.below(if self.is_relayed { 8 } else { 6 })];
        std::thread::sleep(Duration::from_micros(self.random.below(5000) as u64));
        match kind {
            "kill" => self.members[victim].kill(),
            "stop and kill" => {
                self.members[victim].signal(Signal::STOP);
                std::thread::sleep(Duration::from_millis(100));
                self.members[victim].kill();
            }
            "silence" | "sever" => {
                let flows: Vec<_> = self.relays.iter().flat_map(Relay::flows).collect();
                let flow = &flows[self.random.below(flows.len())];
                if kind == "silence" {
                    flow.silence()
                } else {
                    flow.sever()
                }
                // That connection may have been about to close, so the job must either fail or go on.
                self.ask_all("steps 40", 0..RANKS);
                return kind;
            }
            _ => drop(self.members[victim].ask(kind)),
        }
        for error in self.ask_all("error", (0..RANKS).filter(|&rank| rank != victim)) {
            assert!(error.starts_with(&format!("Some({victim})")), "after the {kind} of rank {victim}: {error}");
        }
        if kind.ends_with("kill") {
            self.members[victim] = Member::new();
        }
        if kind != "leave" {
            self.start(victim);
        }
        kind
    }

    /// Leaves rank 0 alone, and has it count what it holds or check that against an earlier count.
    fn census(&mut self, expected: &str) -> String {
        self.members[1..].iter_mut().for_each(Member::kill);
        self.members[0].ask("leave");
        self.members[0].ask(format!("census {expected}"))
    }
}

fn chaos(transport: Transport, default_faults: u64) {
    if depth() > 0 {
        return rank::obey(transport);
    }
    let (faults, seed) = length_and_seed(default_faults);
    let (members, relays) = (0..RANKS).map(|_| (Member::new(), Relay::new(Duration::ZERO))).unzip();
    let mut run = Run { members, relays, random: Random(seed), jobs: 0, is_relayed: transport == Transport::Tcp };
    (0..RANKS).for_each(|rank| run.start(rank));
    run.rebuild();
    let before = run.census("");
    for rank in 1..RANKS {
        run.members[rank] = Member::new();
        run.start(rank);
    }
    let mut kinds = std::collections::BTreeMap::<_, u64>::new();
    for _ in 0..faults {
        run.rebuild();
        *kinds.entry(run.inflict_fault()).or_default() += 1;
    }
    let after = run.census(&before);
    assert!(is_within(&after, &before), "rank 0 held {before} and now holds {after}");
    println!("{transport}, seed {seed}: {kinds:?} in {} jobs; rank 0 holds {after}", run.jobs);
}

#[test]
fn shm_jobs_survive_chaos() {
    chaos(Transport::Shm, 20);
}

#[test]
fn tcp_jobs_survive_chaos() {
    chaos(Transport::Tcp, 20);
}

#[test]
#[ignore = "needs an RDMA device"]
fn verbs_jobs_survive_chaos() {
    chaos(Transport::Verbs, 3);
}
