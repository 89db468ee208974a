//! A trainer's side: it leases a task, reads the file itself, and reports when it is asked for the record after.

use std::fmt;
use std::fs::File;
use std::path::Path;

use super::connection::MasterConnection;
use super::plan::{FileName, MAX_PATH_BYTES, Task};
use super::protocol::{MasterReply, MasterRequest, MasterStatus, Report};
use super::tasks::{Lease, Outcome};
use crate::train::dataset::chunk::{Records, Stored};
use crate::train::dataset::reader::Chunks;
use crate::train::dataset::{Owner, files};
use crate::train::disk::corrupt;
use crate::{Config, Deadline, Error, Result};

/// A task in hand.
struct Held {
    lease: Lease,
    file: FileName,
    task: Task,
    chunks: Option<Chunks<File>>,
    /// Records in the chunks loaded so far.
    loaded: u64,
}

impl Held {
    /// Loads its next chunk, and returns false after the last.
    fn load(&mut self, buffer: &mut Stored, records: &mut Records) -> Result<bool> {
        let chunks = match &mut self.chunks {
            Some(chunks) => chunks,
            None => {
                let chunks = self.chunks.insert(Chunks::open(self.file.path())?);
                chunks.seek(self.task.start)?;
                chunks
            }
        };
        let offset = chunks.offset;
        if offset < self.task.end && chunks.load(buffer, records)? {
            let skipped = self.lease.delivered.saturating_sub(self.loaded);
            self.loaded += u64::from(records.left());
            records.skip(skipped);
            return Ok(true);
        }
        if (offset, self.loaded) == (self.task.end, self.task.records) {
            return Ok(false);
        }
        Err(corrupt(&chunks.name, offset, "the file has changed since the dataset was set"))
    }
}

/// A trainer's connection to a [`Master`](super::Master). The trainer reads the files itself, at the master's paths.
///
/// If the master goes away, calls wait for it or its successor. A call that timed out or was interrupted can be made
/// again. Dropping a client gives back the rest of its task, so that no record is delivered twice.
pub struct MasterClient {
    connection: MasterConnection,
    /// The first pass that it has not seen the end of. Known once it has reached a master.
    pass: Option<u64>,
    held: Option<Held>,
    buffer: Stored,
    records: Records,
    /// How the last lease ended, until a master has heard it.
    report: Option<Report>,
    owner: Owner,
}

impl MasterClient {
    /// Connects to the master at `host:port`, or to whichever leads in `etcd://host:port,host:port/prefix`.
    pub fn connect(address: &str) -> Result<Self> {
        Self::connect_with(address, &Config::default())
    }

    /// As [`connect`](Self::connect), with settings. The transport is always TCP.
    pub fn connect_with(address: &str, config: &Config) -> Result<Self> {
        let mut client = Self::unconnected(address, config)?;
        client.join().map(|_| client)
    }

    /// A client that reaches the master at its first call.
    pub(crate) fn unconnected(address: &str, config: &Config) -> Result<Self> {
        let (connection, (buffer, records)) = (MasterConnection::new(address, config)?, Default::default());
        Ok(Self { connection, pass: None, held: None, buffer, records, report: None, owner: Owner::here() })
    }

    /// Reaches the master if it never has, and returns the number of the next pass.
    pub(crate) fn join(&mut self) -> Result<u64> {
        if self.pass.is_none() {
            self.owner.check("client")?;
            self.pass = Some(self.connection.connect(&self.connection.deadline())?.pass);
        }
        Ok(self.pass_number())
    }

    fn ask(&mut self, request: &MasterRequest) -> Result<MasterReply> {
        self.owner.check("client")?;
        self.connection.ask(request, &self.connection.deadline())
    }

    /// Gives the master its files, as paths or globs, which are expanded here. Every trainer may call it.
    ///
    /// The first dataset that a master gets is the one that it keeps. Returns whether that is these files.
    pub fn set_dataset(&mut self, files: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<bool> {
        let paths = files::expand(files)?;
        let bytes: usize = paths.iter().map(|path| path.as_os_str().len()).sum();
        if bytes > MAX_PATH_BYTES {
            return Err(Error::InvalidArgument(format!(
                "the paths take {bytes} bytes, over the limit of {MAX_PATH_BYTES}"
            )));
        }
        let request = MasterRequest::SetDataset(paths.iter().map(|path| FileName::new(path)).collect());
        let MasterReply::Dataset(is_same) = self.ask(&request)? else { return Err(self.connection.violation()) };
        if !is_same {
            tracing::warn!("the dataset master at {} already has other files, and keeps them", self.connection.name);
        }
        Ok(is_same)
    }

    /// The pass that [`next_pass`](Self::next_pass) reads: the master's at connection, then the one after each end.
    pub fn pass_number(&self) -> u64 {
        self.pass.unwrap_or(0)
    }

    /// This trainer's share of the first pass that it has not read to the end.
    pub fn next_pass(&mut self) -> Pass<'_> {
        self.pass(self.pass_number())
    }

    /// This trainer's share of pass `number`, from 0. It is empty if that pass is over, so trainers that loop over
    /// the same numbers end together, however late they start. A pass that has not begun is an error.
    pub fn pass(&mut self, number: u64) -> Pass<'_> {
        Pass { client: self, number, has_ended: false }
    }

    /// Where the master stands, and which tasks it has dropped.
    pub fn status(&mut self) -> Result<MasterStatus> {
        MasterStatus::from_reply(self.ask(&MasterRequest::Status)?).ok_or_else(|| self.connection.violation())
    }

    /// Gives up the task in hand, as far as it has got.
    fn release(&mut self, failure: Option<&Error>) {
        let Some(Held { lease, task, loaded, .. }) = self.held.take() else { return };
        let delivered = loaded - u64::from(self.records.left());
        self.records.skip(u64::MAX);
        let outcome = match failure {
            Some(_) => Outcome::Failed { delivered },
            None if delivered == task.records => Outcome::Done,
            None => Outcome::Returned { delivered },
        };
        self.report =
            Some(Report { lease: lease.id, outcome, reason: failure.map(Error::to_string).unwrap_or_default() });
    }

    /// Makes sure of a record of `pass`, and returns false if that pass is over.
    fn refill(&mut self, pass: u64) -> Result<bool> {
        self.owner.check("client")?;
        match self.held.as_ref().map(|held| held.lease.pass) {
            Some(own) if own > pass => return Ok(false),
            Some(own) if own < pass => self.release(None),
            _ => {}
        }
        let deadline = self.connection.deadline();
        while self.records.left() == 0 {
            let Some(held) = &mut self.held else {
                if self.lease(pass, &deadline)? {
                    continue;
                }
                return Ok(false);
            };
            match held.load(&mut self.buffer, &mut self.records) {
                Ok(true) => {}
                Ok(false) => self.release(None),
                // Every trainer would meet this damage, so it is for the master to count, and to report in the end.
                Err(error @ Error::Corrupt { .. }) => {
                    tracing::warn!("{error}");
                    self.release(Some(&error));
                }
                // The fault may be this host's, and going on would fail every task of the pass.
                Err(error) => {
                    self.release(Some(&error));
                    let _ = self.ask(&MasterRequest::Report(self.report.clone()));
                    return Err(error);
                }
            }
        }
        Ok(true)
    }

    /// Returns false if the pass is over.
    fn lease(&mut self, pass: u64, deadline: &Deadline) -> Result<bool> {
        let mut awaited = None;
        loop {
            let reply = self.connection.ask(&MasterRequest::Next { report: self.report.clone(), pass }, deadline);
            let reply = reply.map_err(|error| match (error, awaited.take()) {
                (Error::Timeout { after, .. }, Some(what)) if self.connection.is_connected() => {
                    Error::Timeout { what, after }
                }
                (error, _) => error,
            })?;
            self.report = None;
            match reply {
                MasterReply::Leased { lease, file, task } => {
                    self.held = Some(Held { lease, file, task, chunks: None, loaded: 0 });
                    self.pass = Some(pass);
                    return Ok(true);
                }
                MasterReply::Wait(what) => {
                    awaited = Some(format!("{what}, at the dataset master at {}", self.connection.name))
                }
                MasterReply::Over(losses) => {
                    self.pass = self.pass.max(Some(pass + 1));
                    return losses.map_or(Ok(false), |text| Err(Error::Exhausted(text)));
                }
                _ => return Err(self.connection.violation()),
            }
        }
    }

    /// The records of `pass` that are left in this chunk, each after its length. None are left when the pass is
    /// over. They count as delivered only when they are consumed.
    #[cfg(feature = "ffi")]
    pub(crate) fn peek_run(&mut self, pass: u64) -> Result<&[u8]> {
        Ok(if self.refill(pass)? { self.records.rest() } else { &[] })
    }

    /// Takes `count` records of that run as handed to the trainer.
    #[cfg(feature = "ffi")]
    pub(crate) fn consume(&mut self, count: u64) {
        self.records.skip(count);
    }
}

impl Drop for MasterClient {
    fn drop(&mut self) {
        if self.owner.check("client").is_err() {
            return self.connection.disown();
        }
        self.release(None);
        // If the master does not hear this, the task is delivered again.
        // An interruption may be why it is dropped, and must not cut the report short.
        crate::interruptible(|| false, || self.connection.take_leave(self.report.take()));
    }
}

impl fmt::Debug for MasterClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MasterClient")
            .field("master", &self.connection.name)
            .field("pass", &self.pass_number())
            .finish()
    }
}

/// One trainer's records of one pass. It ends when the whole pass does, so it may wait for other trainers, and take
/// over their tasks if they die.
///
/// If the pass dropped tasks, it ends with an [`Error::Exhausted`] that names them, and the next pass can be read as
/// usual. After any other error, the same pass can be taken from the client again and goes on where it was.
#[derive(Debug)]
#[must_use = "a pass reads nothing until it is iterated"]
pub struct Pass<'a> {
    client: &'a mut MasterClient,
    number: u64,
    /// For the iterator, which gives one error at most.
    has_ended: bool,
}

impl Pass<'_> {
    /// The next record, without a copy, or `None` at the end of the pass.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<&[u8]>> {
        Ok(if self.has_record()? { self.client.records.take() } else { None })
    }

    #[inline]
    fn has_record(&mut self) -> Result<bool> {
        let is_ready = self.client.records.left() > 0 && self.client.pass == Some(self.number);
        Ok(is_ready || self.client.refill(self.number)?)
    }
}

impl Iterator for Pass<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_ended {
            return None;
        }
        let item =
            self.has_record().and_then(|has| if has { self.client.records.take_copy() } else { Ok(None) }).transpose();
        self.has_ended = !matches!(item, Some(Ok(_)));
        item
    }
}
