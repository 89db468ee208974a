//! One rank of the chaos test for jobs. Its values depend on the job's seed and the step, so a stale message shows.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use farwrite::train::table::{ArrayTable, KvTable, Mode, Step, TableOptions};
use farwrite::{Error, ErrorKind, Group, Job, Node, Reduce, Transport};

use super::{FIRST_SEED, RANKS, Random};
use crate::holdings::holdings_at_rest;
use crate::relay::node_behind;
use crate::support::{Line, Outcome, abort_on_panic, comes_true, config};

const DENSE: usize = 5000;
const KEYS: [u64; 5] = [1, 22, 333, 4444, 55555];

/// What a rank has open. It keeps all this after an error, so no other rank learns anything from its going.
#[derive(Default)]
struct Open {
    groups: Vec<Group>,
    /// Each with the value that its elements should have.
    dense: Vec<(ArrayTable<i64>, i64)>,
    sparse: Vec<(KvTable<u64, i64>, i64)>,
}

fn all_to_all(job: &Job, value: i64, len: usize) -> Outcome {
    let (parts, mut got) = (vec![value + job.rank() as i64; RANKS * len], vec![0; RANKS * len]);
    job.all_to_all(&parts, &mut got, None, None)?;
    assert!((0..got.len()).all(|at| got[at] == value + (at / len) as i64), "an all-to-all is wrong");
    Ok(())
}

/// Makes what a node keeps after first use, so that the first census includes it: the node's connection to itself, and
/// the pool's newest arenas for large segments and for small ones.
fn warm_up(job: &Job) -> Outcome {
    all_to_all(job, 0, DENSE)?;
    let mut table = job.array_table::<i64>("warm", DENSE, TableOptions::new().mode(Mode::Sync))?;
    table.add_async(&[1; DENSE], Step::new())?.wait()?;
    job.barrier()
}

impl Open {
    /// Every rank has the same `random`, and so makes the same calls.
    fn step(&mut self, job: &Job, random: &mut Random) -> Outcome {
        let value = random.below(1 << 30) as i64;
        let (own, sum) = (value + job.rank() as i64, (0..RANKS as i64).map(|rank| value + rank).sum::<i64>());
        let mut values = vec![own; [1, 3000, 40_000][random.below(3)]];
        match (random.below(9), self.dense.last_mut(), self.sparse.last_mut()) {
            (0, ..) => {
                job.allreduce(&mut values, Reduce::Sum)?;
                assert!(values.iter().all(|&got| got == sum), "an allreduce is wrong");
            }
            (1, ..) => {
                let mut ranks: Vec<_> = (0..RANKS).collect();
                ranks.swap(0, random.below(RANKS));
                self.groups.truncate(2);
                self.groups.insert(0, job.group(&ranks, random.below(2) as u64)?);
                self.groups[0].broadcast(&mut values, 0)?;
                assert!(values.iter().all(|&got| got == value + ranks[0] as i64), "a broadcast is wrong");
            }
            (2, ..) => {
                let (from, to) = ((job.rank() + RANKS - 1) % RANKS, (job.rank() + 1) % RANKS);
                let mut ends = job.connect_to::<i64>(from, to, 0, 1)?;
                match ends.write_remote(&[own]) {
                    // A channel whose receiver has gone says only that. A barrier will name the rank.
                    Err(Error::Closed(_)) => {}
                    written => written?,
                }
                job.barrier()?;
                assert_eq!(*ends.rx.peek()?, [value + from as i64]);
            }
            (8, ..) => all_to_all(job, value, values.len())?,
            (3 | 4, Some((table, total)), _) => {
                *total += sum;
                table.add_async(&[own; DENSE], Step::new())?.wait()?;
                assert!(table.get()? == [*total; DENSE], "a sync step is wrong");
            }
            (5 | 6, _, Some((table, total))) => {
                *total += sum;
                table.add(&KEYS, &[own; KEYS.len()], Step::new())?;
                job.barrier()?;
                assert_eq!(table.get(&KEYS)?, [*total; KEYS.len()]);
            }
            _ => {
                (self.dense, self.sparse) = Default::default();
                self.dense.push((job.array_table("dense", DENSE, TableOptions::new().mode(Mode::Sync))?, 0));
                let options = TableOptions::new().servers(&[random.below(2), 2 + random.below(2)]);
                self.sparse.push((job.kv_table("sparse", KEYS.len(), 1, options)?, 0));
            }
        }
        job.barrier()
    }
}

struct Work {
    job: Job,
    steps: Arc<AtomicU64>,
    thread: Option<JoinHandle<(Error, Open)>>,
    ended: Option<(Error, Open)>,
}

impl Work {
    fn start(job: Job, seed: u64) -> Self {
        if seed == FIRST_SEED {
            warm_up(&job).unwrap();
        }
        let steps = Arc::<AtomicU64>::default();
        let (own, counted) = (job.clone(), steps.clone());
        let thread = std::thread::spawn(move || {
            let (mut open, mut random) = (Open::default(), Random(seed));
            loop {
                match open.step(&own, &mut random) {
                    Ok(()) => _ = counted.fetch_add(1, Relaxed),
                    Err(error) => return (error, open),
                }
            }
        });
        Self { job, steps, thread: Some(thread), ended: None }
    }

    /// Waits for that many more steps, or for an error.
    fn takes_steps(&self, count: u64) -> bool {
        let goal = self.steps.load(Relaxed) + count;
        let is_over = || self.thread.as_ref().is_none_or(JoinHandle::is_finished);
        assert!(comes_true(|| is_over() || self.steps.load(Relaxed) >= goal), "the job hangs");
        !is_over()
    }

    fn error(&mut self) -> &Error {
        let (error, _) = self.ended.get_or_insert_with(|| self.thread.take().unwrap().join().unwrap());
        assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed), "{error}");
        error
    }
}

pub fn obey(transport: Transport) {
    abort_on_panic();
    let mut config = config(transport);
    if transport == Transport::Tcp {
        config.liveness = Some(Duration::from_secs(3));
    }
    let (mut line, mut node, mut work) = (Line::to_parent(), None::<Node>, None::<Work>);
    while let Some(order) = line.try_hear() {
        let (verb, rest) = order.split_once(' ').unwrap_or((&order, ""));
        let mut answer = String::new();
        match (verb, &node, &mut work) {
            ("start", ..) => {
                let (started, address) = node_behind(rest, &config);
                (node, answer) = (Some(started), address);
            }
            ("join", Some(node), _) => {
                let (seed, addresses) = rest.split_once(' ').unwrap();
                let rank = addresses.split(' ').position(|address| address == node.address()).unwrap();
                let job = Job::from_addresses(node.clone(), rank, addresses.split(' ')).unwrap();
                // The old job's tables and groups go only now.
                work = Some(Work::start(job, seed.parse().unwrap()));
            }
            ("steps", _, Some(work)) => {
                answer = if work.takes_steps(rest.parse().unwrap()) { "done" } else { "" }.into()
            }
            ("error", _, Some(work)) => answer = format!("{:?}: {}", work.error().rank(), work.error().clone()),
            ("leave", _, None) => {}
            ("leave" | "close" | "abort", _, Some(work)) => {
                match verb {
                    "leave" => work.job.leave(),
                    "close" => work.job.close(),
                    _ => work.job.abort(),
                }
                work.error();
            }
            ("census", Some(node), work) => {
                *work = None;
                while node.try_accept().unwrap().is_some() {}
                answer = holdings_at_rest(transport, rest);
            }
            _ => unreachable!("{order}"),
        }
        line.say(answer);
    }
}
