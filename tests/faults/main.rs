//! Faults of the host and of strangers, the stated limits, and the chaos test.
//!
//! Tests that need root, a device or gigabytes are marked as ignored here, and the checks in ci/ run them.

mod chaos;
mod events;
mod huge;
mod isolation;
#[cfg(feature = "testing")]
mod limits;
mod listener;
mod resources;
mod support;
