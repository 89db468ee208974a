//! The one descriptor through which an event loop learns which of its futures to poll.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

use super::arguments::{check_array, required};
use super::call::{call, fw_status};
use super::handle::{Object, create, fw_handle, get};
use crate::Error;
use crate::sys::lock;

/// The futures that have been woken. The descriptor changes under their lock, so it is readable while there are any.
pub(super) struct EventLoop {
    descriptor: OwnedFd,
    woken: Mutex<VecDeque<Arc<Wakeup>>>,
}

impl Object for EventLoop {
    const KIND: &'static str = "loop";
    const MAY_BLOCK_IN_DROP: bool = false;
}

/// One future's waker. It runs on a node's progress thread, so it does no more than queue itself.
pub(super) struct Wakeup {
    event_loop: Weak<EventLoop>,
    /// 0 until the future has a handle, and again once that is freed.
    future: AtomicU64,
    is_queued: AtomicBool,
}

impl Wakeup {
    pub fn new(event_loop: &Arc<EventLoop>) -> Arc<Self> {
        let event_loop = Arc::downgrade(event_loop);
        Arc::new(Self { event_loop, future: AtomicU64::new(0), is_queued: AtomicBool::new(false) })
    }

    pub fn future(&self) -> fw_handle {
        self.future.load(Acquire)
    }

    pub fn set_future(&self, future: fw_handle) {
        self.future.store(future, Release);
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        if self.is_queued.swap(true, AcqRel) {
            return;
        }
        let Some(event_loop) = self.event_loop.upgrade() else { return };
        let mut woken = lock(&event_loop.woken);
        if woken.is_empty() {
            // It cannot fail, since the count never passes 1.
            let _ = rustix::io::write(&event_loop.descriptor, &1u64.to_ne_bytes());
        }
        woken.push_back(self);
    }
}

/// Makes what joins futures to an event loop. It serves any number of futures, of any nodes.
///
/// `descriptor` is readable while one of them has been woken and not yet taken. Watch it, but do not read or close it.
/// Freeing the handle closes it.
#[unsafe(no_mangle)]
pub extern "C" fn fw_event_loop_new(event_loop: Option<&mut fw_handle>, descriptor: Option<&mut i32>) -> fw_status {
    let make = || {
        let out = required(descriptor, "the place for the descriptor")?;
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let descriptor = made.map_err(|cause| Error::os("make a descriptor for an event loop", "eventfd", cause))?;
        *out = descriptor.as_raw_fd();
        Ok(EventLoop { descriptor, woken: Mutex::default() })
    };
    call(|| create(event_loop, make))
}

/// Takes up to `capacity` futures that have been woken, oldest first, and gives their number in `count`. Poll each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_event_loop_take_woken(
    event_loop: fw_handle,
    futures: *mut fw_handle,
    capacity: usize,
    count: Option<&mut usize>,
) -> fw_status {
    call(|| {
        let event_loop = get::<EventLoop>(event_loop)?;
        let count = required(count, "count")?;
        check_array(futures, capacity, "the array of futures")?;
        *count = 0;
        let mut woken = lock(&event_loop.woken);
        while *count < capacity
            && let Some(wakeup) = woken.pop_front()
        {
            // A swap, so that the poll which follows sees what came before a wake that found it queued.
            wakeup.is_queued.swap(false, AcqRel);
            let future = wakeup.future();
            if future != 0 {
                // SAFETY: the caller vouches for room for `capacity` handles.
                unsafe { futures.add(*count).write(future) };
                *count += 1;
            }
        }
        if woken.is_empty() {
            // It fails only if the count is 0 already.
            let _ = rustix::io::read(&event_loop.descriptor, &mut [0; 8]);
        }
        Ok(())
    })
}
