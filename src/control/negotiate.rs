//! Settling on a route with a peer. The dialler chooses, and the other side adopts its choice.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Session;
use super::message::{Closing, Message, Reply, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::reactor::Wait;
use crate::sys::{Deadline, finally, lock, within};
use crate::transport::{Negotiator, Opaque, Path, Posted, Proposal, Route};

/// How long a route has to answer a read. A working one takes microseconds.
const PROBE: Duration = Duration::from_secs(4);

impl Session {
    /// The dialler's part. Over shm there is nothing to choose.
    pub(super) fn negotiate(&self) -> Result<()> {
        if self.is_local {
            return Ok(());
        }
        let agree = |_: &mut ()| {
            let route = self.core.transports.choose(self.peer.transport, self)?;
            let choice = route.proposal();
            self.settle(route);
            self.send(&Message::Ready(choice));
            Ok(())
        };
        finally(&mut (), agree, |(), agreed: Result<()>| {
            agreed.inspect_err(|error| self.abandon(error.clone(), &error.to_string()))
        })
    }

    /// A path's first flush makes a round trip.
    fn flush_once(&self, queue: u64, route: &dyn Route) -> Result<()> {
        let (mut path, _) = self.open_path(queue, route.offer(self.path_settings(None))?, None)?;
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
        let reactor = &self.core.reactor;
        within(PROBE, || reactor.wait(Wait::Drive, &reactor.completions, || "a read".into(), poll))
    }

    /// The peer has said which route we use.
    pub(super) fn on_choice(&self, choice: &Proposal, descriptor: Option<OwnedFd>) {
        if self.route().is_some() {
            return;
        }
        match self.core.transports.adopt(choice, descriptor, self.is_local) {
            Ok(Some(route)) => self.settle(route),
            Ok(None) => return drop(self.violated("it chose a transport that was not offered")),
            Err(error) => return self.abandon(error.clone(), &error.to_string()),
        }
        if self.dialled.is_none() {
            lock(&self.core.peers).arrivals.push_back(self.arc());
        }
    }

    fn settle(&self, route: Box<dyn Route>) {
        if let Some(reason) = route.fallback_reason() {
            // One warning says it. The same for each of a thousand peers would bury it.
            match self.core.warned_of_fallback.swap(true, Relaxed) {
                false => tracing::warn!(peer = self.name(), reason, "falling back from verbs to TCP"),
                true => tracing::info!(peer = self.name(), reason, "falling back from verbs to TCP"),
            }
        }
        tracing::info!(peer = self.name(), transport = route.transport().name(), "connected");
        let _ = self.route.set(route);
        self.core.news.wake();
    }
}

impl Negotiator for Session {
    fn peer_name(&self) -> String {
        self.name()
    }

    fn host_name(&self) -> &str {
        &self.core.identity.host
    }

    fn peer_addresses(&self) -> Result<Result<Opaque, String>> {
        match self.call(&|| "its RDMA addresses".into(), Request::Addresses, None) {
            Ok((Reply::Addresses(addresses), _)) => Ok(Ok(addresses)),
            Ok(_) => Err(self.violated("it answered a query with something else")),
            Err(Error::Unavailable(reason)) => Ok(Err(reason)),
            Err(error) => Err(error),
        }
    }

    fn probe(&self, route: &dyn Route) -> Result<Result<(), Error>> {
        let queue = self.next_id();
        let outcome = self.flush_once(queue, route);
        self.send(&Message::CloseQueue { queue, how: Closing::Unused });
        let Err(error) = outcome else { return Ok(Ok(())) };
        if error.kind() == ErrorKind::Interrupted {
            return Err(error);
        }
        self.check()?;
        Deadline::after(self.core.settings.timeout).check(|| format!("an RDMA path to {} ({error})", self.name()))?;
        tracing::debug!(peer = self.name(), %error, "a route does not work");
        Ok(Err(error))
    }
}
