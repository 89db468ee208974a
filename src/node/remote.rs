//! A peer's segment.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::local::Range;
use crate::config::{Device, GpuRoute};
use crate::error::{Error, Result};
use crate::memory::{Extent, Span};
use crate::registry::{DType, Element};
use crate::transport::Target;

/// The methods that describe a segment, which are the same at both ends.
macro_rules! descriptors {
    ($field:ident) => {
        /// Its name in its pool.
        pub fn name(&self) -> &str {
            &self.$field.name
        }

        /// The number of elements of `T`.
        #[inline]
        pub fn len(&self) -> usize {
            self.$field.meta.bytes / size_of::<T>()
        }

        /// Whether it has no elements. It still has its counters.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The type that it was published with, which is `T`'s unless that is [`Byte`](crate::Byte).
        pub fn dtype(&self) -> DType {
            self.$field.meta.dtype
        }

        /// Its extents, in elements of its [`dtype`](Self::dtype).
        pub fn shape(&self) -> &[usize] {
            &self.$field.meta.shape
        }

        /// The number of its notification counters.
        pub fn counters(&self) -> u32 {
            self.$field.meta.counters
        }

        /// Whether peers may not write it.
        pub fn is_read_only(&self) -> bool {
            self.$field.meta.read_only
        }
    };
}
pub(super) use descriptors;

/// A segment of a [`Peer`](crate::Peer), as the target of a [`Queue`](crate::Queue) to that peer.
///
/// Once its owner has released it, operations on it fail with [`Error::Released`].
#[derive(Clone)]
pub struct RemoteSegment<T> {
    pub(super) target: Arc<Target>,
    element: PhantomData<T>,
}

impl<T: Element> RemoteSegment<T> {
    pub(super) fn new(target: Arc<Target>) -> Result<Self> {
        target.meta.dtype.check(T::DTYPE, &target.name).map(|()| Self { target, element: PhantomData })
    }

    descriptors!(target);

    /// How bytes reach it, if it is on a GPU.
    pub fn route(&self) -> Option<GpuRoute> {
        // An empty one has no memory to map or register.
        self.target.route().or((self.target.meta.device != Device::Cpu).then_some(GpuRoute::Staged))
    }

    /// The same segment as [`Byte`](crate::Byte)s, or from those as the type that it holds.
    pub fn cast<U: Element>(&self) -> Result<RemoteSegment<U>> {
        RemoteSegment::new(self.target.clone())
    }

    /// Its bytes, if they are mapped here. They stay readable, but mean nothing once it is released or its owner lost.
    pub(crate) fn mapped(&self) -> Option<Span<'_>> {
        self.target.mapping.as_ref().map(Extent::span)
    }

    pub(crate) fn bytes(&self, range: std::ops::Range<usize>) -> RemoteSlice<'_, u8> {
        RemoteSlice::new(&self.target, Range::of(range.start, range.end))
    }

    /// A part of it, as the destination of a write or the source of a read.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> RemoteSlice<'_, T> {
        RemoteSlice::new(&self.target, Range::new(range, self.len()))
    }
}

impl<T> fmt::Debug for RemoteSegment<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteSegment({:?}, {})", self.target.name, self.target.meta)
    }
}

/// A part of a [`RemoteSegment`]. Its bounds are checked when it is used.
#[derive(Clone, Copy)]
pub struct RemoteSlice<'a, T> {
    pub(super) target: &'a Target,
    pub(super) range: Range,
    element: PhantomData<T>,
}

impl<'a, T> RemoteSlice<'a, T> {
    #[inline(always)]
    pub(super) fn new(target: &'a Target, range: Range) -> Self {
        Self { target, range, element: PhantomData }
    }

    /// The offset in bytes, if this lies in bounds and is as long as the `bytes` at the other side of a copy.
    #[inline(always)]
    pub(super) fn offset(&self, bytes: usize, is_destination: bool) -> Result<usize> {
        let (offset, len) = self.range.in_bytes::<T>(&self.target.name, self.target.meta.bytes)?;
        if len == bytes {
            return Ok(offset);
        }
        let (from, to) = if is_destination { (bytes, len) } else { (len, bytes) };
        Err(length_mismatch(self.target, from / size_of::<T>(), to / size_of::<T>()))
    }
}

impl<T: Element> RemoteSlice<'_, T> {
    /// The number of elements in its range.
    #[inline]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether its range is empty.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A part of this part, counted from its start.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self::new(self.target, self.range.slice::<T>(range, self.target.meta.bytes))
    }
}

#[cold]
fn length_mismatch(target: &Target, from: usize, to: usize) -> Error {
    Error::LengthMismatch { name: target.name.to_string(), from, to }
}

impl<'a, T: Element> From<&'a RemoteSegment<T>> for RemoteSlice<'a, T> {
    #[inline]
    fn from(segment: &'a RemoteSegment<T>) -> Self {
        segment.slice(..)
    }
}

impl<T> fmt::Debug for RemoteSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}[{}..{}]", self.target.name, self.range.start, self.range.end)
    }
}
