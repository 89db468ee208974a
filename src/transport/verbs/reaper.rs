//! Destroying the queue pairs of failed rails, which can take long.
//!
//! Soft-RoCE waits until the last of a queue pair's packets has left the driver, which on a dead link may be minutes.

use std::sync::{Arc, Mutex};

use crate::sys::{lock, thread};

type Remains = Box<dyn Send>;

/// Drops what it is given on a thread that lasts for as long as there is any.
#[derive(Default)]
pub(super) struct Reaper(Arc<Mutex<Option<Vec<Remains>>>>);

impl Reaper {
    pub fn drop_later(&self, remains: impl Send + 'static) {
        let mut pending = lock(&self.0);
        let is_running = pending.is_some();
        pending.get_or_insert_default().push(Box::new(remains));
        drop(pending);
        let shared = self.0.clone();
        if !is_running && thread::spawn("farwrite-reaper", move || reap(&shared)).is_err() {
            reap(&self.0);
        }
    }
}

fn reap(pending: &Mutex<Option<Vec<Remains>>>) {
    loop {
        let mut pending = lock(pending);
        let Some(remains) = pending.as_mut().and_then(Vec::pop) else { return *pending = None };
        drop(pending);
        drop(remains);
    }
}
