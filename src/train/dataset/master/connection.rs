//! A client's connection to whichever master leads.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[cfg(feature = "etcd")]
use super::keyspace::Keyspace;
use super::protocol::{self, MasterChannels, MasterReply, MasterRequest, Report, VERSION};
use crate::address::after_scheme;
use crate::sys::finally;
use crate::train::threads::{SLICE, lock};
use crate::{Config, Deadline, Error, ErrorKind, Node, Peer, Result, within};

/// How long a client that leaves waits for the master to take its last report.
const FAREWELL: Duration = Duration::from_secs(10);
/// For how long the answer to a call for the status that timed out serves the next one.
const STATUS_LASTS: Duration = Duration::from_secs(5);

/// A way to dial. `Node::connect` waits for a master that is down, and `Node::connect_known` does not.
type Connect = fn(&Node, &str) -> Result<Peer>;

/// Where the master is, and the node that talks to it there.
struct Target {
    /// The master's address, or the reason why it is not known.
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
    /// The id of its state. A successor has the same one, unless the state was lost.
    state: u64,
    pub pass: u64,
    pub task_timeout: Duration,
}

/// A client's connection to the master, which is dialled again when it breaks or when another master takes over.
///
/// The [`MasterClient`](super::MasterClient) owns it. The master answers requests in order, and a new request is made
/// only after the answer to the last has been read. A master that has lost the state that this client knew is refused.
pub(super) struct MasterConnection {
    /// The address as the user gave it, for messages.
    pub name: String,
    config: Config,
    target: Arc<Mutex<Target>>,
    channels: Option<MasterChannels>,
    /// The request whose answer nobody has read, because the wait for it was cut short.
    unanswered: Option<MasterRequest>,
    asked_at: Instant,
    pub welcome: Option<Welcome>,
    /// Keeps `target` up to date, if the master is found through etcd.
    #[cfg(feature = "etcd")]
    keyspace: Option<Keyspace>,
}

impl MasterConnection {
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
            channels: None,
            unanswered: None,
            asked_at: Instant::now(),
            welcome: None,
        })
    }

    /// The deadline of a call. By default it is later than the end of a stuck trainer's lease, because the other
    /// trainers wait for that at the end of a pass.
    pub fn deadline(&self) -> Deadline {
        let lease = self.welcome.map_or(Duration::ZERO, |welcome| welcome.task_timeout);
        Deadline::after(self.config.timeout.unwrap_or(Config::DEFAULT_TIMEOUT.saturating_add(lease)))
    }

    /// Asks until some master answers. Every request can be repeated without harm.
    pub fn ask(&mut self, request: &MasterRequest, deadline: &Deadline) -> Result<MasterReply> {
        self.persist(deadline, |connection| connection.exchange(request))
    }

    pub fn connect(&mut self, deadline: &Deadline) -> Result<Welcome> {
        self.persist(deadline, |connection| connection.welcome.ok_or_else(|| connection.violation()))
    }

    /// Gives the last report to the master that is up now, if there is one, and ends the connection.
    pub fn take_leave(&mut self, report: Option<Report>) {
        let has_report = report.is_some();
        let request = MasterRequest::Report(report);
        let is_greeted = !matches!(self.unanswered, Some(MasterRequest::Hello { .. }));
        let mut is_heard = is_greeted && within(FAREWELL, || self.ask_once(&request)).is_ok();
        if !is_heard && has_report && !self.is_connected() {
            // The master has gone, but its successor may be up.
            self.hang_up();
            let outcome = within(FAREWELL, || {
                self.greet(Node::connect_known)?;
                self.ask_once(&request)
            });
            is_heard = outcome.is_ok();
        }
        if is_heard {
            self.channels = None;
            let node = lock(&self.target).node.clone();
            if let Some(node) = node {
                node.close();
            }
        }
        self.hang_up();
    }

    fn ask_once(&mut self, request: &MasterRequest) -> Result<MasterReply> {
        // Sent before any older answer is awaited, so that it goes out even if there is no time to wait.
        let has_older = self.unanswered.take().is_some();
        let channels = self.channels()?;
        channels.send(request)?;
        if has_older {
            channels.receive::<MasterReply>()?;
        }
        channels.receive()
    }

    /// Runs `step` on a connection to a master, and starts again whenever that breaks, until the deadline.
    fn persist<T>(&mut self, deadline: &Deadline, mut step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            let outcome = within(deadline.remaining(), || {
                self.greet(Node::connect)?;
                step(self)
            });
            let problem = match outcome {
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

    fn channels(&mut self) -> Result<&mut MasterChannels> {
        self.channels.as_mut().ok_or_else(|| Error::Closed("the connection is closed".into()))
    }

    fn dial(&mut self, connect: Connect) -> Result<MasterChannels> {
        let mut target = lock(&self.target);
        let address = target.address.clone().map_err(Error::Closed)?;
        // A fresh node shares nothing with an earlier connection. It only dials, so it listens on loopback.
        target.abandon();
        let node = target.node.insert(protocol::listen("127.0.0.1:0", &self.config)?).clone();
        drop(target);
        MasterChannels::open(connect(&node, &address)?)
    }

    /// Dials if there is no connection, and waits until the master has said who it is.
    fn greet(&mut self, connect: Connect) -> Result<()> {
        let hello = MasterRequest::Hello { version: VERSION };
        if self.channels.is_none() {
            self.channels = Some(self.dial(connect)?);
        } else if self.unanswered.as_ref() != Some(&hello) {
            return Ok(());
        }
        let MasterReply::Welcome { state, pass, task_timeout } = self.exchange(&hello)? else {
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

    /// Sends `request` and reads its answer. If that request is the unanswered one, it is not sent a second time.
    fn exchange(&mut self, request: &MasterRequest) -> Result<MasterReply> {
        let is_stale = *request == MasterRequest::Status && self.asked_at.elapsed() > STATUS_LASTS;
        if self.unanswered.as_ref() != Some(request) || is_stale {
            if self.unanswered.is_some() {
                self.channels()?.receive::<MasterReply>()?;
            }
            self.send(request)?;
            self.unanswered = Some(request.clone());
            self.asked_at = Instant::now();
        }
        let reply = self.channels()?.receive()?;
        self.unanswered = None;
        match reply {
            MasterReply::Refused(refusal) => Err(refusal.into()),
            reply => Ok(reply),
        }
    }

    /// A write that fails or unwinds may have failed the channel. It ends the connection, so the next request dials.
    fn send(&mut self, request: &MasterRequest) -> Result<()> {
        let hang_up_unless_sent = |connection: &mut Self, sent: Result<()>| {
            if sent.is_err() {
                connection.hang_up();
            }
            sent
        };
        finally(self, |connection| connection.channels()?.send(request), hang_up_unless_sent)
    }

    /// Ends the connection without waiting for a master that may be silent.
    fn hang_up(&mut self) {
        lock(&self.target).abandon();
        self.channels = None;
        self.unanswered = None;
    }

    pub fn is_connected(&self) -> bool {
        self.channels.as_ref().is_some_and(|channels| channels.peer.is_alive())
    }

    pub fn violation(&self) -> Error {
        Error::Protocol(format!("the dataset master at {} gave an answer that does not fit the request", self.name))
    }

    /// Lets go of the connection in a forked child, where its threads do not exist.
    pub fn disown(&mut self) {
        std::mem::forget((self.channels.take(), self.target.clone()));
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
