//! Operations that the owner does on a peer's behalf, over a byte stream: TCP between hosts, a Unix socket within one.
//!
//! The owner does them in stream order, straight into and out of the segment, and acknowledges no write.

pub(crate) mod frame;
mod heartbeat;
mod poster;
mod responder;
mod wire;

pub(crate) use heartbeat::{Liveness, Outage};
pub(crate) use poster::Poster;
pub(crate) use responder::Responder;
pub(crate) use wire::SMALL;
