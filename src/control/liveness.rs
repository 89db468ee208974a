//! Watching a peer: its control connection, and the paths of our queues to it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Session;
use super::message::Message;
use super::socket::ControlSocket;
use crate::sys::lock;
use crate::transport::{Heartbeat, Outage, Route};

#[derive(Default)]
pub(super) struct Vitals {
    /// How often bytes have come on the control socket.
    receptions: AtomicU64,
    /// Microseconds since we last heard from the peer, and since we last pinged it.
    silence: AtomicU64,
    since_ping: AtomicU64,
    /// The first failure of a stream, and whether an earlier tick has seen it.
    outage: Arc<OnceLock<Outage>>,
    has_seen_outage: AtomicBool,
}

impl Vitals {
    pub fn note_reception(&self) {
        self.silence.store(0, Relaxed);
        self.receptions.fetch_add(1, Relaxed);
    }

    pub fn receptions(&self) -> u64 {
        self.receptions.load(SeqCst)
    }
}

impl Session {
    /// How often [`tick`](Self::tick) should be called.
    pub(super) fn tick_period(&self) -> Duration {
        (self.core.settings.liveness.min(self.peer.liveness) / 10).max(Duration::from_millis(10))
    }

    pub(super) fn heartbeat(&self) -> Heartbeat {
        let (interval, limit) = (self.tick_period(), self.core.settings.liveness);
        Heartbeat { interval, limit, outage: self.vitals.outage.clone() }
    }

    pub(super) fn tick(&self, elapsed: Duration, period: Duration) {
        if self.has_ended() {
            return;
        }
        let advance = |clock: &AtomicU64| {
            let step = elapsed.as_micros() as u64;
            Duration::from_micros(clock.fetch_add(step, Relaxed) + step)
        };
        let (vitals, limit) = (&self.vitals, self.core.settings.liveness);
        let silence = advance(&vitals.silence);
        let silent = |who| format!("{who} has been silent for {limit:.1?}, the limit that FARWRITE_LIVENESS sets");
        match vitals.outage.get() {
            _ if silence + period > limit => self.lose(&silent("it")),
            // If the control connection is silent too, the fault is not the stream's.
            Some(Outage::Silent) => self.lose(&silent(if silence > limit / 2 { "it" } else { "its data connection" })),
            // A peer that leaves or dies closes its streams too. Its control connection has a tick to say so better.
            Some(Outage::Broken(reason)) if vitals.has_seen_outage.swap(true, Relaxed) => self.lose(reason),
            _ if advance(&vitals.since_ping) >= self.tick_period() => self.ping(),
            _ => {}
        }
        self.close_stale_parked();
        self.drop_if_clogged();
    }

    fn ping(&self) {
        self.vitals.since_ping.store(0, Relaxed);
        self.send(&Message::Ping);
        // A queue pair reports its failure only to whoever polls it, and its poster may be waiting for something else.
        if self.route().is_some_and(Route::has_device) {
            let session = self.arc();
            self.core.worker.run(move || session.probe_queues());
        }
    }

    pub(super) fn drop_if_clogged(&self) {
        if !self.has_ended() && lock(&self.wire).as_ref().is_some_and(ControlSocket::is_clogged) {
            self.lose("it does not read its messages");
        }
    }
}
