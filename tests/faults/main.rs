//! Faults of the host and of strangers, the stated limits, and the chaos test.
//!
//! Tests that need root or a device are marked as ignored here, and the checks in ci/ run them.

mod chaos;
#[cfg(feature = "train")]
mod churn;
mod events;
mod holdings;
mod isolation;
#[cfg(feature = "verbs")]
mod libibverbs;
#[cfg(feature = "testing")]
mod limits;
mod listener;
mod paths;
mod relay;
mod resources;
mod support;
mod unwinds;
