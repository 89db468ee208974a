//! The host's end of one rank's connection. Nothing here waits, so no rank can hold up the others.

use std::collections::{HashMap, VecDeque};

use super::protocol::Answer;
use crate::node::membership::Role;
use crate::train::rpc::{Assembly, CAPACITY, Outgoing};
use crate::{Peer, Receiver, Result, Sender, tags};

/// One of that rank's tables, from its first request to its last.
#[derive(Default)]
pub(super) struct Guest {
    pub assembly: Assembly,
    /// The shard that it last asked.
    pub shard: u64,
}

pub(super) struct Link {
    pub peer: Peer,
    pub requests: Receiver<u8>,
    pub guests: HashMap<u64, Guest>,
    /// The tag of the replies' channel, once a request has named it, and that channel once it is open.
    pub reply_tag: Option<u64>,
    pub replies: Option<Sender<u8>>,
    /// The rank has left the job.
    pub has_left: bool,
    unsent: VecDeque<(Outgoing, Answer)>,
}

impl Link {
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

    /// A client wants no reply but that to its newest request.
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

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(replies) = self.replies.take() {
            replies.close_in_background();
        }
    }
}
