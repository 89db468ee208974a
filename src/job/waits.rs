//! Waits that end sooner or later than their caller's deadline.

use std::time::Duration;

use crate::sys::thread::spawn_scoped;
use crate::{Deadline, Element, Error, ReadGuard, Receiver, Result, within};

/// How often a rank that waits for one looks at the others, since the one may be late for long after another has died.
pub(crate) const GLANCE: Duration = Duration::from_millis(100);

/// Waits for a message and leaves it in the channel, or returns false when it is time to look at the others.
pub(crate) fn await_message<T: Element>(receiver: &mut Receiver<T>, deadline: &Deadline) -> Result<bool> {
    match within(deadline.remaining().min(GLANCE), || receiver.peek().map(ReadGuard::keep)) {
        Err(Error::Timeout { what, .. }) => deadline.check(|| what).map(|()| false),
        outcome => outcome.map(|()| true),
    }
}

/// Runs `last_words` with a deadline of its own, even if the caller's has passed. Scopes belong to a thread.
pub(super) fn overtime<T: Send>(limit: Duration, last_words: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = spawn_scoped(scope, "farwrite-leave", || within(limit, last_words))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
