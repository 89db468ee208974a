//! Four hosts in network namespaces, each fault made on purpose. Every link is shaped, so that it sets the rate.

use std::process::Command;

use serde_json::Value;

use crate::{FARWRITE, Run, every_link, links, number};

/// Host `nN` has eth0 and eth1, which lead to `portN` and `spareN` on two switches. `shape` sets a port's rate.
const HOSTS: &str = r#"
    mount -t tmpfs none /run
    shape() { tc qdisc replace dev $1 root tbf rate $2 burst 8k limit 4m; }
    wire() {
        ip link add $2$n up master $1 type veth peer name $3 netns n$n
        printf 'link set lo up\nlink set %s up\naddress add %s/24 dev %s\n' $3 $4 $3 | ip -n n$n -batch -
        shape $2$n 20mbit
    }
    ip link add hub0 up type bridge
    ip link add hub1 up type bridge
    for n in 0 1 2 3; do
        ip netns add n$n
        wire hub0 port eth0 192.0.2.1$n
        wire hub1 spare eth1 198.51.100.1$n
    done
    ranks='1 2 3'
    eval "$BEFORE"
    export FARWRITE_SIZE=4 FARWRITE_RENDEZVOUS=192.0.2.10:7000 FARWRITE_SECRET=bench
    rank() {
        FARWRITE_LIVENESS=${liveness:-60} FARWRITE_RANK=$1 timeout 200 ip netns exec n$1 \
            unshare --uts sh -c "hostname n$1; ${at_each_host:-}
            exec \"\$FARWRITE\" bench --json $ARGUMENTS"
    }
    for n in $ranks; do rank $n & done
    { rank 0 || echo $? >/run/status; } | { read -r row && printf '%s\n' "$row"; eval "$AFTER_A_ROW" >&2 & cat; wait; }
    wait
    exit $(cat /run/status 2>/dev/null)"#;

const ALL_PAIRS: &str = "--all-pairs --size 32K --duration 0.6 --transport tcp";

/// Runs `before` ahead of the ranks, and `after_a_row` once rank 0 has printed one.
fn on_four_hosts_with(before: &str, after_a_row: &str, arguments: &str) -> Run {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount", "sh", "-ec", HOSTS]);
    let arguments = &*format!("{arguments} {}", if after_a_row.is_empty() { "--outage 100" } else { "" });
    command.envs([("FARWRITE", FARWRITE), ("BEFORE", before), ("AFTER_A_ROW", after_a_row), ("ARGUMENTS", arguments)]);
    command.output().unwrap().into()
}

fn on_four_hosts(before: &str, arguments: &str) -> Run {
    on_four_hosts_with(before, "", arguments)
}

fn failed(rows: &[Value]) -> Vec<[u64; 2]> {
    links(rows.iter().filter(|row| row["verified"] == false && row["error"].is_string()))
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_healthy_fabric_passes_every_limit() {
    let limits = "--verify all --min-percent 30 --min-gb-per-s 0.0005 --max-p99 2s --join-timeout 60";
    // Each host also has a bridge for containers, all with one address.
    let bridges = "for n in 0 1 2 3; do
            ip -n n$n link add docker0 up type veth peer name container; ip -n n$n link set container up
            ip -n n$n address add 203.0.113.1/24 dev docker0
        done";
    let passed = on_four_hosts(bridges, &format!("write allreduce {ALL_PAIRS} --each-device {limits}")).exits(0);
    let rows = passed.says(&["Verdict: PASSED"]).says(&["eth1 at 10 Gb/s on n0, n1, n2, n3"]).rows();
    for nic in ["eth0", "eth1"] {
        let on_it = |row: &&Value| row["src"]["device"] == nic && row["dst"]["device"] == nic;
        assert_eq!(links(rows.iter().filter(on_it)), every_link(4));
    }
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_slow_host_is_in_the_headline_and_fails_a_least_percentage() {
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report.html");
    let warned = on_four_hosts("shape port2 2mbit", &format!("{ALL_PAIRS} --report {}", report.display())).exits(0);
    let after = |heading| warned.stderr.lines().skip_while(move |line| !line.starts_with(heading)).skip(1);
    assert!(after("Worst hosts").next().unwrap().starts_with("  rank 2 (n2)"), "{}", warned.stderr);
    assert!(after("Worst links").take(3).all(|line| line.contains("to rank 2 (n2)")), "{}", warned.stderr);
    warned.says(&["Verdict: PASSED, with", "outlier"]).says(&["Outlier: rank 2 (n2)", "are slow"]);
    let page = std::fs::read_to_string(report).unwrap();
    assert!(page[..page.find("</header>").unwrap()].contains("Outlier: rank 2 (n2)"));

    let refused = on_four_hosts("shape port2 2mbit", &format!("{ALL_PAIRS} --min-percent 30")).exits(1);
    refused.says(&["FAILED: rank 2 (n2): 3 of the 3 links to it are under --min-percent"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_slow_host_fails_a_least_rate_and_a_most_latency() {
    let refused = on_four_hosts(
        "shape port1 512kbit",
        "--all-pairs --size 16K --min-gb-per-s 0.0003 --max-p99 80ms --transport tcp",
    );
    let refused = refused.exits(1).says(&["FAILED: rank 1 (n1): 3 of the 3 links to it are under --min-gb-per-s"]);
    refused.says(&["FAILED: rank 1 (n1)", "over --max-p99"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_slow_or_dead_second_nic_is_found_only_by_testing_each() {
    let faults = "shape spare1 2mbit; ip -n n3 link set eth1 down";
    on_four_hosts(faults, ALL_PAIRS).exits(0).says(&["NICs, such as eth1 of n0", "--each-device"]);
    let refused = on_four_hosts(faults, &format!("{ALL_PAIRS} --each-device")).exits(1);
    refused.says(&["FAILED: rank 3 (n3) cannot use eth1"]).says(&["Outlier: rank 1 (n1 eth1)"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_host_that_lacks_a_nic_is_named_and_no_other() {
    let each = "--each-device --size 8 --duration 0.05";
    let refused = on_four_hosts("ip -n n2 link delete eth1", &format!("{each} --transport tcp")).exits(1);
    let rows =
        refused.says(&["Verdict: FAILED, with 1 fault"]).says(&["rank 2 (n2) has 1 NIC, and others have 2"]).rows();
    assert!(rows.len() == 18 && rows.iter().all(|row| row["src"]["device"] == row["dst"]["device"]), "{rows:#?}");
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn no_way_of_measuring_is_faster_than_the_link_or_leaves_it_idle() {
    let rows = on_four_hosts("", "broadcast scatter --size 48K --verify all --transport tcp").exits(0).rows();
    assert!(rows.iter().all(|row| number(row, "gb_per_s") < 0.01), "{rows:#?}");
    // On links this slow the CPUs have no say.
    let slow = "for n in 0 1 2 3; do shape port$n 2mbit; done";
    let soak = "--pattern bisection --size 16K --interval 1 --duration 4 --transport tcp --min-gb-per-s 0.00015";
    on_four_hosts(slow, soak).exits(0);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_host_that_has_got_slower_is_found_against_a_baseline() {
    let (old, arguments) = (tempfile::NamedTempFile::new().unwrap(), "--size 32K --transport tcp write");
    std::fs::write(&old, on_four_hosts("", arguments).exits(0).stdout).unwrap();
    let again = format!("{arguments} --min-percent 30 --baseline {}", old.path().display());
    on_four_hosts("shape port3 2mbit", &again).exits(1).says(&["FAILED:", "rank 3 (n3)", "in the baseline"]);
    on_four_hosts("", &again).exits(0);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn an_incast_shares_the_receivers_port_and_rails_add_up() {
    let rows = on_four_hosts("", "--pattern incast --size 8K --duration 1.5 --transport tcp").exits(0).rows();
    // A port passes 0.0025 GB/s. Streams that took turns would each have all of that.
    assert!(rows.len() == 12 && rows.iter().all(|row| number(row, "total_gb_per_s") < 0.005), "{rows:#?}");
    let rows = on_four_hosts("", "write --rails all --size 512K --transport tcp").exits(0).rows();
    let used = rows[0]["rails"].as_array().unwrap().iter().filter(|rail| number(rail, "bytes") > 0.0);
    assert_eq!(used.map(|rail| &rail["src"]).collect::<Vec<_>>(), ["eth0", "eth1"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn an_outage_fails_a_soak_and_shows_when_it_happens() {
    let outage = "ip link set port3 nomaster; sleep 4; echo the link is back; ip link set port3 master hub0";
    let soak = on_four_hosts_with("", outage, "--size 32K --interval 0.5 --duration 10 --transport tcp").exits(1);
    let rows = soak.says(&["FAILED:", "rank 3 (n3)", "stood still for", "s into the row"]).rows();
    let (whole, intervals) = rows.split_last().unwrap();
    let idle = intervals.iter().filter(|row| number(row, "gb_per_s") == 0.0).count();
    assert!(intervals.last().unwrap()["interval_s"][1].as_f64() > Some(9.4), "it has ended early: {rows:#?}");
    assert!(idle >= 3 && number(whole, "max_ns") > 3e9 && whole["verified"] == true, "{rows:#?}");
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn an_outage_fails_a_run_that_is_no_soak() {
    // The pause lets the second row begin.
    let outage = "sleep 1; ip link set port3 nomaster; sleep 4; ip link set port3 master hub0";
    let run = on_four_hosts_with("", outage, "write --size 8,32K --duration 4 --transport tcp");
    run.exits(1).says(&["FAILED:", "rank 3 (n3)", "write of 32 KiB stood still for"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn an_outage_fails_a_run_whose_rows_are_all_set_up_and_first_rounds() {
    let sizes: Vec<_> = (1..150).map(|size| size.to_string()).collect();
    let outage = "ip link set port3 nomaster; sleep 4; ip link set port3 master hub0";
    let run = on_four_hosts_with("", outage, &format!("write --size {} --duration 0 --transport tcp", sizes.join(",")));
    run.exits(1).says(&["FAILED:", "rank 3 (n3)", "stood still for"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_port_that_drops_packets_is_named_for_its_retransmissions() {
    let shallow = "tc qdisc replace dev port2 root tbf rate 20mbit burst 4k limit 6k";
    let run = on_four_hosts(shallow, "--all-pairs --size 128K --transport tcp").says(&["rank 2 (n2)", "retry"]);
    for row in run.rows().iter().filter(|row| row["dst"]["rank"] == 2) {
        assert!(number(&row["counters"], "tcp_retransmissions") >= 10.0, "{row}");
    }
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_host_that_is_cut_off_fails_its_own_links_only() {
    let cut = "for n in 1 2; do
            ip -n n$n link delete eth1
            ip -n n3 route add unreachable 192.0.2.1$n; ip -n n$n route add unreachable 192.0.2.13
        done
        ip -n n3 link delete eth1; liveness=4";
    let refused = on_four_hosts(cut, "--all-pairs --size 4K --duration 0.05 --transport tcp").exits(1);
    let rows = refused.says(&["FAILED: rank 3 (n3): 4 of its 6 links failed"]).rows();
    assert_eq!((rows.len(), failed(&rows)), (12, vec![[1, 3], [2, 3], [3, 1], [3, 2]]));
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_host_that_goes_dark_is_named_and_the_others_are_measured() {
    let dark = "ip link set port2 nomaster; ip link set spare2 nomaster";
    let rows = on_four_hosts_with("liveness=4", dark, &format!("write allreduce {ALL_PAIRS}"));
    let mut rows = rows.exits(1).says(&["FAILED: rank 2 (n2) was lost"]).rows();
    let last = rows.pop().unwrap();
    assert!(last["op"] == "allreduce" && last["ranks"] == 3 && last["verified"] == true, "{last}");
    assert!(rows.len() == 12 && failed(&rows).iter().all(|link| link.contains(&2)), "{rows:#?}");
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_host_that_never_comes_is_named_and_the_others_are_measured() {
    let refused = on_four_hosts("ranks='1 3'", &format!("{ALL_PAIRS} --join-timeout 5")).exits(1);
    let rows = refused.says(&["FAILED: rank 2 never came"]).rows();
    assert!(rows.len() == 6 && failed(&rows).is_empty(), "{rows:#?}");
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_host_that_is_stuck_in_a_driver_is_named_and_the_others_are_measured() {
    for (stuck, other_pair) in [(0, [2, 3]), (2, [0, 1])] {
        // The thread that measures reads these counters, and a pipe with no writer never answers.
        let hang = "mount -t tmpfs none /proc; mkdir -p /proc/self/net; mkfifo /proc/self/net/snmp";
        let before = format!("at_each_host='[ $FARWRITE_RANK != {stuck} ] || ({hang})'");
        let before = format!("{before}; export FARWRITE_TIMEOUT=8; liveness=6");
        let run = on_four_hosts(&before, "--all-pairs --size 8 --duration 0.05 --transport tcp").exits(1);
        let run = run.says(&[&format!("rank {stuck} gives up")]);
        let rows = run.says(&[&format!("FAILED: rank {stuck} (n{stuck})"), "stuck for 15s"]).rows();
        assert!(rows.len() == 12 && failed(&rows).len() == 6 && !failed(&rows).contains(&other_pair), "{rows:#?}");
    }
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_fall_back_on_one_link_of_a_collective_fails_the_run() {
    let only_two_try_verbs = "at_each_host='[ $FARWRITE_RANK -lt 2 ] || export FARWRITE_TRANSPORT=tcp'";
    let run = on_four_hosts(only_two_try_verbs, "all-to-all --size 4K --duration 0.05 --device nothing0");
    run.exits(1).says(&["FAILED:", "fell back from verbs", "between rank 0 and n1"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy bench"]
fn a_fall_back_from_verbs_fails_the_run() {
    let refused = on_four_hosts("", "--all-pairs --size 8 --duration 0.05 --device nothing0").exits(1);
    let rows = refused.says(&["FAILED: 12 of 12 links fell back from verbs"]).rows();
    assert!(rows.iter().all(|row| row["transport"] == "tcp" && row["verified"] == true));
    // No device is seen under this.
    let no_devices = "[ ! -d /sys/class/infiniband_verbs ] || mount -t tmpfs none /sys/class/infiniband_verbs";
    on_four_hosts(no_devices, "--each-device --size 8 --duration 0.05").exits(1).says(&["fell back from verbs"]);
}
