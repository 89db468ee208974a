//! The types of a table's values and keys.

use crate::Element;

/// A type that a table can hold: `f32` or `f64`, or `i32` or `i64` with [`Solver::Sum`](super::Solver::Sum).
pub trait Value: Element + sealed::Number {}

/// A type of key: `u32` or `u64`.
pub trait Key: Element + Into<u64> + sealed::Key {}

pub(super) mod sealed {
    pub trait Number: Copy {
        fn widen(self) -> f64;
        fn narrow(wide: f64) -> Self;
        fn plus(self, other: Self) -> Self;
    }

    pub trait Key {}
}

macro_rules! values {
    ($($type:ty: $plus:path;)*) => {$(
        impl Value for $type {}
        impl sealed::Number for $type {
            #[inline(always)]
            fn widen(self) -> f64 {
                self as f64
            }

            #[inline(always)]
            fn narrow(wide: f64) -> Self {
                wide as Self
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}

values! {
    f32: std::ops::Add::add;
    f64: std::ops::Add::add;
    i32: i32::wrapping_add;
    i64: i64::wrapping_add;
}

impl sealed::Key for u32 {}
impl sealed::Key for u64 {}
impl Key for u32 {}
impl Key for u64 {}

/// Runs `$body` with `$T` as the value type that `$dtype` names.
macro_rules! with_value_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_value_type!(@ $dtype, $T, $body, F32 f32, F64 f64, I32 i32, I64 i64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => unreachable!("a table of {other} is refused when it is made"),
        }
    };
}
pub(super) use with_value_type;

/// SplitMix64's finaliser: a bijection in which every bit of the input reaches every bit of the output.
#[inline(always)]
pub(super) fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
