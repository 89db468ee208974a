//! Notices.

use std::ffi::c_void;

use super::arguments::array;
use super::call::{blocking, call, fw_status};
use super::future::{place, start};
use super::handle::{Blob, fw_handle, get, insert};
use super::queue::poster::{Poster, with_poster};
use crate::{Node, Notice, Result};

/// The caller's places for a notice's peer and bytes.
struct Outputs<'a> {
    peer: &'a mut fw_handle,
    blob: &'a mut fw_handle,
}

impl<'a> Outputs<'a> {
    fn new(peer: Option<&'a mut fw_handle>, blob: Option<&'a mut fw_handle>) -> Result<Self> {
        Ok(Self { peer: place(peer)?, blob: place(blob)? })
    }

    fn fill(self, notice: Notice) {
        *self.peer = insert(notice.peer);
        *self.blob = notice.data.map(Blob::new).map_or(0, insert);
    }
}

/// Sends the peer's node up to 64 KiB, which it can read once all earlier operations of this queue have taken effect.
///
/// It waits while the notices that the peer has not read, from all of this node's queues, fill 1 MiB. Each counts as at
/// least 256 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_send_notice(
    queue: fw_handle,
    data: *const c_void,
    size: usize,
    timeout: f64,
) -> fw_status {
    // SAFETY: the caller vouches for the bytes.
    with_poster(queue, timeout, |_, queue| queue.send_notice(unsafe { array(data.cast(), size, "the notice") }?))
}

/// `fw_queue_send_notice` as a future. If it is freed before it is done, it has sent nothing.
///
/// While it waits for room, later notices wait behind it, and other operations pass it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_queue_send_notice_async(
    queue: fw_handle,
    data: *const c_void,
    size: usize,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        // SAFETY: the caller vouches for the bytes.
        let data = unsafe { array(data.cast::<u8>(), size, "the notice") }?;
        Ok(async move {
            let queue = &poster.queue;
            let turn = queue.turn().await?;
            queue.steps(None).open_path_for_notices().await?;
            // The turn lasts to the end of this poll, by which the notice is accepted or has its place among notices.
            let mut turn = Some(turn);
            let mut send = std::pin::pin!(async {
                let place =
                    queue.first_in(&poster.notices, "room for a notice, which needs earlier ones to be read").await?;
                queue.steps(Some(place)).send_notice(data).await
            });
            std::future::poll_fn(|context| {
                let _turn = turn.take();
                send.as_mut().poll(context)
            })
            .await
        })
    })
}

/// Waits for the next notice from any peer, and gives a new handle of that peer and a blob of the bytes.
///
/// Each comes once, those of one queue in order, and the peers take turns. `blob` is 0 once for each connection that
/// has ended, after its last notice.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_read_notice(
    node: fw_handle,
    timeout: f64,
    peer: Option<&mut fw_handle>,
    blob: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || {
        let outputs = Outputs::new(peer, blob)?;
        outputs.fill(get::<Node>(node)?.read_notice()?);
        Ok(())
    })
}

/// `fw_node_read_notice` as a future. If it is freed before it is done, it has taken no notice.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_read_notice_async(
    node: fw_handle,
    timeout: f64,
    peer: Option<&'static mut fw_handle>,
    blob: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(node, (timeout, event_loop, future), || {
        let (node, outputs) = (get::<Node>(node)?, Outputs::new(peer, blob)?);
        Ok(async move {
            outputs.fill(node.read_notice_async().await?);
            Ok(())
        })
    })
}

/// As `fw_node_read_notice`, without waiting. `peer` is 0 if there is no notice.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_try_read_notice(
    node: fw_handle,
    peer: Option<&mut fw_handle>,
    blob: Option<&mut fw_handle>,
) -> fw_status {
    call(|| {
        let outputs = Outputs::new(peer, blob)?;
        if let Some(notice) = get::<Node>(node)?.try_read_notice()? {
            outputs.fill(notice);
        }
        Ok(())
    })
}
