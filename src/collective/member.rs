//! One rank's part in a group: it opens each call, runs its steps and remembers a failure.

use super::agree::{Message, Terms, Verdict};
use super::buffer::Input;
use super::call::{Call, Kind};
use super::direct::{self, Direct, Sharing, Use};
use super::inbox::Inbox;
use super::neighbours::{Neighbours, Roster, SMALL, Step};
use super::ring_algorithm::{RingAlgorithm, Workspace};
use crate::node::membership::{Part, job_closed};
use crate::sys::finally;
use crate::{Element, Error, Job, Result, Slice};

/// One rank's state in one group, which lasts from call to call.
///
/// It does not hold its [`Job`], which each call is given, because the job itself owns the member for the group of all
/// its ranks. Once a call has failed half-way, every later call fails.
pub(crate) struct Member {
    pub(super) roster: Roster,
    order: u16,
    pub(super) neighbours: Neighbours,
    /// From the first call that needs it. Like the channels, it is dropped after the others have been told.
    pub(super) inbox: Option<Inbox>,
    pub(super) message: Message,
    pub(super) workspace: Workspace,
    failure: Option<Error>,
}

pub(super) fn or(ours: &mut [u8], theirs: &[u8]) {
    ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs);
}

impl Member {
    pub(super) fn new(roster: Roster, order: u16, part: Part) -> Self {
        let (message, workspace) = Default::default();
        Self { roster, order, neighbours: Neighbours::new(part), inbox: None, message, workspace, failure: None }
    }

    /// Lets go of the channels, because the job is being left.
    pub(super) fn close(&mut self) {
        self.neighbours.close();
        self.inbox = None;
        self.failure = Some(job_closed());
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.roster.me
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.roster.size()
    }

    pub(super) fn open(&mut self, job: &Job) -> Result<()> {
        self.step(job, |member| member.neighbours.open(job, &member.roster))
    }

    pub fn barrier(&mut self, job: &Job) -> Result<()> {
        self.message.resize::<u8>(0);
        self.agree(job, Call::bare(Kind::Barrier), false, or).map(drop)
    }

    /// Takes part in a call only to make it fail on the other ranks too, and returns `error`.
    #[cold]
    pub fn refuse(&mut self, job: &Job, error: Error) -> Error {
        self.message.resize::<u8>(0);
        let _ = self.agree(job, Call::bare(Kind::Refused), false, or);
        error
    }

    /// For an input that the call's output overlaps.
    pub(super) fn copy_of<T: Element>(&mut self, job: &Job, input: Input<'_, T>) -> Result<Vec<T>> {
        input.to_vec().map_err(|error| self.refuse(job, error))
    }

    pub(super) fn check_root(&self, root: usize) -> Result<()> {
        if root < self.size() {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("there is no root {root} in a group of {}", self.size())))
    }

    /// Fails the group, because this member will not make a call that the others are waiting in.
    pub fn give_up(&mut self, job: &Job, error: Error) {
        if self.failure.is_none() {
            let _ = self.settle::<()>(job, Err(error.into()));
        }
    }

    /// For a buffer of `len` elements, which may be a `segment`.
    #[inline(always)]
    pub(super) fn sharing<'a, T: Element>(
        &mut self,
        job: &Job,
        segment: Option<Slice<'a, T>>,
        len: usize,
        used: Use,
    ) -> Result<Sharing<'a>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let Some(segment) = segment.filter(|_| bytes > SMALL && self.size() > 1) else {
            return Ok(Sharing { offer: None, output: None, bytes });
        };
        self.make_ready(job)?;
        let reader = &self.neighbours.with(self.roster.next()).peer;
        let offer = direct::worth_offering(job, segment, reader, used);
        Ok(Sharing { offer, output: segment.host_bytes().filter(|_| used == Use::Filled), bytes })
    }

    #[inline(always)]
    fn make_ready(&mut self, job: &Job) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if job.membership().state().has_ended() {
            self.close();
            return job.membership().check().and(Err(job_closed()));
        }
        if self.neighbours.piece == 0 { self.open(job) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn agree(
        &mut self,
        job: &Job,
        mut call: Call,
        has_offer: bool,
        merge: impl Fn(&mut [u8], &[u8]),
    ) -> Result<Terms> {
        self.make_ready(job)?;
        call.order = self.order;
        let verdict = self.step(job, |member| {
            member.message.exchange(job, &mut member.neighbours, &member.roster, call, has_offer, merge)
        })?;
        self.neighbours.count_exchange();
        match verdict {
            Verdict::Agreed(terms) => Ok(terms),
            Verdict::Disputed(dispute) => Err(dispute.error()),
        }
    }

    pub(super) fn run_ring_algorithm(
        &mut self,
        job: &Job,
        terms: Terms,
        sharing: Sharing<'_>,
        run: impl FnOnce(&mut RingAlgorithm<'_>) -> Step,
    ) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        self.step(job, |Self { neighbours, roster, workspace, .. }| {
            let direct = if terms.has_offers { Direct::settle(neighbours, roster, sharing)? } else { Direct::NONE };
            run(&mut RingAlgorithm::new(neighbours, roster, &direct, workspace, terms.piece))?;
            direct.finish(neighbours, roster)
        })?;
        if terms.has_offers { self.barrier(job) } else { Ok(()) }
    }

    /// Follows the ring algorithm where some member only sends. Without a barrier, that one would succeed although a
    /// rank was lost before the last piece reached it.
    pub(super) fn end_one_way(&mut self, job: &Job, terms: Terms) -> Result<()> {
        if terms.has_offers { Ok(()) } else { self.barrier(job) }
    }

    /// Runs a part of a call that waits for other members, and [settles](Self::settle) it however it ends.
    #[inline]
    pub(super) fn step<R>(&mut self, job: &Job, body: impl FnOnce(&mut Self) -> Step<R>) -> Result<R> {
        finally(self, body, |member, outcome| member.settle(job, outcome))
    }

    /// An error in the middle of a call leaves the ranks out of step, so it fails the group for good.
    #[inline]
    pub(super) fn settle<R>(&mut self, job: &Job, outcome: Step<R>) -> Result<R> {
        outcome.map_err(|broken| {
            let error = self.neighbours.fail(job, &self.roster, *broken);
            self.inbox = None;
            self.failure = Some(match &error {
                Error::Timeout { .. } | Error::Interrupted => {
                    Error::Closed(format!("the group failed in an earlier call, so make a new one: {error}"))
                }
                other => other.clone(),
            });
            error
        })
    }
}
