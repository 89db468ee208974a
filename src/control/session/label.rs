//! What errors and logs call a peer.

use super::Session;
use crate::control::message::Identity;
use crate::error::Error;
use crate::sys::lock;

#[derive(Clone, Default)]
pub(super) struct Label {
    text: Option<String>,
    rank: Option<usize>,
}

impl Session {
    pub fn set_label(&self, label: String) {
        lock(&self.label).text = Some(label);
    }

    /// Names the peer by its rank in a job, or with `None` says that it has none any more.
    pub fn set_rank(&self, rank: Option<usize>) {
        let mut label = lock(&self.label);
        let of_rank = |rank: Option<usize>| rank.map(|rank| format!("rank {rank}"));
        if rank.is_some() || label.text == of_rank(label.rank) {
            label.text = of_rank(rank);
        }
        label.rank = rank;
    }

    fn label(&self) -> Label {
        // In a forked child the lock may be held by a thread that no longer exists.
        if self.context.reactor.epoch.is_current() { lock(&self.label).clone() } else { Default::default() }
    }

    /// The error that says that this peer is lost.
    pub fn loss(&self, reason: impl Into<String>) -> Error {
        let peer_id = Some(self.identity.id);
        let rank = self.label().rank;
        Error::PeerLost { peer: self.name(), reason: reason.into(), peer_id, rank }
    }

    /// How errors and logs name the peer.
    pub fn name(&self) -> String {
        let Identity { host, pid, address, .. } = &self.identity;
        let label = self.label().text.unwrap_or_else(|| "the peer".into());
        format!("{label} (process {pid} on {host}, {})", address.split(',').next().unwrap_or_default())
    }
}
