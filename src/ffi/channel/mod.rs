//! Channels.

mod end;
mod futures;

use std::ffi::c_void;

use end::{Rx, Tx, check_terms};

use super::arguments::{give, required};
use super::buffer::{fw_buffer, fw_dtype, with_local};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, closing, fw_status};
use super::handle::{create, fw_handle, get};
use crate::{Peer, Sender};

/// Opens the sending end of channel `tag`, for messages of up to `capacity` elements. It does not wait for a receiver.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_connect_tx(
    peer: fw_handle,
    tag: u64,
    capacity: usize,
    dtype: fw_dtype,
    timeout: f64,
    sender: Option<&mut fw_handle>,
) -> fw_status {
    let open = || {
        let (dtype, peer) = (check_terms(tag, dtype)?, get::<Peer>(peer)?);
        Ok(Tx::new(peer.connect_tx_bytes(tag, capacity, dtype)?, &peer, tag, dtype))
    };
    blocking(timeout, || create(sender, open))
}

/// Opens the receiving end of channel `tag`. It does not wait for a sender, whose type and capacity must be the same.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_connect_rx(
    peer: fw_handle,
    tag: u64,
    capacity: usize,
    dtype: fw_dtype,
    receiver: Option<&mut fw_handle>,
) -> fw_status {
    let open = || {
        let (dtype, peer) = (check_terms(tag, dtype)?, get::<Peer>(peer)?);
        Ok(Rx::new(peer.connect_rx_bytes(tag, capacity, dtype)?, &peer, tag, dtype))
    };
    blocking(FW_DEFAULT_TIMEOUT, || create(receiver, open))
}

/// Sends a message, and waits for room if the ring is full. Its memory may be reused when this returns.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sender_write_remote(sender: fw_handle, message: Option<&fw_buffer>, timeout: f64) -> fw_status {
    blocking(timeout, || {
        let tx = get::<Tx>(sender)?;
        let message = tx.local(message, "the message")?;
        tx.end.value.with(|end| with_local!(message, |message| end.write_remote(message)))
    })
}

/// As `fw_sender_write_remote`, but sends nothing if it would have to wait. `sent` tells which.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sender_try_write_remote(
    sender: fw_handle,
    message: Option<&fw_buffer>,
    sent: Option<&mut bool>,
) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || {
        let (tx, sent) = (get::<Tx>(sender)?, required(sent, "sent")?);
        let message = tx.local(message, "the message")?;
        *sent =
            tx.end.value.with_or(Some(false), |end| with_local!(message, |message| end.try_write_remote(message)))?;
        Ok(())
    })
}

/// Fills the `count` elements of a message in place, and returns whether to send it.
pub type fw_fill = Option<extern "C" fn(context: *mut c_void, data: *mut c_void, count: usize) -> bool>;

/// Waits for room for `count` elements, and has `fill` write them straight into the ring.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sender_write_in_place(
    sender: fw_handle,
    count: usize,
    fill: fw_fill,
    context: *mut c_void,
    timeout: f64,
) -> fw_status {
    blocking(timeout, || {
        let (tx, fill) = (get::<Tx>(sender)?, required(fill, "fill")?);
        tx.end.value.with(|end| {
            let mut message = end.reserve(count.saturating_mul(tx.dtype.size()))?;
            if fill(context, message.as_mut_ptr().cast(), count) { message.commit() } else { Ok(()) }
        })
    })
}

/// Waits until every message has reached the receiving node, and ends the channel. After a time-out, call it again.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sender_close(sender: fw_handle, timeout: f64) -> fw_status {
    closing(sender, timeout, || {
        let tx = get::<Tx>(sender)?;
        tx.end.value.with(Sender::close)?;
        tx.end.line.wake_first();
        Ok(())
    })
}

/// Waits for the next message, copies it to the start of `buffer`, and gives its length in `count`, unless that is
/// NULL.
///
/// If `buffer` is too short, that is an error and the message stays. After the last message it gives `FW_CLOSED`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_receiver_read_remote(
    receiver: fw_handle,
    buffer: Option<&fw_buffer>,
    timeout: f64,
    count: Option<&mut usize>,
) -> fw_status {
    blocking(timeout, || {
        let rx = get::<Rx>(receiver)?;
        let buffer = rx.local(buffer, "the buffer")?;
        let bytes = rx.end.value.with(|end| with_local!(buffer, |buffer| end.read_remote(buffer)))?;
        give(count, bytes / rx.dtype.size());
        Ok(())
    })
}

/// Waits for the next message and shows it in place, until it is read or consumed or the receiver is freed.
///
/// `data` and `count` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_receiver_peek(
    receiver: fw_handle,
    timeout: f64,
    data: Option<&mut *const c_void>,
    count: Option<&mut usize>,
) -> fw_status {
    blocking(timeout, || {
        let rx = get::<Rx>(receiver)?;
        rx.end.value.with(|end| {
            let message = end.peek()?;
            give(data, message.as_ptr().cast());
            give(count, message.len() / rx.dtype.size());
            message.keep();
            Ok(())
        })
    })
}

/// Waits for the next message, which is the one that `fw_receiver_peek` showed, and discards it.
#[unsafe(no_mangle)]
pub extern "C" fn fw_receiver_consume(receiver: fw_handle, timeout: f64) -> fw_status {
    blocking(timeout, || get::<Rx>(receiver)?.end.value.with(|end| end.peek().map(drop)))
}
