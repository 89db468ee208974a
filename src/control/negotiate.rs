//! Choosing the transport for a peer: shm on the same host, else verbs if some route works, else TCP.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::message::{Choice, Closing, Message, Reply, Request};
use super::{Path, Session};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::reactor::Wait;
use crate::registry::Table;
use crate::sys::{Deadline, finally, lock, within};
use crate::transport::verbs::{Route, routes};

/// How long a route has to answer a read. A working one takes microseconds.
const PROBE: Duration = Duration::from_secs(4);

impl Session {
    /// The dialler's part. Over shm there is nothing to choose.
    pub(super) fn negotiate(&self) -> Result<()> {
        if self.is_local {
            return Ok(());
        }
        let agree = |_: &mut ()| {
            let (path, choice) = self.choose()?;
            self.settle(path);
            self.send(&Message::Ready(choice));
            Ok(())
        };
        finally(&mut (), agree, |(), agreed: Result<()>| {
            agreed.inspect_err(|error| self.abandon(error.clone(), &error.to_string()))
        })
    }

    fn choose(&self) -> Result<(Path, Choice)> {
        let (ours, theirs) = (self.core.settings.transport, self.peer.transport);
        let agreed = |transport| ours.allows(transport) && theirs.allows(transport);
        let mut fallback = None;
        if agreed(Transport::Verbs) {
            match self.find_route()? {
                Ok(route) => return Ok((Path::Verbs(route.clone()), Choice::Verbs(route.reversed()))),
                Err(reason) => fallback = Some(reason),
            }
        }
        if agreed(Transport::Tcp) {
            return Ok((Path::Tcp { fallback: fallback.clone() }, Choice::Tcp { fallback }));
        }
        let reason = match fallback {
            Some(reason) => format!("verbs was asked for, but {reason}"),
            None if agreed(Transport::Shm) => {
                "shm was asked for, but it is on another host or network namespace".into()
            }
            None => format!("FARWRITE_TRANSPORT is {ours} here and {theirs} there"),
        };
        Err(Error::Unavailable(format!("cannot connect to {}: {reason}", self.name())))
    }

    /// A route that has carried a read, or why there is none. A port can be up and still not reach the peer.
    fn find_route(&self) -> Result<Result<Route, String>> {
        let near = match self.core.nics.ends() {
            Ok(ends) => ends,
            Err(reason) => {
                return self.core.check_running().map(|()| Err(format!("on {}, {reason}", self.core.identity.host)));
            }
        };
        let far = match self.call(&|| "its RDMA addresses".into(), Request::Ends, None) {
            Ok((Reply::Ends(ends), _)) => ends,
            Ok(_) => return Err(self.violated("it answered a query with something else")),
            Err(Error::Unavailable(reason)) => return Ok(Err(reason)),
            Err(error) => return Err(error),
        };
        let mut problems = Vec::new();
        for route in routes(&near, &far[..far.len().min(1024)]) {
            let error = match self.probe(&route) {
                Ok(()) => return Ok(Ok(route)),
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(error) => error,
            };
            self.check()?;
            Deadline::after(self.core.settings.timeout)
                .check(|| format!("an RDMA path to {} ({error})", self.name()))?;
            tracing::debug!(peer = self.name(), %error, "a route does not work");
            let Route { near, far } = route;
            problems.push(format!("{near} GID {} to {far} GID {}: {error}", near.gid, far.gid));
        }
        Ok(Err(match problems.is_empty() {
            true => "the two hosts' RDMA ports share no link layer and address family".into(),
            false => format!("no RDMA path works ({})", problems.join("; ")),
        }))
    }

    fn probe(&self, route: &Route) -> Result<()> {
        let queue = self.next_id();
        let outcome = self.open_verbs(queue, route, None).and_then(|(mut poster, _)| {
            let (reactor, mut read) = (&self.core.reactor, None);
            let poll = |last| {
                if last {
                    poster.arm();
                }
                read = read.map_or_else(|| poster.read_anchor(), |read| Ok(Some(read)))?;
                Ok(read.map_or(Ok(None), |read| poster.is_done(read))?)
            };
            within(PROBE, || reactor.wait(Wait::Drive, &reactor.completions, || "a read".into(), poll))
        });
        self.send(&Message::CloseQueue { queue, how: Closing::Unused });
        outcome
    }

    /// The peer has said which transport we use.
    pub(super) fn on_choice(&self, choice: Choice, table: Option<OwnedFd>) {
        if self.path.get().is_some() {
            return;
        }
        let path = match choice {
            Choice::Shm => Path::Shm,
            Choice::Verbs(route) => Path::Verbs(route),
            Choice::Tcp { fallback } => Path::Tcp { fallback },
        };
        if !self.core.settings.transport.allows(path.transport()) || matches!(path, Path::Shm) != self.is_local {
            return drop(self.violated("it chose a transport that was not offered"));
        }
        if self.is_local {
            let file = table.ok_or_else(|| Error::os("receive a peer's counters", "recvmsg", rustix::io::Errno::MFILE));
            match file.and_then(|file| Table::of_peer(&file)) {
                Ok(table) => *lock(&self.counters) = Some(Arc::new(table)),
                Err(error) => return self.abandon(error.clone(), &error.to_string()),
            }
        }
        self.settle(path);
        if self.dialled.is_none() {
            lock(&self.core.peers).arrivals.push_back(self.arc());
        }
    }

    fn settle(&self, path: Path) {
        if let Path::Tcp { fallback: Some(reason) } = &path {
            // One warning says it. The same for each of a thousand peers would bury it.
            match self.core.warned_of_fallback.swap(true, Relaxed) {
                false => tracing::warn!(peer = self.name(), reason, "falling back from verbs to TCP"),
                true => tracing::info!(peer = self.name(), reason, "falling back from verbs to TCP"),
            }
        }
        tracing::info!(peer = self.name(), transport = path.transport().name(), "connected");
        let _ = self.path.set(path);
        self.core.news.wake();
    }
}
