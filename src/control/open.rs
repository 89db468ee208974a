//! Opening paths, for each of which the peer makes a far end.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::data_sockets::NewSocket;
use super::message::{Closing, DataSocket, Description, Message, Reply, Request, RingSpec};
use super::rails::RailTable;
use super::session::Call;
use super::{OpenQueue, PeerState, Session};
use crate::error::{Error, Result};
use crate::reactor::Wait;
use crate::registry::Entry;
use crate::sys::{Deadline, Socket, within};
use crate::transport::{
    AnyPath, Heartbeat, Needs, Offer, Opaque, Path, PathSettings, Posted, Proposal, RailPath, Route, Tally,
};

/// For how long a device sends again on one of several rails, and on one that is being probed.
const RAIL_PATIENCE: Duration = Duration::from_millis(800);
const PROBE_PATIENCE: Duration = Duration::from_secs(3);
/// How long a rail has to answer a read. A working one takes microseconds.
const PROBE: Duration = Duration::from_secs(4);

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
    pub ring: Option<Description>,
    pub file: Option<OwnedFd>,
}

impl Opening {
    fn start(
        peer: &PeerState,
        offer: Offer,
        socket: Option<NewSocket>,
        request: impl FnOnce(Proposal, Option<DataSocket>) -> Request,
    ) -> Result<Self> {
        let (near, far, descriptor) = match socket {
            Some(NewSocket { near, far, descriptor }) => (Some(near), Some(far), descriptor),
            None => (None, None, None),
        };
        let call = peer.session.start_call(request(offer.proposal.clone(), far), descriptor)?;
        Ok(Self { offer, socket: near, call: Some(call) })
    }

    /// The first step towards a [`fallback`](Self::fallback). It concerns no queue yet.
    pub async fn fallback_socket(peer: &PeerState) -> Result<NewSocket> {
        peer.data_sockets.connect(None).await
    }

    /// Offers the path that takes all that a queue's first one cannot.
    pub fn fallback(peer: &PeerState, queue: &OpenQueue, socket: NewSocket) -> Result<Self> {
        let offer = peer.session.context.transports.offer_fallback(path_settings(&peer.session, None));
        let request =
            |proposal, socket| Request::Open { queue: queue.id, proposal: Some(proposal), socket, ring: None };
        Self::start(peer, offer, Some(socket), request)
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

/// The settings of a queue's only path of its kind. It holds on through a flap for as long as the session does, which
/// is the liveness limit less the time between two pings and a tick.
pub(super) fn path_settings(session: &Session, credit: Option<Arc<Entry>>) -> PathSettings {
    let (reactor, heartbeat) = (session.context.reactor.clone(), session.heartbeat());
    let patience = heartbeat.limit / 100 * 85;
    PathSettings { reactor, heartbeat, credit, rail: 0, patience, tally: None }
}

pub(super) async fn open_path(peer: &PeerState, queue: u64, offer: Offer, ring: Option<RingSpec>) -> Result<Opened> {
    let needs_call = offer.needs != Needs::Nothing || ring.is_some();
    let request = |proposal, socket| Request::Open { queue, proposal: Some(proposal), socket, ring };
    if !needs_call {
        return Opening { offer, socket: None, call: None }.connect(&peer.session);
    }
    let socket = socket_for(peer, &offer, None).await?;
    ask_for_far_end(peer, offer, socket, request).await
}

async fn socket_for(peer: &PeerState, offer: &Offer, link: Option<usize>) -> Result<Option<NewSocket>> {
    Ok(if offer.needs == Needs::Socket { Some(peer.data_sockets.connect(link).await?) } else { None })
}

async fn ask_for_far_end(
    peer: &PeerState,
    offer: Offer,
    socket: Option<NewSocket>,
    request: impl FnOnce(Proposal, Option<DataSocket>) -> Request,
) -> Result<Opened> {
    if socket.is_none() {
        peer.session.room_for_call().await?;
    }
    let opening = Opening::start(peer, offer, socket, request)?;
    let what = || format!("the far end of a queue from {}", peer.session.name());
    peer.session.context.until(what, || opening.poll()).await?;
    opening.connect(&peer.session)
}

/// One rail, as a path is opened on it.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub route: &'a dyn Route,
    pub rail: usize,
    /// The link of its socket, if it is no pair of ports.
    pub link: Option<usize>,
}

impl<'a> Place<'a> {
    pub fn of(table: &'a RailTable, rail: usize) -> Self {
        Self { route: &*table.route, rail, link: table.rails[rail].link }
    }

    /// Offers a path whose failure does not end the session.
    fn offer(self, session: &Session, settings: PathSettings) -> Result<Offer> {
        let heartbeat = Heartbeat { outage: Arc::default(), ..settings.heartbeat };
        let settings = PathSettings { rail: self.rail, heartbeat, ..settings };
        match self.link {
            Some(_) => Ok(session.context.transports.offer_fallback(settings)),
            None => self.route.offer(settings),
        }
    }
}

/// Why a path could not be opened on a rail.
pub(super) struct Unopened {
    pub error: Error,
    /// Its socket could not be dialled, as when either node is far behind. The rail's probes tell when that has passed.
    pub is_undialled: bool,
}

/// Opens a path of a striped queue. Its near end counts the credit that it receives in `tally`.
pub(super) async fn on_rail(
    peer: &PeerState,
    queue: u64,
    place: Place<'_>,
    credit: Option<Arc<Entry>>,
    tally: Arc<Tally>,
) -> Result<AnyPath, Unopened> {
    let unopened = |is_undialled| move |error| Unopened { error, is_undialled };
    let settings = PathSettings { patience: RAIL_PATIENCE, tally: Some(tally), ..path_settings(&peer.session, credit) };
    let offer = place.offer(&peer.session, settings).map_err(unopened(false))?;
    let socket = socket_for(peer, &offer, place.link).await.map_err(unopened(true))?;
    let request = |proposal, socket| Request::OpenPath { queue, rail: place.rail, proposal, socket };
    Ok(ask_for_far_end(peer, offer, socket, request).await.map_err(unopened(false))?.path)
}

/// Sees whether a rail carries an operation to the peer and back.
pub(super) async fn probe(peer: &PeerState, place: Place<'_>) -> Result<()> {
    let queue = peer.session.next_id();
    let outcome = round_trip(peer, queue, place).await;
    peer.session.send(&Message::CloseQueue { queue, how: Closing::Unused, notice_cost: 0 });
    outcome
}

/// Opens a path and flushes it.
async fn round_trip(peer: &PeerState, queue: u64, place: Place<'_>) -> Result<()> {
    let settings = PathSettings { patience: PROBE_PATIENCE, ..path_settings(&peer.session, None) };
    let offer = place.offer(&peer.session, settings)?;
    let request = |proposal, socket| match socket {
        None if place.route.rails().len() > 1 => Request::ProbePort { queue, proposal },
        socket => Request::Open { queue, proposal: Some(proposal), socket, ring: None },
    };
    let socket = socket_for(peer, &offer, place.link).await?;
    let mut path = ask_for_far_end(peer, offer, socket, request).await?.path;
    path.ping();
    let mut flush = None;
    let poll = |last| {
        if last {
            path.arm();
        }
        if flush.is_none() {
            flush = path.flush()?;
        }
        match flush {
            Some(Posted::Until(point)) => Ok(path.poll(point)?),
            other => Ok(other.map(drop)),
        }
    };
    let reactor = &peer.session.context.reactor;
    let deadline = within(PROBE, || Deadline::after(PROBE));
    deadline.apply_to(reactor.until(Wait::Drive, reactor.completions(), || "a read".into(), poll)).await
}
