//! One server's part of a table: its rows, the steps that are being gathered, and what others read of it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::options::{Kind, Spec};
use super::protocol::{VALUES, segment_name};
use super::rows::{Add, Rows};
use super::window::{Owned, Window};
use crate::train::message::blame;
use crate::{Error, Job, Node, Peer, Pool, Queue, RemoteSegment, Result};

/// The count of a key-value table's rows on all shards, in a word at the first. Keys never spread evenly, so a share
/// of the capacity for each shard would refuse some that fit.
struct Ledger {
    node: Node,
    peer: Peer,
    queue: Queue,
    count: RemoteSegment<u64>,
    capacity: u64,
}

impl Ledger {
    fn take(&mut self, table: &str, rows: u64) -> Result<()> {
        let mut held = 0u64;
        while held.saturating_add(rows) <= self.capacity {
            match self.queue.compare_swap(&self.count, 0, held, held + rows).map_err(|error| self.blame(error))? {
                old if old == held => return Ok(()),
                old => held = old,
            }
        }
        let capacity = self.capacity;
        Err(Error::Exhausted(format!(
            "table {table:?} is full: the new keys do not fit its capacity of {capacity} rows"
        )))
    }

    /// Counts a change that cannot be refused. If the first server is lost, no key is admitted any more in any case.
    fn adjust(&mut self, from: usize, to: usize) {
        if from != to {
            let _ = self.queue.fetch_add(&self.count, 0, (to as u64).wrapping_sub(from as u64));
        }
    }

    fn blame(&self, error: Error) -> Error {
        blame(error, &self.node, &self.peer, "it has closed the table")
    }
}

/// A worker's progress in sync mode.
#[derive(Default)]
struct Worker {
    /// Its adds to the steps that have not been taken.
    adds: VecDeque<Add>,
    /// How many went before it, who it was and why it went.
    gone: Option<(usize, String, String)>,
}

pub(super) struct Shard {
    pub spec: Arc<Spec>,
    pub number: usize,
    pub rows: Rows,
    window: Option<Window>,
    _count: Option<Owned<u64>>,
    ledger: Option<Ledger>,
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
            workers: spec.workers.iter().map(|_| Worker::default()).collect(),
            steps: 0,
            loads: 0,
            clock: 0,
            failure: None,
        };
        shard.publish().map(|()| shard)
    }

    /// Connects to the first shard, given each rank's number for its own.
    pub fn link(&mut self, job: &Job, ids: &[u64]) -> Result<()> {
        if let Kind::Kv { capacity, .. } = self.spec.kind {
            let first = self.spec.servers[0];
            let peer = job.peer(first)?;
            let (queue, count) = (peer.queue()?, peer.segment(&segment_name(&self.spec.name, ids[first], "count"))?);
            self.ledger = Some(Ledger { node: job.node().clone(), peer, queue, count, capacity: capacity as u64 });
        }
        Ok(())
    }

    fn publish(&mut self) -> Result<()> {
        self.window.as_mut().map_or(Ok(()), |window| window.publish(&self.rows.columns[VALUES]))
    }

    /// Finds or makes the rows of `keys`. An array has just the one row.
    pub fn find(&mut self, keys: &[u64], places: &mut Vec<usize>) -> Result<()> {
        self.clock += 1;
        let Some(ledger) = &mut self.ledger else {
            *places = vec![0];
            return Ok(());
        };
        self.rows.find(keys, places, |rows| ledger.take(&self.spec.name, rows as u64))
    }

    fn recount(&mut self, before: usize) {
        if let Some(ledger) = &mut self.ledger {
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

    pub fn apply(&mut self, adds: &mut [Add]) -> Result<()> {
        for add in adds.iter_mut().filter(|add| add.loads != self.loads && add.key_count > 0) {
            // The add was accepted before a load took its rows away, and it is too late to refuse it.
            let (before, mut places) = (self.rows.len(), Vec::new());
            self.rows.find(add.split().0, &mut places, |_| Ok(()))?;
            (add.places, self.clock) = (places, self.clock + 1);
            if let Some(ledger) = &mut self.ledger {
                ledger.adjust(before, self.rows.len());
            }
        }
        self.rows.step(adds)?;
        self.publish()
    }

    /// Takes a worker's next add in sync mode, and the step that it completes. The sum is in rank order, so that the
    /// result does not depend on who came first.
    pub fn contribute(&mut self, worker: usize, add: Add) -> Result<()> {
        self.workers[worker].adds.push_back(add);
        if self.workers.iter().all(|worker| !worker.adds.is_empty()) {
            let mut adds: Vec<_> = self.workers.iter_mut().filter_map(|worker| worker.adds.pop_front()).collect();
            self.apply(&mut adds).inspect_err(|error| self.failure = Some(error.clone()))?;
            self.steps += 1;
        }
        Ok(())
    }

    pub fn lose(&mut self, worker: usize, peer: String, reason: String) {
        let earlier = self.workers.iter().filter(|worker| worker.gone.is_some()).count();
        self.workers[worker].gone = Some((earlier, peer, reason));
    }

    /// Fails if step number `step`, from 1, can never be taken.
    pub fn check_reachable(&self, step: u64) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let short = |worker: &&Worker| self.steps + (worker.adds.len() as u64) < step;
        // The later ones may have gone because of the first.
        match self.workers.iter().filter(short).filter_map(|worker| worker.gone.clone()).min() {
            Some((_, peer, reason)) => {
                let reason = format!("{reason}; step {step} of table {:?} needs its add", self.spec.name);
                Err(Error::PeerLost { peer, reason })
            }
            None => Ok(()),
        }
    }

    /// Whether that step has been taken, or never will be.
    pub fn poll_step(&self, step: u64) -> Option<Result<()>> {
        if self.steps >= step { Some(Ok(())) } else { self.check_reachable(step).err().map(Err) }
    }
}
