//! The posting end of one queue.

use std::sync::Arc;

use super::Stats;
use super::order::{self, Plan, Which};
use crate::error::Error;
use crate::memory::Span;
use crate::reactor::Token;
use crate::registry::{Entry, User};
use crate::transport::{
    Action, AnyPath, Capabilities, CompletionPoint, Fault, Local, Operation, Path, Posted, Progress, Step, Target,
};

/// No target belongs to this session.
const NO_SESSION: Token = Token::MAX;

/// When an operation's local memory is free again, and what it read has arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Completion {
    Done,
    /// It is done, and this is the old value that its atomic found.
    Value(u64),
    OnPrimary(CompletionPoint),
    OnFallback(CompletionPoint),
}

impl Completion {
    #[inline(always)]
    fn of(posted: Posted, path: Which) -> Self {
        match (posted, path) {
            (Posted::Done, _) => Self::Done,
            (Posted::Value(old), _) => Self::Value(old),
            (Posted::Until(point), Which::Primary) => Self::OnPrimary(point),
            (Posted::Until(point), Which::Fallback) => Self::OnFallback(point),
        }
    }
}

/// The session that a fast post compares its target's with. While that kind of post must take the slow way, it is
/// [`NO_SESSION`]. So checking the target checks the queue too, at no cost.
struct FastPosts {
    /// For a write with no notification.
    unordered: Token,
    /// For all else.
    ordered: Token,
}

/// A flush that has begun. A path's field is set once that path has said which point to wait for.
#[derive(Clone, Copy)]
struct Flush {
    covers: u64,
    primary: Option<Completion>,
    fallback: Option<Completion>,
}

/// One queue to one peer: its paths, the order between them, and how much of what it posted is known to have landed.
///
/// It sits behind a [`BiasedLock`](crate::sys::BiasedLock). The thread that posts owns that lock. The node's worker visits
/// it to drain or stop the queue without the poster's help, so every method may come between any two others. None blocks.
///
/// Its *sequence number* rises with everything that is posted. A flush proves that all up to some number is visible at
/// the target. One flush is under way at a time, and serves everyone who waits for a number that it covers.
///
/// It is open, then *sealed*, when it refuses new operations, and then *stopped*, when it touches no memory any more.
pub(crate) struct QueueState<P = AnyPath> {
    fast: FastPosts,
    pub stats: Stats,
    primary: Option<P>,
    fallback: Option<P>,
    /// Unnamed memory that operations in flight may use. Declared after the paths, so that it outlives them.
    kept: Vec<Arc<Entry>>,
    session: Token,
    /// The mark that the session leaves on the segments whose memory its queues use.
    user: User,
    /// The sequence number, less what the primary path counts.
    posted_elsewhere: u64,
    /// The sequence number of the last operation that the fallback path may still be carrying.
    last_on_fallback: u64,
    flushed: u64,
    flush: Option<Flush>,
    mid_operation: bool,
    holding: bool,
    /// Why it is sealed.
    refusal: Option<Box<Error>>,
    stopped: bool,
}

impl<P: Path> QueueState<P> {
    /// A queue with no path yet.
    pub fn new(session: Token, user: User) -> Self {
        Self {
            fast: FastPosts { unordered: session, ordered: session },
            stats: Stats::default(),
            primary: None,
            fallback: None,
            kept: Vec::new(),
            session,
            user,
            posted_elsewhere: 0,
            last_on_fallback: 0,
            flushed: 0,
            flush: None,
            mid_operation: false,
            holding: false,
            refusal: None,
            stopped: false,
        }
    }

    /// Adds the primary path, or after that the fallback one, unless the queue was stopped while it was being opened.
    pub fn attach(&mut self, mut path: P) {
        if self.stopped {
            return;
        }
        path.hold(self.holding);
        let place = if self.primary.is_none() { &mut self.primary } else { &mut self.fallback };
        *place = Some(path);
    }

    /// Keeps `entry` alive until the queue has stopped.
    pub fn keep(&mut self, entry: Arc<Entry>) {
        self.kept.push(entry);
    }

    /// Those of the primary path, until the queue has stopped.
    #[inline(always)]
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.primary.as_ref().map(P::capabilities)
    }

    /// Whether this operation needs a fallback path that has not been attached.
    pub fn lacks_path_for(&self, action: Action<'_>, target: &Target) -> bool {
        let needs_fallback = |primary| order::choose(primary, action, target) == Which::Fallback;
        self.refusal.is_none() && self.fallback.is_none() && self.capabilities().is_some_and(needs_fallback)
    }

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

    /// Takes `operation` as far as it goes without waiting. `entry` is the segment of its local memory.
    pub fn step(
        &mut self,
        operation: &Operation<'_>,
        entry: Option<&Entry>,
        progress: &mut Progress,
    ) -> Step<Completion> {
        let step = self.advance(operation, entry, progress);
        self.mid_operation = progress.accepted && matches!(step, Ok(None));
        step
    }

    fn advance(
        &mut self,
        operation: &Operation<'_>,
        entry: Option<&Entry>,
        progress: &mut Progress,
    ) -> Step<Completion> {
        let (action, target) = (operation.action, operation.target);
        let primary = self.capabilities().ok_or_else(|| self.why_closed())?;
        if progress.accepted {
            return self.post_on(order::choose(primary, action, target), operation, progress);
        }
        if self.refusal.is_some() {
            return Err(self.why_closed());
        }
        // Checked under the lock, so that a release either stops this operation or waits for it.
        if let Some(entry) = entry {
            entry.check_live()?;
        }
        if target.is_revoked() {
            return Err(Error::Released { name: target.name.to_string() }.into());
        }
        let step = match order::plan(primary, self.fallback_is_busy(), action, target) {
            Plan::Post(path) => self.post_on(path, operation, progress),
            Plan::FlushThenPost(path) => match self.flush_to(self.sequence())? {
                Some(()) => self.post_on(path, operation, progress),
                None => Ok(None),
            },
            Plan::NotifyOnFallback => self.write_and_notify_on_fallback(operation, progress),
        };
        if progress.accepted {
            self.stats.count(action.len());
        }
        step
    }

    /// Whether the poster has yet to collect the end of an operation that it began.
    pub fn is_mid_operation(&self) -> bool {
        self.mid_operation && !self.stopped
    }

    fn post_on(&mut self, path: Which, operation: &Operation<'_>, progress: &mut Progress) -> Step<Completion> {
        let was_accepted = progress.accepted;
        let step = self.path(path)?.post(operation, progress);
        if path == Which::Fallback && progress.accepted && !was_accepted {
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
        let notification = Operation { action, local: Local::Transient, target: operation.target, offset: 0 };
        self.post_on(Which::Fallback, &notification, &mut Progress::default())
    }

    /// Counts a channel's message that its sender has stored in a mapped ring by itself.
    #[inline(always)]
    pub fn note_store(&mut self, bytes: usize) {
        self.posted_elsewhere += 1;
        self.stats.count(bytes);
    }

    /// Whether a write of `len` bytes and a small one after it would both be accepted now.
    pub fn has_room(&mut self, len: usize) -> Result<bool, Fault> {
        // Once it has stopped, the post says why.
        self.primary.as_mut().map_or(Ok(true), |path| path.has_room(len))
    }

    /// While held, posts gather for one doorbell or one system call. Returns the earlier setting.
    #[inline]
    pub fn hold(&mut self, holding: bool) -> bool {
        if let Some(path) = &mut self.primary {
            path.hold(holding);
        }
        if let Some(path) = &mut self.fallback {
            path.hold(holding);
        }
        std::mem::replace(&mut self.holding, holding)
    }

    /// Finishes once `completion` has come.
    pub fn poll(&mut self, completion: Completion) -> Step<()> {
        match completion {
            Completion::Done | Completion::Value(_) => Ok(Some(())),
            _ if self.is_flushed() => Ok(Some(())),
            Completion::OnPrimary(point) => self.path(Which::Primary)?.poll(point),
            Completion::OnFallback(point) => self.path(Which::Fallback)?.poll(point),
        }
    }

    /// Has the next completion wake the reactor.
    pub fn arm(&mut self) {
        for path in self.paths() {
            path.arm();
        }
    }

    /// Fails if a path has.
    pub fn check_paths(&mut self) -> Step<()> {
        for path in self.paths() {
            path.check()?;
        }
        Ok(Some(()))
    }

    /// The sequence number of all that has been posted.
    pub fn sequence(&self) -> u64 {
        self.posted_elsewhere + self.primary.as_ref().map_or(0, P::posted)
    }

    pub fn is_flushed(&self) -> bool {
        self.flushed == self.sequence()
    }

    /// Finishes when all that was posted up to `sequence` is visible at the target.
    pub fn flush_to(&mut self, sequence: u64) -> Step<()> {
        while self.flushed < sequence {
            if self.stopped {
                return Err(self.why_closed());
            }
            // A flush that began now would miss the rest of that operation.
            if self.flush.is_none() && self.mid_operation {
                return Ok(None);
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
    fn post_flush(&mut self) -> Result<Flush, Fault> {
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

    /// Why it is sealed, if it is.
    #[inline]
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_deref()
    }

    #[inline]
    pub fn check_unsealed(&self) -> Result<(), Error> {
        match self.refusal() {
            Some(refusal) => Err(refusal.clone()),
            None => Ok(()),
        }
    }

    /// Refuses new operations, and lets those in flight finish.
    pub fn seal(&mut self, reason: Error) {
        self.refusal.get_or_insert_with(|| Box::new(reason));
        self.update_fast_posts();
    }

    /// Gives up the last operation, whose completion is `unsent` if it has one, and seals the queue. Earlier operations go
    /// on, and a flush says when they have landed. False means that it is a write that has left after all.
    pub fn abandon(&mut self, reason: Error, unsent: Option<Completion>) -> bool {
        self.mid_operation = false;
        let (own, other, point) = match unsent {
            Some(Completion::OnPrimary(point)) => (&mut self.primary, &mut self.fallback, Some(point)),
            Some(Completion::OnFallback(point)) => (&mut self.fallback, &mut self.primary, Some(point)),
            _ => (&mut self.primary, &mut self.fallback, None),
        };
        if own.as_mut().is_some_and(|path| !path.cut(point)) {
            return false;
        }
        if let Some(path) = other {
            path.cut(None);
        }
        self.seal(reason);
        self.hold(false);
        // The next flush must wait for the paths to drain, even if all before this operation has been flushed.
        self.posted_elsewhere += 1;
        if self.fallback.is_some() {
            self.mark_fallback_busy();
        }
        true
    }

    /// Ends both paths, after which neither touches any memory. Says whether they were running.
    pub fn stop(&mut self, reason: Error) -> bool {
        self.seal(reason);
        self.posted_elsewhere = self.sequence();
        self.primary = None;
        self.fallback = None;
        self.kept.clear();
        !std::mem::replace(&mut self.stopped, true)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    fn path(&mut self, which: Which) -> Result<&mut P, Fault> {
        let path = match which {
            Which::Primary => &mut self.primary,
            Which::Fallback => &mut self.fallback,
        };
        path.as_mut().ok_or_else(|| why_closed(self.refusal.as_deref()))
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut P> {
        self.primary.iter_mut().chain(&mut self.fallback)
    }

    fn fallback_is_busy(&self) -> bool {
        self.last_on_fallback > self.flushed
    }

    fn mark_fallback_busy(&mut self) {
        self.last_on_fallback = self.sequence();
        self.update_fast_posts();
    }

    fn update_fast_posts(&mut self) {
        let is_open = self.refusal.is_none();
        let session_if = |may_post| if may_post { self.session } else { NO_SESSION };
        self.fast =
            FastPosts { unordered: session_if(is_open), ordered: session_if(is_open && !self.fallback_is_busy()) };
    }

    fn why_closed(&self) -> Fault {
        why_closed(self.refusal())
    }
}

#[cold]
fn why_closed(refusal: Option<&Error>) -> Fault {
    refusal.cloned().unwrap_or_else(|| Error::Closed("the queue is closed".into())).into()
}
