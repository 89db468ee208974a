//! Progress and waiting: who serves a node's sockets and devices, and how threads and tasks wait for them.

mod backlog;
mod lease;
mod poller;
mod sleepers;
mod tasks;
mod wait;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::{Duration, Instant};

use backlog::Backlog;
pub(crate) use backlog::Pending;
use lease::Lease;
pub(crate) use poller::{Device, Stream, Token, new_token};
use poller::{Poller, Ready};
use tasks::Tasks;
pub(crate) use wait::Wait;

use crate::error::{Error, Result};
use crate::registry::{CounterAllocator, Event, NodeEvent};
use crate::sys::fork::Epoch;

/// How far a node is from its end. It only moves forward.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Status {
    Running,
    Closing,
    Closed,
    Aborted,
}

/// Serves the streams and devices of one node, and runs all its waits.
///
/// It has no thread of its own. The progress thread calls [`turn`](Self::turn) in a loop, and threads that
/// [`wait`](Self::wait) take the serving over under a [`Lease`]. Every stream and device of the node shares it, and it
/// holds them weakly. Serving never blocks.
pub(crate) struct Reactor {
    pub epoch: Epoch,
    pub timeout: Duration,
    /// Its table has the event counts.
    counters: Arc<CounterAllocator>,
    status: AtomicU8,
    /// The last sleep was short, so waits spin for longer before they sleep.
    spins_long: AtomicBool,
    lease: Lease,
    tasks: Tasks,
    pub poller: Poller,
    pub backlog: Backlog,
    /// Some device has reported that a port may have changed. The progress thread clears it.
    pub has_port_news: AtomicBool,
}

impl Reactor {
    pub fn new(timeout: Duration, counters: Arc<CounterAllocator>) -> Result<Arc<Self>> {
        let reactor = Arc::new(Self {
            epoch: Epoch::now(),
            timeout,
            counters,
            status: AtomicU8::new(Status::Running as u8),
            spins_long: AtomicBool::new(false),
            lease: Lease::default(),
            tasks: Tasks::new(),
            poller: Poller::new()?,
            backlog: Backlog::default(),
            has_port_news: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&reactor);
        reactor.counters.table.ring_with(move || {
            if let Some(reactor) = weak.upgrade() {
                reactor.poller.wake();
            }
        });
        Ok(reactor)
    }

    #[inline]
    pub fn event(&self, event: NodeEvent) -> Event<'_> {
        self.counters.table.numbered_event(event as u64)
    }

    /// Woken when an operation of any queue may have got further.
    #[inline]
    pub fn completions(&self) -> Event<'_> {
        self.event(NodeEvent::Completions)
    }

    pub fn status(&self) -> Status {
        [Status::Running, Status::Closing, Status::Closed, Status::Aborted][usize::from(self.status.load(Acquire))]
    }

    /// Moves the status forward, and says whether it was behind.
    pub fn advance(&self, status: Status) -> bool {
        let was_behind = self.status.fetch_max(status as u8, Release) < status as u8;
        self.counters.table.wake_all();
        self.poller.wake();
        was_behind
    }

    /// Fails if the node is closed, aborted or inherited through a fork.
    pub fn check(&self) -> Result<()> {
        self.epoch.check()?;
        match self.status() {
            Status::Running | Status::Closing => Ok(()),
            Status::Closed => Err(Error::node_closed()),
            Status::Aborted => Err(Error::Aborted),
        }
    }

    /// Fails unless the node takes new work.
    pub fn check_running(&self) -> Result<()> {
        self.epoch.check()?;
        match self.status() {
            Status::Running => Ok(()),
            Status::Closing | Status::Closed => Err(Error::node_closed()),
            Status::Aborted => Err(Error::Aborted),
        }
    }

    /// Whether waiting threads serve the streams.
    pub fn is_leased(&self) -> bool {
        self.lease.is_held()
    }

    /// Applies every notification that a device has received so far.
    pub fn collect(&self) -> bool {
        self.poller.collect(true)
    }

    /// Serves what is ready on a waiting thread, and says whether there was any.
    pub fn drive(&self) -> bool {
        self.drive_some(0)
    }

    /// One round of a spin. Asking every stream takes a system call, so most rounds do less.
    #[inline]
    fn drive_some(&self, round: u32) -> bool {
        let is_leased = self.lease.is_held();
        let is_first = round == 0;
        if is_first {
            self.poller.serve_deferred();
        }
        let mut moved = self.poller.collect(false);
        if is_first || is_leased && round.is_multiple_of(4) {
            moved |= self.poller.serve_streams();
        } else if is_leased {
            moved |= self.poller.serve_last_busy();
        }
        moved |= self.backlog.advance(moved);
        if is_leased {
            self.lease.renew();
            if moved {
                self.lease.note_traffic();
            }
        } else if moved || is_first && self.lease.has_traffic() {
            self.lease.take(&self.poller);
        }
        moved
    }

    /// One turn of the progress thread. It calls `other` for each ready descriptor that is no stream's or device's.
    pub fn turn(&self, limit: Duration, last_tick: &mut Instant, mut other: impl FnMut(Token)) {
        let limit = if self.poll_streams() { Duration::ZERO } else { limit };
        // A device loses nothing by waiting longer, since whoever reads a counter collects first.
        let tick = Duration::from_millis(if self.poller.has_streams() { 1 } else { 8 });
        let ticks = self.lease.is_held() || self.poller.has_deferred();
        let limit = if ticks { limit.min(tick) } else { limit };
        let limit = self.wake_due_tasks(limit);
        self.poller.sleep(limit, |ready| {
            // The next turn begins with a look at the event counts.
            self.counters.table.doorbell().disarm();
            let moved = match ready {
                Ready::Streams => self.poller.serve_streams(),
                Ready::Device(device) => self.serve_device(&*device),
                Ready::Other(token) if self.wake_task(token) => false,
                Ready::Other(token) => return other(token),
            };
            if moved {
                self.lease.note_traffic();
            }
        });
        if !ticks {
            *last_tick = Instant::now();
        } else if last_tick.elapsed() >= tick {
            *last_tick = Instant::now();
            self.poller.serve_deferred();
            if self.collect() | self.poller.serve_streams() {
                self.lease.note_traffic();
            }
            self.lease.review(&self.poller);
        }
        self.backlog.advance(true);
    }

    /// Serves the polled streams unless waiting threads do, and says whether they need another turn at once.
    fn poll_streams(&self) -> bool {
        if self.lease.is_held() {
            return false;
        }
        if self.poller.serve_polled() {
            self.lease.note_traffic();
        }
        self.poller.has_polled()
    }

    fn serve_device(&self, device: &dyn Device) -> bool {
        if device.take_events() {
            self.has_port_news.store(true, Release);
        }
        self.completions().wake();
        self.lease.arm_unless_held(device);
        device.collect(true)
    }
}
