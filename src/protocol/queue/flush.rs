//! Knowing that operations have completed, and that they are visible at the target.

use super::{Completion, QueueState};
use crate::protocol::order::Which;
use crate::transport::{Fault, Ordering, Path, Step};

/// A flush that has begun. A path's field is set once that path has said which point to wait for.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    covers: u64,
    /// The primary path's own count when it began.
    covers_on_primary: u64,
    primary: Option<Completion>,
    fallback: Option<Completion>,
}

impl<P: Path> QueueState<P> {
    /// The sequence number of all that has been posted.
    pub fn sequence(&self) -> u64 {
        self.posted_elsewhere + self.primary.as_ref().map_or(0, P::posted)
    }

    pub fn is_flushed(&self) -> bool {
        self.flushed == self.sequence()
    }

    /// Whether all that has been posted is visible at the target, with no need of a flush.
    pub fn has_landed(&self) -> bool {
        let is_immediate = self.capabilities().is_some_and(|primary| primary.ordering == Ordering::Immediate);
        self.is_flushed() || is_immediate && !self.fallback_is_busy() && self.current.is_none()
    }

    /// Finishes once `completion` has come.
    pub fn poll(&mut self, completion: Completion) -> Step<()> {
        match completion {
            Completion::Done | Completion::Value(_) => Ok(Some(())),
            Completion::Flushed(sequence) => self.flush_to(sequence),
            _ if self.is_flushed() => Ok(Some(())),
            Completion::OnPrimary(point) => self.path(Which::Primary)?.poll(point),
            Completion::OnFallback(point) => self.path(Which::Fallback)?.poll(point),
        }
    }

    /// Finishes when every operation that was accepted up to `sequence` is visible at the target, in all its parts.
    pub fn flush_to(&mut self, sequence: u64) -> Step<()> {
        while self.flushed < sequence {
            if self.stopped {
                return Err(self.why_closed());
            }
            // No flush begins in the middle of an operation. So one that covers the first part covers the last.
            if self.flush.is_none() {
                self.is_flush_wanted = true;
                if self.advance()?.is_none() {
                    return Ok(None);
                }
            }
            let Flush { covers, covers_on_primary, primary: Some(primary), mut fallback } = self.post_flush()? else {
                return Ok(None);
            };
            if self.poll(primary)?.is_none() {
                return Ok(None);
            }
            self.flushed_on_primary = covers_on_primary;
            if self.holds_notice_up_to(covers) {
                self.send_held_notices(covers)?;
                fallback = self.post_flush()?.fallback;
            }
            let Some(fallback) = fallback else { return Ok(None) };
            if self.poll(fallback)?.is_none() {
                return Ok(None);
            }
            self.flush = None;
            self.flushed = covers;
            self.update_fast_posts();
        }
        Ok(Some(()))
    }

    /// Follows a post. True means that something goes no further without calls on the queue, and that nobody is making
    /// them yet. The caller must then have [`flush_unattended`](Self::flush_unattended) repeated until it finishes.
    pub fn leave_unattended(&mut self) -> bool {
        let is_unfinished = self.is_stalled() || !self.held_notices.is_empty();
        is_unfinished && self.unattended_until.replace(self.sequence()).is_none()
    }

    pub fn flush_unattended(&mut self) -> Step<()> {
        let flushed = self.flush_to(self.unattended_until.unwrap_or(0))?;
        self.unattended_until.take_if(|_| flushed.is_some());
        Ok(flushed)
    }

    /// Begins a flush unless one is under way, and gives it to the paths that have not taken it yet.
    pub(super) fn post_flush(&mut self) -> Result<Flush, Fault> {
        self.is_flush_wanted = false;
        let fallback = if self.fallback_is_busy() { None } else { Some(Completion::Done) };
        let covers_on_primary = self.path(Which::Primary)?.posted();
        let new = Flush { covers: self.sequence(), covers_on_primary, primary: None, fallback };
        let mut flush = self.flush.unwrap_or(new);
        if flush.primary.is_none() {
            flush.primary = self.flush_path(Which::Primary)?;
        }
        if flush.fallback.is_none() && !self.holds_notice_up_to(flush.covers) {
            flush.fallback = self.flush_path(Which::Fallback)?;
        }
        self.flush = Some(flush);
        Ok(flush)
    }

    fn flush_path(&mut self, path: Which) -> Step<Completion> {
        Ok(self.path(path)?.flush()?.map(|posted| Completion::of(posted, path)))
    }
}
