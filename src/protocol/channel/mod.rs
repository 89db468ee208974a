//! Channels.

pub(crate) mod ring;
