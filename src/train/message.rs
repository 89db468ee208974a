//! Messages of any length over a channel: a body of raw bytes, and a small serialised head.
//!
//! A message is cut into chunks. The body goes first, so that it arrives aligned. Chunks of different streams may
//! interleave, and a message that is given up is replaced by the next of its stream.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::Buffer;
use crate::{Error, Node, Peer, Receiver, Result, Sender, WriteGuard};

/// Small enough to stay in the cache between the sender's copy and the receiver's.
const CHUNK: usize = 128 << 10;
const PREFIX: usize = size_of::<Prefix>();
/// The capacity of a channel that carries messages.
pub(crate) const CAPACITY: usize = PREFIX + CHUNK;

/// What each chunk starts with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Prefix {
    stream: u64,
    /// The chunk's place in the message.
    start: u64,
    body: u64,
    total: u64,
}

/// Says that `peer` is lost, if `error` is that it closed its end and not that `node` was closed.
pub(crate) fn blame(error: Error, node: &Node, peer: &Peer, reason: &str) -> Error {
    match error {
        Error::Closed(_) | Error::Released { .. } if node.check().is_ok() => peer.loss(reason),
        other => other,
    }
}

fn malformed() -> Error {
    Error::Protocol("a malformed message arrived; do both ends run the same release?".into())
}

/// A message that is being sent. Each call is given the same parts, which make up its body.
pub(crate) struct Outgoing {
    next: Prefix,
    head: Vec<u8>,
}

impl Outgoing {
    pub fn new(stream: u64, head: &impl Serialize, parts: &[&[u8]]) -> Self {
        let head = postcard::to_stdvec(head).expect("a head is plain data");
        let body = parts.iter().map(|part| part.len() as u64).sum();
        Self { next: Prefix { stream, start: 0, body, total: body + head.len() as u64 }, head }
    }

    pub fn is_sent(&self) -> bool {
        self.next.start == self.next.total
    }

    fn next_len(&self) -> usize {
        PREFIX + CHUNK.min((self.next.total - self.next.start) as usize)
    }

    fn commit(&mut self, mut chunk: WriteGuard<'_, u8>, parts: &[&[u8]]) -> Result<()> {
        let (prefix, mut room) = chunk.split_at_mut(PREFIX);
        prefix.copy_from_slice(bytemuck::bytes_of(&self.next));
        let (len, mut skip) = (room.len(), self.next.start as usize);
        for part in parts.iter().copied().chain([&self.head[..]]) {
            let unsent = &part[skip.min(part.len())..];
            skip = skip.saturating_sub(part.len());
            let (filled, rest) = room.split_at_mut(room.len().min(unsent.len()));
            filled.copy_from_slice(&unsent[..filled.len()]);
            room = rest;
        }
        chunk.commit().map(|()| self.next.start += len as u64)
    }

    /// Sends the next chunk if there is room for it, and says whether there was.
    pub fn try_send(&mut self, sender: &mut Sender<u8>, parts: &[&[u8]]) -> Result<bool> {
        let Some(chunk) = sender.try_reserve(self.next_len())? else { return Ok(false) };
        self.commit(chunk, parts).map(|()| true)
    }
}

/// A chunk that has arrived.
pub(crate) struct Chunk<'a> {
    prefix: Prefix,
    /// Its share of the body, and of the head.
    pub body: &'a [u8],
    head: &'a [u8],
}

impl<'a> Chunk<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (prefix, bytes) = bytes.split_at_checked(PREFIX).ok_or_else(malformed)?;
        let prefix: Prefix = bytemuck::pod_read_unaligned(prefix);
        if prefix.body > prefix.total || prefix.start.saturating_add(bytes.len() as u64) > prefix.total {
            return Err(malformed());
        }
        let (body, head) = bytes.split_at(bytes.len().min(prefix.body.saturating_sub(prefix.start) as usize));
        Ok(Self { prefix, body, head })
    }

    pub fn stream(&self) -> u64 {
        self.prefix.stream
    }

    pub fn start(&self) -> usize {
        self.prefix.start as usize
    }
}

/// Joins the chunks of one stream.
#[derive(Default)]
pub(crate) struct Assembly {
    body: Buffer,
    /// There was no memory for the body. The message is still read to its end, so that the stream goes on.
    shortage: Option<Error>,
    head: Vec<u8>,
    received: u64,
}

impl Assembly {
    /// Takes a chunk, and gives the head after a message's last.
    pub fn push<H: DeserializeOwned>(&mut self, chunk: &Chunk<'_>) -> Result<Option<H>> {
        if chunk.start() == 0 {
            self.shortage = self.body.replace(chunk.prefix.body as usize).err();
        }
        if self.shortage.is_none() && !chunk.body.is_empty() {
            let place = self.body.get_mut(chunk.start()..chunk.start() + chunk.body.len());
            place.ok_or_else(malformed)?.copy_from_slice(chunk.body);
        }
        self.push_head(chunk)
    }

    /// As [`push`](Self::push), for a caller that has taken the chunk's share of the body itself.
    pub fn push_head<H: DeserializeOwned>(&mut self, chunk: &Chunk<'_>) -> Result<Option<H>> {
        if chunk.start() == 0 {
            self.received = 0;
            self.head.clear();
        }
        if chunk.prefix.start != self.received {
            return Err(malformed());
        }
        crate::memory::heap::reserve(&mut self.head, chunk.head.len())?;
        self.head.extend_from_slice(chunk.head);
        self.received += (chunk.body.len() + chunk.head.len()) as u64;
        let is_whole = self.received == chunk.prefix.total;
        is_whole.then(|| postcard::from_bytes(&self.head).map_err(|_| malformed())).transpose()
    }

    /// The body of the message whose head was given last. The next is put in `spare` if it fits.
    pub fn take_body(&mut self, spare: Buffer) -> Result<Buffer> {
        self.shortage.take().map_or_else(|| Ok(std::mem::replace(&mut self.body, spare)), Err)
    }
}

/// The sending end of a channel with one stream.
pub(crate) struct Outbox(Sender<u8>);

impl Outbox {
    pub fn open(peer: &Peer, tag: u64) -> Result<Self> {
        peer.connect_tx(tag, CAPACITY).map(Self)
    }

    /// Sends `head`, with `parts` joined as the body. If this fails, the receiver sees nothing of the message.
    pub fn send(&mut self, head: &impl Serialize, parts: &[&[u8]]) -> Result<()> {
        let mut message = Outgoing::new(0, head, parts);
        while !message.is_sent() {
            message.commit(self.0.reserve(message.next_len())?, parts)?;
        }
        Ok(())
    }
}

pub(crate) struct Inbox {
    receiver: Receiver<u8>,
    assembly: Assembly,
}

impl Inbox {
    pub fn open(peer: &Peer, tag: u64) -> Result<Self> {
        Ok(Self { receiver: peer.connect_rx(tag, CAPACITY)?, assembly: Assembly::default() })
    }

    /// Waits for the next whole message, and gives its head, and its body unless there was no memory for that.
    pub fn receive<H: DeserializeOwned>(&mut self) -> Result<(H, Result<Buffer>)> {
        loop {
            if let Some(head) = self.assembly.push(&Chunk::parse(&self.receiver.peek()?)?)? {
                return Ok((head, self.assembly.take_body(Buffer::default())));
            }
        }
    }
}
