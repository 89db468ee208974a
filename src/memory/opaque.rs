//! Copies that may race with other threads, other processes and devices.
//!
//! A race between plain or volatile accesses is undefined behaviour in Rust. These copies are assembly, which the
//! compiler must take for any code with the same effect: here, relaxed atomic loads and stores of single bytes. A copy
//! that races gets some mix of old and new bytes, and nothing worse.
//!
//! # Safety
//! For each function, `from` must be readable and `to` writable for the length of the copy.

pub(super) use arch::*;

/// Defines a copy of one word, from the instructions that load and store it.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! word_copy {
    ($name:ident, $load:literal, $store:literal) => {
        #[inline(always)]
        pub unsafe fn $name(from: *const u8, to: *mut u8) {
            // SAFETY: it touches only the caller's two words, which need no alignment.
            unsafe {
                std::arch::asm!(
                    $load,
                    $store,
                    from = in(reg) from,
                    to = in(reg) to,
                    word = out(reg) _,
                    options(nostack, preserves_flags),
                );
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__m128, __m256};

    word_copy!(copy_8, "mov {word}, [{from}]", "mov [{to}], {word}");
    word_copy!(copy_4, "mov {word:e}, [{from}]", "mov [{to}], {word:e}");

    #[inline]
    pub unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: it is a call of the C library's `memmove`, by the C convention.
        unsafe {
            asm!(
                "call {memmove}",
                memmove = in(reg) libc::memmove as *const (),
                in("rdi") to,
                in("rsi") from,
                in("rdx") len,
                clobber_abi("C"),
            );
        }
    }

    /// Orders earlier streaming stores before later stores, which a release store alone would not.
    #[inline]
    pub fn fence_streams() {
        // SAFETY: it changes nothing, and every x86-64 CPU has it.
        unsafe { asm!("sfence", options(nostack, preserves_flags)) }
    }

    /// Copies `$count` blocks, at least one, with non-temporal stores to an aligned destination.
    macro_rules! stream_blocks {
        ($from:expr, $to:expr, $count:expr, $block:expr, $load:literal, $store:literal, $($name:literal $at:literal),*) => {
            asm!(
                "2:",
                $(concat!($load, " ", $name, ", [rsi + ", $at, "]"),)*
                $(concat!($store, " [rdi + ", $at, "], ", $name),)*
                "add rsi, {block}",
                "add rdi, {block}",
                "dec rdx",
                "jnz 2b",
                "vzeroupper",
                block = const $block,
                inout("rsi") $from => _,
                inout("rdi") $to => _,
                inout("rdx") $count => _,
                clobber_abi("C"),
                options(nostack),
            )
        };
    }

    const LINE: usize = 64;
    const BLOCK: usize = 4 * LINE;

    /// Defines a copy between ranges that do not overlap, whose whole lines stream. [`fence_streams`] must follow it.
    macro_rules! streaming_copy {
        ($name:ident, $feature:literal, $load:literal, $store:literal, [$($line:tt)*], [$($rest:tt)*]) => {
            #[target_feature(enable = $feature)]
            pub unsafe fn $name(from: *const u8, to: *mut u8, len: usize) {
                let mut done = to.align_offset(LINE).min(len);
                let (blocks, lines) = ((len - done) / BLOCK, (len - done) % BLOCK / LINE);
                // SAFETY: every offset is below `len`, and after the first part the destination is aligned.
                unsafe {
                    if done > 0 {
                        memmove(from, to, done);
                    }
                    if blocks > 0 {
                        stream_blocks!(from.add(done), to.add(done), blocks, BLOCK, $load, $store, $($line)*, $($rest)*);
                        done += blocks * BLOCK;
                    }
                    if lines > 0 {
                        stream_blocks!(from.add(done), to.add(done), lines, LINE, $load, $store, $($line)*);
                        done += lines * LINE;
                    }
                    if done < len {
                        memmove(from.add(done), to.add(done), len - done);
                    }
                }
            }
        };
    }

    streaming_copy!(
        stream_avx2, "avx2", "vmovdqu", "vmovntdq",
        ["ymm0" 0, "ymm1" 32], ["ymm2" 64, "ymm3" 96, "ymm4" 128, "ymm5" 160, "ymm6" 192, "ymm7" 224]
    );
    streaming_copy!(stream_avx512, "avx512f", "vmovdqu64", "vmovntdq", ["zmm0" 0], ["zmm1" 64, "zmm2" 128, "zmm3" 192]);

    /// Defines a load of one vector into `to`, and a store of one from `from`. Those two are the caller's own memory,
    /// which the compiler keeps in registers.
    macro_rules! vector_moves {
        ($load:ident, $store:ident, $vector:ty, $class:ident) => {
            #[inline]
            #[target_feature(enable = "avx")]
            pub unsafe fn $load(from: *const u8, to: *mut u8) {
                let value: $vector;
                // SAFETY: it touches only the caller's bytes, which need no alignment.
                unsafe {
                    asm!("vmovups {}, [{}]", out($class) value, in(reg) from, options(readonly, nostack, preserves_flags));
                    to.cast::<$vector>().write_unaligned(value);
                }
            }

            /// If it `streams`, `to` must be aligned, and [`fence_streams`] must follow.
            #[inline]
            #[target_feature(enable = "avx")]
            pub unsafe fn $store(from: *const u8, to: *mut u8, streams: bool) {
                // SAFETY: it touches only the caller's bytes.
                unsafe {
                    let value = from.cast::<$vector>().read_unaligned();
                    if streams {
                        asm!("vmovntps [{}], {}", in(reg) to, in($class) value, options(nostack, preserves_flags));
                    } else {
                        asm!("vmovups [{}], {}", in(reg) to, in($class) value, options(nostack, preserves_flags));
                    }
                }
            }
        };
    }

    vector_moves!(load_16, store_16, __m128, xmm_reg);
    vector_moves!(load_32, store_32, __m256, ymm_reg);
}

/// Only x86-64 has streaming stores here.
#[cfg(not(target_arch = "x86_64"))]
pub(super) fn fence_streams() {}

#[cfg(target_arch = "aarch64")]
mod arch {
    word_copy!(copy_8, "ldr {word}, [{from}]", "str {word}, [{to}]");
    word_copy!(copy_4, "ldr {word:w}, [{from}]", "str {word:w}, [{to}]");

    #[inline]
    pub unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: it is a call of the C library's `memmove`, by the C convention.
        unsafe {
            std::arch::asm!(
                "blr {memmove}",
                memmove = in(reg) libc::memmove as *const (),
                in("x0") to,
                in("x1") from,
                in("x2") len,
                clobber_abi("C"),
            );
        }
    }
}

/// Elsewhere the copies are the atomic accesses themselves.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::Relaxed;

    pub unsafe fn copy_8(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both words.
        unsafe { memmove(from, to, 8) }
    }

    pub unsafe fn copy_4(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both words.
        unsafe { memmove(from, to, 4) }
    }

    pub unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
        for step in 0..len {
            let at = if to.addr() <= from.addr() { step } else { len - 1 - step };
            // SAFETY: both bytes lie in the caller's ranges, and a relaxed load may be of read-only memory.
            unsafe {
                let byte = AtomicU8::from_ptr(from.add(at).cast_mut()).load(Relaxed);
                AtomicU8::from_ptr(to.add(at)).store(byte, Relaxed);
            }
        }
    }
}
