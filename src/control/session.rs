//! The connection with one peer: its messages, its calls and its liveness.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::Core;
use super::directory::Directory;
use super::handshake::Key;
use super::lanes::Lanes;
use super::message::{Choice, Failure, Identity, Message, Reply, Request};
use super::quarantine::Loans;
use super::serve::Served;
use super::shutdown::Parting;
use super::wire::{Received, Wire};
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::memory::{Socket, lock};
use crate::registry::{Table, User};
use crate::transport::Token;
use crate::transport::verbs::Route;

/// How much of the reason that a peer gives for leaving goes into errors and logs.
const MAX_REASON: usize = 4096;

/// The transport that a session has settled on.
pub(crate) enum Path {
    Shm,
    Verbs(Route),
    Tcp { fallback: Option<String> },
}

impl Path {
    pub fn transport(&self) -> Transport {
        match self {
            Self::Shm => Transport::Shm,
            Self::Verbs(_) => Transport::Verbs,
            Self::Tcp { .. } => Transport::Tcp,
        }
    }
}

/// A control connection that has been through its handshake.
pub(super) struct Connection {
    pub socket: Socket,
    pub far_end: Option<Socket>,
    pub key: Key,
    pub dialled: Option<SocketAddr>,
    pub is_local: bool,
}

type Answer = (Result<Reply, Failure>, Option<OwnedFd>);

pub(crate) struct Session {
    pub core: Arc<Core>,
    pub peer: Identity,
    /// Marks local memory as used by this session's queues.
    pub user: User,
    pub(super) me: Weak<Self>,
    pub token: Token,
    pub(super) key: Key,
    /// Where we reached the peer, if it was we who dialled.
    pub(super) dialled: Option<SocketAddr>,
    /// The control socket is a Unix socket, so the transport is shm and the peer may map our memory.
    pub is_local: bool,
    pub(super) path: OnceLock<Path>,
    pub(super) counters: Mutex<Option<Arc<Table>>>,
    pub(super) wire: Mutex<Option<Wire>>,
    pub(super) parting: Parting,
    pub(super) directory: Mutex<Directory>,
    pub(super) loans: Mutex<Loans>,
    pub(super) lanes: Mutex<Lanes>,
    pub(super) served: Mutex<Served>,
    pub(super) calls: Mutex<HashMap<u64, Option<Answer>>>,
    pub(super) is_watching: AtomicBool,
    /// How often bytes have come on the control socket.
    pub(super) receptions: AtomicU64,
    label: Mutex<Option<String>>,
    next_id: AtomicU64,
    /// Microseconds since we last heard from the peer, and since we last pinged it.
    silence: AtomicU64,
    since_ping: AtomicU64,
}

impl Session {
    pub(super) fn new(core: &Arc<Core>, peer: Identity, connection: Connection) -> Arc<Self> {
        let token = core.pump.token();
        Arc::new_cyclic(|me| Self {
            core: core.clone(),
            peer,
            user: core.registry.user(token),
            me: me.clone(),
            token,
            key: connection.key,
            dialled: connection.dialled,
            is_local: connection.is_local,
            path: OnceLock::new(),
            counters: Mutex::default(),
            wire: Mutex::new(Some(Wire::new(connection.socket, connection.far_end, core.pump.clone(), token))),
            parting: Parting::default(),
            directory: Mutex::default(),
            loans: Mutex::default(),
            lanes: Mutex::default(),
            served: Mutex::default(),
            calls: Mutex::default(),
            is_watching: AtomicBool::new(false),
            receptions: AtomicU64::new(0),
            label: Mutex::default(),
            // The two sides name sockets in one space, so each keeps to its own half.
            next_id: AtomicU64::new(u64::from(connection.dialled.is_some()) << 63),
            silence: AtomicU64::new(0),
            since_ping: AtomicU64::new(0),
        })
    }

    /// Starts serving a session that is in the table of peers.
    pub(super) fn start(&self) {
        // Before anything can be received, so that no answer of ours precedes the table.
        let shared = self.is_local.then(|| self.core.registry.table().share()).transpose();
        let started = shared.and_then(|table| {
            table.into_iter().for_each(|table| self.send_with(&Message::Ready(Choice::Shm), Some(table)));
            lock(&self.wire).as_ref().map_or(Ok(()), Wire::watch)
        });
        if let Err(error) = started.and_then(|()| self.core.check_running()) {
            self.abandon(error.clone(), &error.to_string());
            self.hung_up();
        }
        // The peer may want to hear from us more often than the others do.
        self.core.pump.wake();
    }

    pub(super) fn arc(&self) -> Arc<Self> {
        self.me.upgrade().expect("a session is used only through its Arc")
    }

    pub fn path(&self) -> &Path {
        static UNSETTLED: Path = Path::Tcp { fallback: None };
        self.path.get().unwrap_or(&UNSETTLED)
    }

    pub fn is_connected(&self) -> bool {
        self.is_open() && self.path.get().is_some()
    }

    /// A shm peer's counters.
    pub fn counters(&self) -> Result<Arc<Table>> {
        lock(&self.counters).clone().ok_or_else(|| self.error())
    }

    pub fn set_label(&self, label: String) {
        *lock(&self.label) = Some(label);
    }

    /// How errors and logs name the peer.
    pub fn name(&self) -> String {
        let Identity { host, pid, address, .. } = &self.peer;
        // In a forked child the lock may be held by a thread that no longer exists.
        let label = self.core.pump.epoch.is_current().then(|| lock(&self.label).clone()).flatten();
        let label = label.unwrap_or_else(|| "the peer".into());
        format!("{label} (process {pid} on {host}, {})", address.split(',').next().unwrap_or_default())
    }

    pub(super) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(super) fn send(&self, message: &Message) {
        self.send_with(message, None);
    }

    pub(super) fn send_with(&self, message: &Message, descriptor: Option<OwnedFd>) {
        if let Some(wire) = &mut *lock(&self.wire) {
            wire.send(message, descriptor);
        }
    }

    /// Sends a request and waits for the peer's progress thread or worker to answer it.
    pub(super) fn call(
        &self,
        what: &dyn Fn() -> String,
        request: Request,
        descriptor: Option<OwnedFd>,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        self.check()?;
        let id = self.next_id();
        lock(&self.calls).insert(id, None);
        self.send_with(&Message::Call { id, request }, descriptor);
        let answer = self.core.wait(
            || format!("{} from {}", what(), self.name()),
            || self.unless_ended(|| lock(&self.calls).get_mut(&id).and_then(Option::take)),
        );
        lock(&self.calls).remove(&id);
        let (reply, descriptor) = answer?;
        Ok((reply.map_err(|failure| self.check().err().unwrap_or_else(|| failure.at(&self.name())))?, descriptor))
    }

    pub(super) fn reply(&self, id: u64, outcome: Result<(Reply, Option<OwnedFd>)>) {
        match outcome {
            Ok((reply, descriptor)) => self.send_with(&Message::Reply { id, reply: Ok(reply) }, descriptor),
            Err(error) => {
                tracing::debug!(peer = self.name(), %error, "refused a request");
                let is_leaving = !self.is_open() || self.core.check_running().is_err();
                let failure = if is_leaving { Failure::Leaving } else { Failure::new(&error) };
                self.send(&Message::Reply { id, reply: Err(failure) });
            }
        }
    }

    /// Drops a peer that has broken the protocol, and gives the error for it.
    pub fn violated(&self, how: &str) -> Error {
        self.lose(&format!("it broke the protocol: {how}"));
        self.error()
    }

    /// The progress thread calls this when the control socket is ready.
    pub(super) fn on_ready(&self) {
        let mut messages = Vec::new();
        let outcome = lock(&self.wire).as_mut().map_or(Ok(false), |wire| {
            wire.flush();
            wire.receive(&mut messages)
        });
        if matches!(outcome, Ok(true)) {
            self.silence.store(0, Relaxed);
            self.receptions.fetch_add(1, Relaxed);
        }
        for message in messages {
            if !self.has_ended() {
                self.handle(message);
                // One read can hold a thousand requests, each with an answer of megabytes.
                self.drop_if_clogged();
            }
        }
        match outcome {
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData && !self.has_ended() => {
                self.lose(&cause.to_string());
            }
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                lock(&self.wire).iter_mut().for_each(Wire::skip_input)
            }
            Err(cause) => {
                self.end_because(&match cause.kind() {
                    io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                        "its connection closed with no goodbye, so its process has probably died".into()
                    }
                    _ => format!("its connection failed: {cause}"),
                });
                self.hung_up();
            }
        }
        self.core.news.ring();
    }

    fn handle(&self, (message, descriptor): Received) {
        match message {
            Message::Ready(choice) => self.on_choice(choice, descriptor),
            Message::Ping => {}
            Message::Goodbye => self.on_goodbye(),
            Message::Abandon(reason) => self.end_because(&reason[..reason.floor_char_boundary(MAX_REASON)]),
            Message::Call { id, request } => self.serve(id, request, descriptor),
            Message::Reply { id, reply } => {
                if let Some(answer) = lock(&self.calls).get_mut(&id) {
                    *answer = Some((reply, descriptor));
                }
            }
            Message::Published => lock(&self.directory).publications += 1,
            Message::Revoke { segment } => self.on_revoke(segment),
            Message::Revoked { segment } => self.on_revoked(segment),
            Message::CloseQueue { queue, how } => self.on_close_queue(queue, how),
            Message::ReaderGone { queue } => lock(&self.lanes).reader_gone(queue),
            Message::Hello(_)
            | Message::Welcome(_)
            | Message::Duplicate
            | Message::Attach { .. }
            | Message::Attached => {
                self.violated("it repeated its handshake");
            }
        }
    }

    pub(super) fn announce(&self) {
        if self.is_watching.swap(false, SeqCst) {
            self.send(&Message::Published);
        }
    }

    /// How often [`tick`](Self::tick) should be called.
    pub(super) fn tick_period(&self) -> Duration {
        (self.core.settings.liveness.min(self.peer.liveness) / 10).max(Duration::from_millis(10))
    }

    pub(super) fn tick(&self, elapsed: Duration, period: Duration) {
        if self.has_ended() {
            return;
        }
        let advance = |clock: &AtomicU64| {
            let step = elapsed.as_micros() as u64;
            Duration::from_micros(clock.fetch_add(step, Relaxed) + step)
        };
        let limit = self.core.settings.liveness;
        if advance(&self.silence) + period > limit {
            self.lose(&format!("it has been silent for {limit:.1?}, the limit that FARWRITE_LIVENESS sets"));
        } else if advance(&self.since_ping) >= self.tick_period() {
            self.since_ping.store(0, Relaxed);
            self.send(&Message::Ping);
        }
        self.drop_if_clogged();
    }

    fn drop_if_clogged(&self) {
        if !self.has_ended() && lock(&self.wire).as_ref().is_some_and(Wire::is_clogged) {
            self.lose("it does not read its messages");
        }
    }
}
