//! The one thread that serves all of a job's shards at this rank, and takes the proposals for new tables.
//!
//! It runs while this rank is making a table, has a shard, or has another rank's connection. A request that must wait,
//! as for a step, is parked at its server.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::inbound::InboundConnection;
use super::ledger::Ledger;
use super::protocol::{Answer, Asker, Head, IN_TURN, ShardRequest};
use super::server::{Call, Server};
use super::strand::Strand;
use crate::node::membership::{Membership, Role};
use crate::sys::finally;
use crate::train::buffer::Buffer;
use crate::train::rpc::{CAPACITY, Chunk};
use crate::train::threads::{Monitor, lock, patiently, spawn};
use crate::{Error, Job, Node, Result, Sender};

/// How many chunks are read from one rank before the next has its turn.
const CHUNKS_IN_A_ROW: usize = 4;

/// What other threads ask of the host.
pub(super) enum Order {
    /// Parks the requests for this shard until it is started.
    Add(u64, Box<Server>),
    /// Gives a shard the table's id at each rank.
    Start(u64, Vec<u64>, Option<Ledger>),
    /// Removes a shard that was never started.
    Withdraw(u64),
    Answer(Answer),
    /// The outcome of opening the channel of this tag for a rank's replies.
    Opened(usize, u64, Result<Box<Sender<u8>>>),
}

/// What the host's thread shares with the threads that give it orders.
#[derive(Default)]
struct HostState {
    orders: Vec<Order>,
    is_running: bool,
    thread: Option<JoinHandle<()>>,
    /// How many tables this rank is making now.
    makers: usize,
    /// The job has been dropped, so it makes no more.
    is_dismissed: bool,
}

/// The handle on the host's thread. A job's tables share one.
#[derive(Default)]
pub(super) struct Host {
    state: Mutex<HostState>,
    /// `state` has changed since the thread last looked.
    has_news: AtomicBool,
    /// Each shard holds a clone of this, so its count of references tells whether any is in use.
    pub shards: Arc<()>,
    /// At rank 0, the proposals that await a verdict, oldest first.
    pub proposals: Monitor<Vec<(Asker, Buffer)>>,
}

/// Keeps the host running while a table is being made. Its shard is withdrawn unless it has been started by then.
pub(super) struct Making<'a> {
    host: &'a Host,
    node: &'a Node,
    id: u64,
}

impl Making<'_> {
    pub fn order(&self, order: Order) {
        self.host.update(self.node, |state| state.orders.push(order));
    }
}

impl Drop for Making<'_> {
    fn drop(&mut self) {
        self.order(Order::Withdraw(self.id));
        self.host.update(self.node, |state| state.makers -= 1);
    }
}

impl Host {
    pub fn begin_making<'a>(self: &'a Arc<Self>, job: &'a Job, id: u64) -> Result<Making<'a>> {
        let mut state = lock(&self.state);
        if !state.is_running {
            let serving = Serving::new(self, job);
            state.thread = Some(spawn("fw-table", move || serving.run())?);
            state.is_running = true;
        }
        state.makers += 1;
        Ok(Making { host: self, node: job.node(), id })
    }

    /// Changes what is shared with the host's thread, and wakes that.
    fn update(&self, node: &Node, change: impl FnOnce(&mut HostState)) {
        let mut state = lock(&self.state);
        change(&mut state);
        // An order may hold a shard or a channel, which nothing else would drop.
        let unwanted = if state.is_running { Vec::new() } else { std::mem::take(&mut state.orders) };
        drop(state);
        drop(unwanted);
        self.has_news.store(true, SeqCst);
        node.wake(Role::Requests);
    }

    /// The job has been dropped. Unless a shard is still in use, the thread has let go of the node when this returns.
    pub fn dismiss(&self, node: &Node) {
        let mut thread = None;
        self.update(node, |state| {
            state.is_dismissed = true;
            thread = state.thread.take();
        });
        if let Some(thread) = thread.filter(|_| Arc::strong_count(&self.shards) == 1) {
            let _ = thread.join();
        }
    }
}

/// The thread's own state.
struct Serving {
    servers: HashMap<u64, Server>,
    /// By rank. The entry of a rank that has gone for good is `None`.
    connections: BTreeMap<usize, Option<InboundConnection>>,
    answers: Vec<Answer>,
    /// Opens channels, which waits for the peer.
    opener: Strand,
    /// The job's count of changes when its contacts were last looked at.
    changes: Option<u64>,
    host: Arc<Host>,
    node: Node,
    membership: Membership,
}

impl Serving {
    fn new(host: &Arc<Host>, job: &Job) -> Self {
        let (servers, connections, answers, changes) = Default::default();
        // Its thread never lingers.
        let opener = Strand::new(&Arc::new(AtomicBool::new(true)));
        let (host, node, membership) = (host.clone(), job.node().clone(), job.membership().clone());
        Self { servers, connections, answers, opener, changes, host, node, membership }
    }

    fn run(mut self) {
        let node = self.node.clone();
        let outcome = finally(
            &mut self,
            |serving| {
                let mut turn = || serving.turn();
                while patiently(|| node.wait_on(Role::Requests, &|| "a request".into(), &mut turn))? {}
                Ok(())
            },
            |serving, outcome: Result<()>| {
                if outcome.is_err() {
                    serving.stop();
                }
                outcome
            },
        );
        if let Err(error) = outcome {
            tracing::debug!(%error, "stopped serving tables");
        }
    }

    fn stop(&mut self) {
        self.host.update(&self.node, |state| state.is_running = false);
        if self.node.check() == Err(Error::Aborted) {
            for server in self.servers.values() {
                server.note_abort();
            }
        }
    }

    /// Does what there is to do. It gives true if there was anything, and false once the thread is not needed.
    fn turn(&mut self) -> Result<Option<bool>> {
        self.membership.check()?;
        let mut moved = self.take_orders();
        let changes = Some(self.membership.state().changes());
        if self.changes != changes {
            self.changes = changes;
            for (rank, peer) in self.membership.contacts(|rank| !self.connections.contains_key(&rank)) {
                self.connections.insert(rank, InboundConnection::new(peer).ok());
            }
            for (&rank, connection) in &mut self.connections {
                if let Some(connection) = connection {
                    connection.has_left = self.membership.state().has_left(rank, false);
                }
            }
        }
        let mut next = self.connections.keys().next().copied();
        while let Some(rank) = next {
            moved |= self.serve(rank).unwrap_or_else(|error| self.end_connection(rank, error));
            next = self.connections.range(rank + 1..).next().map(|(&rank, _)| rank);
        }
        self.membership.check()?;
        self.servers.retain(|_, server| server.resume(self.membership.state(), &mut self.answers));
        moved |= self.post_answers()?;
        Ok(if moved { Some(true) } else { self.may_stop().then_some(false) })
    }

    fn may_stop(&self) -> bool {
        if !self.servers.is_empty() {
            return false;
        }
        let has_callers = self.connections.values().flatten().any(|connection| connection.requests.is_connected());
        let mut state = lock(&self.host.state);
        let has_work = !state.orders.is_empty() || state.makers > 0;
        state.is_running = has_work || (has_callers && !state.is_dismissed);
        !state.is_running
    }

    fn take_orders(&mut self) -> bool {
        if !self.host.has_news.load(SeqCst) {
            return false;
        }
        self.host.has_news.store(false, SeqCst);
        let orders = std::mem::take(&mut lock(&self.host.state).orders);
        for order in orders {
            self.obey(order);
        }
        true
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Add(id, server) => drop(self.servers.insert(id, *server)),
            Order::Start(id, ids, ledger) => {
                let is_present = |rank, client| match self.connections.get(&rank) {
                    Some(Some(connection)) => connection.guests.contains_key(&client),
                    _ => false,
                };
                if let Some(server) = self.servers.get_mut(&id) {
                    server.start(ids, ledger, self.membership.state(), is_present);
                }
            }
            Order::Withdraw(id) => {
                if self.servers.get(&id).is_some_and(|server| !server.has_started()) {
                    let error = self.gave_up();
                    let askers = self.servers.remove(&id).into_iter().flat_map(Server::into_askers);
                    self.answers.extend(askers.map(|to| Answer::new(to, Err(error.clone()))));
                }
            }
            Order::Answer(answer) => self.answers.push(answer),
            Order::Opened(rank, tag, sender) => {
                // The connection that asked for the channel may have ended since, and another may have its place.
                let connection = match self.connections.get_mut(&rank) {
                    Some(Some(connection)) if connection.reply_tag == Some(tag) => Some(connection),
                    _ => None,
                };
                match (connection, sender) {
                    (Some(connection), Ok(sender)) => connection.replies = Some(*sender),
                    (Some(_), Err(error)) => _ = self.end_connection(rank, error),
                    (None, Ok(sender)) => sender.close_in_background(),
                    (None, Err(_)) => {}
                }
            }
        }
    }

    fn gave_up(&self) -> Error {
        let job = self.membership.state();
        job.error(job.loss(job.rank, "it has given up making the table"))
    }

    /// Reads a rank's requests and sends its replies, and says whether there were any.
    fn serve(&mut self, rank: usize) -> Result<bool> {
        let mut moved = false;
        for _ in 0..CHUNKS_IN_A_ROW {
            let Some(Some(connection)) = self.connections.get_mut(&rank) else { return Ok(false) };
            let Some(bytes) = connection.requests.peek_arrived()? else {
                // Its channel stays open for as long as it keeps a table's handle.
                if connection.has_left {
                    return Err(connection.peer.loss("it has left the job"));
                }
                break;
            };
            let chunk = Chunk::parse(&bytes)?;
            let (client, is_in_turn) = (chunk.stream() & !IN_TURN, chunk.stream() & IN_TURN != 0);
            let guest = connection.guests.entry(client).or_default();
            if let Some(server) = self.servers.get_mut(&guest.shard).filter(|_| is_in_turn) {
                server.take_gradient(rank, chunk.start(), chunk.body)?;
            }
            let head = if is_in_turn { guest.assembly.push_head(&chunk) } else { guest.assembly.push(&chunk) };
            drop(bytes);
            moved = true;
            if let Some(Head { serial, shard, request }) = head? {
                let body = guest.assembly.take_body(Buffer::default());
                guest.shard = shard;
                connection.forget_replies(client);
                self.take(shard, Call { asker: Asker { rank, client, serial }, request, body })?;
                self.post_answers()?;
            }
        }
        if let Some(Some(connection)) = self.connections.get_mut(&rank) {
            moved |= connection.send()?;
        }
        Ok(moved)
    }

    fn take(&mut self, shard: u64, call: Call) -> Result<()> {
        let asker @ Asker { rank, client, .. } = call.asker;
        let outcome = match call.request {
            ShardRequest::Open { replies } => {
                self.open_replies(rank, replies)?;
                if lock(&self.host.state).is_dismissed { Err(self.gave_up()) } else { Ok(Default::default()) }
            }
            ShardRequest::Close => {
                if let Some(Some(connection)) = self.connections.get_mut(&rank) {
                    connection.guests.remove(&client);
                }
                self.see_off(rank, client, "it has closed the table", false);
                return Ok(());
            }
            ShardRequest::Propose => match call.body {
                Ok(body) => {
                    self.host.proposals.change(|proposals| proposals.push((asker, body)));
                    return Ok(());
                }
                Err(error) => Err(error),
            },
            _ => {
                // A shard is added before any rank can know its id, but perhaps since this turn began.
                if !self.servers.contains_key(&shard) {
                    self.take_orders();
                }
                if let Some(server) = self.servers.get_mut(&shard) {
                    server.take(call, &mut self.answers);
                    return Ok(());
                }
                Err(self.gave_up())
            }
        };
        self.answers.push(Answer::new(asker, outcome));
        Ok(())
    }

    fn open_replies(&mut self, rank: usize, tag: u64) -> Result<()> {
        let Some(Some(connection)) = self.connections.get_mut(&rank) else { return Ok(()) };
        if connection.reply_tag.is_some() {
            return Ok(());
        }
        connection.reply_tag = Some(tag);
        let (peer, host, node) = (connection.peer.for_role(Role::Replies), self.host.clone(), self.node.clone());
        self.opener.run(move || {
            let opened = Order::Opened(rank, tag, patiently(|| peer.connect_tx(tag, CAPACITY)).map(Box::new));
            host.update(&node, |state| state.orders.push(opened));
        })
    }

    /// Says whether there were any. Once the job has ended here, an answer may be the error of that ending, which means
    /// nothing to another rank. So none is posted, and the rank that asked learns that this one has gone.
    fn post_answers(&mut self) -> Result<bool> {
        self.membership.check()?;
        let has_any = !self.answers.is_empty();
        for answer in self.answers.drain(..) {
            if let Some(Some(connection)) = self.connections.get_mut(&answer.to.rank) {
                connection.answer(answer);
            }
        }
        Ok(has_any)
    }

    /// One of a rank's tables has ended. If the rank `is_lost`, so have its shards.
    fn see_off(&mut self, rank: usize, client: u64, reason: &str, is_lost: bool) {
        self.host
            .proposals
            .change(|proposals| proposals.retain(|(asker, _)| (asker.rank, asker.client) != (rank, client)));
        let job = self.membership.state();
        let error = job.error(job.loss(rank, reason));
        for server in self.servers.values_mut() {
            server.see_off(rank, client, &error, is_lost);
        }
    }

    /// A rank's connection has ended, with all its tables. It may make another, unless it has gone.
    fn end_connection(&mut self, rank: usize, error: Error) -> bool {
        // If the job has ended here, that is why the connection did, and the other rank is not to blame.
        if self.membership.check().is_err() {
            return true;
        }
        let Some(connection) = self.connections.get_mut(&rank).and_then(Option::take) else { return true };
        let reason = match &error {
            Error::PeerLost { reason, .. } => reason.clone(),
            Error::Closed(_) => "it has closed the table".into(),
            other => {
                tracing::warn!(error = %other, "stopped serving the tables of rank {rank}");
                other.to_string()
            }
        };
        let is_lost = !connection.peer.is_alive();
        for &client in connection.guests.keys() {
            self.see_off(rank, client, &reason, is_lost);
        }
        let (peer, was_used) = (connection.peer.clone(), connection.requests.is_connected() && !connection.has_left);
        drop(connection);
        self.connections.insert(rank, InboundConnection::new(peer).ok().filter(|_| was_used));
        true
    }
}
