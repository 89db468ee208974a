//! The form of a channel whose sender reaches the ring by remote writes.
//!
//! A message is one or two writes, of which the last notifies. So the ring's counter counts whole messages, and one
//! that is given up half way is never seen. Credit comes back over the far end of the same path, to a counter of the
//! sender's.

use std::sync::{Arc, Mutex};

use super::credit::ReceiveWindow;
use super::ring::{Corrupt, INLINE, Place};
use crate::registry::Entry;
use crate::sys::lock;
use crate::transport::{Capabilities, Endpoint};

/// Up to this size a payload and its header go to the transport together.
const BATCHED: usize = 64 << 10;

/// The writes of one message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    /// One, of the header's line, which holds the payload too.
    Line,
    /// The path would not hold the payload back. So the header is held, and leaves with the payload after it.
    HeaderFirst,
    /// If it `is_held`, the payload waits for the header.
    PayloadFirst { is_held: bool },
}

impl Writes {
    pub fn of(len: usize, path: Option<Capabilities>) -> Self {
        if len <= INLINE {
            Self::Line
        } else if path.is_some_and(|path| len > path.longest_held) {
            Self::HeaderFirst
        } else {
            Self::PayloadFirst { is_held: len <= BATCHED }
        }
    }
}

/// The far end of a channel's path, until that is stopped.
pub(crate) type SharedEndpoint = Arc<Mutex<Option<Box<dyn Endpoint>>>>;

/// How a receiver finds messages and returns credit when they come by remote writes.
pub(crate) struct WrittenReceiver {
    /// Declared first, so that it stops before the ring's memory and counter go.
    pub endpoint: SharedEndpoint,
    pub ring: Arc<Entry>,
    pub credit_slot: u32,
}

impl WrittenReceiver {
    #[inline(always)]
    pub fn peek(&self, window: &ReceiveWindow) -> Result<Option<Place>, Corrupt> {
        // The bytes of a remote write may land in any order, so only its notification says that a header is whole.
        if self.ring.counters.get(0) <= window.consumed() {
            return Ok(None);
        }
        window.look(1)?.ok_or(Corrupt).map(Some)
    }

    /// If the path has no room, the credit stays owed. The next read tries again before it sleeps.
    pub fn return_credit(&self, window: &mut ReceiveWindow) {
        let is_sent = match &mut *lock(&self.endpoint) {
            Some(endpoint) => endpoint.send_credit(self.credit_slot, window.owed()),
            None => true,
        };
        if is_sent {
            window.credit_sent();
        }
    }
}
