//! Starting the library's threads, which take no signals.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

use crate::error::{Error, Result};

/// A fault is delivered to the thread that made it, and would kill the process unreported if it were blocked.
const FAULTS: [libc::c_int; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

pub(crate) fn spawn<T: Send + 'static>(name: &str, body: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    start(name, |builder| builder.spawn(body))
}

pub(crate) fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    body: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    start(name, |builder| builder.spawn_scoped(scope, body))
}

/// A thread inherits its starter's mask. If it set its own, it could take a signal first.
fn start<H>(name: &str, spawn: impl FnOnce(Builder) -> std::io::Result<H>) -> Result<H> {
    let mut blocked = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: `sigfillset` fills the first set, and `pthread_sigmask` the second.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in FAULTS {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = spawn(Builder::new().name(name.into()));
    // SAFETY: the set was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(|cause| not_started(name, cause))
}

pub(crate) fn not_started(name: &str, cause: std::io::Error) -> Error {
    Error::Exhausted(format!("cannot start a thread ({name}): pthread_create: {cause}"))
}
