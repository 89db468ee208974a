//! What carries a stream's bytes. No call blocks: each moves what it can, and gives the count.

use std::io;

use super::cursor::Cursor;
use super::pipe::{Pipe, RECORD};
use super::tcp::Tcp;
use crate::memory::{Span, SpanMut, Stores};
use crate::sys::Socket;

/// Up to this size a payload is copied when it is posted. Larger ones go from where they are.
pub(super) const SMALL: usize = 16 << 10;

pub(super) enum Conduit {
    Tcp(Tcp),
    Pipe(Pipe),
}

impl Conduit {
    pub fn socket(&self) -> &Socket {
        match self {
            Self::Tcp(tcp) => &tcp.socket,
            Self::Pipe(pipe) => &pipe.socket,
        }
    }

    /// A longer payload is better moved by a call of its own than copied through a buffer with others.
    #[inline]
    pub fn longest_buffered(&self) -> usize {
        match self {
            Self::Tcp(_) => SMALL,
            Self::Pipe(_) => 2 << 10,
        }
    }

    pub fn send(&mut self, first: Span<'_>, second: Span<'_>) -> io::Result<usize> {
        match self {
            Self::Tcp(tcp) => tcp.socket.send_spans(first, second),
            Self::Pipe(pipe) => match send_span(pipe, first)? {
                count if count < first.len() => Ok(count),
                count => Ok(count + send_span(pipe, second)?),
            },
        }
    }

    /// Sends `first`, and then up to `len` bytes from the `parts` of `memory`, which it passes. It gives the bytes that
    /// it offered, and those that went.
    pub fn send_scattered(
        &mut self,
        first: Span<'_>,
        memory: Span<'_>,
        parts: &mut Cursor,
        len: usize,
    ) -> io::Result<(usize, usize)> {
        match self {
            Self::Tcp(tcp) => tcp.send_scattered(first, memory, parts, len),
            Self::Pipe(pipe) => {
                let mut count = send_span(pipe, first)?;
                if count == first.len() {
                    count += send_records(pipe, len, |_, record, stores| parts.gather(memory, record, stores))?;
                }
                Ok((first.len() + len, count))
            }
        }
    }

    pub fn finish_sending(&self) -> io::Result<()> {
        match self {
            Self::Tcp(tcp) => tcp.socket.shutdown(std::net::Shutdown::Write)?,
            Self::Pipe(pipe) => pipe.finish_sending(),
        }
        Ok(())
    }

    /// Receives into a span that is not empty. A pipe gives one record at most, so a large payload is left where it is
    /// when its command is read. The end of the stream is an error.
    pub fn receive(&mut self, into: SpanMut<'_>, streams: bool) -> io::Result<usize> {
        match self {
            Self::Tcp(tcp) => tcp.receive(into, streams),
            Self::Pipe(pipe) => take_record(pipe, streams, |record, stores| {
                let count = record.len().min(into.len());
                stores.copy(record.part(0, count), into);
                count
            }),
        }
    }

    /// As [`receive`](Self::receive), into the `parts` of `memory`, which it passes.
    pub fn receive_scattered(&mut self, memory: SpanMut<'_>, parts: &mut Cursor, streams: bool) -> io::Result<usize> {
        match self {
            Self::Tcp(tcp) => tcp.receive_scattered(memory, parts, streams),
            Self::Pipe(pipe) => take_record(pipe, streams, |record, stores| parts.scatter(record, memory, stores)),
        }
    }
}

fn send_span(pipe: &mut Pipe, span: Span<'_>) -> io::Result<usize> {
    send_records(pipe, span.len(), |offset, record, stores| stores.copy(span.part(offset, record.len()), record))
}

/// Sends up to `len` bytes. `fill` gets each record, and the count of the bytes before it.
#[inline]
fn send_records(
    pipe: &mut Pipe,
    len: usize,
    mut fill: impl FnMut(usize, SpanMut<'_>, Stores<'_>),
) -> io::Result<usize> {
    let mut done = 0;
    while done < len {
        let record = RECORD.min(len - done);
        if !pipe.send(record, |into, stores| fill(done, into, stores))? {
            break;
        }
        done += record;
    }
    Ok(done)
}

#[inline]
fn take_record(pipe: &mut Pipe, streams: bool, take: impl FnOnce(Span<'_>, Stores<'_>) -> usize) -> io::Result<usize> {
    let record = pipe.arrived()?;
    if record.len() == 0 {
        return Ok(0);
    }
    let count = Stores::scope(streams, |stores| take(record, stores));
    pipe.consume(count);
    Ok(count)
}
