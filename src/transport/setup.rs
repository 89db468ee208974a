//! Opening a path: one side makes an offer, the other accepts it and answers, and the first connects.
//!
//! The control plane carries offers, answers and keys between the two sides, and never looks inside them.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{AnyPath, Atomics, Fault, Keys, RailEnds, Tally};
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::memory::Extent;
use crate::reactor::Reactor;
use crate::registry::{Entry, Table};
use crate::sys::Socket;

/// The most credit that a channel's reader returns at once.
pub(crate) const MAX_CREDIT: u64 = 256;

/// The longest notice, in bytes.
pub(crate) const MAX_NOTICE: usize = 64 << 10;

/// Bytes that only the transport at the other end reads.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Opaque(Vec<u8>);

impl Opaque {
    pub(super) fn new(value: &impl Serialize) -> Self {
        Self(postcard::to_stdvec(value).expect("plain data can be encoded"))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.0).map_err(|_| Error::Protocol("a transport's details are malformed".into()))
    }
}

/// A route or a path as one side proposes it to the other.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub transport: Transport,
    pub details: Opaque,
}

impl Proposal {
    /// One that needs no details.
    pub fn plain(transport: Transport) -> Self {
        Self { transport, details: Opaque::default() }
    }
}

/// How this node reaches one peer: a transport, and its addresses at both ends.
///
/// A session settles on one route, keeps it for good, and opens the first path of each of its queues from it.
pub(crate) trait Route: Send + Sync {
    /// This route as the peer sees it.
    fn proposal(&self) -> Proposal;

    fn transport(&self) -> Transport;

    fn offer(&self, settings: PathSettings) -> Result<Offer>;

    /// Whether it has a [`domain`](Self::domain). Registering memory may block, and a path that has one reports its
    /// failure only to whoever polls it.
    fn has_device(&self) -> bool {
        false
    }

    /// Where memory is registered before its paths can use it.
    fn domain(&self) -> Result<Option<Arc<dyn Domain>>> {
        Ok(None)
    }

    /// The peer's counters, while they are mapped here.
    fn peer_counters(&self) -> Option<Arc<Table>> {
        None
    }

    /// Lets go of the peer's memory.
    fn close(&self) {}

    /// Takes the peer's counters from whatever still holds them. The paths have stopped by now.
    fn detach(&self) {}

    /// Its pairs of ports, the best first. A route that runs on sockets has none, since those are the session's.
    fn rails(&self) -> Vec<RailEnds> {
        Vec::new()
    }

    /// False if this end of that rail is known to be down.
    fn is_port_up(&self, _rail: usize) -> bool {
        true
    }

    /// The smaller of the two ends' limits on locked memory, in bytes, if the route locks any.
    fn locked_limit(&self) -> Option<u64> {
        None
    }

    /// Why a faster transport is not in use, if one was tried.
    fn fallback_reason(&self) -> Option<&str> {
        None
    }
}

/// The devices of a route, as holders of registrations. An entry's memory is registered when a key for it is first
/// asked for.
pub(crate) trait Domain: Send + Sync {
    /// The first device's number within its node.
    fn device(&self) -> u32;
    fn local_key(&self, entry: &Entry) -> Result<u32>;
    /// The key on the first rail, and those on the others.
    fn remote_keys(&self, entry: &Entry) -> Result<(u32, Box<[u32]>)>;
    /// Registers memory that no peer may reach, and gives its local key.
    fn register_private(&self, memory: &Extent, purpose: &str) -> Result<u32>;
    fn is_registered(&self, memory: &Extent) -> bool;
}

impl Keys {
    /// The keys of `entry` for a peer that reaches us through `domain`.
    pub fn export(entry: &Entry, domain: Option<&dyn Domain>) -> Result<Opaque> {
        let (remote_key, other_keys) = match domain {
            Some(domain) => domain.remote_keys(entry)?,
            None => Default::default(),
        };
        let atomics = match &entry.atomic_unit {
            None => Atomics::Cpu,
            Some(unit) if domain.is_some_and(|domain| domain.device() == unit.device()) => Atomics::SameNic,
            Some(_) => Atomics::OtherNic,
        };
        let address = entry.extent.address() as u64;
        Ok(Opaque::new(&Self { address, remote_key, other_keys, first_counter: entry.counters.first, atomics }))
    }

    pub fn import(keys: &Opaque) -> Option<Self> {
        keys.decode().ok()
    }
}

/// What a new path is told of the queue and the session that it is for.
pub(crate) struct PathSettings {
    pub reactor: Arc<Reactor>,
    pub heartbeat: Heartbeat,
    /// For a channel, the entry whose counter takes its credit.
    pub credit: Option<Arc<Entry>>,
    /// Which of the route's rails it is on.
    pub rail: usize,
    /// For how long a device sends again what is not acknowledged.
    pub patience: Duration,
    /// Where it counts that credit, if it is one of several paths.
    pub tally: Option<Arc<Tally>>,
}

/// How a session has its paths watched.
#[derive(Clone)]
pub(crate) struct Heartbeat {
    /// How often a sign of life is due.
    pub interval: Duration,
    /// For how long there may be none.
    pub limit: Duration,
    /// Where the first failure is reported.
    pub outage: Arc<OnceLock<Outage>>,
    /// Rises while the control connection's link is out. A stream's silence counts from the end of that, since TCP has
    /// backed off by then. The control connection's own silence bounds the outage.
    pub excuses: Arc<AtomicU64>,
}

/// Why a path to a peer has failed.
#[derive(Debug, Clone)]
pub(crate) enum Outage {
    Silent,
    Broken(String),
}

/// The near half of a path, which waits for the peer's answer.
pub(crate) struct Offer {
    pub proposal: Proposal,
    pub needs: Needs,
    pub(super) connect: Box<Connect>,
}

type Connect = dyn FnOnce(&Opaque, Option<Socket>) -> Result<AnyPath, Fault> + Send + Sync;

/// What the control plane must do for an offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    /// The path has no far end, so the peer need not hear of it.
    Nothing,
    Answer,
    /// An answer, and a connected socket at each end.
    Socket,
}

impl Offer {
    pub fn connect(self, answer: &Opaque, socket: Option<Socket>) -> Result<AnyPath, Fault> {
        (self.connect)(answer, socket)
    }
}

/// What a peer has offered a path for.
pub(crate) enum Purpose {
    Queue(Arc<dyn NoticeSink>),
    Channel,
}

/// What the far end of a path is told.
pub(crate) struct EndpointSettings {
    pub purpose: Purpose,
    /// How often it gives a sign of life while commands arrive.
    pub interval: Duration,
    /// Where it counts what it has applied, if it is one of several paths.
    pub tally: Option<Arc<Tally>>,
}

/// Where the far end of a queue puts the notices that arrive.
pub(crate) trait NoticeSink: Send + Sync {
    /// False means that the peer had no credit for it.
    fn deliver(&self, data: Vec<u8>) -> bool;
}

/// What came of accepting an offer.
#[derive(Default)]
pub(crate) struct Acceptance {
    pub endpoint: Option<Box<dyn Endpoint>>,
    pub answer: Opaque,
}

/// The far end of a peer's path. Dropping it lets land what has arrived, and nothing after that.
pub(crate) trait Endpoint: Send {
    /// Adds `amount`, from 1 to [`MAX_CREDIT`], to the sender's counter in `slot`. False means that there is no room
    /// yet.
    fn send_credit(&mut self, slot: u32, amount: u64) -> bool;
}
