//! Rank 0's address under a key in etcd.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, PutOptions, Txn, TxnOp};

use crate::address::{Endpoint, EtcdAddress};
use crate::job::waits::GLANCE;
use crate::sys::thread::spawn_scoped;
use crate::{Deadline, Error, Result};

/// How long one server gets for one request.
const REQUEST: Duration = Duration::from_secs(5);

pub(super) struct Key {
    servers: Vec<Endpoint>,
    /// Counts failures, so that each moves on to the next server.
    turn: AtomicUsize,
    name: String,
}

impl Key {
    pub fn new(address: &EtcdAddress, identity: &str) -> Self {
        let prefix = if address.prefix.is_empty() { "/farwrite" } else { &address.prefix };
        Self {
            servers: address.servers.clone(),
            turn: AtomicUsize::new(0),
            name: format!("{prefix}/rendezvous/1/{identity}"),
        }
    }

    pub fn read(&self, remaining: Duration) -> Result<Option<String>> {
        self.request(remaining, async |client| {
            let found = client.get(self.name.as_str(), None).await?;
            Ok(found.kvs().first().map(|pair| String::from_utf8_lossy(pair.value()).into_owned()))
        })
    }

    /// The key expires with the meeting's deadline, in case rank 0 is killed.
    pub fn write(&self, address: &str, remaining: Duration) -> Result<()> {
        self.request(remaining, async |client| {
            let lease = client.lease_grant(remaining.as_secs().min(86_400) as i64 + 5, None).await?;
            client.put(self.name.as_str(), address, Some(PutOptions::new().with_lease(lease.id()))).await.map(drop)
        })
    }

    pub fn remove(&self, address: &str) {
        let ours = Compare::value(self.name.as_str(), CompareOp::Equal, address);
        let removal = Txn::new().when([ours]).and_then([TxnOp::delete(self.name.as_str(), None)]);
        let _ = self.request(Duration::from_secs(1), async |client| client.txn(removal).await.map(drop));
    }

    fn request<T: Send>(
        &self,
        remaining: Duration,
        ask: impl AsyncFnOnce(&mut Client) -> Result<T, etcd_client::Error> + Send,
    ) -> Result<T> {
        let server = &self.servers[self.turn.load(Ordering::Relaxed) % self.servers.len()];
        aside(|is_unwanted| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|cause| Error::os("start the etcd client", "epoll_create1", cause))?;
            let outcome = runtime.block_on(async {
                let exchange = async { ask(&mut Client::connect([server.to_string()], None).await?).await };
                let (mut exchange, deadline) = (std::pin::pin!(exchange), Deadline::after(remaining.min(REQUEST)));
                loop {
                    let outcome = tokio::time::timeout(deadline.remaining().min(GLANCE), &mut exchange).await;
                    if outcome.is_ok() || deadline.remaining().is_zero() || is_unwanted.load(Ordering::Relaxed) {
                        break outcome;
                    }
                }
            });
            // A name look-up that is stuck must not hold us.
            runtime.shutdown_background();
            let reason = match outcome {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(etcd_client::Error::GRpcStatus(status))) => status.message().to_owned(),
                Ok(Err(cause)) => cause.to_string(),
                Err(_) => "no answer".into(),
            };
            self.turn.fetch_add(1, Ordering::Relaxed);
            Err(Error::Unavailable(format!("cannot use etcd at {server}: {reason}")))
        })
    }
}

/// Runs `body` on a thread of its own, because the caller's may already belong to a runtime. An interruption of the
/// caller sets the flag that `body` is given.
fn aside<T: Send>(body: impl FnOnce(&AtomicBool) -> Result<T> + Send) -> Result<T> {
    let (is_unwanted, (give, take)) = (&AtomicBool::new(false), mpsc::channel());
    std::thread::scope(|scope| {
        spawn_scoped(scope, "farwrite-etcd", move || drop(give.send(body(is_unwanted))))?;
        loop {
            match take.recv_timeout(GLANCE) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome.expect("the thread has panicked"),
            }
            if Deadline::after(REQUEST).check(String::new) == Err(Error::Interrupted) {
                is_unwanted.store(true, Ordering::Relaxed);
                return Err(Error::Interrupted);
            }
        }
    })
}
