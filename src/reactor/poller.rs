//! The descriptors that a node watches, and the streams and devices behind them.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use crate::error::{Error, Result};
use crate::sys::lock;

const MAX_DEVICES: usize = 64;

/// Names a watched descriptor. No two are the same in a process, so one also tells a session from every other.
pub(crate) type Token = u64;
const WAKE: Token = 0;
const STREAMS: Token = 1;
const FIRST_DEVICE: Token = 2;
const FIRST_FREE: Token = FIRST_DEVICE + MAX_DEVICES as u64;

pub(crate) fn new_token() -> Token {
    static NEXT: AtomicU64 = AtomicU64::new(FIRST_FREE);
    NEXT.fetch_add(1, Relaxed)
}

/// A socket that some thread must serve when it is ready, or memory beside one that may ask to be polled instead.
pub(crate) trait Stream: Send + Sync {
    /// Does what can be done without blocking, and says whether that was anything. If it `is_signalled`, its socket
    /// has been found ready.
    fn serve(&self, is_signalled: bool) -> bool;
    /// Stops being polled, unless it has something to do.
    fn arm(&self);
    /// Keeps time. `elapsed` has passed since the last call, and the next comes within `period`.
    fn tick(&self, elapsed: Duration, period: Duration);
}

/// A device whose completions some thread must collect.
pub(crate) trait Device: Send + Sync {
    /// Applies the notifications that have arrived. Unless `surely`, it leaves them to a thread already at it.
    fn collect(&self, surely: bool) -> bool;
    /// Has the next notification make a descriptor readable.
    fn arm(&self);
    /// Whether its senders stall after a few notifications that nobody collects.
    fn runs_dry(&self) -> bool;
    /// Takes the events behind its readable descriptors, and says whether a port may have changed.
    fn take_events(&self) -> bool;
}

/// What has become ready while the progress thread slept.
pub(super) enum Ready {
    Streams,
    Device(Arc<dyn Device>),
    /// A descriptor that was given to [`Poller::watch`].
    Other(Token),
}

/// Two epoll sets. The progress thread sleeps on the main one, which holds the set of all streams as one descriptor.
///
/// So one call takes every stream away from the progress thread, for a waiting thread to serve.
pub(crate) struct Poller {
    stream_count: AtomicUsize,
    /// The stream that last had something to do. Asking it directly saves a system call.
    last_busy: AtomicU64,
    /// Streams with output that can wait for a tick, or for some thread to wait.
    deferred: Mutex<Vec<Token>>,
    has_deferred: AtomicBool,
    /// Streams whose sockets will not say when they have something to do. While there are any, the progress thread
    /// sleeps only under a lease, and then for a tick.
    polled: Mutex<Vec<Token>>,
    has_polled: AtomicBool,
    streams: Mutex<BTreeMap<Token, Weak<dyn Stream>>>,
    devices: [OnceLock<Weak<dyn Device>>; MAX_DEVICES],
    main_set: OwnedFd,
    stream_set: OwnedFd,
    wake: OwnedFd,
}

impl Poller {
    pub(super) fn new() -> Result<Self> {
        let failed = |call| move |cause| Error::os("start a node", call, cause);
        let new_set = || epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed("epoll_create1"));
        let poller = Self {
            stream_count: AtomicUsize::new(0),
            last_busy: AtomicU64::new(WAKE),
            deferred: Mutex::new(Vec::with_capacity(64)),
            has_deferred: AtomicBool::new(false),
            polled: Mutex::new(Vec::with_capacity(64)),
            has_polled: AtomicBool::new(false),
            streams: Mutex::default(),
            devices: [const { OnceLock::new() }; MAX_DEVICES],
            main_set: new_set()?,
            stream_set: new_set()?,
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed("eventfd"))?,
        };
        poller.watch(poller.wake.as_fd(), WAKE)?;
        poller.watch(poller.stream_set.as_fd(), STREAMS)?;
        Ok(poller)
    }

    /// Ends the progress thread's sleep.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Has the progress thread hear of `token` while `socket` is readable.
    pub fn watch(&self, socket: BorrowedFd<'_>, token: Token) -> Result<()> {
        add(&self.main_set, socket, token, EventFlags::IN)
    }

    /// As [`watch`](Self::watch), for a socket that another thread will read.
    pub(super) fn watch_once(&self, socket: BorrowedFd<'_>, token: Token) -> Result<()> {
        add(&self.main_set, socket, token, EventFlags::IN | EventFlags::ONESHOT)
    }

    pub fn rewatch(&self, socket: BorrowedFd<'_>, token: Token, interest: EventFlags) {
        let _ = epoll::modify(&self.main_set, socket, EventData::new_u64(token), interest);
    }

    pub fn unwatch(&self, socket: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.main_set, socket);
    }

    /// Sleeps for up to `limit`, and calls `each` for what is ready.
    pub(super) fn sleep(&self, limit: Duration, mut each: impl FnMut(Ready)) {
        let mut events = [MaybeUninit::uninit(); 64];
        let limit = Timespec::try_from(limit).ok();
        let Ok((ready, _)) = epoll::wait(&self.main_set, &mut events, limit.as_ref()) else { return };
        for event in ready {
            match { event.data }.u64() {
                WAKE => _ = rustix::io::read(&self.wake, &mut [0; 8]),
                STREAMS => each(Ready::Streams),
                token @ FIRST_DEVICE..FIRST_FREE => {
                    let slot = &self.devices[(token - FIRST_DEVICE) as usize];
                    if let Some(device) = slot.get().and_then(Weak::upgrade) {
                        each(Ready::Device(device));
                    }
                }
                token => each(Ready::Other(token)),
            }
        }
    }

    pub fn add_stream(&self, socket: BorrowedFd<'_>, token: Token, stream: Weak<dyn Stream>) -> Result<()> {
        lock(&self.streams).insert(token, stream);
        self.stream_count.fetch_add(1, Relaxed);
        add(&self.stream_set, socket, token, EventFlags::IN)
    }

    pub fn set_interest(&self, socket: BorrowedFd<'_>, token: Token, interest: EventFlags) {
        let _ = epoll::modify(&self.stream_set, socket, EventData::new_u64(token), interest);
    }

    pub fn remove_stream(&self, socket: BorrowedFd<'_>, token: Token) {
        let _ = epoll::delete(&self.stream_set, socket);
        self.stop_polling(token);
        if lock(&self.streams).remove(&token).is_some() {
            self.stream_count.fetch_sub(1, Relaxed);
        }
    }

    pub(super) fn has_streams(&self) -> bool {
        self.stream_count.load(Relaxed) > 0
    }

    /// Says whether a stream that is ready wakes the progress thread.
    pub(super) fn watch_streams(&self, is_watched: bool) {
        let interest = if is_watched { EventFlags::IN } else { EventFlags::empty() };
        self.rewatch(self.stream_set.as_fd(), STREAMS, interest);
    }

    /// Serves the streams that are ready, and says whether any had something to do.
    pub(super) fn serve_streams(&self) -> bool {
        if !self.has_streams() {
            return false;
        }
        let mut moved = self.serve_polled();
        let mut events = [MaybeUninit::uninit(); 16];
        if let Ok((ready, _)) = epoll::wait(&self.stream_set, &mut events, Some(&Timespec::default())) {
            for event in ready {
                moved |= self.serve_stream({ event.data }.u64(), true);
            }
        }
        moved
    }

    pub fn start_polling(&self, token: Token) {
        let mut polled = lock(&self.polled);
        polled.push(token);
        if !self.has_polled.swap(true, Relaxed) {
            self.wake();
        }
    }

    pub fn stop_polling(&self, token: Token) {
        let mut polled = lock(&self.polled);
        polled.retain(|&other| other != token);
        self.has_polled.store(!polled.is_empty(), Relaxed);
    }

    pub(super) fn has_polled(&self) -> bool {
        self.has_polled.load(Relaxed)
    }

    pub(super) fn serve_polled(&self) -> bool {
        let mut moved = false;
        self.for_each_polled(|token| moved |= self.serve_stream(token, false));
        moved
    }

    pub(super) fn arm_polled(&self) {
        self.for_each_polled(|token| {
            if let Some(stream) = self.stream(token) {
                stream.arm();
            }
        });
    }

    /// It goes from the last to the first, so that a removal meanwhile makes it miss none.
    fn for_each_polled(&self, mut visit: impl FnMut(Token)) {
        let count = if self.has_polled() { lock(&self.polled).len() } else { 0 };
        for index in (0..count).rev() {
            let token = lock(&self.polled).get(index).copied();
            if let Some(token) = token {
                visit(token);
            }
        }
    }

    /// Serves only the stream that was last busy, or all if none has been.
    pub(super) fn serve_last_busy(&self) -> bool {
        match self.last_busy.load(Relaxed) {
            WAKE => self.serve_streams(),
            token => self.serve_stream(token, false),
        }
    }

    fn stream(&self, token: Token) -> Option<Arc<dyn Stream>> {
        lock(&self.streams).get(&token).and_then(Weak::upgrade)
    }

    fn serve_stream(&self, token: Token, is_signalled: bool) -> bool {
        let moved = self.stream(token).is_some_and(|stream| stream.serve(is_signalled));
        if moved {
            self.last_busy.store(token, Relaxed);
        }
        moved
    }

    pub fn tick_streams(&self, elapsed: Duration, period: Duration) {
        let streams: Vec<_> = lock(&self.streams).values().filter_map(Weak::upgrade).collect();
        for stream in streams {
            stream.tick(elapsed, period);
        }
    }

    /// Has a stream served within a tick.
    pub fn defer(&self, token: Token) {
        let mut deferred = lock(&self.deferred);
        if !deferred.contains(&token) {
            deferred.push(token);
        }
        if !self.has_deferred.swap(true, Relaxed) {
            self.wake();
        }
    }

    pub(super) fn has_deferred(&self) -> bool {
        self.has_deferred.load(Relaxed)
    }

    pub(super) fn serve_deferred(&self) {
        while self.has_deferred.load(Relaxed) {
            let mut deferred = lock(&self.deferred);
            let token = deferred.pop();
            let was_last = deferred.is_empty();
            self.has_deferred.store(!was_last, Relaxed);
            drop(deferred);
            if let Some(token) = token {
                self.serve_stream(token, false);
            }
            if was_last {
                break;
            }
        }
    }

    pub fn add_device(&self, device: Weak<dyn Device>, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let index = self.devices.iter().position(|slot| slot.set(device.clone()).is_ok());
        let index = index.ok_or_else(|| Error::Exhausted(format!("a node uses at most {MAX_DEVICES} RDMA devices")))?;
        descriptors.iter().try_for_each(|&descriptor| self.watch(descriptor, FIRST_DEVICE + index as u64))
    }

    pub(super) fn has_devices(&self) -> bool {
        self.devices[0].get().is_some()
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = Arc<dyn Device>> {
        self.devices.iter().map_while(OnceLock::get).filter_map(Weak::upgrade)
    }

    /// Applies the notifications that devices have received. See [`Device::collect`] for `surely`.
    #[inline]
    pub(super) fn collect(&self, surely: bool) -> bool {
        let mut moved = false;
        for device in self.devices() {
            moved |= device.collect(surely);
        }
        moved
    }
}

fn add(set: &OwnedFd, socket: BorrowedFd<'_>, token: Token, interest: EventFlags) -> Result<()> {
    let added = epoll::add(set, socket, EventData::new_u64(token), interest);
    added.map_err(|cause| Error::os("watch a socket", "epoll_ctl", cause))
}
