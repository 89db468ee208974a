//! A call in flight whose outcome can be asked for again, since a signal may make the caller miss the first answer.

use crate::Result;
use crate::train::Pending;

/// `K` is the form in which the result is kept.
pub(super) struct Outcome<T, K = T> {
    pending: Pending<T>,
    kept: Option<Result<K>>,
}

impl<T, K> Outcome<T, K> {
    pub fn new(pending: Pending<T>) -> Self {
        Self { pending, kept: None }
    }

    pub fn wait(&mut self, keep: impl FnOnce(T) -> K) -> Result<&K> {
        let kept = match self.kept.take() {
            Some(kept) => kept,
            // A failure of the wait itself is not the call's.
            None => self.pending.wait_for_outcome()?.map(keep),
        };
        self.kept.insert(kept).as_ref().map_err(Clone::clone)
    }
}
