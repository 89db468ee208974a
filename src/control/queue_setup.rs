//! Opening queues and channels.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::message::{Closing, Description, Reply, Request, RingSpec};
use super::open::{Opened, open_path, path_settings};
use super::queues::queue_closed;
use super::rails::{Group, RailTable, Width};
use super::{OpenQueue, PeerState, keeper};
use crate::error::Result;
use crate::memory::Extent;
use crate::protocol::rails::is_cut;
use crate::registry::Entry;
use crate::transport::Target;

/// A channel's ring at the peer, and the entry whose counter takes its credit.
pub(crate) struct OpenedRing {
    pub target: Arc<Target>,
    pub credit: Arc<Entry>,
}

pub(crate) async fn open_queue(peer: &Arc<PeerState>) -> Result<OpenQueue> {
    let mut new = NewQueue::new(peer, None)?;
    open_primary(peer, new.queue(), None, None).await?;
    Ok(new.finish())
}

/// Opens the sending end of a channel, whose ring must have `bytes`.
pub(crate) async fn open_channel(
    peer: &Arc<PeerState>,
    mut spec: RingSpec,
    bytes: usize,
) -> Result<(OpenQueue, OpenedRing)> {
    let session = &peer.session;
    session.check()?;
    let name = format!("channel {}", spec.tag);
    let credit = session.context.registry.unnamed(&name, Extent::empty())?;
    if let Some(event) = spec.role.writers_event() {
        credit.counters.share_event(event);
    }
    spec.credit_slot = credit.counters.first;
    let mut new = NewQueue::new(peer, Some(spec.credit_slot))?;
    let (ring, file) = open_primary(peer, new.queue(), Some(spec), Some(credit.clone())).await?;
    new.queue().state.enter(|state| state.keep(credit.clone()));
    let ring = ring.filter(|ring| ring.meta.bytes == bytes && ring.placement.is_some() == session.is_local);
    let ring = ring.ok_or_else(|| session.violated("it made a ring of another size"))?;
    let target = peer.imports.ring(&name, ring, file)?;
    Ok((new.finish(), OpenedRing { target, credit }))
}

/// A queue that is being opened. If it is dropped before it is finished, the peer is told to forget whatever it made.
struct NewQueue<'a> {
    peer: &'a PeerState,
    queue: Option<OpenQueue>,
}

impl<'a> NewQueue<'a> {
    fn new(peer: &'a PeerState, credit_slot: Option<u32>) -> Result<Self> {
        peer.session.check()?;
        Ok(Self { peer, queue: Some(peer.queues.add(credit_slot)) })
    }

    fn queue(&mut self) -> &mut OpenQueue {
        self.queue.as_mut().expect("it is not finished")
    }

    fn finish(mut self) -> OpenQueue {
        self.queue.take().expect("it is finished once")
    }
}

impl Drop for NewQueue<'_> {
    fn drop(&mut self) {
        if let Some(queue) = &mut self.queue
            && self.peer.session.context.reactor.epoch.is_current()
        {
            self.peer.queues.stop(queue, queue_closed(), Closing::Unused);
            self.peer.queues.remove(queue);
        }
    }
}

/// Gives a queue the path of the session's route. It returns what the peer says of the ring, if one is asked for.
async fn open_primary(
    peer: &Arc<PeerState>,
    queue: &mut OpenQueue,
    ring: Option<RingSpec>,
    credit: Option<Arc<Entry>>,
) -> Result<(Option<Description>, Option<OwnedFd>)> {
    let session = &peer.session;
    // Again, now that the queue is listed. So it is either refused here, or found by the drain or the fence.
    session.check()?;
    let route = session.route().ok_or_else(|| session.error())?;
    queue.domain = route.domain()?;
    if let Some(table) = peer.rails.striped() {
        return open_striped(peer, table, queue, ring, credit).await;
    }
    let offer = match route.offer(path_settings(session, credit)) {
        Ok(offer) => offer,
        Err(error) => return session.check().and(Err(error)),
    };
    let Opened { path, ring, file } = open_path(peer, queue.id, offer, ring).await?;
    queue.state.enter(|state| state.attach(path));
    Ok((ring, file))
}

/// As [`open_primary`], on several rails. The peer first learns of the queue, and then of each path.
async fn open_striped(
    peer: &Arc<PeerState>,
    table: &Arc<RailTable>,
    queue: &mut OpenQueue,
    ring: Option<RingSpec>,
    credit: Option<Arc<Entry>>,
) -> Result<(Option<Description>, Option<OwnedFd>)> {
    let session = &peer.session;
    let request = Request::Open { queue: queue.id, proposal: None, socket: None, ring };
    let (Reply::Opened { ring: made, .. }, _) = session.call(|| "the far end of a queue".into(), request).await? else {
        return Err(session.violated("it answered an open with something else"));
    };
    let is_narrow = ring.is_some_and(|ring| !is_cut(ring.capacity.saturating_mul(ring.dtype.size())));
    let width = if is_narrow { Width::One } else { Width::All };
    let bundle = keeper::new_bundle(peer, table, queue.id, (Group::Primary, width), credit, queue.domain.clone());
    queue.state.enter(|state| state.attach(bundle.as_path()));
    if ring.is_none() && !table.range(Group::Fallback).is_empty() {
        let fallback = keeper::new_bundle(peer, table, queue.id, (Group::Fallback, Width::OneWhenUsed), None, None);
        queue.state.enter(|state| state.attach(fallback.as_path()));
    }
    keeper::wait_for_paths(peer, &bundle).await?;
    Ok((made, None))
}
