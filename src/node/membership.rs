//! A node's membership of a job, and the parts of that job: what jobs, groups and tables need of the core beyond its
//! public interface. [`crate::control::jobs`] says how it works.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use super::peer_handle::job_closed;
use super::peer_handle::{PeerHandle, Seat};
use super::{Life, Node, Peer};
use crate::control::jobs::{Ending, JobState};
use crate::control::message::PartId;
pub(crate) use crate::control::message::{Loss, Role};
use crate::control::{self, Callee, Core, PeerState};
use crate::error::{Error, Result};
use crate::sys::task::block_on;
use crate::sys::{Deadline, detached, lock, thread};

/// How long a job that ends may take to tell the ranks that may never have made it, and how many it tells at once.
const TELLING: Duration = Duration::from_secs(2);
const COURIERS: usize = 8;

/// The job lasts until it is left, or until this and every peer, queue and channel got through it are dropped.
#[derive(Clone)]
pub(crate) struct Membership {
    life: Arc<Life>,
}

impl Membership {
    /// A job `is_agreed` if every rank is known to make it.
    pub fn new(node: &Node, rank: usize, addresses: Arc<[String]>, is_agreed: bool) -> Self {
        let core = node.core().clone();
        let job = Arc::new(JobState::new(rank, addresses, node.id(), is_agreed));
        if core.context.check_running().is_ok() {
            core.jobs.add(&job, &core.peers());
        }
        Self { life: Arc::new(Life { core, job: Some((job, node.pool.life.clone())) }) }
    }

    #[inline]
    pub fn state(&self) -> &Arc<JobState> {
        &self.life.job.as_ref().expect("it is a job's life").0
    }

    /// Fails once the job has been left, or its node has stopped.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.life.core.context.check_running()?;
        if self.state().has_ended() { Err(job_closed()) } else { Ok(()) }
    }

    pub fn connect(&self, rank: usize) -> Result<Peer> {
        reach(&self.life.core, self.state(), rank).map(|state| self.peer(rank, state))
    }

    fn peer(&self, rank: usize, state: Arc<PeerState>) -> Peer {
        let job = self.state().clone();
        let seat = self.life.core.jobs.contact(&job, rank, &state).map(|scope| Seat { job, rank, scope });
        Peer { handle: PeerHandle { state, life: self.life.clone(), seat, role: Role::Plain } }
    }

    /// The ranks that have been in touch and are `wanted`, as peers.
    #[cfg(feature = "train")]
    pub fn contacts(&self, wanted: impl Fn(usize) -> bool) -> Vec<(usize, Peer)> {
        let contacts = self.state().contacts().into_iter().filter(|(rank, _)| wanted(*rank));
        contacts.map(|(rank, state)| (rank, self.peer(rank, state))).collect()
    }

    /// Survivors rebuild without the rank that an error names, so that must not be one that gave up because of a loss.
    #[cfg(feature = "train")]
    pub fn name_first_loss(&self, error: Error) -> Error {
        match error.rank().and_then(|rank| self.state().loss_behind(rank)) {
            Some(loss) => self.state().error(loss).map_reason(|reason| format!("{reason}; and then {error}")),
            None => error,
        }
    }

    /// Makes the next part of `family`. Its `members` are sorted, or `None` for every rank.
    pub fn part(&self, family: u64, members: Option<Box<[usize]>>) -> Part {
        let job = self.state().clone();
        let calls = Arc::<AtomicU64>::default();
        let is_whole = members.as_ref().is_none_or(|members| members.len() == job.addresses.len());
        Part { id: job.add_part(family, members, calls.clone()), job, core: self.life.core.clone(), calls, is_whole }
    }

    pub fn leave(&self) {
        end(&self.life.core, self.state(), Ending::Left);
    }
}

/// A job keeps to its first session with a rank. One that ended before they had anything to do with each other is no
/// loss to this job: the path may be back, or a replacement may have the address.
fn reach(core: &Arc<Core>, job: &JobState, rank: usize) -> Result<Arc<PeerState>> {
    core.context.check_running()?;
    let connected = match job.peer(rank) {
        Some(state) if !state.session.is_open() => return Ok(state),
        _ => block_on(control::connect(core, &job.addresses[rank], Callee::Known)),
    };
    match (connected, job.peer(rank)) {
        (Ok(_) | Err(Error::PeerLost { .. }), Some(state)) if !state.session.is_open() => Ok(state),
        (Ok(ended), None) if !ended.session.is_open() => {
            match block_on(control::connect(core, &job.addresses[rank], Callee::Present)) {
                // Its messages can still be read.
                Err(Error::PeerLost { .. }) => Ok(ended),
                anew => anew,
            }
        }
        (connected, _) => connected,
    }
}

/// Ends a job on a node that stays open.
pub(super) fn end(core: &Arc<Core>, job: &JobState, ending: Ending) {
    if core.context.check_running().is_err() || job.has_ended() {
        return;
    }
    // A rank's next job must not be taken for this one. So each that may have missed it is told, and has heard when
    // this returns.
    let may_be_missed = job.may_be_missed(ending);
    let deadline = detached(TELLING, || Deadline::after(TELLING));
    if may_be_missed {
        let strangers = (0..job.addresses.len()).filter(|&rank| rank != job.rank && !job.has_contact(rank));
        in_parallel(strangers.collect(), deadline, |rank| {
            reach(core, job, rank).map(|state| _ = core.jobs.contact(job, rank, &state))
        });
    }
    let unheard = core.jobs.end(job, ending);
    core.context.news().wake();
    if may_be_missed {
        in_parallel(unheard, deadline, |state| block_on(state.imports.look_up(&[])).map(drop));
    }
}

/// A rank that cannot be told in time has died or fallen silent, which the next job finds out when it needs that rank.
fn in_parallel<T: Send>(items: Vec<T>, deadline: Deadline, tell: impl Fn(T) -> Result<()> + Sync) {
    let couriers = items.len().min(COURIERS);
    let items = Mutex::new(items);
    let next = || lock(&items).pop().filter(|_| !deadline.remaining().is_zero());
    let deliver = || {
        while let Some(item) = next() {
            let _ = detached(deadline.remaining(), || tell(item));
        }
    };
    std::thread::scope(|scope| {
        // If a thread cannot be had, the others do its share.
        (1..couriers).for_each(|_| drop(thread::spawn_scoped(scope, "farwrite-leave", deliver)));
        deliver();
    });
}

/// One rank's share in some ranks that make calls together. Dropping it tells the others how far this rank came.
pub(crate) struct Part {
    core: Arc<Core>,
    job: Arc<JobState>,
    id: PartId,
    calls: Arc<AtomicU64>,
    is_whole: bool,
}

impl Part {
    /// A member as a peer whose channels belong to this part. From now on that member tells us when it leaves.
    pub fn peer(&self, peer: &Peer) -> Result<Peer> {
        let mut peer = peer.clone();
        let seat = peer.handle.seat.as_mut().ok_or_else(job_closed)?;
        seat.scope.part = Some(self.id);
        self.job.watch_part(self.id, seat.rank);
        Ok(peer)
    }

    /// How many calls have heard from every member.
    #[inline]
    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    #[inline]
    pub fn count_call(&self) {
        self.calls.store(self.calls() + 1, Relaxed);
        if self.is_whole {
            self.job.establish();
        }
    }

    /// The rank for which the next call can never hear from every member, if there is one.
    pub fn obstacle(&self) -> Option<Loss> {
        self.job.obstacle(self.id)
    }

    /// A member that has been known for a while to have gone, whichever call it got to.
    #[cfg(feature = "train")]
    pub fn absentee(&self) -> Option<Loss> {
        self.job.absentee(self.id)
    }

    /// Who is to blame for the going of `rank`, which gave `reason`: an earlier loss, or else that rank.
    pub fn blame(&self, rank: usize, reason: String) -> Loss {
        self.job.first_cause(self.id, rank).unwrap_or_else(|| self.job.loss(rank, reason))
    }

    /// Ends the part, and tells the members who is to blame.
    pub fn fail(&self, loss: Loss) {
        if self.core.context.reactor.epoch.is_current() {
            self.job.end_part(self.id, Some(loss));
        }
    }

    /// As [`fail`](Self::fail), with this rank to blame.
    pub fn give_up(&self, reason: String) {
        self.fail(Loss { rank: self.job.rank, peer_id: Some(self.core.context.identity.id), reason });
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if self.core.context.reactor.epoch.is_current() {
            self.job.end_part(self.id, None);
        }
    }
}
