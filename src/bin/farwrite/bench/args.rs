//! The command line, and the plan that it comes to.

use std::path::PathBuf;
use std::time::Duration;

use farwrite::{Error, Result, Transport};

use super::plan::{Memory, Op, Pattern, Plan, Verify};
use super::units::{latency, percent, rate, sizes};
use crate::run::seconds;

const USUAL_OPS: [Op; 6] = [Op::Write, Op::WriteNotify, Op::Read, Op::Atomic, Op::Channel, Op::Allreduce];
const USUAL_SIZES: [usize; 4] = [8, 4 << 10, 64 << 10, 1 << 20];
const USUAL_DURATION: Duration = Duration::from_millis(500);
const SOAK_DURATION: Duration = Duration::from_secs(60);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
#[command(after_help = "\
With no launcher it starts its own ranks. Unless a pattern is chosen, rank 0 measures towards the last rank. \
Collectives use all ranks.

Latency is half a ping-pong for write, write-notify and channel, and the whole operation for the rest. Throughput is a \
stream, timed until its last byte has arrived. A GB is 10^9 bytes.

Exit status: 0 if it passed. 1 after wrong data, a failed pair, an outage, a missing rank, a fall back from verbs or a \
missed limit. 2 if it could not run. 128 plus the signal if it was interrupted.")]
pub struct Args {
    /// What to measure [default: write, write-notify, read, atomic, channel and allreduce; with a pattern or
    /// --interval, write]
    #[arg(value_name = "OP", value_delimiter = ',', ignore_case = true)]
    ops: Vec<Op>,

    /// Sizes in bytes, where K, M and G are powers of 1024. 8..1M sweeps by doubling, and 8..1M:4 by fours
    /// [default: 8,4K,64K,1M; with a pattern or --interval, 1M]
    #[arg(long, value_name = "LIST", value_parser = sizes, help_heading = "Traffic")]
    size: Option<::std::vec::Vec<usize>>,
    /// auto, verbs, shm or tcp [default: FARWRITE_TRANSPORT, else auto]
    #[arg(long, value_name = "T", help_heading = "Traffic")]
    pub transport: Option<Transport>,
    /// The RDMA devices to use, as in mlx5_0:1 [default: FARWRITE_DEVICE]
    #[arg(long, value_name = "D", help_heading = "Traffic")]
    pub device: Option<String>,
    /// The rails to each peer: auto, all or a number [default: FARWRITE_RAILS]
    #[arg(long, value_name = "R", help_heading = "Traffic")]
    pub rails: Option<farwrite::Rails>,
    /// The memory at both ends. A GPU's has no atomics
    #[arg(long, value_name = "M", default_value = "pool", ignore_case = true, help_heading = "Traffic")]
    pub memory: Memory,
    /// Queues or channels that a stream takes in turn
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Traffic")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    queues: u16,
    /// Writes or reads that a stream posts behind one doorbell. Above 1, also the blocks in a list
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Traffic")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    batch: u16,
    /// Seconds for each row, half for latency and half for throughput [default: 0.5; with --interval, 60]
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Traffic")]
    duration: Option<Duration>,
    /// Seconds of untimed traffic before each half [default: a tenth of --duration; with --interval, of that]
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Traffic")]
    warmup: Option<Duration>,
    /// Soak: stream for all of --duration, and print a row for every S seconds of it
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Traffic")]
    interval: Option<Duration>,

    /// How many ranks to start [default: 2]
    #[arg(short = 'n', long, value_name = "RANKS", help_heading = "Ranks")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=4096))]
    pub ranks: Option<u32>,
    /// Measure every pair in both directions, and name the worst hosts and links
    #[arg(long, help_heading = "Ranks")]
    all_pairs: bool,
    /// Who sends to whom, among all ranks [default with --all-pairs or --each-device: pairs]
    #[arg(long, value_name = "P", ignore_case = true, help_heading = "Ranks")]
    pattern: Option<Pattern>,
    /// Run the pattern on each NIC alone, with one rank of each host
    #[arg(long, conflicts_with = "rails", help_heading = "Ranks")]
    each_device: bool,
    /// Go on without the ranks that have not come after S seconds, and name them
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Ranks")]
    pub join_timeout: Option<Duration>,
    /// Wait on host:port for one --connect, and measure what it asks for
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["connect", "ranks"], help_heading = "Ranks")]
    pub listen: Option<String>,
    /// Measure towards the host that is listening there
    #[arg(long, value_name = "ADDRESS", conflicts_with = "ranks", help_heading = "Ranks")]
    pub connect: Option<String>,
    /// The CPU of each rank on a host, as in 0,2, or none [default: one each, if there are enough and no GPU is used]
    #[arg(long, value_name = "CPUS", value_parser = cpus, help_heading = "Ranks")]
    pub pin: Option<::std::vec::Vec<usize>>,

    /// Which of the bytes to check
    #[arg(long, value_name = "V", default_value = "sampled", ignore_case = true, help_heading = "Verdict")]
    verify: Verify,
    /// Fail if an operation's rate at its largest size is under this. In a soak it is the average
    #[arg(long, value_name = "X", value_parser = rate, help_heading = "Verdict")]
    pub min_gb_per_s: Option<f64>,
    /// Fail if that rate is under P percent of the median link's, or of the baseline's
    #[arg(long, value_name = "P", value_parser = percent, help_heading = "Verdict")]
    pub min_percent: Option<f64>,
    /// Fail if an operation's 99th percentile at its smallest size is over this, as in 50us or 2ms
    #[arg(long, value_name = "TIME", value_parser = latency, help_heading = "Verdict")]
    pub max_p99: Option<Duration>,
    /// The shortest stall that fails a run. Tests lengthen it, so as not to depend on their machine's load
    #[arg(long, value_name = "S", value_parser = seconds, hide = true)]
    pub outage: Option<Duration>,
    /// Name what has got worse since the run that printed this with --json
    #[arg(long, value_name = "OLD.jsonl", help_heading = "Verdict")]
    pub baseline: Option<PathBuf>,

    /// Print one JSON object a line
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Write a self-contained page with the verdict, a heat map and plots
    #[arg(long, value_name = "FILE.html", help_heading = "Output")]
    pub report: Option<PathBuf>,
}

impl Args {
    pub fn plan(&self, transport: Option<Transport>) -> Result<Plan> {
        let refuse = |reason: &str| Err(Error::InvalidArgument(reason.into()));
        if self.memory == Memory::Cuda && self.ops.contains(&Op::Atomic) {
            return refuse("GPU memory has no atomics, so --memory cuda cannot measure them");
        }
        if self.each_device && transport == Some(Transport::Shm) {
            return refuse("shm uses no NIC, so --each-device needs verbs or TCP");
        }
        let only_collectives = !self.ops.is_empty() && self.ops.iter().all(|op| op.is_collective());
        if only_collectives && (self.pattern.is_some() || self.each_device) {
            return refuse(
                "a collective uses all ranks and their rails, so --pattern and --each-device need another operation",
            );
        }
        let duration = self.duration.unwrap_or(if self.interval.is_some() { SOAK_DURATION } else { USUAL_DURATION });
        if self.interval.is_some_and(|interval| interval < SHORTEST_INTERVAL || interval > duration) {
            return refuse(&format!("--interval must be from 0.01 s to the --duration, which is {duration:?}"));
        }

        let pattern = self.pattern.or((self.all_pairs || self.each_device).then_some(Pattern::Pairs));
        let (mut ops, sizes) = match pattern.is_some() || self.interval.is_some() {
            true => (vec![Op::Write], vec![1 << 20]),
            false => (USUAL_OPS.to_vec(), USUAL_SIZES.to_vec()),
        };
        ops.retain(|&op| (op, self.memory) != (Op::Atomic, Memory::Cuda));
        Ok(Plan {
            ops: if self.ops.is_empty() { ops } else { self.ops.clone() },
            sizes: self.size.clone().unwrap_or(sizes),
            memory: self.memory,
            verify: self.verify,
            queues: self.queues.into(),
            batch: self.batch.into(),
            duration,
            warmup: self.warmup.unwrap_or(self.interval.unwrap_or(duration) / 10),
            interval: self.interval,
            pattern,
            all_pairs: self.all_pairs,
            each_device: self.each_device,
        })
    }
}

fn cpus(text: &str) -> Result<Vec<usize>, &'static str> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let cpu = |cpu: &str| cpu.trim().parse().ok().filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU);
    text.split(',').map(cpu).collect::<Option<_>>().ok_or("expected CPU numbers, such as 0,2, or none")
}
