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

    const BLOCK: usize = 256;

    /// Defines a copy with non-temporal stores, between ranges that do not overlap.
    macro_rules! streaming_copy {
        ($name:ident, $feature:literal, $load:literal, $store:literal, $($register:literal $at:literal),*) => {
            #[target_feature(enable = $feature)]
            pub unsafe fn $name(from: *const u8, to: *mut u8, len: usize) {
                let head = to.align_offset(64).min(len);
                let blocks = (len - head) / BLOCK;
                let tail = head + blocks * BLOCK;
                // SAFETY: every offset is below `len`, and from `head` on the destination is aligned. The fence
                // orders the non-temporal stores, which a release store alone would not.
                unsafe {
                    memmove(from, to, head);
                    if blocks > 0 {
                        asm!(
                            "2:",
                            $(concat!($load, " ", $register, ", [rsi + ", $at, "]"),)*
                            $(concat!($store, " [rdi + ", $at, "], ", $register),)*
                            "add rsi, {block}",
                            "add rdi, {block}",
                            "dec rdx",
                            "jnz 2b",
                            "sfence",
                            "vzeroupper",
                            block = const BLOCK,
                            inout("rsi") from.add(head) => _,
                            inout("rdi") to.add(head) => _,
                            inout("rdx") blocks => _,
                            clobber_abi("C"),
                            options(nostack),
                        );
                    }
                    memmove(from.add(tail), to.add(tail), len - tail);
                }
            }
        };
    }

    streaming_copy!(
        stream_avx2, "avx2", "vmovdqu", "vmovntdq",
        "ymm0" 0, "ymm1" 32, "ymm2" 64, "ymm3" 96, "ymm4" 128, "ymm5" 160, "ymm6" 192, "ymm7" 224
    );
    streaming_copy!(stream_avx512, "avx512f", "vmovdqu64", "vmovntdq", "zmm0" 0, "zmm1" 64, "zmm2" 128, "zmm3" 192);
}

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
