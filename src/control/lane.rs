//! A link with its far end: opening it, waiting on it, and closing it. Queues and channel senders are built on this.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::message::{Closing, Message, OpenPath, Placement, RingSpec};
use super::open::Opened;
use super::{Path, Session};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::fork::Epoch;
use crate::memory::{Gate, Lender, Span, detached, lock};
use crate::registry::{Entry, User};
use crate::transport::verbs::Nic;
use crate::transport::{Action, Direct, Fault, Flush, Link, Mark, Request, Step, Target, Wait, shm, tcp};

pub(crate) struct Lane {
    pub gate: Gate<Link>,
    pub epoch: Epoch,
    pub user: User,
    pub session: Arc<Session>,
    id: u64,
    nic: Option<Arc<Nic>>,
    lender: Lender,
    reader_gone: Arc<AtomicBool>,
    /// Memory that small reads by name pass through.
    pub scratch: Option<Arc<Entry>>,
}

/// A ring at the peer, and the entry whose counter takes its credits.
pub(crate) struct OpenedRing {
    pub target: Target,
    pub credit: Arc<Entry>,
}

impl Lane {
    pub fn open(session: &Arc<Session>) -> Result<Self> {
        Self::open_with(session, None).map(|(lane, _)| lane)
    }

    pub fn open_ring(session: &Arc<Session>, mut spec: RingSpec, bytes: usize) -> Result<(Self, OpenedRing)> {
        session.check()?;
        let name = format!("channel {}", spec.tag);
        let credit = session.core.registry.unnamed(&name, crate::memory::Extent::empty())?;
        spec.credit_slot = credit.counters.first;
        let (mut lane, (description, file)) = Self::open_with(session, Some((spec, &credit)))?;
        lane.gate.enter(|link| link.keep(credit.clone()));
        let description =
            description.filter(|ring| ring.meta.bytes == bytes && ring.placement.is_some() == session.is_local);
        let target = description.ok_or_else(|| session.violated("it made a ring of another size")).and_then(|ring| {
            let shared = ring.placement.map(|_| session.map_file(file, Placement::WHOLE, bytes));
            session.target(&name, ring, shared.transpose()?)
        });
        let target = target.inspect_err(|error| lane.stop(error.clone(), Closing::Unused))?;
        Ok((lane, OpenedRing { target, credit }))
    }

    fn open_with(session: &Arc<Session>, ring: Option<(RingSpec, &Arc<Entry>)>) -> Result<(Self, Opened)> {
        session.check()?;
        let (id, spec) = (session.next_id(), ring.map(|(spec, _)| spec));
        // Listed first, so that a drain or a fence that starts while we open finds it.
        let (gate, reader_gone) = (Gate::new(Link::new(session.token)), Arc::new(AtomicBool::new(false)));
        lock(&session.lanes).open.insert(id, (gate.visitor(), reader_gone.clone()));
        let (epoch, user, lender) = (session.core.pump.epoch, session.user, Lender::default());
        let mut lane =
            Self { gate, epoch, user, session: session.clone(), id, nic: None, lender, reader_gone, scratch: None };
        let paths = session.check().and_then(|()| match session.path() {
            Path::Shm => {
                let direct = Direct::Shm(shm::Poster::new(session.counters()?));
                let opened = spec.map(|_| session.call_open(id, OpenPath::Mapped, spec, None)).transpose()?;
                Ok((direct, None, opened.unwrap_or_default().1))
            }
            Path::Verbs(route) => {
                lane.nic = session.nic()?;
                session.open_verbs(id, route, spec).map(|(poster, opened)| (Direct::Verbs(poster), None, opened))
            }
            Path::Tcp { .. } => {
                session.open_stream(id, ring).map(|(stream, opened)| (Direct::None, Some(stream), opened))
            }
        });
        let (direct, stream, opened) = paths.inspect_err(|error| lane.stop(error.clone(), Closing::Unused))?;
        let mut paths = Some((direct, stream));
        lane.gate.enter(|link| paths.take().map(|(direct, stream)| link.attach(Some(direct), stream)));
        Ok((lane, opened))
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
    ) -> Result<Mark> {
        self.post(Action::Write { from, notify }, entry, target, offset)
    }

    /// Posts any operation, waiting for room if need be, and for its end if it borrows the caller's memory.
    #[inline(always)]
    pub fn post(&mut self, action: Action<'_>, entry: Option<&Entry>, target: &Target, offset: usize) -> Result<Mark> {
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
    ) -> Option<Mark> {
        let user = self.user;
        self.epoch.is_current().then_some(&mut self.gate)?.try_enter(
            #[inline(always)]
            move |link| {
                entry.is_none_or(|entry| entry.admits(user)).then_some(link)?.post_now(action, entry, target, offset)
            },
        )?
    }

    #[inline(never)]
    pub fn post_slowly(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Result<Mark> {
        self.session.check()?;
        let mut request = Request::new(action, entry, target, offset);
        if let Some(entry) = entry {
            if !entry.admits(self.user) {
                entry.mark(self.user)?;
            }
            request.local_key = self.nic.as_ref().map_or(Ok(0), |nic| nic.local_key(entry))?;
        }
        let (takes_stream, lacks_stream) = self.gate.enter(|link| (link.takes_stream(&request), link.lacks_stream()));
        if takes_stream && lacks_stream {
            let mut stream = Some(self.session.open_stream(self.id, None)?.0);
            self.gate.enter(|link| link.attach(None, stream.take()));
        }
        let (readable, writable) = match action {
            Action::Write { from, .. } if entry.is_none() && takes_stream && from.len() > tcp::SMALL => (from, None),
            Action::Read { into } if entry.is_none() && takes_stream => (into.as_span(), Some(into)),
            _ => return self.carry_out(request),
        };
        self.lender.clone().lend(readable, writable, |loan| self.carry_out(Request { loan: Some(loan), ..request }))
    }

    fn carry_out(&mut self, mut request: Request<'_>) -> Result<Mark> {
        let (target, mut stalled, mut is_released) = (request.target, false, false);
        let verb = match request.action {
            Action::Write { .. } => "a write to",
            Action::Read { .. } => "a read of",
            Action::Atomic(_) => "an atomic on",
        };
        let outcome = self.until(&|| format!("{verb} {:?}", target.name), |link| {
            let step = link.step(&mut request);
            // Noted here, since a session that is leaving gives its own error instead.
            is_released = matches!(step, Err(Fault::Refused(Error::Released { .. })));
            if matches!(step, Ok(None)) && request.awaits.is_none() && !std::mem::replace(&mut stalled, true) {
                link.stats.stalls += 1;
            }
            step
        });
        match outcome {
            Err(error) if request.accepted && !is_released => Err(self.give_up(error)),
            outcome => outcome,
        }
    }

    /// Fails this lane for good, after `error` ended an operation half way.
    pub fn give_up(&mut self, error: Error) -> Error {
        let later = match error.kind() {
            ErrorKind::PeerLost | ErrorKind::Closed => error.clone(),
            _ => Error::Closed(format!(
                "this queue or channel failed in the middle of an operation ({error}); make a new one"
            )),
        };
        self.stop(later, Closing::Failed);
        error
    }

    /// Repeats `step` until it gives a value.
    #[inline]
    pub fn until<T>(&mut self, what: &dyn Fn() -> String, mut step: impl FnMut(&mut Link) -> Step<T>) -> Result<T> {
        self.epoch.check()?;
        let (session, gate) = (&*self.session, &mut self.gate);
        let poll = |last| {
            let had_ended = session.has_ended();
            let step = gate.enter(|link| {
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
        let pump = &session.core.pump;
        let outcome = pump.wait(Wait::Drive, &pump.completions, || format!("{} at {}", what(), session.name()), poll);
        outcome.inspect_err(|error| self.count_error(error))
    }

    #[cold]
    pub fn count_error(&mut self, error: &Error) {
        if error.kind() != ErrorKind::InvalidArgument && self.epoch.is_current() {
            tracing::debug!(%error, "an operation failed");
            self.gate.enter(|link| link.stats.errors += 1);
        }
    }

    /// One try of `step`.
    pub fn poll<T>(&mut self, step: impl FnMut(&mut Link) -> Step<T>) -> Result<Option<T>> {
        self.epoch.check()?;
        let had_ended = self.session.has_ended();
        match self.gate.enter(step) {
            Ok(None) if had_ended => Err(self.session.error()),
            step => step.map_err(|fault| self.session.explain(fault)),
        }
    }

    /// A flush, as a step to repeat.
    pub fn flush_step(&mut self) -> impl FnMut(&mut Link) -> Step<()> + use<> {
        let (mut flush, is_lost) = (Flush::default(), self.session.has_ended().then(|| self.session.error()));
        // Over shm a flush asks the peer nothing, so it would not notice the loss by itself.
        move |link| match &is_lost {
            Some(error) if !link.is_flushed() => Err(error.clone().into()),
            _ => link.flush(&mut flush),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.epoch.check()?;
        let step = self.flush_step();
        self.until(&|| "a flush".into(), step)
    }

    /// While holding, posts gather behind one doorbell. Returns the earlier setting.
    #[inline]
    pub fn set_holding(&mut self, holding: bool) -> bool {
        self.epoch.is_current() && self.gate.enter(|link| link.hold(holding))
    }

    /// Waits for delivery and closes. After a time-out it can be tried again.
    pub fn close(&mut self) -> Result<()> {
        self.flush()?;
        self.stop(Error::Closed("this queue or channel is closed".into()), Closing::Delivered);
        Ok(())
    }

    pub fn stop(&mut self, error: Error, how: Closing) {
        let (session, queue) = (&self.session, self.id);
        // Inside the gate, so that the peer hears of it before any acknowledgement that counts on it.
        if self.epoch.is_current() {
            self.gate.enter(|link| link.stop(error.clone()).then(|| session.send(&Message::CloseQueue { queue, how })));
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if !self.epoch.is_current() {
            return;
        }
        if !self.gate.enter(|link| link.is_stopped())
            && let Err(error) = detached(self.session.core.parting_limit(), || self.close())
        {
            tracing::warn!(%error, "dropped a queue or channel before all that it posted had arrived");
            self.stop(error, Closing::Failed);
        }
        let (stats, mut lanes) = (self.gate.enter(|link| link.stats), lock(&self.session.lanes));
        lanes.open.remove(&self.id);
        lanes.past.add(stats);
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
