//! One rank's part in one row, from connecting to reporting.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farwrite::{Deadline, Job, Node, Peer, Result};

use super::Station;
use super::pulse::Pulse;
use crate::bench::counters::Source;
use crate::bench::messages::{Cause, Failure, Outcome, Path, Report, Role, Sample};
use crate::bench::plan::Case;
use crate::bench::post::spawn;
use crate::bench::traffic::{self, Allocator, Checker, Leader, Meter, Work};

pub struct Task {
    pub station: Arc<Station>,
    pub id: u64,
    pub case: Case,
    pub role: Role,
    pub job: Result<Job>,
}

/// The worker's hold on a task that runs.
pub struct Remote {
    thread: JoinHandle<()>,
    start: mpsc::Sender<()>,
    pulse: Arc<Pulse>,
    /// How long it has had no pulse, and may have none. Ticks are counted, so a process that was stopped is not stuck.
    silence: Duration,
    patience: Duration,
}

impl Remote {
    pub fn proceed(&self) {
        let _ = self.start.send(());
    }

    pub fn cancel(&self) {
        self.pulse.cancel();
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Notes that a `tick` has passed. If the task is stuck, it says for how long.
    pub fn stuck_after(&mut self, tick: Duration) -> Option<Duration> {
        let is_alive = self.pulse.has_beaten() || self.is_finished();
        self.silence = if is_alive { Duration::ZERO } else { self.silence + tick };
        Some(self.silence).filter(|&silence| silence > self.patience)
    }
}

impl Task {
    pub fn start(self, patience: Duration) -> Result<Remote> {
        let ((start, starts), pulse) = (mpsc::channel(), Arc::<Pulse>::default());
        let own_pulse = pulse.clone();
        let thread = spawn("bench-row", move || {
            let run = || own_pulse.run(|| self.run(&starts));
            // Rank 0 waits for an outcome, whatever happens here.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run))
                .unwrap_or_else(|_| Err(Failure { text: "its thread panicked".into(), cause: Cause::Local }));
            let outcome = outcome.unwrap_or_else(|failure| Outcome { failure: Some(failure), ..Outcome::default() });
            self.report(Report::Done(self.id, outcome));
        })?;
        Ok(Remote { thread, start, pulse, silence: Duration::ZERO, patience })
    }

    fn report(&self, report: Report) {
        (self.station.reports)(report);
    }

    /// The node to measure with, the peer whose path stands for the row, and whether this rank leads.
    fn connect(&self) -> Result<(&Node, Peer, bool)> {
        let station = &*self.station;
        match &self.role {
            Role::Pair { leads, nic, other: (rank, address), .. } => {
                let node = nic.and_then(|nic| station.nics.node(nic)).unwrap_or(&station.node);
                let peer = node.connect_known(address)?;
                peer.set_label(format!("rank {rank}"));
                Ok((node, peer, *leads))
            }
            Role::Collective => {
                let job = self.job.clone()?;
                let other = if job.rank() == 0 { job.size() - 1 } else { (job.rank() + 1) % job.size() };
                Ok((&station.node, job.peer(other)?, job.rank() == 0))
            }
        }
    }

    fn run(&self, starts: &mpsc::Receiver<()>) -> Result<Outcome, Failure> {
        let Self { station, id, .. } = self;
        let began = Instant::now();
        let (node, peer, leads) = self.connect().map_err(|error| {
            let failure = Failure::from(error);
            Failure { cause: failure.cause.max(Cause::Link), ..failure }
        })?;
        let connecting = began.elapsed();
        let (rails_before, source) = (peer.rails()?, station.nics.counters_of(&peer));
        self.report(Report::Path(*id, station.nics.path_to(&peer, &rails_before)));
        let counters_before = source.as_ref().map(Source::read);

        let meter = Arc::new(Meter::new());
        // Started before this thread is pinned, so that it has other CPUs to run on.
        let sampler = station.plan.interval.filter(|_| leads).map(|interval| self.sample(interval, &meter, &source));
        let (soak, sampler) = sampler.transpose()?.unzip();
        let competes = station.plan.competes() && !self.case.op.is_collective();
        let arrive = || {
            if competes {
                self.report(Report::Arrived(*id));
            }
        };
        let have_all_arrived = |limit| {
            Deadline::after(Duration::MAX).check(String::new)?;
            Ok(!competes || starts.recv_timeout(limit).is_ok())
        };
        let nic = if let Role::Pair { nic, .. } = self.role { nic } else { None };
        let on_soak = || {
            if let Some(soak) = &soak {
                let _ = soak.send(Instant::now());
            }
        };
        let tell = |wrong| self.report(Report::Wrong(*id, wrong));
        let checker = Checker::new(station.rank, &tell);
        let work = Work {
            id: *id,
            plan: &station.plan,
            case: self.case,
            allocator: &Allocator::new(node, station.plan.memory, station.nics.gpu(nic)),
            checker: &checker,
            leader: leads.then_some(Leader {
                meter: &meter,
                arrive: &arrive,
                have_all_arrived: &have_all_arrived,
                on_soak: &on_soak,
            }),
        };
        let ended = self.move_bytes(&work, &peer);
        drop(soak);
        let _ = sampler.map(JoinHandle::join);

        let path = station.nics.path_to(&peer, &rails_before);
        let fallback = path.fallback.or_else(|| self.fallback_of_any_link());
        self.report(Report::Path(*id, Path { fallback, ..path }));
        Ok(Outcome {
            timings: leads.then(|| meter.whole()),
            counters: source.zip(counters_before).and_then(|(source, before)| source.read().since(&before)),
            connecting,
            wrong_messages: checker.wrong_messages(),
            failure: ended.err().map(Failure::from),
        })
    }

    /// A collective uses more links than the one that stands for its row.
    fn fallback_of_any_link(&self) -> Option<String> {
        let Role::Collective = self.role else { return None };
        self.station.node.peers().iter().find_map(|peer| {
            let reason = peer.fallback_reason()?;
            Some(format!("between rank {} and {}: {reason}", self.station.rank, peer.host()))
        })
    }

    fn move_bytes(&self, work: &Work<'_>, peer: &Peer) -> Result<()> {
        if !matches!(self.role, Role::Pair { crowd: 2.., .. }) {
            self.station.pinner.pin(peer);
        }
        match self.role {
            Role::Pair { crowd, .. } => traffic::between(work, peer, crowd),
            Role::Collective => {
                let job = self.job.clone()?;
                traffic::among(work, job.group(&(0..job.size()).collect::<Vec<_>>(), self.id)?)
            }
        }
    }

    /// Starts the thread that reports a soak's intervals. It is sent the soak's start, and ends with that channel.
    fn sample(
        &self,
        interval: Duration,
        meter: &Arc<Meter>,
        source: &Option<Source>,
    ) -> Result<(mpsc::Sender<Instant>, JoinHandle<()>)> {
        let (id, reports, meter, source) = (self.id, self.station.reports.clone(), meter.clone(), source.clone());
        let (sender, soak) = mpsc::channel::<Instant>();
        let thread = spawn("bench-sampler", move || {
            let Ok(start) = soak.recv() else { return };
            let (mut from, mut before) = (Duration::ZERO, source.as_ref().map(Source::read));
            loop {
                let next = interval.mul_f64(start.elapsed().div_duration_f64(interval).floor() + 1.0);
                let waited = soak.recv_timeout(next.saturating_sub(start.elapsed()));
                let is_over = waited != Err(mpsc::RecvTimeoutError::Timeout);
                let until = if is_over { start.elapsed() } else { next };
                if is_over && until < from + interval / 2 {
                    return;
                }
                let sample = meter.take_interval(Instant::now()).map(|timings| {
                    let now = source.as_ref().map(Source::read);
                    let counters = now.as_ref().zip(before.as_ref()).and_then(|(now, before)| now.since(before));
                    before = now;
                    Sample {
                        span: [std::mem::replace(&mut from, until), until],
                        timings,
                        counters,
                        whole: meter.whole(),
                    }
                });
                reports(Report::Interval(id, sample.map(Box::new)));
                if is_over {
                    return;
                }
            }
        })?;
        Ok((sender, thread))
    }
}
