//! One job as one node knows it: its contacts with other ranks, the ranks that have gone, and its parts.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::parts::{Part, Parts};
use crate::address::split_node_id;
use crate::control::PeerState;
use crate::control::message::{Label, Loss, Message, News, Note, PartId, Role, Scope};
use crate::error::Error;
use crate::sys::lock;

/// A rank that has gone may have done its share of a call first. If so everyone has come, and the call ends within
/// this.
const GRACE: Duration = Duration::from_millis(500);

/// How a job ends at a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Left,
    Dropped,
    NodeClosed,
}

#[derive(Clone)]
pub(super) struct Contact {
    pub peer: Arc<PeerState>,
    pub label: Label,
    pub has_joined: bool,
}

impl Contact {
    pub fn tell(&self, news: News) {
        self.peer.session.send(&Message::Job { label: self.label, news });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Lost { witness: usize },
    Left { is_explicit: bool },
}

struct Departure {
    loss: Loss,
    way: Way,
    heard_at: Instant,
}

impl Departure {
    fn is_loss(&self) -> bool {
        matches!(self.way, Way::Lost { .. })
    }

    /// What other ranks are told of it. One that leaves tells them itself.
    fn news(&self) -> Option<News> {
        let Way::Lost { witness } = self.way else { return None };
        Some(News::Lost { loss: self.loss.clone(), witness })
    }
}

#[derive(Default)]
struct State {
    contacts: BTreeMap<usize, Contact>,
    departures: BTreeMap<usize, Departure>,
    parts: Parts,
}

/// A node's membership of one job. The node's [`Jobs`](super::Jobs) and the job's handles share it.
pub(crate) struct JobState {
    pub rank: usize,
    /// Rises with each job that this process makes.
    pub(super) serial: u64,
    /// Each rank's, which may end in `#` and its node's id.
    pub addresses: Arc<[String]>,
    node_id: u64,
    /// The sum of every rank's [`entry`](Self::entry).
    sum: u64,
    /// Every rank had made it before any could use it, as after a rendezvous.
    is_agreed: bool,
    /// When every rank had first been heard from in some call.
    established_at: OnceLock<Instant>,
    has_ended: AtomicBool,
    /// Rises with each new contact and each departure.
    changes: AtomicU64,
    state: Mutex<State>,
}

fn digest(words: &[u64], text: &str) -> u64 {
    let hash = words.iter().fold(Sha256::new(), |hash, word| hash.chain_update(word.to_le_bytes()));
    let hash = hash.chain_update(text).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}

fn split_id(address: &str) -> (&str, Option<u64>) {
    let (endpoints, id) = split_node_id(address);
    (endpoints, id.and_then(|id| u64::from_str_radix(id, 16).ok()))
}

impl JobState {
    pub fn new(rank: usize, addresses: Arc<[String]>, node_id: u64, is_agreed: bool) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let serial = MADE.fetch_add(1, Relaxed);
        let (established_at, has_ended, changes, state) = Default::default();
        let mut job =
            Self { rank, serial, addresses, node_id, sum: 0, is_agreed, established_at, has_ended, changes, state };
        job.sum = (0..job.addresses.len()).fold(0, |sum, rank| sum ^ job.entry(rank));
        job
    }

    fn entry(&self, rank: usize) -> u64 {
        digest(&[rank as u64], self.address(rank))
    }

    /// A rank's address without its id.
    pub fn address(&self, rank: usize) -> &str {
        self.addresses.get(rank).map_or("", |address| split_id(address).0)
    }

    /// The two ends' own addresses are left out, since a rank may know itself by another name than its peers do.
    pub(super) fn key(&self, rank: usize, peer: &PeerState) -> u64 {
        let others = self.sum ^ self.entry(rank) ^ self.entry(self.rank);
        let mut ends = [(self.node_id, self.rank as u64), (peer.session.identity.id, rank as u64)];
        ends.sort_unstable();
        digest(&[self.addresses.len() as u64, ends[0].1, ends[1].1, if rank == self.rank { 0 } else { others }], "")
    }

    /// Whether `rank`'s address is that of this session's peer.
    pub(super) fn lists(&self, rank: usize, peer: &PeerState) -> bool {
        match self.addresses.get(rank).map(|address| split_id(address)) {
            Some((_, Some(id))) => id == peer.session.identity.id,
            Some((address, None)) => address == peer.session.identity.address,
            None => false,
        }
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire)
    }

    #[inline]
    pub fn establish(&self) {
        self.established_at.get_or_init(Instant::now);
    }

    pub(super) fn established_at(&self) -> Option<Instant> {
        self.established_at.get().copied()
    }

    /// Whether some rank may not have made this job, and should skip it when it makes its next.
    pub fn may_be_missed(&self, ending: Ending) -> bool {
        ending != Ending::NodeClosed && !self.is_agreed && self.established_at().is_none()
    }

    #[cfg(feature = "train")]
    pub fn changes(&self) -> u64 {
        self.changes.load(Acquire)
    }

    fn note_change(&self, peer: &PeerState) {
        self.changes.fetch_add(1, Release);
        peer.session.context.news().wake();
        for role in Role::WAITED_ON {
            peer.session.context.event_of(role).wake();
        }
    }

    pub fn has_contact(&self, rank: usize) -> bool {
        lock(&self.state).contacts.contains_key(&rank)
    }

    pub fn peer(&self, rank: usize) -> Option<Arc<PeerState>> {
        lock(&self.state).contacts.get(&rank).map(|contact| contact.peer.clone())
    }

    /// The ranks that have said that they made this job.
    #[cfg(feature = "train")]
    pub fn contacts(&self) -> Vec<(usize, Arc<PeerState>)> {
        let state = lock(&self.state);
        let joined = state.contacts.iter().filter(|(_, contact)| contact.has_joined);
        joined.map(|(&rank, contact)| (rank, contact.peer.clone())).collect()
    }

    pub(super) fn add_contact(&self, rank: usize, peer: &Arc<PeerState>, label: Label) {
        peer.session.set_rank(Some(rank));
        let contact = Contact { peer: peer.clone(), label, has_joined: false };
        contact.tell(News::Joined { to: rank });
        let mut state = lock(&self.state);
        for news in state.departures.values().filter_map(Departure::news) {
            contact.tell(news);
        }
        state.contacts.insert(rank, contact);
    }

    pub(super) fn scope(&self, rank: usize, peer: &PeerState) -> Option<Scope> {
        let state = lock(&self.state);
        let contact = state.contacts.get(&rank).filter(|contact| contact.peer.session.token == peer.session.token)?;
        Some(Scope { key: contact.label.key, generation: contact.label.generation, part: None })
    }

    fn find<T>(&self, peer: &PeerState, pick: impl Fn(usize, &Label) -> Option<T>) -> Option<T> {
        let state = lock(&self.state);
        let mut own = state.contacts.iter().filter(|(_, contact)| contact.peer.session.token == peer.session.token);
        own.find_map(|(&rank, contact)| pick(rank, &contact.label))
    }

    pub(super) fn is_in_contact(&self, peer: &PeerState) -> bool {
        self.find(peer, |_, _| Some(())).is_some()
    }

    /// The rank of the session's peer, if this is the job of that key and generation.
    pub(super) fn rank_of(&self, peer: &PeerState, key: u64, generation: u64) -> Option<usize> {
        self.find(peer, |rank, label| ((label.key, label.generation) == (key, generation)).then_some(rank))
    }

    pub(super) fn generation(&self, peer: &PeerState, key: u64) -> Option<u64> {
        self.find(peer, |_, label| (label.key == key).then_some(label.generation))
    }

    /// Acts on news from `rank`. False means that it is about a part that has not been made here.
    pub(super) fn hear(&self, rank: usize, news: News) -> bool {
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let Some(contact) = state.contacts.get_mut(&rank) else { return true };
        contact.has_joined = true;
        let contact = contact.clone();
        match news {
            News::Joined { .. } => {}
            News::Left { is_explicit, .. } => {
                let loss = Loss {
                    rank,
                    peer_id: Some(contact.peer.session.identity.id),
                    reason: "it has left the job".into(),
                };
                state.depart(loss, Way::Left { is_explicit });
            }
            News::Lost { loss, witness } if loss.rank < self.addresses.len() && loss.rank != self.rank => {
                state.depart(loss, Way::Lost { witness });
            }
            News::Lost { .. } => {}
            News::Watching(id) => {
                if let Some(note) = state.parts.note(id, || self.own_leaving()) {
                    contact.tell(News::Ended(id, note.clone()));
                }
                return true;
            }
            News::Ended(id, note) if !state.parts.is_made(id) => {
                if note.is_failure {
                    state.parts.foretell(id, note);
                }
                return false;
            }
            News::Ended(id, note) => {
                if state.parts.live.get_mut(&id).is_some_and(|part| part.learn(&note)) {
                    state.tell_members(&state.parts.live[&id], id, &note);
                }
            }
        }
        drop(guard);
        self.note_change(&contact.peer);
        true
    }

    /// Counts a contact as lost if its session has ended, and neither in good order nor at this node's wish.
    pub(super) fn check_contact(&self, peer: &PeerState) {
        if peer.session.has_ended()
            && !peer.session.left_in_order()
            && let Some(rank) = self.find(peer, |rank, _| Some(rank))
            && let Error::PeerLost { reason, peer_id, .. } = peer.session.error()
        {
            lock(&self.state).depart(Loss { rank, peer_id, reason }, Way::Lost { witness: self.rank });
            self.note_change(peer);
        }
    }

    /// Tells the others of a rank that could not be reached.
    pub fn report(&self, loss: Loss) {
        lock(&self.state).depart(loss, Way::Lost { witness: self.rank });
        self.changes.fetch_add(1, Release);
    }

    /// A rank's loss, with its node's id if that is known.
    pub fn loss(&self, rank: usize, reason: impl Into<String>) -> Loss {
        let met = lock(&self.state).contacts.get(&rank).map(|contact| contact.peer.session.identity.id);
        let listed = self.addresses.get(rank).and_then(|address| split_id(address).1);
        let own = (rank == self.rank).then_some(self.node_id);
        Loss { rank, peer_id: met.or(listed).or(own), reason: reason.into() }
    }

    pub fn error(&self, Loss { rank, peer_id, reason }: Loss) -> Error {
        Error::PeerLost { peer: format!("rank {rank} at {}", self.address(rank)), reason, peer_id, rank: Some(rank) }
    }

    /// Whether `rank` has left. One whose job was only dropped counts unless it must have left `explicitly`.
    pub fn has_left(&self, rank: usize, explicitly: bool) -> bool {
        let way = lock(&self.state).departures.get(&rank).map(|departure| departure.way);
        matches!(way, Some(Way::Left { is_explicit }) if is_explicit || !explicitly)
    }

    /// The first to go of the ranks that are `needed`, once it has been gone for too long to have done its share. It
    /// is enough that one of the `callers` has lost it.
    #[cfg(feature = "train")]
    pub fn departed(&self, needed: impl Fn(usize) -> bool, callers: impl Fn(usize) -> bool) -> Option<Loss> {
        lock(&self.state).departed(|departure| needed(departure.loss.rank), callers, GRACE)
    }

    fn own_leaving(&self) -> Loss {
        Loss { rank: self.rank, peer_id: Some(self.node_id), reason: "it left without coming to this call".into() }
    }

    pub fn add_part(&self, family: u64, members: Option<Box<[usize]>>, calls: Arc<AtomicU64>) -> PartId {
        lock(&self.state).parts.add(family, members, calls)
    }

    pub fn watch_part(&self, id: PartId, rank: usize) {
        if let Some(contact) = lock(&self.state).contacts.get(&rank) {
            contact.tell(News::Watching(id));
        }
    }

    pub(super) fn has_ended_part(&self, id: PartId) -> bool {
        let parts = &lock(&self.state).parts;
        parts.is_made(id) && !parts.live.contains_key(&id)
    }

    /// The rank for which a part's next call can never hear from everyone, if there is one.
    pub fn obstacle(&self, id: PartId) -> Option<Loss> {
        let state = lock(&self.state);
        let part = state.parts.live.get(&id)?;
        match &part.note {
            Some(note) => (note.calls <= part.calls()).then(|| note.loss.clone()),
            None => state.departed(|departure| part.includes(departure.loss.rank), |rank| part.includes(rank), GRACE),
        }
    }

    #[cfg(feature = "train")]
    pub fn absentee(&self, id: PartId) -> Option<Loss> {
        let state = lock(&self.state);
        let noted = state.parts.live.get(&id).filter(|part| part.noted_at.is_some_and(|at| at.elapsed() >= GRACE));
        state.departed(|_| true, |_| true, GRACE).or_else(|| Some(noted?.note.as_ref()?.loss.clone()))
    }

    /// The rank whose going has made member `rank` fail, or would have. It is to blame for that member's going too.
    pub fn first_cause(&self, id: PartId, rank: usize) -> Option<Loss> {
        let state = lock(&self.state);
        let part = state.parts.live.get(&id)?;
        let noted = |counts: &dyn Fn(&Note) -> bool| Some(part.note.as_ref().filter(|note| counts(note))?.loss.clone());
        let is_lost_member = |departure: &Departure| departure.is_loss() && part.includes(departure.loss.rank);
        noted(&|note| note.is_failure)
            .or_else(|| state.departed(is_lost_member, |rank| part.includes(rank), Duration::ZERO))
            .or_else(|| noted(&|note| note.calls <= part.calls() && note.loss.rank != rank))
    }

    /// The first rank that was lost, unless `rank` is lost itself. One that only left may have done so because of it.
    #[cfg(feature = "train")]
    pub fn loss_behind(&self, rank: usize) -> Option<Loss> {
        let state = lock(&self.state);
        let is_cut_off = |contact: &Contact| contact.peer.session.has_ended() && !contact.peer.session.left_in_order();
        let is_lost = match state.departures.get(&rank) {
            Some(departure) => departure.is_loss(),
            None => state.contacts.get(&rank).is_some_and(is_cut_off),
        };
        let losses = state.departures.values().filter(|departure| departure.is_loss() && !is_lost);
        losses.min_by_key(|departure| departure.heard_at).map(|departure| departure.loss.clone())
    }

    /// Ends a part and tells its members, with the rank to blame if a call has failed.
    pub fn end_part(&self, id: PartId, failure: Option<Loss>) {
        let mut state = lock(&self.state);
        let is_failure = failure.is_some();
        let Some((part, note)) = state.parts.end(id, failure.unwrap_or_else(|| self.own_leaving()), is_failure) else {
            return;
        };
        state.tell_members(&part, id, &note);
        let members = state.contacts.iter().filter(|(rank, _)| part.includes(**rank));
        let members: Vec<_> = members.map(|(_, contact)| contact.clone()).collect();
        drop(state);
        for Contact { peer, label, .. } in members {
            peer.mailboxes.discard_rings(|scope, _| label.marks(scope) && scope.part == Some(id));
        }
    }

    /// Ends every part, and returns the contacts by rank.
    pub(super) fn end(&self) -> BTreeMap<usize, Contact> {
        self.has_ended.store(true, Release);
        let mut state = lock(&self.state);
        for id in state.parts.live.keys().copied().collect::<Vec<_>>() {
            if let Some((part, note)) = state.parts.end(id, self.own_leaving(), false) {
                state.tell_members(&part, id, &note);
            }
        }
        let contacts = std::mem::take(&mut state.contacts);
        drop(state);
        if let Some(contact) = contacts.values().next() {
            self.note_change(&contact.peer);
        }
        contacts
    }
}

impl State {
    fn depart(&mut self, loss: Loss, way: Way) {
        let departure = Departure { loss, way, heard_at: Instant::now() };
        // One that has left in good order is not lost when it cannot be reached afterwards.
        if self.departures.get(&departure.loss.rank).is_some_and(|known| !known.is_loss() || departure.is_loss()) {
            return;
        }
        if let Some(news) = departure.news() {
            for contact in self.contacts.values() {
                contact.tell(news.clone());
            }
        }
        self.departures.insert(departure.loss.rank, departure);
    }

    /// The first departure that `counts`, once it is older than `grace`.
    ///
    /// A rank that is still in touch with this one was lost to a fault of the path between it and its witness. That
    /// matters only where the witness is among the `callers`, and any other departure comes before it.
    fn departed(
        &self,
        counts: impl Fn(&Departure) -> bool,
        callers: impl Fn(usize) -> bool,
        grace: Duration,
    ) -> Option<Loss> {
        let is_in_touch = |rank| self.contacts.get(&rank).is_some_and(|contact| contact.peer.session.is_open());
        let doubt = |departure: &Departure| match departure.way {
            Way::Lost { witness } if is_in_touch(departure.loss.rank) => callers(witness).then_some(true),
            _ => Some(false),
        };
        let departures = self.departures.values().filter(|departure| counts(departure));
        let believed = departures.filter_map(|departure| Some((doubt(departure)?, departure)));
        let (_, first) = believed.min_by_key(|&(is_doubtful, departure)| (is_doubtful, departure.heard_at))?;
        (first.heard_at.elapsed() >= grace).then(|| first.loss.clone())
    }

    fn tell_members(&self, part: &Part, id: PartId, note: &Note) {
        let members = self.contacts.iter().filter(|(rank, _)| part.includes(**rank));
        for (_, contact) in members {
            contact.tell(News::Ended(id, note.clone()));
        }
    }
}
