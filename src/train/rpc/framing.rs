//! Messages of any length over a channel: a body of raw bytes, and a small serialised head.
//!
//! A message is cut into chunks. The body goes first, so that it arrives aligned. Chunks of different streams may
//! interleave, and a message that is given up is replaced by the next of its stream.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::memory::heap;
use crate::train::buffer::{Buffer, WORTH_KEEPING};
use crate::{Error, Result, Sender, WriteGuard};

const PREFIX: usize = size_of::<Prefix>();
/// The capacity of a channel that carries large messages, and so the size of their chunks. A chunk is small enough to
/// stay in the cache between the sender's copy and the receiver's.
pub(crate) const CAPACITY: usize = PREFIX + (128 << 10);

/// What each chunk starts with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Prefix {
    stream: u64,
    /// The chunk's place in the message.
    start: u64,
    /// The length of the message's body.
    body: u64,
    /// The length of its body and its head together.
    total: u64,
}

pub(super) fn malformed() -> Error {
    Error::Protocol("a malformed message arrived; do both ends run the same release?".into())
}

/// A message that is being sent, one chunk at a time.
///
/// It does not hold the body, so that no copy is made. Each call must be given the same parts, which make up the body.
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

    /// Sends the next chunk, once there is room for it.
    pub fn send_chunk(&mut self, sender: &mut Sender<u8>, parts: &[&[u8]]) -> Result<()> {
        let chunk = sender.reserve(self.next_len(sender))?;
        self.fill_and_commit(chunk, parts)
    }

    /// Sends the next chunk if there is room for it now, and says whether there was.
    pub fn try_send_chunk(&mut self, sender: &mut Sender<u8>, parts: &[&[u8]]) -> Result<bool> {
        let Some(chunk) = sender.try_reserve(self.next_len(sender))? else { return Ok(false) };
        self.fill_and_commit(chunk, parts)?;
        Ok(true)
    }

    fn next_len(&self, sender: &Sender<u8>) -> usize {
        let unsent = (self.next.total - self.next.start) as usize;
        sender.capacity().min(PREFIX + unsent)
    }

    fn fill_and_commit(&mut self, mut chunk: WriteGuard<'_, u8>, parts: &[&[u8]]) -> Result<()> {
        let (prefix, mut room) = chunk.split_at_mut(PREFIX);
        prefix.copy_from_slice(bytemuck::bytes_of(&self.next));
        let len = room.len();
        let mut skip = self.next.start as usize;
        for part in parts.iter().copied().chain([&self.head[..]]) {
            let unsent = &part[skip.min(part.len())..];
            skip = skip.saturating_sub(part.len());
            let (filled, rest) = room.split_at_mut(room.len().min(unsent.len()));
            filled.copy_from_slice(&unsent[..filled.len()]);
            room = rest;
        }
        chunk.commit()?;
        self.next.start += len as u64;
        Ok(())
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
        let body_left = prefix.body.saturating_sub(prefix.start) as usize;
        let (body, head) = bytes.split_at(bytes.len().min(body_left));
        Ok(Self { prefix, body, head })
    }

    pub fn stream(&self) -> u64 {
        self.prefix.stream
    }

    pub fn start(&self) -> usize {
        self.prefix.start as usize
    }

    /// The length of the whole message that this is a chunk of.
    pub fn message_len(&self) -> usize {
        self.prefix.total as usize
    }
}

/// Joins the chunks of one stream into messages. The reader of a channel has one for each stream on it.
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
        heap::reserve(&mut self.head, chunk.head.len())?;
        self.head.extend_from_slice(chunk.head);
        self.received += (chunk.body.len() + chunk.head.len()) as u64;
        if self.received != chunk.prefix.total {
            return Ok(None);
        }
        let head = postcard::from_bytes(&self.head).map_err(|_| malformed())?;
        if self.head.capacity() > WORTH_KEEPING {
            self.head = Vec::new();
        }
        Ok(Some(head))
    }

    /// The body of the message whose head was given last. The next is put in `spare` if it fits.
    pub fn take_body(&mut self, spare: Buffer) -> Result<Buffer> {
        match self.shortage.take() {
            Some(error) => Err(error),
            None => Ok(std::mem::replace(&mut self.body, spare)),
        }
    }
}
