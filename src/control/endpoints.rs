//! The far ends of a peer's queues and channels.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use super::Session;
use super::inbound::{Inbound, Usage};
use super::mailbox::Mailboxes;
use super::message::{Closing, DataSocket, Placement, Reply, RingSpec};
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::memory::SpanMut;
use crate::sys::{Socket, lock};
use crate::transport::{Acceptance, Endpoint, Proposal};

/// What one peer may make us hold, beside the bytes of its rings.
const MAX_QUEUES: usize = 4096;
const MAX_PARKED: usize = 256;

#[derive(Default)]
pub(super) struct Served {
    queues: HashMap<u64, FarEnd>,
    /// Data connections that no queue has asked for yet, oldest first.
    parked: VecDeque<(u64, Socket, Instant)>,
    pub mailboxes: Mailboxes,
    pub ring_usage: Arc<Usage>,
    /// One clone for each call that is with the worker.
    pub slow_calls: Arc<()>,
    closed: bool,
}

#[derive(Default)]
struct FarEnd {
    endpoints: Vec<(Transport, Box<dyn Endpoint>)>,
    ring: Option<Arc<Inbound>>,
}

impl FarEnd {
    /// Lets land what has arrived, and nothing after it.
    fn stop(self, how: Option<Closing>) -> Option<Arc<Inbound>> {
        drop(self.endpoints);
        self.ring.inspect(|ring| {
            *lock(&ring.endpoint) = None;
            ring.registry.retire(ring.entry.id);
            how.map(|how| ring.closed.set(how));
            ring.entry.counters.event().wake();
        })
    }
}

pub(super) type Outcome = Result<(Reply, Option<OwnedFd>)>;

impl Session {
    pub(super) fn park(&self, id: u64, socket: Socket) {
        let mut served = lock(&self.served);
        if served.parked.len() == MAX_PARKED {
            served.parked.pop_front();
        }
        if !served.closed {
            served.parked.push_back((id, socket, Instant::now()));
        }
        self.core.news.wake();
    }

    pub(super) fn unpark(&self, id: u64) -> Option<Socket> {
        let parked = &mut lock(&self.served).parked;
        parked.remove(parked.iter().position(|(parked, ..)| *parked == id)?).map(|(_, socket, _)| socket)
    }

    /// Closes the parked connections of opens that were given up. One that goes on takes no longer than a round trip.
    pub(super) fn close_stale_parked(&self) {
        let limit = self.core.settings.liveness.max(self.peer.liveness);
        let is_open = |socket: &Socket| socket.peek_span(SpanMut::new(&mut [0])).is_ok();
        // The worker holds the lock while it lands a closing queue's data, and this thread must not wait for that.
        if let Ok(mut served) = self.served.try_lock() {
            served.parked.retain(|(_, socket, since)| since.elapsed() < limit && is_open(socket));
        }
    }

    pub(super) fn open(
        &self,
        queue: u64,
        offer: &Proposal,
        socket: Option<DataSocket>,
        spec: Option<RingSpec>,
        descriptor: Option<OwnedFd>,
    ) -> Outcome {
        let (core, served) = (&self.core, lock(&self.served));
        if served.queues.len() >= MAX_QUEUES && !served.queues.contains_key(&queue) {
            return Err(Error::Exhausted(format!("a peer may have {MAX_QUEUES} queues and channels open")));
        }
        drop(served);
        let socket = match socket {
            None => None,
            Some(DataSocket::Passed) => {
                let socket = descriptor.ok_or(rustix::io::Errno::MFILE.into()).and_then(Socket::received);
                Some(socket.map_err(|cause| Error::os("receive a data connection", "recvmsg", cause))?)
            }
            Some(DataSocket::Parked(id)) => {
                Some(self.unpark(id).ok_or_else(|| Error::Protocol("no such data connection".into()))?)
            }
        };
        let Acceptance { endpoint, answer } =
            core.transports.accept(offer, socket, spec.is_some(), self.tick_period())?;
        let domain = self.domain()?;
        let (ring, file) = spec.map(|spec| self.make_ring(queue, spec)).transpose()?.unzip();
        let mut description = ring.as_ref().map(|ring| self.describe(&ring.entry, domain.as_deref())).transpose()?;
        let file = file.flatten().filter(|_| self.is_local);
        if let Some(description) = description.as_mut().filter(|_| file.is_some()) {
            description.placement = Some(Placement::WHOLE);
        }
        let mut served = lock(&self.served);
        if served.closed || ring.is_some() && served.queues.contains_key(&queue) {
            return Err(Error::Closed("the connection is closed".into()));
        }
        match ring {
            None => {
                // A poster asks for a path again only if it timed out on the last one, which then carried nothing.
                let endpoints = &mut served.queues.entry(queue).or_default().endpoints;
                endpoints.retain(|(transport, _)| *transport != offer.transport);
                endpoints.extend(endpoint.map(|endpoint| (offer.transport, endpoint)));
            }
            Some(ring) => {
                *lock(&ring.endpoint) = endpoint;
                core.registry.expose(&ring.entry);
                served.mailboxes.offer(ring.clone());
                served.queues.insert(queue, FarEnd { endpoints: Vec::new(), ring: Some(ring) });
            }
        }
        drop(served);
        if let Some(spec) = spec {
            self.discard_if_unwanted(spec.tag, spec.scope);
            spec.role.wake(core);
            core.news.wake();
        }
        Ok((Reply::Opened { answer, ring: description }, file))
    }

    pub(super) fn on_close_queue(&self, queue: u64, how: Closing) {
        // The call that opens it may still be with the worker, and may end while we close.
        let may_be_opening = Arc::strong_count(&lock(&self.served).slow_calls) > 1;
        // At once, because a later acknowledgement counts on it.
        self.close_queue(queue, how);
        if may_be_opening {
            let session = self.arc();
            self.core.worker.run(move || session.close_queue(queue, how));
        }
    }

    fn close_queue(&self, queue: u64, how: Closing) {
        // The lock is held throughout, so that nobody takes the session for ended while this is still landing data.
        let mut served = lock(&self.served);
        let Some(end) = served.queues.remove(&queue) else { return };
        // No receiver should get the remains of a connect that failed.
        if let Some(ring) = end.ring.as_ref().filter(|_| how == Closing::Unused) {
            served.mailboxes.withdraw(ring);
        }
        if let Some(ring) = end.stop(Some(how)).filter(|_| how == Closing::Delivered) {
            ring.free_if_empty();
        }
    }

    /// Returns the rings that were open, whose readers must be woken.
    pub(super) fn stop_serving(&self) -> Vec<Arc<Inbound>> {
        let mut served = lock(&self.served);
        served.closed = true;
        served.parked = VecDeque::new();
        std::mem::take(&mut served.queues).into_values().filter_map(|end| end.stop(None)).collect()
    }

    pub(super) fn has_unclaimed_rings(&self) -> bool {
        lock(&self.served).mailboxes.has_rings()
    }
}
