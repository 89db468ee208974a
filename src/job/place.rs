//! Where ranks meet, and the syntax of addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

/// A host name or IP address, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Endpoint {
    /// Without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (host, port) = text
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains(':') || host.ends_with(']'))
            .ok_or_else(|| format!("{text:?} is not host:port, or [address]:port for IPv6"))?;
        let port = port.trim().parse().ok().filter(|&port| port != 0);
        let port = port.ok_or_else(|| format!("the port in {text:?} is not a number from 1 to 65535"))?;
        Ok(Self { host: parse_host(host)?, port })
    }

    /// A comma-separated list of at least one.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        text.split(',').map(Self::parse).collect()
    }

    /// Whether this is loopback on every machine. A host's own name is not, whatever it resolves to there.
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost") || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// A host name, an IPv4 address, or an IPv6 address with or without brackets.
pub(super) fn parse_host(text: &str) -> Result<String, String> {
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

/// How the other ranks find rank 0.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Place {
    /// It listens here.
    Address(Endpoint),
    /// It writes its address to this file.
    File(PathBuf),
    /// It puts its address under this prefix.
    Etcd { servers: Vec<Endpoint>, prefix: String },
}

impl Place {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let after = |scheme: &str| {
            text.split_at_checked(scheme.len())
                .filter(|(start, _)| start.eq_ignore_ascii_case(scheme))
                .map(|(_, rest)| rest)
        };
        if let Some(path) = after("file://").or_else(|| after("file:")).map(str::trim) {
            return if path.is_empty() {
                Err("expected a path after file:".into())
            } else {
                Ok(Self::File(path.into()))
            };
        }
        if let Some(rest) = after("etcd://") {
            let (servers, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let server = |text: &str| match parse_host(text) {
                Ok(host) => Ok(Endpoint { host, port: 2379 }),
                Err(_) => Endpoint::parse(text),
            };
            let servers = servers.split(',').map(server).collect::<Result<_, _>>()?;
            return Ok(Self::Etcd { servers, prefix: prefix.trim_matches('/').into() });
        }
        Endpoint::parse(after("tcp://").unwrap_or(text))
            .map(Self::Address)
            .map_err(|reason| format!("{reason}; expected host:port, file:PATH or etcd://host:port/prefix"))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(endpoint) => endpoint.fmt(f),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Etcd { servers, prefix } => {
                write!(f, "etcd://{}/{prefix}", servers.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_place_is_read() {
        for (text, expected) in [
            (" node-1.example:29400 ", "node-1.example:29400"),
            ("tcp://127.0.0.1:1", "127.0.0.1:1"),
            ("[fe80::1%eth0]:80", "[fe80::1%eth0]:80"),
            ("File:/shared/my job", "file:/shared/my job"),
            ("file:///shared/job", "file:/shared/job"),
            ("ETCD://a,[::1]:7/x/y/", "etcd://a:2379,[::1]:7/x/y"),
        ] {
            assert_eq!(Place::parse(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_malformed_place_is_refused() {
        for text in [
            "host",
            "host:",
            ":1",
            "host:0",
            "host:65536",
            "::1:80",
            "[::1]",
            "a b:1",
            "1.2.3:4",
            "file:",
            "etcd://",
            "é",
            "x://a:1",
        ] {
            assert!(Place::parse(text).is_err(), "{text}");
        }
    }
}
