//! One end of a stream: its conduit, what waits to be sent, and what was received but not yet used.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};

use super::conduit::{Conduit, SMALL};
use super::cursor::Cursor;
use super::watch::{Outlook, Watch};
use crate::error::Result;
use crate::memory::{Kept, Span, SpanMut, Stores};
use crate::reactor::{Reactor, Stream};

const INPUT: usize = 64 << 10;
const MAX_BUFFERED: usize = 256 << 10;
const MAX_PIECES: usize = 256;
/// One turn moves about this much each way, so that a fast stream cannot starve the others.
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
    fn send(&mut self, conduit: &mut Conduit, buffered: Span<'_>) -> io::Result<(usize, usize)> {
        let len = (self.len - self.sent).min(TURN);
        let counts = self.memory.read(|span| match &mut self.parts {
            Some(parts) => conduit.send_scattered(buffered, span, parts, len),
            None => Ok((buffered.len() + len, conduit.send(buffered, span.part(self.sent, len))?)),
        });
        counts.ok_or_else(|| io::Error::other("a write was abandoned"))?
    }
}

/// The buffers around one stream's conduit. It knows bytes and payloads, and nothing of commands. It is registered with
/// the reactor until it is dropped.
pub(super) struct Wire {
    conduit: Conduit,
    watch: Watch,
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
    /// The coming payload is too large for the cache.
    streams: bool,
    /// What this turn may still receive.
    allowance: usize,
    /// Bytes ever received.
    received: u64,
}

impl Wire {
    pub fn new(conduit: Conduit, reactor: Arc<Reactor>) -> Self {
        Self {
            conduit,
            watch: Watch::new(reactor),
            output: Vec::with_capacity(2 * SMALL),
            output_sent: 0,
            pieces: VecDeque::new(),
            queued: 0,
            sent: 0,
            input: vec![0; INPUT],
            input_start: 0,
            input_end: 0,
            expects_large: false,
            streams: false,
            allowance: 0,
            received: 0,
        }
    }

    pub fn register(&mut self, stream: Weak<dyn Stream>) -> Result<()> {
        self.watch.register(&mut self.conduit, stream)
    }

    /// Asks to be served when output can go, and, if `reading`, when input has come.
    pub fn watch(&mut self, reading: bool) {
        let writing = !self.is_idle();
        self.watch.ask_for(&mut self.conduit, reading, writing);
    }

    /// Asks to be served within a tick.
    pub fn defer(&self) {
        self.watch.defer();
    }

    /// See [`Stream::arm`].
    pub fn arm(&mut self) {
        self.watch.arm(&mut self.conduit);
    }

    /// Whether the reactor will send what is queued.
    pub fn is_watched_for_output(&self) -> bool {
        self.watch.is_for_output()
    }

    pub fn is_idle(&self) -> bool {
        self.sent == self.queued
    }

    pub fn received(&self) -> u64 {
        self.received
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

    pub fn push_headers<const N: usize>(&mut self, headers: impl ExactSizeIterator<Item = [u8; N]>) {
        self.queued += (headers.len() * N) as u64;
        self.output.extend(headers.flatten());
    }

    /// Whether a payload of `len` bytes would be better [pushed through](Self::push_through).
    #[inline]
    pub fn would_take(&self, len: usize) -> bool {
        len > self.conduit.longest_buffered() && self.is_idle()
    }

    /// As [`push`](Self::push) on an idle wire, but what the conduit takes now is spared the output buffer.
    pub fn push_through(&mut self, header: &[u8], payload: Span<'_>) -> io::Result<()> {
        let count = self.conduit.send(Span::new(header), payload)?;
        self.queued += count as u64;
        self.sent += count as u64;
        self.push(&header[count.min(header.len())..], payload.after(count.saturating_sub(header.len())));
        Ok(())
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
        self.conduit.finish_sending()
    }

    /// Sends what the conduit takes, and says whether that was anything.
    pub fn send(&mut self) -> io::Result<bool> {
        let before = self.sent;
        while !self.is_idle() {
            let end = self.pieces.front().map_or(self.output.len(), |piece| piece.after);
            let buffered = Span::new(&self.output[self.output_sent..end]);
            let (offered, count) = match self.pieces.front_mut() {
                None => (buffered.len(), self.conduit.send(buffered, Span::EMPTY)?),
                Some(piece) => piece.send(&mut self.conduit, buffered)?,
            };
            let from_buffer = count.min(buffered.len());
            self.sent += count as u64;
            self.output_sent += from_buffer;
            if let Some(piece) = self.pieces.front_mut() {
                piece.sent += count - from_buffer;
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

    /// See [`Stream::serve`] for `is_signalled`.
    pub fn start_turn(&mut self, is_signalled: bool) {
        self.allowance = TURN;
        match &mut self.conduit {
            Conduit::Tcp(tcp) => tcp.start_turn(),
            Conduit::Pipe(pipe) if is_signalled => pipe.hear(),
            Conduit::Pipe(_) => {}
        }
    }

    pub fn end_turn(&mut self, outlook: Outlook) {
        self.watch.end_turn(&mut self.conduit, outlook);
    }

    /// The next `N` bytes, if they have arrived.
    #[inline]
    pub fn header<const N: usize>(&mut self) -> io::Result<Option<[u8; N]>> {
        if self.input_end - self.input_start < N {
            self.fill(N)?;
        }
        let header = self.input[self.input_start..self.input_end].first_chunk().copied();
        self.input_start += header.map_or(0, |_| N);
        Ok(header)
    }

    /// As [`header`](Self::header), for as many as have arrived, up to `most`.
    pub fn headers<const N: usize>(&mut self, most: usize) -> io::Result<&[[u8; N]]> {
        if self.input_end - self.input_start < N {
            self.fill(N)?;
        }
        let (all, _) = self.input[self.input_start..self.input_end].as_chunks();
        let headers = &all[..most.min(all.len())];
        self.input_start += size_of_val(headers);
        Ok(headers)
    }

    /// Receives until the input buffer has `least` bytes, or no more have come.
    fn fill(&mut self, least: usize) -> io::Result<()> {
        self.input.copy_within(self.input_start..self.input_end, 0);
        (self.input_start, self.input_end) = (0, self.input_end - self.input_start);
        let end = if self.expects_large { self.input_end + 256 } else { INPUT };
        while self.input_end < least && self.allowance > 0 {
            let outcome = self.conduit.receive(SpanMut::new(&mut self.input[self.input_end..end]), false);
            self.input_end += self.note(outcome)?;
        }
        Ok(())
    }

    /// Counts what one call has received. The turn ends with one that found nothing. The end of the stream waits for a
    /// turn of its own, so that what came before it is seen to have been done.
    fn note(&mut self, outcome: io::Result<usize>) -> io::Result<usize> {
        let count = match outcome {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof && self.allowance < TURN => 0,
            outcome => outcome?,
        };
        self.allowance = if count == 0 { 0 } else { self.allowance.saturating_sub(count) };
        self.received += count as u64;
        Ok(count)
    }

    /// Says how long the coming payload is.
    #[inline]
    pub fn expect(&mut self, len: usize) {
        self.expects_large = len > self.conduit.longest_buffered();
        self.streams = Stores::should_stream(len);
    }

    /// Moves as much of a payload as has arrived into `into`, and returns how much that was.
    #[inline]
    pub fn payload(&mut self, into: SpanMut<'_>) -> io::Result<usize> {
        let mut done = into.len().min(self.input_end - self.input_start);
        into.copy_from(Span::new(&self.input[self.input_start..][..done]));
        self.input_start += done;
        while done < into.len() && self.allowance > 0 {
            let outcome = self.conduit.receive(into.part(done, (into.len() - done).min(TURN)), self.streams);
            done += self.note(outcome)?;
        }
        Ok(done)
    }

    /// As [`payload`](Self::payload), into the `parts` of `into`.
    pub fn scattered_payload(&mut self, into: SpanMut<'_>, parts: &mut Cursor) -> io::Result<usize> {
        let mut done = parts.scatter(Span::new(&self.input[self.input_start..self.input_end]), into, Stores::ORDINARY);
        self.input_start += done;
        while !parts.is_at_end() && self.allowance > 0 {
            let outcome = self.conduit.receive_scattered(into, parts, self.streams);
            done += self.note(outcome)?;
        }
        Ok(done)
    }

    /// Follows a send of output that someone may be waiting for, since the reactor may then not hear of the socket.
    pub fn wake_waiters(&self) {
        self.watch.reactor.completions().wake();
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.watch.unregister(&self.conduit);
    }
}
