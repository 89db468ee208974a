//! One simulated NIC: its addresses, what it has counted, and the failures that it is told to have.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::super::route::{Gid, Port};
use super::{Dice, PREFIX, SimAddress, SimGid, SimProfile};
use crate::sys::lock;

/// Every NIC so far, by its number less one.
static ALL: Mutex<Vec<Weak<Hardware>>> = Mutex::new(Vec::new());

/// A simulated NIC. Clones are the same one.
#[derive(Clone)]
pub struct SimNic(pub(super) Arc<Hardware>);

pub(super) struct Hardware {
    number: usize,
    pub profile: SimProfile,
    port: Mutex<Port>,
    /// Its packets vanish, in both directions.
    pub is_silent: AtomicBool,
    state: Mutex<State>,
}

pub(super) struct State {
    pub counts: SimCounts,
    pub dice: Dice,
    /// The number of the set-up call that is to fail.
    doomed_call: Option<u64>,
}

/// What a NIC has seen.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimCounts {
    /// Contexts, registrations, queues and queue pairs that exist now.
    pub objects: usize,
    /// Registrations ever made.
    pub registrations: usize,
    /// Calls other than posts of work requests, polls, destroys and the arming of queues that are not new.
    pub setup_calls: u64,
    /// Calls that it made fail.
    pub failed_calls: u64,
    /// Calls that posted work requests.
    pub doorbells: u64,
    /// Work requests that asked for a completion.
    pub signals: u64,
    /// Parts of its writes that landed after a later write had.
    pub overtaken: u64,
    /// Times that it sent something to a queue pair that had never answered, and got no answer.
    pub unanswered: u64,
    /// The bytes of locked memory that its objects take now.
    pub locked: u64,
    /// The GID and the partition key, by index, of the last queue pair to be connected. With no GRH there is no GID.
    pub last_address: (Option<u8>, u16),
}

impl SimNic {
    /// A new NIC, with addresses that no other has.
    pub fn new(profile: SimProfile) -> Self {
        let mut all = lock(&ALL);
        let number = all.len() + 1;
        let port = Port {
            active: profile.active,
            state: if profile.active { "active" } else { "down" },
            ethernet: profile.ethernet,
            lid: if profile.ethernet { 0 } else { (number % 0xbfff + 1) as u16 },
            needs_grh: profile.needs_grh,
            mtu: profile.mtu,
            max_message: profile.max_message,
            locked_limit: profile.locked_limit,
            gids: gids(&profile, number, &profile.gids),
            pkeys: profile.pkeys.clone(),
        };
        let state = State { counts: SimCounts::default(), dice: Dice(profile.seed), doomed_call: None };
        let (port, state) = (Mutex::new(port), Mutex::new(state));
        let hardware = Arc::new(Hardware { number, profile, port, is_silent: AtomicBool::new(false), state });
        all.push(Arc::downgrade(&hardware));
        Self(hardware)
    }

    pub(super) fn find(name: &str) -> Option<Self> {
        let number: usize = name.strip_prefix(PREFIX)?.parse().ok()?;
        lock(&ALL).get(number.checked_sub(1)?)?.upgrade().map(Self)
    }

    /// What selects it in [`Config::device`](crate::Config::device), for as long as it lives.
    pub fn name(&self) -> String {
        format!("{PREFIX}{}", self.0.number)
    }

    /// What it has seen so far.
    pub fn counts(&self) -> SimCounts {
        self.0.state().counts
    }

    /// Makes one [set-up call](SimCounts::setup_calls) fail. The first that it ever gets is number 0.
    pub fn fail_setup_call(&self, number: u64) {
        self.0.state().doomed_call = Some(number);
    }
}

impl Hardware {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Counts a set-up call, and fails it if its time has come.
    pub fn setup_call(&self) -> io::Result<()> {
        let mut state = self.state();
        let is_doomed = state.doomed_call == Some(state.counts.setup_calls);
        state.counts.setup_calls += 1;
        state.fail(is_doomed, self.profile.fail_one_in)
    }

    pub fn data_call(&self) -> io::Result<()> {
        if self.profile.fail_one_in == 0 { Ok(()) } else { self.state().fail(false, self.profile.fail_one_in) }
    }

    pub fn port(&self) -> MutexGuard<'_, Port> {
        lock(&self.port)
    }

    /// Whether packets get in and out.
    pub fn carries(&self) -> bool {
        !self.is_silent.load(Relaxed) && self.port().active
    }

    pub fn gid(&self, index: u8) -> Option<Gid> {
        self.port().gids.iter().find(|gid| gid.index == index).copied()
    }

    pub fn set_gids(&self, table: &[SimGid]) {
        self.port().gids = gids(&self.profile, self.number, table);
    }

    /// The LID by which other subnets reach it, if it has one for that.
    pub fn floating_lid(&self) -> Option<u16> {
        self.profile.gids.iter().any(|gid| gid.address == SimAddress::Floating).then(|| floating_lid(self.number))
    }

    /// Fails if an object of `bytes` would pass the limit on locked memory.
    pub fn check_room(&self, bytes: u64) -> io::Result<()> {
        let fits = self.profile.locked_limit.is_none_or(|limit| self.state().counts.locked + bytes <= limit);
        if fits { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ENOMEM)) }
    }
}

fn floating_lid(number: usize) -> u16 {
    0xb000 | number as u16 & 0xfff
}

/// The table of NIC `number`.
fn gids(profile: &SimProfile, number: usize, table: &[SimGid]) -> Vec<Gid> {
    let (subnet, own) = (u128::from(profile.subnet), number as u128);
    let ipv4 = |first: u32| Ipv4Addr::from(first << 24 | (subnet << 16 | own) as u32).to_ipv6_mapped();
    let gid = |&SimGid { index, address, roce_v2 }: &SimGid| {
        let (ip, prefix): (Ipv6Addr, _) = match address {
            SimAddress::LinkLocal => ((0xfe80 << 112 | subnet << 64 | own).into(), Some(64)),
            SimAddress::V4 => (ipv4(10), Some(112)),
            SimAddress::V6 => ((0x2001_0db8 << 96 | subnet << 64 | own).into(), Some(64)),
            SimAddress::Foreign => (ipv4(11), None),
            SimAddress::Floating => {
                ((0xfec0 << 112 | u128::from(floating_lid(number)) << 80 | subnet << 64 | own).into(), Some(64))
            }
        };
        Gid { index, raw: ip.octets(), roce_v2, prefix }
    };
    table.iter().map(gid).collect()
}

impl State {
    fn fail(&mut self, surely: bool, one_in: usize) -> io::Result<()> {
        if !surely && !self.dice.one_in(one_in) {
            return Ok(());
        }
        self.counts.failed_calls += 1;
        Err(io::Error::from_raw_os_error(libc::EIO))
    }
}
