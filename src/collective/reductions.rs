//! The calls that reduce: allreduce, reduce and reduce-scatter.

use super::agree::Terms;
use super::buffer::{Input, Output};
use super::call::{Call, Kind};
use super::direct::Use;
use super::member::Member;
use super::neighbours::SMALL;
use super::ring_algorithm::{self, share};
use super::{Reduce, Reducible};
use crate::memory::{Span, SpanMut, Values, ValuesMut, heap};
use crate::{Error, Job, Result};

impl Member {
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
        match self.reduce_small(job, (Kind::ReduceScatter, op as usize), input, op, sharing.has_offer())? {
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

    #[inline]
    pub fn allreduce<T: Reducible>(&mut self, job: &Job, mut values: Output<'_, T>, op: Reduce) -> Result<()> {
        let how = op.among(self.size());
        values.check().map_err(|error| self.refuse(job, error))?;
        let sharing = self.sharing(job, values.shared(), values.len(), Use::Filled)?;
        match self.reduce_small(job, (Kind::Allreduce, op as usize), values.as_input(), op, sharing.has_offer())? {
            Some(terms) => {
                self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.allreduce(&mut values, how))
            }
            None => values.update(0..values.len(), &mut self.workspace.scratch[0], |out| {
                how.end(Values::new(self.message.payload()), out)
            }),
        }
    }

    pub fn reduce<T: Reducible>(
        &mut self,
        job: &Job,
        mut values: Output<'_, T>,
        op: Reduce,
        root: usize,
    ) -> Result<()> {
        if root != self.rank() {
            return self.reduce_towards(job, values.as_input(), op, root);
        }
        let (how, call) = (op.among(self.size()), (Kind::Reduce, Call::root_and_op(root, op)));
        values.check().map_err(|error| self.refuse(job, error))?;
        let Some(terms) = self.reduce_small(job, call, values.as_input(), op, false)? else {
            let finish = |out: ValuesMut<'_, T>| how.end(Values::new(self.message.payload()), out);
            return values.update(0..values.len(), &mut self.workspace.scratch[0], finish);
        };
        let sharing = self.sharing::<T>(job, None, values.len(), Use::Reduced)?;
        self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.reduce_here(&mut values, how))?;
        self.end_one_way(job, terms)
    }

    /// For a `root` that is another member.
    pub fn reduce_towards<T: Reducible>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        op: Reduce,
        root: usize,
    ) -> Result<()> {
        self.check_root(root).and_then(|()| input.check()).map_err(|error| self.refuse(job, error))?;
        let (how, call) = (op.among(self.size()), (Kind::Reduce, Call::root_and_op(root, op)));
        // Only the first member's values travel as they are.
        let offered = input.shared().filter(|_| self.roster.previous() == root);
        let sharing = self.sharing(job, offered, input.len(), Use::Reduced)?;
        let Some(terms) = self.reduce_small(job, call, input, op, sharing.has_offer())? else { return Ok(()) };
        self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.reduce_towards(input, root, how))?;
        self.end_one_way(job, terms)
    }

    /// Opens a reduction. A small one is then in the message, and for a large one this returns the terms.
    #[inline]
    fn reduce_small<T: Reducible>(
        &mut self,
        job: &Job,
        (kind, argument): (Kind, usize),
        input: Input<'_, T>,
        op: Reduce,
        has_offer: bool,
    ) -> Result<Option<Terms>> {
        let how = op.among(self.size());
        let is_small = input.len() <= SMALL / size_of::<T::Wide>();
        let len = if is_small { input.len() } else { 0 };
        match op.check::<T>().and_then(|()| input.view(0..len, &mut self.workspace.scratch[0])) {
            Ok(values) => how.start(values, ValuesMut::new(self.message.resize(len))),
            Err(error) => return Err(self.refuse(job, error)),
        }
        let merge = |ours: &mut [u8], theirs: &[u8]| {
            let ours = ValuesMut::<T::Wide>::of(SpanMut::new(ours));
            how.partial::<T::Wide, T::Wide>(Values::of(Span::new(theirs)), ours.as_values(), ours);
        };
        let terms = self.agree(job, Call::new(kind, T::DTYPE, input.len(), argument), has_offer, merge)?;
        Ok((!is_small).then_some(terms))
    }
}
