//! Queues.

mod atomics;
mod blocks;
mod operation;
pub(super) mod poster;
mod tickets;

use operation::fw_operation;
use poster::{Poster, with_poster};
use tickets::fw_ticket;

use super::arguments::{array, give};
use super::call::{blocking, fw_status};
use super::future::{place, start};
use super::handle::{create, fw_handle, get, insert};
use crate::{Peer, Queue};

/// Opens an ordered stream of one-sided operations to a peer.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_queue(peer: fw_handle, timeout: f64, queue: Option<&mut fw_handle>) -> fw_status {
    let open = || {
        let peer = get::<Peer>(peer)?;
        Ok(Poster::new(peer.queue()?, &peer))
    };
    blocking(timeout, || create(queue, open))
}

/// `fw_peer_queue` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_queue_async(
    peer: fw_handle,
    timeout: f64,
    queue: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let (peer, queue) = (get::<Peer>(peer)?, place(queue)?);
        Ok(async move {
            *queue = insert(Poster::new(peer.queue_async().await?, &peer));
            Ok(())
        })
    })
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
    with_poster(queue, timeout, |poster, queue| {
        // SAFETY: the caller vouches for the array.
        let operations = unsafe { array(operations, count, "the operations") }?;
        poster.make_room(queue)?;
        let post_all = |queue: &mut Queue| {
            let mut last = None;
            for operation in operations {
                last = Some(poster.tickets.add(operation.post(queue)?));
            }
            Ok(last)
        };
        let last = if count > 1 { queue.batch(post_all) } else { post_all(queue) }?;
        give(ticket, last.unwrap_or_else(|| poster.tickets.last()));
        Ok(())
    })
}

/// `fw_queue_post` as a future. The futures of one queue post in the order of their first polls.
///
/// If it is freed before it is done, its last operation has had no effect. Earlier ones may have been posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_post_async(
    queue: fw_handle,
    operations: *const fw_operation,
    count: usize,
    timeout: f64,
    ticket: Option<&'static mut fw_ticket>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        // SAFETY: the caller vouches for the array.
        let operations = unsafe { array(operations, count, "the operations") }?;
        Ok(async move {
            let mut place = Some(poster.turn_with_room().await?);
            for (index, operation) in operations.iter().enumerate() {
                let steps = poster.queue.steps(place.take_if(|_| index + 1 == count));
                poster.tickets.add(operation.post_async(steps).await?);
            }
            give(ticket, poster.tickets.last());
            Ok(())
        })
    })
}

/// Waits until the sources of the operations up to `ticket` may be reused, and the data that they read has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_wait(queue: fw_handle, ticket: fw_ticket, timeout: f64) -> fw_status {
    with_poster(queue, timeout, |poster, queue| {
        poster.tickets.check(ticket)?;
        poster.wait(queue, ticket)
    })
}

/// `fw_queue_wait` as a future. It holds up no other call on the queue.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_wait_async(
    queue: fw_handle,
    ticket: fw_ticket,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        poster.tickets.check(ticket)?;
        Ok(async move { poster.wait_async(ticket).await })
    })
}

/// Waits until everything posted is visible at the target, and every read has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_flush(queue: fw_handle, timeout: f64) -> fw_status {
    with_poster(queue, timeout, |poster, queue| {
        let last = poster.tickets.last();
        queue.flush()?;
        poster.tickets.retire(last);
        Ok(())
    })
}

/// `fw_queue_flush` as a future. It holds up no other call on the queue.
///
/// It covers the posts of futures that were started before it too, except a notice that is still waiting for room.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_flush_async(
    queue: fw_handle,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        Ok(async move {
            drop(poster.queue.turn().await?);
            let last = poster.tickets.last();
            poster.queue.steps(None).flush().await?;
            poster.tickets.retire(last);
            Ok(())
        })
    })
}
