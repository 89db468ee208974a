//! How an operation gets into a queue, and how one that did not go in one step is taken further.

use super::{Completion, Current, OwnedOperation, QueueState};
use crate::error::Error;
use crate::memory::Span;
use crate::protocol::order::{self, Plan, Which};
use crate::registry::Entry;
use crate::transport::{Action, Fault, Local, Operation, Path, Progress, Step, Target};

/// What has become of an operation that a queue has accepted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Accepted {
    /// Its poster may go on. If the completion is [`Completion::Flushed`], a part is left that only a later call on the
    /// queue will post.
    Posted(Completion),
    /// It uses its poster's own memory or gives its poster a value. The poster must [`finish`](QueueState::finish) or
    /// [`abandon`](QueueState::abandon) it before it returns.
    Awaited,
}

impl<P: Path> QueueState<P> {
    /// The fast post, for an operation that needs no waiting or set-up. After `None` nothing has happened.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Option<Completion> {
        if entry.is_some_and(|entry| !entry.admits(self.user)) {
            return None;
        }
        let is_admitted = match action {
            Action::Write { from, notify: None } => target.admits_write(self.fast.unordered, from.len()),
            Action::Write { from, .. } => target.admits_write(self.fast.ordered, from.len()),
            _ => {
                target.admits(self.fast.ordered)
                    && order::plan(self.capabilities()?, false, action, target) == Plan::Post(Which::Primary)
            }
        };
        if !is_admitted {
            return None;
        }
        let posted = self.primary.as_mut()?.try_post(action, entry, target, offset)?;
        self.stats.count(action.len());
        Some(Completion::of(posted, Which::Primary))
    }

    /// Accepts any operation for which there is room. After `None` it has had no effect. `entry` is the segment of its
    /// local memory.
    pub fn post(&mut self, operation: &Operation<'_>, entry: Option<&Entry>) -> Step<Accepted> {
        let (action, target) = (operation.action, operation.target);
        self.check_unsealed()?;
        // Checked under the lock, so that a release either stops this operation or waits for all of it.
        if let Some(entry) = entry {
            entry.check_live()?;
        }
        if target.is_revoked() {
            return Err(Error::Released { name: target.name.to_string() }.into());
        }
        if self.advance()?.is_none() {
            return Ok(None);
        }
        let primary = self.capabilities().ok_or_else(|| self.why_closed())?;
        let plan = order::plan(primary, self.fallback_is_busy(), action, target);
        if matches!(plan, Plan::FlushThenPost(_)) && self.flush_to(self.sequence())?.is_none() {
            return Ok(None);
        }
        let mut progress = Progress::default();
        let (path, step) = match plan {
            Plan::Post(path) | Plan::FlushThenPost(path) => (path, self.post_on(path, operation, &mut progress)),
            Plan::NotifyOnFallback => (Which::Fallback, self.write_and_notify_on_fallback(operation, &mut progress)),
        };
        if progress.accepted {
            self.stats.count(operation.len());
        }
        Ok(match step? {
            Some(completion) => Some(self.accept_whole(completion, operation)),
            None if progress.accepted => {
                Some(self.take_over(OwnedOperation::new(operation, path, progress, &self.lender)))
            }
            None => None,
        })
    }

    fn accept_whole(&mut self, completion: Completion, operation: &Operation<'_>) -> Accepted {
        let is_finished = matches!(completion, Completion::Done | Completion::Value(_));
        if is_finished || operation.local.is_kept() {
            return Accepted::Posted(completion);
        }
        self.current = Some(Current::Awaited(completion));
        Accepted::Awaited
    }

    fn take_over(&mut self, operation: OwnedOperation) -> Accepted {
        let is_awaited = operation.is_awaited;
        self.current = Some(Current::Posting(operation));
        self.update_fast_posts();
        if is_awaited { Accepted::Awaited } else { Accepted::Posted(Completion::Flushed(self.sequence())) }
    }

    fn post_on(&mut self, path: Which, operation: &Operation<'_>, progress: &mut Progress) -> Step<Completion> {
        let step = self.path(path)?.post(operation, progress);
        if path == Which::Fallback && progress.accepted {
            self.posted_elsewhere += 1;
            // An atomic is answered before the next post, so it leaves nothing behind.
            if !matches!(operation.action, Action::Atomic(_)) {
                self.mark_fallback_busy();
            }
        }
        Ok(step?.map(|posted| Completion::of(posted, path)))
    }

    /// The primary path's operations are immediate, so it takes the data in one step.
    fn write_and_notify_on_fallback(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> Step<Completion> {
        let Action::Write { from, notify } = operation.action else { unreachable!("only a write notifies") };
        if !self.path(Which::Fallback)?.has_room(0)? {
            return Ok(None);
        }
        let data = Operation { action: Action::Write { from, notify: None }, ..*operation };
        self.post_on(Which::Primary, &data, progress)?;
        let action = Action::Write { from: Span::EMPTY, notify };
        let notification =
            Operation { action, local: Local::Transient, target: operation.target, offset: 0, runs: None };
        self.post_on(Which::Fallback, &notification, &mut Progress::default())
    }

    /// Takes the queue's own operation further. It finishes when there is none that a path still has to take.
    pub(super) fn advance(&mut self) -> Step<()> {
        let Some(Current::Posting(operation)) = &mut self.current else { return Ok(Some(())) };
        let path = match operation.path {
            Which::Primary => &mut self.primary,
            Which::Fallback => &mut self.fallback,
        };
        let path = path.as_mut().expect("stopping a queue drops its operation");
        let Some(posted) = operation.resume(path)? else { return Ok(None) };
        let completion = Completion::of(posted, operation.path);
        self.current = operation.is_awaited.then_some(Current::Awaited(completion));
        self.update_fast_posts();
        // Before the next operation, or a poster that always has one under way would starve the flush.
        if self.is_flush_wanted {
            self.post_flush()?;
        }
        Ok(Some(()))
    }

    /// Gives the result of an operation that is [`Accepted::Awaited`], once it has one.
    pub fn finish(&mut self) -> Step<Completion> {
        if self.advance()?.is_none() {
            return Ok(None);
        }
        let Some(Current::Awaited(completion)) = self.current else { return Err(self.why_closed()) };
        if self.poll(completion)?.is_none() {
            return Ok(None);
        }
        self.current = None;
        Ok(Some(if let Completion::Value(_) = completion { completion } else { Completion::Done }))
    }

    /// Whether a part of the queue's own operation has found no room on its path.
    pub fn is_stalled(&self) -> bool {
        matches!(&self.current, Some(Current::Posting(operation)) if operation.progress.awaits.is_none())
    }

    /// Whether a write of `len` bytes and a small one after it would both be accepted now.
    pub fn has_room(&mut self, len: usize) -> Result<bool, Fault> {
        if self.advance()?.is_none() {
            return Ok(false);
        }
        // Once it has stopped, the post says why.
        self.primary.as_mut().map_or(Ok(true), |path| path.has_room(len))
    }

    /// Counts a channel's message that its sender has stored in a mapped ring by itself.
    #[inline(always)]
    pub fn note_store(&mut self, bytes: usize) {
        self.posted_elsewhere += 1;
        self.stats.count(bytes);
    }
}
