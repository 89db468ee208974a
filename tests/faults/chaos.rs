//! Ranks run and cancel every operation on checked data. Meanwhile they are killed, stopped and replaced, release their
//! names, and lose rails.
//!
//! The seed fixes the faults and the operations, though not how they interleave. `CHAOS_FAULTS` and `CHAOS_SEED` set
//! the length and the seed. The first hang, wrong byte or unexpected error fails the run. Rank 0 keeps one node
//! throughout, and must end with the descriptors, mappings, threads and device objects that it had at the start.

mod cut;
#[cfg(feature = "train")]
mod jobs;
mod notices;
mod rank;
mod traffic;

use farwrite::{Rails, Transport};
use rustix::process::{Pid, Signal, kill_process};

use crate::holdings::is_within;
use crate::support::{Process, depth};

const RANKS: usize = 3;
/// What a killed rank posted may land late, so its next few replacements write elsewhere.
const LANES_PER_RANK: usize = 4;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }
}

struct Member {
    process: Process,
    /// Numbers the nodes of the whole run.
    number: usize,
    address: String,
    starts: usize,
    /// The numbers of the nodes that it has been told of.
    knows: Vec<usize>,
}

impl Member {
    fn new() -> Self {
        Self { process: Process::spawn(&[]), number: 0, address: String::new(), starts: 0, knows: Vec::new() }
    }

    fn ask(&mut self, order: impl ToString) -> String {
        self.process.line.say(order);
        self.process.line.hear()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.child), signal).unwrap();
    }

    fn kill(&mut self) {
        use std::os::unix::process::ExitStatusExt;
        self.signal(Signal::KILL);
        assert_eq!(self.process.child.wait().unwrap().signal(), Some(libc::SIGKILL), "it had already failed");
    }
}

struct Run {
    members: Vec<Member>,
    random: Random,
    nodes: usize,
    stopped: Option<usize>,
    operations: u64,
    has_rails_to_cut: bool,
}

impl Run {
    fn start(&mut self, rank: usize) {
        let member = &mut self.members[rank];
        let lane = rank * LANES_PER_RANK + member.starts % LANES_PER_RANK;
        (member.number, member.starts, self.nodes) = (self.nodes, member.starts + 1, self.nodes + 1);
        member.knows = vec![member.number];
        member.address = member.ask(format!("start {} {lane} {}", member.number, self.random.next()));
    }

    fn replace(&mut self, rank: usize) {
        self.members[rank].process = Process::spawn(&[]);
        self.start(rank);
    }

    fn running(&self) -> Vec<usize> {
        (0..RANKS).filter(|&rank| Some(rank) != self.stopped).collect()
    }

    fn introduce(&mut self) {
        let nodes: Vec<_> = self.members.iter().map(|member| (member.number, member.address.clone())).collect();
        for rank in self.running() {
            let member = &mut self.members[rank];
            for (number, address) in &nodes {
                if !member.knows.contains(number) {
                    member.knows.push(*number);
                    member.process.line.say(format!("meet {number} {address}"));
                }
            }
        }
    }

    /// Waits until each running rank has got further with all the others.
    fn make_progress(&mut self) {
        self.introduce();
        let running = self.running();
        for &rank in &running {
            let others = running.iter().filter(|&&other| other != rank);
            let numbers: Vec<_> = others.map(|&other| self.members[other].number.to_string()).collect();
            self.members[rank].process.line.say(format!("progress {}", numbers.join(" ")));
        }
        for rank in running {
            self.operations += self.members[rank].process.line.hear().parse::<u64>().unwrap();
        }
    }

    fn resume(&mut self) {
        self.stopped.take().inspect(|&rank| self.members[rank].signal(Signal::CONT));
    }

    /// Says whether that rank had a connection to cut.
    fn cut_at(&mut self, rank: usize) -> bool {
        self.members[rank].ask(format!("cut {}", self.random.next())) == "true"
    }

    fn inflict_fault(&mut self) -> &'static str {
        let (anyone, victim) = (self.random.below(RANKS), 1 + self.random.below(RANKS - 1));
        let was_stopped = self.stopped;
        let kind = match self.random.below(if self.has_rails_to_cut { 12 } else { 8 }) {
            8.. if was_stopped != Some(anyone) && self.cut_at(anyone) => "cut",
            0 | 1 if was_stopped.is_none() => {
                self.members[anyone].signal(Signal::STOP);
                self.stopped = Some(anyone);
                "stop"
            }
            2 | 3 if was_stopped != Some(anyone) => {
                self.members[anyone].ask(format!("release {}", self.random.below(2)));
                "release"
            }
            // Leaving in good order would wait for the stopped rank.
            4 if was_stopped.is_none() => {
                self.members[victim].ask("close");
                self.start(victim);
                "close"
            }
            5 if was_stopped != Some(victim) => {
                self.members[victim].ask("abort");
                self.start(victim);
                "abort"
            }
            _ => {
                self.members[victim].kill();
                self.stopped = self.stopped.filter(|&rank| rank != victim);
                self.replace(victim);
                "kill"
            }
        };
        self.introduce();
        // Now and then the next fault strikes while the ranks are still connecting.
        if was_stopped.is_some() || self.random.below(4) > 0 {
            self.make_progress();
        }
        if was_stopped.is_some() {
            self.resume();
            self.make_progress();
        }
        kind
    }

    /// Leaves rank 0 alone, and has it count what it holds or check that against an earlier count.
    fn census(&mut self, expected: &str) -> String {
        self.resume();
        self.make_progress();
        self.members[1..].iter_mut().for_each(Member::kill);
        self.members[0].ask(format!("census {expected}"))
    }
}

fn length_and_seed(default_faults: u64) -> (u64, u64) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse::<u64>().expect(name));
    (setting("CHAOS_FAULTS", default_faults), setting("CHAOS_SEED", 1))
}

fn chaos(transport: Transport, rails: Rails, default_faults: u64) {
    if depth() > 0 {
        return rank::obey(transport, rails);
    }
    let (faults, seed) = length_and_seed(default_faults);
    let members = (0..RANKS).map(|_| Member::new()).collect();
    let has_rails_to_cut = transport == Transport::Tcp && rails != Rails::Auto;
    let mut run = Run { members, random: Random(seed), nodes: 0, stopped: None, operations: 0, has_rails_to_cut };
    (0..RANKS).for_each(|rank| run.start(rank));
    let before = run.census("");
    println!("rank 0 holds {before}");
    assert!(!before.contains(", 0 pd"), "the device's objects are not being counted");
    (1..RANKS).for_each(|rank| run.replace(rank));
    let (mut kinds, began) = (std::collections::BTreeMap::<_, u64>::new(), std::time::Instant::now());
    for number in 1..=faults {
        *kinds.entry(run.inflict_fault()).or_default() += 1;
        if number.is_multiple_of(faults.div_ceil(20)) {
            println!("{number} faults after {:.0?}", began.elapsed());
        }
    }
    let after = run.census(&before);
    println!("rank 0 holds {after}");
    assert!(is_within(&after, &before), "rank 0 held {before} and now holds {after}");
    assert_eq!(run.members[0].ask("finish"), "nothing", "the closed node has left something behind");
    println!("{transport}, rails {rails}, seed {seed}: {kinds:?}, at least {} checked operations", run.operations);
}

#[test]
fn shm_ranks_survive_chaos() {
    chaos(Transport::Shm, Rails::Auto, 40);
}

#[test]
fn tcp_ranks_survive_chaos() {
    chaos(Transport::Tcp, Rails::Auto, 40);
}

#[test]
fn tcp_ranks_survive_chaos_on_rails() {
    chaos(Transport::Tcp, Rails::Count(2), 40);
}

#[test]
#[ignore = "needs an RDMA device"]
fn verbs_ranks_survive_chaos() {
    chaos(Transport::Verbs, Rails::Auto, 6);
}

#[test]
#[ignore = "needs an RDMA device"]
fn verbs_ranks_survive_chaos_on_rails() {
    chaos(Transport::Verbs, Rails::Count(2), 6);
}
