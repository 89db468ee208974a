//! Having a wire served when it has something to do.
//!
//! A TCP socket says so itself. A pipe is either armed, and then its other end signals its socket, or it is polled. It
//! is polled while traffic is live, so that neither end makes a system call.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::conduit::Conduit;
use crate::error::Result;
use crate::reactor::{Reactor, Stream, Token, new_token};

/// For how long a pipe is polled after a turn that moved bytes, by what the [`Outlook`] was.
const WHILE_BUSY: Duration = Duration::from_micros(50);
const AFTER_DELIVERY: Duration = Duration::from_micros(4);
/// Threads that wait spin anyway, so their polls cost no core.
const UNDER_LEASE: Duration = Duration::from_millis(1);

/// What a turn has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outlook {
    Quiet,
    /// It has finished something that a thread of this process may be waiting for, and that thread may need the core.
    Delivered,
    /// More is likely to come in less time than it takes to sleep and be woken.
    Busy,
}

/// One wire's place in the reactor.
pub(super) struct Watch {
    pub reactor: Arc<Reactor>,
    token: Token,
    reading: bool,
    writing: bool,
    is_polled: bool,
    polls_until: Instant,
}

impl Watch {
    pub fn new(reactor: Arc<Reactor>) -> Self {
        Self {
            reactor,
            token: new_token(),
            reading: true,
            writing: false,
            is_polled: false,
            polls_until: Instant::now(),
        }
    }

    pub fn register(&mut self, conduit: &mut Conduit, stream: Weak<dyn Stream>) -> Result<()> {
        self.reactor.poller.add_stream(conduit.socket().as_fd(), self.token, stream)?;
        self.arm(conduit);
        Ok(())
    }

    pub fn unregister(&self, conduit: &Conduit) {
        // A forked child shares its parent's epoll set.
        if self.reactor.epoch.is_current() {
            self.reactor.poller.remove_stream(conduit.socket().as_fd(), self.token);
        }
    }

    pub fn is_for_output(&self) -> bool {
        self.writing
    }

    pub fn defer(&self) {
        self.reactor.poller.defer(self.token);
    }

    pub fn ask_for(&mut self, conduit: &mut Conduit, reading: bool, writing: bool) {
        if (reading, writing) == (self.reading, self.writing) {
            return;
        }
        (self.reading, self.writing) = (reading, writing);
        if let Conduit::Tcp(tcp) = conduit {
            let mut interest = EventFlags::empty();
            interest.set(EventFlags::IN, reading);
            interest.set(EventFlags::OUT, writing);
            self.reactor.poller.set_interest(tcp.socket.as_fd(), self.token, interest);
        } else if !self.is_polled {
            self.arm(conduit);
        }
    }

    pub fn end_turn(&mut self, conduit: &mut Conduit, outlook: Outlook) {
        if let Conduit::Tcp(_) = conduit {
            return;
        }
        let now = Instant::now();
        self.polls_until = match outlook {
            Outlook::Quiet if self.is_polled && now < self.polls_until => return,
            Outlook::Quiet => return self.arm(conduit),
            _ if self.reactor.is_leased() => now + UNDER_LEASE,
            Outlook::Delivered => now + AFTER_DELIVERY,
            Outlook::Busy => now + WHILE_BUSY,
        };
        self.poll(conduit);
    }

    /// A pipe that has something to do already is polled instead.
    pub fn arm(&mut self, conduit: &mut Conduit) {
        let Conduit::Pipe(pipe) = conduit else { return };
        if !pipe.arm(self.reading, self.writing) {
            pipe.disarm();
            self.poll(conduit);
        } else if std::mem::take(&mut self.is_polled) {
            self.reactor.poller.stop_polling(self.token);
        }
    }

    fn poll(&mut self, conduit: &Conduit) {
        let Conduit::Pipe(pipe) = conduit else { return };
        if !std::mem::replace(&mut self.is_polled, true) {
            pipe.disarm();
            self.reactor.poller.start_polling(self.token);
        }
    }
}
