//! Spans of numbers, which the reduction kernels read and write where they are.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

#[cfg(target_arch = "x86_64")]
use super::opaque;
use super::{Span, SpanMut, Stores};

/// The bytes that one instruction moves. Sixteen 8-bit elements are widened at a time, or eight of 16 bits.
#[cfg(target_arch = "x86_64")]
const fn vector<T>() -> usize {
    if size_of::<T>() <= 2 { 16 } else { 32 }
}

/// Elements that someone else may be changing. They need no alignment.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a, T> {
    pub span: Span<'a>,
    element: PhantomData<T>,
}

/// Elements to write, with the stores to use. Like any span it may be copied, and may be read while it is written.
#[derive(Clone, Copy)]
pub(crate) struct ValuesMut<'a, T> {
    pub span: SpanMut<'a>,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    stores: Stores<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Values<'a, T> {
    #[inline]
    pub fn new(values: &'a [T]) -> Self {
        Self::of(Span::new(bytemuck::cast_slice(values)))
    }

    #[inline]
    pub fn of(span: Span<'a>) -> Self {
        Self { span, element: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.span.len() / size_of::<T>()
    }

    #[inline(always)]
    pub(super) fn get(self, index: usize) -> T {
        let mut value = [T::zeroed()];
        ValuesMut::new(&mut value).span.copy_from(self.span.part(index * size_of::<T>(), size_of::<T>()));
        value[0]
    }

    /// # Safety
    /// It must have `N` elements from `index`, which fill whole vectors, and the CPU must have AVX.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) unsafe fn load_vectors<const N: usize>(self, index: usize) -> [T; N] {
        let mut lanes = [T::zeroed(); N];
        for offset in (0..size_of_val(&lanes)).step_by(vector::<T>()) {
            // SAFETY: the caller vouches for the source and the CPU, and the vector lies inside `lanes`.
            unsafe {
                let from = self.span.ptr().add(index * size_of::<T>() + offset);
                let to = lanes.as_mut_ptr().cast::<u8>().add(offset);
                if vector::<T>() == 16 { opaque::load_16(from, to) } else { opaque::load_32(from, to) }
            }
        }
        lanes
    }

    #[inline]
    pub fn part(self, range: Range<usize>) -> Self {
        Self::of(self.span.part(range.start * size_of::<T>(), range.len() * size_of::<T>()))
    }
}

impl<'a, T: Pod> ValuesMut<'a, T> {
    #[inline]
    pub fn new(values: &'a mut [T]) -> Self {
        Self::of(SpanMut::new(bytemuck::cast_slice_mut(values)))
    }

    #[inline]
    pub fn of(span: SpanMut<'a>) -> Self {
        Self { span, stores: Stores::ORDINARY, element: PhantomData }
    }

    #[inline]
    pub fn with(self, stores: Stores<'a>) -> Self {
        Self { stores, ..self }
    }

    #[inline(always)]
    pub(super) fn set(self, index: usize, value: T) {
        self.span.after(index * size_of::<T>()).copy_from(Values::new(&[value]).span);
    }

    /// The index of the first element that starts a line, if the stores stream and one does.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn first_streamed(self) -> Option<usize> {
        let offset = self.span.ptr().addr().wrapping_neg() % 64;
        (self.stores.are_streaming() && offset.is_multiple_of(size_of::<T>())).then_some(offset / size_of::<T>())
    }

    /// # Safety
    /// As for [`Values::load_vectors`]. Only if `index` is a whole number of vectors past
    /// [`first_streamed`](Self::first_streamed) may it stream.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) unsafe fn store_vectors<const N: usize>(self, index: usize, lanes: [T; N], streams: bool) {
        for offset in (0..size_of_val(&lanes)).step_by(vector::<T>()) {
            // SAFETY: as for `load_vectors`. Streaming stores are aligned, and the scope of `self.stores` fences them.
            unsafe {
                let from = lanes.as_ptr().cast::<u8>().add(offset);
                let to = self.span.ptr().add(index * size_of::<T>() + offset);
                if vector::<T>() == 16 {
                    opaque::store_16(from, to, streams)
                } else {
                    opaque::store_32(from, to, streams)
                }
            }
        }
    }

    #[inline]
    pub fn as_values(self) -> Values<'a, T> {
        Values::of(self.span.as_span())
    }
}
