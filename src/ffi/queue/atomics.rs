//! Atomics on a peer's segment.

use std::sync::Arc;

use super::poster::{Poster, with_poster};
use crate::ffi::arguments::give;
use crate::ffi::call::fw_status;
use crate::ffi::future::start;
use crate::ffi::handle::{fw_handle, get};
use crate::ffi::segment::word;
use crate::{Byte, RemoteSegment, Result};

/// The segment, and the byte at which its element `index` starts.
fn remote_word(remote: fw_handle, index: usize) -> Result<(Arc<RemoteSegment<Byte>>, usize)> {
    let remote = get::<RemoteSegment<Byte>>(remote)?;
    let at = word(remote.name(), remote.dtype(), remote.len(), index)?;
    Ok((remote, at))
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
    with_poster(queue, timeout, |_, queue| {
        let (remote, at) = remote_word(remote, index)?;
        give(old, queue.fetch_add(&remote, at, amount)?);
        Ok(())
    })
}

/// `fw_queue_fetch_add` as a future. If it is freed or times out, it may still take effect. The queue stays usable.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_fetch_add_async(
    queue: fw_handle,
    remote: fw_handle,
    index: usize,
    amount: u64,
    timeout: f64,
    old: Option<&'static mut u64>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        let (remote, at) = remote_word(remote, index)?;
        Ok(async move {
            give(old, poster.queue.in_turn().await?.fetch_add(&remote, at, amount).await?);
            Ok(())
        })
    })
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
    with_poster(queue, timeout, |_, queue| {
        let (remote, at) = remote_word(remote, index)?;
        give(old, queue.compare_swap(&remote, at, expected, desired)?);
        Ok(())
    })
}

/// `fw_queue_compare_swap` as a future, which is cancelled as that of `fw_queue_fetch_add_async` is.
#[unsafe(no_mangle)]
pub extern "C" fn fw_queue_compare_swap_async(
    queue: fw_handle,
    remote: fw_handle,
    index: usize,
    expected: u64,
    desired: u64,
    timeout: f64,
    old: Option<&'static mut u64>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(queue, (timeout, event_loop, future), || {
        let poster = get::<Poster>(queue)?;
        let (remote, at) = remote_word(remote, index)?;
        Ok(async move {
            give(old, poster.queue.in_turn().await?.compare_swap(&remote, at, expected, desired).await?);
            Ok(())
        })
    })
}
