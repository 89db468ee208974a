//! A node's table of peers. Two nodes keep one connection, even if they dial each other at once.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{PeerState, Session};
use crate::reactor::Token;

/// A peer enters `all` and `live` together, leaves `live` when its session ends, and leaves `all` when it is cut off.
#[derive(Default)]
pub(super) struct Peers {
    /// Every peer that may still touch our memory.
    pub all: HashMap<Token, Arc<PeerState>>,
    /// The peers whose sessions have not ended, by their nodes' ids.
    pub live: HashMap<u64, Arc<PeerState>>,
    /// Nodes to which some thread has said, or is about to say, hello.
    pub dialling: HashSet<u64>,
    /// Those that dialled us and were not yet accepted, including some that have left since.
    pub arrivals: VecDeque<Arc<PeerState>>,
    pub shortest_tick: Option<Duration>,
}

impl Peers {
    /// Whether node `own` takes a hello from node `other`. When both dial, the lower id's call wins.
    pub fn admits(&self, own: u64, other: u64) -> bool {
        own != other && !self.live.contains_key(&other) && !(own < other && self.dialling.contains(&other))
    }

    /// Returns the peer that this one replaces.
    pub fn insert(&mut self, peer: &Arc<PeerState>) -> Option<Arc<PeerState>> {
        let session = &peer.session;
        self.shortest_tick = self.shortest_tick.into_iter().chain([session.tick_period()]).min();
        self.all.insert(session.token, peer.clone());
        self.live.insert(session.identity.id, peer.clone())
    }

    pub fn update_tick(&mut self) {
        self.shortest_tick = self.live.values().map(|peer| peer.tick_period()).min();
    }

    /// The newest peer whose session `matches`, among those that dialled us and have left.
    pub fn departed(&self, matches: impl Fn(&Session) -> bool) -> Option<Arc<PeerState>> {
        self.arrivals.iter().rev().find(|peer| peer.session.has_ended() && matches(&peer.session)).cloned()
    }

    /// Notes that a session has ended, and returns the departed peer that there is no more room for.
    pub fn retire(&mut self, session: &Session, backlog: usize) -> Option<Arc<PeerState>> {
        let id = session.identity.id;
        if self.live.get(&id).is_some_and(|live| live.session.token == session.token) {
            self.live.remove(&id);
        }
        let departed = || self.arrivals.iter().enumerate().filter(|(_, peer)| peer.session.has_ended());
        if departed().count() <= backlog {
            return None;
        }
        // One with no unread messages goes first.
        let (index, _) = departed().find(|(_, peer)| !peer.mailboxes.has_rings()).or(departed().next())?;
        self.arrivals.remove(index)
    }
}
