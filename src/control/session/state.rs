//! A session's life as one state machine. It does no I/O and reads no clock: events go in, and effects come out.
//!
//! To leave in good order, each side refuses new posts, flushes its queues and says goodbye. It then serves the other's
//! queues until it hears the same. So a peer that leaves as soon as it is notified does not fail the notifier's flush.
//!
//! However a session ends, three steps follow, in this order.
//! 1. We *stop serving*. Nothing that we serve lands any more, and waits on the peer fail.
//! 2. We *fence*. Our own queues stop, and we shut our half of the socket to say so.
//! 3. The peer is *cut off*, so it no longer holds up a release. If it maps our memory, that waits until its half of
//!    the socket closes, because then it has fenced or its process has gone.

use std::time::Duration;

use super::liveness::{Farewell, Limits, Liveness, Verdict};
use crate::error::Error;
use crate::transport::Outage;

/// A session goes through these in order, though it may skip any before `Ending`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub(super) enum Phase {
    /// The two sides have not settled on a route.
    Negotiating,
    Open,
    /// It takes no new work, and its queues are delivering what they have.
    Draining,
    /// We have said goodbye, and wait for the peer's.
    Lingering,
    /// The far ends of the peer's queues are being closed.
    Ending,
    /// All that will ever arrive has arrived, and our queues are being stopped.
    Fencing,
    /// It waits for a peer that maps our memory to hang up.
    Fenced,
    CuttingOff,
    Over,
}

/// Why a session takes no new work. The first reason stays.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Reason {
    Ours(Error),
    /// Kept as text, since the peer may get its label later.
    Theirs(String),
}

#[derive(Debug, Clone)]
pub(in crate::control) enum Event {
    /// The two sides have a route.
    Settled,
    /// Bytes have come on the control socket.
    Heard,
    /// The progress thread keeps time. `outage` is the first failure of a path, if there has been one.
    Tick {
        elapsed: Duration,
        period: Duration,
        outage: Option<Outage>,
    },

    /// This node leaves in good order. Later calls fail with this error.
    Leave(Error),
    HeardDelivering,
    HeardGoodbye,
    /// This much time has passed in [`Duty::Drain`].
    Waited(Duration),
    /// All that we posted has landed.
    Drained,

    /// We give the peer up for something that it or a path did, and tell it.
    Lose(String),
    /// The peer has gone, or has given us up, so there is nobody to tell.
    PeerGone(String),
    /// We end the session for a reason of our own, and tell the peer `reason`.
    Abandon {
        error: Error,
        reason: String,
    },
    /// The peer's half of the control socket has closed.
    HungUp,

    StoppedServing,
    Fenced,
    CutOff,
}

/// What a session says to its peer about its own life.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Signal {
    Ping,
    Delivering,
    Goodbye,
    Abandon(String),
}

/// Work that a session needs from its node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::control) enum Duty {
    /// Poll the paths that report a failure only when they are polled.
    ProbePaths,
    /// Seal and flush the queues, until [`Event::Drained`]. Report [`Event::Waited`] until the session has ended.
    Drain,
    /// Close the far ends of the peer's queues and forget its segments, and report [`Event::StoppedServing`].
    StopServing,
    /// Stop our queues and shut our half of the socket, and report [`Event::Fenced`].
    Fence,
    /// Close the socket and end the quarantines that wait for the peer, and report [`Event::CutOff`].
    CutOff,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Warning {
    Lost(String),
    Abandoned(String),
}

/// What must be done after an event, in the order of the fields.
#[derive(Debug, Default, PartialEq)]
#[must_use]
pub(in crate::control) struct Effects {
    pub(super) signal: Option<Signal>,
    pub(super) warning: Option<Warning>,
    pub(super) duty: Option<Duty>,
}

/// Where a session is in its life. Its [`Session`](super::Session) keeps it under a lock, and only
/// [`handle`](Self::handle) changes it. Any event may come in any phase, and one that does not apply is ignored.
pub(super) struct State {
    phase: Phase,
    reason: Option<Reason>,
    /// The peer delivered all that it posted before it left.
    has_heard_goodbye: bool,
    /// The peer maps our memory, and has not hung up.
    may_still_write: bool,
    limits: Limits,
    liveness: Liveness,
    farewell: Farewell,
}

impl State {
    pub fn new(limits: Limits, peer_maps_memory: bool) -> Self {
        Self {
            phase: Phase::Negotiating,
            reason: None,
            has_heard_goodbye: false,
            may_still_write: peer_maps_memory,
            limits,
            liveness: Liveness::default(),
            farewell: Farewell::default(),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// There is one from `Draining` on.
    pub fn reason(&self) -> Option<&Reason> {
        self.reason.as_ref()
    }

    pub fn has_heard_goodbye(&self) -> bool {
        self.has_heard_goodbye
    }

    pub fn handle(&mut self, event: Event) -> Effects {
        let mut effects = Effects::default();
        let next = self.next_phase(event, &mut effects);
        if next != self.phase {
            debug_assert!(next > self.phase);
            self.phase = next;
            effects.duty = next.duty();
        }
        effects
    }

    fn next_phase(&mut self, event: Event, effects: &mut Effects) -> Phase {
        let phase = self.phase;
        let is_open = phase <= Phase::Open;
        let is_serving = phase < Phase::Ending;
        match event {
            Event::Settled => return phase.max(Phase::Open),
            Event::Heard => {
                self.liveness.hear();
                self.farewell.has_heard = true;
            }
            Event::Tick { elapsed, period, outage } if is_serving => {
                match self.liveness.tick(elapsed, period, outage, &self.limits) {
                    Verdict::Alive => {}
                    Verdict::PingIsDue => {
                        effects.signal = Some(Signal::Ping);
                        effects.duty = Some(Duty::ProbePaths);
                    }
                    Verdict::Lost(reason) => return self.next_phase(Event::Lose(reason), effects),
                }
            }

            Event::Leave(error) if is_open => {
                self.reason = Some(Reason::Ours(error));
                return Phase::Draining;
            }
            Event::HeardDelivering => self.farewell.has_heard_delivering = true,
            Event::HeardGoodbye => {
                self.has_heard_goodbye = true;
                if is_open {
                    self.reason = Some(Reason::Theirs("it closed the connection".into()));
                    return Phase::Draining;
                }
                if phase == Phase::Lingering {
                    return Phase::Ending;
                }
            }
            Event::Waited(elapsed) => {
                if phase == Phase::Draining && self.farewell.reminder_is_due(elapsed, &self.limits) {
                    effects.signal = Some(Signal::Delivering);
                }
                if phase == Phase::Lingering && self.farewell.is_overdue(elapsed, &self.limits) {
                    return Phase::Ending;
                }
            }
            Event::Drained if phase == Phase::Draining => {
                effects.signal = Some(Signal::Goodbye);
                return if self.has_heard_goodbye { Phase::Ending } else { Phase::Lingering };
            }

            Event::Lose(reason) if is_serving => {
                effects.signal = Some(Signal::Abandon(format!("it gave this node up, saying: {reason}")));
                return self.next_phase(Event::PeerGone(reason), effects);
            }
            Event::PeerGone(reason) if is_serving => {
                if is_open {
                    effects.warning = Some(Warning::Lost(reason.clone()));
                    self.reason = Some(Reason::Theirs(reason));
                }
                return Phase::Ending;
            }
            Event::Abandon { error, reason } if is_serving => {
                if is_open {
                    effects.warning = Some(Warning::Abandoned(error.to_string()));
                    self.reason = Some(Reason::Ours(error));
                }
                effects.signal = Some(Signal::Abandon(reason));
                return Phase::Ending;
            }
            Event::HungUp => {
                self.may_still_write = false;
                if phase == Phase::Fenced {
                    return Phase::CuttingOff;
                }
            }

            Event::StoppedServing if phase == Phase::Ending => return Phase::Fencing,
            Event::Fenced if phase == Phase::Fencing && self.may_still_write => return Phase::Fenced,
            Event::Fenced if phase == Phase::Fencing => return Phase::CuttingOff,
            Event::CutOff if phase == Phase::CuttingOff => return Phase::Over,
            _ => {}
        }
        phase
    }
}

impl Phase {
    /// The work that entering this phase calls for.
    fn duty(self) -> Option<Duty> {
        match self {
            Self::Draining => Some(Duty::Drain),
            Self::Ending => Some(Duty::StopServing),
            Self::Fencing => Some(Duty::Fence),
            Self::CuttingOff => Some(Duty::CutOff),
            Self::Negotiating | Self::Open | Self::Lingering | Self::Fenced | Self::Over => None,
        }
    }
}
