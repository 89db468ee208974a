//! Jobs: `farwrite run`, launchers, rendezvous and the barrier.
//!
//! Tests that need other programs, namespaces or a guest are ignored here, and run by the checks in `ci/`.
#![cfg(feature = "cli")]

mod barrier;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(feature = "verbs")]
mod guest;
#[cfg(feature = "verbs")]
mod guest_pair;
mod join;
mod launchers;
mod local;
mod long_lived;
mod mixed;
mod namespaces;
mod ordeal;
mod ranks;
mod run;
mod scale;
mod successive;
mod two_links;
#[cfg(feature = "verbs")]
mod two_wires;
