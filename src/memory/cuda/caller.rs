//! The caller's streams, and coming after the work that is queued on them.

use std::cell::RefCell;
use std::ffi::c_void;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::driver::{Handle, NOT_READY, call};
use super::gpu::Gpu;
use super::stream::Mark;
use crate::error::Result;
use crate::sys::task::OnDrop;
use crate::sys::{Deadline, lock, thread};

const LEGACY_DEFAULT: Handle = 0;
const SPIN: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_micros(500);

/// A CUDA stream of the caller's, for [`on_stream`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CudaStream {
    ordinal: u32,
    handle: Handle,
    /// That of a second framework in the same program.
    other: Option<Handle>,
}

impl CudaStream {
    /// The `CUstream` or `cudaStream_t` at `handle`, on the GPU of this ordinal.
    ///
    /// # Safety
    /// It must be a stream of that GPU's primary context, and exist for as long as this value is used.
    pub unsafe fn from_raw(ordinal: u32, handle: *mut c_void) -> Self {
        Self { ordinal, handle: handle.expose_provenance(), other: None }
    }

    /// Both this and `other`, which is on the same GPU.
    #[cfg(feature = "ffi")]
    pub(crate) fn and(self, other: Self) -> Self {
        Self { other: Some(other.handle), ..self }
    }
}

thread_local! {
    /// For each GPU the last one counts.
    static STREAMS: RefCell<Vec<CudaStream>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` with `stream` as this thread's stream on its GPU, in place of the legacy default stream.
///
/// A call that uses memory of that GPU comes after the work that is queued on the stream when the call is made.
pub fn on_stream<R>(stream: CudaStream, body: impl FnOnce() -> R) -> R {
    on_streams(&[stream], body)
}

/// [`on_stream`] for a future, on whichever threads it is polled.
pub async fn on_stream_async<F: Future>(stream: CudaStream, future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|context| on_stream(stream, || future.as_mut().poll(context))).await
}

pub(crate) fn on_streams<R>(streams: &[CudaStream], body: impl FnOnce() -> R) -> R {
    let outer = STREAMS.with_borrow(Vec::len);
    STREAMS.with_borrow_mut(|all| all.extend(streams));
    let _restore = OnDrop::new(|| STREAMS.with_borrow_mut(|all| all.truncate(outer)));
    body()
}

/// Makes `stream` this thread's on its GPU until the next call, as C has no scopes.
#[cfg(feature = "ffi")]
pub(crate) fn set_stream(stream: CudaStream) -> Result<()> {
    Gpu::get(stream.ordinal)?;
    STREAMS.with_borrow_mut(|all| match all.iter_mut().rfind(|other| other.ordinal == stream.ordinal) {
        Some(other) => *other = stream,
        None => all.push(stream),
    });
    Ok(())
}

#[cfg(feature = "ffi")]
pub(crate) fn streams() -> Vec<CudaStream> {
    STREAMS.try_with(|all| all.borrow().clone()).unwrap_or_default()
}

/// The end of the work that the caller has queued on `gpu`, if any is left.
pub(crate) fn mark(gpu: &'static Gpu) -> Result<Option<Mark>> {
    let find = |all: &RefCell<Vec<CudaStream>>| all.borrow().iter().rfind(|it| it.ordinal == gpu.ordinal).copied();
    let Some(CudaStream { handle, other, .. }) = STREAMS.try_with(find).ok().flatten() else {
        return mark_on_default_stream(gpu);
    };
    // SAFETY: whoever made a `CudaStream` has vouched for it.
    let marks = [Some(handle), other].into_iter().flatten().map(|stream| unsafe { mark_on(gpu, stream) });
    Ok(marks.collect::<Result<Vec<_>>>()?.into_iter().flatten().reduce(Mark::and))
}

/// Whether the caller has no work left on `gpu`, if there is one.
#[inline]
pub(crate) fn is_idle(gpu: Option<&'static Gpu>) -> Result<bool> {
    gpu.map_or(Ok(true), |gpu| Ok(mark(gpu)?.is_none()))
}

/// As [`mark`], for several GPUs.
pub(crate) fn marks(gpus: impl Iterator<Item = &'static Gpu>) -> Result<Vec<Mark>> {
    gpus.filter_map(|gpu| mark(gpu).transpose()).collect()
}

/// As [`mark`], for a destructor, which does not know whose thread it is on.
pub(in crate::memory) fn mark_on_default_stream(gpu: &'static Gpu) -> Result<Option<Mark>> {
    // SAFETY: that stream always exists.
    unsafe { mark_on(gpu, LEGACY_DEFAULT) }
}

/// # Safety
/// `stream` must exist.
unsafe fn mark_on(gpu: &'static Gpu, stream: Handle) -> Result<Option<Mark>> {
    let _current = gpu.enter()?;
    // SAFETY: the caller vouches for the stream.
    let mark = unsafe {
        match call!(gpu.driver, cuStreamQuery(stream)) {
            Err(failure) if failure.code == NOT_READY => Mark::new(gpu, stream).map(Some),
            other => other.map(|()| None),
        }
    };
    mark.map_err(|failure| failure.to(format_args!("follow the caller's stream on {gpu}")))
}

pub(crate) fn describe_wait(gpu: &Gpu) -> String {
    format!("the work on the caller's stream on {gpu}")
}

/// Waits for the work that the caller has queued on `gpu`. Outside [`within`](crate::within) it has `timeout`.
///
/// An error of `check` ends it, as after an abort.
pub(crate) fn wait(gpu: &'static Gpu, timeout: Duration, check: impl Fn() -> Result<()>) -> Result<()> {
    mark(gpu)?.map_or(Ok(()), |mark| wait_for(mark, Deadline::after(timeout), check))
}

/// As [`wait`], for the work that was queued when `mark` was made.
pub(crate) fn wait_for(mark: Mark, deadline: Deadline, check: impl Fn() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    while !mark.is_reached()? {
        check()?;
        deadline.check(|| describe_wait(mark.gpu))?;
        match pause_after(began.elapsed()) {
            Duration::ZERO => std::thread::yield_now(),
            pause => std::thread::sleep(pause),
        }
    }
    Ok(())
}

/// How long to pause before the next look at a mark that has been polled for `waited`.
///
/// A callback would need no polling, but it holds up its stream, and comes later than a short pause does.
pub(crate) fn pause_after(waited: Duration) -> Duration {
    if waited < SPIN { Duration::ZERO } else { (waited / 8).min(LONGEST_PAUSE) }
}

/// What is waiting for marks, and whether a thread is looking at those.
#[derive(Default)]
struct Held {
    values: Vec<(Vec<Mark>, Box<dyn Send>)>,
    is_watched: bool,
}

static HELD: Mutex<Held> = Mutex::new(Held { values: Vec::new(), is_watched: false });

/// Drops `value` once the marks are reached, with no wait here.
pub(crate) fn drop_after(marks: Vec<Mark>, value: impl Send + 'static) {
    if marks.is_empty() {
        return;
    }
    let mut held = lock(&HELD);
    held.values.push((marks, Box::new(value)));
    // With no thread to be had, the next call tries again.
    held.is_watched = held.is_watched || thread::spawn("farwrite-free", watch).is_ok();
}

fn watch() {
    let mut values = Vec::new();
    loop {
        let mut held = lock(&HELD);
        values.append(&mut held.values);
        if values.is_empty() {
            held.is_watched = false;
            return;
        }
        drop(held);
        std::thread::sleep(LONGEST_PAUSE);
        let is_due = |(marks, _): &mut (Vec<Mark>, _)| marks.iter().all(|mark| mark.is_reached().unwrap_or(true));
        for due in values.extract_if(.., is_due) {
            // A user's destructor may panic, and the others must still run.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(due)));
        }
    }
}
