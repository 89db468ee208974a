//! Resolving addresses, and choosing those that a node gives to others.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};

use crate::address::{Address, Endpoint, MAX_ENDPOINTS};
use crate::config::{Filter, Settings, bad_setting};
use crate::error::{Error, Result};
use crate::reactor::{Reactor, Wait};
use crate::registry::NodeEvent;
use crate::sys::network::Interface;
use crate::sys::{Deadline, thread};

/// The resolver takes no deadline, so a name is looked up on a thread that may be left behind.
pub(super) async fn resolve(
    endpoint: &Endpoint,
    reactor: &Arc<Reactor>,
    deadline: Deadline,
) -> Result<Result<Vec<SocketAddr>, String>> {
    if let Some(ip) = endpoint.ip() {
        return Ok(Ok(vec![SocketAddr::new(ip, endpoint.port)]));
    }
    let name = (endpoint.host.clone(), endpoint.port);
    let (reply, answer) = mpsc::channel();
    let shared = reactor.clone();
    thread::spawn("farwrite-dns", move || {
        let _ = reply.send(name.to_socket_addrs().map(Iterator::collect::<Vec<_>>));
        shared.event(NodeEvent::News).wake();
    })?;
    let what = || format!("the address of {}", endpoint.host);
    let answered =
        reactor.until(Wait::Sleep, reactor.event(NodeEvent::News), what, move |_| Ok(answer.try_recv().ok()));
    let found = deadline.apply_to(answered).await?;
    Ok(found.map_err(|cause| format!("{} does not resolve: {cause}", endpoint.host)))
}

/// Where a process on this host reaches a listener.
pub(super) fn from_here(bound: SocketAddr) -> SocketAddr {
    // A wildcard listener of either family takes IPv4, and loopback has no IPv6 address in many containers.
    if bound.ip().is_unspecified() { SocketAddr::new(Ipv4Addr::LOCALHOST.into(), bound.port()) } else { bound }
}

/// This host's addresses. A dialler prefers the earlier ones.
fn ranked(with_ipv6: bool) -> Result<Vec<Interface>> {
    let mut all = Interface::all().map_err(|cause| Error::os("list the network interfaces", "getifaddrs", cause))?;
    all.retain(|interface| match interface.ip {
        IpAddr::V4(_) => true,
        IpAddr::V6(ip) => with_ipv6 && !ip.is_unicast_link_local(),
    });
    all.sort_by_cached_key(|interface| (!interface.is_up, Reverse(interface.speed()), interface.ip.is_ipv6()));
    Ok(all)
}

/// The interfaces that a node may dial from, wherever it listens. If they cannot be listed, it has none.
pub(super) fn sources(settings: &Settings) -> Vec<Interface> {
    let mut all = ranked(true).unwrap_or_default();
    all.retain(|interface| settings.interfaces.admits(&interface.name, None));
    all
}

/// The address that a node listening on `bound` gives to others, and the interfaces in it if it listens on several.
pub(super) fn advertised(bound: SocketAddr, settings: &Settings) -> Result<(String, Vec<Interface>)> {
    if let Some(text) = &settings.config.advertise {
        let parsed = Address::with_default_port(text, Some(bound.port()));
        let mut address = parsed.map_err(|reason| bad_setting("FARWRITE_ADVERTISE", text, reason))?;
        for endpoint in &mut address.endpoints {
            if endpoint.port == 0 {
                endpoint.port = bound.port();
            }
        }
        return Ok((address.to_string(), Vec::new()));
    }
    if !bound.ip().is_unspecified() {
        return Ok((bound.to_string(), Vec::new()));
    }
    let all = ranked(bound.is_ipv6())?;
    let offer = |filter: &Filter| {
        let chosen = all.iter().filter(|interface| filter.admits(&interface.name, None)).cloned();
        let (loopback, others): (Vec<_>, _) = chosen.partition(|interface| interface.ip.is_loopback());
        // To another host a loopback address means that host, so one is offered only when there is nothing else.
        let mut offered = if others.is_empty() { loopback } else { others };
        offered.truncate(MAX_ENDPOINTS);
        let endpoints: Vec<_> = offered.iter().map(|it| SocketAddr::new(it.ip, bound.port()).to_string()).collect();
        (!offered.is_empty()).then(|| (endpoints.join(","), offered))
    };
    if let Some(offered) = offer(&settings.interfaces) {
        return Ok(offered);
    }
    if let Some(filter) = &settings.config.interface {
        let names: std::collections::BTreeSet<_> = all.iter().map(|interface| interface.name.as_str()).collect();
        let reason = format!("no interface with an address matches it; there are {names:?}");
        if !settings.config.interface_is_nccls() {
            return Err(bad_setting("FARWRITE_INTERFACE", filter, reason));
        }
        tracing::warn!("ignoring NCCL_SOCKET_IFNAME={filter:?}: {reason}");
    }
    Ok(offer(&Filter::default()).unwrap_or_else(|| (from_here(bound).to_string(), Vec::new())))
}
