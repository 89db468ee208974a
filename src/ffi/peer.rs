//! Peers.

use std::sync::Arc;

use super::arguments::{fw_string, give, required};
use super::call::{blocking, call, fw_status};
use super::future::{place, start};
use super::handle::{Blob, Object, Remains, create, create_if_any, drop_inside, fw_handle, get, insert};
use crate::node::KeepOpen;
use crate::{Byte, Error, Peer, Rail};

impl Object for Peer {
    const KIND: &'static str = "peer";

    fn dispose(self: Arc<Self>, _delivers: bool) -> Option<Remains> {
        drop_inside(KeepOpen::peer(&self), self)
    }
}

/// A peer's state, and what this node has done towards it over all its queues and channels.
#[repr(C)]
pub struct fw_peer_state {
    /// That node's id.
    id: u64,
    /// Writes, notifications, reads, atomics and messages that were accepted.
    operations: u64,
    /// The payload of those operations.
    bytes: u64,
    /// Times that a post had to wait for room or for credit.
    stalls: u64,
    /// Operations that timed out or failed. Bad arguments are not counted.
    errors: u64,
    /// Whether it is connected, as far as this node knows.
    alive: bool,
}

/// Gives that node's id, which is cheaper than all of `fw_peer_get_state`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_id(peer: fw_handle, id: Option<&mut u64>) -> fw_status {
    call(|| {
        *required(id, "id")? = get::<Peer>(peer)?.id();
        Ok(())
    })
}

/// Gives a peer's state and counters. `size` is `sizeof *state`, since later releases may add fields.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_get_state(peer: fw_handle, state: Option<&mut fw_peer_state>, size: usize) -> fw_status {
    call(|| {
        if size != size_of::<fw_peer_state>() {
            return Err(Error::InvalidArgument(format!("{size} is not the size of this release's fw_peer_state")));
        }
        let peer = get::<Peer>(peer)?;
        let crate::Stats { operations, bytes, stalls, errors } = peer.stats()?;
        *required(state, "state")? =
            fw_peer_state { id: peer.id(), operations, bytes, stalls, errors, alive: peer.is_alive() };
        Ok(())
    })
}

/// Gives a blob that lists at least seven strings: the transport, the peer's address, its host, what errors call it,
/// the RDMA device at this end and at that one, and why TCP took the place of verbs. The last three may be empty.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_describe(peer: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| {
        let peer = get::<Peer>(peer)?;
        let ((near, far), name) = (peer.devices().unwrap_or_default(), peer.to_string());
        let fallback = peer.fallback_reason().unwrap_or_default();
        let facts = [peer.transport().name(), peer.address(), peer.host(), &name, &near, &far, fallback];
        create(blob, || Ok(Blob::list(facts)))
    })
}

/// Gives the `count` of the rails to the peer, and a blob that lists equally many strings for each, and at least four:
/// its end here, its end there, `up` or `down`, and in decimal the bytes that it has carried. Over shm there are none.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_rails(peer: fw_handle, count: Option<&mut usize>, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| {
        let facts =
            |rail: Rail| [rail.local, rail.remote, if rail.up { "up" } else { "down" }.into(), rail.bytes.to_string()];
        let rails = get::<Peer>(peer)?.rails()?;
        give(count, rails.len());
        let facts: Vec<_> = rails.into_iter().flat_map(facts).collect();
        create(blob, || Ok(Blob::list(facts.iter().map(String::as_str))))
    })
}

/// Gives the peer a name for errors and logs.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_set_label(peer: fw_handle, label: fw_string) -> fw_status {
    call(|| {
        get::<Peer>(peer)?.set_label(label.get("the label")?);
        Ok(())
    })
}

/// Gives the peer's segment of this name, and waits until it is published.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_segment(
    peer: fw_handle,
    name: fw_string,
    timeout: f64,
    remote: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || create(remote, || get::<Peer>(peer)?.segment::<Byte>(name.get("the name")?)))
}

/// `fw_peer_segment` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_segment_async(
    peer: fw_handle,
    name: fw_string,
    timeout: f64,
    remote: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let (peer, remote) = (get::<Peer>(peer)?, place(remote)?);
        let name = name.get("the name")?.to_owned();
        Ok(async move {
            *remote = insert(peer.segment_async::<Byte>(&name).await?);
            Ok(())
        })
    })
}

/// Gives the peer's segment of this name, or 0 if it has none now.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_find(
    peer: fw_handle,
    name: fw_string,
    timeout: f64,
    remote: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || create_if_any(remote, || get::<Peer>(peer)?.find::<Byte>(name.get("the name")?)))
}

/// `fw_peer_find` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_find_async(
    peer: fw_handle,
    name: fw_string,
    timeout: f64,
    remote: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let (peer, remote) = (get::<Peer>(peer)?, place(remote)?);
        let name = name.get("the name")?.to_owned();
        Ok(async move {
            *remote = peer.find_async::<Byte>(&name).await?.map_or(0, insert);
            Ok(())
        })
    })
}

/// Gives a blob that lists the names that the peer has published, oldest first.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_names(peer: fw_handle, timeout: f64, blob: Option<&mut fw_handle>) -> fw_status {
    blocking(timeout, || create(blob, || get::<Peer>(peer)?.names().map(Blob::list)))
}

/// `fw_peer_names` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_names_async(
    peer: fw_handle,
    timeout: f64,
    blob: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let (peer, blob) = (get::<Peer>(peer)?, place(blob)?);
        Ok(async move {
            *blob = insert(Blob::list(peer.names_async().await?));
            Ok(())
        })
    })
}

/// Delivers what was posted and ends the connection. Once this has succeeded, nothing more from that peer lands.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_close(peer: fw_handle, timeout: f64) -> fw_status {
    blocking(timeout, || get::<Peer>(peer)?.close())
}

/// `fw_peer_close` as a future. From its first poll on, the connection closes whether or not it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_close_async(
    peer: fw_handle,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let peer = get::<Peer>(peer)?;
        Ok(async move { peer.close_async().await })
    })
}

/// Ends the connection at once, and every wait on it with `FW_CLOSED`. Nothing is delivered first.
///
/// This is no fence: a shm peer that is stopped may still write when it resumes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_abort(peer: fw_handle) -> fw_status {
    call(|| {
        get::<Peer>(peer)?.abort();
        Ok(())
    })
}
