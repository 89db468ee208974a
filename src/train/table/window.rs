//! How a shard of an array is read one-sidedly, and never in the middle of an update.
//!
//! The server publishes two copies and a sequence word. Version `v` lies in copy `v % 2`. The word is `2v` while `v`
//! is the newest, and `2v + 1` while `v + 1` is being written to the other copy. A reader looks at the word before
//! and after, and has a whole version unless the writing of `v + 2` had begun.

use std::sync::atomic::{Ordering, fence};

use super::protocol::segment_name;
use crate::{Element, Options, Peer, Pool, Queue, RemoteSegment, Result, Segment};

/// A segment that is released when this is dropped.
pub(super) struct Owned<T: Element> {
    pool: Pool,
    pub segment: Segment<T>,
}

impl<T: Element> Owned<T> {
    pub fn new(pool: &Pool, name: &str, len: usize) -> Result<Self> {
        Ok(Self { pool: pool.clone(), segment: pool.alloc_with(name, len, Options::new())? })
    }
}

impl<T: Element> Drop for Owned<T> {
    fn drop(&mut self) {
        // This fails only if the node has closed, which has released everything.
        let _ = self.pool.release(self.segment.name());
    }
}

/// The server's side.
pub(super) struct Window {
    copies: Owned<u8>,
    sequence: Owned<u64>,
}

impl Window {
    pub fn new(pool: &Pool, table: &str, id: u64, bytes: usize) -> Result<Self> {
        Ok(Self {
            copies: Owned::new(pool, &segment_name(table, id, "values"), 2 * bytes)?,
            sequence: Owned::new(pool, &segment_name(table, id, "sequence"), 1)?,
        })
    }

    pub fn publish(&mut self, values: &[u8]) -> Result<()> {
        let version = self.sequence.segment.fetch_add(0, 1)? / 2 + 1;
        fence(Ordering::SeqCst);
        self.copies.segment.copy_from((version % 2) as usize * values.len(), values)?;
        fence(Ordering::SeqCst);
        self.sequence.segment.fetch_add(0, 1).map(drop)
    }
}

/// A reader's side.
pub(super) struct View {
    peer: Peer,
    /// Opened when it is needed, and again after a time-out has failed it.
    queue: Option<Queue>,
    copies: RemoteSegment<u8>,
    sequence: RemoteSegment<u64>,
}

impl View {
    pub fn open(peer: &Peer, table: &str, id: u64) -> Result<Self> {
        let copies = peer.segment(&segment_name(table, id, "values"))?;
        Ok(Self {
            peer: peer.clone(),
            queue: None,
            copies,
            sequence: peer.segment(&segment_name(table, id, "sequence"))?,
        })
    }

    /// Fills `values`, and says whether they are all of one version.
    pub fn read(&mut self, values: &mut [u8]) -> Result<bool> {
        let mut queue = self.queue.take().map_or_else(|| self.peer.queue(), Ok)?;
        // Each of these reads returns only when its data has arrived, which is what orders them.
        let (mut before, mut after) = ([0], [0]);
        queue.read(&self.sequence, &mut before)?;
        fence(Ordering::SeqCst);
        let version = before[0] / 2;
        let start = (version % 2) as usize * values.len();
        queue.read(self.copies.slice(start..start + values.len()), values)?;
        fence(Ordering::SeqCst);
        queue.read(&self.sequence, &mut after)?;
        self.queue = Some(queue);
        Ok(after[0] <= 2 * version + 2)
    }
}
