//! A rank's worker. It follows rank 0's orders, with a thread for each row that it has a part in.

mod follow;
mod nics;
mod pin;
mod pulse;
mod task;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farwrite::{Error, Job, Node, Result, within};

pub use follow::run_for;
pub use pin::check_cpus;

use super::messages::{Member, Order, Outcome, Report};
use super::plan::{Memory, Plan};
use super::post::{self, Mailbox};
use super::{FAREWELL, traffic};
use crate::host::host_name;
use nics::Nics;
use pin::Pinner;
use task::{Remote, Task};

/// How often a worker that has no orders looks at its tasks.
const TICK: Duration = Duration::from_secs(1);

/// A rank's place in the run.
pub struct Seat {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    /// The node that it measures with, and its address.
    pub node: Result<(Node, String)>,
    /// Whether all ranks are on this machine and listen on loopback.
    pub is_on_loopback: bool,
    pub cpus: Option<Vec<usize>>,
    pub join_timeout: Option<Duration>,
    /// How long a driver may take to return.
    pub patience: Duration,
}

/// What a rank's tasks share.
struct Station {
    plan: Plan,
    rank: usize,
    node: Node,
    nics: Nics,
    pinner: Pinner,
    reports: Mailbox<Report>,
}

impl Station {
    fn new(seat: &Seat, plan: &Plan, reports: &Mailbox<Report>) -> Result<(Self, Member)> {
        let (node, address) = seat.node.clone()?;
        traffic::prepare(&node, plan.memory, seat.local_rank)?;
        let nics = Nics::survey(&node, plan, seat)?;
        // The thread that moves GPU memory starts later, and would inherit the one CPU.
        let cpus = seat.cpus.clone().or((plan.memory == Memory::Cuda).then(Vec::new));
        let pinner = Pinner::new(seat, cpus)?;
        let member = Member { host: host_name(), address, nics: nics.list(), ips: nics.ips() };
        Ok((Self { plan: plan.clone(), rank: seat.rank, node, nics, pinner, reports: reports.clone() }, member))
    }
}

/// A worker has a thread of its own, so that a driver that never returns cannot keep its rank from ending.
pub struct WorkerThread {
    pub mailbox: Mailbox<Order>,
    thread: JoinHandle<()>,
}

impl WorkerThread {
    pub fn start(seat: Seat, reports: Mailbox<Report>) -> Result<Self> {
        let (sender, orders) = mpsc::channel();
        let thread = post::spawn("bench-worker", move || {
            let mut worker = Worker::new(seat, reports);
            loop {
                match orders.recv_timeout(TICK) {
                    Ok(Order::End(_)) | Err(mpsc::RecvTimeoutError::Disconnected) => return worker.close(),
                    Ok(order) => worker.obey(order),
                    Err(mpsc::RecvTimeoutError::Timeout) => worker.give_up_stuck_tasks(),
                }
            }
        })?;
        Ok(Self { mailbox: Arc::new(move |order| drop(sender.send(order))), thread })
    }

    pub fn stop(self) {
        (self.mailbox)(Order::End(None));
        wait_for(2 * FAREWELL, || self.thread.is_finished());
    }
}

fn wait_for(limit: Duration, is_over: impl Fn() -> bool) {
    let end = Instant::now() + limit;
    while !is_over() && Instant::now() < end {
        std::thread::sleep(Duration::from_millis(5));
    }
}

struct Worker {
    seat: Seat,
    reports: Mailbox<Report>,
    /// Made when the plan has come.
    station: Option<Arc<Station>>,
    /// The ranks that collectives are among.
    job: Result<Job>,
    tasks: HashMap<u64, Remote>,
}

impl Worker {
    fn new(seat: Seat, reports: Mailbox<Report>) -> Self {
        let job = Err(Error::Protocol("rank 0 has named no group".into()));
        Self { seat, reports, station: None, job, tasks: HashMap::new() }
    }

    fn obey(&mut self, order: Order) {
        match (order, &self.station) {
            (Order::Plan(plan), _) => {
                let (station, member) = match Station::new(&self.seat, &plan, &self.reports) {
                    Ok((station, member)) => (Some(Arc::new(station)), Ok(member)),
                    Err(error) => (None, Err(error.to_string())),
                };
                self.station = station;
                (self.reports)(Report::Hello(member));
            }
            (Order::Group(addresses, place), Some(station)) => {
                self.job = Job::from_addresses(station.node.clone(), place, addresses);
            }
            (Order::Measure(id, case, role), Some(station)) => {
                self.tasks.retain(|_, task| !task.is_finished());
                // A queue that is dropped may wait for the liveness limit with no pulse.
                let excuses =
                    [traffic::set_up_time(&station.plan, case), station.node.config().liveness.unwrap_or_default()];
                let patience = excuses.into_iter().fold(self.seat.patience, Duration::saturating_add);
                match (Task { station: station.clone(), id, case, role, job: self.job.clone() }).start(patience) {
                    Ok(remote) => drop(self.tasks.insert(id, remote)),
                    Err(error) => {
                        (self.reports)(Report::Done(id, Outcome { failure: Some(error.into()), ..Outcome::default() }));
                    }
                }
            }
            (Order::Proceed(id), _) => {
                if let Some(task) = self.tasks.get(&id) {
                    task.proceed();
                }
            }
            (Order::Cancel(id), _) => {
                if let Some(task) = self.tasks.get(&id) {
                    task.cancel();
                }
            }
            _ => {}
        }
    }

    fn give_up_stuck_tasks(&mut self) {
        self.tasks.retain(|_, task| {
            let stuck = task.stuck_after(TICK);
            if let Some(time) = stuck {
                let reason = format!("it has been stuck for {time:?}, probably in a driver");
                eprintln!("farwrite bench: rank {} gives up: {reason}", self.seat.rank);
                (self.reports)(Report::Stuck(reason));
            }
            stuck.is_none()
        });
    }

    /// Ends what is under way, and takes leave of the other ranks, so that they log no loss.
    fn close(self) {
        self.tasks.values().for_each(Remote::cancel);
        wait_for(FAREWELL / 2, || self.tasks.values().all(Remote::is_finished));
        let nodes = self.station.iter().flat_map(|station| station.nics.nodes().chain([&station.node]));
        within(FAREWELL, || nodes.for_each(Node::close));
    }
}
