//! The calls in which each pair of members has a part of its own: all-to-all, gather and scatter.
//!
//! A member knows only its own counts. In the opening exchange each adds a digest of every part that it sends, and
//! subtracts that of every part that it expects, so the sum is zero if all agree. In a small group, parts of a few
//! bytes ride along in a table with a cell for each pair.

use super::Reduce;
use super::buffer::{Input, Output, parts_of};
use super::call::{Call, Kind};
use super::inbox::Inbox;
use super::member::Member;
use super::ring_algorithm;
use crate::sys::random;
use crate::{Element, Error, Job, Result};

/// The most bytes of a cell, and of the whole table.
const CELL: usize = 128;
const TABLE: usize = 4096;

/// The words before the table: the sum of the digests, how many parts are too long for a cell, and the inboxes' key.
const BALANCE: usize = 0;
const LONG_PARTS: usize = 1;
const KEY: usize = 2;
const HEAD: usize = 3;

/// Never the same for two lengths of one pair, since each step can be undone.
fn digest(from: usize, to: usize, len: usize) -> u64 {
    let mix = |word: u64| (word ^ word >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix(mix((from as u64) << 32 | to as u64)) ^ len as u64))
}

fn add_words(ours: &mut [u8], theirs: &[u8]) {
    for (ours, theirs) in ours.as_chunks_mut().0.iter_mut().zip(theirs.as_chunks().0) {
        *ours = u64::from_ne_bytes(*ours).wrapping_add(u64::from_ne_bytes(*theirs)).to_ne_bytes();
    }
}

/// A list for `size` members, in which all but `member` have nothing.
fn only<P>(size: usize, member: usize, part: P, nothing: impl Fn() -> P) -> Vec<P> {
    let mut parts: Vec<_> = (0..size).map(|_| nothing()).collect();
    parts[member] = part;
    parts
}

fn check_whole(call: &str, what: &str, (part, size): (usize, usize), given: usize) -> Result<()> {
    if part.checked_mul(size) == Some(given) {
        return Ok(());
    }
    let needed = part.saturating_mul(size);
    Err(Error::InvalidArgument(format!(
        "{call} of {part} elements for each of {size} ranks needs an {what} of {needed} at the root, not {given}"
    )))
}

impl Member {
    pub fn all_to_all<T: Element>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        output: Output<'_, T>,
        send_counts: Option<&[usize]>,
        recv_counts: Option<&[usize]>,
    ) -> Result<()> {
        let parts = parts_of("the input", input.len(), self.size(), send_counts)
            .and_then(|sent| Ok((sent, parts_of("the output", output.len(), self.size(), recv_counts)?)));
        let (sent, expected) = parts.map_err(|error| self.refuse(job, error))?;
        let copy = self.copy_if_overlapped(job, input, &output)?;
        let input = copy.as_deref().map_or(input, Input::Plain);
        self.all_to_all_parts(job, sent.into_iter().map(|part| input.part(part)).collect(), output.split(expected))
    }

    /// Each list has a part for every member, and no output overlaps another part.
    pub fn all_to_all_parts<T: Element>(
        &mut self,
        job: &Job,
        inputs: Vec<Input<'_, T>>,
        outputs: Vec<Output<'_, T>>,
    ) -> Result<()> {
        self.exchange(job, Call::new(Kind::AllToAll, T::DTYPE, 0, 0), inputs, outputs)
    }

    pub fn gather<T: Element>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        output: Output<'_, T>,
        root: usize,
    ) -> Result<()> {
        let (len, size) = (input.len(), self.size());
        let (mut copy, mut outputs) = (None, Vec::from_iter((0..size).map(|_| Output::Plain(&mut []))));
        self.check_root(root).map_err(|error| self.refuse(job, error))?;
        if root == self.rank() {
            check_whole("gather", "output", (len, size), output.len()).map_err(|error| self.refuse(job, error))?;
            copy = self.copy_if_overlapped(job, input, &output)?;
            outputs = output.split((0..size).map(|member| member * len..(member + 1) * len).collect());
        }
        let inputs = only(size, root, copy.as_deref().map_or(input, Input::Plain), || Input::Plain(&[]));
        self.exchange(job, Call::new(Kind::Gather, T::DTYPE, len, root), inputs, outputs)
    }

    pub fn scatter<T: Element>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        output: Output<'_, T>,
        root: usize,
    ) -> Result<()> {
        let (len, size) = (output.len(), self.size());
        let (copy, mut inputs);
        inputs = vec![Input::Plain(&[]); size];
        self.check_root(root).map_err(|error| self.refuse(job, error))?;
        if root == self.rank() {
            check_whole("scatter", "input", (len, size), input.len()).map_err(|error| self.refuse(job, error))?;
            copy = self.copy_if_overlapped(job, input, &output)?;
            let input = copy.as_deref().map_or(input, Input::Plain);
            inputs = (0..size).map(|member| input.part(member * len..(member + 1) * len)).collect();
        }
        let outputs = only(size, root, output, || Output::Plain(&mut []));
        self.exchange(job, Call::new(Kind::Scatter, T::DTYPE, len, root), inputs, outputs)
    }

    fn copy_if_overlapped<T: Element>(
        &mut self,
        job: &Job,
        input: Input<'_, T>,
        output: &Output<'_, T>,
    ) -> Result<Option<Vec<T>>> {
        input.overlaps(output.as_input()).then(|| self.copy_of(job, input)).transpose()
    }

    fn exchange<T: Element>(
        &mut self,
        job: &Job,
        call: Call,
        inputs: Vec<Input<'_, T>>,
        mut outputs: Vec<Output<'_, T>>,
    ) -> Result<()> {
        let readable = inputs.iter().try_for_each(|input| input.check());
        let ready = readable.and_then(|()| outputs.iter_mut().try_for_each(Output::check));
        ready.map_err(|error| self.refuse(job, error))?;
        let inputs: Vec<_> = inputs.into_iter().map(Input::bytes).collect();
        let mut outputs: Vec<_> = outputs.into_iter().map(Output::bytes).collect();
        self.exchange_bytes(job, call, size_of::<T>(), &inputs, &mut outputs)
    }

    fn exchange_bytes(
        &mut self,
        job: &Job,
        call: Call,
        element: usize,
        inputs: &[Input<'_, u8>],
        outputs: &mut [Output<'_, u8>],
    ) -> Result<()> {
        self.fill_opening(inputs, outputs).map_err(|error| self.refuse(job, error))?;
        let terms = self.agree(job, call, false, add_words)?;
        let head = &self.message.payload::<u64>()[..HEAD];
        let (key, is_in_table) = (head[KEY], head[LONG_PARTS] == 0);
        if head[BALANCE] != 0 {
            let sent: Vec<_> = inputs.iter().map(|input| input.len() / element).collect();
            let expected: Vec<_> = outputs.iter().map(|output| output.len() / element).collect();
            return Err(self.find_mismatch(job, &sent, &expected)?);
        }
        if is_in_table {
            return self.read_table(job, inputs, outputs);
        }
        if self.inbox.is_none() {
            self.inbox = Some(self.step(job, |member| Ok(Inbox::publish(job, &member.roster, key, terms.piece)?))?);
            self.barrier(job)?;
        }
        self.step(job, |Self { inbox, roster, neighbours, workspace, .. }| {
            let inbox = inbox.as_mut().expect("it was published");
            inbox.exchange(job, (roster, neighbours), inputs, outputs, &mut workspace.scratch[0])
        })?;
        self.barrier(job)
    }

    /// The bytes of a cell, which are whole words.
    fn cell_len(&self) -> usize {
        (TABLE / self.size() / self.size()).min(CELL) / 8 * 8
    }

    fn cell(&mut self, from: usize, to: usize) -> &mut [u8] {
        let (len, index) = (self.cell_len(), from * self.size() + to);
        &mut self.message.payload()[HEAD * 8 + index * len..][..len]
    }

    fn fill_opening(&mut self, inputs: &[Input<'_, u8>], outputs: &[Output<'_, u8>]) -> Result<()> {
        let (me, size, cell) = (self.rank(), self.size(), self.cell_len());
        self.message.resize::<u64>(HEAD + size * size * cell / 8).fill(0);
        let mut head = [0u64; HEAD];
        for (member, (input, output)) in inputs.iter().zip(outputs).enumerate() {
            let difference = digest(me, member, input.len()).wrapping_sub(digest(member, me, output.len()));
            head[BALANCE] = head[BALANCE].wrapping_add(difference);
            match self.cell(me, member).get_mut(..input.len()) {
                _ if member == me => {}
                Some(place) => input.copy_to(0, place)?,
                None => head[LONG_PARTS] += 1,
            }
        }
        if self.inbox.is_none() && head[LONG_PARTS] > 0 {
            head[KEY] = u64::from_ne_bytes(random()?);
        }
        self.message.payload()[..HEAD].copy_from_slice(&head);
        Ok(())
    }

    fn read_table(&mut self, job: &Job, inputs: &[Input<'_, u8>], outputs: &mut [Output<'_, u8>]) -> Result<()> {
        let me = self.rank();
        for (member, output) in outputs.iter_mut().enumerate().filter(|&(member, _)| member != me) {
            output.copy_from(0, &self.cell(member, me)[..output.len()])?;
        }
        let copied = ring_algorithm::copy(inputs[me], &mut outputs[me], 0, &mut self.workspace.scratch[0]);
        self.settle(job, copied)
    }

    /// Finds the first receiver that expects another count than it is sent, and then that count's sender.
    #[cold]
    fn find_mismatch(&mut self, job: &Job, sent: &[usize], expected: &[usize]) -> Result<Error> {
        let (me, size) = (self.rank(), self.size());
        let mut balances: Vec<_> = (0..size).map(|to| digest(me, to, sent[to])).collect();
        for (from, &count) in expected.iter().enumerate() {
            balances[me] = balances[me].wrapping_sub(digest(from, me, count));
        }
        self.allreduce(job, Output::Plain(&mut balances), Reduce::Sum)?;
        let to = balances.iter().position(|&balance| balance != 0).unwrap_or(0);

        let mut counts = vec![0u64; 2 * size];
        counts[2 * me] = sent[to] as u64;
        for (from, &count) in expected.iter().enumerate().filter(|_| me == to) {
            counts[2 * from + 1] = count as u64;
        }
        self.allreduce(job, Output::Plain(&mut counts), Reduce::Sum)?;
        let from = counts.chunks(2).position(|pair| pair[0] != pair[1]).unwrap_or(0);
        let (sent, expected) = (counts[2 * from], counts[2 * from + 1]);
        let (from, to) = (self.roster.ranks[from], self.roster.ranks[to]);
        Ok(Error::InvalidArgument(format!(
            "the ranks disagree: rank {from} sends {sent} elements to rank {to}, which expects {expected}"
        )))
    }
}
