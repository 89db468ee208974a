//! Addressing: which ports are usable, and which pairs of two hosts' ports are worth a try. No I/O.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::config::Config;

/// Each try of a pair with no path takes seconds, so only the likeliest few are tried.
const MAX_ROUTES: usize = 8;
pub(super) const FULL_MEMBER: u16 = 0x8000;

/// A port as its device reports it.
#[derive(Debug, Clone)]
pub(crate) struct Port {
    pub active: bool,
    pub state: &'static str,
    pub ethernet: bool,
    pub lid: u16,
    pub needs_grh: bool,
    /// In bytes.
    pub mtu: u16,
    pub max_message: usize,
    /// Without the table's holes.
    pub gids: Vec<Gid>,
    pub pkeys: Vec<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub index: u8,
    pub raw: [u8; 16],
    pub roce_v2: bool,
}

impl Gid {
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.raw).to_canonical()
    }

    pub fn is_link_local(&self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Orders RoCE addresses: version 2, then routable, then IPv4.
    fn merit(&self) -> (bool, bool, bool) {
        (self.roce_v2, !self.is_link_local(), self.ip().is_ipv4())
    }

    fn bits_shared_with(&self, other: &Self) -> u32 {
        (u128::from_be_bytes(self.raw) ^ u128::from_be_bytes(other.raw)).leading_zeros()
    }
}

impl std::fmt::Display for Gid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}{})", self.index, self.ip(), if self.roce_v2 { ", RoCE v2" } else { "" })
    }
}

/// One end of a route: a usable port with one of its addresses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    /// The device's number within its node.
    pub device: u32,
    pub name: String,
    pub port: u8,
    pub ethernet: bool,
    pub lid: u16,
    pub needs_grh: bool,
    pub mtu: u16,
    pub max_message: usize,
    pub pkey_index: u16,
    pub gid: Gid,
}

impl std::fmt::Display for End {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

/// The two ends of a route.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ends {
    pub near: End,
    pub far: End,
}

impl Ends {
    pub fn reversed(self) -> Self {
        Self { near: self.far, far: self.near }
    }

    pub(super) fn address_vector(&self, config: &Config) -> AddressVector {
        let (near, far) = (&self.near, &self.far);
        let is_global = near.ethernet || near.needs_grh || far.needs_grh || near.gid.raw[..8] != far.gid.raw[..8];
        let traffic_class = config.traffic_class.unwrap_or(0);
        let grh = Grh { destination: far.gid.raw, source_index: near.gid.index, hop_limit: 255, traffic_class };
        AddressVector {
            port: near.port,
            mtu: near.mtu.min(far.mtu),
            lid: far.lid,
            service_level: config.service_level.unwrap_or(0),
            grh: is_global.then_some(grh),
        }
    }
}

/// A route as a queue pair is told it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AddressVector {
    pub port: u8,
    /// In bytes.
    pub mtu: u16,
    pub lid: u16,
    pub service_level: u8,
    pub grh: Option<Grh>,
}

/// A global route header.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Grh {
    pub destination: [u8; 16],
    pub source_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// The ends that a port offers, the best first, or why it offers none.
pub(crate) fn ends(device: u32, name: &str, number: u8, port: &Port, config: &Config) -> Result<Vec<End>, String> {
    if !port.active {
        return Err(format!("the port is {}", port.state));
    }
    let wanted = |&key: &u16| match config.pkey {
        Some(pkey) => key & !FULL_MEMBER == pkey & !FULL_MEMBER && key & !FULL_MEMBER != 0,
        None => key > FULL_MEMBER,
    };
    let full = port.pkeys.iter().position(|key| wanted(key) && *key > FULL_MEMBER);
    // A limited member can still reach full ones, so it is better than nothing.
    let limited = || port.pkeys.iter().position(|key| wanted(key) || config.pkey.is_none() && key & !FULL_MEMBER != 0);
    let pkey_index = full.or_else(limited).ok_or_else(|| {
        let keys: Vec<_> =
            port.pkeys.iter().filter(|&key| key & !FULL_MEMBER != 0).map(|key| format!("{key:#06x}")).collect();
        match config.pkey {
            Some(pkey) => {
                format!("FARWRITE_PKEY={pkey:#x} is not among its partition keys, which are {}", keys.join(", "))
            }
            None => "it has no partition key".into(),
        }
    })? as u16;
    let mut gids = port.gids.clone();
    if let Some((index, variable)) = config.gid_index_for(port.ethernet) {
        gids.retain(|gid| gid.index == index);
        if gids.is_empty() {
            let valid: Vec<_> = port.gids.iter().map(Gid::to_string).collect();
            return Err(format!("{variable}={index} is not valid; the valid indices are {}", valid.join(", ")));
        }
    }
    if port.ethernet {
        gids.sort_by_key(|gid| std::cmp::Reverse(gid.merit()));
    }
    gids.truncate(if port.ethernet { 16 } else { 1 });
    if gids.is_empty() {
        return Err("it has no GID; give its network interface an address".into());
    }
    let Port { ethernet, lid, needs_grh, mtu, max_message, .. } = *port;
    let end = |gid| End {
        device,
        name: name.into(),
        port: number,
        ethernet,
        lid,
        needs_grh,
        mtu,
        max_message,
        pkey_index,
        gid,
    };
    Ok(gids.into_iter().map(end).collect())
}

/// The routes to try, in order. Each side lists its ends port by port, in the order that it prefers them.
pub(crate) fn routes(near: &[End], far: &[End]) -> Vec<Ends> {
    fn ports(ends: &[End]) -> impl Iterator<Item = (usize, &[End])> {
        ends.chunk_by(|a, b| (a.device, a.port) == (b.device, b.port)).enumerate()
    }
    let mut ranked = Vec::new();
    for (i, ours) in ports(near) {
        for (j, theirs) in ports(far) {
            let pairs = ours.iter().flat_map(|near| theirs.iter().map(move |far| (near, far)));
            let mut pairs: Vec<_> = pairs.filter(|(near, far)| can_meet(near, far)).collect();
            pairs.sort_by_key(|(near, far)| std::cmp::Reverse((near.gid.merit(), near.gid.bits_shared_with(&far.gid))));
            // The best pair of addresses may be of a family that the fabric does not route.
            let family = |(near, _): &(&End, &End)| (near.gid.ip().is_ipv4(), near.gid.is_link_local());
            let second = pairs.iter().find(|pair| family(pair) != family(&pairs[0]) && pair.0.gid.roce_v2);
            for (choice, (near, far)) in pairs.first().into_iter().chain(second).enumerate() {
                let route = Ends { near: (*near).clone(), far: (*far).clone() };
                ranked.push(((choice, i.max(j), i.abs_diff(j)), route));
            }
        }
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, route)| route).take(MAX_ROUTES).collect()
}

fn can_meet(near: &End, far: &End) -> bool {
    near.ethernet == far.ethernet && (!near.ethernet || near.gid.merit() == far.gid.merit())
}
