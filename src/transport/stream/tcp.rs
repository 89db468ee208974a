//! A stream's bytes between hosts: a TCP connection, read with as few system calls as may be.

use std::io;

use crate::memory::SpanMut;
use crate::sys::Socket;

const TRICKLE: usize = 512;

/// One end of the connection. Its wire owns it.
pub(super) struct Tcp {
    pub socket: Socket,
    /// A read has been short in this turn, so another would find nothing.
    is_empty: bool,
    /// The last read was short, as in a ping-pong.
    trickles: bool,
    /// Bytes that we have used but left in the socket.
    peeked: usize,
}

impl Tcp {
    pub fn new(socket: Socket) -> Self {
        let _ = socket.set_tcp_nodelay(true);
        Self { socket, is_empty: true, trickles: false, peeked: 0 }
    }

    pub fn start_turn(&mut self) {
        self.is_empty = false;
    }

    /// Emptying the socket sends an acknowledgement there and then, which takes a third of a small message's trip.
    /// So a trickle is peeked at, and taken out on the next turn, when the caller has had its chance to answer.
    pub fn receive(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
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

    pub fn receive_vectored<'a>(&mut self, spans: impl Iterator<Item = SpanMut<'a>>) -> io::Result<usize> {
        if !self.is_open()? {
            return Ok(0);
        }
        let (offered, count) = self.socket.receive_vectored(spans)?;
        self.note(offered, count);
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
