//! The transports that every contract runs over.

use farwrite::{Config, Rails, Transport};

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
    let on_two_rails = |mut fabric: Fabric| {
        fabric.config.rails = Some(Rails::Count(2));
        Fabric { name: format!("rails-{}", fabric.name), ..fabric }
    };
    let fabrics = [Transport::Shm, Transport::Tcp, Transport::Verbs].map(fabric).into_iter();
    let fabrics = fabrics.chain([on_two_rails(fabric(Transport::Tcp))]);
    #[cfg(feature = "testing")]
    let fabrics = {
        let simulated = |name: &str, devices: &str| {
            let mut config = fabric(Transport::Verbs).config;
            config.device = Some(devices.into());
            Fabric { name: name.replace('/', "-"), config, spans_processes: false, needs_device: false }
        };
        // The two kinds have no link layer in common, so each pairs with its like.
        let mixed = on_two_rails(simulated("sim", "sim/mlx5-ib,sim/irdma"));
        fabrics.chain(farwrite::testing::SIM_PROFILES.map(|profile| simulated(profile, profile))).chain([mixed])
    };
    fabrics.collect()
}
