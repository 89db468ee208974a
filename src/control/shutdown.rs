//! How a session ends.
//!
//! In good order, each side refuses new posts, flushes its queues and says goodbye, and serves the other's queues
//! until it hears the same. So a peer that leaves as soon as it is notified does not fail the notifier's flush.
//!
//! However it ends, three steps follow. It *ends*: nothing that we serve lands any more, and waits fail. We *fence*:
//! our own queues stop, and we shut our half of the socket to say so. The peer is *cut off*: at once, or, if it maps
//! our memory, when its half of the socket closes, because it has fenced or its process has gone.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

use super::Session;
use super::message::Message;
use super::queues::Drain;
use super::socket::ControlSocket;
use crate::error::{Error, Result};
use crate::sys::lock;

/// How long we serve a silent peer after our goodbye.
const LINGER: Duration = Duration::from_secs(5);
/// How often a side that is still delivering says that it is there.
const REMINDER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Parting {
    /// Set from the first step of leaving.
    reason: OnceLock<Reason>,
    said_goodbye: AtomicBool,
    heard_goodbye: AtomicBool,
    /// The peer has said that it is still delivering, since we last looked.
    is_delivering: AtomicBool,
    ending: AtomicBool,
    ended: AtomicBool,
    fenced: AtomicBool,
    hung_up: AtomicBool,
    cut_off: AtomicBool,
}

enum Reason {
    Ours(Error),
    /// Kept as text, since the peer may get its label later.
    Theirs(String),
}

impl Session {
    /// Whether new work may start.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.parting.reason.get().is_none()
    }

    /// Whether all that will ever arrive from the peer has arrived.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.parting.ended.load(Acquire)
    }

    /// Whether the peer delivered all that it posted before it left.
    pub fn left_in_order(&self) -> bool {
        self.parting.heard_goodbye.load(SeqCst)
    }

    pub fn error(&self) -> Error {
        match (self.core.reactor.check(), self.parting.reason.get()) {
            (Err(error), _) => error,
            (_, Some(Reason::Ours(error))) => error.clone(),
            (_, Some(Reason::Theirs(reason))) => self.loss(reason),
            (_, None) => self.loss("it has not finished connecting"),
        }
    }

    pub fn check(&self) -> Result<()> {
        self.core.reactor.epoch.check()?;
        if self.is_open() { Ok(()) } else { Err(self.error()) }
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
    pub fn close(&self) -> Result<()> {
        self.core.reactor.epoch.check()?;
        self.take_leave(Error::Closed(format!("the connection to {} is closed", self.name())));
        let is_cut_off = || Ok(self.parting.cut_off.load(SeqCst).then_some(()));
        self.core.wait(|| format!("{} to stop writing", self.name()), is_cut_off)
    }

    /// Starts to leave in good order. Later calls fail with `error`.
    pub(super) fn take_leave(&self, error: Error) {
        self.leave(Reason::Ours(error));
    }

    pub(super) fn on_goodbye(&self) {
        self.parting.heard_goodbye.store(true, SeqCst);
        self.leave(Reason::Theirs("it closed the connection".into()));
        if self.parting.said_goodbye.load(SeqCst) {
            self.end();
        }
    }

    pub(super) fn on_delivering(&self) {
        self.parting.is_delivering.store(true, SeqCst);
    }

    fn leave(&self, reason: Reason) {
        if self.parting.reason.set(reason).is_err() {
            return;
        }
        let (session, mut drain, mut said_at) = (self.arc(), None, None);
        let (mut reminded_at, mut heard) = (Instant::now(), (Instant::now(), 0));
        self.core.worker.repeat(move || {
            let drain = drain.get_or_insert_with(|| Drain::sealing(&session));
            if said_at.is_none() && drain.is_done(&session) && !session.parting.ending.load(SeqCst) {
                session.send(&Message::Goodbye);
                session.parting.said_goodbye.store(true, SeqCst);
                said_at = Some(Instant::now());
            }
            if said_at.is_none() && reminded_at.elapsed() >= REMINDER.min(session.tick_period()) {
                session.send(&Message::Delivering);
                reminded_at = Instant::now();
            }
            let receptions = session.vitals.receptions();
            if said_at.is_none() || receptions != heard.1 {
                heard = (Instant::now(), receptions);
            }
            // A slow path is not a dead one, so the peer gets its time anew while it is still delivering.
            if said_at.is_some() && session.parting.is_delivering.swap(false, SeqCst) {
                said_at = Some(Instant::now());
            }
            let is_overdue = |said: Instant| heard.0.elapsed() > LINGER || said.elapsed() > session.core.patience();
            if said_at.is_some_and(|said| session.left_in_order() || is_overdue(said)) {
                session.end();
            }
            session.has_ended()
        });
    }

    /// Ends the session because of something that the peer or the path did, and tells the peer if it still listens.
    pub fn lose(&self, reason: &str) {
        // First, or the peer could hang up in answer and have that taken for the reason.
        self.blame_peer(reason);
        self.send(&Message::Abandon(format!("it gave this node up, saying: {reason}")));
        self.end();
    }

    pub(super) fn end_because(&self, reason: &str) {
        self.blame_peer(reason);
        self.end();
    }

    fn blame_peer(&self, reason: &str) {
        if self.parting.reason.set(Reason::Theirs(reason.into())).is_ok() {
            tracing::warn!(peer = self.name(), reason, "lost a peer");
        }
    }

    /// Ends the session for a reason of our own.
    pub(super) fn abandon(&self, error: Error, tell_peer: &str) {
        if self.parting.reason.set(Reason::Ours(error)).is_ok() && self.core.check_running().is_ok() {
            tracing::warn!(peer = self.name(), reason = tell_peer, "gave up a connection");
        }
        if !self.parting.ending.load(SeqCst) {
            self.send(&Message::Abandon(tell_peer.into()));
        }
        self.end();
    }

    fn end(&self) {
        if self.parting.ending.swap(true, SeqCst) {
            return;
        }
        let rings = self.stop_serving();
        lock(&self.imports).revoke_all();
        if let Some(route) = self.route() {
            route.close();
        }
        let mut peers = lock(&self.core.peers);
        self.parting.ended.store(true, SeqCst);
        let evicted = peers.retire(self, self.core.settings.backlog);
        drop(peers);
        if let Some(evicted) = evicted.filter(|evicted| evicted.has_unclaimed_rings()) {
            tracing::warn!(peer = evicted.name(), "dropped the unread messages of a peer that was never accepted");
        }
        self.core.jobs.lose_session(self);
        rings.iter().for_each(|ring| ring.entry.counters.event().wake());
        self.core.reactor.completions.wake();
        self.core.news.wake();
        tracing::info!(peer = self.name(), "disconnected");
        let session = self.arc();
        self.core.worker.run(move || session.fence());
    }

    /// Stops our own queues. It blocks while a poster is in the middle of a copy.
    pub(super) fn fence(&self) {
        self.stop_queues();
        lock(&self.imports).detach_mappings();
        lock(&self.wire).iter_mut().for_each(ControlSocket::finish_sending);
        self.parting.fenced.store(true, SeqCst);
        self.core.reactor.completions.wake();
        self.cut_off_if_safe();
    }

    /// The peer's half of the control socket has closed.
    pub(super) fn hung_up(&self) {
        self.parting.hung_up.store(true, SeqCst);
        lock(&self.wire).iter().for_each(ControlSocket::unwatch);
        let session = self.arc();
        self.core.worker.run(move || session.cut_off_if_safe());
    }

    fn cut_off_if_safe(&self) {
        let parting = &self.parting;
        if self.has_ended() && parting.fenced.load(SeqCst) && (!self.is_local || parting.hung_up.load(SeqCst)) {
            *lock(&self.wire) = None;
            let exports = std::mem::take(&mut *lock(&self.exports));
            let _session = lock(&self.core.peers).all.remove(&self.token);
            drop(exports);
            parting.cut_off.store(true, SeqCst);
            self.core.news.wake();
        }
    }

    /// Lets go of everything, once the node's threads have stopped.
    pub(super) fn discard(&self) {
        self.stop_queues();
        *lock(&self.wire) = None;
        let _loans = std::mem::take(&mut *lock(&self.exports));
    }
}
