//! Pairing one peer's rings with our receivers: the n-th oldest receiver of a tag gets its n-th oldest ring.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::message::{Message, RingSpec};
use super::{Inbound, Session};
use crate::error::Result;
use crate::memory::lock;

#[derive(Default)]
pub(super) struct Mailboxes {
    by_tag: HashMap<u64, Mailbox>,
    /// The receiver that holds each ring, by the ring's queue.
    holders: HashMap<u64, u64>,
}

/// The rings and receivers that are not paired yet, oldest first.
#[derive(Default)]
struct Mailbox {
    rings: VecDeque<Arc<Inbound>>,
    receivers: VecDeque<u64>,
}

impl Mailboxes {
    pub fn offer(&mut self, ring: Arc<Inbound>) {
        self.edit(ring.spec.tag, |mailbox| mailbox.rings.push_back(ring));
    }

    /// Removes the ring of a connect that failed. Its holder is back in line before the next ring can come.
    pub fn withdraw(&mut self, ring: &Inbound) {
        match self.holders.remove(&ring.queue) {
            Some(receiver) => self.join_line(ring.spec.tag, receiver),
            None => self.edit(ring.spec.tag, |mailbox| mailbox.rings.retain(|other| other.queue != ring.queue)),
        }
    }

    pub fn has_rings(&self) -> bool {
        self.by_tag.values().any(|mailbox| !mailbox.rings.is_empty())
    }

    fn join_line(&mut self, tag: u64, receiver: u64) {
        self.edit(tag, |Mailbox { receivers, .. }| {
            receivers.insert(receivers.partition_point(|&other| other < receiver), receiver);
        });
    }

    fn leave_line(&mut self, tag: u64, receiver: u64) {
        self.edit(tag, |mailbox| mailbox.receivers.retain(|&other| other != receiver));
    }

    fn edit(&mut self, tag: u64, edit: impl FnOnce(&mut Mailbox)) {
        let mailbox = self.by_tag.entry(tag).or_default();
        edit(mailbox);
        if mailbox.receivers.is_empty() && mailbox.rings.is_empty() {
            self.by_tag.remove(&tag);
        }
    }
}

/// A receiver's place in line for a ring.
pub(crate) struct Claim {
    session: Arc<Session>,
    tag: u64,
    /// An older receiver has a smaller one.
    number: u64,
    ring: Option<Arc<Inbound>>,
}

impl Claim {
    pub fn new(session: &Arc<Session>, tag: u64) -> Self {
        let mut served = lock(&session.served);
        let number = session.next_id();
        served.mailboxes.join_line(tag, number);
        Self { session: session.clone(), tag, number, ring: None }
    }

    /// Takes this receiver's ring if it exists and passes `check`. One that fails stays for a later receiver.
    pub fn take(&mut self, check: impl FnOnce(&RingSpec) -> Result<()>) -> Result<Option<Arc<Inbound>>> {
        let mailboxes = &mut lock(&self.session.served).mailboxes;
        let Some(mailbox) = mailboxes.by_tag.get_mut(&self.tag) else { return Ok(None) };
        let place = mailbox.receivers.iter().position(|&number| number == self.number);
        let Some(place) = place.filter(|&place| place < mailbox.rings.len()) else { return Ok(None) };
        check(&mailbox.rings[place].spec)?;
        self.ring = mailbox.rings.remove(place);
        mailboxes.holders.extend(self.ring.as_ref().map(|ring| (ring.queue, self.number)));
        mailboxes.leave_line(self.tag, self.number);
        Ok(self.ring.clone())
    }

    /// Lets go of a ring that was withdrawn, so that it no longer counts against the peer's budget.
    pub fn forget_ring(&mut self) {
        self.ring = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.session.core.pump.epoch.is_current() {
            return;
        }
        let mut served = lock(&self.session.served);
        if let Some(ring) = &self.ring {
            served.mailboxes.holders.remove(&ring.queue);
        }
        served.mailboxes.leave_line(self.tag, self.number);
        drop(served);
        if let Some(ring) = self.ring.as_ref().filter(|ring| ring.closed.get().is_none()) {
            self.session.send(&Message::ReaderGone { queue: ring.queue });
        }
        self.session.core.news.ring();
    }
}
