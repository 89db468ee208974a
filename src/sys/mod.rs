//! Threads, locks, sockets, deadlines and `fork`: what the layers above need of the operating system.
#![allow(unsafe_code)]

mod background;
mod biased_lock;
mod deadline;
pub(crate) mod draft;
mod event_count;
pub(crate) mod fork;
mod locked;
pub(crate) mod network;
mod send_sync;
mod socket;
pub(crate) mod task;
pub(crate) mod thread;
mod unwind;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub(crate) use background::Background;
pub(crate) use biased_lock::{BiasedLock, Visitor};
#[cfg(feature = "train")]
pub(crate) use deadline::cancellable;
pub(crate) use deadline::detached;
pub use deadline::{Deadline, interruptible, within};
#[cfg(test)]
pub(crate) use event_count::model;
pub(crate) use event_count::{Doorbell, EventCount, Futex};
pub use locked::locked_memory_limit;
pub(crate) use send_sync::send_and_sync;
pub(crate) use socket::Socket;
pub(crate) use unwind::{always_followed_by, finally, on_unwind};

/// Locks without minding poison, because `Drop` and the C interface must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As [`lock`], unless that would have to wait.
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Random bytes from the kernel.
pub(crate) fn random<const N: usize>() -> crate::error::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| crate::error::Error::System(format!("cannot get random bytes: getrandom: {cause}")))?;
    Ok(bytes)
}
