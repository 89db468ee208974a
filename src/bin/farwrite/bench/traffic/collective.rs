//! Any collective, on `i32`s. Their sums are exact, so every bit of a result is checked. The root is the first rank.

use std::ops::Range;

use farwrite::{Buffer, BufferMut, Error, Group, Reduce, Result};

use super::Work;
use super::check::{difference, mix};
use super::memory::Values;
use super::pace::{Laps, Round, Shape, Traffic};
use crate::bench::plan::{Op, Verify};

const PERIOD: usize = 251;

/// The values cross the links under test, so each goes twice.
pub fn most(group: &mut Group, value: u64) -> Result<u64> {
    let mut values = [value; 2];
    group.allreduce(&mut values, Reduce::Max)?;
    match values {
        [most, again] if most == again => Ok(most),
        _ => Err(Error::Protocol("a message that keeps the ranks in step came with wrong data".into())),
    }
}

/// Makes a round's calls, and times each unless it is a stream.
#[inline(always)]
pub fn repeat(round: Round, laps: &mut Laps, mut call: impl FnMut() -> Result<()>) -> Result<()> {
    if round.is_stream {
        return (0..round.count).try_for_each(|_| call());
    }
    laps.lap();
    (0..round.count).try_for_each(|_| call().map(|()| laps.lap()))
}

/// A stretch of a buffer, which holds the round's series from element `from` on, times `factor`.
struct Stretch {
    place: Range<usize>,
    from: usize,
    factor: i32,
}

pub struct Calls<'a> {
    work: &'a Work<'a>,
    group: Group,
    input: Values<i32>,
    /// A call that works in place has only this.
    output: Values<i32>,
    /// Two periods of the series. Each checked round has its own.
    series: Vec<i32>,
    calls: u64,
}

impl<'a> Calls<'a> {
    pub fn new(work: &'a Work<'a>, group: Group) -> Result<Self> {
        let len = work.case.bytes / size_of::<i32>();
        let (part, at_root) = (len / group.size(), if group.rank() == 0 { len } else { 0 });
        let (input, output) = match work.case.op {
            Op::Allgather => (part, len),
            Op::Gather => (part, at_root),
            Op::ReduceScatter => (len, part),
            Op::Scatter => (at_root, part),
            Op::AllToAll => (len, len),
            _ => (0, len),
        };
        let input = work.allocator.values(format!("input {}", work.id), input)?;
        let output = work.allocator.values(format!("output {}", work.id), output)?;
        let mut calls = Self { work, group, input, output, series: Vec::new(), calls: 0 };
        calls.set_values()?;
        Ok(calls)
    }

    /// Gives this rank's buffers the series, times a factor of its own.
    fn set_values(&mut self) -> Result<()> {
        let seed = mix(self.work.id) ^ self.calls << 8;
        self.series = (0..2 * PERIOD).map(|index| mix(seed ^ (index % PERIOD) as u64) as i32 | 1).collect();
        let own = self.period(0, factor_of(self.group.rank()));
        for values in [&mut self.input, &mut self.output] {
            for part in values.plain.chunks_mut(PERIOD) {
                part.copy_from_slice(&own[..part.len()]);
            }
        }
        if self.work.case.op.has_parts() {
            self.output.plain.fill(0);
        }
        self.input.store()?;
        self.output.store()
    }

    fn period(&self, from: usize, factor: i32) -> Vec<i32> {
        self.series[from % PERIOD..][..PERIOD].iter().map(|value| value.wrapping_mul(factor)).collect()
    }

    /// What the output should hold after `calls` calls.
    fn expected(&self, calls: u64) -> Vec<Stretch> {
        let (rank, size, len) = (self.group.rank(), self.group.size(), self.output.plain.len());
        let part = self.work.case.bytes / size_of::<i32>() / size;
        // The first odd numbers add up to a square.
        let sum = (size * size) as i32;
        let whole = |from, factor| vec![Stretch { place: 0..len, from, factor }];
        let parts = |from| {
            let of = |other| Stretch { place: other * part..(other + 1) * part, from, factor: factor_of(other) };
            (0..size).map(of).collect()
        };
        match self.work.case.op {
            _ if len == 0 => Vec::new(),
            Op::Allreduce => whole(0, sum),
            Op::Reduce if rank == 0 => whole(0, (sum - 1).wrapping_mul(calls as i32).wrapping_add(1)),
            Op::Reduce => whole(0, factor_of(rank)),
            Op::ReduceScatter => whole(rank * part, sum),
            Op::Scatter => whole(rank * part, factor_of(0)),
            Op::Allgather | Op::Gather => parts(0),
            Op::AllToAll => parts(rank * part),
            _ => whole(0, factor_of(0)),
        }
    }
}

fn factor_of(rank: usize) -> i32 {
    2 * rank as i32 + 1
}

#[inline(always)]
fn call<'a>(group: &mut Group, op: Op, input: impl Buffer<'a, i32>, output: impl BufferMut<'a, i32>) -> Result<()> {
    match op {
        Op::Allreduce => group.allreduce(output, Reduce::Sum),
        Op::Reduce => group.reduce(output, Reduce::Sum, 0),
        Op::Broadcast => group.broadcast(output, 0),
        Op::Allgather => group.allgather(input, output),
        Op::Gather => group.gather(input, output, 0),
        Op::ReduceScatter => group.reduce_scatter(input, output, Reduce::Sum),
        Op::Scatter => group.scatter(input, output, 0),
        Op::AllToAll => group.all_to_all(input, output, None, None),
        _ => group.barrier(),
    }
}

impl Traffic for Calls<'_> {
    fn shape(&self) -> Shape {
        let window = (self.work.plan.verify == Verify::All).then_some(1);
        Shape { window, is_round_trip: false, weight: 1, footprint: 4 * self.work.case.bytes, route: None }
    }

    fn most(&mut self, value: u64) -> Result<u64> {
        most(&mut self.group, value)
    }

    fn prepare(&mut self, _: Round) -> Result<()> {
        self.set_values()
    }

    fn run(&mut self, round: Round, laps: &mut Laps) -> Result<()> {
        self.calls += round.count;
        let (op, Self { group, input, output, .. }) = (self.work.case.op, self);
        // These return at their root before the bytes have arrived. Only a long run of them hides that.
        let only_sends = matches!(op, Op::Broadcast | Op::Scatter);
        let await_arrival = |group: &mut Group, must: bool| if only_sends && must { group.barrier() } else { Ok(()) };
        repeat(round, laps, || {
            match input.segment.as_ref().zip(output.segment.as_ref()) {
                Some((input, output)) => call(group, op, input, output),
                None => call(group, op, &input.plain, &mut output.plain),
            }?;
            await_arrival(group, round.count == 1)
        })?;
        await_arrival(group, round.count > 1)
    }

    fn check(&mut self, round: Round) -> Result<()> {
        self.output.load()?;
        for Stretch { place, from, factor } in self.expected(round.count) {
            let expected = self.period(from, factor);
            for (start, found) in place.clone().step_by(PERIOD).zip(self.output.plain[place].chunks(PERIOD)) {
                let [expected, found] = [&expected[..found.len()], found].map(bytemuck::cast_slice);
                if let Some((at, right, found)) = difference(expected, found) {
                    self.work.checker.note(self.calls - 1, Some((4 * start + at, right, found)));
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
