//! Work that was handed to a background thread, and that a close must not cut short.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use super::Context;
use crate::error::Error;
use crate::sys::{detached, lock};

/// All the sets of one node. Its close waits for them, and so does the end of the process.
#[derive(Default)]
pub(crate) struct ObligationSets(Mutex<Vec<Weak<Obligations>>>);

impl ObligationSets {
    pub fn add(&self, context: &Arc<Context>, what: &'static str) -> Arc<Obligations> {
        let set = Arc::new(Obligations { context: Arc::downgrade(context), what, taken: 0.into(), met: 0.into() });
        let mut sets = lock(&self.0);
        sets.retain(|set| set.strong_count() > 0);
        sets.push(Arc::downgrade(&set));
        set
    }

    /// Waits for each set, and then forgets it, so that a close after this does not wait again.
    pub(super) fn settle(&self) {
        let sets = lock(&self.0).clone();
        for set in sets.iter().filter_map(Weak::upgrade) {
            set.settle();
        }
        lock(&self.0).clear();
    }
}

/// A set of tasks, such as one job's adds to its tables.
pub(crate) struct Obligations {
    context: Weak<Context>,
    /// What a warning calls them.
    what: &'static str,
    taken: AtomicU64,
    met: AtomicU64,
}

/// One task, which is done when this is dropped.
pub(crate) struct Obligation(Arc<Obligations>);

impl Obligations {
    pub fn take(self: &Arc<Self>) -> Obligation {
        self.taken.fetch_add(1, SeqCst);
        Obligation(self.clone())
    }

    /// Waits for as many tasks as there are now. One may be waiting for a rank that waits for this one to go, so it
    /// gives up when none has ended for the liveness limit.
    pub fn settle(&self) {
        let (Some(context), taken) = (self.context.upgrade(), self.taken.load(SeqCst)) else { return };
        loop {
            let met = self.met.load(SeqCst);
            if met >= taken {
                return;
            }
            let another = || Ok((self.met.load(SeqCst) > met).then_some(()));
            match detached(context.patience(), || context.wait(|| self.what.into(), another)) {
                Ok(()) => {}
                // The last task had the node's last handle. Or another thread has settled these, and closed the node.
                Err(Error::Closed(_)) => return,
                Err(error) => return tracing::warn!(%error, "gave up {} {}", taken - met, self.what),
            }
        }
    }
}

impl Drop for Obligation {
    fn drop(&mut self) {
        self.0.met.fetch_add(1, SeqCst);
        if let Some(context) = self.0.context.upgrade() {
            context.news().wake();
        }
    }
}
