//! Giving a measuring thread a CPU. The nodes' own threads were made before, and stay free.

use farwrite::{Error, Peer, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Seat;
use crate::host::host_name;

pub struct Pinner {
    cpus: Vec<usize>,
    is_forced: bool,
    rank: usize,
    local_rank: usize,
    size: usize,
}

fn allowed() -> Result<CpuSet> {
    sched_getaffinity(None).map_err(|cause| Error::System(format!("cannot list the CPUs: {cause}")))
}

/// Fails unless this process may use each of them. It may use more than its launcher has bound it to.
pub fn check_cpus(cpus: &[usize]) -> Result<()> {
    let allowed = allowed()?;
    let refused = cpus.iter().find(|&&cpu| sched_setaffinity(None, &only(cpu)).is_err());
    let _ = sched_setaffinity(None, &allowed);
    refused.map_or(Ok(()), |cpu| Err(Error::InvalidArgument(format!("--pin: this process may not use CPU {cpu}"))))
}

impl Pinner {
    pub fn new(seat: &Seat, wanted: Option<Vec<usize>>) -> Result<Self> {
        let (allowed, is_forced) = (allowed()?, wanted.is_some());
        let cpus = wanted.unwrap_or_else(|| (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect());
        Ok(Self { cpus, is_forced, rank: seat.rank, local_rank: seat.local_rank, size: seat.size })
    }

    pub fn pin(&self, peer: &Peer) {
        // Containers and namespaces of one machine each have a local rank 0, so the rank tells them apart.
        let (index, has_room) = match peer.host() == host_name() {
            true => (self.rank, self.size <= self.cpus.len()),
            false => (self.local_rank, self.local_rank < self.cpus.len()),
        };
        if let Some(index) = index.checked_rem(self.cpus.len()).filter(|_| has_room || self.is_forced) {
            // Each CPU was checked, and an unpinned run is still a run.
            let _ = sched_setaffinity(None, &only(self.cpus[index]));
        }
    }
}

fn only(cpu: usize) -> CpuSet {
    let mut set = CpuSet::new();
    set.set(cpu);
    set
}
