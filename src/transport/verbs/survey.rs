//! What the devices are like, for `farwrite doctor` and `bench`. Not a stable interface.

use std::net::Ipv6Addr;
use std::path::PathBuf;

use super::nics::{Offering, Usable, host_of, nearest_ports};
use super::not_selected;
use super::route::{self, End, Gid, Port};
use super::topology::{Host, LOCAL};
use crate::config::{Config, Device, Rails};
use crate::memory::cuda::Gpu;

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
    /// Its directory in sysfs, which has its counters.
    pub directory: PathBuf,
    /// RoCE, not InfiniBand.
    pub ethernet: bool,
    /// Its InfiniBand address.
    pub lid: u16,
    /// The active MTU in bytes.
    pub mtu: u16,
    /// This network namespace's entries of its GID table, as text.
    pub gids: Vec<String>,
    /// What a node would try first, or why it would not use this port.
    pub choice: Result<PortChoice, String>,
}

/// The address and the partition that a port would use.
#[derive(Debug, Clone)]
pub struct PortChoice {
    /// The GID as text.
    pub gid: String,
    /// The GID, and how many of its 128 bits name its subnet.
    pub subnet: Option<(Ipv6Addr, u8)>,
    /// Whether it is of RoCE v2.
    pub roce_v2: bool,
    /// Whether its address is link-local.
    pub link_local: bool,
    /// The partition key.
    pub pkey: u16,
}

/// A port that a node would use towards a host like its own.
#[derive(Debug, Clone)]
pub struct RailSurvey {
    /// As in `mlx5_0:1`.
    pub port: String,
    /// It carries nothing while another rail works.
    pub is_standby: bool,
    /// The host has faster ports.
    pub is_slow: bool,
    /// It is on another NUMA node than any CPU that this thread may run on.
    pub is_distant: bool,
}

/// A GPU that this process can see.
#[derive(Debug, Clone)]
pub struct GpuSurvey {
    /// As in `cuda:0`.
    pub device: Device,
    /// Its maker's name for it.
    pub model: String,
    /// That of its driver, as in `12.8`.
    pub cuda_version: String,
    /// As in `0000:3b:00.0`.
    pub bus_id: String,
    /// The usable ports that are nearest to it.
    pub nearest_ports: Vec<String>,
}

/// Starts the CUDA driver, and makes no context.
pub fn survey_gpus(config: &Config) -> crate::Result<Vec<GpuSurvey>> {
    let (gpus, ports) = (Gpu::all()?, survey_ports(config).ok());
    let survey = |gpu: &Gpu| GpuSurvey {
        device: Device::Cuda(gpu.ordinal),
        model: gpu.name.clone(),
        cuda_version: gpu.version(),
        bus_id: gpu.bus_id.clone(),
        nearest_ports: (ports.iter())
            .flat_map(|(_, usable, host)| nearest_ports(usable, &host.place_of_gpu(&gpu.bus_id)))
            .collect(),
    };
    Ok(gpus.iter().map(survey).collect())
}

/// Every device as a node with these settings would see it, and the rails that it would choose. Or why there is none.
pub fn survey_devices(config: &Config) -> Result<(Vec<DeviceSurvey>, Vec<RailSurvey>), String> {
    let (devices, usable, host) = survey_ports(config)?;
    let rails = Offering::new(&usable, config.seat(), &[]).own_rails(config.rails.unwrap_or(Rails::Auto));
    let survey = |(end, is_standby): (End, bool)| RailSurvey {
        port: end.to_string(),
        is_standby,
        is_slow: end.is_slow,
        is_distant: host.place(&end.name, end.port).distance > LOCAL,
    };
    Ok((devices, rails.into_iter().map(survey).collect()))
}

fn survey_ports(config: &Config) -> Result<(Vec<DeviceSurvey>, Vec<Usable>, Host), String> {
    let filter = super::filter(config)?;
    let opened = super::open_all(config)?;
    let host = host_of(&opened);
    let unusable = |reason: String| Unusable { on_purpose: reason == not_selected(config), reason };
    let (mut devices, mut usable) = (Vec::new(), Vec::new());
    for (index, (name, device)) in (0..).zip(opened) {
        let survey = |(number, port): (u8, Result<Port, String>)| {
            let port = port.map_err(unusable)?;
            let ends = route::ends(index, &name, number, &port, config);
            usable.extend(ends.clone().map(|ends| Usable { ends, place: host.place(&name, number) }));
            let rate = host.attribute(&name, &format!("ports/{number}/rate"));
            Ok(survey_port(&port, ends, rate, host.directory(&name).join(format!("ports/{number}"))))
        };
        let ports = device.map(|device| super::ports(&*device, &filter, config).into_iter().map(survey).collect());
        let (firmware, numa_node) = (host.attribute(&name, "fw_ver"), host.place(&name, 1).numa_node);
        devices.push(DeviceSurvey { firmware, numa_node, ports: ports.map_err(unusable), name });
    }
    Ok((devices, usable, host))
}

fn survey_port(port: &Port, ends: Result<Vec<End>, String>, rate: Option<String>, directory: PathBuf) -> PortSurvey {
    let choice = ends.map(|ends| {
        let (gid, pkey) = (ends[0].gid, ends[0].pkeys[0].key);
        let subnet = gid.prefix.map(|prefix| (gid.raw.into(), prefix));
        PortChoice { gid: gid.to_string(), subnet, roce_v2: gid.roce_v2, link_local: gid.is_link_local(), pkey }
    });
    let Port { state, ethernet, lid, mtu, .. } = *port;
    let gids = port.gids.iter().filter(|gid| gid.prefix.is_some()).map(Gid::to_string);
    PortSurvey { state, rate, directory, ethernet, lid, mtu, gids: gids.collect(), choice }
}
