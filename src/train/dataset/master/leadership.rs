//! The state of a master that leads, and the rule that nobody hears of a change before it is saved.

use std::collections::HashSet;
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::plan::{FileName, Plan};
use super::protocol::{MasterReply, MasterStatus, Report};
use super::state::{Change, State, to_chunks};
use super::store::Store;
use super::tasks::{Outcome, TaskQueue};
use super::{MasterOptions, encode};
use crate::train::threads::lock;
use crate::{Error, Node, Result};

/// How long a request for a task is held before its client is told to ask again.
const HOLD: Duration = Duration::from_millis(250);
/// A new snapshot is due when the changes outgrow both this and the last snapshot.
const JOURNAL: usize = 64 << 10;

/// The state in memory, which may be ahead of the store.
struct Live {
    state: State,
    /// The changes that have been made to `state` since the last write.
    unsaved: Vec<Change>,
    /// Set when the dataset has been set. No `Change` describes that, so only a snapshot can save it.
    needs_snapshot: bool,
}

struct Saved {
    store: Box<dyn Store>,
    /// Bytes that may be appended before the next snapshot.
    room: usize,
}

/// One period in which a master leads: it alone holds the store, leases tasks and changes the state.
///
/// A master without etcd has one for its whole life, and a master with etcd has one for each election that it wins. The
/// thread that accepts trainers shares it with the threads that serve them. A change is made in memory first, so a
/// thread must call [`save`](Self::save) before it sends a reply. The first write that fails ends the leadership.
pub(super) struct Leadership {
    options: MasterOptions,
    began: Instant,
    live: Mutex<Live>,
    /// Signalled when a task may have become free, or a pass has ended.
    news: Condvar,
    /// A thread that needs both locks takes this one before `live`. It is `None` once the leadership has ended.
    saved: Mutex<Option<Saved>>,
    /// Held while files are indexed, so that only the first caller does it.
    indexing: Mutex<()>,
    /// Why the leadership has ended, once it has.
    ending: OnceLock<Error>,
}

impl Leadership {
    /// Goes on from the stored state, writes it back as a snapshot, and then tells clients where this master is.
    pub fn begin(mut store: Box<dyn Store>, node: &Node, options: &MasterOptions) -> Result<Self> {
        let mut state = store.load()?.unwrap_or_else(|| State::new(node.id()));
        state.queue.restart(options.max_failures);
        let snapshot = state.snapshot()?;
        store.replace(&snapshot)?;
        store.announce(node.address())?;
        tracing::info!("the master at {} is in charge, in pass {}", node.address(), state.queue.pass());
        Ok(Self {
            options: options.clone(),
            began: Instant::now(),
            live: Mutex::new(Live { state, unsaved: Vec::new(), needs_snapshot: false }),
            news: Condvar::new(),
            saved: Mutex::new(Some(Saved { store, room: snapshot.len().max(JOURNAL) })),
            indexing: Mutex::new(()),
            ending: OnceLock::new(),
        })
    }

    /// Fails once the leadership has ended.
    pub fn check(&self) -> Result<()> {
        match self.ending.get() {
            Some(reason) => Err(reason.clone()),
            None => Ok(()),
        }
    }

    /// Ends the leadership and gives up the store. Returns the first reason given.
    pub fn end(&self, reason: Error) -> Error {
        let reason = self.ending.get_or_init(|| reason).clone();
        *lock(&self.saved) = None;
        reason
    }

    /// Saves every change so far. Callers that arrive during one write share the next.
    pub fn save(&self) -> Result<()> {
        let mut saved = lock(&self.saved);
        self.check()?;
        let written = self.write(saved.as_mut().expect("the store is kept until the leadership has ended"));
        written.map_err(|error| self.ending.get_or_init(|| error).clone())
    }

    fn write(&self, saved: &mut Saved) -> Result<()> {
        saved.store.check()?;
        let mut live = lock(&self.live);
        let changes = to_chunks(live.unsaved.drain(..).map(|change| encode(&change)))?;
        if std::mem::take(&mut live.needs_snapshot) || changes.len() > saved.room {
            let snapshot = live.state.snapshot()?;
            drop(live);
            saved.room = snapshot.len().max(JOURNAL);
            return saved.store.replace(&snapshot);
        }
        drop(live);
        saved.room -= changes.len();
        if changes.is_empty() { Ok(()) } else { saved.store.append(&changes) }
    }

    pub fn welcome(&self) -> MasterReply {
        let state = &lock(&self.live).state;
        MasterReply::Welcome { state: state.id, pass: state.queue.pass(), task_timeout: self.options.task_timeout }
    }

    pub fn set_dataset(&self, files: Vec<FileName>) -> Result<MasterReply> {
        let _indexing = lock(&self.indexing);
        let live = lock(&self.live);
        if !live.state.plan.files.is_empty() {
            let is_same = live.state.plan.files.iter().collect::<HashSet<_>>() == files.iter().collect();
            return Ok(MasterReply::Dataset(is_same));
        }
        drop(live);
        let plan = Plan::index(files, self.options.chunks_per_task)?;
        let mut live = lock(&self.live);
        live.state.queue = TaskQueue::new(plan.tasks.len() as u32, self.options.max_failures);
        live.state.plan = plan;
        live.needs_snapshot = true;
        self.news.notify_all();
        Ok(MasterReply::Dataset(true))
    }

    pub fn report(&self, Report { lease: id, outcome, reason }: Report) {
        let mut live = lock(&self.live);
        if !live.state.queue.is_held(id) {
            return;
        }
        let pass = live.state.queue.pass();
        let dropped = live.state.end(id, outcome, &reason);
        let is_news = outcome != Outcome::Done || live.state.queue.pass() != pass;
        live.unsaved.push(Change::Ended { id, outcome, reason: reason.clone() });
        drop(live);
        if is_news {
            self.news.notify_all();
        }
        match (dropped, outcome) {
            (Some(task), _) => tracing::error!("{task}"),
            (None, Outcome::Failed { .. }) => tracing::warn!("a task of pass {pass} will be leased again: {reason}"),
            _ => {}
        }
    }

    /// Fails the leases that have run out.
    pub fn expire(&self) {
        let (now, timeout) = (self.began.elapsed(), self.options.task_timeout);
        let overdue = || lock(&self.live).state.queue.overdue(now, timeout);
        while let Some(lease) = overdue() {
            let reason = format!("its trainer did not finish it within the task time-out of {timeout:?}");
            self.report(Report { lease: lease.id, outcome: Outcome::Failed { delivered: 0 }, reason });
        }
    }

    /// Leases a task of `pass`, if one is free soon and the trainer `is_alive` then.
    pub fn next(&self, pass: u64, is_alive: impl Fn() -> bool) -> Result<MasterReply> {
        let must_wait = |live: &mut Live| live.state.queue.pass() == pass && live.state.queue.waiting() == 0;
        let waited = self.news.wait_timeout_while(lock(&self.live), HOLD, must_wait);
        let Live { state, unsaved, .. } = &mut *waited.unwrap_or_else(PoisonError::into_inner).0;
        let current = state.queue.pass();
        if pass > current {
            return Err(Error::InvalidArgument(format!(
                "pass {pass} has not begun: read pass {current} to its end first"
            )));
        }
        if pass < current {
            return Ok(MasterReply::Over(describe_losses(state, pass)));
        }
        let lease = if is_alive() { state.queue.lease(self.began.elapsed()) } else { None };
        let Some(lease) = lease else {
            return Ok(MasterReply::Wait(match state.queue.leased() {
                0 => "some trainer to set the dataset".into(),
                held => format!("other trainers to finish the last {held} tasks of pass {pass}"),
            }));
        };
        unsaved.push(Change::Leased { task: lease.task });
        let (file, task) = state.plan.get(lease.task);
        Ok(MasterReply::Leased { lease, file: file.clone(), task })
    }

    pub fn status(&self) -> MasterStatus {
        let state = &lock(&self.live).state;
        MasterStatus {
            pass_number: state.queue.pass(),
            files: state.plan.files.len() as u64,
            records: state.plan.records,
            tasks: state.plan.tasks.len() as u64,
            waiting: state.queue.waiting().into(),
            leased: state.queue.leased().into(),
            done: state.queue.done().into(),
            dropped: state.dropped().collect(),
        }
    }
}

fn describe_losses(state: &State, pass: u64) -> Option<String> {
    let count = state.dropped_in(pass);
    if count == 0 {
        return None;
    }
    let examples: String =
        state.dropped().filter(|task| task.pass_number == pass).take(3).map(|task| format!("\n  {task}")).collect();
    let tasks = state.plan.tasks.len();
    Some(format!("pass {pass} is over, but {count} of its {tasks} tasks failed more often than the limit{examples}"))
}
