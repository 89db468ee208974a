//! The C interface. The comments on the exported items become those of `include/farwrite.h`.
//!
//! One rule covers every pointer that a caller passes: it is null, which is an error unless the function says
//! otherwise, or it is valid as described for the length of the call, and no output overlaps another argument.
//! The `unsafe` blocks here rest on that rule.
#![allow(unsafe_code, non_camel_case_types)]

mod arguments;
mod buffer;
mod call;
mod channel;
mod collective;
/// cbindgen:ignore
mod comprex;
mod dataset;
/// cbindgen:ignore
mod gaspi;
mod handle;
mod handle_table;
mod job;
mod log;
mod master;
mod named;
mod node;
mod outcome;
/// cbindgen:ignore
mod paddle;
mod peer;
mod per_process;
mod pool;
/// cbindgen:ignore
mod python;
mod queue;
mod segment;
mod service;
mod settings;
/// cbindgen:ignore
mod signals;
mod table;
