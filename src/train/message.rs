//! Messages of any length over a channel: a small serialised head, and a body of raw bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::Buffer;
use crate::{Error, Node, Peer, Receiver, Result, Sender};

/// Small enough to stay in the cache between the sender's copy and the receiver's.
const CHUNK: usize = 128 << 10;
/// Each chunk starts with its place in the message, the body's length and the whole length.
const PREFIX: usize = size_of::<[u64; 3]>();

/// Says that `peer` is lost, if `error` is that it closed its end and not that `node` was closed.
pub(crate) fn blame(error: Error, node: &Node, peer: &Peer, reason: &str) -> Error {
    match error {
        Error::Closed(_) | Error::Released { .. } if node.check().is_ok() => {
            Error::PeerLost { peer: peer.to_string(), reason: reason.into() }
        }
        other => other,
    }
}

pub(crate) struct Outbox(Sender<u8>);

impl Outbox {
    pub fn open(peer: &Peer, tag: u64) -> Result<Self> {
        peer.connect_tx(tag, PREFIX + CHUNK).map(Self)
    }

    /// Sends `head`, with `parts` joined as the body. If this fails, the receiver sees nothing of the message.
    pub fn send(&mut self, head: &impl Serialize, parts: &[&[u8]]) -> Result<()> {
        let head = postcard::to_stdvec(head).expect("a head is plain data");
        let body: usize = parts.iter().map(|part| part.len()).sum();
        let total = body + head.len();
        // The body goes first, so that it arrives aligned.
        let (mut parts, mut part) = (parts.iter().copied().chain([&head[..]]), &[][..]);
        for start in (0..total).step_by(CHUNK) {
            let mut chunk = self.0.reserve(PREFIX + CHUNK.min(total - start))?;
            let (prefix, mut room) = chunk.split_at_mut(PREFIX);
            prefix.copy_from_slice(bytemuck::bytes_of(&[start, body, total].map(|number| number as u64)));
            while !room.is_empty() {
                if part.is_empty() {
                    part = parts.next().expect("the parts add up to the total");
                }
                let len = room.len().min(part.len());
                let (filled, rest) = room.split_at_mut(len);
                filled.copy_from_slice(&part[..len]);
                (room, part) = (rest, &part[len..]);
            }
            chunk.commit()?;
        }
        Ok(())
    }
}

pub(crate) struct Inbox {
    receiver: Receiver<u8>,
    /// The body of the last message received.
    pub body: Buffer,
}

impl Inbox {
    pub fn open(peer: &Peer, tag: u64) -> Result<Self> {
        Ok(Self { receiver: peer.connect_rx(tag, PREFIX + CHUNK)?, body: Buffer::default() })
    }

    /// Waits for the next whole message. After a time-out, the next call goes on with the same one.
    pub fn receive<H: DeserializeOwned>(&mut self) -> Result<H> {
        let malformed = || Error::Protocol("a malformed message arrived; do both ends run the same release?".into());
        loop {
            let chunk = self.receiver.peek()?;
            let (prefix, bytes) = chunk.split_at_checked(PREFIX).ok_or_else(malformed)?;
            let [start, body, total] = bytemuck::pod_read_unaligned::<[u64; 3]>(prefix).map(|number| number as usize);
            if start == 0 {
                self.body.truncate(0);
            }
            if start != self.body.len() || body > total || start + bytes.len() > total {
                return Err(malformed());
            }
            self.body.append(bytes)?;
            if self.body.len() == total {
                let head = postcard::from_bytes(&self.body[body..]).map_err(|_| malformed());
                self.body.truncate(body);
                return head;
            }
        }
    }

    /// Whether the sender has closed its end, with nothing left to read.
    pub fn has_ended(&mut self) -> bool {
        self.receiver.try_peek().map(|chunk| chunk.map(crate::ReadGuard::keep)).is_err()
    }
}
