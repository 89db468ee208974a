//! The `_async` twins of a channel's calls.

use std::ffi::c_void;

use super::end::{Rx, Tx, check_terms};
use crate::ffi::arguments::give;
use crate::ffi::buffer::{fw_buffer, fw_dtype, with_local};
use crate::ffi::call::fw_status;
use crate::ffi::future::{place, start};
use crate::ffi::handle::{fw_handle, get, insert};
use crate::ffi::handle_table::count_closer;
use crate::sys::task::OnDrop;
use crate::{Byte, Peer, Receiver};

/// `fw_peer_connect_tx` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_connect_tx_async(
    peer: fw_handle,
    tag: u64,
    capacity: usize,
    dtype: fw_dtype,
    timeout: f64,
    sender: Option<&'static mut fw_handle>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let (peer, dtype, sender) = (get::<Peer>(peer)?, check_terms(tag, dtype)?, place(sender)?);
        Ok(async move {
            *sender = insert(Tx::new(peer.connect_tx_bytes_async(tag, capacity, dtype).await?, &peer, tag, dtype));
            Ok(())
        })
    })
}

/// `fw_sender_write_remote` as a future. If it is freed before it is done, or times out, it has sent nothing.
///
/// The futures of one sender write in the order of their first polls.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sender_write_remote_async(
    sender: fw_handle,
    message: Option<&'static fw_buffer>,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(sender, (timeout, event_loop, future), || {
        let tx = get::<Tx>(sender)?;
        let message = tx.local(message, "the message")?;
        Ok(async move {
            let steps = tx.end.in_turn().await?;
            with_local!(message, |message| steps.write_remote(message).await)
        })
    })
}

/// `fw_sender_close` as a future. Writes that are still waiting for room end with `FW_CLOSED`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sender_close_async(
    sender: fw_handle,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(sender, (timeout, event_loop, future), || {
        let tx = get::<Tx>(sender)?;
        Ok(async move {
            // A thread that is blocked in a write gives up its turn.
            count_closer(sender, 1);
            let _closing = OnDrop::new(|| count_closer(sender, -1));
            tx.end.steps(None).close().await?;
            tx.end.line.wake_first();
            Ok(())
        })
    })
}

/// `fw_receiver_read_remote` as a future. If it is freed before it is done, it has taken no message.
#[unsafe(no_mangle)]
pub extern "C" fn fw_receiver_read_remote_async(
    receiver: fw_handle,
    buffer: Option<&'static fw_buffer>,
    timeout: f64,
    count: Option<&'static mut usize>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(receiver, (timeout, event_loop, future), || {
        let rx = get::<Rx>(receiver)?;
        let buffer = rx.local(buffer, "the buffer")?;
        Ok(async move {
            let bytes = with_local!(buffer, |buffer| rx.end.steps(None).read_remote(buffer).await)?;
            give(count, bytes / rx.dtype.size());
            Ok(())
        })
    })
}

/// The caller's place for the address of a message.
struct Address(Option<&'static mut *const c_void>);

// SAFETY: the address is only stored there, and the C caller decides which thread follows it.
unsafe impl Send for Address {}

impl Address {
    fn store(self, address: usize) {
        give(self.0, std::ptr::with_exposed_provenance(address));
    }
}

/// `fw_receiver_peek` as a future.
#[unsafe(no_mangle)]
pub extern "C" fn fw_receiver_peek_async(
    receiver: fw_handle,
    timeout: f64,
    data: Option<&'static mut *const c_void>,
    count: Option<&'static mut usize>,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    let show = |receiver: &mut Receiver<Byte>| {
        let Some(message) = receiver.try_peek()? else { return Ok(None) };
        let shown = (message.as_ptr().expose_provenance(), message.len());
        message.keep();
        Ok(Some(shown))
    };
    start(receiver, (timeout, event_loop, future), || {
        let (rx, data) = (get::<Rx>(receiver)?, Address(data));
        Ok(async move {
            // Another thread may take the message between the two steps.
            loop {
                rx.end.steps(None).next_len().await?;
                if let Some((address, bytes)) = rx.end.steps(None).once(show).await? {
                    data.store(address);
                    give(count, bytes / rx.dtype.size());
                    return Ok(());
                }
            }
        })
    })
}
