//! Operations that the owner does on a peer's behalf, over a byte stream: TCP between hosts, a Unix socket within one.
//!
//! The owner does them in stream order, straight into and out of the segment, and acknowledges no write.

mod cursor;
mod frame;
#[cfg(feature = "testing")]
pub mod fuzz;
mod heartbeat;
mod poster;
mod responder;
mod sending;
mod setup;
#[cfg(all(test, feature = "testing"))]
mod tests;
mod wire;

pub(super) use poster::Poster;
pub(super) use setup::{TcpRoute, accept, offer};
