//! Clean-ups that an unwind must not skip.
//!
//! Any wait may unwind, since it calls the check of [`interruptible`](super::interruptible) and the program's log
//! subscriber. These functions catch the unwind and then resume it, so that a clean-up which waits or logs in its turn
//! does not panic inside a destructor, which would abort the process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::error::Error;

/// Runs `body`, and gives its outcome to `finish`. An unwind reaches `finish` as an interruption, and then goes on.
#[inline]
pub(crate) fn finally<S, T, E: From<Error>, R>(
    state: &mut S,
    body: impl FnOnce(&mut S) -> Result<T, E>,
    finish: impl FnOnce(&mut S, Result<T, E>) -> R,
) -> R {
    match catch_unwind(AssertUnwindSafe(|| body(state))) {
        Ok(outcome) => finish(state, outcome),
        Err(panic) => {
            finish(state, Err(Error::Interrupted.into()));
            resume_unwind(panic)
        }
    }
}

/// Runs `body`, and `clean_up` if that unwinds.
#[inline]
pub(crate) fn on_unwind<S, R>(state: &mut S, body: impl FnOnce(&mut S) -> R, clean_up: impl FnOnce(&mut S)) -> R {
    catch_unwind(AssertUnwindSafe(|| body(state))).unwrap_or_else(|panic| {
        clean_up(state);
        resume_unwind(panic)
    })
}

/// Runs `body` and then `next`, even if `body` unwinds.
pub(crate) fn always_followed_by(body: impl FnOnce(), next: impl FnOnce()) {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    next();
    if let Err(panic) = outcome {
        resume_unwind(panic);
    }
}
