//! The C interface. The comments on the exported items become those of `include/farwrite.h`.
//!
//! One rule covers every pointer that a caller passes: it is null, which is an error unless the function says
//! otherwise, or it is valid as described for the length of the call, and no output overlaps another argument.
//! The `unsafe` blocks here rest on that rule. For an `_async` function the call lasts until its future is done or
//! freed, which is all that `'static` means in their signatures.
#![allow(unsafe_code, non_camel_case_types)]

mod arguments;
mod buffer;
mod call;
mod channel;
mod collective;
/// cbindgen:ignore
mod comprex;
mod dataset;
mod event_loop;
mod future;
/// cbindgen:ignore
mod gaspi;
mod gpu;
mod handle;
mod handle_table;
mod job;
mod line;
mod log;
mod master;
mod named;
mod node;
mod notice;
mod outcome;
/// cbindgen:ignore
mod paddle;
mod peer;
mod pending;
mod per_process;
mod pool;
/// cbindgen:ignore
mod python;
mod queue;
mod segment;
mod service;
mod settings;
mod shared;
/// cbindgen:ignore
mod signals;
mod table;
mod weights;
