//! One rank's part in a group: it checks the arguments, picks the algorithm and remembers a failure.

use bytemuck::{cast_slice, cast_slice_mut};

use super::agree::{Message, Verdict};
use super::buffer::{Input, Output, Scratch};
use super::call::{Call, Kind};
use super::neighbours::{Neighbours, Roster, SMALL, Step, malformed};
use super::ring_algorithm::{self, RingAlgorithm, share};
use super::{Reduce, Reducible};
use crate::memory::heap;
use crate::memory::reduce::Reducer;
use crate::node::membership::{Part, job_closed};
use crate::sys::finally;
use crate::{Element, Error, Job, Result};

/// One rank's state in one group, which lasts from call to call.
///
/// It does not hold its [`Job`], which each call is given, because the job itself owns the member for the group of all
/// its ranks. Once a call has failed half-way, every later call fails.
pub(crate) struct Member {
    pub(super) roster: Roster,
    order: u16,
    neighbours: Neighbours,
    message: Message,
    scratch: [Scratch; 2],
    failure: Option<Error>,
}

fn or(ours: &mut [u8], theirs: &[u8]) {
    ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs);
}

impl Member {
    pub(super) fn new(roster: Roster, order: u16, part: Part) -> Self {
        let (message, scratch) = Default::default();
        Self { roster, order, neighbours: Neighbours::new(part), message, scratch, failure: None }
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
        self.agree(job, Call::bare(Kind::Barrier), or).map(drop)
    }

    /// Takes part in a call only to make it fail on the other ranks too, and returns `error`.
    #[cold]
    pub fn refuse(&mut self, job: &Job, error: Error) -> Error {
        self.message.resize::<u8>(0);
        let _ = self.agree(job, Call::bare(Kind::Refused), or);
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
        let piece = self.agree(job, Call::new(Kind::Broadcast, T::DTYPE, len, root), or)?;
        if len > SMALL / size_of::<T>() {
            self.run_ring_algorithm(job, piece, |algorithm| algorithm.receive_all(&mut values, root))?;
            self.barrier(job)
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
        let piece = self.agree(job, Call::new(Kind::Broadcast, T::DTYPE, len, self.rank()), or)?;
        if is_small {
            return Ok(());
        }
        self.run_ring_algorithm(job, piece, |algorithm| algorithm.send_all(values))?;
        // Or the root would succeed although a rank was lost before the last piece reached it.
        self.barrier(job)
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
        let piece = self.agree(job, Call::new(Kind::Allgather, T::DTYPE, len, 0), or)?;
        if is_small {
            return output.copy_from(0, self.message.payload());
        }
        let placed =
            input.map_or(Ok(()), |input| ring_algorithm::copy(input, &mut output, mine.start, &mut self.scratch[0]));
        self.settle(job, placed)?;
        self.run_ring_algorithm(job, piece, |algorithm| algorithm.allgather(&mut output))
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
        match self.reduce_small(job, Kind::ReduceScatter, input, op, how)? {
            _ if size == 1 => {
                let copied = ring_algorithm::copy(input, &mut output, 0, &mut self.scratch[0]);
                self.settle(job, copied)
            }
            Some(piece) => {
                self.run_ring_algorithm(job, piece, |algorithm| algorithm.reduce_scatter(input, &mut output, how))
            }
            None => {
                output.update(0..mine.len(), &mut self.scratch[0], |out| how.end(&self.message.payload()[mine], out))
            }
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
        match self.reduce_small(job, Kind::Allreduce, values.as_input(), op, how)? {
            Some(piece) => self.run_ring_algorithm(job, piece, |algorithm| algorithm.allreduce(&mut values, how)),
            None => values.update(0..values.len(), &mut self.scratch[0], |out| how.end(self.message.payload(), out)),
        }
    }

    /// Opens a reduction. A small one is then in the message, and for a large one this returns the size of a piece.
    #[inline]
    fn reduce_small<T: Reducible>(
        &mut self,
        job: &Job,
        kind: Kind,
        input: Input<'_, T>,
        op: Reduce,
        how: Reducer,
    ) -> Result<Option<usize>> {
        let is_small = input.len() <= SMALL / size_of::<T::Wide>();
        let len = if is_small { input.len() } else { 0 };
        match input.view(0..len, &mut self.scratch[0]) {
            Ok(values) => how.start(values, self.message.resize(len)),
            Err(error) => return Err(self.refuse(job, error)),
        }
        let merge = |ours: &mut [u8], theirs: &[u8]| {
            how.partial::<T::Wide, T::Wide>(cast_slice(theirs), None, cast_slice_mut(ours));
        };
        let piece = self.agree(job, Call::new(kind, T::DTYPE, input.len(), op as usize), merge)?;
        Ok((!is_small).then_some(piece))
    }

    #[inline]
    fn agree(&mut self, job: &Job, mut call: Call, merge: impl Fn(&mut [u8], &[u8])) -> Result<usize> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if job.membership().state().has_ended() {
            self.close();
            return job.membership().check().and(Err(job_closed()));
        }
        if self.neighbours.piece == 0 {
            self.open(job)?;
        }
        call.order = self.order;
        let verdict =
            self.step(job, |member| member.message.exchange(job, &mut member.neighbours, &member.roster, call, merge))?;
        self.neighbours.count_exchange();
        match verdict {
            Verdict::Agreed(piece) => Ok(piece),
            Verdict::Disputed(dispute) => Err(dispute.error()),
        }
    }

    fn run_ring_algorithm(
        &mut self,
        job: &Job,
        piece: usize,
        run: impl FnOnce(&mut RingAlgorithm<'_>) -> Step,
    ) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        self.step(job, |member| {
            run(&mut RingAlgorithm::new(&mut member.neighbours, &member.roster, &mut member.scratch, piece))
        })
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
