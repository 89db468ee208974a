//! Deadlines and interruption. They are scoped to a thread, so they reach every wait below a call.

use std::cell::Cell;
use std::time::{Duration, Instant};
#[cfg(feature = "train")]
use std::{cell::RefCell, sync::Arc, sync::atomic::AtomicBool, sync::atomic::Ordering::Relaxed};

use crate::error::{Error, Result};

/// The longest that a wait sleeps before it looks for an interruption, an abort or a lost peer.
const SLICE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Scope {
    deadline: Option<Deadline>,
    interrupted: Option<fn() -> bool>,
}

const OUTSIDE: Scope = Scope { deadline: None, interrupted: None };

thread_local! {
    static SCOPE: Cell<Scope> = const { Cell::new(OUTSIDE) };
}

#[inline]
fn scoped<R>(scope: Scope, body: impl FnOnce() -> R) -> R {
    struct Restore(Scope);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            SCOPE.set(self.0);
        }
    }
    let _restore = Restore(SCOPE.replace(scope));
    body()
}

/// Runs `body` with one deadline for all its waits on this thread, in place of the node's time-out.
///
/// Where scopes nest, the earlier deadline holds. With `Duration::ZERO` a wait polls and does not block.
///
/// ```
/// # use std::time::Duration;
/// let node = farwrite::Node::listen("127.0.0.1:0")?;
/// let flag = node.pool().alloc::<u8>("flag", 0)?;
/// let outcome = farwrite::within(Duration::from_millis(5), || flag.wait(0, 1));
/// assert_eq!(outcome.unwrap_err().kind(), farwrite::ErrorKind::Timeout);
/// # Ok::<(), farwrite::Error>(())
/// ```
pub fn within<R>(limit: Duration, body: impl FnOnce() -> R) -> R {
    let scope = SCOPE.get();
    let own = Deadline { start: Instant::now(), limit };
    let deadline = scope.deadline.filter(|outer| outer.remaining() < limit).unwrap_or(own);
    scoped(Scope { deadline: Some(deadline), ..scope }, body)
}

/// Runs `body` so that its waits on this thread fail with [`Error::Interrupted`] once `interrupted` returns true.
///
/// A sleeping wait asks at least 20 times a second. The effect on a queue is that of a time-out. If `interrupted`
/// panics, the effect is the same, except that a channel whose write it cuts short always fails.
#[inline]
pub fn interruptible<R>(interrupted: fn() -> bool, body: impl FnOnce() -> R) -> R {
    scoped(Scope { interrupted: Some(interrupted), ..SCOPE.get() }, body)
}

/// Runs `body`, on a thread of the library's own, so that its waits are interrupted once `is_cancelled` is set.
#[cfg(feature = "train")]
pub(crate) fn cancellable<R>(is_cancelled: &Arc<AtomicBool>, body: impl FnOnce() -> R) -> R {
    thread_local!(static FLAG: RefCell<Arc<AtomicBool>> = Default::default());
    FLAG.set(is_cancelled.clone());
    interruptible(|| FLAG.with_borrow(|flag| flag.load(Relaxed)), body)
}

/// Runs clean-up under a deadline of its own, which the failure that led to it must not cut short.
pub(crate) fn detached<R>(limit: Duration, body: impl FnOnce() -> R) -> R {
    scoped(OUTSIDE, || within(limit, body))
}

/// The end of a wait, for code that waits on something of its own and should obey [`within`] and [`interruptible`].
#[derive(Debug, Clone, Copy)]
pub struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    /// The deadline of the enclosing [`within`], else `default` from now.
    pub fn after(default: Duration) -> Self {
        SCOPE.get().deadline.unwrap_or_else(|| Self { start: Instant::now(), limit: default })
    }

    /// The time left.
    pub fn remaining(&self) -> Duration {
        self.limit.saturating_sub(self.start.elapsed())
    }

    /// Fails if the wait was interrupted or the time is up. `what` ends the sentence "timed out waiting for".
    pub fn check(&self, what: impl FnOnce() -> String) -> Result<()> {
        // A destructor may wait, and a check that panicked in it again would abort the process.
        let asks = |interrupted| !std::thread::panicking() && scoped(OUTSIDE, interrupted);
        if SCOPE.get().interrupted.is_some_and(asks) {
            Err(Error::Interrupted)
        } else if self.remaining().is_zero() {
            Err(Error::Timeout { what: what(), after: self.limit })
        } else {
            Ok(())
        }
    }

    /// Sleeps for `pause`, unless [`check`](Self::check) fails first.
    pub fn pause(&self, mut pause: Duration, what: impl Fn() -> String) -> Result<()> {
        loop {
            self.check(&what)?;
            if pause.is_zero() {
                return Ok(());
            }
            let step = pause.min(self.slice());
            std::thread::sleep(step);
            pause -= step;
        }
    }

    /// How long to sleep before the next check.
    pub(crate) fn slice(&self) -> Duration {
        self.remaining().min(SLICE)
    }

    /// Runs `body` with this deadline for all its waits.
    pub(crate) fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        scoped(Scope { deadline: Some(self), ..SCOPE.get() }, body)
    }

    /// Awaits `body` with this deadline for all its waits, whichever thread polls it.
    pub(crate) async fn apply_to<F: Future>(self, body: F) -> F::Output {
        let mut body = std::pin::pin!(body);
        std::future::poll_fn(|context| self.enter(|| body.as_mut().poll(context))).await
    }

    /// When the time is up, unless that is too far off for the clock.
    pub(crate) fn end(&self) -> Option<Instant> {
        self.start.checked_add(self.limit)
    }
}
