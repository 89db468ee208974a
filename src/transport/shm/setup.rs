//! The route to a peer on this host. Its paths need only the peer's counters, and have no far end.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use super::Poster;
use crate::config::Transport;
use crate::error::{Error, Result};
use crate::registry::Table;
use crate::sys::lock;
use crate::transport::{AnyPath, Needs, Offer, PathSettings, Proposal, Route};

pub(crate) struct ShmRoute {
    /// `None` once the session has ended.
    counters: Mutex<Option<Arc<Table>>>,
    /// The same table, for as long as a path or a channel's end holds it.
    held: Weak<Table>,
}

impl ShmRoute {
    /// `table` is missing if this process had no room for one more descriptor.
    pub fn new(table: Option<OwnedFd>) -> Result<Self> {
        let file = table.ok_or_else(|| Error::os("receive a peer's counters", "recvmsg", rustix::io::Errno::MFILE))?;
        let counters = Arc::new(Table::of_peer(&file)?);
        Ok(Self { held: Arc::downgrade(&counters), counters: Mutex::new(Some(counters)) })
    }
}

impl Route for ShmRoute {
    fn proposal(&self) -> Proposal {
        Proposal::plain(Transport::Shm)
    }

    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn offer(&self, _: PathSettings) -> Result<Offer> {
        let counters = self.peer_counters().ok_or_else(|| Error::Closed("the connection is closed".into()))?;
        Ok(Offer {
            proposal: self.proposal(),
            needs: Needs::Nothing,
            connect: Box::new(|_, _| Ok(AnyPath::Shm(Poster::new(counters)))),
        })
    }

    fn peer_counters(&self) -> Option<Arc<Table>> {
        lock(&self.counters).clone()
    }

    fn close(&self) {
        *lock(&self.counters) = None;
    }

    /// A channel's reader would go on taking wake-ups from the peer's tasks, with no way to ring its doorbell.
    fn detach(&self) {
        if let Some(counters) = self.held.upgrade() {
            counters.detach();
        }
    }
}
