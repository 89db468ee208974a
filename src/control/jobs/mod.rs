//! The jobs that a node is in. The node's own threads keep this table, so it works while the program is busy elsewhere.
//!
//! **Which job is which.** Nodes make their jobs without talking, and may make many. Two nodes number the jobs that
//! they share, on their connection, in the order in which each made them: that is a job's *generation* between those
//! two. A node that leaves a job tells the other, which skips that number if it has not got that far. Rings are marked
//! with their job, so no later job reads them, and those that nobody has taken go when their job does.
//!
//! **Who has gone.** A node that loses a rank tells every rank that it is in contact with, and each of those passes it
//! on once. So a rank hears of a loss that it depends on only through others, however late those are.

mod parts;
mod past;
mod state;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use past::Past;
pub(crate) use state::{Ending, JobState};

use super::PeerState;
use super::message::{Label, Message, News, Scope};
use crate::sys::lock;

/// How much is kept of what one peer says about jobs that are not made yet.
const MAX_EARLY: usize = 1024;

/// The jobs of one node. Its lock comes before a job's, and that before those of a peer's parts.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The jobs that have not ended, oldest first.
    live: Vec<Arc<JobState>>,
    past: Past,
}

impl Jobs {
    /// Adds a job, which hears at once from the ranks that have been waiting for it.
    pub fn add(&self, job: &Arc<JobState>, peers: &[Arc<PeerState>]) {
        let mut table = lock(&self.0);
        table.live.push(job.clone());
        for peer in peers {
            let ranks: Vec<_> = lock(&peer.generations).early.iter().map(|(label, _)| label.from).collect();
            for rank in ranks.into_iter().filter(|&rank| job.lists(rank, peer)) {
                table.number(peer, rank, job.key(rank, peer), None);
            }
        }
    }

    /// Makes `peer` the contact with `rank`, and returns the scope that the job's rings have with that peer.
    pub fn contact(&self, job: &JobState, rank: usize, peer: &Arc<PeerState>) -> Option<Scope> {
        lock(&self.0).number(peer, rank, job.key(rank, peer), Some(job));
        job.scope(rank, peer)
    }

    /// Ends a job here, and tells the ranks that it is in contact with. Returns those that never said that they had
    /// made it.
    pub fn end(&self, job: &JobState, ending: Ending) -> Vec<Arc<PeerState>> {
        let mut table = lock(&self.0);
        let Table { live, past } = &mut *table;
        let contacts = job.end();
        for ended in live.extract_if(.., |other| std::ptr::eq(&**other, job)) {
            past.add(ended, contacts.keys().copied());
        }
        let contacts: Vec<_> = contacts.into_values().collect();
        for contact in &contacts {
            let floor = if job.may_be_missed(ending) { floor(live, &contact.peer, contact.label.key) } else { 0 };
            contact.tell(News::Left { floor, is_explicit: ending == Ending::Left });
        }
        let is_in_another = |peer: &PeerState| live.iter().any(|other| other.is_in_contact(peer));
        let strangers: Vec<_> = contacts.iter().filter(|contact| !is_in_another(&contact.peer)).collect();
        drop(table);
        if ending != Ending::NodeClosed {
            for contact in strangers.iter() {
                contact.peer.session.set_rank(None);
            }
            for contact in &contacts {
                contact.peer.mailboxes.discard_rings(|scope, _| contact.label.marks(scope));
            }
        }
        contacts.into_iter().filter(|contact| !contact.has_joined).map(|contact| contact.peer).collect()
    }

    pub(super) fn end_all(&self) {
        let jobs = lock(&self.0).live.clone();
        for job in jobs.iter() {
            let _ = self.end(job, Ending::NodeClosed);
        }
    }

    /// Discards a peer's rings of this tag and scope that can have no receiver any more.
    pub(super) fn discard_unwanted(&self, peer: &PeerState, tag: u64, scope: Option<Scope>) {
        let is_over = scope.is_some_and(|scope| self.is_over(peer, scope));
        peer.mailboxes.discard_unwanted(tag, scope, is_over);
    }

    /// Whether the job or the part that a ring is marked with has ended here.
    fn is_over(&self, peer: &PeerState, scope: Scope) -> bool {
        match lock(&self.0).live.iter().find(|job| job.rank_of(peer, scope.key, scope.generation).is_some()) {
            Some(job) => scope.part.is_some_and(|part| job.has_ended_part(part)),
            None => scope.generation < next_generation(peer, scope.key),
        }
    }

    pub(super) fn receive(&self, peer: &Arc<PeerState>, label: Label, news: News) {
        let mut table = lock(&self.0);
        table.number(peer, label.from, label.key, None);
        let live = &table.live;
        let job = live.iter().find(|job| job.rank_of(peer, label.key, label.generation) == Some(label.from));
        let was_made = label.generation < next_generation(peer, label.key);
        if let News::Left { floor, .. } = news {
            let mut generations = lock(&peer.generations);
            let next = generations.next.entry(label.key).or_default();
            *next = floor.max(*next);
            let next = *next;
            generations.early.retain(|(early, _)| early.key != label.key || early.generation >= next);
        }
        let is_past = job.is_none() && label.generation < next_generation(peer, label.key);
        let mut is_unmade = job.is_none();
        match (job, &news) {
            (Some(job), _) => is_unmade = !job.hear(label.from, news.clone()),
            (None, News::Joined { to }) if is_past => {
                let left = News::Left { floor: floor(live, peer, label.key), is_explicit: false };
                peer.session.send(&Message::Job { label: Label { from: *to, ..label }, news: left });
            }
            (None, _) if !is_past && news.is_worth_keeping() => {
                let early = &mut lock(&peer.generations).early;
                early.drain(..early.len().saturating_sub(MAX_EARLY - 1));
                early.push_back((label, news.clone()));
            }
            _ => {}
        }
        drop(table);
        // Nothing here will read what was sent for a job or a part that ended before this node made it.
        match news {
            News::Ended(part, _) if is_unmade => {
                peer.mailboxes.discard_rings(|scope, _| label.marks(scope) && scope.part == Some(part));
            }
            News::Left { is_explicit, .. } if is_past && !was_made => {
                peer.mailboxes.discard_rings(|scope, is_reserved| label.marks(scope) && (is_explicit || is_reserved));
                // A job that was only dropped may have been a short one, whose reader is late.
                peer.mailboxes.unmark_rings(|scope| label.marks(scope));
            }
            _ => {}
        }
    }

    /// A session has ended. Unless that was in good order or at this node's wish, its rank is lost.
    pub(super) fn lose_peer(&self, peer: &PeerState) {
        for job in lock(&self.0).live.iter() {
            job.check_contact(peer);
        }
    }
}

fn next_generation(peer: &PeerState, key: u64) -> u64 {
    lock(&peer.generations).next.get(&key).copied().unwrap_or(0)
}

/// The generation below which every job of this key has ended here.
fn floor(live: &[Arc<JobState>], peer: &PeerState, key: u64) -> u64 {
    let oldest = live.iter().filter_map(|job| job.generation(peer, key)).min();
    oldest.unwrap_or_else(|| next_generation(peer, key))
}

impl Table {
    /// Gives a generation to each job that has `peer` as `rank` under `key` and has none yet, oldest first. The job
    /// that `dialled` it knows its address, though the peer may call itself something else.
    fn number(&mut self, peer: &Arc<PeerState>, rank: usize, key: u64, dialled: Option<&JobState>) {
        let is_dialled = |job: &JobState| dialled.is_some_and(|own| job.addresses.get(rank) == own.addresses.get(rank));
        let is_meant = |job: &JobState| (job.lists(rank, peer) || is_dialled(job)) && job.key(rank, peer) == key;
        let ended = self.past.take(peer, rank, is_meant).into_iter().map(|serial| (serial, None));
        let live = self.live.iter().filter(|job| !job.has_contact(rank) && is_meant(job));
        let mut jobs: Vec<_> = ended.chain(live.map(|job| (job.serial, Some(job)))).collect();
        jobs.sort_by_key(|&(serial, _)| serial);
        for (_, job) in jobs {
            let mut generations = lock(&peer.generations);
            let generation = *generations.next.entry(key).and_modify(|next| *next += 1).or_insert(1) - 1;
            let is_own = |(label, _): &(Label, News)| (label.key, label.generation) == (key, generation);
            let (early, others): (VecDeque<_>, _) =
                std::mem::take(&mut generations.early).into_iter().partition(is_own);
            generations.early = others;
            drop(generations);
            let Some(job) = job else { continue };
            job.add_contact(rank, peer, Label { key, generation, from: job.rank });
            for (_, news) in early {
                job.hear(rank, news);
            }
            job.check_contact(peer);
        }
    }
}
