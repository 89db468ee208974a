//! The progress thread: it accepts connections, greets them, serves sessions and keeps time.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::handshake::{self, Challenge, Greeter, Greeting, Refusal};
use super::message::{self, Attachment, Identity, Key, Message};
use super::session::Connection;
use super::{Core, keeper, lifecycle, receive};
use crate::error::{Error, Result};
use crate::memory::SpanMut;
use crate::reactor::{Status, Token, new_token};
use crate::sys::network::{Interface, LinkWatch};
use crate::sys::{Socket, lock, random};

/// How many connections may be in their handshake, and for how long. The oldest makes way for a new one.
const MAX_STRANGERS: usize = 256;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
const LONGEST_TICK: Duration = Duration::from_millis(500);

/// A connection that is in its handshake.
struct Stranger {
    socket: Socket,
    greeter: Greeter,
    since: Instant,
}

/// The state of a node's progress thread, which alone has it. Nothing that this thread does may block.
pub(super) struct Progress {
    core: Arc<Core>,
    listeners: Vec<(Token, Socket)>,
    strangers: BTreeMap<Token, Stranger>,
    /// Accepting failed, and is not tried again before the next tick.
    paused: bool,
    /// At most one refusal a tick is a warning, so that a port scan cannot fill the log.
    has_warned: bool,
    /// It is tried once, when a session first has a link that can go down.
    link_watch: Option<(Token, Option<LinkWatch>)>,
}

impl Progress {
    pub fn new(core: Arc<Core>, listeners: Vec<Socket>) -> Result<Self> {
        let listeners: Vec<_> = listeners.into_iter().map(|listener| (new_token(), listener)).collect();
        listeners
            .iter()
            .try_for_each(|(token, listener)| core.context.reactor.poller.watch(listener.as_fd(), *token))?;
        Ok(Self { core, listeners, strangers: BTreeMap::new(), paused: false, has_warned: false, link_watch: None })
    }

    pub fn run(mut self) {
        // With this thread gone, every wait here and at the peers would run to its deadline.
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            tracing::error!("the progress thread panicked, so the node is aborted");
            self.core.abort();
        }
        self.core.context.reactor.wake_all_tasks();
        // A child between its fork and its exec may hold a copy, which must not keep the port.
        self.listeners.iter().for_each(|(_, listener)| drop(listener.shutdown(std::net::Shutdown::Both)));
    }

    fn serve(&mut self) {
        let reactor = self.core.context.reactor.clone();
        let mut last_tick = Instant::now();
        let mut lease_tick = Instant::now();
        while matches!(reactor.status(), Status::Running | Status::Closing) {
            let period = lock(&self.core.peers).shortest_tick.unwrap_or(LONGEST_TICK).min(LONGEST_TICK);
            reactor.turn(period.saturating_sub(last_tick.elapsed()), &mut lease_tick, |token| self.on_ready(token));
            if reactor.has_port_news.load(Acquire) && reactor.has_port_news.swap(false, Acquire) {
                self.on_link_news();
            }
            if self.core.context.has_new_rails.load(Relaxed) && self.core.context.has_new_rails.swap(false, Acquire) {
                self.on_new_rails();
            }
            if last_tick.elapsed() >= period {
                // Time for which this process was stopped is not the peers' silence.
                self.tick(last_tick.elapsed().min(2 * period), period);
                last_tick = Instant::now();
            }
        }
    }

    fn tick(&mut self, elapsed: Duration, period: Duration) {
        self.core.context.reactor.poller.tick_streams(elapsed, period);
        for peer in self.core.peers() {
            peer.session.tick(elapsed, period);
            keeper::tick(&peer, elapsed, None);
            peer.data_sockets.close_stale();
            peer.exports.unmap_dead_regions();
        }
        lock(&self.core.peers).update_tick();
        while self.strangers.first_key_value().is_some_and(|(_, oldest)| oldest.since.elapsed() > HANDSHAKE_LIMIT) {
            self.drop_oldest_stranger();
        }
        if std::mem::take(&mut self.paused) {
            self.listen(EventFlags::IN);
        }
        self.has_warned = false;
    }

    fn on_new_rails(&mut self) {
        lock(&self.core.peers).update_tick();
        let context = &self.core.context;
        if self.link_watch.is_some() || !context.has_links.load(Relaxed) {
            return;
        }
        // Without it, a link that goes down is found as one that has fallen silent.
        let watch = LinkWatch::new().inspect_err(|cause| tracing::debug!(%cause, "cannot watch the links")).ok();
        let token = new_token();
        self.link_watch =
            Some((token, watch.filter(|watch| context.reactor.poller.watch(watch.as_fd(), token).is_ok())));
        self.on_link_news();
    }

    /// Some port or interface of this host may have changed.
    fn on_link_news(&self) {
        let (context, mut fallen) = (&self.core.context, Vec::new());
        if let Some((_, Some(watch))) = &self.link_watch {
            watch.clear();
            let listed = Interface::all().ok();
            let old = std::mem::replace(&mut *lock(&context.interfaces), listed).unwrap_or_default();
            fallen.extend(old.iter().filter(|it| it.is_up && !context.is_address_up(it.ip)).map(|it| it.ip));
        }
        for peer in self.core.peers() {
            keeper::tick(&peer, Duration::ZERO, Some(&fallen));
        }
    }

    fn listen(&self, interest: EventFlags) {
        for (token, listener) in &self.listeners {
            self.core.context.reactor.poller.rewatch(listener.as_fd(), *token, interest);
        }
    }

    fn drop_oldest_stranger(&mut self) -> bool {
        let Some((_, stranger)) = self.strangers.pop_first() else { return false };
        self.core.context.reactor.poller.unwatch(stranger.socket.as_fd());
        tracing::debug!(from = origin(&stranger.socket), "dropped a connection that did not finish its handshake");
        true
    }

    fn on_ready(&mut self, token: Token) {
        if let Some(index) = self.listeners.iter().position(|(listener, _)| *listener == token) {
            self.accept(index);
        } else if self.link_watch.as_ref().is_some_and(|(watch, _)| *watch == token) {
            self.on_link_news();
        } else if let Some(stranger) = self.strangers.remove(&token) {
            self.greet(token, stranger);
        } else {
            let peer = lock(&self.core.peers).all.get(&token).cloned();
            if let Some(peer) = peer {
                receive::receive(&self.core, &peer);
            }
        }
    }

    fn accept(&mut self, index: usize) {
        for _ in 0..16 {
            let challenged = match self.listeners[index].1.accept() {
                Ok(socket) => self.challenge(socket),
                Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {
                    return;
                }
                Err(cause) => Err(Error::os("accept a connection", "accept4", cause)),
            };
            if let Err(error) = challenged {
                tracing::warn!(%error, "not accepting for a moment");
                self.paused = true;
                return self.listen(EventFlags::empty());
            }
        }
    }

    fn challenge(&mut self, socket: Socket) -> Result<()> {
        let Identity { id, address, .. } = &self.core.context.identity;
        let fingerprint = if socket.is_unix() { handshake::LOCAL } else { handshake::fingerprint(address) };
        let challenge = Challenge { node: *id, fingerprint, nonce: random()? };
        let _ = socket.set_tcp_nodelay(true);
        if socket.send_whole(&challenge.encode()).is_ok() {
            let token = new_token();
            self.core.context.reactor.poller.watch(socket.as_fd(), token)?;
            self.strangers.insert(token, Stranger { socket, greeter: Greeter::new(challenge), since: Instant::now() });
            if self.strangers.len() > MAX_STRANGERS {
                self.drop_oldest_stranger();
            }
        }
        Ok(())
    }

    fn greet(&mut self, token: Token, mut stranger: Stranger) {
        let socket = &stranger.socket;
        let mut buffer = [0; handshake::MAX_INTRODUCTION];
        let introduction = loop {
            let wanted = stranger.greeter.wanted();
            let greeting = match socket.receive_span(SpanMut::new(&mut buffer[..wanted])) {
                Ok(0) => return drop(self.strangers.insert(token, stranger)),
                Ok(count) => stranger.greeter.take(&self.core.context.secret, &buffer[..count]),
                Err(_) => break None,
            };
            match greeting {
                Greeting::Incomplete => {}
                Greeting::Reply(bytes) if socket.send_whole(&bytes).is_ok() => {}
                Greeting::Reply(_) => break None,
                Greeting::Refuse(why, bytes) => {
                    let _ = socket.send_whole(&bytes);
                    self.log_refusal(socket, why);
                    break None;
                }
                Greeting::Done(key, introduction) => break Some((key, *introduction)),
            }
        };
        self.core.context.reactor.poller.unwatch(socket.as_fd());
        match introduction {
            Some((key, Message::Hello(mut peer))) => {
                peer.age.at = stranger.since;
                self.welcome(stranger.socket, key, peer);
            }
            Some((key, Message::Attach { node, purpose, binding, .. })) => {
                let peer = lock(&self.core.peers).live.get(&node).cloned();
                if let Some(peer) = peer.filter(|peer| handshake::is_binding(&peer.session.key, &key, &binding))
                    && socket.send_whole(&message::encode(&Message::Attached, false)).is_ok()
                {
                    match purpose {
                        Attachment::Data(id) => peer.data_sockets.park(id, stranger.socket),
                        // If it cannot be watched it closes, and is found to have by the dialler.
                        Attachment::Control(rejoin) => {
                            drop(peer.session.with_socket(|control| control.add_strand(stranger.socket, rejoin)));
                        }
                    }
                } else {
                    tracing::debug!(from = origin(socket), "refused a connection that belongs to no peer");
                }
            }
            Some(_) => self.log_refusal(socket, Refusal::Malformed),
            None => {}
        }
    }

    fn log_refusal(&mut self, socket: &Socket, why: Refusal) {
        if why == Refusal::NotFarwrite || self.has_warned {
            tracing::debug!(from = origin(socket), "refused a connection: {why}");
        } else {
            self.has_warned = true;
            tracing::warn!(from = origin(socket), "refused a connection: {why}");
        }
    }

    fn welcome(&self, socket: Socket, key: Key, identity: Identity) {
        let core = &self.core;
        let mut peers = lock(&core.peers);
        if core.context.check_running().is_err() || !peers.admits(core.context.identity.id, identity.id) {
            return drop(socket.send_whole(&message::encode(&Message::Duplicate, false)));
        }
        if socket.send_whole(&message::encode(&Message::Welcome(core.context.identity.clone()), false)).is_ok() {
            let is_local = socket.is_unix();
            let peer =
                lifecycle::new_peer(core, identity, Connection { socket, far_end: None, key, dialled: None, is_local });
            peers.insert(&peer);
            drop(peers);
            lifecycle::start(&peer);
        }
    }
}

fn origin(socket: &Socket) -> String {
    socket.peer_addr().ok().and_then(|address| address.as_socket()).map_or("this host".into(), |from| from.to_string())
}
