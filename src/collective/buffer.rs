//! The caller's memory in a collective. The host's is used in place, and a GPU's through copies of one piece.

use std::ops::Range;

use crate::memory::{Stores, Values, ValuesMut, heap};
use crate::{Element, Error, RawSlice, Result, Segment, Slice};

/// What a collective can read: a slice, array or vector by reference, a [`Segment`] or a [`Slice`].
pub trait Buffer<'a, T: Element>: sealed::Buffer<'a, T> {}

/// What a collective can fill: the same kinds as for a [`Buffer`], with mutable references to plain memory.
pub trait BufferMut<'a, T: Element>: sealed::BufferMut<'a, T> {}

mod sealed {
    pub trait Buffer<'a, T> {
        fn input(self) -> super::Input<'a, T>;
    }

    pub trait BufferMut<'a, T> {
        fn output(self) -> super::Output<'a, T>;
    }
}

#[derive(Clone, Copy)]
pub enum Input<'a, T> {
    Plain(&'a [T]),
    Shared(Slice<'a, T>),
}

pub enum Output<'a, T> {
    Plain(&'a mut [T]),
    Shared(Slice<'a, T>),
}

macro_rules! buffers {
    ($kind:ident $method:ident $view:ident; $([$($generics:tt)*] $type:ty => $make:expr;)*) => {$(
        impl<'a, T: Element, $($generics)*> $kind<'a, T> for $type {}
        impl<'a, T: Element, $($generics)*> sealed::$kind<'a, T> for $type {
            #[inline(always)]
            fn $method(self) -> $view<'a, T> {
                $make(self)
            }
        }
    )*};
}

buffers! { Buffer input Input;
    [] &'a [T] => Input::Plain;
    [const N: usize] &'a [T; N] => Input::Plain;
    [] &'a Vec<T> => Input::Plain;
    [] Slice<'a, T> => Input::Shared;
    [] &'a Segment<T> => |segment: &'a Segment<T>| Input::Shared(segment.slice(..));
}

buffers! { BufferMut output Output;
    [] &'a mut [T] => Output::Plain;
    [const N: usize] &'a mut [T; N] => Output::Plain;
    [] &'a mut Vec<T> => Output::Plain;
    [] Slice<'a, T> => Output::Shared;
    [] &'a Segment<T> => |segment: &'a Segment<T>| Output::Shared(segment.slice(..));
}

/// Cuts the `len` elements of `what` into a part for each of `size` members: as `counts` say, or else equally.
pub(super) fn parts_of(what: &str, len: usize, size: usize, counts: Option<&[usize]>) -> Result<Vec<Range<usize>>> {
    let refuse = |reason: String| Err(Error::InvalidArgument(format!("{what} has {len} elements, {reason}")));
    let Some(counts) = counts else {
        if !len.is_multiple_of(size) {
            return refuse(format!("which do not make {size} equal parts; give its counts"));
        }
        return Ok((0..size).map(|member| member * (len / size)..(member + 1) * (len / size)).collect());
    };
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    if counts.len() != size {
        return refuse(format!("and {} counts for {size} ranks", counts.len()));
    } else if total != len as u128 {
        return refuse(format!("but its counts add up to {total}"));
    }
    let mut end = 0;
    let next = |count: &usize| {
        end += count;
        end - count..end
    };
    Ok(counts.iter().map(next).collect())
}

/// Reusable memory that is aligned for any element.
#[derive(Default)]
pub(super) struct Scratch(Vec<u64>);

impl Scratch {
    /// The first `len` elements, which keep what was last put there.
    #[inline]
    pub fn first<T: bytemuck::Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.len() * 8 < bytes {
            self.0.resize(bytes.div_ceil(8), 0);
        }
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<u64, u8>(&mut self.0)[..bytes])
    }
}

impl<'a, T: Element> Input<'a, T> {
    #[inline]
    pub(super) fn len(self) -> usize {
        match self {
            Self::Plain(values) => values.len(),
            Self::Shared(shared) => shared.len(),
        }
    }

    pub(super) fn start(self) -> usize {
        match self {
            Self::Plain(values) => values.as_ptr().addr(),
            Self::Shared(shared) => shared.address(),
        }
    }

    pub(super) fn overlaps(self, other: Input<'_, T>) -> bool {
        let end = |input: Input<'_, T>| input.start().saturating_add(input.len().saturating_mul(size_of::<T>()));
        self.start().max(other.start()) < end(self).min(end(other))
    }

    /// Fails if it cannot be read.
    #[inline]
    pub(super) fn check(self) -> Result<()> {
        self.copy_to(0, &mut [])
    }

    #[inline]
    pub(super) fn copy_to(self, start: usize, into: &mut [T]) -> Result<()> {
        match self {
            Self::Plain(values) => into.copy_from_slice(&values[start..start + into.len()]),
            Self::Shared(shared) => shared.copy_to(start, into)?,
        }
        Ok(())
    }

    pub(crate) fn to_vec(self) -> Result<Vec<T>> {
        let mut copy = heap::zeroed(self.len())?;
        self.copy_to(0, &mut copy).map(|()| copy)
    }

    /// The values in `range`, which pass through `scratch` if they are on a GPU.
    #[inline]
    pub(super) fn view(self, range: Range<usize>, scratch: &'a mut Scratch) -> Result<Values<'a, T>> {
        match self {
            Self::Plain(values) => return Ok(Values::new(&values[range])),
            Self::Shared(shared) => {
                if let Some(span) = shared.host_span()? {
                    return Ok(Values::of(span).part(range));
                }
            }
        }
        let copy = scratch.first(range.len());
        self.copy_to(range.start, copy)?;
        Ok(Values::new(copy))
    }

    #[inline]
    pub(crate) fn shared(self) -> Option<Slice<'a, T>> {
        if let Self::Shared(shared) = self { Some(shared) } else { None }
    }

    /// It must have passed its [`check`](Self::check).
    pub(super) fn bytes(self) -> Input<'a, u8> {
        match self {
            Self::Plain(values) => Input::Plain(bytemuck::cast_slice(values)),
            Self::Shared(shared) => Input::Shared(shared.bytes().expect("it is in bounds")),
        }
    }

    pub(super) fn part(self, range: Range<usize>) -> Self {
        match self {
            Self::Plain(values) => Self::Plain(&values[range]),
            Self::Shared(shared) => Self::Shared(shared.slice(range)),
        }
    }

    /// Its bytes, if it is a part of a segment on the host.
    pub(super) fn segment(self) -> Option<Slice<'a, u8>> {
        self.shared()?.host_bytes()
    }
}

impl<'a, T: Element> Output<'a, T> {
    #[inline]
    pub(super) fn shared(&self) -> Option<Slice<'a, T>> {
        if let Self::Shared(shared) = self { Some(*shared) } else { None }
    }

    #[inline]
    pub(super) fn as_input(&self) -> Input<'_, T> {
        match self {
            Self::Plain(values) => Input::Plain(values),
            Self::Shared(shared) => Input::Shared(*shared),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.as_input().len()
    }

    /// It must have passed its [`check`](Self::check).
    pub(super) fn bytes(self) -> Output<'a, u8> {
        match self {
            Self::Plain(values) => Output::Plain(bytemuck::cast_slice_mut(values)),
            Self::Shared(shared) => Output::Shared(shared.bytes().expect("it is in bounds")),
        }
    }

    /// The `parts` follow each other from its start.
    pub(super) fn split(self, parts: Vec<Range<usize>>) -> Vec<Self> {
        match self {
            Self::Plain(mut rest) => {
                let next = |part: Range<usize>| Self::Plain(rest.split_off_mut(..part.len()).expect("the parts fit"));
                parts.into_iter().map(next).collect()
            }
            Self::Shared(shared) => parts.into_iter().map(|part| Self::Shared(shared.slice(part))).collect(),
        }
    }

    /// Fails if it cannot be written.
    #[inline]
    pub(crate) fn check(&mut self) -> Result<()> {
        self.copy_from(0, &[])
    }

    #[inline]
    pub(crate) fn copy_from(&mut self, start: usize, from: &[T]) -> Result<()> {
        match self {
            Self::Plain(values) => values[start..start + from.len()].copy_from_slice(from),
            Self::Shared(shared) => shared.copy_from(start, from)?,
        }
        Ok(())
    }

    /// The place of `range`, unless that is on a GPU.
    #[inline]
    pub(super) fn in_place(&mut self, range: Range<usize>) -> Result<Option<ValuesMut<'_, T>>> {
        Ok(match self {
            Self::Plain(values) => Some(ValuesMut::new(&mut values[range])),
            Self::Shared(shared) => shared.slice(range).host_span_mut()?.map(ValuesMut::of),
        })
    }

    pub(super) fn store(&mut self, start: usize, from: Values<'_, T>) -> Result<()> {
        match self {
            Self::Plain(values) => ValuesMut::new(&mut values[start..]).span.copy_from(from.span),
            Self::Shared(shared) => shared.copy_from(start, RawSlice::of(from.span))?,
        }
        Ok(())
    }

    /// As [`store`](Self::store), around the cache if it `streams`.
    pub(super) fn store_far(&mut self, start: usize, from: Values<'_, T>, streams: bool) -> Result<()> {
        match self.in_place(start..start + from.len())? {
            Some(place) => Stores::scope(streams, |stores| stores.copy(from.span, place.span)),
            None => self.store(start, from)?,
        }
        Ok(())
    }

    /// Lets `change` read and write `range`.
    #[inline]
    pub(super) fn update<R>(
        &mut self,
        range: Range<usize>,
        scratch: &mut Scratch,
        change: impl FnOnce(ValuesMut<'_, T>) -> R,
    ) -> Result<R> {
        if let Some(place) = self.in_place(range.clone())? {
            return Ok(change(place));
        }
        let copy = scratch.first(range.len());
        self.as_input().copy_to(range.start, copy)?;
        let outcome = change(ValuesMut::new(copy));
        self.copy_from(range.start, copy).map(|()| outcome)
    }
}
