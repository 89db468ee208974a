//! Limits, baselines, reports, signals, ranks that never come, and bad input.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{FARWRITE, Run, bench, every_link, links, listening, run};

#[test]
fn the_table_says_sampled_unless_every_byte_was_checked() {
    let table = run("read --size 8").exits(0).says(&["p99", "worst", "GB/s", "Gb/s"]).says(&["read", "8 B", "sampled"]);
    table.says(&["farwrite bench read --size 8", env!("CARGO_PKG_VERSION")]).never_says("verified");
    run("read --size 8 --verify all").exits(0).says(&["read", "8 B", "verified"]).never_says("sampled");
}

#[test]
fn six_ranks_with_no_pattern_are_told_what_was_not_covered() {
    run("write -n 6 --size 8").exits(0).says(&["Not covered"]).says(&["29 of the 30 links", "--all-pairs"]);
}

#[test]
fn the_least_rate_judges_the_largest_size_and_the_most_latency_the_smallest() {
    let slow = run("read --size 8,4K --min-gb-per-s 100000").exits(1).never_says("farwrite run");
    slow.says(&["FAILED:", "read of 4 KiB", "under 100000"]).never_says("read of 8 B").never_says("more row");
    let late = run("read --size 8,4K --max-p99 1ns").exits(1);
    late.says(&["FAILED:", "read of 8 B", "p99", "over 1.00 ns"]).never_says("read of 4 KiB").never_says("more row");
    run("read --size 8,4K --min-gb-per-s 1e-12 --max-p99 100s").exits(0).says(&["Verdict: PASSED"]);
}

#[test]
fn what_cannot_run_exits_with_2_and_names_the_cause() {
    for (arguments, cause) in [
        ("--size 8Q", "8Q"),
        ("wrte", "wrte"),
        ("-n 1", "--ranks"),
        ("--memory tape", "pool, own, cuda"),
        ("atomic --memory cuda", "no atomics"),
        ("--memory cuda", "CUDA"),
        ("--transport verbs --device nothing0", "verbs was asked for"),
        ("--report /nonexistent/report.html", "/nonexistent/report.html"),
        ("--baseline /nonexistent/old.jsonl", "/nonexistent/old.jsonl"),
        ("--baseline /dev/zero", "line 1"),
        ("--pin 1000", "CPU 1000"),
        ("--connect 127.0.0.1", "host:port"),
        ("--pattern ring", "incast"),
        ("allreduce --pattern incast", "another operation"),
        ("--min-percent 101", "101"),
        ("--max-p99 50", "50us"),
        ("--interval 1", "--duration"),
        ("--each-device --transport shm", "no NIC"),
        ("--listen 127.0.0.1:0 --join-timeout 0.1", "timed out"),
    ] {
        let refused = Run::from(bench(arguments).env("CUDA_VISIBLE_DEVICES", "").output().unwrap());
        assert_eq!(refused.exits(2).says(&[cause]).stdout, "", "{arguments}");
    }
}

#[test]
fn all_pairs_are_measured_both_ways_and_reported_on_one_page() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a report.html");
    let measured = Run::from(bench("--json --all-pairs -n 5 --size 4K").arg("--report").arg(&path).output().unwrap());
    assert_eq!(links(&measured.exits(0).rows()), every_link(5));
    let page = fs::read_to_string(path).unwrap();
    assert!(page.contains("<h1>PASSED") && page.contains("sampled") && !page.contains("verified"));
    assert!(page.contains("Worst links") && page.matches("<td style").count() == 20 && !page.contains("src="));
}

#[test]
fn two_hosts_need_no_launcher_and_the_caller_chooses_what_is_measured() {
    let (listener, address) = listening(&mut bench("--json --listen 127.0.0.1:0"));
    let rows = run(&format!("channel allgather --json --size 104 --transport tcp --connect {address}")).exits(0).rows();
    assert_eq!(Run::from(listener.wait_with_output().unwrap()).exits(0).rows(), rows);
    assert!(rows.len() == 2 && rows[0]["op"] == "channel" && rows[0]["bytes"] == 104 && rows[1]["verified"] == true);
}

#[test]
fn a_listener_fails_with_its_caller() {
    let (listener, address) = listening(&mut bench("--listen 127.0.0.1:0"));
    run(&format!("write --size 8 --min-gb-per-s 100000 --connect {address}")).exits(1);
    Run::from(listener.wait_with_output().unwrap()).exits(1).says(&["FAILED: the caller found", "under 100000"]);
}

#[test]
fn a_listener_fails_with_a_caller_that_cannot_write_its_page() {
    let (listener, address) = listening(&mut bench("--listen 127.0.0.1:0"));
    run(&format!("write --size 8 --min-gb-per-s 100000 --report /dev/full --connect {address}")).exits(2);
    Run::from(listener.wait_with_output().unwrap()).exits(1).says(&["FAILED: the caller", "cannot write /dev/full"]);
}

#[test]
fn a_baseline_names_what_has_got_worse_and_what_it_lacks() {
    let old = tempfile::NamedTempFile::new().unwrap();
    let mut rows = run("write read --json --size 4K").exits(0).rows();
    (rows[0]["gb_per_s"], rows[0]["p50_ns"]) = (1e-12.into(), 1e12.into());
    rows[1]["gb_per_s"] = 1e6.into();
    fs::write(&old, format!("{}\n{}\n", rows[0], rows[1])).unwrap();
    let again = |more| run(&format!("write read channel --size 4K --baseline {} {more}", old.path().display()));
    let warned = again("").exits(0).says(&["WARNING", "read of 4 KiB", "in the baseline"]);
    warned.says(&["the baseline lacks 1 row"]).never_says("write of 4 KiB");
    again("--min-percent 50").exits(1).says(&["FAILED:", "read of 4 KiB", "in the baseline"]);
}

#[test]
fn ranks_that_never_come_are_named_and_the_rest_are_measured() {
    let rank = r#"case $FARWRITE_RANK in 1 | 4) exit ;; esac
        exec "$0" bench write allreduce --json --all-pairs --size 8 --duration 0.01 --join-timeout 8 --outage 100"#;
    let output = Command::new(FARWRITE).args(["run", "-n", "5", "--", "sh", "-c", rank, FARWRITE]).output().unwrap();
    let mut rows = Run::from(output).exits(1).says(&["FAILED: ranks 1, 4 never came"]).rows();
    assert_eq!(rows.pop().unwrap()["ranks"], 3);
    assert_eq!(links(&rows), [[0, 2], [0, 3], [2, 0], [2, 3], [3, 0], [3, 2]]);
}

#[test]
fn a_rank_that_meets_the_others_and_never_reports_is_given_up_at_the_join_time_out() {
    let rank = r#"[ $FARWRITE_RANK != 1 ] || { "$0" doctor >/dev/null 2>&1; exit 0; }
        exec "$0" bench write --json --size 8 --duration 0.01 --join-timeout 8 --outage 100"#;
    let output = Command::new(FARWRITE).args(["run", "-n", "3", "--", "sh", "-c", rank, FARWRITE]).output().unwrap();
    let rows = Run::from(output).exits(1).says(&["FAILED: rank 1 came, and had not reported", "after 8s"]).rows();
    assert_eq!(links(&rows), [[0, 2]]);
}

/// Starts a run of hours with a report, and has `end` end it once a row has come. Gives the report too.
fn cut_short(arguments: &str, end: impl FnOnce(Pid)) -> (Run, String) {
    let report = tempfile::NamedTempFile::new().unwrap();
    fs::write(&report, "an earlier report").unwrap();
    let mut child = bench(arguments).arg("--report").arg(report.path()).process_group(0).spawn().unwrap();
    let (mut rows, mut stdout) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    rows.read_line(&mut stdout).unwrap();
    assert_eq!(fs::read_to_string(&report).unwrap(), "an earlier report");
    end(Pid::from_child(&child));
    rows.read_to_string(&mut stdout).unwrap();
    (Run { stdout, ..child.wait_with_output().unwrap().into() }, fs::read_to_string(&report).unwrap())
}

const SOAK: &str = "--json --size 4K --interval 0.05 --duration 200";

#[test]
fn ctrl_c_keeps_the_rows_and_puts_them_on_the_page() {
    let sizes: Vec<_> = (1..500).map(|size| size.to_string()).collect();
    for arguments in [SOAK, &format!("--json --all-pairs -n 3 --duration 0.1 --size {}", sizes.join(","))] {
        let (ended, page) = cut_short(arguments, |group| kill_process_group(group, Signal::INT).unwrap());
        let rows = ended.says(&["Verdict: INTERRUPTED by SIGINT"]).never_says("FAILED").rows();
        assert!(rows.iter().all(|row| row["verified"] == true) && rows.last().unwrap().get("interval_s").is_none());
        assert!(page.contains("<h1>INTERRUPTED") && page.contains("<td>write") && page.ends_with("</html>\n"));
    }
}

#[test]
fn a_run_that_is_killed_leaves_the_earlier_report_whole() {
    let (listener, address) = listening(&mut bench("--listen 127.0.0.1:0"));
    let (_, page) = cut_short(&format!("{SOAK} --connect {address}"), |pid| kill_process(pid, Signal::KILL).unwrap());
    assert_eq!(page, "an earlier report");
    Run::from(listener.wait_with_output().unwrap()).exits(2).says(&["lost rank 0"]);
}

/// The process among the descendants of `parent` that is that rank.
fn find_rank(parent: &str, rank: usize) -> Option<Pid> {
    let (environment, variable) = (fs::read(format!("/proc/{parent}/environ")).ok()?, format!("FARWRITE_RANK={rank}"));
    if environment.split(|&byte| byte == 0).any(|entry| entry == variable.as_bytes()) {
        return Pid::from_raw(parent.parse().unwrap());
    }
    let is_child = |name: &String| {
        fs::read_to_string(format!("/proc/{name}/status"))
            .is_ok_and(|text| text.contains(&format!("PPid:\t{parent}\n")))
    };
    let names = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names.filter(is_child).find_map(|child| find_rank(&child, rank))
}

#[test]
fn the_ranks_that_it_started_go_on_without_one_that_dies() {
    let kill =
        |front: Pid| kill_process(find_rank(&front.as_raw_nonzero().to_string(), 2).unwrap(), Signal::KILL).unwrap();
    let (ended, _) = cut_short("--json --pattern serial -n 3 --size 8 --interval 0.05 --duration 1", kill);
    let rows = ended.exits(1).says(&["FAILED: rank 2", "was lost"]).rows();
    let is_whole = |row: &&serde_json::Value| row["verified"] == true && row.get("interval_s").is_none();
    assert!(links(rows.iter().filter(is_whole)).contains(&[1, 0]), "{rows:#?}");
}

#[test]
fn a_rank_that_dies_fails_the_run_and_is_named() {
    let (mut listener, address) = listening(&mut bench("--json --listen 127.0.0.1:0"));
    let (ended, page) = cut_short(&format!("{SOAK} --connect {address}"), |_| listener.kill().unwrap());
    listener.wait().unwrap();
    ended.exits(1).says(&["FAILED: rank 1", "was lost"]);
    assert!(page.contains("<h1>FAILED"));
}
