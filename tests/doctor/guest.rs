//! On soft-RoCE, in both of two guests that each have a second device, rxe1, which leads nowhere.

use crate::run;

#[test]
#[ignore = "needs two guests: run ci/heavy doctor"]
fn a_real_device_is_described_and_a_port_that_is_down_is_pointed_out() {
    run("ip link set dummy1 down; status=0; (FARWRITE_DEVICE= doctor) || status=$?; ip link set dummy1 up; exit $status")
        .exits(0)
        .has("devices", "ok", &[r#""rxe0:1""#])
        .has("rate", "ok", &["rxe0:1", "Gb/sec"])
        .has("mtu", "ok", &["rxe0:1", "4096"])
        .has("chosen gid", "ok", &["rxe0:1", "192.0.2.", "RoCE v2"])
        .has("loopback verbs", "ok", &["rxe0:1"])
        .has("state", "warn", &["rxe1:1", "down", "ip link"]);
}

#[test]
#[ignore = "needs two guests: run ci/heavy doctor"]
fn a_low_locked_memory_limit_fails_the_loopback_write_with_its_remedy() {
    run(r#"ulimit -l 64; FARWRITE_DEVICE=rxe0 exec setpriv --bounding-set -ipc_lock "$FARWRITE" doctor --json"#)
        .exits(1)
        .has("loopback verbs", "fail", &["limit is 64 KiB", "ulimit -l unlimited"])
        .has("state", "ok", &["rxe1", "not used"]);
}

#[test]
#[ignore = "needs two guests: run ci/heavy doctor"]
fn a_pod_is_given_its_own_gid_and_a_capability_lifts_the_limit() {
    let pod = r#"ip link add pod0 link eth0 type macvlan; ip link set pod0 up
        ip netns add pod; ip link set pod0 netns pod
        ip -n pod address add 203.0.113.9/24 dev pod0; ip -n pod link set pod0 up; ip -n pod link set lo up; sleep 1
        ulimit -l 64; FARWRITE_DEVICE=rxe0 ip netns exec pod "$FARWRITE" doctor --json || true; ip netns delete pod"#;
    let findings = run(pod).has("chosen gid", "ok", &["203.0.113.9"]).has("locked memory", "ok", &["CAP_IPC_LOCK"]);
    assert!(!findings.all("gids")[0].to_string().contains("192.0.2."), "{findings:#?}");
}

#[test]
#[ignore = "needs two guests: run ci/heavy doctor"]
fn verbs_is_tried_between_hosts_and_a_device_with_no_path_fails() {
    let variable = |name| std::env::var(name).expect("this is one of two guests");
    let end = match variable("RXE_GUEST").as_str() {
        "0" => format!("--listen {}", variable("RXE_ADDRESS")),
        _ => format!("--connect {}", variable("RXE_PEER_ADDRESS")),
    };
    let through = |device, port| run(&format!("FARWRITE_DEVICE={device} doctor {end}:{port}"));
    through("rxe0", 7000).exits(0).has("peer verbs", "ok", &["guest0: wrote", "from rxe0:1 to rxe0:1"]);
    through("rxe1", 7001).exits(1).has("peer verbs", "fail", &["no RDMA path works"]).has("peer tcp", "ok", &["wrote"]);
}
