//! This rank's RDMA ports and interfaces: which there are, which a peer is reached by, and a node for each alone.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use farwrite::__private::{Interface, PortSurvey, survey_devices, survey_gpus, survey_interfaces};
use farwrite::{Config, Node, Peer, Rails, Result, Transport};

use super::Seat;
use crate::bench::counters::Source;
use crate::bench::messages::{Nic, Path};
use crate::bench::plan::{Memory, Plan};
use crate::bench::row::Rail;
use crate::bench::{post, traffic};

pub struct Nics {
    ports: Vec<(String, PortSurvey)>,
    interfaces: Vec<Interface>,
    /// Those that a run could test, each with its own node under `--each-device`.
    testable: Vec<(Nic, Option<Node>)>,
    /// Under `--each-device` on GPU memory, the ports that are nearest to each GPU.
    near_gpus: Vec<Vec<String>>,
    local_rank: usize,
    /// Why each NIC is tested over TCP, though the settings did not ask for that.
    fallback: Option<String>,
}

impl Nics {
    pub fn survey(node: &Node, plan: &Plan, seat: &Seat) -> Result<Self> {
        let config = node.config();
        let may_use_verbs = matches!(config.transport, None | Some(Transport::Auto | Transport::Verbs));
        let ports = if may_use_verbs { ports_of(config) } else { Vec::new() };
        // A device that was named and is not there must not pass as a test of TCP.
        let uses_verbs = may_use_verbs && (!ports.is_empty() || config.device.is_some());
        let fallback = (plan.each_device && may_use_verbs && !uses_verbs).then(|| "a host has no RDMA port".into());
        let gpus = if plan.each_device && plan.memory == Memory::Cuda { survey_gpus(config)? } else { Vec::new() };
        let near_gpus = gpus.into_iter().map(|gpu| gpu.nearest_ports).collect();
        let (interfaces, local_rank) = (survey_interfaces(node), seat.local_rank);
        let mut nics = Self { ports, interfaces, testable: Vec::new(), near_gpus, local_rank, fallback };
        let candidates =
            if uses_verbs { nics.port_candidates(config, seat) } else { nics.interface_candidates(config, seat) };
        for (mut nic, listen, mut config) in candidates {
            let mut own = None;
            if plan.each_device && nic.fault.is_none() {
                config.rails = Some(Rails::Count(1));
                match Node::listen_with(&listen, &config) {
                    Ok(node) => own = Some(node),
                    Err(error) => nic.fault = Some(error.to_string()),
                }
            }
            if let Some(node) = &own {
                traffic::prepare(node, plan.memory, nics.gpu_near(&nic.name))?;
            }
            nic.address = own.as_ref().map(post::address_of);
            nics.testable.push((nic, own));
        }
        Ok(nics)
    }

    /// Each port, with where and how a node would listen that uses it alone.
    fn port_candidates(&self, config: &Config, seat: &Seat) -> Vec<(Nic, String, Config)> {
        let candidate = |(name, port): &(String, PortSurvey)| {
            let mut config = config.clone();
            (config.transport, config.device) = (Some(Transport::Verbs), Some(name.clone()));
            let subnet =
                port.choice.as_ref().ok().and_then(|choice| choice.subnet).map(|(gid, bits)| subnet(gid, bits));
            let nic = Nic { name: name.clone(), subnet, fault: port.choice.clone().err(), ..Nic::default() };
            (nic, if seat.is_on_loopback { "127.0.0.1:0" } else { "[::]:0" }.into(), config)
        };
        self.ports.iter().map(candidate).collect()
    }

    /// The same for each interface, at the first of its addresses.
    fn interface_candidates(&self, config: &Config, seat: &Seat) -> Vec<(Nic, String, Config)> {
        let mut seen = BTreeSet::new();
        let interfaces = self.interfaces.iter().filter(|interface| interface.ip.is_loopback() == seat.is_on_loopback);
        let candidate = |Interface { name, ip, prefix, is_up }: &Interface| {
            let mut config = config.clone();
            (config.transport, config.interface, config.advertise) =
                (Some(Transport::Tcp), Some(format!("={name}")), None);
            let subnet = match ip {
                IpAddr::V4(ip) => subnet(ip.to_ipv6_mapped(), 96 + prefix),
                IpAddr::V6(ip) => subnet(*ip, *prefix),
            };
            let fault = (!is_up).then(|| "its link is down".into());
            let nic =
                Nic { name: name.clone(), subnet: Some(subnet), ip: Some(ip.to_string()), fault, ..Nic::default() };
            (nic, SocketAddr::new(*ip, 0).to_string(), config)
        };
        interfaces.filter(|interface| seen.insert(&interface.name)).map(candidate).collect()
    }

    pub fn list(&self) -> Vec<Nic> {
        self.testable.iter().map(|(nic, _)| nic.clone()).collect()
    }

    pub fn ips(&self) -> Vec<IpAddr> {
        self.interfaces.iter().map(|interface| interface.ip).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn node(&self, nic: usize) -> Option<&Node> {
        self.testable.get(nic)?.1.as_ref()
    }

    /// The GPU to measure with, on that NIC alone or on all.
    pub fn gpu(&self, nic: Option<usize>) -> usize {
        nic.and_then(|nic| self.testable.get(nic)).map_or(self.local_rank, |(nic, _)| self.gpu_near(&nic.name))
    }

    fn gpu_near(&self, port: &String) -> usize {
        self.near_gpus.iter().position(|ports| ports.contains(port)).unwrap_or(self.local_rank)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.testable.iter().filter_map(|(_, node)| node.as_ref())
    }

    fn port(&self, name: &str) -> Option<&PortSurvey> {
        self.ports.iter().find(|(known, _)| known == name).map(|(_, port)| port)
    }

    /// A rail's end over TCP is an IP address.
    fn interface(&self, end: &str) -> Option<&Interface> {
        let ip = end.parse::<IpAddr>().ok()?.to_canonical();
        self.interfaces.iter().find(|interface| interface.ip == ip)
    }

    /// `before` is what its rails had carried when the row began.
    pub fn path_to(&self, peer: &Peer, before: &[farwrite::Rail]) -> Path {
        let rails = peer.rails().unwrap_or_default();
        let device = peer.devices().map(|(near, _)| near);
        let interface = rails.first().and_then(|rail| self.interface(&rail.local));
        // As in `200 Gb/sec (4X HDR)`.
        let rate_of = |name: &str| self.port(name)?.rate.as_ref()?.split(' ').next()?.parse().ok();
        let speed = interface.and_then(Interface::speed).map(|megabits| f64::from(megabits) / 1e3);
        let rail = |(now, before): (&farwrite::Rail, &farwrite::Rail)| Rail {
            src: self.interface(&now.local).map_or(&now.local, |interface| &interface.name).clone(),
            dst: now.remote.clone(),
            up: now.up,
            bytes: now.bytes.saturating_sub(before.bytes),
        };
        Path {
            transport: peer.transport().name().into(),
            fallback: peer
                .fallback_reason()
                .or(self.fallback.as_deref().filter(|_| peer.transport() == Transport::Tcp))
                .map(str::to_owned),
            link_gbit_per_s: device.as_deref().and_then(rate_of).or(speed),
            device,
            interface: interface.map(|interface| interface.name.clone()),
            rails: rails.iter().zip(before).filter(|_| rails.len() > 1).map(rail).collect(),
        }
    }

    /// Shared memory has none.
    pub fn counters_of(&self, peer: &Peer) -> Option<Source> {
        let ends: BTreeSet<_> = peer.rails().ok()?.into_iter().map(|rail| rail.local).collect();
        match peer.transport() {
            Transport::Verbs => {
                Some(Source::Ports(ends.iter().filter_map(|end| Some(self.port(end)?.directory.clone())).collect()))
            }
            Transport::Tcp => {
                Some(Source::Tcp(ends.iter().filter_map(|end| Some(self.interface(end)?.name.clone())).collect()))
            }
            _ => None,
        }
    }
}

/// Those that the settings admit, whether or not they are up.
fn ports_of(config: &Config) -> Vec<(String, PortSurvey)> {
    let mut found = Vec::new();
    for device in survey_devices(config).map(|(devices, _)| devices).unwrap_or_default() {
        let ports = (1..).zip(device.ports.into_iter().flatten());
        found.extend(ports.filter_map(|(number, port)| Some((format!("{}:{number}", device.name), port.ok()?))));
    }
    found
}

fn subnet(address: Ipv6Addr, bits: u8) -> String {
    let mask = u128::MAX.checked_shl(128 - u32::from(bits)).unwrap_or(0);
    format!("{}/{bits}", Ipv6Addr::from_bits(address.to_bits() & mask))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_that_is_tested_alone_moves_the_memory_of_a_gpu_near_it() {
        let testable = ["a:1", "b:1", "c:1"].map(|name| (Nic { name: name.into(), ..Nic::default() }, None)).into();
        let near_gpus = vec![vec!["b:1".into()], vec!["a:1".into()]];
        let nics = Nics { ports: vec![], interfaces: vec![], testable, near_gpus, local_rank: 5, fallback: None };
        assert_eq!([Some(0), Some(1), Some(2), None].map(|nic| nics.gpu(nic)), [1, 0, 5, 5]);
    }
}
