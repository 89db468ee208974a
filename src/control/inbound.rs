//! The rings that a peer's channels fill, and the budget that they count against.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::Context;
use super::message::{Closing, RingSpec};
use crate::error::{Error, Result, bytes};
use crate::memory::{Extent, Mapping};
use crate::protocol::channel::SharedEndpoint;
use crate::protocol::channel::ring::{self, Layout};
use crate::registry::Entry;
use crate::sys::fork::Epoch;
use crate::sys::lock;

const MAX_RINGS: usize = 4096;

/// What the rings of one peer take.
#[derive(Default)]
pub(super) struct Usage {
    rings: AtomicUsize,
    bytes: AtomicUsize,
}

/// The ring that one `connect_tx` of a peer has made here.
///
/// The peer's [`Endpoints`](super::endpoints::Endpoints) hold it while its sender is open, and its mailbox until a
/// receiver takes it. It counts against the peer's budget until the last of those lets go.
pub(crate) struct Inbound {
    /// Declared first, so that it stops before the ring's memory and counter go.
    pub endpoint: SharedEndpoint,
    pub spec: RingSpec,
    pub layout: Layout,
    /// Its counter counts the messages that have arrived, except over shm, where headers say so.
    pub entry: Arc<Entry>,
    /// Set when the sender has closed.
    pub closed: OnceLock<Closing>,
    pub epoch: Epoch,
    pub(super) queue: u64,
    usage: Arc<Usage>,
}

impl Inbound {
    /// Also gives its memory file. That is its own and is never reused, so a sender's guard cannot outlive its bytes.
    pub(super) fn new(
        context: &Context,
        usage: &Arc<Usage>,
        queue: u64,
        spec: RingSpec,
    ) -> Result<(Arc<Self>, Option<OwnedFd>)> {
        let budget = context.settings.channel_budget;
        let used = usage.bytes.load(Relaxed);
        let layout = spec.capacity.checked_mul(spec.dtype.size()).and_then(Layout::new);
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
        let file = mapping.take_file();
        let extent = Extent::of(mapping, layout.bytes()).expect("the mapping was made that long");
        let entry = context.registry.unnamed(&format!("channel {}", spec.tag), extent)?;
        if let Some(event) = spec.role.readers_event() {
            entry.counters.share_event(event);
        }
        usage.rings.fetch_add(1, Relaxed);
        usage.bytes.fetch_add(layout.bytes(), Relaxed);
        let ring = Self {
            endpoint: SharedEndpoint::default(),
            spec,
            layout,
            entry,
            closed: OnceLock::new(),
            epoch: context.reactor.epoch,
            queue,
            usage: usage.clone(),
        };
        Ok((Arc::new(ring), file))
    }

    pub(super) fn has_had_messages(&self) -> bool {
        !ring::was_never_written(&self.entry.extent)
    }

    /// A closed ring waits for its receiver, which may never come. If it holds nothing, it needs no pages for that.
    pub(super) fn free_if_empty(&self) {
        let region = &self.entry.extent.region;
        if let Some(mapping) = &region.mapping
            && !self.has_had_messages()
            && lock(&region.attachments).is_empty()
        {
            mapping.discard(0, mapping.len());
        }
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.usage.rings.fetch_sub(1, Relaxed);
        self.usage.bytes.fetch_sub(self.layout.bytes(), Relaxed);
    }
}
