//! `push` and `pull`: many tensors by name, checked first and then moved as one batch.

use std::sync::Arc;

use super::Tensor;
use super::queue_handle::QueueHandle;
use super::tensor::{Memory, Walk};
use crate::control::{PeerState, Session};
use crate::error::{Error, Result};
use crate::memory::{Extent, Span};
use crate::registry::Entry;
use crate::transport::{Action, Target};

/// Local runs shorter than this are cheaper to copy together than to post one by one.
const SHORT_RUN: usize = 4096;
const STAGING: usize = 1 << 20;

struct Transfer<'a> {
    memory: Memory<'a>,
    local: Walk,
    remote: Walk,
    target: Arc<Target>,
}

impl Transfer<'_> {
    /// The length of the pieces that are contiguous at both ends, unless it pays to stage them.
    fn piece(&self) -> Option<usize> {
        (self.local.run >= self.remote.run.min(SHORT_RUN)).then(|| self.local.run.min(self.remote.run))
    }
}

fn resolve(peer: &PeerState, names: &[&str]) -> Result<Vec<Arc<Target>>> {
    let unknown = |name: &str| Error::UnknownName { name: name.into(), owner: peer.session.name() };
    peer.imports
        .resolve(names)?
        .into_iter()
        .zip(names)
        .map(|(target, name)| target.ok_or_else(|| unknown(name)))
        .collect()
}

fn plan<'a>(session: &Session, tensor: Tensor<'a>, target: Arc<Target>) -> Result<Transfer<'a>> {
    let (mut memory, local, remote) = tensor.plan(&target)?;
    // These calls return when all is done, so a segment that cannot be used in place serves as plain memory.
    memory.entry = memory.entry.filter(|entry| entry.admits(session.user) || entry.mark(session.user).is_ok());
    Ok(Transfer { memory, local, remote, target })
}

pub(super) fn push<'n>(
    peer: &Arc<PeerState>,
    mut names: Vec<&'n str>,
    tensors: Vec<Tensor<'_>>,
    notify: Option<(&'n str, u32)>,
) -> Result<()> {
    names.extend(notify.map(|(name, _)| name));
    let mut targets = resolve(peer, &names)?;
    let notify = notify.and_then(|(_, id)| Some((targets.pop()?, id)));
    if let Some((target, id)) = &notify {
        target.meta.check_counter(&target.name, *id)?;
    }
    let checked = |(tensor, target): (_, Arc<Target>)| match target.meta.read_only {
        true => Err(Error::ReadOnly { name: target.name.to_string() }),
        false => plan(&peer.session, tensor, target),
    };
    let transfers = tensors.into_iter().zip(targets).map(checked).collect::<Result<Vec<_>>>()?;
    QueueHandle::with_spare(peer, |handle| {
        let mut staging = Vec::new();
        handle.set_holding(true);
        for transfer in transfers {
            write(handle, transfer, &mut staging)?;
        }
        if let Some((target, id)) = &notify {
            handle.write(Span::EMPTY, None, target, 0, Some(*id))?;
        }
        handle.set_holding(false);
        handle.flush()
    })
}

fn write(handle: &mut QueueHandle, transfer: Transfer<'_>, staging: &mut Vec<u8>) -> Result<()> {
    let piece = transfer.piece();
    let Transfer { memory, mut local, mut remote, target } = transfer;
    while remote.left > 0 {
        let (offset, len) = remote.take(piece.unwrap_or(STAGING));
        if piece.is_some() {
            handle.write(memory.span.part(local.take(len).0, len), memory.entry, &target, offset, None)?;
        } else {
            staging.clear();
            local.take_all(len, |from, _, len| memory.span.part(from, len).append_to(staging));
            handle.write(Span::new(staging), None, &target, offset, None)?;
        }
    }
    Ok(())
}

pub(super) fn pull(peer: &Arc<PeerState>, names: Vec<&str>, tensors: Vec<Tensor<'_>>) -> Result<()> {
    let checked = |(tensor, target)| {
        let transfer = plan(&peer.session, tensor, target)?;
        let refusal = || {
            Error::InvalidArgument(format!("cannot pull {:?} into a tensor that is not writable", transfer.target.name))
        };
        if transfer.memory.writable.is_none() {
            return Err(refusal());
        }
        Ok(transfer)
    };
    let mut transfers = tensors.into_iter().zip(resolve(peer, &names)?).map(checked).collect::<Result<Vec<_>>>()?;
    QueueHandle::with_spare(peer, |handle| {
        let mut staged = Staged::default();
        handle.set_holding(true);
        for index in 0..transfers.len() {
            while transfers[index].remote.left > 0 {
                read_piece(handle, &mut transfers[index], index, &mut staged)?;
                if staged.bytes == STAGING {
                    staged.deliver(handle, &mut transfers)?;
                }
            }
        }
        handle.set_holding(false);
        staged.deliver(handle, &mut transfers)
    })
}

/// Reads in flight to a queue's scratch memory. A read into plain memory would block, a round trip each.
#[derive(Default)]
struct Staged {
    /// Which transfer each run of the scratch memory is for, and its length.
    runs: Vec<(usize, usize)>,
    bytes: usize,
}

fn read_piece(handle: &mut QueueHandle, transfer: &mut Transfer<'_>, index: usize, staged: &mut Staged) -> Result<()> {
    let never_blocks = transfer.memory.entry.is_some() || transfer.target.mapping.is_some();
    let piece = transfer.piece().filter(|&piece| never_blocks || piece >= STAGING / 4);
    let (offset, len) = transfer.remote.take(piece.unwrap_or(STAGING - staged.bytes));
    if let Some(whole) = transfer.memory.writable.filter(|_| piece.is_some()) {
        let into = whole.part(transfer.local.take(len).0, len);
        return handle.post(Action::Read { into }, transfer.memory.entry, &transfer.target, offset).map(drop);
    }
    let scratch = scratch(handle)?;
    handle.post(
        Action::Read { into: scratch.writable()?.part(staged.bytes, len) },
        Some(&scratch),
        &transfer.target,
        offset,
    )?;
    staged.runs.push((index, len));
    staged.bytes += len;
    Ok(())
}

fn scratch(handle: &mut QueueHandle) -> Result<Arc<Entry>> {
    if let Some(scratch) = &handle.queue.scratch {
        return Ok(scratch.clone());
    }
    let scratch = handle.session.context.registry.unnamed("a pull's staging buffer", Extent::new(STAGING)?)?;
    handle.enter(|state| state.keep(scratch.clone()));
    Ok(handle.queue.scratch.insert(scratch).clone())
}

impl Staged {
    fn deliver(&mut self, handle: &mut QueueHandle, transfers: &mut [Transfer<'_>]) -> Result<()> {
        handle.flush()?;
        let mut rest = handle.queue.scratch.as_ref().map_or(Span::EMPTY, |scratch| scratch.extent.span());
        for (index, len) in std::mem::take(self).runs {
            let Transfer { memory, local, .. } = &mut transfers[index];
            let into = memory.writable.expect("it was checked");
            local.take_all(len, |to, from, len| into.after(to).copy_from(rest.part(from, len)));
            rest = rest.after(len);
        }
        Ok(())
    }
}
