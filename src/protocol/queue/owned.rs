//! An operation that has outlived the step in which it was accepted.

use std::sync::Arc;

use crate::error::Error;
use crate::memory::{Kept, Lender};
use crate::protocol::order::Which;
use crate::registry::Atomic;
use crate::transport::{Action, Local, Operation, Path, Posted, Progress, Step, Target};

/// An operation that borrows nothing from a stack, so that any thread can take it further.
///
/// It keeps a segment's memory alive. A caller's own memory it has only for as long as that call lasts.
pub(super) struct OwnedOperation {
    kind: Kind,
    /// The device's key for a segment's memory.
    key: Option<u32>,
    target: Arc<Target>,
    offset: usize,
    pub path: Which,
    pub progress: Progress,
}

enum Kind {
    Write { from: Kept, notify: Option<u32> },
    Read { into: Kept },
    Atomic(Atomic),
}

impl OwnedOperation {
    pub fn new(operation: &Operation<'_>, path: Which, progress: Progress, lender: &Lender) -> Self {
        let keep = || operation.keep(lender).expect("an operation's memory is a segment's or borrowed");
        let kind = match operation.action {
            Action::Write { notify, .. } => Kind::Write { from: keep(), notify },
            Action::Read { .. } => Kind::Read { into: keep() },
            Action::Atomic(atomic) => Kind::Atomic(atomic),
        };
        let key = operation.local_key();
        let target = operation.target.share();
        Self { kind, key, target, offset: operation.offset, path, progress }
    }

    /// Whether its poster waits for its end, because it has the poster's own memory or gives a value.
    pub fn is_awaited(&self) -> bool {
        self.key.is_none()
    }

    pub fn resume(&mut self, path: &mut impl Path) -> Step<Posted> {
        let local = match (&self.kind, self.key) {
            (Kind::Write { from: Kept::Owned(extent), .. } | Kind::Read { into: Kept::Owned(extent) }, Some(key)) => {
                Local::Segment { extent, key }
            }
            _ => Local::Transient,
        };
        let mut post = |action: Action<'_>| {
            path.post(&Operation { action, local, target: &self.target, offset: self.offset }, &mut self.progress)
        };
        let step = match &self.kind {
            Kind::Write { from, notify } => from.read(|from| post(Action::Write { from, notify: *notify })),
            Kind::Read { into } => into.write(|into| post(Action::Read { into })),
            Kind::Atomic(atomic) => Some(post(Action::Atomic(*atomic))),
        };
        step.unwrap_or_else(|| Err(Error::Closed("an operation was given up by its caller".into()).into()))
    }
}
