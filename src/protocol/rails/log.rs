//! The operations whose delivery is not known yet, and the order in which their pieces may leave.
//!
//! Small operations take one path, *home*, in the order of their posts. Large ones are cut into slices for any path.
//! A path keeps its own order, so a piece need only wait for the earlier ones that are *away* from home.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::memory::Extent;
use crate::registry::Atomic;
use crate::transport::{Runs, Target};

/// A slice of a list has no more runs than a stream sends in one command.
const MAX_RUNS: usize = 4096;

/// The remote memory of an operation.
pub(super) struct Far {
    pub target: Arc<Target>,
    pub offset: usize,
}

pub(super) enum Work {
    /// A notification alone has no memory.
    Write {
        from: Option<Extent>,
        to: Far,
        notify: Option<u32>,
    },
    Read {
        from: Far,
        into: Extent,
    },
    Atomic(Far, Atomic),
    Notice(Vec<u8>),
}

impl Work {
    /// Whether its target learns of it, and may then reuse all that came before it. A signal must take effect once.
    pub fn is_signal(&self) -> bool {
        matches!(self, Self::Write { notify: Some(_), .. } | Self::Atomic(..) | Self::Notice(_))
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self, Self::Atomic(..))
    }

    pub fn is_read(&self) -> bool {
        matches!(self, Self::Read { .. })
    }
}

/// What one path is given of a record: all of it, or a slice.
pub(super) struct Piece {
    pub record: u64,
    /// Its place in the record's memory at both ends, unless it has runs.
    pub start: usize,
    pub len: usize,
    pub runs: Option<Arc<Runs>>,
    pub is_slice: bool,
    is_away: bool,
}

/// An operation, or a part of one that was copied by itself. It keeps its memory alive.
pub(super) struct Record {
    pub work: Work,
    runs: Option<Arc<Runs>>,
    /// The size of its slices, if it is large. A signal never is.
    slice: Option<usize>,
    /// The bytes that have not been cut into pieces. There are none once the last piece has been, even an empty one.
    uncut: Option<usize>,
    /// Where the next piece starts: at which run, and how far into that or into the memory.
    next: (usize, usize),
    /// The pieces that a failed path did not deliver.
    returned: VecDeque<Piece>,
    flying: u32,
    away: u32,
}

impl Record {
    pub fn new(work: Work, len: usize, runs: Option<Arc<Runs>>, slice: Option<usize>) -> Self {
        debug_assert!(slice.is_none() || !work.is_signal());
        Self { work, runs, slice, uncut: Some(len), next: (0, 0), returned: VecDeque::new(), flying: 0, away: 0 }
    }

    fn has_unsent(&self) -> bool {
        self.uncut.is_some() || !self.returned.is_empty()
    }

    fn is_delivered(&self) -> bool {
        !self.has_unsent() && self.flying == 0
    }

    /// The most bytes that its next piece has.
    pub fn next_len(&self) -> usize {
        match self.returned.front() {
            Some(piece) => piece.len,
            None => self.uncut.unwrap_or(0).min(self.slice.unwrap_or(usize::MAX)),
        }
    }

    fn cut(&mut self, id: u64) -> Piece {
        let (mut len, start) = (self.next_len(), self.next.1);
        let runs = match (&self.runs, self.slice) {
            (Some(runs), Some(_)) => {
                let part = runs.part(&mut self.next, len, MAX_RUNS);
                len = part.bytes();
                Some(Arc::new(part))
            }
            (runs, _) => {
                self.next.1 += len;
                runs.clone()
            }
        };
        self.uncut = self.uncut.map(|uncut| uncut - len).filter(|&uncut| uncut > 0);
        Piece { record: id, start, len, runs, is_slice: self.slice.is_some(), is_away: false }
    }
}

/// The records of one queue, numbered from 0. Those before `delivered` are gone.
#[derive(Default)]
pub(super) struct Log {
    records: VecDeque<Record>,
    delivered: u64,
    /// Each cursor is a number before which all records pass one test. It moves only when it is asked for.
    small_sent: u64,
    large_sent: u64,
    /// Delivered, or on their way along home.
    at_home: u64,
    /// Delivered, or reads.
    written: u64,
}

impl Log {
    /// All records before this number are visible at the target, in all their pieces.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    pub fn end(&self) -> u64 {
        self.delivered + self.records.len() as u64
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn push(&mut self, record: Record) {
        self.records.push_back(record);
    }

    pub fn record(&self, id: u64) -> &Record {
        &self.records[(id - self.delivered) as usize]
    }

    fn record_mut(&mut self, id: u64) -> &mut Record {
        &mut self.records[(id - self.delivered) as usize]
    }

    /// The first record from `cursor` on that fails `test`, or else the end.
    fn pass(&self, cursor: u64, test: impl Fn(&Record) -> bool) -> u64 {
        let mut index = cursor.saturating_sub(self.delivered) as usize;
        while self.records.get(index).is_some_and(&test) {
            index += 1;
        }
        self.delivered + index as u64
    }

    /// The oldest small record that has something to send.
    pub fn next_small(&mut self) -> Option<u64> {
        self.small_sent = self.pass(self.small_sent, |record| record.slice.is_some() || !record.has_unsent());
        (self.small_sent < self.end()).then_some(self.small_sent)
    }

    pub fn next_large(&mut self) -> Option<u64> {
        self.large_sent = self.pass(self.large_sent, |record| record.slice.is_none() || !record.has_unsent());
        (self.large_sent < self.end()).then_some(self.large_sent)
    }

    /// Whether a piece of record `id` may take any path now. A read must see the earlier writes.
    pub fn may_go_anywhere(&mut self, id: u64) -> bool {
        let work = &self.record(id).work;
        if !work.is_read() {
            return !work.is_signal();
        }
        self.written = self.pass(self.written, |record| record.work.is_read() || record.is_delivered());
        self.written >= id
    }

    /// Whether record `id` may follow what is on its way along home.
    pub fn may_go_home(&mut self, id: u64) -> bool {
        if self.may_go_anywhere(id) {
            return true;
        }
        self.at_home = self.pass(self.at_home, |record| !record.has_unsent() && record.away == 0);
        self.at_home >= id
    }

    /// The next piece of record `id`, for home or for another path.
    pub fn take(&mut self, id: u64, is_for_home: bool) -> Piece {
        let record = self.record_mut(id);
        let mut piece = record.returned.pop_front().unwrap_or_else(|| record.cut(id));
        // A path may do a read and a signal after it, and then fail with the data on its way back. The target may have
        // reused that memory before the read is replayed. So a read is away until its data is here.
        piece.is_away = !is_for_home || record.work.is_read();
        record.flying += 1;
        record.away += u32::from(piece.is_away);
        piece
    }

    /// Notes that the path of this piece has ceased to be home.
    pub fn leave_home(&mut self, piece: &mut Piece) {
        if !std::mem::replace(&mut piece.is_away, true) {
            self.record_mut(piece.record).away += 1;
            self.at_home = self.at_home.min(piece.record);
        }
    }

    fn land(&mut self, piece: &Piece) -> &mut Record {
        let record = self.record_mut(piece.record);
        record.flying -= 1;
        record.away -= u32::from(piece.is_away);
        record
    }

    pub fn deliver(&mut self, piece: &Piece) {
        self.land(piece);
        while self.records.pop_front_if(|record| record.is_delivered()).is_some() {
            self.delivered += 1;
        }
    }

    /// Takes a piece back from a path that has stopped at both ends, to be sent again.
    pub fn give_back(&mut self, piece: Piece) {
        for cursor in [&mut self.small_sent, &mut self.large_sent, &mut self.at_home] {
            *cursor = piece.record.min(*cursor);
        }
        self.land(&piece).returned.push_back(piece);
    }
}
