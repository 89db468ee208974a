//! `farwrite bench`: finds its ranks, has them measure, and judges the result.
//!
//! Every rank has a worker (`work`), which runs the `traffic` that it is told to. Rank 0 also leads (`lead`): it says
//! who measures what, makes the rows, and hands them to the `output`, which ends with the `verdict`.

mod args;
mod baseline;
mod counters;
mod lead;
mod messages;
mod output;
mod plan;
mod post;
mod results;
mod row;
mod traffic;
mod units;
mod verdict;
mod work;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

pub use args::Args;
use farwrite::__private::Attendance;
use farwrite::{Config, Error, Launcher, Node, Rails, Result, Transport, within};
use output::Output;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use work::Seat;

use crate::run::{unless_ignored, within_any};

const CANNOT_RUN: u8 = 2;
/// An operator wants a dead link named soon. A trainer's default is more patient.
const LIVENESS: Duration = Duration::from_secs(10);
/// A driver that takes longer is stuck, unless `FARWRITE_TIMEOUT` says otherwise. Starting CUDA can take a while.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long a rank that has finished may take to leave in good order.
const FAREWELL: Duration = Duration::from_secs(2);

pub fn main(args: Args) -> ExitCode {
    ExitCode::from(run(&args).unwrap_or_else(|error| {
        eprintln!("farwrite bench: {}", crate::host::plain(&error.to_string()));
        CANNOT_RUN
    }))
}

fn run(args: &Args) -> Result<u8> {
    let mut config = Config::default();
    (config.transport, config.device, config.rails) = (args.transport, args.device.clone(), args.rails);
    let mut config = config.with_env()?;
    config.liveness.get_or_insert(LIVENESS);
    work::check_cpus(args.pin.as_deref().unwrap_or_default())?;
    // A rank may connect to every NIC of every other.
    let descriptors = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
    match (&args.listen, &args.connect, Launcher::detect(&config)?) {
        (Some(address), ..) => serve(args, address, &config),
        (_, Some(address), _) => call(args, address, &config),
        (.., Some(launcher)) if launcher.size() > 1 => join(args, &launcher, &config),
        _ => start_ranks(args, &config),
    }
}

/// Becomes `farwrite run` with this command line as its ranks.
fn start_ranks(args: &Args, config: &Config) -> Result<u8> {
    // What would stop every rank is better said once.
    Output::check(args)?;
    traffic::prepare(&Node::listen_with("127.0.0.1:0", config)?, args.plan(config.transport)?.memory, 0)?;
    let failed = |cause| Error::System(format!("cannot start the ranks: {cause}"));
    let program = std::env::current_exe().map_err(failed)?;
    let mut command = Command::new(&program);
    command
        .args(["run", "--rank-0-judges", "-n", &args.ranks.unwrap_or(2).to_string(), "--"])
        .arg(&program)
        .args(std::env::args_os().skip(1));
    Err(failed(command.exec()))
}

/// One of a launcher's ranks. They take their orders over TCP, so that a broken fabric cannot keep them from reporting
/// it.
fn join(args: &Args, launcher: &Launcher, config: &Config) -> Result<u8> {
    if let Some(ranks) = args.ranks.filter(|&ranks| ranks as usize != launcher.size()) {
        let (name, size) = (launcher.name(), launcher.size());
        return Err(Error::InvalidArgument(format!("-n {ranks}, but {name} started {size}")));
    }
    let plan = args.plan(config.transport)?;
    let output = (launcher.rank() == 0).then(|| Output::open(args)).transpose()?;
    let mut over_tcp = config.clone();
    (over_tcp.transport, over_tcp.rails) = (Some(Transport::Tcp), Some(Rails::Count(1)));
    let ranks = Attendance::take(launcher, &over_tcp, args.join_timeout)?;
    let seat = Seat {
        rank: ranks.rank,
        size: launcher.size(),
        local_rank: ranks.local_rank,
        node: ranks.another_node(config),
        is_on_loopback: ranks.is_on_loopback,
        cpus: args.pin.clone(),
        join_timeout: args.join_timeout,
        patience: config.timeout.unwrap_or(PATIENCE),
    };
    let status = match output {
        Some(output) => lead::run(&ranks.node, &ranks.addresses, ranks.absent(), plan, seat, output, false),
        None => work::run_for(&ranks.node, ranks.peer(0), seat, None),
    };
    within(FAREWELL, || ranks.node.close());
    status
}

/// The listening side of two hosts. It is rank 1, and measures what the other side asks for.
fn serve(args: &Args, address: &str, config: &Config) -> Result<u8> {
    let output = Output::open(args)?;
    let node = Node::listen_with(address, config)?;
    traffic::prepare(&node, args.memory, 0)?;
    eprintln!("Listening. On the other host, run: farwrite bench --connect {}", node.address());
    let peer = within_any(args.join_timeout, || node.accept())?;
    let seat = seat_of_two(args, 1, &node, node.address());
    work::run_for(&node, Ok(peer), seat, Some(output))
}

fn call(args: &Args, address: &str, config: &Config) -> Result<u8> {
    let (plan, output) = (args.plan(config.transport)?, Output::open(args)?);
    // Both sides use this one connection, so this one need not be reachable.
    let node = Node::listen_with("127.0.0.1:0", config)?;
    traffic::prepare(&node, plan.memory, 0)?;
    let peer = within_any(args.join_timeout, || node.connect(address))?;
    let addresses = [post::address_of(&node), format!("{}#{:x}", peer.address(), peer.id())].map(Some);
    let seat = seat_of_two(args, 0, &node, peer.address());
    lead::run(&node, &addresses, None, plan, seat, output, true)
}

fn seat_of_two(args: &Args, rank: usize, node: &Node, listener: &str) -> Seat {
    let is_on_loopback = listener.starts_with("127.") || listener.starts_with("[::1]");
    let (join_timeout, patience) = (args.join_timeout, node.config().timeout.unwrap_or(PATIENCE));
    let node = Ok((node.clone(), post::address_of(node)));
    Seat { rank, size: 2, local_rank: 0, node, is_on_loopback, cpus: args.pin.clone(), join_timeout, patience }
}

/// From its making on, a signal that would end the process only sets this.
struct Interruption(Arc<AtomicUsize>);

impl Interruption {
    fn watch() -> Result<Self> {
        let seen = Arc::new(AtomicUsize::new(0));
        for signal in unless_ignored([Signal::INT, Signal::TERM, Signal::HUP]) {
            signal_hook::flag::register_usize(signal, seen.clone(), signal as usize)
                .map_err(|cause| Error::System(format!("cannot catch signals: {cause}")))?;
        }
        Ok(Self(seen))
    }

    fn signal(&self) -> Option<i32> {
        Some(self.0.load(Relaxed) as i32).filter(|&signal| signal != 0)
    }
}
