//! A session's queues as a whole: draining, stopping and counting them without their posters.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::message::{Closing, Message};
use super::{QueueHandle, Session};
use crate::error::{Error, Result};
use crate::protocol::{QueueState, Stats};
use crate::sys::{Visitor, finally, lock};
use crate::transport::Fault;

/// Queues kept open between the calls that borrow one.
const MAX_SPARE: usize = 4;

/// A session's open queues.
#[derive(Default)]
pub(super) struct Queues {
    pub open: HashMap<u64, (Visitor<QueueState>, Arc<AtomicBool>)>,
    spare: Vec<QueueHandle>,
    /// The counts of queues that have closed.
    past: Stats,
    after_drain: Vec<Box<dyn FnOnce() + Send>>,
}

pub(super) fn closed() -> Error {
    Error::Closed("this queue or channel is closed".into())
}

impl Queues {
    pub fn unlist(&mut self, queue: u64, stats: Stats) {
        self.open.remove(&queue);
        self.past.add(stats);
    }

    pub fn reader_gone(&self, queue: u64) {
        self.open.get(&queue).inspect(|(_, reader_gone)| reader_gone.store(true, SeqCst));
    }
}

/// A flush of some queues, made without their posters.
pub(super) struct Drain {
    /// Each queue, with its sequence number at the first visit.
    pending: Vec<(Visitor<QueueState>, Option<u64>)>,
}

impl Drain {
    fn new(session: &Session) -> Self {
        Self::of(session.links())
    }

    fn of(queues: Vec<Visitor<QueueState>>) -> Self {
        Self { pending: queues.into_iter().map(|queue| (queue, None)).collect() }
    }

    /// Also refuses new posts.
    pub fn sealing(session: &Session) -> Self {
        let (drain, error) = (Self::new(session), session.error());
        for (queue, _) in &drain.pending {
            queue.visit(|state| state.seal(error.clone()));
        }
        drain
    }

    pub fn is_done(&mut self, session: &Session) -> bool {
        let mut failure = None;
        self.pending.retain_mut(|(queue, sequence)| {
            let step = queue.visit(|state| match state.is_stopped() {
                true => Ok(Some(())),
                false => state.flush_to(*sequence.get_or_insert(state.sequence())),
            });
            match step {
                Ok(flushed) => flushed.is_none(),
                // A broken path may still be moving data. It counts as drained once the fence has stopped it.
                Err(fault) => {
                    failure = Some(Error::from(fault));
                    true
                }
            }
        });
        if let Some(error) = failure
            && !session.has_ended()
        {
            session.lose(&error.to_string());
        }
        self.pending.is_empty()
    }
}

impl Session {
    /// Has the worker take a queue's own operation further, until all up to `sequence` has landed.
    pub(super) fn flush_in_background(&self, queue: Visitor<QueueState>, sequence: u64) {
        let (session, mut drain) = (self.arc(), Drain { pending: vec![(queue, Some(sequence))] });
        self.core.worker.repeat(move || drain.is_done(&session));
    }

    fn links(&self) -> Vec<Visitor<QueueState>> {
        lock(&self.queues).open.values().map(|(link, _)| link.clone()).collect()
    }

    pub fn stats(&self) -> Stats {
        let queues = lock(&self.queues);
        let (mut total, links) = (queues.past, queues.open.values().map(|(link, _)| link.clone()).collect::<Vec<_>>());
        drop(queues);
        links.iter().for_each(|link| total.add(link.visit(|link| link.stats)));
        total
    }

    /// Runs `then` on the worker once all that was posted to this peer has landed. Calls share one drain.
    pub(super) fn after_drain(&self, then: Box<dyn FnOnce() + Send>) {
        let mut queues = lock(&self.queues);
        queues.after_drain.push(then);
        if queues.after_drain.len() > 1 {
            return;
        }
        drop(queues);
        let (session, mut started) = (self.arc(), None);
        self.core.worker.repeat(move || {
            let (waiting, drain) = started.get_or_insert_with(|| {
                let waiting = std::mem::take(&mut lock(&session.queues).after_drain);
                (waiting, Drain::new(&session))
            });
            drain.is_done(&session).then(|| waiting.drain(..).for_each(|then| then())).is_some()
        });
    }

    /// Stops a link, and tells the peer. It is called inside the link's gate, so that the peer hears of it before any
    /// acknowledgement that counts on it.
    pub(super) fn stop_queue(&self, link: &mut QueueState, queue: u64, error: Error, how: Closing) {
        if link.stop(error) {
            self.send(&Message::CloseQueue { queue, how });
        }
    }

    /// Stops a link that takes no more posts, once all that it has posted has landed.
    pub(super) fn stop_when_drained(&self, link: Visitor<QueueState>, queue: u64, how: Closing) {
        let (session, mut drain) = (self.arc(), Drain::of(vec![link.clone()]));
        self.core.worker.repeat(move || {
            let is_done = drain.is_done(&session);
            if is_done {
                link.visit(|link| session.stop_queue(link, queue, closed(), how));
                session.core.reactor.completions.wake();
            }
            is_done
        });
    }

    /// Takes the link of a handle that has been dropped off the list, once it has stopped.
    pub(super) fn unlist_when_stopped(&self, link: Visitor<QueueState>, queue: u64) {
        let session = self.arc();
        self.core.worker.repeat(move || {
            let stats = link.visit(|link| link.is_stopped().then_some(link.stats));
            stats.inspect(|&stats| lock(&session.queues).unlist(queue, stats)).is_some()
        });
    }

    /// Loses the peer if a path has failed.
    pub(super) fn probe_queues(&self) {
        for link in self.links() {
            if let Err(Fault::Broken(reason)) = link.visit(QueueState::check_paths)
                && self.is_open()
            {
                self.lose(&reason);
            }
        }
    }

    pub(super) fn stop_queues(&self) {
        let error = self.error();
        let mut is_cut_short = false;
        for link in self.links() {
            is_cut_short |= link.visit(|link| link.stop(error.clone()) && !link.is_flushed());
        }
        // Neither `close` returns this, and the queue's owner may never look.
        if is_cut_short && matches!(error, Error::Closed(_)) {
            tracing::warn!(peer = self.name(), "closed a connection before all that was posted had arrived");
        }
        let mut queues = lock(&self.queues);
        let _held = (
            std::mem::take(&mut queues.spare),
            self.core.reactor.check().is_err().then(|| std::mem::take(&mut queues.after_drain)),
        );
        drop(queues);
    }

    /// Runs `body` with a handle that no other thread is using.
    pub fn with_spare_queue<R>(self: &Arc<Self>, body: impl FnOnce(&mut QueueHandle) -> Result<R>) -> Result<R> {
        self.check()?;
        let spare = lock(&self.queues).spare.pop();
        let mut handle = spare.map_or_else(|| QueueHandle::open(self), Ok)?;
        // The caller is told that this failed, and must not then wait for its delivery.
        let stop = |handle: &mut QueueHandle, error: &Error| handle.stop(error.clone(), Closing::Failed);
        let value = finally(&mut handle, body, |handle, outcome| outcome.inspect_err(|error| stop(handle, error)))?;
        if let queues = &mut *lock(&self.queues)
            && self.is_open()
            && queues.spare.len() < MAX_SPARE
        {
            queues.spare.push(handle);
        }
        Ok(value)
    }
}
