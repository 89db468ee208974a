//! Checking a list of blocks, and turning it into the runs that a path moves.

use std::fmt::Display;

use crate::error::{Error, Result};
use crate::registry::{DType, Entry, Meta};
use crate::transport::{Runs, Target};

/// An integer that numbers a block: any of the primitive ones of up to 64 bits.
pub trait BlockIndex: sealed::BlockIndex {}

mod sealed {
    pub trait BlockIndex: Copy + super::Display + Send + Sync {
        /// A negative number gives one that no segment has.
        fn get(self) -> usize;
    }
}

macro_rules! implement {
    ($($type:ty)*) => {$(
        impl BlockIndex for $type {}
        impl sealed::BlockIndex for $type {
            #[inline(always)]
            fn get(self) -> usize {
                usize::try_from(self as u64).unwrap_or(usize::MAX)
            }
        }
    )*};
}

implement!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

/// The memory at one end of a list.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    /// Of its segment, if it has one.
    name: Option<&'a str>,
    bytes: usize,
    /// The bytes of one step along its first axis, if it is a whole segment and has an axis.
    step: Option<usize>,
}

impl<'a> Side<'a> {
    pub fn near(entry: Option<&'a Entry>, bytes: usize) -> Self {
        match entry {
            Some(entry) => Self::of(&entry.name, &entry.meta, bytes),
            None => Self { name: None, bytes, step: None },
        }
    }

    pub fn far(target: &'a Target, bytes: usize) -> Self {
        Self::of(&target.name, &target.meta, bytes)
    }

    fn of(name: &'a str, meta: &Meta, bytes: usize) -> Self {
        let inner = meta.shape.get(1..).filter(|_| bytes == meta.bytes);
        Self { name: Some(name), bytes, step: inner.map(|inner| inner.iter().product::<usize>() * meta.dtype.size()) }
    }
}

/// The two ends of a list. Its errors count elements of `dtype`.
pub(super) struct Ends<'a> {
    pub near: Side<'a>,
    pub far: Side<'a>,
    pub dtype: DType,
}

impl Ends<'_> {
    /// Fills `runs` from the two arrays of indices, for blocks of `block` bytes or else of one step.
    #[inline]
    pub fn list(
        &self,
        near: &[impl BlockIndex],
        far: &[impl BlockIndex],
        block: Option<usize>,
        runs: &mut Runs,
    ) -> Result<()> {
        if near.len() != far.len() {
            return Err(self.refuse(format!("there are {} local indices and {} remote ones", near.len(), far.len())));
        }
        let block = self.block(block, near.len())?;
        let (near_blocks, far_blocks) = (self.near.bytes / block, self.far.bytes / block);
        let blocks = || near.iter().zip(far).map(|(near, far)| (near.get(), far.get()));
        if runs.set_blocks(block, blocks(), (near_blocks, far_blocks))? {
            return Ok(());
        }
        let Some(position) = blocks().position(|(near, far)| near >= near_blocks || far >= far_blocks) else {
            return Err(self.refuse("the indices changed during the call".into()));
        };
        let (side, index, blocks): (_, &dyn Display, _) = if near[position].get() < near_blocks {
            (self.name(false), &far[position], far_blocks)
        } else {
            (self.name(true), &near[position], near_blocks)
        };
        Err(self.refuse(format!(
            "index {index}, at position {position}, is out of range for the {blocks} blocks of {side}"
        )))
    }

    /// The bytes of a block, which divide both ends.
    fn block(&self, given: Option<usize>, count: usize) -> Result<usize> {
        let block = match (given, self.near.step, self.far.step) {
            (Some(block), ..) => block,
            (None, Some(near), Some(far)) if near != far => {
                let (near, far) = (self.amount(near), self.amount(far));
                let reason = format!("a step of the first axis is {near} in {} and {far} at the peer", self.name(true));
                return Err(self.refuse(reason + ", so give the length of a block"));
            }
            (None, near, far) => near.or(far).ok_or_else(|| {
                self.refuse("neither end is a whole segment with an axis, so give the length of a block".into())
            })?,
        };
        for (is_near, side) in [(true, self.near), (false, self.far)] {
            if block == 0 || side.bytes % block != 0 {
                let (block, whole, side) = (self.amount(block), self.amount(side.bytes), self.name(is_near));
                return Err(self.refuse(format!("a block of {block} does not divide the {whole} of {side}")));
            }
        }
        if block.checked_mul(count).is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(self.refuse(format!("{count} blocks of {} are too many", self.amount(block))));
        }
        Ok(block)
    }

    fn name(&self, is_near: bool) -> String {
        match (is_near, self.near.name) {
            (true, Some(name)) => format!("the local {name:?}"),
            (true, None) => "the local memory".into(),
            (false, _) => format!("the remote {:?}", self.far.name.unwrap_or_default()),
        }
    }

    fn amount(&self, bytes: usize) -> String {
        match self.dtype.size() {
            size if bytes == size => "1 element".into(),
            size if bytes.is_multiple_of(size) => format!("{} elements", bytes / size),
            _ => format!("{bytes} bytes"),
        }
    }

    #[cold]
    fn refuse(&self, reason: String) -> Error {
        Error::InvalidArgument(format!("cannot move blocks of {:?}: {reason}", self.far.name.unwrap_or_default()))
    }
}
