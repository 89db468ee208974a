//! Queues.

use std::collections::VecDeque;

use super::arguments::{array, give};
use super::buffer::{Local, byte_range, fw_buffer, with_local};
use super::call::{blocking, fw_status};
use super::handle::{Exclusive, Object, create, fw_handle, get};
use super::segment::word;
use crate::{Byte, Error, Peer, Queue, RemoteSegment, Result, Ticket};

/// Copies `local` to `remote`.
pub const FW_WRITE: u32 = 0;
/// Copies `local` to `remote`, and then adds one to its `counter`.
pub const FW_WRITE_NOTIFY: u32 = 1;
/// Adds one to `counter` of `remote`, after all earlier operations of the queue.
pub const FW_NOTIFY: u32 = 2;
/// Fills `local` from `remote`. Unless `local` is in a segment, posting waits for the data.
pub const FW_READ: u32 = 3;

/// One operation of a queue.
#[repr(C)]
pub struct fw_operation {
    /// `FW_WRITE`, `FW_WRITE_NOTIFY`, `FW_NOTIFY` or `FW_READ`.
    kind: u32,
    counter: u32,
    remote: fw_handle,
    /// The first element of `remote` that is written or read.
    offset: usize,
    local: fw_buffer,
}

/// Stands for all that a queue had posted when it was given.
pub type fw_ticket = u64;

/// Tickets that are kept before the oldest is waited for. It is above the depth of any queue.
const MOST_PENDING: usize = 1 << 15;

/// A Rust ticket cannot be checked when it comes back from C, so C gets its number.
struct Poster {
    queue: Queue,
    /// Of the operations on local segments. The others are done when their call returns.
    pending: VecDeque<Ticket>,
    /// The number of the last of those.
    issued: fw_ticket,
}

impl Object for Exclusive<Poster> {
    const KIND: &'static str = "queue";
}

impl Poster {
    fn retire(&mut self, keep: usize) -> Result<()> {
        while self.pending.len() > keep {
            self.queue.wait(self.pending[0])?;
            self.pending.pop_front();
        }
        Ok(())
    }
}

/// Returns the ticket, if the operation may still be using its local memory.
#[inline]
fn post(queue: &mut Queue, operation: &fw_operation) -> Result<Option<Ticket>> {
    let (remote, &fw_operation { kind, counter, offset, .. }) =
        (get::<RemoteSegment<Byte>>(operation.remote)?, operation);
    match kind {
        FW_WRITE | FW_WRITE_NOTIFY | FW_READ => {}
        FW_NOTIFY => return queue.notify(&remote, counter).map(|_| None),
        _ => return Err(Error::InvalidArgument(format!("{kind} is not a kind of operation"))),
    }
    let (name, dtype) = (remote.name(), remote.dtype());
    let local = operation.local.local(name, dtype)?;
    let far = remote.slice(byte_range(name, dtype, remote.len() / dtype.size(), offset, operation.local.count)?);
    let in_place = matches!(local, Local::Segment(..));
    let ticket = with_local!(local, |near| match kind {
        FW_WRITE => queue.write(near, far),
        FW_WRITE_NOTIFY => queue.write_notify(near, far, counter),
        _ => queue.read(far, near),
    })?;
    Ok(in_place.then_some(ticket))
}

#[inline]
fn with_poster(queue: fw_handle, timeout: f64, body: impl FnOnce(&mut Poster) -> Result<()>) -> fw_status {
    blocking(timeout, || get::<Exclusive<Poster>>(queue)?.with(body))
}

/// Opens an ordered stream of one-sided operations to a peer.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_queue(peer: fw_handle, timeout: f64, queue: Option<&mut fw_handle>) -> fw_status {
    let poster = |queue| Exclusive::new(Poster { queue, pending: VecDeque::new(), issued: 0 });
    blocking(timeout, || create(queue, || get::<Peer>(peer)?.queue().map(poster)))
}

/// Posts `count` operations as one batch. Those before one that fails stay posted. `ticket` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_post(
    queue: fw_handle,
    operations: *const fw_operation,
    count: usize,
    timeout: f64,
    ticket: Option<&mut fw_ticket>,
) -> fw_status {
    with_poster(queue, timeout, |poster| {
        // SAFETY: the caller vouches for the array.
        let operations = unsafe { array(operations, count, "the operations") }?;
        poster.retire(MOST_PENDING)?;
        let Poster { queue, pending, issued } = poster;
        let mut post_all = |queue: &mut Queue| {
            for operation in operations {
                if let Some(posted) = post(queue, operation)? {
                    pending.push_back(posted);
                    *issued += 1;
                }
            }
            Ok(())
        };
        if count > 1 { queue.batch(post_all) } else { post_all(queue) }?;
        give(ticket, *issued);
        Ok(())
    })
}

/// Waits until the sources of the operations up to `ticket` may be reused, and the data that they read has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_wait(queue: fw_handle, ticket: fw_ticket, timeout: f64) -> fw_status {
    with_poster(queue, timeout, |poster| match poster.issued.checked_sub(ticket) {
        Some(later) => poster.retire(later as usize),
        None => Err(Error::InvalidArgument(format!("this queue has given no ticket {ticket}"))),
    })
}

/// Waits until everything posted is visible at the target, and every read has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_flush(queue: fw_handle, timeout: f64) -> fw_status {
    with_poster(queue, timeout, |poster| poster.queue.flush().map(|()| poster.pending.clear()))
}

fn atomic(
    (queue, remote, index, timeout): (fw_handle, fw_handle, usize, f64),
    old: Option<&mut u64>,
    apply: impl FnOnce(&mut Queue, &RemoteSegment<Byte>, usize) -> Result<u64>,
) -> fw_status {
    with_poster(queue, timeout, |poster| {
        let remote = get::<RemoteSegment<Byte>>(remote)?;
        let at = word(remote.name(), remote.dtype(), remote.len(), index)?;
        apply(&mut poster.queue, &remote, at).map(|value| give(old, value))
    })
}

/// Adds `amount`, wrapping, to element `index` of a segment of 64-bit integers. `old` gets its value, or is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_fetch_add(
    queue: fw_handle,
    remote: fw_handle,
    index: usize,
    amount: u64,
    timeout: f64,
    old: Option<&mut u64>,
) -> fw_status {
    atomic((queue, remote, index, timeout), old, |queue, remote, at| queue.fetch_add(remote, at, amount))
}

/// Stores `desired` in element `index` if it holds `expected`. Otherwise as `fw_queue_fetch_add`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_compare_swap(
    queue: fw_handle,
    remote: fw_handle,
    index: usize,
    expected: u64,
    desired: u64,
    timeout: f64,
    old: Option<&mut u64>,
) -> fw_status {
    atomic((queue, remote, index, timeout), old, |queue, remote, at| queue.compare_swap(remote, at, expected, desired))
}
