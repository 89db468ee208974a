//! A connected queue pair's send queue: its slots, its doorbell and its completions.
//!
//! Work requests are numbered from 1. Few are signalled, and a completion vouches for all before it. A slot counts as
//! used until then, as it does on mlx5.

use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use super::device::{Completion, Device, Gather, Handle, WorkRequest, flag};
use super::nic::MAX_INLINE;
use super::{Ends, QueuePair, Role, abi};
use crate::memory::{Span, SpanMut};
use crate::transport::{Fault, Run};

/// The most requests behind one doorbell.
const BATCH: usize = 32;

#[repr(C, align(64))]
struct Cell {
    request: WorkRequest,
    gather: Gather,
    /// An inline payload that waits for its batch's doorbell.
    inline: [u8; MAX_INLINE],
}

/// Local bytes as the device knows them.
#[derive(Clone, Copy)]
pub(super) struct Registered {
    address: u64,
    pub len: usize,
    key: u32,
}

impl Registered {
    pub const EMPTY: Self = Self { address: 0, len: 0, key: 0 };

    #[inline]
    pub fn new(span: Span<'_>, key: u32) -> Self {
        Self { address: span.ptr().expose_provenance() as u64, len: span.len(), key }
    }
}

/// The sending side of a queue pair, which it owns.
///
/// A request is staged in a cell and then committed, and the list of cells is submitted to the device with one
/// doorbell. No more requests are posted than the queue pair's depth beyond the last completion. A failure is final.
pub(super) struct SendQueue {
    /// A list of `capacity` cells, each linked to the next. The device reads it, so it stays where it is.
    cells: NonNull<Cell>,
    capacity: usize,
    /// The cell to fill next. Those before it wait for the doorbell.
    next: *mut Cell,
    /// Filling this cell submits the list. It is the first, or the last while posts are held.
    last: *mut Cell,
    pub posted: u64,
    /// The highest number that may be posted: the depth beyond the last completion, or 0 after a failure.
    limit: u64,
    /// Up to this number, requests have room and need no signal. It may lag.
    quiet_until: u64,
    /// Up to this number they also wait for a later one's doorbell. It may lag.
    batch_until: u64,
    pub completed: u64,
    pub signalled: u64,
    signal_every: u64,
    qp: Handle,
    /// That of `pair`, without the arithmetic that finds it in its `Arc`.
    device: NonNull<dyn Device>,
    failure: Option<String>,
    pub pair: QueuePair,
}

// SAFETY: the pointers lead into `cells` and to the device, which is `Sync`. This value keeps both alive.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub fn new(pair: QueuePair) -> Self {
        let capacity = if pair.role == Role::Operations { BATCH } else { 1 };
        let blank = || Cell { request: WorkRequest::default(), gather: Gather::default(), inline: [0; MAX_INLINE] };
        let cells =
            NonNull::from(Box::leak(std::iter::repeat_with(blank).take(capacity).collect::<Box<[_]>>())).cast::<Cell>();
        for index in 0..capacity {
            // SAFETY: the cell is in the list. The last link points just past it, and is cut before each post.
            unsafe {
                let cell = cells.as_ptr().add(index);
                (*cell).request.gather = &raw mut (*cell).gather;
                (*cell).request.next = cell.add(1).cast();
            }
        }
        Self {
            cells,
            capacity,
            next: cells.as_ptr(),
            last: cells.as_ptr(),
            posted: 0,
            limit: pair.depth as u64,
            quiet_until: 0,
            batch_until: 0,
            completed: 0,
            signalled: 0,
            signal_every: (pair.depth as u64 / 4).max(1),
            qp: pair.qp.handle(),
            device: NonNull::from(&*pair.qp.device),
            failure: None,
            pair,
        }
    }

    /// Whether the next request goes to the device as soon as it is committed.
    #[inline(always)]
    pub fn submits_next(&self) -> bool {
        self.next == self.last
    }

    #[inline(always)]
    pub fn open_batch(&mut self) {
        let cells = (self.last.addr() - self.next.addr()) / size_of::<Cell>();
        self.batch_until = self.quiet_until.min(self.posted + cells as u64);
    }

    fn close_batch(&mut self) {
        self.batch_until = 0;
    }

    /// Whether the next request has a slot, needs no signal, and can wait for a later doorbell.
    #[inline(always)]
    pub fn batch_has_room(&self) -> bool {
        self.posted < self.batch_until
    }

    /// The flag of the next request, which must be staged: it is signalled if that is `wanted` or its turn.
    #[inline(always)]
    pub fn signal(&mut self, wanted: bool) -> u32 {
        if !wanted && self.posted + 1 - self.signalled < self.signal_every {
            return 0;
        }
        self.signalled = self.posted + 1;
        // SAFETY: as in `stage`. Only the id of a signalled request is ever looked at.
        unsafe { (*self.next).request.id = self.signalled };
        self.set_limit(self.limit);
        flag::SIGNALLED
    }

    #[inline(always)]
    fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
        self.quiet_until = limit.min(self.signalled + self.signal_every - 1);
    }

    /// [`has_slot`](Self::has_slot) and [`signal`](Self::signal), mostly in one comparison.
    #[inline(always)]
    pub fn claim_slot(&mut self) -> Option<u32> {
        if self.posted < self.quiet_until { Some(0) } else { self.claim_slot_slowly() }
    }

    #[cold]
    #[inline(never)]
    fn claim_slot_slowly(&mut self) -> Option<u32> {
        self.has_slot().then(|| self.signal(false))
    }

    /// As [`stage`](Self::stage), for a request whose completion someone will wait for.
    pub fn stage_signalled(&mut self, opcode: u32, local: Registered, remote: (u64, u32)) -> &mut WorkRequest {
        let flags = self.signal(true);
        self.stage(opcode, flags, local, remote)
    }

    /// Fills the next cell, for which the caller has found room and asked for the signal, and returns it.
    #[inline(always)]
    pub fn stage(&mut self, opcode: u32, flags: u32, local: Registered, remote: (u64, u32)) -> &mut WorkRequest {
        self.posted += 1;
        // SAFETY: `next` never passes `last`, which is in the list, and the device is not reading it now.
        unsafe { fill(self.next, opcode, flags, local, remote) }
    }

    /// Posts the staged cell, now or with its batch. False means that the device refused it.
    #[inline(always)]
    pub fn commit(&mut self) -> bool {
        if self.next == self.last {
            return self.submit_up_to(self.next);
        }
        self.defer();
        true
    }

    /// Leaves the staged cell, which is not the one that [submits](Self::submits_next), for its batch's doorbell.
    #[inline(always)]
    pub fn defer(&mut self) {
        debug_assert!(!self.submits_next());
        self.next = self.next.wrapping_add(1);
    }

    /// Commits a request for each of the first `runs` that have a slot, and says how many those were. Their offsets
    /// count from the `local` and the `remote` address. All must lie in `local`, and fit in a message.
    #[inline(never)]
    pub fn post_runs<const OPCODE: u32>(&mut self, local: Registered, remote: (u64, u32), runs: &[Run]) -> usize {
        let near = |run: &Run| Registered { address: local.address + run.near as u64, len: run.len, key: local.key };
        let far = |run: &Run| (remote.0.wrapping_add(run.far as u64), remote.1);
        let runs = &runs[..runs.len().min(self.limit.saturating_sub(self.posted) as usize)];
        let mut rest = runs;
        loop {
            // Most need neither a signal nor a doorbell.
            let cells = (self.last.addr() - self.next.addr()) / size_of::<Cell>();
            let slots = self.quiet_until.saturating_sub(self.posted) as usize;
            let (quiet, after) = rest.split_at(rest.len().min(cells).min(slots));
            let mut cell = self.next;
            for run in quiet {
                // SAFETY: the cell comes before `last`, so it is in the list, and the device is not reading it now.
                let request = unsafe { fill(cell, OPCODE, 0, near(run), far(run)) };
                // No run is empty, and saying so saves the test.
                request.gather_count = 1;
                cell = cell.wrapping_add(1);
            }
            self.next = cell;
            self.posted += quiet.len() as u64;
            let Some((run, after)) = after.split_first() else { return runs.len() };
            let flags = self.signal(false);
            self.stage(OPCODE, flags, near(run), far(run));
            if !self.commit() {
                return runs.len() - after.len();
            }
            rest = after;
        }
    }

    /// Copies the next request's inline payload to where it can wait for the doorbell.
    #[inline(always)]
    pub fn keep_inline(&mut self, from: Span<'_>) -> Registered {
        // SAFETY: as in `stage`.
        let copy = SpanMut::new(unsafe { &mut (*self.next).inline });
        copy.copy_from(from);
        Registered::new(copy.as_span().part(0, from.len()), 0)
    }

    #[inline(always)]
    fn submit_up_to(&mut self, tail: *mut Cell) -> bool {
        self.next = self.cells.as_ptr();
        // SAFETY: the cells up to `tail` are filled. Their memory is inline, or ours until the queue pair stops, or a
        // pool entry's, whose release waits for a flush of this queue.
        let code = unsafe {
            (*tail).request.next = null_mut();
            let code = self.device.as_ref().post_send(self.qp, self.next.cast());
            (*tail).request.next = tail.add(1).cast();
            code
        };
        if code != 0 {
            self.refused(code);
        }
        code == 0
    }

    #[cold]
    fn refused(&mut self, code: i32) {
        self.fail(&format!("cannot post: {}", std::io::Error::from_raw_os_error(code.abs())));
    }

    pub fn submit(&mut self) {
        if self.next != self.cells.as_ptr() {
            self.submit_up_to(self.next.wrapping_sub(1));
        }
    }

    pub fn is_holding(&self) -> bool {
        self.last != self.cells.as_ptr()
    }

    #[inline]
    pub fn hold(&mut self, holding: bool) {
        if !holding {
            self.submit();
            self.close_batch();
        }
        self.last = self.cells.as_ptr().wrapping_add(if holding { self.capacity - 1 } else { 0 });
    }

    pub fn fail(&mut self, reason: &str) {
        // So that the far end, which may be waiting for what we could not send, finds the path dead too.
        self.pair.stop();
        let Ends { near, far } = &self.pair.route;
        self.failure.get_or_insert_with(|| format!("RDMA from {near} to its {far} failed: {reason}"));
        self.set_limit(0);
        self.close_batch();
        self.next = self.cells.as_ptr();
    }

    pub fn check(&self) -> Result<(), Fault> {
        self.failure.clone().map_or(Ok(()), |reason| Err(Fault::Broken(reason)))
    }

    /// As [`has_room`](Self::has_room) for one request, leaving a failure for a later call to report.
    #[inline(always)]
    pub fn has_slot(&mut self) -> bool {
        self.posted < self.limit || self.reclaim()
    }

    #[cold]
    fn reclaim(&mut self) -> bool {
        self.has_room(1).unwrap_or(false)
    }

    pub fn has_room(&mut self, slots: u64) -> Result<bool, Fault> {
        if self.posted + slots > self.limit {
            self.reap()?;
        }
        Ok(self.posted + slots <= self.limit)
    }

    pub fn reap(&mut self) -> Result<(), Fault> {
        self.submit();
        let mut batch = [MaybeUninit::<Completion>::uninit(); 16];
        while self.failure.is_none() && self.completed < self.posted {
            // SAFETY: the completion queue lives as long as `self.pair`.
            let polled = unsafe { self.pair.cq.device.poll(self.pair.cq.handle(), &mut batch) };
            let count = polled.inspect_err(|cause| self.fail(&cause.to_string())).unwrap_or(0);
            for completion in batch[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: the poll wrote this entry's id and status, and its vendor error if it failed.
                match unsafe { ((*completion).id, (*completion).status) } {
                    (id, abi::IBV_WC_SUCCESS) if self.failure.is_none() => {
                        self.completed = id;
                        self.set_limit(id + self.pair.depth as u64);
                    }
                    (_, abi::IBV_WC_SUCCESS) => {}
                    // SAFETY: as above.
                    (_, status) => self.fail(&describe(status, unsafe { (*completion).vendor_error })),
                }
            }
            if count < batch.len() {
                break;
            }
        }
        self.check()
    }

    pub fn arm(&mut self) {
        if self.pair.nic.has_failed() {
            return self.fail("the device has failed");
        }
        // SAFETY: the completion queue lives as long as `self.pair`.
        if let Err(cause) = unsafe { self.pair.cq.device.arm(self.pair.cq.handle()) } {
            self.fail(&format!("cannot arm the completion queue: {cause}"));
        }
    }
}

/// # Safety
/// `cell` must be in a send queue's list, and nothing else may use its request while the result lives.
#[inline(always)]
unsafe fn fill<'a>(
    cell: *mut Cell,
    opcode: u32,
    flags: u32,
    local: Registered,
    remote: (u64, u32),
) -> &'a mut WorkRequest {
    // SAFETY: the caller vouches for the cell.
    let (request, gather) = unsafe { (&mut (*cell).request, &mut (*cell).gather) };
    *gather = Gather { address: local.address, len: local.len as u32, key: local.key };
    // Some NICs read a length of zero as 2 GiB.
    request.gather_count = (local.len > 0).into();
    request.opcode = opcode;
    request.flags = flags;
    request.remote_address = remote.0;
    request.key_or_operand[0] = remote.1;
    request
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        // SAFETY: this is the box that `new` leaked, and the device keeps no pointer into it after a post.
        drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(self.cells.as_ptr(), self.capacity)) });
    }
}

fn describe(status: u32, vendor_error: u32) -> String {
    let meaning = match status {
        abi::IBV_WC_LOC_LEN_ERR | abi::IBV_WC_LOC_QP_OP_ERR | abi::IBV_WC_LOC_PROT_ERR => {
            "the local device rejected a request"
        }
        abi::IBV_WC_WR_FLUSH_ERR => "the queue pair was already in the error state",
        abi::IBV_WC_REM_INV_REQ_ERR | abi::IBV_WC_REM_ACCESS_ERR | abi::IBV_WC_REM_OP_ERR => {
            "the peer's device rejected a request"
        }
        abi::IBV_WC_RETRY_EXC_ERR => {
            "nothing came back; the peer has gone, or the link, its MTU or its routing is at fault"
        }
        abi::IBV_WC_RNR_RETRY_EXC_ERR => "the peer posts no receives",
        _ => "a request failed",
    };
    format!("{meaning} (completion status {status}, vendor error {vendor_error:#x})")
}
