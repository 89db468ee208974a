//! One doctor on one host.

use crate::{run, script};

#[test]
fn a_host_without_rdma_passes_with_a_warning() {
    run("doctor")
        .exits(0)
        .has("devices", "warn", &["TCP"])
        .has("launcher", "ok", &["none"])
        .has("loopback shm", "ok", &["read it back"])
        .has("loopback tcp", "ok", &["read it back"]);
}

#[test]
fn a_missing_device_fails_where_verbs_is_asked_for() {
    run("FARWRITE_TRANSPORT=verbs doctor").exits(1).has("devices", "fail", &[]);
}

#[test]
fn limits_are_reported_with_their_remedy() {
    run("ulimit -n 200; ulimit -l 32; doctor").exits(0).has("descriptors", "warn", &["200", "ulimit -n"]).has(
        "locked memory",
        "ok",
        &["32 KiB"],
    );
}

#[test]
fn the_launcher_is_named_and_a_broken_one_fails() {
    let torchrun = "export RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=1";
    run(&format!("{torchrun} WORLD_SIZE=1; doctor")).exits(0).has("launcher", "ok", &["torchrun: rank 0 of 1"]);
    run(&format!("{torchrun} WORLD_SIZE=many; doctor")).exits(1).has("launcher", "fail", &["WORLD_SIZE"]);
}

#[test]
fn bad_input_ends_with_status_2_and_names_its_cause() {
    for (text, cause) in [
        ("FARWRITE_GID_INDEX=three doctor", "FARWRITE_GID_INDEX"),
        ("FARWRITE_LOG=loud doctor", "FARWRITE_LOG"),
        ("doctor --listen 127.0.0.1", "127.0.0.1"),
        ("doctor --listen 127.0.0.1:0 --connect 127.0.0.1:1", "--connect"),
    ] {
        let findings = run(text).exits(2);
        assert!(findings.stderr.contains(cause), "{findings:?}");
    }
}

#[test]
fn the_table_puts_a_remedy_under_each_problem() {
    let output = script(r#"ulimit -n 200; "$FARWRITE" doctor"#).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let at = lines.iter().position(|line| line == "warn descriptors 200").expect(&text);
    assert!(lines[at + 1].starts_with("fix: ") && text.ends_with("2 warned, 0 failed\n"), "{text}");
}

#[cfg(feature = "testing")]
fn doctor_without_ipc_lock() -> &'static str {
    match rustix::process::geteuid().is_root() {
        true => r#"exec setpriv --bounding-set -ipc_lock "$FARWRITE" doctor --json"#,
        false => "doctor",
    }
}

#[cfg(feature = "testing")]
#[test]
fn the_rails_of_an_eight_nic_host_are_shown_and_a_slow_or_distant_one_is_pointed_out() {
    let root = tempfile::tempdir().unwrap();
    farwrite::testing::write_eight_nic_host(root.path()).unwrap();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..256).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let rails = |variables: &str| {
        let host = format!("FARWRITE_DEVICE=sim/host={}", root.path().display());
        let findings = run(&format!(r#"{host} {variables} exec taskset -c {cpu} "$FARWRITE" doctor --json"#));
        let text =
            |row: &&serde_json::Value| ["device", "status", "value"].map(|key| row[key].as_str().unwrap()).join(" ");
        findings.all("rail").iter().map(text).collect::<Vec<_>>()
    };
    let [near, far] = if cpu % 2 == 0 { [1, 5] } else { [5, 1] };
    let own = [format!("mlx5_{}:1 ok 0: in use", near + 2), format!("mlx5_{}:1 ok 1: standby", near + 3)];
    assert_eq!(rails("LOCAL_RANK=2 LOCAL_WORLD_SIZE=8"), own);
    assert_eq!(rails("").len(), 8);
    let all = rails("FARWRITE_RAILS=all");
    assert!(all[..4].iter().all(|row| row.contains(" ok ")), "{all:#?}");
    assert_eq!(all[4], format!("mlx5_{far}:1 warn 4: in use, on another NUMA node than this rank's CPUs"));
    assert_eq!(all[8], "mlx5_0:1 warn 8: in use, slower than this host's fastest ports");
}

#[cfg(feature = "testing")]
#[test]
fn each_port_is_described_and_written_through() {
    run(&format!("ulimit -l 32; FARWRITE_DEVICE=sim/mlx5-ib,sim/irdma,sim/missing {}", doctor_without_ipc_lock()))
        .exits(0)
        .has("devices", "ok", &["sim/mlx5-ib:1, sim/irdma:1"])
        .has("locked memory", "warn", &["ulimit -l unlimited", "CAP_IPC_LOCK"])
        .has("link layer", "ok", &["mlx5-ib:1", "InfiniBand"])
        .has("partition key", "ok", &["mlx5-ib:1", "0xffff"])
        .has("mtu", "warn", &["irdma:1", "1024"])
        .has("gids", "ok", &["irdma:1", "0 (fe80::", "1 (10."])
        .has("chosen gid", "ok", &["irdma:1", "1 (10.", "RoCE v2"])
        .has("state", "warn", &["sim/missing", "not used"])
        .has("loopback verbs", "ok", &["from sim/mlx5-ib:1"])
        .has("loopback verbs", "ok", &["from sim/irdma:1"]);
}

#[cfg(feature = "testing")]
#[test]
fn a_poor_or_wrong_gid_index_is_pointed_out() {
    let with_index = |index| run(&format!("FARWRITE_DEVICE=sim/mlx5-roce NCCL_IB_GID_INDEX={index} doctor"));
    with_index(0).exits(0).has("chosen gid", "warn", &["fe80::", "router"]);
    with_index(9).exits(1).has("devices", "fail", &[]).has("chosen gid", "warn", &["the valid indices are 0 "]);
}
