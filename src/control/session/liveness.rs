//! The timers of a session. They are told how much time has passed, and read no clock.

use std::time::Duration;

use crate::transport::Outage;

/// How long we serve a silent peer after our goodbye.
pub(super) const LINGER: Duration = Duration::from_secs(5);
/// How often a side that is still delivering says that it is there.
const REMINDER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    /// For how long the peer may be silent.
    pub silence: Duration,
    /// How often each side gives a sign of life.
    pub interval: Duration,
    /// How long we wait for a peer's goodbye while it does not say that it is still delivering.
    pub patience: Duration,
}

/// What a tick has found.
pub(super) enum Verdict {
    Alive,
    PingIsDue,
    Lost(String),
}

/// Watches the control connection, and the paths of our queues.
#[derive(Default)]
pub(super) struct Liveness {
    silence: Duration,
    since_ping: Duration,
    /// An earlier tick has seen that a path is broken.
    has_seen_outage: bool,
}

impl Liveness {
    pub fn hear(&mut self) {
        self.silence = Duration::ZERO;
    }

    /// `elapsed` has passed since the last tick, and the next comes within `period`.
    pub fn tick(&mut self, elapsed: Duration, period: Duration, outage: Option<Outage>, limits: &Limits) -> Verdict {
        let limit = limits.silence;
        let silent = |who| format!("{who} has been silent for {limit:.1?}, the limit that FARWRITE_LIVENESS sets");
        self.silence += elapsed;
        if self.silence + period > limit {
            return Verdict::Lost(silent("it"));
        }
        match outage {
            // If the control connection is silent too, the fault is not the path's.
            Some(Outage::Silent) if self.silence > limit / 2 => return Verdict::Lost(silent("it")),
            Some(Outage::Silent) => return Verdict::Lost(silent("its data connection")),
            Some(Outage::Broken(reason)) if self.has_seen_outage => return Verdict::Lost(reason),
            // A peer that leaves or dies breaks its paths too. Its control connection gets a tick to give a better
            // reason.
            Some(Outage::Broken(_)) => self.has_seen_outage = true,
            None => {}
        }
        self.since_ping += elapsed;
        if self.since_ping < limits.interval {
            return Verdict::Alive;
        }
        self.since_ping = Duration::ZERO;
        Verdict::PingIsDue
    }
}

/// Times an orderly leaving.
#[derive(Default)]
pub(super) struct Farewell {
    since_reminder: Duration,
    /// Since our goodbye, for how long the peer has been silent, and for how long it has not said that it is
    /// delivering.
    silence: Duration,
    waited: Duration,
    /// What has come from the peer since those two were last brought up to date.
    pub has_heard: bool,
    pub has_heard_delivering: bool,
}

impl Farewell {
    /// For the time before our goodbye.
    pub fn reminder_is_due(&mut self, elapsed: Duration, limits: &Limits) -> bool {
        self.since_reminder += elapsed;
        let is_due = self.since_reminder >= REMINDER.min(limits.interval);
        if is_due {
            self.since_reminder = Duration::ZERO;
        }
        is_due
    }

    /// For the time after it. A slow path is not a dead one, so a peer that is still delivering gets its time anew.
    pub fn is_overdue(&mut self, elapsed: Duration, limits: &Limits) -> bool {
        self.silence += elapsed;
        self.waited += elapsed;
        if std::mem::take(&mut self.has_heard) {
            self.silence = Duration::ZERO;
        }
        if std::mem::take(&mut self.has_heard_delivering) {
            self.waited = Duration::ZERO;
        }
        self.silence > LINGER || self.waited > limits.patience
    }
}
