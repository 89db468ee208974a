//! What the Python package needs beyond the C interface. It is not in the header, and changes with the package.
//!
//! The library does not link to Python, and none of its own threads ever takes the GIL. Log lines, and news of memory
//! that it has let go of, wait in a queue for a Python thread to fetch them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::arguments::required;
use super::call::{call, fw_set_interrupt_check, fw_status};
use super::handle::{Blob, PerProcess, create_if_any, fw_handle};
use crate::memory::lock;

type PyObject = *mut c_void;

/// The functions of Python's stable interface that running its signal handlers takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Interpreter {
    gil_ensure: extern "C" fn() -> c_int,
    gil_release: extern "C" fn(c_int),
    check_signals: extern "C" fn() -> c_int,
    fetch_error: extern "C" fn(&mut PyObject, &mut PyObject, &mut PyObject),
    restore_error: extern "C" fn(PyObject, PyObject, PyObject),
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();
/// Only this thread runs signal handlers. Any other could be killed while it waits for the GIL at exit.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
/// Taking the GIL can cost a whole switch interval, so a busy caller does not do it at every wait.
const CHECK_INTERVAL: Duration = Duration::from_millis(40);

thread_local! {
    static LAST_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
    /// What a signal handler raised, until the interrupted call has returned.
    static RAISED: Cell<[PyObject; 3]> = const { Cell::new([null_mut(); 3]) };
}

/// A handler that raises ends the wait, and one that returns lets it go on, as with Python's own blocking calls.
extern "C" fn run_signal_handlers(_: *mut c_void) -> i32 {
    // SAFETY: it has no preconditions.
    let is_main = unsafe { libc::pthread_self() } as usize == MAIN_THREAD.load(Relaxed);
    let Some(python) = INTERPRETER.get().filter(|_| is_main) else { return 0 };
    if LAST_CHECK.get().is_some_and(|last| last.elapsed() < CHECK_INTERVAL) {
        return 0;
    }
    let state = (python.gil_ensure)();
    let outcome = (python.check_signals)();
    if outcome != 0 {
        let [mut kind, mut value, mut traceback] = [null_mut(); 3];
        (python.fetch_error)(&mut kind, &mut value, &mut traceback);
        RAISED.set([kind, value, traceback]);
    }
    (python.gil_release)(state);
    LAST_CHECK.set(Some(Instant::now()));
    outcome
}

/// Makes the waits of `main_thread` run Python's signal handlers, and queues log events up to `log_level`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_attach(python: Option<&Interpreter>, main_thread: usize, log_level: u32) -> fw_status {
    call(|| {
        MAIN_THREAD.store(main_thread, Relaxed);
        if INTERPRETER.set(*required(python, "the interpreter")?).is_ok() {
            fw_set_interrupt_check(Some(run_signal_handlers), null_mut());
            // If the process has a handler already, that one keeps the events.
            let _ = super::log::forward(log_level, |level, line| post(level.into(), line));
        }
        Ok(())
    })
}

/// Raises what ended the last interrupted call. The caller holds the GIL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_raise() {
    let [kind, value, traceback] = RAISED.replace([null_mut(); 3]);
    INTERPRETER.get().inspect(|python| (python.restore_error)(kind, value, traceback));
}

#[derive(Default)]
struct Events {
    /// A log level and a line, or a keeper's number and no text.
    queue: Mutex<VecDeque<(u64, String)>>,
    posted: Condvar,
}

static EVENTS: PerProcess<Events> = PerProcess::new();
/// Log lines are dropped while this many events wait.
const MOST_EVENTS: usize = 10_000;

fn post(number: u64, line: &str) {
    let events = EVENTS.get();
    let mut queue = lock(&events.queue);
    if line.is_empty() || queue.len() < MOST_EVENTS {
        queue.push_back((number, line.into()));
        events.posted.notify_all();
    }
}

/// An `fw_let_go` that queues its context, which is a number above every log level.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_let_go(context: *mut c_void) {
    post(context.addr() as u64, "");
}

/// Waits until an event is queued.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_wait_for_event() {
    let events = EVENTS.get();
    drop(
        events.posted.wait_while(lock(&events.queue), |queue| queue.is_empty()).unwrap_or_else(PoisonError::into_inner),
    );
}

/// Takes the oldest event. The blob is 0 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_next_event(number: Option<&mut u64>, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| {
        let number = required(number, "number")?;
        let event = lock(&EVENTS.get().queue).pop_front();
        create_if_any(blob, || {
            let Some((found, line)) = event else { return Ok(None) };
            *number = found;
            Ok(Some(Blob::new(line)))
        })
    })
}
