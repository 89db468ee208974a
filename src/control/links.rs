//! The pairs of addresses between which two nodes make their sockets. No I/O.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::config::{MAX_RAILS, Rails};
use crate::sys::network::Interface;

/// Beside verbs, sockets carry little. This many links let them outlive a failure and a link that never worked.
const BESIDE_VERBS: usize = 3;

/// An address of this node and one of the peer's. The first link of a session is that of its first connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub near: IpAddr,
    pub far: IpAddr,
}

impl Link {
    pub fn reversed(self) -> Self {
        Self { near: self.far, far: self.near }
    }
}

/// `first`, and a link from each other interface of ours to one of the peer's in its subnet, or else of its name.
pub(super) fn pair(first: Link, ours: &[Interface], theirs: &[Interface]) -> Vec<Link> {
    let name_of = |all: &[Interface], ip| all.iter().find(|interface| interface.ip == ip).map(|it| it.name.clone());
    let mut used_here: Vec<_> = name_of(ours, first.near).into_iter().collect();
    let mut links = vec![first];
    for near in ours {
        // Many hosts have one address in common, such as that of a container bridge.
        let is_apart = |far: &&Interface| ours.iter().all(|own| own.ip != far.ip);
        let is_namesake = |far: &Interface| far.name == near.name && far.ip.is_ipv4() == near.ip.is_ipv4();
        let reachable =
            theirs.iter().filter(is_apart).filter(|far| near.shares_subnet_with(far.ip) || is_namesake(far));
        let is_taken = |far: &Interface| links.iter().any(|link| link.far == far.ip);
        let far = reachable.min_by_key(|far| (!near.shares_subnet_with(far.ip), is_taken(far), !is_namesake(far)));
        if let Some(far) = far.filter(|_| !used_here.contains(&near.name) && !near.ip.is_loopback()) {
            links.push(Link { near: near.ip, far: far.ip });
            used_here.push(near.name.clone());
        }
    }
    links
}

/// The links of a session's rails over TCP, or those that it has beside verbs.
///
/// If it `spares_first`, that link only stands by, and is not one of a number.
pub(super) fn choose(mut links: Vec<Link>, spares_first: bool, rails: Rails, is_tcp: bool) -> Vec<Link> {
    match rails {
        _ if !is_tcp => links.truncate(BESIDE_VERBS),
        Rails::Auto => links.truncate(1),
        Rails::All => links.truncate(MAX_RAILS),
        Rails::Count(count @ 2..) if spares_first => {
            let carriers = links.split_off(1);
            links.extend(carriers.into_iter().cycle().take(count.min(MAX_RAILS - 1)));
        }
        Rails::Count(count) => links = links.into_iter().cycle().take(count).collect(),
    }
    links
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(interfaces: &[(&str, &str)]) -> Vec<Interface> {
        let interface = |&(name, ip): &(&str, &str)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix: if ip.contains(':') { 64 } else { 24 },
            is_up: true,
        };
        interfaces.iter().map(interface).collect()
    }

    #[test]
    fn interfaces_pair_by_subnet_then_by_name_and_once_each() {
        let ours = host(&[
            ("eth0", "10.0.0.1"),
            ("eth1", "10.0.1.1"),
            ("eth2", "10.1.2.1"),
            ("storage", "10.9.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth1", "2001:db8::1"),
        ]);
        let theirs = host(&[
            ("eth1", "10.0.0.2"),
            ("eth0", "10.0.1.2"),
            ("eth2", "10.2.2.2"),
            ("docker0", "172.17.0.1"),
            ("eth0", "2001:db8::2"),
        ]);
        let links = pair(Link { near: ours[1].ip, far: theirs[1].ip }, &ours, &theirs);
        let text = |links: &[Link]| links.iter().map(|link| format!("{} {}", link.near, link.far)).collect::<Vec<_>>();
        assert_eq!(text(&links), ["10.0.1.1 10.0.1.2", "10.0.0.1 10.0.0.2", "10.1.2.1 10.2.2.2"]);
        assert_eq!(choose(links.clone(), false, Rails::Auto, true), links[..1]);
        assert_eq!(choose(links.clone(), false, Rails::Count(5), true), [&links[..], &links[..2]].concat());
        assert_eq!(choose(links.clone(), true, Rails::Count(4), true), [&links[..], &links[1..]].concat());
    }
}
