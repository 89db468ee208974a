//! What the leader's clock saw, in the whole row and in the current interval of a soak.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use farwrite::GpuRoute;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// A round has stalled once it has taken this many times as long as it should, and `SHORTEST_STALL` more.
const STALL_FACTOR: u32 = 4;
const SHORTEST_STALL: Duration = Duration::from_millis(100);
/// Checks that take this much more than `STALL_FACTOR` times their allowance have stalled too.
const CHECK_SLACK: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Timings {
    /// The least, and the 50th, 99th and 99.9th percentiles. An interval may have none.
    pub latency_ns: Option<[u64; 4]>,
    /// The longest exchange or stall.
    pub max_ns: u64,
    pub per_second: f64,
    pub route: Option<GpuRoute>,
    /// The time that all rounds took, timed or not.
    pub busy: Duration,
}

/// A round that has ended.
pub struct Reading<'a> {
    /// The time of each exchange, if the round is one of those that are timed.
    pub laps: &'a [u64],
    /// How many latencies a lap is.
    pub per_lap: u64,
    /// The messages that count towards the rate, and the time that they are charged.
    pub rated: Option<(u64, Duration)>,
    /// The part of the round that was spent on setting and checking bytes.
    pub excused: Duration,
}

struct Tally {
    laps: Histogram<u64>,
    worst: Duration,
    messages: u64,
    spent: Duration,
}

impl Tally {
    fn new() -> Self {
        let laps = Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid");
        Self { laps, worst: Duration::ZERO, messages: 0, spent: Duration::ZERO }
    }
}

/// The round that is under way.
struct Current {
    began: Instant,
    /// What the round before it promises.
    expected: Option<Duration>,
    /// What its checks may take.
    allowance: Duration,
    /// The part of a stall that earlier intervals have been charged.
    charged: Duration,
}

impl Current {
    fn stall(&self, took: Duration) -> Option<Duration> {
        stall(took, self.expected?)
    }
}

/// By how much a round that has taken `took` is late, if that is a stall.
fn stall(took: Duration, expected: Duration) -> Option<Duration> {
    (took > expected.saturating_mul(STALL_FACTOR).saturating_add(SHORTEST_STALL)).then(|| took - expected)
}

struct State {
    whole: Tally,
    interval: Tally,
    current: Option<Current>,
    route: Option<GpuRoute>,
    busy: Duration,
}

/// The measuring thread feeds it between rounds. In a soak another thread reads it, so that a stall is seen as it
/// lasts.
pub struct Meter(Mutex<State>);

impl Meter {
    pub fn new() -> Self {
        let (whole, interval) = (Tally::new(), Tally::new());
        Self(Mutex::new(State { whole, interval, current: None, route: None, busy: Duration::ZERO }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub(super) fn set_route(&self, route: Option<GpuRoute>) {
        self.state().route = route;
    }

    pub(super) fn begin(&self, began: Instant, expected: Option<Duration>, allowance: Duration) {
        self.state().current = Some(Current { began, expected, allowance, charged: Duration::ZERO });
    }

    pub(super) fn end(&self, now: Instant, reading: &Reading<'_>) {
        let state = &mut *self.state();
        let current = state.current.take().expect("a round has begun");
        let took = now - current.began;
        let excused = Some(reading.excused).filter(|&time| time <= current.allowance * STALL_FACTOR + CHECK_SLACK);
        let stall = current.stall(took.saturating_sub(excused.unwrap_or_default())).unwrap_or_default();
        let longest_lap = Duration::from_nanos(reading.laps.iter().copied().max().unwrap_or(0));
        state.busy += took;
        for (tally, charged) in [(&mut state.whole, Duration::ZERO), (&mut state.interval, current.charged)] {
            for lap in reading.laps {
                tally.laps.saturating_record(lap / reading.per_lap);
            }
            tally.worst = tally.worst.max(longest_lap).max(stall);
            if let Some((messages, spent)) = reading.rated {
                tally.messages += messages;
                tally.spent += spent.max(stall).saturating_sub(charged);
            }
        }
    }

    /// Judges a round that had none before it, now that the next has shown what it should have taken.
    pub(super) fn look_back(&self, took: Duration, expected: Duration) {
        let whole = &mut self.state().whole;
        whole.worst = whole.worst.max(stall(took, expected).unwrap_or_default());
    }

    /// Forgets the warm-up of a soak.
    pub(super) fn begin_intervals(&self) {
        self.state().interval = Tally::new();
    }

    /// Ends the interval, unless nothing has arrived in it and nothing is late.
    pub fn take_interval(&self, now: Instant) -> Option<Timings> {
        let state = &mut *self.state();
        if let Some(current) = &mut state.current
            && let Some(stall) = current.stall((now - current.began).saturating_sub(current.allowance))
        {
            let waited = stall + current.allowance;
            state.interval.spent += waited.saturating_sub(std::mem::replace(&mut current.charged, waited));
            for tally in [&mut state.whole, &mut state.interval] {
                tally.worst = tally.worst.max(stall);
            }
        }
        if state.interval.spent.is_zero() {
            return None;
        }
        let interval = std::mem::replace(&mut state.interval, Tally::new());
        Some(state.timings(&interval))
    }

    pub fn whole(&self) -> Timings {
        let state = self.state();
        let stalled = state.current.as_ref().map_or(Duration::ZERO, |current| current.charged);
        let per_second = state.whole.messages as f64 / (state.whole.spent + stalled).as_secs_f64().max(1e-9);
        Timings { per_second, ..state.timings(&state.whole) }
    }
}

impl State {
    fn timings(&self, tally: &Tally) -> Timings {
        let quantiles = [0.0, 0.5, 0.99, 0.999].map(|quantile| tally.laps.value_at_quantile(quantile));
        Timings {
            latency_ns: (!tally.laps.is_empty()).then_some(quantiles),
            // The histogram rounds up.
            max_ns: (tally.worst.as_nanos() as u64).max(quantiles[3]),
            per_second: tally.messages as f64 / tally.spent.as_secs_f64().max(1e-9),
            route: self.route,
            busy: self.busy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn stream(messages: u64, spent: Duration, excused: Duration) -> Reading<'static> {
        Reading { laps: &[], per_lap: 1, rated: Some((messages, spent)), excused }
    }

    #[test]
    fn a_stall_shows_while_it_lasts_and_is_charged_once() {
        let (meter, start) = (Meter::new(), Instant::now());
        meter.begin(start, Some(50 * MS), Duration::ZERO);
        for second in 1..=3 {
            let interval = meter.take_interval(start + second * 1000 * MS).unwrap();
            assert_eq!((interval.per_second, interval.max_ns), (0.0, u64::from(second * 1000 - 50) * 1_000_000));
        }
        meter.end(start + 3050 * MS, &stream(305, 3050 * MS, Duration::ZERO));
        assert_eq!(meter.take_interval(start + 4000 * MS).unwrap().per_second, 3050.0);
        assert_eq!((meter.whole().per_second.round(), meter.whole().max_ns), (100.0, 3_000_000_000));
    }

    #[test]
    fn a_stall_that_has_not_ended_lowers_the_whole_rate() {
        let (meter, start) = (Meter::new(), Instant::now());
        meter.begin(start, None, Duration::ZERO);
        meter.end(start + 1000 * MS, &stream(100, 1000 * MS, Duration::ZERO));
        meter.begin(start, Some(50 * MS), Duration::ZERO);
        meter.take_interval(start + 3050 * MS);
        assert_eq!(meter.whole().per_second, 25.0);
    }

    #[test]
    fn a_rank_that_freezes_while_it_checks_has_stalled() {
        let (meter, start) = (Meter::new(), Instant::now());
        meter.begin(start, Some(MS), 160 * MS);
        meter.end(start + 3001 * MS, &stream(2, MS, 3000 * MS));
        assert_eq!(meter.whole().max_ns, 3_000_000_000);
    }

    #[test]
    fn a_long_message_and_a_long_check_are_no_stall() {
        let (meter, start) = (Meter::new(), Instant::now());
        meter.begin(start, Some(3000 * MS), Duration::ZERO);
        assert!(meter.take_interval(start + 2000 * MS).is_none());
        meter.end(start + 4000 * MS, &stream(2, 4000 * MS, Duration::ZERO));
        meter.begin(start, Some(MS), 5000 * MS);
        meter.end(start + 5000 * MS, &stream(2, MS, 4999 * MS));
        assert_eq!(meter.whole().max_ns, 0);
    }
}
