//! On soft-RoCE, in both of two guests that have two wires between them.

use std::process::Command;

use serde_json::Value;

use crate::{Run, bench, number};

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The run at guest 0, which is rank 0. Each run has a `port` of its own.
fn between_guests(port: u16, arguments: &str) -> Option<Run> {
    let variable = |name| std::env::var(name).expect("this is one of two guests");
    let rank = variable("RXE_GUEST");
    let leader = variable(if rank == "0" { "RXE_ADDRESS" } else { "RXE_PEER_ADDRESS" });
    let mut command = bench(&format!("--json --transport verbs {arguments}"));
    command
        .env("FARWRITE_RANK", &rank)
        .env("FARWRITE_SIZE", "2")
        .env("FARWRITE_RENDEZVOUS", format!("{leader}:{port}"));
    // With one rail, a lost packet that ends a message is sent again after an eighth of this.
    command.env("FARWRITE_LIVENESS", "8");
    let run = Run::from(command.output().unwrap());
    (rank == "0").then_some(run)
}

#[test]
#[ignore = "needs two guests: run ci/heavy bench"]
fn the_link_that_loses_packets_is_named_for_its_retries() {
    shell("[ $RXE_GUEST = 1 ] || tc qdisc add dev eth1 root netem loss 1%");
    // Rank 0 then sends over 1,000 packets on that wire, however slow the guests are.
    let run = between_guests(7000, "--each-device --size 256K --verify all");
    shell("[ $RXE_GUEST = 1 ] || tc qdisc delete dev eth1 root");
    let Some(run) = run else { return };
    let rows = run.says(&["WARNING: rank", "rxe1:1) to rank", "retries"]).rows();
    assert!(rows.len() == 4 && rows.iter().all(|row| row["verified"] == true), "{rows:#?}");
    let retries = |row: &&Value| row["counters"]["out_of_seq_request"].is_number();
    let retrying: Vec<_> = rows.iter().filter(retries).map(|row| &row["src"]["device"]).collect();
    assert!(!retrying.is_empty() && retrying.iter().all(|&device| device == "rxe1:1"), "{rows:#?}");
}

#[test]
#[ignore = "needs two guests: run ci/heavy bench"]
fn sound_wires_pass_alone_and_as_rails() {
    let alone = between_guests(7001, "--each-device --size 64K");
    let striped = between_guests(7002, "write --rails all --size 2M --verify all");
    let Some((alone, striped)) = alone.zip(striped) else { return };
    let rows = alone.exits(0).says(&["rxe1:1 at", "Gb/s on guest0, guest1"]).never_says("counts errors").rows();
    assert!(rows.len() == 4 && rows.iter().all(|row| row["src"]["device"] == row["dst"]["device"]), "{rows:#?}");
    let rails = striped.exits(0).rows()[0]["rails"].as_array().unwrap().clone();
    assert!(rails.len() == 2 && rails.iter().all(|rail| number(rail, "bytes") > 0.0), "{rails:?}");
}
