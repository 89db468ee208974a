//! A [`Tensor`] whose layout has been checked, for code that cuts it into blocks or copies it.

use super::local::{self, sealed};
use super::tensor::{Memory, Walk};
use super::{Slice, Tensor};
use crate::error::{Error, Result};
use crate::memory::Stores;
use crate::memory::cuda::Gpu;
use crate::registry::{Byte, DType, MAX_DIMENSIONS, size_of_shape};

/// Every one of its elements lies inside its memory.
#[derive(Clone)]
pub(crate) struct View<'a> {
    memory: Memory<'a>,
    pub dtype: DType,
    pub shape: Vec<usize>,
    first: usize,
    strides: Vec<isize>,
    walk: Walk,
}

/// Equal for two views of the same elements, such as tied weights.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Identity(usize, DType, Vec<usize>, Vec<isize>);

impl<'a> View<'a> {
    /// Also gives the start that `tensor` was given, if any.
    pub fn of(tensor: Tensor<'a>, name: &str) -> Result<(Self, Option<Vec<usize>>)> {
        let Tensor { memory, dtype, shape, strides, start } = tensor;
        let (memory, size) = (memory?, dtype.size());
        let bytes = memory.span.len();
        let own = memory.entry.map(|entry| &entry.meta).filter(|own| own.bytes == bytes && own.dtype == dtype);
        let shape = shape.or_else(|| own.map(|own| own.shape.clone())).unwrap_or_else(|| vec![bytes / size]);
        let invalid = || {
            Error::InvalidArgument(format!("the {bytes} bytes given for {name:?} are not {dtype} of shape {shape:?}"))
        };
        let total = size_of_shape(&shape, dtype).filter(|_| shape.len() <= MAX_DIMENSIONS).ok_or_else(invalid)?;
        if strides.is_none() && total != bytes {
            return Err(invalid());
        }
        let step = |axis: usize| if total == 0 { 0 } else { shape[axis + 1..].iter().product::<usize>() as isize };
        let (first, strides) = strides.unwrap_or_else(|| (0, (0..shape.len()).map(step).collect()));
        let walk = Walk::strided(&shape, &strides, first, size, bytes).ok_or_else(invalid)?;
        Ok((Self { memory, dtype, shape, first, strides, walk }, start))
    }

    pub fn bytes(&self) -> usize {
        self.walk.left
    }

    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.memory.entry?.extent.gpu()
    }

    pub fn is_writable(&self) -> bool {
        self.memory.writable.is_some()
    }

    pub fn identity(&self) -> Identity {
        let address = self.memory.span.ptr().addr().wrapping_add(self.first.wrapping_mul(self.dtype.size()));
        Identity(address, self.dtype, self.shape.clone(), self.strides.clone())
    }

    /// Its block of `shape` from `start` on, which lies inside it and is not empty.
    pub fn block(&self, start: &[usize], shape: &[usize]) -> Tensor<'a> {
        let offset: isize = start.iter().zip(&self.strides).map(|(&index, &stride)| index as isize * stride).sum();
        let strides = Some((self.first.wrapping_add_signed(offset), self.strides.clone()));
        Tensor { memory: Ok(self.memory), dtype: self.dtype, shape: Some(shape.into()), strides, start: None }
    }

    /// Copies its elements row by row to `place`, which is as long.
    pub fn copy_to(&self, place: Slice<'_, Byte>, stores: Stores<'_>) -> Result<()> {
        let (into, mut walk) = (sealed::Destination::writable(place)?, self.walk.clone());
        while walk.left > 0 {
            let done = self.bytes() - walk.left;
            let (offset, len) = walk.take(usize::MAX);
            let from = sealed::Local { span: self.memory.span.part(offset, len), entry: self.memory.entry };
            let into = sealed::Local { span: into.span.part(done, len), ..into };
            match from.gpu().or(into.gpu()) {
                None => stores.copy(from.span, into.span),
                Some(_) => local::copy(into, from)?,
            }
        }
        Ok(())
    }
}
