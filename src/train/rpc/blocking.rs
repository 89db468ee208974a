//! The ends of a channel that carries one stream of messages, for a thread that can wait on it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::framing::{Assembly, Chunk, Outgoing, malformed};
use crate::train::buffer::Buffer;
use crate::{Error, Peer, Receiver, Result, Sender};

/// The sending end.
pub(crate) struct Outbox(Sender<u8>);

impl Outbox {
    /// `capacity` is the size of a chunk, and must be that of the [`Inbox`].
    pub fn open(peer: &Peer, tag: u64, capacity: usize) -> Result<Self> {
        peer.connect_tx(tag, capacity).map(Self)
    }

    /// Sends `head`, with `parts` joined as the body. If this fails, the receiver sees nothing of the message.
    pub fn send(&mut self, head: &impl Serialize, parts: &[&[u8]]) -> Result<()> {
        let mut message = Outgoing::new(0, head, parts);
        while !message.is_sent() {
            message.send_chunk(&mut self.0, parts)?;
        }
        Ok(())
    }
}

/// The receiving end. It keeps the chunks that have come, so a wait that timed out can be made again.
pub(crate) struct Inbox {
    receiver: Receiver<u8>,
    assembly: Assembly,
    longest: usize,
}

impl Inbox {
    pub fn open(peer: &Peer, tag: u64, capacity: usize) -> Result<Self> {
        let receiver = peer.connect_rx(tag, capacity)?;
        Ok(Self { receiver, assembly: Assembly::default(), longest: usize::MAX })
    }

    /// Makes a message of more than `longest` bytes a breach of the protocol. No memory is taken for one.
    pub fn with_limit(self, longest: usize) -> Self {
        Self { longest, ..self }
    }

    /// Waits for the next whole message, and gives its head, and its body unless there was no memory for that.
    pub fn receive<H: DeserializeOwned>(&mut self) -> Result<(H, Result<Buffer>)> {
        loop {
            let bytes = self.receiver.peek()?;
            let chunk = Chunk::parse(&bytes)?;
            if chunk.message_len() > self.longest {
                return Err(malformed());
            }
            match self.assembly.push(&chunk) {
                Ok(Some(head)) => return Ok((head, self.assembly.take_body(Buffer::default()))),
                Ok(None) => {}
                // There was no memory for the head. The chunk stays in the channel, so the caller can try again.
                Err(error @ Error::Exhausted(_)) => {
                    bytes.keep();
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, Job};

    #[test]
    fn a_message_of_many_chunks_arrives_whole_unless_it_is_over_the_limit() {
        let (head, body) = ("h".repeat(300), [7; 500]);
        let rank = |job: Job| {
            let peer = job.peer(0).unwrap();
            let mut outbox = Outbox::open(&peer, 0, 128).unwrap();
            let mut inbox = Inbox::open(&peer, 0, 128).unwrap().with_limit(1000);
            std::thread::scope(|scope| {
                scope.spawn(|| outbox.send(&head, &[&body[..100], &body[100..]]).unwrap());
                let (their_head, their_body) = inbox.receive::<String>().unwrap();
                assert_eq!((&their_head, &*their_body.unwrap()), (&head, &body[..]));
            });
            let mut inbox = inbox.with_limit(10);
            outbox.send(&head[..10].to_owned(), &[]).unwrap();
            assert_eq!(inbox.receive::<String>().err().map(|error| error.kind()), Some(ErrorKind::Protocol));
        };
        Job::local(1, rank).unwrap();
    }
}
