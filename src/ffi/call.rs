//! What surrounds every call: status codes, the error message, the panic guard, the deadline and interruption.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::arguments::give;
use super::handle_table::{self, fw_handle};
use crate::sys::thread;
use crate::{Deadline, Error, ErrorKind, Result, interruptible, within};

/// `FW_OK`, or a negative code such as `FW_TIMEOUT`, whose cause `fw_last_error` tells. Releases may add codes.
pub type fw_status = i32;
/// Success.
pub const FW_OK: fw_status = 0;
/// A wait reached its deadline.
pub const FW_TIMEOUT: fw_status = -1;
/// A peer died, left, fell silent or cannot be reached.
pub const FW_PEER_LOST: fw_status = -2;
/// A channel, queue or node is closed, or a handle was freed or made before a fork.
pub const FW_CLOSED: fw_status = -3;
/// The check given to `fw_set_interrupt_check` ended the call.
pub const FW_INTERRUPTED: fw_status = -4;
/// The secrets differ.
pub const FW_ACCESS_DENIED: fw_status = -5;
/// Bad input. No byte moved.
pub const FW_INVALID_ARGUMENT: fw_status = -6;
/// A resource or a limit ran out.
pub const FW_EXHAUSTED: fw_status = -7;
/// A transport or device cannot be used.
pub const FW_UNAVAILABLE: fw_status = -8;
/// The other side disagrees or misbehaves.
pub const FW_PROTOCOL: fw_status = -9;
/// A system call failed.
pub const FW_SYSTEM: fw_status = -10;
/// A bug in farwrite.
pub const FW_INTERNAL: fw_status = -11;
/// A file is damaged, or of another kind or version.
pub const FW_CORRUPT: fw_status = -12;
/// A tensor service's handler failed.
pub const FW_HANDLER: fw_status = -13;

/// As a `timeout`: the node's own. Any other time-out is in seconds, where 0 polls and `INFINITY` never ends.
pub const FW_DEFAULT_TIMEOUT: f64 = -1.0;

/// Returns anything but 0 to end the wait of the thread that calls it.
pub type fw_interrupt_check = Option<extern "C" fn(context: *mut c_void) -> i32>;

/// A check and its context, which are never freed, since a wait on another thread may be calling them.
static INTERRUPT_CHECK: AtomicPtr<(fw_interrupt_check, *mut c_void)> = AtomicPtr::new(std::ptr::null_mut());

/// The blocking call that a thread is in.
#[derive(Clone, Copy)]
struct Current {
    /// The first handle that it looked up, or 0.
    subject: fw_handle,
    interrupted: bool,
    /// It is closing its subject.
    closes: bool,
}

impl Current {
    const FRESH: Self = Self { subject: 0, interrupted: false, closes: false };
}

#[derive(Clone, Copy)]
struct Details {
    peer_id: Option<u64>,
    rank: Option<usize>,
    errno: Option<i32>,
    is_released: bool,
}

impl Details {
    const NONE: Self = Self { peer_id: None, rank: None, errno: None, is_released: false };

    fn of(error: &Error) -> Self {
        let is_released = matches!(error, Error::Released { .. });
        Self { peer_id: error.peer_id(), rank: error.rank(), errno: error.errno(), is_released }
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
    static DETAILS: Cell<Details> = const { Cell::new(Details::NONE) };
    static CURRENT: Cell<Current> = const { Cell::new(Current::FRESH) };
}

/// Runs the body of an exported function that does not wait.
#[inline]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> fw_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => FW_OK,
        Ok(Err(error)) => fail(status_of(&error), &error.to_string(), Details::of(&error)),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            fail(FW_INTERNAL, &format!("a bug in farwrite: {}", text.unwrap_or("it panicked")), Details::NONE)
        }
    }
}

/// Runs the body of an exported function that may wait.
///
/// Its waits end at the time-out, when the interrupt check says so, or when the first handle that it used is freed.
#[inline]
pub(super) fn blocking(timeout: f64, body: impl FnOnce() -> Result<()>) -> fw_status {
    // Calls nest when the interrupt check runs a signal handler.
    let outer = CURRENT.replace(Current::FRESH);
    let status = call(|| {
        let outcome = interruptible(should_stop, || match time_limit(timeout)? {
            Some(limit) => within(limit, body),
            None => body(),
        });
        match outcome {
            _ if CURRENT.get().interrupted => Err(Error::Interrupted),
            Err(Error::Interrupted) => Err(Error::Closed("another thread closed what this call waited on".into())),
            outcome => outcome,
        }
    });
    CURRENT.set(outer);
    status
}

/// A caller's time-out, or `None` for the node's own.
#[inline]
pub(super) fn time_limit(timeout: f64) -> Result<Option<Duration>> {
    match timeout {
        FW_DEFAULT_TIMEOUT => Ok(None),
        0.0.. => Ok(Some(Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX))),
        _ => Err(Error::InvalidArgument(format!("a time-out is 0 or more seconds, not {timeout}"))),
    }
}

/// As [`blocking`], for a call that closes `subject`. Other threads' waits on it end, and so give up their turn.
pub(super) fn closing(subject: fw_handle, timeout: f64, body: impl FnOnce() -> Result<()>) -> fw_status {
    handle_table::count_closer(subject, 1);
    let status = blocking(timeout, || {
        CURRENT.set(Current { closes: true, ..CURRENT.get() });
        body()
    });
    handle_table::count_closer(subject, -1);
    status
}

/// Notes a handle that the current call uses.
#[inline]
pub(super) fn watch(subject: fw_handle) {
    let current = CURRENT.get();
    if current.subject == 0 {
        CURRENT.set(Current { subject, ..current });
    }
}

fn should_stop() -> bool {
    let mut current = CURRENT.get();
    // SAFETY: the pointer is null, or to a box that `fw_set_interrupt_check` leaked.
    if let Some(&(Some(check), context)) = unsafe { INTERRUPT_CHECK.load(Acquire).as_ref() } {
        current.interrupted = current.interrupted || check(context) != 0;
    }
    CURRENT.set(current);
    current.interrupted || current.subject != 0 && !handle_table::is_usable(current.subject, current.closes)
}

/// Runs clean-up that cannot be interrupted on a thread of its own, and waits for it in a way that can be.
pub(super) fn in_background(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let (running, ended) = mpsc::channel::<()>();
    let (hand_over, take) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    let spawned = thread::spawn("farwrite-close", move || {
        let _running = running;
        take.recv().map(|work| work())
    });
    drop(spawned);
    // With no thread to be had, the work comes back.
    if let Err(mpsc::SendError(work)) = hand_over.send(Box::new(work)) {
        work();
    }
    let deadline = Deadline::after(Duration::MAX);
    while ended.recv_timeout(deadline.slice()) == Err(RecvTimeoutError::Timeout) {
        deadline.check(|| "what was posted to be delivered".into())?;
    }
    Ok(())
}

fn status_of(error: &Error) -> fw_status {
    match error.kind() {
        ErrorKind::Timeout => FW_TIMEOUT,
        ErrorKind::PeerLost => FW_PEER_LOST,
        ErrorKind::Closed => FW_CLOSED,
        ErrorKind::Interrupted => FW_INTERRUPTED,
        ErrorKind::AccessDenied => FW_ACCESS_DENIED,
        ErrorKind::InvalidArgument => FW_INVALID_ARGUMENT,
        ErrorKind::Exhausted => FW_EXHAUSTED,
        ErrorKind::Unavailable => FW_UNAVAILABLE,
        ErrorKind::Protocol => FW_PROTOCOL,
        ErrorKind::System => FW_SYSTEM,
        ErrorKind::Corrupt => FW_CORRUPT,
        ErrorKind::Handler => FW_HANDLER,
    }
}

#[cold]
fn fail(status: fw_status, message: &str, details: Details) -> fw_status {
    DETAILS.set(details);
    // The thread's storage is gone if this is a call from a destructor or an exit handler.
    let _ = MESSAGE.try_with(|last| last.replace(c_string(message)));
    status
}

/// `text` for C, with any NUL spelled out.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// The message of this thread's last call that failed. It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn fw_last_error() -> *const c_char {
    MESSAGE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Tells more of this thread's last call that failed. Any of the three may be NULL.
///
/// After `FW_PEER_LOST`, `peer_id` is the lost node's id, or 0 if that was never learnt, and `rank` is its rank, or -1
/// outside a job. `os_error` is the `errno` of a system call that failed, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn fw_last_error_details(peer_id: Option<&mut u64>, rank: Option<&mut i64>, os_error: Option<&mut i32>) {
    let details = DETAILS.get();
    give(peer_id, details.peer_id.unwrap_or(0));
    give(rank, details.rank.map_or(-1, |rank| rank as i64));
    give(os_error, details.errno.unwrap_or(0));
}

/// Whether this thread's last call that failed gave `FW_INVALID_ARGUMENT` because a segment had been released.
#[unsafe(no_mangle)]
pub extern "C" fn fw_last_error_is_released() -> bool {
    DETAILS.get().is_released
}

/// The library's version, as in "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn fw_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Has every sleeping wait of the process call `check`, on its own thread, at least 20 times a second. NULL ends that.
///
/// An interruption has the effect of a time-out, and gives `FW_INTERRUPTED`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_set_interrupt_check(check: fw_interrupt_check, context: *mut c_void) {
    INTERRUPT_CHECK.store(Box::into_raw(Box::new((check, context))), Release);
}

pub(super) fn has_interrupt_check() -> bool {
    !INTERRUPT_CHECK.load(Acquire).is_null()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(blocking(1.0, || panic!("a\0b")), FW_INTERNAL);
        assert_eq!(MESSAGE.with_borrow(Clone::clone).to_str(), Ok("a bug in farwrite: a\\0b"));
    }
}
