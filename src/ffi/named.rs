//! `push` and `pull`.

use std::ffi::c_void;

use super::arguments::{array, check_array, fw_string, strings};
use super::buffer::{Held, check_place, dtype, fw_dtype};
use super::call::{blocking, fw_status};
use super::future::start;
use super::handle::{fw_handle, get};
use crate::{Byte, Error, Peer, RawSlice, Result, Tensor};

/// Local memory to push from or to pull into.
#[repr(C)]
pub struct fw_tensor {
    /// The element whose indices are all 0, unless `segment` is given.
    data: *mut c_void,
    /// A local segment whose memory is used from its start, or 0.
    segment: fw_handle,
    /// The `ndim` extents, outermost first.
    shape: *const usize,
    /// The step in elements along each dimension, or NULL if the elements lie row by row.
    strides: *const isize,
    /// Where this block starts in each dimension of the peer's segment or the whole tensor, or NULL if it is all of
    /// that.
    start: *const usize,
    ndim: usize,
    dtype: fw_dtype,
    /// As in `fw_buffer`.
    place: u32,
}

// SAFETY: it only describes memory, for which the C caller vouches on whichever thread polls its future.
unsafe impl Sync for fw_tensor {}

/// How many elements lie before the one whose indices are all 0, and how many the tensor spans.
fn reach(shape: &[usize], strides: Option<&[isize]>) -> Option<(usize, usize)> {
    let Some(strides) = strides.filter(|_| !shape.contains(&0)) else {
        return shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent)).map(|count| (0, count));
    };
    shape.iter().zip(strides).try_fold((0usize, 1usize), |(before, span), (&extent, &stride)| {
        let far = (extent - 1).checked_mul(stride.unsigned_abs())?;
        Some((before.checked_add(if stride < 0 { far } else { 0 })?, span.checked_add(far)?))
    })
}

impl fw_tensor {
    fn optional<T>(&self, values: *const T, what: &str) -> Result<Option<&[T]>> {
        // SAFETY: the C caller vouches for `ndim` values.
        (!values.is_null()).then(|| unsafe { array(values, self.ndim, what) }).transpose()
    }

    pub(super) fn start(&self) -> Result<Option<&[usize]>> {
        self.optional(self.start, "a start")
    }

    fn tensor<'a>(&'a self, name: &str, segment: Option<&'a Held>, pulls: bool) -> Result<Tensor<'a>> {
        // SAFETY: the C caller vouches for `ndim` values.
        let (shape, dtype) = (unsafe { array(self.shape, self.ndim, "a shape") }?, dtype(self.dtype)?);
        check_place(self.place)?;
        let (strides, start) = (self.optional(self.strides, "strides")?, self.start()?);
        let invalid = |reason: &str| Error::InvalidArgument(format!("the tensor for {name:?} {reason}"));
        if pulls && shape.iter().zip(strides.unwrap_or_default()).any(|(&extent, &stride)| extent > 1 && stride == 0) {
            return Err(invalid("has a stride of 0, so its elements cannot hold different values"));
        }
        let sized = reach(shape, strides).and_then(|(first, span)| Some((first, span.checked_mul(dtype.size())?)));
        let (first, bytes) = sized.ok_or_else(|| invalid("is too large"))?;
        let mut tensor = match segment {
            Some(segment) if pulls => Tensor::new_mut(segment.slice::<Byte>(..)),
            Some(segment) => Tensor::new(segment.slice::<Byte>(..)),
            None => {
                let lowest = self.data.cast::<Byte>().wrapping_sub(first * dtype.size());
                check_array(self.data.cast::<u8>(), bytes, "a tensor's data")?;
                check_array(lowest, bytes, "a tensor's data")?;
                // SAFETY: the C caller vouches for the elements, and only they are touched. A push writes none.
                Tensor::new_mut(unsafe { RawSlice::new_mut(lowest, bytes) })
            }
        };
        tensor = tensor.dtype(dtype).shape(shape);
        if let Some(strides) = strides {
            tensor = tensor.strides(if segment.is_some() { 0 } else { first }, strides);
        }
        Ok(if let Some(start) = start { tensor.at(start) } else { tensor })
    }
}

/// The arguments of a push or a pull, with the segments that they name.
pub(super) struct Batch<'a> {
    names: Vec<&'a str>,
    pub tensors: &'a [fw_tensor],
    segments: Vec<Option<Held>>,
}

impl Batch<'_> {
    /// # Safety
    /// As for [`array`], for both arrays.
    pub unsafe fn new(names: *const fw_string, tensors: *const fw_tensor, count: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the arrays.
        let (names, tensors) = unsafe { (strings(names, count, "a name")?, array(tensors, count, "the tensors")?) };
        let segment = |tensor: &fw_tensor| {
            (tensor.segment != 0).then(|| Held::get(tensor.segment, dtype(tensor.dtype)?)).transpose()
        };
        Ok(Self { names, tensors, segments: tensors.iter().map(segment).collect::<Result<_>>()? })
    }

    pub fn named(&self, pulls: bool) -> Result<Vec<(&str, Tensor<'_>)>> {
        let mut named = Vec::with_capacity(self.names.len());
        for ((&name, tensor), segment) in self.names.iter().zip(self.tensors).zip(&self.segments) {
            named.push((name, tensor.tensor(name, segment.as_ref(), pulls)?));
        }
        Ok(named)
    }
}

/// Writes `count` tensors to the peer's segments of those names, and flushes.
///
/// Every name, type and shape is checked before a byte moves. Unless `notify` is NULL, `counter` of the segment of
/// that name is notified once, after all of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_peer_push(
    peer: fw_handle,
    names: *const fw_string,
    tensors: *const fw_tensor,
    count: usize,
    notify: fw_string,
    counter: u32,
    timeout: f64,
) -> fw_status {
    blocking(timeout, || {
        let (peer, notify) = (get::<Peer>(peer)?, notify.optional("the name to notify")?.map(|name| (name, counter)));
        // SAFETY: the caller vouches for the arrays.
        let batch = unsafe { Batch::new(names, tensors, count) }?;
        peer.push(batch.named(false)?, notify)
    })
}

/// `fw_peer_push` as a future.
///
/// If it is freed, what it has posted goes on. It notifies only if it had posted every tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_peer_push_async(
    peer: fw_handle,
    names: *const fw_string,
    tensors: *const fw_tensor,
    count: usize,
    notify: fw_string,
    counter: u32,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let peer = get::<Peer>(peer)?;
        let notify = notify.optional("the name to notify")?.map(str::to_owned);
        // SAFETY: the caller vouches for the arrays.
        let batch = unsafe { Batch::new(names, tensors, count) }?;
        Ok(async move {
            let notify = notify.as_deref().map(|name| (name, counter));
            peer.push_async(batch.named(false)?, notify).await
        })
    })
}

/// Fills `count` tensors from the peer's segments of those names. It checks as `fw_peer_push` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_peer_pull(
    peer: fw_handle,
    names: *const fw_string,
    tensors: *const fw_tensor,
    count: usize,
    timeout: f64,
) -> fw_status {
    blocking(timeout, || {
        let peer = get::<Peer>(peer)?;
        // SAFETY: the caller vouches for the arrays.
        let batch = unsafe { Batch::new(names, tensors, count) }?;
        peer.pull(batch.named(true)?)
    })
}

/// `fw_peer_pull` as a future. If it is freed, reads into segments go on, and plain memory is not touched again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_peer_pull_async(
    peer: fw_handle,
    names: *const fw_string,
    tensors: *const fw_tensor,
    count: usize,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(peer, (timeout, event_loop, future), || {
        let peer = get::<Peer>(peer)?;
        // SAFETY: the caller vouches for the arrays.
        let batch = unsafe { Batch::new(names, tensors, count) }?;
        Ok(async move { peer.pull_async(batch.named(true)?).await })
    })
}
