//! Many ranks on this machine.

use std::time::Instant;

use farwrite::{Job, Result};

use crate::ranks::{descriptors, lines, role, say, status_kib};

pub fn rank() -> Result<()> {
    let began = Instant::now();
    let job = Job::from_env()?;
    let joined = began.elapsed().as_millis();
    job.barrier()?;
    let passed = began.elapsed().as_millis();
    let pid = std::process::id();
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    let cpu =
        ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>() * 1000 / rustix::param::clock_ticks_per_second();
    let (peers, private, shared) = (job.node().peers().len(), status_kib(pid, "RssAnon"), status_kib(pid, "RssShmem"));
    say(format!("{joined} {passed} {peers} {} {private} {shared} {cpu}", descriptors(pid)));
    job.barrier()
}

#[test]
#[ignore = "starts 256 processes: run ci/heavy scale"]
fn each_of_256_ranks_stays_small_and_connects_only_to_the_peers_that_it_uses() {
    println!("\nThe most of any rank, and the processor time of all:");
    println!("transport ranks  join ms  +barrier ms  peers  descriptors  private KiB  (least)  shared KiB  cpu ms");
    for (transport, size) in [16, 32, 64, 128, 256].map(|size| ("shm", size)).into_iter().chain([("tcp", 256usize)]) {
        let count = size.to_string();
        let run = [env!("CARGO_BIN_EXE_farwrite"), "run", "-n", &count, "--transport", transport];
        // Rank 0 raises its soft limit, and needs two descriptors a rank at most.
        let limit = format!("--nofile=128:{}", 2 * size + 128);
        let said = lines(&mut role(&[&["prlimit", &limit], &run[..]].concat(), "scale"));
        assert_eq!(said.len(), size, "{said:?}");
        let column =
            |index| said.iter().map(move |line| line.split(' ').nth(index).unwrap().parse::<usize>().expect(line));
        let [joined, passed, peers, files, private, shared] =
            [0, 1, 2, 3, 4, 5].map(|index| column(index).max().unwrap());
        let (least, cpu) = (column(4).min().unwrap(), column(6).sum::<usize>());
        println!(
            "{transport:9} {size:5} {joined:8} {passed:12} {peers:6} {files:12} {private:12} {least:8} {shared:11} {cpu:7}"
        );
        // A barrier's partners lie 1, 2, 4... ranks away on both sides, and the two farthest are one.
        assert_eq!(peers, 2 * size.ilog2() as usize - 1);
        assert!(files < 32 + 8 * peers && private < 16 << 10);
        // The work fits 20 s on two cores. The clock would also count whatever else the machine is doing.
        assert!(cpu < 2 * 20_000);
    }
}
