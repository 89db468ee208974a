//! Flushing queues without their posters.

use super::Session;
use crate::error::Error;
use crate::protocol::QueueState;
use crate::sys::Visitor;

/// A visit interrupts the process's other threads. So after this many in vain, a drain stops following the node's
/// completions, which may all be other queues', and leaves its pace to the worker's timer.
const MAX_IDLE_STEPS: u32 = 64;

/// A flush of some queues, which the worker takes a step further each time that it asks whether it is done.
pub(super) struct Drain {
    pending: Vec<Pending>,
    /// Its steps since a queue last got further, unless it has made none.
    idle_steps: Option<u32>,
}

struct Pending {
    queue: Visitor<QueueState>,
    goal: Goal,
    last_seen: u64,
}

enum Goal {
    /// The queue's sequence number at the first visit.
    Posted(Option<u64>),
    /// All that its poster leaves unfinished, now or meanwhile.
    Unattended,
}

impl Drain {
    pub fn of(queues: Vec<Visitor<QueueState>>) -> Self {
        let pending =
            queues.into_iter().map(|queue| Pending { queue, goal: Goal::Posted(None), last_seen: 0 }).collect();
        Self { pending, idle_steps: None }
    }

    pub fn unattended(queue: Visitor<QueueState>) -> Self {
        Self { pending: vec![Pending { queue, goal: Goal::Unattended, last_seen: 0 }], idle_steps: None }
    }

    /// A path that has failed loses the peer of `session`.
    pub fn is_done(&mut self, session: &Session) -> bool {
        // Most drains over shm end at their first step, and need no wake-up.
        if self.idle_steps.is_none() {
            self.step(session, false);
        }
        if !self.pending.is_empty() {
            let follows_completions = self.idle_steps < Some(MAX_IDLE_STEPS);
            if follows_completions {
                session.context.worker.wake_at_next_completion(&session.context.reactor);
            }
            self.step(session, follows_completions);
        }
        self.pending.is_empty()
    }

    fn step(&mut self, session: &Session, arms: bool) {
        let mut failure = None;
        let mut has_moved = false;
        self.pending.retain_mut(|Pending { queue, goal, last_seen }| {
            let step = queue.visit(|state| {
                if state.is_stopped() {
                    return Ok(Some(()));
                }
                if arms {
                    state.arm();
                }
                let step = match goal {
                    Goal::Posted(sequence) => state.flush_to(*sequence.get_or_insert(state.sequence())),
                    Goal::Unattended => state.flush_unattended(),
                };
                has_moved |= std::mem::replace(last_seen, state.sequence()) != state.sequence();
                step
            });
            match step {
                Ok(flushed) => flushed.is_none(),
                // A broken path may still be moving data. It counts as drained once the fence has stopped it.
                Err(fault) => {
                    failure = Some(Error::from(fault));
                    true
                }
            }
        });
        self.idle_steps = Some(if has_moved { 0 } else { self.idle_steps.unwrap_or(0).saturating_add(1) });
        if let Some(error) = failure
            && !session.has_ended()
        {
            session.lose(&error.to_string());
        }
    }
}
