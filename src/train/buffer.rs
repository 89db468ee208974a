//! A growable buffer for values of any type.

use std::ops::{Deref, DerefMut};

use crate::Result;
use crate::memory::heap;

/// The most bytes that a buffer keeps between uses.
pub(crate) const WORTH_KEEPING: usize = 1 << 20;

/// Bytes that are aligned for every element type. Running out of memory is an error.
#[derive(Clone, Default)]
pub(crate) struct Buffer {
    words: Vec<u64>,
    len: usize,
}

impl Buffer {
    /// Its pages are not touched until they are used.
    pub fn zeroed(len: usize) -> Result<Self> {
        heap::zeroed(len.div_ceil(8)).map(|words| Self { words, len })
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut copy = Self::zeroed(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(copy)
    }

    /// Bytes that this adds have unspecified values.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let more = len.div_ceil(8).saturating_sub(self.words.len());
        heap::reserve(&mut self.words, more)?;
        self.words.resize(self.words.len() + more, 0);
        self.len = len;
        Ok(())
    }

    /// Makes it `len` bytes of unspecified values, without copying the old ones.
    pub fn replace(&mut self, len: usize) -> Result<()> {
        if len.div_ceil(8) > self.words.len() {
            *self = Self::default();
            *self = Self::zeroed(len)?;
        }
        self.len = len;
        Ok(())
    }

    /// Lets go of its memory, unless that is little enough to keep for the next use.
    pub fn trim(&mut self) {
        if self.words.capacity() * 8 > WORTH_KEEPING {
            *self = Self::default();
        }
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
