//! A receiver's hold on its place in line, and then on its ring.

use std::sync::Arc;

use super::mailbox::Position;
use super::message::{RingSpec, Scope};
use super::{Core, Inbound, PeerState};
use crate::error::Result;

/// One receiver as a peer's mailboxes know it. Dropping it tells the sender, and frees the rings that only this
/// receiver could have read.
pub(crate) struct Claim {
    core: Arc<Core>,
    peer: Arc<PeerState>,
    position: Position,
    ring: Option<Arc<Inbound>>,
}

impl Claim {
    pub fn new(core: &Arc<Core>, peer: &Arc<PeerState>, tag: u64, scope: Option<Scope>) -> Self {
        Self { core: core.clone(), peer: peer.clone(), position: peer.mailboxes.join(tag, scope), ring: None }
    }

    /// Takes this receiver's ring if it exists and passes `check`. One that fails stays for a later receiver.
    pub fn take(&mut self, check: impl FnOnce(&RingSpec) -> Result<()>) -> Result<Option<Arc<Inbound>>> {
        self.ring = self.peer.mailboxes.take(self.position, check)?;
        Ok(self.ring.clone())
    }

    /// Lets go of a ring that was withdrawn, so that it no longer counts against the peer's budget.
    pub fn forget_ring(&mut self) {
        self.ring = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.core.context.reactor.epoch.is_current() {
            return;
        }
        self.peer.mailboxes.leave(self.position, self.ring.as_deref());
        if self.ring.is_none() {
            self.core.jobs.discard_unwanted(&self.peer, self.position.tag, self.position.scope);
        }
        self.core.context.news().wake();
    }
}
