//! The etcd client of the rendezvous and of the dataset master.
#![cfg_attr(not(feature = "train"), allow(dead_code, reason = "only the dataset master retries, watches and renews"))]

mod servers;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use etcd_client::{Client, EventType, KeyValue, WatchOptions};
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::address::Endpoint;
use crate::error::{Error, Result};
use crate::sys::{Deadline, thread};
pub(crate) use servers::Answer;
use servers::Servers;

/// The longest that one server gets for a request that is repeated. A watch that is silent for this long reads its key
/// again.
const REQUEST: Duration = Duration::from_secs(10);
/// The pause before a request or a watch that failed is made again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The pause before a renewal that failed is made again. It is short, because the lease is running out.
const RENEWAL_PAUSE: Duration = Duration::from_millis(50);
/// How often a caller that waits for an answer checks whether it should stop.
const SLICE: Duration = Duration::from_millis(50);

/// A connection to an etcd cluster, for callers that block.
///
/// It owns a thread with an async runtime, on which all requests run. The caller's own thread cannot be used for that,
/// because it may already belong to another runtime. Dropping this ends the thread and every watch and renewal.
pub(crate) struct Etcd {
    servers: Arc<Servers>,
    runtime: Handle,
    /// The runtime's thread lives as long as this task.
    _life: Task,
}

/// Work that goes on in the background until this handle is dropped.
pub(crate) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Etcd {
    /// Starts the thread. No server is contacted before the first request.
    pub fn start(servers: &[Endpoint]) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::os("start the etcd client", "epoll_create1", cause))?;
        let life = runtime.spawn(std::future::pending::<()>());
        let etcd = Self {
            servers: Arc::new(Servers::new(servers)),
            runtime: runtime.handle().clone(),
            _life: Task(life.abort_handle()),
        };
        thread::spawn("farwrite-etcd", move || {
            let _ = runtime.block_on(life);
            // A name look-up that is stuck must not hold the thread.
            runtime.shutdown_background();
        })?;
        Ok(etcd)
    }

    /// Gives one server `limit` to answer `request`, even if the caller's deadline has passed. It can be interrupted.
    ///
    /// If the server does not answer, the error is [`Error::Unavailable`], and the next server is asked next time.
    pub fn ask_once<T, F>(&self, limit: Duration, request: impl FnOnce(Client) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send,
    {
        let check_interruption = || match Deadline::after(Duration::MAX).check(String::new) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            _ => Ok(()),
        };
        let outcome = self.attempt(limit, request, check_interruption)?;
        outcome.map_err(|problem| Error::Unavailable(format!("cannot use etcd at {problem}")))
    }

    /// Repeats `request`, server after server, until one answers, `patience` runs out or `check_running` fails.
    ///
    /// A server may carry out a request whose answer is lost, so it must do no harm to carry it out twice.
    pub fn ask_until_answered<T, F>(
        &self,
        patience: Duration,
        check_running: impl Fn() -> Result<()>,
        request: impl FnOnce(Client) -> F + Clone + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send,
    {
        let addresses = self.servers.addresses();
        // Silent servers must leave time to try the others.
        let limit = REQUEST.min(patience / addresses.len() as u32);
        let deadline = Deadline::after(patience);
        let mut problem = format!("{}: no answer", addresses.join(","));
        loop {
            let check = || {
                check_running()?;
                deadline.check(|| format!("etcd at {problem}"))
            };
            match self.attempt(limit, request.clone(), check)? {
                Ok(value) => return Ok(value),
                Err(latest) => problem = latest,
            }
            check_running()?;
            deadline.pause(RETRY_PAUSE, || format!("etcd at {problem}"))?;
        }
    }

    /// Asks one server and waits for the outcome. If `check` fails meanwhile, the request is given up with that error.
    fn attempt<T, F>(
        &self,
        limit: Duration,
        request: impl FnOnce(Client) -> F + Send + 'static,
        check: impl Fn() -> Result<()>,
    ) -> Result<Result<T, String>>
    where
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send,
    {
        let servers = self.servers.clone();
        let (sender, receiver) = mpsc::channel();
        let _asking = self.spawn(async move {
            let outcome = servers.ask(limit, request).await;
            let _ = sender.send(outcome);
        });
        loop {
            match receiver.recv_timeout(SLICE) {
                Ok(outcome) => return Ok(outcome),
                Err(RecvTimeoutError::Timeout) => check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(Err(format!("{}: the client has panicked", self.servers.addresses().join(","))));
                }
            }
        }
    }

    /// Calls `changed` with the value of `key`, now and whenever the key is written or deleted, until this is dropped.
    pub fn watch(&self, key: String, changed: impl Fn(Option<String>) + Send + Sync + 'static) {
        let servers = self.servers.clone();
        self.runtime.spawn(async move {
            // A key is read again whenever its watch is reopened, and that must not count as a change.
            let mut reported = None;
            let mut report = |pair: Option<&KeyValue>| {
                let revision = pair.map(KeyValue::mod_revision);
                if reported != Some(revision) {
                    reported = Some(revision);
                    changed(pair.map(text_of));
                }
            };
            loop {
                let key = key.clone();
                let opening = servers.ask(REQUEST, |mut client| async move {
                    let now = client.get(key.as_str(), None).await?;
                    let next = now.header().map_or(0, |header| header.revision() + 1);
                    let events = client.watch(key, Some(WatchOptions::new().with_start_revision(next))).await?;
                    Ok((now, events))
                });
                if let Ok((now, mut events)) = opening.await {
                    report(now.kvs().first());
                    while let Ok(Ok(Some(batch))) = timeout(REQUEST, events.message()).await {
                        match batch.events().last() {
                            Some(event) if event.event_type() == EventType::Put => report(event.kv()),
                            Some(_) => report(None),
                            None => {}
                        }
                    }
                }
                sleep(RETRY_PAUSE).await;
            }
        });
    }

    /// Keeps renewing a lease that was granted for `life`. It calls `expired` if etcd says that the lease has run out.
    pub fn keep_alive(&self, lease: i64, life: Duration, expired: impl FnOnce() + Send + 'static) -> Task {
        let servers = self.servers.clone();
        self.spawn(async move {
            loop {
                let renewal = servers.ask(life / 3, |mut client| async move {
                    match client.lease_keep_alive(lease).await {
                        Ok(_) => Ok(true),
                        Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(false),
                        Err(cause) => Err(cause),
                    }
                });
                match renewal.await {
                    Ok(true) => sleep(life / 4).await,
                    Ok(false) => return expired(),
                    Err(_) => sleep(RENEWAL_PAUSE).await,
                }
            }
        })
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(self.runtime.spawn(work).abort_handle())
    }
}

/// The value of a key, as text.
pub(crate) fn text_of(pair: &KeyValue) -> String {
    String::from_utf8_lossy(pair.value()).into_owned()
}
