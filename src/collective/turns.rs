//! The order of one member's calls, some of which run on a thread of the group's own.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError, TryLockError};
use std::time::Duration;

use super::member::Member;
use crate::sys::{lock, thread};
use crate::{Error, Job, Result};

/// How long the thread waits for another call before it ends.
const IDLE: Duration = Duration::from_secs(10);

type Task = Box<dyn FnOnce() + Send>;

/// A [`Member`], whose calls run one at a time in the order in which they were made.
///
/// A call that was [started](Self::start) shares the member, so it goes on when this is dropped.
pub(crate) struct Turns {
    member: Arc<Mutex<Member>>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    state: Mutex<State>,
    changed: Condvar,
    /// Some call that was started has not ended. It changes under the lock.
    is_busy: AtomicBool,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    has_thread: bool,
    is_dropped: bool,
}

impl Turns {
    pub(super) fn new(member: Member) -> Self {
        Self { member: Arc::new(Mutex::new(member)), backlog: Arc::default() }
    }

    /// Runs `call` on this thread, after those that were started and any that another thread is in.
    #[inline]
    pub fn run(&self, job: &Job, call: impl FnOnce(&mut Member, &Job) -> Result<()>) -> Result<()> {
        if self.backlog.is_busy.load(Acquire) {
            self.await_backlog(job)?;
        }
        in_turn(&self.member, job, call)
    }

    #[cold]
    fn await_backlog(&self, job: &Job) -> Result<()> {
        let deadline = job.node().deadline();
        loop {
            job.node().check()?;
            let is_busy = |_: &mut State| self.backlog.is_busy.load(Acquire);
            drop(self.backlog.changed.wait_timeout_while(lock(&self.backlog.state), deadline.slice(), is_busy));
            if !self.backlog.is_busy.load(Acquire) {
                return Ok(());
            }
            if let Err(error) = deadline.check(|| "the group's earlier calls to end".into()) {
                // The others make the call that this member now leaves out.
                let cause = error.clone();
                let give_up = |member: &mut Member, job: &Job| {
                    member.give_up(job, cause);
                    Ok(())
                };
                self.start(job, (), |(), member, job| give_up(member, job), |(), _| {});
                return Err(error);
            }
        }
    }

    /// Has the group's thread run `call` in its turn. `end` gets the `buffers` back with the outcome, whatever that is.
    pub fn start<B: Send + 'static>(
        &self,
        job: &Job,
        mut buffers: B,
        call: impl FnOnce(&mut B, &mut Member, &Job) -> Result<()> + Send + 'static,
        end: impl FnOnce(B, Result<()>) + Send + 'static,
    ) {
        if let Err(error) = job.membership().check() {
            return end(buffers, Err(error));
        }
        let mut state = lock(&self.backlog.state);
        if !state.has_thread {
            let backlog = self.backlog.clone();
            if let Err(error) = thread::spawn("farwrite-group", move || backlog.serve()) {
                drop(state);
                return end(buffers, self.run(job, |member, job| Err(member.refuse(job, error))));
            }
            state.has_thread = true;
        }
        let (member, job) = (self.member.clone(), job.clone());
        state.tasks.push_back(Box::new(move || {
            let outcome = in_turn(&member, &job, |member, job| call(&mut buffers, member, job));
            // Whoever has the outcome may count on a drop of the group or the job to end it.
            drop((member, job));
            end(buffers, outcome);
        }));
        self.backlog.is_busy.store(true, Release);
        self.backlog.changed.notify_all();
    }

    /// Lets go of the channels. A call in another thread keeps them, and ends by itself.
    pub(super) fn close(&self) {
        if let Ok(mut member) = self.member.try_lock() {
            member.close();
        }
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever. A thread that misses this ends when it has been idle.
        if let Ok(mut state) = self.backlog.state.try_lock() {
            state.is_dropped = true;
            self.backlog.changed.notify_all();
        }
    }
}

impl Backlog {
    fn serve(&self) {
        let mut state = lock(&self.state);
        loop {
            let is_idle = |state: &mut State| state.tasks.is_empty() && !state.is_dropped;
            (state, _) = self.changed.wait_timeout_while(state, IDLE, is_idle).unwrap_or_else(PoisonError::into_inner);
            let Some(task) = state.tasks.pop_front() else { break };
            drop(state);
            // A panic poisons the member, so the later calls fail.
            let _ = catch_unwind(AssertUnwindSafe(task));
            state = lock(&self.state);
            if state.tasks.is_empty() {
                self.is_busy.store(false, Release);
                self.changed.notify_all();
            }
        }
        state.has_thread = false;
    }
}

#[inline]
fn in_turn(member: &Mutex<Member>, job: &Job, call: impl FnOnce(&mut Member, &Job) -> Result<()>) -> Result<()> {
    let mut deadline = None;
    loop {
        match member.try_lock() {
            Ok(mut member) => return call(&mut member, job),
            Err(TryLockError::WouldBlock) if job.is_open() => {
                let deadline = deadline.get_or_insert_with(|| job.node().deadline());
                deadline.pause(Duration::from_millis(1), || "another thread's collective to end".into())?;
            }
            Err(_) => return Err(Error::Closed("the job is closed, or a thread panicked in a collective".into())),
        }
    }
}
