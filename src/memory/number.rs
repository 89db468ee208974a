//! The arithmetic of each type that can be reduced.

use std::array::from_fn;

use bytemuck::Pod;
use half::{bf16, f16};

/// Elements to a turn of a kernel's loop.
pub(super) const LANES: usize = 16;

/// A type that partial results are kept in.
pub trait Accumulator: Number<Wide = Self> {
    const IS_INTEGER: bool;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, divisor: u32) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
}

/// A type that can be reduced.
pub trait Number: Pod {
    type Wide: Accumulator;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_lanes(lanes: &[Self; LANES], _: Vectors) -> [Self::Wide; LANES] {
        from_fn(|lane| lanes[lane].widen())
    }

    #[inline(always)]
    fn narrow_lanes(lanes: [Self::Wide; LANES], _: Vectors) -> [Self; LANES] {
        from_fn(|lane| Self::narrow(lanes[lane]))
    }
}

macro_rules! accumulators {
    ($($type:ty),* => $methods:tt) => {$(
        impl Number for $type {
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }
        }

        impl Accumulator for $type $methods
    )*};
}

accumulators!(i32, i64, u32, u64 => {
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self & other
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self | other
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        self ^ other
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        self.min(other)
    }

    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        self.max(other)
    }

    #[inline(always)]
    fn over(self, divisor: u32) -> Self {
        self / divisor as Self
    }
});

accumulators!(f32, f64 => {
    const IS_INTEGER: bool = false;

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        let product = self * other;
        if product.is_nan() { Self::NAN } else { product }
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self::from_bits(self.to_bits() & other.to_bits())
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self::from_bits(self.to_bits() | other.to_bits())
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        Self::from_bits(self.to_bits() ^ other.to_bits())
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        let sum = self + other;
        if sum.is_nan() { Self::NAN } else { sum }
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        let one = if self < other { self } else { other };
        let another = if other < self { other } else { self };
        if self.is_nan() | other.is_nan() { Self::NAN } else { one.or(another) }
    }

    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        let one = if self > other { self } else { other };
        let another = if other > self { other } else { self };
        if self.is_nan() | other.is_nan() { Self::NAN } else { one.and(another) }
    }

    #[inline(always)]
    fn over(self, divisor: u32) -> Self {
        if self.is_nan() { Self::NAN } else { self / divisor as Self }
    }
});

/// A sum or a product wraps round to the same bits in 32, and an average does not overflow there.
macro_rules! short_integers {
    ($($type:ty => $wide:ty),*) => {$(
        impl Number for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                wide as Self
            }
        }
    )*};
}

short_integers!(i8 => i32, i16 => i32, u8 => u32, u16 => u32);

impl Number for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// As `from_f32`, with no branch.
    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded = if wide.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        Self::from_bits((rounded >> 16) as u16)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn widen_lanes(lanes: &[Self; LANES], _: Vectors) -> [f32; LANES] {
        use std::arch::x86_64::{__m128i, _mm256_cvtepu16_epi32 as extend, _mm256_slli_epi32 as shift};
        let [low, high]: [__m128i; 2] = bytemuck::cast(*lanes);
        // SAFETY: a `Vectors` exists only where the CPU has AVX2.
        bytemuck::cast(unsafe { [shift::<16>(extend(low)), shift::<16>(extend(high))] })
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn narrow_lanes(lanes: [f32; LANES], _: Vectors) -> [Self; LANES] {
        use std::arch::x86_64::*;
        #[inline]
        #[target_feature(enable = "avx2")]
        fn round(wide: __m256) -> __m256i {
            let bits = _mm256_castps_si256(wide);
            let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7fff)));
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(1 << 22));
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(wide, wide));
            _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan))
        }
        let [low, high]: [__m256; 2] = bytemuck::cast(lanes);
        // SAFETY: a `Vectors` exists only where the CPU has AVX2. Packing interleaves the halves, which are put back.
        bytemuck::cast(unsafe {
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(round(low), round(high)))
        })
    }
}

impl Number for f16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        Self::from_f32(wide)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn widen_lanes(lanes: &[Self; LANES], _: Vectors) -> [f32; LANES] {
        use std::arch::x86_64::{__m128i, _mm256_cvtph_ps};
        let [low, high]: [__m128i; 2] = bytemuck::cast(*lanes);
        // SAFETY: a `Vectors` exists only where the CPU has F16C.
        bytemuck::cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn narrow_lanes(lanes: [f32; LANES], _: Vectors) -> [Self; LANES] {
        use std::arch::x86_64::{__m256, _MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtps_ph};
        let [low, high]: [__m256; 2] = bytemuck::cast(lanes);
        // SAFETY: a `Vectors` exists only where the CPU has F16C.
        bytemuck::cast(unsafe { [_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)] })
    }
}

/// Proof that this CPU has AVX2 and F16C. Without it the loops use the vector instructions of the compiler's target.
#[derive(Debug, Clone, Copy)]
pub struct Vectors(());

impl Vectors {
    #[inline]
    pub(super) fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            return Some(Self(()));
        }
        None
    }
}
