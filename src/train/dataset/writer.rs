//! Writing RecordIO.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::chunk::{self, CHUNK_LIMIT, Compressor, PREFIX};
use super::{Owner, check_range, files};
use crate::memory::heap;
use crate::{Error, Result};

/// How a file is written.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct WriterOptions {
    /// Default: none.
    pub compressor: Compressor,
    /// The most bytes in a chunk before compression, unless one record has more. Default: 1 MiB.
    pub chunk_size: usize,
}

impl Default for WriterOptions {
    fn default() -> Self {
        Self { compressor: Compressor::None, chunk_size: 1 << 20 }
    }
}

impl WriterOptions {
    /// Sets the compressor.
    #[must_use]
    pub fn compressor(self, compressor: Compressor) -> Self {
        Self { compressor, ..self }
    }

    /// Sets the size of a chunk.
    #[must_use]
    pub fn chunk_size(self, chunk_size: usize) -> Self {
        Self { chunk_size, ..self }
    }

    fn check(&self) -> Result<()> {
        check_range("the chunk size", self.chunk_size, CHUNK_LIMIT)
    }
}

/// Writes records to a RecordIO file. Dropping it writes what is left, but only [`close`](Self::close) reports errors.
pub struct RecordWriter<W: Write = File> {
    sink: W,
    name: String,
    options: WriterOptions,
    payload: Vec<u8>,
    records: u32,
    encoded: Vec<u8>,
    /// A failed write may have left part of a chunk, after which nothing could be read.
    error: Option<Error>,
    owner: Owner,
}

impl RecordWriter {
    /// Creates a file, or empties the one that is there.
    pub fn create(path: impl AsRef<Path>, options: WriterOptions) -> Result<Self> {
        options.check()?;
        let name = path.as_ref().display().to_string();
        // Opening a pipe, or writing to it, could block for ever.
        if std::fs::metadata(&path).is_ok_and(|existing| existing.file_type().is_fifo()) {
            return Err(Error::InvalidArgument(format!("cannot create {name}: it is a pipe, and not a file")));
        }
        Self::new(File::create(path).map_err(|cause| files::failed("create", &name, cause))?, name, options)
    }
}

impl<W: Write> RecordWriter<W> {
    /// Writes to any stream, which errors call `name`. It needs no buffering.
    pub fn new(sink: W, name: impl Into<String>, options: WriterOptions) -> Result<Self> {
        options.check()?;
        let (name, owner) = (name.into(), Owner::here());
        Ok(Self { sink, name, options, payload: Vec::new(), records: 0, encoded: Vec::new(), error: None, owner })
    }

    /// Adds a record, which may be empty. One that cannot fit in [`CHUNK_LIMIT`], or in memory, is refused, and the
    /// writer goes on.
    pub fn write(&mut self, record: &[u8]) -> Result<()> {
        self.write_parts(&[record])
    }

    /// Adds the record that `parts` make when they are joined.
    pub(super) fn write_parts(&mut self, parts: &[&[u8]]) -> Result<()> {
        let (len, most) = (parts.iter().map(|part| part.len()).sum::<usize>(), CHUNK_LIMIT - PREFIX);
        if len > most {
            let name = &self.name;
            return Err(Error::InvalidArgument(format!(
                "a record of {len} bytes for {name} is over the limit of {most}"
            )));
        }
        if self.error.is_some() || self.payload.len() + PREFIX + len > self.options.chunk_size {
            self.flush()?;
        }
        heap::reserve(&mut self.payload, PREFIX + len)?;
        self.payload.extend_from_slice(&(len as u32).to_le_bytes());
        for part in parts {
            self.payload.extend_from_slice(part);
        }
        self.records += 1;
        Ok(())
    }

    /// Ends the chunk, so that a reader sees every record so far.
    pub fn flush(&mut self) -> Result<()> {
        self.flush_as(self.options.compressor)
    }

    pub(super) fn flush_as(&mut self, compressor: Compressor) -> Result<()> {
        self.owner.check("writer")?;
        if self.error.is_none() && self.records > 0 {
            let records = std::mem::take(&mut self.records);
            let (header, stored) = chunk::encode(&self.payload, records, compressor, &mut self.encoded);
            // This stands if the sink panics.
            self.error = Some(Error::Closed(format!("a write to {} was cut short", self.name)));
            let sink = &mut self.sink;
            let written = sink.write_all(&header).and_then(|()| sink.write_all(stored)).and_then(|()| sink.flush());
            self.payload.clear();
            self.error = written.err().map(|cause| files::failed("write", &self.name, cause));
        }
        self.error.clone().map_or(Ok(()), Err)
    }

    /// Writes what is left.
    pub fn close(mut self) -> Result<()> {
        self.flush()
    }
}

impl<W: Write> Drop for RecordWriter<W> {
    fn drop(&mut self) {
        if self.records > 0
            && let Err(error @ Error::System(_)) = self.flush()
        {
            tracing::error!("{error}");
        }
    }
}

impl<W: Write> fmt::Debug for RecordWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecordWriter").field(&self.name).finish()
    }
}
