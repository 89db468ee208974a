//! `farwrite master`: a dataset master in a process of its own.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use farwrite::train::dataset::{Master, MasterOptions, Storage};
use signal_hook::consts::{SIGINT, SIGTERM};

#[derive(clap::Args)]
#[command(
    after_help = "The first line of output is the master's address. Failed and dropped tasks are reported on standard \
                  error. It runs until SIGINT or SIGTERM. The exit status is 1 if it could not keep its state, and 2 \
                  if it could not start."
)]
pub struct Args {
    /// host:port to listen on; port 0 takes any free port
    #[arg(long, value_name = "ADDRESS")]
    listen: String,
    /// Keep the state in this directory, and go on from what is there
    #[arg(long, value_name = "DIR", conflicts_with = "etcd")]
    state: Option<PathBuf>,
    /// Keep the state in etcd, and stand by while another master leads: host:port[,host:port...][/prefix]
    #[arg(long, value_name = "ENDPOINTS")]
    etcd: Option<String>,
    /// The most chunks in a task
    #[arg(long, value_name = "N", default_value_t = MasterOptions::default().chunks_per_task)]
    chunks_per_task: usize,
    /// How long a trainer may hold a task
    #[arg(long, value_name = "SECONDS", default_value_t = MasterOptions::default().task_timeout.as_secs_f64())]
    task_timeout: f64,
    /// Drop a task from its pass when it fails more often than this
    #[arg(long, value_name = "N", default_value_t = MasterOptions::default().max_failures)]
    max_failures: u32,
    /// With etcd, how long after the leader falls silent a standby takes over
    #[arg(long, value_name = "SECONDS", default_value_t = MasterOptions::default().takeover.as_secs())]
    takeover: u64,
}

fn start(args: Args, stop: &Arc<AtomicBool>) -> Result<Master, Box<dyn std::error::Error>> {
    let mut options = MasterOptions::default();
    options.storage = args.state.map(Storage::Directory).or(args.etcd.map(Storage::Etcd)).unwrap_or_default();
    options.chunks_per_task = args.chunks_per_task;
    options.task_timeout = Duration::try_from_secs_f64(args.task_timeout)
        .map_err(|_| format!("--task-timeout {} is not a number of seconds", args.task_timeout))?;
    options.max_failures = args.max_failures;
    options.takeover = Duration::from_secs(args.takeover);
    let master = Master::start(&args.listen, options)?;
    // Until here a signal ends the process, as it should while etcd is out of reach.
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    writeln!(std::io::stdout(), "{}", master.address())?;
    Ok(master)
}

pub fn main(args: Args) -> ExitCode {
    let fail = |error: &dyn std::fmt::Display, status: u8| {
        eprintln!("farwrite master: {error}");
        ExitCode::from(status)
    };
    let stop = Arc::new(AtomicBool::new(false));
    let master = match start(args, &stop) {
        Ok(master) => master,
        Err(error) => return fail(&error, 2),
    };
    while !stop.load(Ordering::Relaxed) {
        if let Err(error) = master.check() {
            return fail(&error, 1);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    ExitCode::SUCCESS
}
