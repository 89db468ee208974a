//! Reduction kernels.
//!
//! Every operation is commutative to the bit, and gives the same bits with and without vector instructions: a NaN
//! result is always the same NaN, and -0 is less than +0.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

use super::{Values, ValuesMut};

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
    pub fn start<T: Number>(self, from: Values<'_, T>, out: ValuesMut<'_, T::Wide>) {
        self.run(from, from, out, |from, _| from);
    }

    /// `out = from`, as a finished result.
    #[inline]
    pub fn end<T: Number>(self, from: Values<'_, T::Wide>, out: ValuesMut<'_, T>) {
        match self.divisor {
            1 => self.run(from, from, out, |from, _| from),
            divisor => self.run(from, from, out, move |from, _| from.over(divisor)),
        }
    }

    /// `out = theirs ∘ mine`, as a partial result. `mine` may be `out` itself.
    #[inline]
    pub fn partial<A, T>(self, theirs: Values<'_, A>, mine: Values<'_, T>, out: ValuesMut<'_, T::Wide>)
    where
        A: Number<Wide = T::Wide>,
        T: Number,
    {
        with_operator!(self.operator, combine => self.run(theirs, mine, out, combine));
    }

    /// `out = theirs ∘ mine`, as a finished result. `mine` may be `out` itself.
    #[inline]
    pub fn finish<A, T>(self, theirs: Values<'_, A>, mine: Values<'_, T>, out: ValuesMut<'_, T>)
    where
        A: Number<Wide = T::Wide>,
        T: Number,
    {
        match self.divisor {
            1 => with_operator!(self.operator, combine => self.run(theirs, mine, out, combine)),
            divisor => self.run(theirs, mine, out, move |theirs, mine| theirs.plus(mine).over(divisor)),
        }
    }

    #[inline(always)]
    fn run<W, A, B, O>(
        self,
        first: Values<'_, A>,
        second: Values<'_, B>,
        out: ValuesMut<'_, O>,
        combine: impl Fn(W, W) -> W,
    ) where
        W: Accumulator,
        A: Number<Wide = W>,
        B: Number<Wide = W>,
        O: Number<Wide = W>,
    {
        let len = out.as_values().len();
        assert!(first.len() == len && second.len() == len);
        let done = match self.vectors {
            _ if len < LANES => 0..0,
            // SAFETY: a `Vectors` exists only where the CPU has the features that the function is compiled for.
            #[cfg(target_arch = "x86_64")]
            Some(vectors) => unsafe { lanes_avx2(first, second, out, &combine, vectors) },
            _ => lanes_portable(first, second, out, &combine),
        };
        for rest in 0..len - done.len() {
            let at = if rest < done.start { rest } else { rest + done.len() };
            out.set(at, O::narrow(combine(first.get(at).widen(), second.get(at).widen())));
        }
    }
}

/// Does the whole groups of lanes, where they are, and gives their range.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn lanes_avx2<W, A, B, O>(
    first: Values<'_, A>,
    second: Values<'_, B>,
    out: ValuesMut<'_, O>,
    combine: &impl Fn(W, W) -> W,
    with: Vectors,
) -> Range<usize>
where
    W: Accumulator,
    A: Number<Wide = W>,
    B: Number<Wide = W>,
    O: Number<Wide = W>,
{
    let len = first.len().min(second.len()).min(out.as_values().len());
    let (start, streams) = out.first_streamed().map_or((0, false), |start| (start.min(len), true));
    let groups = (len - start) / LANES;
    for at in (0..groups).map(|group| start + group * LANES) {
        // SAFETY: all three have these lanes. They fill whole vectors, so each group is as aligned as the first.
        unsafe {
            let mut lanes = A::widen_lanes(&first.load_vectors(at), with);
            let second = B::widen_lanes(&second.load_vectors(at), with);
            for (lane, second) in lanes.iter_mut().zip(second) {
                *lane = combine(*lane, second);
            }
            out.store_vectors(at, O::narrow_lanes(lanes, with), streams);
        }
    }
    start..start + groups * LANES
}

/// As `lanes_avx2`, through blocks on the stack, which the compiler may treat as it likes.
#[inline(never)]
fn lanes_portable<W, A, B, O>(
    first: Values<'_, A>,
    second: Values<'_, B>,
    out: ValuesMut<'_, O>,
    combine: &impl Fn(W, W) -> W,
) -> Range<usize>
where
    W: Accumulator,
    A: Number<Wide = W>,
    B: Number<Wide = W>,
    O: Number<Wide = W>,
{
    const BLOCK: usize = 16 * LANES;
    let (mut firsts, mut seconds, mut results) = ([A::zeroed(); BLOCK], [B::zeroed(); BLOCK], [O::zeroed(); BLOCK]);
    for start in (0..first.len()).step_by(BLOCK) {
        let range = start..first.len().min(start + BLOCK);
        let results = &mut results[..range.len()];
        ValuesMut::new(&mut firsts).span.copy_from(first.part(range.clone()).span);
        ValuesMut::new(&mut seconds).span.copy_from(second.part(range).span);
        for ((result, first), second) in results.iter_mut().zip(&firsts).zip(&seconds) {
            *result = O::narrow(combine(first.widen(), second.widen()));
        }
        out.span.after(start * size_of::<O>()).copy_from(Values::new(results).span);
    }
    0..first.len()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Stores;

    /// Every pair of `values`, through the vector loop with both kinds of store, the portable loop with the operands
    /// swapped, and the tail.
    fn agree<T: Number>(values: &[T]) {
        let pairs = values.iter().flat_map(|&left| values.iter().map(move |&right| (left, right)));
        let (left, right): (Vec<T>, Vec<T>) = pairs.unzip();
        for (operator, divisor) in [(Operator::Add, 1), (Operator::Add, 3), (Operator::Min, 1), (Operator::Max, 1)] {
            let reducer = Reducer::new(operator, divisor);
            let (mut vector, mut portable, mut tail) = (right.clone(), left.clone(), right.clone());
            let in_place =
                |theirs: &[T], out: ValuesMut<'_, T>| reducer.finish(Values::new(theirs), out.as_values(), out);
            in_place(&left, ValuesMut::new(&mut vector));
            let out = ValuesMut::new(&mut portable);
            Reducer { vectors: None, ..reducer }.finish(Values::new(&right), Values::new(&left), out);
            left.chunks(1).zip(tail.chunks_mut(1)).for_each(|(left, out)| in_place(left, ValuesMut::new(out)));
            // In two parts, so that they cannot both start on a line.
            let mut streamed = right.clone();
            for (left, out) in left.chunks(left.len() / 2 + 1).zip(streamed.chunks_mut(left.len() / 2 + 1)) {
                Stores::scope(true, |stores| in_place(left, ValuesMut::new(out).with(stores)));
            }
            for other in [portable, tail, streamed] {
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
            let (wide, mut lanes) = (f32::from_bits(bits), [bf16::ZERO; LANES]);
            Reducer::new(Operator::Add, 1).end(Values::new(&[wide; LANES]), ValuesMut::new(&mut lanes));
            let expected = bf16::from_f32(wide).to_bits();
            assert_eq!((bf16::narrow(wide).to_bits(), lanes.map(bf16::to_bits)), (expected, [expected; LANES]));
        }
    }

    #[test]
    fn min_and_max_pass_nan_on_and_order_the_zeros() {
        assert!(f32::NAN.least(1.0).is_nan() && 1.0f32.greatest(f32::NAN).is_nan());
        assert!(0.0f32.least(-0.0).is_sign_negative() && (-0.0f32).greatest(0.0).is_sign_positive());
        assert_eq!((2.0f64.least(-3.0), 2.0f64.greatest(-3.0)), (-3.0, 2.0));
    }
}
