//! The calls that give every member the same values: broadcast and allgather.

use std::ops::Range;

use super::buffer::{Input, Output, parts_of};
use super::call::{Call, Kind, digest};
use super::direct::Use;
use super::member::{Member, or};
use super::neighbours::{SMALL, malformed};
use super::ring_algorithm::{self, share};
use crate::{Element, Error, Job, Result};

impl Member {
    pub fn broadcast<T: Element>(&mut self, job: &Job, mut values: Output<'_, T>, root: usize) -> Result<()> {
        let len = values.len();
        if root == self.rank() {
            return self.broadcast_from_here(job, values.as_input());
        }
        self.check_root(root).and_then(|()| values.check()).map_err(|error| self.refuse(job, error))?;
        self.message.resize::<T>(0);
        let mut sharing = self.sharing(job, values.shared(), len, Use::Filled)?;
        sharing.offer = sharing.offer.filter(|_| self.roster.next() != root);
        let terms = self.agree(job, Call::new(Kind::Broadcast, T::DTYPE, len, root), sharing.has_offer(), or)?;
        if len > SMALL / size_of::<T>() {
            self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.receive_all(&mut values, root))?;
            self.end_one_way(job, terms)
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
        self.end_one_way(job, terms)
    }

    /// Without an `input`, this member's part is in its place in `output` already.
    pub fn allgather<T: Element>(
        &mut self,
        job: &Job,
        input: Option<Input<'_, T>>,
        output: Output<'_, T>,
    ) -> Result<()> {
        let (total, size) = (output.len(), self.size());
        let len = input.map_or(total / size, Input::len);
        if len.checked_mul(size) != Some(total) {
            let needed = len.saturating_mul(size);
            let reason = format!(
                "allgather of {len} elements from each of {size} ranks needs an output of {needed}, not {total}"
            );
            return Err(self.refuse(job, Error::InvalidArgument(reason)));
        }
        self.gather_shares(job, Call::new(Kind::Allgather, T::DTYPE, len, 0), input, output, None)
    }

    pub fn allgather_uneven<T: Element>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        output: Output<'_, T>,
        counts: &[usize],
    ) -> Result<()> {
        let shares = parts_of("the output", output.len(), self.size(), Some(counts)).and_then(|shares| {
            let (given, me) = (input.len(), self.rank());
            if given == counts[me] {
                return Ok(shares);
            }
            Err(Error::InvalidArgument(format!("the input has {given} elements, but count {me} is {}", counts[me])))
        });
        let shares = shares.map_err(|error| self.refuse(job, error))?;
        let counts = digest(counts.iter().map(|&count| count as u64));
        let call = Call::new(Kind::AllgatherUneven, T::DTYPE, output.len(), counts as usize);
        self.gather_shares(job, call, Some(input), output, Some(&shares))
    }

    /// The `shares` are even unless they are given.
    fn gather_shares<T: Element>(
        &mut self,
        job: &Job,
        call: Call,
        input: Option<Input<'_, T>>,
        mut output: Output<'_, T>,
        shares: Option<&[Range<usize>]>,
    ) -> Result<()> {
        let (total, me) = (output.len(), self.rank());
        let mine = shares.map_or_else(|| share(total, self.size(), me), |shares| shares[me].clone());
        if let Some(input) = input.filter(|input| input.overlaps(output.as_input())) {
            if input.start() == output.as_input().start().wrapping_add(mine.start.wrapping_mul(size_of::<T>())) {
                return self.gather_shares(job, call, None, output, shares);
            }
            let copy = self.copy_of(job, input)?;
            return self.gather_shares(job, call, Some(Input::Plain(&copy)), output, shares);
        }
        let is_small = total <= SMALL / size_of::<T>();
        let ready = output.check().and_then(|()| {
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
        let terms = self.agree(job, call, sharing.has_offer(), or)?;
        if is_small {
            return output.copy_from(0, self.message.payload());
        }
        let placed = input.map_or(Ok(()), |input| {
            ring_algorithm::copy(input, &mut output, mine.start, &mut self.workspace.scratch[0])
        });
        self.settle(job, placed)?;
        self.run_ring_algorithm(job, terms, sharing, |algorithm| algorithm.allgather(&mut output, shares))?;
        // A member whose share is all that there is has waited for nobody.
        if shares.is_some() { self.end_one_way(job, terms) } else { Ok(()) }
    }
}
