//! One server's part of a table: its rows, the steps that are being gathered, and what others read of it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Mode;
use super::ledger::Ledger;
use super::options::Spec;
use super::protocol::{VALUES, segment_name};
use super::rows::{Add, Repeats, Rows};
use super::solver::Rule;
use super::window::{Owned, Window};
use crate::train::buffer::Buffer;
use crate::{Error, Pool, Result};

/// How much of a staged gradient is applied at a time. It stays in the cache until its result is published.
const PIECE: usize = 64 << 10;

/// A worker's progress in sync mode.
#[derive(Default)]
struct Worker {
    /// Its adds to the steps that have not been taken.
    adds: VecDeque<Add>,
    /// If it will add no more, how many stopped before it, and the loss that is to blame.
    gone: Option<(usize, Error)>,
}

pub(super) struct Shard {
    pub spec: Arc<Spec>,
    pub number: usize,
    pub rows: Rows,
    window: Option<Window>,
    _count: Option<Owned<u64>>,
    pub ledger: Option<Ledger>,
    repeats: Repeats,
    workers: Vec<Worker>,
    /// The steps taken in sync mode.
    pub steps: u64,
    /// How many checkpoints have replaced the rows.
    pub loads: u64,
    /// Advances whenever anyone learns the places of rows.
    pub clock: u64,
    /// Why a step could not be taken. The shards disagree from then on.
    failure: Option<Error>,
}

impl Shard {
    pub fn new(pool: &Pool, spec: &Arc<Spec>, number: usize, id: u64) -> Result<Self> {
        let window = spec.is_array().then(|| Window::new(pool, &spec.name, id, spec.span(number).len())).transpose()?;
        let has_count = !spec.is_array() && number == 0;
        let mut shard = Self {
            spec: spec.clone(),
            number,
            rows: Rows::new(spec, number)?,
            window,
            _count: has_count.then(|| Owned::new(pool, &segment_name(&spec.name, id, "count"), 1)).transpose()?,
            ledger: None,
            repeats: Repeats::default(),
            workers: spec.workers.iter().map(|_| Worker::default()).collect(),
            steps: 0,
            loads: 0,
            clock: 0,
            failure: None,
        };
        shard.publish().map(|()| shard)
    }

    fn publish(&mut self) -> Result<()> {
        self.window.as_mut().map_or(Ok(()), |window| window.publish(&self.rows.columns[VALUES]))
    }

    /// Finds or makes the rows of `keys`. An array has just the one row.
    pub fn find(&mut self, keys: &[u64]) -> Result<Vec<usize>> {
        self.clock += 1;
        let Some(ledger) = &self.ledger else { return Ok(vec![0]) };
        self.rows.find(keys, |rows| ledger.take(&self.spec.name, rows as u64))
    }

    /// Takes the memory with which an add of this many keys is summed. It is kept while the claim is.
    pub fn make_room(&mut self, keys: usize) -> Result<Arc<()>> {
        let adds_in_a_step = if self.spec.mode == Mode::Sync { self.workers.len() } else { 1 };
        self.repeats.make_room(keys.max(1), adds_in_a_step)
    }

    fn recount(&mut self, before: usize) {
        if let Some(ledger) = &self.ledger {
            ledger.adjust(before, self.rows.len());
        }
    }

    /// Forgets the newest rows, so that `len` are left.
    pub fn truncate(&mut self, len: usize) {
        let before = self.rows.len();
        self.rows.truncate(len);
        self.recount(before);
    }

    /// Adds that wait for their step are kept, so that it does no harm if every worker loads before its next add.
    pub fn install(&mut self, rows: Rows) -> Result<()> {
        let before = std::mem::replace(&mut self.rows, rows).len();
        (self.loads, self.clock) = (self.loads + 1, self.clock + 1);
        self.recount(before);
        self.publish()
    }

    pub fn apply(&mut self, mut adds: Vec<Add>) -> Result<()> {
        let loads = self.loads;
        for add in adds.iter_mut().filter(|add| add.loads != loads && add.key_count > 0) {
            // The add was accepted before a load took its rows away, and it is too late to refuse it.
            let before = self.rows.len();
            (add.places, self.clock) = (self.rows.find(add.split().0, |_| Ok(()))?, self.clock + 1);
            self.recount(before);
        }
        self.rows.step(&mut adds, &mut self.repeats);
        drop(adds);
        self.repeats.trim();
        self.publish()
    }

    /// Puts a part of an array's gradient where the next version will be, so that it takes no memory of its own.
    pub fn stage_gradient(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        self.window.as_mut().map_or(Ok(()), |window| window.write_next(start, bytes))
    }

    /// Takes a step with the whole gradient that has been staged.
    pub fn apply_staged(&mut self, rule: &Rule) -> Result<()> {
        let (Some(window), rows) = (&mut self.window, &mut self.rows) else { return Ok(()) };
        let (mut gradient, len) = (Buffer::zeroed(PIECE)?, rows.row_bytes);
        let step = rows.count_step(0);
        for start in (0..len).step_by(PIECE) {
            gradient.truncate(len - start);
            window.read_next(start, &mut gradient)?;
            rows.update(rule, step, start, &gradient);
            window.write_next(start, &rows.columns[VALUES][start..][..gradient.len()])?;
        }
        window.publish_next()
    }

    /// Takes a worker's next add in sync mode, and the step that it completes. The sum is in rank order, so that the
    /// result does not depend on who came first.
    pub fn contribute(&mut self, worker: usize, add: Add) -> Result<()> {
        self.workers[worker].adds.push_back(add);
        if self.workers.iter().all(|worker| !worker.adds.is_empty()) {
            let adds = self.workers.iter_mut().filter_map(|worker| worker.adds.pop_front()).collect();
            if let Err(error) = self.apply(adds) {
                self.failure = Some(error.clone());
                return Err(error);
            }
            self.steps += 1;
        }
        Ok(())
    }

    /// A worker will add no more, because of `loss`: its own, or one that has failed its adds.
    pub fn lose(&mut self, worker: usize, loss: Error) {
        let earlier = self.workers.iter().filter(|worker| worker.gone.is_some()).count();
        self.workers[worker].gone.get_or_insert((earlier, loss));
    }

    /// Fails if step number `step`, from 1, can never be taken. After the loss of a server the only adds that may still
    /// come are those that this shard holds.
    pub fn check_reachable(
        &self,
        step: u64,
        lost_server: Option<&Error>,
        holds_add: impl Fn(usize) -> bool,
    ) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let lacking = |worker: &Worker| step.saturating_sub(self.steps + worker.adds.len() as u64);
        let name = &self.spec.name;
        // The later ones may have gone because of the first.
        let gone = self.workers.iter().filter(|worker| lacking(worker) > 0).filter_map(|worker| worker.gone.as_ref());
        let is_stuck = |(number, worker)| lacking(worker) > u64::from(holds_add(number));
        let (loss, need) = match (lost_server, gone.min_by_key(|(earlier, _)| *earlier)) {
            (Some(loss), _) if self.workers.iter().enumerate().any(is_stuck) => (loss, "shard"),
            (_, Some((_, loss))) => (loss, "add"),
            _ => return Ok(()),
        };
        // A worker that has resigned passes on a reason that says this already.
        let cause = |reason: &str| reason.split_once("; step ").map_or(reason, |(cause, _)| cause).to_owned();
        Err(loss
            .clone()
            .map_reason(|reason| format!("{}; step {step} of table {name:?} needs its {need}", cause(reason))))
    }
}
