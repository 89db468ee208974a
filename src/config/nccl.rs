//! NCCL's variables, which stand in for ours. They mean what they mean to NCCL, and no value of theirs is an error.

use super::numbers::leading_number;
use super::{Config, Filter, Variables};

/// The values that a [`Config`] took from NCCL's variables. A field that has been changed since is the user's own.
#[derive(Clone, Default)]
pub(crate) struct Inherited {
    interface: Option<String>,
    device: Option<String>,
    gid_index: Option<u8>,
}

impl Config {
    pub(super) fn inherit_from_nccl(&mut self, env: &Variables<'_>) {
        // To NCCL a negative value means "choose for me".
        let parameter = |name| env.get(name).and_then(|text| leading_number(&text, 0)).filter(|&value| value >= 0);
        if self.interface.is_none() {
            self.interface = env.get("NCCL_SOCKET_IFNAME");
            self.inherited.interface = self.interface.clone();
        }
        if self.device.is_none() {
            self.device = env.get("NCCL_IB_HCA").map(|list| Filter::nccl(&list).as_devices());
            self.inherited.device = self.device.clone();
        }
        if self.gid_index.is_none() {
            self.gid_index = parameter("NCCL_IB_GID_INDEX").and_then(|index| index.try_into().ok());
            self.inherited.gid_index = self.gid_index;
        }
        // NCCL stores these in fields of eight bits, and a packet has four for the service level.
        self.traffic_class = self.traffic_class.or(parameter("NCCL_IB_TC").map(|class| class as u8));
        self.service_level = self.service_level.or(parameter("NCCL_IB_SL").map(|level| level as u8 % 16));
    }

    pub(crate) fn interface_is_nccls(&self) -> bool {
        self.interface.is_some() && self.interface == self.inherited.interface
    }

    /// The variable that chose the devices.
    pub(crate) fn device_variable(&self) -> &'static str {
        if self.device.is_some() && self.device == self.inherited.device { "NCCL_IB_HCA" } else { "FARWRITE_DEVICE" }
    }

    /// The GID index that is asked of a port, and the variable that asks. NCCL's is for RoCE alone.
    pub(crate) fn gid_index_for(&self, is_ethernet: bool) -> Option<(u8, &'static str)> {
        let index = self.gid_index?;
        match self.inherited.gid_index == Some(index) {
            true => is_ethernet.then_some((index, "NCCL_IB_GID_INDEX")),
            false => Some((index, "FARWRITE_GID_INDEX")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::read;
    use super::*;

    fn with(name: &str, value: &str) -> Config {
        read(Config::default(), &[(name, value)]).unwrap()
    }

    #[test]
    fn numbers_are_read_as_nccl_reads_them() {
        let accepted = [("3", 3), ("+3", 3), ("0x1F", 31), ("010", 8), ("3 # RoCE v2", 3), ("3,3", 3), ("0", 0)];
        for (value, expected) in accepted {
            assert_eq!(with("NCCL_IB_GID_INDEX", value).gid_index, Some(expected), "{value}");
            assert_eq!(with("NCCL_IB_TC", value).traffic_class, Some(expected), "{value}");
            assert_eq!(with("NCCL_IB_SL", value).service_level, Some(expected % 16), "{value}");
        }
        for value in ["-1", "-2", "auto", "99999999999999999999", "\"3\""] {
            assert_eq!(with("NCCL_IB_GID_INDEX", value).gid_index, None, "{value}");
            assert_eq!(with("NCCL_IB_TC", value).traffic_class, None, "{value}");
            assert_eq!(with("NCCL_IB_SL", value).service_level, None, "{value}");
        }
        assert_eq!(with("NCCL_IB_TC", "257").traffic_class, Some(1));
    }

    #[test]
    fn lists_are_read_as_nccl_reads_them() {
        let admits = |list, name, port| {
            Filter::devices(&with("NCCL_IB_HCA", list).device.unwrap()).unwrap().admits(name, Some(port))
        };
        assert!(admits("mlx5_0:1:0:2,mlx5_1:1;", "mlx5_1", 1) && !admits("mlx5_1:1;", "mlx5_1", 2));
        assert!(admits("mlx5_0:x,mlx5_1", "mlx5_1", 1) && !admits("mlx5_0:x,mlx5_1", "mlx5_0", 1));
        assert!(admits("mlx5_0:-1", "mlx5_0", 2) && !admits("mlx5_0:257", "mlx5_0", 1));
        assert!(!admits(":1,,mlx5_1", "mlx5_0", 1) && admits("^", "mlx5_0", 1));
        assert!(Filter::nccl("eth0:avahi").admits("eth0", None));
    }

    #[test]
    fn nccls_gid_index_is_for_roce_alone_and_ours_for_every_port() {
        let mut config = with("NCCL_IB_GID_INDEX", "3").with_variables(&|_| None).unwrap();
        assert_eq!((config.gid_index_for(true), config.gid_index_for(false)), (Some((3, "NCCL_IB_GID_INDEX")), None));
        config.gid_index = Some(1);
        assert_eq!(config.gid_index_for(false), Some((1, "FARWRITE_GID_INDEX")));
    }
}
