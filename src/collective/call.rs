//! What a rank asks of its group, in the form that the ranks compare.

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, Zeroable};

use crate::memory::reduce::{Number, Operator, Reducer};
use crate::{DType, Element, Error, bf16, f16};

/// How the ranks' values are combined. The numbers (`op as u8`) never change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum. Integers wrap round.
    Sum = 0,
    /// The sum divided by the number of ranks. Integers are rounded towards zero.
    Avg = 1,
    /// The least value, or NaN if any is NaN.
    Min = 2,
    /// The greatest value, or NaN if any is NaN.
    Max = 3,
}

impl Reduce {
    /// Every operation, in the order of their numbers.
    pub const ALL: &[Self] = &[Self::Sum, Self::Avg, Self::Min, Self::Max];

    #[inline]
    pub(super) fn among(self, ranks: usize) -> Reducer {
        match self {
            Self::Sum => Reducer::new(Operator::Add, 1),
            Self::Avg => Reducer::new(Operator::Add, ranks as u32),
            Self::Min => Reducer::new(Operator::Min, 1),
            Self::Max => Reducer::new(Operator::Max, 1),
        }
    }
}

impl fmt::Display for Reduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["sum", "avg", "min", "max"][*self as usize])
    }
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = Self::ALL.iter().find(|op| text.trim().eq_ignore_ascii_case(&op.to_string()));
        named.copied().ok_or_else(|| {
            Error::InvalidArgument(format!("{text:?} is not a reduction; they are sum, avg, min and max"))
        })
    }
}

/// An element that can be reduced: `f16`, `bf16`, `f32`, `f64`, `i32` or `i64`.
///
/// The 16-bit types accumulate in `f32`, across all ranks, and are rounded once.
pub trait Reducible: Element + Number {}

impl Reducible for f16 {}
impl Reducible for bf16 {}
impl Reducible for f32 {}
impl Reducible for f64 {}
impl Reducible for i32 {}
impl Reducible for i64 {}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Barrier,
    Broadcast,
    Allgather,
    ReduceScatter,
    Allreduce,
    /// The rank's own arguments were bad. It takes part only so that the others do not wait for it.
    Refused,
}

/// Equal on all ranks of a call that can go ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Call {
    len: u64,
    /// The root of a broadcast, or the operation of a reduction.
    argument: u32,
    /// A digest of the order of the group's ranks.
    pub order: u16,
    kind: u8,
    dtype: u8,
}

impl Call {
    #[inline]
    pub fn new(kind: Kind, dtype: DType, len: usize, argument: usize) -> Self {
        Self { len: len as u64, argument: argument as u32, order: 0, kind: kind as u8, dtype: dtype as u8 }
    }

    #[inline]
    pub fn is_broadcast(self) -> bool {
        self.kind == Kind::Broadcast as u8
    }

    #[inline]
    pub fn bare(kind: Kind) -> Self {
        Self::new(kind, DType::Bytes, 0, 0)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = DType::ALL.get(usize::from(self.dtype)).map_or("unknown", |dtype| dtype.name());
        let op = Reduce::ALL.get(self.argument as usize).map_or("unknown".into(), Reduce::to_string);
        let values = format!("{} {dtype} elements", self.len);
        match self.kind {
            kind if kind == Kind::Barrier as u8 => write!(f, "barrier"),
            kind if kind == Kind::Broadcast as u8 => write!(f, "broadcast of {values} from root {}", self.argument),
            kind if kind == Kind::Allgather as u8 => write!(f, "allgather of {values} each"),
            kind if kind == Kind::ReduceScatter as u8 => write!(f, "reduce_scatter ({op}) of {values}"),
            kind if kind == Kind::Allreduce as u8 => write!(f, "allreduce ({op}) of {values}"),
            _ => write!(f, "a collective with a bad argument, which its own error names"),
        }
    }
}
