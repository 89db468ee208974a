//! One queue's paths on several rails, under a lock that its poster shares with the node's threads.
//!
//! So what waits for a completion leaves as soon as that is served, and a rail fails over while its poster sleeps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::table::{Group, RailTable};
use crate::control::message::Message;
use crate::control::{Session, gpu_route};
use crate::error::{Error, Result};
use crate::memory::Extent;
use crate::memory::cuda::Gpu;
use crate::protocol::rails::{Host, Receipt, Striped};
use crate::reactor::Pending;
use crate::registry::Entry;
use crate::sys::{lock, try_lock};
use crate::transport::{
    Action, AnyPath, Capabilities, CompletionPoint, Domain, Fault, LockedPath, Operation, Path, Posted, Progress, Step,
    Tally, Target, striped_capabilities,
};

/// After a shortage of memory or descriptors, a path is not tried again for this long.
const SHORTAGE: Duration = Duration::from_secs(1);

/// How many paths a queue has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::control) enum Width {
    /// One on every rail that works.
    All,
    /// One, since none of its operations is large.
    One,
    /// One, from its first operation on.
    OneWhenUsed,
}

pub(in crate::control) struct BundleSpec {
    pub queue: u64,
    pub group: Group,
    pub width: Width,
    /// For a channel, the entry whose counter takes its credit.
    pub credit: Option<Arc<Entry>>,
    pub domain: Option<Arc<dyn Domain>>,
    /// Has the paths that it [lacks](Bundle::claim_vacancies) opened.
    pub open_paths: Box<dyn Fn(Arc<Bundle>) + Send + Sync>,
}

/// A [`Striped`], and the state of opening its paths. Its queue holds it, as a path, and stops it by dropping that.
///
/// Its methods number rails as the session's table does. Nothing is logged under its lock.
pub(in crate::control) struct Bundle {
    pub spec: BundleSpec,
    session: Arc<Session>,
    table: Arc<RailTable>,
    /// The number of its first rail.
    first: usize,
    me: Weak<Self>,
    /// A completion has been served since it was last advanced.
    is_due: AtomicBool,
    /// The thread that is next for the lock holds the turnstile, and sets the flag.
    turnstile: Mutex<()>,
    has_waiter: AtomicBool,
    /// `None` once it has stopped.
    state: Mutex<Option<State>>,
}

struct State {
    striped: Striped<AnyPath, Services>,
    slots: Vec<Slot>,
    /// It is in the reactor's backlog.
    is_listed: bool,
    /// The last failure of a path, and how many could not be opened although their rail answered.
    error: Option<Error>,
    errors: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    is_opening: bool,
    /// The rail's version when its path was opened.
    version: u64,
    not_before: Option<Instant>,
}

/// How far a bundle is with opening its paths.
pub(in crate::control) struct Opened {
    pub has_path: bool,
    pub is_opening: bool,
}

struct Services {
    session: Arc<Session>,
    table: Arc<RailTable>,
    domain: Option<Arc<dyn Domain>>,
    bundle: Weak<Bundle>,
    first: usize,
    origin: Instant,
}

impl Host for Services {
    fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    fn registers(&self) -> bool {
        self.domain.is_some()
    }

    fn buffer(&self, len: usize) -> Result<Extent> {
        let memory = Extent::new(len)?;
        if let Some(domain) = &self.domain {
            domain.register_private(&memory, "a queue's bounce buffer")?;
        }
        Ok(memory)
    }

    fn nearest_rails(&self, gpu: &Gpu) -> u32 {
        gpu_route::nearest_rails(&self.session, gpu)
    }

    fn count(&self, rail: usize, bytes: usize) {
        self.table.rails[self.first + rail].bytes.fetch_add(bytes as u64, Relaxed);
    }

    fn stop_path(&self, rail: usize) {
        if let Some(bundle) = self.bundle.upgrade() {
            self.session.context.worker.run(move || bundle.stop_path(rail));
        }
    }

    fn send_echo(&self) -> u64 {
        self.session.send_echo()
    }

    fn answered_echoes(&self) -> u64 {
        self.session.answered_echoes()
    }
}

impl Bundle {
    pub fn new(session: &Arc<Session>, table: &Arc<RailTable>, spec: BundleSpec) -> Arc<Self> {
        let range = table.range(spec.group);
        let (first, rails) = (range.start, &table.rails[range]);
        Arc::new_cyclic(|me| {
            let (session, table, me) = (session.clone(), table.clone(), me.clone());
            let services = Services {
                session: session.clone(),
                table: table.clone(),
                bundle: me.clone(),
                domain: spec.domain.clone(),
                first,
                origin: Instant::now(),
            };
            let capabilities = striped_capabilities(rails[0].link.is_some());
            let striped = Striped::new(capabilities, rails.iter().map(|rail| rail.ends.is_standby), services);
            let slots = vec![Slot::default(); rails.len()];
            let state = Mutex::new(Some(State { striped, slots, is_listed: false, error: None, errors: 0 }));
            Self {
                spec,
                session,
                table,
                first,
                me,
                is_due: AtomicBool::new(false),
                turnstile: Mutex::new(()),
                has_waiter: AtomicBool::new(false),
                state,
            }
        })
    }

    /// It as its queue's path. There must be only one.
    pub fn as_path(self: &Arc<Self>) -> AnyPath {
        let capabilities = striped_capabilities(self.table.rails[self.first].link.is_some());
        AnyPath::Locked(LockedPath::Composite(Box::new(BundlePath { bundle: self.clone(), capabilities, posted: 0 })))
    }

    /// Runs `body`, and sees to it that whatever is left unsent goes on without a further call.
    #[inline]
    fn with<R>(&self, body: impl FnOnce(&mut State) -> R) -> Option<R> {
        let result = self.run(&mut self.lock_in_turn(), body);
        self.catch_up();
        result
    }

    /// A mutex lets its last holder take it again at once, so a long post would keep the progress thread out.
    #[inline]
    fn lock_in_turn(&self) -> MutexGuard<'_, Option<State>> {
        if let Some(guard) = (!self.has_waiter.load(Relaxed)).then(|| try_lock(&self.state)).flatten() {
            return guard;
        }
        let _turn = lock(&self.turnstile);
        self.has_waiter.store(true, Relaxed);
        let guard = lock(&self.state);
        self.has_waiter.store(false, Relaxed);
        guard
    }

    #[inline]
    fn run<R>(&self, state: &mut Option<State>, body: impl FnOnce(&mut State) -> R) -> Option<R> {
        let state = state.as_mut()?;
        let result = body(state);
        if state.striped.has_unsent() != state.is_listed {
            self.update_listing(state);
        }
        Some(result)
    }

    /// Advances it if that is due, unless another thread has the lock. Each thread calls this once it has let go of the
    /// lock, so the progress thread never has to wait for it.
    #[inline]
    fn catch_up(&self) -> bool {
        let mut has_moved = false;
        loop {
            fence(SeqCst);
            let Some(mut guard) = self.is_due.load(SeqCst).then(|| try_lock(&self.state)).flatten() else {
                return has_moved;
            };
            self.is_due.store(false, SeqCst);
            has_moved |= self.run(&mut guard, |state| self.arm_and_advance(state)) == Some(true);
        }
    }

    fn update_listing(&self, state: &mut State) {
        let backlog = &self.session.context.reactor.backlog;
        let me: Weak<dyn Pending> = self.me.clone();
        state.is_listed = !state.is_listed;
        if !state.is_listed {
            return backlog.remove(&me);
        }
        backlog.add(me);
        self.arm_and_advance(state);
        if let Some(me) = self.me.upgrade().filter(|_| !state.striped.has_path()) {
            (self.spec.open_paths)(me);
        }
    }

    fn arm_and_advance(&self, state: &mut State) -> bool {
        state.striped.arm();
        self.advance_and_wake(state)
    }

    fn advance_and_wake(&self, state: &mut State) -> bool {
        let has_moved = state.striped.advance();
        if has_moved {
            self.session.context.reactor.completions().wake();
        }
        has_moved
    }

    /// The rails on which it should have a path and has none, each with its version. The caller opens those, and
    /// gives each outcome to [`add_path`](Self::add_path) or [`on_failed_open`](Self::on_failed_open).
    pub fn claim_vacancies(&self) -> Vec<(usize, u64)> {
        let range = self.table.range(self.spec.group);
        let mut up: Vec<_> = range.filter_map(|rail| Some((rail, self.table.if_up(rail)?))).collect();
        up.sort_by_key(|&(rail, _)| self.table.rails[rail].ends.is_standby);
        let claim = |state: &mut State| {
            match self.spec.width {
                Width::All => {}
                Width::OneWhenUsed if state.striped.posted() == 0 => up.clear(),
                Width::One | Width::OneWhenUsed => up.truncate(1),
            }
            up.retain(|&(rail, _)| {
                let slot = &mut state.slots[rail - self.first];
                let is_due = slot.not_before.is_none_or(|at| at <= Instant::now());
                is_due && state.striped.is_vacant(rail - self.first) && !std::mem::replace(&mut slot.is_opening, true)
            });
            up
        };
        self.with(claim).unwrap_or_default()
    }

    /// Takes a path that was opened while its rail had `version`.
    pub fn add_path(&self, rail: usize, version: u64, path: AnyPath, tally: Arc<Tally>) {
        self.with(|state| {
            state.slots[rail - self.first] = Slot { is_opening: false, version, not_before: None };
            state.striped.add_path(rail - self.first, path, tally);
            // Under the lock, so that a rail that goes down either is seen here or finds this path.
            if self.table.if_up(rail) != Some(version) {
                state.striped.fail_path(rail - self.first, "it went down");
            }
            self.arm_and_advance(state);
        });
        self.session.context.news().wake();
    }

    /// Says whether it has another path, unless its queue has stopped, which may be the cause.
    pub fn on_failed_open(&self, rail: usize, error: &Error, is_undialled: bool) -> Option<bool> {
        let noted = self.with(|state| {
            let not_before = matches!(error, Error::Exhausted(_)).then(|| Instant::now() + SHORTAGE);
            state.slots[rail - self.first] = Slot { not_before, ..Slot::default() };
            state.error = Some(error.clone());
            state.errors += usize::from(!is_undialled);
            state.striped.has_path()
        });
        self.session.context.news().wake();
        noted
    }

    /// Fails if it has no path, and trying on is of no use.
    pub fn opened(&self) -> Result<Opened> {
        let look = |state: &mut State| {
            let (has_path, is_opening) = (state.striped.has_path(), state.slots.iter().any(|slot| slot.is_opening));
            let is_hopeless =
                |error: &&Error| matches!(error, Error::Exhausted(_)) || state.errors > 2 * state.slots.len();
            match state.error.as_ref().filter(is_hopeless) {
                Some(error) if !has_path && !is_opening => Err(error.clone()),
                _ => Ok(Opened { has_path, is_opening }),
            }
        };
        self.with(look).unwrap_or_else(|| Err(self.session.error()))
    }

    /// Gives up its path on `rail`, unless that was opened after the rail last went down.
    pub fn leave_rail(&self, rail: usize) {
        self.with(|state| {
            if self.table.if_up(rail) != Some(state.slots[rail - self.first].version) {
                state.striped.fail_path(rail - self.first, "it went down");
                self.arm_and_advance(state);
            }
        });
    }

    /// Replays what the path on `rail` did not deliver. It gives the version that the rail had, and why that path
    /// failed. An error is a reason to lose the peer.
    pub fn on_receipt(&self, rail: usize, receipt: Receipt) -> Result<Option<(u64, String)>, String> {
        let settled = self.with(|state| {
            let stopped = state.striped.on_receipt(rail - self.first, receipt)?;
            self.add_credit(stopped.credit);
            state.error = Some(Error::Unavailable(stopped.reason.clone()));
            self.arm_and_advance(state);
            Ok((state.slots[rail - self.first].version, stopped.reason))
        });
        self.session.context.reactor.completions().wake();
        settled.transpose()
    }

    pub fn add_credit(&self, amount: u64) {
        if let Some(credit) = &self.spec.credit {
            credit.counters.add(0, amount);
        }
    }

    /// Keeps time. An error is a reason to lose the peer.
    pub fn tick(&self, elapsed: Duration, limit: Duration) -> Result<(), String> {
        let tick = |state: &mut State| {
            let delivered = state.striped.delivered();
            let stalled = state.striped.tick(elapsed);
            if state.striped.delivered() != delivered {
                self.session.context.reactor.completions().wake();
            }
            if stalled <= limit {
                return Ok(());
            }
            let cause = match (state.striped.unstopped(), state.striped.refusal.as_ref().or(state.error.as_ref())) {
                (Some(reason), _) => format!(" (it has not stopped its end of a path that failed: {reason})"),
                (None, Some(error)) => format!(" ({error})"),
                (None, None) => String::new(),
            };
            Err(format!("no rail has delivered for {limit:.1?}, the limit that FARWRITE_LIVENESS sets{cause}"))
        };
        self.with(tick).unwrap_or(Ok(()))
    }

    /// The worker's part in a failure, since stopping a queue pair takes a while.
    fn stop_path(&self, rail: usize) {
        self.with(|state| {
            state.striped.stop_near_end(rail);
            self.session.send(&Message::StopPath { queue: self.spec.queue, rail: self.first + rail });
        });
    }
}

impl Pending for Bundle {
    fn advance(&self, is_due: bool) -> bool {
        if is_due {
            self.is_due.store(true, SeqCst);
            return self.catch_up();
        }
        let Some(mut guard) = try_lock(&self.state) else { return false };
        let has_moved = self.run(&mut guard, |state| self.advance_and_wake(state));
        drop(guard);
        self.catch_up() || has_moved == Some(true)
    }
}

/// A bundle as its queue holds it.
struct BundlePath {
    bundle: Arc<Bundle>,
    capabilities: Capabilities,
    /// A copy of the bundle's count, which only this changes.
    posted: u64,
}

impl BundlePath {
    #[inline]
    fn with<R>(&mut self, body: impl FnOnce(&mut Striped<AnyPath, Services>) -> R) -> R {
        let step = |state: &mut State| (body(&mut state.striped), state.striped.posted());
        let (result, posted) = self.bundle.with(step).expect("only dropping this stops the bundle");
        self.posted = posted;
        result
    }
}

impl Path for BundlePath {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn try_post(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Option<Posted> {
        self.with(|striped| striped.try_post(action, entry, target, offset))
    }

    fn post(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> Step<Posted> {
        let done = progress.done;
        let step = self.with(|striped| striped.post(operation, progress));
        // It may have stopped only to let go of the lock, and then no completion is to come.
        if matches!(step, Ok(None)) && progress.done != done {
            self.bundle.session.context.reactor.completions().wake();
        }
        step
    }

    fn post_notice(&mut self, data: &[u8]) -> Result<(), Fault> {
        self.with(|striped| striped.post_notice(data))
    }

    fn posted(&self) -> u64 {
        self.posted
    }

    fn has_room(&mut self, len: usize) -> Result<bool, Fault> {
        self.with(|striped| striped.has_room(len))
    }

    fn hold(&mut self, holding: bool) {
        self.with(|striped| striped.hold(holding));
    }

    fn flush(&mut self) -> Step<Posted> {
        self.with(Striped::flush)
    }

    fn poll(&mut self, point: CompletionPoint) -> Step<()> {
        self.with(|striped| striped.poll(point))
    }

    fn arm(&mut self) {
        self.with(Striped::arm);
    }

    fn check(&mut self) -> Result<(), Fault> {
        self.with(Striped::check)
    }

    fn cut(&mut self, unsent: Option<CompletionPoint>) -> bool {
        self.with(|striped| striped.cut(unsent))
    }
}

impl Drop for BundlePath {
    fn drop(&mut self) {
        let (bundle, context) = (&self.bundle, &self.bundle.session.context);
        // In a forked child the lock may be held by a thread that no longer exists.
        if !context.reactor.epoch.is_current() {
            return std::mem::forget(bundle.clone());
        }
        let state = lock(&bundle.state).take();
        if state.is_some_and(|state| state.is_listed) {
            context.reactor.backlog.remove(&(bundle.me.clone() as Weak<dyn Pending>));
        }
    }
}
