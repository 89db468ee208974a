//! Rank 0's address under a key in etcd.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp};

use crate::Result;
use crate::address::EtcdAddress;
use crate::etcd::{Etcd, text_of};

/// How long one server gets to read or write the key.
const REQUEST: Duration = Duration::from_secs(5);
/// How long it gets to remove the key, which would otherwise expire by itself.
const REMOVAL: Duration = Duration::from_secs(1);

/// The key of one job's meeting. The meeting's board owns it, so the connection to etcd ends with the meeting.
///
/// Each call asks one server. After an `Unavailable` the caller tries again, and then reaches the next server.
pub(super) struct Key {
    etcd: Etcd,
    name: String,
}

impl Key {
    pub fn new(address: &EtcdAddress, identity: &str) -> Result<Self> {
        let prefix = if address.prefix.is_empty() { "/farwrite" } else { &address.prefix };
        Ok(Self { etcd: Etcd::start(&address.servers)?, name: format!("{prefix}/rendezvous/1/{identity}") })
    }

    pub fn read(&self, remaining: Duration) -> Result<Option<String>> {
        let name = self.name.clone();
        self.etcd.ask_once(remaining.min(REQUEST), |mut client| async move {
            let found = client.get(name, None).await?;
            Ok(found.kvs().first().map(text_of))
        })
    }

    /// The key expires with the meeting's deadline, in case rank 0 is killed.
    pub fn write(&self, address: &str, remaining: Duration) -> Result<()> {
        let (name, address) = (self.name.clone(), address.to_owned());
        let seconds = remaining.as_secs().min(86_400) as i64 + 5;
        self.etcd.ask_once(remaining.min(REQUEST), move |mut client| async move {
            let lease = client.lease_grant(seconds, None).await?;
            client.put(name, address, Some(PutOptions::new().with_lease(lease.id()))).await?;
            Ok(())
        })
    }

    /// Removes the key if it still holds `address`.
    pub fn remove(&self, address: &str) {
        let is_ours = Compare::value(self.name.as_str(), CompareOp::Equal, address);
        let removal = Txn::new().when([is_ours]).and_then([TxnOp::delete(self.name.as_str(), None)]);
        let _ = self.etcd.ask_once(REMOVAL, |mut client| async move { client.txn(removal).await });
    }
}
