//! Work that was handed to a background thread, and that a close must not cut short.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::Core;
use crate::error::Error;
use crate::sys::{detached, lock};

/// A set of tasks, such as one job's adds to its tables.
pub(crate) struct Obligations {
    core: Weak<Core>,
    /// What a warning calls them.
    what: &'static str,
    taken: AtomicU64,
    met: AtomicU64,
}

/// One task, which is done when this is dropped.
pub(crate) struct Obligation(Arc<Obligations>);

impl Obligations {
    /// A set that the node's close, and the end of the process, wait for.
    pub fn new(core: &Arc<Core>, what: &'static str) -> Arc<Self> {
        let set = Arc::new(Self { core: Arc::downgrade(core), what, taken: 0.into(), met: 0.into() });
        let mut sets = lock(&core.obligations);
        sets.retain(|set| set.strong_count() > 0);
        sets.push(Arc::downgrade(&set));
        set
    }

    pub fn take(self: &Arc<Self>) -> Obligation {
        self.taken.fetch_add(1, SeqCst);
        Obligation(self.clone())
    }

    /// Waits for as many tasks as there are now. One may be waiting for a rank that waits for this one to go, so it
    /// gives up when none has ended for the liveness limit.
    pub fn settle(&self) {
        let (Some(core), taken) = (self.core.upgrade(), self.taken.load(SeqCst)) else { return };
        loop {
            let met = self.met.load(SeqCst);
            if met >= taken {
                return;
            }
            let another = || Ok((self.met.load(SeqCst) > met).then_some(()));
            match detached(core.patience(), || core.wait(|| self.what.into(), another)) {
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
        self.0.core.upgrade().inspect(|core| core.news.wake());
    }
}
