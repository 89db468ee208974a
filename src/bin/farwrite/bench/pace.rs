//! How long to run, and what the clock saw.

use std::time::{Duration, Instant};

use farwrite::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::args::Plan;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Timings {
    /// The least, and the 50th, 99th and 99.9th percentiles.
    pub latency_ns: [u64; 4],
    pub per_second: f64,
    pub verified: bool,
    pub route: Option<farwrite::GpuRoute>,
}

/// Records the time from each call to the next. A ping-pong calls it just after posting, while its message is in
/// flight, so that reading the clock adds nothing to the round trip.
pub struct Laps {
    histogram: Histogram<u64>,
    last: Option<Instant>,
}

impl Laps {
    pub fn new() -> Self {
        Self { histogram: Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid"), last: None }
    }

    #[inline]
    pub fn lap(&mut self) {
        let now = Instant::now();
        if let Some(last) = self.last.replace(now) {
            self.histogram.saturating_record((now - last).as_nanos() as u64);
        }
    }

    /// Starts a lap, and records nothing of the time since the last.
    pub fn restart(&mut self) {
        self.last = Some(Instant::now());
    }

    /// The latencies, where a lap was `per_lap` of them.
    pub fn latency_ns(&self, per_lap: u64) -> [u64; 4] {
        [0.0, 0.5, 0.99, 0.999].map(|quantile| self.histogram.value_at_quantile(quantile) / per_lap)
    }
}

/// Runs `round` with growing counts for the warm-up, and then for half the plan's duration. Returns the timed rate.
///
/// `agree` turns the leader's count into everyone's, and 0 ends the run. `round` returns the time to count.
pub fn run(
    plan: &Plan,
    laps: &mut Laps,
    mut agree: impl FnMut(u64) -> Result<u64>,
    mut round: impl FnMut(u64, &mut Laps) -> Result<Duration>,
) -> Result<f64> {
    let (mut count, mut is_warm, mut done, mut spent) = (2, false, 0, Duration::ZERO);
    loop {
        count = agree(count)?;
        if count == 0 {
            return Ok(done as f64 / spent.as_secs_f64().max(1e-9));
        }
        laps.last = None;
        let took = round(count, laps)?;
        (done, spent) = (done + count, spent + took);
        let fit = |time: Duration| (time.as_secs_f64() / took.as_secs_f64().max(1e-9) * count as f64) as u64;
        count = if !is_warm && spent < plan.warmup {
            fit(plan.warmup - spent).clamp(2, 4 * count)
        } else if !std::mem::replace(&mut is_warm, true) {
            laps.histogram.reset();
            (done, spent) = (0, Duration::ZERO);
            fit(plan.duration / 2).max(4)
        } else if spent < plan.duration / 4 {
            fit(plan.duration / 2 - spent).max(4)
        } else {
            0
        };
    }
}
