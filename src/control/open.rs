//! Opening queues, channels and their paths, for each of which the peer makes a far end.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::data_sockets::NewSocket;
use super::message::{Closing, Description, Reply, Request, RingSpec};
use super::queues::queue_closed;
use super::session::Call;
use super::{OpenQueue, PeerState, Session};
use crate::error::Result;
use crate::memory::Extent;
use crate::registry::Entry;
use crate::sys::Socket;
use crate::transport::{AnyPath, Needs, Offer, Opaque, PathSettings, Target};

/// A path that has been offered to the peer. A wait that times out leaves it as it is, to be waited for again.
pub(crate) struct Opening {
    offer: Offer,
    socket: Option<Socket>,
    /// There is none if the peer need not hear of this path.
    call: Option<Call>,
}

pub(super) struct Opened {
    pub path: AnyPath,
    /// The ring, if one was asked for, and its memory file if we may map it.
    ring: Option<Description>,
    file: Option<OwnedFd>,
}

/// A channel's ring at the peer, and the entry whose counter takes its credit.
pub(crate) struct OpenedRing {
    pub target: Arc<Target>,
    pub credit: Arc<Entry>,
}

impl Opening {
    fn needs_call(offer: &Offer, ring: Option<&RingSpec>) -> bool {
        offer.needs != Needs::Nothing || ring.is_some()
    }

    fn start(
        peer: &PeerState,
        queue: u64,
        offer: Offer,
        socket: Option<NewSocket>,
        ring: Option<RingSpec>,
    ) -> Result<Self> {
        if !Self::needs_call(&offer, ring.as_ref()) {
            return Ok(Self { offer, socket: None, call: None });
        }
        let (near, far, descriptor) = match socket {
            Some(NewSocket { near, far, descriptor }) => (Some(near), Some(far), descriptor),
            None => (None, None, None),
        };
        let request = Request::Open { queue, proposal: offer.proposal.clone(), socket: far, ring };
        let call = peer.session.start_call(request, descriptor)?;
        Ok(Self { offer, socket: near, call: Some(call) })
    }

    /// The first step towards a [`fallback`](Self::fallback). It concerns no queue yet.
    pub async fn fallback_socket(peer: &PeerState) -> Result<NewSocket> {
        peer.data_sockets.connect().await
    }

    /// Offers the path that takes all that a queue's first one cannot.
    pub fn fallback(peer: &PeerState, queue: &OpenQueue, socket: NewSocket) -> Result<Self> {
        let offer = peer.session.context.transports.offer_fallback(path_settings(&peer.session, None));
        Self::start(peer, queue.id, offer, Some(socket), None)
    }

    /// Finishes when the peer has answered, which is news of the control plane.
    pub fn poll(&self) -> Result<Option<()>> {
        self.call.as_ref().map_or(Ok(Some(())), Call::poll)
    }

    /// Adds the path to `queue`, once the peer has answered.
    pub fn attach(self, session: &Session, queue: &mut OpenQueue) -> Result<()> {
        let path = self.connect(session)?.path;
        queue.state.enter(|state| state.attach(path));
        Ok(())
    }

    fn connect(self, session: &Session) -> Result<Opened> {
        let (answer, ring, file) = match self.call.map(Call::answer).transpose()? {
            None => (Opaque::default(), None, None),
            Some((Reply::Opened { answer, ring }, file)) => (answer, ring, file),
            Some(_) => return Err(session.violated("it answered an open with something else")),
        };
        Ok(Opened { path: self.offer.connect(&answer, self.socket)?, ring, file })
    }
}

pub(super) fn path_settings(session: &Session, credit: Option<Arc<Entry>>) -> PathSettings {
    PathSettings { reactor: session.context.reactor.clone(), heartbeat: session.heartbeat(), credit }
}

pub(super) async fn open_path(peer: &PeerState, queue: u64, offer: Offer, ring: Option<RingSpec>) -> Result<Opened> {
    let socket = if offer.needs == Needs::Socket { Some(peer.data_sockets.connect().await?) } else { None };
    if socket.is_none() && Opening::needs_call(&offer, ring.as_ref()) {
        peer.session.room_for_call().await?;
    }
    let opening = Opening::start(peer, queue, offer, socket, ring)?;
    let what = || format!("the far end of a queue from {}", peer.session.name());
    peer.session.context.until(what, || opening.poll()).await?;
    opening.connect(&peer.session)
}

pub(crate) async fn open_queue(peer: &PeerState) -> Result<OpenQueue> {
    let mut new = NewQueue::new(peer, None)?;
    open_primary(peer, new.queue(), None, None).await?;
    Ok(new.finish())
}

/// Opens the sending end of a channel, whose ring must have `bytes`.
pub(crate) async fn open_channel(
    peer: &PeerState,
    mut spec: RingSpec,
    bytes: usize,
) -> Result<(OpenQueue, OpenedRing)> {
    let session = &peer.session;
    session.check()?;
    let name = format!("channel {}", spec.tag);
    let credit = session.context.registry.unnamed(&name, Extent::empty())?;
    if let Some(event) = spec.role.writers_event() {
        credit.counters.share_event(event);
    }
    spec.credit_slot = credit.counters.first;
    let mut new = NewQueue::new(peer, Some(spec.credit_slot))?;
    let (ring, file) = open_primary(peer, new.queue(), Some(spec), Some(credit.clone())).await?;
    new.queue().state.enter(|state| state.keep(credit.clone()));
    let ring = ring.filter(|ring| ring.meta.bytes == bytes && ring.placement.is_some() == session.is_local);
    let ring = ring.ok_or_else(|| session.violated("it made a ring of another size"))?;
    let target = peer.imports.ring(&name, ring, file)?;
    Ok((new.finish(), OpenedRing { target, credit }))
}

/// A queue that is being opened. If it is dropped before it is finished, the peer is told to forget whatever it made.
struct NewQueue<'a> {
    peer: &'a PeerState,
    queue: Option<OpenQueue>,
}

impl<'a> NewQueue<'a> {
    fn new(peer: &'a PeerState, credit_slot: Option<u32>) -> Result<Self> {
        peer.session.check()?;
        Ok(Self { peer, queue: Some(peer.queues.add(credit_slot)) })
    }

    fn queue(&mut self) -> &mut OpenQueue {
        self.queue.as_mut().expect("it is not finished")
    }

    fn finish(mut self) -> OpenQueue {
        self.queue.take().expect("it is finished once")
    }
}

impl Drop for NewQueue<'_> {
    fn drop(&mut self) {
        if let Some(queue) = &mut self.queue
            && self.peer.session.context.reactor.epoch.is_current()
        {
            self.peer.queues.stop(queue, queue_closed(), Closing::Unused);
            self.peer.queues.remove(queue);
        }
    }
}

/// Gives a queue the path of the session's route. It returns what the peer says of the ring, if one is asked for.
async fn open_primary(
    peer: &PeerState,
    queue: &mut OpenQueue,
    ring: Option<RingSpec>,
    credit: Option<Arc<Entry>>,
) -> Result<(Option<Description>, Option<OwnedFd>)> {
    let session = &peer.session;
    // Again, now that the queue is listed. So it is either refused here, or found by the drain or the fence.
    session.check()?;
    let route = session.route().ok_or_else(|| session.error())?;
    queue.domain = route.domain()?;
    let offer = match route.offer(path_settings(session, credit)) {
        Ok(offer) => offer,
        Err(error) => return session.check().and(Err(error)),
    };
    let Opened { path, ring, file } = open_path(peer, queue.id, offer, ring).await?;
    queue.state.enter(|state| state.attach(path));
    Ok((ring, file))
}
