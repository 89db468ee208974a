//! What rank 0 and the workers say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use farwrite::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use super::plan::{Case, Plan};
use super::row::{Counters, Rail, Row};
use super::traffic::{Timings, Wrong};

/// From rank 0. A number is that of a row.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Plan(Plan),
    /// The addresses of the ranks that the next collectives are among, and this rank's place there.
    Group(Vec<String>, usize),
    Measure(u64, Case, Role),
    /// Every row of the step has arrived.
    Proceed(u64),
    /// The row has failed at another rank.
    Cancel(u64),
    /// For a listener, which prints what its caller does.
    Row(Box<Row>),
    Remark(String),
    /// With the account, for a listener.
    End(Option<Box<Account>>),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    Pair {
        leads: bool,
        /// Which of its own NICs this rank is to use alone.
        nic: Option<usize>,
        /// The other's rank and address.
        other: (usize, String),
        /// How many rows the busier of the two ranks has at once.
        crowd: usize,
    },
    Collective,
}

/// To rank 0.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// Asks for the plan.
    Here,
    Hello(Result<Member, String>),
    Path(u64, Path),
    /// A row that competes is ready to stream, or has been timed.
    Arrived(u64),
    Wrong(u64, Wrong),
    /// An interval of a soak has passed. It has no sample if it is merged with the next.
    Interval(u64, Option<Box<Sample>>),
    Done(u64, Outcome),
    /// This rank has had that signal.
    Interrupted(i32),
    /// This rank can take no further part, for that reason.
    Stuck(String),
}

impl Report {
    /// The number of the row that it is about.
    pub fn row(&self) -> Option<u64> {
        match self {
            Self::Path(id, _) | Self::Arrived(id) | Self::Wrong(id, _) | Self::Interval(id, _) | Self::Done(id, _) => {
                Some(*id)
            }
            Self::Here | Self::Hello(_) | Self::Interrupted(_) | Self::Stuck(_) => None,
        }
    }
}

/// A rank that takes part.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub host: String,
    pub address: String,
    /// Those that its settings admit: its RDMA ports if it uses verbs, and otherwise its interfaces.
    pub nics: Vec<Nic>,
    /// With its name, this tells its host from others.
    pub ips: Vec<std::net::IpAddr>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub subnet: Option<String>,
    /// An interface's.
    pub ip: Option<String>,
    /// Why it cannot be used.
    pub fault: Option<String>,
    /// Another host has its address too, as with a bridge for containers. So it leads to no other host.
    pub is_private: bool,
    /// That of the node which uses it alone, under `--each-device`.
    pub address: Option<String>,
}

impl Nic {
    pub fn works(&self) -> bool {
        self.fault.is_none() && !self.is_private
    }
}

/// How one end of a row reaches the other.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Path {
    pub transport: String,
    pub fallback: Option<String>,
    pub device: Option<String>,
    pub interface: Option<String>,
    pub link_gbit_per_s: Option<f64>,
    /// If there are several.
    pub rails: Vec<Rail>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// Since the soak began.
    pub span: [Duration; 2],
    pub timings: Timings,
    pub counters: Option<Counters>,
    /// The row so far, in case it is interrupted.
    pub whole: Timings,
}

/// How a row ended at one of its ranks.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The leader's.
    pub timings: Option<Timings>,
    /// `None` if its ports have none that can be read.
    pub counters: Option<Counters>,
    pub connecting: Duration,
    pub wrong_messages: u64,
    pub failure: Option<Failure>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub text: String,
    pub cause: Cause,
}

/// Of a row's failures, the one that is first in this order explains the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    /// It happened at that rank, as when memory ran out.
    Local,
    /// The two ranks can do nothing more together.
    Link,
    /// Another rank gave up first.
    Other,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::PeerLost | ErrorKind::Timeout => Cause::Link,
            ErrorKind::Closed | ErrorKind::Interrupted => Cause::Other,
            _ if matches!(error, Error::Released { .. } | Error::UnknownName { .. }) => Cause::Other,
            _ => Cause::Local,
        };
        Self { text: error.to_string(), cause }
    }
}

/// What the verdict must know beside the rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Account {
    pub members: BTreeMap<usize, Member>,
    /// The ranks that never came, as text.
    pub absent: Option<String>,
    /// The ranks that came, and then could not take part or were lost, each with what happened.
    pub lost: BTreeMap<usize, String>,
    /// The links that took long to connect, as text.
    pub slow_connects: Vec<String>,
    /// For a listener: why its caller has failed the run.
    pub callers_failure: Option<String>,
    /// The signal that ended the run early.
    pub signal: Option<i32>,
    pub planned_rows: usize,
}

impl Account {
    pub fn mark_private_nics(&mut self) {
        let mut hosts = BTreeMap::<_, BTreeSet<_>>::new();
        for Member { host, ips, nics, .. } in self.members.values() {
            for ip in nics.iter().filter_map(|nic| nic.ip.clone()) {
                hosts.entry(ip).or_default().insert((host.clone(), ips.clone()));
            }
        }
        for nic in self.members.values_mut().flat_map(|member| &mut member.nics) {
            nic.is_private = nic.ip.as_ref().is_some_and(|ip| hosts[ip].len() > 1);
        }
    }
}
