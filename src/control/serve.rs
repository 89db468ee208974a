//! Answering a peer's calls, and holding the far ends of its queues and the rings of its channels.

use std::collections::{HashMap, VecDeque};
use std::mem::discriminant;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::mailbox::Mailboxes;
use super::message::{Closing, MAX_NAMES, OpenPath, Placement, Reply, Request, RingSpec};
use super::{Path, Session, dial};
use crate::config::Transport;
use crate::error::{Error, Result, bytes};
use crate::memory::fork::Epoch;
use crate::memory::ring::{self, Layout};
use crate::memory::{Extent, Mapping, Socket, SpanMut, lock, thread, within};
use crate::registry::{Entry, Registry};
use crate::transport::verbs::{QueuePair, Role};
use crate::transport::{Endpoint, tcp};

/// What one peer may make us hold, beside the bytes of its rings.
const MAX_QUEUES: usize = 4096;
const MAX_RINGS: usize = 4096;
const MAX_PARKED: usize = 256;
const MAX_SLOW_CALLS: usize = 1024;
const DIAL_BACK_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Served {
    queues: HashMap<u64, FarEnd>,
    /// Data connections that no queue has asked for yet, oldest first.
    parked: VecDeque<(u64, Socket, Instant)>,
    pub mailboxes: Mailboxes,
    ring_usage: Arc<Usage>,
    /// One clone for each call that is with the worker.
    slow_calls: Arc<()>,
    closed: bool,
}

#[derive(Default)]
struct FarEnd {
    endpoints: Vec<Endpoint>,
    ring: Option<Arc<Inbound>>,
}

#[derive(Default)]
struct Usage {
    rings: AtomicUsize,
    bytes: AtomicUsize,
}

/// The receiving end of one incarnation of a channel.
pub(crate) struct Inbound {
    /// Declared first, so that it stops before the ring's memory and counter go.
    pub endpoint: Mutex<Option<Endpoint>>,
    pub spec: RingSpec,
    pub layout: Layout,
    /// Its counter counts the messages that have arrived, except over shm, where headers say so.
    pub entry: Arc<Entry>,
    /// Set when the sender has closed.
    pub closed: OnceLock<Closing>,
    pub epoch: Epoch,
    pub(super) queue: u64,
    usage: Arc<Usage>,
    registry: Arc<Registry>,
}

impl Inbound {
    pub(super) fn has_had_messages(&self) -> bool {
        !ring::was_never_written(&self.entry.extent)
    }

    /// A closed ring waits for its receiver, which may never come. If it holds nothing, it needs no pages for that.
    fn free_if_empty(&self) {
        let region = &self.entry.extent.region;
        if !self.has_had_messages() && lock(&region.attachments).is_empty() {
            region.mapping.iter().for_each(|mapping| mapping.discard(0, mapping.len()));
        }
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.usage.rings.fetch_sub(1, Relaxed);
        self.usage.bytes.fetch_sub(self.layout.bytes(), Relaxed);
    }
}

impl FarEnd {
    /// Lets land what has arrived, and nothing after it.
    fn stop(self, how: Option<Closing>) -> Option<Arc<Inbound>> {
        drop(self.endpoints);
        self.ring.inspect(|ring| {
            *lock(&ring.endpoint) = None;
            ring.registry.retire(ring.entry.id);
            how.map(|how| ring.closed.set(how));
            ring.entry.counters.bell().ring();
        })
    }
}

type Outcome = Result<(Reply, Option<OwnedFd>)>;

impl Session {
    pub(super) fn serve(&self, id: u64, request: Request, descriptor: Option<OwnedFd>) {
        let is_quick = match &request {
            Request::Lookup { names, .. } => names.is_empty() || !matches!(self.path(), Path::Verbs(_)),
            other => matches!(other, Request::Names { .. } | Request::Map { .. }),
        };
        if is_quick {
            return self.reply(id, self.answer(request, descriptor));
        }
        let slot = lock(&self.served).slow_calls.clone();
        if Arc::strong_count(&slot) > MAX_SLOW_CALLS + 1 {
            return self.reply(id, Err(Error::Exhausted(format!("a peer may have {MAX_SLOW_CALLS} calls unanswered"))));
        }
        let (session, dials) = (self.arc(), matches!(request, Request::DialBack { .. }));
        let job = move || {
            session.reply(id, session.answer(request, descriptor));
            drop(slot);
        };
        // Dialling waits on the peer, and the worker must wait on none.
        if !dials {
            self.core.worker.run(job);
        } else if let Err(error) = thread::spawn("farwrite-dial", job) {
            self.reply(id, Err(error));
        }
    }

    fn answer(&self, request: Request, descriptor: Option<OwnedFd>) -> Outcome {
        let core = &self.core;
        let reply = match request {
            Request::Ends => Reply::Ends(core.nics.ends().map_err(Error::Unavailable)?),
            Request::Lookup { names, watch } => self.lend(&names, watch)?,
            Request::Names { after } => Reply::Names(core.registry.names(after, MAX_NAMES)?),
            Request::Map { segment } => {
                let entry = core.registry.reach(segment).filter(|_| self.is_local);
                let file = entry.and_then(|entry| entry.extent.region.mapping.as_ref().map(Mapping::share));
                return Ok((Reply::Done, Some(file.ok_or_else(|| Error::Protocol("no such memory".into()))??)));
            }
            Request::DialBack { socket } => {
                let to = self.dialled.ok_or_else(|| Error::Protocol("this side did not dial".into()))?;
                self.park(socket, within(DIAL_BACK_LIMIT, || dial::attach(self, to, socket))?);
                Reply::Done
            }
            Request::Open { queue, path, ring } => return self.open(queue, path, ring, descriptor),
        };
        Ok((reply, None))
    }

    pub(super) fn park(&self, id: u64, socket: Socket) {
        let mut served = lock(&self.served);
        if served.parked.len() == MAX_PARKED {
            served.parked.pop_front();
        }
        if !served.closed {
            served.parked.push_back((id, socket, Instant::now()));
        }
        self.core.news.ring();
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

    fn open(&self, queue: u64, path: OpenPath, spec: Option<RingSpec>, descriptor: Option<OwnedFd>) -> Outcome {
        let (core, served) = (&self.core, lock(&self.served));
        if served.queues.len() >= MAX_QUEUES && !served.queues.contains_key(&queue) {
            return Err(Error::Exhausted(format!("a peer may have {MAX_QUEUES} queues and channels open")));
        }
        drop(served);
        let responder = |socket| tcp::Responder::new(socket, &core.pump, core.registry.clone(), self.tick_period());
        let stream = |socket| responder(socket).map(Endpoint::Stream);
        let (mut nic, mut qp) = (None, None);
        let endpoint = match path {
            OpenPath::Mapped => None,
            OpenPath::Passed => {
                let socket = descriptor.ok_or(rustix::io::Errno::MFILE.into()).and_then(Socket::received);
                Some(stream(socket.map_err(|cause| Error::os("receive a data connection", "recvmsg", cause))?)?)
            }
            OpenPath::Parked { socket } => {
                Some(stream(self.unpark(socket).ok_or_else(|| Error::Protocol("no such data connection".into()))?)?)
            }
            OpenPath::Verbs { route, qp: far } if core.settings.transport.allows(Transport::Verbs) => {
                let nic = nic.insert(core.nics.nic(route.near.device)?);
                let pair = QueuePair::new(nic, route, if spec.is_some() { Role::Credits } else { Role::Nothing })?;
                qp = Some(pair.address);
                Some(Endpoint::Verbs(Box::new(pair.connect(far)?)))
            }
            OpenPath::Verbs { .. } => return Err(Error::Unavailable("verbs was not offered".into())),
        };
        let (ring, file) = spec.map(|spec| self.make_ring(queue, spec)).transpose()?.unzip();
        let mut description = ring.as_ref().map(|ring| self.describe(&ring.entry, nic.as_deref())).transpose()?;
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
                endpoints.retain(|old| endpoint.as_ref().is_none_or(|new| discriminant(old) != discriminant(new)));
                endpoints.extend(endpoint);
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
            core.news.ring();
        }
        Ok((Reply::Opened { qp, ring: description }, file))
    }

    /// A ring has a memory file of its own that is never reused, so a shm sender's guard cannot outlive its bytes.
    fn make_ring(&self, queue: u64, spec: RingSpec) -> Result<(Arc<Inbound>, Option<OwnedFd>)> {
        let (usage, budget) = (lock(&self.served).ring_usage.clone(), self.core.settings.channel_budget);
        let layout = spec.capacity.checked_mul(spec.dtype.size()).and_then(Layout::new);
        let used = usage.bytes.load(Relaxed);
        let Some(layout) = layout.filter(|layout| layout.bytes() <= budget.saturating_sub(used)) else {
            return Err(Error::Exhausted(format!(
                "a channel of {} {} elements needs a ring of twice that size, and {} of the {} that one peer may use \
                 are taken. Close channels, or raise Config::channel_budget at the receiver.",
                spec.capacity,
                spec.dtype,
                bytes(used as u64),
                bytes(budget as u64)
            )));
        };
        if usage.rings.load(Relaxed) >= MAX_RINGS {
            return Err(Error::Exhausted(format!("a peer may have {MAX_RINGS} channels that are open or unread")));
        }
        let mut mapping = Mapping::new(layout.bytes())?;
        let (file, registry) = (mapping.take_file(), self.core.registry.clone());
        let extent = Extent::of(mapping, layout.bytes()).expect("the mapping was made that long");
        let entry = registry.unnamed(&format!("channel {}", spec.tag), extent)?;
        spec.role.readers_bell().inspect(|&bell| entry.counters.share_bell(bell));
        usage.rings.fetch_add(1, Relaxed);
        usage.bytes.fetch_add(layout.bytes(), Relaxed);
        let (endpoint, closed, epoch) = (Mutex::default(), OnceLock::new(), self.core.pump.epoch);
        Ok((Arc::new(Inbound { endpoint, spec, layout, entry, closed, epoch, queue, usage, registry }), file))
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
