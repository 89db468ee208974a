//! The far ends of a peer's queues and channels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::exports::describe;
use super::inbound::{Inbound, Usage};
use super::mailbox::Mailboxes;
use super::message::{Closing, Message, Placement, Reply, RingSpec};
use super::session::Answer;
use super::{Session, rails};
use crate::config::{MAX_RAILS, Transport};
use crate::error::{Error, Result};
use crate::protocol::rails::FarEnds;
use crate::sys::{Socket, lock};
use crate::transport::{Acceptance, Endpoint, EndpointSettings, NoticeSink, Opaque, Proposal, Purpose, Tally};

/// How many queues and channels one peer may have open here.
const MAX_QUEUES: usize = 4096;

/// Where the notices of one queue go.
pub(super) trait QueueInbox: NoticeSink {
    /// The queue has stopped, after it accepted notices of this cost.
    fn close(&self, cost: u64);
}

/// What this node holds for the queues and channels of one peer. Whatever that peer posts lands through these, unless
/// it maps our memory.
pub(super) struct Endpoints {
    session: Arc<Session>,
    /// Its lock comes before that of the mailboxes.
    table: Mutex<Table>,
    ring_usage: Arc<Usage>,
}

#[derive(Default)]
struct Table {
    /// By the number that the peer has given each.
    queues: HashMap<u64, FarEnd>,
    /// The far ends of those that are striped. They are used only under this table's lock, or by a channel's reader.
    striped: HashMap<u64, Weak<Mutex<FarEnds>>>,
    closed: bool,
}

impl Table {
    fn striped_ends(&self, queue: u64) -> Option<Arc<Mutex<FarEnds>>> {
        self.striped.get(&queue)?.upgrade()
    }
}

/// The far ends of all the paths of a striped queue, which stop when this is dropped.
struct StripedEnd {
    session: Arc<Session>,
    queue: u64,
    ends: Arc<Mutex<FarEnds>>,
}

impl Endpoint for StripedEnd {
    fn send_credit(&mut self, slot: u32, amount: u64) -> bool {
        if !lock(&self.ends).send_credit(slot, amount) {
            self.session.send(&Message::Credit { queue: self.queue, amount });
        }
        true
    }
}

enum FarEnd {
    /// At most one for each transport, or else one for all its rails.
    Queue(Vec<(Option<Transport>, Box<dyn Endpoint>)>, Arc<dyn QueueInbox>),
    Channel(Arc<Inbound>),
}

impl Endpoints {
    pub fn new(session: &Arc<Session>) -> Self {
        Self { session: session.clone(), table: Mutex::default(), ring_usage: Arc::default() }
    }

    /// Makes the far end of one of a queue's paths. Its notices go to `notices`, unless it has an earlier path.
    pub fn open_queue(
        &self,
        queue: u64,
        proposal: Option<&Proposal>,
        socket: Option<Socket>,
        notices: Arc<dyn QueueInbox>,
    ) -> Result<Answer> {
        let notices = match lock(&self.table).queues.get(&queue) {
            Some(FarEnd::Queue(_, earlier)) => earlier.clone(),
            _ => notices,
        };
        let Acceptance { endpoint, answer } = self.accept(queue, proposal, socket, Purpose::Queue(notices.clone()))?;
        let mut table = lock(&self.table);
        if table.closed {
            return Err(closed());
        }
        let FarEnd::Queue(endpoints, _) = table.queues.entry(queue).or_insert(FarEnd::Queue(Vec::new(), notices))
        else {
            return Err(closed());
        };
        // A poster asks for a path again only if the last try failed, and then that path has carried nothing.
        let transport = proposal.map(|proposal| proposal.transport);
        endpoints.retain(|(other, _)| *other != transport);
        endpoints.extend(endpoint.map(|endpoint| (transport, endpoint)));
        Ok((Reply::Opened { answer, ring: None }, None))
    }

    /// Makes a channel's ring and the far end of its path, and offers the ring to receivers.
    pub fn open_channel(
        &self,
        queue: u64,
        proposal: Option<&Proposal>,
        socket: Option<Socket>,
        spec: RingSpec,
        mailboxes: &Mailboxes,
    ) -> Result<Answer> {
        let session = &self.session;
        let Acceptance { endpoint, answer } = self.accept(queue, proposal, socket, Purpose::Channel)?;
        let (ring, file) = Inbound::new(&session.context, &self.ring_usage, queue, spec)?;
        let mut description = describe(session, &ring.entry, session.domain()?.as_deref())?;
        let file = file.filter(|_| session.is_local);
        if file.is_some() {
            description.placement = Some(Placement::WHOLE);
        }
        let mut table = lock(&self.table);
        if table.closed || table.queues.contains_key(&queue) {
            return Err(closed());
        }
        *lock(&ring.endpoint) = endpoint;
        session.context.registry.expose(&ring.entry);
        mailboxes.offer(ring.clone());
        table.queues.insert(queue, FarEnd::Channel(ring));
        Ok((Reply::Opened { answer, ring: Some(description) }, file))
    }

    /// With no `proposal` the queue is striped, and gets a far end that stands for those of all its paths.
    fn accept(
        &self,
        queue: u64,
        proposal: Option<&Proposal>,
        socket: Option<Socket>,
        purpose: Purpose,
    ) -> Result<Acceptance> {
        let mut table = lock(&self.table);
        if table.queues.len() >= MAX_QUEUES && !table.queues.contains_key(&queue) {
            return Err(Error::Exhausted(format!("a peer may have {MAX_QUEUES} queues and channels open")));
        }
        let Some(proposal) = proposal else {
            let striped = StripedEnd { session: self.session.clone(), queue, ends: Arc::default() };
            table.striped.insert(queue, Arc::downgrade(&striped.ends));
            return Ok(Acceptance { endpoint: Some(Box::new(striped)), answer: Opaque::default() });
        };
        drop(table);
        let settings = EndpointSettings { purpose, interval: self.session.tick_period(), tally: None };
        self.session.context.transports.accept(proposal, socket, settings)
    }

    /// Makes the far end of a striped queue's path on `rail`, and gives the answer to its offer.
    pub fn open_path(&self, queue: u64, rail: usize, proposal: &Proposal, socket: Option<Socket>) -> Result<Opaque> {
        let purpose = match lock(&self.table).queues.get(&queue).filter(|_| rail < 2 * MAX_RAILS) {
            Some(FarEnd::Queue(_, notices)) => Purpose::Queue(notices.clone()),
            Some(FarEnd::Channel(_)) => Purpose::Channel,
            None => return Err(closed()),
        };
        let tally = Arc::<Tally>::default();
        let settings = EndpointSettings { purpose, interval: rails::TICK / 2, tally: Some(tally.clone()) };
        let Acceptance { endpoint, answer } = self.session.context.transports.accept(proposal, socket, settings)?;
        let table = lock(&self.table);
        let (ends, endpoint) = table.striped_ends(queue).zip(endpoint).ok_or_else(closed)?;
        lock(&ends).add(rail, endpoint, tally);
        Ok(answer)
    }

    /// Stops the far end of a path that has failed, and tells the peer what that has applied.
    pub fn stop_path(&self, queue: u64, rail: usize) {
        let table = lock(&self.table);
        // If there is none, the queue or the session is ending, and nobody waits for the answer.
        if let Some(receipt) = table.striped_ends(queue).and_then(|ends| lock(&ends).stop(rail)) {
            self.session.send(&Message::PathStopped { queue, rail, receipt });
        }
    }

    /// Lets land what has arrived on a queue or channel, and nothing after it.
    pub fn close(&self, queue: u64, how: Closing, notice_cost: u64, mailboxes: &Mailboxes) {
        // The lock is held throughout, so that nobody takes the session for ended while this is still landing data.
        let mut table = lock(&self.table);
        table.striped.remove(&queue);
        let ring = match table.queues.remove(&queue) {
            None => return,
            Some(FarEnd::Channel(ring)) => ring,
            Some(FarEnd::Queue(endpoints, notices)) => {
                drop(endpoints);
                return notices.close(notice_cost);
            }
        };
        // No receiver should get the remains of a connect that failed.
        if how == Closing::Unused {
            mailboxes.withdraw(&ring);
        }
        self.stop_ring(&ring);
        let _ = ring.closed.set(how);
        ring.entry.counters.event().wake();
        if how == Closing::Delivered {
            ring.free_if_empty();
        }
    }

    /// As [`close`](Self::close) for all, and takes no new ones. It wakes no reader.
    pub fn close_all(&self) {
        let mut table = lock(&self.table);
        table.closed = true;
        for end in std::mem::take(&mut table.queues).into_values() {
            if let FarEnd::Channel(ring) = end {
                self.stop_ring(&ring);
            }
        }
    }

    fn stop_ring(&self, ring: &Inbound) {
        *lock(&ring.endpoint) = None;
        self.session.context.registry.retire(ring.entry.id);
    }
}

fn closed() -> Error {
    Error::Closed("the connection is closed".into())
}
