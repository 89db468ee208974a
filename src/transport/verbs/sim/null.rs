//! A device that does as little as it can, against which the transport's own instructions are counted.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::super::device::{
    Completion, Device, Event, Handle, Info, Keys, Object, QpSpec, Transition, WorkRequest, flag,
};
use super::super::route::Port;
use super::{SimNic, SimProfile, context};
use crate::sys::lock;

pub(super) const NAME: &str = "sim/null";

pub(super) struct Null {
    info: Info,
    port: Port,
    #[expect(clippy::vec_box, reason = "a handle is the address of one")]
    queues: Mutex<Vec<Box<Progress>>>,
}

#[derive(Default)]
struct Progress {
    /// The ids of the signalled requests, in a ring.
    signalled: [AtomicU64; RING],
    posted: AtomicU64,
    polled: AtomicU64,
}

/// The transport signals four times in a queue's depth when it streams. Older ids may go: a later one vouches.
const RING: usize = 8;

impl Null {
    pub fn new() -> Self {
        let profile = SimProfile::named("sim/mlx5-roce").expect("it is one of the profiles");
        Self {
            info: context::info(NAME, &profile),
            port: SimNic::new(profile).0.port().clone(),
            queues: Mutex::default(),
        }
    }
}

/// # Safety
/// `queue` must be a queue pair or completion queue of a device that is still open.
#[inline(always)]
unsafe fn progress<'a>(queue: Handle) -> &'a Progress {
    // SAFETY: both kinds of handle are the address of a box that the device keeps.
    unsafe { &*std::ptr::with_exposed_provenance(queue.0) }
}

impl Device for Null {
    fn info(&self) -> &Info {
        &self.info
    }

    fn port(&self, _: u8) -> io::Result<Port> {
        Ok(self.port.clone())
    }

    unsafe fn register(&self, _: usize, _: usize, _: u32) -> io::Result<Keys> {
        Ok(Keys { handle: Handle(0), local: 1, remote: 1 })
    }

    fn create_cq(&self, _: usize) -> io::Result<Handle> {
        let mut queues = lock(&self.queues);
        queues.push(Box::default());
        Ok(Handle(std::ptr::from_ref::<Progress>(&queues[queues.len() - 1]).expose_provenance()))
    }

    fn create_srq(&self, _: usize) -> io::Result<Handle> {
        Ok(Handle(0))
    }

    unsafe fn create_qp(&self, spec: &QpSpec) -> io::Result<(Handle, u32)> {
        Ok((spec.send_cq, 2))
    }

    unsafe fn modify_qp(&self, _: Handle, _: Transition) -> io::Result<()> {
        Ok(())
    }

    unsafe fn destroy(&self, _: Object) -> io::Result<()> {
        Ok(())
    }

    unsafe fn post_send(&self, qp: Handle, mut next: *mut WorkRequest) -> i32 {
        loop {
            // SAFETY: the caller vouches for the handle, and for the list, which is never empty.
            let (progress, request) = unsafe { (progress(qp), &*next) };
            if request.flags & flag::SIGNALLED != 0 {
                let posted = progress.posted.load(Relaxed);
                progress.signalled[posted as usize % RING].store(request.id, Relaxed);
                progress.posted.store(posted + 1, Relaxed);
            }
            next = request.next;
            if next.is_null() {
                return 0;
            }
        }
    }

    unsafe fn post_receives(&self, _: Object, _: usize) -> io::Result<()> {
        Ok(())
    }

    unsafe fn poll(&self, cq: Handle, into: &mut [MaybeUninit<Completion>]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the handle.
        let progress = unsafe { progress(cq) };
        let posted = progress.posted.load(Relaxed);
        let first = progress.polled.load(Relaxed).max(posted.saturating_sub(RING as u64));
        let count = into.len().min((posted - first) as usize);
        for (entry, at) in into[..count].iter_mut().zip(first as usize..) {
            entry.write(Completion { id: progress.signalled[at % RING].load(Relaxed), ..Completion::default() });
        }
        progress.polled.store(first + count as u64, Relaxed);
        Ok(count)
    }

    unsafe fn arm(&self, _: Handle) -> io::Result<()> {
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn take_events(&self) -> Vec<Event> {
        Vec::new()
    }
}
