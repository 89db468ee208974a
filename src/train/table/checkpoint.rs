//! Moving a table between its shards and a file at the calling rank, a column at a time.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io;
use std::mem::take;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Init;
use super::client::Client;
use super::format::{Column, Header, corrupt, unreadable};
use super::protocol::{KEYS, STEPS, ShardRequest};
use crate::memory::heap;
use crate::sys::draft::Draft;
use crate::train::buffer::Buffer;
use crate::{DType, Error, Result};

/// How much of a file is read and dealt out at once.
const BLOCK: usize = 4 << 20;

/// The file that a checkpoint stored at `path` replaces. Links are followed, so that a link stays a link.
fn resolve_target(path: &Path) -> io::Result<PathBuf> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    if fs::metadata(&target).is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("something other than a file has that name"));
    }
    Ok(target)
}

impl Client {
    pub fn store(&mut self, path: &Path) -> Result<()> {
        self.or_undo(&self.all(), ShardRequest::Forget, |client| client.write_checkpoint(path))
    }

    /// Has every shard hold a copy of itself after the same sync step, and returns the initialiser.
    ///
    /// No step can pass a worker's call, but any other rank may find one at some shards and not at the rest.
    fn snapshot(&mut self) -> Result<(Init, u64)> {
        let deadline = self.node.deadline();
        loop {
            self.ask(&self.all(), ShardRequest::Snapshot)?;
            let states = self.streams.iter().map(|stream| postcard::from_bytes(&stream.body));
            let states: Vec<(u64, Init, u64)> = states
                .collect::<Result<_, _>>()
                .map_err(|_| Error::Protocol("a table's server sent a malformed snapshot".into()))?;
            if states.iter().all(|state| state.0 == states[0].0) {
                return Ok((states[0].1, states[0].2));
            }
            let what = || format!("the shards of table {:?} to be at the same step", self.spec.name);
            deadline.pause(Duration::from_millis(1), what)?;
        }
    }

    fn write_checkpoint(&mut self, path: &Path) -> Result<()> {
        let failed = |cause| Error::System(format!("cannot write checkpoint {}: {cause}", path.display()));
        let target = resolve_target(path).map_err(failed)?;
        let draft = Draft::unnamed(&target).map_err(failed)?;
        let (init, seed) = self.snapshot()?;
        let mut header = Header::new(&self.spec, self.total(), init, seed);
        let start = header.encode(&self.spec).len();
        for column in &mut header.columns {
            let (mut checksum, mut written) = (crc32fast::Hasher::new(), 0);
            // An array has one count of steps. Its shards differ in theirs only by the adds that are in flight.
            let shards = if self.spec.is_array() && column.number == STEPS { 1 } else { self.streams.len() };
            for shard in 0..shards {
                self.ask(&[shard], ShardRequest::Fetch { column: column.number })?;
                let body = take(&mut self.streams[shard].body);
                let bytes = match column.dtype {
                    DType::U32 => Cow::Owned(heap::collect((0..body.len() / 2).map(|at| body[at / 4 * 8 + at % 4]))?),
                    _ => Cow::Borrowed(&*body),
                };
                draft.file.write_all_at(&bytes, (start + column.offset + written) as u64).map_err(failed)?;
                checksum.update(&bytes);
                written += bytes.len();
            }
            if written != column.bytes() {
                return Err(Error::Protocol(format!("a table's servers sent {written} bytes of {:?}", column.name)));
            }
            column.checksum = Some(checksum.finalize());
        }
        draft.file.write_all_at(&header.encode(&self.spec), 0).map_err(failed)?;
        if let Ok(existing) = fs::metadata(&target) {
            // Some file systems have no permissions to keep.
            let _ = draft.file.set_permissions(existing.permissions());
        }
        draft.replace_durably().map_err(failed)?;
        Ok(())
    }

    pub fn load(&mut self, path: &Path) -> Result<()> {
        // Opening a pipe would wait for its writer.
        if !fs::metadata(path).map_err(|cause| unreadable(path, cause))?.is_file() {
            return Err(Error::InvalidArgument(format!("cannot read checkpoint {}: it is not a file", path.display())));
        }
        let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
        let ((header, start), shards) = (Header::read(&file, path, &self.spec)?, self.all());
        // A load that timed out may have left columns at the shards.
        self.ask(&shards, ShardRequest::Forget)?;
        let mut owners = Vec::new();
        self.or_undo(&shards, ShardRequest::Forget, |client| {
            header.columns.iter().try_for_each(|column| client.offer(&file, path, start, column, &mut owners))?;
            client.ask(&shards, ShardRequest::Prepare { init: header.init, seed: header.seed })
        })?;
        self.conclude(&shards, ShardRequest::Install, &[])
    }

    /// Sends each shard its part of a column. The keys fill `owners` with each row's shard, for the columns after.
    fn offer(&mut self, file: &File, path: &Path, start: u64, column: &Column, owners: &mut Vec<u32>) -> Result<()> {
        let (spec, shards, start) = (self.spec.clone(), self.all(), start + column.offset as u64);
        let unit = if spec.is_array() || column.number <= STEPS { column.dtype.size() } else { spec.row_bytes() };
        let (block_bytes, mut block) = (BLOCK.next_multiple_of(unit), Buffer::default());
        let mut checksum = crc32fast::Hasher::new();
        for at in (0..column.bytes()).step_by(block_bytes) {
            block.resize(block_bytes.min(column.bytes() - at))?;
            file.read_exact_at(&mut block, start + at as u64).map_err(|cause| unreadable(path, cause))?;
            checksum.update(&block);
            let request = ShardRequest::Offer { column: column.number };
            if spec.is_array() {
                self.round(&shards, |shard, stream, _| {
                    let (span, inside) = (spec.span(shard), |edge: usize| edge.saturating_sub(at).min(block.len()));
                    let part =
                        if column.number == STEPS { &block } else { &block[inside(span.start)..inside(span.end)] };
                    stream.send(request.clone(), &[part])
                })?;
                continue;
            }
            for share in &mut self.shares {
                share.scratch.truncate(0);
            }
            if column.number == KEYS {
                heap::reserve(owners, block.len() / unit)?;
            }
            for (row, mut bytes) in (at / unit..).zip(block.chunks_exact(unit)) {
                let mut key = [0; 8];
                if column.number == KEYS {
                    key[..unit].copy_from_slice(bytes);
                    owners.push(spec.owner(u64::from_le_bytes(key)) as u32);
                    bytes = &key;
                }
                self.shares[owners[row] as usize].scratch.append(bytes)?;
            }
            self.round(&shards, |_, stream, share| stream.send(request.clone(), &[&share.scratch]))?;
        }
        if column.checksum.is_some_and(|expected| expected != checksum.finalize()) {
            return Err(corrupt(path, start, format!("tensor {:?} is damaged: its checksum differs", column.name)));
        }
        Ok(())
    }
}
