//! Tasks, leases, time-outs, the failure limit and passes. There is no I/O here, and the caller tells the time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The right to deliver one task in one pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lease {
    /// No other lease of this queue has it.
    pub id: u64,
    /// The pass, from 0.
    pub pass: u64,
    /// The task, from 0.
    pub task: u32,
    /// How many of the task's first records earlier holders have delivered in this pass.
    pub delivered: u64,
    /// How often the task has failed in this pass.
    pub failures: u32,
}

/// How a lease ended. `delivered` counts from the task's first record, and the next holder starts there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the one field is described above")]
pub enum Outcome {
    /// The last record was delivered.
    Done,
    /// The holder gave it back, through no fault of the task.
    Returned { delivered: u64 },
    /// The holder died, ran out of time, or could not read it.
    Failed { delivered: u64 },
}

/// The rules of the dataset master, for use without its files and connections.
///
/// A pass ends when each task is done or dropped, and the next has them all again. No call's cost depends on the
/// number of tasks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskQueue {
    tasks: u32,
    max_failures: u32,
    pass: u64,
    next_lease: u64,
    /// Tasks from this one on have not been leased in this pass.
    fresh: u32,
    dropped: u32,
    /// The ended leases whose tasks go out next.
    again: VecDeque<Lease>,
    /// By id, and so by age, with the time at which each began.
    leased: BTreeMap<u64, (Lease, Duration)>,
    /// Leases from before a restart. Their tasks go out last, and until then their holders may still report.
    orphans: BTreeMap<u64, Lease>,
}

impl TaskQueue {
    /// Pass 0 of `tasks` tasks, each of which is dropped from a pass when it fails more than `max_failures` times.
    pub fn new(tasks: u32, max_failures: u32) -> Self {
        let (again, leased, orphans) = Default::default();
        Self { tasks, max_failures, pass: 0, next_lease: 0, fresh: 0, dropped: 0, again, leased, orphans }
    }

    /// The current pass, from 0.
    pub fn pass(&self) -> u64 {
        self.pass
    }

    /// The tasks that wait for a trainer.
    pub fn waiting(&self) -> u32 {
        self.tasks - self.fresh + (self.again.len() + self.orphans.len()) as u32
    }

    /// The tasks that trainers hold.
    pub fn leased(&self) -> u32 {
        self.leased.len() as u32
    }

    /// The tasks that are done in this pass.
    pub fn done(&self) -> u32 {
        self.tasks - self.waiting() - self.leased() - self.dropped
    }

    /// Leases a task of the current pass, if one is waiting. `now` counts from any fixed moment.
    pub fn lease(&mut self, now: Duration) -> Option<Lease> {
        let earlier = match self.again.pop_front() {
            Some(lease) => lease,
            None if self.fresh < self.tasks => {
                self.fresh += 1;
                Lease { id: 0, pass: self.pass, task: self.fresh - 1, delivered: 0, failures: 0 }
            }
            None => self.orphans.pop_first()?.1,
        };
        let lease = Lease { id: self.next_lease, ..earlier };
        self.next_lease += 1;
        self.leased.insert(lease.id, (lease, now));
        Some(lease)
    }

    /// Whether a report for this lease would count.
    pub fn is_held(&self, id: u64) -> bool {
        self.leased.contains_key(&id) || self.orphans.contains_key(&id)
    }

    /// Ends a lease, unless it has ended already. If that drops its task, returns the lease as it ended.
    #[must_use = "a dropped task must be reported"]
    pub fn report(&mut self, id: u64, outcome: Outcome) -> Option<Lease> {
        let mut lease = self.leased.remove(&id).map(|(lease, _)| lease).or_else(|| self.orphans.remove(&id))?;
        let has_failed = matches!(outcome, Outcome::Failed { .. });
        lease.failures = lease.failures.saturating_add(has_failed.into());
        let is_dropped = has_failed && lease.failures > self.max_failures;
        if let Outcome::Returned { delivered } | Outcome::Failed { delivered } = outcome {
            lease.delivered = lease.delivered.max(delivered);
            if is_dropped { self.dropped += 1 } else { self.again.push_back(lease) }
        }
        if self.waiting() == 0 && self.leased.is_empty() {
            (self.pass, self.fresh, self.dropped) = (self.pass + 1, 0, 0);
        }
        is_dropped.then_some(lease)
    }

    /// The oldest lease, if it has been held for `timeout`. The caller reports it as failed.
    pub fn overdue(&self, now: Duration, timeout: Duration) -> Option<Lease> {
        let (_, &(lease, since)) = self.leased.first_key_value()?;
        (now.saturating_sub(since) >= timeout).then_some(lease)
    }

    /// Goes on under a new master, which cannot know whether the holders live, and perhaps with another limit.
    ///
    /// Their tasks wait again, behind all others and with no failure counted.
    pub fn restart(&mut self, max_failures: u32) {
        self.max_failures = max_failures;
        self.orphans.extend(std::mem::take(&mut self.leased).into_iter().map(|(id, (lease, _))| (id, lease)));
    }

    /// Whether a queue that was read from storage is one of `tasks` tasks that these rules could have made.
    pub(super) fn is_sound(&self, tasks: usize) -> bool {
        let open = self.again.iter().chain(self.orphans.values()).chain(self.leased.values().map(|(lease, _)| lease));
        self.tasks as usize == tasks
            && self.fresh <= self.tasks
            && open.clone().count() + self.dropped as usize <= self.fresh as usize
            && open.into_iter().all(|lease| lease.task < self.fresh)
    }
}
