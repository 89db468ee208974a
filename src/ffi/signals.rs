//! Running Python's signal handlers during a wait, so that Ctrl-C ends it.
//!
//! The library does not link to Python. It finds the interpreter among the process's symbols, if there is one.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use super::call::{fw_set_interrupt_check, has_interrupt_check};

type PyObject = *mut c_void;

/// The functions of Python's stable interface that this takes.
struct Interpreter {
    is_initialized: extern "C" fn() -> c_int,
    gil_ensure: extern "C" fn() -> c_int,
    gil_release: extern "C" fn(c_int),
    check_signals: extern "C" fn() -> c_int,
    fetch_error: extern "C" fn(&mut PyObject, &mut PyObject, &mut PyObject),
    restore_error: extern "C" fn(PyObject, PyObject, PyObject),
    add_pending_call: extern "C" fn(extern "C" fn(*mut c_void) -> c_int, *mut c_void) -> c_int,
}

/// # Safety
/// `F` must be a pointer to a function of that symbol's type.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the caller vouches for the type.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

static INTERPRETER: LazyLock<Option<Interpreter>> = LazyLock::new(|| {
    // SAFETY: the fields have the types that Python's headers declare.
    unsafe {
        Some(Interpreter {
            is_initialized: function(c"Py_IsInitialized")?,
            gil_ensure: function(c"PyGILState_Ensure")?,
            gil_release: function(c"PyGILState_Release")?,
            check_signals: function(c"PyErr_CheckSignals")?,
            fetch_error: function(c"PyErr_Fetch")?,
            restore_error: function(c"PyErr_Restore")?,
            add_pending_call: function(c"Py_AddPendingCall")?,
        })
    }
});

/// Python's main thread, if that has been said. Only it runs signal handlers, and any other could be killed while it
/// waits for the GIL at exit.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
/// Taking the GIL can cost a whole switch interval, so a busy caller does not do it at every wait.
const CHECK_INTERVAL: Duration = Duration::from_millis(40);

thread_local! {
    static LAST_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
    /// What a signal handler raised, until the interrupted call has returned.
    static RAISED: Cell<Option<[PyObject; 3]>> = const { Cell::new(None) };
}

fn is_main_thread() -> bool {
    match MAIN_THREAD.load(Relaxed) {
        0 => rustix::thread::gettid() == rustix::process::getpid(),
        // SAFETY: it has no preconditions.
        main => main == unsafe { libc::pthread_self() } as usize,
    }
}

/// A handler that raises ends the wait, and one that returns lets it go on, as with Python's own blocking calls.
extern "C" fn run_handlers(_: *mut c_void) -> i32 {
    if LAST_CHECK.get().is_some_and(|last| last.elapsed() < CHECK_INTERVAL) {
        return 0;
    }
    let mut outcome = 0;
    if let Some(python) = INTERPRETER.as_ref().filter(|python| is_main_thread() && (python.is_initialized)() != 0) {
        let state = (python.gil_ensure)();
        outcome = (python.check_signals)();
        if outcome != 0 {
            let [mut kind, mut value, mut traceback] = [null_mut(); 3];
            (python.fetch_error)(&mut kind, &mut value, &mut traceback);
            RAISED.set(Some([kind, value, traceback]));
        }
        (python.gil_release)(state);
    }
    LAST_CHECK.set(Some(Instant::now()));
    outcome
}

/// Has waits run the signal handlers, if this process is Python and has set no check of its own.
pub(super) fn watch() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        if INTERPRETER.is_some() && !has_interrupt_check() {
            fw_set_interrupt_check(Some(run_handlers), null_mut());
        }
    });
}

/// `thread` is a `pthread_t`, or 0 for the process's first thread.
pub(super) fn set_main_thread(thread: usize) {
    MAIN_THREAD.store(thread, Relaxed);
}

/// Whether an exception is on its way to the caller.
pub(super) fn is_raising() -> bool {
    RAISED.get().is_some()
}

/// Raises what ended the last interrupted call, and says whether there was anything. The caller holds the GIL.
pub(super) fn raise() -> bool {
    let (Some(python), Some([kind, value, traceback])) = (&*INTERPRETER, RAISED.take()) else { return false };
    (python.restore_error)(kind, value, traceback);
    true
}

/// For a symbol that cannot return an error: has Python [`raise`] as soon as the call has returned.
/// False means that no signal handler has raised anything.
pub(super) fn raise_on_return() -> bool {
    extern "C" fn pending(_: *mut c_void) -> c_int {
        -c_int::from(raise())
    }
    is_raising() && INTERPRETER.as_ref().is_some_and(|python| (python.add_pending_call)(pending, null_mut()) == 0)
}
