//! One rail's path, and the pieces that are in flight on it.
//!
//! A piece is delivered once a flush of its path has covered it. A completion would not do: it does not prove that the
//! target sees the data, so a notification on another path could overtake that.

use std::collections::VecDeque;
use std::sync::Arc;

use super::log::{Far, Log, Piece, Work};
use super::pace::Pace;
use super::watch::Watch;
use crate::memory::{Extent, Span};
use crate::transport::{Action, CompletionPoint, Fault, Local, Operation, Posted, Progress, RailPath, Step, Tally};

/// What a path may have in flight when it is given another slice. The rest waits for whichever path is free first.
const WINDOW: usize = 4 << 20;
/// Each flush is a read over verbs, and mlx5 has this many in flight.
const MAX_FLUSHES: usize = 16;

/// A path that has been opened on a rail.
///
/// When it fails, its pieces stay here until both its ends have stopped.
pub(super) struct Flight<P> {
    /// The near end, or why it has failed.
    pub path: Result<P, String>,
    /// The near end after it has failed, until it is dropped.
    pub failed: Option<P>,
    /// The credit that the near end has received.
    pub tally: Arc<Tally>,
    pub pace: Pace,
    pub watch: Watch,
    /// In the order in which the path has taken them.
    pub pieces: VecDeque<Piece>,
    /// The bytes of those that are slices.
    pub slice_bytes: usize,
    /// How far the path has got with the last piece, if it has not taken all of it or not given its answer.
    posting: Option<Progress>,
    /// How many pieces it has delivered, and how many of those were signals.
    delivered: u64,
    pub delivered_signals: u64,
    /// How many pieces the last flush covers.
    flushed: u64,
    /// The path had no room for that flush.
    owes_flush: bool,
    /// The flushes that are under way, each with the number of pieces that it covers.
    flushes: VecDeque<(CompletionPoint, u64)>,
    /// The number of pieces that are known to be delivered, which the log may not have been told yet.
    confirmed: u64,
    /// The old value that its last atomic found.
    pub value: Option<u64>,
}

impl<P: RailPath> Flight<P> {
    pub fn new(path: P, tally: Arc<Tally>) -> Self {
        Self {
            path: Ok(path),
            failed: None,
            tally,
            pace: Pace::default(),
            watch: Watch::default(),
            pieces: VecDeque::new(),
            slice_bytes: 0,
            posting: None,
            delivered: 0,
            delivered_signals: 0,
            flushed: 0,
            owes_flush: false,
            flushes: VecDeque::new(),
            confirmed: 0,
            value: None,
        }
    }

    fn taken(&self) -> u64 {
        self.delivered + self.pieces.len() as u64
    }

    /// Whether it can be given a piece.
    pub fn is_ready(&self) -> bool {
        self.path.is_ok() && self.posting.is_none() && !self.owes_flush
    }

    pub fn has_room_for_slice(&self) -> bool {
        let most_flushes = if self.pace.is_known() { MAX_FLUSHES } else { 2 };
        self.is_ready() && self.slice_bytes < WINDOW && self.flushes.len() < most_flushes
    }

    /// Whether something has been sent to which an answer must come.
    pub fn awaits_answer(&self) -> bool {
        !self.is_ready() || !self.flushes.is_empty()
    }

    /// Whether it has a piece or a flush that goes no further without a call.
    pub fn is_stalled(&self) -> bool {
        self.path.is_ok() && !self.is_ready()
    }

    pub fn send(&mut self, piece: Piece, log: &Log) -> Result<(), Fault> {
        if piece.is_slice {
            self.slice_bytes += piece.len;
        }
        self.pieces.push_back(piece);
        self.posting = Some(Progress::default());
        self.resume(log)
    }

    /// Gives the path what it has had no room for.
    pub fn resume(&mut self, log: &Log) -> Result<(), Fault> {
        if let (Ok(path), Some(progress), Some(piece)) = (&mut self.path, &mut self.posting, self.pieces.back()) {
            let is_slice = piece.is_slice;
            let Some(posted) = post(path, &log.record(piece.record).work, piece, progress)? else { return Ok(()) };
            self.posting = None;
            if let Posted::Value(value) = posted {
                // Only a path with strict order does atomics, so the answer vouches for all before it.
                self.value = Some(value);
                self.flushed = self.taken();
                self.confirmed = self.taken();
            } else if is_slice {
                return self.flush();
            }
        }
        if self.owes_flush { self.flush() } else { Ok(()) }
    }

    /// Flushes if some piece of a record before `id` is covered by no flush yet.
    pub fn flush_before(&mut self, id: u64) -> Result<(), Fault> {
        let mut uncovered = self.pieces.range((self.flushed - self.delivered) as usize..);
        if self.is_ready() && uncovered.any(|piece| piece.record < id) { self.flush() } else { Ok(()) }
    }

    /// Makes a round trip, unless one is under way.
    pub fn ping(&mut self) -> Result<(), Fault> {
        let awaits_answer = self.awaits_answer();
        match &mut self.path {
            Ok(path) if !awaits_answer => path.ping(),
            _ => return Ok(()),
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.flushed = self.taken();
        let Ok(path) = &mut self.path else { return Ok(()) };
        let posted = path.flush()?;
        self.owes_flush = posted.is_none();
        match posted {
            Some(Posted::Until(point)) => self.flushes.push_back((point, self.flushed)),
            Some(_) => self.confirmed = self.flushed,
            None => {}
        }
        Ok(())
    }

    /// Looks for the ends of its flushes.
    pub fn poll(&mut self) -> Result<(), Fault> {
        let Ok(path) = &mut self.path else { return Ok(()) };
        while let Some(&(point, covers)) = self.flushes.front()
            && path.poll(point)?.is_some()
        {
            self.flushes.pop_front();
            self.confirmed = self.confirmed.max(covers);
        }
        Ok(())
    }

    /// Notes that the far end has applied `signals` in all, and so all pieces up to the last of those. False means
    /// that this count is impossible.
    pub fn confirm_signals(&mut self, signals: u64, log: &Log) -> bool {
        let Some(count) = signals.checked_sub(self.delivered_signals) else { return false };
        let Some(index) = count.checked_sub(1) else { return true };
        let is_signal = |(_, piece): &(u64, &Piece)| log.record(piece.record).work.is_signal();
        let last = (self.delivered + 1..).zip(&self.pieces).filter(is_signal).nth(index as usize);
        let Some((number, _)) = last else { return false };
        self.confirmed = self.confirmed.max(number);
        true
    }

    /// The next piece that is known to be delivered.
    pub fn take_delivered(&mut self, log: &Log) -> Option<Piece> {
        let piece = self.pieces.pop_front_if(|_| self.delivered < self.confirmed)?;
        self.delivered += 1;
        self.delivered_signals += u64::from(log.record(piece.record).work.is_signal());
        if piece.is_slice {
            self.slice_bytes -= piece.len;
        }
        Some(piece)
    }
}

/// One step of giving a piece to a path.
fn post(path: &mut impl RailPath, work: &Work, piece: &Piece, progress: &mut Progress) -> Step<Posted> {
    // The runs of a list count from the start of its memory at both ends.
    let range = |memory: &Extent| if piece.runs.is_some() { (0, memory.len()) } else { (piece.start, piece.len) };
    let (action, memory, Far { target, offset }, start) = match work {
        Work::Write { from: None, to, notify } => (Action::Write { from: Span::EMPTY, notify: *notify }, None, to, 0),
        Work::Write { from: Some(memory), to, notify } => {
            let (start, len) = range(memory);
            (Action::Write { from: memory.span().part(start, len), notify: *notify }, Some(memory), to, start)
        }
        Work::Read { from, into: memory } => {
            let (start, len) = range(memory);
            let into = memory.span_mut().expect("a read was given writable memory").part(start, len);
            (Action::Read { into }, Some(memory), from, start)
        }
        Work::Atomic(far, atomic) => (Action::Atomic(*atomic), None, far, 0),
        Work::Notice(_) if !path.has_room(0)? => return Ok(None),
        Work::Notice(data) => return path.post_notice(data).map(|()| Some(Posted::Done)),
    };
    let local = match memory.map(|extent| (extent, path.key(extent))) {
        Some((extent, Some(key))) => Local::Segment { extent, key },
        Some((extent, None)) => Local::Owned(extent),
        None => Local::Transient,
    };
    path.post(&Operation { action, local, target, offset: offset + start, runs: piece.runs.as_ref() }, progress)
}
