//! Progress and waiting.
//!
//! The progress thread serves streams and devices when the kernel wakes it. While some thread waits on live traffic,
//! that thread takes a lease and serves them itself, so no message costs a hand-off. The lease ends when that thread
//! sleeps, or a tick after it stops asking.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use crate::error::{Error, Result};
use crate::memory::fork::Epoch;
use crate::memory::{Bell, Deadline, lock};

/// Polls with no pause and no clock, which is where a shm round trip ends.
const TIGHT_POLLS: u32 = 512;
const POLLS_PER_CLOCK: u32 = 32;
/// A wait sleeps once it has seen no traffic for this long.
const SPIN: Duration = Duration::from_micros(100);
/// Where waking takes longer than that, two sides that once slept would keep each other sleeping. So while waits end
/// soon after their sleep began, they spin for longer, up to this, and offer their core to others meanwhile.
const LONGEST_SPIN: Duration = Duration::from_millis(1);
const MAX_DEVICES: usize = 64;

/// A socket that some thread must serve when it is ready.
pub(crate) trait Stream: Send + Sync {
    /// Does what can be done without blocking, and says whether that was anything.
    fn serve(&self) -> bool;
    /// Keeps time. `elapsed` has passed since the last call, and the next comes within `period`.
    fn tick(&self, elapsed: Duration, period: Duration);
}

/// A device whose completions some thread must collect.
pub(crate) trait Device: Send + Sync {
    /// Applies the notifications that have arrived. Unless `surely`, it leaves them to a thread already at it.
    fn collect(&self, surely: bool) -> bool;
    /// Has the next notification make a descriptor readable.
    fn arm(&self);
    /// Takes the events behind its readable descriptors.
    fn take_events(&self);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Status {
    Running,
    Closing,
    Closed,
    Aborted,
}

/// How a wait spends its time before it sleeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    /// It depends on a device or a stream, and serves them.
    Drive,
    /// It depends on a shm peer's stores alone.
    Spin,
    /// It depends on another thread, which needs the core more.
    Sleep,
}

/// Names a descriptor that the progress thread watches.
pub(crate) type Token = u64;
const WAKE: Token = 0;
const STREAMS: Token = 1;
const FIRST_DEVICE: Token = 2;

pub(crate) struct Pump {
    pub epoch: Epoch,
    pub timeout: Duration,
    /// Rung when a link may have got further.
    pub completions: Bell,
    status: AtomicU8,
    spins_long: AtomicBool,
    leased: AtomicBool,
    wanted: AtomicBool,
    traffic: AtomicBool,
    lease_change: Mutex<()>,
    stream_count: AtomicUsize,
    /// The stream that last had something to do, which is asked directly to save a system call.
    last_busy: AtomicU64,
    /// Streams with output that can wait for a tick, or for some thread to wait.
    deferred: Mutex<Vec<Token>>,
    has_deferred: AtomicBool,
    streams: Mutex<BTreeMap<Token, Weak<dyn Stream>>>,
    devices: [OnceLock<Weak<dyn Device>>; MAX_DEVICES],
    main_poll: OwnedFd,
    stream_poll: OwnedFd,
    wake: OwnedFd,
}

impl Pump {
    pub fn new(timeout: Duration) -> Result<Arc<Self>> {
        let failed = |call| move |cause| Error::os("start a node", call, cause);
        let poll = || epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed("epoll_create1"));
        let pump = Self {
            epoch: Epoch::now(),
            timeout,
            completions: Bell::default(),
            status: AtomicU8::new(Status::Running as u8),
            spins_long: AtomicBool::new(false),
            leased: AtomicBool::new(false),
            wanted: AtomicBool::new(false),
            traffic: AtomicBool::new(false),
            lease_change: Mutex::new(()),
            stream_count: AtomicUsize::new(0),
            last_busy: AtomicU64::new(WAKE),
            deferred: Mutex::new(Vec::with_capacity(64)),
            has_deferred: AtomicBool::new(false),
            streams: Mutex::default(),
            devices: [const { OnceLock::new() }; MAX_DEVICES],
            main_poll: poll()?,
            stream_poll: poll()?,
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed("eventfd"))?,
        };
        pump.watch(pump.wake.as_fd(), WAKE)?;
        pump.watch(pump.stream_poll.as_fd(), STREAMS)?;
        Ok(Arc::new(pump))
    }

    pub fn status(&self) -> Status {
        [Status::Running, Status::Closing, Status::Closed, Status::Aborted][usize::from(self.status.load(Acquire))]
    }

    /// Moves the status forward, and says whether it was behind.
    pub fn advance(&self, status: Status) -> bool {
        let was_behind = self.status.fetch_max(status as u8, Release) < status as u8;
        self.completions.ring();
        self.wake();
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

    pub fn token(&self) -> Token {
        // Unique in the process, so that a token also tells one node's sessions from another's.
        static NEXT: AtomicU64 = AtomicU64::new(FIRST_DEVICE + MAX_DEVICES as u64);
        NEXT.fetch_add(1, Relaxed)
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Has [`turn`](Self::turn) report `token` while `socket` is readable.
    pub fn watch(&self, socket: BorrowedFd<'_>, token: Token) -> Result<()> {
        epoll::add(&self.main_poll, socket, EventData::new_u64(token), EventFlags::IN)
            .map_err(|cause| Error::os("watch a socket", "epoll_ctl", cause))
    }

    pub fn rewatch(&self, socket: BorrowedFd<'_>, token: Token, interest: EventFlags) {
        let _ = epoll::modify(&self.main_poll, socket, EventData::new_u64(token), interest);
    }

    pub fn unwatch(&self, socket: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.main_poll, socket);
    }

    pub(super) fn add_stream(&self, socket: BorrowedFd<'_>, token: Token, stream: Weak<dyn Stream>) -> Result<()> {
        lock(&self.streams).insert(token, stream);
        self.stream_count.fetch_add(1, Relaxed);
        epoll::add(&self.stream_poll, socket, EventData::new_u64(token), EventFlags::IN)
            .map_err(|cause| Error::os("watch a socket", "epoll_ctl", cause))
    }

    pub(super) fn set_interest(&self, socket: BorrowedFd<'_>, token: Token, interest: EventFlags) {
        let _ = epoll::modify(&self.stream_poll, socket, EventData::new_u64(token), interest);
    }

    pub(super) fn remove_stream(&self, socket: BorrowedFd<'_>, token: Token) {
        let _ = epoll::delete(&self.stream_poll, socket);
        if lock(&self.streams).remove(&token).is_some() {
            self.stream_count.fetch_sub(1, Relaxed);
        }
    }

    pub(super) fn add_device(&self, device: Weak<dyn Device>, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let index = self.devices.iter().position(|slot| slot.set(device.clone()).is_ok());
        let index = index.ok_or_else(|| Error::Exhausted(format!("a node uses at most {MAX_DEVICES} RDMA devices")))?;
        descriptors.iter().try_for_each(|&descriptor| self.watch(descriptor, FIRST_DEVICE + index as u64))
    }

    fn devices(&self) -> impl Iterator<Item = Arc<dyn Device>> {
        self.devices.iter().map_while(OnceLock::get).filter_map(Weak::upgrade)
    }

    /// Applies every notification that a device has received so far.
    pub fn collect(&self) -> bool {
        self.devices().fold(false, |moved, device| device.collect(true) | moved)
    }

    fn serve_streams(&self) -> bool {
        if self.stream_count.load(Relaxed) == 0 {
            return false;
        }
        let mut events = [MaybeUninit::uninit(); 16];
        let Ok((ready, _)) = epoll::wait(&self.stream_poll, &mut events, Some(&Timespec::default())) else {
            return false;
        };
        ready.iter().fold(false, |moved, event| self.serve_stream({ event.data }.u64()) | moved)
    }

    fn serve_stream(&self, token: Token) -> bool {
        let stream = lock(&self.streams).get(&token).and_then(Weak::upgrade);
        let moved = stream.is_some_and(|stream| stream.serve());
        if moved {
            self.last_busy.store(token, Relaxed);
        }
        moved
    }

    pub fn tick_streams(&self, elapsed: Duration, period: Duration) {
        let streams: Vec<_> = lock(&self.streams).values().filter_map(Weak::upgrade).collect();
        streams.iter().for_each(|stream| stream.tick(elapsed, period));
    }

    pub(super) fn defer(&self, token: Token) {
        let mut deferred = lock(&self.deferred);
        if !deferred.contains(&token) {
            deferred.push(token);
        }
        if !self.has_deferred.swap(true, Relaxed) {
            self.wake();
        }
    }

    fn serve_deferred(&self) {
        while self.has_deferred.load(Relaxed) {
            let mut deferred = lock(&self.deferred);
            let token = deferred.pop();
            let was_last = deferred.is_empty();
            self.has_deferred.store(!was_last, Relaxed);
            drop(deferred);
            token.map(|token| self.serve_stream(token));
            if was_last {
                break;
            }
        }
    }

    /// Serves what is ready on a waiting thread, and says whether there was any.
    pub fn drive(&self) -> bool {
        self.drive_some(0)
    }

    #[inline]
    fn drive_some(&self, round: u32) -> bool {
        let (leased, streams_too) = (self.leased.load(Relaxed), round == 0);
        if streams_too {
            self.serve_deferred();
        }
        let mut moved = self.devices().fold(false, |moved, device| device.collect(false) | moved);
        moved |= match self.last_busy.load(Relaxed) {
            _ if !leased && !streams_too => false,
            token if token == WAKE || round.is_multiple_of(4) => self.serve_streams(),
            token => self.serve_stream(token),
        };
        if leased {
            set(&self.wanted);
            if moved {
                set(&self.traffic);
            }
        } else if moved || streams_too && self.traffic.load(Relaxed) {
            self.take_lease();
        }
        moved
    }

    #[cold]
    fn take_lease(&self) {
        let _change = lock(&self.lease_change);
        set(&self.wanted);
        if !self.leased.swap(true, Relaxed) {
            self.rewatch(self.stream_poll.as_fd(), STREAMS, EventFlags::empty());
            self.wake();
        }
    }

    fn end_lease(&self) {
        let _change = lock(&self.lease_change);
        if self.leased.swap(false, Relaxed) {
            self.traffic.store(false, Relaxed);
            self.rewatch(self.stream_poll.as_fd(), STREAMS, EventFlags::IN);
            self.devices().for_each(|device| device.arm());
            self.collect();
        }
    }

    /// One turn of the progress thread. It calls `ready` for each watched descriptor that is not the pump's own.
    pub fn turn(&self, limit: Duration, last_tick: &mut Instant, mut ready: impl FnMut(Token)) {
        // A device loses nothing by waiting longer, since whoever reads a counter collects first.
        let tick = Duration::from_millis(if self.stream_count.load(Relaxed) > 0 { 1 } else { 8 });
        let ticks = self.leased.load(Relaxed) || self.has_deferred.load(Relaxed);
        let limit = if ticks { limit.min(tick) } else { limit };
        let mut events = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.main_poll, &mut events, Timespec::try_from(limit).ok().as_ref());
        for event in events.iter().flat_map(|(ready, _)| ready.iter()) {
            let moved = match { event.data }.u64() {
                WAKE => rustix::io::read(&self.wake, &mut [0; 8]).is_err(),
                STREAMS => self.serve_streams(),
                token if token < FIRST_DEVICE + MAX_DEVICES as u64 => self.serve_device(token - FIRST_DEVICE),
                token => {
                    ready(token);
                    false
                }
            };
            if moved {
                set(&self.traffic);
            }
        }
        if !ticks {
            *last_tick = Instant::now();
        } else if last_tick.elapsed() >= tick {
            *last_tick = Instant::now();
            self.serve_deferred();
            let moved = self.collect() | self.serve_streams() | self.traffic.swap(false, Relaxed);
            if !(self.wanted.swap(false, Relaxed) && moved) {
                self.end_lease();
            }
        }
    }

    fn serve_device(&self, index: u64) -> bool {
        let Some(device) = self.devices[index as usize].get().and_then(Weak::upgrade) else { return false };
        device.take_events();
        self.completions.ring();
        let change = lock(&self.lease_change);
        if !self.leased.load(Relaxed) {
            device.arm();
        }
        drop(change);
        device.collect(true)
    }

    /// Calls `poll` until it gives a value or an error, the deadline passes or the node stops.
    ///
    /// Its argument says that a sleep on `bell` comes next, so it should arm what needs arming and look at failures.
    #[inline]
    pub fn wait<T>(
        &self,
        how: Wait,
        bell: &Bell,
        what: impl Fn() -> String,
        mut poll: impl FnMut(bool) -> Result<Option<T>>,
    ) -> Result<T> {
        self.epoch.check()?;
        if how != Wait::Sleep {
            for _ in 0..TIGHT_POLLS {
                if let Some(value) = poll(false)? {
                    return Ok(value);
                }
                if how == Wait::Drive && (self.leased.load(Relaxed) || self.devices[0].get().is_some()) {
                    break;
                }
            }
        }
        let mut value = None;
        self.wait_long(how, bell, &what, &mut |last| Ok(poll(last)?.map(|found| value = Some(found)).is_some()))?;
        Ok(value.expect("the wait ended on a value"))
    }

    /// As [`wait`](Self::wait), for a poll that is too dear to repeat without looking at the clock.
    pub fn wait_long(
        &self,
        how: Wait,
        bell: &Bell,
        what: &dyn Fn() -> String,
        poll: &mut dyn FnMut(bool) -> Result<bool>,
    ) -> Result<()> {
        let deadline = Deadline::after(self.timeout);
        let began = Instant::now();
        let mut checked = began;
        let mut spins = how != Wait::Sleep;
        loop {
            if spins && self.spin(how, &deadline, &mut checked, poll)? {
                return Ok(());
            }
            let busy = spins && checked.elapsed() >= deadline.slice();
            if spins && !busy && how == Wait::Drive {
                self.end_lease();
            }
            let armed = bell.arm();
            if poll(true)? {
                return Ok(());
            }
            self.check()?;
            deadline.check(what)?;
            if !busy {
                bell.sleep(armed, deadline.slice());
                if how != Wait::Sleep {
                    self.spins_long.store(began.elapsed() < LONGEST_SPIN, Relaxed);
                }
                if poll(false)? {
                    return Ok(());
                }
            }
            (spins, checked) = (busy, Instant::now());
        }
    }

    /// Polls until it succeeds, the traffic stops, or it is time to check the deadline.
    fn spin(
        &self,
        how: Wait,
        deadline: &Deadline,
        checked: &mut Instant,
        poll: &mut dyn FnMut(bool) -> Result<bool>,
    ) -> Result<bool> {
        let (mut quiet_since, slice) = (*checked, deadline.slice());
        let patience = if self.spins_long.load(Relaxed) { LONGEST_SPIN } else { SPIN };
        // A software device's round trip takes about `SPIN`, and offering the core in the middle of one doubles it.
        let yields_from = if self.devices[0].get().is_some() { LONGEST_SPIN / 2 } else { SPIN };
        loop {
            let mut moved = false;
            for round in 0..if slice.is_zero() { 1 } else { POLLS_PER_CLOCK } {
                moved |= how == Wait::Drive && self.drive_some(round);
                if poll(false)? {
                    return Ok(true);
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            quiet_since = if moved { now } else { quiet_since };
            if now - *checked >= slice || now - quiet_since >= patience {
                return Ok(false);
            }
            if now - quiet_since >= yields_from {
                std::thread::yield_now();
            }
        }
    }
}

/// Sets a flag without taking its cache line from other cores if it is set already.
#[inline]
fn set(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}
