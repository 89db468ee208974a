//! The end of a stream that sends commands.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::conduit::{Conduit, SMALL};
use super::sending::State;
use super::wire::Wire;
use crate::error::{Error, Result};
use crate::memory::{Extent, Span};
use crate::reactor::{Reactor, Stream};
use crate::registry::Entry;
use crate::sys::lock;
use crate::transport::{
    Action, Atomics, Capabilities, CompletionPoint, Fault, Heartbeat, Operation, Ordering, Outage, Path, PathSettings,
    Posted, Progress, RailPath, Step, Target,
};

/// A stream as a path. Its queue owns it, and shares its state with the reactor, which sends what the conduit did not
/// take at once and receives the replies.
pub(crate) struct Poster {
    shared: Arc<Shared>,
    posted: u64,
}

struct Shared {
    state: Mutex<Result<State, End>>,
    reactor: Arc<Reactor>,
    heartbeat: Heartbeat,
}

/// Why a stream has no state any more.
enum End {
    /// It was cut short, and all that came before the cut has landed. Or its poster has been dropped.
    Drained,
    Broken(String),
}

impl Poster {
    pub(super) fn new(conduit: Conduit, settings: PathSettings) -> Result<Self> {
        let PathSettings { reactor, heartbeat, credit, tally, .. } = settings;
        let state = State::new(Wire::new(conduit, reactor.clone()), credit, tally);
        let shared = Arc::new(Shared { state: Mutex::new(Ok(state)), reactor, heartbeat });
        if let Ok(state) = &mut *lock(&shared.state) {
            state.wire.register(Arc::<Shared>::downgrade(&shared))?;
        }
        Ok(Self { shared, posted: 0 })
    }

    /// Out of line, since every fast post is inlined into the program.
    #[inline(never)]
    fn try_write(&mut self, from: Span<'_>, target: &Target, offset: usize, notify: Option<u32>) -> bool {
        if from.len() > SMALL {
            return false;
        }
        let written = self.shared.with(|state| {
            let has_room = state.wire.has_room();
            if has_room {
                state.write_small(from, target, offset, notify)?;
            }
            Ok(has_room)
        });
        // A failure is kept, and the slower post reports it.
        let is_written = written.unwrap_or(false);
        self.posted += u64::from(is_written);
        is_written
    }
}

impl Path for Poster {
    #[inline(always)]
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            ordering: Ordering::Strict,
            needs_mapping: false,
            atomics: &[Atomics::Cpu, Atomics::SameNic, Atomics::OtherNic],
            carries_notices: true,
            longest_held: SMALL,
        }
    }

    #[inline(always)]
    fn try_post(&mut self, action: Action<'_>, _: Option<&Entry>, target: &Target, offset: usize) -> Option<Posted> {
        let Action::Write { from, notify } = action else { return None };
        self.try_write(from, target, offset, notify).then_some(Posted::Done)
    }

    fn post(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> Step<Posted> {
        let before = (progress.accepted, progress.runs);
        let step = self.shared.with(|state| state.post(operation, progress));
        self.posted += u64::from((progress.accepted, progress.runs) != before);
        step
    }

    fn post_notice(&mut self, data: &[u8]) -> Result<(), Fault> {
        self.posted += 1;
        self.shared.with(|state| state.write_notice(data))
    }

    fn posted(&self) -> u64 {
        self.posted
    }

    fn has_room(&mut self, len: usize) -> Result<bool, Fault> {
        self.shared.with(|state| state.has_room_after_write(len))
    }

    #[inline(never)]
    fn hold(&mut self, holding: bool) {
        // A failure is kept, and the next call reports it.
        let _ = self.shared.with(|state| state.hold(holding));
    }

    fn flush(&mut self) -> Step<Posted> {
        let posted = self.shared.with(State::flush);
        posted.or_else(|fault| self.shared.if_drained(Posted::Done, fault)).map(Some)
    }

    fn poll(&mut self, point: CompletionPoint) -> Step<()> {
        let reached = self.shared.with(|state| state.has_reached(point));
        let reached = reached.or_else(|fault| self.shared.if_drained(true, fault))?;
        Ok(reached.then_some(()))
    }

    /// The reactor watches the socket all the time.
    fn arm(&mut self) {}

    fn check(&mut self) -> Result<(), Fault> {
        self.shared.with(State::has_room).map(drop)
    }

    fn cut(&mut self, unsent: Option<CompletionPoint>) -> bool {
        self.shared.with(|state| state.cut(unsent)).unwrap_or(true)
    }
}

impl RailPath for Poster {
    fn ping(&mut self) {
        if let Ok(state) = &mut *lock(&self.shared.state) {
            state.needs_flush = true;
        }
    }

    fn heard(&mut self) -> u64 {
        self.shared.with(|state| Ok(state.wire.received())).unwrap_or(0)
    }

    fn key(&mut self, _: &Extent) -> Option<u32> {
        None
    }
}

impl Drop for Poster {
    fn drop(&mut self) {
        // The reactor may hold this stream for a moment longer, but must not touch memory for it.
        *lock(&self.shared.state) = Err(End::Drained);
    }
}

impl Shared {
    #[inline]
    fn with<R>(&self, body: impl FnOnce(&mut State) -> io::Result<R>) -> Result<R, Fault> {
        let mut guard = lock(&self.state);
        let state = guard.as_mut().map_err(|end| end.fault())?;
        let outcome = body(state);
        let is_drained = outcome.is_err() && state.is_drained();
        outcome.map_err(|cause| {
            let broken = |reason: String| {
                self.heartbeat.outage.get_or_init(|| Outage::Broken(reason.clone()));
                End::Broken(reason)
            };
            let end = match cause.kind() {
                io::ErrorKind::UnexpectedEof if is_drained => End::Drained,
                io::ErrorKind::UnexpectedEof => broken("its data connection closed".into()),
                _ => broken(format!("its data connection failed: {cause}")),
            };
            let fault = end.fault();
            *guard = Err(end);
            fault
        })
    }

    #[cold]
    fn if_drained<T>(&self, value: T, otherwise: Fault) -> Result<T, Fault> {
        if matches!(*lock(&self.state), Err(End::Drained)) { Ok(value) } else { Err(otherwise) }
    }
}

impl End {
    #[cold]
    fn fault(&self) -> Fault {
        match self {
            Self::Drained => Error::Closed("the queue is closed".into()).into(),
            Self::Broken(reason) => Fault::Broken(reason.clone()),
        }
    }
}

impl Stream for Shared {
    fn serve(&self, is_signalled: bool) -> bool {
        let moved = self.with(|state| state.serve(is_signalled)).unwrap_or(true);
        if moved || is_signalled {
            self.reactor.completions().wake();
        }
        moved
    }

    fn arm(&self) {
        if let Ok(state) = &mut *lock(&self.state) {
            state.wire.arm();
        }
    }

    fn tick(&self, elapsed: Duration, period: Duration) {
        let Heartbeat { interval, limit, outage, excuses } = &self.heartbeat;
        let _ = self.with(|state| {
            let signs_of_life = state.wire.received() + excuses.load(Relaxed);
            if state.silence.after(elapsed, signs_of_life) + period > *limit {
                outage.get_or_init(|| Outage::Silent);
            }
            if state.ping.is_due(elapsed, *interval) { state.ping() } else { Ok(()) }
        });
    }
}
