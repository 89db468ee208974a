//! The thread for work that may block: registering memory, visiting queues, running users' destructors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::time::Duration;

use crate::reactor::{Reactor, Token, new_token};
use crate::sys::lock;

/// Work that is called again, after a pause, until it returns true.
type Task = Box<dyn FnMut() -> bool + Send>;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// The handle to a node's worker thread. Its tasks may block for a while, but none may wait for a peer: such a task
/// returns false and is called again later, or is a future.
pub(super) struct Worker {
    inbox: Arc<Inbox>,
    /// Its name among the reactor's tasks.
    token: Token,
}

struct Inbox(Sender<Option<Task>>);

impl Wake for Inbox {
    /// Any new task has the unfinished ones called again.
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Some(Box::new(|| true)));
    }
}

/// A future that the worker polls whenever it is woken. Its wakers keep it alive.
struct Spawned {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    inbox: Arc<Inbox>,
}

impl Wake for Spawned {
    fn wake(self: Arc<Self>) {
        let inbox = self.inbox.clone();
        let poll = move || {
            let waker = self.clone().into();
            lock(&self.future).take_if(|future| future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
            true
        };
        let _ = inbox.0.send(Some(Box::new(poll)));
    }
}

impl Worker {
    /// The handle, and the body of the thread.
    pub fn new() -> (Self, impl FnOnce() + Send) {
        let (sender, receiver) = channel();
        (Self { inbox: Arc::new(Inbox(sender)), token: new_token() }, move || work(&receiver))
    }

    /// Jobs run in the order given.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut job = Some(job);
        self.repeat(move || {
            if let Some(job) = job.take() {
                job();
            }
            true
        });
    }

    pub fn repeat(&self, task: impl FnMut() -> bool + Send + 'static) {
        // After the thread has ended there is nothing left for the task to act on.
        let _ = self.inbox.0.send(Some(Box::new(task)));
    }

    /// Runs a task that waits for a peer.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        Arc::new(Spawned { future: Mutex::new(Some(Box::pin(future))), inbox: self.inbox.clone() }).wake();
    }

    /// Ends the current pause as soon as some operation may have got further.
    pub fn wake_at_next_completion(&self, reactor: &Reactor) {
        reactor.list(self.token, &self.inbox.clone().into(), Some(reactor.completions()), None);
    }

    /// Ends the thread after the jobs given so far.
    pub fn stop(&self) {
        let _ = self.inbox.0.send(None);
    }
}

fn work(receiver: &Receiver<Option<Task>>) {
    // A user's destructor may panic, and the node must outlive that.
    let is_done = |task: &mut Task| catch_unwind(AssertUnwindSafe(task)).unwrap_or(true);
    let mut unfinished = Vec::<Task>::new();
    let mut pause = FIRST_PAUSE;
    loop {
        let first = match receiver.recv_timeout(if unfinished.is_empty() { Duration::MAX } else { pause }) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        pause = if first.is_some() { FIRST_PAUSE } else { (pause + pause / 2).min(LONGEST_PAUSE) };
        unfinished.retain_mut(|task| !is_done(task));
        for task in first.into_iter().chain(receiver.try_iter().take(64)) {
            let Some(mut task) = task else { return };
            if !is_done(&mut task) {
                unfinished.push(task);
            }
        }
    }
}
