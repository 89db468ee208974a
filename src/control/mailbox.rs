//! Pairing one peer's rings with our receivers. Oldest first, each receiver of a tag gets the oldest ring that suits
//! it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::message::{Message, PartId, RingSpec, Role, Scope};
use super::{Inbound, Session};
use crate::error::Result;
use crate::sys::lock;
use crate::tags::FIRST_RESERVED;

/// A tag, and the part of a job that uses it.
type Address = (u64, Option<PartId>);

fn address(tag: u64, scope: Option<Scope>) -> Address {
    (tag, scope.and_then(|scope| scope.part))
}

/// An end that belongs to no job pairs with any other.
fn suits(ring: Option<Scope>, receiver: Option<Scope>) -> bool {
    ring.zip(receiver).is_none_or(|(ring, receiver)| ring == receiver)
}

/// The rings of one peer that no receiver has taken, and the receivers that have no ring yet.
///
/// They outlast the session, so that a peer's messages can be read after it has left.
pub(super) struct Mailboxes {
    session: Arc<Session>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_address: HashMap<Address, Mailbox>,
    /// The receiver that holds each ring, by the ring's queue.
    holders: HashMap<u64, Position>,
}

/// A receiver's place in line. An older receiver has a smaller number.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub tag: u64,
    number: u64,
    pub scope: Option<Scope>,
}

impl Position {
    fn address(self) -> Address {
        address(self.tag, self.scope)
    }
}

/// The rings and receivers that are not paired yet, oldest first.
#[derive(Default)]
struct Mailbox {
    rings: VecDeque<(Arc<Inbound>, Option<Scope>)>,
    receivers: VecDeque<Position>,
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
        for (_, place) in self.pairs() {
            is_paired[place] = true;
        }
        for ((ring, scope), is_paired) in std::mem::take(&mut self.rings).into_iter().zip(is_paired) {
            if !is_paired && unwanted(&ring, scope) {
                discarded.push(ring);
            } else {
                self.rings.push_back((ring, scope));
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.receivers.is_empty() && self.rings.is_empty()
    }
}

impl Table {
    fn join_line(&mut self, position: Position) {
        self.edit(position.address(), |Mailbox { receivers, .. }| {
            receivers.insert(receivers.partition_point(|other| other.number < position.number), position);
        });
    }

    fn leave_line(&mut self, position: Position) {
        self.edit(position.address(), |mailbox| mailbox.receivers.retain(|other| other.number != position.number));
    }

    fn edit(&mut self, address: Address, edit: impl FnOnce(&mut Mailbox)) {
        let mailbox = self.by_address.entry(address).or_default();
        edit(mailbox);
        if mailbox.is_empty() {
            self.by_address.remove(&address);
        }
    }
}

impl Mailboxes {
    pub fn new(session: &Arc<Session>) -> Self {
        Self { session: session.clone(), table: Mutex::default() }
    }

    pub fn offer(&self, ring: Arc<Inbound>) {
        let RingSpec { tag, scope, .. } = ring.spec;
        lock(&self.table).edit(address(tag, scope), |mailbox| mailbox.rings.push_back((ring, scope)));
    }

    /// Removes the ring of a connect that failed. Its holder is back in line before the next ring can come.
    pub fn withdraw(&self, ring: &Inbound) {
        let mut table = lock(&self.table);
        match table.holders.remove(&ring.queue) {
            Some(position) => table.join_line(position),
            None => table.edit(address(ring.spec.tag, ring.spec.scope), |mailbox| {
                mailbox.rings.retain(|(other, _)| other.queue != ring.queue);
            }),
        }
    }

    pub fn has_rings(&self) -> bool {
        lock(&self.table).by_address.values().any(|mailbox| !mailbox.rings.is_empty())
    }

    /// Puts a new receiver in line.
    pub fn join(&self, tag: u64, scope: Option<Scope>) -> Position {
        let mut table = lock(&self.table);
        let position = Position { tag, number: self.session.next_id(), scope };
        table.join_line(position);
        position
    }

    /// Takes a receiver's ring if it exists and passes `check`. One that fails stays for a later receiver.
    pub fn take(
        &self,
        position: Position,
        check: impl FnOnce(&RingSpec) -> Result<()>,
    ) -> Result<Option<Arc<Inbound>>> {
        let mut table = lock(&self.table);
        let Some(mailbox) = table.by_address.get_mut(&position.address()) else { return Ok(None) };
        let Some((_, place)) = mailbox.pairs().find(|&(number, _)| number == position.number) else { return Ok(None) };
        check(&mailbox.rings[place].0.spec)?;
        let (ring, _) = mailbox.rings.remove(place).expect("the ring was just found");
        table.holders.insert(ring.queue, position);
        table.leave_line(position);
        Ok(Some(ring))
    }

    /// Forgets a receiver, and tells the sender of the `ring` that it held.
    pub fn leave(&self, position: Position, ring: Option<&Inbound>) {
        let mut table = lock(&self.table);
        table.leave_line(position);
        if let Some(ring) = ring {
            table.holders.remove(&ring.queue);
            drop(table);
            self.tell_reader_gone(ring);
        }
    }

    /// Discards a job's rings that no receiver is in line for. `unwanted` also learns whether a ring's tag is reserved.
    pub fn discard_rings(&self, unwanted: impl Fn(Scope, bool) -> bool) {
        let mut discarded = Vec::new();
        let is_unwanted = |ring: &Inbound, scope: Option<Scope>| {
            scope.is_some_and(|scope| unwanted(scope, ring.spec.tag >= FIRST_RESERVED))
        };
        lock(&self.table).by_address.retain(|_, mailbox| {
            mailbox.discard(is_unwanted, &mut discarded);
            !mailbox.is_empty()
        });
        self.let_go(discarded);
    }

    /// Makes rings belong to no job.
    pub fn unmark_rings(&self, which: impl Fn(Scope) -> bool) {
        for mailbox in lock(&self.table).by_address.values_mut() {
            for (_, scope) in &mut mailbox.rings {
                scope.take_if(|scope| which(*scope));
            }
        }
    }

    /// Discards the rings of a tag that can have no receiver any more, after one has come or a receiver has gone.
    /// `is_over` says that the job or part of `scope` has ended.
    pub fn discard_unwanted(&self, tag: u64, scope: Option<Scope>, is_over: bool) {
        let unwanted = |ring: &Inbound, own| ring.spec.role == Role::Replies || is_over && own == scope;
        let mut discarded = Vec::new();
        lock(&self.table).edit(address(tag, scope), |mailbox| mailbox.discard(unwanted, &mut discarded));
        self.let_go(discarded);
    }

    fn let_go(&self, discarded: Vec<Arc<Inbound>>) {
        for ring in &discarded {
            self.tell_reader_gone(ring);
            if ring.spec.tag < FIRST_RESERVED && ring.has_had_messages() {
                let (peer, tag) = (self.session.name(), ring.spec.tag);
                tracing::warn!(peer, "dropped the unread messages of channel {tag}, whose job has ended");
            }
        }
    }

    fn tell_reader_gone(&self, ring: &Inbound) {
        if ring.closed.get().is_none() {
            self.session.send(&Message::ReaderGone { queue: ring.queue });
        }
    }
}
