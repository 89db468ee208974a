//! Samples gathered by name.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::sample::{Sample, Schema, TensorRef, describe, no_such_tensor};
use crate::memory::heap;
use crate::{Element, Error, Result};

/// The tensors of one name, end to end.
#[derive(Default)]
struct Column {
    /// Words, so that any element type is aligned.
    data: Vec<u64>,
    /// The samples' shapes, end to end.
    extents: Vec<usize>,
    /// For each sample, where its bytes and its extents end.
    ends: Vec<(usize, usize)>,
    /// The number of samples and then their shape, while they all have the same.
    stacked: Option<Vec<usize>>,
}

impl Column {
    fn start(&self, sample: usize) -> (usize, usize) {
        sample.checked_sub(1).map_or((0, 0), |previous| self.ends[previous])
    }

    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.data)[..self.start(self.ends.len()).0]
    }

    fn get(&self, sample: usize) -> (&[usize], &[u8]) {
        let (start, end) = (self.start(sample), self.ends[sample]);
        (&self.extents[start.1..end.1], &self.bytes()[start.0..end.0])
    }

    /// Makes room for samples with this many bytes and extents in all.
    fn reserve(&mut self, samples: usize, bytes: usize, extents: usize) -> Result<()> {
        heap::reserve(&mut self.data, bytes.div_ceil(8))?;
        heap::reserve(&mut self.extents, extents)?;
        heap::reserve(&mut self.ends, samples)
    }

    /// Adds a sample for which there is room.
    fn push(&mut self, shape: &[usize], bytes: &[u8]) {
        let start = self.bytes().len();
        let end = start + bytes.len();
        self.data.resize(end.div_ceil(8), 0);
        bytemuck::cast_slice_mut(&mut self.data)[start..end].copy_from_slice(bytes);
        self.extents.extend_from_slice(shape);
        match &mut self.stacked {
            Some(stacked) if stacked[1..] == *shape => stacked[0] += 1,
            stacked => *stacked = self.ends.is_empty().then(|| [&[1], shape].concat()),
        }
        self.ends.push((end, self.extents.len()));
    }
}

/// Consecutive samples of one epoch, from a [`Feeder`](super::Feeder).
pub struct Batch {
    schema: Arc<Schema>,
    /// In name order.
    columns: Vec<Column>,
    len: usize,
    epoch: u64,
}

impl Batch {
    pub(super) fn new(schema: &Arc<Schema>, epoch: u64) -> Self {
        Self { schema: schema.clone(), columns: schema.iter().map(|_| Column::default()).collect(), len: 0, epoch }
    }

    /// A batch of this one sample.
    #[cfg(feature = "ffi")]
    pub(crate) fn of(sample: &Sample<'_>) -> Result<Self> {
        let schema = sample.tensors().map(|(name, tensor)| (name.into(), tensor.dtype())).collect();
        let mut batch = Self::new(&Arc::new(schema), 0);
        batch.push(sample).map(|()| batch)
    }

    /// After an error the batch is of no more use, as with [`extend`](Self::extend).
    pub(super) fn push(&mut self, sample: &Sample<'_>) -> Result<()> {
        for (column, (_, tensor)) in self.columns.iter_mut().zip(sample.tensors()) {
            column.reserve(1, tensor.bytes().len(), tensor.shape().len())?;
            column.push(tensor.shape(), tensor.bytes());
        }
        self.len += 1;
        Ok(())
    }

    pub(super) fn extend(&mut self, from: &Self, samples: Range<usize>) -> Result<()> {
        for (column, source) in self.columns.iter_mut().zip(&from.columns) {
            let (start, end) = (source.start(samples.start), source.start(samples.end));
            column.reserve(samples.len(), end.0 - start.0, end.1 - start.1)?;
            for sample in samples.clone() {
                let (shape, bytes) = source.get(sample);
                column.push(shape, bytes);
            }
        }
        self.len += samples.len();
        Ok(())
    }

    /// The number of samples, which is never zero.
    #[allow(clippy::len_without_is_empty, reason = "no batch is empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The epoch that it belongs to, from 0.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The names of its tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.schema.keys().map(String::as_str)
    }

    fn column(&self, name: &str) -> Result<(crate::DType, &Column)> {
        let found = self.schema.iter().zip(&self.columns).find(|((own, _), _)| *own == name);
        found.map(|((_, &dtype), column)| (dtype, column)).ok_or_else(|| no_such_tensor(name, self.names()))
    }

    /// The samples' tensors of this name, stacked along a new first dimension. It is an error if their shapes differ.
    pub fn get_tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        let (dtype, column) = self.column(name)?;
        let shape = column.stacked.as_ref().ok_or_else(|| {
            let (first, mut shapes) = (column.get(0).0, (1..self.len).map(|sample| column.get(sample).0));
            let other = shapes.find(|shape| *shape != first).unwrap_or_default();
            Error::InvalidArgument(format!(
                "{name:?} cannot be stacked, because this batch has shapes {first:?} and {other:?}; take it with `ragged`"
            ))
        })?;
        Ok(TensorRef::from_bytes(dtype, shape, column.bytes()))
    }

    /// Each sample's tensor of this name, whatever their shapes.
    pub fn ragged(&self, name: &str) -> Result<Vec<TensorRef<'_>>> {
        let (dtype, column) = self.column(name)?;
        let tensors = (0..self.len).map(|sample| column.get(sample));
        heap::collect(tensors.map(|(shape, bytes)| TensorRef::from_bytes(dtype, shape, bytes)))
    }

    /// The elements of the samples' tensors of this name, end to end, without a copy.
    pub fn values<T: Element>(&self, name: &str) -> Result<&[T]> {
        let (dtype, column) = self.column(name)?;
        dtype.check(T::DTYPE, name).map(|()| bytemuck::cast_slice(column.bytes()))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} samples of {}, epoch {})", self.len, describe(&*self.schema), self.epoch)
    }
}
