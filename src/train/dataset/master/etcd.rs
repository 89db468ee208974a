//! A lasting connection to etcd, driven by a thread of its own, for callers that block.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use etcd_client::{Client, EventType, WatchOptions};
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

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

/// Splits `host:port,host:port/prefix`, where each part may start with `http://`, and the first with `etcd://`.
fn parse(text: &str) -> Result<(Vec<String>, String), String> {
    let without = |text: &'_ str, scheme: &str| -> String {
        let text = text.trim();
        let has_it = text.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
        text[if has_it { scheme.len() } else { 0 }..].into()
    };
    let (mut addresses, mut prefix) = (Vec::new(), String::new());
    for part in without(text, "etcd://").split(',').map(|part| without(part, "http://")) {
        if part.contains("://") {
            return Err("only plain http is supported".into());
        }
        let (address, path) = part.split_once('/').unwrap_or((&part, ""));
        let is_host =
            |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_[:]".contains(c));
        if !address
            .rsplit_once(':')
            .is_some_and(|(host, port)| is_host(host) && port.parse().is_ok_and(|port: u16| port > 0))
        {
            return Err(format!("{address:?} is not host:port"));
        }
        if !prefix.is_empty() {
            return Err("the prefix comes after the last server".into());
        }
        prefix = path.split('/').filter(|step| !step.is_empty()).flat_map(|step| ["/", step]).collect();
        addresses.push(address.into());
    }
    Ok((addresses, prefix))
}

impl Etcd {
    /// Returns once a server has answered.
    pub fn connect(text: &str, config: &Config, stopping: Arc<AtomicBool>) -> Result<Self> {
        let (addresses, prefix) = parse(text)
            .map_err(|reason| Error::InvalidArgument(format!("{text:?} is not a list of etcd servers: {reason}")))?;
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::System(format!("cannot start the etcd client: {cause}")))?;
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

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn lists_are_read_as_paddle_and_etcdctl_write_them() {
        let both = |prefix: &str| Ok((vec!["a:1".to_owned(), "[::1]:2".to_owned()], prefix.to_owned()));
        assert_eq!(parse("a:1,[::1]:2"), both(""));
        assert_eq!(parse(" http://a:1/ , HTTP://[::1]:2/ "), both(""));
        assert_eq!(parse("etcd://a:1,[::1]:2/jobs/7/"), both("/jobs/7"));
        for bad in ["", "a", "a:0", "a:1,", "https://a:1", "a b:1", "a:1/x,b:2"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
