//! Where ranks meet.

use std::fmt;
use std::path::PathBuf;

use crate::address::{Endpoint, EtcdAddress, after_scheme, expand_home};

/// How the other ranks find rank 0.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Place {
    /// It listens here.
    Address(Endpoint),
    /// It writes its address to this file.
    File(PathBuf),
    /// It puts its address under this prefix.
    Etcd(EtcdAddress),
}

impl Place {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            return Err("it is not UTF-8 text".into());
        }
        if let Some(path) = after_scheme(text, "file://").or_else(|| after_scheme(text, "file:")) {
            return match path.trim() {
                "" => Err("expected a path after file:".into()),
                path => expand_home(path.as_ref()).map(Self::File),
            };
        }
        if after_scheme(text, "etcd://").is_some() {
            return EtcdAddress::parse(text).map(Self::Etcd);
        }
        Endpoint::parse(text)
            .map(Self::Address)
            .map_err(|reason| format!("{reason}; expected host:port, file:PATH or etcd://host:port/prefix"))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(endpoint) => endpoint.fmt(f),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Etcd(address) => address.fmt(f),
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
        assert_eq!(Place::parse("file:~/meet"), Ok(Place::File(std::env::home_dir().unwrap().join("meet"))));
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
