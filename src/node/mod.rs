//! The safe public core: nodes, peers, pools, segments, queues and channels.

mod channel;
mod local;
pub(crate) mod membership;
#[cfg(doctest)]
mod misuse;
mod named;
mod notice;
mod options;
mod peer;
mod peer_handle;
mod pool;
mod queue;
mod remote;
mod segment;
pub(crate) mod steps;
mod tensor;
#[cfg(feature = "train")]
mod view;

use std::fmt;
use std::sync::Arc;

pub use channel::{Duplex, ReadGuard, Receiver, Sender, WriteGuard};
pub(crate) use local::Whereabouts;
pub use local::{Destination, RawSlice, Slice, Source};
pub use notice::Notice;
pub use options::Options;
pub use peer::Peer;
use peer_handle::PeerHandle;
pub use pool::{Pool, Rejected, Release};
pub use queue::{BlockIndex, Queue, Ticket};
pub use remote::{RemoteSegment, RemoteSlice};
pub use segment::Segment;
pub use tensor::Tensor;
#[cfg(feature = "train")]
pub(crate) use view::View;

use crate::config::{Config, Seat};
use crate::control::jobs::{Ending, JobState};
use crate::control::message::Role;
use crate::control::{self, Callee, Core, PeerState};
use crate::error::Result;
use crate::sys::network::Interface;
use crate::sys::task::{Background, block_on};
use crate::sys::{Deadline, lock};

/// Keeps a node open, or a job on it. The node's own threads hold the core but not this, so the last user's handle
/// ends it.
struct Life {
    core: Arc<Core>,
    /// The job, and the life of its node.
    job: Option<(Arc<JobState>, Arc<Life>)>,
}

impl Drop for Life {
    fn drop(&mut self) {
        match &self.job {
            None => self.core.close(),
            Some((job, node)) if Arc::strong_count(node) > 1 => membership::end(&self.core, job, Ending::Dropped),
            // Closing the node ends its jobs.
            Some(_) => {}
        }
    }
}

/// Keeps a node or a job open, so that its other handles can be dropped with no risk of waiting for it to close.
#[cfg(feature = "ffi")]
#[derive(Clone)]
pub(crate) struct KeepOpen(Arc<Life>);

#[cfg(feature = "ffi")]
impl KeepOpen {
    pub fn node(node: &Node) -> Self {
        Self(node.pool.life.clone())
    }

    pub fn peer(peer: &Peer) -> Self {
        Self(peer.handle.life.clone())
    }

    /// Lets go without waiting. If nothing else keeps it open, this gives something whose drop closes it.
    pub fn into_last(self) -> Option<impl Send> {
        Arc::into_inner(self.0)
    }
}

/// One participant: a listening port, a [`Pool`], and the threads that serve its peers.
///
/// Clones are the same node. It [closes](Self::close) when the last clone, pool, peer, queue and channel end is
/// dropped, or when the process exits.
///
/// ```
/// use farwrite::Node;
///
/// let server = Node::listen("127.0.0.1:0")?;
/// let inbox = server.pool().alloc::<u32>("inbox", 3)?;
///
/// let client = Node::listen("127.0.0.1:0")?;
/// let peer = client.connect(server.address())?;
/// peer.queue()?.write_notify(&[1, 2, 3], &peer.segment::<u32>("inbox")?, 0)?;
///
/// inbox.wait(0, 1)?;
/// assert_eq!(inbox.to_vec()?, [1, 2, 3]);
/// # Ok::<(), farwrite::Error>(())
/// ```
#[derive(Clone)]
pub struct Node {
    pool: Pool,
}

impl Node {
    /// Starts a node on `host:port`. Port 0 takes any free port, and `0.0.0.0` or `[::]` every interface.
    pub fn listen(address: &str) -> Result<Self> {
        Self::listen_with(address, &Config::default())
    }

    /// As [`listen`](Self::listen), with settings.
    pub fn listen_with(address: &str, config: &Config) -> Result<Self> {
        Ok(Self { pool: Pool { life: Arc::new(Life { core: control::start(address, config)?, job: None }) } })
    }

    fn core(&self) -> &Arc<Core> {
        &self.pool.life.core
    }

    fn peer(&self, state: Arc<PeerState>) -> Peer {
        Peer { handle: PeerHandle { state, life: self.pool.life.clone(), seat: None, role: Role::Plain } }
    }

    /// What others give to [`connect`](Self::connect): each usable `host:port`, with commas between them.
    pub fn address(&self) -> &str {
        &self.core().context.identity.address
    }

    /// A random number that tells this node from every other, and from a later one at the same address.
    pub fn id(&self) -> u64 {
        self.core().context.identity.id
    }

    /// This node's memory.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The settings that it was given, with those of the variables filled in.
    pub fn config(&self) -> &Config {
        &self.core().context.settings.config
    }

    /// Fails once it is aborted or has begun to close, and in a forked child.
    pub fn check(&self) -> Result<()> {
        self.core().context.check_running()
    }

    /// When a wait that starts now would end: at the enclosing [`within`](crate::within), else at this node's time-out.
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.core().context.settings.timeout)
    }

    /// Connects to the node at `address`, which may be this one, and tries again until the deadline.
    ///
    /// Two nodes share one connection, whichever of them dials and however often.
    pub fn connect(&self, address: &str) -> Result<Peer> {
        block_on(self.connect_async(address))
    }

    /// [`connect`](Self::connect) as a future.
    pub async fn connect_async(&self, address: &str) -> Result<Peer> {
        control::connect(self.core(), address, Callee::Awaited).await.map(|state| self.peer(state))
    }

    /// Connects to a node that is known to have been up, so a refusal is [`PeerLost`](crate::Error::PeerLost) at once.
    ///
    /// If that node dialled this one and has left since, it is returned all the same, so that its messages can be
    /// read. `address` is its [`address`](Self::address), and may end in `#` and its [`id`](Self::id) in hexadecimal.
    pub fn connect_known(&self, address: &str) -> Result<Peer> {
        block_on(self.connect_known_async(address))
    }

    /// [`connect_known`](Self::connect_known) as a future.
    pub async fn connect_known_async(&self, address: &str) -> Result<Peer> {
        control::connect(self.core(), address, Callee::Known).await.map(|state| self.peer(state))
    }

    /// Waits for the next peer that dialled this node. Peers are served whether or not they are accepted.
    pub fn accept(&self) -> Result<Peer> {
        block_on(self.accept_async())
    }

    /// [`accept`](Self::accept) as a future.
    pub async fn accept_async(&self) -> Result<Peer> {
        self.core().context.until(|| format!("a peer to connect to {}", self.address()), || self.try_accept()).await
    }

    /// As [`accept`](Self::accept), without waiting.
    pub fn try_accept(&self) -> Result<Option<Peer>> {
        Ok(self.core().next_arrival()?.map(|state| self.peer(state)))
    }

    /// The peers that are connected now.
    pub fn peers(&self) -> Vec<Peer> {
        if self.core().context.reactor.check().is_err() {
            return Vec::new();
        }
        self.core()
            .peers()
            .into_iter()
            .filter(|state| state.session.is_connected())
            .map(|state| self.peer(state))
            .collect()
    }

    /// Ends every wait, on every thread, with [`Aborted`](crate::Error::Aborted), and drops every connection.
    ///
    /// Nothing is delivered first, and the node cannot be used again.
    pub fn abort(&self) {
        self.core().abort();
    }

    /// Delivers what was posted, takes leave of the peers and stops the threads. Segments keep their contents.
    ///
    /// It waits for as long as a peer is taking delivery, up to the node's time-out, and for one that is silent no
    /// longer than the liveness limit. To learn whether all has arrived, flush first.
    pub fn close(&self) {
        self.core().settle();
        self.core().close();
    }

    /// [`close`](Self::close) as a future, on a thread of its own. From its first poll on, the node closes whether or
    /// not it is dropped. Await it before a task drops the node's last handle, which would close it and block.
    pub async fn close_async(&self) {
        if !self.core().context.reactor.epoch.is_current() {
            return;
        }
        let node = self.clone();
        match Background::start("farwrite-close", move || node.close()) {
            Ok(closed) => closed.await,
            Err(_) => self.close(),
        }
    }
}

/// The addresses of the interfaces that a node may use over TCP, the preferred ones first.
pub fn survey_interfaces(node: &Node) -> Vec<Interface> {
    node.core().context.own_interfaces().to_vec()
}

impl Node {
    /// Tells it its place among the ranks of its host, unless a launcher has.
    pub(crate) fn take_seat(&self, rank: usize, ranks_here: impl FnOnce() -> usize) {
        let mut seat = lock(&self.core().context.settings.seat);
        if seat.is_none_or(|seat| seat.of.is_none()) {
            let rank = seat.map_or(rank, |seat| seat.rank);
            // Containers of one host may each have an address of their own.
            *seat = Some(Seat { rank, of: Some(ranks_here()).filter(|&count| count > rank) });
        }
    }

    /// Its address, with the interface first on which `peer` is connected to a node of this host. Unless that link
    /// `was_named` by the user, a faster one stays before it.
    pub(crate) fn address_preferring_link_of(&self, peer: &Peer, was_named: bool) -> String {
        let interfaces = &self.core().context.identity.interfaces;
        let mut endpoints: Vec<_> = self.address().split(',').collect();
        if let Some(index) = interfaces.iter().position(|interface| Some(interface.ip) == peer.session().own_ip())
            && (was_named || interfaces[index].speed() >= interfaces[0].speed())
        {
            endpoints[..=index].rotate_right(1);
        }
        endpoints.join(",")
    }
}

#[cfg(feature = "train")]
impl Node {
    /// A new set of background tasks that [`close`](Self::close) and the end of the process wait for.
    pub(crate) fn obligations(&self, what: &'static str) -> Arc<control::obligations::Obligations> {
        self.core().obligations.add(&self.core().context, what)
    }

    /// Waits until `poll` gives something. It is called again when any channel of `role` has news.
    pub(crate) fn wait_on<T>(
        &self,
        role: Role,
        what: &dyn Fn() -> String,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let core = self.core();
        core.context.reactor.epoch.check()?;
        let event = core.context.event_of(role);
        let mut value = poll()?;
        if value.is_none() {
            core.context.reactor.wait_long(crate::reactor::Wait::Drive, event, what, &mut |_| {
                value = poll()?;
                Ok(value.is_some())
            })?;
        }
        Ok(value.expect("the wait ended on a value"))
    }

    /// Its services, for a call whose result comes from another thread. They do not keep the node open.
    pub(crate) fn context(&self) -> &Arc<control::Context> {
        &self.core().context
    }

    pub(crate) fn wake(&self, role: Role) {
        self.core().context.event_of(role).wake();
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("address", &self.address()).finish_non_exhaustive()
    }
}
