//! The sockets that streams run on. The side that dialled a peer dials these too, since it may not be reachable itself.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Session;
use super::dialler::{Dialler, Miss};
use super::message::{Attachment, DataSocket, Request};
use crate::error::{Error, Result};
use crate::memory::SpanMut;
use crate::sys::task::block_on;
use crate::sys::{Socket, lock, within};

/// As many as a peer may have queues, since tasks may open them all at once.
const MAX_PARKED: usize = 4096;
const DIAL_BACK_LIMIT: Duration = Duration::from_secs(60);
const RAIL_ATTEMPT: Duration = Duration::from_millis(700);
/// More than a switch without jumbo frames passes in one packet, so that such a rail fails its test.
const RAIL_BALLAST: usize = 6 << 10;

/// Makes one session's data connections, and holds the ends that no path has claimed yet.
pub(super) struct DataSockets {
    session: Arc<Session>,
    /// Oldest first. It is `None` once the session has ended.
    parked: Mutex<Option<VecDeque<Parked>>>,
}

struct Parked {
    id: u64,
    socket: Socket,
    since: Instant,
}

/// Our end of a new data connection, and how the peer gets its own.
pub(crate) struct NewSocket {
    pub near: Socket,
    pub far: DataSocket,
    pub descriptor: Option<OwnedFd>,
}

impl DataSockets {
    pub fn new(session: &Arc<Session>) -> Self {
        Self { session: session.clone(), parked: Mutex::new(Some(VecDeque::new())) }
    }

    /// It ends with room for the call that names this connection to the peer. Only a rail names its `link`.
    pub async fn connect(&self, link: Option<usize>) -> Result<NewSocket> {
        let session = &self.session;
        if session.is_local {
            session.room_for_call().await?;
            let pair = Socket::pair().and_then(|(near, far)| Ok((near, far.try_clone()?.into())));
            let (near, far) = pair.map_err(|cause| Error::os("make a data connection", "socketpair", cause))?;
            return Ok(NewSocket { near, far: DataSocket::Passed, descriptor: Some(far) });
        }
        let id = session.next_id();
        let near = if session.dialled.is_some() {
            self.dial(id, link).await?
        } else {
            session.call(|| "a data connection".into(), Request::DialBack { socket: id, link }).await?;
            // The peer is not to blame if this task has been left unpolled.
            let stale = || format!("a new data connection from {} closed before it was taken up", session.name());
            self.unpark(id).ok_or_else(|| session.check().err().unwrap_or_else(|| Error::Unavailable(stale())))?
        };
        session.room_for_call().await?;
        Ok(NewSocket { near, far: DataSocket::Parked(id), descriptor: None })
    }

    /// Our end of a data connection that the peer has made with [`connect`](Self::connect).
    pub fn claim(&self, socket: DataSocket, descriptor: Option<OwnedFd>) -> Result<Socket> {
        match socket {
            DataSocket::Passed => {
                let socket = descriptor.ok_or(rustix::io::Errno::MFILE.into()).and_then(Socket::received);
                socket.map_err(|cause| Error::os("receive a data connection", "recvmsg", cause))
            }
            DataSocket::Parked(id) => self.unpark(id).ok_or_else(|| Error::Protocol("no such data connection".into())),
        }
    }

    /// Dials for a peer that cannot.
    pub fn dial_back(&self, id: u64, link: Option<usize>) -> Result<()> {
        let socket = within(DIAL_BACK_LIMIT, || block_on(self.dial(id, link)))?;
        self.park(id, socket);
        Ok(())
    }

    /// A connection whose far end the peer has parked under `id`.
    async fn dial(&self, id: u64, link: Option<usize>) -> Result<Socket> {
        match link {
            Some(link) => self.dial_rail(id, link).await,
            None => self.dial_until_answered(id).await,
        }
    }

    /// It takes the link of the control connection, which may move meanwhile.
    async fn dial_until_answered(&self, id: u64) -> Result<Socket> {
        let session = &*self.session;
        let mut dialler = Dialler::for_session(session, Duration::MAX);
        loop {
            let link = session.with_socket(|socket| socket.link()).unwrap_or(0);
            let problem = match dialler.attach(session, link, Attachment::Data(id)).await {
                Ok(socket) => return Ok(socket),
                Err(Miss::Fatal(error)) => return Err(error),
                Err(Miss::Absent(problem) | Miss::Retry(problem)) => problem,
            };
            // If the peer has gone, its control connection says so soon, and with a better reason.
            let what = || format!("a data connection to {} ({problem})", dialler.text);
            session.context.reactor.pause(dialler.deadline, Duration::from_millis(10), what).await?;
            session.check()?;
        }
    }

    /// Gives up soon, since another rail may work. But a stopped peer answers on none, so it must be heard from first.
    async fn dial_rail(&self, id: u64, link: usize) -> Result<Socket> {
        let session = &*self.session;
        let mut dialler = Dialler::for_session(session, RAIL_ATTEMPT);
        dialler.ballast = RAIL_BALLAST;
        if let Ok(socket) = dialler.attach(session, link, Attachment::Data(id)).await {
            return Ok(socket);
        }
        session.echo().await?;
        dialler.attach(session, link, Attachment::Data(id)).await.map_err(|miss| match miss {
            Miss::Fatal(error) => error,
            Miss::Absent(problem) | Miss::Retry(problem) => Error::Unavailable(format!("cannot connect: {problem}")),
        })
    }

    pub fn park(&self, id: u64, socket: Socket) {
        if let Some(parked) = &mut *lock(&self.parked) {
            // An attempt that its dialler gave up may have left one.
            parked.retain(|parked| parked.id != id);
            if parked.len() == MAX_PARKED {
                parked.pop_front();
            }
            parked.push_back(Parked { id, socket, since: Instant::now() });
        }
    }

    fn unpark(&self, id: u64) -> Option<Socket> {
        let mut parked = lock(&self.parked);
        let parked = parked.as_mut()?;
        let index = parked.iter().position(|parked| parked.id == id)?;
        Some(parked.remove(index)?.socket)
    }

    /// Closes the parked connections of opens that were given up. One that goes on takes no longer than a round trip.
    pub fn close_stale(&self) {
        let limit = self.session.context.settings.liveness.max(self.session.identity.liveness);
        let is_open = |socket: &Socket| socket.peek_span(SpanMut::new(&mut [0])).is_ok();
        if let Some(parked) = &mut *lock(&self.parked) {
            parked.retain(|parked| parked.since.elapsed() < limit && is_open(&parked.socket));
        }
    }

    pub fn close(&self) {
        *lock(&self.parked) = None;
    }
}
