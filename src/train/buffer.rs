//! A growable buffer for values of any type.

use std::ops::{Deref, DerefMut};

use crate::{Error, Result};

/// Bytes that are aligned for every element type. Running out of memory is an error.
#[derive(Clone, Default)]
pub(crate) struct Buffer {
    words: Vec<u64>,
    len: usize,
}

impl Buffer {
    /// Bytes that this adds have unspecified values.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let more = len.div_ceil(8).saturating_sub(self.words.len());
        self.words.try_reserve(more).map_err(|_| out_of_memory(len))?;
        self.words.resize(self.words.len() + more, 0);
        self.len = len;
        Ok(())
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Adds `len` bytes of unspecified values, and returns them.
    pub fn grow(&mut self, len: usize) -> Result<&mut [u8]> {
        let start = self.len;
        self.resize(start.saturating_add(len))?;
        Ok(&mut self[start..])
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.grow(bytes.len()).map(|room| room.copy_from_slice(bytes))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    Error::Exhausted(format!("cannot allocate {bytes} bytes: out of memory"))
}
