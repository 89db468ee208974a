//! One rank's part in a group: it checks the arguments, picks the algorithm and remembers a failure.

use super::agree::{Message, Terms, Verdict};
use super::buffer::{Input, Output};
use super::call::{Call, Kind};
use super::direct::{self, Direct, Sharing, Use};
use super::neighbours::{Neighbours, Roster, SMALL, Step, malformed};
use super::ring_algorithm::{self, RingAlgorithm, Workspace, share};
use super::{Reduce, Reducible};
use crate::memory::{Span, SpanMut, Values, ValuesMut, heap};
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
    neighbours: Neighbours,
    message: Message,
    workspace: Workspace,
    failure: Option<Error>,
}

fn or(ours: &mut [u8], theirs: &[u8]) {
    ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs);
}

impl Member {
    pub(super) fn new(roster: Roster, order: u16, part: Part) -> Self {
        let (message, workspace) = Default::default();
        Self { roster, order, neighbours: Neighbours::new(part), message, workspace, failure: None }
    }

    /// Lets go of the channels, because the job is being left.
    pub(super) fn close(&mut self) {
        self.neighbours.close();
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

    pub fn broadcast<T: Element>(&mut self, job: &Job, mut values: Output<'_, T>, root: usize) -> Result<()> {
        let (len, size) = (values.len(), self.size());
        if root == self.rank() {
            return self.broadcast_from_here(job, values.as_input());
        }
        let no_root = || Error::InvalidArgument(format!("there is no root {root} in a group of {size}"));
        if root < size { values.check() } else { Err(no_root()) }.map_err(|error| self.refuse(job, error))?;
        self.message.resize::<T>(0);
        let mut sharing = self.sharing(job, values.shared(), len, Use::Filled)?;
        sharing.offer = sharing.offer.filter(|_| self.roster.next() != root);
        let terms = self.agree(job, Call::new(Kind::Broadcast, T::DTYPE, len, root), sharing.has_offer(), or)?;
        if len > SMALL / size_of::<T>() {
            self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.receive_all(&mut values, root))?;
            self.end_broadcast(job, terms)
        } else if self.message.payload::<u8>().len() == len * size_of::<T>() {
            values.copy_from(0, self.message.payload())
        } else {
            self.settle(job, Err(malformed(root)))
        }
    }

    pub fn broadcast_from_here<T: Element>(&mut self, job: &Job, values: Input<'_, T>) -> Result<()> {
        let (len, is_small) = (values.len(), values.len() <= SMALL / size_of::<T>());
        let loaded = values.copy_to(0, self.message.resize(if is_small { len } else { 0 }));
        loaded.map_err(|error| self.refuse(job, error))?;
        let sharing = self.sharing(job, values.shared(), len, Use::Given)?;
        let terms = self.agree(job, Call::new(Kind::Broadcast, T::DTYPE, len, self.rank()), sharing.has_offer(), or)?;
        if is_small {
            return Ok(());
        }
        self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.send_all(values))?;
        self.end_broadcast(job, terms)
    }

    /// Without a barrier the root would succeed although a rank was lost before the last piece reached it.
    fn end_broadcast(&mut self, job: &Job, terms: Terms) -> Result<()> {
        if terms.has_offers { Ok(()) } else { self.barrier(job) }
    }

    /// Without an `input`, this member's part is in its place in `output` already.
    pub fn allgather<T: Element>(
        &mut self,
        job: &Job,
        input: Option<Input<'_, T>>,
        mut output: Output<'_, T>,
    ) -> Result<()> {
        if let Some(input) = input.filter(|input| input.overlaps(output.as_input())) {
            let is_in_place = input.start()
                == output.as_input().start().wrapping_add(input.len().wrapping_mul(self.rank() * size_of::<T>()));
            if is_in_place && input.len().checked_mul(self.size()) == Some(output.len()) {
                return self.allgather(job, None, output);
            }
            let copy = self.copy_of(job, input)?;
            return self.allgather(job, Some(Input::Plain(&copy)), output);
        }
        let (total, size) = (output.len(), self.size());
        let (len, is_small) = (input.map_or(total / size, Input::len), total <= SMALL / size_of::<T>());
        let mine = share(total, size, self.rank());
        let ready = output.check().and_then(|()| {
            if len.checked_mul(size) != Some(total) {
                return Err(Error::InvalidArgument(format!(
                    "allgather of {len} elements from each of {size} ranks needs an output of {}, not {total}",
                    len.saturating_mul(size)
                )));
            }
            let payload = self.message.resize::<T>(if is_small { total } else { 0 });
            payload.fill(T::zeroed());
            let place = payload.get_mut(mine.clone()).unwrap_or_default();
            match input {
                Some(input) => input.copy_to(0, place),
                None => output.as_input().copy_to(mine.start, place),
            }
        });
        ready.map_err(|error| self.refuse(job, error))?;
        let sharing = self.sharing(job, output.shared(), total, Use::Filled)?;
        let terms = self.agree(job, Call::new(Kind::Allgather, T::DTYPE, len, 0), sharing.has_offer(), or)?;
        if is_small {
            return output.copy_from(0, self.message.payload());
        }
        let placed = input.map_or(Ok(()), |input| {
            ring_algorithm::copy(input, &mut output, mine.start, &mut self.workspace.scratch[0])
        });
        self.settle(job, placed)?;
        self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.allgather(&mut output))
    }

    pub fn reduce_scatter<T: Reducible>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        mut output: Output<'_, T>,
        op: Reduce,
    ) -> Result<()> {
        if input.overlaps(output.as_input()) {
            output.check().map_err(|error| self.refuse(job, error))?;
            return output.copy_from(0, &self.reduce_scatter_aside(job, input, output.len(), op)?);
        }
        let (len, size, me) = (input.len(), self.size(), self.rank());
        let (mine, how) = (share(len, size, me), op.among(size));
        let ready = output.check().and_then(|()| match output.len() {
            given if given == mine.len() => input.check(),
            given => Err(Error::InvalidArgument(format!(
                "reduce_scatter of {len} elements among {size} ranks gives member {me} an output of {}, not {given}",
                mine.len()
            ))),
        });
        ready.map_err(|error| self.refuse(job, error))?;
        let sharing = self.sharing(job, input.shared(), len, Use::Reduced)?;
        match self.reduce_small(job, Kind::ReduceScatter, input, op, sharing.has_offer())? {
            _ if size == 1 => {
                let copied = ring_algorithm::copy(input, &mut output, 0, &mut self.workspace.scratch[0]);
                self.settle(job, copied)
            }
            Some(terms) => self
                .run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.reduce_scatter(input, &mut output, how)),
            None => output.update(0..mine.len(), &mut self.workspace.scratch[0], |out| {
                how.end(Values::new(self.message.payload()).part(mine), out)
            }),
        }
    }

    /// For an output of `len` elements that overlaps the input, whose other parts must be sent before it changes.
    pub fn reduce_scatter_aside<T: Reducible>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        len: usize,
        op: Reduce,
    ) -> Result<Vec<T>> {
        let mut share = heap::zeroed(len).map_err(|error| self.refuse(job, error))?;
        self.reduce_scatter(job, input, Output::Plain(&mut share), op).map(|()| share)
    }

    /// For an input that the call's output overlaps.
    pub fn copy_of<T: Element>(&mut self, job: &Job, input: Input<'_, T>) -> Result<Vec<T>> {
        let copy = heap::zeroed(input.len()).and_then(|mut copy| input.copy_to(0, &mut copy).map(|()| copy));
        copy.map_err(|error| self.refuse(job, error))
    }

    #[inline]
    pub fn allreduce<T: Reducible>(&mut self, job: &Job, mut values: Output<'_, T>, op: Reduce) -> Result<()> {
        let how = op.among(self.size());
        values.check().map_err(|error| self.refuse(job, error))?;
        let sharing = self.sharing(job, values.shared(), values.len(), Use::Filled)?;
        match self.reduce_small(job, Kind::Allreduce, values.as_input(), op, sharing.has_offer())? {
            Some(terms) => {
                self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.allreduce(&mut values, how))
            }
            None => values.update(0..values.len(), &mut self.workspace.scratch[0], |out| {
                how.end(Values::new(self.message.payload()), out)
            }),
        }
    }

    /// Opens a reduction. A small one is then in the message, and for a large one this returns the terms.
    #[inline]
    fn reduce_small<T: Reducible>(
        &mut self,
        job: &Job,
        kind: Kind,
        input: Input<'_, T>,
        op: Reduce,
        has_offer: bool,
    ) -> Result<Option<Terms>> {
        let how = op.among(self.size());
        let is_small = input.len() <= SMALL / size_of::<T::Wide>();
        let len = if is_small { input.len() } else { 0 };
        match input.view(0..len, &mut self.workspace.scratch[0]) {
            Ok(values) => how.start(values, ValuesMut::new(self.message.resize(len))),
            Err(error) => return Err(self.refuse(job, error)),
        }
        let merge = |ours: &mut [u8], theirs: &[u8]| {
            let ours = ValuesMut::<T::Wide>::of(SpanMut::new(ours));
            how.partial::<T::Wide, T::Wide>(Values::of(Span::new(theirs)), ours.as_values(), ours);
        };
        let terms = self.agree(job, Call::new(kind, T::DTYPE, input.len(), op as usize), has_offer, merge)?;
        Ok((!is_small).then_some(terms))
    }

    /// For a buffer of `len` elements, which may be a `segment`.
    #[inline(always)]
    fn sharing<'a, T: Element>(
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
    fn agree(&mut self, job: &Job, mut call: Call, has_offer: bool, merge: impl Fn(&mut [u8], &[u8])) -> Result<Terms> {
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

    fn run_ring_algorithm(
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

    /// Runs a part of a call that waits for other members, and [settles](Self::settle) it however it ends.
    #[inline]
    fn step<R>(&mut self, job: &Job, body: impl FnOnce(&mut Self) -> Step<R>) -> Result<R> {
        finally(self, body, |member, outcome| member.settle(job, outcome))
    }

    /// An error in the middle of a call leaves the ranks out of step, so it fails the group for good.
    #[inline]
    fn settle<R>(&mut self, job: &Job, outcome: Step<R>) -> Result<R> {
        outcome.map_err(|broken| {
            let error = self.neighbours.fail(job, &self.roster, *broken);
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
