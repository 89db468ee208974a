//! The control connection with one peer.

mod calls;
mod echo;
mod label;
mod liveness;
mod state;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use calls::Calls;
pub(super) use calls::{Answer, Call};
use echo::Echoes;
use label::Label;
use liveness::Limits;
pub(super) use state::{Duty, Event};
use state::{Effects, Phase, Reason, Signal, State, Warning};

use super::Context;
use super::links::Link;
use super::message::{Identity, Key, Message};
use super::socket::ControlSocket;
use crate::error::{Error, Result};
use crate::reactor::{Token, new_token};
use crate::registry::{Table, User};
use crate::sys::{Socket, always_followed_by, lock};
use crate::transport::{Domain, Heartbeat, Outage, Proposal, Route};

/// A control connection that has been through its handshake.
pub(super) struct Connection {
    pub socket: Socket,
    /// The other end of the socket, if a node connects to itself.
    pub far_end: Option<Socket>,
    pub key: Key,
    pub dialled: Option<SocketAddr>,
    pub is_local: bool,
}

/// The connection between this node and one peer, from its handshake until that peer is cut off.
///
/// It sends messages, makes calls and knows where it is in its life. It knows nothing of what the messages mean. The
/// [`PeerState`](super::PeerState) that owns it does, and gets a [`Duty`] whenever the session's [`State`] needs work
/// done. The parts of that peer and its queues' handles share the session, and it holds none of them.
///
/// A session never opens again: a peer that comes back gets a new one. Nothing is logged and no duty is done under its
/// locks. So a thread may call a method with its own locks held, unless that method can end the session.
pub(crate) struct Session {
    pub context: Arc<Context>,
    /// What the peer said of itself in the handshake.
    pub identity: Identity,
    pub token: Token,
    /// The mark that this session's queues leave on the segments whose memory they use. The cut-off gives it back.
    pub user: User,
    /// The control socket is a Unix socket, so the peer is on this host and may map our memory.
    pub is_local: bool,
    pub(super) key: Key,
    /// Where we reached the peer, if it was we who dialled.
    pub(super) dialled: Option<SocketAddr>,
    route: OnceLock<Arc<dyn Route>>,
    /// The addresses of its first connection, and all its links once it has them. A peer on this host has none.
    pub(super) first_link: Option<Link>,
    links: OnceLock<Vec<Link>>,
    /// Its lock comes before the socket's.
    state: Mutex<State>,
    /// A copy of the state's phase, for checks that take no lock.
    phase: AtomicU8,
    is_aborted: AtomicBool,
    /// Does a duty, or hands it to the worker.
    on_duty: Box<dyn Fn(Duty) + Send + Sync>,
    /// `None` once the peer is cut off.
    socket: Mutex<Option<ControlSocket>>,
    outage: Arc<OnceLock<Outage>>,
    excuses: Arc<AtomicU64>,
    calls: Calls,
    echoes: Echoes,
    label: Mutex<Label>,
    next_id: AtomicU64,
}

impl Session {
    pub(super) fn new(
        context: &Arc<Context>,
        identity: Identity,
        connection: Connection,
        on_duty: Box<dyn Fn(Duty) + Send + Sync>,
    ) -> Arc<Self> {
        let Connection { socket, far_end, key, dialled, is_local } = connection;
        let token = new_token();
        let interval = tick_period(context, &identity);
        let limits = Limits { silence: context.settings.liveness, interval, patience: context.patience() };
        let ip = |address: std::io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.ip().to_canonical());
        let first_link = ip(socket.local_addr()).zip(ip(socket.peer_addr())).map(|(near, far)| Link { near, far });
        // A node's connection to itself is a pair of Unix sockets, though its data takes loopback.
        let to_itself =
            dialled.filter(|_| far_end.is_some() && !is_local).map(|at| Link { near: at.ip(), far: at.ip() });
        let is_dialler = first_link.map(|_| dialled.is_some());
        let socket = ControlSocket::new(socket, far_end, is_dialler, context.reactor.clone(), token);
        Arc::new(Self {
            context: context.clone(),
            identity,
            token,
            user: context.registry.add_user(),
            is_local,
            key,
            dialled,
            route: OnceLock::new(),
            first_link: first_link.or(to_itself),
            links: OnceLock::new(),
            state: Mutex::new(State::new(limits, is_local)),
            phase: AtomicU8::new(Phase::Negotiating as u8),
            is_aborted: AtomicBool::new(false),
            on_duty,
            socket: Mutex::new(Some(socket)),
            outage: Arc::default(),
            excuses: Arc::default(),
            calls: Calls::default(),
            echoes: Echoes::default(),
            label: Mutex::default(),
            // The two sides name sockets in one space, so each keeps to its own half.
            next_id: AtomicU64::new(u64::from(dialled.is_some()) << 63),
        })
    }

    /// Gives `event` to the state machine, and carries out its effects.
    pub(super) fn apply(&self, event: Event) {
        self.carry_out(self.transition(event));
    }

    /// The first half of [`apply`](Self::apply), which changes the phase and does no duty.
    pub(super) fn transition(&self, event: Event) -> Effects {
        let mut state = lock(&self.state);
        let mut effects = state.handle(event);
        self.phase.store(state.phase() as u8, Release);
        // Under the lock, so that no later event can shut the socket before a goodbye has been sent.
        if let Some(signal) = effects.signal.take() {
            self.send(&match signal {
                Signal::Ping => Message::Ping,
                Signal::Delivering => Message::Delivering,
                Signal::Goodbye => Message::Goodbye,
                Signal::Abandon(reason) => Message::Abandon(reason),
            });
        }
        effects
    }

    pub(super) fn carry_out(&self, effects: Effects) {
        let warn = || match &effects.warning {
            Some(Warning::Lost(reason)) => tracing::warn!(peer = self.name(), reason, "lost a peer"),
            Some(Warning::Abandoned(reason)) if self.context.check_running().is_ok() => {
                tracing::warn!(peer = self.name(), reason, "gave up a connection");
            }
            _ => {}
        };
        let perform = || {
            if let Some(duty) = effects.duty {
                (self.on_duty)(duty);
            }
        };
        // A duty is given only once, so a log subscriber that panics must not lose it.
        always_followed_by(warn, perform);
    }

    #[inline]
    fn has_reached(&self, phase: Phase) -> bool {
        self.phase.load(Acquire) >= phase as u8
    }

    /// Whether new work may start.
    #[inline]
    pub fn is_open(&self) -> bool {
        !self.has_reached(Phase::Draining)
    }

    /// Whether it is open, and has its route.
    pub fn is_connected(&self) -> bool {
        self.phase.load(Acquire) == Phase::Open as u8
    }

    /// Whether all that will ever arrive from the peer has arrived.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_reached(Phase::Fencing)
    }

    /// Whether the peer delivered all that it posted before it left.
    pub fn left_in_order(&self) -> bool {
        lock(&self.state).has_heard_goodbye()
    }

    /// What a call gets if the session is not open.
    pub fn error(&self) -> Error {
        if let Err(error) = self.context.reactor.check() {
            return error;
        }
        let reason = lock(&self.state).reason().cloned();
        match reason {
            Some(Reason::Ours(error)) => error,
            Some(Reason::Theirs(reason)) => self.loss(reason),
            None => self.loss("it has not finished connecting"),
        }
    }

    pub fn check(&self) -> Result<()> {
        self.context.reactor.epoch.check()?;
        if self.is_open() { Ok(()) } else { Err(self.error()) }
    }

    /// As [`check`](Self::check), for what a session that is leaving still needs in order to deliver.
    pub(super) fn check_serving(&self) -> Result<()> {
        self.context.reactor.check()?;
        if self.has_reached(Phase::Ending) { Err(self.error()) } else { Ok(()) }
    }

    /// A poll that fails once the peer is gone, but not before it has seen all that arrived.
    #[inline]
    pub fn unless_ended<T>(&self, poll: impl FnOnce() -> Option<T>) -> Result<Option<T>> {
        let had_ended = self.has_ended();
        match poll() {
            None if had_ended => Err(self.error()),
            found => Ok(found),
        }
    }

    /// Leaves in good order, and waits until nothing more from the peer can land.
    pub async fn close(&self) -> Result<()> {
        self.context.reactor.epoch.check()?;
        self.leave(Error::Closed(format!("the connection to {} is closed", self.name())));
        let is_over = || {
            // An abort cannot make a peer that maps our memory hang up.
            if self.is_aborted.load(Acquire) && self.phase.load(Acquire) == Phase::Fenced as u8 {
                return Err(Error::Closed(format!("{} may still write: its connection was aborted", self.name())));
            }
            Ok(self.has_reached(Phase::Over).then_some(()))
        };
        self.context.until(|| format!("{} to stop writing", self.name()), is_over).await
    }

    /// Ends the session now, and every wait on it. Nothing is delivered first.
    pub fn abort(&self) {
        if self.context.reactor.epoch.is_current() {
            self.is_aborted.store(true, Release);
            let error = Error::Closed(format!("the connection to {} was aborted", self.name()));
            self.abandon(error, "it aborted the connection");
            self.context.news().wake();
        }
    }

    /// Starts to leave in good order. Later calls fail with `error`.
    pub(super) fn leave(&self, error: Error) {
        self.apply(Event::Leave(error));
    }

    /// Ends the session because of something that the peer or a path did, and tells the peer if it still listens.
    pub fn lose(&self, reason: &str) {
        self.apply(Event::Lose(reason.into()));
    }

    /// Drops a peer that has broken the protocol, and gives the error for it.
    pub fn violated(&self, how: &str) -> Error {
        self.lose(&format!("it broke the protocol: {how}"));
        self.error()
    }

    /// Ends the session for a reason of our own, and tells the peer `reason`.
    pub(super) fn abandon(&self, error: Error, reason: &str) {
        self.apply(Event::Abandon { error, reason: reason.into() });
    }

    /// How often [`tick`](Self::tick) should be called.
    pub(super) fn tick_period(&self) -> Duration {
        tick_period(&self.context, &self.identity)
    }

    pub(super) fn tick(&self, elapsed: Duration, period: Duration) {
        self.apply(Event::Tick { elapsed, period, outage: self.outage.get().cloned() });
        self.lose_if_clogged();
    }

    pub(super) fn lose_if_clogged(&self) {
        if self.with_socket(|socket| socket.is_clogged()) == Some(true) {
            self.lose("it does not read its messages");
        }
    }

    /// What a new path needs in order to report to this session.
    pub(super) fn heartbeat(&self) -> Heartbeat {
        let (outage, excuses) = (self.outage.clone(), self.excuses.clone());
        Heartbeat { interval: self.tick_period(), limit: self.context.settings.liveness, outage, excuses }
    }

    /// Notes that its link is out, so that a stream's silence is not that stream's own fault.
    pub(super) fn excuse_streams(&self) {
        self.excuses.fetch_add(1, Relaxed);
    }

    /// The address of this end of its first connection.
    pub fn own_ip(&self) -> Option<IpAddr> {
        self.first_link.map(|link| link.near)
    }

    pub(super) fn set_links(&self, links: Vec<Link>) {
        let _ = self.links.set(links);
    }

    /// Where its sockets may run.
    pub(super) fn links(&self) -> &[Link] {
        self.links.get().map_or(self.first_link.as_slice(), Vec::as_slice)
    }

    /// Adopts a route. The side that chose it gives the `proposal` to send.
    ///
    /// The keys in an answer depend on the route. So we have ours before the peer can ask us anything, and the peer is
    /// told before any thread here may ask it.
    pub(super) fn settle(self: &Arc<Self>, route: Arc<dyn Route>, proposal: Option<Proposal>) {
        if let Some(counters) = route.peer_counters() {
            let session = Arc::downgrade(self);
            counters.ring_with(move || {
                if let Some(session) = session.upgrade() {
                    session.send(&Message::Doorbell);
                }
            });
        }
        let _ = self.route.set(route);
        if let Some(proposal) = proposal {
            self.send(&Message::Ready(proposal));
        }
        self.apply(Event::Settled);
        self.context.news().wake();
    }

    /// Whether it has been given a route that calls may use. It may have ended since.
    pub(super) fn is_settled(&self) -> bool {
        self.has_reached(Phase::Open) && self.route.get().is_some()
    }

    /// The route, once the two sides have settled on one.
    pub fn route(&self) -> Option<&dyn Route> {
        self.route.get().map(Arc::as_ref)
    }

    /// The device through which this peer reaches us, if there is one.
    pub fn domain(&self) -> Result<Option<Arc<dyn Domain>>> {
        self.route().map_or(Ok(None), Route::domain)
    }

    /// The counters of a peer on this host, until the session ends.
    pub fn counters(&self) -> Result<Arc<Table>> {
        self.route().and_then(Route::peer_counters).ok_or_else(|| self.error())
    }

    /// A number for a call, a queue or a data connection.
    pub(super) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(super) fn send(&self, message: &Message) {
        self.send_with(message, None);
    }

    pub(super) fn send_with(&self, message: &Message, descriptor: Option<OwnedFd>) {
        self.with_socket(|socket| socket.send(message, descriptor));
    }

    /// Runs `body` under the socket's lock, unless the peer has been cut off.
    pub(super) fn with_socket<R>(&self, body: impl FnOnce(&mut ControlSocket) -> R) -> Option<R> {
        lock(&self.socket).as_mut().map(body)
    }

    pub(super) fn close_socket(&self) {
        *lock(&self.socket) = None;
    }
}

fn tick_period(context: &Context, peer: &Identity) -> Duration {
    (context.settings.liveness.min(peer.liveness) / 10).max(Duration::from_millis(10))
}
