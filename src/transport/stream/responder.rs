//! The end of a stream that does the commands. It checks each against the registry before it touches memory.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::conduit::{Conduit, SMALL};
use super::cursor::Cursor;
use super::frame::{Command, MAX_RUNS, Reply, decode_run};
use super::heartbeat::Timer;
use super::watch::Outlook;
use super::wire::Wire;
use crate::error::Result;
use crate::memory::{Kept, Span, SpanMut};
use crate::reactor::{Reactor, Stream};
use crate::registry::{Entry, Registry};
use crate::sys::lock;
use crate::transport::{Endpoint, EndpointSettings, MAX_NOTICE, Purpose, Runs, Tally};

/// More turns than a conduit can fill, so that a peer that keeps sending cannot delay a close.
const CLOSING_TURNS: usize = 64;

/// The far end of one stream. The session that serves it owns it, and the reactor runs it.
pub(crate) struct Responder(Arc<Shared>);

struct Shared(Mutex<Option<State>>);

struct State {
    wire: Wire,
    registry: Arc<Registry>,
    purpose: Purpose,
    tally: Option<Arc<Tally>>,
    /// The last segment used. Kept within a turn, and between turns only for the command that is arriving.
    entry: Option<Arc<Entry>>,
    arriving: Option<Arriving>,
    /// What this turn has done: whether its last command had an answer, and whether it has notified this process.
    has_answered: bool,
    has_notified: bool,
    /// The table of the last list, as offsets into its segment.
    runs: Arc<Runs>,
    /// How often the poster must hear from us, and how much had been received when it last did.
    interval: Duration,
    timer: Timer,
    acknowledged: u64,
}

/// What follows the last command, and has not all come yet.
enum Arriving {
    Payload { offset: usize, left: usize, notify: Option<u32> },
    Table { offset: u64, left: u64, list: List },
    Scattered { parts: Cursor, notify: Option<u32> },
    Notice { data: Vec<u8>, filled: usize },
}

#[derive(Clone, Copy)]
enum List {
    Write { notify: Option<u32> },
    Read,
}

impl Responder {
    pub fn new(
        conduit: Conduit,
        reactor: &Arc<Reactor>,
        registry: Arc<Registry>,
        settings: EndpointSettings,
    ) -> Result<Self> {
        let EndpointSettings { purpose, interval, tally } = settings;
        let wire = Wire::new(conduit, reactor.clone());
        let timer = Timer::default();
        let state = State {
            wire,
            registry,
            purpose,
            tally,
            entry: None,
            arriving: None,
            has_answered: false,
            has_notified: false,
            runs: Arc::default(),
            interval,
            timer,
            acknowledged: 0,
        };
        let shared = Arc::new(Shared(Mutex::new(Some(state))));
        if let Some(state) = &mut *lock(&shared.0) {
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
            if !self.0.serve(true) {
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
                if let Some(tally) = guard.as_ref().and_then(|state| state.tally.as_ref()) {
                    tally.refusal.get_or_init(|| cause.to_string());
                }
                tracing::warn!(%cause, "dropped a peer's data connection");
            }
            *guard = None;
        }
        outcome.ok()
    }
}

impl Stream for Shared {
    fn serve(&self, is_signalled: bool) -> bool {
        self.with(|state| state.serve(is_signalled)).unwrap_or(false)
    }

    fn arm(&self) {
        if let Some(state) = &mut *lock(&self.0) {
            state.wire.arm();
        }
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

    fn serve(&mut self, is_signalled: bool) -> io::Result<bool> {
        self.wire.start_turn(is_signalled);
        (self.has_answered, self.has_notified) = (false, false);
        let moved = match self.take_commands() {
            // A poster that has cut its stream short still waits for the answers to its earlier reads.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof && !self.wire.is_idle() => {
                let moved = self.wire.send()?;
                self.wire.watch(self.wire.is_idle());
                moved
            }
            outcome => outcome?,
        };
        let awaits_more = self.arriving.is_some() || !self.wire.is_idle() || self.has_answered && !self.has_notified;
        self.wire.end_turn(match moved {
            false => Outlook::Quiet,
            true if awaits_more => Outlook::Busy,
            true => Outlook::Delivered,
        });
        Ok(moved)
    }

    fn take_commands(&mut self) -> io::Result<bool> {
        let mut moved = false;
        loop {
            if !self.take_in(&mut moved)? {
                break;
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

    /// Receives what follows the last command, and says whether that command is done.
    #[inline]
    fn take_in(&mut self, moved: &mut bool) -> io::Result<bool> {
        let Self { wire, entry, arriving: Some(arriving), .. } = self else { return Ok(true) };
        let entry = || entry.as_deref().expect("the command has reached its segment");
        let (count, is_whole, notify) = match arriving {
            Arriving::Payload { left: 0, notify, .. } => (0, true, *notify),
            Arriving::Payload { offset, left, notify } => {
                let count = wire.payload(entry().writable().map_err(invalid)?.part(*offset, *left))?;
                *offset += count;
                *left -= count;
                (count, *left == 0, *notify)
            }
            Arriving::Scattered { parts, notify } => {
                let count = wire.scattered_payload(entry().writable().map_err(invalid)?, parts)?;
                (count, parts.is_at_end(), *notify)
            }
            Arriving::Notice { data, filled } => {
                let count = wire.payload(SpanMut::new(&mut data[*filled..]))?;
                *filled += count;
                (count, *filled == data.len(), None)
            }
            Arriving::Table { .. } => return Ok(self.take_table(moved)? && self.take_in(moved)?),
        };
        *moved |= count > 0;
        if !is_whole {
            return Ok(false);
        }
        if notify.is_some() || matches!(arriving, Arriving::Notice { .. }) {
            self.has_notified = true;
            // Before the target can see it, so that the credit for a message finds the path that it came on.
            if let Some(tally) = &self.tally {
                tally.add(1);
            }
        }
        if let Some(counter) = notify {
            entry().counters.add(counter, 1);
        }
        if let (Some(Arriving::Notice { data, .. }), Purpose::Queue(notices)) = (self.arriving.take(), &self.purpose)
            && !notices.deliver(data)
        {
            return Err(invalid("more notices than it had credit for"));
        }
        Ok(true)
    }

    /// Receives a list's table, and starts the list once every run is known to lie inside the segment.
    #[inline(never)]
    fn take_table(&mut self, moved: &mut bool) -> io::Result<bool> {
        let (Some(Arriving::Table { offset, left, list }), Some(entry)) = (&mut self.arriving, &self.entry) else {
            unreachable!("a table is arriving");
        };
        let runs = Arc::get_mut(&mut self.runs).expect("the command made it ours alone");
        while *left > 0 {
            let table = self.wire.headers(*left as usize)?;
            if table.is_empty() {
                return Ok(false);
            }
            for &run in table {
                let [start, len] = decode_run(run);
                let start = start.saturating_add(*offset);
                runs.push(start as usize, runs.bytes(), inside(entry, start, len)?.len());
            }
            *left -= table.len() as u64;
            *moved = true;
        }
        let (len, parts) = (runs.bytes(), Cursor::new(&self.runs, 0..self.runs.len()));
        self.arriving = match *list {
            List::Write { notify } => {
                self.wire.expect(len);
                Some(Arriving::Scattered { parts, notify })
            }
            List::Read if len <= SMALL => {
                self.wire.push(&Reply::Data(len as u64).encode(), Span::EMPTY);
                for (offset, len) in parts.pieces(len) {
                    self.wire.push(&[], entry.extent.span().part(offset, len));
                }
                None
            }
            List::Read => {
                let header = Reply::Data(len as u64).encode();
                self.wire.push_large(&header, Kept::Owned(entry.extent.clone()), Some(parts), len);
                None
            }
        };
        Ok(true)
    }

    fn expect_table(&mut self, segment: u64, offset: u64, runs: u64, list: List) -> io::Result<()> {
        let (entry, _) = reach(&mut self.entry, &self.registry, segment, offset, 0)?;
        if let List::Write { notify } = list {
            check_write(entry, true, notify)?;
        }
        if runs > MAX_RUNS as u64 {
            return Err(invalid(format!("a list of {runs} runs")));
        }
        match Arc::get_mut(&mut self.runs) {
            Some(runs) => runs.clear(),
            None => self.runs = Arc::default(),
        }
        self.wire.expect(0);
        self.arriving = Some(Arriving::Table { offset, left: runs, list });
        Ok(())
    }

    fn execute(&mut self, command: Command) -> io::Result<()> {
        self.has_answered = matches!(
            command,
            Command::Read { .. } | Command::ReadList { .. } | Command::Atomic { .. } | Command::Flush
        );
        match command {
            Command::Write { segment, offset, len, notify } => {
                let (entry, span) = reach(&mut self.entry, &self.registry, segment, offset, len)?;
                check_write(entry, len > 0, notify)?;
                self.wire.expect(span.len());
                self.arriving = Some(Arriving::Payload { offset: offset as usize, left: span.len(), notify });
            }
            Command::Read { segment, offset, len } => {
                let (entry, span) = reach(&mut self.entry, &self.registry, segment, offset, len)?;
                let header = Reply::Data(len).encode();
                match (span.len() > SMALL).then(|| entry.extent.narrow(span)).flatten() {
                    Some(extent) => self.wire.push_large(&header, Kept::Owned(extent), None, span.len()),
                    None => self.wire.push(&header, span),
                }
            }
            Command::WriteList { segment, offset, runs, notify } => {
                self.expect_table(segment, offset, runs, List::Write { notify })?;
            }
            Command::ReadList { segment, offset, runs } => self.expect_table(segment, offset, runs, List::Read)?,
            Command::Notice { len } => {
                if len > MAX_NOTICE as u64 || matches!(self.purpose, Purpose::Channel) {
                    return Err(invalid(format!("a notice of {len} bytes")));
                }
                self.wire.expect(len as usize);
                self.arriving = Some(Arriving::Notice { data: vec![0; len as usize], filled: 0 });
            }
            Command::Atomic { segment, offset, atomic } => {
                let (entry, _) = reach(&mut self.entry, &self.registry, segment, offset, 8)?;
                if entry.meta.read_only {
                    return Err(invalid(format!("an atomic on {:?}, which is read-only", entry.name)));
                }
                let old = entry.apply(offset as usize, atomic).map_err(invalid)?;
                if let Some(tally) = &self.tally {
                    tally.last_value.store(old, Relaxed);
                    tally.add(1);
                }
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
    Ok((entry, inside(entry, offset, len)?))
}

#[inline]
fn inside(entry: &Entry, offset: u64, len: u64) -> io::Result<Span<'_>> {
    if len > 0 && entry.extent.gpu().is_some() {
        return Err(invalid(format!("{:?} is GPU memory, which a stream does not reach", entry.name)));
    }
    let range = usize::try_from(offset).ok().zip(usize::try_from(len).ok());
    let span = range.and_then(|(offset, len)| entry.extent.span().get(offset, len));
    span.ok_or_else(|| invalid(format!("{len} bytes at {offset} lie outside {:?}", entry.name)))
}

#[inline]
fn check_write(entry: &Entry, has_bytes: bool, notify: Option<u32>) -> io::Result<()> {
    if has_bytes && entry.meta.read_only {
        return Err(invalid(format!("a write to {:?}, which is read-only", entry.name)));
    }
    notify.map_or(Ok(()), |counter| entry.meta.check_counter(&entry.name, counter).map_err(invalid))
}
