//! A dataset's files, cut into tasks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::train::dataset::chunk::{Compressor, Header};
use crate::train::dataset::reader::Chunks;
use crate::train::dataset::sample::read_header;
use crate::{Error, Result};

const MAX_TASKS: usize = 4_000_000;
/// A later chunk is read to see whether it is a sample file's header only if it is this small, or as small as the
/// first.
const LARGEST_HEADER: u64 = 4096;
/// Of all paths together. With the tasks, they fit in one chunk of the stored state.
pub(super) const MAX_PATH_BYTES: usize = 64 << 20;

/// A path as bytes, since it need not be UTF-8.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct FileName(Vec<u8>);

impl FileName {
    pub fn new(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().into())
    }

    pub fn path(&self) -> &Path {
        OsStr::from_bytes(&self.0).as_ref()
    }
}

/// Consecutive chunks of one file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Task {
    pub file: u32,
    pub start: u64,
    pub end: u64,
    pub records: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Plan {
    pub files: Vec<FileName>,
    pub tasks: Vec<Task>,
    pub records: u64,
}

impl Plan {
    /// Reads the header of every chunk. Payloads are checked by the trainers that read them.
    pub fn index(files: Vec<FileName>, chunks_per_task: usize) -> Result<Self> {
        let mut tasks = Vec::new();
        for (file, name) in (0..).zip(&files) {
            let mut chunks = Chunks::open(name.path())?;
            let len = chunks.file_len()?;
            let largest_header = skip_sample_header(&mut chunks, len)?.then(|| chunks.offset.max(LARGEST_HEADER));
            while chunks.offset < len {
                let (start, mut end, mut records) = (chunks.offset, chunks.offset, 0);
                for _ in 0..chunks_per_task {
                    let Some(chunk) = chunks.skip(len)? else { break };
                    // Files that were joined end to end have further headers.
                    let next = chunks.offset;
                    if may_be_header(&chunk) && largest_header.is_some_and(|largest| next - end <= largest) {
                        chunks.seek(end)?;
                        let is_header = matches!(read_header(&mut chunks), Ok(Some(_)));
                        chunks.seek(next)?;
                        if is_header {
                            break;
                        }
                    }
                    (end, records) = (next, records + u64::from(chunk.records));
                }
                if chunks.offset == start {
                    return Err(Error::InvalidArgument(format!("{} shrank while it was indexed", chunks.name)));
                }
                if end == start {
                    continue;
                }
                if tasks.len() == MAX_TASKS {
                    return Err(Error::InvalidArgument(format!(
                        "the dataset has more than the limit of {MAX_TASKS} tasks; raise the master's chunks per task"
                    )));
                }
                tasks.push(Task { file, start, end, records });
            }
        }
        let records = tasks.iter().map(|task| task.records).sum();
        if records == 0 {
            let (count, first) = (files.len(), files.first().map_or(Path::new(""), FileName::path).display());
            return Err(Error::InvalidArgument(format!(
                "the dataset's {count} files, from {first} on, hold no record"
            )));
        }
        Ok(Self { files, tasks, records })
    }

    pub fn get(&self, task: u32) -> (&FileName, Task) {
        let task = self.tasks[task as usize];
        (&self.files[task.file as usize], task)
    }
}

/// A sample file's header is no sample, so no trainer gets it. Says whether the file starts with one.
fn skip_sample_header(chunks: &mut Chunks<std::fs::File>, len: u64) -> Result<bool> {
    let may_be_one = chunks.skip(len)?.is_some_and(|first| may_be_header(&first));
    chunks.seek(0)?;
    if may_be_one && read_header(chunks)?.is_some() { Ok(true) } else { chunks.seek(0).map(|()| false) }
}

fn may_be_header(chunk: &Header) -> bool {
    chunk.records == 1 && chunk.compressor == Compressor::None
}
