//! Telling this network namespace's RoCE addresses from those of the host and of other pods.

use std::io;
use std::net::IpAddr;

use super::super::route::Gid;
use crate::sys::network::Interface;

/// Gives each of our own GIDs the length of its subnet's prefix, and takes it from the others.
pub(super) fn find_subnets(gids: &mut [Gid]) -> io::Result<()> {
    let interfaces = Interface::all()?;
    let hardware_addresses = hardware_addresses();
    for gid in gids {
        gid.prefix = match (interfaces.iter().find(|interface| interface.ip == gid.ip()), gid.ip()) {
            (Some(interface), IpAddr::V4(_)) => Some(96 + interface.prefix),
            (Some(interface), IpAddr::V6(_)) => Some(interface.prefix),
            // Every interface has such a GID, even with no IP address.
            (None, _) => (gid.is_link_local() && hardware_addresses.contains(&made_from(gid))).then_some(64),
        };
    }
    Ok(())
}

fn hardware_addresses() -> Vec<String> {
    let interfaces = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let addresses = interfaces.filter_map(|interface| std::fs::read_to_string(interface.path().join("address")).ok());
    addresses.map(|address| address.trim().to_owned()).collect()
}

/// The hardware address that a link-local GID is derived from, as sysfs writes one.
fn made_from(gid: &Gid) -> String {
    let [.., a, b, c, _, _, d, e, f] = gid.raw;
    [a ^ 2, b, c, d, e, f].map(|byte| format!("{byte:02x}")).join(":")
}
