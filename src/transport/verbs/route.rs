//! Addressing: which ports are usable, under which addresses, and how one reaches another. No I/O.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::config::{Config, Rails};

pub(super) const FULL_MEMBER: u16 = 0x8000;
const MAX_PKEYS: usize = 128;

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
    /// How many bytes may be registered with its device, queues included.
    pub locked_limit: Option<u64>,
    /// Without the table's holes.
    pub gids: Vec<Gid>,
    pub pkeys: Vec<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub index: u8,
    pub raw: [u8; 16],
    pub roce_v2: bool,
    /// The bits that name its subnet. A RoCE address of another network namespace has none: the kernel lists those too.
    pub prefix: Option<u8>,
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
    pub(super) fn merit(&self) -> (bool, bool, bool) {
        (self.roce_v2, !self.is_link_local(), self.ip().is_ipv4())
    }

    /// The LID under which routers take InfiniBand packets for this address, if it is of that kind.
    fn floating_lid(&self) -> Option<u16> {
        Some(u16::from_be_bytes([self.raw[4], self.raw[5]])).filter(|&lid| lid != 0)
    }

    pub(super) fn bits_shared_with(&self, other: &Self) -> u32 {
        (u128::from_be_bytes(self.raw) ^ u128::from_be_bytes(other.raw)).leading_zeros()
    }
}

impl std::fmt::Display for Gid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}{})", self.index, self.ip(), if self.roce_v2 { ", RoCE v2" } else { "" })
    }
}

/// An entry of a partition key table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pkey {
    pub index: u16,
    pub key: u16,
}

impl Pkey {
    pub fn partition(self) -> u16 {
        self.key & !FULL_MEMBER
    }

    pub fn is_full(self) -> bool {
        self.key & FULL_MEMBER != 0
    }

    pub fn list(pkeys: &[Self]) -> String {
        pkeys.iter().map(|pkey| format!("{:#06x}", pkey.key)).collect::<Vec<_>>().join(", ")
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
    pub locked_limit: Option<u64>,
    /// Its host has faster ports.
    pub is_slow: bool,
    /// The keys that it may use, the best first. Once it is paired there is one.
    pub pkeys: Vec<Pkey>,
    pub gid: Gid,
}

impl End {
    pub fn is_same_port(&self, other: &Self) -> bool {
        (self.device, self.port) == (other.device, other.port)
    }

    pub fn can_meet(&self, far: &Self) -> bool {
        self.ethernet == far.ethernet && (!self.ethernet || self.gid.merit() == far.gid.merit())
    }

    pub fn shares_subnet_with(&self, far: &Self) -> bool {
        let (ours, theirs) = (&self.gid, &far.gid);
        if self.ethernet {
            return ours.bits_shared_with(theirs) >= ours.prefix.min(theirs.prefix).unwrap_or(128).into();
        }
        // A floating LID lies inside the prefix, and differs within a subnet.
        let start = if ours.floating_lid().or(theirs.floating_lid()).is_some() { 6 } else { 0 };
        ours.raw[start..8] == theirs.raw[start..8]
    }

    /// The one of `current` that stands for this end now: its port with its address, or else with one like it.
    pub fn successor<'a>(&self, current: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let alike = current.filter(|end| end.is_same_port(self) && end.can_meet(self));
        let end = alike.min_by_key(|end| std::cmp::Reverse(end.gid.bits_shared_with(&self.gid)))?;
        let partition = self.pkeys.first()?.partition();
        let pkey = end.pkeys.iter().find(|pkey| pkey.partition() == partition)?;
        Some(Self { pkeys: vec![*pkey], ..end.clone() })
    }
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

    pub fn locked_limit(&self) -> Option<u64> {
        self.near.locked_limit.into_iter().chain(self.far.locked_limit).min()
    }

    /// Memory counts against a limit once for each device that it is registered with. So under one, `auto` is one rail.
    pub fn limit_rails(&self, rails: Rails) -> Rails {
        if rails == Rails::Auto && self.locked_limit().is_some() { Rails::Count(1) } else { rails }
    }

    pub(super) fn address_vector(&self, config: &Config) -> AddressVector {
        let (near, far) = (&self.near, &self.far);
        let crosses_router = !near.ethernet && !near.shares_subnet_with(far);
        let is_global = near.ethernet || near.needs_grh || far.needs_grh || crosses_router;
        let traffic_class = config.traffic_class.unwrap_or(0);
        let grh = Grh { destination: far.gid.raw, source_index: near.gid.index, hop_limit: 255, traffic_class };
        AddressVector {
            port: near.port,
            mtu: near.mtu.min(far.mtu),
            lid: far.gid.floating_lid().filter(|_| crosses_router).unwrap_or(far.lid),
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
    let pkeys = usable_pkeys(port, config)?;
    let own: Vec<_> = port.gids.iter().copied().filter(|gid| gid.prefix.is_some()).collect();
    let mut gids = own.clone();
    if let Some((index, variable)) = config.gid_index_for(port.ethernet) {
        gids.retain(|gid| gid.index == index);
        if gids.is_empty() {
            let valid: Vec<_> = own.iter().map(Gid::to_string).collect();
            return Err(format!("{variable}={index} is not valid; the valid indices are {}", valid.join(", ")));
        }
    }
    if port.ethernet {
        gids.sort_by_key(|gid| std::cmp::Reverse(gid.merit()));
    } else {
        gids.sort_by_key(|gid| !(gid.index == 1 && gid.floating_lid().is_some()));
    }
    gids.truncate(if port.ethernet { 16 } else { 1 });
    if gids.is_empty() {
        return Err("it has no GID in this network namespace; give its network interface an address".into());
    }
    let Port { ethernet, lid, needs_grh, mtu, max_message, locked_limit, .. } = *port;
    let end = |gid| End {
        device,
        name: name.into(),
        port: number,
        ethernet,
        lid,
        needs_grh,
        mtu,
        max_message,
        locked_limit,
        is_slow: false,
        pkeys: pkeys.clone(),
        gid,
    };
    Ok(gids.into_iter().map(end).collect())
}

/// The keys that the settings admit, those of full membership first. A limited member can still reach full ones.
fn usable_pkeys(port: &Port, config: &Config) -> Result<Vec<Pkey>, String> {
    let table = (0..).zip(&port.pkeys).map(|(index, &key)| Pkey { index, key });
    let all: Vec<_> = table.filter(|pkey| pkey.partition() != 0).collect();
    let mut usable = all.clone();
    usable.retain(|pkey| config.pkey.is_none_or(|wanted| pkey.partition() == wanted & !FULL_MEMBER));
    usable.sort_by_key(|pkey| !pkey.is_full());
    usable.truncate(MAX_PKEYS);
    match config.pkey {
        _ if !usable.is_empty() => Ok(usable),
        Some(pkey) => {
            Err(format!("FARWRITE_PKEY={pkey:#x} is not among its partition keys, which are {}", Pkey::list(&all)))
        }
        None => Err("it has no partition key".into()),
    }
}
