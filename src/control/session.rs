//! The connection with one peer: its messages, its calls and its liveness.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::Core;
use super::endpoints::Served;
use super::exports::Exports;
use super::handshake::Key;
use super::imports::Imports;
use super::jobs::Generations;
use super::liveness::Vitals;
use super::message::{Failure, Identity, Message, Reply, Request};
use super::queues::Queues;
use super::shutdown::Parting;
use super::socket::{ControlSocket, Received};
use crate::error::{Error, Result};
use crate::reactor::Token;
use crate::registry::{Table, User};
use crate::sys::{Socket, finally, lock};
use crate::transport::{Domain, Route};

/// How much of the reason that a peer gives for leaving goes into errors and logs.
const MAX_REASON: usize = 4096;

/// A control connection that has been through its handshake.
pub(super) struct Connection {
    pub socket: Socket,
    pub far_end: Option<Socket>,
    pub key: Key,
    pub dialled: Option<SocketAddr>,
    pub is_local: bool,
}

type Answer = (Result<Reply, Failure>, Option<OwnedFd>);

/// What errors call a peer.
#[derive(Clone, Default)]
struct Label {
    text: Option<String>,
    rank: Option<usize>,
}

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
    pub(super) route: OnceLock<Box<dyn Route>>,
    pub(super) wire: Mutex<Option<ControlSocket>>,
    pub(super) parting: Parting,
    pub(super) imports: Mutex<Imports>,
    pub(super) exports: Mutex<Exports>,
    pub(super) queues: Mutex<Queues>,
    pub(super) served: Mutex<Served>,
    pub(super) calls: Mutex<HashMap<u64, Option<Answer>>>,
    pub(super) is_watching: AtomicBool,
    pub(super) vitals: Vitals,
    pub(super) generations: Mutex<Generations>,
    label: Mutex<Label>,
    next_id: AtomicU64,
}

impl Session {
    pub(super) fn new(core: &Arc<Core>, peer: Identity, connection: Connection) -> Arc<Self> {
        let token = crate::reactor::new_token();
        Arc::new_cyclic(|me| Self {
            core: core.clone(),
            peer,
            user: core.registry.add_user(),
            me: me.clone(),
            token,
            key: connection.key,
            dialled: connection.dialled,
            is_local: connection.is_local,
            route: OnceLock::new(),
            wire: Mutex::new(Some(ControlSocket::new(
                connection.socket,
                connection.far_end,
                core.reactor.clone(),
                token,
            ))),
            parting: Parting::default(),
            imports: Mutex::default(),
            exports: Mutex::default(),
            queues: Mutex::default(),
            served: Mutex::default(),
            calls: Mutex::default(),
            is_watching: AtomicBool::new(false),
            vitals: Vitals::default(),
            generations: Mutex::default(),
            label: Mutex::default(),
            // The two sides name sockets in one space, so each keeps to its own half.
            next_id: AtomicU64::new(u64::from(connection.dialled.is_some()) << 63),
        })
    }

    /// Starts serving a session that is in the table of peers.
    pub(super) fn start(&self) {
        // Before anything can be received, so that no answer of ours precedes the table.
        let shared = self.is_local.then(|| self.core.transports.propose_local()).transpose();
        let started = shared.and_then(|table| {
            if let Some((proposal, table)) = table {
                self.send_with(&Message::Ready(proposal), Some(table));
            }
            lock(&self.wire).as_ref().map_or(Ok(()), ControlSocket::watch)
        });
        if let Err(error) = started.and_then(|()| self.core.check_running()) {
            self.abandon(error.clone(), &error.to_string());
            self.hung_up();
        }
        // The peer may want to hear from us more often than the others do.
        self.core.reactor.poller.wake();
    }

    pub(super) fn arc(&self) -> Arc<Self> {
        self.me.upgrade().expect("a session is used only through its Arc")
    }

    /// The route, once the two sides have settled on one.
    pub fn route(&self) -> Option<&dyn Route> {
        self.route.get().map(Box::as_ref)
    }

    /// The device through which this peer reaches us, if there is one.
    pub fn domain(&self) -> Result<Option<Arc<dyn Domain>>> {
        self.route().map_or(Ok(None), Route::domain)
    }

    pub fn is_connected(&self) -> bool {
        self.is_open() && self.route().is_some()
    }

    /// A shm peer's counters.
    pub fn counters(&self) -> Result<Arc<Table>> {
        self.route().and_then(Route::peer_counters).ok_or_else(|| self.error())
    }

    pub fn set_label(&self, label: String) {
        lock(&self.label).text = Some(label);
    }

    /// Names the peer by its rank in a job, or with `None` says that it has none any more.
    pub(super) fn set_rank(&self, rank: Option<usize>) {
        let mut label = lock(&self.label);
        let of_rank = |rank: Option<usize>| rank.map(|rank| format!("rank {rank}"));
        if rank.is_some() || label.text == of_rank(label.rank) {
            label.text = of_rank(rank);
        }
        label.rank = rank;
    }

    fn label(&self) -> Label {
        // In a forked child the lock may be held by a thread that no longer exists.
        if self.core.reactor.epoch.is_current() { lock(&self.label).clone() } else { Default::default() }
    }

    /// The error that says that this peer is lost.
    pub fn loss(&self, reason: impl Into<String>) -> Error {
        let (peer_id, rank) = (Some(self.peer.id), self.label().rank);
        Error::PeerLost { peer: self.name(), reason: reason.into(), peer_id, rank }
    }

    /// How errors and logs name the peer.
    pub fn name(&self) -> String {
        let Identity { host, pid, address, .. } = &self.peer;
        let label = self.label().text.unwrap_or_else(|| "the peer".into());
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
        let answered = || self.unless_ended(|| lock(&self.calls).get_mut(&id).and_then(Option::take));
        let (reply, descriptor) = finally(
            &mut (),
            |()| self.core.wait(|| format!("{} from {}", what(), self.name()), answered),
            |(), answer| {
                lock(&self.calls).remove(&id);
                answer
            },
        )?;
        Ok((reply.map_err(|failure| self.check().err().unwrap_or_else(|| failure.at(self)))?, descriptor))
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
            self.vitals.note_reception();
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
                lock(&self.wire).iter_mut().for_each(ControlSocket::skip_input)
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
        self.core.news.wake();
    }

    fn handle(&self, (message, descriptor): Received) {
        match message {
            Message::Ready(choice) => self.on_choice(&choice, descriptor),
            Message::Ping => {}
            Message::Delivering => self.on_delivering(),
            Message::Job { label, news } => self.core.jobs.receive(&self.arc(), label, news),
            Message::Goodbye => self.on_goodbye(),
            Message::Abandon(reason) => self.end_because(&reason[..reason.floor_char_boundary(MAX_REASON)]),
            Message::Call { id, request } => self.serve(id, request, descriptor),
            Message::Reply { id, reply } => {
                if let Some(answer) = lock(&self.calls).get_mut(&id) {
                    *answer = Some((reply, descriptor));
                }
            }
            Message::Published => lock(&self.imports).publications += 1,
            Message::Revoke { segment } => self.on_revoke(segment),
            Message::Revoked { segment } => self.on_revoked(segment),
            Message::CloseQueue { queue, how } => self.on_close_queue(queue, how),
            Message::ReaderGone { queue } => lock(&self.queues).reader_gone(queue),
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
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.core.reactor.epoch.is_current() {
            self.core.registry.remove_user(self.user);
        }
    }
}
