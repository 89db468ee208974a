//! The named tensors that a call takes and gives.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::train::buffer::Buffer;
use crate::{DType, Element, Error, Result};

const MAX_DIMENSIONS: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    dtype: DType,
    shape: Vec<usize>,
    offset: usize,
}

impl Entry {
    fn bytes(&self) -> Option<usize> {
        self.shape.iter().try_fold(self.dtype.size(), |bytes, &extent| bytes.checked_mul(extent))
    }
}

pub(super) type Entries = BTreeMap<String, Entry>;

/// Named tensors, each with its own element type and shape, in one buffer.
///
/// ```
/// # use farwrite::train::service::Tensors;
/// let tensors = Tensors::new().with("x", &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?.with("label", &[], &[7u8])?;
/// assert_eq!(tensors.get::<f32>("x")?[3], 4.0);
/// assert_eq!(tensors.shape("x")?, [2, 2]);
/// # Ok::<(), farwrite::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Tensors {
    pub(super) entries: Entries,
    pub(super) data: Buffer,
}

impl Tensors {
    /// No tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks what a peer sent.
    pub(super) fn received(entries: Entries, data: Buffer) -> Result<Self> {
        let fits = |entry: &Entry| {
            let end = entry.bytes().and_then(|bytes| bytes.checked_add(entry.offset));
            entry.offset.is_multiple_of(8) && end.is_some_and(|end| end <= data.len())
        };
        match entries.iter().find(|(_, entry)| !fits(entry)) {
            Some((name, _)) => Err(Error::Protocol(format!("tensor {name:?} lies outside its message"))),
            None => Ok(Self { entries, data }),
        }
    }

    /// Adds a copy of `values`, row by row, under a new name. An empty shape is a scalar.
    pub fn insert<T: Element>(&mut self, name: &str, shape: &[usize], values: &[T]) -> Result<()> {
        self.insert_bytes(name, T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// As [`insert`](Self::insert), for chaining.
    pub fn with<T: Element>(mut self, name: &str, shape: &[usize], values: &[T]) -> Result<Self> {
        self.insert(name, shape, values).map(|()| self)
    }

    /// As [`insert`](Self::insert), for a type that is known at run time.
    pub fn insert_bytes(&mut self, name: &str, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
        let invalid = |reason: String| Err(Error::InvalidArgument(format!("cannot add tensor {name:?}: {reason}")));
        if shape.len() > MAX_DIMENSIONS {
            return invalid(format!("{} dimensions are over the limit of {MAX_DIMENSIONS}", shape.len()));
        }
        let entry = Entry { dtype, shape: shape.into(), offset: self.data.len() };
        if entry.bytes() != Some(bytes.len()) {
            return invalid(format!("{} elements of {dtype} do not have shape {shape:?}", bytes.len() / dtype.size()));
        }
        if name.contains('\0') {
            return invalid("its name contains a NUL".into());
        }
        if self.entries.contains_key(name) {
            return invalid("there is one of that name already".into());
        }
        self.data.grow(bytes.len().next_multiple_of(8))?[..bytes.len()].copy_from_slice(bytes);
        self.entries.insert(name.into(), entry);
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| {
            let names: Vec<_> = self.names().take(32).collect();
            Error::InvalidArgument(format!("there is no tensor named {name:?} among {names:?}"))
        })
    }

    /// The elements of a tensor. It is an error if there is none of this name, or if it holds another type.
    pub fn get<T: Element>(&self, name: &str) -> Result<&[T]> {
        let actual = self.dtype(name)?;
        if actual != T::DTYPE {
            return Err(Error::TypeMismatch { name: name.into(), actual: actual.name(), requested: T::DTYPE.name() });
        }
        self.bytes(name).map(bytemuck::cast_slice)
    }

    /// The bytes of a tensor of any type.
    pub fn bytes(&self, name: &str) -> Result<&[u8]> {
        self.entry(name).map(|entry| &self.data[entry.offset..][..entry.bytes().expect("it was checked")])
    }

    /// A tensor's element type.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        self.entry(name).map(|entry| entry.dtype)
    }

    /// A tensor's extents, outermost first.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        self.entry(name).map(|entry| &entry.shape[..])
    }

    /// The names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.entries.iter().map(|(name, entry)| (name, (entry.dtype, &entry.shape)))).finish()
    }
}
