//! Addresses as text: `host:port`, a list of them, and optionally `#` and the id of the node that is meant.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;

use crate::config::{Settings, bad_setting};
use crate::error::{Error, Result};
use crate::memory::Deadline;

const MAX_ENDPOINTS: usize = 32;
const MAX_TEXT: usize = 2048;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Endpoint {
    host: String,
    pub port: u16,
}

impl Endpoint {
    fn parse(text: &str, default_port: Option<u16>) -> Result<Self, String> {
        let text = text.trim();
        let (host, port) = match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(Some((host, ""))) => (host, None),
            Some(Some((host, rest))) if rest.starts_with(':') => (host, Some(&rest[1..])),
            Some(_) => return Err("expected [IPv6 address]:port".into()),
            None if default_port.is_some() && text.parse::<Ipv6Addr>().is_ok() => (text, None),
            None => match text.rsplit_once(':') {
                Some((host, _)) if host.contains("://") => return Err("expected host:port, with no scheme".into()),
                Some((host, _)) if host.contains(':') => {
                    return Err("put an IPv6 address in brackets: [::1]:7000".into());
                }
                Some((host, port)) => (host.trim_end(), Some(port)),
                None => (text, None),
            },
        };
        let plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        let is_ipv6 = host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        let is_numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
        let is_valid = if is_numeric { host.parse::<Ipv4Addr>().is_ok() } else { host.chars().all(plain) };
        if !(is_ipv6 || is_valid) {
            return Err(format!("{host:?} is not a host name or an IP address"));
        }
        let port = match port {
            Some(port) => port.trim().parse().map_err(|_| format!("{port:?} is not a port from 0 to 65535"))?,
            None => default_port.ok_or("expected host:port")?,
        };
        Ok(Self { host: host.into(), port })
    }

    /// The resolver takes no deadline, so a name is looked up on a thread that may be left behind.
    pub fn resolve(&self, deadline: &Deadline) -> Result<Result<Vec<SocketAddr>, String>> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(Ok(vec![SocketAddr::new(ip, self.port)]));
        }
        let (name, (reply, answer)) = ((self.host.clone(), self.port), mpsc::channel());
        std::thread::Builder::new()
            .spawn(move || reply.send(name.to_socket_addrs().map(Iterator::collect::<Vec<_>>)))
            .map_err(|cause| Error::os("start a thread", cause))?;
        loop {
            match answer.recv_timeout(deadline.slice()) {
                Ok(found) => return Ok(found.map_err(|cause| format!("{} does not resolve: {cause}", self.host))),
                Err(_) => deadline.check(|| format!("the address of {}", self.host))?,
            }
        }
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    pub endpoints: Vec<Endpoint>,
    pub node: Option<u64>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        Self::with_default_port(text, None).map_err(|reason| {
            Error::InvalidArgument(format!(
                "{:?} is not an address: {reason}",
                text.chars().take(200).collect::<String>()
            ))
        })
    }

    fn with_default_port(text: &str, port: Option<u16>) -> Result<Self, String> {
        if text.len() > MAX_TEXT || text.split(',').count() > MAX_ENDPOINTS {
            return Err(format!("it may have {MAX_ENDPOINTS} parts and {MAX_TEXT} bytes"));
        }
        let (list, node) = text.split_once('#').map_or((text, None), |(list, node)| (list, Some(node.trim())));
        let node = node.map(|id| u64::from_str_radix(id, 16).map_err(|_| format!("{id:?} is not a node's id")));
        let endpoints = list.split(',').map(|part| Endpoint::parse(part, port)).collect::<Result<_, _>>()?;
        Ok(Self { endpoints, node: node.transpose()? })
    }
}

/// Without the node's id, so that it equals what that node advertises.
impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(","))
    }
}

/// Where a process on this host reaches a listener.
pub(super) fn from_here(bound: SocketAddr) -> SocketAddr {
    // A wildcard listener of either family takes IPv4, and loopback has no IPv6 address in many containers.
    if bound.ip().is_unspecified() { SocketAddr::new(Ipv4Addr::LOCALHOST.into(), bound.port()) } else { bound }
}

/// The address that a node listening on `bound` gives to others.
pub(super) fn advertised(bound: SocketAddr, settings: &Settings) -> Result<String> {
    if let Some(text) = &settings.config.advertise {
        let parsed = Address::with_default_port(text, Some(bound.port()));
        let mut address = parsed.map_err(|reason| bad_setting("FARWRITE_ADVERTISE", text, reason))?;
        address
            .endpoints
            .iter_mut()
            .filter(|endpoint| endpoint.port == 0)
            .for_each(|endpoint| endpoint.port = bound.port());
        return Ok(address.to_string());
    }
    if !bound.ip().is_unspecified() {
        return Ok(bound.to_string());
    }
    let mut all = if_addrs::get_if_addrs().map_err(|cause| Error::os("list the network interfaces", cause))?;
    all.retain(|interface| interface.ip().is_ipv4() || bound.is_ipv6() && !interface.is_link_local());
    all.sort_by_key(|interface| (!interface.is_oper_up(), interface.ip().is_ipv6()));
    let admitted = |loopback: bool| -> Vec<_> {
        let chosen = all.iter().filter(|interface| settings.interfaces.admits(&interface.name, None));
        let ips = chosen.map(if_addrs::Interface::ip).filter(|ip| ip.is_loopback() == loopback);
        ips.map(|ip| SocketAddr::new(ip, bound.port()).to_string()).take(MAX_ENDPOINTS).collect()
    };
    // To another host a loopback address means that host, so one is offered only when there is nothing else.
    match ([false, true].into_iter().map(admitted).find(|list| !list.is_empty()), &settings.config.interface) {
        (Some(list), _) => Ok(list.join(",")),
        (None, None) => Ok(from_here(bound).to_string()),
        (None, Some(filter)) => {
            let names: std::collections::BTreeSet<_> = all.iter().map(|interface| interface.name.as_str()).collect();
            let reason = format!("no interface with an address matches it or NCCL_SOCKET_IFNAME; there are {names:?}");
            Err(bad_setting("FARWRITE_INTERFACE", filter, reason))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_take_both_families_names_lists_and_an_id() {
        let address = Address::parse(" node-1.example:80 , [::1]:7,127.0.0.1: 9 #00000000000000ff").unwrap();
        assert_eq!(address.to_string(), "node-1.example:80,[::1]:7,127.0.0.1:9");
        assert_eq!(address.node, Some(255));
        assert_eq!(Address::with_default_port("::1,gateway", Some(5)).unwrap().to_string(), "[::1]:5,gateway:5");
    }

    #[test]
    fn a_malformed_address_is_quoted_in_its_error() {
        for text in [
            "",
            "host",
            ":80",
            "host:",
            "host:65536",
            "::1:80",
            "[::1",
            "tcp://a:1",
            "a b:1",
            "1.2.3:4",
            "a:1,",
            "a:1#x",
        ] {
            let message = Address::parse(text).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{text:?} is not an address")), "{message}");
        }
    }
}
