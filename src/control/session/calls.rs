//! Requests to the peer that have an answer.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::Session;
use crate::control::message::{Failure, Message, Reply, Request};
use crate::error::{Error, Result};
use crate::sys::lock;

/// A reply, and the descriptor that came with it.
pub(in crate::control) type Answer = (Reply, Option<OwnedFd>);

/// Well below what a peer lets wait for its worker, and the descriptors that it lets us leave unread.
const MAX_UNANSWERED: usize = 128;

#[derive(Default)]
pub(super) struct Calls {
    /// Each with its outcome once that has come.
    open: Mutex<HashMap<u64, Option<Result<Answer, Failure>>>>,
    /// It falls as answers arrive, so a future that nobody polls holds up no other.
    unanswered: AtomicUsize,
}

/// A request that has been sent. If this is dropped first, its answer is thrown away.
pub(in crate::control) struct Call {
    session: Arc<Session>,
    id: u64,
}

impl Call {
    /// Finishes once the answer has come.
    pub fn poll(&self) -> Result<Option<()>> {
        self.session.unless_ended(|| lock(&self.session.calls.open).get(&self.id)?.as_ref().map(|_| ()))
    }

    /// The answer, once it has come.
    pub fn answer(self) -> Result<Answer> {
        let session = &self.session;
        let outcome = lock(&session.calls.open).remove(&self.id).flatten();
        let failure = match outcome.expect("the call was waited for") {
            Ok(answer) => return Ok(answer),
            Err(failure) => failure,
        };
        session.check()?;
        Err(match failure {
            Failure::Exhausted(reason) => Error::Exhausted(format!("at {}: {reason}", session.name())),
            Failure::Unavailable(reason) => Error::Unavailable(format!("at {}: {reason}", session.name())),
            Failure::Leaving => session.loss("it closed the connection"),
        })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.session.context.reactor.epoch.is_current() {
            lock(&self.session.calls.open).remove(&self.id);
        }
    }
}

impl Session {
    /// Waits while many calls are unanswered. Any number of tasks may want to make one.
    pub(in crate::control) async fn room_for_call(&self) -> Result<()> {
        let has_room = || self.unless_ended(|| (self.calls.unanswered.load(SeqCst) < MAX_UNANSWERED).then_some(()));
        self.context.until(|| format!("answers to earlier calls from {}", self.name()), has_room).await
    }

    /// Sends a request, for the peer's progress thread or worker to answer. The caller has waited for
    /// [room](Self::room_for_call).
    pub(in crate::control) fn start_call(
        self: &Arc<Self>,
        request: Request,
        descriptor: Option<OwnedFd>,
    ) -> Result<Call> {
        match request {
            // A queue that is being drained may need a new path.
            Request::Open { .. } | Request::ProbePort { .. } | Request::OpenPath { .. } | Request::DialBack { .. } => {
                self.check_serving()?
            }
            _ => self.check()?,
        }
        let call = Call { session: self.clone(), id: self.next_id() };
        lock(&self.calls.open).insert(call.id, None);
        self.calls.unanswered.fetch_add(1, SeqCst);
        self.send_with(&Message::Call { id: call.id, request }, descriptor);
        Ok(call)
    }

    /// Sends a request and waits for its answer. `what` names that answer in a time-out.
    pub(in crate::control) async fn call(
        self: &Arc<Self>,
        what: impl Fn() -> String,
        request: Request,
    ) -> Result<Answer> {
        self.room_for_call().await?;
        let call = self.start_call(request, None)?;
        self.context.until(|| format!("{} from {}", what(), self.name()), || call.poll()).await?;
        call.answer()
    }

    pub(in crate::control) fn on_reply(&self, id: u64, reply: Result<Reply, Failure>, descriptor: Option<OwnedFd>) {
        self.calls.unanswered.update(SeqCst, SeqCst, |count| count.saturating_sub(1));
        if let Some(outcome) = lock(&self.calls.open).get_mut(&id) {
            *outcome = Some(reply.map(|reply| (reply, descriptor)));
        }
    }

    /// Answers the peer's call `id`.
    pub(in crate::control) fn reply(&self, id: u64, outcome: Result<Answer>) {
        match outcome {
            Ok((reply, descriptor)) => self.send_with(&Message::Reply { id, reply: Ok(reply) }, descriptor),
            Err(error) => {
                tracing::debug!(peer = self.name(), %error, "refused a request");
                let is_leaving = !self.is_open() || self.context.check_running().is_err();
                let failure = if is_leaving { Failure::Leaving } else { Failure::new(&error) };
                self.send(&Message::Reply { id, reply: Err(failure) });
            }
        }
    }
}
