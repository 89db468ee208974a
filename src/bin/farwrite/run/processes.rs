//! Finding, signalling and reaping this process's descendants.

use std::collections::HashMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

/// What one look at the children found.
pub enum Reaped {
    Ended(Pid, ExitStatus),
    AllRunning,
    NoChildren,
}

pub fn reap() -> Reaped {
    match wait(WaitOptions::NOHANG) {
        Ok(Some((pid, status))) => Reaped::Ended(pid, ExitStatus::from_raw(status.as_raw())),
        Err(Errno::CHILD) => Reaped::NoChildren,
        _ => Reaped::AllRunning,
    }
}

/// Every descendant, parents first, whatever session or group it has moved to. `spared` and theirs are left out.
pub fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Some(parent) = status_field(&pid.to_string(), "PPid:").as_deref().and_then(parse_pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut parents, mut found) = (vec![getpid()], Vec::new());
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).into_iter().flatten().filter(|child| !spared.contains(child)) {
            found.push(child);
            parents.push(child);
        }
    }
    found
}

/// Says whether there were any.
pub fn signal_descendants(signal: Signal, spared: &[Pid]) -> bool {
    let found = descendants(spared);
    for &process in &found {
        // It may have ended since.
        let _ = kill_process(process, signal);
    }
    !found.is_empty()
}

/// Kills until no child is left but `spared`. The caller adopts orphans, so then no descendant is left either.
pub fn kill_descendants(spared: &[Pid]) {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match reap() {
            Reaped::NoChildren => return,
            Reaped::Ended(..) => {}
            Reaped::AllRunning if Instant::now() > deadline => {
                return super::say(format_args!("some processes cannot be killed: another user's, or stuck in I/O"));
            }
            Reaped::AllRunning if !signal_descendants(Signal::KILL, spared) && !spared.is_empty() => return,
            Reaped::AllRunning => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// A mask in which bit `n - 1` says that this process ignores signal `n`.
pub fn ignored_signals() -> u64 {
    status_field("self", "SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0)
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

fn status_field(process: &str, field: &str) -> Option<String> {
    // A process's name need not be UTF-8.
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}
