//! What can be measured: every operation, memory and pattern, on one sound host.

use serde_json::Value;

use crate::{every_link, links, number, run};

const PAIR_OPS: &str = "write write-notify read atomic channel blocks";
const COLLECTIVES: &str = "allreduce allgather reduce-scatter broadcast all-to-all reduce gather scatter barrier";

fn is_near(found: f64, expected: f64) -> bool {
    (found - expected).abs() <= 1e-9 * expected
}

fn check_the_usual_operations(transport: &str) {
    let rows = run(&format!("--json --size 4,12,70000 --queues 2 --batch 3 --transport {transport}")).exits(0).rows();
    let sized = |op| [4, 12, 70_000].map(|bytes| (op, bytes)).to_vec();
    let expected = [
        sized("write"),
        sized("write-notify"),
        sized("read"),
        vec![("atomic", 8)],
        sized("channel"),
        sized("allreduce"),
    ];
    let cases: Vec<_> = rows.iter().map(|row| (row["op"].as_str().unwrap(), row["bytes"].as_u64().unwrap())).collect();
    assert_eq!(cases, expected.concat());
    for row in &rows {
        let number = |key| number(row, key);
        assert!(row["verified"] == true && row["transport"] == transport && row["ranks"] == 2, "{row}");
        assert!(row["checked"] == "sampled" && row["counters"].is_object(), "{row}");
        assert!(["min_ns", "p50_ns", "p99_ns", "p999_ns", "max_ns"].map(number).is_sorted(), "{row}");
        assert!(number("p50_ns") > 0.0 && is_near(number("gbit_per_s"), 8.0 * number("gb_per_s")), "{row}");
        assert!(is_near(number("msgs_per_s") * number("bytes") / 1e9, number("gb_per_s")), "{row}");
        assert!(row["src"]["rank"] == 0 && row["dst"]["rank"] == 1 && row["dst"]["host"].is_string(), "{row}");
        assert_eq!(row["src"]["device"].is_string(), transport == "verbs");
        assert_eq!(row["src"]["link_gbit_per_s"].is_number(), transport == "verbs");
        assert_eq!(row["src"]["counters"].is_object(), transport != "shm");
        assert!(row["command"].as_str().unwrap().starts_with("farwrite bench --json --size"), "{row}");
        assert!(row["version"] == env!("CARGO_PKG_VERSION") && row["date"].as_str().unwrap().ends_with('Z'), "{row}");
    }
}

/// Among three ranks, with each way of checking.
fn check_every_operation(transport: &str) {
    for verify in ["sampled", "all"] {
        let options = format!("--json -n 3 --size 70000 --transport {transport} --verify {verify}");
        let rows = run(&format!("{PAIR_OPS} {COLLECTIVES} {options}")).exits(0).rows();
        let ops: Vec<_> = rows.iter().map(|row| row["op"].as_str().unwrap()).collect();
        assert_eq!(ops.join(" "), format!("{PAIR_OPS} {COLLECTIVES}"));
        for (row, op) in rows.iter().zip(ops) {
            assert!(row["verified"] == true && row["checked"] == verify && row["transport"] == transport, "{row}");
            let bus_factor = match op {
                "allreduce" => Some(4.0 / 3.0),
                "allgather" | "reduce-scatter" | "all-to-all" | "gather" | "scatter" => Some(2.0 / 3.0),
                "broadcast" | "reduce" | "barrier" => Some(1.0),
                _ => None,
            };
            assert_eq!(bus_factor.is_some(), row.get("bus_gb_per_s").is_some(), "{row}");
            assert!(bus_factor.is_none_or(|by| is_near(number(row, "bus_gb_per_s"), by * number(row, "gb_per_s"))));
            assert_eq!(op == "blocks", row["blocks"] == 239, "{row}");
        }
    }
}

#[test]
fn every_operation_is_measured_and_checked_over_shm() {
    check_the_usual_operations("shm");
    check_every_operation("shm");
}

#[test]
fn every_operation_is_measured_and_checked_over_tcp() {
    check_the_usual_operations("tcp");
    check_every_operation("tcp");
}

#[test]
#[ignore = "needs an RDMA device: run ci/heavy bench"]
fn every_operation_is_measured_and_checked_over_verbs() {
    check_the_usual_operations("verbs");
    check_every_operation("verbs");
}

/// The route of each row that has one.
fn check_memory(memory: &str, arguments: &str) -> Vec<Value> {
    let rows = run(&format!("--json --size 4,70000 --memory {memory} {arguments}")).exits(0).rows();
    assert!(rows.len() >= 10 && rows.iter().all(|row| row["verified"] == true && row["memory"] == memory));
    rows.iter().filter_map(|row| row.get("route").cloned()).collect()
}

#[test]
fn the_programs_own_memory_is_measured_and_checked() {
    assert!(check_memory("own", "").is_empty());
    assert!(check_memory("own", &format!("{PAIR_OPS} {COLLECTIVES} --verify all --queues 3")).is_empty());
}

#[test]
#[ignore = "needs a CUDA driver: run ci/gpu"]
fn gpu_memory_is_measured_and_checked_and_its_route_is_named() {
    assert_eq!(check_memory("cuda", "--queues 2"), ["ipc"; 8]);
    assert_eq!(check_memory("cuda", "--transport tcp"), ["staged"; 8]);
    assert_eq!(check_memory("cuda", &format!("write read blocks {COLLECTIVES} --verify all")), ["ipc"; 6]);
}

fn check_patterns(transport: &str) {
    let across = vec![[0, 2], [1, 3], [2, 0], [3, 1]];
    for pattern in ["pairs", "serial", "bidirectional", "incast", "bisection"] {
        let rows = run(&format!("--json -n 4 --size 4K --pattern {pattern} --transport {transport}")).exits(0).rows();
        assert_eq!(links(&rows), if pattern == "bisection" { across.clone() } else { every_link(4) });
        assert!(rows.iter().all(|row| row["pattern"] == pattern && row["verified"] == true));
        let at_once = match pattern {
            "bidirectional" => 4,
            "incast" => 3,
            "bisection" => 2,
            _ => continue,
        };
        for step in rows.chunks(at_once) {
            let sum = step.iter().map(|row| number(row, "gb_per_s")).sum();
            assert!(step.iter().all(|row| is_near(number(row, "total_gb_per_s"), sum)), "{step:#?}");
        }
    }
}

#[test]
fn each_pattern_has_its_links_and_rates_that_compete_are_added_up() {
    check_patterns("shm");
    check_patterns("tcp");
}

#[test]
#[ignore = "needs an RDMA device: run ci/heavy bench"]
fn each_pattern_has_its_links_over_verbs() {
    check_patterns("verbs");
}

#[test]
fn a_row_lists_its_rails() {
    let rows = run("write --json --size 1M --transport tcp --rails 3").exits(0).rows();
    let rails = rows[0]["rails"].as_array().unwrap();
    assert!(rails.len() == 3 && rails.iter().map(|rail| number(rail, "bytes")).sum::<f64>() >= 4e6, "{rails:?}");
}

#[test]
fn a_soak_has_rows_that_cover_it_and_then_one_for_the_whole() {
    let mut rows = run("--json --size 4K --interval 0.05 --duration 0.5").exits(0).rows();
    let whole = rows.pop().unwrap();
    assert!(whole.get("interval_s").is_none() && whole["verified"] == true && !rows.is_empty(), "{whole}");
    let mut until = 0.0;
    for row in &rows {
        assert_eq!(row["interval_s"][0], until, "{row}");
        until = row["interval_s"][1].as_f64().unwrap();
    }
    assert!(until >= 0.4);
}
