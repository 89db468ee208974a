//! What a node's handles and threads share, and how it starts and stops.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use socket2::{Domain, SockAddr};

use super::exit::close_at_exit;
use super::jobs::Jobs;
use super::message::Identity;
use super::obligations::Obligations;
use super::peers::Peers;
use super::progress::Progress;
use super::worker::Worker;
use super::{Session, address, secret};
use crate::address::Address;
use crate::config::{Config, Settings, Transport};
use crate::error::{Error, Result};
use crate::reactor::{Reactor, Status, Wait};
use crate::registry::Registry;
use crate::sys::{Deadline, EventCount, Socket, detached, lock, random, thread};
use crate::transport::Transports;

/// The kernel lowers this to its own limit.
const LISTEN_QUEUE: i32 = 4096;

pub(crate) struct Core {
    pub identity: Identity,
    pub settings: Arc<Settings>,
    pub registry: Arc<Registry>,
    pub reactor: Arc<Reactor>,
    pub transports: Transports,
    /// Rung whenever the control plane has got further.
    pub news: EventCount,
    pub jobs: Jobs,
    pub(super) obligations: Mutex<Vec<Weak<Obligations>>>,
    pub(super) secret: Vec<u8>,
    pub(super) bound: SocketAddr,
    pub(super) offers_shm: bool,
    pub(super) peers: Mutex<Peers>,
    pub(super) worker: Worker,
    /// Some peer waits for a name.
    pub(super) watched: AtomicBool,
    pub(super) warned_of_fallback: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Core {
    pub fn start(listen: &str, config: &Config) -> Result<Arc<Self>> {
        let settings = Arc::new(Settings::new(config)?);
        let secret = secret::load(settings.config.secret.as_deref())?;
        let (reactor, registry) = (Reactor::new(settings.timeout)?, Arc::new(Registry::new()?));
        let transports = Transports::new(&settings, &reactor, &registry)?;
        let (listener, bound) = bind(listen, &Deadline::after(settings.timeout))?;
        let identity = Identity {
            id: u64::from_ne_bytes(random()?),
            address: address::advertised(bound, &settings)?,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            pid: std::process::id(),
            transport: settings.transport,
            liveness: settings.liveness,
            age: std::time::Duration::ZERO.into(),
        };
        let mut listeners = vec![listener];
        if settings.transport.allows(Transport::Shm) {
            match listen_for_shm(identity.id, &registry) {
                Ok(listener) => listeners.push(listener),
                // A sandbox has refused a call, and the other transports need none of them.
                Err(error @ Error::System(_)) if settings.transport == Transport::Auto => {
                    tracing::warn!(%error, "not using shared memory");
                }
                Err(error) => return Err(error),
            }
        }
        let (worker, work) = Worker::new();
        let core = Arc::new(Self {
            identity,
            settings,
            registry,
            reactor,
            transports,
            news: EventCount::default(),
            jobs: Jobs::default(),
            obligations: Mutex::default(),
            secret,
            bound,
            offers_shm: listeners.len() > 1,
            peers: Mutex::default(),
            worker,
            watched: AtomicBool::new(false),
            warned_of_fallback: AtomicBool::new(false),
            threads: Mutex::default(),
        });
        let progress = Progress::new(core.clone(), listeners)?;
        core.spawn("farwrite-worker", work)?;
        core.spawn("farwrite", move || progress.run())?;
        close_at_exit(&core);
        tracing::debug!(address = core.identity.address, id = format_args!("{:016x}", core.identity.id), "listening");
        Ok(core)
    }

    fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        lock(&self.threads).push(thread::spawn(name, body)?);
        Ok(())
    }

    /// Waits for the control plane.
    pub fn wait<T>(&self, what: impl Fn() -> String, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.reactor.wait(Wait::Sleep, &self.news, what, |_| poll())
    }

    /// Fails unless the node takes new work.
    pub fn check_running(&self) -> Result<()> {
        self.reactor.check_running()
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        lock(&self.peers).all.values().cloned().collect()
    }

    /// The next peer that dialled us and was not yet handed out.
    pub fn next_arrival(&self) -> Result<Option<Arc<Session>>> {
        self.reactor.epoch.check()?;
        let mut peers = lock(&self.peers);
        self.check_running().map(|()| peers.arrivals.pop_front())
    }

    /// Tells the peers that wait for a name to look again.
    pub fn announce(&self) {
        if self.watched.swap(false, SeqCst) {
            self.sessions().iter().for_each(|session| session.announce());
        }
    }

    /// How long leaving waits for something that makes no progress.
    pub fn patience(&self) -> Duration {
        self.settings.timeout.min(self.settings.liveness)
    }

    /// Waits for what was handed to background threads. It does so once, so that a close after it does not wait again.
    pub fn settle(&self) {
        if self.check_running().is_ok() {
            let sets = lock(&self.obligations).clone();
            sets.iter().filter_map(Weak::upgrade).for_each(|set| set.settle());
            lock(&self.obligations).clear();
        }
    }

    /// Delivers what was posted, takes leave of every peer, and stops the threads.
    pub fn close(self: &Arc<Self>) {
        if !self.reactor.epoch.is_current() {
            return;
        }
        // A user's destructor, running on one of our threads, may drop the last handle.
        if std::thread::current().name().is_some_and(|name| name == "farwrite" || name == "farwrite-worker") {
            let core = self.clone();
            return drop(thread::spawn("farwrite-close", move || core.close()));
        }
        let mut threads = lock(&self.threads);
        if self.reactor.advance(Status::Closing) {
            self.jobs.end_all();
            self.news.wake();
            let sessions = self.sessions();
            sessions.iter().for_each(|session| session.take_leave(Error::node_closed()));
            let all_ended = || Ok(sessions.iter().all(|session| session.has_ended()).then_some(()));
            // A peer that has stopped taking delivery is lost within the liveness limit.
            if let Err(error) =
                detached(self.settings.timeout, || self.wait(|| "peers to take delivery".into(), all_ended))
            {
                tracing::warn!(%error, "closed the node before all that was posted had arrived");
            }
        }
        self.halt(Status::Closed);
        self.jobs.end_all();
        self.worker.stop();
        threads.drain(..).for_each(|thread| drop(thread.join()));
        drop(threads);
        let peers = std::mem::take(&mut *lock(&self.peers));
        peers.all.values().for_each(|session| session.discard());
        self.registry.close();
        self.transports.close();
    }

    /// Ends every wait and every connection now.
    pub fn abort(&self) {
        if self.reactor.epoch.is_current() {
            self.halt(Status::Aborted);
        }
    }

    fn halt(&self, status: Status) {
        self.reactor.advance(status);
        let error = self.reactor.check().err().unwrap_or(Error::Aborted);
        for session in self.sessions() {
            session.abandon(error.clone(), if status == Status::Aborted { "it was aborted" } else { "it closed" });
            session.fence();
        }
        self.news.wake();
    }
}

/// A node's name among the abstract Unix sockets. Reaching it shows that a peer shares this host, and it is no file.
pub(super) fn local_name(node: u64) -> std::io::Result<SockAddr> {
    SockAddr::unix(format!("\0farwrite-{node:016x}"))
}

fn listen_for_shm(node: u64, registry: &Registry) -> Result<Socket> {
    registry.table().share()?;
    let listener = local_name(node).map_err(|cause| ("bind", cause)).and_then(|name| listen_on(&name));
    listener.map_err(|(call, cause)| Error::os("listen on a Unix socket", call, cause))
}

/// Fails with the name of a system call and its error.
fn listen_on(address: &SockAddr) -> Result<Socket, (&'static str, std::io::Error)> {
    let socket = Socket::new(address.domain()).map_err(|cause| ("socket", cause))?;
    if address.domain() == Domain::IPV6 {
        socket.set_only_v6(false).map_err(|cause| ("setsockopt", cause))?;
    }
    // Lets a job restart on its port while the last run's connections linger.
    socket.set_reuse_address(!address.is_unix()).map_err(|cause| ("setsockopt", cause))?;
    socket.bind(address).map_err(|cause| ("bind", cause))?;
    socket.listen(LISTEN_QUEUE).map_err(|cause| ("listen", cause))?;
    Ok(socket)
}

fn bind(text: &str, deadline: &Deadline) -> Result<(Socket, SocketAddr)> {
    let Address { endpoints, node } = Address::parse(text)?;
    let ([endpoint], None) = (&endpoints[..], node) else {
        return Err(Error::InvalidArgument(format!("cannot listen on {text:?}: give one host:port")));
    };
    let mut candidates = address::resolve(endpoint, deadline)?
        .map_err(|reason| Error::InvalidArgument(format!("cannot listen: {reason}")))?;
    candidates.sort_by_key(SocketAddr::is_ipv6);
    if candidates.iter().any(|candidate| candidate.is_ipv6() && candidate.ip().is_unspecified()) {
        candidates.push(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), endpoint.port));
    }
    let mut failure = ("bind", std::io::Error::from(std::io::ErrorKind::AddrNotAvailable));
    for candidate in candidates {
        match listen_on(&candidate.into())
            .and_then(|socket| Ok((socket.local_addr().map_err(|cause| ("getsockname", cause))?, socket)))
        {
            Ok((bound, socket)) => return Ok((socket, bound.as_socket().unwrap_or(candidate))),
            Err((_, cause)) if cause.kind() == std::io::ErrorKind::AddrInUse => {
                let port = endpoint.port;
                return Err(Error::Unavailable(format!(
                    "cannot listen on {endpoint}: port {port} is taken. Choose another."
                )));
            }
            Err(failed) => failure = failed,
        }
    }
    Err(Error::os(format_args!("listen on {endpoint}"), failure.0, failure.1))
}
