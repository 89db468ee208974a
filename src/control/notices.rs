//! The notices that have reached a node, and word of the peers that have gone.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::endpoints::QueueInbox;
use super::message::Message;
use super::{PeerState, Session};
use crate::protocol::notice::{ReceiveAccount, cost};
use crate::reactor::Token;
use crate::registry::NodeEvent;
use crate::sys::lock;
use crate::transport::NoticeSink;

/// How many peers that have gone are kept for a program that reads notices. For any other it is the node's backlog.
const MAX_DEPARTED: usize = 4096;

/// The unread notices of all a node's peers, which take turns.
///
/// It keeps a peer's session and not the peer, so a program that reads no notices holds none of a lost peer's rings.
#[derive(Default)]
pub(crate) struct Notices(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// One for each peer, from its handshake until the word of its loss has been read.
    inboxes: HashMap<Token, Inbox>,
    /// The inboxes of each node, oldest first. Only the first takes turns, so a connection's end precedes the next.
    lines: HashMap<u64, VecDeque<Token>>,
    /// The inboxes that have something to give, each once. The first gives next.
    turns: VecDeque<Token>,
    /// The inboxes of the peers that have gone, oldest first.
    departed: VecDeque<Token>,
    has_reader: bool,
}

struct Inbox {
    session: Arc<Session>,
    peer: Weak<PeerState>,
    unread: VecDeque<Vec<u8>>,
    account: ReceiveAccount,
    has_gone: bool,
}

impl Inbox {
    fn has_something(&self) -> bool {
        self.has_gone || !self.unread.is_empty()
    }

    fn return_credit(&mut self) {
        if let Some(cost) = self.account.take_due() {
            self.session.send(&Message::NoticeCredit(cost));
        }
    }
}

impl Notices {
    pub(super) fn add_peer(&self, peer: &Arc<PeerState>) {
        let inbox = Inbox {
            session: peer.session.clone(),
            peer: Arc::downgrade(peer),
            unread: VecDeque::new(),
            account: ReceiveAccount::default(),
            has_gone: false,
        };
        let mut table = lock(&self.0);
        table.inboxes.insert(peer.session.token, inbox);
        table.lines.entry(peer.session.identity.id).or_default().push_back(peer.session.token);
    }

    pub(super) fn for_queue(self: &Arc<Self>, session: &Arc<Session>) -> Arc<dyn QueueInbox> {
        Arc::new(QueueNotices { notices: self.clone(), session: session.clone(), arrived: AtomicU64::new(0) })
    }

    /// The next peer whose turn it is, with its oldest notice. After its last one it comes once more, with `None`.
    pub fn next(&self) -> Option<(Arc<PeerState>, Option<Vec<u8>>)> {
        let table = &mut *lock(&self.0);
        table.has_reader = true;
        let token = table.turns.pop_front()?;
        let inbox = table.inboxes.get_mut(&token).expect("only an inbox has a turn");
        // A peer that nobody holds has ended, and then its parts have nothing to say.
        let peer = inbox.peer.upgrade().unwrap_or_else(|| Arc::new(PeerState::new(inbox.session.clone())));
        let Some(data) = inbox.unread.pop_front() else {
            table.forget(token);
            return Some((peer, None));
        };
        inbox.account.read(data.len());
        inbox.return_credit();
        if inbox.has_something() {
            table.turns.push_back(token);
        }
        Some((peer, Some(data)))
    }

    /// Puts word of a peer's loss behind its notices, of which no more can come.
    pub(super) fn lose_peer(&self, session: &Session) {
        let token = session.token;
        let mut table = lock(&self.0);
        let Some(inbox) = table.inboxes.get_mut(&token) else { return };
        // Nobody was given a peer that had no route.
        if !session.is_settled() {
            return table.forget(token);
        }
        let has_turn = inbox.has_something();
        inbox.has_gone = true;
        if !has_turn {
            table.give_turn(session);
        }
        table.departed.push_back(token);
        let dropped = table.make_room(session.context.settings.backlog);
        drop(table);
        session.context.reactor.event(NodeEvent::Notices).wake();
        if let Some(session) = dropped {
            tracing::warn!(peer = session.name(), "dropped the unread notices of a peer that has gone");
        }
    }

    pub(super) fn clear(&self) {
        let _table = std::mem::take(&mut *lock(&self.0));
    }
}

impl Table {
    /// Forgets a peer that has gone if too many have, and gives its session if the program may miss something of it.
    fn make_room(&mut self, backlog: usize) -> Option<Arc<Session>> {
        let limit = if self.has_reader { backlog.max(MAX_DEPARTED) } else { backlog };
        if self.departed.len() <= limit {
            return None;
        }
        let has_notices = |token: &Token| !self.inboxes[token].unread.is_empty();
        let token = *self.departed.iter().find(|token| !has_notices(token)).unwrap_or(&self.departed[0]);
        let is_missed = self.has_reader || has_notices(&token);
        let session = self.inboxes[&token].session.clone();
        self.turns.retain(|&other| other != token);
        self.forget(token);
        is_missed.then_some(session)
    }

    fn forget(&mut self, token: Token) {
        let Some(Inbox { session, .. }) = self.inboxes.remove(&token) else { return };
        self.departed.retain(|&other| other != token);
        let line = self.lines.get_mut(&session.identity.id).expect("an inbox is in a line");
        let was_first = line[0] == token;
        line.retain(|&other| other != token);
        match line.front() {
            None => drop(self.lines.remove(&session.identity.id)),
            Some(next) if was_first && self.inboxes[next].has_something() => {
                self.turns.push_back(*next);
                session.context.reactor.event(NodeEvent::Notices).wake();
            }
            Some(_) => {}
        }
    }

    /// For an inbox that has had nothing to give until now.
    fn give_turn(&mut self, session: &Session) {
        if self.lines[&session.identity.id][0] == session.token {
            self.turns.push_back(session.token);
        }
    }
}

/// Where the far end of one queue puts its notices.
struct QueueNotices {
    notices: Arc<Notices>,
    session: Arc<Session>,
    /// The cost of all that have come.
    arrived: AtomicU64,
}

impl QueueInbox for QueueNotices {
    /// Gives back the credit for those that never came.
    fn close(&self, cost: u64) {
        let missing = cost.saturating_sub(self.arrived.load(Relaxed));
        if missing > 0 {
            self.session.send(&Message::NoticeCredit(missing));
        }
    }
}

impl NoticeSink for QueueNotices {
    fn deliver(&self, data: Vec<u8>) -> bool {
        let token = self.session.token;
        let table = &mut *lock(&self.notices.0);
        let Some(inbox) = table.inboxes.get_mut(&token).filter(|inbox| !inbox.has_gone) else { return true };
        if !inbox.account.arrive(data.len()) {
            return false;
        }
        self.arrived.fetch_add(cost(data.len()), Relaxed);
        let has_turn = inbox.has_something();
        inbox.unread.push_back(data);
        inbox.return_credit();
        if !has_turn {
            table.give_turn(&self.session);
        }
        self.session.context.reactor.event(NodeEvent::Notices).wake();
        true
    }
}
