//! A meeting that may go on without some of its ranks, for `farwrite bench` and `doctor`. Not a stable interface.

use std::time::Duration;

use super::rendezvous::{self, Absence};
use super::{Launcher, neighbours};
use crate::address::{Address, Endpoint, with_node_id};
use crate::{Config, Error, Node, Peer, Result, within};

/// The ranks of a launcher that have come. They form no job, and each reaches the others by their addresses.
pub struct Attendance {
    /// This rank's node.
    pub node: Node,
    /// This rank's number.
    pub rank: usize,
    /// Its number among the ranks of its host.
    pub local_rank: usize,
    /// Every rank's address, or `None` if it never came.
    pub addresses: Vec<Option<String>>,
    /// Whether the nodes listen on loopback alone.
    pub is_on_loopback: bool,
    ranks_here: usize,
    /// What the nodes listen on.
    host: &'static str,
}

impl Attendance {
    /// Meets the other ranks. With `patience` it goes on without those that have not come by then.
    pub fn take(launcher: &Launcher, config: &Config, patience: Option<Duration>) -> Result<Self> {
        let config = launcher.placed(config)?;
        let (node, addresses) = match patience {
            Some(limit) => within(limit, || rendezvous::join(launcher, &config, Absence::Allowed))?,
            None => rendezvous::join(launcher, &config, Absence::Fatal)?,
        };
        let (rank, host) = (launcher.rank(), rendezvous::listening_host(launcher, &config));
        let (before, ranks_here) = neighbours(&addresses, rank);
        let local_rank = launcher.local_rank().unwrap_or(before);
        let addresses = addresses.into_iter().map(|address| Some(address).filter(|address| !address.is_empty()));
        let is_on_loopback = host != rendezvous::EVERY_INTERFACE;
        Ok(Self { node, rank, local_rank, addresses: addresses.collect(), is_on_loopback, ranks_here, host })
    }

    /// Connects to a rank that has come.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        let address = self.addresses[rank].as_ref();
        let address = address.ok_or_else(|| Error::Unavailable(format!("rank {rank} never came")))?;
        let peer = self.node.connect_known(address)?;
        peer.set_label(format!("rank {rank}"));
        Ok(peer)
    }

    /// A further node of this rank's with its address, which chooses its ports and links as a job's node would.
    pub fn another_node(&self, config: &Config) -> Result<(Node, String)> {
        let config = Config { local_rank: Some(self.local_rank), ..config.clone() };
        let node = Node::listen_with(&Endpoint { host: self.host.into(), port: 0 }.to_string(), &config)?;
        node.take_seat(self.local_rank, || self.ranks_here);
        // The meeting has put the link first that it prefers.
        let endpoints_of = |address: &str| Address::dialable_endpoints(address).unwrap_or_default();
        let preferred = endpoints_of(self.addresses[self.rank].as_deref().unwrap_or_default());
        let mut endpoints = endpoints_of(node.address());
        endpoints.sort_by_key(|endpoint| preferred.first().is_none_or(|first| first.host != endpoint.host));
        let endpoints: Vec<_> = endpoints.iter().map(Endpoint::to_string).collect();
        let address = with_node_id(&endpoints.join(","), node.id());
        Ok((node, address))
    }

    /// The ranks that never came, as in `rank 3` or `ranks 1, 4-7`, unless all did.
    pub fn absent(&self) -> Option<String> {
        let came = (0..self.addresses.len()).filter(|&rank| self.addresses[rank].is_some());
        self.addresses.contains(&None).then(|| rendezvous::name_absent(came, self.addresses.len()))
    }
}
