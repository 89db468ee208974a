//! Operations that the owner does on a peer's behalf, over a byte stream: TCP between hosts, a pipe within one.
//!
//! The owner does them in stream order, straight into and out of the segment, and acknowledges no write.

mod conduit;
mod cursor;
mod frame;
#[cfg(feature = "testing")]
pub mod fuzz;
mod heartbeat;
mod pipe;
mod poster;
mod responder;
mod sending;
mod setup;
mod tcp;
#[cfg(all(test, feature = "testing"))]
mod tests;
mod watch;
mod wire;

pub(super) use poster::Poster;
pub(super) use setup::{TcpRoute, accept, offer};
