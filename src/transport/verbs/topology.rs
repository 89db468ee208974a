//! Where the ports are in this host, as sysfs tells, and which of them a rank should use.

use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::config::Seat;

/// What sysfs gives for the distance from a NUMA node to itself.
pub(super) const LOCAL: u32 = 10;

/// A port's place and speed.
#[derive(Debug, Clone, Default)]
pub(super) struct Place {
    pub numa_node: Option<u32>,
    /// The NUMA distance from the nearest CPU that this thread may run on.
    pub distance: u32,
    /// The PCI devices from its root port down to it.
    pub pci_chain: Vec<String>,
    /// In Mb/s, or 0.
    pub speed: u32,
}

/// A sysfs tree, and the CPUs from which it is seen.
pub(super) struct Host {
    root: PathBuf,
    /// For each NUMA node that has one of those CPUs, its distances to all nodes by their numbers.
    distances: Vec<Vec<(u32, u32)>>,
}

fn read(path: PathBuf) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The numbers in a list such as `0-3,8`.
fn numbers(list: &str) -> impl Iterator<Item = u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

impl Host {
    pub fn from_this_thread(root: &Path) -> Self {
        let allowed = sched_getaffinity(None).ok();
        Self::new(root, |cpu| allowed.is_none_or(|set| cpu < CpuSet::MAX_CPU && set.is_set(cpu)))
    }

    fn new(root: &Path, may_run_on: impl Fn(usize) -> bool) -> Self {
        let of_nodes = |file: String| read(root.join("devices/system/node").join(file)).unwrap_or_default();
        let nodes: Vec<_> = numbers(&of_nodes("online".into())).collect();
        let is_ours =
            |node: &&u32| numbers(&of_nodes(format!("node{node}/cpulist"))).any(|cpu| may_run_on(cpu as usize));
        let distances = |node: &u32| {
            let row = of_nodes(format!("node{node}/distance"));
            nodes.iter().copied().zip(row.split_whitespace().map_while(|word| word.parse().ok())).collect()
        };
        Self { root: root.into(), distances: nodes.iter().filter(is_ours).map(distances).collect() }
    }

    pub fn directory(&self, device: &str) -> PathBuf {
        self.root.join("class/infiniband").join(device)
    }

    pub fn attribute(&self, device: &str, file: &str) -> Option<String> {
        read(self.directory(device).join(file))
    }

    pub fn place(&self, device: &str, port: u8) -> Place {
        // As in `400 Gb/sec (4X NDR)`.
        let rate = self.attribute(device, &format!("ports/{port}/rate")).unwrap_or_default();
        let gigabits: f32 = rate.split(' ').next().and_then(|word| word.parse().ok()).unwrap_or(0.0);
        Place { speed: (gigabits * 1000.0) as u32, ..self.place_of(&self.directory(device).join("device")) }
    }

    /// The place of the PCI device at `bus_id`, as in `0000:3b:00.0`.
    pub fn place_of_gpu(&self, bus_id: &str) -> Place {
        self.place_of(&self.root.join("bus/pci/devices").join(bus_id))
    }

    fn place_of(&self, link: &Path) -> Place {
        // Each ancestor is asked what it is, since the shape of these paths differs between platforms.
        let own = link.canonicalize().unwrap_or_default();
        let is_pci = |directory: &&Path| directory.join("class").is_file() && directory.join("vendor").is_file();
        let pci_devices = own.ancestors().filter(|directory| directory.is_absolute()).filter(is_pci);
        let name = |directory: &Path| directory.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let numa_node = pci_devices.clone().find_map(|directory| read(directory.join("numa_node"))?.parse().ok());
        let mut pci_chain: Vec<_> = pci_devices.map(name).collect();
        pci_chain.reverse();

        let to_its_node = self.distances.iter().flatten().filter(|(node, _)| Some(*node) == numa_node);
        let distance = to_its_node.map(|(_, distance)| *distance).min().unwrap_or(LOCAL);
        Place { numa_node, distance, pci_chain, speed: 0 }
    }
}

/// The indices of the fastest ports that share the most bridges with `gpu`, or else its NUMA node.
pub(super) fn nearest(places: &[Place], gpu: &Place) -> Vec<usize> {
    let merit = |place: &Place| {
        let shared = place.pci_chain.iter().zip(&gpu.pci_chain).take_while(|(ours, its)| ours == its).count();
        (place.speed, shared, gpu.numa_node.is_some() && place.numa_node == gpu.numa_node)
    };
    let best = places.iter().map(merit).max();
    (0..places.len()).filter(|&index| Some(merit(&places[index])) == best).collect()
}

/// A host's ports as one of its ranks should use them.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Ranking {
    /// Indices of the places, the best first.
    pub order: Vec<usize>,
    /// How many of those are of the fastest kind. They come first.
    pub fast: usize,
    /// How many are this rank's share.
    pub share: usize,
}

impl Ranking {
    /// Puts first a port that is nearest to each of `gpus`, and then the others that are as near.
    pub fn prefer(&mut self, places: &[Place], gpus: &[Place]) {
        let sets: Vec<_> = gpus.iter().map(|gpu| nearest(places, gpu)).collect();
        let mut own = Vec::new();
        for set in &sets {
            own.extend(self.order.iter().find(|port| set.contains(port) && !own.contains(*port)));
        }
        self.order.sort_by_key(|port| (!own.contains(port), !sets.iter().any(|set| set.contains(port))));
        self.share = self.share.max(own.len());
    }
}

/// A process with no `seat` is taken to be alone on its host.
pub(super) fn rank(places: &[Place], seat: Option<Seat>) -> Ranking {
    // Speed comes first, because a management NIC is often the nearest of all to the CPU.
    let top_speed = places.iter().map(|place| place.speed).max().unwrap_or(0);
    let class = |&index: &usize| (top_speed - places[index].speed, places[index].distance);
    let mut order: Vec<_> = (0..places.len()).collect();
    order.sort_by_key(|index| {
        let Place { numa_node, pci_chain, .. } = &places[*index];
        (class(index), numa_node, pci_chain.len(), pci_chain)
    });
    let fast = places.iter().filter(|place| place.speed == top_speed).count();
    let Seat { rank, of } = seat.unwrap_or(Seat { rank: 0, of: Some(1) });
    let share = (fast / of.unwrap_or(fast).max(1)).max(1);
    for alike in order.chunk_by_mut(|a, b| class(a) == class(b)) {
        alike.rotate_left(rank % alike.len() * share % alike.len());
    }
    Ranking { order, fast, share }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::transport::verbs::sim::write_eight_nic_host;

    /// The names of the ports in a rank's share, and of the next one, where it runs on `cpus`.
    fn choice(cpus: std::ops::Range<usize>, seat: Option<(usize, Option<usize>)>) -> (Vec<usize>, usize) {
        let root = tempfile::tempdir().unwrap();
        write_eight_nic_host(root.path()).unwrap();
        let host = Host::new(root.path(), |cpu| cpus.contains(&cpu));
        let places: Vec<_> = (0..9).map(|number| host.place(&format!("mlx5_{number}"), 1)).collect();
        let Ranking { order, fast, share } = rank(&places, seat.map(|(rank, of)| Seat { rank, of }));
        assert_eq!((fast, order[8]), (8, 0), "the management NIC is the nearest and must come last");
        (order[..share].into(), order[share])
    }

    #[test]
    fn a_place_is_read_from_a_devices_ancestors() {
        let root = tempfile::tempdir().unwrap();
        write_eight_nic_host(root.path()).unwrap();
        let place = |device| Host::new(root.path(), |cpu| cpu == 0).place(device, 1);
        let facts = |place: Place| (place.numa_node, place.distance, place.pci_chain.len(), place.speed);
        assert_eq!(facts(place("mlx5_0")), (Some(0), 10, 2, 25_000));
        assert_eq!(facts(place("mlx5_1")), (Some(0), 10, 4, 400_000));
        // Its own `numa_node` is -1.
        assert_eq!(facts(place("mlx5_8")), (Some(1), 32, 4, 400_000));
        assert_eq!(facts(place("missing")), (None, 10, 0, 0));
    }

    #[test]
    fn eight_ranks_take_a_port_each_whether_or_not_they_are_pinned() {
        for rank in 0..8 {
            let socket = rank / 4;
            assert_eq!(choice(0..2, Some((rank, Some(8)))).0, [rank + 1]);
            let (own, spare) = choice(socket..socket + 1, Some((rank, Some(8))));
            assert_eq!((own, (spare - 1) / 4), (vec![rank + 1], socket));
        }
    }

    #[test]
    fn a_rank_takes_the_ports_of_its_own_socket_first() {
        assert_eq!(choice(1..2, Some((0, Some(2)))).0, [5, 6, 7, 8]);
        assert_eq!(choice(0..1, Some((1, Some(2)))).0, [1, 2, 3, 4]);
        assert_eq!(choice(1..2, None).0, [5, 6, 7, 8, 1, 2, 3, 4]);
    }

    #[test]
    fn fewer_ranks_share_the_ports_out_and_an_unknown_number_take_one_each() {
        let shares: Vec<_> = (0..4).map(|rank| choice(0..2, Some((rank, Some(4)))).0).collect();
        assert_eq!(shares, [[1, 2], [3, 4], [5, 6], [7, 8]]);
        assert_eq!(choice(0..2, Some((2, None))), (vec![3], 4));
        assert_eq!(choice(0..2, Some((11, Some(16)))).0, [4]);
    }

    #[test]
    fn the_ports_on_a_gpus_own_switch_come_first_whatever_the_seat() {
        let root = tempfile::tempdir().unwrap();
        write_eight_nic_host(root.path()).unwrap();
        let host = Host::new(root.path(), |cpu| cpu == 0);
        let places: Vec<_> = (0..9).map(|number| host.place(&format!("mlx5_{number}"), 1)).collect();
        let [first, third, unknown] = ["35", "75", "ff"].map(|bus| host.place_of_gpu(&format!("0000:{bus}:00.0")));
        assert_eq!((nearest(&places, &first), nearest(&places, &third)), (vec![1, 2], vec![5, 6]));
        assert_eq!(nearest(&places, &unknown), [1, 2, 3, 4, 5, 6, 7, 8]);
        let share = |seat, gpus: &[Place]| {
            let mut ranking = rank(&places, Some(Seat { rank: seat, of: Some(8) }));
            ranking.prefer(&places, gpus);
            ranking.order[..ranking.share].to_vec()
        };
        assert_eq!(
            (share(0, std::slice::from_ref(&third)), share(1, std::slice::from_ref(&third))),
            (vec![5], vec![6])
        );
        assert_eq!(share(0, &[third, first]), [1, 5]);
    }

    #[test]
    fn of_equal_ports_the_one_behind_fewer_bridges_is_first() {
        let place = |depth| Place { pci_chain: vec![String::new(); depth], ..Place::default() };
        assert_eq!(rank(&[place(4), place(2), place(6)], None).order, [1, 0, 2]);
    }
}
