//! Jobs: ranks `0..n`, mapped to nodes by a launcher.

mod attendance;
mod barrier;
mod failure_log;
mod hosts;
mod launcher;
mod local;
mod place;
mod rendezvous;
pub(crate) mod waits;

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::time::Duration;

use crate::address::{Address, with_node_id};
use crate::node::membership::{Loss, Membership, Part, job_closed};
use crate::{Config, Duplex, Element, Error, Node, Peer, Pool, Receiver, Result, Sender, within};
pub use attendance::Attendance;
use barrier::Barrier;
use failure_log::FailureLog;
pub use launcher::Launcher;
use rendezvous::Absence;

/// The family of the barrier's [`Part`] of a job, and that of the part for the whole job's collectives. Any other
/// group's family is a digest of its ranks and its tag.
const BARRIER: u64 = 0;
pub(crate) const COLLECTIVES: u64 = 1;

/// One rank's view of a job. It knows every rank's address, and connects to a rank when it is first used.
///
/// The job ends when it is [left](Self::leave), or when its clones and the peers, channels, groups and tables got from
/// them are dropped. Its node then closes in good order, unless something else holds that.
///
/// ```
/// let job = farwrite::Job::from_env()?;
/// println!("rank {} of {}", job.rank(), job.size());
/// job.barrier()?;
/// # Ok::<(), farwrite::Error>(())
/// ```
#[derive(Clone)]
pub struct Job(Arc<Inner>);

/// What a layer above keeps with a job.
pub(crate) trait Layer: Any + Send + Sync {
    /// Finishes what is under way and lets go of the channels, because the job is being left.
    fn leave(&self);
}

#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Collectives,
    #[cfg(feature = "train")]
    Tables,
}

/// What the clones of a [`Job`] share. Its fields are dropped in their order, and that order matters.
struct Inner {
    rank: usize,
    local_rank: usize,
    /// The barrier's part. It is declared before the barrier, and so dropped first: the others must hear that this rank
    /// has left before the barrier's channels close.
    everyone: Part,
    barrier: Mutex<Barrier>,
    layers: [OnceLock<Box<dyn Layer>>; 2],
    peers: Box<[OnceLock<Peer>]>,
    node: Node,
    /// Declared after the node, so that it can tell whether anything else keeps that open.
    membership: Membership,
    failure_log: Option<FailureLog>,
    /// Shared by the ranks of a local job.
    first_panic: Arc<OnceLock<usize>>,
}

impl Inner {
    fn report_departed(&self) {
        if let Some(log) = &self.failure_log
            && self.membership.check().is_ok()
        {
            let is_gone = |&rank: &usize| self.peers[rank].get().is_some_and(|peer| !peer.is_alive());
            log.report((0..self.peers.len()).filter(is_gone));
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.report_departed();
        // Before the node closes, which may make other ranks panic in their turn.
        if std::thread::panicking() {
            self.first_panic.get_or_init(|| self.rank);
        }
    }
}

impl Job {
    /// Joins the job that the launcher's variables describe, and waits until every rank has. With no launcher it is
    /// a job of one. [`Launcher`] tells what would be joined.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::default())
    }

    /// [`Job::from_env`], with settings that win over the variables.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        let launcher = Launcher::detect(config)?.unwrap_or_else(Launcher::alone);
        let (rank, local_rank) = (launcher.rank(), launcher.local_rank());
        let (node, addresses) = rendezvous::join(&launcher, &launcher.placed(config)?, Absence::Fatal)?;
        let membership = Membership::new(&node, rank, addresses.into(), true);
        Ok(Self::new(node, membership, local_rank, FailureLog::open(rank), Arc::default()))
    }

    /// Makes a job of nodes that are already listening, given each one's [`Node::address`] in rank order. Any
    /// all-gather that the program has can collect them, and every rank must give the same list. Nothing is sent
    /// until a rank is used.
    ///
    /// A node may be in several jobs, at once or in turn, which never read each other's messages. Jobs of the same
    /// list are matched in the order in which each rank makes them, and a rank skips one that another has left.
    pub fn from_addresses<A: AsRef<str>>(
        node: Node,
        rank: usize,
        addresses: impl IntoIterator<Item = A>,
    ) -> Result<Self> {
        let addresses: Arc<[String]> = addresses.into_iter().map(|address| address.as_ref().trim().into()).collect();
        if rank >= addresses.len() {
            return Err(Error::NoSuchRank { rank, size: addresses.len() });
        }
        let mut owners = HashMap::from([(node.address(), rank)]);
        for (other, address) in addresses.iter().enumerate() {
            Address::dialable_endpoints(address)
                .map_err(|reason| Error::InvalidArgument(format!("rank {other} has a bad address: {reason}")))?;
            if let Some(first) = owners.insert(address, other).filter(|&first| first != other) {
                return Err(Error::InvalidArgument(format!("rank {first} and rank {other} are both at {address}")));
            }
        }
        let (local_rank, membership) = (node.config().local_rank, Membership::new(&node, rank, addresses, false));
        Ok(Self::new(node, membership, local_rank, None, Arc::default()))
    }

    fn new(
        node: Node,
        membership: Membership,
        local_rank: Option<usize>,
        failure_log: Option<FailureLog>,
        first_panic: Arc<OnceLock<usize>>,
    ) -> Self {
        let (rank, addresses) = (membership.state().rank, membership.state().addresses.clone());
        let local_rank = local_rank.unwrap_or_else(|| neighbours(&addresses, rank).0);
        node.take_seat(local_rank, || neighbours(&addresses, rank).1);
        Self(Arc::new(Inner {
            rank,
            local_rank,
            barrier: Mutex::new(Barrier::new(rank, addresses.len())),
            everyone: membership.part(BARRIER, None),
            layers: Default::default(),
            peers: addresses.iter().map(|_| OnceLock::new()).collect(),
            node,
            membership,
            failure_log,
            first_panic,
        }))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.membership.state().addresses.len()
    }

    /// This rank's number among those on its host.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank
    }

    /// This rank's node.
    pub fn node(&self) -> &Node {
        &self.0.node
    }

    /// This rank's pool.
    pub fn pool(&self) -> &Pool {
        self.0.node.pool()
    }

    /// The peer that is `rank`, which may be this one. The first call connects, and needs no call from the other end.
    ///
    /// Channels that are opened through it belong to this job.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        let (membership, job) = (&self.0.membership, self.0.membership.state());
        let known = self.0.peers.get(rank).ok_or(Error::NoSuchRank { rank, size: self.size() })?;
        if job.has_ended() && self.0.node.check().is_ok() {
            return Err(job_closed());
        }
        if let Some(peer) = known.get() {
            return Ok(peer.clone());
        }
        let peer = membership.connect(rank).map_err(|error| match error {
            Error::PeerLost { reason, .. } => {
                let loss = job.loss(rank, reason);
                job.report(loss.clone());
                self.lost(loss)
            }
            Error::Timeout { what, after } => Error::Timeout { what: format!("rank {rank}: {what}"), after },
            other => other,
        })?;
        Ok(known.get_or_init(|| peer).clone())
    }

    /// The sending end of a channel to `rank`, for messages of up to `capacity` elements. See [`Peer::connect_tx`].
    #[doc(alias("GaspiEx::connectTx", "connectTx"))]
    pub fn connect_tx<T: Element>(&self, rank: usize, tag: u64, capacity: usize) -> Result<Sender<T>> {
        self.peer(rank)?.connect_tx(tag, capacity)
    }

    /// The receiving end of a channel from `rank`. See [`Peer::connect_rx`].
    #[doc(alias("GaspiEx::connectRx", "connectRx"))]
    pub fn connect_rx<T: Element>(&self, rank: usize, tag: u64, capacity: usize) -> Result<Receiver<T>> {
        self.peer(rank)?.connect_rx(tag, capacity)
    }

    /// A pair of ends that receives from `src` and sends to `dst`. See [`Peer::connect_to`].
    pub fn connect_to<T: Element>(&self, src: usize, dst: usize, tag: u64, capacity: usize) -> Result<Duplex<T>> {
        Peer::connect_to(&self.peer(src)?, &self.peer(dst)?, tag, capacity)
    }

    /// Waits until every rank has called this as often as this one has. It does not flush queues.
    ///
    /// After a time-out, the next call goes on with the same barrier. If a rank is lost, or leaves without coming,
    /// this and every later barrier fail at all ranks with a [`Error::PeerLost`] that names it.
    pub fn barrier(&self) -> Result<()> {
        let deadline = self.0.node.deadline();
        let mut barrier = loop {
            match self.0.barrier.try_lock() {
                Ok(barrier) => break barrier,
                Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
                Err(TryLockError::WouldBlock) if !self.is_open() => return Err(job_closed()),
                Err(TryLockError::WouldBlock) => {
                    deadline.pause(Duration::from_millis(2), || "another thread's barrier to end".into())?;
                }
            }
        };
        within(deadline.remaining(), || barrier.wait(self))
    }

    /// Ends every wait of this rank, from any thread. See [`Node::abort`].
    pub fn abort(&self) {
        self.0.node.abort();
    }

    /// Ends the job at this rank, for every clone, and keeps its node with its pool and its connections.
    ///
    /// Adds to tables that are in flight are finished first. The job's barrier, groups and tables then fail here, and
    /// at the ranks that need this one. Channels that are connected stay so, and messages that no receiver was opened
    /// for are dropped. It does not wait for the others to finish.
    pub fn leave(&self) {
        if self.is_open() {
            self.0.report_departed();
            for layer in self.0.layers.iter().filter_map(OnceLock::get).rev() {
                layer.leave();
            }
            self.0.membership.leave();
            self.close_barrier();
        }
    }

    /// Leaves the job, for every clone, and closes its node once what this rank sent has been delivered. It does not
    /// wait for the others to finish: call [`Job::barrier`] first if they may still use this rank's memory.
    pub fn close(&self) {
        self.0.report_departed();
        self.0.node.close();
        self.close_barrier();
    }

    /// A barrier in another thread keeps its channels, and ends by itself.
    fn close_barrier(&self) {
        if let Ok(mut barrier) = self.0.barrier.try_lock() {
            barrier.close();
        }
    }

    /// What a layer above keeps in `slot`, which no other uses.
    #[inline]
    pub(crate) fn layer<L: Layer>(&self, slot: Slot, make: impl FnOnce() -> L) -> &L {
        let layer: &dyn Any = &**self.0.layers[slot as usize].get_or_init(|| Box::new(make()));
        layer.downcast_ref().expect("one layer fills each slot")
    }

    #[inline]
    pub(crate) fn membership(&self) -> &Membership {
        &self.0.membership
    }

    /// A rank that has left the job or is lost, once that is too long ago for a call of every rank to be ending.
    #[cfg(feature = "train")]
    pub(crate) fn absentee(&self) -> Option<Loss> {
        self.0.everyone.absentee()
    }

    /// Who is to blame for the going of `rank`, which gave `reason`: an earlier loss, or else that rank.
    #[cfg(feature = "train")]
    pub(crate) fn blame(&self, rank: usize, reason: String) -> Loss {
        self.0.everyone.blame(rank, reason)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.membership.check().is_ok()
    }

    /// The error for a loss, of which `farwrite run` is told too.
    pub(crate) fn lost(&self, loss: Loss) -> Error {
        if let Some(log) = &self.0.failure_log {
            log.report([loss.rank]);
        }
        self.0.membership.state().error(loss)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

/// How many of the ranks on the host of `rank` come before it, and how many that host has.
fn neighbours(addresses: &[String], rank: usize) -> (usize, usize) {
    // Hosts may have an address in common, as that of a container bridge, but not all of them.
    let host = |address: &str| {
        let endpoints = Address::dialable_endpoints(address).unwrap_or_default();
        endpoints.into_iter().map(|endpoint| endpoint.host).collect::<BTreeSet<_>>()
    };
    let here = host(&addresses[rank]);
    let ranks: Vec<_> = (0..addresses.len()).filter(|&other| host(&addresses[other]) == here).collect();
    (ranks.partition_point(|&other| other < rank), ranks.len())
}

fn address_with_id(node: &Node) -> String {
    with_node_id(node.address(), node.id())
}
