//! Another node, as this one sees it.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::{Duplex, PeerHandle, Queue, Receiver, RemoteSegment, Sender, Tensor, named};
use crate::config::Transport;
use crate::control::Session;
use crate::error::Result;
use crate::protocol::Stats;
use crate::registry::{Byte, DType, Element};
use crate::transport::Route;

/// The connection to another node, or to this one. Clones share it, and it stays open when they are dropped.
///
/// It displays as errors name it: its label, process, host and address. Peers compare and hash by their
/// [`id`](Self::id).
#[derive(Clone)]
pub struct Peer {
    pub(super) handle: PeerHandle,
}

impl Peer {
    /// That node's [`id`](crate::Node::id).
    pub fn id(&self) -> u64 {
        self.session().identity.id
    }

    /// That node's [`address`](crate::Node::address).
    pub fn address(&self) -> &str {
        &self.session().identity.address
    }

    /// The name of its host.
    pub fn host(&self) -> &str {
        &self.session().identity.host
    }

    /// The transport in use, which is never [`Transport::Auto`].
    pub fn transport(&self) -> Transport {
        self.session().route().map_or(Transport::Tcp, Route::transport)
    }

    /// Over verbs, the device and port at this end and at the peer's, as in `mlx5_0:1`.
    pub fn devices(&self) -> Option<(String, String)> {
        self.session().route()?.ports()
    }

    /// Why verbs is not in use, if it was tried and TCP took its place.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.session().route()?.fallback_reason()
    }

    /// Whether it is connected, as far as this node knows.
    pub fn is_alive(&self) -> bool {
        self.session().check().is_ok()
    }

    /// Gives it a name for errors and logs, such as `rank 3`.
    pub fn set_label(&self, label: impl Into<String>) {
        if self.session().context.reactor.epoch.is_current() {
            self.session().set_label(label.into());
        }
    }

    /// What this node has done towards it. Counting costs a post two additions; reading takes microseconds.
    pub fn stats(&self) -> Result<Stats> {
        self.session().context.reactor.epoch.check().map(|()| self.handle.state.queues.stats())
    }

    /// Its segment of this name. Waits until the name is published.
    pub fn segment<T: Element>(&self, name: &str) -> Result<RemoteSegment<T>> {
        RemoteSegment::new(self.handle.state.imports.wait_for_name(name)?)
    }

    /// Its segment of this name, if it has one now.
    #[doc(alias = "RdmaMemPool::Find")]
    pub fn find<T: Element>(&self, name: &str) -> Result<Option<RemoteSegment<T>>> {
        self.handle.state.imports.look_up(&[name], false)?.pop().flatten().map(RemoteSegment::new).transpose()
    }

    /// As [`find`](Self::find) for each name, with one round trip for every 2,048 that were not looked up before.
    pub fn find_all<T: Element>(&self, names: &[impl AsRef<str>]) -> Result<Vec<Option<RemoteSegment<T>>>> {
        let targets = self.handle.state.imports.resolve(&names.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        targets.into_iter().map(|target| target.map(RemoteSegment::new).transpose()).collect()
    }

    /// The names that it has published, oldest first.
    pub fn names(&self) -> Result<Vec<String>> {
        self.handle.state.imports.names()
    }

    /// Opens a queue to it. Over verbs a queue has a queue pair of its own, and over TCP a socket.
    pub fn queue(&self) -> Result<Queue> {
        Queue::new(&self.handle)
    }

    /// Writes tensors to its segments of the same names, notifies `(name, counter)` after all of them, and flushes.
    ///
    /// Every name, type and shape is checked before a byte moves. A name that is not published yet is an error.
    ///
    /// ```
    /// # use farwrite::{Options, Tensor};
    /// # let node = farwrite::Node::listen("127.0.0.1:0")?;
    /// # let peer = node.connect(node.address())?;
    /// let weight = node.pool().alloc_with::<f32>("weight", 6, Options::new().shape(&[2, 3]))?;
    /// let last_column = Tensor::new(&[1.0f32, 2.0]).shape(&[2, 1]).at(&[0, 2]);
    /// peer.push([("weight", last_column)], Some(("weight", 0)))?;
    /// weight.wait(0, 1)?;
    /// assert_eq!(weight.to_vec()?, [0.0, 0.0, 1.0, 0.0, 0.0, 2.0]);
    /// # Ok::<(), farwrite::Error>(())
    /// ```
    pub fn push<'a, N: AsRef<str>>(
        &self,
        tensors: impl IntoIterator<Item = (N, Tensor<'a>)>,
        notify: Option<(&str, u32)>,
    ) -> Result<()> {
        let (names, tensors): (Vec<_>, _) = tensors.into_iter().unzip();
        named::push(&self.handle.state, names.iter().map(AsRef::as_ref).collect(), tensors, notify)
    }

    /// Fills tensors, made with [`Tensor::new_mut`], from its segments of the same names. Checks as `push` does.
    pub fn pull<'a, N: AsRef<str>>(&self, tensors: impl IntoIterator<Item = (N, Tensor<'a>)>) -> Result<()> {
        let (names, tensors): (Vec<_>, _) = tensors.into_iter().unzip();
        named::pull(&self.handle.state, names.iter().map(AsRef::as_ref).collect(), tensors)
    }

    /// Opens the sending end of channel `tag`, for messages of up to `capacity` elements.
    ///
    /// It does not wait for the peer's `connect_rx`. Tags from 2⁶³ up are used by jobs, groups and tables.
    #[doc(alias("GaspiEx::connectTx", "connectTx"))]
    pub fn connect_tx<T: Element>(&self, tag: u64, capacity: usize) -> Result<Sender<T>> {
        Sender::connect(&self.handle, T::DTYPE, tag, capacity)
    }

    /// Opens the receiving end of channel `tag`, and takes the oldest sender's messages that no receiver has taken.
    ///
    /// It does not wait for the peer's `connect_tx`. If that gave another type or capacity, the error comes from
    /// here or from the first read, and the messages stay for a receiver that agrees.
    #[doc(alias("GaspiEx::connectRx", "connectRx"))]
    pub fn connect_rx<T: Element>(&self, tag: u64, capacity: usize) -> Result<Receiver<T>> {
        Receiver::connect(&self.handle, T::DTYPE, tag, capacity)
    }

    /// Receives from `source` and sends to `destination` on channel `tag`.
    pub fn connect_to<T: Element>(source: &Self, destination: &Self, tag: u64, capacity: usize) -> Result<Duplex<T>> {
        let rx = source.connect_rx(tag, capacity)?;
        Ok(Duplex { tx: destination.connect_tx(tag, capacity)?, rx })
    }

    /// As [`connect_tx`](Self::connect_tx) for `capacity` elements of a type known at run time, written as bytes.
    pub fn connect_tx_bytes(&self, tag: u64, capacity: usize, dtype: DType) -> Result<Sender<Byte>> {
        Sender::connect(&self.handle, dtype, tag, capacity)
    }

    /// As [`connect_rx`](Self::connect_rx) for `capacity` elements of a type known at run time, read as bytes.
    pub fn connect_rx_bytes(&self, tag: u64, capacity: usize, dtype: DType) -> Result<Receiver<Byte>> {
        Receiver::connect(&self.handle, dtype, tag, capacity)
    }

    /// Delivers what was posted and ends the connection. Once this has succeeded, nothing more from that peer lands.
    ///
    /// It succeeds with a peer that has died too. To learn whether all has arrived, flush first.
    pub fn close(&self) -> Result<()> {
        self.session().close()
    }
}

impl Peer {
    pub(super) fn session(&self) -> &Session {
        &self.handle.state.session
    }

    /// The same peer, whose channels have `role`.
    #[cfg(feature = "train")]
    pub(crate) fn for_role(&self, role: crate::control::message::Role) -> Self {
        Self { handle: PeerHandle { role, ..self.handle.clone() } }
    }

    /// The error that says that it is lost.
    #[cfg(feature = "train")]
    pub(crate) fn loss(&self, reason: &str) -> crate::Error {
        self.session().loss(reason)
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.session().name())
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self}, {})", self.transport())
    }
}
