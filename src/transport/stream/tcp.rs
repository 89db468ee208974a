//! A stream's bytes between hosts: a TCP connection, used with few system calls and few misses of the cache.

use std::io;

use super::cursor::Cursor;
use crate::memory::{Span, SpanMut, Stores};
use crate::sys::Socket;

const TRICKLE: usize = 512;
/// The kernel's copies neither prefetch nor stream. So short runs, and payloads too large for the cache, are faster
/// through a buffer of this size, which stays in a core's own cache.
const STAGE: usize = 256 << 10;
const SHORT_RUN: usize = 2 << 10;

/// One end of the connection. Its wire owns it.
pub(super) struct Tcp {
    pub socket: Socket,
    /// A read has been short in this turn, so another would find nothing.
    is_empty: bool,
    /// The last read was short, as in a ping-pong.
    trickles: bool,
    /// Bytes that we have used but left in the socket.
    peeked: usize,
    /// Empty until it is needed.
    stage: Vec<u8>,
}

impl Tcp {
    pub fn new(socket: Socket) -> Self {
        let _ = socket.set_tcp_nodelay(true);
        Self { socket, is_empty: true, trickles: false, peeked: 0, stage: Vec::new() }
    }

    pub fn start_turn(&mut self) {
        self.is_empty = false;
    }

    /// Emptying the socket sends an acknowledgement there and then, which takes a third of a small message's trip.
    /// So a trickle is peeked at, and taken out on the next turn, when the caller has had its chance to answer.
    fn receive_span(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
        if !self.is_open()? {
            return Ok(0);
        }
        let peeks = self.trickles;
        let into = if peeks { into.part(0, into.len().min(TRICKLE)) } else { into };
        let count = if peeks { self.socket.peek_span(into)? } else { self.socket.receive_span(into)? };
        if count > 0 {
            self.peeked = if peeks { count } else { 0 };
        }
        self.note(into.len(), count);
        Ok(count)
    }

    /// Sends `first`, and then up to `len` bytes from the `parts` of `memory`. See `Conduit::send_scattered`.
    pub fn send_scattered(
        &mut self,
        first: Span<'_>,
        memory: Span<'_>,
        parts: &mut Cursor,
        len: usize,
    ) -> io::Result<(usize, usize)> {
        let (offered, count) = if parts.mean_run() < SHORT_RUN {
            let packed = stage(&mut self.stage, len);
            parts.clone().gather(memory, packed, Stores::ORDINARY);
            (first.len() + packed.len(), self.socket.send_spans(first, packed.as_span())?)
        } else {
            let spans = parts.pieces(len).map(|(offset, len)| memory.part(offset, len));
            self.socket.send_vectored(std::iter::once(first).chain(spans))?
        };
        parts.advance(count.saturating_sub(first.len()));
        Ok((offered, count))
    }

    /// Receives into a span that is not empty, with stores that go around the cache if it `streams`.
    pub fn receive(&mut self, into: SpanMut<'_>, streams: bool) -> io::Result<usize> {
        if !streams {
            return self.receive_span(into);
        }
        self.receive_staged(into.len(), streams, |packed, stores| stores.copy(packed, into))
    }

    /// As [`receive`](Self::receive), into the `parts` of `memory`, which it passes.
    pub fn receive_scattered(&mut self, memory: SpanMut<'_>, parts: &mut Cursor, streams: bool) -> io::Result<usize> {
        if !self.is_open()? {
            return Ok(0);
        }
        if streams || parts.mean_run() < SHORT_RUN {
            let len = parts.pieces(STAGE).map(|(_, len)| len).sum();
            return self.receive_staged(len, streams, |packed, stores| _ = parts.scatter(packed, memory, stores));
        }
        let spans = parts.pieces(4 * STAGE).map(|(offset, len)| memory.part(offset, len));
        let (offered, count) = self.socket.receive_vectored(spans)?;
        self.note(offered, count);
        parts.advance(count);
        Ok(count)
    }

    /// Receives up to `len` bytes, and has `place` copy them on.
    fn receive_staged(
        &mut self,
        len: usize,
        streams: bool,
        place: impl FnOnce(Span<'_>, Stores<'_>),
    ) -> io::Result<usize> {
        let mut buffer = std::mem::take(&mut self.stage);
        let packed = stage(&mut buffer, len);
        let count = self.receive_span(packed)?;
        Stores::scope(streams, |stores| place(packed.as_span().part(0, count), stores));
        self.stage = buffer;
        Ok(count)
    }

    /// Takes out what was peeked at, and says whether this turn may receive more.
    fn is_open(&mut self) -> io::Result<bool> {
        if !self.is_empty && self.peeked > 0 {
            self.peeked -= self.socket.receive_span(SpanMut::new(&mut [0; TRICKLE][..self.peeked]))?;
        }
        Ok(!self.is_empty && self.peeked == 0)
    }

    fn note(&mut self, asked: usize, count: usize) {
        if count > 0 {
            self.trickles = count < asked.min(TRICKLE);
        }
        self.is_empty = count < asked;
    }
}

/// Room for as many of `len` bytes as are staged at once.
fn stage(buffer: &mut Vec<u8>, len: usize) -> SpanMut<'_> {
    let len = len.min(STAGE);
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    SpanMut::new(&mut buffer[..len])
}
