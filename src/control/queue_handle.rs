//! A queue with its far end: opening it, waiting on it, and closing it. Queues and channel senders are built on this.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Session;
use super::message::{Closing, Placement, RingSpec};
use super::open::Opened;
use super::queues::closed;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Borrow, Span};
use crate::protocol::{Accepted, Completion, QueueState};
use crate::reactor::Wait;
use crate::registry::{Entry, User};
use crate::sys::fork::Epoch;
use crate::sys::{BiasedLock, detached, finally, lock};
use crate::transport::{Action, Domain, Fault, Local, Operation, Step, Target};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Nothing has been posted, so if it ends now, the peer forgets that it was opened.
    Opening,
    Open,
    /// It takes no more posts, and the worker stops it once the earlier ones have landed.
    Draining,
}

pub(crate) struct QueueHandle {
    pub state: BiasedLock<QueueState>,
    pub epoch: Epoch,
    pub user: User,
    pub session: Arc<Session>,
    id: u64,
    stage: Stage,
    domain: Option<Arc<dyn Domain>>,
    reader_gone: Arc<AtomicBool>,
    /// Memory that small reads by name pass through.
    pub scratch: Option<Arc<Entry>>,
}

/// A ring at the peer, and the entry whose counter takes its credits.
pub(crate) struct OpenedRing {
    pub target: Arc<Target>,
    pub credit: Arc<Entry>,
}

impl QueueHandle {
    pub fn open(session: &Arc<Session>) -> Result<Self> {
        let (mut handle, _) = Self::open_with(session, None)?;
        handle.stage = Stage::Open;
        Ok(handle)
    }

    pub fn open_ring(session: &Arc<Session>, mut spec: RingSpec, bytes: usize) -> Result<(Self, OpenedRing)> {
        session.check()?;
        let name = format!("channel {}", spec.tag);
        let credit = session.core.registry.unnamed(&name, crate::memory::Extent::empty())?;
        spec.role.writers_event().inspect(|&event| credit.counters.share_event(event));
        spec.credit_slot = credit.counters.first;
        let (mut handle, (description, file)) = Self::open_with(session, Some((spec, &credit)))?;
        handle.state.enter(|link| link.keep(credit.clone()));
        let description =
            description.filter(|ring| ring.meta.bytes == bytes && ring.placement.is_some() == session.is_local);
        let target =
            description.ok_or_else(|| session.violated("it made a ring of another size")).and_then(|ring| {
                let shared = ring.placement.map(|_| session.map_file(file, Placement::WHOLE, bytes));
                session.target(&name, ring, shared.transpose()?)
            })?;
        handle.stage = Stage::Open;
        Ok((handle, OpenedRing { target, credit }))
    }

    fn open_with(session: &Arc<Session>, ring: Option<(RingSpec, &Arc<Entry>)>) -> Result<(Self, Opened)> {
        session.check()?;
        let (id, spec) = (session.next_id(), ring.map(|(spec, _)| spec));
        // Listed first, so that a drain or a fence that starts while we open finds it.
        let (state, reader_gone) =
            (BiasedLock::new(QueueState::new(session.token, session.user)), Arc::new(AtomicBool::new(false)));
        lock(&session.queues).open.insert(id, (state.visitor(), reader_gone.clone()));
        let (epoch, user) = (session.core.reactor.epoch, session.user);
        let (stage, domain, scratch) = (Stage::Opening, None, None);
        let mut handle = Self { state, epoch, user, session: session.clone(), id, stage, domain, reader_gone, scratch };
        session.check()?;
        let route = session.route().ok_or_else(|| session.error())?;
        handle.domain = route.domain()?;
        let offer = route.offer(session.path_settings(ring.map(|(_, credit)| credit.clone())));
        let offer = offer.or_else(|error| session.check().and(Err(error)))?;
        let (path, opened) = session.open_path(id, offer, spec)?;
        handle.state.enter(|link| link.attach(path));
        Ok((handle, opened))
    }

    #[inline]
    pub fn is_reader_gone(&self) -> bool {
        self.reader_gone.load(Relaxed)
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        from: Span<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
        notify: Option<u32>,
    ) -> Result<Completion> {
        self.post(Action::Write { from, notify }, entry, target, offset)
    }

    /// Posts any operation, waiting for room if need be, and for its end if it borrows the caller's memory.
    #[inline(always)]
    pub fn post(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Result<Completion> {
        self.post_now(action, entry, target, offset).map_or_else(|| self.post_slowly(action, entry, target, offset), Ok)
    }

    /// Posts an operation that needs no waiting or set-up. After `None` nothing has happened.
    #[inline(always)]
    pub fn post_now(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Option<Completion> {
        if !self.epoch.is_current() {
            return None;
        }
        self.state.try_enter(
            #[inline(always)]
            move |state| state.try_post(action, entry, target, offset),
        )?
    }

    #[inline(never)]
    pub fn post_slowly(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Result<Completion> {
        self.session.check()?;
        self.check_whole()?;
        let mut key = 0;
        if let Some(entry) = entry {
            if !entry.admits(self.user) {
                entry.mark(self.user)?;
            }
            if let Some(domain) = &self.domain {
                key = domain.local_key(entry)?;
            }
        }
        if self.state.enter(|link| link.lacks_path_for(action, target)) {
            let offer = self.session.core.transports.offer_fallback(self.session.path_settings(None));
            let (path, _) = self.session.open_path(self.id, offer, None)?;
            self.state.enter(|link| link.attach(path));
        }
        let writable = if let Action::Read { into } = action { Some(into) } else { None };
        Borrow::scope(action.local(), writable, |borrow| {
            let local = entry.map_or(Local::Borrowed(borrow), |entry| Local::Segment { extent: &entry.extent, key });
            self.carry_out(&Operation { action, local, target, offset }, entry)
        })
    }

    fn carry_out(&mut self, operation: &Operation<'_>, entry: Option<&Entry>) -> Result<Completion> {
        let verb = match operation.action {
            Action::Write { .. } => "a write to",
            Action::Read { .. } => "a read of",
            Action::Atomic(_) => "an atomic on",
        };
        let what = || format!("{verb} {:?}", operation.target.name);
        let mut has_stalled = false;
        let mut step = |state: &mut QueueState, accepted: &mut Option<Accepted>| {
            if accepted.is_none() {
                *accepted = state.post(operation, entry)?;
            }
            if !has_stalled && (accepted.is_none() || state.is_stalled()) {
                has_stalled = true;
                state.stats.stalls += 1;
            }
            match *accepted {
                None => Ok(None),
                Some(Accepted::Posted(completion)) => Ok(Some(completion)),
                Some(Accepted::Awaited) => state.finish(),
            }
        };
        let completion = finally(
            &mut (&mut *self, None),
            |(handle, accepted)| handle.until(&what, |state| step(state, accepted)),
            |(handle, accepted), outcome| match outcome {
                Err(error) if accepted.is_some() => handle.give_up(error, None),
                outcome => outcome,
            },
        )?;
        // What is posted must make progress with no further call.
        if let Completion::Flushed(sequence) = completion {
            self.session.flush_in_background(self.state.visitor(), sequence);
        }
        Ok(completion)
    }

    /// Fails this queue for good, after `error` ended an operation half way. What was posted before still lands.
    ///
    /// `posted` is that operation's completion, if its post has returned. If the operation turns out to be finished, this
    /// gives its result instead of the error, and the queue stays usable.
    pub fn give_up(&mut self, error: Error, posted: Option<Completion>) -> Result<Completion> {
        if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed) {
            self.stop(error.clone(), Closing::Failed);
        } else if self.stage == Stage::Open && self.epoch.is_current() {
            let later = format!("this queue or channel failed in the middle of an operation ({error}); make a new one");
            if let Some(result) = self.state.enter(|state| state.abandon(Error::Closed(later), posted)) {
                return Ok(result);
            }
            self.drain(Closing::Failed);
        }
        Err(error)
    }

    /// Closes without waiting. What was posted still lands.
    pub fn close_in_background(&mut self) {
        if self.stage == Stage::Open && self.epoch.is_current() {
            self.state.enter(|link| link.seal(closed()));
            self.drain(Closing::Delivered);
        }
    }

    fn drain(&mut self, how: Closing) {
        self.stage = Stage::Draining;
        self.session.stop_when_drained(self.state.visitor(), self.id, how);
    }

    /// Fails if an operation was given up.
    pub fn check_whole(&mut self) -> Result<()> {
        self.epoch.check()?;
        match self.stage {
            Stage::Draining => Err(self.state.enter(|link| link.refusal().cloned()).unwrap_or_else(closed)),
            _ => Ok(()),
        }
    }

    /// Repeats `step` until it gives a value.
    #[inline]
    pub fn until<T>(
        &mut self,
        what: &dyn Fn() -> String,
        mut step: impl FnMut(&mut QueueState) -> Step<T>,
    ) -> Result<T> {
        self.epoch.check()?;
        let (session, state) = (&*self.session, &mut self.state);
        let poll = |last| {
            let had_ended = session.has_ended();
            let step = state.enter(|link| {
                if last {
                    link.arm();
                }
                step(link)
            });
            match step {
                Ok(None) if had_ended => Err(session.error()),
                step => step.map_err(|fault| session.explain(fault)),
            }
        };
        let reactor = &session.core.reactor;
        let outcome =
            reactor.wait(Wait::Drive, &reactor.completions, || format!("{} at {}", what(), session.name()), poll);
        outcome.inspect_err(|error| self.count_error(error))
    }

    #[cold]
    pub fn count_error(&mut self, error: &Error) {
        if error.kind() != ErrorKind::InvalidArgument && self.epoch.is_current() {
            tracing::debug!(%error, "an operation failed");
            self.state.enter(|link| link.stats.errors += 1);
        }
    }

    /// One try of `step`.
    pub fn poll<T>(&mut self, step: impl FnMut(&mut QueueState) -> Step<T>) -> Result<Option<T>> {
        self.epoch.check()?;
        let had_ended = self.session.has_ended();
        match self.state.enter(step) {
            Ok(None) if had_ended => Err(self.session.error()),
            step => step.map_err(|fault| self.session.explain(fault)),
        }
    }

    /// A flush, as a step to repeat.
    pub fn flush_step(&mut self) -> impl FnMut(&mut QueueState) -> Step<()> + use<> {
        let (mut sequence, is_lost) = (None, self.session.has_ended().then(|| self.session.error()));
        // Over shm a flush asks the peer nothing, so it would not notice the loss by itself.
        move |link| match &is_lost {
            Some(error) if !link.is_flushed() => Err(error.clone().into()),
            _ => link.flush_to(*sequence.get_or_insert(link.sequence())),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.check_whole()?;
        self.deliver()
    }

    fn deliver(&mut self) -> Result<()> {
        self.epoch.check()?;
        let step = self.flush_step();
        self.until(&|| "a flush".into(), step)
    }

    /// While holding, posts gather behind one doorbell. Returns the earlier setting.
    #[inline]
    pub fn set_holding(&mut self, holding: bool) -> bool {
        self.epoch.is_current() && self.state.enter(|link| link.hold(holding))
    }

    /// Waits for delivery and closes. After a time-out it can be tried again.
    pub fn close(&mut self) -> Result<()> {
        self.deliver()?;
        if self.stage == Stage::Open {
            self.stop(closed(), Closing::Delivered);
        }
        Ok(())
    }

    pub fn stop(&mut self, error: Error, how: Closing) {
        if self.epoch.is_current() {
            self.state.enter(|link| self.session.stop_queue(link, self.id, error.clone(), how));
        }
    }
}

impl Drop for QueueHandle {
    fn drop(&mut self) {
        if !self.epoch.is_current() {
            return;
        }
        match self.stage {
            _ if self.state.enter(|link| link.is_stopped()) => {}
            Stage::Opening => self.stop(closed(), Closing::Unused),
            Stage::Draining => return self.session.unlist_when_stopped(self.state.visitor(), self.id),
            // A path that has stopped delivering ends this within the liveness limit.
            Stage::Open => {
                if let Err(error) = detached(self.session.core.settings.timeout, || self.close()) {
                    self.stop(error.clone(), Closing::Failed);
                    tracing::warn!(%error, "dropped a queue or channel before all that it posted had arrived");
                }
            }
        }
        let stats = self.state.enter(|link| link.stats);
        lock(&self.session.queues).unlist(self.id, stats);
    }
}

impl Session {
    /// A broken path ends the session, so that the peer, which may only be waiting, learns of it too.
    #[cold]
    fn explain(&self, fault: Fault) -> Error {
        match fault {
            Fault::Refused(error) if self.is_open() || error.kind() == ErrorKind::Closed => error,
            Fault::Refused(_) => self.error(),
            Fault::Broken(reason) => {
                self.lose(&reason);
                self.error()
            }
        }
    }
}
