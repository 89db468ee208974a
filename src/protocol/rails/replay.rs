//! Moving the work of a failed path to the others, with nothing lost, repeated or landing late.
//!
//! 1. The sender drops its end of the path, and asks the receiver to stop the other.
//! 2. The receiver does, and only then says how many signals that end has applied.
//! 3. All up to the last of those is delivered, and must not be sent again: the receiver may have reused that memory.
//!    The rest is replayed. Until then no signal, read or flush passes it.

use std::time::Duration;

use super::{Host, Receipt, Striped};
use crate::transport::RailPath;

/// An idle path is tried this often for a while after the last post, since a channel's credit may be on its way.
const PING_SOON: Duration = Duration::from_millis(350);
const RECENT: Duration = Duration::from_secs(10);
/// After that it is tried less often.
const PING_LATE: Duration = Duration::from_secs(3);

/// A path that has stopped at both ends.
pub(crate) struct Stopped {
    pub reason: String,
    /// The credit that was lost with it.
    pub credit: u64,
}

impl<P: RailPath, H: Host> Striped<P, H> {
    /// Gives up the path on `rail`, if it has one that has not failed already.
    pub fn fail_path(&mut self, rail: usize, reason: &str) {
        if let Some(flight) = self.rails[rail].flight.as_mut().filter(|flight| flight.path.is_ok()) {
            flight.failed = std::mem::replace(&mut flight.path, Err(reason.into())).ok();
            self.host.stop_path(rail);
            self.choose_home();
        }
    }

    /// Drops the near end of the failed path on `rail`. That can take a device some milliseconds.
    pub fn stop_near_end(&mut self, rail: usize) {
        if let Some(flight) = &mut self.rails[rail].flight {
            flight.failed = None;
        }
    }

    /// Why a path has failed whose far end has not been stopped yet, if there is one.
    pub fn unstopped(&self) -> Option<&str> {
        self.rails.iter().find_map(|rail| rail.flight.as_ref()?.path.as_ref().err()).map(String::as_str)
    }

    /// Takes the receiver's answer after [`Host::stop_path`]. An error means that the whole queue has failed.
    pub fn on_receipt(&mut self, rail: usize, receipt: Receipt) -> Result<Stopped, String> {
        self.settle(rail, receipt).inspect_err(|reason| self.failure = Some(reason.clone()))
    }

    fn settle(&mut self, rail: usize, receipt: Receipt) -> Result<Stopped, String> {
        if let Some(refusal) = receipt.refusal {
            return Err(format!("it refused an operation: {refusal}"));
        }
        let impossible = || "its count of what a failed path delivered is impossible".to_owned();
        let flight = self.rails.get_mut(rail).and_then(|rail| rail.flight.as_mut()).ok_or_else(impossible)?;
        let (Err(reason), None) = (&flight.path, &flight.failed) else { return Err(impossible()) };
        let credit = receipt.credit.checked_sub(flight.tally.applied()).ok_or_else(impossible)?;
        let stopped = Stopped { reason: reason.clone(), credit };
        if !flight.confirm_signals(receipt.signals, &self.log) {
            return Err(impossible());
        }
        // One atomic is under way at a time, and it is the last piece of its path.
        if flight.pieces.back().is_some_and(|piece| self.log.record(piece.record).work.is_atomic()) {
            flight.value = Some(receipt.last_value);
        }
        self.take_delivered(rail);
        for piece in self.rails[rail].flight.take().into_iter().flat_map(|flight| flight.pieces) {
            self.log.give_back(piece);
        }
        Ok(stopped)
    }

    /// Keeps time, and so finds the paths that have failed while nobody waits. It returns for how long something has
    /// been on its way with no sign of progress.
    pub fn tick(&mut self, elapsed: Duration) -> Duration {
        let end = self.log.end();
        let has_posted = std::mem::replace(&mut self.ticked, end) != end;
        self.idle = if has_posted { Duration::ZERO } else { self.idle.saturating_add(elapsed) };
        self.since_ping += elapsed;
        let pings = self.since_ping >= if self.idle < RECENT { PING_SOON } else { PING_LATE };
        if pings {
            self.since_ping = Duration::ZERO;
        }
        self.stalled += elapsed;
        self.want(end);
        self.advance();
        for rail in 0..self.rails.len() {
            if pings {
                self.on_flight(rail, |flight, _| flight.ping());
            }
            self.watch(rail, elapsed);
        }
        self.forgive_unused_paths();
        if self.log.len() == 0 {
            self.stalled = Duration::ZERO;
        }
        self.stalled
    }

    fn watch(&mut self, rail: usize, elapsed: Duration) {
        self.on_flight(rail, |flight, _| flight.path.as_mut().map_or(Ok(()), P::check));
        let Some(flight) = &mut self.rails[rail].flight else { return };
        let Ok(path) = &mut flight.path else { return };
        let (heard, has_own_timer) = (path.heard(), path.has_own_timer());
        // Part of a piece is progress. A queue pair's completion may be only that of its own check.
        if !has_own_timer && !flight.pieces.is_empty() && flight.watch.is_news(heard) {
            self.stalled = Duration::ZERO;
        }
        if flight.watch.tick(elapsed, flight.awaits_answer(), heard, has_own_timer, &self.host) {
            self.fail_path(rail, "it has fallen silent");
        }
    }

    fn forgive_unused_paths(&mut self) {
        let flights = self.rails.iter_mut().filter_map(|rail| rail.flight.as_mut());
        for flight in flights.filter(|flight| flight.slice_bytes == 0) {
            flight.pace.forgive(self.sliced);
        }
    }
}
