//! Settling on a route with a peer. The dialler chooses, and the other side adopts its choice.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::message::{Closing, Message, Reply, Request};
use super::open::{open_path, path_settings};
use super::{PeerState, Session};
use crate::error::{Error, ErrorKind, Result};
use crate::reactor::Wait;
use crate::sys::task::on_failure;
use crate::sys::{Deadline, within};
use crate::transport::{Negotiator, Opaque, Path, Posted, Proposal, Route};

/// How long a route has to answer a read. A working one takes microseconds.
const PROBE: Duration = Duration::from_secs(4);

/// The dialler's part. On one host there is nothing to choose, and each side proposes by itself.
pub(super) async fn choose(peer: &PeerState) -> Result<()> {
    let session = &peer.session;
    if session.is_local {
        return Ok(());
    }
    let agree = async {
        let route = session.context.transports.choose(session.identity.transport, peer).await?;
        let proposal = route.proposal();
        settle(session, route, Some(proposal));
        Ok(())
    };
    let give_up = |error: &Error| {
        if session.context.reactor.epoch.is_current() {
            session.abandon(error.clone(), &error.to_string());
        }
    };
    on_failure(agree, give_up).await
}

/// Takes the route that the peer has proposed, and says whether the session has one because of that.
pub(super) fn adopt(session: &Arc<Session>, proposal: &Proposal, descriptor: Option<OwnedFd>) -> bool {
    if session.route().is_some() {
        return false;
    }
    match session.context.transports.adopt(proposal, descriptor, session.is_local) {
        Ok(Some(route)) => settle(session, route, None),
        Ok(None) => _ = session.violated("it chose a transport that was not offered"),
        Err(error) => session.abandon(error.clone(), &error.to_string()),
    }
    session.route().is_some()
}

fn settle(session: &Arc<Session>, route: Box<dyn Route>, proposal: Option<Proposal>) {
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

/// Opens a path on `route` and flushes it. A path's first flush makes a round trip.
async fn round_trip(peer: &PeerState, queue: u64, route: &dyn Route) -> Result<()> {
    let offer = route.offer(path_settings(&peer.session, None))?;
    let mut path = open_path(peer, queue, offer, None).await?.path;
    let mut flush = None;
    let poll = |last| {
        if last {
            path.arm();
        }
        if flush.is_none() {
            flush = path.flush()?;
        }
        match flush {
            Some(Posted::Until(point)) => Ok(path.poll(point)?),
            other => Ok(other.map(drop)),
        }
    };
    let reactor = &peer.session.context.reactor;
    let deadline = within(PROBE, || Deadline::after(PROBE));
    deadline.apply_to(reactor.until(Wait::Drive, reactor.completions(), || "a read".into(), poll)).await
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
        let queue = self.session.next_id();
        let outcome = round_trip(self, queue, route).await;
        self.session.send(&Message::CloseQueue { queue, how: Closing::Unused, notice_cost: 0 });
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
