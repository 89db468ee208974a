//! What the devices are like, for `farwrite doctor`. Not a stable interface.

use super::route::{self, Gid, Port};
use super::{SYSFS, not_selected};
use crate::config::Config;

/// An RDMA device.
#[derive(Debug, Clone)]
pub struct DeviceSurvey {
    /// As in `mlx5_0`.
    pub name: String,
    /// The version of its firmware, if it has any.
    pub firmware: Option<String>,
    /// The NUMA node that it is attached to, if the kernel knows.
    pub numa_node: Option<u32>,
    /// Its ports by number, from 1.
    pub ports: Result<Vec<Result<PortSurvey, Unusable>>, Unusable>,
}

/// Why a device or port was not looked at.
#[derive(Debug, Clone)]
pub struct Unusable {
    /// What an error would say.
    pub reason: String,
    /// The settings leave it out.
    pub on_purpose: bool,
}

/// A port of an RDMA device.
#[derive(Debug, Clone)]
pub struct PortSurvey {
    /// `active`, `down` and so on.
    pub state: &'static str,
    /// As in `200 Gb/sec (4X HDR)`.
    pub rate: Option<String>,
    /// RoCE, not InfiniBand.
    pub ethernet: bool,
    /// Its InfiniBand address.
    pub lid: u16,
    /// The active MTU in bytes.
    pub mtu: u16,
    /// Each entry of its GID table, as text.
    pub gids: Vec<String>,
    /// What a node would try first, or why it would not use this port.
    pub choice: Result<PortChoice, String>,
}

/// The address and the partition that a port would use.
#[derive(Debug, Clone)]
pub struct PortChoice {
    /// The GID as text.
    pub gid: String,
    /// Whether it is of RoCE v2.
    pub roce_v2: bool,
    /// Whether its address is link-local.
    pub link_local: bool,
    /// The partition key.
    pub pkey: u16,
}

/// Every device as a node with these settings would see it, or why there is none.
pub fn survey_devices(config: &Config) -> Result<Vec<DeviceSurvey>, String> {
    let filter = super::filter(config)?;
    let unusable = |reason: String| Unusable { on_purpose: reason == not_selected(config), reason };
    let devices = super::open_all(config)?.into_iter().map(|(name, device)| {
        let port = |(number, port): (u8, Result<Port, String>)| {
            port.map(|port| survey_port(&name, number, &port, config)).map_err(unusable)
        };
        DeviceSurvey {
            firmware: attribute(&name, "fw_ver"),
            numa_node: attribute(&name, "device/numa_node").and_then(|node| node.parse().ok()),
            ports: device
                .map(|device| super::ports(&*device, &filter, config).into_iter().map(port).collect())
                .map_err(unusable),
            name,
        }
    });
    Ok(devices.collect())
}

fn survey_port(device: &str, number: u8, port: &Port, config: &Config) -> PortSurvey {
    let choice = route::ends(0, device, number, port, config).map(|ends| {
        let gid = ends[0].gid;
        let pkey = port.pkeys[usize::from(ends[0].pkey_index)];
        PortChoice { gid: gid.to_string(), roce_v2: gid.roce_v2, link_local: gid.is_link_local(), pkey }
    });
    let Port { state, ethernet, lid, mtu, .. } = *port;
    let rate = attribute(device, &format!("ports/{number}/rate"));
    let gids = port.gids.iter().map(Gid::to_string);
    PortSurvey { state, rate, ethernet, lid, mtu, gids: gids.collect(), choice }
}

fn attribute(device: &str, path: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("{SYSFS}/{device}/{path}")).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
