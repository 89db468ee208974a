//! `allreduce`, which every rank takes part in.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use farwrite::{Error, Group, Job, Reduce, Result, Segment};

use super::args::Plan;
use super::memory::Memory;
use super::pace::{self, Laps, Timings};

const GROUP: u32 = 1;
/// Each sum multiplies the values by the number of ranks. They start at 2⁻¹⁰⁰, and grow by at most this power of two.
const MOST_GROWTH: f64 = 200.0;
const PERIOD: usize = 251;

pub fn measure(job: &Job, plan: &Plan, bytes: usize) -> Result<Timings> {
    let len = bytes / size_of::<f32>();
    if plan.memory == Memory::Own {
        return sum_repeatedly(job, plan, len, None);
    }
    let segment = plan.memory.publish::<f32>(job, "values", len);
    let mut failures = [i32::from(segment.is_err())];
    job.allreduce(&mut failures, Reduce::Sum)?;
    let segment = segment?;
    let timings = match failures {
        [0] => sum_repeatedly(job, plan, len, Some(&segment)),
        _ => Err(Error::Unavailable("another rank could not allocate its memory".into())),
    };
    job.pool().release("values").and(timings)
}

/// Sums `f32`s in place, in runs. Before a run every element is set, and after it every one is checked.
fn sum_repeatedly(job: &Job, plan: &Plan, len: usize, segment: Option<&Segment<f32>>) -> Result<Timings> {
    let group = RefCell::new(job.group(&(0..job.size()).collect::<Vec<_>>(), GROUP.into())?);
    let longest_run = (MOST_GROWTH / (job.size().max(2) as f64).log2()) as u64;
    let mut sums = Sums { values: vec![0.0; len], segment, verified: true };
    let agree = |count: u64| {
        let mut count = [if job.rank() == 0 { count as i64 } else { 0 }];
        group.borrow_mut().allreduce(&mut count, Reduce::Sum).map(|()| count[0] as u64)
    };
    let mut timed = |has_laps: bool| {
        let mut laps = Laps::new();
        let rate = pace::run(plan, &mut laps, agree, |count, laps| {
            let mut took = Duration::ZERO;
            for done in (0..count).step_by(longest_run as usize) {
                let laps = has_laps.then_some(&mut *laps);
                took += sums.run(&mut group.borrow_mut(), longest_run.min(count - done), laps)?;
            }
            Ok(took)
        });
        rate.map(|rate| (laps.latency_ns(1), rate))
    };
    let (latency_ns, per_second) = (timed(true)?.0, timed(false)?.1);
    let mut wrong = [i32::from(!sums.verified)];
    group.borrow_mut().allreduce(&mut wrong, Reduce::Max)?;
    Ok(Timings { latency_ns, per_second, verified: wrong == [0], route: None })
}

/// The buffer is `segment` if there is one, and otherwise `values`.
struct Sums<'a> {
    values: Vec<f32>,
    segment: Option<&'a Segment<f32>>,
    verified: bool,
}

impl Sums<'_> {
    fn run(&mut self, group: &mut Group, calls: u64, mut laps: Option<&mut Laps>) -> Result<Duration> {
        let (rank, size) = (group.rank(), group.size());
        let start_of = |index: usize, rank: usize| (index + rank + 1) as f64 * 0.5f64.powi(100);
        let period = |value: &dyn Fn(usize) -> f64| {
            (0..PERIOD.min(self.values.len())).map(|index| value(index) as f32).collect()
        };
        let own: Vec<f32> = period(&|index| start_of(index, rank));
        let growth = (size as f64).powi(calls as i32 - 1);
        let expected: Vec<f32> = period(&|index| (0..size).map(|rank| start_of(index, rank)).sum::<f64>() * growth);
        for part in self.values.chunks_mut(PERIOD) {
            part.copy_from_slice(&own[..part.len()]);
        }
        if let Some(segment) = self.segment {
            segment.copy_from(0, &self.values)?;
        }
        group.barrier()?;

        let start = Instant::now();
        if let Some(laps) = &mut laps {
            laps.restart();
        }
        for _ in 0..calls {
            match self.segment {
                Some(segment) => group.allreduce(segment, Reduce::Sum)?,
                None => group.allreduce(&mut self.values, Reduce::Sum)?,
            }
            if let Some(laps) = &mut laps {
                laps.lap();
            }
        }
        let took = start.elapsed();

        if let Some(segment) = self.segment {
            segment.copy_to(0, &mut self.values)?;
        }
        // Each addition may round, except among two ranks.
        let tolerance = (size.saturating_sub(2) as u64 * (calls + 1)) as f32 * f32::EPSILON;
        for part in self.values.chunks(PERIOD) {
            let is_close = |(found, sum): (&f32, &f32)| (found - sum).abs() <= sum * tolerance;
            self.verified &= part.iter().zip(&expected).filter(|&pair| is_close(pair)).count() == part.len();
        }
        Ok(took)
    }
}
