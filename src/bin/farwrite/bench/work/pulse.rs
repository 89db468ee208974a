//! What a task's thread shares with its worker: whether it is cancelled, and whether it still runs.
//!
//! Every wait of the library's asks whether it is cancelled, and so does every round. A thread that has stopped asking
//! is stuck in a call that has no deadline, such as a driver's.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use farwrite::interruptible;

thread_local!(static OWN: RefCell<Arc<Pulse>> = RefCell::default());

#[derive(Default)]
pub struct Pulse {
    is_cancelled: AtomicBool,
    has_asked: AtomicBool,
}

impl Pulse {
    /// Runs the task, on its own thread.
    pub fn run<R>(self: Arc<Self>, task: impl FnOnce() -> R) -> R {
        OWN.set(self);
        interruptible(|| OWN.with_borrow(|pulse| pulse.ask()), task)
    }

    fn ask(&self) -> bool {
        self.has_asked.store(true, Relaxed);
        self.is_cancelled.load(Relaxed)
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Whether the task has asked since the last call.
    pub fn has_beaten(&self) -> bool {
        self.has_asked.swap(false, Relaxed)
    }
}
