//! Summing `f32`s in place, again and again. Before a round every element is set, and after it every one is checked.

use farwrite::{Group, Reduce, Result};

use super::Work;
use super::check::difference;
use super::collective::{most, repeat};
use super::memory::Values;
use super::pace::{Laps, Round, Shape, Traffic};

/// Each sum multiplies the values by the number of ranks. They start at 2⁻¹⁰⁰, and grow by at most this power of two.
const MOST_GROWTH: f64 = 200.0;
const PERIOD: usize = 251;

pub struct Sums<'a> {
    work: &'a Work<'a>,
    group: Group,
    values: Values<f32>,
    calls: u64,
}

impl<'a> Sums<'a> {
    pub fn new(work: &'a Work<'a>, group: Group) -> Result<Self> {
        let values = work.allocator.values(format!("values {}", work.id), work.case.bytes / size_of::<f32>())?;
        Ok(Self { work, group, values, calls: 0 })
    }

    fn period(&self, value: impl Fn(usize) -> f64) -> Vec<f32> {
        (0..PERIOD.min(self.values.plain.len())).map(|index| (value(index) * 0.5f64.powi(100)) as f32).collect()
    }
}

impl Traffic for Sums<'_> {
    fn shape(&self) -> Shape {
        let window = Some((MOST_GROWTH / (self.group.size() as f64).log2()) as u64);
        Shape { window, is_round_trip: false, weight: 1, footprint: 4 * self.work.case.bytes, route: None }
    }

    fn most(&mut self, value: u64) -> Result<u64> {
        most(&mut self.group, value)
    }

    fn prepare(&mut self, _: Round) -> Result<()> {
        let own = self.period(|index| (index + self.group.rank() + 1) as f64);
        for part in self.values.plain.chunks_mut(PERIOD) {
            part.copy_from_slice(&own[..part.len()]);
        }
        self.values.store()
    }

    fn run(&mut self, round: Round, laps: &mut Laps) -> Result<()> {
        self.calls += round.count;
        repeat(round, laps, || match &self.values.segment {
            Some(segment) => self.group.allreduce(segment, Reduce::Sum),
            None => self.group.allreduce(&mut self.values.plain, Reduce::Sum),
        })
    }

    fn check(&mut self, round: Round) -> Result<()> {
        self.values.load()?;
        let size = self.group.size();
        let growth = (size as f64).powi(round.count as i32 - 1);
        let expected = self.period(|index| (size * index + size * (size + 1) / 2) as f64 * growth);
        // Each addition may round, except among two ranks.
        let tolerance = (size.saturating_sub(2) as u64 * (round.count + 1)) as f32 * f32::EPSILON;
        let is_close = |(found, sum): &(&f32, &f32)| (*found - *sum).abs() <= *sum * tolerance;
        for (start, part) in (0..).step_by(PERIOD).zip(self.values.plain.chunks(PERIOD)) {
            // Counting has no early exit, so it is vectorized.
            if part.iter().zip(&expected).filter(is_close).count() < part.len() {
                let index = part.iter().zip(&expected).take_while(is_close).count();
                let difference = difference(&expected[index].to_ne_bytes(), &part[index].to_ne_bytes());
                let in_buffer = difference.map(|(at, right, found)| (4 * (start + index) + at, right, found));
                self.work.checker.note(self.calls - 1, in_buffer);
                break;
            }
        }
        Ok(())
    }
}
