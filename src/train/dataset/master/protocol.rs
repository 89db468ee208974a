//! What clients and the master say to each other. A client asks, and the master answers each request in order.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::plan::{FileName, MAX_PATH_BYTES, Task};
use super::state::DroppedTask;
use super::tasks::{Lease, Outcome};
use crate::memory::heap;
use crate::{Config, Error, Node, Peer, Receiver, Result, Sender, Transport, tags};

pub(super) const VERSION: u32 = 1;
/// A message goes in parts of this size, and ends with a shorter one.
const PART: usize = 16 << 10;
const MAX_MESSAGE: usize = 2 * MAX_PATH_BYTES;

/// A master's or a client's node. Messages are few and small, so they go over TCP whatever the trainers use.
pub(super) fn listen(address: &str, config: &Config) -> Result<Node> {
    let mut config = config.clone();
    config.transport = Some(Transport::Tcp);
    Node::listen_with(address, &config)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub lease: u64,
    pub outcome: Outcome,
    pub reason: String,
}

/// `Hello` keeps its place and its fields in every version, as does `Reply::Refused`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Request {
    Hello {
        version: u32,
    },
    SetDataset(Vec<FileName>),
    /// Ends the client's lease, and asks for another in this pass.
    Next {
        report: Option<Report>,
        pass: u64,
    },
    /// Ends the client's lease.
    Report(Option<Report>),
    Status,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Refused(Refusal),
    Welcome {
        state: u64,
        pass: u64,
        task_timeout: Duration,
    },
    /// Whether the dataset is those files.
    Dataset(bool),
    Leased {
        lease: Lease,
        file: FileName,
        task: Task,
    },
    /// There is nothing to lease yet, for this reason. Ask again.
    Wait(String),
    /// The pass is over. If it dropped tasks, a description of them.
    Over(Option<String>),
    Noted,
    Status {
        counts: [u64; 7],
        dropped: Vec<(u64, FileName, u64, u64, String)>,
    },
}

/// An error on its way to a client.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Refusal {
    Protocol(String),
    Invalid(String),
    System(String),
    Corrupt(String, u64, String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Protocol(text) => Self::Protocol(text),
            Error::InvalidArgument(text) => Self::Invalid(text),
            Error::Corrupt { path, offset, reason } => Self::Corrupt(path, offset, reason),
            error => Self::System(format!("at the master: {error}")),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Protocol(text) => Self::Protocol(text),
            Refusal::Invalid(text) => Self::InvalidArgument(text),
            Refusal::System(text) => Self::System(text),
            Refusal::Corrupt(path, offset, reason) => Self::Corrupt { path, offset, reason },
        }
    }
}

/// Where a master stands. The numbers are zero until its dataset is set.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MasterStatus {
    /// The current pass, from 0.
    pub pass_number: u64,
    /// Files in the dataset.
    pub files: u64,
    /// Records in a pass.
    pub records: u64,
    /// Tasks in a pass.
    pub tasks: u64,
    /// Tasks that wait for a trainer.
    pub waiting: u64,
    /// Tasks that trainers hold.
    pub leased: u64,
    /// Tasks that are done in this pass.
    pub done: u64,
    /// The latest 1,000 dropped tasks of all passes, oldest first.
    pub dropped: Vec<DroppedTask>,
}

impl MasterStatus {
    pub(super) fn into_reply(self) -> Reply {
        let Self { pass_number, files, records, tasks, waiting, leased, done, dropped } = self;
        let flatten =
            |task: DroppedTask| (task.pass_number, FileName::new(&task.path), task.offset, task.records, task.reason);
        let dropped = dropped.into_iter().map(flatten).collect();
        Reply::Status { counts: [pass_number, files, records, tasks, waiting, leased, done], dropped }
    }

    pub(super) fn from_reply(reply: Reply) -> Option<Self> {
        let Reply::Status { counts: [pass_number, files, records, tasks, waiting, leased, done], dropped } = reply
        else {
            return None;
        };
        let dropped = dropped.into_iter().map(|(pass_number, file, offset, records, reason)| DroppedTask {
            pass_number,
            path: file.path().into(),
            offset,
            records,
            reason,
        });
        Some(Self { pass_number, files, records, tasks, waiting, leased, done, dropped: dropped.collect() })
    }
}

/// Messages of any length, both ways.
pub(super) struct Link {
    pub peer: Peer,
    tx: Sender<u8>,
    rx: Receiver<u8>,
    /// The parts so far, so that a wait that timed out can go on.
    arrived: Vec<u8>,
}

impl Link {
    pub fn open(peer: Peer) -> Result<Self> {
        Ok(Self {
            rx: peer.connect_rx(tags::DATASET_MASTER, PART)?,
            tx: peer.connect_tx(tags::DATASET_MASTER, PART)?,
            peer,
            arrived: Vec::new(),
        })
    }

    /// After an error the link is of no more use.
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let bytes = super::encode(message);
        let (whole, last) = bytes.split_at(bytes.len() / PART * PART);
        whole.chunks(PART).chain([last]).try_for_each(|part| self.tx.write_remote(part))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        while self.arrived.len() <= MAX_MESSAGE {
            let part = self.rx.peek()?;
            if let Err(error) = heap::reserve(&mut self.arrived, part.len()) {
                part.keep();
                return Err(error);
            }
            self.arrived.extend_from_slice(&part);
            if part.len() < PART {
                drop(part);
                return postcard::from_bytes(&std::mem::take(&mut self.arrived)).map_err(|_| self.violation());
            }
        }
        Err(self.violation())
    }

    pub fn violation(&self) -> Error {
        Error::Protocol(format!("{} does not follow the dataset master's protocol", self.peer))
    }
}
