//! The calls of a queue that move many pieces at once.

use std::sync::Arc;

use super::async_handle::writable;
use super::blocks::{BlockIndex, Ends, Side};
use super::{Far, Near, Queue, Ticket, check_target, check_write, owned};
use crate::error::Result;
use crate::memory::{SpanMut, heap};
use crate::node::steps::{Holder, Steps};
use crate::node::{Destination, RemoteSlice, Source};
use crate::registry::{Element, Entry};
use crate::sys::task::block_on;
use crate::transport::{Action, Run, Runs, Target};

/// A queue keeps the memory of its last list for the next, up to this many runs.
const KEPT_RUNS: usize = 1 << 16;

impl Queue {
    /// Copies block `near[i]` of `source` to block `far[i]` of `destination`, for every `i`, as one operation. Then it
    /// adds one to counter `notify` of the destination's segment.
    ///
    /// A block has `block` elements, which must divide both ends. With `None` it is one step of the first axis of
    /// whichever ends are whole segments. Everything is checked before a byte moves. A block that `far` lists twice
    /// gets an unspecified mix of its sources, as with any writes that overlap, and the other blocks are not affected.
    ///
    /// ```
    /// # let node = farwrite::Node::listen("127.0.0.1:0")?;
    /// # let peer = node.connect(node.address())?;
    /// let cache = node.pool().alloc_with::<u8>("cache", 8, farwrite::Options::new().shape(&[4, 2]))?;
    /// let remote = peer.segment::<u8>("cache")?;
    /// peer.queue()?.write_blocks(&[1, 1, 2, 2, 3, 3], &[2, 0], &remote, &[0, 3], None, Some(0))?;
    /// cache.wait(0, 1)?;
    /// assert_eq!(cache.to_vec()?, [3, 3, 0, 0, 0, 0, 1, 1]);
    /// # Ok::<(), farwrite::Error>(())
    /// ```
    pub fn write_blocks<'a, 'r, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        near: &[impl BlockIndex],
        destination: impl Into<RemoteSlice<'r, T>>,
        far: &[impl BlockIndex],
        block: Option<usize>,
        notify: Option<u32>,
    ) -> Result<Ticket> {
        block_on(self.steps().write_blocks(source, near, destination.into(), far, block, notify))
    }

    /// [`write_blocks`](Self::write_blocks) as a future.
    pub fn write_blocks_async<'a, 'r, T: Element>(
        &mut self,
        source: impl Source<'a, T>,
        near: &[impl BlockIndex],
        destination: impl Into<RemoteSlice<'r, T>>,
        far: &[impl BlockIndex],
        block: Option<usize>,
        notify: Option<u32>,
    ) -> impl Future<Output = Result<Ticket>> + Send {
        self.in_task().write_blocks(source, near, destination.into(), far, block, notify)
    }

    /// Copies block `far[i]` of `source` to block `near[i]` of `destination`, for every `i`, as one operation. Unless
    /// that is a segment, this waits for the data. Blocks and checks are as for [`write_blocks`](Self::write_blocks).
    pub fn read_blocks<'a, 'r, T: Element>(
        &mut self,
        source: impl Into<RemoteSlice<'r, T>>,
        far: &[impl BlockIndex],
        destination: impl Destination<'a, T>,
        near: &[impl BlockIndex],
        block: Option<usize>,
    ) -> Result<Ticket> {
        block_on(self.steps().read_blocks(source.into(), far, destination, near, block))
    }

    /// [`read_blocks`](Self::read_blocks) as a future.
    pub fn read_blocks_async<'a, 'r, T: Element>(
        &mut self,
        source: impl Into<RemoteSlice<'r, T>>,
        far: &[impl BlockIndex],
        destination: impl Destination<'a, T>,
        near: &[impl BlockIndex],
        block: Option<usize>,
    ) -> impl Future<Output = Result<Ticket>> + Send {
        self.in_task().read_blocks(source.into(), far, destination, near, block)
    }

    /// Makes all these [reads](Self::read) together, and waits once for their data. They may differ in length and in
    /// segment. All are checked before a byte moves.
    ///
    /// ```
    /// # let node = farwrite::Node::listen("127.0.0.1:0")?;
    /// # let peer = node.connect(node.address())?;
    /// # node.pool().adopt("table", (0..100).collect::<Vec<u32>>())?;
    /// let table = peer.segment::<u32>("table")?;
    /// let mut rows = vec![0; 4];
    /// let places = [70, 10].map(|start| table.slice(start..start + 2));
    /// peer.queue()?.read_many(places.into_iter().zip(rows.chunks_mut(2)))?;
    /// assert_eq!(rows, [70, 71, 10, 11]);
    /// # Ok::<(), farwrite::Error>(())
    /// ```
    pub fn read_many<'a, 'r, T: Element>(
        &mut self,
        reads: impl IntoIterator<Item = (impl Into<RemoteSlice<'r, T>>, impl Destination<'a, T>)>,
    ) -> Result<()> {
        let reads = self.check_reads(reads)?;
        block_on(self.steps().read_many(reads))
    }

    /// [`read_many`](Self::read_many) as a future.
    pub fn read_many_async<'a, 'r, T: Element>(
        &mut self,
        reads: impl IntoIterator<Item = (impl Into<RemoteSlice<'r, T>>, impl Destination<'a, T>)>,
    ) -> impl Future<Output = Result<()>> + Send {
        let reads = self.check_reads(reads);
        async { self.in_task().read_many(reads?).await }
    }

    fn check_reads<'a, 'r, T: Element>(
        &self,
        reads: impl IntoIterator<Item = (impl Into<RemoteSlice<'r, T>>, impl Destination<'a, T>)>,
    ) -> Result<Vec<Read<'a, 'r>>> {
        let mut checked = Vec::new();
        for (source, destination) in reads {
            let (source, into): (RemoteSlice<'r, T>, _) = (source.into(), destination.writable()?);
            let offset = source.offset(into.span.len(), false)?;
            check_target(&self.handle.session, source.target, false)?;
            heap::reserve(&mut checked, 1)?;
            checked.push(Read { into: into.span, entry: into.entry, target: source.target, offset });
        }
        Ok(checked)
    }
}

struct Read<'a, 'r> {
    into: SpanMut<'a>,
    entry: Option<&'a Entry>,
    target: &'r Target,
    offset: usize,
}

impl<H: Holder<Held = Queue>> Steps<H> {
    pub async fn write_blocks<'a, T: Element>(
        mut self,
        source: impl Source<'a, T>,
        near: &[impl BlockIndex],
        destination: RemoteSlice<'_, T>,
        far: &[impl BlockIndex],
        block: Option<usize>,
        notify: Option<u32>,
    ) -> Result<Ticket> {
        let from = source.readable()?;
        check_write(&self.session, destination.target, notify)?;
        let queue = self.serial().await?;
        let (offset, runs) = self.list(Side::near(from.entry, from.span.len()), near, destination, far, block)?;
        let (whole, far) = simplest(destination.target, offset, &runs, from.span.len());
        let completion = self.write_from(from.span.part(whole.near, whole.len), from.entry, far, notify).await?;
        Ok(Ticket { completion, queue })
    }

    pub async fn read_blocks<'a, T: Element>(
        mut self,
        source: RemoteSlice<'_, T>,
        far: &[impl BlockIndex],
        destination: impl Destination<'a, T>,
        near: &[impl BlockIndex],
        block: Option<usize>,
    ) -> Result<Ticket> {
        let into = destination.writable()?;
        check_target(&self.session, source.target, false)?;
        let queue = self.serial().await?;
        let (offset, runs) = self.list(Side::near(into.entry, into.span.len()), near, source, far, block)?;
        let (whole, far) = simplest(source.target, offset, &runs, into.span.len());
        let completion = self.read_into(into.span.part(whole.near, whole.len), into.entry, far).await?;
        Ok(Ticket { completion, queue })
    }

    /// Checks a list, and gives the offset of `remote` with the runs.
    fn list<T: Element>(
        &mut self,
        local: Side<'_>,
        near: &[impl BlockIndex],
        remote: RemoteSlice<'_, T>,
        far: &[impl BlockIndex],
        block: Option<usize>,
    ) -> Result<(usize, Arc<Runs>)> {
        let target = remote.target;
        let (offset, bytes) = remote.range.in_bytes::<T>(&target.name, target.meta.bytes)?;
        let ends = Ends { near: local, far: Side::far(target, bytes), dtype: target.meta.dtype };
        let spare = self.holder.with(|queue| queue.handle.spare_runs.take()).flatten();
        let mut shared = spare.filter(|spare| Arc::strong_count(spare) == 1).unwrap_or_default();
        let runs = Arc::get_mut(&mut shared).expect("nothing else has it");
        ends.list(near, far, block.map(|block| block.saturating_mul(size_of::<T>())), runs)?;
        if shared.capacity() <= KEPT_RUNS {
            self.holder.with(|queue| queue.handle.spare_runs = Some(shared.clone()));
        }
        Ok((offset, shared))
    }

    /// Those that cannot land in place come to one buffer, as a list for each series from one segment.
    async fn read_many(mut self, reads: Vec<Read<'_, '_>>) -> Result<()> {
        let (mut staged, mut mapped) = (Vec::new(), Vec::new());
        for read in reads {
            match Near::in_place(read.entry, read.into.len(), read.target) {
                None => staged.push(read),
                Some(Near::Transient) => mapped.push(read),
                Some(_) => _ = self.read_into(read.into, read.entry, Far::at(read.target, read.offset)).await?,
            }
        }
        let buffer = owned(heap::zeroed(staged.iter().map(|read| read.into.len()).sum())?);
        let mut filled = 0;
        for series in staged.chunk_by(|first, second| first.target.id == second.target.id) {
            let mut runs = Runs::default();
            for read in series {
                runs.push(filled, read.offset, read.into.len());
                filled += read.into.len();
            }
            let far = Far { target: series[0].target, offset: 0, runs: Some(&Arc::new(runs)) };
            self.post(Action::Read { into: writable(&buffer) }, Near::Owned(&buffer), far).await?;
        }
        self.flush_all().await?;
        // Plain memory changes only after the last wait.
        for read in mapped {
            self.read_into(read.into, None, Far::at(read.target, read.offset)).await?;
        }
        let mut rest = buffer.span();
        for Read { into, .. } in staged {
            into.copy_from(rest.part(0, into.len()));
            rest = rest.after(into.len());
        }
        Ok(())
    }
}

/// The part of `bytes` of local memory that an operation takes, and its far side. One run or none needs no list.
fn simplest<'a>(target: &'a Target, offset: usize, runs: &'a Arc<Runs>, bytes: usize) -> (Run, Far<'a>) {
    match runs[..] {
        [] => (Run { near: 0, far: 0, len: 0 }, Far::at(target, offset)),
        [run] => (run, Far::at(target, offset + run.far)),
        _ => (Run { near: 0, far: 0, len: bytes }, Far { target, offset, runs: Some(runs) }),
    }
}
