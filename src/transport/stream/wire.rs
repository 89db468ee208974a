//! One end of a stream: its socket, what waits to be sent, and what was received but not yet used.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use rustix::event::epoll::EventFlags;

use super::cursor::Cursor;
use crate::error::Result;
use crate::memory::{Kept, Span, SpanMut};
use crate::reactor::{Reactor, Stream, Token, new_token};
use crate::sys::Socket;

/// Up to this size a payload is copied into the output buffer. Larger ones go from where they are.
pub(crate) const SMALL: usize = 16 << 10;
const INPUT: usize = 64 << 10;
const MAX_BUFFERED: usize = 256 << 10;
const TRICKLE: usize = 512;
const MAX_PIECES: usize = 256;
/// One turn receives about this much, so that a fast stream cannot starve the others.
const TURN: usize = 4 << 20;

/// A large payload that follows the output buffer's bytes up to `after`.
struct Piece {
    after: usize,
    memory: Kept,
    /// The parts of that memory that are left to send, unless it goes whole.
    parts: Option<Cursor>,
    len: usize,
    sent: usize,
}

impl Piece {
    /// Sends `buffered` and then some of the payload. It gives the bytes that it offered, and those that went.
    fn send(&self, socket: &Socket, buffered: Span<'_>) -> io::Result<(usize, usize)> {
        let counts = self.memory.read(|span| match &self.parts {
            Some(parts) => {
                let parts = parts.pieces(TURN).map(|(offset, len)| span.part(offset, len));
                socket.send_vectored(std::iter::once(buffered).chain(parts))
            }
            None => {
                let len = (self.len - self.sent).min(TURN);
                Ok((buffered.len() + len, socket.send_spans(buffered, span.part(self.sent, len))?))
            }
        });
        counts.ok_or_else(|| io::Error::other("a write was abandoned"))?
    }
}

/// The buffers around one stream's socket. It knows bytes and payloads, and nothing of commands. It is registered with
/// the reactor until it is dropped.
pub(super) struct Wire {
    socket: Socket,
    reactor: Arc<Reactor>,
    token: Token,
    interest: EventFlags,
    output: Vec<u8>,
    output_sent: usize,
    pieces: VecDeque<Piece>,
    /// Bytes ever queued, and ever given to the kernel.
    pub queued: u64,
    pub sent: u64,
    input: Vec<u8>,
    input_start: usize,
    input_end: usize,
    /// The last payload was large, so the next probably is too, and should not pass through the buffer.
    expects_large: bool,
    intake: Intake,
}

#[derive(Default)]
struct Intake {
    /// What this turn may still receive. A short read ends the turn and saves the call that would find nothing.
    allowance: usize,
    is_tcp: bool,
    /// The last read was short, as in a ping-pong.
    trickles: bool,
    /// Bytes that we have used but left in the socket.
    peeked: usize,
    /// Bytes ever received.
    total: u64,
}

impl Wire {
    pub fn new(socket: Socket, reactor: Arc<Reactor>) -> Self {
        // Each of these applies to one kind of socket. TCP sizes its own buffers better than we could.
        let is_tcp = socket.set_tcp_nodelay(true).is_ok();
        if !is_tcp {
            let _ = socket.set_send_buffer_size(1 << 20);
        }
        Self {
            socket,
            token: new_token(),
            reactor,
            interest: EventFlags::IN,
            output: Vec::with_capacity(2 * SMALL),
            output_sent: 0,
            pieces: VecDeque::new(),
            queued: 0,
            sent: 0,
            input: vec![0; INPUT],
            input_start: 0,
            input_end: 0,
            expects_large: false,
            intake: Intake { is_tcp, ..Intake::default() },
        }
    }

    pub fn register(&self, stream: Weak<dyn Stream>) -> Result<()> {
        self.reactor.poller.add_stream(self.socket.as_fd(), self.token, stream)
    }

    /// Asks to be served when output can go, and, if `reading`, when input has come.
    pub fn watch(&mut self, reading: bool) {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, reading);
        interest.set(EventFlags::OUT, !self.is_idle());
        if interest != self.interest {
            self.interest = interest;
            self.reactor.poller.set_interest(self.socket.as_fd(), self.token, interest);
        }
    }

    /// Asks to be served within a tick.
    pub fn defer(&self) {
        self.reactor.poller.defer(self.token);
    }

    /// Whether the reactor will send what is queued.
    pub fn is_watched_for_output(&self) -> bool {
        self.interest.contains(EventFlags::OUT)
    }

    pub fn is_idle(&self) -> bool {
        self.sent == self.queued
    }

    pub fn received(&self) -> u64 {
        self.intake.total
    }

    pub fn has_pieces(&self) -> bool {
        !self.pieces.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.has_room_after(0, 0)
    }

    /// Whether there would still be room after this many more buffered bytes and large payloads.
    pub fn has_room_after(&self, bytes: usize, pieces: usize) -> bool {
        self.output.len() - self.output_sent + bytes < MAX_BUFFERED && self.pieces.len() + pieces < MAX_PIECES
    }

    #[inline]
    pub fn push(&mut self, header: &[u8], payload: Span<'_>) {
        self.output.extend_from_slice(header);
        payload.append_to(&mut self.output);
        self.queued += (header.len() + payload.len()) as u64;
    }

    /// Queues `len` bytes to be sent from where they are: all of `memory`, or its `parts`.
    pub fn push_large(&mut self, header: &[u8], memory: Kept, parts: Option<Cursor>, len: usize) {
        self.push(header, Span::EMPTY);
        self.pieces.push_back(Piece { after: self.output.len(), memory, parts, len, sent: 0 });
        self.queued += len as u64;
    }

    /// Takes back what has not been sent of the last large payload, and all that was queued after it.
    pub fn withdraw_last_piece(&mut self) {
        if let Some(piece) = self.pieces.pop_back() {
            self.queued -= (self.output.len() - piece.after + piece.len - piece.sent) as u64;
            self.output.truncate(piece.after);
        }
    }

    /// Tells the other end that nothing more will come.
    pub fn finish_sending(&self) -> io::Result<()> {
        self.socket.shutdown(std::net::Shutdown::Write)
    }

    /// Sends what the socket takes, and says whether that was anything.
    pub fn send(&mut self) -> io::Result<bool> {
        let before = self.sent;
        while !self.is_idle() {
            let end = self.pieces.front().map_or(self.output.len(), |piece| piece.after);
            let buffered = Span::new(&self.output[self.output_sent..end]);
            let (offered, count) = match self.pieces.front() {
                None => (buffered.len(), self.socket.send_spans(buffered, Span::EMPTY)?),
                Some(piece) => piece.send(&self.socket, buffered)?,
            };
            let from_buffer = count.min(buffered.len());
            self.sent += count as u64;
            self.output_sent += from_buffer;
            if let Some(piece) = self.pieces.front_mut() {
                piece.sent += count - from_buffer;
                if let Some(parts) = &mut piece.parts {
                    parts.advance(count - from_buffer);
                }
                if piece.sent == piece.len {
                    self.pieces.pop_front();
                }
            }
            if count < offered || self.sent - before >= TURN as u64 {
                break;
            }
        }
        if self.output_sent == self.output.len() || self.output_sent >= MAX_BUFFERED {
            self.output.drain(..self.output_sent);
            for piece in self.pieces.iter_mut() {
                piece.after -= self.output_sent;
            }
            self.output_sent = 0;
        }
        Ok(self.sent > before)
    }

    pub fn start_turn(&mut self) {
        self.intake.allowance = TURN;
    }

    /// The next `N` bytes, if they have arrived.
    #[inline]
    pub fn header<const N: usize>(&mut self) -> io::Result<Option<[u8; N]>> {
        if self.input_end - self.input_start < N {
            self.fill(if self.expects_large { 256 } else { INPUT })?;
        }
        let header = self.input[self.input_start..self.input_end].first_chunk().copied();
        self.input_start += header.map_or(0, |_| N);
        Ok(header)
    }

    fn fill(&mut self, most: usize) -> io::Result<()> {
        self.input.copy_within(self.input_start..self.input_end, 0);
        (self.input_start, self.input_end) = (0, self.input_end - self.input_start);
        let end = self.input.len().min(self.input_end + most);
        let room = SpanMut::new(&mut self.input[self.input_end..end]);
        self.input_end += self.intake.receive(&self.socket, room)?;
        Ok(())
    }

    /// Says how long the coming payload is.
    pub fn expect(&mut self, len: usize) {
        self.expects_large = len > SMALL;
    }

    /// Moves as much of a payload as has arrived into `into`, and returns how much that was.
    #[inline]
    pub fn payload(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
        let mut done = into.len().min(self.input_end - self.input_start);
        into.copy_from(Span::new(&self.input[self.input_start..][..done]));
        self.input_start += done;
        if done < into.len() {
            done += self.intake.receive(&self.socket, into.part(done, (into.len() - done).min(TURN)))?;
        }
        Ok(done)
    }

    /// As [`payload`](Self::payload), into the `parts` of `into`.
    pub fn scattered_payload(&mut self, into: SpanMut<'_>, parts: &mut Cursor) -> io::Result<usize> {
        let start = self.input_start;
        for (offset, len) in parts.pieces(self.input_end - start) {
            into.part(offset, len).copy_from(Span::new(&self.input[self.input_start..][..len]));
            self.input_start += len;
        }
        let mut done = self.input_start - start;
        parts.advance(done);
        while !parts.is_at_end() && self.intake.is_open(&self.socket)? {
            let spans = parts.pieces(TURN).map(|(offset, len)| into.part(offset, len));
            let (offered, count) = self.socket.receive_vectored(spans)?;
            self.intake.note(offered, count);
            parts.advance(count);
            done += count;
        }
        Ok(done)
    }

    /// Follows a send of output that someone may be waiting for, since the reactor may then not hear of the socket.
    pub fn wake_waiters(&self) {
        self.reactor.completions().wake();
    }
}

impl Intake {
    /// Emptying a TCP socket sends an acknowledgement there and then, which takes a third of a small message's trip.
    /// So a trickle is peeked at, and taken out on the next turn, when the caller has had its chance to answer.
    fn receive(&mut self, socket: &Socket, into: SpanMut<'_>) -> io::Result<usize> {
        if !self.is_open(socket)? {
            return Ok(0);
        }
        let peeks = self.is_tcp && self.trickles;
        let into = if peeks { into.part(0, into.len().min(TRICKLE)) } else { into };
        let count = if peeks { socket.peek_span(into)? } else { socket.receive_span(into)? };
        if count > 0 {
            self.peeked = if peeks { count } else { 0 };
        }
        self.note(into.len(), count);
        Ok(count)
    }

    /// Takes out what was peeked at, and says whether this turn may receive more.
    fn is_open(&mut self, socket: &Socket) -> io::Result<bool> {
        if self.allowance > 0 && self.peeked > 0 {
            self.peeked -= socket.receive_span(SpanMut::new(&mut [0; TRICKLE][..self.peeked]))?;
        }
        Ok(self.allowance > 0 && self.peeked == 0)
    }

    fn note(&mut self, asked: usize, count: usize) {
        if count > 0 {
            self.trickles = count < asked.min(TRICKLE);
        }
        self.allowance = if count < asked { 0 } else { self.allowance.saturating_sub(count) };
        self.total += count as u64;
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // A forked child shares its parent's epoll set.
        if self.reactor.epoch.is_current() {
            self.reactor.poller.remove_stream(self.socket.as_fd(), self.token);
        }
    }
}
