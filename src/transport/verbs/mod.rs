//! The RDMA transport, on reliable-connection queue pairs.
#![allow(unsafe_code)]
#![cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "there is no device to use the trait's data"))]

mod abi;
mod bounce;
mod device;
#[cfg(feature = "verbs")]
mod ibv;
mod loopback;
mod nic;
mod poster;
mod queue_pair;
mod route;
mod send_queue;
mod setup;
#[cfg(feature = "testing")]
pub mod sim;
pub(crate) mod survey;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nic::Nic;
pub(super) use poster::Poster;
use queue_pair::{QpAddress, QueuePair, Role};
use route::{End, Ends};
pub(super) use setup::{RdmaRoute, accept};

use self::device::Device;
use self::route::Port;
use crate::config::{Config, Filter, Settings, Transport};
use crate::error::{Error, Result};
use crate::reactor::Reactor;
use crate::registry::{AtomicUnit, Registry};
use crate::sys::lock;

/// A device's name, and the device or why it was not opened.
type Opened = (String, Result<Arc<dyn Device>, String>);

const SYSFS: &str = "/sys/class/infiniband";
/// Querying a port takes hundreds of system calls, too many for each of a thousand peers.
const PORTS_STAY_FRESH: Duration = Duration::from_secs(1);

fn filter(config: &Config) -> Result<Filter, String> {
    Filter::devices(config.device.as_deref().unwrap_or_default())
}

fn not_selected(config: &Config) -> String {
    format!("{} leaves it out", config.device_variable())
}

/// All devices in the order of their names, or why there is none.
fn open_all(config: &Config) -> Result<Vec<Opened>, String> {
    #[cfg(feature = "testing")]
    if let Some(simulated) = config.device.as_deref().and_then(sim::open_all) {
        return Ok(simulated);
    }
    let mut devices = open_real(&filter(config)?, &not_selected(config))?;
    devices.sort_by_key(|(name, _)| (name.len(), name.clone()));
    Ok(devices)
}

#[cfg(feature = "verbs")]
fn open_real(filter: &Filter, left_out: &str) -> Result<Vec<Opened>, String> {
    ibv::open_all(&|name| (1..=u8::MAX).any(|port| filter.admits(name, Some(port))), left_out)
}

#[cfg(not(feature = "verbs"))]
fn open_real(_: &Filter, _: &str) -> Result<Vec<Opened>, String> {
    Err("farwrite was built without the verbs feature".into())
}

/// Each port's number, and its state now or why that is not known.
fn ports(device: &dyn Device, filter: &Filter, config: &Config) -> Vec<(u8, Result<Port, String>)> {
    let query = |number| match filter.admits(&device.info().name, Some(number)) {
        true => device.port(number).map_err(|cause| format!("cannot query it: {cause}")),
        false => Err(not_selected(config)),
    };
    (1..=device.info().ports).map(|number| (number, query(number))).collect()
}

/// A node's devices. They are opened when a peer first needs one, and get their queues when one is chosen.
pub(crate) struct Nics {
    settings: Arc<Settings>,
    reactor: Arc<Reactor>,
    registry: Arc<Registry>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    devices: Vec<Opened>,
    ends: Option<(Instant, Vec<End>)>,
    nics: Vec<Arc<Nic>>,
    atomic_unit: Option<Arc<dyn AtomicUnit>>,
}

impl Nics {
    pub fn new(settings: Arc<Settings>, reactor: Arc<Reactor>, registry: Arc<Registry>) -> Self {
        Self { settings, reactor, registry, state: Mutex::default() }
    }

    /// What this node offers now, its own choice first, or why it has nothing to offer.
    pub fn ends(&self) -> Result<Vec<End>, String> {
        let config = &self.settings.config;
        let mut state = lock(&self.state);
        self.reactor.check().map_err(|error| error.to_string())?;
        if let Some((_, ends)) = state.ends.as_ref().filter(|(found, _)| found.elapsed() < PORTS_STAY_FRESH) {
            return Ok(ends.clone());
        }
        if state.devices.iter().all(|(_, device)| device.is_err()) {
            state.devices = open_all(config)?;
        }
        let filter = filter(config)?;
        let mut usable = Vec::new();
        let mut problems = Vec::new();
        for (index, (name, device)) in (0..).zip(&state.devices) {
            match device {
                Err(reason) => problems.push(format!("{name}: {reason}")),
                Ok(_) if state.nics.iter().any(|nic| nic.number == index && nic.has_failed()) => {
                    problems.push(format!("{name}: the device has failed"));
                }
                Ok(device) => {
                    for (number, port) in ports(&**device, &filter, config) {
                        match port.and_then(|port| route::ends(index, name, number, &port, config)) {
                            Ok(ends) => usable.push(ends),
                            Err(reason) => problems.push(format!("{name}:{number}: {reason}")),
                        }
                    }
                }
            }
        }
        if usable.is_empty() {
            return Err(format!("no RDMA port is usable ({})", problems.join("; ")));
        }
        let first = config.local_rank.unwrap_or(0) % usable.len();
        usable.rotate_left(first);
        Ok(state.ends.insert((Instant::now(), usable.concat())).1.clone())
    }

    /// The device of an end that [`ends`](Self::ends) gave.
    pub fn nic(&self, number: u32) -> Result<Arc<Nic>> {
        let mut state = lock(&self.state);
        self.reactor.check()?;
        if let Some(nic) = state.nics.iter().find(|nic| nic.number == number) {
            return Ok(nic.clone());
        }
        let Some((_, Ok(device))) = state.devices.get(number as usize) else {
            return Err(Error::Unavailable(format!("RDMA device {number} is not open")));
        };
        let nic = Nic::new(device.clone(), number, self.settings.clone(), self.registry.clone(), &self.reactor)?;
        state.nics.push(nic.clone());
        Ok(nic)
    }

    /// The end that this node tries first, and its device, if it may use verbs and has one.
    pub fn preferred(&self) -> Result<Option<(End, Arc<Nic>)>> {
        let ends = self.settings.transport.allows(Transport::Verbs).then(|| self.ends().ok()).flatten();
        // A closed node has no ends either.
        self.reactor.check()?;
        ends.into_iter().flatten().next().map(|end| self.nic(end.device).map(|nic| (end, nic))).transpose()
    }

    /// This node's preferred device as the one that does a segment's atomics, if it has any.
    pub fn atomic_unit(&self) -> Result<Option<Arc<dyn AtomicUnit>>> {
        if let Some(unit) = &lock(&self.state).atomic_unit {
            return Ok(Some(unit.clone()));
        }
        let Some((end, nic)) = self.preferred()?.filter(|(_, nic)| nic.device.info().has_atomics) else {
            return Ok(None);
        };
        let unit = Arc::new(loopback::Loopback::new(&nic, end)?);
        let mut state = lock(&self.state);
        self.reactor.check().map(|()| Some(state.atomic_unit.get_or_insert(unit).clone()))
    }

    pub fn close(&self) {
        let _state = std::mem::take(&mut *lock(&self.state));
    }
}
