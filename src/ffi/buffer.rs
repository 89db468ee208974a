//! Element types, and the local memory of an operation.

use std::ffi::c_void;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::arguments::{check_array, required};
use super::call::{blocking, fw_status};
use super::handle::{Object, fw_handle, get};
use crate::registry::Entry;
use crate::{Byte, DType, Element, Error, RawSlice, Result, Segment, Slice};

/// An element type, from `FW_BYTES` to `FW_COMPLEX128`.
pub type fw_dtype = u32;
/// Untyped bytes. `FW_UINT8` memory fits a segment or channel of this type too.
pub const FW_BYTES: fw_dtype = 0;
/// One byte, where anything but 0 is true.
pub const FW_BOOL: fw_dtype = 1;
pub const FW_UINT8: fw_dtype = 2;
pub const FW_UINT16: fw_dtype = 3;
pub const FW_UINT32: fw_dtype = 4;
pub const FW_UINT64: fw_dtype = 5;
pub const FW_INT8: fw_dtype = 6;
pub const FW_INT16: fw_dtype = 7;
pub const FW_INT32: fw_dtype = 8;
pub const FW_INT64: fw_dtype = 9;
pub const FW_FLOAT16: fw_dtype = 10;
pub const FW_BFLOAT16: fw_dtype = 11;
pub const FW_FLOAT32: fw_dtype = 12;
pub const FW_FLOAT64: fw_dtype = 13;
pub const FW_FLOAT8_E4M3FN: fw_dtype = 14;
pub const FW_FLOAT8_E5M2: fw_dtype = 15;
pub const FW_FLOAT8_E4M3FNUZ: fw_dtype = 16;
pub const FW_FLOAT8_E5M2FNUZ: fw_dtype = 17;
pub const FW_FLOAT8_E8M0FNU: fw_dtype = 18;
/// Two 4-bit floats in a byte.
pub const FW_FLOAT4_E2M1FN_X2: fw_dtype = 19;
pub const FW_COMPLEX32: fw_dtype = 20;
pub const FW_COMPLEX64: fw_dtype = 21;
pub const FW_COMPLEX128: fw_dtype = 22;

// The header needs literals. This holds them to the numbers of `DType`.
const _: () = {
    use DType::*;
    let pairs = [
        (FW_BYTES, Bytes),
        (FW_BOOL, Bool),
        (FW_UINT8, U8),
        (FW_UINT16, U16),
        (FW_UINT32, U32),
        (FW_UINT64, U64),
        (FW_INT8, I8),
        (FW_INT16, I16),
        (FW_INT32, I32),
        (FW_INT64, I64),
        (FW_FLOAT16, F16),
        (FW_BFLOAT16, BF16),
        (FW_FLOAT32, F32),
        (FW_FLOAT64, F64),
        (FW_FLOAT8_E4M3FN, F8E4M3),
        (FW_FLOAT8_E5M2, F8E5M2),
        (FW_FLOAT8_E4M3FNUZ, F8E4M3Fnuz),
        (FW_FLOAT8_E5M2FNUZ, F8E5M2Fnuz),
        (FW_FLOAT8_E8M0FNU, F8E8M0),
        (FW_FLOAT4_E2M1FN_X2, F4E2M1x2),
        (FW_COMPLEX32, C32),
        (FW_COMPLEX64, C64),
        (FW_COMPLEX128, C128),
    ];
    let mut index = 0;
    while index < DType::ALL.len() {
        assert!(pairs[index].0 == pairs[index].1 as fw_dtype);
        index += 1;
    }
};

#[inline]
pub(super) fn dtype(code: fw_dtype) -> Result<DType> {
    let known = DType::ALL.get(code as usize).copied();
    known.ok_or_else(|| Error::InvalidArgument(format!("{code} is not the number of an element type")))
}

/// The bytes of `count` elements from `offset` on, if `name`, with its `len` elements, has them.
#[inline]
pub(super) fn byte_range(name: &str, dtype: DType, len: usize, offset: usize, count: usize) -> Result<Range<usize>> {
    match offset.checked_add(count) {
        Some(end) if end <= len => Ok(offset * dtype.size()..end * dtype.size()),
        end => Err(Error::OutOfBounds { name: name.into(), start: offset, end: end.unwrap_or(usize::MAX), len }),
    }
}

/// Contiguous local memory: `count` elements of `dtype`, at `data` or, if `segment` is not 0, in it from `offset` on.
///
/// Plain memory may be reused when the call returns. A segment is used where it is, with no copy over verbs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct fw_buffer {
    pub(super) data: *mut c_void,
    pub(super) segment: fw_handle,
    pub(super) offset: usize,
    pub(super) count: usize,
    pub(super) dtype: fw_dtype,
    /// Must be 0. `data` is the host's memory, and a GPU's is given by its segment.
    pub(super) place: u32,
}

// SAFETY: it only describes memory, for which the C caller vouches on whichever thread polls its future.
unsafe impl Sync for fw_buffer {}
// SAFETY: as above, or on the thread that runs its collective.
unsafe impl Send for fw_buffer {}

#[inline]
pub(super) fn check_place(place: u32) -> Result<()> {
    if place == 0 { Ok(()) } else { Err(Error::InvalidArgument(format!("place must be 0, not {place}"))) }
}

/// GPU memory that the Python package has lent, with no name.
pub(super) struct Lent(pub Entry);

impl Object for Lent {
    const KIND: &'static str = "GPU tensor";
    const MAY_BLOCK_IN_DROP: bool = false;
}

/// What the `segment` of a buffer or a tensor names.
pub(super) enum Held {
    Named(Arc<Segment<Byte>>),
    Lent(Arc<Lent>),
}

impl Held {
    /// Checks that it may be seen as `dtype`.
    #[inline]
    pub fn get(handle: fw_handle, dtype: DType) -> Result<Self> {
        let lent = |error| get(handle).map(Self::Lent).map_err(|_| error);
        let held = get(handle).map(Self::Named).or_else(lent)?;
        held.entry().meta.dtype.check(dtype, &held.entry().name).map(|()| held)
    }

    #[inline]
    pub fn entry(&self) -> &Entry {
        match self {
            Self::Named(segment) => segment.entry(),
            Self::Lent(lent) => &lent.0,
        }
    }

    #[inline]
    pub fn slice<T: Element>(&self, range: impl RangeBounds<usize>) -> Slice<'_, T> {
        Slice::of(self.entry(), range)
    }
}

/// A checked [`fw_buffer`].
pub(super) enum Local<'a> {
    Plain(RawSlice<'a, Byte>),
    Segment(Held, Range<usize>),
}

impl Local<'_> {
    /// Whether an operation may go on using it after its post has returned.
    #[inline]
    pub fn is_in_segment(&self) -> bool {
        matches!(self, Self::Segment(..))
    }
}

/// Evaluates `$body` with `$memory` as a `Source` and `Destination` of `Byte`s.
macro_rules! with_local {
    ($local:expr, |$memory:ident| $body:expr) => {
        match $local {
            $crate::ffi::buffer::Local::Plain($memory) => $body,
            $crate::ffi::buffer::Local::Segment(segment, range) => {
                let $memory = segment.slice::<$crate::Byte>(range);
                $body
            }
        }
    };
}
pub(super) use with_local;

impl fw_buffer {
    /// Checks it as the other side of a copy to or from `name`, which holds `expected`.
    #[inline]
    pub(super) fn local(&self, name: &str, expected: DType) -> Result<Local<'_>> {
        let dtype = check_place(self.place).and(dtype(self.dtype))?;
        if !expected.pairs_with(dtype) {
            return Err(expected.mismatch(dtype, name));
        }
        if self.segment == 0 {
            // SAFETY: the C caller vouches for the memory, and for its being writable where it is a destination.
            return Ok(Local::Plain(unsafe { RawSlice::new_mut(self.data.cast(), self.plain_bytes(dtype)?) }));
        }
        let segment = Held::get(self.segment, dtype)?;
        let Entry { name, meta, .. } = segment.entry();
        let range = byte_range(name, dtype, meta.bytes / dtype.size(), self.offset, self.count)?;
        Ok(Local::Segment(segment, range))
    }

    #[inline]
    fn plain_bytes(&self, dtype: DType) -> Result<usize> {
        if self.offset != 0 {
            return Err(Error::InvalidArgument("a buffer has an offset only if it is in a segment".into()));
        }
        let bytes = self.count.saturating_mul(dtype.size());
        check_array(self.data.cast::<u8>(), bytes, "the buffer's data").map(|()| bytes)
    }
}

/// Copies `from` to `to`, of which at least one is in a segment. They have one type and one count, and may overlap.
///
/// This is how the host reads and writes a segment on a GPU. It comes after the work on the thread's stream.
#[unsafe(no_mangle)]
pub extern "C" fn fw_copy(from: Option<&fw_buffer>, to: Option<&fw_buffer>, timeout: f64) -> fw_status {
    blocking(timeout, || {
        const NAME: &str = "the destination";
        let (to, from) = (required(to, NAME)?, required(from, "the source")?);
        if to.count != from.count {
            let (from, to) = (from.count, to.count);
            return Err(Error::InvalidArgument(format!("the source has {from} elements and the destination has {to}")));
        }
        let expected = dtype(to.dtype)?;
        match (to.local(NAME, expected)?, from.local(NAME, expected)?) {
            (Local::Segment(to, range), from) => with_local!(from, |from| to.slice(range).copy_from(0, from)),
            (Local::Plain(to), Local::Segment(from, range)) => from.slice(range).copy_to(0, to),
            _ => Err(Error::InvalidArgument("neither end of the copy is in a segment".into())),
        }
    })
}
