//! What the protocols of tables, the tensor service and the dataset master share: the framing of messages, the form in
//! which an error travels, and the loop that accepts clients.

mod accept;
mod blocking;
mod error;
mod framing;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;

pub(crate) use accept::{accept_clients, hang_up};
pub(crate) use blocking::{Inbox, Outbox};
pub(crate) use error::{WireError, blame};
pub(crate) use framing::{Assembly, CAPACITY, Chunk, Outgoing};
