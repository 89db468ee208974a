//! Settling on a route with a peer. The dialler chooses, and the other side adopts its choice.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::links::{self, Link};
use super::message::{Message, Reply, Request};
use super::open::{self, Place};
use super::rails::RailTable;
use super::{Context, PeerState, Session, keeper};
use crate::config::{MAX_RAILS, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::task::on_failure;
use crate::sys::{Deadline, lock};
use crate::transport::{Negotiator, Opaque, Proposal, Route};

/// The dialler's part. On one host there is nothing to choose, and each side proposes by itself.
pub(super) async fn choose(peer: &Arc<PeerState>) -> Result<()> {
    let session = &peer.session;
    if session.is_local {
        return Ok(());
    }
    let give_up = |error: &Error| {
        if session.context.reactor.epoch.is_current() {
            session.abandon(error.clone(), &error.to_string());
        }
    };
    on_failure(agree(peer), give_up).await
}

async fn agree(peer: &Arc<PeerState>) -> Result<()> {
    let session = &peer.session;
    let (ours, theirs) = (&session.context.identity, &session.identity);
    let rails = ours.rails.with(theirs.rails);
    let route: Arc<dyn Route> = session.context.transports.choose(theirs.transport, rails, &**peer).await?.into();
    let first = session.first_link.ok_or_else(|| session.loss("its connection closed"))?;
    let own = if theirs.interfaces.is_empty() { &[] } else { session.context.own_interfaces() };
    let links = links::pair(first, own, &theirs.interfaces);
    let spares_first = spares_first_link(&session.context, &links);
    session.set_links(links::choose(links, spares_first, rails, route.transport() == Transport::Tcp));
    let table = make_table(peer, &route);
    if table.is_striped() {
        keeper::try_rails(peer, &table).await?;
    }
    let versions = table.versions();
    let links = session.links().iter().map(|link| link.reversed()).collect();
    session.send(&Message::Links { links, versions: versions.clone() });
    let proposal = route.proposal();
    settle(session, route, Some(proposal));
    table.tell_changes_since(&versions);
    Ok(())
}

/// The peer may have been reached on an interface that the settings leave out.
fn spares_first_link(context: &Context, links: &[Link]) -> bool {
    let is_admitted = |link: &Link| context.own_interfaces().iter().any(|interface| interface.ip == link.near);
    links.iter().skip(1).any(is_admitted) && !is_admitted(&links[0])
}

fn make_table(peer: &PeerState, route: &Arc<dyn Route>) -> Arc<RailTable> {
    let (session, context) = (&peer.session, &peer.session.context);
    let links = session.links();
    let table = Arc::new(RailTable::new(session, route.clone(), links, spares_first_link(context, links)));
    peer.rails.set_table(table.clone());
    context.has_links.fetch_or(links.iter().any(|link| !link.near.is_loopback()), Relaxed);
    context.has_new_rails.store(true, Release);
    context.reactor.poller.wake();
    table
}

/// Takes the links that the dialler has chosen.
pub(super) fn adopt_links(peer: &PeerState, mut links: Vec<Link>, versions: Vec<u64>) {
    let session = &peer.session;
    let (Some(&first), Some(own), true) = (links.first(), session.first_link, links.len() <= MAX_RAILS) else {
        return drop(session.violated("it chose links that cannot be"));
    };
    // Behind a NAT the two sides see other addresses.
    for link in links.iter_mut().filter(|link| **link == first) {
        *link = own;
    }
    session.set_links(links);
    *lock(&peer.first_versions) = versions;
}

/// Takes the route that the peer has proposed, and says whether the session has one because of that.
pub(super) fn adopt(peer: &PeerState, proposal: &Proposal, descriptor: Option<OwnedFd>) -> bool {
    let session = &peer.session;
    if session.route().is_some() {
        return false;
    }
    match session.context.transports.adopt(proposal, descriptor, session.is_local) {
        Ok(Some(route)) => {
            let route = route.into();
            if session.first_link.is_some() {
                make_table(peer, &route).start_from(&lock(&peer.first_versions));
            }
            settle(session, route, None);
        }
        Ok(None) => _ = session.violated("it chose a transport that was not offered"),
        Err(error) => session.abandon(error.clone(), &error.to_string()),
    }
    session.route().is_some()
}

fn settle(session: &Arc<Session>, route: Arc<dyn Route>, proposal: Option<Proposal>) {
    let peer = session.name();
    if let Some(reason) = route.fallback_reason() {
        // One warning says it. The same for each of a thousand peers would bury it.
        if session.context.has_warned_of_fallback.swap(true, Relaxed) {
            tracing::info!(peer, reason, "falling back from verbs to TCP");
        } else {
            tracing::warn!(peer, reason, "falling back from verbs to TCP");
        }
    }
    tracing::info!(peer, transport = route.transport().name(), "connected");
    session.settle(route, proposal);
}

impl Negotiator for PeerState {
    fn peer_name(&self) -> String {
        self.session.name()
    }

    fn host_name(&self) -> &str {
        &self.session.context.identity.host
    }

    async fn peer_addresses(&self) -> Result<Result<Opaque, String>> {
        match self.session.call(|| "its RDMA addresses".into(), Request::Addresses).await {
            Ok((Reply::Addresses(addresses), _)) => Ok(Ok(addresses)),
            Ok(_) => Err(self.session.violated("it answered a query with something else")),
            Err(Error::Unavailable(reason)) => Ok(Err(reason)),
            Err(error) => Err(error),
        }
    }

    async fn probe(&self, route: &dyn Route) -> Result<Result<(), Error>> {
        let outcome = open::probe(self, Place { route, rail: 0, link: None }).await;
        let Err(error) = outcome else { return Ok(Ok(())) };
        if error.kind() == ErrorKind::Interrupted {
            return Err(error);
        }
        self.session.check()?;
        Deadline::after(self.session.context.settings.timeout)
            .check(|| format!("an RDMA path to {} ({error})", self.session.name()))?;
        tracing::debug!(peer = self.session.name(), %error, "a route does not work");
        Ok(Err(error))
    }
}
