//! Which kernel a copy takes. The bytes on either side may be changing, so all of them are [`opaque`].

use std::sync::LazyLock;

use super::opaque;

/// From this size a copy would push the destination out of the cache before anyone read it, so it goes around.
pub(super) const STREAM_FROM: usize = 12 << 20;

pub(super) static BEST: LazyLock<Kernel> = LazyLock::new(|| Kernel::available().last().unwrap_or(Kernel::Portable));

/// Copies as `memmove` does. A later release store is ordered after it.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm touches only the `len` bytes that the caller vouches for.
    unsafe {
        match len {
            8 => opaque::copy_8(from, to),
            4 => opaque::copy_4(from, to),
            _ => copy_any(from, to, len),
        }
    }
}

#[inline(never)]
unsafe fn copy_any(from: *const u8, to: *mut u8, len: usize) {
    let streams = len >= STREAM_FROM && from.addr().abs_diff(to.addr()) >= len;
    // SAFETY: the caller vouches for the ranges, `BEST` is available, and it runs only where they don't overlap.
    unsafe { if streams { *BEST } else { Kernel::Portable }.run(from, to, len) }
}

/// A way to copy a large block. Public for the benchmarks alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// The C library's `memmove`.
    Portable,
    /// Non-temporal 32-byte stores.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// Non-temporal 64-byte stores.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Kernel {
    /// The kernels that this CPU runs, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx2").then_some(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512f").then_some(Self::Avx512),
        ]
        .into_iter()
        .flatten()
    }

    /// Copies `from` to `to`. Panics if their lengths differ or the CPU lacks this kernel.
    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        assert!(from.len() == to.len() && Self::available().any(|kernel| kernel == self));
        // SAFETY: the slices are valid, equally long and disjoint, and the kernel is available.
        unsafe { self.run(from.as_ptr(), to.as_mut_ptr(), from.len()) }
    }

    /// # Safety
    /// As for [`copy`]. The kernel must be available, and only `Portable` takes ranges that overlap.
    #[inline]
    unsafe fn run(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promises are the same, and the fence follows.
        unsafe { self.run_unfenced(from, to, len) };
        if self != Self::Portable {
            opaque::fence_streams();
        }
    }

    /// # Safety
    /// As for [`run`](Self::run). This thread must call [`opaque::fence_streams`] before the bytes are used in any
    /// way but through a span, or another thread is told of them.
    #[inline]
    pub(super) unsafe fn run_unfenced(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promises are those of each kernel.
        unsafe {
            match self {
                Self::Portable => opaque::memmove(from, to, len),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => opaque::stream_avx2(from, to, len),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => opaque::stream_avx512(from, to, len),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::SpanMut;

    #[test]
    fn every_kernel_copies_exactly_its_range_at_every_alignment() {
        let source: Vec<u8> = (0..2000u32).map(|i| (i % 251) as u8 + 1).collect();
        for kernel in Kernel::available() {
            for start in 0..65 {
                for len in [0, 1, 63, 64, 129, 255, 256, 257, 320, 1025] {
                    let mut target = vec![0; 1200];
                    kernel.copy(&source[3..3 + len], &mut target[start..start + len]);
                    assert_eq!(target[start..start + len], source[3..3 + len], "{kernel:?}");
                    assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len, "{kernel:?}");
                }
            }
        }
    }

    #[test]
    fn a_large_copy_may_overlap_its_source() {
        let mut bytes: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(STREAM_FROM / 251 + 10);
        let expected = bytes[..STREAM_FROM].to_vec();
        let whole = SpanMut::new(&mut bytes);
        whole.after(1000).copy_from(whole.as_span().part(0, STREAM_FROM));
        assert!(bytes[1000..1000 + STREAM_FROM] == expected);
    }
}
