//! What a queue's handle names.

use std::sync::Arc;

use super::tickets::{Tickets, fw_ticket};
use crate::ffi::call::{blocking, fw_status};
use crate::ffi::handle::{Object, Remains, fw_handle, get};
use crate::ffi::line::{Line, Place};
use crate::ffi::shared::Shared;
use crate::{Peer, Queue, Result};

pub(in crate::ffi) struct Poster {
    pub(in crate::ffi) queue: Shared<Queue>,
    pub(super) tickets: Tickets,
    /// A notice may wait for the peer's program to read, so it does that here and not in the queue's own line.
    pub(in crate::ffi) notices: Line,
}

impl Object for Poster {
    const KIND: &'static str = "queue";

    fn dispose(self: Arc<Self>, delivers: bool) -> Option<Remains> {
        if delivers {
            return Some(Box::new(self));
        }
        Arc::into_inner(self)?.queue.close_with(Queue::close_in_background)
    }
}

impl Poster {
    pub(super) fn new(mut queue: Queue, peer: &Peer) -> Self {
        let mut steps = queue.steps();
        steps.deliver_on_drop();
        let queue = Shared::new(steps.through(()), queue, peer);
        Self { queue, tickets: Tickets::default(), notices: Line::default() }
    }

    /// Waits for the operations up to `number`.
    pub(super) fn wait(&self, queue: &mut Queue, number: fw_ticket) -> Result<()> {
        while let Some((oldest, ticket)) = self.tickets.oldest(number) {
            queue.wait(ticket)?;
            self.tickets.retire(oldest);
        }
        Ok(())
    }

    pub(super) async fn wait_async(&self, number: fw_ticket) -> Result<()> {
        while let Some((oldest, ticket)) = self.tickets.oldest(number) {
            self.queue.steps(None).wait(ticket).await?;
            self.tickets.retire(oldest);
        }
        Ok(())
    }

    /// Comes before a post that may add tickets.
    #[inline]
    pub(super) fn make_room(&self, queue: &mut Queue) -> Result<()> {
        self.tickets.excess().map_or(Ok(()), |number| self.wait(queue, number))
    }

    /// As [`make_room`](Self::make_room), after the futures that were started earlier have posted.
    pub(super) async fn turn_with_room(&self) -> Result<Place<'_>> {
        let place = self.queue.turn().await?;
        if let Some(number) = self.tickets.excess() {
            self.wait_async(number).await?;
        }
        Ok(place)
    }
}

/// Runs the body of a blocking call on a queue.
#[inline]
pub(in crate::ffi) fn with_poster(
    queue: fw_handle,
    timeout: f64,
    body: impl FnOnce(&Poster, &mut Queue) -> Result<()>,
) -> fw_status {
    blocking(timeout, || {
        let poster = get::<Poster>(queue)?;
        poster.queue.value.with(|queue| body(&poster, queue))
    })
}
