//! Connections between nodes: the handshake, name look-up, revocation and liveness.
//!
//! Each pair of nodes has one [`Session`], with a control socket on which both send [messages](message). Two threads
//! serve all sessions: the progress thread, which never blocks, and the worker, which takes whatever might.

mod address;
mod core;
mod dial;
mod endpoints;
mod exit;
mod exports;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
pub(crate) mod handshake;
mod imports;
mod inbound;
pub(crate) mod jobs;
mod liveness;
mod mailbox;
pub(crate) mod message;
mod negotiate;
#[cfg_attr(not(feature = "train"), allow(dead_code, reason = "only tables and services have any"))]
pub(crate) mod obligations;
mod open;
mod peers;
mod progress;
mod queue_handle;
mod queues;
mod requests;
mod secret;
mod session;
mod shutdown;
mod socket;
mod worker;

pub(crate) use dial::{Callee, connect};
pub(crate) use exports::release;
pub(crate) use inbound::Inbound;
pub(crate) use mailbox::Claim;
pub(crate) use queue_handle::{OpenedRing, QueueHandle};
pub(crate) use session::Session;

pub(crate) use self::core::Core;
#[cfg(feature = "ffi")]
pub(crate) use self::exit::close_all;
