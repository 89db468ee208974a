//! What a job's tables have in common at one rank. Each thing lasts only while some table uses it.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use super::connection::{Connection, Queues};
use super::host::Host;
use crate::control::obligations::Obligations;
use crate::job::{Layer, Slot};
use crate::train::threads::lock;
use crate::{Job, Node, Result};

pub(super) struct Shared {
    node: Node,
    connections: Mutex<HashMap<usize, Weak<Connection>>>,
    queues: Mutex<HashMap<usize, Weak<Queues>>>,
    pub host: Arc<Host>,
    /// The adds that go on in the background, and rank 0's verdicts on their way.
    pub owed: Arc<Obligations>,
    /// For the tables' strands.
    pub lingering: Arc<AtomicBool>,
}

impl Shared {
    /// The job must be open.
    pub fn of(job: &Job) -> &Self {
        job.layer(Slot::Tables, || Self {
            node: job.node().clone(),
            connections: Mutex::default(),
            queues: Mutex::default(),
            host: Arc::default(),
            owed: job.node().obligations("calls to tables"),
            lingering: Arc::default(),
        })
    }

    pub fn connection(&self, job: &Job, rank: usize) -> Result<Arc<Connection>> {
        get_or_make(&self.connections, rank, || Connection::open(job, rank))
    }

    pub fn queues(&self, job: &Job, rank: usize) -> Result<Arc<Queues>> {
        get_or_make(&self.queues, rank, || job.peer(rank).map(Queues::new))
    }
}

fn get_or_make<T>(
    known: &Mutex<HashMap<usize, Weak<T>>>,
    rank: usize,
    make: impl FnOnce() -> Result<T>,
) -> Result<Arc<T>> {
    let find = |known: &HashMap<usize, Weak<T>>| known.get(&rank).and_then(Weak::upgrade);
    if let Some(found) = find(&lock(known)) {
        return Ok(found);
    }
    // Making it may wait for the peer, so that is done without the lock.
    let made = Arc::new(make()?);
    let mut known = lock(known);
    Ok(find(&known).unwrap_or_else(|| {
        known.insert(rank, Arc::downgrade(&made));
        made.clone()
    }))
}

impl Layer for Shared {
    fn leave(&self) {
        self.owed.settle();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.node.check().is_ok() {
            self.host.dismiss(&self.node);
        }
    }
}
