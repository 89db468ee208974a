//! A lasting connection to etcd, driven by a thread of its own, for callers that block.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use etcd_client::{Client, EventType, WatchOptions};
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::address::EtcdAddress;
use crate::train::threads::{SLICE, lock, spawn};
use crate::{Config, Deadline, Error, Result};

/// How long one server gets for one request, and how long a watch may be silent before its key is read again.
const REQUEST: Duration = Duration::from_secs(10);
/// How long etcd may be out of reach, unless the liveness limit is set.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(100);

pub(super) type Answer<T> = Result<T, etcd_client::Error>;

pub(super) struct Servers {
    addresses: Vec<String>,
    /// Which is in use, and the connection to it.
    current: Mutex<(usize, Option<Client>)>,
}

impl Servers {
    /// Tries one server for at most `limit`. A failure moves on to the next.
    pub async fn ask<T, F>(&self, limit: Duration, request: impl FnOnce(Client) -> F) -> Result<T, String>
    where
        F: Future<Output = Answer<T>>,
    {
        let (turn, client) = lock(&self.current).clone();
        let address = &self.addresses[turn % self.addresses.len()];
        let exchange = async {
            let client = match client {
                Some(client) => client,
                None => Client::connect([address], None).await?,
            };
            Answer::Ok((request(client.clone()).await?, client))
        };
        let (outcome, next) = match timeout(limit, exchange).await {
            Ok(Ok((value, client))) => (Ok(value), (turn, Some(client))),
            Ok(Err(etcd_client::Error::GRpcStatus(status))) => (Err(status.message().to_owned()), (turn + 1, None)),
            Ok(Err(cause)) => (Err(cause.to_string()), (turn + 1, None)),
            Err(_) => (Err("no answer".into()), (turn + 1, None)),
        };
        let mut current = lock(&self.current);
        if current.0 == turn {
            *current = next;
        }
        outcome.map_err(|reason| format!("{address}: {reason}"))
    }
}

/// Ends a task when it is dropped.
pub(super) struct Running(AbortHandle);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(super) struct Etcd {
    pub servers: Arc<Servers>,
    prefix: String,
    patience: Duration,
    /// Cuts every request short.
    stopping: Arc<AtomicBool>,
    runtime: Handle,
    /// The runtime's thread lives as long as this task.
    _life: Running,
}

impl Etcd {
    /// Returns once a server has answered.
    pub fn connect(text: &str, config: &Config, stopping: Arc<AtomicBool>) -> Result<Self> {
        let EtcdAddress { servers, prefix } = EtcdAddress::parse(text)
            .map_err(|reason| Error::InvalidArgument(format!("{text:?} is not a list of etcd servers: {reason}")))?;
        let addresses = servers.iter().map(ToString::to_string).collect();
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::os("start the etcd client", "epoll_create1", cause))?;
        let life = runtime.spawn(std::future::pending::<()>());
        let etcd = Self {
            servers: Arc::new(Servers { addresses, current: Mutex::default() }),
            prefix,
            patience: config.liveness.unwrap_or(PATIENCE),
            stopping,
            runtime: runtime.handle().clone(),
            _life: Running(life.abort_handle()),
        };
        spawn("farwrite-etcd", move || {
            let _ = runtime.block_on(life);
            // A name look-up that is stuck must not hold the thread.
            runtime.shutdown_background();
        })?;
        let key = etcd.key("addr");
        etcd.request(key, |mut client, key| async move { client.get(key, None).await }).map(|_| etcd)
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}/master/{name}", self.prefix)
    }

    pub fn check_running(&self) -> Result<()> {
        if self.stopping.load(Ordering::Relaxed) { Err(Error::Aborted) } else { Ok(()) }
    }

    pub fn start(&self, task: impl Future<Output = ()> + Send + 'static) -> Running {
        Running(self.runtime.spawn(task).abort_handle())
    }

    /// Repeats `request`, server after server, until one answers. So it must do no harm to carry it out twice.
    pub fn request<A, T, F>(&self, argument: A, request: fn(Client, A) -> F) -> Result<T>
    where
        A: Clone + Send + 'static,
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send + 'static,
    {
        let (servers, (tell, told)) = (self.servers.clone(), mpsc::channel());
        // Silent servers must leave time to try the others.
        let limit = REQUEST.min(self.patience / servers.addresses.len() as u32);
        let _asking = self.start(async move {
            loop {
                let argument = argument.clone();
                let outcome = servers.ask(limit, move |client| request(client, argument)).await;
                let is_answer = outcome.is_ok();
                if tell.send(outcome).is_err() || is_answer {
                    return;
                }
                sleep(PAUSE).await;
            }
        });
        let deadline = Deadline::after(self.patience);
        let mut problem = format!("{}: no answer", self.servers.addresses.join(","));
        loop {
            match told.recv_timeout(SLICE) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(reason)) => problem = reason,
                Err(_) => {}
            }
            self.check_running()?;
            deadline.check(|| format!("etcd at {problem}"))?;
        }
    }

    /// Calls `changed` with the value of `key`, now and whenever it is written or deleted, while this lives.
    pub fn watch(&self, key: String, changed: impl Fn(Option<String>) + Send + Sync + 'static) {
        let servers = self.servers.clone();
        self.runtime.spawn(async move {
            let mut known = None;
            let mut note = |pair: Option<&etcd_client::KeyValue>| {
                let version = Some(pair.map(etcd_client::KeyValue::mod_revision));
                if std::mem::replace(&mut known, version) != version {
                    changed(pair.map(|pair| String::from_utf8_lossy(pair.value()).into_owned()));
                }
            };
            loop {
                let key = key.clone();
                let opened = servers.ask(REQUEST, |mut client| async move {
                    let now = client.get(key.as_str(), None).await?;
                    let next = now.header().map_or(0, |header| header.revision() + 1);
                    Ok((client.watch(key, Some(WatchOptions::new().with_start_revision(next))).await?, now))
                });
                if let Ok((mut stream, now)) = opened.await {
                    note(now.kvs().first());
                    while let Ok(Ok(Some(news))) = timeout(REQUEST, stream.message()).await {
                        if let Some(event) = news.events().last() {
                            note(event.kv().filter(|_| event.event_type() == EventType::Put));
                        }
                    }
                }
                sleep(PAUSE).await;
            }
        });
    }
}
