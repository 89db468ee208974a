//! Lists of blocks.

use std::sync::Arc;

use super::poster::{Poster, with_poster};
use super::tickets::fw_ticket;
use crate::ffi::arguments::{array, give, required};
use crate::ffi::buffer::{Local, fw_buffer, with_local};
use crate::ffi::call::fw_status;
use crate::ffi::future::start;
use crate::ffi::handle::{fw_handle, get};
use crate::{Byte, Error, RemoteSegment, Result};

/// As the `counter` of a list: none is notified.
pub const FW_NO_COUNTER: i64 = -1;

/// One end of a list as C gives it: its memory, its indices and their number.
type End<M> = (M, *const i64, usize);

struct List<'a> {
    local: Local<'a>,
    near: &'a [i64],
    remote: Arc<RemoteSegment<Byte>>,
    far: &'a [i64],
    /// In bytes.
    block: Option<usize>,
}

impl<'a> List<'a> {
    /// # Safety
    /// As for [`array`], for both arrays of indices.
    unsafe fn new(near: End<Option<&'a fw_buffer>>, far: End<fw_handle>, block: usize) -> Result<Self> {
        let remote = get::<RemoteSegment<Byte>>(far.0)?;
        let local = required(near.0, "the local memory")?.local(remote.name(), remote.dtype())?;
        let block = (block != 0).then(|| block.saturating_mul(remote.dtype().size()));
        // SAFETY: the caller vouches for the arrays.
        let (near, far) = unsafe {
            (array(near.1, near.2, "the array of local indices")?, array(far.1, far.2, "the array of remote indices")?)
        };
        Ok(Self { local, near, remote, far, block })
    }
}

fn counter_to_notify(counter: i64) -> Result<Option<u32>> {
    match u32::try_from(counter) {
        Ok(counter) => Ok(Some(counter)),
        Err(_) if counter == FW_NO_COUNTER => Ok(None),
        Err(_) => Err(Error::InvalidArgument(format!("{counter} is neither a counter nor FW_NO_COUNTER"))),
    }
}

/// Copies block `local_indices[i]` of `local` to block `remote_indices[i]` of `remote`, for every `i`, as one
/// operation. Then it adds one to `counter` of `remote`, unless that is `FW_NO_COUNTER`. `ticket` may be NULL.
///
/// A block has `block` elements, which must divide both ends. With 0 it is one step of the first axis of whichever ends
/// are whole segments. Everything is checked before a byte moves. A remote block that is listed twice gets an
/// unspecified mix of its sources.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_write_blocks(
    queue: fw_handle,
    local: Option<&fw_buffer>,
    local_indices: *const i64,
    local_count: usize,
    remote: fw_handle,
    remote_indices: *const i64,
    remote_count: usize,
    block: usize,
    counter: i64,
    timeout: f64,
    ticket: Option<&mut fw_ticket>,
) -> fw_status {
    with_poster(queue, timeout, |poster, queue| {
        let (near, far) = ((local, local_indices, local_count), (remote, remote_indices, remote_count));
        // SAFETY: the caller vouches for the arrays.
        let List { local, near, remote, far, block } = unsafe { List::new(near, far, block) }?;
        let (notify, in_place) = (counter_to_notify(counter)?, local.is_in_segment());
        poster.make_room(queue)?;
        let posted = with_local!(local, |local| queue.write_blocks(local, near, &*remote, far, block, notify))?;
        give(ticket, poster.tickets.add(in_place.then_some(posted)));
        Ok(())
    })
}

/// `fw_queue_write_blocks` as a future. If it is freed before it is done, it has posted nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_write_blocks_async(
    queue: fw_handle,
    local: Option<&'static fw_buffer>,
    local_indices: *const i64,
    local_count: usize,
    remote: fw_handle,
    remote_indices: *const i64,
    remote_count: usize,
    block: usize,
    counter: i64,
    timeout: f64,
    ticket: Option<&'static mut fw_ticket>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        let (near, far) = ((local, local_indices, local_count), (remote, remote_indices, remote_count));
        // SAFETY: the caller vouches for the arrays.
        let List { local, near, remote, far, block } = unsafe { List::new(near, far, block) }?;
        let (notify, in_place) = (counter_to_notify(counter)?, local.is_in_segment());
        Ok(async move {
            let steps = poster.queue.steps(Some(poster.turn_with_room().await?));
            let remote = remote.slice(..);
            let posted = with_local!(local, |local| steps.write_blocks(local, near, remote, far, block, notify).await)?;
            give(ticket, poster.tickets.add(in_place.then_some(posted)));
            Ok(())
        })
    })
}

/// Copies block `remote_indices[i]` of `remote` to block `local_indices[i]` of `local`, for every `i`, as one
/// operation.
///
/// Unless `local` is in a segment, this waits for the data. The rest is as for `fw_queue_write_blocks`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_read_blocks(
    queue: fw_handle,
    remote: fw_handle,
    remote_indices: *const i64,
    remote_count: usize,
    local: Option<&fw_buffer>,
    local_indices: *const i64,
    local_count: usize,
    block: usize,
    timeout: f64,
    ticket: Option<&mut fw_ticket>,
) -> fw_status {
    with_poster(queue, timeout, |poster, queue| {
        let (near, far) = ((local, local_indices, local_count), (remote, remote_indices, remote_count));
        // SAFETY: the caller vouches for the arrays.
        let List { local, near, remote, far, block } = unsafe { List::new(near, far, block) }?;
        let in_place = local.is_in_segment();
        poster.make_room(queue)?;
        let posted = with_local!(local, |local| queue.read_blocks(&*remote, far, local, near, block))?;
        give(ticket, poster.tickets.add(in_place.then_some(posted)));
        Ok(())
    })
}

/// `fw_queue_read_blocks` as a future. If it is freed before it is done, it leaves the local memory as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_read_blocks_async(
    queue: fw_handle,
    remote: fw_handle,
    remote_indices: *const i64,
    remote_count: usize,
    local: Option<&'static fw_buffer>,
    local_indices: *const i64,
    local_count: usize,
    block: usize,
    timeout: f64,
    ticket: Option<&'static mut fw_ticket>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        let (near, far) = ((local, local_indices, local_count), (remote, remote_indices, remote_count));
        // SAFETY: the caller vouches for the arrays.
        let List { local, near, remote, far, block } = unsafe { List::new(near, far, block) }?;
        let in_place = local.is_in_segment();
        Ok(async move {
            let steps = poster.queue.steps(Some(poster.turn_with_room().await?));
            let remote = remote.slice(..);
            let posted = with_local!(local, |local| steps.read_blocks(remote, far, local, near, block).await)?;
            give(ticket, poster.tickets.add(in_place.then_some(posted)));
            Ok(())
        })
    })
}
