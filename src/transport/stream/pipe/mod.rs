//! A stream's bytes between two processes on one host: a ring in shared memory for each direction.
//!
//! A ring holds records, each a length and that many bytes. The Unix socket beside it carries no data. A byte on it
//! wakes the other end, if that has asked, and its closing says that the other end has gone.
//!
//! Neither end trusts the memory. Each keeps its own positions, and checks every word that it reads.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::memory::{Extent, Handover, Mapping, Span, SpanMut, Stores};
use crate::sys::Socket;

const LINE: usize = 64;
/// A tenth of a millisecond at full speed, which lets the writer go on while its reader wakes.
const RING: u64 = 1 << 20;
/// The longest record. The reader starts on one while the writer fills the next.
pub(super) const RECORD: usize = 32 << 10;
/// From this length a record's bytes start on a line of their own, as streaming stores need.
const ALIGNED_FROM: usize = 1 << 10;

/// The words that come before an end's ring. Each has a pair of lines, since a CPU fetches those together.
#[derive(Clone, Copy)]
enum Word {
    /// How far this end has written, with [`FINISHED`] once it will write no more.
    Written = 0,
    /// How far it has read the other ring.
    Read = 2 * LINE as isize,
    /// What it wants to be woken for. Whoever wakes it clears this.
    Wants = 4 * LINE as isize,
}

const FINISHED: u64 = 1;
const WANTS_INPUT: u64 = 1;
const WANTS_ROOM: u64 = 2;

const WORDS: usize = 6 * LINE;
/// A record never wraps. One that starts near the ring's end runs on into spare bytes.
const HALF: usize = WORDS + RING as usize + size_of_record(RECORD);

const fn header_of(len: usize) -> usize {
    if len >= ALIGNED_FROM { LINE } else { 8 }
}

const fn size_of_record(len: usize) -> usize {
    (header_of(len) + len).next_multiple_of(LINE)
}

/// One end of the two rings. Its wire owns it.
pub(super) struct Pipe {
    pub socket: Socket,
    memory: Extent,
    /// Where the half that this end writes starts, and where the other's does.
    near: usize,
    far: usize,
    written: u64,
    /// How much of its half has pages.
    populated: usize,
    /// How far the other end had read, and written, at the last look.
    far_read: u64,
    far_written: u64,
    /// The start of the record being read, its length if that has been checked, and how much of it has been taken.
    read: u64,
    len: Option<usize>,
    taken: usize,
    has_hung_up: bool,
    handover: Handover,
}

impl Pipe {
    /// Makes the rings, and passes them through `socket`. They take memory as they are used.
    pub fn create(socket: Socket) -> Result<Self> {
        let mapping = Mapping::sparse(2 * HALF)?;
        mapping.commit(0, WORDS)?;
        mapping.commit(HALF, WORDS)?;
        socket
            .send_passing(&[0], Some(mapping.share()?.as_fd()))
            .map_err(|cause| Error::os("share a pipe", "sendmsg", cause))?;
        Self::new(socket, mapping, 0)
    }

    /// The other end of a pipe that has been [made](Self::create) already.
    pub fn join(socket: Socket) -> Result<Self> {
        let file = socket.receive_passed(&mut [0]).and_then(|(_, file)| file.ok_or(Errno::MFILE));
        let file = file.map_err(|cause| Error::os("receive a pipe", "recvmsg", cause))?;
        Self::new(socket, Mapping::of_peer(&file, true)?, HALF)
    }

    fn new(socket: Socket, mut mapping: Mapping, near: usize) -> Result<Self> {
        mapping.take_file();
        let memory =
            Extent::of(mapping, 2 * HALF).ok_or_else(|| Error::Protocol("a peer's pipe is too short".into()))?;
        Ok(Self {
            socket,
            memory,
            near,
            far: HALF - near,
            written: 0,
            populated: 0,
            far_read: 0,
            far_written: 0,
            read: 0,
            len: None,
            taken: 0,
            has_hung_up: false,
            handover: Handover::default(),
        })
    }

    fn word(&self, half: usize, word: Word) -> &AtomicU64 {
        word_at(&self.memory, half + word as usize)
    }

    /// Sends a record of `len` bytes, from 1 to [`RECORD`], which `fill` stores. False means that there is no room yet.
    #[inline]
    pub fn send(&mut self, len: usize, fill: impl FnOnce(SpanMut<'_>, Stores<'_>)) -> io::Result<bool> {
        if self.has_hung_up {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if !self.has_room(len)? {
            return Ok(false);
        }
        let start = WORDS + (self.written % RING) as usize;
        if start + size_of_record(len) > self.populated {
            self.populate(start + size_of_record(len))?;
        }
        let start = self.near + start;
        let bytes = writable(&self.memory).part(start + header_of(len), len);
        word_at(&self.memory, start).store(len as u64, Relaxed);
        self.handover.fill(len, |stores| fill(bytes, stores));
        self.written += size_of_record(len) as u64;
        self.word(self.near, Word::Written).store(self.written, Release);
        self.wake_for(WANTS_INPUT);
        Ok(true)
    }

    /// Where the system has no page to give, a store would raise SIGBUS, and this gives an error.
    #[cold]
    fn populate(&mut self, needed: usize) -> io::Result<()> {
        let end = needed.max(2 * self.populated).min(HALF);
        let mapping = self.memory.region.mapping.as_ref().expect("it was made of one");
        mapping.populate(self.near + self.populated, end - self.populated)?;
        self.populated = end;
        Ok(())
    }

    fn has_room(&mut self, len: usize) -> io::Result<bool> {
        let needed = (self.written + size_of_record(len) as u64).saturating_sub(RING);
        if self.far_read < needed {
            let read = self.word(self.far, Word::Read).load(Acquire);
            if !(self.far_read..=self.written).contains(&read) {
                return Err(corrupt());
            }
            self.far_read = read;
        }
        Ok(self.far_read >= needed)
    }

    /// Tells the other end that nothing more will come.
    pub fn finish_sending(&self) {
        self.word(self.near, Word::Written).store(self.written | FINISHED, Release);
        self.wake_for(WANTS_INPUT);
    }

    /// What is left of the next record, which is nothing if none has come. The end of the stream is an error.
    #[inline]
    pub fn arrived(&mut self) -> io::Result<Span<'_>> {
        let start = self.far + WORDS + (self.read % RING) as usize;
        if self.len.is_none() && self.has_record()? {
            let len = word_at(&self.memory, start).load(Relaxed);
            if !(1..=RECORD as u64).contains(&len) || size_of_record(len as usize) as u64 > self.far_written - self.read
            {
                return Err(corrupt());
            }
            self.len = Some(len as usize);
        }
        let Some(len) = self.len else { return Ok(Span::EMPTY) };
        Ok(self.memory.span().part(start + header_of(len), len).after(self.taken))
    }

    fn has_record(&mut self) -> io::Result<bool> {
        if self.far_written == self.read {
            let word = self.word(self.far, Word::Written).load(Acquire);
            let written = word & !FINISHED;
            if !(self.read..=self.read + RING).contains(&written) {
                return Err(corrupt());
            }
            if written == self.read && (word & FINISHED != 0 || self.has_hung_up) {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.far_written = written;
        }
        Ok(self.far_written > self.read)
    }

    /// Passes the first `count` bytes of what has [arrived](Self::arrived).
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.taken += count;
        if let Some(len) = self.len.take_if(|len| *len == self.taken) {
            self.taken = 0;
            self.read += size_of_record(len) as u64;
            self.word(self.near, Word::Read).store(self.read, Release);
            self.wake_for(WANTS_ROOM);
        }
    }

    /// Follows a store that gives the other end what it may be waiting for. See [`arm`](Self::arm).
    fn wake_for(&self, news: u64) {
        fence(SeqCst);
        let wants = self.word(self.far, Word::Wants);
        if wants.load(Relaxed) & news != 0 && wants.swap(0, Relaxed) != 0 {
            // A full socket is readable already, and a closed one is found by reading.
            let _ = self.socket.send_spans(Span::new(&[0]), Span::EMPTY);
        }
    }

    /// Asks for the socket to become readable at the next input, or when there is room for any record. False means that
    /// this is so already.
    ///
    /// Each end stores, fences and then loads. So either this finds the other's news, or the other finds this request.
    pub fn arm(&mut self, for_input: bool, for_room: bool) -> bool {
        let wants = if for_input { WANTS_INPUT } else { 0 } | if for_room { WANTS_ROOM } else { 0 };
        self.word(self.near, Word::Wants).store(wants, Relaxed);
        fence(SeqCst);
        // An error is news too, which the next turn will meet.
        let has_input = for_input && self.has_record().unwrap_or(true);
        let has_room = for_room && self.has_room(RECORD).unwrap_or(true);
        !has_input && !has_room
    }

    /// Spares the other end a system call, while this one is polled.
    pub fn disarm(&self) {
        self.word(self.near, Word::Wants).store(0, Relaxed);
    }

    /// Empties the socket, which has become readable.
    pub fn hear(&mut self) {
        self.has_hung_up |= self.socket.receive_span(SpanMut::new(&mut [0; 256])).is_err();
    }
}

#[inline]
fn writable(memory: &Extent) -> SpanMut<'_> {
    memory.span_mut().expect("a pipe is writable")
}

#[inline]
fn word_at(memory: &Extent, offset: usize) -> &AtomicU64 {
    writable(memory).word(offset).expect("a pipe's words are aligned")
}

#[cold]
fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a position or a length in the pipe is out of range")
}

#[cfg(feature = "testing")]
pub(super) mod fuzz;
#[cfg(test)]
mod tests;
