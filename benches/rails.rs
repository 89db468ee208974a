//! Rails between two hosts that have the links `eth0` and `eth1`: the rate of large writes, and the pause at a failure.
//!
//! `benches/rails` runs it as two ranks. Rank 0 writes, and shapes and fails its own links. Rank 1 checks the bytes.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farwrite::{Config, Job, Peer, Queue, Rails, RemoteSegment, Result, Segment};

/// Its address on each link.
const RANK_1: [&str; 2] = ["192.0.2.2", "198.51.100.2"];
const LARGE: usize = 64 << 20;
/// A write that goes in two slices, of which the pause is measured.
const SHORT: usize = 128 << 10;

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("benches/rails sets {name}"))
}

/// Gives an idle link a rate in Mb/s.
fn shape(link: usize, rate: usize) {
    let bucket = format!("tbf rate {rate}mbit burst {}k latency 500ms", (rate / 4).max(32));
    shell(&format!("tc qdisc delete dev eth{link} root 2>/dev/null || true; tc qdisc add dev eth{link} root {bucket}"));
}

/// Sends a link's frames to a hardware address that nobody has, or with `delete` ends that.
fn misdirect(link: usize, verb: &str) {
    shell(&format!("ip neighbour {verb} {} lladdr 02:00:00:00:00:01 dev eth{link}", RANK_1[link]));
}

fn median(mut values: Vec<f64>) -> (f64, f64, f64) {
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2], values[0], values[values.len() - 1])
}

/// One job, and the memory that rank 0 writes in it.
struct Bench {
    job: Job,
    peer: Peer,
    queue: Queue,
    own: Segment<u8>,
    target: RemoteSegment<u8>,
    noise: Vec<u8>,
    round: usize,
}

impl Bench {
    fn new(rails: usize, port: u16) -> Result<Self> {
        let mut config = Config::default();
        (config.rails, config.rendezvous) = (Some(Rails::Count(rails)), Some(format!("192.0.2.1:{port}")));
        let job = Job::from_env_with(&config)?;
        let (own, peer) = (job.pool().alloc("data", LARGE)?, job.peer(1 - job.rank())?);
        let period: Vec<_> = (0..4099usize).map(|at| (at * at / 7 + at) as u8 | 1).collect();
        let noise = period.repeat(LARGE / 4099 + 2);
        own.pin()?;
        Ok(Self { queue: peer.queue()?, target: peer.segment("data")?, job, peer, own, noise, round: 0 })
    }

    /// Runs `writes` at rank 0 on new bytes, and has rank 1 check the first `len` of them.
    fn checked(&mut self, len: usize, writes: impl FnOnce(&mut Self) -> Result<f64>) -> Result<f64> {
        self.round += 1;
        let range = self.round..self.round + len;
        let mut figure = 0.0;
        if self.job.rank() == 0 {
            self.own.copy_from(0, &self.noise[range.clone()])?;
            figure = writes(self)?;
        }
        self.job.barrier()?;
        if self.job.rank() == 1 {
            let mut arrived = vec![0; len];
            self.own.copy_to(0, &mut arrived)?;
            assert!(arrived == self.noise[range], "the wrong bytes have arrived");
        }
        self.job.barrier().map(|()| figure)
    }

    fn write(&mut self, len: usize) -> Result<Duration> {
        let began = Instant::now();
        self.queue.write(self.own.slice(..len), self.target.slice(..len))?;
        self.queue.flush().map(|()| began.elapsed())
    }

    /// In MB/s, when the second link has this rate.
    fn rate(&mut self, second_rate: usize) -> Result<f64> {
        self.checked(LARGE, |bench| {
            shape(1, second_rate);
            Ok(LARGE as f64 / bench.write(LARGE)?.as_secs_f64() / 1e6)
        })
    }

    /// The longest of the short writes around a failure, in milliseconds.
    fn pause(&mut self, fail: impl Fn() + Sync, mend: impl Fn()) -> Result<f64> {
        self.checked(SHORT, |bench| {
            let (has_failed, mut longest) = (AtomicBool::new(false), Duration::ZERO);
            let are_up = |peer: &Peer| peer.rails().map(|rails| rails.iter().all(|rail| rail.up));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    fail();
                    has_failed.store(true, Relaxed);
                });
                while !has_failed.load(Relaxed) || are_up(&bench.peer)? {
                    longest = longest.max(bench.write(SHORT)?);
                }
                (0..20).try_for_each(|_| bench.write(SHORT).map(|time| longest = longest.max(time)))
            })?;
            mend();
            while !are_up(&bench.peer)? {
                std::thread::sleep(Duration::from_millis(10));
            }
            // For the second control connection, which is dialled anew.
            std::thread::sleep(Duration::from_secs(2));
            Ok(longest.as_secs_f64() * 1e3)
        })
    }
}

fn main() -> Result<()> {
    let (rate, rounds): (usize, usize) =
        (setting("RXE_LINK_RATE").parse().unwrap(), setting("RXE_ROUNDS").parse().unwrap());
    // Only once, since soft-RoCE fails a queue pair that sends at that moment, and a lone rail would not survive that.
    if setting("FARWRITE_RANK") == "0" {
        shape(0, rate);
    }
    let (mut one, mut two) = (Bench::new(1, 7000)?, Bench::new(2, 7001)?);
    let mut rows: [Vec<f64>; 6] = Default::default();
    for _ in 0..rounds {
        let alone = one.rate(rate)?;
        rows[0].push(alone);
        rows[1].push(two.rate(rate)? / alone);
        // A link carries a share of its rate that does not depend on that rate, so the slow one's is not measured.
        rows[2].push(two.rate(rate / 4)? / (1.25 * alone));
    }
    two.rate(rate)?;
    for round in 0..2 * rounds {
        let link = round % 2;
        let set = |state| move || shell(&format!("ip link set eth{link} {state}"));
        rows[3].push(two.pause(set("down"), set("up"))?);
        rows[4].push(two.pause(|| misdirect(link, "replace"), || misdirect(link, "delete"))?);
        let undisturbed = |bench: &mut Bench| {
            let times = (0..50).map(|_| bench.write(SHORT)).collect::<Result<Vec<_>>>()?;
            Ok(times.into_iter().max().unwrap_or_default().as_secs_f64() * 1e3)
        };
        rows[5].push(two.checked(SHORT, undisturbed)?);
    }
    if two.job.rank() == 0 {
        println!("{} on links of {rate} Mb/s: the median, the least and the most", two.peer.transport());
        let names = [
            "64 MiB on one link, MB/s",
            "on two equal links, over one",
            "on links of 4 to 1, over their sum",
            "pause when a link goes down, ms",
            "pause when it falls silent, ms",
            "longest write with no failure, ms",
        ];
        for (name, (median, least, most)) in names.into_iter().zip(rows.map(median)) {
            println!("  {name:36}{median:10.2}{least:10.2}{most:10.2}");
        }
    }
    Ok(())
}
