//! Many small copies that all take the same kind of store.

use std::marker::PhantomData;

use super::copy::{BEST, Kernel, STREAM_FROM};
use super::{Span, SpanMut, opaque};

/// Ordinary stores, or streaming ones, which go around the cache.
///
/// Streaming stores need a fence before anyone is told of them, which would cost more than a small block's copy. So
/// they exist only inside a [`scope`](Self::scope), which ends with one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stores<'a> {
    kernel: Kernel,
    scope: PhantomData<&'a ()>,
}

impl Stores<'_> {
    pub const ORDINARY: Stores<'static> = Stores { kernel: Kernel::Portable, scope: PhantomData };

    /// The stores stream if that is asked for and the CPU can.
    #[inline]
    pub fn scope<R>(streams: bool, body: impl FnOnce(Stores<'_>) -> R) -> R {
        struct Fence(bool);
        impl Drop for Fence {
            #[inline]
            fn drop(&mut self) {
                if self.0 {
                    opaque::fence_streams();
                }
            }
        }
        let _fence = Fence(streams);
        body(if streams { Stores { kernel: *BEST, scope: PhantomData } } else { Self::ORDINARY })
    }

    /// Whether a transfer of `len` bytes would leave the cache before anyone read it.
    pub fn should_stream(len: usize) -> bool {
        len >= STREAM_FROM
    }

    #[inline]
    pub fn are_streaming(self) -> bool {
        self.kernel != Kernel::Portable
    }

    /// Hints that the `len` bytes from `start` of `to` are about to be stored. Only whole lines stream.
    #[inline]
    pub fn prefetch(self, to: SpanMut<'_>, start: usize, len: usize) {
        if self.are_streaming() {
            to.as_span().prefetch(start, 0);
            to.as_span().prefetch(start + len, 0);
        } else {
            to.as_span().prefetch(start, len);
        }
    }

    /// Copies `from`, which may overlap `to`, to the start of `to`.
    #[inline]
    pub fn copy(self, from: Span<'_>, to: SpanMut<'_>) {
        if !self.are_streaming() || from.ptr().addr().abs_diff(to.ptr().addr()) < from.len() {
            return to.copy_from(from);
        }
        assert!(from.len() <= to.len());
        // SAFETY: both spans are valid for this length and do not overlap, the kernel is `BEST`, and its scope fences.
        unsafe { self.kernel.run_unfenced(from.ptr(), to.ptr(), from.len()) }
    }
}
