//! The keys in etcd that the masters of one dataset and their clients share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use etcd_client::Client;

use crate::address::EtcdAddress;
use crate::etcd::{Answer, Etcd};
use crate::{Config, Error, Result};

/// How long etcd may be out of reach, unless the liveness limit is set.
const PATIENCE: Duration = Duration::from_secs(30);

/// The keys under `PREFIX/master/`, with the connection that reaches them. Each master and each client has its own.
pub(super) struct Keyspace {
    pub etcd: Etcd,
    prefix: String,
    patience: Duration,
    /// Set when the master is dropped, which cuts every request short.
    stopping: Arc<AtomicBool>,
}

impl Keyspace {
    /// Returns once a server has answered.
    pub fn connect(text: &str, config: &Config, stopping: Arc<AtomicBool>) -> Result<Self> {
        let EtcdAddress { servers, prefix } = EtcdAddress::parse(text)
            .map_err(|reason| Error::InvalidArgument(format!("{text:?} is not a list of etcd servers: {reason}")))?;
        let patience = config.liveness.unwrap_or(PATIENCE);
        let keyspace = Self { etcd: Etcd::start(&servers)?, prefix, patience, stopping };
        let key = keyspace.key("addr");
        keyspace.ask(|mut client| async move { client.get(key, None).await })?;
        Ok(keyspace)
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}/master/{name}", self.prefix)
    }

    pub fn check_running(&self) -> Result<()> {
        if self.stopping.load(Ordering::Relaxed) { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Repeats `request` until a server answers, so it must do no harm to carry it out twice.
    pub fn ask<T, F>(&self, request: impl FnOnce(Client) -> F + Clone + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Answer<T>> + Send,
    {
        self.etcd.ask_until_answered(self.patience, || self.check_running(), request)
    }
}
