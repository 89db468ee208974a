//! The one grammar of addresses: of nodes, of meeting places, of etcd servers and of the files that stand in for them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

pub(crate) const MAX_ENDPOINTS: usize = 32;
const MAX_TEXT: usize = 2048;
const ETCD_PORT: u16 = 2379;

/// What follows `scheme`, if `text` starts with it in either case.
pub(crate) fn after_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = text.trim().split_at_checked(scheme.len())?;
    start.eq_ignore_ascii_case(scheme).then_some(rest)
}

/// A host name, an IPv4 address, or an IPv6 address with or without brackets.
pub(crate) fn parse_host(text: &str) -> Result<String, String> {
    let text = text.trim();
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_name = |name: &str| {
        (1..=253).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    let valid = if bare.contains(':') {
        let (address, zone) = bare.split_once('%').unwrap_or((bare, "0"));
        address.parse::<Ipv6Addr>().is_ok() && is_name(zone)
    } else if bare.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        bare.parse::<IpAddr>().is_ok()
    } else {
        is_name(bare)
    };
    if valid { Ok(bare.to_owned()) } else { Err(format!("{text:?} is not a host name or an IP address")) }
}

/// A host name or IP address, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Endpoint {
    /// Without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// `host:port` or `[IPv6 address]:port`, with or without `tcp://`. The port may be 0, or absent if there is a
    /// default.
    fn parse_any(text: &str, default_port: Option<u16>) -> Result<Self, String> {
        let text = after_scheme(text, "tcp://").map_or(text.trim(), |rest| rest.trim_end_matches('/'));
        if let (Ok(host), Some(port)) = (parse_host(text), default_port) {
            return Ok(Self { host, port });
        }
        if let Some((scheme, _)) = text.split_once("://") {
            return Err(format!("{scheme}:// is not supported here"));
        }
        let (host, port) = text
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains(':') || host.trim_end().ends_with(']'))
            .ok_or_else(|| format!("{text:?} is not host:port, or [address]:port for IPv6"))?;
        let port = port.trim().parse().map_err(|_| format!("{port:?} is not a port from 0 to 65535"))?;
        Ok(Self { host: parse_host(host)?, port })
    }

    /// An endpoint that can be dialled.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_any(text, None)?.dialable()
    }

    /// An endpoint that can be dialled, or a host alone, which gets port 0.
    pub fn parse_with_optional_port(text: &str) -> Result<Self, String> {
        match Self::parse(text) {
            Ok(endpoint) => Ok(endpoint),
            Err(_) => Ok(Self { host: parse_host(text)?, port: 0 }),
        }
    }

    /// A comma-separated list of at least one.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        text.split(',').map(Self::parse).collect()
    }

    fn dialable(self) -> Result<Self, String> {
        if self.port == 0 { Err(format!("the port in \"{self}\" is not a number from 1 to 65535")) } else { Ok(self) }
    }

    /// Whether this is loopback on every machine. A host's own name is not, whatever it resolves to there.
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost") || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// Whether the host is an IPv6 address. Unlike [`ip`](Self::ip), this takes one with a zone.
    pub fn is_ipv6(&self) -> bool {
        self.host.contains(':')
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if self.is_ipv6() { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

fn list(endpoints: &[Endpoint]) -> String {
    endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(",")
}

/// Parts an address into its list of endpoints and, if it has a `#`, the node's id. Neither part is checked.
pub(crate) fn split_node_id(address: &str) -> (&str, Option<&str>) {
    match address.split_once('#') {
        Some((endpoints, id)) => (endpoints, Some(id.trim())),
        None => (address, None),
    }
}

/// An address that leads to the node `id` only, and never to a later one on the same port.
pub(crate) fn with_node_id(endpoints: &str, id: u64) -> String {
    format!("{endpoints}#{id:016x}")
}

/// A node's endpoints, and optionally `#` and the id of the node that is meant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    pub endpoints: Vec<Endpoint>,
    pub node: Option<u64>,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        Self::with_default_port(text, None).map_err(|reason| {
            let shown: String = text.chars().take(200).collect();
            Error::InvalidArgument(format!("{shown:?} is not an address: {reason}"))
        })
    }

    /// The endpoints in an address, all of which can be dialled.
    pub fn dialable_endpoints(text: &str) -> Result<Vec<Endpoint>, String> {
        let (list, _) = split_node_id(text);
        Endpoint::parse_list(list)
    }

    pub fn with_default_port(text: &str, port: Option<u16>) -> Result<Self, String> {
        if text.len() > MAX_TEXT || text.split(',').count() > MAX_ENDPOINTS {
            return Err(format!("it may have {MAX_ENDPOINTS} parts and {MAX_TEXT} bytes"));
        }
        let (list, node) = split_node_id(text);
        let node = node.map(|id| u64::from_str_radix(id, 16).map_err(|_| format!("{id:?} is not a node's id")));
        let endpoints = list.split(',').map(|part| Endpoint::parse_any(part, port)).collect::<Result<_, _>>()?;
        Ok(Self { endpoints, node: node.transpose()? })
    }
}

/// Without the node's id, so that it equals what that node advertises.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&list(&self.endpoints))
    }
}

/// Servers of etcd, and the prefix of the keys that are used there.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct EtcdAddress {
    pub servers: Vec<Endpoint>,
    /// Empty, or steps that each follow a slash.
    pub prefix: String,
}

impl EtcdAddress {
    /// `host[:port],host[:port][/prefix]`. It may start with `etcd://`, and each server with `http://`.
    pub fn parse(text: &str) -> Result<Self, String> {
        fn server(text: &str) -> (&str, &str) {
            let text = after_scheme(text, "http://").unwrap_or(text.trim());
            if text.contains("://") { (text, "") } else { text.split_once('/').unwrap_or((text, "")) }
        }
        let mut parts = after_scheme(text, "etcd://").unwrap_or(text).split(',');
        let (mut servers, mut path) = (Vec::new(), "");
        for part in parts.by_ref() {
            let endpoint;
            (endpoint, path) = server(part);
            servers.push(Endpoint::parse_any(endpoint, Some(ETCD_PORT))?.dialable()?);
            if !path.is_empty() {
                break;
            }
        }
        if parts.clone().any(|part| Endpoint::parse(server(part).0).is_ok()) {
            return Err("the prefix comes after the last server".into());
        }
        let path = [path].into_iter().chain(parts).collect::<Vec<_>>().join(",");
        let prefix = path.split('/').filter(|step| !step.is_empty()).flat_map(|step| ["/", step]).collect();
        Ok(Self { servers, prefix })
    }
}

impl fmt::Display for EtcdAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "etcd://{}/{}", list(&self.servers), self.prefix.trim_start_matches('/'))
    }
}

/// A path with a leading `~` replaced by the home directory, which no shell does after `file:` or `=`.
pub(crate) fn expand_home(path: &Path) -> Result<PathBuf, String> {
    match path.strip_prefix("~") {
        Ok(rest) => Ok(std::env::home_dir().ok_or("there is no home directory for ~ to stand for")?.join(rest)),
        Err(_) if path.as_os_str().as_encoded_bytes().starts_with(b"~") => {
            Err("only ~/ is expanded; write the whole path, or ./ before a name that starts with ~".into())
        }
        Err(_) => Ok(path.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_take_both_families_names_lists_a_scheme_and_an_id() {
        let address = Address::parse(" node-1.example:80 , TCP://[::1]:7/,127.0.0.1: 9 #00000000000000ff").unwrap();
        assert_eq!(address.to_string(), "node-1.example:80,[::1]:7,127.0.0.1:9");
        assert_eq!(address.node, Some(255));
        assert_eq!(Address::with_default_port("::1,gateway", Some(5)).unwrap().to_string(), "[::1]:5,gateway:5");
    }

    #[test]
    fn a_malformed_address_is_quoted_in_its_error() {
        let hosts = ["", "host", ":80", "::1:80", "[::1", "udp://a:1", "a b:1", "1.2.3:4"];
        for text in hosts.into_iter().chain(["host:", "host:65536", "a:1,", "a:1#x"]) {
            let message = Address::parse(text).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{text:?} is not an address")), "{message}");
        }
    }

    #[test]
    fn etcd_servers_are_read_as_paddle_and_etcdctl_write_them() {
        for (text, expected) in [
            ("a:1,[::1]:2", "etcd://a:1,[::1]:2/"),
            (" http://a:1/ , HTTP://[::1]:2/ ", "etcd://a:1,[::1]:2/"),
            ("etcd://a:1,[::1]:2/jobs//7/", "etcd://a:1,[::1]:2/jobs/7"),
            ("etcd://host/p", "etcd://host:2379/p"),
            ("a,[::1]/lr=1,seed=2", "etcd://a:2379,[::1]:2379/lr=1,seed=2"),
        ] {
            assert_eq!(EtcdAddress::parse(text).unwrap().to_string(), expected);
        }
        for bad in ["", "a:0", "a:1,", "https://a:1", "a b:1", "a:1/x,b:2"] {
            assert!(EtcdAddress::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_tilde_is_the_home_directory_or_an_error() {
        assert_eq!(expand_home("~/meet".as_ref()), Ok(std::env::home_dir().unwrap().join("meet")));
        assert_eq!(expand_home("./~/a~".as_ref()), Ok("./~/a~".into()));
        assert!(expand_home("~ada/meet".as_ref()).is_err());
    }
}
