//! The symbols of Comprex's `gpi.py` and `GaspiEx.py`, which load this library as `libPyGPI.so`.
//!
//! Their pointers are handles, so a stale one is caught. They have no way to return an error, so one ends the process.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_int};
use std::io::Write;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::process::Pid;

use super::arguments::{check_array, fw_string};
use super::call::{FW_DEFAULT_TIMEOUT, FW_OK, blocking, fw_last_error};
use super::handle::{self, Exclusive, Object, get};
use super::signals;
use crate::sys::fork::at_exit;
use crate::{Config, Error, Job, Launcher, RawSlice, Receiver, Result, Sender};

/// A handle, in the place of a pointer.
pub(super) type Pointer = u64;

/// Runs the body of `symbol`. If it fails, this prints the cause and ends the process.
///
/// What one of Python's signal handlers raises, as for Ctrl-C, is raised in the caller instead.
pub(super) fn or_exit<R: Default>(symbol: &str, body: impl FnOnce() -> Result<R>) -> R {
    if signals::is_raising() {
        return R::default();
    }
    signals::watch();
    let mut result = None;
    let status = blocking(FW_DEFAULT_TIMEOUT, || body().map(|value| result = Some(value)));
    result.filter(|_| status == FW_OK).or_else(|| signals::raise_on_return().then(R::default)).unwrap_or_else(|| {
        // The exit closes the node, which fails other threads' calls. That must not change the exit's status.
        if EXITING.get().is_some_and(|&exiting| exiting != rustix::thread::gettid()) {
            if let Some(job) = RUNTIME.get() {
                job.close();
            }
            std::thread::sleep(REST_OF_EXIT);
        }
        // SAFETY: the message is a C string that stays until this thread's next failure.
        let cause = unsafe { CStr::from_ptr(fw_last_error()) }.to_string_lossy();
        let line = format!("farwrite: rank {}: {symbol}: {cause}\n", rank());
        let _ = std::io::stderr().write_all(line.as_bytes());
        if EXITING.get().is_some() {
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(1) }
        }
        std::process::exit(1)
    })
}

static RUNTIME: OnceLock<Job> = OnceLock::new();
/// An exit that takes longer than this after the node has closed is probably waiting for the thread that failed.
const REST_OF_EXIT: Duration = Duration::from_secs(10);
/// The thread that has called `exit`.
static EXITING: OnceLock<Pid> = OnceLock::new();

/// The process's one job, which the first call joins. It lasts until the process exits.
pub(super) fn runtime() -> Result<&'static Job> {
    extern "C" fn note_exit() {
        EXITING.get_or_init(rustix::thread::gettid);
    }
    static JOINING: Exclusive<()> = Exclusive::new(());
    let join = |_: &mut ()| match RUNTIME.get() {
        Some(job) => Ok(job),
        None => {
            let job = Job::from_env()?;
            // Exit handlers run newest first, so this one precedes the node's.
            at_exit(note_exit);
            Ok(RUNTIME.get_or_init(|| job))
        }
    };
    RUNTIME.get().map_or_else(|| JOINING.with(join), Ok)
}

/// This process's rank, which the launcher tells before the job is joined.
fn rank() -> usize {
    let launched = || Launcher::detect(&Config::default()).ok().flatten().map_or(0, |launcher| launcher.rank());
    RUNTIME.get().map_or_else(launched, Job::rank)
}

/// What every `_del` does. Finalisers pass null, and may come twice.
pub(super) fn delete(pointer: Pointer) {
    blocking(FW_DEFAULT_TIMEOUT, || handle::remove(pointer));
    signals::raise_on_return();
}

/// A size, rank or tag, which cannot be negative.
pub(super) fn natural(value: c_int, what: &str) -> Result<usize> {
    value.try_into().map_err(|_| Error::InvalidArgument(format!("{what} cannot be negative, and is {value}")))
}

/// A runtime, a segment or an environment. All three stand for the process's job.
pub(super) struct Environment(pub &'static Job);

impl Object for Environment {
    const KIND: &'static str = "GASPI environment";
    const MAY_BLOCK_IN_DROP: bool = false;
}

fn new_environment(symbol: &str) -> Pointer {
    or_exit(symbol, || Ok(handle::insert(Environment(runtime()?))))
}

macro_rules! environment_methods {
    ($($symbol:ident -> $result:ty = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $symbol(environment: Pointer) -> $result {
            let body: fn(&Job) -> Result<$result> = $body;
            or_exit(stringify!($symbol), || body(get::<Environment>(environment)?.0))
        }
    )*};
}

// A write has left its vector by the time it returns, and a read waits for its message, so a flush has nothing to do.
environment_methods! {
    Gaspi_Runtime_barrier -> () = Job::barrier;
    Gaspi_Runtime_flush -> () = |_| Ok(());
    Gaspi_Runtime_getGlobalRank -> c_int = |job| Ok(job.rank() as c_int);
    Gaspi_Runtime_getGlobalSize -> c_int = |job| Ok(job.size() as c_int);
    GaspiEnvironment_barrier -> () = Job::barrier;
    GaspiEnvironment_flush -> () = |_| Ok(());
    GaspiEnvironment_get_rank -> c_int = |job| Ok(job.rank() as c_int);
    GaspiEnvironment_get_ranks -> c_int = |job| Ok(job.size() as c_int);
}

/// Exports each symbol as a finaliser.
macro_rules! finalisers {
    ($($symbol:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $symbol(pointer: $crate::ffi::gaspi::Pointer) {
            $crate::ffi::gaspi::delete(pointer);
        }
    )*};
}
#[allow(unused_imports, reason = "the other symbol sets may use it")]
pub(super) use finalisers;

finalisers!(Gaspi_Runtime_del, Gaspi_Segment_del, GaspiEnvironment_del, GaspiEx_del);

#[unsafe(no_mangle)]
pub extern "C" fn Gaspi_initGaspiCxx() {
    or_exit("Gaspi_initGaspiCxx", || runtime().map(drop));
}

/// The text is never taken as a format.
#[unsafe(no_mangle)]
pub extern "C" fn Gaspi_Printf(text: fw_string) {
    let text = or_exit("Gaspi_Printf", || text.bytes("the text"));
    let line = [format!("[rank {}] ", rank()).as_bytes(), text.strip_suffix(b"\n").unwrap_or(text), b"\n"].concat();
    let _ = std::io::stdout().write_all(&line);
}

#[unsafe(no_mangle)]
pub extern "C" fn Gaspi_Runtime_new() -> Pointer {
    new_environment("Gaspi_Runtime_new")
}

#[unsafe(no_mangle)]
pub extern "C" fn Gaspi_Segment_new(_bytes: c_int) -> Pointer {
    new_environment("Gaspi_Segment_new")
}

#[unsafe(no_mangle)]
pub extern "C" fn GaspiEnvironment_new(_bytes: c_int) -> Pointer {
    new_environment("GaspiEnvironment_new")
}

/// A channel's end, with the rank and the tag that it was connected to.
pub(super) type Connected<T> = Option<((usize, u64), T)>;

pub(super) struct Exchanger<E = f32> {
    pub job: &'static Job,
    pub capacity: usize,
    pub tx: Exclusive<Connected<Sender<E>>>,
    pub rx: Exclusive<Connected<Receiver<E>>>,
}

impl Object for Exchanger {
    const KIND: &'static str = "GaspiEx";
}

pub(super) type Open<T> = fn(&Job, usize, u64, usize) -> Result<T>;

impl<E> Exchanger<E> {
    /// An end that already leads there is kept, with what it holds.
    pub fn connect<T>(&self, end: &Exclusive<Connected<T>>, open: Open<T>, rank: c_int, tag: c_int) -> Result<()> {
        let place = (natural(rank, "a rank")?, tag.cast_unsigned().into());
        end.with(|end| {
            if end.take_if(|(old, _)| *old != place).is_some() || end.is_none() {
                *end = Some((place, open(self.job, place.0, place.1, self.capacity)?));
            }
            Ok(())
        })
    }

    /// Uses an end. If the other side has replaced its own meanwhile, this follows it, even if that rank has left
    /// since.
    pub fn exchange<T, R>(
        &self,
        end: &Exclusive<Connected<T>>,
        open: Open<T>,
        body: impl Fn(&mut T) -> Result<R>,
    ) -> Result<R> {
        end.with(|end| {
            let unconnected = || Error::InvalidArgument("it is not connected in this direction".into());
            let ((rank, tag), end) = end.as_mut().ok_or_else(unconnected)?;
            loop {
                match body(end) {
                    Err(Error::Closed(_)) if self.job.is_open() => {
                        *end = open(self.job, *rank, *tag, self.capacity)?;
                    }
                    outcome => return outcome,
                }
            }
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn GaspiEx_new(environment: Pointer, size: c_int) -> Pointer {
    or_exit("GaspiEx_new", || {
        let (job, capacity) = (get::<Environment>(environment)?.0, natural(size, "the size")?);
        Ok(handle::insert(Exchanger::<f32> { job, capacity, tx: Exclusive::new(None), rx: Exclusive::new(None) }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn GaspiEx_connectTx(exchanger: Pointer, rank: c_int, tag: c_int) {
    or_exit("GaspiEx_connectTx", || {
        let this = get::<Exchanger>(exchanger)?;
        this.connect(&this.tx, Job::connect_tx, rank, tag)
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn GaspiEx_connectRx(exchanger: Pointer, rank: c_int, tag: c_int) {
    or_exit("GaspiEx_connectRx", || {
        let this = get::<Exchanger>(exchanger)?;
        this.connect(&this.rx, Job::connect_rx, rank, tag)
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn GaspiEx_connectTo(exchanger: Pointer, source: c_int, destination: c_int, tag: c_int) {
    GaspiEx_connectRx(exchanger, source, tag);
    GaspiEx_connectTx(exchanger, destination, tag);
}

/// The length of a caller's vector.
pub(super) fn vector_len(vector: *const f32, size: c_int) -> Result<usize> {
    natural(size, "the size").and_then(|len| check_array(vector, len, "the vector").map(|()| len))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn GaspiEx_writeRemote(exchanger: Pointer, vector: *const f32, size: c_int) {
    or_exit("GaspiEx_writeRemote", || {
        // SAFETY: the caller vouches for the vector.
        let (this, message) =
            (get::<Exchanger>(exchanger)?, unsafe { RawSlice::new(vector, vector_len(vector, size)?) });
        this.exchange(&this.tx, Job::connect_tx, |tx| tx.write_remote(message))
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn GaspiEx_readRemote(exchanger: Pointer, vector: *mut f32, size: c_int) {
    or_exit("GaspiEx_readRemote", || {
        let (this, len) = (get::<Exchanger>(exchanger)?, vector_len(vector, size)?);
        // SAFETY: the caller vouches for the vector.
        let buffer = unsafe { RawSlice::new_mut(vector, len) };
        let filled = this.exchange(&this.rx, Job::connect_rx, |rx| rx.read_remote(buffer))?;
        if filled < len {
            // SAFETY: these elements are the rest of the vector.
            unsafe { vector.add(filled).write_bytes(0, len - filled) };
        }
        Ok(())
    });
}
