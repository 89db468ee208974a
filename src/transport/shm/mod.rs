//! The shared-memory transport. An operation is a copy to or from our mapping of the peer's memory file, so it is
//! complete when it returns and makes no system call unless the peer sleeps.

use std::sync::Arc;

use super::{Action, Atomics, Fault, Mark, Request, Step, Target, tcp};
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
    pub fn write(&self, from: Span<'_>, target: &Target, offset: usize, notify: Option<u32>) -> Option<Mark> {
        if from.len() > 0 {
            target.shared.as_ref()?.span_mut()?.get(offset, from.len())?.copy_from(from);
        }
        if let Some(counter) = notify {
            self.counters.add(target.first_counter.wrapping_add(counter), 1);
        }
        Some(Mark::Done)
    }

    /// Gives `None`, and does nothing, if that is not ours to do.
    #[inline(always)]
    pub fn apply(&self, action: Action<'_>, target: &Target, offset: usize) -> Option<Mark> {
        match action {
            Action::Write { from, notify } => self.write(from, target, offset, notify),
            Action::Read { into } if into.len() == 0 => Some(Mark::Done),
            Action::Read { into } => {
                into.copy_from(target.shared.as_ref()?.span().get(offset, into.len())?);
                Some(Mark::Done)
            }
            Action::Atomic(_) if target.atomics != Atomics::Cpu => None,
            Action::Atomic(atomic) => {
                Some(Mark::Value(atomic.apply(target.shared.as_ref()?.span_mut()?.word(offset)?)))
            }
        }
    }

    pub fn step(&self, request: &mut Request<'_>) -> Step<Mark> {
        request.accepted = true;
        let mark = self.apply(request.action, request.target, request.offset);
        mark.map(Some).ok_or_else(|| Fault::Broken(format!("it described {:?} wrongly", request.target.name)))
    }

    /// A notification must not pass operations that the owner has yet to do for us, so it follows them.
    pub fn write_then_notify_on(&self, stream: &tcp::Poster, request: &mut Request<'_>) -> Step<Mark> {
        let Action::Write { from, notify } = request.action else { return self.step(request) };
        if !stream.has_room()? {
            return Ok(None);
        }
        request.action = Action::Write { from, notify: None };
        self.step(request)?;
        stream.step(&mut Request::new(Action::Write { from: Span::EMPTY, notify }, None, request.target, 0))
    }
}
