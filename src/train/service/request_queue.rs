//! A worker's side of the protocol. It gathers the requests of all clients in one queue, for one thread to answer.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::{ReplyHead, RequestHead, SIGN, Tensors, Verb};
use crate::control::obligations::{Obligation, Obligations};
use crate::train::rpc::{CAPACITY, Inbox, Outbox, WireError, accept_clients};
use crate::train::threads::{FOR_EVER, Monitor, patiently, spawn};
use crate::{Config, Error, Node, Peer, Result, tags, within};

/// How long a worker that stops waits for its clients to take their last replies.
const FAREWELL: Duration = Duration::from_secs(30);

/// A reply on its way to the thread that writes to its client.
struct Answer {
    outcome: Result<Tensors, WireError>,
    /// These two make the worker's close and the node's wait until the reply has been written.
    _owed: Owed,
    _obligation: Obligation,
}

/// A request that has been read and not yet taken.
struct Arrival {
    verb: Verb,
    /// An error if there was no memory for them.
    inputs: Result<Tensors>,
    writer: mpsc::Sender<Answer>,
}

/// A request that has been taken from the queue, for the handler to answer.
pub(crate) struct WorkerRequest {
    pub verb: Verb,
    pub inputs: Tensors,
    pub reply: ReplyHandle,
}

/// The way to answer one request. Only the first answer counts. If it is dropped with none, the client gets an error.
pub(crate) struct ReplyHandle {
    /// `None` once the request has been answered.
    unanswered: Option<(mpsc::Sender<Answer>, Owed)>,
    unwritten: Arc<Obligations>,
}

impl ReplyHandle {
    /// Hands the outcome to the client's own thread, so that a stalled client holds up no other.
    pub fn send(&mut self, outcome: Result<Tensors, String>) {
        // The client fills in the name by which it knows this worker.
        self.hand_over(outcome.map_err(|reason| WireError::Handler { worker: String::new(), reason }));
    }

    fn hand_over(&mut self, outcome: Result<Tensors, WireError>) {
        if let Some((writer, owed)) = self.unanswered.take() {
            // A client that has gone needs no reply.
            let _ = writer.send(Answer { outcome, _owed: owed, _obligation: self.unwritten.take() });
        }
    }
}

impl Drop for ReplyHandle {
    fn drop(&mut self) {
        self.send(Err("it gave no answer".into()));
    }
}

/// Counts a request from when it is taken until its reply has been written.
struct Owed(Arc<Monitor<State>>);

impl Drop for Owed {
    fn drop(&mut self) {
        self.0.change(|state| state.owed -= 1);
    }
}

#[derive(Default)]
struct State {
    arrivals: VecDeque<Arrival>,
    /// How many requests have been taken whose replies have not been written.
    owed: usize,
    stopping: bool,
}

/// A worker's node, and the requests of all its clients in the order of their arrival.
///
/// Its clones are the same queue. One thread accepts clients, and each client has a thread that reads its requests and
/// one that writes its replies. The worker takes requests with [`next`](Self::next), and must [`close`](Self::close)
/// the queue to end those threads. Replies carry no number, so one client's requests must be answered in their order.
#[derive(Clone)]
pub(crate) struct RequestQueue {
    pub node: Node,
    state: Arc<Monitor<State>>,
    /// The replies that have been given and not yet written.
    unwritten: Arc<Obligations>,
}

impl RequestQueue {
    /// Takes requests until [`close`](Self::close).
    pub fn open(address: &str, config: &Config) -> Result<Self> {
        let node = Node::listen_with(address, config)?;
        let queue = Self { unwritten: node.obligations("replies to clients"), node, state: Arc::default() };
        queue.node.pool().alloc::<u8>(SIGN, 0)?;
        let (node, server) = (queue.node.clone(), queue.clone());
        let attend = move |client: &Peer| server.attend(client);
        spawn("fw-accept", move || accept_clients(&node, "fw-requests", attend, FOR_EVER, || Ok(())))?;
        Ok(queue)
    }

    fn attend(&self, client: &Peer) {
        if let Err(error) = patiently(|| self.read_requests(client)) {
            tracing::debug!("no more calls from {client}: {error}");
        }
    }

    fn read_requests(&self, client: &Peer) -> Result<()> {
        let mut inbox = Inbox::open(client, tags::SERVICE_REQUESTS, CAPACITY)?;
        let mut outbox = Outbox::open(client, tags::SERVICE_REPLIES, CAPACITY)?;
        let (writer, replies) = mpsc::channel::<Answer>();
        spawn("fw-replies", move || patiently(|| write_replies(&mut outbox, replies)))?;
        loop {
            let ((verb, entries), body): (RequestHead, _) = inbox.receive()?;
            let inputs = body.and_then(|body| Tensors::received(entries, body));
            if let Err(error @ Error::Protocol(_)) = inputs {
                return Err(error);
            }
            self.state.change(|state| state.arrivals.push_back(Arrival { verb, inputs, writer: writer.clone() }));
        }
    }

    /// Waits for the next call or end of a pass. It gives `None` once the worker is to stop.
    pub fn next(&self) -> Result<Option<WorkerRequest>> {
        let take = |state: &mut State| {
            if state.stopping {
                return Some(None);
            }
            let arrival = state.arrivals.pop_front()?;
            state.owed += 1;
            Some(Some(arrival))
        };
        while let Some(Arrival { verb, inputs, writer }) = self.state.wait(&self.node, "a call", take)? {
            let owed = Owed(self.state.clone());
            let mut reply = ReplyHandle { unanswered: Some((writer, owed)), unwritten: self.unwritten.clone() };
            match inputs {
                Ok(_) if verb == Verb::Stop => {
                    self.stop();
                    reply.send(Ok(Tensors::new()));
                }
                Ok(inputs) => return Ok(Some(WorkerRequest { verb, inputs, reply })),
                Err(error) => {
                    tracing::warn!(%error, "refused a call");
                    reply.hand_over(Err(WireError::Exhausted(error.to_string())));
                }
            }
        }
        Ok(None)
    }

    /// Makes [`next`](Self::next) give no more requests.
    pub fn stop(&self) {
        self.state.change(|state| state.stopping = true);
    }

    /// Delivers the replies that were given and leaves. Calls that were not begun fail at their clients.
    pub fn close(&self) {
        self.stop();
        let _ = within(FAREWELL, || self.state.wait(&self.node, "replies", |state| (state.owed == 0).then_some(())));
        self.node.close();
        let unanswered = std::mem::take(&mut self.state.lock().arrivals);
        drop(unanswered);
    }
}

/// Writes one client's replies, until no more can come or the client has gone.
fn write_replies(outbox: &mut Outbox, replies: mpsc::Receiver<Answer>) -> Result<()> {
    for answer in replies {
        match answer.outcome {
            Ok(outputs) => outbox.send(&ReplyHead::Ok(outputs.entries), &[&outputs.data])?,
            Err(error) => outbox.send(&ReplyHead::Err(error), &[])?,
        }
    }
    Ok(())
}
