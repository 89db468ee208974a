//! The numbers that C is given for a queue's tickets, since a Rust ticket cannot be checked when it comes back.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::sys::lock;
use crate::{Error, Result, Ticket};

/// Stands for all that a queue had posted when it was given.
pub type fw_ticket = u64;

/// Tickets that are kept before the oldest is waited for. It is above the depth of any queue.
const MOST_PENDING: u64 = 1 << 15;

/// It has a lock of its own, which no wait holds. So a poll can note its post while another thread has the queue.
#[derive(Default)]
pub(super) struct Tickets(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    /// Of the operations on local segments. The others are done when their call returns.
    tickets: VecDeque<Ticket>,
    /// The number of the one before the first of those.
    retired: fw_ticket,
}

impl Pending {
    fn last(&self) -> fw_ticket {
        self.retired + self.tickets.len() as u64
    }
}

impl Tickets {
    /// Notes a post, with its ticket if it may still be using local memory, and gives the number that covers it.
    #[inline]
    pub fn add(&self, ticket: Option<Ticket>) -> fw_ticket {
        let mut pending = lock(&self.0);
        pending.tickets.extend(ticket);
        pending.last()
    }

    pub fn last(&self) -> fw_ticket {
        lock(&self.0).last()
    }

    pub fn check(&self, number: fw_ticket) -> Result<()> {
        if number > self.last() {
            return Err(Error::InvalidArgument(format!("this queue has given no ticket {number}")));
        }
        Ok(())
    }

    /// The number to wait for before a post, if too many are kept.
    #[inline]
    pub fn excess(&self) -> Option<fw_ticket> {
        let pending = lock(&self.0);
        pending.last().checked_sub(MOST_PENDING).filter(|&number| number > pending.retired)
    }

    /// The oldest ticket up to `number` that is not known to be done, with its own number.
    pub fn oldest(&self, number: fw_ticket) -> Option<(fw_ticket, Ticket)> {
        let pending = lock(&self.0);
        let ticket = pending.tickets.front().filter(|_| pending.retired < number)?;
        Some((pending.retired + 1, *ticket))
    }

    /// Forgets the tickets up to `number`, which are done.
    pub fn retire(&self, number: fw_ticket) {
        let mut pending = lock(&self.0);
        let count = number.saturating_sub(pending.retired);
        pending.tickets.drain(..count as usize);
        pending.retired += count;
    }
}
