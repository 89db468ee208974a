//! The process that starts the ranks, watches them, and ends the job.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal, setsid};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use socket2::{Domain, Socket, Type};

use super::losses::Losses;
use super::processes::{Reaped, reap, signal_descendants};
use super::{Args, FROM_TERMINAL, USER, exit_code, say, signal_name, watched_signals};

pub const NAME: &CStr = c"fw-supervisor";

/// How long after a failure the other ranks are left alone, to print their own errors. A rank that dies closes its
/// connections before its parent hears of it, so the true first failure may also be reaped in this time.
const SETTLE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Stage {
    Running,
    /// A rank failed at this time, and the others have not been told yet.
    Settling(Instant),
    /// The job has been told to end, and is killed at this time.
    Ending(Instant),
}

struct Supervisor {
    running: HashMap<Pid, u32>,
    /// Failures that have not been reported yet, in the order of reaping.
    failures: Vec<(u32, ExitStatus)>,
    /// The exit status, once a failure has been reported.
    code: Option<u8>,
    stage: Stage,
    grace: Duration,
    keeps_going: bool,
    rank_0_judges: bool,
    /// The exit status of a rank 0 that judges.
    verdict: Option<u8>,
    losses: Losses,
}

pub fn main(args: &Args, front: i32) -> io::Result<u8> {
    let _ = rustix::thread::set_name(NAME);
    let (read, write) = UnixStream::pair().map_err(failed("socketpair"))?;
    let mut signals =
        SignalDelivery::with_pipe(read, write, SignalOnly, watched_signals().chain([FROM_TERMINAL.as_raw()]))?;
    // Any signal that wakes the loop will do. Where a sandbox refuses this, the loop looks for itself.
    let polls = set_parent_process_death_signal(Some(Signal::CHILD)).is_err();

    let port = reserve_port().map_err(|cause| io::Error::other(format!("cannot get a port on 127.0.0.1: {cause}")))?;
    let mut command = rank_command(args, &port)?;
    let losses = Losses::new();
    command.env(Losses::VARIABLE, losses.path());
    let mut running = HashMap::new();
    for rank in 0..args.ranks {
        command.env("FARWRITE_RANK", rank.to_string()).env("FARWRITE_LOCAL_RANK", rank.to_string());
        match command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() }).spawn() {
            Ok(child) => running.insert(Pid::from_child(&child), rank),
            Err(cause) => {
                say(format_args!("cannot start {:?} as rank {rank}: {cause}", args.command[0]));
                return Ok(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
            }
        };
    }
    // The ranks stay in the front's group, where the terminal reaches them. We leave it, to outlive its killing,
    // and the session too, or a terminal with `stty tostop` would stop us at our first message.
    setsid().map_err(failed("setsid"))?;

    let mut job = Supervisor {
        running,
        failures: Vec::new(),
        code: None,
        stage: Stage::Running,
        grace: args.grace,
        keeps_going: args.keep_going || args.rank_0_judges,
        verdict: None,
        rank_0_judges: args.rank_0_judges,
        losses,
    };
    while Pid::as_raw(getppid()) == front {
        signals.pending().filter_map(Signal::from_named_raw).for_each(|signal| job.pass_on(signal));
        if let Some(code) = job.advance() {
            return Ok(code);
        }
        let patience = match job.stage {
            Stage::Running => polls.then_some(SETTLE),
            Stage::Settling(_) => Some(SETTLE / 10),
            Stage::Ending(end) => Some(end.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))),
        };
        signals.get_read().set_read_timeout(patience)?;
        // A byte, a time-out and an interruption all mean: look again.
        let _ = signals.get_read_mut().read(&mut [0]);
    }
    Ok(1)
}

fn failed<E: std::fmt::Display>(call: &str) -> impl FnOnce(E) -> io::Error {
    move |cause| io::Error::other(format!("cannot supervise the ranks: {call}: {cause}"))
}

/// Binds a port without listening. Rank 0 can still listen there, and nothing else is given it by chance.
fn reserve_port() -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    socket.set_reuse_address(true)?;
    Ok(socket)
}

fn rank_command(args: &Args, port: &Socket) -> io::Result<Command> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|cause| io::Error::other(format!("cannot make a secret: {cause}")))?;
    let port = port.local_addr()?.as_socket().map_or(0, |address| address.port());
    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .env("FARWRITE_SIZE", args.ranks.to_string())
        .env("FARWRITE_RENDEZVOUS", format!("127.0.0.1:{port}"))
        .env("FARWRITE_SECRET", secret.map(|byte| format!("{byte:02x}")).concat())
        .env_remove("FARWRITE_ADVERTISE")
        .envs(args.transport.map(|transport| ("FARWRITE_TRANSPORT", transport.name())));
    Ok(command)
}

impl Supervisor {
    fn pass_on(&mut self, signal: Signal) {
        if USER.contains(&signal) {
            for &rank in self.running.keys() {
                let _ = kill_process(rank, signal);
            }
        } else if signal != Signal::CHILD {
            self.end(Some(signal).filter(|&signal| signal != FROM_TERMINAL));
        }
    }

    /// Asks the job to end, with `signal` unless it has had one.
    fn end(&mut self, signal: Option<Signal>) {
        self.report();
        if let Some(signal) = signal {
            signal_descendants(signal, &[]);
        }
        if !matches!(self.stage, Stage::Ending(_)) {
            self.stage = Stage::Ending(Instant::now() + self.grace);
        }
    }

    fn go_on(&mut self) {
        self.report();
        say(format_args!("going on with {} of the ranks", self.running.len()));
        self.stage = Stage::Running;
    }

    /// Reaps and moves on through the stages. Returns the exit status once there is nothing more to wait for.
    fn advance(&mut self) -> Option<u8> {
        let children_left = loop {
            match reap() {
                Reaped::Ended(pid, status) => {
                    let rank = self.running.remove(&pid);
                    if self.rank_0_judges && rank == Some(0) {
                        (self.keeps_going, self.verdict) = (false, Some(exit_code(status)));
                    }
                    self.failures.extend(rank.filter(|_| !status.success()).map(|rank| (rank, status)));
                }
                Reaped::AllRunning => break true,
                Reaped::NoChildren => break false,
            }
        };
        let now = Instant::now();
        match self.stage {
            _ if !children_left => {}
            Stage::Ending(end) if now >= end => {
                self.report();
                if let Some(rank) = self.running.values().min() {
                    let (others, grace) = (self.running.len() - 1, self.grace);
                    let others = if others == 0 { String::new() } else { format!(" and {others} more") };
                    say(format_args!("killing rank {rank}{others}, still running after a grace of {grace:?}"));
                    self.code.get_or_insert(128 + libc::SIGKILL as u8);
                }
            }
            stage => {
                match stage {
                    Stage::Running | Stage::Settling(_) if self.running.is_empty() => self.end(Some(Signal::TERM)),
                    Stage::Running if !self.failures.is_empty() => self.stage = Stage::Settling(now),
                    Stage::Settling(since) if self.has_settled(now - since) && self.keeps_going => self.go_on(),
                    Stage::Settling(since) if self.has_settled(now - since) => self.end(Some(Signal::TERM)),
                    _ => {}
                }
                return None;
            }
        }
        self.report();
        Some(self.verdict.or(self.code).unwrap_or(0))
    }

    /// A rank that left the job before the failure may be its cause, and gets the time of grace to exit by itself.
    fn has_settled(&self, waited: Duration) -> bool {
        let suspect_runs = || {
            let (failed, running) = (self.failed(), self.running.values().collect::<HashSet<_>>());
            self.losses.read().iter().any(|(reporter, gone)| failed.contains(reporter) && running.contains(gone))
        };
        waited >= SETTLE && (waited >= self.grace || !suspect_runs())
    }

    fn failed(&self) -> HashSet<u32> {
        self.failures.iter().map(|&(rank, _)| rank).collect()
    }

    /// Says which rank failed first, unless that has been said. If the job keeps going, it tells of later ones too.
    fn report(&mut self) {
        let failed = self.failed();
        let later: HashSet<_> =
            self.losses.read().into_iter().filter(|(_, gone)| failed.contains(gone)).map(|(rank, _)| rank).collect();
        // Losing a peer makes a rank exit with an error, and seldom kills it. So a killed rank is the likelier cause.
        self.failures.sort_by_key(|(rank, status)| (later.contains(rank), status.signal().is_none()));
        let failures = std::mem::take(&mut self.failures);
        let others = match (self.code, failures.as_slice()) {
            (None, [(rank, status), others @ ..]) => {
                if !(self.rank_0_judges && *rank == 0 && status.code().is_some()) {
                    say(format_args!("rank {rank} failed first: it {}", how(*status)));
                }
                self.code = Some(exit_code(*status));
                others
            }
            (Some(_), others) if self.keeps_going && !matches!(self.stage, Stage::Ending(_)) => others,
            _ => return,
        };
        for (rank, status) in others.iter().take(4) {
            say(format_args!("rank {rank} then {}", how(*status)));
        }
        if others.len() > 4 {
            say(format_args!("and {} more failed", others.len() - 4));
        }
    }
}

fn how(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by {}", signal_name(signal)),
        None => format!("exited with status {}", exit_code(status)),
    }
}
