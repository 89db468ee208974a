//! Stopping and killing rank 1.

use std::time::Duration;

use farwrite::{Config, Error};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::harness::{Outcome, Rank, failure};

/// Silence then loses no peer, so a test that passes has noticed a death by itself, however busy the machine.
pub fn patient(config: &mut Config) {
    config.liveness = Some(Duration::from_secs(3600));
}

/// Signals rank 1, and returns once it has stopped or died.
pub fn signal(r: &mut Rank, signal: Signal) {
    let process = r.child.as_mut().expect("rank 0 has a child");
    let pid = Pid::from_child(&process.child);
    kill_process(pid, signal).unwrap();
    if signal == Signal::STOP {
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
    } else if signal == Signal::KILL {
        process.may_die = true;
        process.child.wait().unwrap();
    }
}

/// For rank 1, which rank 0 is about to kill. It also ends if rank 0 does.
pub fn await_death(r: &mut Rank) -> Outcome {
    r.sync();
    unreachable!("rank 0 should have killed this one")
}

#[track_caller]
pub fn assert_lost<T: std::fmt::Debug>(outcome: farwrite::Result<T>) {
    let error = failure(outcome, &["rank 1"]);
    assert!(matches!(error, Error::PeerLost { .. }), "{error:?}");
}
