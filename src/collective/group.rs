//! The public face of the collectives: [`Group`], and the same calls on a whole [`Job`].

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::member::Member;
use super::neighbours::Roster;
use super::ring_algorithm::share;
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
    pub(crate) member: Member,
    pub(crate) job: Job,
}

impl Group {
    /// This rank's place in the group, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.size()
    }

    /// The job's ranks, in the group's order.
    pub fn ranks(&self) -> &[usize] {
        &self.member.roster.ranks
    }

    /// The part of `len` elements that [`reduce_scatter`](Self::reduce_scatter) gives this rank. The parts are in
    /// the group's order, and the first `len % size` have one element more.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.size(), self.rank())
    }

    /// Waits until every rank has called it. It does not flush queues.
    pub fn barrier(&mut self) -> Result<()> {
        self.member.barrier(&self.job)
    }

    /// Gives every rank the `values` of `root`, which is a place in the group.
    pub fn broadcast<'a, T: Element>(&mut self, values: impl BufferMut<'a, T>, root: usize) -> Result<()> {
        self.member.broadcast(&self.job, values.output(), root)
    }

    /// Replaces each of `values` by its reduction over all ranks.
    #[inline]
    pub fn allreduce<'a, T: Reducible>(&mut self, values: impl BufferMut<'a, T>, op: Reduce) -> Result<()> {
        self.member.allreduce(&self.job, values.output(), op)
    }

    /// Fills `output` with every rank's `input`, in the group's order. Parts of a segment may overlap.
    pub fn allgather<'a, T: Element>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
    ) -> Result<()> {
        self.member.allgather(&self.job, Some(input.input()), output.output())
    }

    /// Reduces `input` over all ranks, and fills `output` with this rank's [`share`](Self::share) of the result.
    /// Parts of a segment may overlap.
    pub fn reduce_scatter<'a, T: Reducible>(
        &mut self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        op: Reduce,
    ) -> Result<()> {
        self.member.reduce_scatter(&self.job, input.input(), output.output(), op)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}

/// What a job keeps for its collectives: this rank as a member of the group of all.
struct Whole(Mutex<Member>);

impl Layer for Whole {
    fn leave(&self) {
        // A call in another thread keeps its channels, and ends by itself.
        if let Ok(mut member) = self.0.try_lock() {
            member.close();
        }
    }
}

fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let hash = words.into_iter().fold(Sha256::new(), |hash, word| hash.chain_update(word.to_le_bytes())).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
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
            Ok(()) | Err(Error::PeerLost { .. }) => Ok(Group { member, job: self.clone() }),
            Err(error) => Err(error),
        }
    }

    /// [`Group::broadcast`] among all ranks.
    pub fn broadcast<'a, T: Element>(&self, values: impl BufferMut<'a, T>, root: usize) -> Result<()> {
        self.as_member(|member| member.broadcast(self, values.output(), root))
    }

    /// [`Group::allreduce`] among all ranks.
    pub fn allreduce<'a, T: Reducible>(&self, values: impl BufferMut<'a, T>, op: Reduce) -> Result<()> {
        self.as_member(|member| member.allreduce(self, values.output(), op))
    }

    /// [`Group::allgather`] among all ranks.
    pub fn allgather<'a, T: Element>(&self, input: impl Buffer<'a, T>, output: impl BufferMut<'a, T>) -> Result<()> {
        self.as_member(|member| member.allgather(self, Some(input.input()), output.output()))
    }

    /// [`Group::reduce_scatter`] among all ranks.
    pub fn reduce_scatter<'a, T: Reducible>(
        &self,
        input: impl Buffer<'a, T>,
        output: impl BufferMut<'a, T>,
        op: Reduce,
    ) -> Result<()> {
        self.as_member(|member| member.reduce_scatter(self, input.input(), output.output(), op))
    }

    /// [`Group::share`] among all ranks.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.size(), self.rank())
    }

    fn whole(&self) -> &Mutex<Member> {
        let member = || {
            let roster = Roster::new((0..self.size()).collect(), self.rank());
            Whole(Mutex::new(Member::new(roster, 0, self.membership().part(COLLECTIVES, None))))
        };
        &self.layer(Slot::Collectives, member).0
    }

    /// Runs a call of the whole job's group, after any that another thread is in.
    pub(crate) fn as_member(&self, call: impl FnOnce(&mut Member) -> Result<()>) -> Result<()> {
        self.membership().check()?;
        let mut deadline = None;
        loop {
            match self.whole().try_lock() {
                Ok(mut member) => return call(&mut member),
                Err(TryLockError::WouldBlock) if self.is_open() => {
                    let deadline = deadline.get_or_insert_with(|| self.node().deadline());
                    deadline.pause(Duration::from_millis(1), || "another thread's collective to end".into())?;
                }
                Err(_) => return Err(Error::Closed("the job is closed, or a thread panicked in a collective".into())),
            }
        }
    }
}
