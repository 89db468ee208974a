//! Moving bytes straight between a socket and spans.

use std::io;
use std::os::fd::AsRawFd;

use super::{Span, SpanMut};
use crate::sys::Socket;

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

/// The bytes that a call moved, which are none if it would have blocked.
fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).or_else(|_| match io::Error::last_os_error() {
        cause if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        cause => Err(cause),
    })
}
