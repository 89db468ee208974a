//! The end of a stream that does the commands. It checks each against the registry before it touches memory.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::frame::{Command, Reply};
use super::heartbeat::Timer;
use super::wire::{SMALL, Wire};
use crate::error::Result;
use crate::memory::{Kept, Span};
use crate::reactor::{Reactor, Stream};
use crate::registry::{Entry, Registry};
use crate::sys::{Socket, lock};
use crate::transport::Endpoint;

/// More turns than a socket's buffer can fill, so that a peer that keeps sending cannot delay a close.
const CLOSING_TURNS: usize = 64;

/// The far end of one stream. The session that serves it owns it, and the reactor runs it.
pub(crate) struct Responder(Arc<Shared>);

struct Shared(Mutex<Option<State>>);

struct State {
    wire: Wire,
    registry: Arc<Registry>,
    /// The last segment used. Kept within a turn, and between turns only for the write that is arriving.
    entry: Option<Arc<Entry>>,
    arriving: Option<Arriving>,
    /// How often the poster must hear from us, and how much had been received when it last did.
    interval: Duration,
    timer: Timer,
    acknowledged: u64,
}

#[derive(Clone, Copy)]
struct Arriving {
    offset: usize,
    left: usize,
    notify: Option<u32>,
}

impl Responder {
    pub fn new(socket: Socket, reactor: &Arc<Reactor>, registry: Arc<Registry>, interval: Duration) -> Result<Self> {
        let wire = Wire::new(socket, reactor.clone());
        let timer = Timer::default();
        let state = State { wire, registry, entry: None, arriving: None, interval, timer, acknowledged: 0 };
        let shared = Arc::new(Shared(Mutex::new(Some(state))));
        if let Some(state) = &*lock(&shared.0) {
            state.wire.register(Arc::<Shared>::downgrade(&shared))?;
        }
        Ok(Self(shared))
    }
}

impl Endpoint for Responder {
    fn send_credit(&mut self, _: u32, amount: u64) -> bool {
        self.0.with(|state| Ok(state.volunteer(Reply::Credit(amount)))).unwrap_or(true)
    }
}

impl Drop for Responder {
    /// Does what has already arrived. Afterwards nothing more from this stream lands.
    fn drop(&mut self) {
        for _ in 0..CLOSING_TURNS {
            if !self.0.serve() {
                break;
            }
        }
        *lock(&self.0.0) = None;
    }
}

impl Shared {
    fn with<R>(&self, body: impl FnOnce(&mut State) -> io::Result<R>) -> Option<R> {
        let mut guard = lock(&self.0);
        let outcome = body(guard.as_mut()?);
        if let Err(cause) = &outcome {
            if cause.kind() == io::ErrorKind::InvalidData {
                tracing::warn!(%cause, "dropped a peer's data connection");
            }
            *guard = None;
        }
        outcome.ok()
    }
}

impl Stream for Shared {
    fn serve(&self) -> bool {
        self.with(State::serve).unwrap_or(false)
    }

    fn tick(&self, elapsed: Duration, _: Duration) {
        self.with(|state| {
            let received = state.wire.received();
            if state.timer.is_due(elapsed, state.interval) && received > state.acknowledged {
                state.acknowledged = received;
                state.volunteer(Reply::Alive);
            }
            Ok(())
        });
    }
}

fn invalid(reason: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}

impl State {
    /// A later command may change what a read is still sending, so it waits for that read.
    fn is_backed_up(&self) -> bool {
        self.wire.has_pieces() || !self.wire.has_room()
    }

    /// Sends a reply that no command asked for, and says whether there was room.
    fn volunteer(&mut self, reply: Reply) -> bool {
        let has_room = self.wire.has_room();
        if has_room {
            self.wire.push(&reply.encode(), Span::EMPTY);
            // If the sender has gone, what it sent is still to be read, so a failure must not end the stream.
            let _ = self.wire.send();
            self.wire.watch(!self.is_backed_up());
        }
        has_room
    }

    fn serve(&mut self) -> io::Result<bool> {
        let mut moved = false;
        self.wire.start_turn();
        loop {
            if let (Some(arriving), Some(entry)) = (&mut self.arriving, &self.entry) {
                if arriving.left > 0 {
                    let rest = entry.writable().map_err(invalid)?.part(arriving.offset, arriving.left);
                    let count = self.wire.payload(rest)?;
                    arriving.offset += count;
                    arriving.left -= count;
                    moved |= count > 0;
                }
                if arriving.left > 0 {
                    break;
                }
                if let Some(counter) = arriving.notify {
                    entry.counters.add(counter, 1);
                }
                self.arriving = None;
            }
            if self.is_backed_up() {
                moved |= self.wire.send()?;
                if self.is_backed_up() {
                    self.entry = None;
                    self.wire.watch(false);
                    return Ok(moved);
                }
            }
            let Some(header) = self.wire.header()? else {
                self.entry = None;
                break;
            };
            moved = true;
            self.execute(Command::decode(header).ok_or_else(|| invalid("an unknown command"))?)?;
        }
        // A peer that has gone takes no replies, but its earlier writes are still to be done.
        moved |= self.wire.send().or_else(|cause| if moved { Ok(false) } else { Err(cause) })?;
        self.wire.watch(true);
        Ok(moved)
    }

    fn execute(&mut self, command: Command) -> io::Result<()> {
        match command {
            Command::Write { segment, offset, len, notify } => {
                let (entry, span) = reach(&mut self.entry, &self.registry, segment, offset, len)?;
                if len > 0 && entry.meta.read_only {
                    return Err(invalid(format!("a write to {:?}, which is read-only", entry.name)));
                }
                if let Some(counter) = notify {
                    entry.meta.check_counter(&entry.name, counter).map_err(invalid)?;
                }
                self.wire.expect(span.len());
                self.arriving = Some(Arriving { offset: offset as usize, left: span.len(), notify });
            }
            Command::Read { segment, offset, len } => {
                let (entry, span) = reach(&mut self.entry, &self.registry, segment, offset, len)?;
                let header = Reply::Data(len).encode();
                match (span.len() > SMALL).then(|| entry.extent.narrow(span)).flatten() {
                    Some(extent) => self.wire.push_large(&header, Kept::Owned(extent), span.len()),
                    None => self.wire.push(&header, span),
                }
            }
            Command::Atomic { segment, offset, atomic } => {
                let (entry, _) = reach(&mut self.entry, &self.registry, segment, offset, 8)?;
                if entry.meta.read_only {
                    return Err(invalid(format!("an atomic on {:?}, which is read-only", entry.name)));
                }
                let old = entry.apply(offset as usize, atomic).map_err(invalid)?;
                self.wire.push(&Reply::Value(old).encode(), Span::EMPTY);
            }
            Command::Flush => self.wire.push(&Reply::Value(0).encode(), Span::EMPTY),
            Command::Ping => {
                self.acknowledged = self.wire.received();
                self.wire.push(&Reply::Alive.encode(), Span::EMPTY);
            }
        }
        Ok(())
    }
}

#[inline]
fn reach<'a>(
    last: &'a mut Option<Arc<Entry>>,
    registry: &Registry,
    segment: u64,
    offset: u64,
    len: u64,
) -> io::Result<(&'a Entry, Span<'a>)> {
    if last.as_ref().is_none_or(|entry| entry.id != segment) {
        *last = registry.reach(segment);
    }
    let entry = last.as_deref().ok_or_else(|| invalid(format!("segment {segment} is not published")))?;
    let range = usize::try_from(offset).ok().zip(usize::try_from(len).ok());
    let span = range.and_then(|(offset, len)| entry.extent.span().get(offset, len));
    Ok((entry, span.ok_or_else(|| invalid(format!("{len} bytes at {offset} lie outside {:?}", entry.name)))?))
}
