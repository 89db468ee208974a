//! A client's line to whichever master is in charge, dialled again when it breaks.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[cfg(feature = "etcd")]
use super::keyspace::Keyspace;
use super::protocol::{self, Link, Reply, Report, Request, VERSION};
use crate::address::after_scheme;
use crate::sys::finally;
use crate::train::threads::{SLICE, lock};
use crate::{Config, Deadline, Error, ErrorKind, Node, Peer, Result, within};

/// How long a client that leaves waits for the master to take its last report.
const FAREWELL: Duration = Duration::from_secs(10);
/// For how long the answer to a call for the status that timed out serves the next one.
const STATUS_LASTS: Duration = Duration::from_secs(5);

/// A way to dial, which waits for a master that is down or does not.
type Connect = fn(&Node, &str) -> Result<Peer>;

/// Where the master is, and the node that talks to it there.
struct Target {
    /// Or else why it is not known.
    address: Result<String, String>,
    node: Option<Node>,
}

impl Target {
    /// Ends every wait on the master, which may be silent and not dead.
    fn abandon(&mut self) {
        if let Some(node) = self.node.take() {
            node.abort();
        }
    }
}

/// What a master says of itself.
#[derive(Debug, Clone, Copy)]
pub(super) struct Welcome {
    state: u64,
    pub pass: u64,
    pub task_timeout: Duration,
}

pub(super) struct Line {
    /// As the user gave it.
    pub name: String,
    config: Config,
    target: Arc<Mutex<Target>>,
    link: Option<Link>,
    /// The request whose answer nobody has read, because the wait for it was cut short.
    unanswered: Option<Request>,
    asked_at: Instant,
    pub welcome: Option<Welcome>,
    /// Keeps `target` up to date, if the master is found through etcd.
    #[cfg(feature = "etcd")]
    keyspace: Option<Keyspace>,
}

impl Line {
    /// Does not wait for the master. With an address that starts with `etcd://`, it waits for etcd.
    pub fn new(address: &str, config: &Config) -> Result<Self> {
        let name = address.trim().to_owned();
        let is_etcd = after_scheme(&name, "etcd://").is_some();
        let address = if is_etcd { Err("etcd has not answered".into()) } else { Ok(name.clone()) };
        let (config, target) = (config.with_env()?, Arc::new(Mutex::new(Target { address, node: None })));
        #[cfg(not(feature = "etcd"))]
        if is_etcd {
            return Err(super::without_etcd());
        }
        Ok(Self {
            #[cfg(feature = "etcd")]
            keyspace: if is_etcd { Some(follow(&name, &config, target.clone())?) } else { None },
            name,
            config,
            target,
            link: None,
            unanswered: None,
            asked_at: Instant::now(),
            welcome: None,
        })
    }

    /// By default it outlasts a stuck trainer's lease, since the others wait for that at the end of a pass.
    pub fn deadline(&self) -> Deadline {
        let lease = self.welcome.map_or(Duration::ZERO, |welcome| welcome.task_timeout);
        Deadline::after(self.config.timeout.unwrap_or(Config::DEFAULT_TIMEOUT.saturating_add(lease)))
    }

    /// Asks until some master answers. Every request can be repeated without harm.
    pub fn ask(&mut self, request: &Request, deadline: &Deadline) -> Result<Reply> {
        self.persist(deadline, |line| line.exchange(request))
    }

    pub fn connect(&mut self, deadline: &Deadline) -> Result<Welcome> {
        self.persist(deadline, |line| line.welcome.ok_or_else(|| line.violation()))
    }

    /// Gives the last report to the master that is up now, if there is one, and ends the connection.
    pub fn take_leave(&mut self, report: Option<Report>) {
        let (matters, request) = (report.is_some(), &Request::Report(report));
        let is_greeted = !matches!(self.unanswered, Some(Request::Hello { .. }));
        let mut is_heard = is_greeted && within(FAREWELL, || self.ask_once(request)).is_ok();
        if !is_heard && matters && !self.is_connected() {
            self.hang_up();
            is_heard =
                within(FAREWELL, || self.greet(Node::connect_known).and_then(|()| self.ask_once(request))).is_ok();
        }
        if is_heard {
            self.link = None;
            let node = lock(&self.target).node.clone();
            node.inspect(Node::close);
        }
        self.hang_up();
    }

    fn ask_once(&mut self, request: &Request) -> Result<Reply> {
        // Sent before any older answer is awaited, so that it goes out even if there is no time to wait.
        let has_older = self.unanswered.take().is_some();
        let link = self.link()?;
        link.send(request)?;
        if has_older {
            link.receive::<Reply>()?;
        }
        link.receive()
    }

    fn persist<T>(&mut self, deadline: &Deadline, mut step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            let problem = match within(deadline.remaining(), || self.greet(Node::connect).and_then(|()| step(self))) {
                Err(Error::Timeout { what, .. }) => format!("waiting for {what}"),
                Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed) => {
                    self.hang_up();
                    error.to_string()
                }
                outcome => return outcome,
            };
            deadline.pause(SLICE, || format!("the dataset master at {} ({problem})", self.name))?;
        }
    }

    fn link(&mut self) -> Result<&mut Link> {
        self.link.as_mut().ok_or_else(|| Error::Closed("the connection is closed".into()))
    }

    fn dial(&mut self, connect: Connect) -> Result<Link> {
        let mut target = lock(&self.target);
        let address = target.address.clone().map_err(Error::Closed)?;
        // A fresh node shares nothing with an earlier connection. It only dials, so it listens on loopback.
        target.abandon();
        let node = target.node.insert(protocol::listen("127.0.0.1:0", &self.config)?).clone();
        drop(target);
        Link::open(connect(&node, &address)?)
    }

    /// Makes sure of a link on which the master has said who it is.
    fn greet(&mut self, connect: Connect) -> Result<()> {
        let hello = Request::Hello { version: VERSION };
        if self.link.is_none() {
            self.link = Some(self.dial(connect)?);
        } else if self.unanswered.as_ref() != Some(&hello) {
            return Ok(());
        }
        let Reply::Welcome { state, pass, task_timeout } = self.exchange(&hello)? else {
            return Err(self.violation());
        };
        match self.welcome {
            Some(earlier) if earlier.state != state => {
                self.hang_up();
                Err(Error::Protocol(format!(
                    "the dataset master at {} has started again without its state, so this client cannot go on. \
                     Give the master --state or --etcd.",
                    self.name
                )))
            }
            _ => {
                self.welcome = Some(Welcome { state, pass, task_timeout });
                Ok(())
            }
        }
    }

    fn exchange(&mut self, request: &Request) -> Result<Reply> {
        let is_stale = *request == Request::Status && self.asked_at.elapsed() > STATUS_LASTS;
        if self.unanswered.as_ref() != Some(request) || is_stale {
            if self.unanswered.is_some() {
                self.link()?.receive::<Reply>()?;
            }
            // A write that was cut short may have failed the channel, so the next request dials again.
            finally(self, |line| line.link()?.send(request), |line, sent| sent.inspect_err(|_| line.hang_up()))?;
            (self.unanswered, self.asked_at) = (Some(request.clone()), Instant::now());
        }
        let reply = self.link()?.receive()?;
        self.unanswered = None;
        match reply {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply => Ok(reply),
        }
    }

    /// Ends the connection without waiting for a master that may be silent.
    fn hang_up(&mut self) {
        lock(&self.target).abandon();
        (self.link, self.unanswered) = (None, None);
    }

    pub fn is_connected(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.peer.is_alive())
    }

    pub fn violation(&self) -> Error {
        Error::Protocol(format!("the dataset master at {} gave an answer that does not fit the request", self.name))
    }

    /// Lets go of a line in a forked child, where its threads do not exist.
    pub fn disown(&mut self) {
        std::mem::forget((self.link.take(), self.target.clone()));
        #[cfg(feature = "etcd")]
        std::mem::forget(self.keyspace.take());
    }
}

/// Keeps `target` at the address in etcd.
#[cfg(feature = "etcd")]
fn follow(servers: &str, config: &Config, target: Arc<Mutex<Target>>) -> Result<Keyspace> {
    let keyspace = Keyspace::connect(servers, config, Arc::default())?;
    let key = keyspace.key("addr");
    let missing = format!("no master has put its address in {key}");
    keyspace.etcd.watch(key, move |address| {
        let mut target = lock(&target);
        target.address = address.ok_or_else(|| missing.clone());
        target.abandon();
    });
    Ok(keyspace)
}
