//! Tasks that run in order, on a thread that exists only while there are some.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::Result;
use crate::train::threads::{lock, spawn};

/// How long a thread may stay for more tasks, which saves a loop of calls a new thread for each.
const LINGER: Duration = Duration::from_millis(100);

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    has_thread: bool,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// Some thread lingers. Strands that share this have one such thread between them.
    lingering: Arc<AtomicBool>,
}

/// Its tasks go on if it is dropped.
#[derive(Default)]
pub(super) struct Strand(Arc<Shared>);

impl Strand {
    pub fn new(lingering: &Arc<AtomicBool>) -> Self {
        Self(Arc::new(Shared { lingering: lingering.clone(), ..Shared::default() }))
    }

    pub fn run(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = lock(&self.0.state);
        if !state.has_thread {
            let shared = self.0.clone();
            spawn("fw-table-calls", move || shared.work())?;
            state.has_thread = true;
        }
        state.tasks.push_back(Box::new(task));
        self.0.changed.notify_one();
        Ok(())
    }
}

impl Shared {
    fn work(&self) {
        while let Some(task) = self.next() {
            // What a task holds tells its caller of a panic, and the later tasks must still run.
            let _ = catch_unwind(AssertUnwindSafe(task));
        }
    }

    fn next(&self) -> Option<Task> {
        let mut state = lock(&self.state);
        let is_idle = |state: &mut State| state.tasks.is_empty() && !state.is_closed;
        if is_idle(&mut state) && !self.lingering.swap(true, SeqCst) {
            state = self.changed.wait_timeout_while(state, LINGER, is_idle).unwrap_or_else(PoisonError::into_inner).0;
            self.lingering.store(false, SeqCst);
        }
        let task = state.tasks.pop_front();
        state.has_thread = task.is_some();
        task
    }
}

impl Drop for Strand {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that no longer exists.
        if let Ok(mut state) = self.0.state.try_lock() {
            state.is_closed = true;
            self.0.changed.notify_one();
        }
    }
}
