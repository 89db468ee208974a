//! The dataset master and its client.

mod client;
mod connection;
#[cfg(feature = "etcd")]
mod election;
#[cfg(feature = "etcd")]
mod keyspace;
mod leadership;
mod plan;
mod protocol;
mod server;
mod state;
mod store;
mod tasks;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

pub use client::{MasterClient, Pass};
pub use protocol::MasterStatus;
pub use state::DroppedTask;
pub use tasks::{Lease, Outcome, TaskQueue};

use self::leadership::Leadership;
use self::store::{Directory, Nowhere, Store};
use super::{Owner, check_range};
use crate::train::threads::spawn;
use crate::{Config, Error, Node, Result};

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every length is known")
}

#[cfg(not(feature = "etcd"))]
fn without_etcd() -> Error {
    Error::Unavailable("this build of farwrite cannot use etcd; build it with `--features etcd`".into())
}

/// Where a [`Master`] keeps its state.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// Nowhere: it ends with the master.
    #[default]
    Memory,
    /// In this directory, which is made if need be. One master uses it at a time.
    Directory(PathBuf),
    /// In etcd, given as `host:port,host:port` and perhaps `/prefix`. One master leads, and any others stand by.
    /// It needs the feature `etcd`.
    Etcd(String),
}

/// The settings of a [`Master`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MasterOptions {
    /// Default: memory.
    pub storage: Storage,
    /// The most chunks in a task. It counts when the dataset is set. Default: 10.
    pub chunks_per_task: usize,
    /// How long a trainer may hold a task. Default: 20 minutes.
    pub task_timeout: Duration,
    /// A task that fails more often than this is dropped from its pass. Default: 3.
    pub max_failures: u32,
    /// With etcd, how long after the leader falls silent a standby takes over, in whole seconds. Default: 10.
    pub takeover: Duration,
    /// The settings of its node. The transport is always TCP.
    pub config: Config,
}

impl Default for MasterOptions {
    fn default() -> Self {
        Self {
            storage: Storage::Memory,
            chunks_per_task: 10,
            task_timeout: Duration::from_secs(20 * 60),
            max_failures: 3,
            takeover: Duration::from_secs(10),
            config: Config::default(),
        }
    }
}

/// Cuts RecordIO files into tasks and leases them to each [`MasterClient`], on threads of its own, until it is dropped.
///
/// Every record is delivered at least once a pass, and exactly once when nothing fails, unless its task is dropped.
pub struct Master {
    node: Node,
    stopping: Arc<AtomicBool>,
    failure: Arc<OnceLock<Error>>,
    thread: Option<JoinHandle<()>>,
    owner: Owner,
}

impl Master {
    /// Listens on `host:port` and goes on from the stored state, if there is any.
    ///
    /// With etcd it returns once etcd has answered, as a standby that leads when no other master does.
    pub fn start(address: &str, options: MasterOptions) -> Result<Self> {
        check_range("the number of chunks in a task", options.chunks_per_task, u32::MAX as usize)?;
        check_range("the seconds before a takeover", options.takeover.as_secs() as usize, 86_400)?;
        if options.task_timeout.is_zero() {
            return Err(Error::InvalidArgument("the task time-out must be more than zero".into()));
        }
        let (node, stopping) = (protocol::listen(address, &options.config)?, Arc::new(AtomicBool::new(false)));
        let own = node.clone();
        let alone = |store: Box<dyn Store>, node: Node| {
            let leadership = Leadership::begin(store, &node, &options)?;
            Ok::<Box<dyn FnOnce() -> Error + Send>, Error>(Box::new(move || server::serve(&node, leadership)))
        };
        let run = match &options.storage {
            Storage::Memory => alone(Box::new(Nowhere), own)?,
            Storage::Directory(path) => alone(Box::new(Directory::open(path)?), own)?,
            #[cfg(feature = "etcd")]
            Storage::Etcd(servers) => {
                let candidate = election::Candidate::new(servers, own, options.clone(), stopping.clone())?;
                Box::new(move || candidate.run())
            }
            #[cfg(not(feature = "etcd"))]
            Storage::Etcd(_) => return Err(without_etcd()),
        };
        let failure = Arc::new(OnceLock::new());
        let (own, outcome) = (node.clone(), failure.clone());
        let thread = spawn("farwrite-master", move || {
            let _ = outcome.set(run());
            own.abort();
        })?;
        Ok(Self { node, stopping, failure, thread: Some(thread), owner: Owner::here() })
    }

    /// What clients connect to.
    pub fn address(&self) -> &str {
        self.node.address()
    }

    /// Fails if the master has stopped, because it could not read or save its state.
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.owner.check("master").is_err() {
            return std::mem::forget(thread);
        }
        self.stopping.store(true, Ordering::Relaxed);
        self.node.abort();
        let _ = thread.join();
        self.node.close();
    }
}

impl fmt::Debug for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Master").field(&self.address()).finish()
    }
}
