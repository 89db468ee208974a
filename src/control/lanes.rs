//! A session's lanes as a whole: draining, stopping and counting them without their posters.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::message::{Closing, Message};
use super::{Lane, Session};
use crate::error::{Error, Result};
use crate::memory::{Visitor, finally, lock};
use crate::transport::{Fault, Flush, Link, Stats};

/// Lanes kept open between the calls that borrow one.
const MAX_SPARE: usize = 4;

/// A session's open lanes.
#[derive(Default)]
pub(super) struct Lanes {
    pub open: HashMap<u64, (Visitor<Link>, Arc<AtomicBool>)>,
    spare: Vec<Lane>,
    /// The counts of lanes that have closed.
    past: Stats,
    after_drain: Vec<Box<dyn FnOnce() + Send>>,
}

pub(super) fn closed() -> Error {
    Error::Closed("this queue or channel is closed".into())
}

impl Lanes {
    pub fn unlist(&mut self, queue: u64, stats: Stats) {
        self.open.remove(&queue);
        self.past.add(stats);
    }

    pub fn reader_gone(&self, queue: u64) {
        self.open.get(&queue).inspect(|(_, reader_gone)| reader_gone.store(true, SeqCst));
    }
}

/// A flush of all of a session's links, made without their posters.
pub(super) struct Drain {
    pending: Vec<(Visitor<Link>, Flush)>,
    to_the_end: bool,
}

impl Drain {
    fn new(session: &Session) -> Self {
        Self::of(session.links())
    }

    fn of(links: Vec<Visitor<Link>>) -> Self {
        Self { pending: links.into_iter().map(|link| (link, Flush::default())).collect(), to_the_end: false }
    }

    /// Also refuses new posts, and waits for the operations that have begun.
    pub fn sealing(session: &Session) -> Self {
        let (drain, error) = (Self::new(session), session.error());
        drain.pending.iter().for_each(|(link, _)| link.visit(|link| link.seal(error.clone())));
        Self { to_the_end: true, ..drain }
    }

    pub fn is_done(&mut self, session: &Session) -> bool {
        let mut broken = None;
        self.pending.retain_mut(|(link, flush)| {
            link.visit(|link| match (self.to_the_end && link.is_mid_operation(), link.is_stopped()) {
                (_, true) => false,
                (true, _) => true,
                // A broken link may still be moving data. It counts as drained once the fence has stopped it.
                _ => !matches!(link.flush(flush).map_err(|fault| broken = Some(Error::from(fault))), Ok(Some(()))),
            })
        });
        if let Some(error) = broken.filter(|_| !session.has_ended()) {
            session.lose(&error.to_string());
        }
        self.pending.is_empty()
    }
}

impl Session {
    fn links(&self) -> Vec<Visitor<Link>> {
        lock(&self.lanes).open.values().map(|(link, _)| link.clone()).collect()
    }

    pub fn stats(&self) -> Stats {
        let lanes = lock(&self.lanes);
        let (mut total, links) = (lanes.past, lanes.open.values().map(|(link, _)| link.clone()).collect::<Vec<_>>());
        drop(lanes);
        links.iter().for_each(|link| total.add(link.visit(|link| link.stats)));
        total
    }

    /// Runs `then` on the worker once all that was posted to this peer has landed. Calls share one drain.
    pub(super) fn after_drain(&self, then: Box<dyn FnOnce() + Send>) {
        let mut lanes = lock(&self.lanes);
        lanes.after_drain.push(then);
        if lanes.after_drain.len() > 1 {
            return;
        }
        drop(lanes);
        let (session, mut started) = (self.arc(), None);
        self.core.worker.repeat(move || {
            let (waiting, drain) = started.get_or_insert_with(|| {
                let waiting = std::mem::take(&mut lock(&session.lanes).after_drain);
                (waiting, Drain::new(&session))
            });
            drain.is_done(&session).then(|| waiting.drain(..).for_each(|then| then())).is_some()
        });
    }

    /// Stops a link, and tells the peer. It is called inside the link's gate, so that the peer hears of it before any
    /// acknowledgement that counts on it.
    pub(super) fn stop_link(&self, link: &mut Link, queue: u64, error: Error, how: Closing) {
        if link.stop(error) {
            self.send(&Message::CloseQueue { queue, how });
        }
    }

    /// Stops a link that takes no more posts, once all that it has posted has landed.
    pub(super) fn stop_when_drained(&self, link: Visitor<Link>, queue: u64, how: Closing) {
        let (session, mut drain) = (self.arc(), Drain::of(vec![link.clone()]));
        self.core.worker.repeat(move || {
            let is_done = drain.is_done(&session);
            if is_done {
                link.visit(|link| session.stop_link(link, queue, closed(), how));
                session.core.pump.completions.ring();
            }
            is_done
        });
    }

    /// Takes the link of a lane that has been dropped off the list, once it has stopped.
    pub(super) fn unlist_when_stopped(&self, link: Visitor<Link>, queue: u64) {
        let session = self.arc();
        self.core.worker.repeat(move || {
            let stats = link.visit(|link| link.is_stopped().then_some(link.stats));
            stats.inspect(|&stats| lock(&session.lanes).unlist(queue, stats)).is_some()
        });
    }

    /// Loses the peer if a path has failed.
    pub(super) fn probe_links(&self) {
        for link in self.links() {
            if let Err(Fault::Broken(reason)) = link.visit(Link::health)
                && self.is_open()
            {
                self.lose(&reason);
            }
        }
    }

    pub(super) fn stop_lanes(&self) {
        let error = self.error();
        let mut is_cut_short = false;
        for link in self.links() {
            is_cut_short |= link.visit(|link| link.stop(error.clone()) && !link.is_flushed());
        }
        // Neither `close` returns this, and the queue's owner may never look.
        if is_cut_short && matches!(error, Error::Closed(_)) {
            tracing::warn!(peer = self.name(), "closed a connection before all that was posted had arrived");
        }
        let mut lanes = lock(&self.lanes);
        let _held = (
            std::mem::take(&mut lanes.spare),
            self.core.pump.check().is_err().then(|| std::mem::take(&mut lanes.after_drain)),
        );
        drop(lanes);
    }

    /// Runs `body` with a lane that no other thread is using.
    pub fn with_lane<R>(self: &Arc<Self>, body: impl FnOnce(&mut Lane) -> Result<R>) -> Result<R> {
        self.check()?;
        let spare = lock(&self.lanes).spare.pop();
        let mut lane = spare.map_or_else(|| Lane::open(self), Ok)?;
        // The caller is told that this failed, and must not then wait for its delivery.
        let stop = |lane: &mut Lane, error: &Error| lane.stop(error.clone(), Closing::Failed);
        let value = finally(&mut lane, body, |lane, outcome| outcome.inspect_err(|error| stop(lane, error)))?;
        if let lanes = &mut *lock(&self.lanes)
            && self.is_open()
            && lanes.spare.len() < MAX_SPARE
        {
            lanes.spare.push(lane);
        }
        Ok(value)
    }
}
