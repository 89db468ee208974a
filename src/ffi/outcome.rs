//! A call in flight whose outcome can be asked for again, since a signal may make the caller miss the first answer.

use std::sync::Arc;

use super::future::Work;
use super::handle::{Exclusive, Remains, drop_inside};
use crate::Result;
use crate::node::KeepOpen;
use crate::train::Pending;

/// `K` is the form in which the result is kept.
pub(super) struct Outcome<T, K = T> {
    pending: Pending<T>,
    kept: Option<Result<K>>,
}

impl<T, K> Outcome<T, K> {
    pub fn wait(&mut self, keep: impl FnOnce(T) -> K) -> Result<&K> {
        let kept = match self.kept.take() {
            Some(kept) => kept,
            // A failure of the wait itself is not the call's.
            None => self.pending.wait_for_outcome()?.map(keep),
        };
        self.kept.insert(kept).as_ref().map_err(Clone::clone)
    }

    pub fn has_ended(&self) -> bool {
        self.kept.is_some()
    }
}

/// What the handle of a call in flight names. A future can await the call while a thread is waiting for its outcome.
pub(super) struct InFlight<C> {
    pub call: Exclusive<C>,
    done: Box<dyn Fn() -> Work + Send + Sync>,
    node: KeepOpen,
}

impl<C> InFlight<C> {
    pub fn new<T: Send + 'static, K>(pending: Pending<T>, call: impl FnOnce(Outcome<T, K>) -> C) -> Self {
        let (observer, node) = pending.observer();
        let node = KeepOpen::node(node);
        let call = Exclusive::new(call(Outcome { pending, kept: None }));
        Self { call, done: Box::new(move || Box::pin(observer.done())), node }
    }

    pub fn done(&self) -> Work {
        (self.done)()
    }

    pub fn free(self: Arc<Self>) -> Option<Remains> {
        drop_inside(self.node.clone(), self)
    }
}
