//! Reduction kernels.
//!
//! Every operation is commutative to the bit, and gives the same bits with and without vector instructions: a NaN
//! result is always the same NaN, and -0 is less than +0.

use std::array::from_fn;

use bytemuck::Pod;
use half::{bf16, f16};

/// Elements to a turn of a kernel's loop.
const LANES: usize = 16;

/// How two values become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Min,
    Max,
}

/// A type that partial results are kept in.
pub trait Accumulator: Number<Wide = Self> {
    fn plus(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, divisor: u32) -> Self;
}

/// A type that can be reduced.
pub trait Number: Pod {
    type Wide: Accumulator;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_lanes(lanes: &[Self; LANES], _: Option<Vectors>) -> [Self::Wide; LANES] {
        from_fn(|lane| lanes[lane].widen())
    }

    #[inline(always)]
    fn narrow_lanes(lanes: [Self::Wide; LANES], _: Option<Vectors>) -> [Self; LANES] {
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

accumulators!(i32, i64 => {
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
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        let sum = self + other;
        if sum.is_nan() { Self::NAN } else { sum }
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        let one = if self < other { self } else { other };
        let another = if other < self { other } else { self };
        if self.is_nan() | other.is_nan() { Self::NAN } else { Self::from_bits(one.to_bits() | another.to_bits()) }
    }

    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        let one = if self > other { self } else { other };
        let another = if other > self { other } else { self };
        if self.is_nan() | other.is_nan() { Self::NAN } else { Self::from_bits(one.to_bits() & another.to_bits()) }
    }

    #[inline(always)]
    fn over(self, divisor: u32) -> Self {
        if self.is_nan() { Self::NAN } else { self / divisor as Self }
    }
});

impl Number for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// As `from_f32`, whose branches keep a loop from being vectorised.
    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded = if wide.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        Self::from_bits((rounded >> 16) as u16)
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
    fn widen_lanes(lanes: &[Self; LANES], vectors: Option<Vectors>) -> [f32; LANES] {
        use std::arch::x86_64::{__m128i, _mm256_cvtph_ps};
        if vectors.is_none() {
            return lanes.map(Self::to_f32);
        }
        let [low, high]: [__m128i; 2] = bytemuck::cast(*lanes);
        // SAFETY: a `Vectors` exists only where the CPU has F16C.
        bytemuck::cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn narrow_lanes(lanes: [f32; LANES], vectors: Option<Vectors>) -> [Self; LANES] {
        use std::arch::x86_64::{__m256, _MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtps_ph};
        if vectors.is_none() {
            return lanes.map(Self::from_f32);
        }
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
    fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            return Some(Self(()));
        }
        None
    }
}

/// One reduction's arithmetic.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reducer {
    operator: Operator,
    /// What a finished result is divided by.
    divisor: u32,
    vectors: Option<Vectors>,
}

/// Runs `$body` with `$combine` bound to the operator's function, so that no loop has the choice inside it.
macro_rules! with_operator {
    ($operator:expr, $combine:ident => $body:expr) => {
        match $operator {
            Operator::Add => {
                let $combine = Accumulator::plus;
                $body
            }
            Operator::Min => {
                let $combine = Accumulator::least;
                $body
            }
            Operator::Max => {
                let $combine = Accumulator::greatest;
                $body
            }
        }
    };
}

impl Reducer {
    #[inline]
    pub fn new(operator: Operator, divisor: u32) -> Self {
        Self { operator, divisor, vectors: Vectors::detect() }
    }

    /// `out = from`, widened.
    #[inline]
    pub fn start<T: Number>(self, from: &[T], out: &mut [T::Wide]) {
        self.run(from, None::<&[T]>, out, |from, _| from);
    }

    /// `out = from`, as a finished result.
    #[inline]
    pub fn end<T: Number>(self, from: &[T::Wide], out: &mut [T]) {
        match self.divisor {
            1 => self.run(from, None::<&[T]>, out, |from, _| from),
            divisor => self.run(from, None::<&[T]>, out, move |from, _| from.over(divisor)),
        }
    }

    /// `out = theirs ∘ mine`, as a partial result. Without `mine` it is what `out` holds.
    #[inline]
    pub fn partial<A, T>(self, theirs: &[A], mine: Option<&[T]>, out: &mut [T::Wide])
    where
        A: Number<Wide = T::Wide>,
        T: Number,
    {
        with_operator!(self.operator, combine => self.run(theirs, mine, out, combine));
    }

    /// `out = theirs ∘ mine`, as a finished result. Without `mine` it is what `out` holds.
    #[inline]
    pub fn finish<A, T>(self, theirs: &[A], mine: Option<&[T]>, out: &mut [T])
    where
        A: Number<Wide = T::Wide>,
        T: Number,
    {
        match self.divisor {
            1 => with_operator!(self.operator, combine => self.run(theirs, mine, out, combine)),
            divisor => self.run(theirs, mine, out, move |theirs, mine| theirs.plus(mine).over(divisor)),
        }
    }

    #[inline]
    fn run<W, A, B, O>(self, first: &[A], second: Option<&[B]>, out: &mut [O], combine: impl Fn(W, W) -> W)
    where
        W: Accumulator,
        A: Number<Wide = W>,
        B: Number<Wide = W>,
        O: Number<Wide = W>,
    {
        assert!(first.len() == out.len() && second.is_none_or(|second| second.len() == out.len()));
        let done = out.len() / LANES * LANES;
        match self.vectors {
            _ if done == 0 => {}
            // SAFETY: a `Vectors` exists only where the CPU has the features that the function is compiled for.
            #[cfg(target_arch = "x86_64")]
            Some(vectors) => unsafe { lanes_avx2(first, second, out, &combine, vectors) },
            _ => lanes(first, second, out, &combine, None),
        }
        for at in done..out.len() {
            let second = second.map_or_else(|| out[at].widen(), |second| second[at].widen());
            out[at] = O::narrow(combine(first[at].widen(), second));
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn lanes_avx2<W, A, B, O>(first: &[A], second: Option<&[B]>, out: &mut [O], combine: &impl Fn(W, W) -> W, with: Vectors)
where
    W: Accumulator,
    A: Number<Wide = W>,
    B: Number<Wide = W>,
    O: Number<Wide = W>,
{
    lanes(first, second, out, combine, Some(with));
}

/// Does the whole groups of lanes, and leaves the tail.
#[inline(always)]
fn lanes<W, A, B, O>(
    first: &[A],
    second: Option<&[B]>,
    out: &mut [O],
    combine: &impl Fn(W, W) -> W,
    with: Option<Vectors>,
) where
    W: Accumulator,
    A: Number<Wide = W>,
    B: Number<Wide = W>,
    O: Number<Wide = W>,
{
    let pairs = first.as_chunks().0.iter().zip(out.as_chunks_mut().0);
    if let Some(second) = second {
        for ((first, out), second) in pairs.zip(second.as_chunks().0) {
            let first = A::widen_lanes(first, with);
            let second = B::widen_lanes(second, with);
            *out = O::narrow_lanes(from_fn(|lane| combine(first[lane], second[lane])), with);
        }
    } else {
        for (first, out) in pairs {
            let first = A::widen_lanes(first, with);
            let second = O::widen_lanes(out, with);
            *out = O::narrow_lanes(from_fn(|lane| combine(first[lane], second[lane])), with);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pair of `values`, through the vector loop, the portable loop with the operands swapped, and the tail.
    fn agree<T: Number>(values: &[T]) {
        let pairs = values.iter().flat_map(|&left| values.iter().map(move |&right| (left, right)));
        let (left, right): (Vec<T>, Vec<T>) = pairs.unzip();
        for (operator, divisor) in [(Operator::Add, 1), (Operator::Add, 3), (Operator::Min, 1), (Operator::Max, 1)] {
            let reducer = Reducer::new(operator, divisor);
            let (mut vector, mut portable, mut tail) = (right.clone(), left.clone(), right.clone());
            reducer.finish(&left, None, &mut vector);
            Reducer { vectors: None, ..reducer }.finish(&right, Some(&left), &mut portable);
            left.chunks(1).zip(tail.chunks_mut(1)).for_each(|(left, out)| reducer.finish(left, None, out));
            for other in [portable, tail] {
                assert_eq!(bytemuck::cast_slice::<T, u8>(&vector), bytemuck::cast_slice::<T, u8>(&other));
            }
        }
    }

    #[test]
    fn the_bits_depend_on_neither_the_instructions_nor_the_order_of_operands() {
        let odd_nans = [f32::from_bits(0xffc1_2345), f32::from_bits(0x7fa0_0000)];
        let plain = [0.0, -0.0, 1.0, -1.5, 0.1, 6e-8, 1e-40, 65504.0, f32::MAX, f32::INFINITY, f32::NEG_INFINITY];
        let values: Vec<f32> = plain.into_iter().chain(odd_nans).collect();
        agree(&values);
        agree(&values.iter().map(|&value| f64::from(value)).collect::<Vec<_>>());
        agree(&values.iter().map(|&value| f16::from_f32(value)).collect::<Vec<_>>());
        agree(&values.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>());
        agree(&[0, 1, -7, 9, i32::MAX, i32::MIN]);
        agree(&[0, 1, -7, 9, i64::MAX, i64::MIN]);
    }

    #[test]
    fn bf16_is_rounded_as_its_own_conversion_does() {
        for bits in (0..=u32::MAX >> 16).flat_map(|high| [0, 0x7fff, 0x8000, 0x8001].map(|low| high << 16 | low)) {
            assert_eq!(bf16::narrow(f32::from_bits(bits)).to_bits(), bf16::from_f32(f32::from_bits(bits)).to_bits());
        }
    }

    #[test]
    fn min_and_max_pass_nan_on_and_order_the_zeros() {
        assert!(f32::NAN.least(1.0).is_nan() && 1.0f32.greatest(f32::NAN).is_nan());
        assert!(0.0f32.least(-0.0).is_sign_negative() && (-0.0f32).greatest(0.0).is_sign_positive());
        assert_eq!((2.0f64.least(-3.0), 2.0f64.greatest(-3.0)), (-3.0, 2.0));
    }
}
