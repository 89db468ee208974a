//! `push` and `pull`.

use std::ffi::c_void;
use std::sync::Arc;

use super::arguments::{array, check_array, fw_string, strings};
use super::buffer::{check_place, dtype, fw_dtype};
use super::call::{blocking, fw_status};
use super::handle::{fw_handle, get};
use crate::{Byte, Error, Peer, RawSlice, Result, Segment, Tensor};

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
    /// Where this block starts in each dimension of the peer's segment, or NULL if it is the whole of it.
    start: *const usize,
    ndim: usize,
    dtype: fw_dtype,
    /// As in `fw_buffer`.
    place: u32,
}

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

    fn tensor<'a>(&'a self, name: &str, segment: Option<&'a Segment<Byte>>, pulls: bool) -> Result<Tensor<'a>> {
        // SAFETY: the C caller vouches for `ndim` values.
        let (shape, dtype) = (unsafe { array(self.shape, self.ndim, "a shape") }?, dtype(self.dtype)?);
        check_place(self.place)?;
        let (strides, start) = (self.optional(self.strides, "strides")?, self.optional(self.start, "a start")?);
        let invalid = |reason: &str| Error::InvalidArgument(format!("the tensor for {name:?} {reason}"));
        if pulls && shape.iter().zip(strides.unwrap_or_default()).any(|(&extent, &stride)| extent > 1 && stride == 0) {
            return Err(invalid("has a stride of 0, so its elements cannot hold different values"));
        }
        let sized = reach(shape, strides).and_then(|(first, span)| Some((first, span.checked_mul(dtype.size())?)));
        let (first, bytes) = sized.ok_or_else(|| invalid("is too large"))?;
        let mut tensor = match segment {
            Some(segment) => {
                segment.dtype().check(dtype, segment.name())?;
                if pulls { Tensor::new_mut(segment) } else { Tensor::new(segment) }
            }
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

/// # Safety
/// As for [`array`], for both arrays.
unsafe fn transfer(
    (names, tensors, count): (*const fw_string, *const fw_tensor, usize),
    pulls: bool,
    body: impl FnOnce(Vec<(&str, Tensor<'_>)>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller vouches for the arrays.
    let (names, tensors) = unsafe { (strings(names, count, "a name")?, array(tensors, count, "the tensors")?) };
    let segment = |tensor: &fw_tensor| (tensor.segment != 0).then(|| get(tensor.segment)).transpose();
    let segments: Vec<Option<Arc<Segment<Byte>>>> = tensors.iter().map(segment).collect::<Result<_>>()?;
    let mut named = Vec::with_capacity(count);
    for ((name, tensor), segment) in names.into_iter().zip(tensors).zip(&segments) {
        named.push((name, tensor.tensor(name, segment.as_deref(), pulls)?));
    }
    body(named)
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
        unsafe { transfer((names, tensors, count), false, |named| peer.push(named, notify)) }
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
        unsafe { transfer((names, tensors, count), true, |named| peer.pull(named)) }
    })
}
