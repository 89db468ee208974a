//! Reaching another node. All of it runs on the caller's thread.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::SockAddr;

use super::core::local_name;
use super::handshake::{self, CHALLENGE, Challenge, Key, MAX_INTRODUCTION, Refusal};
use super::message::{self, Message};
use super::session::Connection;
use super::{Core, Session, address};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::SpanMut;
use crate::sys::{Deadline, Socket, detached, lock, on_unwind, random};

/// An address that says nothing for this long is dialled afresh.
const ATTEMPT: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long past its deadline a dial waits for the last step of a connection that is made.
const LAST_STEP: Duration = Duration::from_millis(200);

/// Why an attempt failed.
enum Miss {
    /// Nothing listens there, or not the node that was meant.
    Absent(String),
    /// Another attempt may do better.
    Retry(String),
    Fatal(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

struct Dialler<'a> {
    core: &'a Arc<Core>,
    deadline: Deadline,
    /// The address, for messages.
    text: String,
    started: Instant,
}

/// A connection that has given its challenge.
struct Answered {
    socket: Socket,
    challenge: Challenge,
    index: usize,
}

/// What the caller knows of the node that it connects to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Callee {
    /// It may not be up yet.
    Awaited,
    /// It has been up, so a refusal means that it has gone. If it called this node first, that session is the answer.
    Known,
    /// It has been up, and a session that has ended will not do.
    Present,
}

pub(crate) fn connect(core: &Arc<Core>, text: &str, callee: Callee) -> Result<Arc<Session>> {
    dial(core, text, callee).inspect_err(|error| tracing::info!(%error, "could not connect"))
}

fn dial(core: &Arc<Core>, text: &str, callee: Callee) -> Result<Arc<Session>> {
    let known = callee == Callee::Known;
    let address = Address::parse(text)?;
    if address.endpoints.iter().any(|endpoint| endpoint.port == 0) {
        return Err(Error::InvalidArgument(format!("cannot connect to {text:?}: port 0 is for listening")));
    }
    let mut dialler = Dialler::new(core, address.to_string());
    let (mut node, mut pause, began) = (address.node, Duration::from_millis(1), Instant::now());
    let mut problem = "no answer".to_owned();
    loop {
        core.check_running()?;
        if let Some(session) = dialler.existing(node, known)? {
            return Ok(session);
        }
        dialler.started = Instant::now();
        let is_gone = match dialler.deadline.enter(|| dialler.attempt(&address, &mut node)) {
            Ok(Some(session)) => return Ok(session),
            Ok(None) => false,
            Err(Miss::Fatal(error)) => return Err(error),
            Err(Miss::Absent(reason)) => {
                problem = reason;
                true
            }
            Err(Miss::Retry(reason)) => {
                problem = reason;
                began.elapsed() > core.settings.liveness
            }
        };
        // Its own call may have won over ours, and it may even have left since.
        if let Some(session) =
            dialler.existing(node, known || callee == Callee::Awaited && is_gone && node.is_some())?
        {
            return Ok(session);
        }
        if is_gone && callee != Callee::Awaited {
            return Err(Error::PeerLost {
                peer: format!("the node at {}", dialler.text),
                reason: problem,
                peer_id: node,
                rank: None,
            });
        }
        // Ranks that start together should not retry together.
        let jitter = pause.mul_f32(f32::from(random::<1>()?[0]) / 255.0);
        dialler.deadline.pause((pause + jitter) / 2, || format!("a connection to {} ({problem})", dialler.text))?;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// A data connection to a peer that we dialled, which that peer has parked under `id`.
pub(super) fn attach(session: &Session, to: SocketAddr, id: u64) -> Result<Socket> {
    let core = &session.core;
    let mut dialler = Dialler::new(core, session.name());
    loop {
        dialler.started = Instant::now();
        let is_peer = |challenge: &Challenge| (challenge.node == session.peer.id).then_some(true);
        let attempt =
            dialler.race(&[to.into()], is_peer, Some(session)).and_then(|Answered { socket, challenge, .. }| {
                let binding = handshake::binding(&session.key, &dialler.authenticate(&socket, &challenge)?);
                match dialler.introduce(&socket, &Message::Attach { node: core.identity.id, socket: id, binding })? {
                    Message::Attached => Ok(socket),
                    _ => Err(Miss::Retry("it did not take the connection".into())),
                }
            });
        // If the peer has gone, its control connection says so soon, and better.
        match attempt {
            Ok(socket) => return Ok(socket),
            Err(Miss::Fatal(error)) => return Err(error),
            Err(Miss::Absent(problem) | Miss::Retry(problem)) => {
                let what = || format!("a data connection to {} ({problem})", dialler.text);
                dialler.deadline.pause(Duration::from_millis(10), what)?;
            }
        }
        session.check()?;
    }
}

impl<'a> Dialler<'a> {
    fn new(core: &'a Arc<Core>, text: String) -> Self {
        Self { core, deadline: Deadline::after(core.settings.timeout), text, started: Instant::now() }
    }

    /// The session that we have with that node, once its transport is settled.
    fn existing(&self, node: Option<u64>, known: bool) -> Result<Option<Arc<Session>>> {
        let matches =
            |session: &Session| node.map_or(known && session.peer.address == self.text, |id| session.peer.id == id);
        let peers = lock(&self.core.peers);
        let live = match node {
            Some(id) => peers.live.get(&id),
            None => peers.live.values().find(|session| matches(session)),
        };
        let found = live.cloned().or_else(|| if known { peers.departed(matches) } else { None });
        drop(peers);
        let Some(session) = found.filter(|session| known || session.is_open()) else { return Ok(None) };
        let settled = || Ok((session.route().is_some() || session.has_ended()).then_some(()));
        self.deadline.enter(|| self.core.wait(|| format!("{} to choose a transport", session.name()), settled))?;
        Ok(session.route().is_some().then_some(session))
    }

    /// Sets `node` once it is known. Gives `None` if some other call is making the session.
    fn attempt(&self, address: &Address, node: &mut Option<u64>) -> Result<Option<Arc<Session>>, Miss> {
        let own = &self.core.identity;
        if address.node.map_or(self.text == own.address, |id| id == own.id) {
            *node = Some(own.id);
            return self.introduce_to_self();
        }
        let (mut places, mut unresolved) = (Vec::new(), None);
        for endpoint in &address.endpoints {
            match address::resolve(endpoint, &self.deadline)? {
                Ok(found) => places.extend(found),
                Err(reason) => unresolved = Some(reason),
            }
        }
        if let Some(reason) = unresolved.filter(|_| places.is_empty()) {
            return Err(Miss::Absent(reason));
        }
        // Hosts often share an address, such as that of a container bridge, which then leads to the wrong node.
        let advertised = handshake::fingerprint(&self.text);
        let judge = |challenge: &Challenge| match address.node {
            Some(id) => (id == challenge.node).then_some(true),
            None => Some(address.endpoints.len() == 1 || challenge.fingerprint == advertised),
        };
        let remote = self.race(&places.iter().map(|&place| place.into()).collect::<Vec<_>>(), judge, None)?;
        let (id, dialled) = (remote.challenge.node, Some(places[remote.index]));
        *node = Some(id);
        if id == own.id {
            return self.introduce_to_self();
        }
        let (key, socket, is_local) = match self.reach_locally(id)? {
            Some((key, socket)) => (key, socket, true),
            None => (self.authenticate(&remote.socket, &remote.challenge)?, remote.socket, false),
        };
        self.as_only_dialler(id, || match self.introduce(&socket, &Message::Hello(own.clone()))? {
            Message::Welcome(mut peer) if peer.id == id => {
                peer.age.at = self.started;
                Ok(Session::new(self.core, peer, Connection { socket, far_end: None, key, dialled, is_local }))
            }
            _ => Err(Miss::Retry("it is still busy with another connection to this node".into())),
        })
    }

    fn reach_locally(&self, id: u64) -> Result<Option<(Key, Socket)>, Miss> {
        let (true, Ok(name)) = (self.core.offers_shm, local_name(id)) else {
            return Ok(None);
        };
        let is_own = |challenge: &Challenge| challenge.node == id && challenge.fingerprint == handshake::LOCAL;
        match self.race(&[name], |challenge| is_own(challenge).then_some(true), None) {
            Ok(local) => Ok(Some((self.authenticate(&local.socket, &local.challenge)?, local.socket))),
            Err(Miss::Absent(_)) => Ok(None),
            Err(miss) => Err(miss),
        }
    }

    fn introduce_to_self(&self) -> Result<Option<Arc<Session>>, Miss> {
        let core = self.core;
        self.as_only_dialler(core.identity.id, || {
            let (socket, far_end) =
                Socket::pair().map_err(|cause| Error::os("connect a node to itself", "socketpair", cause))?;
            let (dialled, is_local) = (Some(address::from_here(core.bound)), core.offers_shm);
            let connection = Connection { socket, far_end: Some(far_end), key: random()?, dialled, is_local };
            Ok(Session::new(core, core.identity.clone(), connection))
        })
    }

    /// Makes a session with `make` and settles its transport, unless there is or will be another with that node.
    fn as_only_dialler(
        &self,
        id: u64,
        make: impl FnOnce() -> Result<Arc<Session>, Miss>,
    ) -> Result<Option<Arc<Session>>, Miss> {
        let mut peers = lock(&self.core.peers);
        if peers.live.contains_key(&id) || !peers.dialling.insert(id) {
            return Ok(None);
        }
        drop(peers);
        let made = on_unwind(&mut (), |()| make(), |()| _ = lock(&self.core.peers).dialling.remove(&id));
        let mut peers = lock(&self.core.peers);
        peers.dialling.remove(&id);
        let session = made?;
        // Under the lock, so that a close either finds this session or has refused it.
        self.core.check_running()?;
        let replaced = peers.insert(&session);
        drop(peers);
        replaced.inspect(|replaced| replaced.end_because("it has connected again"));
        session.start();
        let settled = || session.unless_ended(|| session.route().map(drop));
        let answered = || self.core.wait(|| format!("{} to answer", session.name()), settled);
        // The peer already uses the session. Its answer is on its way, and a caller that gave up now would never
        // find the messages of a peer that then leaves.
        let answered_late = |error| {
            if detached(LAST_STEP, answered).is_ok() && error != Error::Interrupted { Ok(()) } else { Err(error) }
        };
        match session.negotiate().and_then(|()| answered().or_else(answered_late)) {
            Ok(()) => Ok(Some(session)),
            Err(error) if error.kind() == ErrorKind::PeerLost => Err(Miss::Retry(error.to_string())),
            Err(error) => Err(Miss::Fatal(error)),
        }
    }

    /// Dials all `places` at once. `judge` says of each challenge that it is the one (`true`), that it will do if no
    /// better comes (`false`), or that it is from another node.
    fn race(
        &self,
        places: &[SockAddr],
        judge: impl Fn(&Challenge) -> Option<bool>,
        session: Option<&Session>,
    ) -> Result<Answered, Miss> {
        let (mut racing, mut miss, mut second_best) = (Vec::new(), Miss::Absent("it has no address".into()), None);
        let mut note = |new: Miss| match (&miss, &new) {
            (Miss::Fatal(_), _) | (Miss::Retry(_), Miss::Absent(_)) => {}
            _ => miss = new,
        };
        for (index, place) in places.iter().enumerate() {
            match Socket::new(place.domain()).and_then(|socket| start_connecting(socket, place)) {
                Ok(socket) => racing.push((index, socket, [0; CHALLENGE], 0)),
                Err(cause) => note(self.failed(cause)),
            }
        }
        while !racing.is_empty() {
            if let Err(late) = self.wait_for_input(racing.iter().map(|(_, socket, ..)| socket)) {
                note(late);
                break;
            }
            session.map_or(Ok(()), Session::check)?;
            for (index, socket, mut bytes, filled) in std::mem::take(&mut racing) {
                let read = socket.receive_span(SpanMut::new(&mut bytes[filled..])).map_err(|cause| self.failed(cause));
                let checked = read.and_then(|count| {
                    handshake::check_preamble(&bytes[..filled + count]).map_err(|why| self.refused(why))?;
                    Ok(filled + count)
                });
                match checked.map(|filled| (filled, Challenge::decode(&bytes))) {
                    Ok((CHALLENGE, Ok(challenge))) => match judge(&challenge) {
                        Some(true) => return Ok(Answered { socket, challenge, index }),
                        Some(false) => second_best = second_best.or(Some(Answered { socket, challenge, index })),
                        None => note(Miss::Absent("another node listens there now".into())),
                    },
                    Ok((filled, _)) => racing.push((index, socket, bytes, filled)),
                    Err(failure) => note(failure),
                }
            }
            if second_best.is_some() && self.started.elapsed() > Duration::from_secs(1) {
                break;
            }
        }
        second_best.ok_or(miss)
    }

    fn authenticate(&self, socket: &Socket, challenge: &Challenge) -> Result<Key, Miss> {
        let (nonce, mut verdict) = (random()?, [0; handshake::VERDICT]);
        self.send(socket, &challenge.answer(&self.core.secret, &nonce))?;
        self.receive(socket, &mut verdict)?;
        challenge.conclude(&self.core.secret, &nonce, &verdict).map_err(|why| self.refused(why))
    }

    /// Reads no more than the answer, since what follows is the session's.
    fn introduce(&self, socket: &Socket, introduction: &Message) -> Result<Message, Miss> {
        self.send(socket, &message::encode(introduction, false))?;
        let mut header = [0; message::HEADER];
        self.receive(socket, &mut header)?;
        let mut body = vec![0; message::parse_header(header).0.min(MAX_INTRODUCTION)];
        self.receive(socket, &mut body)?;
        message::decode(&body).ok_or_else(|| self.refused(Refusal::Malformed))
    }

    fn send(&self, socket: &Socket, bytes: &[u8]) -> Result<(), Miss> {
        socket.send_whole(bytes).map_err(|cause| self.failed(cause))
    }

    fn receive(&self, socket: &Socket, mut into: &mut [u8]) -> Result<(), Miss> {
        while !into.is_empty() {
            self.wait_for_input([socket].into_iter())?;
            let count = socket.receive_span(SpanMut::new(into)).map_err(|cause| self.failed(cause))?;
            into = &mut into[count..];
        }
        Ok(())
    }

    /// Returns when some socket is ready, or a slice of time has passed.
    fn wait_for_input<'s>(&self, sockets: impl Iterator<Item = &'s Socket>) -> Result<(), Miss> {
        let mut sockets: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        if rustix::event::poll(&mut sockets, Timespec::try_from(self.deadline.slice()).ok().as_ref())
            .is_ok_and(|n| n > 0)
        {
            return Ok(());
        }
        self.core.check_running()?;
        match self.deadline.check(String::new) {
            Err(Error::Interrupted) => Err(Error::Interrupted.into()),
            Ok(()) if self.started.elapsed() < ATTEMPT.min(self.core.settings.liveness) => Ok(()),
            _ => Err(Miss::Retry("no answer".into())),
        }
    }

    fn failed(&self, cause: io::Error) -> Miss {
        match (cause.kind(), cause.raw_os_error()) {
            (_, Some(libc::EMFILE | libc::ENFILE)) => {
                Miss::Fatal(Error::os(format_args!("connect to {}", self.text), "socket", cause))
            }
            (io::ErrorKind::ConnectionRefused | io::ErrorKind::NetworkUnreachable, _)
            | (_, Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL)) => Miss::Absent(cause.to_string()),
            (io::ErrorKind::UnexpectedEof, _) => Miss::Retry("it hung up".into()),
            _ => Miss::Retry(cause.to_string()),
        }
    }

    fn refused(&self, why: Refusal) -> Miss {
        let message = format!("cannot connect to {}: {why}", self.text);
        Miss::Fatal(if why == Refusal::WrongSecret { Error::AccessDenied(message) } else { Error::Protocol(message) })
    }
}

fn start_connecting(socket: Socket, place: &SockAddr) -> io::Result<Socket> {
    // Otherwise the port that the kernel picks for this end could not be listened on for a minute after.
    socket.set_reuse_address(!place.is_unix())?;
    match socket.connect(place) {
        Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
        // Dialling a local port that nobody listens on can pick that very port, and connect to itself.
        _ if socket.local_addr()?.as_socket().is_some_and(|own| Some(own) == place.as_socket()) => {
            Err(io::ErrorKind::ConnectionRefused.into())
        }
        _ => Ok(socket),
    }
}
