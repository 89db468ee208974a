//! Connections between nodes: the handshake, look-ups, revocation and liveness. No operation passes through here.
//!
//! Each pair of nodes has one [`Session`], with a [control socket](socket) on which both send [messages](message). Two
//! threads serve all sessions: the progress thread, which never blocks, and the worker, which takes whatever might.
//!
//! The modules are listed from the bottom up, and each uses only those of its own group and of earlier ones.

// What knows no peer.
mod address;
mod context;
mod gpu_work;
mod handshake;
mod linger;
mod links;
mod listener;
pub(crate) mod message;
#[cfg_attr(not(feature = "train"), allow(dead_code, reason = "only tables and services have any"))]
pub(crate) mod obligations;
mod secret;
mod socket;
mod worker;

// One connection.
mod dialler;
mod session;

// The parts of one peer.
mod data_sockets;
mod drain;
mod endpoints;
mod exports;
mod generations;
mod gpu_imports;
mod gpu_path;
pub(crate) mod gpu_route;
mod imports;
mod inbound;
mod mailbox;
mod mappings;
mod quarantine;
mod queues;
mod rails;
mod windows;

// One peer as a whole.
mod gpu_setup;
mod keeper;
mod negotiate;
mod open;
mod peer;
mod queue_setup;
mod rejoin;

// All the peers of a node.
mod core;
pub(crate) mod jobs;
mod notices;
mod peers;

// What drives a node.
mod claim;
mod connect;
mod exit;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod lifecycle;
mod progress;
mod receive;
mod requests;
mod start;
#[cfg(test)]
mod tests;

pub(crate) use claim::Claim;
pub(crate) use connect::{Callee, connect};
pub(crate) use context::Context;
pub(crate) use data_sockets::NewSocket;
pub(crate) use inbound::Inbound;
pub(crate) use open::Opening;
pub(crate) use peer::PeerState;
pub(crate) use queue_setup::{OpenedRing, open_channel, open_queue};
pub(crate) use queues::{OpenQueue, queue_closed};
pub use rails::Rail;
pub(crate) use session::Session;
pub(crate) use start::start;

pub(crate) use self::core::Core;
#[cfg(feature = "ffi")]
pub(crate) use self::exit::close_all;
