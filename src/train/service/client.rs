//! A client of several workers.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use super::{ReplyHead, SIGN, Tensors, Verb};
use crate::sys::finally;
use crate::train::Pending;
use crate::train::pending::Promise;
use crate::train::rpc::{CAPACITY, Inbox, Outbox, WireError, blame};
use crate::train::threads::{Monitor, patiently, spawn};
use crate::{Config, Error, ErrorKind, Node, Peer, Result, tags};

const STOPPED: &str = "it has stopped";

/// How a [`Client`] is set up.
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientOptions {
    in_flight: usize,
    config: Config,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { in_flight: 8, config: Config::default() }
    }
}

impl ClientOptions {
    /// Eight calls in flight to each worker, and the variables' settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many calls each worker may have unanswered. A further call waits for room.
    pub fn in_flight(self, in_flight: usize) -> Self {
        Self { in_flight, ..self }
    }

    /// The settings of the client's node.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }
}

/// A client's side of its connection to one worker. A thread of its own reads the replies and settles the calls.
struct WorkerConnection {
    /// A thread takes this out while it sends, so that the chunks of two calls never mix.
    outbox: Option<Outbox>,
    /// In the order of the requests, and so of the replies.
    in_flight: VecDeque<Promise<Tensors>>,
    /// Why it takes no more calls.
    gone: Option<Error>,
}

/// What a client's callers and its reading threads share.
struct State {
    /// By the worker's number.
    connections: Vec<WorkerConnection>,
    /// Where the search for the least busy worker starts, so that equals take turns.
    turn: usize,
}

/// Calls [`Worker`](super::Worker)s, which are numbered as they were listed. Threads can share it.
///
/// A call goes to the live worker with the fewest in flight. When a worker dies, its calls in flight fail with
/// [`Error::PeerLost`] and are not repeated, since they may have had effects. Later calls go to the others.
pub struct Client {
    node: Node,
    /// What a call to each worker waits for.
    awaited: Vec<Arc<str>>,
    peers: Vec<Peer>,
    state: Arc<Monitor<State>>,
    in_flight: usize,
}

impl Client {
    /// Connects to each worker, and tries again until the deadline.
    pub fn connect<A: AsRef<str>>(workers: impl IntoIterator<Item = A>) -> Result<Self> {
        Self::connect_with(workers, ClientOptions::new())
    }

    /// As [`connect`](Self::connect), with options.
    pub fn connect_with<A: AsRef<str>>(workers: impl IntoIterator<Item = A>, options: ClientOptions) -> Result<Self> {
        let workers: Vec<A> = workers.into_iter().collect();
        if workers.is_empty() {
            return Err(Error::InvalidArgument("a client needs at least one worker".into()));
        }
        if options.in_flight == 0 {
            return Err(Error::InvalidArgument("in_flight must be at least 1".into()));
        }
        let mut client = Self {
            node: Node::listen_with("127.0.0.1:0", &options.config)?,
            awaited: Vec::new(),
            peers: Vec::new(),
            state: Arc::new(Monitor::new(State { connections: Vec::new(), turn: 0 })),
            in_flight: options.in_flight,
        };
        for address in &workers {
            client.add(address.as_ref())?;
        }
        Ok(client)
    }

    fn add(&mut self, address: &str) -> Result<()> {
        let (peer, number) = (self.node.connect(address)?, self.peers.len());
        if let Some(first) = self.peers.iter().position(|other| other.id() == peer.id()) {
            return Err(Error::InvalidArgument(format!("workers {first} and {number} are both at {address}")));
        }
        peer.set_label(format!("worker {number}"));
        peer.segment::<u8>(SIGN).map_err(|error| match error {
            Error::Timeout { after, .. } => Error::Timeout { what: format!("{peer} to be a tensor service"), after },
            other => other,
        })?;
        let outbox = Outbox::open(&peer, tags::SERVICE_REQUESTS, CAPACITY)?;
        let mut inbox = Inbox::open(&peer, tags::SERVICE_REPLIES, CAPACITY)?;
        self.state.lock().connections.push(WorkerConnection {
            outbox: Some(outbox),
            in_flight: VecDeque::new(),
            gone: None,
        });
        self.awaited.push(format!("a reply from {peer}").into());
        self.peers.push(peer.clone());
        let (node, state) = (self.node.clone(), self.state.clone());
        spawn("fw-replies", move || {
            let Err(error) = patiently(|| read_replies(&mut inbox, &peer, &state, number));
            let error = blame(error, &node, &peer, STOPPED);
            state.change(|state| {
                let connection = &mut state.connections[number];
                for call in connection.in_flight.drain(..) {
                    call.keep(Err(error.clone()));
                }
                connection.gone = Some(error);
            });
        })?;
        Ok(())
    }

    /// The numbers of the workers that take calls, as far as this client knows.
    pub fn live_workers(&self) -> Vec<usize> {
        let state = self.state.lock();
        (0..self.peers.len()).filter(|&worker| state.connections[worker].gone.is_none()).collect()
    }

    /// Calls a worker and waits for its outputs. A handler's error or panic is an [`Error::Handler`].
    pub fn call(&self, inputs: &Tensors) -> Result<Tensors> {
        self.call_async(inputs)?.wait()
    }

    /// Sends a call, once some worker has room for it.
    pub fn call_async(&self, inputs: &Tensors) -> Result<Pending<Tensors>> {
        self.send(None, Verb::Call, inputs)
    }

    /// As [`call_async`](Self::call_async), to this worker and no other.
    pub fn call_worker_async(&self, worker: usize, inputs: &Tensors) -> Result<Pending<Tensors>> {
        self.send(Some(worker), Verb::Call, inputs)
    }

    /// Has a worker return and zero what it accumulated, after this client's earlier calls to it.
    pub fn end_pass(&self, worker: usize) -> Result<Tensors> {
        self.send(Some(worker), Verb::EndPass, &Tensors::new())?.wait()
    }

    /// Stops a worker, for all its clients, after this client's earlier calls to it.
    pub fn stop(&self, worker: usize) -> Result<()> {
        self.send(Some(worker), Verb::Stop, &Tensors::new())?.wait().map(drop)
    }

    /// [Stops](Self::stop) every worker that is not gone already.
    pub fn stop_all(&self) -> Result<()> {
        (0..self.peers.len()).try_for_each(|worker| match self.stop(worker) {
            Err(error) if error.kind() == ErrorKind::PeerLost => Ok(()),
            outcome => outcome,
        })
    }

    /// Leaves the workers running, and fails the calls in flight. Dropping the client does the same.
    pub fn close(&self) {
        self.node.close();
    }

    pub(crate) fn send(&self, chosen: Option<usize>, verb: Verb, inputs: &Tensors) -> Result<Pending<Tensors>> {
        if let Some(worker) = chosen.filter(|&worker| worker >= self.peers.len()) {
            let count = self.peers.len();
            return Err(Error::InvalidArgument(format!("there is no worker {worker} in a list of {count}")));
        }
        loop {
            self.node.check()?;
            let room = "a worker to have room for a call";
            let (worker, outbox, pending) = self.state.wait(&self.node, room, |state| self.claim(state, chosen))??;
            let sent = finally(
                &mut Some(outbox),
                |outbox| outbox.as_mut().expect("it was claimed").send(&(verb, &inputs.entries), &[&inputs.data]),
                |outbox, sent| self.give_back(worker, outbox.take(), verb, sent),
            );
            match sent {
                // That worker never had the whole call, so another may take it.
                Err(Error::PeerLost { .. }) if chosen.is_none() => {}
                sent => return sent.map(|()| pending),
            }
        }
    }

    /// Ends a thread's turn to send to `worker`.
    fn give_back(&self, worker: usize, outbox: Option<Outbox>, verb: Verb, sent: Result<()>) -> Result<()> {
        let peer = &self.peers[worker];
        let sent = sent.map_err(|error| blame(error, &self.node, peer, STOPPED));
        self.state.change(|state| {
            let connection = &mut state.connections[worker];
            connection.outbox = outbox;
            if let Err(error) = &sent {
                connection.in_flight.pop_back();
                if error.kind() == ErrorKind::PeerLost {
                    connection.gone.get_or_insert(error.clone());
                }
            } else if verb == Verb::Stop {
                connection.gone.get_or_insert(peer.loss(STOPPED));
            }
        });
        sent
    }

    /// Picks a worker that has room for a call, and takes its outbox. It gives `None` if the caller must wait for one.
    fn claim(&self, state: &mut State, chosen: Option<usize>) -> Option<Result<(usize, Outbox, Pending<Tensors>)>> {
        let count = self.peers.len();
        let (first, span) = chosen.map_or((state.turn, count), |worker| (worker, 1));
        let candidates = || (first..first + span).map(|worker| (worker % count, &state.connections[worker % count]));
        if candidates().all(|(_, connection)| connection.gone.is_some()) {
            let error = candidates().next().and_then(|(_, connection)| connection.gone.clone())?;
            let more = if chosen.is_none() { ", and no other worker is left" } else { "" };
            return Some(Err(error.map_reason(|reason| format!("{reason}{more}"))));
        }
        let (worker, _) = candidates()
            .filter(|(_, connection)| {
                connection.gone.is_none() && connection.outbox.is_some() && connection.in_flight.len() < self.in_flight
            })
            .min_by_key(|(_, connection)| connection.in_flight.len())?;
        if chosen.is_none() {
            state.turn = (worker + 1) % count;
        }
        let (promise, pending) = Pending::new(&self.node, &self.awaited[worker], None);
        state.connections[worker].in_flight.push_back(promise);
        Some(Ok((worker, state.connections[worker].outbox.take()?, pending)))
    }
}

fn read_replies(
    inbox: &mut Inbox,
    peer: &Peer,
    state: &Monitor<State>,
    number: usize,
) -> Result<std::convert::Infallible> {
    loop {
        let outcome = match inbox.receive::<ReplyHead>()? {
            (Ok(entries), body) => body.and_then(|body| Tensors::received(entries, body)),
            (Err(WireError::Handler { reason, .. }), _) => Err(Error::Handler { worker: peer.to_string(), reason }),
            (Err(WireError::Exhausted(reason)), _) => Err(Error::Exhausted(format!("at {peer}: {reason}"))),
            (Err(other), _) => Err(other.into()),
        };
        let Some(call) = state.change(|state| state.connections[number].in_flight.pop_front()) else {
            return Err(Error::Protocol(format!("{peer} answered a call that was not made")));
        };
        call.keep(outcome);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.peers).finish()
    }
}
