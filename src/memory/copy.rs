//! Which kernel a copy takes. The bytes on either side may be changing, so all of them are [`opaque`].

use std::sync::LazyLock;
use std::time::Instant;

use super::{Span, SpanMut, opaque};

/// From this size a copy would push the destination out of the cache before anyone read it, so it goes around.
const STREAM_FROM: usize = 12 << 20;

static BEST: LazyLock<Kernel> = LazyLock::new(|| Kernel::available().last().unwrap_or(Kernel::Portable));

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

/// Copies large messages to memory that another core reads next, by whichever kind of store has been faster of late.
///
/// Ordinary stores win where the two cores share a cache. Where they do not, as across sockets or chiplets, each line
/// must first be taken back from the reader, and streaming stores are twice as fast. A guest cannot ask which it is.
#[derive(Debug, Default)]
pub(crate) struct Handover {
    /// Seconds per byte, for ordinary and for streaming stores.
    cost: [f32; 2],
    streams: bool,
    copies: u32,
}

impl Handover {
    /// Below this size, reading the clock would cost more than the choice could save.
    const FROM: usize = 64 << 10;
    const TRY_OTHER_EVERY: u32 = 32;

    #[inline]
    pub fn copy(&mut self, from: Span<'_>, to: SpanMut<'_>) {
        let is_apart = from.ptr().addr().abs_diff(to.ptr().addr()) >= from.len();
        if !((Self::FROM..STREAM_FROM).contains(&from.len()) && from.len() <= to.len() && is_apart) {
            return to.copy_from(from);
        }
        self.copies = self.copies.wrapping_add(1);
        let (streams, start) = (self.streams ^ self.copies.is_multiple_of(Self::TRY_OTHER_EVERY), Instant::now());
        // SAFETY: both spans are valid for this length and do not overlap, and `BEST` is available.
        unsafe { if streams { *BEST } else { Kernel::Portable }.run(from.ptr(), to.ptr(), from.len()) };
        let (seen, cost) = (start.elapsed().as_secs_f32() / from.len() as f32, &mut self.cost[usize::from(streams)]);
        // A page fault or a preemption makes one copy slow, and nothing makes one fast, so the cost rises slowly.
        *cost = if *cost == 0.0 { seen } else { seen.min(*cost * 1.25) };
        // Streaming also makes the reader fetch from memory, so it must win clearly.
        self.streams = self.cost[1] > 0.0 && self.cost[1] * 1.3 < self.cost[0];
    }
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

    #[test]
    fn every_kernel_copies_exactly_its_range_at_every_alignment() {
        let source: Vec<u8> = (0..2000u32).map(|i| (i % 251) as u8 + 1).collect();
        for kernel in Kernel::available() {
            for start in 0..65 {
                for len in [0, 1, 63, 255, 256, 257, 320, 1025] {
                    let mut target = vec![0; 1200];
                    kernel.copy(&source[3..3 + len], &mut target[start..start + len]);
                    assert_eq!(target[start..start + len], source[3..3 + len], "{kernel:?}");
                    assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len, "{kernel:?}");
                }
            }
        }
    }

    #[test]
    fn a_handover_copies_right_whichever_stores_it_tries() {
        let (mut handover, mut target) = (Handover::default(), vec![0; Handover::FROM + 9]);
        for round in 0..3 * Handover::TRY_OTHER_EVERY {
            let source = vec![round as u8; Handover::FROM + 7];
            handover.copy(Span::new(&source), SpanMut::new(&mut target[1..]));
            assert!(target[1..=source.len()] == source && target[0] == 0 && target[source.len() + 1] == 0);
        }
        assert!(handover.cost.iter().all(|&cost| cost > 0.0));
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
