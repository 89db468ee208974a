//! Protocols over the transports.

pub(crate) mod channel;
pub(crate) mod queue;
