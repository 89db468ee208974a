//! `push` and `pull`: many tensors by name, checked first and then moved as one batch.

use std::sync::Arc;

use super::Tensor;
use super::queue::{Far, Near, QueueHandle, SpareQueue, owned};
use super::steps::Steps;
use super::tensor::{Memory, Walk};
use crate::control::{PeerState, Session};
use crate::error::{Error, Result};
use crate::memory::{Extent, Span, Stores};
use crate::protocol::Completion;
use crate::registry::Entry;
use crate::sys::task::{is_blocking, yield_now};
use crate::transport::{Action, Runs, Target};

/// Local runs shorter than this are cheaper to copy together than to post one by one.
const SHORT_RUN: usize = 4096;
/// The same where the peer's memory is mapped. Shorter runs also fill too few whole lines to go around the cache.
const SHORT_MAPPED_RUN: usize = 512;
const STAGING: usize = 1 << 20;
/// One list has up to this many runs and about this many bytes, so that a task does not keep its thread for long.
const LIST_RUNS: usize = 1 << 14;
const LIST_BYTES: usize = 16 << 20;
/// Plain memory of this size is worth looking for in the pool.
const VIEW: usize = 16 << 10;

type Poster<'a> = Steps<&'a mut QueueHandle>;

#[derive(Clone)]
struct Transfer<'a> {
    memory: Memory<'a>,
    local: Walk,
    remote: Walk,
    target: Arc<Target>,
    /// It is read from a mapping, in a pull that is too large for the cache. Only a list can say so to its path.
    streams: bool,
}

impl Transfer<'_> {
    /// The length of the pieces that are contiguous at both ends, unless it pays to stage them.
    fn piece(&self) -> Option<usize> {
        let short = if self.target.mapping.is_some() { SHORT_MAPPED_RUN } else { SHORT_RUN };
        (self.local.run >= self.remote.run.min(short)).then(|| self.local.run.min(self.remote.run))
    }

    /// The segment that holds this plain memory, if there is one and it can be used where it is.
    fn segment_around(&self, poster: &mut Poster<'_>) -> Option<Arc<Entry>> {
        let Memory { span, entry, .. } = self.memory;
        if entry.is_some() || self.target.mapping.is_some() || self.remote.left < VIEW || self.piece().is_none() {
            return None;
        }
        let entry = poster.session.context.registry.holding(span).ok()??;
        poster.holder.prepare(&entry).is_ok().then_some(entry)
    }

    /// Moves all of it from or to where it is, by `action` on all its memory.
    async fn move_in_place(
        &mut self,
        poster: &mut Poster<'_>,
        action: Action<'_>,
        entry: Option<&Entry>,
    ) -> Result<()> {
        let piece = self.local.run.min(self.remote.run);
        let most = if is_blocking().await { usize::MAX } else { LIST_BYTES };
        let mut deadline = None;
        while self.remote.left > 0 {
            if piece == self.remote.left && !self.streams || piece >= LIST_BYTES {
                let (offset, near, len) = self.take_piece(most);
                let far = Far::at(&self.target, offset);
                match action {
                    Action::Read { into } => poster.read_into(into.part(near, len), entry, far).await?,
                    _ => poster.write_from(action.local().part(near, len), entry, far, None).await?,
                };
            } else {
                let mut runs = Runs::default();
                runs.is_part_of_huge = self.streams;
                while self.remote.left > 0 && runs.len() < LIST_RUNS && runs.bytes() < LIST_BYTES {
                    let (far, near, len) = self.take_piece(piece);
                    runs.push(near, far, len);
                }
                let far = Far { target: &self.target, offset: 0, runs: Some(&Arc::new(runs)) };
                poster.post(action, entry.map_or(Near::Transient, Near::Segment), far).await?;
            }
            if self.remote.left > 0 {
                // The driver may take seconds over millions of short runs, with no wait among them.
                if self.memory.is_on_gpu() && is_blocking().await {
                    let timeout = poster.session.context.settings.timeout;
                    let deadline = deadline.get_or_insert_with(|| crate::Deadline::after(timeout));
                    deadline.check(|| format!("the copies of {:?}", self.target.name))?;
                }
                yield_now().await;
            }
        }
        Ok(())
    }

    /// The remote offset, the local one and the length of the next piece, of at most `most` bytes.
    fn take_piece(&mut self, most: usize) -> (usize, usize, usize) {
        let (far, len) = self.remote.take(most.min(self.local.rest_of_run()));
        (far, self.local.take(len).0, len)
    }

    /// As [`move_in_place`](Self::move_in_place), if it can be done. After false all of it is still to move.
    async fn try_in_place(&mut self, poster: &mut Poster<'_>, action: Action<'_>, takes_views: bool) -> Result<bool> {
        let is_worth_it = self.piece().is_some() && (self.memory.entry.is_some() || self.target.mapping.is_some());
        if is_worth_it || self.memory.is_on_gpu() {
            return self.move_in_place(poster, action, self.memory.entry).await.map(|()| true);
        }
        let is_usable = |entry: &Arc<Entry>| !matches!(action, Action::Read { .. }) || entry.writable().is_ok();
        let Some(entry) = takes_views.then(|| self.segment_around(poster)).flatten().filter(is_usable) else {
            return Ok(false);
        };
        let mut attempt = self.clone();
        match attempt.move_in_place(poster, action, Some(&entry)).await {
            Ok(()) => *self = attempt,
            // The caller gave plain memory, which outlasts the segment.
            Err(Error::Released { .. }) if entry.is_released() => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// The remote side of the next `bytes`, which lie side by side here from `start` on.
    fn packed_runs(&mut self, start: usize, bytes: usize) -> Arc<Runs> {
        let mut runs = Runs::default();
        self.remote.take_all(bytes, |far, near, len| runs.push(start + near, far, len));
        Arc::new(runs)
    }
}

async fn resolve(peer: &PeerState, names: &[&str]) -> Result<Vec<Arc<Target>>> {
    let unknown = |name: &str| Error::UnknownName { name: name.into(), owner: peer.session.name() };
    let targets = peer.imports.resolve(names).await?;
    targets.into_iter().zip(names).map(|(target, name)| target.ok_or_else(|| unknown(name))).collect()
}

fn plan<'a>(session: &Session, tensor: Tensor<'a>, target: Arc<Target>) -> Result<Transfer<'a>> {
    let (mut memory, local, remote) = tensor.plan(&target)?;
    match memory.entry.filter(|entry| !entry.admits(session.user)).map(|entry| entry.mark(session.user)) {
        Some(Err(error)) if memory.is_on_gpu() => return Err(error),
        // These calls return when all is done, so a segment that cannot be used in place serves as plain memory.
        Some(Err(_)) => memory.entry = None,
        _ => {}
    }
    Ok(Transfer { memory, local, remote, target, streams: false })
}

pub(super) async fn push<'n>(
    peer: &Arc<PeerState>,
    mut names: Vec<&'n str>,
    tensors: Vec<Tensor<'_>>,
    notify: Option<(&'n str, u32)>,
) -> Result<()> {
    names.extend(notify.map(|(name, _)| name));
    let mut targets = resolve(peer, &names).await?;
    let notify = notify.and_then(|(_, id)| Some((targets.pop()?, id)));
    if let Some((target, id)) = &notify {
        target.meta.check_counter(&target.name, *id)?;
    }
    let mut transfers = Vec::with_capacity(tensors.len());
    for (tensor, target) in tensors.into_iter().zip(targets) {
        if target.meta.read_only {
            return Err(Error::ReadOnly { name: target.name.to_string() });
        }
        transfers.push(plan(&peer.session, tensor, target)?);
    }
    let mut queue = SpareQueue::take(peer).await?;
    let outcome = write_all(&mut queue.steps(), transfers, notify).await;
    queue.end(outcome)
}

async fn write_all(
    poster: &mut Poster<'_>,
    transfers: Vec<Transfer<'_>>,
    notify: Option<(Arc<Target>, u32)>,
) -> Result<()> {
    poster.holder.set_holding(true);
    let mut last_staged = Completion::Done;
    for mut transfer in transfers {
        let action = Action::Write { from: transfer.memory.span, notify: None };
        if transfer.try_in_place(poster, action, true).await? {
            continue;
        }
        let may_lend = is_blocking().await;
        match transfer.piece().filter(|&piece| piece >= SHORT_RUN.min(transfer.remote.left)) {
            Some(piece) if may_lend => {
                while transfer.remote.left > 0 {
                    let (far, near, len) = transfer.take_piece(piece);
                    poster.holder.write(transfer.memory.span.part(near, len), None, &transfer.target, far, None)?;
                }
            }
            _ => write_staged(poster, &mut transfer, &mut last_staged).await?,
        }
    }
    if let Some((target, id)) = &notify {
        poster.write_from(Span::EMPTY, None, Far::at(target, 0), Some(*id)).await?;
    }
    poster.holder.set_holding(false);
    poster.flush_all().await
}

/// Gathers one copy while the `last` is on its way.
async fn write_staged(poster: &mut Poster<'_>, transfer: &mut Transfer<'_>, last: &mut Completion) -> Result<()> {
    while transfer.remote.left > 0 {
        let bytes = transfer.remote.left.min(STAGING);
        let mut copy = Vec::with_capacity(bytes);
        let span = transfer.memory.span;
        transfer.local.take_all(bytes, |from, _, len| span.part(from, len).append_to(&mut copy));
        let (copy, runs) = (owned(copy), transfer.packed_runs(0, bytes));
        poster.complete(*last).await?;
        let far = Far { target: &transfer.target, offset: 0, runs: Some(&runs) };
        *last = poster.post(Action::Write { from: copy.span(), notify: None }, Near::Owned(&copy), far).await?;
        if bytes == STAGING {
            yield_now().await;
        }
    }
    Ok(())
}

pub(super) async fn pull(peer: &Arc<PeerState>, names: Vec<&str>, tensors: Vec<Tensor<'_>>) -> Result<()> {
    let mut transfers = Vec::with_capacity(tensors.len());
    for (tensor, target) in tensors.into_iter().zip(resolve(peer, &names).await?) {
        let transfer = plan(&peer.session, tensor, target)?;
        if transfer.memory.writable.is_none() {
            let name = &transfer.target.name;
            return Err(Error::InvalidArgument(format!("cannot pull {name:?} into a tensor that is not writable")));
        }
        transfers.push(transfer);
    }
    if Stores::should_stream(transfers.iter().map(|transfer| transfer.remote.left).sum()) {
        for transfer in transfers.iter_mut().filter(|transfer| transfer.target.mapping.is_some()) {
            transfer.streams =
                !transfer.memory.is_on_gpu() && transfer.piece().is_some_and(|piece| piece >= SHORT_MAPPED_RUN);
        }
    }
    let mut queue = SpareQueue::take(peer).await?;
    let outcome = read_all(&mut queue.steps(), &mut transfers).await;
    queue.end(outcome)
}

async fn read_all(poster: &mut Poster<'_>, transfers: &mut [Transfer<'_>]) -> Result<()> {
    // A task may be cancelled, and then nothing may go on writing its plain memory.
    let may_lend = is_blocking().await;
    let mut staged = Staged::default();
    poster.holder.set_holding(true);
    for index in 0..transfers.len() {
        let transfer = &mut transfers[index];
        let into = transfer.memory.writable.expect("it was checked");
        if transfer.try_in_place(poster, Action::Read { into }, may_lend).await? {
            continue;
        }
        if let Some(piece) = transfer.piece().filter(|&piece| may_lend && piece >= STAGING / 4) {
            while transfer.remote.left > 0 {
                let (far, near, len) = transfer.take_piece(piece);
                poster.holder.post(Action::Read { into: into.part(near, len) }, None, &transfer.target, far)?;
            }
        }
        while transfers[index].remote.left > 0 {
            staged.read(poster, &mut transfers[index], index).await?;
            if staged.bytes == STAGING {
                staged.deliver(poster, transfers).await?;
                yield_now().await;
            }
        }
    }
    poster.holder.set_holding(false);
    staged.deliver(poster, transfers).await
}

/// Reads in flight to a queue's scratch memory. A read into plain memory would block, a round trip each.
#[derive(Default)]
struct Staged {
    /// Which transfer each part of the scratch memory is for, and its length.
    parts: Vec<(usize, usize)>,
    bytes: usize,
}

impl Staged {
    async fn read(&mut self, poster: &mut Poster<'_>, transfer: &mut Transfer<'_>, index: usize) -> Result<()> {
        let scratch = scratch(poster.holder)?;
        let bytes = transfer.remote.left.min(STAGING - self.bytes);
        if bytes <= transfer.remote.rest_of_run() {
            let far = Far::at(&transfer.target, transfer.remote.take(bytes).0);
            poster.read_into(scratch.writable()?.part(self.bytes, bytes), Some(&scratch), far).await?;
        } else {
            let runs = transfer.packed_runs(self.bytes, bytes);
            let far = Far { target: &transfer.target, offset: 0, runs: Some(&runs) };
            poster.read_into(scratch.writable()?, Some(&scratch), far).await?;
        }
        self.parts.push((index, bytes));
        self.bytes += bytes;
        Ok(())
    }

    async fn deliver(&mut self, poster: &mut Poster<'_>, transfers: &mut [Transfer<'_>]) -> Result<()> {
        poster.flush_all().await?;
        let mut rest = poster.holder.queue.scratch.as_ref().map_or(Span::EMPTY, |scratch| scratch.extent.span());
        for (index, len) in std::mem::take(self).parts {
            let Transfer { memory, local, .. } = &mut transfers[index];
            let into = memory.writable.expect("it was checked");
            local.take_all(len, |to, from, len| into.after(to).copy_from(rest.part(from, len)));
            rest = rest.after(len);
        }
        Ok(())
    }
}

fn scratch(handle: &mut QueueHandle) -> Result<Arc<Entry>> {
    if let Some(scratch) = &handle.queue.scratch {
        return Ok(scratch.clone());
    }
    let scratch = handle.session.context.registry.unnamed("a pull's staging buffer", Extent::new(STAGING)?)?;
    handle.enter(|state| state.keep(scratch.clone()));
    Ok(handle.queue.scratch.insert(scratch).clone())
}
