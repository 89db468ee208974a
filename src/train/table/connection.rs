//! The connection from this rank's tables to one other rank, and each table's stream on it.

use std::collections::HashMap;
use std::mem::take;
use std::sync::{Arc, Mutex};

use super::protocol::{Head, IN_TURN, ShardReply, ShardRequest, reply_tag};
use crate::node::membership::{Membership, Role};
use crate::sys::detached;
use crate::train::buffer::Buffer;
use crate::train::rpc::{Assembly, CAPACITY, Chunk, Outgoing};
use crate::train::threads::lock;
use crate::{Job, Node, Peer, Queue, Receiver, Result, Sender, tags};

/// The two channels that all of a job's tables at this rank use to reach one other rank.
///
/// The tables' streams share it, and it closes with the last of them. It has no thread. Whoever waits for a reply reads
/// all that have come, and leaves those of other tables in their slots.
pub(super) struct Connection {
    requests: Mutex<Sender<u8>>,
    replies: Mutex<Replies>,
    reply_tag: u64,
    peer: Peer,
    node: Node,
    membership: Membership,
}

struct Replies {
    receiver: Receiver<u8>,
    /// By client.
    slots: HashMap<u64, Slot>,
}

#[derive(Default)]
struct Slot {
    assembly: Assembly,
    /// The last whole reply, with its request's serial number.
    reply: Option<(u64, ShardReply)>,
}

impl Connection {
    pub fn open(job: &Job, rank: usize) -> Result<Self> {
        let (peer, reply_tag) = (job.peer(rank)?, reply_tag(super::random_id()?));
        let receiver = peer.for_role(Role::Replies).connect_rx(reply_tag, CAPACITY)?;
        Ok(Self {
            requests: Mutex::new(peer.for_role(Role::Requests).connect_tx(tags::TABLE_REQUESTS, CAPACITY)?),
            replies: Mutex::new(Replies { receiver, slots: HashMap::new() }),
            reply_tag,
            peer,
            node: job.node().clone(),
            membership: job.membership().clone(),
        })
    }
}

/// One table's stream of requests and replies on a [`Connection`], which leads to one shard.
///
/// The table's client owns it. Only the reply to the newest request counts, and older ones are dropped. Dropping the
/// stream closes the table at the other rank.
pub(super) struct ShardStream {
    connection: Arc<Connection>,
    /// The table's id at this rank, and at the other.
    client: u64,
    pub shard: u64,
    serial: u64,
    /// The number and the body of the last reply.
    pub number: u64,
    pub body: Buffer,
}

impl ShardStream {
    /// Sends the first request. Its reply says that the other rank will notice when this stream ends.
    pub fn open(connection: Arc<Connection>, client: u64) -> Result<Self> {
        lock(&connection.replies).slots.insert(client, Slot::default());
        let replies = connection.reply_tag;
        let mut stream = Self { connection, client, shard: 0, serial: 0, number: 0, body: Buffer::default() };
        stream.send(ShardRequest::Open { replies }, &[])?;
        Ok(stream)
    }

    pub fn peer(&self) -> &Peer {
        &self.connection.peer
    }

    /// Sends a request with `parts` joined as its body. If this fails, the other rank sees nothing of it.
    pub fn send(&mut self, request: ShardRequest, parts: &[&[u8]]) -> Result<()> {
        let Connection { requests, node, membership, peer, .. } = &*self.connection;
        let stream_id = if matches!(request, ShardRequest::Apply { .. }) { self.client | IN_TURN } else { self.client };
        self.serial += 1;
        let mut message = Outgoing::new(stream_id, &Head { serial: self.serial, shard: self.shard, request }, parts);
        while !message.is_sent() {
            node.wait_on(Role::Replies, &|| format!("{peer} to take a request"), || {
                membership.check()?;
                Ok(message.try_send_chunk(&mut lock(requests), parts)?.then_some(()))
            })?;
        }
        Ok(())
    }

    /// The outcome of the last request, if its reply has come. That fills [`number`](Self::number) and the body.
    pub fn poll(&mut self) -> Result<Option<Result<()>>> {
        self.connection.membership.check()?;
        let Replies { receiver, slots } = &mut *lock(&self.connection.replies);
        loop {
            let slot = slots.entry(self.client).or_default();
            if let Some((_, reply)) = slot.reply.take().filter(|(serial, _)| *serial == self.serial) {
                self.body.trim();
                let body = slot.assembly.take_body(take(&mut self.body));
                let outcome = match (reply, body) {
                    (Err(refusal), _) => Err(refusal.into()),
                    (Ok(_), Err(shortage)) => Err(shortage),
                    (Ok(number), Ok(body)) => {
                        self.number = number;
                        self.body = body;
                        Ok(())
                    }
                };
                return Ok(Some(outcome));
            }
            // A rank that cannot open the channel for its replies closes that of the requests.
            let is_refused = !receiver.is_connected() && lock(&self.connection.requests).is_reader_gone();
            let Some(bytes) = receiver.peek_arrived()? else {
                let reason = "it has stopped serving this rank's tables, and its log has the cause";
                return if is_refused { Err(self.peer().loss(reason)) } else { Ok(None) };
            };
            let chunk = Chunk::parse(&bytes)?;
            // A table that has been closed here has no slot.
            if let Some(slot) = slots.get_mut(&chunk.stream()) {
                slot.reply = slot.assembly.push(&chunk)?;
            }
        }
    }

    /// Sends a request whose outcome does not matter, if that takes no waiting.
    pub fn post(&mut self, request: ShardRequest) {
        let _ = detached(std::time::Duration::ZERO, || self.send(request, &[]));
    }
}

impl Drop for ShardStream {
    fn drop(&mut self) {
        if self.connection.membership.check().is_ok() {
            lock(&self.connection.replies).slots.remove(&self.client);
            // The other rank always reads its requests, so this waits only for one that is falling silent.
            let _ = detached(std::time::Duration::MAX, || self.send(ShardRequest::Close, &[]));
        }
    }
}

/// The queues to one rank that no call is using now.
pub(super) struct Queues {
    pub peer: Peer,
    idle: Mutex<Vec<Queue>>,
}

impl Queues {
    pub fn new(peer: Peer) -> Self {
        Self { peer, idle: Mutex::default() }
    }

    /// Holds up every call of [`with`](Self::with) until the result is dropped. Each must then open a new queue.
    #[cfg(test)]
    pub fn hold(&self) -> impl Sized {
        let mut idle = lock(&self.idle);
        idle.clear();
        idle
    }

    /// A queue is kept for the next call unless `body` fails, which may have failed the queue.
    pub fn with<R>(&self, body: impl FnOnce(&mut Queue) -> Result<R>) -> Result<R> {
        let idle = lock(&self.idle).pop();
        let mut queue = match idle {
            Some(queue) => queue,
            None => self.peer.queue()?,
        };
        let outcome = body(&mut queue)?;
        lock(&self.idle).push(queue);
        Ok(outcome)
    }
}
