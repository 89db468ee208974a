//! A node's table of sessions. Two nodes keep one connection, even if they dial each other at once.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Session;
use crate::reactor::Token;

#[derive(Default)]
pub(super) struct Peers {
    /// Every session that may still touch our memory.
    pub all: HashMap<Token, Arc<Session>>,
    /// The session with each node, until it ends.
    pub live: HashMap<u64, Arc<Session>>,
    /// Nodes to which some thread has said, or is about to say, hello.
    pub dialling: HashSet<u64>,
    /// Those that dialled us and were not yet accepted, including some that have left since.
    pub arrivals: VecDeque<Arc<Session>>,
    pub shortest_tick: Option<Duration>,
}

impl Peers {
    /// Whether node `own` takes a hello from node `other`. When both dial, the lower id's call wins.
    pub fn admits(&self, own: u64, other: u64) -> bool {
        own != other && !self.live.contains_key(&other) && !(own < other && self.dialling.contains(&other))
    }

    /// Returns the session that this one replaces.
    pub fn insert(&mut self, session: &Arc<Session>) -> Option<Arc<Session>> {
        self.shortest_tick = self.shortest_tick.into_iter().chain([session.tick_period()]).min();
        self.all.insert(session.token, session.clone());
        self.live.insert(session.peer.id, session.clone())
    }

    /// The newest session that `matches` among those that dialled us and have left.
    pub fn departed(&self, matches: impl Fn(&Session) -> bool) -> Option<Arc<Session>> {
        self.arrivals.iter().rev().find(|session| session.has_ended() && matches(session)).cloned()
    }

    /// Notes that a session has ended, and returns the departed one that there is no more room for.
    pub fn retire(&mut self, session: &Session, backlog: usize) -> Option<Arc<Session>> {
        if self.live.get(&session.peer.id).is_some_and(|live| live.token == session.token) {
            self.live.remove(&session.peer.id);
        }
        let departed = || self.arrivals.iter().enumerate().filter(|(_, session)| session.has_ended());
        if departed().count() <= backlog {
            return None;
        }
        let (index, _) = departed().find(|(_, session)| !session.has_unclaimed_rings()).or(departed().next())?;
        self.arrivals.remove(index)
    }
}
