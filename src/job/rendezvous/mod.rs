//! How the ranks of a job learn each other's addresses.
//!
//! Each rank makes a second, short-lived node that speaks only TCP. Rank 0's hosts the meeting, and the others are its
//! guests: each sends a hello, and gets the table of addresses or the reason why the job cannot start. The meeting so
//! has the core's authentication and liveness, and leaves no connection behind. A file or etcd only tells guests where
//! the meeting is.

mod board;
#[cfg(feature = "etcd")]
mod etcd;
mod file;
mod guest;
mod host;
mod roster;

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launcher::Launcher;
use super::place::Place;
use super::waits::overtime;
use crate::address::{Endpoint, with_node_id};
use crate::{Config, Deadline, Error, Node, Peer, Rails, Result, Transport};
use board::Board;
pub(super) use roster::name_absent;
use roster::{Fault, Hello};

/// The capacity of both channels. A hello is one message, and an answer as many as it needs.
const CHUNK: usize = 16 << 10;
/// The name that the host publishes once it takes no more guests.
const OVER: &str = "over";
pub(super) const EVERY_INTERFACE: &str = "::";
/// How long the host may take to tell a guest the outcome.
const FAREWELL: Duration = Duration::from_secs(10);

/// Every rank's address, or why there will be none.
type Answer = Result<Vec<String>, Fault>;

/// What becomes of a meeting when a rank does not come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Absence {
    Fatal,
    /// It ends at its deadline all the same, and that rank's address is empty.
    Allowed,
}

/// What host and guest both need.
struct Meeting<'a> {
    place: &'a Place,
    board: Board,
    /// The name that the host publishes to show whose meeting it is. It holds the version of these messages.
    sign: String,
    /// The meeting's nodes listen on this, as the job's do.
    host: &'static str,
    config: Config,
    /// The job's own node.
    node: &'a Node,
    hello: Hello,
    deadline: Deadline,
    absence: Absence,
}

impl Meeting<'_> {
    /// This rank's address, for the others to reach it on the link on which it has met `peer`.
    fn address_for(&self, peer: &Peer) -> String {
        let was_named = self.config.rendezvous.is_some() && matches!(self.place, Place::Address(_));
        with_node_id(&self.node.address_preferring_link_of(peer, was_named), self.node.id())
    }
}

/// What the nodes of a job listen on.
pub(super) fn listening_host(launcher: &Launcher, config: &Config) -> &'static str {
    let only_lo = matches!(config.interface.as_deref().map(str::trim), Some("lo" | "=lo"));
    match &launcher.place {
        Some(Place::Address(endpoint)) if launcher.one_machine && endpoint.is_ipv6() => "::1",
        _ if launcher.one_machine || only_lo => "127.0.0.1",
        _ => EVERY_INTERFACE,
    }
}

/// Makes this rank's node, and returns it with every rank's address.
pub(super) fn join(launcher: &Launcher, config: &Config, absence: Absence) -> Result<(Node, Vec<String>)> {
    let host = listening_host(launcher, config);
    let node = listen(host, 0, config)?;
    let address = super::address_with_id(&node);
    let Some(place) = &launcher.place else { return Ok((node, vec![address])) };

    let (began, deadline) = (Instant::now(), node.deadline());
    let process = format!("process {} on {}", std::process::id(), rustix::system::uname().nodename().to_string_lossy());
    let meeting = Meeting {
        place,
        board: Board::open(place, &launcher.identity)?,
        sign: format!("meeting 1 of job {}", launcher.identity),
        host,
        config: Config { transport: Some(Transport::Tcp), rails: Some(Rails::Count(1)), ..config.clone() },
        node: &node,
        hello: Hello { rank: launcher.rank(), size: launcher.size(), address, process, patience: Duration::ZERO },
        deadline,
        absence,
    };
    let addresses = if launcher.rank() == 0 { host::hold(&meeting) } else { guest::attend(&meeting) }?;
    let (count, size) = (addresses.len(), launcher.size());
    if count != size {
        return Err(Error::Protocol(format!("rank 0 sent {count} addresses for {size} ranks")));
    }
    if absence == Absence::Fatal && addresses.iter().any(String::is_empty) {
        let ranks = name_absent((0..size).filter(|&rank| !addresses[rank].is_empty()), size);
        return Err(Fault::Missing { ranks, after: began.elapsed() }.into_error(place));
    }
    Ok((node, addresses))
}

fn listen(host: &str, port: u16, config: &Config) -> Result<Node> {
    Node::listen_with(&Endpoint { host: host.into(), port }.to_string(), config)
}

fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(|cause| Error::Protocol(format!("cannot encode a message: {cause}")))
}

fn decode<T: DeserializeOwned>(bytes: &[u8], from: &Peer) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|cause| Error::Protocol(format!("{} sent a bad rendezvous message: {cause}", from.address())))
}
