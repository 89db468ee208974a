//! What a rank asks of its group, in the form that the ranks compare.

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

use crate::memory::number::{Accumulator, Number};
use crate::memory::reduce::{Operator, Reducer};
use crate::{Bool, DType, Element, Error, Result, bf16, f16};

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
    /// The product. Integers wrap round.
    Product = 4,
    /// The bits that every rank has set. This and the next two are for integers and `Bool`.
    BitAnd = 5,
    /// The bits that any rank has set.
    BitOr = 6,
    /// The bits that an odd number of ranks have set.
    BitXor = 7,
}

impl Reduce {
    /// Every operation, in the order of their numbers.
    pub const ALL: &[Self] =
        &[Self::Sum, Self::Avg, Self::Min, Self::Max, Self::Product, Self::BitAnd, Self::BitOr, Self::BitXor];

    /// Fails if it has no meaning for `T`.
    #[inline]
    pub(super) fn check<T: Reducible>(self) -> Result<()> {
        let is_defined = match self {
            Self::Avg => T::DTYPE != DType::Bool,
            Self::BitAnd | Self::BitOr | Self::BitXor => T::Wide::IS_INTEGER,
            _ => true,
        };
        if is_defined { Ok(()) } else { Err(Error::InvalidArgument(format!("{} has no {self}", T::DTYPE))) }
    }

    #[inline]
    pub(super) fn among(self, ranks: usize) -> Reducer {
        match self {
            Self::Sum => Reducer::new(Operator::Add, 1),
            Self::Avg => Reducer::new(Operator::Add, ranks as u32),
            Self::Min => Reducer::new(Operator::Min, 1),
            Self::Max => Reducer::new(Operator::Max, 1),
            Self::Product => Reducer::new(Operator::Multiply, 1),
            Self::BitAnd => Reducer::new(Operator::And, 1),
            Self::BitOr => Reducer::new(Operator::Or, 1),
            Self::BitXor => Reducer::new(Operator::Xor, 1),
        }
    }
}

impl fmt::Display for Reduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["sum", "avg", "min", "max", "product", "band", "bor", "bxor"][*self as usize])
    }
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = Self::ALL.iter().find(|op| text.trim().eq_ignore_ascii_case(&op.to_string()));
        named.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
            Error::InvalidArgument(format!("{text:?} is not a reduction; they are {}", names.join(", ")))
        })
    }
}

/// An element that can be reduced: `f16`, `bf16`, `f32`, `f64`, any integer, or [`Bool`].
///
/// The 16-bit floats accumulate in `f32`, across all ranks, and are rounded once. For `Bool`, the sum and the maximum
/// are true if any value is, and the product and the minimum if all are.
pub trait Reducible: Element + Number {}

impl Reducible for f16 {}
impl Reducible for bf16 {}
impl Reducible for f32 {}
impl Reducible for f64 {}
impl Reducible for i32 {}
impl Reducible for i64 {}
impl Reducible for i8 {}
impl Reducible for i16 {}
impl Reducible for u8 {}
impl Reducible for u16 {}
impl Reducible for u32 {}
impl Reducible for u64 {}
impl Reducible for Bool {}

impl Number for Bool {
    type Wide = u32;

    #[inline(always)]
    fn widen(self) -> u32 {
        bool::from(self).into()
    }

    #[inline(always)]
    fn narrow(wide: u32) -> Self {
        (wide != 0).into()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Barrier,
    Broadcast,
    Allgather,
    ReduceScatter,
    Allreduce,
    /// The rank's own arguments were bad. It takes part only so that the others do not wait for it.
    Refused,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    AllgatherUneven,
}

pub(super) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let hash = words.into_iter().fold(Sha256::new(), |hash, word| hash.chain_update(word.to_le_bytes())).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}

/// Equal on all ranks of a call that can go ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Call {
    len: u64,
    /// The root, the operation, [both](Self::root_and_op), or a digest of the counts.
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

    pub fn root_and_op(root: usize, op: Reduce) -> usize {
        root << 8 | op as usize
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
        let op = Reduce::ALL.get(usize::from(self.argument as u8)).map_or("unknown".into(), Reduce::to_string);
        let values = format!("{} {dtype} elements", self.len);
        match self.kind {
            kind if kind == Kind::Barrier as u8 => write!(f, "barrier"),
            kind if kind == Kind::Broadcast as u8 => write!(f, "broadcast of {values} from root {}", self.argument),
            kind if kind == Kind::Allgather as u8 => write!(f, "allgather of {values} each"),
            kind if kind == Kind::ReduceScatter as u8 => write!(f, "reduce_scatter ({op}) of {values}"),
            kind if kind == Kind::Allreduce as u8 => write!(f, "allreduce ({op}) of {values}"),
            kind if kind == Kind::Reduce as u8 => write!(f, "reduce ({op}) of {values} to root {}", self.argument >> 8),
            kind if kind == Kind::Gather as u8 => write!(f, "gather of {values} each to root {}", self.argument),
            kind if kind == Kind::Scatter as u8 => write!(f, "scatter of {values} each from root {}", self.argument),
            kind if kind == Kind::AllToAll as u8 => write!(f, "all_to_all of {dtype} elements"),
            kind if kind == Kind::AllgatherUneven as u8 => {
                write!(f, "allgather_uneven of {values} in all, with counts whose digest is {:08x}", self.argument)
            }
            _ => write!(f, "a collective with a bad argument, which its own error names"),
        }
    }
}
