//! One control connection: framed messages, with descriptors where it is a Unix socket.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::ReturnFlags;

use super::MAX_UNSENT;
use crate::control::message::{self, HEADER, MAX_FRAME, Message};
use crate::error::Result;
use crate::reactor::{Reactor, Token};
use crate::sys::Socket;

/// What an unsent descriptor counts for, so that 512 of them are too many.
const DESCRIPTOR_COST: usize = MAX_UNSENT / 512;
const MAX_UNCLAIMED_DESCRIPTORS: usize = 4;

/// A message and its descriptor. That is missing also if this process had no room for one more.
pub(in crate::control) type Received = (Message, Option<OwnedFd>);

/// An encoded message, which the strands and the log share.
pub(super) type Frame = Arc<[u8]>;

/// A socket, with what it has not taken yet and what has come of the next message.
pub(super) struct Strand {
    pub socket: Socket,
    /// A node's connection to itself reads from the other end of a pair.
    far_end: Option<Socket>,
    reactor: Arc<Reactor>,
    token: Token,
    unsent: VecDeque<(Frame, Option<OwnedFd>)>,
    /// How much of the first of those has gone.
    sent: usize,
    unsent_bytes: usize,
    waits_to_send: bool,
    /// A send has failed.
    pub has_failed: bool,
    input: Vec<u8>,
    descriptors: VecDeque<Option<OwnedFd>>,
}

impl Strand {
    pub fn new(socket: Socket, far_end: Option<Socket>, reactor: Arc<Reactor>, token: Token) -> Self {
        let _ = socket.set_tcp_nodelay(true);
        let unsent = VecDeque::new();
        let input = Vec::new();
        let descriptors = VecDeque::new();
        Self {
            socket,
            far_end,
            reactor,
            token,
            unsent,
            sent: 0,
            unsent_bytes: 0,
            waits_to_send: false,
            has_failed: false,
            input,
            descriptors,
        }
    }

    fn sockets(&self) -> impl Iterator<Item = &Socket> {
        std::iter::once(&self.socket).chain(&self.far_end)
    }

    pub fn watch(&self) -> Result<()> {
        self.sockets().try_for_each(|socket| self.reactor.poller.watch(socket.as_fd(), self.token))
    }

    pub fn unwatch(&self) {
        for socket in self.sockets() {
            self.reactor.poller.unwatch(socket.as_fd());
        }
    }

    pub fn send(&mut self, frame: Frame, descriptor: Option<OwnedFd>) {
        self.unsent_bytes += frame.len() + descriptor.as_ref().map_or(0, |_| DESCRIPTOR_COST);
        self.unsent.push_back((frame, descriptor));
        if !self.waits_to_send {
            self.flush();
        }
    }

    /// Sends what the socket takes. If it has failed, reading from it says how.
    pub fn flush(&mut self) {
        while let Some((frame, descriptor)) = self.unsent.front_mut() {
            match self.socket.send_passing(&frame[self.sent..], descriptor.as_ref().map(AsFd::as_fd)) {
                Ok(count) => {
                    self.unsent_bytes -= count + descriptor.take().map_or(0, |_| DESCRIPTOR_COST);
                    self.sent += count;
                    if self.sent == frame.len() {
                        self.unsent.pop_front();
                        self.sent = 0;
                    }
                }
                Err(Errno::INTR) => {}
                // The descriptors that a user has in flight count against their limit, until peers have read them.
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) => break,
                Err(_) => {
                    self.has_failed = true;
                    self.finish_sending();
                }
            }
        }
        if self.waits_to_send == self.unsent.is_empty() {
            self.waits_to_send = !self.unsent.is_empty();
            let output = if self.waits_to_send { EventFlags::OUT } else { EventFlags::empty() };
            self.reactor.poller.rewatch(self.socket.as_fd(), self.token, EventFlags::IN | output);
        }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    pub fn finish_sending(&mut self) {
        self.unsent = VecDeque::new();
        (self.sent, self.unsent_bytes) = (0, 0);
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Forgets bytes that make no sense, on a socket that is read only to see it close.
    pub fn skip_input(&mut self) {
        self.input.clear();
        self.descriptors.clear();
    }

    /// Reads once, adds each whole message to `messages`, and says how many bytes came.
    pub fn receive(&mut self, messages: &mut Vec<Received>) -> io::Result<usize> {
        let mut buffer = [0; 16 << 10];
        let socket = self.far_end.as_ref().unwrap_or(&self.socket);
        let (received, descriptor) = match socket.receive_passed(&mut buffer) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(0),
            Ok((received, _)) if received.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            outcome => outcome?,
        };
        if descriptor.is_some() || received.flags.contains(ReturnFlags::CTRUNC) {
            self.descriptors.push_back(descriptor);
        }
        self.input.extend_from_slice(&buffer[..received.bytes]);
        let invalid = |reason| io::Error::new(io::ErrorKind::InvalidData, reason);
        let mut rest = &self.input[..];
        while let Some((header, tail)) = rest.split_first_chunk::<HEADER>() {
            let (len, has_descriptor) = message::parse_header(*header);
            if len > MAX_FRAME || self.descriptors.len() > MAX_UNCLAIMED_DESCRIPTORS {
                return Err(invalid("it sent a message over the limit of 4 MiB, or stray descriptors"));
            }
            let Some((body, after)) = tail.split_at_checked(len) else { break };
            let message = message::decode(body).ok_or_else(|| invalid("it sent a malformed message"))?;
            messages.push((message, if has_descriptor { self.descriptors.pop_front().flatten() } else { None }));
            rest = after;
        }
        match rest.len() {
            0 => self.input = Vec::new(),
            left => drop(self.input.drain(..self.input.len() - left)),
        }
        Ok(received.bytes)
    }
}

impl Drop for Strand {
    fn drop(&mut self) {
        if self.reactor.epoch.is_current() {
            self.unwatch();
        }
    }
}
