//! Flushing queues without their posters.

use super::Session;
use crate::error::Error;
use crate::protocol::QueueState;
use crate::sys::Visitor;

/// A flush of some queues, which the worker takes a step further each time that it asks whether it is done.
pub(super) struct Drain {
    /// Each queue, with the sequence number to reach. That is its number at the first visit, unless one was given.
    pending: Vec<(Visitor<QueueState>, Option<u64>)>,
}

impl Drain {
    pub fn of(queues: Vec<Visitor<QueueState>>) -> Self {
        Self { pending: queues.into_iter().map(|queue| (queue, None)).collect() }
    }

    pub fn up_to(queue: Visitor<QueueState>, sequence: u64) -> Self {
        Self { pending: vec![(queue, Some(sequence))] }
    }

    /// A path that has failed loses the peer of `session`.
    pub fn is_done(&mut self, session: &Session) -> bool {
        let mut failure = None;
        self.pending.retain_mut(|(queue, sequence)| {
            let step = queue.visit(|state| {
                if state.is_stopped() {
                    return Ok(Some(()));
                }
                state.flush_to(*sequence.get_or_insert(state.sequence()))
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
        if let Some(error) = failure
            && !session.has_ended()
        {
            session.lose(&error.to_string());
        }
        self.pending.is_empty()
    }
}
