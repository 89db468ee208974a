//! Reduction kernels.
//!
//! Every operation is commutative to the bit, and gives the same bits with and without vector instructions: a NaN
//! result is always the same NaN, and -0 is less than +0.

use std::ops::Range;

use super::number::{Accumulator, LANES, Number, Vectors};
use super::{Values, ValuesMut};

/// How two values become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Min,
    Max,
    Multiply,
    /// The bitwise ones are for integers only.
    And,
    Or,
    Xor,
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
    ($operator:expr, $wide:ty, $combine:ident => $body:expr) => {
        with_operator!($operator, $wide, $combine => $body;
            Add plus, Min least, Max greatest, Multiply times; And and, Or or, Xor xor)
    };
    ($operator:expr, $wide:ty, $combine:ident => $body:expr;
        $($any:ident $method:ident),*; $($bitwise:ident $on_bits:ident),*) => {
        match $operator {
            $(Operator::$any => {
                let $combine = Accumulator::$method;
                $body
            })*
            $(Operator::$bitwise if <$wide>::IS_INTEGER => {
                let $combine = Accumulator::$on_bits;
                $body
            })*
            _ => unreachable!("a bitwise reduction of floats is refused before it starts"),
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
        with_operator!(self.operator, T::Wide, combine => self.run(theirs, mine, out, combine));
    }

    /// `out = theirs ∘ mine`, as a finished result. `mine` may be `out` itself.
    #[inline]
    pub fn finish<A, T>(self, theirs: Values<'_, A>, mine: Values<'_, T>, out: ValuesMut<'_, T>)
    where
        A: Number<Wide = T::Wide>,
        T: Number,
    {
        match self.divisor {
            1 => with_operator!(self.operator, T::Wide, combine => self.run(theirs, mine, out, combine)),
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
    use half::{bf16, f16};

    use super::*;
    use crate::memory::Stores;

    /// Every pair of `values`, through the vector loop with both kinds of store, the portable loop with the operands
    /// swapped, and the tail.
    fn agree<T: Number>(values: &[T]) {
        let pairs = values.iter().flat_map(|&left| values.iter().map(move |&right| (left, right)));
        let (left, right): (Vec<T>, Vec<T>) = pairs.unzip();
        let bitwise = [Operator::And, Operator::Or, Operator::Xor].into_iter().filter(|_| T::Wide::IS_INTEGER);
        let operators = bitwise.chain([Operator::Add, Operator::Min, Operator::Max, Operator::Multiply]);
        for (operator, divisor) in operators.map(|operator| (operator, 1)).chain([(Operator::Add, 3)]) {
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
        agree(&[0, 1, 7, 9, u64::MAX, 1 << 63]);
        agree(&[0, 1, 7, 9, u16::MAX, 1 << 15]);
        agree(&(0..20).map(|step| i8::MIN.wrapping_add_unsigned(step * 13)).collect::<Vec<_>>());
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
