//! Starting threads, and waiting for them under the same deadlines as the core's waits.

use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

pub(crate) use crate::sys::lock;
pub(crate) use crate::sys::thread::spawn;
use crate::{Deadline, Error, Node, Result, within};

pub(crate) const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);
/// How often a wait looks for an interruption or a closed node.
pub(crate) const SLICE: Duration = Duration::from_millis(50);

/// Runs `body` with no time-out, for a thread whose waits end when its peer or its node does.
pub(crate) fn patiently<R>(body: impl FnOnce() -> R) -> R {
    within(FOR_EVER, body)
}

/// State that threads change and wait on.
#[derive(Default)]
pub(crate) struct Monitor<S> {
    state: Mutex<S>,
    changed: Condvar,
}

impl<S> Monitor<S> {
    pub fn new(state: S) -> Self {
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Access that wakes nobody.
    pub fn lock(&self) -> MutexGuard<'_, S> {
        lock(&self.state)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut S) -> R) -> R {
        let outcome = change(&mut self.lock());
        self.changed.notify_all();
        outcome
    }

    /// Waits until `poll` gives something. `what` ends the sentence "timed out waiting for".
    pub fn wait<R>(&self, node: &Node, what: &str, poll: impl FnMut(&mut S) -> Option<R>) -> Result<R> {
        self.wait_on(Some(node), node.deadline(), what, poll)
    }

    /// As [`wait`](Self::wait), for something that happens after the node has closed.
    pub fn wait_past_close<R>(
        &self,
        deadline: Deadline,
        what: &str,
        poll: impl FnMut(&mut S) -> Option<R>,
    ) -> Result<R> {
        self.wait_on(None, deadline, what, poll)
    }

    fn wait_on<R>(
        &self,
        node: Option<&Node>,
        deadline: Deadline,
        what: &str,
        mut poll: impl FnMut(&mut S) -> Option<R>,
    ) -> Result<R> {
        let (mut state, mut open) = (self.lock(), Ok(()));
        loop {
            if let Some(found) = poll(&mut state) {
                return Ok(found);
            }
            open?;
            let slice = deadline.remaining().min(SLICE);
            drop(self.changed.wait_timeout(state, slice));
            // Unlocked, since the check for an interruption may run the caller's code.
            open = node.map_or(Ok(()), Node::check).and_then(|()| deadline.check(|| what.into()));
            if open == Err(Error::Interrupted) {
                return Err(Error::Interrupted);
            }
            state = self.lock();
        }
    }
}
