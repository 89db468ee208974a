//! Which of the rails to one peer work, and when one that does not is tried again.
//!
//! Each rail has a *version*, which is odd while it is up and rises with each change. Either side may find a rail down.
//! Only the dialler probes, and so finds it up. Each tells the other, and the higher version holds.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::control::Session;
use crate::control::links::Link;
use crate::control::message::Message;
use crate::sys::lock;
use crate::transport::{RailEnds, Route};

/// How often a peer with several rails is looked after.
pub(in crate::control) const TICK: Duration = Duration::from_millis(200);
/// A peer's word of a higher version is not believed, so that none overflows.
pub(in crate::control) const MAX_VERSION: u64 = u64::MAX / 2;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The longest pause between the probes of a rail that has worked, and of one that never has.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE_IF_NEVER_UP: Duration = Duration::from_secs(60);
/// A rail that fails sooner than this after its return keeps the pause that it had reached.
const SETTLED: Duration = Duration::from_secs(10);

/// A pair of RDMA ports, or over TCP of interfaces, that leads to a peer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rail {
    /// The port at this end, as in `mlx5_0:1`. Over TCP it is an IP address.
    pub local: String,
    /// The same at the peer's end.
    pub remote: String,
    /// Whether it works, as far as this node knows.
    pub up: bool,
    /// The payload of this node's operations that it has carried. After a flush it includes all that was flushed.
    pub bytes: u64,
}

/// The rails of one of a queue's two paths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::control) enum Group {
    Primary,
    /// The links that a verbs route has for its notices and atomics.
    Fallback,
}

pub(in crate::control) struct Fixed {
    pub ends: RailEnds,
    /// The session's link that its sockets take. A pair of ports has none.
    pub link: Option<usize>,
    pub bytes: AtomicU64,
}

struct State {
    /// It is 0 until the first probe has ended.
    version: u64,
    has_worked: bool,
    changed: Instant,
    pause: Duration,
    /// When the next probe may start. There is none while one runs.
    probe_at: Option<Instant>,
    /// Why it last went down.
    reason: String,
}

impl State {
    fn is_up(&self) -> bool {
        self.version % 2 == 1
    }
}

/// The rails of one session: the route's ports if it has any, and then the session's links.
pub(in crate::control) struct RailTable {
    session: Arc<Session>,
    pub route: Arc<dyn Route>,
    pub rails: Vec<Fixed>,
    primary: usize,
    states: Mutex<Vec<State>>,
}

impl RailTable {
    /// The first rail of each group is known to work. If it `spares_first_link`, that link is only a standby.
    pub fn new(session: &Arc<Session>, route: Arc<dyn Route>, links: &[Link], spares_first_link: bool) -> Self {
        let ports = route.rails();
        let primary = if ports.is_empty() { links.len() } else { ports.len() };
        let of_link = |(index, link): (usize, &Link)| {
            let is_standby = spares_first_link && *link == links[0];
            (RailEnds { local: link.near.to_string(), remote: link.far.to_string(), is_standby }, Some(index))
        };
        let all = ports.into_iter().map(|ends| (ends, None)).chain(links.iter().enumerate().map(of_link));
        let rails: Vec<_> = all.map(|(ends, link)| Fixed { ends, link, bytes: AtomicU64::new(0) }).collect();
        let state = |rail: &Fixed| {
            let has_worked = match rail.link {
                Some(link) => links[link] == links[0] || primary == 1,
                None => (&rail.ends.local, &rail.ends.remote) == (&rails[0].ends.local, &rails[0].ends.remote),
            };
            let (now, reason) = (Instant::now(), "it has not answered yet".into());
            State {
                version: has_worked.into(),
                has_worked,
                changed: now,
                pause: FIRST_PAUSE,
                probe_at: Some(now),
                reason,
            }
        };
        let states = Mutex::new(rails.iter().map(state).collect());
        Self { session: session.clone(), route, rails, primary, states }
    }

    pub fn is_striped(&self) -> bool {
        self.primary > 1
    }

    pub fn range(&self, group: Group) -> Range<usize> {
        match group {
            Group::Primary => 0..self.primary,
            Group::Fallback => self.primary..self.rails.len(),
        }
    }

    pub fn group_of(&self, rail: usize) -> Group {
        if rail < self.primary { Group::Primary } else { Group::Fallback }
    }

    pub fn versions(&self) -> Vec<u64> {
        lock(&self.states).iter().map(|state| state.version).collect()
    }

    /// Its version, if it is up.
    pub fn if_up(&self, rail: usize) -> Option<u64> {
        let state = &lock(&self.states)[rail];
        state.is_up().then_some(state.version)
    }

    /// Whether the first probe of each rail that carries data has ended.
    pub fn is_tried(&self) -> bool {
        lock(&self.states)[..self.primary].iter().all(|state| state.version > 0)
    }

    pub fn list(&self) -> Vec<Rail> {
        let is_alive = !self.session.has_ended();
        let describe = |(Fixed { ends, bytes, .. }, state): (&Fixed, &State)| Rail {
            local: ends.local.clone(),
            remote: ends.remote.clone(),
            up: is_alive && state.is_up(),
            bytes: bytes.load(Relaxed),
        };
        self.rails[..self.primary].iter().zip(lock(&self.states).iter()).map(describe).collect()
    }

    /// Takes the versions that the dialler's first probes have led to.
    pub fn start_from(&self, versions: &[u64]) {
        for (state, &version) in lock(&self.states).iter_mut().zip(versions) {
            state.version = version.min(MAX_VERSION);
            state.has_worked = state.is_up();
        }
        for rail in (0..versions.len().min(self.rails.len())).filter(|&rail| versions[rail] > 0) {
            if self.if_up(rail).is_none() {
                self.log(rail, false, "the peer says that it has failed its first test");
            }
        }
    }

    /// Tells the peer of each rail that is no longer at its version in `told`.
    pub fn tell_changes_since(&self, told: &[u64]) {
        for (rail, (state, &told)) in lock(&self.states).iter().zip(told).enumerate() {
            if state.version != told {
                self.session.send(&Message::Rail { rail, version: state.version, reason: state.reason.clone() });
            }
        }
    }

    /// Moves a rail to `version`, unless it is there or beyond, and says whether it did. A change that `is_ours` is
    /// passed on.
    pub fn advance(&self, rail: usize, version: u64, reason: &str, is_ours: bool) -> bool {
        let mut states = lock(&self.states);
        let Some(state) = states.get_mut(rail).filter(|state| state.version < version) else { return false };
        let old = std::mem::replace(&mut state.version, version);
        let is_up = state.is_up();
        if !is_up {
            if state.changed.elapsed() > SETTLED {
                state.pause = FIRST_PAUSE;
            }
            state.probe_at = state.probe_at.map(|_| Instant::now() + state.pause);
            state.reason = reason.into();
        }
        state.changed = Instant::now();
        state.has_worked |= is_up;
        if is_ours && self.is_striped() {
            self.session.send(&Message::Rail { rail, version, reason: reason.into() });
        }
        drop(states);
        let is_news = if old == 0 { !is_up } else { old % 2 != version % 2 };
        if is_news {
            self.log(rail, is_up, reason);
        }
        self.session.context.news().wake();
        true
    }

    fn log(&self, rail: usize, is_up: bool, reason: &str) {
        let (peer, RailEnds { local, remote, .. }) = (self.session.name(), &self.rails[rail].ends);
        match (self.group_of(rail), is_up) {
            (Group::Primary, true) => tracing::warn!(peer, %local, %remote, rail, "a rail is up again"),
            (Group::Primary, false) => tracing::warn!(peer, %local, %remote, rail, reason, "a rail is down"),
            (Group::Fallback, _) => tracing::debug!(peer, %local, %remote, is_up, reason, "a link has changed"),
        }
    }

    /// Says why no rail that carries data works, if none has for `limit`.
    pub fn outage(&self, limit: Duration) -> Option<String> {
        let states = lock(&self.states);
        let states = &states[..self.primary];
        let is_out = states.iter().all(|state| !state.is_up() && state.changed.elapsed() > limit);
        let describe = |(rail, state): (&Fixed, &State)| format!("{}: {}", rail.ends.local, state.reason);
        is_out.then(|| self.rails.iter().zip(states).map(describe).collect::<Vec<_>>().join("; "))
    }

    /// Claims the probe of a rail that is down, if one is due or it `is_urgent`, and gives the rail's version.
    pub fn begin_probe(&self, rail: usize, is_urgent: bool) -> Option<u64> {
        let states = &mut lock(&self.states);
        // With none left, every moment counts against the liveness limit.
        let is_urgent = is_urgent || !states[self.range(self.group_of(rail))].iter().any(State::is_up);
        let state = states.get_mut(rail).filter(|state| !state.is_up())?;
        state.probe_at.take_if(|at| is_urgent || *at <= Instant::now()).map(|_| state.version)
    }

    pub fn end_probe(&self, rail: usize) {
        let state = &mut lock(&self.states)[rail];
        state.pause = (2 * state.pause).min(if state.has_worked { LONGEST_PAUSE } else { LONGEST_PAUSE_IF_NEVER_UP });
        state.probe_at = Some(Instant::now() + state.pause);
    }
}
