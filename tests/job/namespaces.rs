//! Jobs across hosts, which are network namespaces with a wire between them.

use std::io::Read;
use std::process::{Command, Stdio};

use tempfile::NamedTempFile;

use crate::ranks::{Port, Process, assert_all_say, lines, placed, role, shell, start_until, together};

/// Namespaces that last as long as a process that waits in them.
pub struct Host {
    pub pid: String,
    hosts_file: NamedTempFile,
    _holder: Process,
}

impl Host {
    pub fn new(name: &str) -> Self {
        let hosts_file = NamedTempFile::new().unwrap();
        // Names come from our file only, so that no look-up goes anywhere.
        let script = r#"hostname "$0"; ip link set lo up
            echo 'hosts: files' >"$1.nss"; mount --bind "$1.nss" /etc/nsswitch.conf; rm "$1.nss"
            mount --bind "$1" /etc/hosts; echo; exec cat"#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "--mount", "sh", "-ec", script, name]).arg(hosts_file.path());
        let mut holder = Process::start(unshare.stdin(Stdio::piped()).stdout(Stdio::piped()));
        holder.0.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("cannot make namespaces");
        Self { pid: holder.0.id().to_string(), hosts_file, _holder: holder }
    }

    pub fn enter(&self) -> [&str; 6] {
        ["nsenter", "--net", "--uts", "--mount", "--target", &self.pid]
    }

    fn knows(&self, hosts: &str) {
        std::fs::write(&self.hosts_file, hosts).unwrap();
    }

    fn ring(&self) -> Command {
        role(&self.enter(), "ring")
    }

    fn rank(&self, rank: usize, size: usize, rendezvous: &str) -> Command {
        placed(self.ring(), rank, size, rendezvous)
    }
}

/// Hosts `n1` and `n2`, whose `eth0`s are wired together and have the addresses `PREFIX1` and `PREFIX2`.
fn wired(prefix: &str, before: &str) -> [Host; 2] {
    let hosts = [Host::new("n1"), Host::new("n2")];
    hosts.iter().for_each(|host| shell(&host.enter(), before));
    shell(&hosts[0].enter(), &format!("ip link add eth0 type veth peer name eth0 netns {}", hosts[1].pid));
    let suffix = if prefix.contains(':') { "/64 nodad" } else { "/24" };
    for (host, number) in hosts.iter().zip(1..) {
        shell(&host.enter(), &format!("ip address add {prefix}{number}{suffix} dev eth0; ip link set eth0 up"));
    }
    hosts
}

fn check_pair([first, second]: &[Host; 2], rendezvous: &str) {
    let said = together([first.rank(0, 2, rendezvous), second.rank(1, 2, rendezvous)]);
    assert_eq!(said, ["0/2 local 0 tcp open", "1/2 local 0 tcp open"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn a_job_uses_shm_within_a_host_and_tcp_between_hosts() {
    let hosts = wired("192.0.2.", "");
    let directory = tempfile::tempdir().unwrap();
    for place in ["192.0.2.1:7000", &format!("file:{}/meet", directory.path().display())] {
        let said = together((0..4).map(|rank| hosts[rank / 2].rank(rank, 4, place)));
        assert_eq!(
            said,
            ["0/4 local 0 shm open", "1/4 local 1 tcp open", "2/4 local 0 shm open", "3/4 local 1 tcp open"]
        );
    }
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn hosts_with_only_ipv6_or_only_ipv4_join() {
    check_pair(&wired("2001:db8::", ""), "[2001:db8::1]:7000");
    let no_ipv6 = "for name in all default; do echo 1 >/proc/sys/net/ipv6/conf/$name/disable_ipv6; done";
    check_pair(&wired("192.0.2.", no_ipv6), "192.0.2.1:7000");
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn a_host_whose_name_resolves_to_127_0_1_1_is_reached() {
    let hosts = wired("192.0.2.", "");
    hosts[0].knows("127.0.1.1 n1\n");
    hosts[1].knows("127.0.1.1 n2\n192.0.2.1 n1\n");
    // Rank 1 shares rank 0's host, and so finds the meeting at 127.0.1.1.
    let said = together([0, 0, 1].into_iter().enumerate().map(|(rank, host)| hosts[host].rank(rank, 3, "n1:7000")));
    assert_eq!(said, ["0/3 local 0 shm open", "1/3 local 1 tcp open", "2/3 local 0 tcp open"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn interfaces_that_do_not_lead_to_the_peer_are_passed_over() {
    // They come first. On `dead0` packets vanish, and `bridge0` has one address on every host, as Docker's has.
    let decoys = "ip link add dead0 type veth peer name bridge0; ip link set dead0 up; ip link set bridge0 up
        ip address add 198.51.100.$(hostname | tr -d n)/24 dev dead0; ip address add 203.0.113.1/24 dev bridge0";
    let hosts = wired("192.0.2.", decoys);
    check_pair(&hosts, "192.0.2.1:7000");
    shell(&hosts[1].enter(), "ip link delete dead0");
    check_pair(&hosts, "192.0.2.1:7000");
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn ranks_in_pid_namespaces_of_their_own_still_share_memory() {
    let (port, container) = (Port::reserve(), ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    let said = together([0, 1].map(|rank| placed(role(&container, "ring"), rank, 2, &port.address)));
    assert_all_say(&said, 2, &["shm loopback"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn a_name_may_resolve_only_later() {
    let [first, second] = wired("192.0.2.", "");
    let early = start_until(second.rank(1, 2, "n1:7000"), "no meeting yet");
    second.knows("192.0.2.1 n1\n");
    let said = [lines(&mut first.rank(0, 2, "n1:7000")), early.finish()].concat();
    assert_all_say(&said, 2, &["tcp open"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy cluster"]
fn launchers_that_name_a_host_need_nothing_more() {
    let hosts = wired("192.0.2.", "");
    hosts.iter().for_each(|host| host.knows("192.0.2.1 n1\n192.0.2.2 n2\n"));
    for variables in [
        "RANK=# WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=n1 MASTER_PORT=29500",
        "RANK=# WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=@ MASTER_PORT=29500",
        "PADDLE_TRAINER_ID=# PADDLE_TRAINERS_NUM=2 PADDLE_MASTER=192.0.2.1:6170",
        "GASPI_RANK=# GASPI_NRANKS=2 GASPI_MASTER=n1",
        "SLURM_PROCID=# SLURM_NTASKS=2 SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-2]",
    ] {
        let said = together(hosts.iter().zip(["0", "1"]).map(|(host, rank)| {
            let mut command = host.ring();
            // Kubernetes' operators tell rank 0 that the master is localhost.
            let variables = variables.replace('#', rank).replace('@', if rank == "0" { "localhost" } else { "n1" });
            command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
            command
        }));
        assert_all_say(&said, 2, &["local 0 tcp open"]);
    }
}
