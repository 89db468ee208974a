//! How a shard of an array is read one-sidedly, and never in the middle of an update.
//!
//! The server publishes two copies and a sequence word. Version `v` lies in copy `v % 2`. The word is `2v` while `v`
//! is the newest, and `2v + 1` while `v + 1` is being written to the other copy. A reader looks at the word before
//! and after, and has a whole version unless the writing of `v + 2` had begun.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::connection::Queues;
use super::protocol::segment_name;
use crate::{Element, Options, Peer, Pool, RemoteSegment, Result, Segment};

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

/// A segment of the shard that has the table's `id`. It was published before the ranks agreed on the table.
pub(super) fn look_up<T: Element>(peer: &Peer, table: &str, id: u64, part: &str) -> Result<RemoteSegment<T>> {
    peer.find(&segment_name(table, id, part))?
        .ok_or_else(|| peer.loss(&format!("it has given up making table {table:?}")))
}

/// The server's side.
pub(super) struct Window {
    copies: Owned<u8>,
    sequence: Owned<u64>,
    /// What the sequence word holds.
    word: u64,
}

impl Window {
    pub fn new(pool: &Pool, table: &str, id: u64, bytes: usize) -> Result<Self> {
        Ok(Self {
            copies: Owned::new(pool, &segment_name(table, id, "values"), 2 * bytes)?,
            sequence: Owned::new(pool, &segment_name(table, id, "sequence"), 1)?,
            word: 0,
        })
    }

    pub fn publish(&mut self, values: &[u8]) -> Result<()> {
        self.write_next(0, values)?;
        self.publish_next()
    }

    /// Where the copy for the next version starts. No reader takes anything from it until that is published.
    fn next(&self) -> usize {
        (self.word / 2 + 1) as usize % 2 * (self.copies.segment.len() / 2)
    }

    pub fn write_next(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        if self.word.is_multiple_of(2) {
            self.advance()?;
        }
        self.copies.segment.copy_from(self.next() + start, bytes)
    }

    pub fn read_next(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.copies.segment.copy_to(self.next() + start, bytes)
    }

    /// It follows a [`write_next`](Self::write_next).
    pub fn publish_next(&mut self) -> Result<()> {
        self.advance()
    }

    fn advance(&mut self) -> Result<()> {
        fence(Ordering::SeqCst);
        self.word = self.sequence.segment.fetch_add(0, 1)? + 1;
        fence(Ordering::SeqCst);
        Ok(())
    }
}

/// A reader's side.
pub(super) struct View {
    queues: Arc<Queues>,
    copies: RemoteSegment<u8>,
    sequence: RemoteSegment<u64>,
}

impl View {
    pub fn open(queues: Arc<Queues>, table: &str, id: u64) -> Result<Self> {
        let (copies, sequence) =
            (look_up(&queues.peer, table, id, "values")?, look_up(&queues.peer, table, id, "sequence")?);
        Ok(Self { queues, copies, sequence })
    }

    /// Fills `values`, and says whether they are all of one version.
    pub fn read(&self, values: &mut [u8]) -> Result<bool> {
        self.queues.with(|queue| {
            // Each of these reads returns only when its data has arrived, which is what orders them.
            let (mut before, mut after) = ([0], [0]);
            queue.read(&self.sequence, &mut before)?;
            fence(Ordering::SeqCst);
            let version = before[0] / 2;
            let start = (version % 2) as usize * values.len();
            queue.read(self.copies.slice(start..start + values.len()), values)?;
            fence(Ordering::SeqCst);
            queue.read(&self.sequence, &mut after)?;
            Ok(after[0] <= 2 * version + 2)
        })
    }
}
