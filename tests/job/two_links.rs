//! Rails over TCP, between two namespaces that have two shaped links. Each link has a switch, so that only one end sees
//! it go down.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use farwrite::{Config, Error, Job, Node, Rails, Reduce, Result};

use crate::namespaces::Host;
use crate::ordeal;
use crate::ranks::{Process, placed, role, say, shell, together};

const SUBNETS: [&str; 2] = ["192.0.2", "198.51.100"];
const SWITCH: &str = "JOB_TEST_SWITCH";

struct Network {
    hosts: [Host; 2],
    switches: Host,
}

impl Network {
    fn new() -> Self {
        let (hosts, switches) = ([Host::new("n1"), Host::new("n2")], Host::new("switches"));
        for (link, subnet) in SUBNETS.iter().enumerate() {
            shell(&switches.enter(), &format!("ip link add br{link} type bridge; ip link set br{link} up"));
            for (rank, host) in hosts.iter().enumerate() {
                let port = format!("port{link}{rank}");
                let wire = format!("ip link add {port} type veth peer name eth{link} netns {}", host.pid);
                shell(&switches.enter(), &format!("{wire}; ip link set {port} master br{link} up"));
                let address = format!("ip address add {subnet}.{}/24 dev eth{link}", rank + 1);
                let shape = format!("tc qdisc add dev eth{link} root tbf rate 400mbit burst 128k latency 100ms");
                shell(&host.enter(), &format!("{address}; {shape}; ip link set eth{link} up"));
            }
        }
        // The kernel takes up to a second to call a new link operational, and until then a rail on it counts as down.
        for host in &hosts {
            shell(&host.enter(), "until [ $(ip -brief link | grep -c '^eth.* UP ') = 2 ]; do sleep 0.1; done");
        }
        Self { hosts, switches }
    }

    /// The two ranks of a role, which meet on link `meets_on`.
    fn ranks(&self, name: &str, meets_on: usize, variables: &[(&str, &str)]) -> [Command; 2] {
        [0, 1].map(|rank| {
            let place = format!("{}.1:7000", SUBNETS[meets_on]);
            let mut command = placed(role(&self.hosts[rank].enter(), name), rank, 2, &place);
            command.env(SWITCH, &self.switches.pid).env("FARWRITE_TRANSPORT", "tcp").env("NO_COLOR", "1");
            command.envs(variables.iter().copied());
            command
        })
    }
}

fn at_switch(script: &str) {
    shell(&["nsenter", "--net", "--target", &std::env::var(SWITCH).unwrap()], script);
}

/// Each rank takes each of its links down. Rank 0 also has each switch drop its packets.
pub fn fail_each_link() -> Result<()> {
    let job = Job::from_env()?;
    ordeal::run(&job, 1 << 20, |ordeal| {
        ordeal.in_turn(|| {
            for (link, subnet) in SUBNETS.iter().enumerate() {
                let local = format!("{subnet}.{}", job.rank() + 1);
                let set = |state| move || shell(&[], &format!("ip link set eth{link} {state}"));
                ordeal.fail_and_mend(&local, set("down"), set("up"));
                if job.rank() == 0 {
                    let set = |state: String| move || at_switch(&format!("ip link set port{link}0 {state}"));
                    ordeal.fail_and_mend(&local, set("nomaster".into()), set(format!("master br{link}")));
                }
            }
        });
    })?;
    say("whole".into());
    Ok(())
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn each_link_goes_down_falls_silent_and_returns_and_each_change_is_logged_once() {
    let network = Network::new();
    let ranks = network.ranks("fail each link", 0, &[("FARWRITE_RAILS", "all"), ("FARWRITE_LOG", "warn")]);
    for mut process in ranks.map(|mut rank| Process::start(rank.stderr(Stdio::piped()))) {
        let mut log = String::new();
        process.0.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        assert_eq!(process.finish(), ["whole"], "{log}");
        for subnet in SUBNETS {
            let lines = log.lines().filter(|line| line.contains(&format!("local={subnet}")));
            let states: Vec<_> = lines.map(|line| line.contains("a rail is up again")).collect();
            assert_eq!(states, [false, true].repeat(3), "{log}");
        }
        assert_eq!(log.lines().count(), 12, "{log}");
    }
}

/// Rank 0's kernel calls a link that works not operational, as it does for up to a second after one has returned.
pub fn doze() -> Result<()> {
    let mut config = Config::default();
    config.rails = Some(Rails::All);
    let (node, job) = (Node::listen_with("0.0.0.0:7001", &config)?, Job::from_env()?);
    // The node that dials does the tests, and none while its own end is down.
    if job.rank() == 1 {
        let peer = node.connect(&format!("{}.1:7001", SUBNETS[0]))?;
        while peer.rails()?.iter().any(|rail| !rail.up) {
            std::thread::sleep(Duration::from_millis(10));
        }
        // After a round trip, the other node has heard all of that.
        peer.queue()?.flush()?;
    }
    job.barrier()?;
    if job.rank() == 0 {
        eprintln!("dozing");
        shell(&[], "ip link set eth1 mode dormant state dormant");
        std::thread::sleep(Duration::from_secs(5));
    }
    job.barrier()
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn a_rail_that_has_passed_its_test_stays_up_while_the_kernel_lags() {
    let network = Network::new();
    let [mut first, mut second] = network.ranks("doze", 0, &[("FARWRITE_LOG", "warn")]);
    let (mut first, second) = (Process::start(first.stderr(Stdio::piped())), Process::start(&mut second));
    let mut log = String::new();
    first.0.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    _ = (first.finish(), second.finish());
    let changes = log.split_once("dozing\n").expect(&log).1.lines().map(|line| line.contains("a rail is up again"));
    assert_eq!(changes.collect::<Vec<_>>(), [false, true], "{log}");
}

/// Every link is silent for more than half the liveness limit of 12 s. TCP alone would next try after that limit.
pub fn flap() -> Result<()> {
    let job = Job::from_env()?;
    ordeal::run(&job, 1 << 20, |ordeal| {
        if job.rank() == 0 {
            at_switch("ip link set port00 nomaster; ip link set port10 nomaster");
            std::thread::sleep(Duration::from_secs(7));
            let was_up = ordeal.peer.rails().unwrap()[0].up;
            at_switch("ip link set port00 master br0; ip link set port10 master br1");
            ordeal.await_progress();
            ordeal.wait_until("the rails to be up", |rails| rails.iter().all(|rail| rail.up));
            assert!(!was_up);
        }
    })?;
    say(format!("whole on {}", job.peer(1 - job.rank())?.rails()?.len()));
    Ok(())
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn a_flap_of_the_only_rail_loses_nothing() {
    assert_eq!(together(Network::new().ranks("flap", 0, &[("FARWRITE_LIVENESS", "12")])), ["whole on 1"; 2]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn a_flap_of_all_rails_at_once_loses_nothing() {
    let variables = [("FARWRITE_LIVENESS", "12"), ("FARWRITE_RAILS", "all")];
    assert_eq!(together(Network::new().ranks("flap", 0, &variables)), ["whole on 2"; 2]);
}

/// Says which of this host's links an allreduce has used, as the kernel counts, and where its rails start.
pub fn use_links() -> Result<()> {
    let job = Job::from_env()?;
    job.allreduce(&mut vec![1i32; 4 << 20][..], Reduce::Sum)?;
    let counts = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    let is_used = |link: &&str| {
        let line = counts.lines().find(|line| line.trim_start().starts_with(link)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() > 1 << 20
    };
    let used: Vec<_> = ["eth0", "eth1"].into_iter().filter(is_used).collect();
    say(format!("{} on {}", used.join(" and "), job.peer(1 - job.rank())?.rails()?.len()));
    job.barrier()
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn data_takes_the_link_that_was_named_or_all_that_are_asked_for() {
    for (meets_on, variables, expected) in [
        (0, &[][..], "eth0 on 1"),
        (1, &[], "eth1 on 1"),
        (1, &[("FARWRITE_RAILS", "all")], "eth0 and eth1 on 2"),
        (0, &[("FARWRITE_RAILS", "4")], "eth0 and eth1 on 4"),
        (0, &[("FARWRITE_RAILS", "3"), ("FARWRITE_INTERFACE", "eth1")], "eth1 on 3"),
    ] {
        assert_eq!(together(Network::new().ranks("use links", meets_on, variables)), [expected; 2]);
    }
}

/// Says which rails work from a node that listens only on loopback, as a client does, to the other rank's.
pub fn dial_from_loopback() -> Result<()> {
    let (_server, job) = (Node::listen("0.0.0.0:7001")?, Job::from_env()?);
    let client = Node::listen("127.0.0.1:0")?;
    let peer = client.connect(&format!("{}.{}:7001", SUBNETS[0], 2 - job.rank()))?;
    let states = || Ok::<Vec<_>, Error>(peer.rails()?.iter().map(|rail| rail.up).collect());
    // Time for several tests of a rail.
    let began = Instant::now();
    while states()?.contains(&false) && began.elapsed() < Duration::from_secs(5) {
        std::thread::sleep(Duration::from_millis(10));
    }
    say(format!("{:?}", states()?));
    job.barrier()
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn a_client_has_rails_wherever_it_listens_and_one_that_drops_large_packets_is_down() {
    let network = Network::new();
    let found = || together(network.ranks("dial from loopback", 0, &[("FARWRITE_RAILS", "all")]));
    assert_eq!(found(), ["[true, true]"; 2]);
    shell(&network.switches.enter(), "ip link set port10 mtu 1000");
    // A virtual switch passes whatever has not been cut into packets yet.
    network.hosts.iter().for_each(|host| shell(&host.enter(), "ip link set eth1 gso_max_segs 1"));
    assert_eq!(found(), ["[true, false]"; 2]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy rails"]
fn where_a_launcher_names_the_host_data_takes_the_fastest_link() {
    let network = Network::new();
    let speeds = "mount -t tmpfs net /sys/class/net; cd /sys/class/net; mkdir eth0 eth1
        echo 1000 >eth0/speed; echo 100000 >eth1/speed";
    let ranks = network.hosts.iter().zip(["0", "1"]).map(|(host, rank)| {
        shell(&host.enter(), speeds);
        let mut command = role(&host.enter(), "use links");
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "192.0.2.1")]);
        command
    });
    assert_eq!(together(ranks), ["eth1 on 1"; 2]);
}
