//! Another node, as this one sees it.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::{Duplex, PeerHandle, Queue, Receiver, RemoteSegment, Sender, Tensor, named};
use crate::config::Transport;
use crate::control::{Rail, Session};
use crate::error::Result;
use crate::protocol::Stats;
use crate::registry::{Byte, DType, Element};
use crate::sys::task::block_on;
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

    /// Over verbs, the device and port at this end and at the peer's, as in `mlx5_0:1`. They are the first rail's.
    pub fn devices(&self) -> Option<(String, String)> {
        self.session().route()?.rails().into_iter().next().map(|ends| (ends.local, ends.remote))
    }

    /// The rails that lead to it, the preferred one first. Over shm there are none. See [`Rails`](crate::Rails).
    pub fn rails(&self) -> Result<Vec<Rail>> {
        let state = &self.handle.state;
        state.session.context.reactor.epoch.check()?;
        Ok(state.rails.list(|| state.queues.stats().bytes))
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
        block_on(self.segment_async(name))
    }

    /// [`segment`](Self::segment) as a future.
    pub async fn segment_async<T: Element>(&self, name: &str) -> Result<RemoteSegment<T>> {
        RemoteSegment::new(self.handle.state.imports.wait_for_name(name).await?)
    }

    /// Its segment of this name, if it has one now.
    #[doc(alias = "RdmaMemPool::Find")]
    pub fn find<T: Element>(&self, name: &str) -> Result<Option<RemoteSegment<T>>> {
        block_on(self.find_async(name))
    }

    /// [`find`](Self::find) as a future.
    pub async fn find_async<T: Element>(&self, name: &str) -> Result<Option<RemoteSegment<T>>> {
        self.handle.state.imports.look_up(&[name]).await?.pop().flatten().map(RemoteSegment::new).transpose()
    }

    /// As [`find`](Self::find) for each name, with one round trip for every 2,048 that were not looked up before.
    pub fn find_all<T: Element>(&self, names: &[impl AsRef<str>]) -> Result<Vec<Option<RemoteSegment<T>>>> {
        block_on(self.find_all_async(names))
    }

    /// [`find_all`](Self::find_all) as a future.
    pub fn find_all_async<T: Element>(
        &self,
        names: &[impl AsRef<str>],
    ) -> impl Future<Output = Result<Vec<Option<RemoteSegment<T>>>>> + Send {
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        async move {
            let targets = self.handle.state.imports.resolve(&names).await?;
            targets.into_iter().map(|target| target.map(RemoteSegment::new).transpose()).collect()
        }
    }

    /// The names that it has published, oldest first.
    pub fn names(&self) -> Result<Vec<String>> {
        block_on(self.names_async())
    }

    /// [`names`](Self::names) as a future.
    pub async fn names_async(&self) -> Result<Vec<String>> {
        self.handle.state.imports.names().await
    }

    /// Opens a queue to it. Over verbs a queue has a queue pair of its own, and over TCP a socket, on each rail.
    pub fn queue(&self) -> Result<Queue> {
        block_on(Queue::new(&self.handle))
    }

    /// [`queue`](Self::queue) as a future.
    pub async fn queue_async(&self) -> Result<Queue> {
        let mut queue = Queue::new(&self.handle).await?;
        queue.in_task();
        Ok(queue)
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
        block_on(named::push(&self.handle.state, names.iter().map(AsRef::as_ref).collect(), tensors, notify))
    }

    /// [`push`](Self::push) as a future.
    ///
    /// If it is dropped, what it has posted goes on, and lands before anything of a later push or pull. It notifies
    /// only if it had posted every tensor.
    pub fn push_async<'a, N: AsRef<str>>(
        &self,
        tensors: impl IntoIterator<Item = (N, Tensor<'a>)>,
        notify: Option<(&str, u32)>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (names, tensors) = with_own_names(tensors);
        let peer = &self.handle.state;
        async move { named::push(peer, names.iter().map(String::as_str).collect(), tensors, notify).await }
    }

    /// Fills tensors, made with [`Tensor::new_mut`], from its segments of the same names. Checks as `push` does.
    pub fn pull<'a, N: AsRef<str>>(&self, tensors: impl IntoIterator<Item = (N, Tensor<'a>)>) -> Result<()> {
        let (names, tensors): (Vec<_>, _) = tensors.into_iter().unzip();
        block_on(named::pull(&self.handle.state, names.iter().map(AsRef::as_ref).collect(), tensors))
    }

    /// [`pull`](Self::pull) as a future. If it is dropped, reads into segments go on, and plain memory is left alone.
    pub fn pull_async<'a, N: AsRef<str>>(
        &self,
        tensors: impl IntoIterator<Item = (N, Tensor<'a>)>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (names, tensors) = with_own_names(tensors);
        async move { named::pull(&self.handle.state, names.iter().map(String::as_str).collect(), tensors).await }
    }

    /// Opens the sending end of channel `tag`, for messages of up to `capacity` elements.
    ///
    /// It does not wait for the peer's `connect_rx`. Tags from 2⁶³ up are used by jobs, groups and tables.
    #[doc(alias("GaspiEx::connectTx", "connectTx"))]
    pub fn connect_tx<T: Element>(&self, tag: u64, capacity: usize) -> Result<Sender<T>> {
        block_on(Sender::connect(&self.handle, T::DTYPE, tag, capacity))
    }

    /// [`connect_tx`](Self::connect_tx) as a future.
    pub async fn connect_tx_async<T: Element>(&self, tag: u64, capacity: usize) -> Result<Sender<T>> {
        Sender::connect_in_task(&self.handle, T::DTYPE, tag, capacity).await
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

    /// [`connect_to`](Self::connect_to) as a future.
    pub async fn connect_to_async<T: Element>(
        source: &Self,
        destination: &Self,
        tag: u64,
        capacity: usize,
    ) -> Result<Duplex<T>> {
        // The receiver comes last, since dropping one would discard its messages.
        let tx = destination.connect_tx_async(tag, capacity).await?;
        Ok(Duplex { tx, rx: source.connect_rx(tag, capacity)? })
    }

    /// As [`connect_tx`](Self::connect_tx) for `capacity` elements of a type known at run time, written as bytes.
    pub fn connect_tx_bytes(&self, tag: u64, capacity: usize, dtype: DType) -> Result<Sender<Byte>> {
        block_on(Sender::connect(&self.handle, dtype, tag, capacity))
    }

    /// [`connect_tx_bytes`](Self::connect_tx_bytes) as a future.
    pub async fn connect_tx_bytes_async(&self, tag: u64, capacity: usize, dtype: DType) -> Result<Sender<Byte>> {
        Sender::connect_in_task(&self.handle, dtype, tag, capacity).await
    }

    /// As [`connect_rx`](Self::connect_rx) for `capacity` elements of a type known at run time, read as bytes.
    pub fn connect_rx_bytes(&self, tag: u64, capacity: usize, dtype: DType) -> Result<Receiver<Byte>> {
        Receiver::connect(&self.handle, dtype, tag, capacity)
    }

    /// Delivers what was posted and ends the connection. Once this has succeeded, nothing more from that peer lands.
    ///
    /// It succeeds with a peer that has died too. To learn whether all has arrived, flush first.
    pub fn close(&self) -> Result<()> {
        block_on(self.close_async())
    }

    /// [`close`](Self::close) as a future. From its first poll on, the connection closes whether or not it is dropped.
    pub async fn close_async(&self) -> Result<()> {
        self.session().close().await
    }

    /// Ends the connection at once, and every wait on it with [`Closed`](crate::Error::Closed). Nothing is delivered
    /// first, the other peers are unaffected, and that node may be connected to again.
    ///
    /// This is no fence. A shm peer that is stopped may still write when it resumes, and holds up releases until then.
    pub fn abort(&self) {
        self.session().abort();
    }
}

impl Peer {
    pub(super) fn session(&self) -> &Session {
        &self.handle.state.session
    }

    /// The segment that has this `id` and `name`, if it is still published. Only its first look-up asks the peer.
    pub(crate) fn find_by_id(&self, id: u64, name: &str) -> Result<Option<RemoteSegment<Byte>>> {
        match self.handle.state.imports.known(id) {
            Some(target) => RemoteSegment::new(target).map(Some),
            None => Ok(self.find(name)?.filter(|segment| segment.target.id == id)),
        }
    }

    #[cfg(feature = "ffi")]
    pub(crate) fn left_in_order(&self) -> bool {
        self.session().left_in_order()
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        self.session().own_ip().is_none_or(|ip| ip.is_loopback())
    }

    /// The smaller of the two nodes' limits on locked memory, if its transport locks any.
    pub(crate) fn locked_limit(&self) -> Option<u64> {
        self.session().route()?.locked_limit()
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

fn with_own_names<'a>(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, Tensor<'a>)>,
) -> (Vec<String>, Vec<Tensor<'a>>) {
    tensors.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor)).unzip()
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
