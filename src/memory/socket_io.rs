//! Moving bytes straight between a socket and spans.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use super::{Span, SpanMut};
use crate::sys::Socket;

/// The most spans that one system call takes.
const MAX_SPANS: usize = libc::UIO_MAXIOV as usize;

impl Socket {
    /// Sends as much of the two spans as fits now.
    pub fn send_spans(&self, first: Span<'_>, second: Span<'_>) -> io::Result<usize> {
        let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
        if second.len() == 0 {
            // SAFETY: the span is readable.
            return counted(unsafe { libc::send(self.as_raw_fd(), first.ptr().cast(), first.len(), flags) });
        }
        let mut parts = [first, second].map(|span| libc::iovec { iov_base: span.ptr() as *mut _, iov_len: span.len() });
        // SAFETY: an all-zero `msghdr` is valid, and the kernel only reads the two spans.
        counted(unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            message.msg_iov = parts.as_mut_ptr();
            message.msg_iovlen = 2;
            libc::sendmsg(self.as_raw_fd(), &message, flags)
        })
    }

    /// Sends as much of the first spans as fits now. It gives the bytes that it offered, and those that went.
    pub fn send_vectored<'a>(&self, spans: impl Iterator<Item = Span<'a>>) -> io::Result<(usize, usize)> {
        // SAFETY: the kernel only reads the spans.
        let (offered, result) = with_message(spans, |message| unsafe {
            libc::sendmsg(self.as_raw_fd(), message, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
        });
        Ok((offered, counted(result)?))
    }

    /// Receives what has arrived into the first spans, which are not empty. It gives their bytes, and those that came.
    pub fn receive_vectored<'a>(&self, spans: impl Iterator<Item = SpanMut<'a>>) -> io::Result<(usize, usize)> {
        // SAFETY: the spans are writable.
        let receive = |message: &mut _| unsafe { libc::recvmsg(self.as_raw_fd(), message, libc::MSG_DONTWAIT) };
        match with_message(spans.map(SpanMut::as_span), receive) {
            (_, 0) => Err(io::ErrorKind::UnexpectedEof.into()),
            (offered, result) => Ok((offered, counted(result)?)),
        }
    }

    /// Sends a step of a handshake, for which a new socket always has room.
    pub fn send_whole(&self, bytes: &[u8]) -> io::Result<()> {
        let sent = self.send_spans(Span::new(bytes), Span::EMPTY)?;
        if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// Receives what has arrived into a span that is not empty. The end of the stream is an error.
    pub fn receive_span(&self, into: SpanMut<'_>) -> io::Result<usize> {
        self.receive(into, 0)
    }

    /// As [`receive_span`](Self::receive_span), but leaves the bytes in the socket.
    pub fn peek_span(&self, into: SpanMut<'_>) -> io::Result<usize> {
        self.receive(into, libc::MSG_PEEK)
    }

    fn receive(&self, into: SpanMut<'_>, flags: i32) -> io::Result<usize> {
        // SAFETY: the span is writable.
        match unsafe { libc::recv(self.as_raw_fd(), into.ptr().cast(), into.len(), flags | libc::MSG_DONTWAIT) } {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            result => counted(result),
        }
    }
}

/// Makes `call` with a message of as many of `spans` as one takes. It gives their bytes, and the call's result.
fn with_message<'a>(
    spans: impl Iterator<Item = Span<'a>>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> (usize, isize) {
    let mut parts = [const { MaybeUninit::<libc::iovec>::uninit() }; MAX_SPANS];
    let (mut count, mut bytes) = (0usize, 0);
    for (part, span) in parts.iter_mut().zip(spans) {
        part.write(libc::iovec { iov_base: span.ptr() as *mut _, iov_len: span.len() });
        count += 1;
        bytes += span.len();
    }
    // SAFETY: an all-zero `msghdr` is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_mut_ptr().cast();
    message.msg_iovlen = count as _;
    (bytes, call(&mut message))
}

/// The bytes that a call moved, which are none if it would have blocked.
fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).or_else(|_| match io::Error::last_os_error() {
        cause if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        cause => Err(cause),
    })
}
