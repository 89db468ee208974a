//! The state of a stream's sending end: what waits to go, when it goes, and which replies are expected.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::conduit::SMALL;
use super::cursor::Cursor;
use super::frame::{COMMAND, Command, MAX_RUNS, Reply, encode_run};
use super::heartbeat::{Silence, Timer};
use super::watch::Outlook;
use super::wire::Wire;
use crate::memory::{Kept, Lender, Span};
use crate::registry::Entry;
use crate::transport::{Action, CompletionPoint, MAX_CREDIT, Operation, Posted, Progress, Runs, Tally, Target};

/// A post this soon after a send is part of a burst, and waits to go with later ones. No round trip is as short.
const BURST: Duration = Duration::from_micros(2);
/// A burst is sent by its poster whenever it has grown by this much.
const BATCH: u64 = 64 << 10;
const PROMPT_DRAINS: u32 = 2;
const MAX_UNANSWERED: usize = 1024;

/// A point with this bit is the number of a reply. Any other is a position in the output.
const REPLY_BIT: u64 = 1 << 63;
/// The point that only the end of a stream reaches.
const NEVER: CompletionPoint = CompletionPoint(u64::MAX);

/// How far a stream that was [cut short](State::cut) has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cut {
    No,
    Sending,
    /// The responder closes its end once it has done all that was sent.
    Sent,
}

enum Expected {
    Data { into: Kept, parts: Option<Cursor>, len: usize },
    Value,
    Flush,
}

/// A stream's sending end. Its poster and the reactor share it under a mutex. Replies come in the order of the
/// commands.
pub(super) struct State {
    pub wire: Wire,
    expected: VecDeque<Expected>,
    /// How much of the oldest read's data has arrived, once its header has.
    receiving: Option<usize>,
    answered: u64,
    last_value: u64,
    /// A write or a read has been posted since the last flush. An atomic is answered before its post ends.
    pub needs_flush: bool,
    lender: Lender,
    credit: Option<Arc<Entry>>,
    tally: Option<Arc<Tally>>,
    holding: bool,
    /// How often the reactor has been asked to drain this burst, and whether it will do so at its next tick.
    drains: u32,
    deferred: bool,
    last_send: Instant,
    queued_at_last_send: u64,
    cut: Cut,
    pub ping: Timer,
    pub silence: Silence,
}

impl State {
    pub fn new(wire: Wire, credit: Option<Arc<Entry>>, tally: Option<Arc<Tally>>) -> Self {
        Self {
            wire,
            expected: VecDeque::new(),
            receiving: None,
            answered: 0,
            last_value: 0,
            needs_flush: false,
            lender: Lender::default(),
            credit,
            tally,
            holding: false,
            drains: 0,
            deferred: false,
            last_send: Instant::now(),
            queued_at_last_send: 0,
            cut: Cut::No,
            ping: Timer::default(),
            silence: Silence::default(),
        }
    }

    /// A stream takes an operation whole or not at all, except a long list. An atomic needs more tries, for its value.
    pub fn post(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> io::Result<Option<Posted>> {
        if let Some(runs) = operation.runs {
            return self.post_list(operation, runs, progress);
        }
        if !progress.accepted {
            if !self.has_room()? {
                return Ok(None);
            }
            progress.accepted = true;
            match (self.enqueue(operation)?, operation.action) {
                (Posted::Until(reply), Action::Atomic(_)) => progress.awaits = Some(reply),
                (posted, _) => return Ok(Some(posted)),
            }
        }
        let reply = progress.awaits.expect("only an atomic is tried again");
        Ok(self.has_reached(reply)?.then_some(Posted::Value(self.last_value)))
    }

    fn enqueue(&mut self, operation: &Operation<'_>) -> io::Result<Posted> {
        let segment = operation.target.id;
        let offset = operation.offset as u64;
        let len = operation.action.len();
        let keep = |lender| operation.keep(lender).expect("a payload's memory can be kept");
        match operation.action {
            Action::Write { from, notify } if len <= SMALL => {
                self.write_small(from, operation.target, operation.offset, notify)?;
                Ok(Posted::Done)
            }
            Action::Write { notify, .. } => {
                let header = Command::Write { segment, offset, len: len as u64, notify }.encode();
                self.needs_flush = true;
                self.wire.push_large(&header, keep(&self.lender), None, len);
                self.send_large()
            }
            Action::Read { .. } if len == 0 => Ok(Posted::Done),
            Action::Read { .. } => {
                let into = keep(&self.lender);
                let is_awaited = matches!(into, Kept::Borrowed(_));
                self.needs_flush = true;
                let reply = self
                    .ask(Command::Read { segment, offset, len: len as u64 }, Expected::Data { into, parts: None, len });
                if is_awaited {
                    self.send_now()?
                } else {
                    self.send_soon()?
                }
                Ok(Posted::Until(reply))
            }
            Action::Atomic(atomic) => {
                let reply = self.ask(Command::Atomic { segment, offset, atomic }, Expected::Value);
                self.send_now()?;
                Ok(Posted::Until(reply))
            }
        }
    }

    fn send_large(&mut self) -> io::Result<Posted> {
        self.send_now()?;
        // What follows is probably its notification, which must not be taken for a burst and wait.
        self.last_send -= BURST;
        Ok(Posted::Until(CompletionPoint(self.wire.queued)))
    }

    fn post_list(
        &mut self,
        operation: &Operation<'_>,
        runs: &Arc<Runs>,
        progress: &mut Progress,
    ) -> io::Result<Option<Posted>> {
        while self.has_room()? {
            let range = progress.runs..runs.len().min(progress.runs + MAX_RUNS);
            progress.accepted = true;
            progress.runs = range.end;
            let posted = self.enqueue_runs(operation, runs, range)?;
            if progress.runs == runs.len() {
                return Ok(Some(posted));
            }
        }
        Ok(None)
    }

    /// Queues one command of a list. Its completion stands for those of the earlier ones too.
    fn enqueue_runs(&mut self, operation: &Operation<'_>, all: &Arc<Runs>, range: Range<usize>) -> io::Result<Posted> {
        let (segment, offset) = (operation.target.id, operation.offset as u64);
        let (runs, is_last) = (&all[range.clone()], range.end == all.len());
        let command = match operation.action {
            Action::Write { notify, .. } => {
                Command::WriteList { segment, offset, runs: runs.len() as u64, notify: notify.filter(|_| is_last) }
            }
            _ => Command::ReadList { segment, offset, runs: runs.len() as u64 },
        };
        self.needs_flush = true;
        self.wire.push(&command.encode(), Span::EMPTY);
        self.wire.push_headers(runs.iter().map(|run| encode_run(run.far, run.len)));
        let len = runs.iter().map(|run| run.len).sum();
        let kept =
            || (operation.keep(&self.lender).expect("a list's memory can be kept"), Some(Cursor::new(all, range)));
        match operation.action {
            Action::Write { from, .. } if all.bytes() <= SMALL => {
                for run in runs {
                    self.wire.push(&[], from.part(run.near, run.len));
                }
                self.send_soon().map(|()| Posted::Done)
            }
            Action::Write { .. } => {
                let (memory, parts) = kept();
                self.wire.push_large(&[], memory, parts, len);
                self.send_large()
            }
            _ => {
                let (into, parts) = kept();
                let reply = self.expect(Expected::Data { into, parts, len });
                self.send_soon().map(|()| Posted::Until(reply))
            }
        }
    }

    /// Copies a notice to the output, in which the caller has found room.
    pub fn write_notice(&mut self, data: &[u8]) -> io::Result<()> {
        self.needs_flush = true;
        self.wire.push(&Command::Notice { len: data.len() as u64 }.encode(), Span::new(data));
        self.send_soon()
    }

    /// Copies a write of at most [`SMALL`] bytes to the output, in which the caller has found room.
    #[inline]
    pub fn write_small(
        &mut self,
        from: Span<'_>,
        target: &Target,
        offset: usize,
        notify: Option<u32>,
    ) -> io::Result<()> {
        let command = Command::Write { segment: target.id, offset: offset as u64, len: from.len() as u64, notify };
        self.needs_flush = true;
        if self.wire.would_take(from.len()) {
            self.wire.push_through(&command.encode(), from)?;
            return self.send_what_is_held();
        }
        self.wire.push(&command.encode(), from);
        self.send_soon()
    }

    /// Queues a command that has a reply, and gives that reply's point.
    fn ask(&mut self, command: Command, expected: Expected) -> CompletionPoint {
        self.wire.push(&command.encode(), Span::EMPTY);
        self.expect(expected)
    }

    fn expect(&mut self, expected: Expected) -> CompletionPoint {
        self.expected.push_back(expected);
        CompletionPoint(REPLY_BIT | (self.answered + self.expected.len() as u64))
    }

    pub fn flush(&mut self) -> io::Result<Posted> {
        if self.cut != Cut::No {
            return Ok(Posted::Until(NEVER));
        }
        if !std::mem::take(&mut self.needs_flush) {
            return Ok(Posted::Done);
        }
        let reply = self.ask(Command::Flush, Expected::Flush);
        self.send_now()?;
        Ok(Posted::Until(reply))
    }

    /// See [`Path::cut`](crate::transport::Path::cut). A flush then ends when the responder has done all that was sent.
    pub fn cut(&mut self, unsent: Option<CompletionPoint>) -> io::Result<bool> {
        if let Some(CompletionPoint(position)) = unsent
            && position & REPLY_BIT == 0
        {
            if self.wire.sent >= position {
                return Ok(false);
            }
            self.wire.withdraw_last_piece();
        }
        self.cut = Cut::Sending;
        self.send_now()?;
        Ok(true)
    }

    pub fn hold(&mut self, holding: bool) -> io::Result<()> {
        self.holding = holding;
        if holding || self.wire.is_idle() { Ok(()) } else { self.send_soon() }
    }

    pub fn has_room(&mut self) -> io::Result<bool> {
        self.has_room_after(0, 0)
    }

    /// Whether there would still be room after a write of `len` bytes.
    pub fn has_room_after_write(&mut self, len: usize) -> io::Result<bool> {
        self.has_room_after(COMMAND + len.min(SMALL), 1)
    }

    fn has_room_after(&mut self, bytes: usize, pieces: usize) -> io::Result<bool> {
        let has_room = self.wire.has_room_after(bytes, pieces) && self.expected.len() < MAX_UNANSWERED;
        if !has_room {
            self.send_what_is_held()?;
        }
        Ok(has_room)
    }

    pub fn has_reached(&mut self, CompletionPoint(point): CompletionPoint) -> io::Result<bool> {
        self.send_what_is_held()?;
        let reached = if point & REPLY_BIT == 0 { self.wire.sent } else { REPLY_BIT | self.answered };
        Ok(reached >= point)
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
        let was_stalled = self.wire.is_watched_for_output();
        if self.wire.send()? && was_stalled {
            self.wire.wake_waiters();
        }
        self.wire.watch(true);
        if self.cut == Cut::Sending && self.wire.is_idle() {
            self.cut = Cut::Sent;
            self.wire.finish_sending()?;
        }
        self.last_send = Instant::now();
        self.queued_at_last_send = self.wire.queued;
        Ok(())
    }

    /// Whether the stream's end would now be the responder's answer to a cut. If not, the responder has died.
    #[cold]
    pub fn is_drained(&self) -> bool {
        let is_awaited = |expected: &Expected| matches!(expected, Expected::Data { into: Kept::Owned(..), .. });
        self.cut == Cut::Sent && !self.expected.iter().any(is_awaited)
    }

    /// Also sends what a batch holds back, which a ping would have to wait for.
    pub fn ping(&mut self) -> io::Result<()> {
        if self.cut == Cut::No && self.wire.is_idle() {
            self.wire.push(&Command::Ping.encode(), Span::EMPTY);
        }
        self.send_now()
    }

    pub fn serve(&mut self, is_signalled: bool) -> io::Result<bool> {
        self.wire.start_turn(is_signalled);
        let sent = self.wire.sent;
        if std::mem::take(&mut self.deferred) || self.wire.is_watched_for_output() {
            self.send_now()?;
        }
        let moved = self.take_replies()? || self.wire.sent > sent;
        self.wire.end_turn(match moved {
            false => Outlook::Quiet,
            true if self.wire.is_idle() && self.expected.is_empty() => Outlook::Delivered,
            true => Outlook::Busy,
        });
        Ok(moved)
    }

    fn take_replies(&mut self) -> io::Result<bool> {
        let mut moved = false;
        loop {
            if let (Some(done), Some(Expected::Data { into, parts, len })) =
                (&mut self.receiving, self.expected.front_mut())
            {
                let count = into.write(|span| match parts {
                    Some(parts) => self.wire.scattered_payload(span, parts),
                    None => self.wire.payload(span.after(*done)),
                });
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
                (Some(Reply::Credit(amount @ ..=MAX_CREDIT)), _, Some(credit)) => {
                    if let Some(tally) = &self.tally {
                        tally.add(amount);
                    }
                    credit.counters.add(0, amount);
                }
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
