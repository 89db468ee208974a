//! Cutting a row into short rounds. The leader chooses each round, and the other ranks follow.
//!
//! A round either times single exchanges or streams. Its length comes from the speed of the one before it, so one that
//! takes far longer has stalled.

use std::time::{Duration, Instant};

use farwrite::{Deadline, Error, GpuRoute, Result, within};

use super::Work;
use super::meter::{Meter, Reading};

/// The time that a round aims at.
const ROUND: Duration = Duration::from_millis(50);
/// The most exchanges in a round that times each.
const MOST_LAPS: u64 = 1 << 14;
/// The fewest messages in a round, and that a half of a row times.
const SHORTEST_ROUND: u64 = 2;
const SHORTEST_HALF: u64 = 4;
/// A soak spends this part of its time on latency.
const SOAK_LAPS_SHARE: u32 = 20;
/// Memory is made, touched and registered at well over this rate.
pub(super) const SET_UP_BYTES_PER_SECOND: f64 = 20e6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Round {
    pub count: u64,
    pub is_stream: bool,
    /// Whether the ranks prepare before it and check after it.
    pub is_checked: bool,
}

impl Round {
    fn encode(self) -> u64 {
        self.count << 2 | u64::from(self.is_stream) << 1 | u64::from(self.is_checked)
    }

    /// Zero ends the row.
    fn decode(word: u64) -> Option<Self> {
        (word != 0).then_some(Self { count: word >> 2, is_stream: word & 2 != 0, is_checked: word & 1 != 0 })
    }
}

/// What the pace must know of some traffic.
pub struct Shape {
    /// Set if every round must be checked, and can have no more than this many messages.
    pub window: Option<u64>,
    /// Whether a lap is a ping-pong.
    pub is_round_trip: bool,
    /// What one message of a stream counts as in the rate.
    pub weight: u64,
    /// The bytes that a check may have to go through.
    pub footprint: usize,
    pub route: Option<GpuRoute>,
}

/// One operation, as every rank of a row runs it. All make the same calls in the same order.
pub trait Traffic {
    fn shape(&self) -> Shape;
    /// Gives every rank the largest of their values, once all have called it.
    fn most(&mut self, value: u64) -> Result<u64>;
    fn prepare(&mut self, round: Round) -> Result<()>;
    /// At the leader it returns when the last byte has arrived.
    fn run(&mut self, round: Round, laps: &mut Laps) -> Result<()>;
    fn check(&mut self, round: Round) -> Result<()>;
}

/// Records the time from each call to the next. A ping-pong calls it just after posting, while its message is in
/// flight, so that reading the clock adds nothing to the round trip.
pub struct Laps {
    ns: Vec<u64>,
    last: Option<Instant>,
}

impl Laps {
    fn new() -> Self {
        // Written once, so that no lap has a page fault in it.
        Self { ns: vec![1; MOST_LAPS as usize], last: None }
    }

    #[inline]
    pub fn lap(&mut self) {
        let now = Instant::now();
        if let Some(last) = self.last.replace(now) {
            self.ns.push((now - last).as_nanos() as u64);
        }
    }
}

/// What only the leading rank has.
pub struct Leader<'a> {
    pub meter: &'a Meter,
    /// Says that this row has come to a point at which it meets those that compete with it.
    pub arrive: &'a dyn Fn(),
    /// Whether they have come to the last such point, after waiting for up to this long.
    pub have_all_arrived: &'a dyn Fn(Duration) -> Result<bool>,
    /// Called when the timed part of a soak starts.
    pub on_soak: &'a dyn Fn(),
}

pub(super) fn run(work: &Work<'_>, traffic: &mut dyn Traffic) -> Result<()> {
    let shape = traffic.shape();
    // Room for a link of 1 MB/s. A peer that fails is noticed long before.
    let limit = Duration::from_secs(60 + (shape.footprint >> 18) as u64);
    let mut player = Player { traffic, laps: Laps::new(), limit };
    let Some(leader) = &work.leader else {
        // The leader may be waiting for other rows to start. If it fails instead, this rank is interrupted.
        while let Some(round) = Round::decode(within(Duration::MAX, || player.traffic.most(0))?) {
            within(limit, || player.play(round))?;
        }
        return Ok(());
    };
    leader.meter.set_route(shape.route);
    let competes = work.plan.competes() && !work.case.op.is_collective();
    let mut pacer = Pacer { player, meter: leader.meter, shape, speeds: [None; 2], first_rounds: [None; 2], competes };
    let wait_for_start = || {
        (leader.arrive)();
        while !(leader.have_all_arrived)(ROUND)? {}
        Ok::<_, Error>(())
    };
    let (warmup, duration) = (work.plan.warmup, work.plan.duration);
    match work.plan.interval {
        None => {
            pacer.warm(false, warmup)?;
            pacer.half(false, duration / 2)?;
            wait_for_start()?;
            pacer.warm(true, warmup)?;
            pacer.half(true, duration / 2)?;
            // The rows that are still being timed must not lose a competitor.
            (leader.arrive)();
            while !(leader.have_all_arrived)(Duration::ZERO)? {
                pacer.warm(true, ROUND / 5)?;
            }
        }
        Some(interval) => {
            pacer.warm(false, Duration::ZERO)?;
            wait_for_start()?;
            pacer.warm(true, warmup)?;
            leader.meter.begin_intervals();
            (leader.on_soak)();
            pacer.soak(duration, interval)?;
        }
    }
    within(limit, || pacer.player.traffic.most(0)).map(drop)
}

struct Player<'a> {
    traffic: &'a mut dyn Traffic,
    laps: Laps,
    limit: Duration,
}

impl Player<'_> {
    /// Returns the time of the traffic, and that which the slowest rank spent on setting and checking bytes.
    fn play(&mut self, round: Round) -> Result<(Duration, Duration)> {
        // A round may never wait, and must still notice a cancellation and show that its thread is alive.
        Deadline::after(Duration::MAX).check(String::new)?;
        let mut excused = Duration::ZERO;
        if round.is_checked {
            excused += self.all_do(|traffic| traffic.prepare(round))?;
        }
        self.laps.ns.clear();
        self.laps.last = None;
        let start = Instant::now();
        self.traffic.run(round, &mut self.laps)?;
        let took = start.elapsed();
        if round.is_checked {
            // A rank that is only written to learns here that all has arrived.
            self.traffic.most(0)?;
            excused += self.all_do(|traffic| traffic.check(round))?;
        }
        Ok((took, excused))
    }

    fn all_do(&mut self, chore: impl FnOnce(&mut dyn Traffic) -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        chore(self.traffic)?;
        self.traffic.most(start.elapsed().as_nanos() as u64).map(Duration::from_nanos)
    }
}

#[derive(Clone, Copy)]
struct Speed {
    /// For each message of the last round.
    seconds: f64,
    /// The most messages that a round has had.
    longest: u64,
}

/// What a round is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Warmup,
    Half,
    Soak,
}

struct Pacer<'a> {
    player: Player<'a>,
    meter: &'a Meter,
    shape: Shape,
    /// Of single exchanges, and of the stream.
    speeds: [Option<Speed>; 2],
    /// Likewise the first round's count and time, until a second has run.
    first_rounds: [Option<(u64, Duration)>; 2],
    /// Other rows gain whenever this one rests, so the rates add up only if its rests are charged too.
    competes: bool,
}

impl Pacer<'_> {
    /// How many messages would take `time`, within what a round may have.
    fn fit(&self, is_stream: bool, time: Duration) -> u64 {
        let count = self.speeds[usize::from(is_stream)]
            .map_or(0, |speed| ((time.as_secs_f64() / speed.seconds) as u64).min(4 * speed.longest));
        let count = if is_stream { count } else { count.min(MOST_LAPS) };
        count.max(SHORTEST_ROUND).min(self.shape.window.unwrap_or(u64::MAX))
    }

    fn expected(&self, is_stream: bool, count: u64) -> Option<Duration> {
        self.speeds[usize::from(is_stream)].map(|speed| Duration::from_secs_f64(speed.seconds * count as f64))
    }

    fn warm(&mut self, is_stream: bool, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        loop {
            let count = self.fit(is_stream, ROUND.min(time_until(end)));
            self.lead(Round { count, is_stream, is_checked: false }, Purpose::Warmup)?;
            if time_until(end).is_zero() {
                return Ok(());
            }
        }
    }

    fn half(&mut self, is_stream: bool, time: Duration) -> Result<()> {
        let (end, mut done) = (Instant::now() + time, 0);
        loop {
            let left = time_until(end);
            let count = self.fit(is_stream, if left < ROUND * 3 / 2 { left } else { ROUND });
            done += count;
            let is_last = done >= SHORTEST_HALF && self.expected(is_stream, count + 1) >= Some(left);
            self.lead(Round { count, is_stream, is_checked: is_last }, Purpose::Half)?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Streams, with a few single exchanges between rounds, and checks once in each interval.
    fn soak(&mut self, time: Duration, interval: Duration) -> Result<()> {
        let (end, round) = (Instant::now() + time, ROUND.min(interval / 10));
        let (mut last_check, mut next_laps) = (Instant::now(), Instant::now());
        loop {
            // On a slow link even the fewest take longer than their share of one round.
            let began = Instant::now();
            if began >= next_laps {
                let count = self.fit(false, round / SOAK_LAPS_SHARE);
                self.lead(Round { count, is_stream: false, is_checked: false }, Purpose::Soak)?;
                next_laps = began + (began.elapsed() * SOAK_LAPS_SHARE).min(10 * interval);
            }
            let count = self.fit(true, round);
            // After a stall, the last round says nothing of the next.
            let is_last = self.expected(true, count).min(Some(round)) >= Some(time_until(end));
            let is_checked = is_last || last_check.elapsed() >= interval;
            self.lead(Round { count, is_stream: true, is_checked }, Purpose::Soak)?;
            if is_last {
                return Ok(());
            }
            if is_checked {
                last_check = Instant::now();
            }
        }
    }

    /// Takes the speed of a round whose traffic `took` so long, and which took `in_all` without its checks.
    fn learn(&mut self, round: Round, took: Duration, in_all: Duration) {
        let kind = usize::from(round.is_stream);
        let longest = self.speeds[kind].map_or(0, |speed| speed.longest).max(round.count);
        let speed = Speed { seconds: took.as_secs_f64().max(1e-9) / round.count as f64, longest };
        if self.speeds[kind].replace(speed).is_none() {
            let set_up = Duration::from_secs_f64(self.shape.footprint as f64 / SET_UP_BYTES_PER_SECOND);
            self.first_rounds[kind] = Some((round.count, in_all.saturating_sub(set_up)));
        } else if let Some((count, time)) = self.first_rounds[kind].take() {
            self.meter.look_back(time, Duration::from_secs_f64(speed.seconds * count as f64));
        }
    }

    fn lead(&mut self, mut round: Round, purpose: Purpose) -> Result<()> {
        round.is_checked |= self.shape.window.is_some();
        let began = Instant::now();
        // Checking goes at well over 100 MB/s.
        let allowance = Duration::from_nanos(if round.is_checked { 10 * self.shape.footprint as u64 } else { 0 });
        self.meter.begin(began, self.expected(round.is_stream, round.count), allowance);
        let player = &mut self.player;
        let (took, excused) =
            within(player.limit, || player.traffic.most(round.encode()).and_then(|_| player.play(round)))?;
        let now = Instant::now();

        self.learn(round, took, (now - began).saturating_sub(excused));

        let (messages, own_time) =
            if round.is_stream { (round.count * self.shape.weight, took) } else { Default::default() };
        let is_rated = purpose == Purpose::Soak || purpose == Purpose::Half && round.is_stream;
        let reading = Reading {
            laps: if purpose == Purpose::Warmup { &[] } else { &self.player.laps.ns },
            per_lap: if self.shape.is_round_trip { 2 } else { 1 },
            rated: is_rated.then_some((messages, if self.competes { now - began } else { own_time })),
            excused,
        };
        self.meter.end(now, &reading);
        Ok(())
    }
}

fn time_until(end: Instant) -> Duration {
    end.saturating_duration_since(Instant::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Idle;

    impl Traffic for Idle {
        fn shape(&self) -> Shape {
            Shape { window: None, is_round_trip: false, weight: 1, footprint: 20_000_000, route: None }
        }

        fn most(&mut self, value: u64) -> Result<u64> {
            Ok(value)
        }

        fn prepare(&mut self, _: Round) -> Result<()> {
            Ok(())
        }

        fn run(&mut self, _: Round, _: &mut Laps) -> Result<()> {
            Ok(())
        }

        fn check(&mut self, _: Round) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_stall_in_the_first_round_shows_after_the_second_but_setting_up_does_not() {
        for (first, stall_ns) in [(2, 0), (7, 5_000_000_000)] {
            let (meter, player) =
                (&Meter::new(), Player { traffic: &mut Idle, laps: Laps::new(), limit: Duration::MAX });
            let mut pacer = Pacer {
                player,
                meter,
                shape: Idle.shape(),
                speeds: [None; 2],
                first_rounds: [None; 2],
                competes: false,
            };
            for time in [first, 1].map(Duration::from_secs) {
                pacer.learn(Round { count: 2, is_stream: true, is_checked: false }, time, time);
            }
            assert_eq!(meter.whole().max_ns, stall_ns);
        }
    }
}
