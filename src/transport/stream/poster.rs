//! The end of a stream that sends commands.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::frame::{COMMAND, Command, Reply};
use super::heartbeat::{Liveness, Outage, Silence, Timer};
use super::wire::{SMALL, Wire};
use crate::error::{Error, Result};
use crate::memory::{Held, Span};
use crate::reactor::{Reactor, Stream};
use crate::registry::Entry;
use crate::sys::{Socket, lock};
use crate::transport::{Action, CompletionPoint, Fault, MAX_CREDIT, Operation, Step, Target};

/// A post this soon after a send is part of a burst, and waits for company. No round trip is as short.
const BURST: Duration = Duration::from_micros(2);
/// A burst is sent by its poster whenever it has grown by this much.
const BATCH: u64 = 64 << 10;
const PROMPT_DRAINS: u32 = 2;
const MAX_UNANSWERED: usize = 1024;

pub(crate) struct Poster(Arc<Shared>);

struct Shared {
    state: Mutex<Result<State, End>>,
    reactor: Arc<Reactor>,
    liveness: Liveness,
}

/// Why a stream has no state any more.
enum End {
    /// It was cut short, and all that came before the cut has landed. Or its poster has been dropped.
    Drained,
    Broken(String),
}

/// How far a stream that was [cut short](Poster::cut) has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cut {
    No,
    Sending,
    /// The responder closes its end once it has done all that was sent.
    Sent,
}

enum Expected {
    Data { into: Held, len: usize },
    Value,
    Flush,
}

struct State {
    wire: Wire,
    expected: VecDeque<Expected>,
    /// How much of the oldest read's data has arrived, once its header has.
    receiving: Option<usize>,
    answered: u64,
    last_value: u64,
    /// The last flush, and the output position after it. With nothing posted since, it serves again.
    last_flush: Option<(CompletionPoint, u64)>,
    credit: Option<Arc<Entry>>,
    holding: bool,
    /// How often the reactor has been asked to drain this burst, and whether it will do so at its next tick.
    drains: u32,
    deferred: bool,
    last_send: Instant,
    queued_at_last_send: u64,
    cut: Cut,
    ping: Timer,
    silence: Silence,
}

impl Poster {
    /// `credit` is the entry whose counter takes a channel's credits.
    pub fn new(socket: Socket, reactor: &Arc<Reactor>, credit: Option<Arc<Entry>>, liveness: Liveness) -> Result<Self> {
        let state = State {
            wire: Wire::new(socket, reactor.clone()),
            expected: VecDeque::new(),
            receiving: None,
            answered: 0,
            last_value: 0,
            last_flush: None,
            credit,
            holding: false,
            drains: 0,
            deferred: false,
            last_send: Instant::now(),
            queued_at_last_send: 0,
            cut: Cut::No,
            ping: Timer::default(),
            silence: Silence::default(),
        };
        let shared = Arc::new(Shared { state: Mutex::new(Ok(state)), reactor: reactor.clone(), liveness });
        if let Ok(state) = &*lock(&shared.state) {
            state.wire.register(Arc::<Shared>::downgrade(&shared))?;
        }
        Ok(Self(shared))
    }

    pub fn step(&self, operation: &mut Operation<'_>) -> Step<CompletionPoint> {
        self.0.with(|state| state.step(operation))
    }

    /// Buffers or sends a small write if there is room. After false, [`step`](Self::step) does it or says why not.
    #[inline]
    pub fn write_small(&self, from: Span<'_>, target: &Target, offset: usize, notify: Option<u32>) -> bool {
        let write = |state: &mut State| match state.wire.has_room() {
            true => state.write_small(from, target, offset, notify).map(|()| true),
            false => Ok(false),
        };
        from.len() <= SMALL && self.0.with(write).unwrap_or(false)
    }

    pub fn has_room(&self) -> Result<bool, Fault> {
        self.0.with(State::has_room)
    }

    /// A channel's message is two writes, and the second must not have to wait either.
    pub fn has_room_for_message(&self, len: usize) -> Result<bool, Fault> {
        self.0.with(|state| {
            let has_room = state.wire.has_room_after(COMMAND + len.min(SMALL), 1);
            if has_room { Ok(true) } else { state.send_what_is_held().map(|()| false) }
        })
    }

    pub fn is_done(&self, mark: CompletionPoint) -> Step<()> {
        self.0.with(|state| Ok(state.is_done(mark)?.then_some(()))).or_else(|fault| self.0.if_drained(Some(()), fault))
    }

    /// Gives up the operation in hand, and sends nothing after it. What was posted earlier still lands, and a flush
    /// says when. `unsent` is that operation's mark. If it is a write that has left after all, nothing is cut.
    pub fn cut(&self, unsent: Option<CompletionPoint>) -> bool {
        let cut = self.0.with(|state| {
            match unsent {
                Some(CompletionPoint::Sent(position)) if state.wire.sent >= position => return Ok(false),
                Some(CompletionPoint::Sent(_)) => state.wire.withdraw_last_piece(),
                _ => {}
            }
            state.cut = Cut::Sending;
            state.send_now().map(|()| true)
        });
        cut.unwrap_or(true)
    }

    pub fn post_flush(&self) -> Result<CompletionPoint, Fault> {
        let mark = self.0.with(|state| match state.last_flush {
            _ if state.cut != Cut::No => Ok(CompletionPoint::Answered(u64::MAX)),
            Some((mark, position)) if position == state.wire.queued => Ok(mark),
            _ => {
                let mark = state.ask(Command::Flush, Expected::Flush);
                state.last_flush = Some((mark, state.wire.queued));
                state.send_now().map(|()| mark)
            }
        });
        mark.or_else(|fault| self.0.if_drained(CompletionPoint::Done, fault))
    }

    pub fn hold(&self, holding: bool) {
        // A failure is kept, and the next call reports it.
        let _ = self.0.with(|state| {
            state.holding = holding;
            if holding || state.wire.is_idle() { Ok(()) } else { state.send_soon() }
        });
    }
}

impl Drop for Poster {
    fn drop(&mut self) {
        // The reactor may hold this stream for a moment longer, but must not touch memory for it.
        *lock(&self.0.state) = Err(End::Drained);
    }
}

impl Shared {
    #[inline]
    fn with<R>(&self, body: impl FnOnce(&mut State) -> io::Result<R>) -> Result<R, Fault> {
        let mut guard = lock(&self.state);
        let state = guard.as_mut().map_err(|end| end.fault())?;
        let outcome = body(state);
        let is_drained = outcome.is_err() && state.is_drained();
        outcome.map_err(|cause| {
            let broken = |reason: String| {
                self.liveness.outage.get_or_init(|| Outage::Broken(reason.clone()));
                End::Broken(reason)
            };
            let end = match cause.kind() {
                io::ErrorKind::UnexpectedEof if is_drained => End::Drained,
                io::ErrorKind::UnexpectedEof => broken("its data connection closed".into()),
                _ => broken(format!("its data connection failed: {cause}")),
            };
            let fault = end.fault();
            *guard = Err(end);
            fault
        })
    }

    #[cold]
    fn if_drained<T>(&self, value: T, otherwise: Fault) -> Result<T, Fault> {
        if matches!(*lock(&self.state), Err(End::Drained)) { Ok(value) } else { Err(otherwise) }
    }
}

impl End {
    #[cold]
    fn fault(&self) -> Fault {
        match self {
            Self::Drained => Error::Closed("the queue is closed".into()).into(),
            Self::Broken(reason) => Fault::Broken(reason.clone()),
        }
    }
}

impl Stream for Shared {
    fn serve(&self) -> bool {
        let moved = self.with(State::serve).unwrap_or(true);
        self.reactor.completions.wake();
        moved
    }

    fn tick(&self, elapsed: Duration, period: Duration) {
        let Liveness { interval, limit, outage } = &self.liveness;
        let _ = self.with(|state| {
            if state.silence.after(elapsed, state.wire.received()) + period > *limit {
                outage.get_or_init(|| Outage::Silent);
            }
            if state.ping.is_due(elapsed, *interval) { state.ping() } else { Ok(()) }
        });
    }
}

impl State {
    fn step(&mut self, operation: &mut Operation<'_>) -> io::Result<Option<CompletionPoint>> {
        if operation.awaits.is_none() {
            let Some(mark) = self.post(operation)? else { return Ok(None) };
            operation.accepted = true;
            if mark == CompletionPoint::Done || operation.entry.is_some() {
                return Ok(Some(mark));
            }
            operation.awaits = Some(mark);
        }
        let result = if matches!(operation.action, Action::Atomic(_)) {
            CompletionPoint::Value(self.last_value)
        } else {
            CompletionPoint::Done
        };
        Ok(self.is_done(operation.awaits.unwrap_or(CompletionPoint::Done))?.then_some(result))
    }

    fn post(&mut self, operation: &Operation<'_>) -> io::Result<Option<CompletionPoint>> {
        if !self.has_room()? {
            return Ok(None);
        }
        let (segment, offset, len) = (operation.target.id, operation.offset as u64, operation.len());
        let held = |span: Span<'_>| {
            let owned = operation.entry.and_then(|entry| entry.extent.narrow(span)).map(Held::Owned);
            owned.or_else(|| operation.loan.cloned().map(Held::Lent)).expect("a slice comes with a loan")
        };
        let mark = match operation.action {
            Action::Write { from, notify } => {
                if len <= SMALL {
                    return self
                        .write_small(from, operation.target, operation.offset, notify)
                        .map(|()| Some(CompletionPoint::Done));
                }
                let header = Command::Write { segment, offset, len: len as u64, notify }.encode();
                self.wire.push_large(&header, held(from), len);
                self.send_now()?;
                // What follows is probably its notification, which must not be taken for a burst and wait.
                self.last_send -= BURST;
                return Ok(Some(CompletionPoint::Sent(self.wire.queued)));
            }
            Action::Read { .. } if len == 0 => return Ok(Some(CompletionPoint::Done)),
            Action::Read { into } => {
                let expected = Expected::Data { into: held(into.as_span()), len };
                let mark = self.ask(Command::Read { segment, offset, len: len as u64 }, expected);
                if operation.entry.is_some() {
                    return self.send_soon().map(|()| Some(mark));
                }
                mark
            }
            Action::Atomic(atomic) => self.ask(Command::Atomic { segment, offset, atomic }, Expected::Value),
        };
        self.send_now().map(|()| Some(mark))
    }

    #[inline]
    fn write_small(&mut self, from: Span<'_>, target: &Target, offset: usize, notify: Option<u32>) -> io::Result<()> {
        let command = Command::Write { segment: target.id, offset: offset as u64, len: from.len() as u64, notify };
        self.wire.push(&command.encode(), from);
        self.send_soon()
    }

    fn ask(&mut self, command: Command, expected: Expected) -> CompletionPoint {
        self.wire.push(&command.encode(), Span::EMPTY);
        self.expected.push_back(expected);
        CompletionPoint::Answered(self.answered + self.expected.len() as u64)
    }

    fn has_room(&mut self) -> io::Result<bool> {
        let has_room = self.wire.has_room() && self.expected.len() < MAX_UNANSWERED;
        if !has_room {
            self.send_what_is_held()?;
        }
        Ok(has_room)
    }

    fn is_done(&mut self, mark: CompletionPoint) -> io::Result<bool> {
        self.send_what_is_held()?;
        Ok(match mark {
            CompletionPoint::Sent(position) => self.wire.sent >= position,
            CompletionPoint::Answered(number) => self.answered >= number,
            _ => true,
        })
    }

    fn send_what_is_held(&mut self) -> io::Result<()> {
        if self.wire.is_idle() || self.wire.is_watched_for_output() { Ok(()) } else { self.send_now() }
    }

    #[inline]
    fn send_soon(&mut self) -> io::Result<()> {
        if self.wire.queued - self.queued_at_last_send >= BATCH {
            self.send_now()
        } else if self.holding || self.deferred || self.wire.is_watched_for_output() {
            Ok(())
        } else if self.last_send.elapsed() < BURST {
            // Each drain by another thread stalls the poster, so a burst that goes on is drained seldom.
            self.drains = self.drains.saturating_add(1);
            self.deferred = self.drains > PROMPT_DRAINS;
            if self.deferred {
                self.wire.defer()
            } else {
                self.wire.watch(true)
            }
            Ok(())
        } else {
            self.drains = 0;
            self.send_now()
        }
    }

    fn send_now(&mut self) -> io::Result<()> {
        self.wire.send()?;
        self.wire.watch(true);
        if self.cut == Cut::Sending && self.wire.is_idle() {
            self.cut = Cut::Sent;
            self.wire.finish_sending()?;
        }
        (self.last_send, self.queued_at_last_send) = (Instant::now(), self.wire.queued);
        Ok(())
    }

    /// Whether the stream's end would now be the responder's answer to a cut. If not, the responder has died.
    #[cold]
    fn is_drained(&self) -> bool {
        let is_awaited = |expected: &Expected| matches!(expected, Expected::Data { into: Held::Owned(..), .. });
        self.cut == Cut::Sent && !self.expected.iter().any(is_awaited)
    }

    /// Also sends what a batch holds back, which a ping would have to wait for.
    fn ping(&mut self) -> io::Result<()> {
        if self.cut == Cut::No && self.wire.is_idle() {
            let before = self.wire.queued;
            self.wire.push(&Command::Ping.encode(), Span::EMPTY);
            if let Some((_, position)) = self.last_flush.as_mut().filter(|(_, position)| *position == before) {
                *position = self.wire.queued;
            }
        }
        self.send_now()
    }

    fn serve(&mut self) -> io::Result<bool> {
        let sent = self.wire.sent;
        if std::mem::take(&mut self.deferred) || self.wire.is_watched_for_output() {
            self.send_now()?;
        }
        let mut moved = self.wire.sent > sent;
        self.wire.start_turn();
        loop {
            if let (Some(done), Some(Expected::Data { into, len })) = (&mut self.receiving, self.expected.front()) {
                let count = into.write(|span| self.wire.payload(span.after(*done)));
                // Only the last read can have been given up, so all before it have been done.
                let count = count.ok_or(io::ErrorKind::UnexpectedEof)??;
                *done += count;
                moved |= count > 0;
                if *done < *len {
                    return Ok(moved);
                }
                self.answer();
            }
            let Some(header) = self.wire.header()? else { return Ok(moved) };
            moved = true;
            match (Reply::decode(header), self.expected.front(), &self.credit) {
                (Some(Reply::Data(given)), Some(&Expected::Data { len, .. }), _) if given == len as u64 => {
                    self.wire.expect(len);
                    self.receiving = Some(0);
                }
                (Some(Reply::Value(value)), Some(Expected::Value), _) => {
                    self.last_value = value;
                    self.answer();
                }
                (Some(Reply::Value(_)), Some(Expected::Flush), _) => self.answer(),
                (Some(Reply::Alive), ..) => {}
                (Some(Reply::Credit(amount @ ..=MAX_CREDIT)), _, Some(credit)) => credit.counters.add(0, amount),
                _ => return Err(io::Error::other("it sent a reply that was not asked for")),
            }
        }
    }

    fn answer(&mut self) {
        self.expected.pop_front();
        self.receiving = None;
        self.answered += 1;
    }
}
