//! Running a collective on the group's thread, behind a handle.

use std::convert::identity;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::request::{Request, Verb};
use super::run::{among, or_refuse};
use crate::collective::{Member, Turns};
use crate::ffi::arguments::give;
use crate::ffi::buffer::fw_buffer;
use crate::ffi::call::{blocking, fw_status};
use crate::ffi::handle::{Object, Remains, create, drop_inside, fw_handle, get};
use crate::ffi::outcome::{InFlight, Outcome};
use crate::node::KeepOpen;
use crate::sys::{cancellable, lock};
use crate::train::overlap;
use crate::{Error, Job, Result};

/// A collective that uses the C caller's memory until it has ended or is cancelled.
pub(in crate::ffi) struct PendingCall {
    pub in_flight: InFlight<Outcome<()>>,
    is_cancelled: Arc<AtomicBool>,
    /// Held while the call runs. Whoever sets the flag and then takes this knows that the memory is left alone.
    running: Arc<Mutex<()>>,
    node: KeepOpen,
}

impl Object for PendingCall {
    const KIND: &'static str = "collective";

    fn dispose(self: Arc<Self>, _delivers: bool) -> Option<Remains> {
        self.is_cancelled.store(true, Relaxed);
        drop(lock(&self.running));
        drop_inside(self.node.clone(), self)
    }
}

impl PendingCall {
    fn start(turns: &Turns, job: &Job, request: Result<Request>) -> Self {
        let (is_cancelled, running) = (Arc::<AtomicBool>::default(), Arc::<Mutex<()>>::default());
        let gpus = request.as_ref().map_or([None; 2], Request::gpus);
        let shared = (is_cancelled.clone(), running.clone());
        let call = move |(): &mut (), member: &mut Member, job: &Job| {
            let (is_cancelled, running) = shared;
            let _running = lock(&running);
            if is_cancelled.load(Relaxed) {
                member.give_up(job, Error::Interrupted);
                return Err(Error::Interrupted);
            }
            cancellable(&is_cancelled, || or_refuse(request.and_then(|request| request.run(member, job)), member, job))
        };
        let in_flight = InFlight::new(overlap::start((turns, job), gpus, (), call), identity);
        Self { in_flight, is_cancelled, running, node: KeepOpen::node(job.node()) }
    }
}

/// As [`run`](super::run::run), for an `_async` function.
pub(super) fn start(
    group: fw_handle,
    timeout: f64,
    verb: Result<Verb>,
    buffers: [Option<&fw_buffer>; 2],
    pending: Option<&mut fw_handle>,
) -> fw_status {
    let request = verb.map(|verb| Request::new(verb, buffers));
    blocking(timeout, || create(pending, || among(group, |turns, job| Ok(PendingCall::start(turns, job, request)))))
}

/// Waits for a collective in the background, and gives its status. `ended` says whether that is the call's own, and not
/// that of a wait that can be tried again. It may be NULL.
///
/// Such a call runs on a thread of the group's, after the earlier calls and before the later ones. It matches the
/// blocking form at other ranks, and its time-out counts from when it is made. Its memory, and the handles of its
/// segments, must stay valid until it has ended or `pending` is freed. Freeing it sooner cancels it, which fails the
/// group.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_wait(pending: fw_handle, timeout: f64, ended: Option<&mut bool>) -> fw_status {
    let mut has_ended = false;
    let status = blocking(timeout, || {
        get::<PendingCall>(pending)?.in_flight.call.with(|call| {
            let outcome = call.wait(identity).copied();
            has_ended = call.has_ended();
            outcome
        })
    });
    give(ended, has_ended);
    status
}
