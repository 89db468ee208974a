//! A node's transports, and the choice among them: shm on the same host, else verbs if some route works, else TCP.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Acceptance, EndpointSettings, Offer, Opaque, PathSettings, Proposal, Route, shm, stream, verbs};
use crate::config::{Rails, Settings, Transport};
use crate::error::{Error, Result};
use crate::memory::cuda::Gpu;
use crate::reactor::Reactor;
use crate::registry::{AtomicUnit, Entry, Registry};
use crate::sys::Socket;

/// The transports of one node, which owns this for as long as it lives. Devices are opened at their first use.
pub(crate) struct Transports {
    settings: Arc<Settings>,
    reactor: Arc<Reactor>,
    registry: Arc<Registry>,
    nics: Arc<verbs::Nics>,
}

/// What choosing a route asks of the session. In each result the inner error is a reason to try something else.
pub(crate) trait Negotiator {
    /// How errors name the peer, and this host.
    fn peer_name(&self) -> String;
    fn host_name(&self) -> &str;
    /// The peer's [`Transports::addresses`].
    async fn peer_addresses(&self) -> Result<Result<Opaque, String>>;
    /// Sees whether `route` carries an operation to the peer and back.
    async fn probe(&self, route: &dyn Route) -> Result<Result<(), Error>>;
}

impl Transports {
    /// Fails if the settings name a transport that cannot be used here.
    pub fn new(settings: &Arc<Settings>, reactor: &Arc<Reactor>, registry: &Arc<Registry>) -> Result<Self> {
        let nics = Arc::new(verbs::Nics::new(settings.clone(), reactor.clone(), registry.clone()));
        if settings.transport == Transport::Verbs {
            nics.offering().map_err(|reason| Error::Unavailable(format!("verbs was asked for, but {reason}")))?;
        }
        Ok(Self { settings: settings.clone(), reactor: reactor.clone(), registry: registry.clone(), nics })
    }

    /// The addresses of this node's devices, for a peer that is choosing a route.
    pub fn addresses(&self) -> Result<Opaque> {
        self.nics.offering().map(|offering| Opaque::new(&offering.ends)).map_err(Error::Unavailable)
    }

    /// The dialler's choice of a route to a peer on another host, whose setting is `theirs`.
    pub async fn choose(
        &self,
        theirs: Transport,
        rails: Rails,
        negotiator: &impl Negotiator,
    ) -> Result<Box<dyn Route>> {
        let ours = self.settings.transport;
        let agreed = |transport| ours.allows(transport) && theirs.allows(transport);
        let mut fallback_reason = None;
        if agreed(Transport::Verbs) {
            match self.find_rdma_route(rails, negotiator).await? {
                Ok(route) => return Ok(Box::new(route)),
                Err(reason) => fallback_reason = Some(reason),
            }
        }
        if agreed(Transport::Tcp) {
            return Ok(Box::new(stream::TcpRoute { fallback_reason }));
        }
        let reason = match fallback_reason {
            Some(reason) => format!("verbs was asked for, but {reason}"),
            None if agreed(Transport::Shm) => {
                "shm was asked for, but it is on another host or network namespace".into()
            }
            None => format!("FARWRITE_TRANSPORT is {ours} here and {theirs} there"),
        };
        Err(Error::Unavailable(format!("cannot connect to {}: {reason}", negotiator.peer_name())))
    }

    /// A route whose first rail has carried a read, or why there is none. A port can be up and still not reach the
    /// peer.
    async fn find_rdma_route(
        &self,
        rails: Rails,
        negotiator: &impl Negotiator,
    ) -> Result<Result<verbs::RdmaRoute, String>> {
        let near = match self.nics.offering() {
            Ok(offering) => offering,
            Err(reason) => {
                self.reactor.check_running()?;
                return Ok(Err(format!("on {}, {reason}", negotiator.host_name())));
            }
        };
        let far = match negotiator.peer_addresses().await? {
            Ok(addresses) => addresses,
            Err(reason) => return Ok(Err(reason)),
        };
        let mut problems = Vec::new();
        let candidates = verbs::Candidates::new(&self.nics, &near, &far)?;
        for candidate in candidates.tries() {
            match negotiator.probe(&candidate.route).await? {
                Ok(()) => return Ok(Ok(candidates.widen(candidate, rails))),
                Err(error) => problems.push(format!("{}: {error}", candidate.route)),
            }
        }
        if problems.is_empty() {
            return Ok(Err(candidates.why_none().into()));
        }
        Ok(Err(format!("no RDMA path works ({})", problems.join("; "))))
    }

    /// What each of two nodes on one host proposes, with the descriptor that goes with it.
    pub fn propose_local(&self) -> Result<(Proposal, OwnedFd)> {
        Ok((Proposal::plain(Transport::Shm), self.registry.table().share()?))
    }

    /// The route that a peer has proposed, or `None` if this node did not offer that.
    pub fn adopt(
        &self,
        proposal: &Proposal,
        descriptor: Option<OwnedFd>,
        is_local: bool,
    ) -> Result<Option<Box<dyn Route>>> {
        let is_offered = self.settings.transport.allows(proposal.transport);
        Ok(Some(match (proposal.transport, is_local) {
            _ if !is_offered => return Ok(None),
            (Transport::Shm, true) => Box::new(shm::ShmRoute::new(descriptor)?),
            (Transport::Verbs, false) => Box::new(verbs::RdmaRoute::adopt(&self.nics, &proposal.details)?),
            (Transport::Tcp, false) => Box::new(stream::TcpRoute::adopt(&proposal.details)?),
            _ => return Ok(None),
        }))
    }

    /// Offers a path on which the owner does the operations. It takes all that a queue's first path cannot.
    pub fn offer_fallback(&self, settings: PathSettings) -> Offer {
        stream::offer(settings)
    }

    /// Makes the far end of a path that a peer has offered.
    pub fn accept(
        &self,
        proposal: &Proposal,
        socket: Option<Socket>,
        settings: EndpointSettings,
    ) -> Result<Acceptance> {
        match (proposal.transport, socket) {
            (Transport::Shm, None) => Ok(Acceptance::default()),
            (Transport::Tcp, Some(socket)) => stream::accept(socket, &self.reactor, &self.registry, settings),
            (Transport::Verbs, None) if self.settings.transport.allows(Transport::Verbs) => {
                verbs::accept(&self.nics, &proposal.details, settings)
            }
            (other, _) => Err(Error::Unavailable(format!("{other} was not offered"))),
        }
    }

    /// Registers `entry` with the devices that this node would choose, if it has any.
    pub fn pin(&self, entry: &Entry) -> Result<()> {
        self.nics.pin(entry)
    }

    /// The names of the ports that are nearest to `gpu`, among the fastest.
    pub fn nearest_ports(&self, gpu: &Gpu) -> Arc<[String]> {
        self.nics.nearest_ports(gpu)
    }

    /// The device that does the atomics of the segments that ask for a NIC's, if there is one.
    pub fn atomic_unit(&self) -> Result<Option<Arc<dyn AtomicUnit>>> {
        self.nics.atomic_unit()
    }

    pub fn close(&self) {
        self.nics.close();
    }
}
