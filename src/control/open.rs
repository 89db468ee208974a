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
use crate::sys::{Socket, finally};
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
    fn start(peer: &PeerState, queue: u64, offer: Offer, ring: Option<RingSpec>) -> Result<Self> {
        let (near, far, descriptor) = match offer.needs {
            Needs::Nothing if ring.is_none() => return Ok(Self { offer, socket: None, call: None }),
            Needs::Nothing | Needs::Answer => (None, None, None),
            Needs::Socket => {
                let NewSocket { near, far, descriptor } = peer.data_sockets.connect()?;
                (Some(near), Some(far), descriptor)
            }
        };
        let request = Request::Open { queue, proposal: offer.proposal.clone(), socket: far, ring };
        let call = peer.session.start_call(request, descriptor)?;
        Ok(Self { offer, socket: near, call: Some(call) })
    }

    /// Offers the path that takes all that a queue's first one cannot.
    pub fn fallback(peer: &PeerState, queue: &OpenQueue) -> Result<Self> {
        let offer = peer.session.context.transports.offer_fallback(path_settings(&peer.session, None));
        Self::start(peer, queue.id, offer, None)
    }

    /// Waits for the peer's answer.
    pub fn wait(&self) -> Result<()> {
        self.call.as_ref().map_or(Ok(()), |call| call.wait(&|| "the far end of a queue".into()))
    }

    /// Adds the path to `queue`, after a wait has succeeded.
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

pub(super) fn open_path(peer: &PeerState, queue: u64, offer: Offer, ring: Option<RingSpec>) -> Result<Opened> {
    let opening = Opening::start(peer, queue, offer, ring)?;
    opening.wait()?;
    opening.connect(&peer.session)
}

pub(crate) fn open_queue(peer: &PeerState) -> Result<OpenQueue> {
    let (queue, ()) = with_new_queue(peer, |queue| open_primary(peer, queue, None, None).map(drop))?;
    Ok(queue)
}

/// Opens the sending end of a channel, whose ring must have `bytes`.
pub(crate) fn open_channel(peer: &PeerState, mut spec: RingSpec, bytes: usize) -> Result<(OpenQueue, OpenedRing)> {
    let session = &peer.session;
    session.check()?;
    let name = format!("channel {}", spec.tag);
    let credit = session.context.registry.unnamed(&name, Extent::empty())?;
    if let Some(event) = spec.role.writers_event() {
        credit.counters.share_event(event);
    }
    spec.credit_slot = credit.counters.first;
    with_new_queue(peer, |queue| {
        let (ring, file) = open_primary(peer, queue, Some(spec), Some(credit.clone()))?;
        queue.state.enter(|state| state.keep(credit.clone()));
        let ring = ring.filter(|ring| ring.meta.bytes == bytes && ring.placement.is_some() == session.is_local);
        let ring = ring.ok_or_else(|| session.violated("it made a ring of another size"))?;
        Ok(OpenedRing { target: peer.imports.ring(&name, ring, file)?, credit })
    })
}

/// Runs `open` on a new queue. If that fails or unwinds, the peer is told to forget whatever it made.
fn with_new_queue<R>(peer: &PeerState, open: impl FnOnce(&mut OpenQueue) -> Result<R>) -> Result<(OpenQueue, R)> {
    peer.session.check()?;
    let mut queue = peer.queues.add();
    let opened = finally(&mut queue, open, |queue, opened| {
        if opened.is_err() && peer.session.context.reactor.epoch.is_current() {
            peer.queues.stop(queue, queue_closed(), Closing::Unused);
            peer.queues.remove(queue);
        }
        opened
    })?;
    Ok((queue, opened))
}

/// Gives a queue the path of the session's route. It returns what the peer says of the ring, if one is asked for.
fn open_primary(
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
    let Opened { path, ring, file } = open_path(peer, queue.id, offer, ring)?;
    queue.state.enter(|state| state.attach(path));
    Ok((ring, file))
}
