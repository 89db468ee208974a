//! The sockets that a node listens on.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use socket2::{Domain, SockAddr};

use super::address;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::reactor::Reactor;
use crate::registry::Registry;
use crate::sys::task::block_on;
use crate::sys::{Deadline, Socket};

/// The kernel lowers this to its own limit.
const LISTEN_QUEUE: i32 = 4096;

/// A node's name among the abstract Unix sockets. Reaching it shows that a peer shares this host, and it is no file.
pub(super) fn local_name(node: u64) -> std::io::Result<SockAddr> {
    SockAddr::unix(format!("\0farwrite-{node:016x}"))
}

pub(super) fn listen_for_shm(node: u64, registry: &Registry) -> Result<Socket> {
    registry.table().share()?;
    let listener = local_name(node).map_err(|cause| ("bind", cause)).and_then(|name| listen_on(&name));
    listener.map_err(|(call, cause)| Error::os("listen on a Unix socket", call, cause))
}

/// Fails with the name of a system call and its error.
fn listen_on(address: &SockAddr) -> Result<Socket, (&'static str, std::io::Error)> {
    let socket = Socket::new(address.domain()).map_err(|cause| ("socket", cause))?;
    if address.domain() == Domain::IPV6 {
        socket.set_only_v6(false).map_err(|cause| ("setsockopt", cause))?;
    }
    // Lets a job restart on its port while the last run's connections linger.
    socket.set_reuse_address(!address.is_unix()).map_err(|cause| ("setsockopt", cause))?;
    socket.bind(address).map_err(|cause| ("bind", cause))?;
    socket.listen(LISTEN_QUEUE).map_err(|cause| ("listen", cause))?;
    Ok(socket)
}

pub(super) fn bind(text: &str, reactor: &Arc<Reactor>, deadline: &Deadline) -> Result<(Socket, SocketAddr)> {
    let Address { endpoints, node } = Address::parse(text)?;
    let ([endpoint], None) = (&endpoints[..], node) else {
        return Err(Error::InvalidArgument(format!("cannot listen on {text:?}: give one host:port")));
    };
    let mut candidates = block_on(address::resolve(endpoint, reactor, *deadline))?
        .map_err(|reason| Error::InvalidArgument(format!("cannot listen: {reason}")))?;
    candidates.sort_by_key(SocketAddr::is_ipv6);
    if candidates.iter().any(|candidate| candidate.is_ipv6() && candidate.ip().is_unspecified()) {
        candidates.push(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), endpoint.port));
    }
    let mut failure = ("bind", std::io::Error::from(std::io::ErrorKind::AddrNotAvailable));
    for candidate in candidates {
        match listen_on(&candidate.into())
            .and_then(|socket| Ok((socket.local_addr().map_err(|cause| ("getsockname", cause))?, socket)))
        {
            Ok((bound, socket)) => return Ok((socket, bound.as_socket().unwrap_or(candidate))),
            Err((_, cause)) if cause.kind() == std::io::ErrorKind::AddrInUse => {
                let port = endpoint.port;
                return Err(Error::Unavailable(format!(
                    "cannot listen on {endpoint}: port {port} is taken. Choose another."
                )));
            }
            Err(failed) => failure = failed,
        }
    }
    Err(Error::os(format_args!("listen on {endpoint}"), failure.0, failure.1))
}
