//! The order in which futures post on one queue or sender.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::task::Waker;

use crate::sys::lock;

/// Futures that take turns, first come first served. Blocking calls do not join it, so they never wait for a task.
#[derive(Default)]
pub(super) struct Line(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    wakers: BTreeMap<u64, Waker>,
    next: u64,
}

impl Line {
    /// `waker` is woken when the place comes first. A future of the C interface keeps one waker for life.
    pub fn join(&self, waker: &Waker) -> Place<'_> {
        let mut waiting = lock(&self.0);
        let number = waiting.next;
        waiting.next += 1;
        waiting.wakers.insert(number, waker.clone());
        Place { line: self, number }
    }

    pub fn wake_first(&self) {
        let first = lock(&self.0).wakers.values().next().cloned();
        if let Some(waker) = first {
            waker.wake();
        }
    }
}

/// A place in a line. Dropping it lets the next one go, whether it has posted or was cancelled.
pub(super) struct Place<'a> {
    line: &'a Line,
    number: u64,
}

impl Place<'_> {
    pub fn is_first(&self) -> bool {
        lock(&self.line.0).wakers.keys().next() == Some(&self.number)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut waiting = lock(&self.line.0);
        waiting.wakers.remove(&self.number);
        let next = waiting.wakers.first_key_value().filter(|&(&first, _)| first > self.number);
        let next = next.map(|(_, waker)| waker.clone());
        drop(waiting);
        if let Some(waker) = next {
            waker.wake();
        }
    }
}
