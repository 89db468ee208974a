//! Masters that share an etcd: who leads, and the state that only the leader can write.
//!
//! The leader is whoever made `/master/lock`, which lasts as long as its etcd lease. Each write is a transaction on
//! the condition that the lock is still that one. The stored form of the state lies in pieces under
//! `/master/state/GENERATION/`, and `/master/state` names the generation, so that a new snapshot takes effect at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, PutOptions, Txn, TxnOp};

use super::keyspace::Keyspace;
use super::leadership::Leadership;
use super::state::State;
use super::store::Store;
use super::{MasterOptions, server};
use crate::etcd::Task;
use crate::train::disk::corrupt;
use crate::train::threads::SLICE;
use crate::{Error, Node, Result};

const HEAD: &str = "farwrite-master 1 ";
/// etcd refuses a request of more than 1.5 MiB.
const PIECE: usize = 512 << 10;
/// How long a master that steps down waits for etcd to free the lock.
const RESIGNATION: Duration = Duration::from_secs(2);

/// A master that keeps its state in etcd, whether it leads or stands by. The master's thread owns it.
pub(super) struct Candidate {
    keyspace: Arc<Keyspace>,
    node: Node,
    options: MasterOptions,
    /// Whether nobody holds the lock, as a watch last saw it.
    is_vacant: Arc<AtomicBool>,
}

impl Candidate {
    pub fn new(servers: &str, node: Node, options: MasterOptions, stopping: Arc<AtomicBool>) -> Result<Self> {
        let keyspace = Arc::new(Keyspace::connect(servers, node.config(), stopping)?);
        let is_vacant = Arc::new(AtomicBool::new(false));
        let seen = is_vacant.clone();
        keyspace.etcd.watch(keyspace.key("lock"), move |holder| seen.store(holder.is_none(), Relaxed));
        Ok(Self { keyspace, node, options, is_vacant })
    }

    /// Leads whenever it can, until it is stopped or finds state that it cannot read.
    pub fn run(self) -> Error {
        loop {
            match self.lead_once() {
                error @ (Error::Unavailable(_) | Error::Timeout { .. }) => {
                    tracing::warn!("the master at {} stands by: {error}", self.node.address());
                }
                error => return error,
            }
        }
    }

    /// Waits until it is elected, serves until that leadership ends, and returns why it did.
    fn lead_once(&self) -> Error {
        let begun = self.win().and_then(|seat| Leadership::begin(Box::new(seat), &self.node, &self.options));
        match begun {
            Ok(leadership) => server::serve(&self.node, leadership),
            Err(error) => error,
        }
    }

    fn win(&self) -> Result<Seat> {
        loop {
            self.keyspace.check_running()?;
            if self.is_vacant.load(Relaxed)
                && let Some(seat) = Seat::claim(&self.keyspace, self.node.address(), self.options.takeover)?
            {
                return Ok(seat);
            }
            std::thread::sleep(SLICE);
        }
    }
}

/// The lock in etcd while this master holds it, and the [`Store`] that only its holder can write.
///
/// The [`Leadership`] owns it. Dropping it frees the lock, so that a standby can take over at once.
struct Seat {
    keyspace: Arc<Keyspace>,
    lease: i64,
    /// The revision at which the lock was made.
    fence: i64,
    /// The revision of the latest write.
    revision: i64,
    /// The generation of the state that is being written, and how many pieces it has.
    generation: String,
    pieces: u64,
    has_expired: Arc<AtomicBool>,
    _renewal: Task,
}

impl Seat {
    /// Tries to make the lock, with a lease that lasts for `life`. It gives `None` if another master has the lock.
    fn claim(keyspace: &Arc<Keyspace>, address: &str, life: Duration) -> Result<Option<Self>> {
        let seconds = life.as_secs() as i64;
        let lease = keyspace.ask(move |mut client| async move { client.lease_grant(seconds, None).await })?.id();
        let has_expired = Arc::new(AtomicBool::new(false));
        let flag = has_expired.clone();
        let mut seat = Self {
            keyspace: keyspace.clone(),
            lease,
            fence: 0,
            revision: 0,
            generation: String::new(),
            pieces: 0,
            has_expired,
            _renewal: keyspace.etcd.keep_alive(lease, life, move || flag.store(true, Relaxed)),
        };
        let lock = keyspace.key("lock");
        let is_free = Compare::create_revision(lock.as_str(), CompareOp::Equal, 0);
        seat.transact(Txn::new().when([is_free]).and_then([seat.put_while_leading("lock", address)]))?;
        // A transaction that was repeated fails although its first try won, so read the key to learn who holds it.
        let Some(held) = seat.get(lock, GetOptions::new())?.pop().filter(|held| held.lease() == lease) else {
            return Ok(None);
        };
        seat.fence = held.mod_revision();
        seat.revision = seat.fence;
        Ok(Some(seat))
    }

    fn put_while_leading(&self, name: &str, value: &str) -> TxnOp {
        TxnOp::put(self.keyspace.key(name), value, Some(PutOptions::new().with_lease(self.lease)))
    }

    fn get(&self, key: String, options: GetOptions) -> Result<Vec<KeyValue>> {
        self.keyspace.ask(|client| async move {
            Ok(client.kv_client().max_decoding_message_size(usize::MAX).get(key, Some(options)).await?.take_kvs())
        })
    }

    fn transact(&self, transaction: Txn) -> Result<etcd_client::TxnResponse> {
        self.keyspace.ask(|mut client| async move { client.txn(transaction).await })
    }

    fn write(&mut self, operations: Vec<TxnOp>) -> Result<()> {
        let still_leads = Compare::mod_revision(self.keyspace.key("lock"), CompareOp::Equal, self.fence);
        // A try that was given up may yet be carried out, and must not undo a later snapshot.
        let is_in_turn = Compare::mod_revision(self.keyspace.key("state"), CompareOp::Less, self.revision + 1);
        let outcome = self.transact(Txn::new().when([still_leads, is_in_turn]).and_then(operations))?;
        if !outcome.succeeded() {
            return Err(Error::Unavailable(format!("it no longer holds {} in etcd", self.keyspace.key("lock"))));
        }
        self.revision = outcome.header().map_or(self.revision, |header| header.revision());
        Ok(())
    }

    fn folder(&self, generation: &str) -> String {
        self.keyspace.key(&format!("state/{generation}/"))
    }
}

impl Store for Seat {
    fn load(&mut self) -> Result<Option<State>> {
        let key = self.keyspace.key("state");
        let name = format!("{key} in etcd");
        let Some(head) = self.get(key, GetOptions::new())?.pop() else { return Ok(None) };
        let generation = head.value_str().ok().and_then(|head| head.strip_prefix(HEAD)).ok_or_else(|| {
            corrupt(&name, 0, "this is not version 1 of a farwrite master's state; delete it, or use another prefix")
        })?;
        let pieces = self.get(self.folder(generation), GetOptions::new().with_prefix())?;
        // If the lead was lost meanwhile, the successor may have deleted those pieces. A server answers a transaction
        // with no operation from what it knows itself, which may be stale.
        self.write(vec![TxnOp::get(self.keyspace.key("lock"), None)])?;
        State::restore(&pieces.iter().map(KeyValue::value).collect::<Vec<_>>().concat(), &name).map(Some)
    }

    fn replace(&mut self, bytes: &[u8]) -> Result<()> {
        // Revisions only grow, so every older generation sorts before this one, finished or not.
        self.generation = format!("{:020}", self.revision);
        self.pieces = 0;
        self.append(bytes)?;
        let older = DeleteOptions::new().with_range(self.folder(&self.generation));
        self.write(vec![
            TxnOp::put(self.keyspace.key("state"), format!("{HEAD}{}", self.generation), None),
            TxnOp::delete(self.keyspace.key("state/"), Some(older)),
        ])
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(PIECE) {
            self.pieces += 1;
            let key = format!("{}{:010}", self.folder(&self.generation), self.pieces);
            self.write(vec![TxnOp::put(key, piece, None)])?;
        }
        Ok(())
    }

    fn announce(&mut self, address: &str) -> Result<()> {
        self.write(vec![self.put_while_leading("addr", address)])
    }

    fn check(&self) -> Result<()> {
        if self.has_expired.load(Relaxed) {
            Err(Error::Unavailable("its lease in etcd has expired".into()))
        } else {
            Ok(())
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let lease = self.lease;
        // If this fails, the lock goes when the lease expires.
        let _ =
            self.keyspace.etcd.ask_once(RESIGNATION, move |mut client| async move { client.lease_revoke(lease).await });
    }
}
