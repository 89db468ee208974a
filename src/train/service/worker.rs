//! A worker: a node, and a thread that runs a handler.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::request_queue::{RequestQueue, WorkerRequest};
use super::{Tensors, Verb};
use crate::train::threads::{FOR_EVER, Monitor, patiently, spawn};
use crate::{Config, Deadline, Result};

/// What a handler gives. The caller gets an error's text.
pub type HandlerResult = Result<Tensors, Box<dyn std::error::Error + Send + Sync>>;

/// What a [`Worker`] runs, one request at a time. A closure is a handler that accumulates nothing.
pub trait Handler: Send + 'static {
    /// Answers a call.
    fn call(&mut self, inputs: Tensors) -> HandlerResult;

    /// Returns what the calls of this pass have accumulated, and zeroes it.
    fn end_pass(&mut self) -> HandlerResult {
        Ok(Tensors::new())
    }
}

impl<F: FnMut(Tensors) -> HandlerResult + Send + 'static> Handler for F {
    fn call(&mut self, inputs: Tensors) -> HandlerResult {
        self(inputs)
    }
}

/// Serves calls from any number of [`Client`](super::Client)s, in the order of their arrival.
///
/// A handler's error or panic goes to the caller, and the worker carries on. Dropping it [stops](Self::stop) it.
pub struct Worker {
    requests: RequestQueue,
    has_stopped: Arc<Monitor<bool>>,
}

impl Worker {
    /// Starts serving on `host:port`, and returns. Port 0 takes any free port.
    pub fn start(address: &str, handler: impl FnMut(Tensors) -> HandlerResult + Send + 'static) -> Result<Self> {
        Self::start_with(address, &Config::default(), handler)
    }

    /// As [`start`](Self::start), with settings and any [`Handler`].
    pub fn start_with(address: &str, config: &Config, mut handler: impl Handler) -> Result<Self> {
        let worker = Self { requests: RequestQueue::open(address, config)?, has_stopped: Arc::default() };
        let (requests, has_stopped) = (worker.requests.clone(), worker.has_stopped.clone());
        let serve = move || {
            while let Ok(Some(request)) = patiently(|| requests.next()) {
                answer(&mut handler, request);
            }
            requests.close();
            has_stopped.change(|has_stopped| *has_stopped = true);
        };
        if let Err(error) = spawn("fw-handler", serve) {
            worker.requests.close();
            return Err(error);
        }
        Ok(worker)
    }

    /// What clients connect to.
    pub fn address(&self) -> &str {
        self.requests.node.address()
    }

    /// Waits until the worker has stopped and freed its port. Only [`within`](crate::within) sets a deadline.
    pub fn wait(&self) -> Result<()> {
        self.has_stopped
            .wait_past_close(Deadline::after(FOR_EVER), "the worker to stop", |&mut done| done.then_some(()))
    }

    /// Has the worker stop after the call that it is running, and returns. Calls that were not begun fail.
    pub fn stop(&self) {
        self.requests.stop();
    }
}

fn answer(handler: &mut impl Handler, WorkerRequest { verb, inputs, mut reply }: WorkerRequest) {
    let run = || if verb == Verb::Call { handler.call(inputs) } else { handler.end_pass() };
    reply.send(match catch_unwind(AssertUnwindSafe(run)) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(format!("it panicked: {}", text.unwrap_or("no message")))
        }
    });
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.address()).finish()
    }
}
