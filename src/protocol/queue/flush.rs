//! Knowing that operations have completed, and that they are visible at the target.

use super::{Completion, QueueState};
use crate::protocol::order::Which;
use crate::transport::{Fault, Path, Step};

/// A flush that has begun. A path's field is set once that path has said which point to wait for.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    covers: u64,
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
            let Flush { covers, primary: Some(primary), fallback: Some(fallback) } = self.post_flush()? else {
                return Ok(None);
            };
            if self.poll(primary)?.is_none() || self.poll(fallback)?.is_none() {
                return Ok(None);
            }
            self.flush = None;
            self.flushed = covers;
            self.update_fast_posts();
        }
        Ok(Some(()))
    }

    /// Begins a flush unless one is under way, and gives it to the paths that have not taken it yet.
    pub(super) fn post_flush(&mut self) -> Result<Flush, Fault> {
        self.is_flush_wanted = false;
        let fallback = if self.fallback_is_busy() { None } else { Some(Completion::Done) };
        let mut flush = self.flush.unwrap_or(Flush { covers: self.sequence(), primary: None, fallback });
        for (path, completion) in [(Which::Primary, &mut flush.primary), (Which::Fallback, &mut flush.fallback)] {
            if completion.is_none() {
                *completion = self.path(path)?.flush()?.map(|posted| Completion::of(posted, path));
            }
        }
        self.flush = Some(flush);
        Ok(flush)
    }
}
