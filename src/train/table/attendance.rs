//! What a table's close waits for.

use std::sync::Arc;
use std::time::Duration;

use super::options::Spec;
use crate::train::threads::{FOR_EVER, Monitor};
use crate::{Config, Deadline, Error, Job, Result};

#[derive(Default)]
struct State {
    present: usize,
    was_aborted: bool,
}

/// Counts this rank's shard while it still serves some rank, and this rank's client while it may still make calls.
#[derive(Clone)]
pub(crate) struct Attendance {
    state: Arc<Monitor<State>>,
    table: String,
    /// `None` at a rank that only serves, which waits for as long as training takes.
    timeout: Option<Duration>,
}

impl Attendance {
    pub(super) fn new(job: &Job, spec: &Spec) -> Self {
        let timeout = job.node().config().timeout.unwrap_or(Config::DEFAULT_TIMEOUT);
        Self {
            state: Arc::default(),
            table: spec.name.clone(),
            timeout: spec.workers.contains(&job.rank()).then_some(timeout),
        }
    }

    pub(super) fn enter(&self) -> Presence {
        self.state.lock().present += 1;
        Presence(self.state.clone())
    }

    /// The end of the job ends the shard, and so this. If that was an abort, this fails.
    pub fn wait(&self) -> Result<()> {
        let what = format!("every rank to close table {:?}", self.table);
        let deadline = Deadline::after(self.timeout.unwrap_or(FOR_EVER));
        let ended = |state: &mut State| (state.present == 0).then_some(state.was_aborted);
        if self.state.wait_past_close(deadline, &what, ended)? { Err(Error::Aborted) } else { Ok(()) }
    }
}

/// Counts in an [`Attendance`] until it is dropped.
pub(super) struct Presence(Arc<Monitor<State>>);

impl Presence {
    pub fn note_abort(&self) {
        self.0.lock().was_aborted = true;
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.change(|state| state.present -= 1);
    }
}
