//! The count of a key-value table's rows on all shards, in a word at the first. Keys never spread evenly, so a share of
//! the capacity for each shard would refuse some that fit.

use std::sync::Arc;

use super::connection::Queues;
use super::window::look_up;
use crate::train::rpc::blame;
use crate::{Error, Node, RemoteSegment, Result};

pub(super) struct Ledger {
    node: Node,
    queues: Arc<Queues>,
    count: RemoteSegment<u64>,
    capacity: u64,
}

impl Ledger {
    /// `id` is the table's at the first server, to which `queues` lead.
    pub fn open(node: &Node, queues: Arc<Queues>, table: &str, id: u64, capacity: usize) -> Result<Self> {
        // Now, so that the thread that serves the shard need not.
        queues.with(|_| Ok(()))?;
        let count = look_up(&queues.peer, table, id, "count")?;
        Ok(Self { node: node.clone(), queues, count, capacity: capacity as u64 })
    }

    pub fn take(&self, table: &str, rows: u64) -> Result<()> {
        let mut held = 0u64;
        while held.saturating_add(rows) <= self.capacity {
            let swapped = self.queues.with(|queue| queue.compare_swap(&self.count, 0, held, held + rows));
            match swapped.map_err(|error| blame(error, &self.node, &self.queues.peer, "it has closed the table"))? {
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
    pub fn adjust(&self, from: usize, to: usize) {
        if from != to {
            let _ = self.queues.with(|queue| queue.fetch_add(&self.count, 0, (to as u64).wrapping_sub(from as u64)));
        }
    }
}
