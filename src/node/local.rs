//! The local side of an operation: a part of a segment, or the caller's own memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use crate::error::{Error, Result};
use crate::memory::cuda::{Gpu, caller};
use crate::memory::on_gpu::copy_now;
use crate::memory::{Span, SpanMut};
use crate::registry::{Element, Entry, Registry};

/// A range of elements that has not been checked yet.
#[derive(Debug, Clone, Copy)]
pub(super) struct Range {
    pub start: usize,
    pub end: usize,
    /// The length of the slice that it was cut from, if it does not lie inside that. Otherwise there is no limit.
    pub limit: usize,
}

impl Range {
    #[inline]
    pub fn new(bounds: impl RangeBounds<usize>, len: usize) -> Self {
        let start = match bounds.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bounds.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        Self::of(start, end)
    }

    #[inline(always)]
    pub fn of(start: usize, end: usize) -> Self {
        Self { start, end, limit: usize::MAX }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end.saturating_sub(self.start)
    }

    /// A part of this range, of a segment of `bytes`. If either is out of bounds, so is the result.
    #[inline]
    pub fn slice<T>(self, bounds: impl RangeBounds<usize>, bytes: usize) -> Self {
        let part = Self::new(bounds, self.len());
        if self.within::<T>(bytes).is_none() {
            self
        } else if part.start <= part.end && part.end <= self.len() {
            Self::of(self.start + part.start, self.start + part.end)
        } else {
            Self { limit: self.len(), ..part }
        }
    }

    /// The offset and the length in bytes, if the range lies within `bytes`.
    #[inline(always)]
    pub fn in_bytes<T>(self, name: &std::sync::Arc<str>, bytes: usize) -> Result<(usize, usize)> {
        self.within::<T>(bytes).ok_or_else(|| self.out_of_bounds(name, bytes / size_of::<T>()))
    }

    #[inline(always)]
    pub fn within<T>(self, bytes: usize) -> Option<(usize, usize)> {
        let is_inside = self.start <= self.end && self.end <= self.limit.min(bytes / size_of::<T>());
        is_inside.then(|| (self.start * size_of::<T>(), (self.end - self.start) * size_of::<T>()))
    }

    #[cold]
    fn out_of_bounds(self, name: &str, len: usize) -> Error {
        Error::OutOfBounds { name: name.into(), start: self.start, end: self.end, len: len.min(self.limit) }
    }
}

/// A part of a [`Segment`](crate::Segment). Its bounds are checked when it is used.
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    pub(super) entry: &'a Entry,
    pub(super) range: Range,
    pub(super) element: PhantomData<T>,
}

impl<'a, T: Element> Slice<'a, T> {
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
        Self { range: self.range.slice::<T>(range, self.entry.extent.len()), ..*self }
    }

    #[cfg(feature = "ffi")]
    pub(crate) fn of(entry: &'a Entry, range: impl RangeBounds<usize>) -> Self {
        Self { entry, range: Range::new(range, entry.extent.len() / size_of::<T>()), element: PhantomData }
    }

    /// Where it starts, if its range is in bounds.
    pub(crate) fn address(&self) -> usize {
        self.entry.extent.address().wrapping_add(self.range.start.wrapping_mul(size_of::<T>()))
    }

    /// The same part as bytes, if it is in bounds.
    pub(crate) fn bytes(&self) -> Option<Slice<'a, u8>> {
        let (start, len) = self.range.within::<T>(self.entry.extent.len())?;
        Some(Slice { entry: self.entry, range: Range::of(start, start + len), element: PhantomData })
    }

    /// As [`bytes`](Self::bytes), if it is in the host's memory.
    pub(crate) fn host_bytes(&self) -> Option<Slice<'a, u8>> {
        self.bytes().filter(|_| self.gpu().is_none())
    }

    pub(crate) fn gpu(&self) -> Option<&'static Gpu> {
        self.entry.extent.gpu()
    }

    /// Its bytes, unless they are a GPU's.
    #[inline]
    pub(crate) fn host_span(&self) -> Result<Option<Span<'a>>> {
        self.entry.epoch.check()?;
        Ok(Some(self.span()?).filter(|_| self.entry.extent.gpu().is_none()))
    }

    #[inline]
    pub(crate) fn host_span_mut(&self) -> Result<Option<SpanMut<'a>>> {
        let local = sealed::Destination::writable(*self)?;
        Ok(Some(local.span).filter(|_| local.gpu().is_none()))
    }

    /// How peers find it, if it is host memory that is still published in `registry`.
    pub(super) fn whereabouts(&self, registry: &Registry) -> Option<Whereabouts<'a>> {
        let Slice { entry, range, .. } = self.host_bytes()?;
        let is_published = registry.is_home_of(entry) && !entry.is_released();
        let is_mappable = entry.extent.region.mapping.is_some();
        is_published.then_some(Whereabouts { name: &entry.name, id: entry.id, offset: range.start, is_mappable })
    }

    /// Copies `source` into this part, from its element `offset` on.
    #[inline(always)]
    pub fn copy_from<'s>(&self, offset: usize, source: impl Source<'s, T>) -> Result<()> {
        let from = source.readable()?;
        let (start, len) = self.inner(offset, from.span.len())?;
        let whole = sealed::Destination::writable(*self)?;
        copy(Local { span: whole.span.part(start, len), ..whole }, from)
    }

    /// Fills `destination` from this part's element `offset` on.
    #[inline(always)]
    pub fn copy_to<'d>(&self, offset: usize, destination: impl Destination<'d, T>) -> Result<()> {
        let into = destination.writable()?;
        let (start, len) = self.inner(offset, into.span.len())?;
        copy(into, Local { span: self.span()?.part(start, len), entry: Some(self.entry) })
    }

    /// Where `bytes` from element `offset` lie within this part.
    #[inline(always)]
    fn inner(&self, offset: usize, bytes: usize) -> Result<(usize, usize)> {
        self.entry.epoch.check()?;
        let range = Range::of(offset, offset.saturating_add(bytes / size_of::<T>()));
        range.in_bytes::<T>(&self.entry.name, self.span()?.len())
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Result<Span<'a>> {
        let (start, len) = self.range.in_bytes::<T>(&self.entry.name, self.entry.extent.len())?;
        Ok(self.entry.extent.span().part(start, len))
    }
}

/// Where a [`Slice`] lies in its pool.
#[derive(Clone, Copy)]
pub(crate) struct Whereabouts<'a> {
    pub name: &'a str,
    pub id: u64,
    /// In bytes.
    pub offset: usize,
    pub is_mappable: bool,
}

/// The two are of one length.
#[inline(always)]
pub(super) fn copy(into: Local<'_, SpanMut<'_>>, from: Local<'_, Span<'_>>) -> Result<()> {
    if into.gpu().is_some() || from.gpu().is_some() {
        return copy_with_gpu(into, from);
    }
    into.span.copy_from(from.span);
    Ok(())
}

#[cold]
fn copy_with_gpu(into: Local<'_, SpanMut<'_>>, from: Local<'_, Span<'_>>) -> Result<()> {
    if from.span.len() == 0 {
        return Ok(());
    }
    for entry in into.entry.into_iter().chain(from.entry) {
        let is_aborted =
            || entry.is_aborted.as_ref().is_some_and(|flag| flag.load(std::sync::atomic::Ordering::Relaxed));
        let check = || if is_aborted() { Err(Error::Aborted) } else { Ok(()) };
        entry.extent.gpu().map_or(Ok(()), |gpu| caller::wait(gpu, entry.timeout, check))?;
    }
    copy_now((into.span, into.gpu()), (from.span, from.gpu()))
}

impl<S> Local<'_, S> {
    /// If it has one, the CPU must not touch the span.
    #[inline(always)]
    pub(crate) fn gpu(&self) -> Option<&'static Gpu> {
        self.entry?.extent.gpu()
    }
}

impl<T> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}[{}..{}]", self.entry.name, self.range.start, self.range.end)
    }
}

/// The caller's memory by address, for bindings whose arrays other threads may be using. It acts as a plain slice.
#[derive(Debug, Clone, Copy)]
pub struct RawSlice<'a, T> {
    span: Span<'a>,
    writable: Option<SpanMut<'a>>,
    element: PhantomData<T>,
}

impl<'a, T> RawSlice<'a, T> {
    #[inline]
    pub(crate) fn of(span: Span<'a>) -> Self {
        Self { span, writable: None, element: PhantomData }
    }
}

#[allow(unsafe_code)]
impl<T: Element> RawSlice<'_, T> {
    /// Memory to copy from.
    ///
    /// # Safety
    /// `len` elements at `address` must stay readable while this value, or anything made from it, is used.
    pub unsafe fn new(address: *const T, len: usize) -> Self {
        // SAFETY: the caller vouches for the memory.
        let span = if len == 0 { Span::EMPTY } else { unsafe { Span::from_raw(address.cast(), len * size_of::<T>()) } };
        Self { span, writable: None, element: PhantomData }
    }

    /// Memory to copy from or to.
    ///
    /// # Safety
    /// As for [`new`](Self::new), and the memory must be writable too.
    pub unsafe fn new_mut(address: *mut T, len: usize) -> Self {
        // SAFETY: the caller vouches for the memory, and an element takes any bytes.
        unsafe {
            let span = Self::new(address, len).span;
            Self { span, writable: Some(SpanMut::from_raw(span.ptr().cast_mut(), span.len())), element: PhantomData }
        }
    }
}

/// What can be copied from: a slice, array or vector by reference, a [`Segment`](crate::Segment), a [`Slice`] or a
/// [`RawSlice`].
///
/// A segment is used where it is, and may be reused once the operation's [`Ticket`](crate::Ticket) is done. The
/// others may be reused when the call returns.
pub trait Source<'a, T: Element>: sealed::Source<'a, T> {}

/// What can be copied to: the same kinds as for a [`Source`], with mutable references to plain memory.
pub trait Destination<'a, T: Element>: sealed::Destination<'a, T> {}

pub(super) mod sealed {
    use super::{Entry, Result, Span, SpanMut};

    #[derive(Clone, Copy)]
    pub struct Local<'a, S> {
        pub(crate) span: S,
        pub(crate) entry: Option<&'a Entry>,
    }

    pub trait Source<'a, T>: Copy + Send + Sync {
        fn readable(self) -> Result<Local<'a, Span<'a>>>;

        /// As `readable`. An error on the way would keep the span in memory, and hide a constant length.
        #[inline(always)]
        fn readable_now(self) -> Option<Local<'a, Span<'a>>> {
            self.readable().ok()
        }

        #[inline(always)]
        fn rebuilt(self) -> Self {
            self
        }
    }

    pub trait Destination<'a, T>: Send {
        fn writable(self) -> Result<Local<'a, SpanMut<'a>>>;
    }
}

use sealed::Local;

macro_rules! implement {
    ($kind:ident $method:ident $span:ident; $([$($generics:tt)*] $type:ty => |$this:ident| $body:expr;)*) => {$(
        impl<'a, T: Element, $($generics)*> $kind<'a, T> for $type {}
        impl<'a, T: Element, $($generics)*> sealed::$kind<'a, T> for $type {
            #[inline(always)]
            fn $method(self) -> Result<Local<'a, $span<'a>>> {
                let $this = self;
                $body
            }
        }
    )*};
}

implement! { Source readable Span;
    [] &'a [T] => |slice| Ok(Local { span: Span::new(bytemuck::cast_slice(slice)), entry: None });
    [const N: usize] &'a [T; N] => |array| array.as_slice().readable();
    [] &'a Vec<T> => |vector| vector.as_slice().readable();
    [] RawSlice<'a, T> => |raw| Ok(Local { span: raw.span, entry: None });
}

impl<'a, T: Element> Source<'a, T> for Slice<'a, T> {}
impl<'a, T: Element> sealed::Source<'a, T> for Slice<'a, T> {
    #[inline(always)]
    fn readable(self) -> Result<Local<'a, Span<'a>>> {
        Ok(Local { span: self.span()?, entry: Some(self.entry) })
    }

    #[inline(always)]
    fn readable_now(self) -> Option<Local<'a, Span<'a>>> {
        let Range { start, end, limit } = self.range;
        let span = self.entry.extent.span().elements::<T>(start, end).filter(|_| end <= limit)?;
        Some(Local { span, entry: Some(self.entry) })
    }

    #[inline(always)]
    fn rebuilt(self) -> Self {
        let Self { entry, range: Range { start, end, limit }, element } = self;
        Self { entry, range: Range { start, end, limit }, element }
    }
}

implement! { Destination writable SpanMut;
    [] &'a mut [T] => |slice| Ok(Local { span: SpanMut::new(bytemuck::cast_slice_mut(slice)), entry: None });
    [const N: usize] &'a mut [T; N] => |array| array.as_mut_slice().writable();
    [] &'a mut Vec<T> => |vector| vector.as_mut_slice().writable();
    [] RawSlice<'a, T> => |raw| {
        let span = raw.writable.ok_or_else(|| Error::InvalidArgument("the destination is not writable".into()))?;
        Ok(Local { span, entry: None })
    };
    [] Slice<'a, T> => |slice| {
        // A forked child shares allocated memory with its parent.
        slice.entry.epoch.check()?;
        let (start, len) = slice.range.in_bytes::<T>(&slice.entry.name, slice.entry.extent.len())?;
        Ok(Local { span: slice.entry.writable()?.part(start, len), entry: Some(slice.entry) })
    };
}
