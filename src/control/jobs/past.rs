//! Jobs that ended here before they were in contact with every rank.
//!
//! Such a rank has made the job too, and may still be in it. So when the two nodes first talk, the job uses up its
//! generation as if it were still here. Telling every rank at once would take a connection for each pair.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::JobState;
use crate::control::PeerState;

/// For how many lists of addresses jobs are remembered. The one that was used longest ago goes first.
const MAX_LISTS: usize = 64;
/// The factor by which another host's clock may be slower than ours.
const DRIFT: f64 = 1.001;

struct Ended {
    serial: u64,
    /// A node that started later is a replacement at the same address, and was never in the job.
    all_present_at: Instant,
    /// The ranks with which it has its generation.
    numbered: BTreeSet<usize>,
}

impl Ended {
    fn had(&self, peer: &PeerState) -> bool {
        Duration::from(peer.session.identity.age).as_secs_f64() * DRIFT >= self.all_present_at.elapsed().as_secs_f64()
    }
}

/// The jobs of one list of addresses, with the first of them to tell its members.
#[derive(Default)]
pub(super) struct Past(VecDeque<(Arc<JobState>, Vec<Ended>)>);

impl Past {
    pub fn add(&mut self, job: Arc<JobState>, contacts: impl Iterator<Item = usize>) {
        let numbered: BTreeSet<_> = contacts.chain([job.rank]).collect();
        if numbered.len() == job.addresses.len() {
            return;
        }
        let all_present_at = job.established_at().unwrap_or_else(Instant::now);
        let ended = Ended { serial: job.serial, all_present_at, numbered };
        let known = self.0.iter().position(|(first, _)| first.rank == job.rank && first.addresses == job.addresses);
        let (first, mut jobs) = known.and_then(|place| self.0.remove(place)).unwrap_or((job, Vec::new()));
        jobs.push(ended);
        self.0.drain(..self.0.len().saturating_sub(MAX_LISTS - 1));
        self.0.push_back((first, jobs));
    }

    /// The serial numbers of the jobs that are `meant`, and that are owed a generation with `peer` as `rank`.
    pub fn take(&mut self, peer: &PeerState, rank: usize, meant: impl Fn(&JobState) -> bool) -> Vec<u64> {
        let mut serials = Vec::new();
        for (first, jobs) in self.0.iter_mut().filter(|(first, _)| meant(first)) {
            jobs.retain_mut(|job| {
                if job.numbered.insert(rank) && job.had(peer) {
                    serials.push(job.serial);
                }
                job.numbered.len() < first.addresses.len()
            });
        }
        self.0.retain(|(_, jobs)| !jobs.is_empty());
        serials
    }
}
