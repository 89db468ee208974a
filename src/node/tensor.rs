//! Local tensors for `push` and `pull`, and the walk over their contiguous runs.

use std::fmt;

use super::{Destination, Source};
use crate::error::{Error, Result};
use crate::memory::{Span, SpanMut};
use crate::registry::{DType, Element, Entry, MAX_DIMENSIONS, size_of_shape};
use crate::transport::Target;

#[derive(Clone, Copy)]
pub(super) struct Memory<'a> {
    pub span: Span<'a>,
    pub writable: Option<SpanMut<'a>>,
    pub entry: Option<&'a Entry>,
}

impl Memory<'_> {
    pub fn is_on_gpu(&self) -> bool {
        self.entry.is_some_and(|entry| entry.extent.gpu().is_some())
    }
}

/// Local memory with a type and a layout, to [`push`](crate::Peer::push) or [`pull`](crate::Peer::pull) by name.
///
/// With no shape given, a whole segment has its own, and anything else fits any segment with as many elements.
/// Mistakes are reported by the call that uses it.
#[must_use]
pub struct Tensor<'a> {
    pub(super) memory: Result<Memory<'a>>,
    pub(super) dtype: DType,
    pub(super) shape: Option<Vec<usize>>,
    pub(super) strides: Option<(usize, Vec<isize>)>,
    pub(super) start: Option<Vec<usize>>,
}

impl<'a> Tensor<'a> {
    /// A tensor to push.
    pub fn new<T: Element>(source: impl Source<'a, T>) -> Self {
        Self::of(
            source.readable().map(|local| Memory { span: local.span, writable: None, entry: local.entry }),
            T::DTYPE,
        )
    }

    /// A tensor to pull into.
    pub fn new_mut<T: Element>(destination: impl Destination<'a, T>) -> Self {
        let local = destination.writable();
        Self::of(local.map(|to| Memory { span: to.span.as_span(), writable: Some(to.span), entry: to.entry }), T::DTYPE)
    }

    /// A tensor to push, whose type is known at run time.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Self::new(bytes).dtype(dtype).shape(shape)
    }

    fn of(memory: Result<Memory<'a>>, dtype: DType) -> Self {
        let dtype = memory.as_ref().ok().and_then(|memory| memory.entry).map_or(dtype, |entry| entry.meta.dtype);
        Self { memory, dtype, shape: None, strides: None, start: None }
    }

    /// Takes the bytes as elements of another type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The extents, outermost first.
    pub fn shape(self, shape: &[usize]) -> Self {
        Self { shape: Some(shape.into()), ..self }
    }

    /// Where the elements lie, if not row by row: the index of the first, and the step in elements along each
    /// dimension.
    pub fn strides(self, first: usize, strides: &[isize]) -> Self {
        Self { strides: Some((first, strides.into())), ..self }
    }

    /// Makes it a block of a larger segment, which starts at this index in each dimension.
    pub fn at(self, start: &[usize]) -> Self {
        Self { start: Some(start.into()), ..self }
    }

    /// Checks this against `target`, and returns its memory with the local and the remote walk.
    pub(super) fn plan(self, target: &Target) -> Result<(Memory<'a>, Walk, Walk)> {
        let memory = self.memory?;
        let meta = &target.meta;
        let size = self.dtype.size();
        if !self.dtype.pairs_with(meta.dtype) {
            return Err(meta.dtype.mismatch(self.dtype, &target.name));
        }
        let bytes = memory.span.len();
        let own = memory.entry.map(|entry| &entry.meta).filter(|own| own.bytes == bytes && own.dtype == self.dtype);
        let flat = [bytes / size];
        let shape: &[usize] = match (&self.shape, own) {
            (Some(shape), _) => shape,
            (None, Some(own)) => &own.shape,
            (None, None) if self.start.is_none() && bytes == meta.bytes => &meta.shape,
            (None, None) => &flat,
        };
        let fits = self.start.as_ref().map_or(shape == meta.shape, |start| {
            let inside = |((&extent, &at), &whole): ((&usize, &usize), &usize)| at <= whole && extent <= whole - at;
            start.len() == shape.len()
                && shape.len() == meta.shape.len()
                && shape.iter().zip(start).zip(&meta.shape).all(inside)
        });
        if !fits {
            let actual = meta.shape.clone();
            let requested = shape.iter().copied().take(MAX_DIMENSIONS + 1).collect();
            return Err(Error::ShapeMismatch {
                name: target.name.to_string(),
                actual,
                requested,
                start: self.start.unwrap_or_default(),
            });
        }
        let total = size_of_shape(shape, self.dtype).expect("it is no larger than the segment");
        let local = match &self.strides {
            None => (total == bytes).then(|| Walk::whole(total)),
            Some((first, strides)) => Walk::strided(shape, strides, *first, size, bytes),
        };
        let local = local.ok_or_else(|| {
            let strides =
                self.strides.as_ref().map(|(first, steps)| format!(" and strides {steps:?} from element {first}"));
            let name = &target.name;
            let strides = strides.unwrap_or_default();
            Error::InvalidArgument(format!(
                "the {bytes} bytes given for {name:?} are not {} of shape {shape:?}{strides}",
                self.dtype
            ))
        })?;
        let remote = self
            .start
            .as_ref()
            .map_or_else(|| Walk::whole(total), |start| Walk::block(shape, start, &meta.shape, size));
        Ok((memory, local, remote))
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor").field("dtype", &self.dtype).field("shape", &self.shape).finish_non_exhaustive()
    }
}

/// The contiguous runs of a tensor, in row order, as byte offsets.
#[derive(Clone)]
pub(super) struct Walk {
    /// The length of every run. Of two walks over one shape, the shorter divides the longer.
    pub run: usize,
    pub left: usize,
    /// The dimensions outside a run, innermost first: index, extent and step.
    outer: Vec<(usize, usize, isize)>,
    run_start: usize,
    taken: usize,
}

impl Walk {
    fn whole(bytes: usize) -> Self {
        Self { run: bytes, left: bytes, outer: Vec::new(), run_start: 0, taken: 0 }
    }

    fn block(shape: &[usize], start: &[usize], whole: &[usize], size: usize) -> Self {
        let mut strides = vec![1; whole.len()];
        for dimension in (1..whole.len()).rev() {
            strides[dimension - 1] = strides[dimension] * whole[dimension] as isize;
        }
        let first =
            start.iter().zip(&strides).fold(0usize, |first, (&at, &step)| first.saturating_add(at * step as usize));
        Self::strided(shape, &strides, first, size, usize::MAX).expect("the block lies in its segment")
    }

    /// Gives `None` unless every element lies within `bytes`.
    pub fn strided(shape: &[usize], strides: &[isize], first: usize, size: usize, bytes: usize) -> Option<Self> {
        if shape.len() != strides.len() || shape.contains(&0) {
            return (shape.len() == strides.len()).then(|| Self::whole(0));
        }
        let run_start = first.checked_mul(size)?;
        let mut walk = Self { run: size, left: size, outer: Vec::new(), run_start, taken: 0 };
        let (mut lowest, mut highest) = (run_start, run_start);
        for (&extent, &stride) in shape.iter().zip(strides).rev().filter(|(extent, _)| **extent > 1) {
            let step = stride.checked_mul(size as isize)?;
            let reach = step.checked_mul(extent as isize - 1)?;
            lowest = lowest.checked_add_signed(reach.min(0))?;
            highest = highest.checked_add_signed(reach.max(0))?;
            walk.left *= extent;
            if walk.outer.is_empty() && step == walk.run as isize {
                walk.run *= extent;
            } else {
                walk.outer.push((0, extent, step));
            }
        }
        (highest.checked_add(size)? <= bytes).then_some(walk)
    }

    pub fn rest_of_run(&self) -> usize {
        self.run - self.taken
    }

    /// The offset and length of the next piece, which has at most `most` bytes and lies in one run.
    #[inline]
    pub fn take(&mut self, most: usize) -> (usize, usize) {
        let piece = (self.run_start + self.taken, most.min(self.run - self.taken));
        self.taken += piece.1;
        self.left -= piece.1;
        if self.taken == self.run {
            self.taken = 0;
            for (index, extent, step) in &mut self.outer {
                *index += 1;
                if *index < *extent {
                    self.run_start = self.run_start.wrapping_add_signed(*step);
                    break;
                }
                self.run_start = self.run_start.wrapping_add_signed(-(*step * (*extent as isize - 1)));
                *index = 0;
            }
        }
        piece
    }

    /// Calls `each` with the offset, the place within these `bytes`, and the length of the pieces that make them up.
    #[inline]
    pub fn take_all(&mut self, bytes: usize, mut each: impl FnMut(usize, usize, usize)) {
        let mut done = 0;
        while done < bytes {
            let (offset, len) = self.take(bytes - done);
            each(offset, done, len);
            done += len;
        }
    }
}
