//! `farwrite run`: N ranks on this machine, and no process left behind.
//!
//! It takes two processes, because one that is killed cannot tidy up. The front, which the user started, passes
//! signals to the supervisor, which starts and watches the ranks. Both adopt orphans, so whichever outlives the other
//! can find every descendant and end it.

mod losses;
mod processes;
mod supervisor;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};
use std::time::Duration;

use farwrite::Transport;
use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// These go to every process of the job, and start the time of grace.
const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// These go to the ranks only, since a child that does not expect them would die.
const USER: [Signal; 2] = [Signal::USR1, Signal::USR2];
/// Tells the supervisor that the terminal has already sent the ranks an ending signal.
const FROM_TERMINAL: Signal = Signal::ALARM;
/// The exit status when the job could not be started.
const CANNOT_RUN: u8 = 2;

#[derive(clap::Args)]
#[command(
    after_help = "Rank 0 gets standard input. When a rank fails the others are ended, unless --keep-going is given. \
                  The exit status is that of the first rank to fail, or 128 plus the signal that killed it."
)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    ranks: u32,
    /// auto, verbs, shm or tcp [default: FARWRITE_TRANSPORT, else auto]
    #[arg(long, value_name = "T")]
    transport: Option<Transport>,
    /// How long ranks have to end after a signal or a failure, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    grace: Duration,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Keep going while rank 0 runs, and take its exit status as the verdict
    #[arg(long, hide = true)]
    rank_0_judges: bool,
    /// Be the supervisor of the front with this process id
    #[arg(long, hide = true)]
    front: Option<i32>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let value = text.trim().parse().ok().filter(|value| (0.0..=86_400.0).contains(value));
    value.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0 to 86400")
}

/// Runs `body` within `limit` if there is one, and otherwise under the usual time-out.
pub(crate) fn within_any<R>(limit: Option<Duration>, body: impl FnOnce() -> R) -> R {
    match limit {
        Some(limit) => farwrite::within(limit, body),
        None => body(),
    }
}

pub fn main(args: Args) -> ExitCode {
    // A shell may have given us children of its own, as with `> >(tee log)`.
    let inherited = processes::descendants(&[]);
    // gVisor has no subreaper. There a process whose parent has ended is out of our reach.
    let _ = set_child_subreaper(Some(getpid()));
    let outcome = match args.front {
        Some(front) => supervisor::main(&args, front),
        None => front(),
    };
    processes::kill_descendants(&inherited);
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(format_args!("{error}"));
        CANNOT_RUN
    }))
}

fn front() -> io::Result<u8> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(watched_signals())?;
    // Under another name, so that killing every `farwrite` leaves the supervisor to end the ranks.
    let mut supervisor = Command::new("/proc/self/exe")
        .arg0(supervisor::NAME.to_string_lossy().as_ref())
        .args(["run", "--front", &std::process::id().to_string()])
        .args(std::env::args_os().skip(2))
        .spawn()
        .map_err(|cause| io::Error::other(format!("cannot start the supervisor: {cause}")))?;
    loop {
        if let Some(status) = supervisor.try_wait()? {
            if let Some(signal) = status.signal() {
                say(format_args!("the supervisor was killed by {}; ending the ranks", signal_name(signal)));
            }
            return Ok(exit_code(status));
        }
        for info in signals.wait() {
            let signal = match Signal::from_named_raw(info.si_signo) {
                None | Some(Signal::CHILD) => continue,
                Some(Signal::INT | Signal::QUIT) if info.si_code == libc::SI_KERNEL => FROM_TERMINAL,
                Some(signal) => signal,
            };
            kill_process(Pid::from_child(&supervisor), signal)?;
        }
    }
}

/// The signals to catch. One that we were started ignoring, as under `nohup`, stays ignored for the ranks too.
fn watched_signals() -> impl Iterator<Item = i32> {
    unless_ignored(ENDING.into_iter().chain(USER)).chain([libc::SIGCHLD])
}

pub(crate) fn unless_ignored(signals: impl IntoIterator<Item = Signal>) -> impl Iterator<Item = i32> {
    let ignored = processes::ignored_signals();
    signals.into_iter().map(Signal::as_raw).filter(move |signal| ignored >> (signal - 1) & 1 == 0)
}

/// A status as a shell reports it.
fn exit_code(status: std::process::ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(1, |code| code as u8)
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// Prints a line in one write, so that ranks cannot cut into it, and carries on if nobody is reading.
fn say(message: std::fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("farwrite run: {message}\n").as_bytes());
}
