//! A tensor service: a [`Worker`] runs a handler from named tensors to named tensors, and a [`Client`] spreads its
//! calls over workers.
//!
//! ```
//! use farwrite::train::service::{Client, Tensors, Worker};
//!
//! let worker = Worker::start("127.0.0.1:0", |inputs| {
//!     let sum: f32 = inputs.get::<f32>("x")?.iter().sum();
//!     Ok(Tensors::new().with("sum", &[], &[sum])?)
//! })?;
//! let client = Client::connect([worker.address()])?;
//! let outputs = client.call(&Tensors::new().with("x", &[2], &[1.0f32, 2.0])?)?;
//! assert_eq!(outputs.get::<f32>("sum")?, [3.0]);
//! client.stop_all()?;
//! worker.wait()?;
//! # Ok::<(), farwrite::Error>(())
//! ```

mod client;
pub(crate) mod request_queue;
mod tensors;
mod worker;

use serde::{Deserialize, Serialize};

use super::rpc::WireError;
pub use client::{Client, ClientOptions};
pub use tensors::Tensors;
pub use worker::{Handler, HandlerResult, Worker};

/// An empty segment by which a client tells a worker from any other node. It ends in the protocol's version.
const SIGN: &str = "farwrite.service.3";

/// What a client asks of a worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verb {
    Call,
    EndPass,
    Stop,
}

/// A worker answers each client's requests in their order, so a reply needs no number.
type RequestHead = (Verb, tensors::Entries);
type ReplyHead = Result<tensors::Entries, WireError>;
