//! Connections between nodes: the handshake, name look-up, revocation and liveness.
//!
//! Each pair of nodes has one [`Session`], with a control socket on which both send [messages](message). Two threads
//! serve all sessions: the progress thread, which never blocks, and the worker, which takes whatever might.

mod address;
mod core;
mod dial;
mod directory;
mod exit;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
pub(crate) mod handshake;
pub(crate) mod jobs;
mod lane;
mod lanes;
mod liveness;
mod mailbox;
pub(crate) mod message;
mod negotiate;
#[cfg_attr(not(feature = "train"), allow(dead_code, reason = "only tables and services have any"))]
pub(crate) mod obligations;
mod open;
mod peers;
mod progress;
mod quarantine;
mod secret;
mod serve;
mod session;
mod shutdown;
mod wire;
mod worker;

pub(crate) use dial::{Callee, connect};
pub(crate) use lane::{Lane, OpenedRing};
pub(crate) use mailbox::Claim;
pub(crate) use quarantine::release;
pub(crate) use serve::Inbound;
pub(crate) use session::{Path, Session};

pub(crate) use self::core::Core;
#[cfg(feature = "ffi")]
pub(crate) use self::exit::close_all;
