//! The host's end of one rank's connection.

use std::collections::{HashMap, VecDeque};

use super::protocol::Answer;
use crate::node::membership::Role;
use crate::train::rpc::{Assembly, CAPACITY, Outgoing};
use crate::{Peer, Receiver, Result, Sender, tags};

/// What the host keeps for one of the rank's tables, from that table's first request to its last.
#[derive(Default)]
pub(super) struct Guest {
    pub assembly: Assembly,
    /// The shard that it last asked.
    pub shard: u64,
}

/// The channel of one rank's requests, the channel for its replies, and the replies that have not been sent yet.
///
/// The host's thread owns one for each rank. No method waits, so no rank can hold up the others. Each of the rank's
/// tables has at most one unsent reply.
pub(super) struct InboundConnection {
    pub peer: Peer,
    pub requests: Receiver<u8>,
    /// By the table's id at that rank.
    pub guests: HashMap<u64, Guest>,
    /// The tag of the replies' channel, once a request has named it, and that channel once it is open.
    pub reply_tag: Option<u64>,
    pub replies: Option<Sender<u8>>,
    /// The rank has left the job.
    pub has_left: bool,
    unsent: VecDeque<(Outgoing, Answer)>,
}

impl InboundConnection {
    /// Takes the rank's next connection, whenever that comes.
    pub fn new(peer: Peer) -> Result<Self> {
        let requests = peer.for_role(Role::Requests).connect_rx(tags::TABLE_REQUESTS, CAPACITY)?;
        Ok(Self {
            peer,
            requests,
            guests: HashMap::new(),
            reply_tag: None,
            replies: None,
            has_left: false,
            unsent: VecDeque::new(),
        })
    }

    pub fn answer(&mut self, answer: Answer) {
        let Answer { to, reply, body, .. } = &answer;
        if self.guests.contains_key(&to.client) {
            self.forget_replies(to.client);
            self.unsent.push_back((Outgoing::new(to.client, &(to.serial, reply), &[body]), answer));
        }
    }

    /// Drops the unsent reply to `client`, which wants only the reply to its newest request.
    pub fn forget_replies(&mut self, client: u64) {
        self.unsent.retain(|(_, answer)| answer.to.client != client);
    }

    /// Sends what there is room for, and says whether that was anything.
    pub fn send(&mut self) -> Result<bool> {
        let mut moved = false;
        while let (Some(sender), Some((message, answer))) = (&mut self.replies, self.unsent.front_mut())
            && message.try_send_chunk(sender, &[&answer.body])?
        {
            moved = true;
            if message.is_sent() {
                self.unsent.pop_front();
            }
        }
        Ok(moved)
    }
}

impl Drop for InboundConnection {
    fn drop(&mut self) {
        if let Some(replies) = self.replies.take() {
            replies.close_in_background();
        }
    }
}
