//! The public face of the collectives: [`Group`], and the same calls on a whole [`Job`].

use std::fmt;
use std::ops::Range;

use super::call::digest;
use super::member::Member;
use super::neighbours::Roster;
use super::ring_algorithm::share;
use super::turns::Turns;
use super::{Buffer, BufferMut, Reduce, Reducible};
use crate::job::{COLLECTIVES, Layer, Slot};
use crate::{Element, Error, Job, Result};

/// Some ranks of a job, which make the same collective calls in the same order.
///
/// Every rank gets the same bits, on every run and over every transport. If the ranks disagree on a call, each gets
/// an error, no buffer changes and the group goes on. If a rank is lost, drops the group or times out, the others get
/// an [`Error::PeerLost`] that names it, the outputs hold unspecified values, and every later call fails.
///
/// ```
/// use farwrite::{Job, Reduce};
///
/// let sums = Job::local(3, |job| {
///     let mut group = job.group(&[0, 1, 2], 0)?;
///     let mut values = [job.rank() as f32, 1.0];
///     group.allreduce(&mut values, Reduce::Sum).map(|()| values)
/// })?;
/// assert!(sums.iter().all(|sum| *sum == Ok([3.0, 3.0])));
/// # Ok::<(), farwrite::Error>(())
/// ```
pub struct Group {
    pub(crate) turns: Turns,
    pub(crate) job: Job,
    ranks: Box<[usize]>,
    me: usize,
}

impl Group {
    /// This rank's place in the group, from 0.
    pub fn rank(&self) -> usize {
        self.me
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The job's ranks, in the group's order.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The part of `len` elements that [`reduce_scatter`](Self::reduce_scatter) gives this rank. The parts are in
    /// the group's order, and the first `len % size` have one element more.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.size(), self.rank())
    }

    /// Waits until every rank has called it. It does not flush queues.
    pub fn barrier(&mut self) -> Result<()> {
        self.as_member(|member, job| member.barrier(job))
    }

    /// Gives every rank the `values` of `root`, which is a place in the group.
    pub fn broadcast<'a, T: Element>(&mut self, values: impl BufferMut<'a, T>, root: usize) -> Result<()> {
        self.as_member(|member, job| member.broadcast(job, values.output(), root))
    }

    /// Replaces each of `values` by its reduction over all ranks.
    #[inline]
    pub fn allreduce<'a, T: Reducible>(&mut self, values: impl BufferMut<'a, T>, op: Reduce) -> Result<()> {
        self.as_member(|member, job| member.allreduce(job, values.output(), op))
    }

    /// Fills `output` with every rank's `input`, in the group's order. Parts of a segment may overlap.
    pub fn allgather<'a, T: Element>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
    ) -> Result<()> {
        self.as_member(|member, job| member.allgather(job, Some(input.input()), output.output()))
    }

    /// Reduces `input` over all ranks, and fills `output` with this rank's [`share`](Self::share) of the result.
    /// Parts of a segment may overlap.
    pub fn reduce_scatter<'a, T: Reducible>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        op: Reduce,
    ) -> Result<()> {
        self.as_member(|member, job| member.reduce_scatter(job, input.input(), output.output(), op))
    }

    /// As [`allgather`](Self::allgather), where rank `i` gives `counts[i]` elements. All ranks give the same counts.
    pub fn allgather_uneven<'a, T: Element>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        counts: &[usize],
    ) -> Result<()> {
        self.as_member(|member, job| member.allgather_uneven(job, input.input(), output.output(), counts))
    }

    /// Replaces each of the `values` of `root` by its reduction over all ranks. The others' stay as they are.
    pub fn reduce<'a, T: Reducible>(&mut self, values: impl BufferMut<'a, T>, op: Reduce, root: usize) -> Result<()> {
        self.as_member(|member, job| member.reduce(job, values.output(), op, root))
    }

    /// Fills the `output` of `root` with every rank's `input`, in the group's order. The others' is not used.
    pub fn gather<'a, T: Element>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.as_member(|member, job| member.gather(job, input.input(), output.output(), root))
    }

    /// Fills each rank's `output` with its part of the `input` of `root`. The others' input is not used.
    pub fn scatter<'a, T: Element>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.as_member(|member, job| member.scatter(job, input.input(), output.output(), root))
    }

    /// Sends part `i` of `input` to rank `i`, and fills part `i` of `output` with what that rank sends here.
    ///
    /// The counts give the number of elements in each part, and `None` means equal parts.
    ///
    /// ```
    /// let received = farwrite::Job::local(2, |job| {
    ///     let (input, counts) = [(vec![1, 2, 3], [1, 2]), (vec![4, 5, 6], [2, 1])][job.rank()].clone();
    ///     let mut output = [0; 3];
    ///     job.all_to_all(&input, &mut output, Some(&counts), Some(&counts)).map(|()| output)
    /// })?;
    /// assert_eq!(received, [Ok([1, 4, 5]), Ok([2, 3, 6])]);
    /// # Ok::<(), farwrite::Error>(())
    /// ```
    pub fn all_to_all<'a, T: Element>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        send_counts: Option<&[usize]>,
        recv_counts: Option<&[usize]>,
    ) -> Result<()> {
        self.as_member(|member, job| member.all_to_all(job, input.input(), output.output(), send_counts, recv_counts))
    }

    #[inline]
    pub(crate) fn as_member(&self, call: impl FnOnce(&mut Member, &Job) -> Result<()>) -> Result<()> {
        self.turns.run(&self.job, call)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}

/// A job keeps this rank's turns as a member of the group of all.
impl Layer for Turns {
    fn leave(&self) {
        self.close();
    }
}

/// The collectives of the whole job. Threads that call them at once take turns in no fixed order, so give each
/// thread a [`Group`].
impl Job {
    /// Makes a group of `ranks`, which include this one. Each of them calls this with the same list and `tag`.
    ///
    /// It does not wait for the others. Groups with different ranks or tags run side by side, and where the same
    /// group is made again, each rank's nth is matched with the others' nth. Tags are apart from those of channels.
    pub fn group(&self, ranks: &[usize], tag: u64) -> Result<Group> {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some(&rank) = sorted.last().filter(|&&rank| rank >= self.size()) {
            return Err(Error::NoSuchRank { rank, size: self.size() });
        }
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::InvalidArgument(format!("rank {} is listed twice in the group", pair[0])));
        }
        let me = ranks.iter().position(|&rank| rank == self.rank()).ok_or_else(|| {
            Error::InvalidArgument(format!("rank {} cannot make a group that it is not in", self.rank()))
        })?;
        self.membership().check()?;
        let family = digest(sorted.iter().map(|&rank| rank as u64).chain([tag]));
        let part = self.membership().part(family, Some(sorted.into()));
        let order = digest(ranks.iter().map(|&rank| rank as u64)) as u16;
        let mut member = Member::new(Roster::new(ranks.to_vec(), me), order, part);
        // With its channels open, dropping the group shows. A rank that has left is an error only once it is needed.
        match member.open(self) {
            Ok(()) | Err(Error::PeerLost { .. }) => {
                Ok(Group { turns: Turns::new(member), job: self.clone(), ranks: ranks.into(), me })
            }
            Err(error) => Err(error),
        }
    }

    /// [`Group::broadcast`] among all ranks.
    pub fn broadcast<'a, T: Element>(&self, values: impl BufferMut<'a, T>, root: usize) -> Result<()> {
        self.as_member(|member, job| member.broadcast(job, values.output(), root))
    }

    /// [`Group::allreduce`] among all ranks.
    pub fn allreduce<'a, T: Reducible>(&self, values: impl BufferMut<'a, T>, op: Reduce) -> Result<()> {
        self.as_member(|member, job| member.allreduce(job, values.output(), op))
    }

    /// [`Group::allgather`] among all ranks.
    pub fn allgather<'a, T: Element>(&self, input: impl Buffer<'a, T>, output: impl BufferMut<'a, T>) -> Result<()> {
        self.as_member(|member, job| member.allgather(job, Some(input.input()), output.output()))
    }

    /// [`Group::reduce_scatter`] among all ranks.
    pub fn reduce_scatter<'a, T: Reducible>(
        &self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        op: Reduce,
    ) -> Result<()> {
        self.as_member(|member, job| member.reduce_scatter(job, input.input(), output.output(), op))
    }

    /// [`Group::allgather_uneven`] among all ranks.
    pub fn allgather_uneven<'a, T: Element>(
        &self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        counts: &[usize],
    ) -> Result<()> {
        self.as_member(|member, job| member.allgather_uneven(job, input.input(), output.output(), counts))
    }

    /// [`Group::reduce`] among all ranks.
    pub fn reduce<'a, T: Reducible>(&self, values: impl BufferMut<'a, T>, op: Reduce, root: usize) -> Result<()> {
        self.as_member(|member, job| member.reduce(job, values.output(), op, root))
    }

    /// [`Group::gather`] among all ranks.
    pub fn gather<'a, T: Element>(
        &self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.as_member(|member, job| member.gather(job, input.input(), output.output(), root))
    }

    /// [`Group::scatter`] among all ranks.
    pub fn scatter<'a, T: Element>(
        &self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        root: usize,
    ) -> Result<()> {
        self.as_member(|member, job| member.scatter(job, input.input(), output.output(), root))
    }

    /// [`Group::all_to_all`] among all ranks.
    pub fn all_to_all<'a, T: Element>(
        &self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        send_counts: Option<&[usize]>,
        recv_counts: Option<&[usize]>,
    ) -> Result<()> {
        self.as_member(|member, job| member.all_to_all(job, input.input(), output.output(), send_counts, recv_counts))
    }

    /// [`Group::share`] among all ranks.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.size(), self.rank())
    }

    pub(crate) fn turns(&self) -> &Turns {
        let turns = || {
            let roster = Roster::new((0..self.size()).collect(), self.rank());
            Turns::new(Member::new(roster, 0, self.membership().part(COLLECTIVES, None)))
        };
        self.layer(Slot::Collectives, turns)
    }

    /// Runs a call of the whole job's group.
    #[inline]
    pub(crate) fn as_member(&self, call: impl FnOnce(&mut Member, &Job) -> Result<()>) -> Result<()> {
        self.membership().check()?;
        self.turns().run(self, call)
    }
}
