//! The least that can run a future: a flag, and a thread that sleeps until it is set.

use std::pin::{Pin, pin};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

/// Less than a node's time-out, whose timer would hide a wake-up that was lost.
const PATIENCE: Duration = Duration::from_secs(100);

#[derive(Default)]
pub struct Task {
    is_woken: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock().unwrap() = true;
        self.changed.notify_all();
    }
}

impl Task {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Every future here must be `Send`.
    pub fn poll<F: Future + Send + ?Sized>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        *self.is_woken.lock().unwrap() = false;
        future.poll(&mut Context::from_waker(&self.clone().into()))
    }

    /// Says whether it was woken within `limit`.
    pub fn sleep(&self, limit: Duration) -> bool {
        *self.changed.wait_timeout_while(self.is_woken.lock().unwrap(), limit, |is_woken| !*is_woken).unwrap().0
    }

    /// Polls a future that cannot finish yet, until it has stopped waking itself and nothing else wakes it.
    #[track_caller]
    pub fn put_to_sleep<F: Future + Send + ?Sized>(self: &Arc<Self>, mut future: Pin<&mut F>) {
        loop {
            assert!(self.poll(future.as_mut()).is_pending(), "it should have had to wait");
            if !self.sleep(Duration::from_millis(5)) {
                return;
            }
        }
    }

    /// Finishes a future that has been polled, and polls it again only when it is woken.
    #[track_caller]
    pub fn finish<F: Future + Send + ?Sized>(self: &Arc<Self>, mut future: Pin<&mut F>) -> F::Output {
        loop {
            assert!(self.sleep(PATIENCE), "the task was never woken");
            if let Poll::Ready(output) = self.poll(future.as_mut()) {
                return output;
            }
        }
    }
}

#[track_caller]
pub fn run<F: Future + Send>(future: F) -> F::Output {
    let task = Task::new();
    task.clone().wake();
    task.finish(pin!(future))
}
