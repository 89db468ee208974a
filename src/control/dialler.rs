//! The dialler's side of a handshake, for control and data connections alike. Its caller drives it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::SockAddr;

use super::handshake::{self, CHALLENGE, Challenge, MAX_INTRODUCTION, Refusal};
use super::message::{self, Attachment, Key, Message};
use super::{Context, Session};
use crate::error::{Error, Result};
use crate::memory::SpanMut;
use crate::sys::task::is_blocking;
use crate::sys::{Deadline, Socket, random};

/// An address that says nothing for this long is dialled afresh.
const ATTEMPT: Duration = Duration::from_secs(10);
/// Once an address has answered, one that is listed before it gets this long to.
const PREFERENCE: Duration = Duration::from_millis(100);

/// Why an attempt failed.
pub(super) enum Miss {
    /// Nothing listens there, or not the node that was meant.
    Absent(String),
    /// Another attempt may do better.
    Retry(String),
    Fatal(Error),
}

impl std::fmt::Display for Miss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Absent(problem) | Self::Retry(problem) => f.write_str(problem),
            Self::Fatal(error) => error.fmt(f),
        }
    }
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// One call's attempts to reach one address, under one deadline.
pub(super) struct Dialler<'a> {
    context: &'a Context,
    pub deadline: Deadline,
    /// The address, for messages.
    pub text: String,
    /// When the current attempt began.
    pub started: Instant,
    /// How long an attempt may go unanswered.
    patience: Duration,
    /// The address to dial from, unless the kernel chooses.
    source: Option<IpAddr>,
    /// The bytes by which it lengthens its introduction.
    pub ballast: usize,
    /// The session that the connection is for. The attempts end when that does.
    session: Option<&'a Session>,
}

/// A connection that has given its challenge.
pub(super) struct Answered {
    pub socket: Socket,
    pub challenge: Challenge,
    /// Which of the places it was.
    pub index: usize,
}

impl<'a> Dialler<'a> {
    pub fn new(context: &'a Context, text: String) -> Self {
        let (deadline, patience) = (Deadline::after(context.settings.timeout), ATTEMPT.min(context.settings.liveness));
        Self { context, deadline, text, started: Instant::now(), patience, source: None, ballast: 0, session: None }
    }

    /// For a further connection of `session`, whose link must answer within `patience`.
    pub fn for_session(session: &'a Session, patience: Duration) -> Self {
        let dialler = Self::new(&session.context, session.name());
        Self { patience: patience.min(dialler.patience), session: Some(session), ..dialler }
    }

    /// One attempt at a connection on a link of `session`, which the peer takes for `purpose`.
    pub async fn attach(&mut self, session: &Session, link: usize, purpose: Attachment) -> Result<Socket, Miss> {
        let links = session.links();
        let (Some(dialled), Some(&link)) = (session.dialled, links.get(link)) else {
            return Err(Error::Protocol("this side cannot dial that link".into()).into());
        };
        self.source = (link != links[0]).then_some(link.near);
        let place = if link == links[0] { dialled } else { SocketAddr::new(link.far, dialled.port()) };
        self.started = Instant::now();
        let is_peer = |challenge: &Challenge| (challenge.node == session.identity.id).then_some(true);
        let Answered { socket, challenge, .. } = self.race(&[place.into()], is_peer).await?;
        self.started = Instant::now();
        let binding = handshake::binding(&session.key, &self.authenticate(&socket, &challenge).await?);
        let attach =
            Message::Attach { node: self.context.identity.id, purpose, binding, ballast: vec![0; self.ballast] };
        match self.introduce(&socket, &attach).await? {
            Message::Attached => Ok(socket),
            _ => Err(Miss::Retry("it did not take the connection".into())),
        }
    }

    /// Dials all `places` at once, and prefers the earlier ones. `judge` says of each challenge that it is the one
    /// (`true`), that it will do if no better comes (`false`), or that it is from another node.
    pub async fn race(
        &self,
        places: &[SockAddr],
        judge: impl Fn(&Challenge) -> Option<bool>,
    ) -> Result<Answered, Miss> {
        let mut racing = Vec::new();
        let mut miss = Miss::Absent("it has no address".into());
        let mut second_best = None;
        let mut best: Option<(Answered, Instant)> = None;
        let mut note = |new: Miss| match (&miss, &new) {
            (Miss::Fatal(_), _) | (Miss::Retry(_), Miss::Absent(_)) => {}
            _ => miss = new,
        };
        for (index, place) in places.iter().enumerate() {
            match Socket::new(place.domain()).and_then(|socket| start_connecting(socket, self.source, place)) {
                Ok(socket) => racing.push((index, socket, [0; CHALLENGE], 0)),
                Err(cause) => note(self.failed(cause)),
            }
        }
        while !racing.is_empty() {
            let sockets: Vec<_> = racing.iter().map(|(_, socket, ..)| socket.as_fd()).collect();
            if let Err(late) = self.wait_for_input(&sockets).await {
                note(late);
                break;
            }
            self.session.map_or(Ok(()), Session::check_serving)?;
            for (index, socket, mut bytes, filled) in std::mem::take(&mut racing) {
                let read = socket.receive_span(SpanMut::new(&mut bytes[filled..])).map_err(|cause| self.failed(cause));
                let checked = read.and_then(|count| {
                    handshake::check_preamble(&bytes[..filled + count]).map_err(|why| self.refused(why))?;
                    Ok(filled + count)
                });
                match checked.map(|filled| (filled, Challenge::decode(&bytes))) {
                    Ok((CHALLENGE, Ok(challenge))) => match judge(&challenge) {
                        Some(true) if best.as_ref().is_some_and(|(best, _)| best.index < index) => {}
                        Some(true) => {
                            let since = best.map_or_else(Instant::now, |(_, since)| since);
                            best = Some((Answered { socket, challenge, index }, since));
                        }
                        Some(false) => second_best = second_best.or(Some(Answered { socket, challenge, index })),
                        None => note(Miss::Absent("another node listens there now".into())),
                    },
                    Ok((filled, _)) => racing.push((index, socket, bytes, filled)),
                    Err(failure) => note(failure),
                }
            }
            if let Some((best, since)) = &best {
                racing.retain(|(index, ..)| *index < best.index && since.elapsed() < PREFERENCE);
            } else if second_best.is_some() && self.started.elapsed() > Duration::from_secs(1) {
                break;
            }
        }
        match miss {
            Miss::Fatal(Error::Interrupted) => Err(miss),
            _ => best.map(|(best, _)| best).or(second_best).ok_or(miss),
        }
    }

    pub async fn authenticate(&self, socket: &Socket, challenge: &Challenge) -> Result<Key, Miss> {
        let nonce = random()?;
        let mut verdict = [0; handshake::VERDICT];
        self.send(socket, &challenge.answer(&self.context.secret, &nonce))?;
        self.receive(socket, &mut verdict).await?;
        challenge.conclude(&self.context.secret, &nonce, &verdict).map_err(|why| self.refused(why))
    }

    /// Reads no more than the answer, since what follows is the session's.
    pub async fn introduce(&self, socket: &Socket, introduction: &Message) -> Result<Message, Miss> {
        self.send(socket, &message::encode(introduction, false))?;
        let mut header = [0; message::HEADER];
        self.receive(socket, &mut header).await?;
        let mut body = vec![0; message::parse_header(header).0.min(MAX_INTRODUCTION)];
        self.receive(socket, &mut body).await?;
        message::decode(&body).ok_or_else(|| self.refused(Refusal::Malformed))
    }

    fn send(&self, socket: &Socket, bytes: &[u8]) -> Result<(), Miss> {
        socket.send_whole(bytes).map_err(|cause| self.failed(cause))
    }

    async fn receive(&self, socket: &Socket, mut into: &mut [u8]) -> Result<(), Miss> {
        while !into.is_empty() {
            self.wait_for_input(&[socket.as_fd()]).await?;
            let count = socket.receive_span(SpanMut::new(into)).map_err(|cause| self.failed(cause))?;
            into = &mut into[count..];
        }
        Ok(())
    }

    /// Returns when some socket is ready, or a slice of time has passed.
    async fn wait_for_input(&self, sockets: &[BorrowedFd<'_>]) -> Result<(), Miss> {
        let is_ready = if is_blocking().await {
            is_ready_within(sockets, self.deadline.slice())
        } else {
            self.context.reactor.sleep_on(sockets, self.deadline.slice()).await?;
            is_ready_within(sockets, Duration::ZERO)
        };
        if is_ready {
            return Ok(());
        }
        self.session.map_or_else(|| self.context.check_running(), Session::check_serving)?;
        match self.deadline.check(String::new) {
            Err(Error::Interrupted) => Err(Error::Interrupted.into()),
            Ok(()) if self.started.elapsed() < self.patience => Ok(()),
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

fn is_ready_within(sockets: &[BorrowedFd<'_>], limit: Duration) -> bool {
    let mut sockets: Vec<_> = sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    rustix::event::poll(&mut sockets, Timespec::try_from(limit).ok().as_ref()).is_ok_and(|ready| ready > 0)
}

fn start_connecting(socket: Socket, source: Option<IpAddr>, place: &SockAddr) -> io::Result<Socket> {
    // Otherwise the port that the kernel picks for this end could not be listened on for a minute after.
    socket.set_reuse_address(!place.is_unix())?;
    if let Some(source) = source {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    match socket.connect(place) {
        Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
        // Dialling a local port that nobody listens on can pick that very port, and connect to itself.
        _ if socket.local_addr()?.as_socket().is_some_and(|own| Some(own) == place.as_socket()) => {
            Err(io::ErrorKind::ConnectionRefused.into())
        }
        _ => Ok(socket),
    }
}
