//! The transports that every contract runs over.

use farwrite::{Config, Transport};

#[derive(Clone)]
pub struct Fabric {
    pub name: String,
    pub config: Config,
    /// Whether nodes in different processes reach each other.
    pub spans_processes: bool,
    /// Its tests are listed as ignored. Asked for by name, they fail where there is no device.
    pub needs_device: bool,
}

pub fn all() -> Vec<Fabric> {
    let fabric = |transport: Transport| {
        let mut config = Config::default();
        config.transport = Some(transport);
        Fabric {
            name: transport.to_string(),
            config,
            spans_processes: true,
            needs_device: transport == Transport::Verbs,
        }
    };
    let fabrics = [Transport::Shm, Transport::Tcp, Transport::Verbs].map(fabric).into_iter();
    #[cfg(feature = "testing")]
    let fabrics = fabrics.chain(farwrite::testing::SIM_PROFILES.map(|profile| {
        let mut config = fabric(Transport::Verbs).config;
        config.device = Some(profile.into());
        Fabric { name: profile.replace('/', "-"), config, spans_processes: false, needs_device: false }
    }));
    fabrics.collect()
}
