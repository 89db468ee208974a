//! What all the parts of one node share.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::gpu_work::GpuServices;
use super::message::{Identity, Role};
use super::worker::Worker;
use crate::config::Settings;
use crate::error::Result;
use crate::reactor::{Reactor, Wait};
use crate::registry::{Event, NodeEvent, Registry};
use crate::sys::lock;
use crate::sys::network::Interface;
use crate::transport::Transports;

/// A node's settings and services, without its peers.
///
/// Sessions and handles hold this, and it holds none of them. So it can outlive the node's close, after which its
/// services refuse all work.
pub(crate) struct Context {
    pub identity: Identity,
    pub settings: Arc<Settings>,
    pub registry: Arc<Registry>,
    pub reactor: Arc<Reactor>,
    pub transports: Transports,
    pub(super) worker: Worker,
    pub(super) gpu: GpuServices,
    pub(super) secret: Vec<u8>,
    pub(super) bound: SocketAddr,
    pub(super) offers_shm: bool,
    /// Some peer waits for a name.
    pub(super) is_watched: AtomicBool,
    pub(super) has_warned_of_fallback: AtomicBool,
    /// A session has been given its rails, and may need a shorter tick.
    pub(super) has_new_rails: AtomicBool,
    /// Some session has a link that can go down. From then on the progress thread keeps `interfaces` up to date.
    pub(super) has_links: AtomicBool,
    pub(super) interfaces: Mutex<Option<Vec<Interface>>>,
    pub(super) sources: OnceLock<Vec<Interface>>,
}

impl Context {
    /// Woken whenever the control plane has got further.
    pub fn news(&self) -> Event<'_> {
        self.reactor.event(NodeEvent::News)
    }

    /// [`wait`](Self::wait) as a future.
    pub async fn until<T>(&self, what: impl Fn() -> String, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.reactor.until(Wait::Sleep, self.news(), what, move |_| poll()).await
    }

    /// Waits for the control plane.
    pub fn wait<T>(&self, what: impl Fn() -> String, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.reactor.wait(Wait::Sleep, self.news(), what, |_| poll())
    }

    /// Fails unless the node takes new work.
    pub fn check_running(&self) -> Result<()> {
        self.reactor.check_running()
    }

    /// The interfaces that its rails may use: those that it offers, or any that it admits if it listens on one address.
    pub(crate) fn own_interfaces(&self) -> &[Interface] {
        match &self.identity.interfaces[..] {
            [] => self.sources.get_or_init(|| super::address::sources(&self.settings)),
            offered => offered,
        }
    }

    /// False if this address of ours is known to be gone, or its interface to be down.
    pub(super) fn is_address_up(&self, ip: IpAddr) -> bool {
        let is_up = |all: &Vec<Interface>| all.iter().any(|interface| interface.ip == ip && interface.is_up);
        // Loopback takes addresses that are not listed, and IPv6's link-local ones are never listed.
        let is_unlisted = ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        is_unlisted || lock(&self.interfaces).as_ref().is_none_or(is_up)
    }

    /// How long leaving waits for something that makes no progress.
    pub fn patience(&self) -> Duration {
        self.settings.timeout.min(self.settings.liveness)
    }

    /// What a thread sleeps on while it waits for any channel of `role`.
    pub fn event_of(&self, role: Role) -> Event<'_> {
        match role.readers_event() {
            Some(number) => self.registry.table().numbered_event(number),
            None => self.news(),
        }
    }
}
