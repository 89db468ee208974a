//! Nodes.

use super::arguments::{fw_string, required};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status, in_background};
use super::future::{place, start};
use super::handle::{Blob, Object, create, fw_handle, get, insert};
use super::settings::config;
use crate::Node;

impl Object for Node {
    const KIND: &'static str = "node";
}

/// Starts a node on `host:port`. Each of the `count` settings is `key=value`, as in "transport=tcp".
///
/// A key is a variable's name in lower case and without `FARWRITE_`, or `queue_depth`, `channel_budget` or `backlog`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_node_listen(
    address: fw_string,
    settings: *const fw_string,
    count: usize,
    node: Option<&mut fw_handle>,
) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || {
        // SAFETY: the caller vouches for the array.
        let config = unsafe { config(settings, count) }?;
        create(node, || Node::listen_with(address.get("the address")?, &config))
    })
}

/// Gives a blob with the text that others pass to `fw_node_connect`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_address(node: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| create(blob, || Ok(Blob::new(get::<Node>(node)?.address()))))
}

/// Gives the random number that tells this node from every other.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_id(node: fw_handle, id: Option<&mut u64>) -> fw_status {
    call(|| {
        *required(id, "id")? = get::<Node>(node)?.id();
        Ok(())
    })
}

/// Gives a handle of the node's pool.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_pool(node: fw_handle, pool: Option<&mut fw_handle>) -> fw_status {
    call(|| create(pool, || Ok(get::<Node>(node)?.pool().clone())))
}

/// Connects to the node at `address`, which may be this one, and tries again until the deadline.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_connect(
    node: fw_handle,
    address: fw_string,
    timeout: f64,
    peer: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || create(peer, || get::<Node>(node)?.connect(address.get("the address")?)))
}

/// `fw_node_connect` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_connect_async(
    node: fw_handle,
    address: fw_string,
    timeout: f64,
    peer: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(node, (timeout, event_loop, future), || {
        let (node, peer) = (get::<Node>(node)?, place(peer)?);
        let address = address.get("the address")?.to_owned();
        Ok(async move {
            *peer = insert(node.connect_async(&address).await?);
            Ok(())
        })
    })
}

/// Waits for the next peer that dialled this node. Peers are served whether or not they are accepted.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_accept(node: fw_handle, timeout: f64, peer: Option<&mut fw_handle>) -> fw_status {
    blocking(timeout, || create(peer, || get::<Node>(node)?.accept()))
}

/// `fw_node_accept` as a future. If it is freed before it is done, it has taken no peer.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_accept_async(
    node: fw_handle,
    timeout: f64,
    peer: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(node, (timeout, event_loop, future), || {
        let (node, peer) = (get::<Node>(node)?, place(peer)?);
        Ok(async move {
            *peer = insert(node.accept_async().await?);
            Ok(())
        })
    })
}

/// Gives a blob that holds a new `fw_handle` for each peer that is connected now.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_peers(node: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    let handles = |node: &Node| node.peers().into_iter().map(insert).collect::<Vec<_>>();
    call(|| create(blob, || Ok(Blob::new(bytemuck::cast_slice::<_, u8>(&handles(&*get(node)?))))))
}

/// Ends every wait on this node, on every thread, and drops its connections. Nothing is delivered first.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_abort(node: fw_handle) -> fw_status {
    call(|| get::<Node>(node).map(|node| node.abort()))
}

/// Delivers what was posted, takes leave of the peers and stops the node. Segments keep their contents.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_close(node: fw_handle) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || get::<Node>(node).and_then(|node| in_background(move || node.close())))
}

/// `fw_node_close` as a future. From its first poll on, a thread closes the node whether or not it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn fw_node_close_async(
    node: fw_handle,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(node, (FW_DEFAULT_TIMEOUT, event_loop, future), || {
        let node = get::<Node>(node)?;
        Ok(async move {
            node.close_async().await;
            Ok(())
        })
    })
}
