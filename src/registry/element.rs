//! Element types.

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A type that segments and channels can hold. Every bit pattern is a value, since a peer may write any.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// The name by which peers know this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! byte_elements {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);
    )*};
}

byte_elements! {
    /// A truth value in one byte, where anything but zero is true. Rust's `bool` cannot take a peer's bytes.
    Bool;
    /// The bits of an 8-bit float with 4 exponent bits and no infinities.
    F8E4M3;
    /// The bits of an 8-bit float with 5 exponent bits.
    F8E5M2;
    /// The bits of an 8-bit float with 4 exponent bits, no infinities and no negative zero.
    F8E4M3Fnuz;
    /// The bits of an 8-bit float with 5 exponent bits, no infinities and no negative zero.
    F8E5M2Fnuz;
    /// The bits of an 8-bit power of two, which scales a block of small floats.
    F8E8M0;
    /// The bits of two 4-bit floats, each with 2 exponent bits.
    F4E2M1x2;
    /// An untyped byte. A `Segment<Byte>` can view a segment of any type, for code that learns types at run time.
    Byte;
}

macro_rules! complex_elements {
    ($($name:ident $part:ty;)*) => {$(
        #[doc = concat!("A complex number: its real and its imaginary part, each an `", stringify!($part), "`.")]
        #[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name(pub $part, pub $part);
    )*};
}

complex_elements! {
    C32 f16;
    C64 f32;
    C128 f64;
}

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

macro_rules! dtypes {
    ($($code:literal $variant:ident $name:literal $element:ty;)*) => {
        /// An element type as a value. The names and the numbers (`dtype as u8`) never change.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant = $code,)*
        }

        impl DType {
            /// Every type, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that numpy or torch gives this type.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$element>(),)* }
            }

            pub(crate) const fn alignment(self) -> usize {
                match self { $(Self::$variant => align_of::<$element>(),)* }
            }
        }

        $(impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$variant;
        })*
    };
}

dtypes! {
    0 Bytes "bytes" Byte;
    1 Bool "bool" Bool;
    2 U8 "uint8" u8;
    3 U16 "uint16" u16;
    4 U32 "uint32" u32;
    5 U64 "uint64" u64;
    6 I8 "int8" i8;
    7 I16 "int16" i16;
    8 I32 "int32" i32;
    9 I64 "int64" i64;
    10 F16 "float16" f16;
    11 BF16 "bfloat16" bf16;
    12 F32 "float32" f32;
    13 F64 "float64" f64;
    14 F8E4M3 "float8_e4m3fn" F8E4M3;
    15 F8E5M2 "float8_e5m2" F8E5M2;
    16 F8E4M3Fnuz "float8_e4m3fnuz" F8E4M3Fnuz;
    17 F8E5M2Fnuz "float8_e5m2fnuz" F8E5M2Fnuz;
    18 F8E8M0 "float8_e8m0fnu" F8E8M0;
    19 F4E2M1x2 "float4_e2m1fn_x2" F4E2M1x2;
    20 C32 "complex32" C32;
    21 C64 "complex64" C64;
    22 C128 "complex128" C128;
}

impl DType {
    /// Fails unless `name`, which holds this type, can be seen as `requested`.
    pub(crate) fn check(self, requested: Self, name: &str) -> Result<(), Error> {
        if requested == self || requested == Self::Bytes {
            return Ok(());
        }
        Err(self.mismatch(requested, name))
    }

    /// Whether a copy between the two types is allowed. Untyped bytes pair with integers of one byte too.
    pub(crate) fn pairs_with(self, other: Self) -> bool {
        self == other
            || matches!((self, other), (Self::Bytes, Self::U8 | Self::I8) | (Self::U8 | Self::I8, Self::Bytes))
    }

    pub(crate) fn mismatch(self, requested: Self, name: &str) -> Error {
        Error::TypeMismatch { name: name.into(), actual: self.name(), requested: requested.name() }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes a type's [name](DType::name), or its variant's as safetensors spells it (`BF16`, `F8_E4M3`).
impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let short = text.trim().replace('_', "");
        let named = |dtype: &Self| text.trim().eq_ignore_ascii_case(dtype.name());
        let spelled = |dtype: &Self| short.eq_ignore_ascii_case(&format!("{dtype:?}"));
        let all = || Self::ALL.iter().copied();
        all().find(named).or_else(|| all().find(spelled)).ok_or_else(|| {
            let names: Vec<_> = all().map(Self::name).collect();
            Error::InvalidArgument(format!("{text:?} is not an element type; they are {}", names.join(", ")))
        })
    }
}
