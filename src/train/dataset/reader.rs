//! Reading RecordIO.

use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use super::chunk::{CHUNK_LIMIT, Flaw, HEADER, Header, Records, Stored, no_room};
use super::files;
use crate::train::disk::corrupt;
use crate::{Error, Result};

/// The chunks of a stream, unchecked beyond their headers.
pub(super) struct Chunks<R> {
    source: R,
    pub name: String,
    /// Of the next chunk.
    pub offset: u64,
    limit: usize,
    /// Whether the last error was that the stream ends inside a chunk.
    pub is_cut_off: bool,
}

impl<R: Read> Chunks<R> {
    pub fn new(source: R, name: String) -> Self {
        Self { source, name, offset: 0, limit: CHUNK_LIMIT, is_cut_off: false }
    }

    /// The buffer grows with what arrives, so a false size allocates nothing.
    fn read_up_to(&mut self, count: usize, into: &mut Vec<u8>) -> Result<usize> {
        into.clear();
        let read = self.source.by_ref().take(count as u64).read_to_end(into);
        read.map_err(|cause| match cause.kind() {
            ErrorKind::OutOfMemory => no_room(&self.name, self.offset),
            _ => Error::System(format!("cannot read {} at byte {}: {cause}", self.name, self.offset)),
        })
    }

    fn flawed(&mut self, flaw: Flaw) -> Error {
        self.is_cut_off = matches!(flaw, Flaw::CutOff(_));
        let (Flaw::CutOff(reason) | Flaw::Other(reason)) = flaw;
        corrupt(&self.name, self.offset, reason)
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let mut bytes = Vec::with_capacity(HEADER);
        if self.read_up_to(HEADER, &mut bytes)? == 0 {
            return Ok(None);
        }
        Header::parse(&bytes, self.limit).map(Some).map_err(|flaw| self.flawed(flaw))
    }

    /// Returns false at the end.
    pub fn read(&mut self, into: &mut Stored) -> Result<bool> {
        let Some(header) = self.header()? else { return Ok(false) };
        let present = self.read_up_to(header.stored, &mut into.bytes)?;
        if present < header.stored {
            return Err(self.flawed(header.cut_off(present)));
        }
        (into.offset, into.header) = (self.offset, header);
        self.offset += (HEADER + present) as u64;
        Ok(true)
    }

    /// Reads the next chunk through `buffer`, and checks it. Returns false at the end.
    pub fn load(&mut self, buffer: &mut Stored, records: &mut Records) -> Result<bool> {
        if !self.read(buffer)? {
            return Ok(false);
        }
        records.load(buffer, self.limit, &self.name).map(|()| true)
    }
}

impl Chunks<File> {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(files::open(path)?, path.display().to_string()))
    }

    pub fn seek(&mut self, offset: u64) -> Result<()> {
        self.offset =
            self.source.seek(SeekFrom::Start(offset)).map_err(|cause| files::failed("seek in", &self.name, cause))?;
        Ok(())
    }

    pub fn file_len(&self) -> Result<u64> {
        Ok(self.source.metadata().map_err(|cause| files::failed("read", &self.name, cause))?.len())
    }

    /// Steps over the next chunk of a file of `len` bytes.
    pub fn skip(&mut self, len: u64) -> Result<Option<Header>> {
        let Some(header) = self.header()? else { return Ok(None) };
        let payload = self.offset + HEADER as u64;
        if payload + header.stored as u64 > len {
            return Err(self.flawed(header.cut_off(len.saturating_sub(payload) as usize)));
        }
        self.seek(payload + header.stored as u64).map(|()| Some(header))
    }
}

/// Reads the records of a RecordIO file in order. No record of a chunk is given before the whole chunk is checked.
///
/// Damage is an [`Error::Corrupt`] with the offset of its chunk. After an error [`next_record`](Self::next_record)
/// repeats it, and the iterator ends.
pub struct RecordReader<R = File> {
    chunks: Chunks<R>,
    buffer: Stored,
    records: Records,
    error: Option<Error>,
}

impl RecordReader {
    /// Opens a file. An empty one has no records.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self::new(files::open(path)?, path.display().to_string()))
    }
}

impl<R: Read> RecordReader<R> {
    /// Reads any stream, which errors call `name`. It needs no buffering.
    pub fn new(source: R, name: impl Into<String>) -> Self {
        let chunks = Chunks::new(source, name.into());
        Self { chunks, buffer: Stored::default(), records: Records::default(), error: None }
    }

    /// Refuses chunks of more than `bytes`, where that is less than [`CHUNK_LIMIT`].
    #[must_use]
    pub fn chunk_limit(mut self, bytes: usize) -> Self {
        self.chunks.limit = bytes.min(CHUNK_LIMIT);
        self
    }

    /// The next record, without a copy, or `None` at the end.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<&[u8]>> {
        if self.records.left() == 0 {
            self.refill()?;
        }
        Ok(self.records.take())
    }

    /// Gives `take` the records that are left in this chunk, each after its length. There are none at the end.
    #[cfg(feature = "ffi")]
    pub(crate) fn next_run<T>(&mut self, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        self.refill()?;
        let run = take(self.records.rest())?;
        self.records.skip(u64::MAX);
        Ok(run)
    }

    fn refill(&mut self) -> Result<()> {
        while self.error.is_none() && self.records.left() == 0 {
            match self.chunks.load(&mut self.buffer, &mut self.records) {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.error = Some(error),
            }
        }
        self.error.clone().map_or(Ok(()), Err)
    }
}

impl<R: Read> Iterator for RecordReader<R> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.error.is_some() {
            return None;
        }
        self.refill().and_then(|()| self.records.take_copy()).transpose()
    }
}

impl<R> fmt::Debug for RecordReader<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecordReader").field(&self.chunks.name).finish()
    }
}
