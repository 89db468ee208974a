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

type Answer = (Result<Tensors, WireError>, Owed, Obligation);

/// A request to answer. The client gets an error if it is dropped instead.
pub(crate) struct Request {
    pub verb: Verb,
    pub inputs: Tensors,
    pub reply: Reply,
}

pub(crate) struct Reply {
    writer: Option<mpsc::Sender<Answer>>,
    owed: Option<Owed>,
    given: Arc<Obligations>,
}

impl Reply {
    /// Hands the outcome to the client's own thread, so that a stalled client holds up no other.
    pub fn send(&mut self, outcome: Result<Tensors, String>) {
        // The client fills in the name by which it knows this worker.
        self.hand_over(outcome.map_err(|reason| WireError::Handler { worker: String::new(), reason }));
    }

    fn hand_over(&mut self, outcome: Result<Tensors, WireError>) {
        if let (Some(writer), Some(owed)) = (self.writer.take(), self.owed.take()) {
            // A client that has gone needs no reply.
            let _ = writer.send((outcome, owed, self.given.take()));
        }
    }
}

impl Drop for Reply {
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
    queue: VecDeque<(Verb, Result<Tensors>, mpsc::Sender<Answer>)>,
    owed: usize,
    stopping: bool,
}

#[derive(Clone)]
pub(crate) struct Desk {
    pub node: Node,
    state: Arc<Monitor<State>>,
    /// The replies that have been given and not yet written.
    given: Arc<Obligations>,
}

impl Desk {
    /// Takes requests until [`close`](Self::close).
    pub fn open(address: &str, config: &Config) -> Result<Self> {
        let node = Node::listen_with(address, config)?;
        let desk = Self { given: node.obligations("replies to clients"), node, state: Arc::default() };
        desk.node.pool().alloc::<u8>(SIGN, 0)?;
        let (node, server) = (desk.node.clone(), desk.clone());
        let attend = move |client: &Peer| server.attend(client);
        spawn("fw-accept", move || accept_clients(&node, "fw-requests", attend, FOR_EVER, || Ok(())))?;
        Ok(desk)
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
        spawn("fw-replies", move || {
            for (outcome, _owed, _obligation) in replies {
                let sent = patiently(|| match outcome {
                    Ok(outputs) => outbox.send(&ReplyHead::Ok(outputs.entries), &[&outputs.data]),
                    Err(reason) => outbox.send(&ReplyHead::Err(reason), &[]),
                });
                if sent.is_err() {
                    break;
                }
            }
        })?;
        loop {
            let ((verb, entries), body): (RequestHead, _) = inbox.receive()?;
            let inputs = body.and_then(|body| Tensors::received(entries, body));
            if let Err(error @ Error::Protocol(_)) = inputs {
                return Err(error);
            }
            self.state.change(|state| state.queue.push_back((verb, inputs, writer.clone())));
        }
    }

    /// Waits for the next call or end of a pass. It gives `None` once the worker is to stop.
    pub fn next(&self) -> Result<Option<Request>> {
        let take = |state: &mut State| {
            if state.stopping {
                return Some(None);
            }
            let request = state.queue.pop_front()?;
            state.owed += 1;
            Some(Some(request))
        };
        while let Some((verb, inputs, writer)) = self.state.wait(&self.node, "a call", take)? {
            let mut reply =
                Reply { writer: Some(writer), owed: Some(Owed(self.state.clone())), given: self.given.clone() };
            match inputs {
                Ok(_) if verb == Verb::Stop => {
                    self.stop();
                    reply.send(Ok(Tensors::new()));
                }
                Ok(inputs) => return Ok(Some(Request { verb, inputs, reply })),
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
        let unanswered = std::mem::take(&mut self.state.lock().queue);
        drop(unanswered);
    }
}
