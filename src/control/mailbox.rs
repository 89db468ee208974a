//! Pairing one peer's rings with our receivers. Oldest first, each receiver of a tag gets the oldest ring that suits it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::jobs::{PartId, Scope};
use super::message::{Message, RingSpec, Role};
use super::{Inbound, Session};
use crate::error::Result;
use crate::sys::lock;

/// Tags from here up belong to jobs, groups, tables and services.
const RESERVED_TAGS: u64 = 1 << 63;

/// A tag, and the part of a job that uses it.
type Address = (u64, Option<PartId>);

fn address(tag: u64, scope: Option<Scope>) -> Address {
    (tag, scope.and_then(|scope| scope.part))
}

/// An end that belongs to no job pairs with any other.
fn suits(ring: Option<Scope>, receiver: Option<Scope>) -> bool {
    ring.zip(receiver).is_none_or(|(ring, receiver)| ring == receiver)
}

#[derive(Default)]
pub(super) struct Mailboxes {
    by_address: HashMap<Address, Mailbox>,
    /// The receiver that holds each ring, by the ring's queue.
    holders: HashMap<u64, Ticket>,
}

/// A receiver's place in line. An older receiver has a smaller number.
#[derive(Clone, Copy)]
struct Ticket {
    number: u64,
    scope: Option<Scope>,
}

/// The rings and receivers that are not paired yet, oldest first.
#[derive(Default)]
struct Mailbox {
    rings: VecDeque<(Arc<Inbound>, Option<Scope>)>,
    receivers: VecDeque<Ticket>,
}

impl Mailbox {
    /// Each receiver that has a ring, with that ring's place.
    fn pairs(&self) -> impl Iterator<Item = (u64, usize)> {
        let mut free: VecDeque<_> = (0..self.rings.len()).collect();
        self.receivers.iter().filter_map(move |receiver| {
            let place = free.iter().position(|&place| suits(self.rings[place].1, receiver.scope))?;
            Some((receiver.number, free.remove(place)?))
        })
    }

    /// Takes out the rings that are `unwanted` and that no receiver is in line for.
    fn discard(&mut self, unwanted: impl Fn(&Inbound, Option<Scope>) -> bool, discarded: &mut Vec<Arc<Inbound>>) {
        if !self.rings.iter().any(|(ring, scope)| unwanted(ring, *scope)) {
            return;
        }
        let mut is_paired = vec![false; self.rings.len()];
        self.pairs().for_each(|(_, place)| is_paired[place] = true);
        for ((ring, scope), is_paired) in std::mem::take(&mut self.rings).into_iter().zip(is_paired) {
            match !is_paired && unwanted(&ring, scope) {
                true => discarded.push(ring),
                false => self.rings.push_back((ring, scope)),
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.receivers.is_empty() && self.rings.is_empty()
    }
}

impl Mailboxes {
    pub fn offer(&mut self, ring: Arc<Inbound>) {
        let RingSpec { tag, scope, .. } = ring.spec;
        self.edit(address(tag, scope), |mailbox| mailbox.rings.push_back((ring, scope)));
    }

    /// Removes the ring of a connect that failed. Its holder is back in line before the next ring can come.
    pub fn withdraw(&mut self, ring: &Inbound) {
        let address = address(ring.spec.tag, ring.spec.scope);
        match self.holders.remove(&ring.queue) {
            Some(ticket) => self.join_line(address, ticket),
            None => self.edit(address, |mailbox| mailbox.rings.retain(|(other, _)| other.queue != ring.queue)),
        }
    }

    pub fn has_rings(&self) -> bool {
        self.by_address.values().any(|mailbox| !mailbox.rings.is_empty())
    }

    fn join_line(&mut self, address: Address, ticket: Ticket) {
        self.edit(address, |Mailbox { receivers, .. }| {
            receivers.insert(receivers.partition_point(|other| other.number < ticket.number), ticket);
        });
    }

    fn leave_line(&mut self, address: Address, number: u64) {
        self.edit(address, |mailbox| mailbox.receivers.retain(|other| other.number != number));
    }

    fn edit(&mut self, address: Address, edit: impl FnOnce(&mut Mailbox)) {
        let mailbox = self.by_address.entry(address).or_default();
        edit(mailbox);
        if mailbox.is_empty() {
            self.by_address.remove(&address);
        }
    }
}

impl Session {
    /// Discards a job's rings that no receiver is in line for. `unwanted` also learns whether a ring's tag is reserved.
    pub(super) fn discard_rings(&self, unwanted: impl Fn(Scope, bool) -> bool) {
        let mut discarded = Vec::new();
        let is_unwanted = |ring: &Inbound, scope: Option<Scope>| {
            scope.is_some_and(|scope| unwanted(scope, ring.spec.tag >= RESERVED_TAGS))
        };
        lock(&self.served).mailboxes.by_address.retain(|_, mailbox| {
            mailbox.discard(is_unwanted, &mut discarded);
            !mailbox.is_empty()
        });
        self.let_go(discarded);
    }

    /// Makes rings belong to no job.
    pub(super) fn unmark_rings(&self, which: impl Fn(Scope) -> bool) {
        for mailbox in lock(&self.served).mailboxes.by_address.values_mut() {
            mailbox.rings.iter_mut().for_each(|(_, scope)| _ = scope.take_if(|scope| which(*scope)));
        }
    }

    /// Discards the rings of a tag that can have no receiver any more, after one has come or a receiver has gone.
    pub(super) fn discard_if_unwanted(&self, tag: u64, scope: Option<Scope>) {
        let is_over = scope.is_some_and(|scope| self.core.jobs.is_over(self, scope));
        let unwanted = |ring: &Inbound, own| ring.spec.role == Role::Replies || is_over && own == scope;
        let mut discarded = Vec::new();
        lock(&self.served).mailboxes.edit(address(tag, scope), |mailbox| mailbox.discard(unwanted, &mut discarded));
        self.let_go(discarded);
    }

    fn let_go(&self, discarded: Vec<Arc<Inbound>>) {
        for ring in &discarded {
            self.tell_reader_gone(ring);
            if ring.spec.tag < RESERVED_TAGS && ring.has_had_messages() {
                let tag = ring.spec.tag;
                tracing::warn!(peer = self.name(), "dropped the unread messages of channel {tag}, whose job has ended");
            }
        }
    }

    fn tell_reader_gone(&self, ring: &Inbound) {
        if ring.closed.get().is_none() {
            self.send(&Message::ReaderGone { queue: ring.queue });
        }
    }
}

/// A receiver's place in line for a ring.
pub(crate) struct Claim {
    session: Arc<Session>,
    tag: u64,
    ticket: Ticket,
    ring: Option<Arc<Inbound>>,
}

impl Claim {
    pub fn new(session: &Arc<Session>, tag: u64, scope: Option<Scope>) -> Self {
        let mut served = lock(&session.served);
        let ticket = Ticket { number: session.next_id(), scope };
        served.mailboxes.join_line(address(tag, scope), ticket);
        Self { session: session.clone(), tag, ticket, ring: None }
    }

    /// Takes this receiver's ring if it exists and passes `check`. One that fails stays for a later receiver.
    pub fn take(&mut self, check: impl FnOnce(&RingSpec) -> Result<()>) -> Result<Option<Arc<Inbound>>> {
        let (mailboxes, address) = (&mut lock(&self.session.served).mailboxes, address(self.tag, self.ticket.scope));
        let Some(mailbox) = mailboxes.by_address.get_mut(&address) else { return Ok(None) };
        let Some((_, place)) = mailbox.pairs().find(|&(number, _)| number == self.ticket.number) else {
            return Ok(None);
        };
        check(&mailbox.rings[place].0.spec)?;
        self.ring = mailbox.rings.remove(place).map(|(ring, _)| ring);
        mailboxes.holders.extend(self.ring.as_ref().map(|ring| (ring.queue, self.ticket)));
        mailboxes.leave_line(address, self.ticket.number);
        Ok(self.ring.clone())
    }

    /// Lets go of a ring that was withdrawn, so that it no longer counts against the peer's budget.
    pub fn forget_ring(&mut self) {
        self.ring = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.session.core.reactor.epoch.is_current() {
            return;
        }
        let mut served = lock(&self.session.served);
        if let Some(ring) = &self.ring {
            served.mailboxes.holders.remove(&ring.queue);
        }
        served.mailboxes.leave_line(address(self.tag, self.ticket.scope), self.ticket.number);
        drop(served);
        match &self.ring {
            Some(ring) => self.session.tell_reader_gone(ring),
            None => self.session.discard_if_unwanted(self.tag, self.ticket.scope),
        }
        self.session.core.news.wake();
    }
}
