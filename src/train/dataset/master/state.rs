//! All that a master remembers, and its stored form.
//!
//! That form is RecordIO: a record with the format's name and version, one with a snapshot, and then one for each
//! change since. So saving a lease costs the same however many tasks there are.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use super::tasks::{Lease, Outcome, TaskQueue};
use crate::Result;
use crate::train::dataset::chunk::{HEADER, Records, Stored};
use crate::train::dataset::reader::Chunks;
use crate::train::dataset::{CHUNK_LIMIT, RecordWriter, WriterOptions};
use crate::train::disk::corrupt;

const FORMAT: &str = "farwrite-master ";
const VERSION: &str = "1";
/// How many dropped tasks are remembered in full.
const DETAILS: usize = 1000;
/// For how many passes that dropped tasks their number is remembered.
const TALLIES: usize = 100_000;
const MAX_REASON: usize = 5000;

/// A task that failed too often, and was left out of a pass.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DroppedTask {
    /// The pass. The next tries the task again.
    pub pass_number: u64,
    /// Its file.
    pub path: PathBuf,
    /// Where its first chunk starts.
    pub offset: u64,
    /// How many of its records may not have been delivered.
    pub records: u64,
    /// Its last failure.
    pub reason: String,
}

impl fmt::Display for DroppedTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pass_number: pass, path, offset, records, reason } = self;
        write!(f, "pass {pass} dropped {records} records of the task at byte {offset} of {}: {reason}", path.display())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    Leased { task: u32 },
    Ended { id: u64, outcome: Outcome, reason: String },
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// Tells a master that went on from stored state from one that began afresh.
    pub id: u64,
    /// Empty until the dataset is set.
    pub plan: Plan,
    pub queue: TaskQueue,
    /// The latest dropped tasks, with the reasons.
    dropped: VecDeque<(Lease, String)>,
    /// How many tasks each pass dropped, if any.
    tallies: BTreeMap<u64, u32>,
}

impl State {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            plan: Plan::default(),
            queue: TaskQueue::new(0, 0),
            dropped: VecDeque::new(),
            tallies: BTreeMap::new(),
        }
    }

    /// Ends a lease, and returns its task if that is dropped.
    pub fn end(&mut self, id: u64, outcome: Outcome, reason: &str) -> Option<DroppedTask> {
        let lease = self.queue.report(id, outcome)?;
        let entry = (lease, reason[..reason.floor_char_boundary(MAX_REASON)].to_owned());
        let task = self.describe(&entry);
        self.dropped.push_back(entry);
        self.dropped.drain(..self.dropped.len().saturating_sub(DETAILS));
        *self.tallies.entry(lease.pass).or_default() += 1;
        if self.tallies.len() > TALLIES {
            self.tallies.pop_first();
        }
        Some(task)
    }

    fn describe(&self, (lease, reason): &(Lease, String)) -> DroppedTask {
        let (name, task) = self.plan.get(lease.task);
        let records = task.records.saturating_sub(lease.delivered);
        DroppedTask {
            pass_number: lease.pass,
            path: name.path().into(),
            offset: task.start,
            records,
            reason: reason.clone(),
        }
    }

    pub fn dropped(&self) -> impl Iterator<Item = DroppedTask> {
        self.dropped.iter().map(|entry| self.describe(entry))
    }

    pub fn dropped_in(&self, pass: u64) -> u32 {
        self.tallies.get(&pass).copied().unwrap_or(0)
    }

    /// The start of the stored form.
    pub fn snapshot(&self) -> Result<Vec<u8>> {
        to_chunks([format!("{FORMAT}{VERSION}").into_bytes(), super::encode(self)])
    }

    /// Reads the stored form, which errors call `name`. Only its last chunk may be cut off: nobody was told of that.
    pub fn restore(bytes: &[u8], name: &str) -> Result<Self> {
        let (mut chunks, mut chunk, mut records) =
            (Chunks::new(bytes, name.into()), Stored::default(), Records::default());
        chunks.load(&mut chunk, &mut records)?;
        let version = records.take().and_then(|first| first.strip_prefix(FORMAT.as_bytes()));
        let version = version.ok_or_else(|| corrupt(name, 0, "this is not a dataset master's state"))?;
        if version != VERSION.as_bytes() {
            let found = version[..version.len().min(20)].escape_ascii();
            return Err(corrupt(
                name,
                0,
                format!("the state has version {found}, and this release reads version {VERSION}"),
            ));
        }
        let state = records.take().and_then(|record| postcard::from_bytes(record).ok()).filter(Self::is_sound);
        let mut state = state.ok_or_else(|| corrupt(name, 0, "the snapshot of the state is damaged"))?;
        loop {
            match chunks.load(&mut chunk, &mut records) {
                Ok(true) => {}
                Ok(false) => return Ok(state),
                Err(error) if chunks.is_cut_off && !has_false_length(&bytes[chunks.offset as usize..]) => {
                    tracing::warn!("{error}; going on from the change before it");
                    return Ok(state);
                }
                Err(error) => return Err(error),
            }
            if !records.iter().all(|record| postcard::from_bytes(record).is_ok_and(|change| state.replay(change))) {
                return Err(corrupt(name, chunk.offset, "a change does not follow from the state before it"));
            }
        }
    }

    fn replay(&mut self, change: Change) -> bool {
        match change {
            Change::Leased { task } => self.queue.lease(Duration::ZERO).is_some_and(|lease| lease.task == task),
            Change::Ended { id, outcome, reason } => {
                let is_held = self.queue.is_held(id);
                self.end(id, outcome, &reason);
                is_held
            }
        }
    }

    fn is_sound(&self) -> bool {
        let Plan { files, tasks, .. } = &self.plan;
        self.queue.is_sound(tasks.len())
            && tasks.iter().all(|task| (task.file as usize) < files.len())
            && self.dropped.iter().all(|(lease, _)| (lease.task as usize) < tasks.len())
    }
}

/// Whether a chunk that runs past the end only claims to: its bytes are all there, or a sound chunk follows it.
fn has_false_length(tail: &[u8]) -> bool {
    let is_sound =
        |at| Chunks::new(&tail[at..], String::new()).load(&mut Stored::default(), &mut Records::default()) == Ok(true);
    let is_whole = tail.len() > HEADER && tail[4..8] == crc32fast::hash(&tail[HEADER..]).to_le_bytes();
    is_whole || (HEADER..tail.len()).filter(|&at| tail[at..].starts_with(&tail[..4])).any(is_sound)
}

pub(super) fn to_chunks(records: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer =
        RecordWriter::new(&mut bytes, "the master's state", WriterOptions::default().chunk_size(CHUNK_LIMIT))?;
    records.into_iter().try_for_each(|record| writer.write(&record))?;
    writer.close().map(|()| bytes)
}
