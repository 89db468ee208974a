//! What the Python package needs beyond the C interface. It is not in the header, and changes with the package.
//!
//! None of the library's own threads ever takes the GIL. Log lines, and news of memory that it has let go of, wait in a
//! queue for a Python thread to fetch them.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::arguments::required;
use super::buffer::Lent;
use super::call::{call, fw_status};
use super::handle::{self, Blob, create, create_if_any, fw_handle, get};
use super::per_process::PerProcess;
use super::pool::{Keeper, describe, fw_layout, fw_let_go};
use super::signals;
use crate::memory::cuda::{self, Gpu};
use crate::memory::{Access, Extent, on_gpu};
use crate::registry::Registry;
use crate::sys::lock;
use crate::{Byte, CudaStream, Device, Peer};

/// Makes the waits of `main_thread` run Python's signal handlers, and queues log events up to `log_level`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_attach(main_thread: usize, log_level: u32) -> fw_status {
    call(|| {
        signals::set_main_thread(main_thread);
        signals::watch();
        // If the process has a handler already, that one keeps the events.
        let _ = super::log::forward(log_level, |level, line| post(level.into(), line));
        Ok(())
    })
}

/// Raises what ended the last interrupted call. The caller holds the GIL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_raise() {
    signals::raise();
}

/// Gives a handle that a buffer or a tensor takes as its `segment`, for GPU memory that is published nowhere.
///
/// `let_go` is as for `fw_pool_register`, and comes when the handle is freed and no operation has the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_python_lend_gpu_memory(
    data: *mut c_void,
    layout: Option<&fw_layout>,
    let_go: fw_let_go,
    context: *mut c_void,
    lent: Option<&mut fw_handle>,
) -> fw_status {
    let keeper = Arc::new(Keeper(let_go, context.expose_provenance()));
    call(|| {
        let (options, bytes) = describe("a tensor", layout)?;
        let meta = options.meta::<Byte>("a tensor", bytes)?;
        let mut extent = match meta.device {
            // SAFETY: the caller vouches for the memory until the keeper is dropped.
            Device::Cuda(ordinal) if bytes > 0 => unsafe {
                on_gpu::foreign(Gpu::get(ordinal)?, data.cast(), bytes, Access::Owner, keeper)?
            },
            _ => Extent::empty(),
        };
        extent.loan = Some(Arc::default());
        create(lent, || Registry::loose(meta, extent).map(Lent))
    })
}

/// Takes lent memory back from the operations that still have it, which skip what they have not copied yet.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_recall_gpu_memory(lent: fw_handle) -> fw_status {
    call(|| get::<Lent>(lent).map(|lent| lent.0.extent.loan.iter().for_each(|loan| loan.recall())))
}

/// As `fw_set_cuda_stream`, with the streams of two frameworks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_python_set_cuda_streams(
    ordinal: u32,
    first: *mut c_void,
    second: *mut c_void,
) -> fw_status {
    call(|| {
        // SAFETY: the caller vouches for the streams.
        let [first, second] = [first, second].map(|stream| unsafe { CudaStream::from_raw(ordinal, stream) });
        cuda::caller::set_stream(first.and(second))
    })
}

/// Whether a peer that has gone closed its node, and did not die or fall silent.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_peer_left_in_order(peer: fw_handle, left: Option<&mut bool>) -> fw_status {
    call(|| {
        *required(left, "left")? = get::<Peer>(peer)?.left_in_order();
        Ok(())
    })
}

/// Does what the library does at `exit`, for a process that is about to end by `_exit`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_python_exit() {
    handle::finish_all();
    crate::control::close_all();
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
