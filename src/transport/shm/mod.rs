//! The shared-memory transport. An operation is a copy to or from our mapping of the peer's memory file, so it is
//! complete when it returns and makes no system call unless the peer sleeps.

use std::sync::Arc;

use super::{Action, Atomics, CompletionPoint, Fault, Operation, Step, Target, stream};
use crate::memory::Span;
use crate::registry::Table;

pub(crate) struct Poster {
    counters: Arc<Table>,
}

impl Poster {
    pub fn new(counters: Arc<Table>) -> Self {
        Self { counters }
    }

    /// Gives `None`, and does nothing, if the target is not mapped here.
    #[inline(always)]
    pub fn write(
        &self,
        from: Span<'_>,
        target: &Target,
        offset: usize,
        notify: Option<u32>,
    ) -> Option<CompletionPoint> {
        if from.len() > 0 {
            target.shared.as_ref()?.span_mut()?.get(offset, from.len())?.copy_from(from);
        }
        if let Some(counter) = notify {
            self.counters.add(target.first_counter.wrapping_add(counter), 1);
        }
        Some(CompletionPoint::Done)
    }

    /// Gives `None`, and does nothing, if that is not ours to do.
    #[inline(always)]
    pub fn apply(&self, action: Action<'_>, target: &Target, offset: usize) -> Option<CompletionPoint> {
        match action {
            Action::Write { from, notify } => self.write(from, target, offset, notify),
            Action::Read { into } if into.len() == 0 => Some(CompletionPoint::Done),
            Action::Read { into } => {
                into.copy_from(target.shared.as_ref()?.span().get(offset, into.len())?);
                Some(CompletionPoint::Done)
            }
            Action::Atomic(_) if target.atomics != Atomics::Cpu => None,
            Action::Atomic(atomic) => {
                Some(CompletionPoint::Value(atomic.apply(target.shared.as_ref()?.span_mut()?.word(offset)?)))
            }
        }
    }

    pub fn step(&self, operation: &mut Operation<'_>) -> Step<CompletionPoint> {
        operation.accepted = true;
        let mark = self.apply(operation.action, operation.target, operation.offset);
        mark.map(Some).ok_or_else(|| Fault::Broken(format!("it described {:?} wrongly", operation.target.name)))
    }

    /// A notification must not pass operations that the owner has yet to do for us, so it follows them.
    pub fn write_then_notify_on(
        &self,
        stream: &stream::Poster,
        operation: &mut Operation<'_>,
    ) -> Step<CompletionPoint> {
        let Action::Write { from, notify } = operation.action else { return self.step(operation) };
        if !stream.has_room()? {
            return Ok(None);
        }
        operation.action = Action::Write { from, notify: None };
        self.step(operation)?;
        stream.step(&mut Operation::new(Action::Write { from: Span::EMPTY, notify }, None, operation.target, 0))
    }
}
