//! Borrowed bytes that someone else may be changing, so that no reference to them is ever formed.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;

use super::copy::copy;

/// Bytes that stay mapped and readable for `'a`. Those of a GPU's extent are so only for that GPU and for NICs.
#[derive(Debug, Clone, Copy)]
pub struct Span<'a> {
    ptr: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

/// Bytes that stay mapped and writable for `'a`, and that take any value.
#[derive(Debug, Clone, Copy)]
pub struct SpanMut<'a>(Span<'a>);

// SAFETY: a span promises only that its bytes are mapped, which holds in every thread.
unsafe impl Send for Span<'_> {}
// SAFETY: as for `Send`; every access is a copy that tolerates races.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    pub(crate) const EMPTY: Span<'static> = Span { ptr: std::ptr::dangling(), len: 0, life: PhantomData };

    /// # Safety
    /// `len` bytes at `ptr` must stay readable for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw(ptr: *const u8, len: usize) -> Self {
        Self { ptr, len, life: PhantomData }
    }

    #[inline]
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { ptr: bytes.as_ptr(), len: bytes.len(), life: PhantomData }
    }

    #[inline]
    pub(crate) fn ptr(self) -> *const u8 {
        self.ptr
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes from `start`, if they lie inside.
    #[inline]
    pub(crate) fn get(self, start: usize, len: usize) -> Option<Self> {
        (start <= self.len && len <= self.len - start).then(|| Self { ptr: self.ptr.wrapping_add(start), len, ..self })
    }

    /// Elements `start..end`, if they lie inside.
    #[inline(always)]
    pub(crate) fn elements<T>(self, start: usize, end: usize) -> Option<Self> {
        let size = size_of::<T>();
        (start <= end && end <= self.len / size).then(|| Self {
            ptr: self.ptr.wrapping_add(start * size),
            len: (end - start) * size,
            ..self
        })
    }

    /// As [`get`](Self::get), for a range that the caller has already checked.
    #[inline]
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        self.get(start, len).expect("the range was checked")
    }

    #[inline]
    pub(crate) fn after(self, start: usize) -> Self {
        self.part(start, self.len.wrapping_sub(start))
    }

    /// Hints that the `len` bytes from `start` are about to be copied. Past the first few lines the CPU follows a copy
    /// by itself.
    #[inline]
    pub(crate) fn prefetch(self, start: usize, len: usize) {
        const LINE: usize = 64;
        let first = self.ptr.wrapping_add(start);
        let before = first.addr() % LINE;
        for offset in (0..before + len.min(8 * LINE)).step_by(LINE) {
            let _line = first.wrapping_sub(before).wrapping_add(offset);
            // SAFETY: a prefetch never faults and changes nothing, and every x86-64 CPU has it.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
            }
        }
    }

    #[inline]
    pub(crate) fn append_to(self, buffer: &mut Vec<u8>) {
        buffer.reserve(self.len);
        // SAFETY: the reserve made room for `len` more bytes, and the copy fills them before they are counted.
        unsafe {
            copy(self.ptr, buffer.as_mut_ptr().add(buffer.len()), self.len);
            buffer.set_len(buffer.len() + self.len);
        }
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// `len` bytes at `ptr` must stay writable for `'a`, and any value must be valid in them.
    #[inline]
    pub(crate) unsafe fn from_raw(ptr: *mut u8, len: usize) -> Self {
        Self(Span { ptr, len, life: PhantomData })
    }

    #[inline]
    pub(crate) fn new(bytes: &'a mut [u8]) -> Self {
        Self(Span { ptr: bytes.as_mut_ptr(), len: bytes.len(), life: PhantomData })
    }

    #[inline]
    pub(crate) fn ptr(self) -> *mut u8 {
        self.0.ptr.cast_mut()
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.0.len
    }

    #[inline]
    pub(crate) fn as_span(self) -> Span<'a> {
        self.0
    }

    #[inline]
    pub(crate) fn get(self, start: usize, len: usize) -> Option<Self> {
        self.0.get(start, len).map(Self)
    }

    #[inline]
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        Self(self.0.part(start, len))
    }

    #[inline]
    pub(crate) fn after(self, start: usize) -> Self {
        Self(self.0.after(start))
    }

    /// Copies `source`, which may overlap this span, to its start.
    #[inline(always)]
    pub(crate) fn copy_from(self, source: Span<'_>) {
        assert!(source.len <= self.0.len);
        // SAFETY: both spans are valid for `source.len` bytes.
        unsafe { copy(source.ptr, self.ptr(), source.len) }
    }

    pub(crate) fn zero(self) {
        // SAFETY: the span is writable.
        unsafe { self.ptr().write_bytes(0, self.0.len) }
    }

    /// The word at byte `offset`, if it lies inside and is aligned.
    #[inline]
    pub(crate) fn word(self, offset: usize) -> Option<&'a AtomicU64> {
        let ptr = self.get(offset, 8)?.ptr().cast::<u64>();
        // SAFETY: the word is aligned and writable for `'a`, and an atomic allows others to change it.
        ptr.is_aligned().then(|| unsafe { AtomicU64::from_ptr(ptr) })
    }
}
