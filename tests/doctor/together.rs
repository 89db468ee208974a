//! Several doctors: a pair, and the ranks of a launcher.

use std::io::{BufRead, BufReader};
use std::process::Child;

use crate::{Findings, run, script};

/// A doctor that listens, and its address.
fn listening(setup: &str) -> (Child, String) {
    let mut child = script(&format!("{setup}\ndoctor --listen 127.0.0.1:0")).spawn().unwrap();
    let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    let address = lines.find_map(|line| Some(line.unwrap().split_once("--connect ")?.1.to_owned())).unwrap();
    (child, address)
}

fn pair(listener: &str, connector: &str) -> [Findings; 2] {
    let (child, address) = listening(listener);
    let connected = run(&format!("{connector}\ndoctor --connect {address}"));
    [child.wait_with_output().unwrap().into(), connected]
}

#[test]
fn a_pair_tries_each_transport_and_both_print_the_findings() {
    let [first, second] = pair("", "");
    assert_eq!(first.rows, second.rows);
    second.exits(0);
    first.exits(0).has("peer shm", "ok", &["read it back"]).has("peer tcp", "ok", &["read it back"]).has(
        "peer verbs",
        "warn",
        &["RDMA"],
    );
}

#[cfg(feature = "testing")]
#[test]
fn verbs_that_fails_between_two_devices_is_a_failure_with_its_reason() {
    for findings in pair("export FARWRITE_DEVICE=sim/mlx5-ib", "export FARWRITE_DEVICE=sim/bnxt_re") {
        findings.exits(1).has("peer verbs", "fail", &["share no link layer"]).has("peer tcp", "ok", &[]);
    }
}

#[test]
fn a_doctor_with_another_secret_is_told_so_and_the_listener_waits_on() {
    let (child, address) = listening("");
    let refused = run(&format!("FARWRITE_SECRET=other doctor --connect {address}"));
    let admitted = run(&format!("doctor --connect {address}"));
    Findings::from(child.wait_with_output().unwrap()).exits(0);
    admitted.exits(0);
    assert!(refused.exits(2).has("loopback tcp", "ok", &[]).stderr.contains("FARWRITE_SECRET"));
}

#[test]
fn under_a_launcher_one_report_holds_every_ranks_problems() {
    let rank = r#"[ "$FARWRITE_RANK" != 2 ] || ulimit -n 300; exec "$FARWRITE" doctor --json"#;
    let findings = run(&format!(r#"exec "$FARWRITE" run -n 3 -- sh -c '{rank}'"#)).exits(0);
    assert_eq!(findings.all("version").len(), 1);
    findings.has("launcher", "ok", &["rank 0 of 3"]).has("descriptors", "warn", &["300"]).has(
        "peer shm",
        "ok",
        &["read it back"],
    );
}

#[test]
fn ranks_that_never_come_are_named_and_the_rest_are_checked() {
    let rank = r#"[ "$FARWRITE_RANK" = 1 ] || exec "$FARWRITE" doctor --json --join-timeout 8"#;
    let findings = run(&format!(r#"exec "$FARWRITE" run -n 3 -- sh -c '{rank}'"#)).exits(1);
    findings.has("peer", "fail", &["rank 1 never came"]).has("peer shm", "ok", &["read it back"]);
    assert!(run("doctor --listen 127.0.0.1:0 --join-timeout 0.1").exits(2).stderr.contains("timed out"));
}

/// Runs a job on hosts n0 to n3, each in namespaces of its own, after `setup`, which sees the host's number as `$n`.
fn on_four_hosts(setup: &str) -> Findings {
    let hosts = r#"
        mount -t tmpfs run /run
        ip link add switch up type bridge
        for n in 0 1 2 3; do
            ip netns add n$n
            ip link add port$n up master switch type veth peer eth0 netns n$n
            printf 'link set lo up\nlink set eth0 up\naddress add 192.0.2.1%s/24 dev eth0\n' $n | ip -n n$n -batch -
        done
        export FARWRITE_SIZE=4 FARWRITE_RENDEZVOUS=192.0.2.10:7000
        for n in 3 2 1 0; do
            n=$n FARWRITE_RANK=$n ip netns exec n$n unshare --uts sh -ec "hostname n$n; $SETUP"'
                exec "$FARWRITE" doctor --json' &
        done
        wait $!"#;
    let mut shell =
        script(r#"[ "$(id -u)" = 0 ] || user=--map-root-user; exec unshare $user --net --mount sh -ec "$HOSTS""#);
    shell.env("HOSTS", hosts).env("SETUP", setup).output().unwrap().into()
}

#[test]
#[ignore = "needs namespaces: run ci/heavy doctor"]
fn the_host_that_differs_from_the_rest_is_named() {
    let findings = on_four_hosts("ulimit -n $((n == 0 ? 500 : 600))").exits(0);
    assert_eq!((findings.all("differs").len(), findings.all("peer tcp").len()), (1, 4), "{findings:#?}");
    findings
        .has("differs", "warn", &[r#""host":"n0""#, "descriptors: 500 here, but 600 on 3 other hosts"])
        .has("peer shm", "ok", &["n1: not used"])
        .has("peer tcp", "ok", &[r#""host":"n3""#, "n0: wrote"]);
}

#[test]
#[ignore = "needs namespaces: run ci/heavy doctor"]
fn a_broken_link_is_named_and_the_others_are_still_tried() {
    let findings = on_four_hosts("[ $n != 2 ] || ip route add unreachable 192.0.2.13").exits(1);
    assert_eq!(findings.all("peer tcp").iter().filter(|row| row["status"] == "ok").count(), 3, "{findings:#?}");
    findings.has("peer tcp", "fail", &[r#""host":"n2""#, "n3: ", "192.0.2.13", "FARWRITE_INTERFACE"]);
}
