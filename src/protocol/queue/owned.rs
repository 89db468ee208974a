//! An operation that has outlived the step in which it was accepted.

use std::sync::Arc;

use crate::error::Error;
use crate::memory::{Extent, Kept, Lender, Span};
use crate::protocol::order::Which;
use crate::registry::Atomic;
use crate::transport::{Action, Local, Operation, Path, Posted, Progress, Runs, Step, Target};

/// An operation that borrows nothing from a stack, so that any thread can take it further.
///
/// It keeps a segment's memory alive. A caller's own memory it has only for as long as that call lasts.
pub(super) struct OwnedOperation {
    kind: Kind,
    /// The device's key for a segment's memory.
    key: Option<u32>,
    target: Arc<Target>,
    offset: usize,
    runs: Option<Arc<Runs>>,
    /// Its poster waits for its end, because it has the poster's own memory or gives the poster a value.
    pub is_awaited: bool,
    pub path: Which,
    pub progress: Progress,
}

enum Kind {
    Write {
        from: Kept,
        notify: Option<u32>,
    },
    Read {
        into: Kept,
    },
    /// With the memory for its value, unless it is awaited.
    Atomic(Atomic, Option<Extent>),
}

impl OwnedOperation {
    pub fn new(operation: &Operation<'_>, path: Which, progress: Progress, lender: &Lender) -> Self {
        let keep = || operation.keep(lender).expect("an operation's memory is a segment's or borrowed");
        let kind = match operation.action {
            Action::Write { notify, .. } => Kind::Write { from: keep(), notify },
            Action::Read { .. } => Kind::Read { into: keep() },
            Action::Atomic(atomic) => match operation.local {
                Local::Owned(value) => Kind::Atomic(atomic, Some(value.clone())),
                _ => Kind::Atomic(atomic, None),
            },
        };
        let key = operation.local_key();
        let target = operation.target.share();
        let is_awaited = !operation.local.is_kept();
        Self { kind, key, target, offset: operation.offset, runs: operation.runs.cloned(), is_awaited, path, progress }
    }

    pub fn resume(&mut self, path: &mut impl Path) -> Step<Posted> {
        let local = match &self.kind {
            Kind::Write { from: Kept::Owned(extent), .. } | Kind::Read { into: Kept::Owned(extent) } => {
                match self.key {
                    Some(key) => Local::Segment { extent, key },
                    None => Local::Owned(extent),
                }
            }
            _ => Local::Transient,
        };
        let mut post = |action: Action<'_>| {
            path.post(
                &Operation { action, local, target: &self.target, offset: self.offset, runs: self.runs.as_ref() },
                &mut self.progress,
            )
        };
        let step = match &self.kind {
            Kind::Write { from, notify } => from.read(|from| post(Action::Write { from, notify: *notify })),
            Kind::Read { into } => into.write(|into| post(Action::Read { into })),
            Kind::Atomic(atomic, _) => Some(post(Action::Atomic(*atomic))),
        };
        if let (Some(Ok(Some(Posted::Value(old)))), Kind::Atomic(_, Some(value))) = (&step, &self.kind) {
            value.span_mut().expect("it was made for this").copy_from(Span::new(&old.to_ne_bytes()));
        }
        step.unwrap_or_else(|| Err(Error::Closed("an operation was given up by its caller".into()).into()))
    }
}
