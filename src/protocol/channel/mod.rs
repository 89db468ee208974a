//! Channels: a ring in the receiver's memory, filled by the sender, with credit going back.
//!
//! [`ring`] says where messages lie, and [`credit`] when a place is free. A channel has one of two forms, which differ
//! in how a message and its credit travel: [`mapped`] or [`written`].

mod credit;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod mapped;
pub(crate) mod ring;
mod written;

pub(crate) use credit::{ReceiveWindow, SendWindow};
pub(crate) use mapped::{MappedReceiver, MappedSender};
pub(crate) use written::{SharedEndpoint, Writes, WrittenReceiver};
