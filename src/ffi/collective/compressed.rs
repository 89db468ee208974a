//! Compressed channels.

use crate::ffi::arguments::{array, check_array, give, user_tag};
use crate::ffi::call::{FW_DEFAULT_TIMEOUT, blocking, closing, fw_status};
use crate::ffi::handle::{Exclusive, Object, create, fw_handle, get};
use crate::{CompressedReceiver, CompressedSender, Error, Peer, Result, Threshold};

/// Which entries a compressed channel sends: an `FW_THRESHOLD_` constant. NaN and infinity are always sent.
pub type fw_threshold = u32;
/// All of them.
pub const FW_THRESHOLD_NONE: fw_threshold = 0;
/// Those whose magnitude is above the value.
pub const FW_THRESHOLD_CONSTANT: fw_threshold = 1;
/// The fraction of them that the value gives, with the largest magnitudes.
pub const FW_THRESHOLD_TOP_K: fw_threshold = 2;

type Tx = Exclusive<CompressedSender>;
type Rx = Exclusive<CompressedReceiver>;

impl Object for Tx {
    const KIND: &'static str = "compressed sender";
}

impl Object for Rx {
    const KIND: &'static str = "compressed receiver";
}

fn threshold(kind: fw_threshold, value: f32) -> Result<Threshold> {
    match kind {
        FW_THRESHOLD_NONE => Ok(Threshold::None),
        FW_THRESHOLD_CONSTANT => Ok(Threshold::Constant(value)),
        FW_THRESHOLD_TOP_K => Ok(Threshold::TopK(value)),
        _ => Err(Error::InvalidArgument(format!("{kind} is not the number of a kind of threshold"))),
    }
}

/// A caller's vector, to fill.
///
/// # Safety
/// Unless it is null, `address` must point to `count` values that nothing else uses while the slice is used.
pub(in crate::ffi) unsafe fn vector_mut<'a>(address: *mut f32, count: usize) -> Result<&'a mut [f32]> {
    check_array(address, count, "the vector")?;
    // SAFETY: the address is aligned and not null, and the caller vouches for the rest.
    Ok(if count == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address, count) } })
}

fn sending(sender: fw_handle, timeout: f64, body: impl FnOnce(&mut CompressedSender) -> Result<()>) -> fw_status {
    blocking(timeout, || get::<Tx>(sender)?.with(body))
}

/// Opens the sending end of a compressed channel, for vectors of up to `capacity` floats.
///
/// Each write adds its vector to the sender's rests, then sends and zeroes the entries that pass the threshold.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_connect_compressed_tx(
    peer: fw_handle,
    tag: u64,
    capacity: usize,
    kind: fw_threshold,
    value: f32,
    timeout: f64,
    sender: Option<&mut fw_handle>,
) -> fw_status {
    let connect = || get::<Peer>(peer)?.connect_compressed_tx(user_tag(tag)?, capacity, threshold(kind, value)?);
    blocking(timeout, || create(sender, || connect().map(Tx::new)))
}

/// Opens the receiving end of a compressed channel. The sender's capacity must be the same.
#[unsafe(no_mangle)]
pub extern "C" fn fw_peer_connect_compressed_rx(
    peer: fw_handle,
    tag: u64,
    capacity: usize,
    receiver: Option<&mut fw_handle>,
) -> fw_status {
    let connect = || get::<Peer>(peer)?.connect_compressed_rx(user_tag(tag)?, capacity);
    blocking(FW_DEFAULT_TIMEOUT, || create(receiver, || connect().map(Rx::new)))
}

/// Adds `vector` to the rests and sends one message. If it fails, the rests are as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_compressed_write_remote(
    sender: fw_handle,
    vector: *const f32,
    count: usize,
    timeout: f64,
) -> fw_status {
    // SAFETY: the caller vouches for the vector.
    sending(sender, timeout, |tx| tx.write_remote(unsafe { array(vector, count, "the vector") }?))
}

/// Sends all the rests as one message.
#[unsafe(no_mangle)]
pub extern "C" fn fw_compressed_flush_rests(sender: fw_handle, timeout: f64) -> fw_status {
    sending(sender, timeout, CompressedSender::flush_rests)
}

/// Discards the rests.
#[unsafe(no_mangle)]
pub extern "C" fn fw_compressed_reset_rests(sender: fw_handle) -> fw_status {
    sending(sender, FW_DEFAULT_TIMEOUT, |tx| {
        tx.reset_rests();
        Ok(())
    })
}

/// Copies the first `count` rests to `rests`, and gives the size of all messages so far. `bytes_sent` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_compressed_state(
    sender: fw_handle,
    rests: *mut f32,
    count: usize,
    bytes_sent: Option<&mut u64>,
) -> fw_status {
    sending(sender, FW_DEFAULT_TIMEOUT, |tx| {
        let first = tx.rests().get(..count).ok_or(Error::MessageTooLarge { len: count, capacity: tx.rests().len() })?;
        // SAFETY: the caller vouches for the vector.
        unsafe { vector_mut(rests, count) }?.copy_from_slice(first);
        give(bytes_sent, tx.bytes_sent());
        Ok(())
    })
}

/// Sets the threshold of later writes.
#[unsafe(no_mangle)]
pub extern "C" fn fw_compressed_set_threshold(sender: fw_handle, kind: fw_threshold, value: f32) -> fw_status {
    sending(sender, FW_DEFAULT_TIMEOUT, |tx| tx.set_threshold(threshold(kind, value)?))
}

/// As `fw_sender_close`. It does not send the rests.
#[unsafe(no_mangle)]
pub extern "C" fn fw_compressed_close(sender: fw_handle, timeout: f64) -> fw_status {
    closing(sender, timeout, || get::<Tx>(sender)?.with(CompressedSender::close))
}

/// Waits for the next message, and fills the `count` floats of `vector` with it and zeros, or with `add` adds it.
///
/// `length` gets the length of the vector that was written, unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_compressed_read_remote(
    receiver: fw_handle,
    vector: *mut f32,
    count: usize,
    add: bool,
    timeout: f64,
    length: Option<&mut usize>,
) -> fw_status {
    blocking(timeout, || {
        // SAFETY: the caller vouches for the vector.
        let vector = unsafe { vector_mut(vector, count) }?;
        let read = if add { CompressedReceiver::read_remote_add } else { CompressedReceiver::read_remote };
        get::<Rx>(receiver)?.with(|rx| read(rx, vector)).map(|len| give(length, len))
    })
}
