//! What clients and the master say to each other. A client asks, and the master answers each request in order.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::plan::{FileName, MAX_PATH_BYTES, Task};
use super::state::DroppedTask;
use super::tasks::{Lease, Outcome};
use crate::train::rpc::{Inbox, Outbox, WireError};
use crate::{Config, Error, Node, Peer, Result, Transport, tags};

pub(super) const VERSION: u32 = 2;
/// The capacity of both channels. It is small, because a master has a pair for each of its trainers.
const CAPACITY: usize = 16 << 10;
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

/// What a client asks of the master. Each request can be repeated without harm.
///
/// `Hello` keeps its place and its fields in every version, as does `MasterReply::Refused`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum MasterRequest {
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

/// The master's answer to one request.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum MasterReply {
    Refused(WireError),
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

impl MasterReply {
    /// The reply to a request that failed. An error that is not about the request or its files says where it happened,
    /// and has a kind that the client cannot take for a time-out or a loss of its own.
    pub fn refusal(error: Error) -> Self {
        Self::Refused(match error {
            Error::Protocol(_) | Error::InvalidArgument(_) | Error::Corrupt { .. } => error.into(),
            other => WireError::System(format!("at the master: {other}")),
        })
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
    pub(super) fn into_reply(self) -> MasterReply {
        let Self { pass_number, files, records, tasks, waiting, leased, done, dropped } = self;
        let flatten =
            |task: DroppedTask| (task.pass_number, FileName::new(&task.path), task.offset, task.records, task.reason);
        let dropped = dropped.into_iter().map(flatten).collect();
        MasterReply::Status { counts: [pass_number, files, records, tasks, waiting, leased, done], dropped }
    }

    pub(super) fn from_reply(reply: MasterReply) -> Option<Self> {
        let MasterReply::Status { counts: [pass_number, files, records, tasks, waiting, leased, done], dropped } =
            reply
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

/// The pair of channels between a master and one client. Each of the two has one of these.
pub(super) struct MasterChannels {
    pub peer: Peer,
    outbox: Outbox,
    inbox: Inbox,
}

impl MasterChannels {
    pub fn open(peer: Peer) -> Result<Self> {
        let inbox = Inbox::open(&peer, tags::DATASET_MASTER, CAPACITY)?.with_limit(MAX_MESSAGE);
        let outbox = Outbox::open(&peer, tags::DATASET_MASTER, CAPACITY)?;
        Ok(Self { peer, outbox, inbox })
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.outbox.send(message, &[])
    }

    /// Waits for the next message. If the wait times out, the next call goes on with the same message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.inbox.receive() {
            Ok((message, _no_body)) => Ok(message),
            Err(Error::Protocol(_)) => {
                Err(Error::Protocol(format!("{} does not follow the dataset master's protocol", self.peer)))
            }
            Err(error) => Err(error),
        }
    }
}
