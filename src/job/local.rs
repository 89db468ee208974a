//! A job whose ranks are threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::launcher::MOST_RANKS;
use super::{Job, address_with_id};
use crate::node::membership::Membership;
use crate::sys::thread::not_started;
use crate::{Config, Error, Node, Result};

impl Job {
    /// Runs `size` ranks as threads of this process, and returns their results in rank order.
    ///
    /// The ranks listen on loopback and use real transports, so `FARWRITE_TRANSPORT` applies.
    ///
    /// ```
    /// let sums = farwrite::Job::local(2, |job| {
    ///     let other = 1 - job.rank();
    ///     job.connect_tx::<u64>(other, 0, 1)?.write_remote(&[job.rank() as u64 + 10])?;
    ///     let mut theirs = [0];
    ///     job.connect_rx::<u64>(other, 0, 1)?.read_remote(&mut theirs)?;
    ///     farwrite::Result::<_>::Ok(theirs[0])
    /// })?;
    /// assert_eq!(sums, [Ok(11), Ok(10)]);
    /// # Ok::<(), farwrite::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If a rank panics, the others are aborted, and the panic goes on from here once they have ended.
    pub fn local<R: Send>(size: usize, rank: impl Fn(Job) -> R + Sync) -> Result<Vec<R>> {
        Self::local_with(size, &Config::default(), rank)
    }

    /// [`Job::local`] with settings. Their rank, size and rendezvous are not used.
    pub fn local_with<R: Send>(size: usize, config: &Config, rank: impl Fn(Job) -> R + Sync) -> Result<Vec<R>> {
        if !(1..=MOST_RANKS).contains(&size) {
            return Err(Error::InvalidArgument(format!("a job has from 1 to {MOST_RANKS} ranks, not {size}")));
        }
        let listen = |rank| {
            let config = Config { rank: Some(rank), size: Some(size), local_rank: Some(rank), ..config.clone() };
            Node::listen_with("127.0.0.1:0", &config)
        };
        let nodes = (0..size).map(listen).collect::<Result<Vec<_>>>()?;
        let addresses: Arc<[String]> = nodes.iter().map(address_with_id).collect();
        let first_panic = Arc::new(OnceLock::new());
        let job = |(rank, node)| {
            let membership = Membership::new(&node, rank, addresses.clone(), true);
            Job::new(node, membership, Some(rank), None, first_panic.clone())
        };
        let jobs: Vec<_> = nodes.into_iter().enumerate().map(job).collect();

        // Weak, so that a rank that drops its job leaves, as a process would.
        let everyone: Vec<_> = jobs.iter().map(|job| Arc::downgrade(&job.0)).collect();
        let abort_all = || {
            for job in everyone.iter().filter_map(std::sync::Weak::upgrade) {
                job.node.abort();
            }
        };
        let run = |job: Job| {
            let number = job.rank();
            let outcome = catch_unwind(AssertUnwindSafe(|| rank(job)));
            if outcome.is_err() {
                first_panic.get_or_init(|| number);
                abort_all();
            }
            outcome
        };
        let mut outcomes = thread::scope(|scope| {
            let start =
                |job: Job| thread::Builder::new().name(format!("rank {}", job.rank())).spawn_scoped(scope, || run(job));
            let threads = jobs.into_iter().map(start).collect::<Result<Vec<_>, _>>().map_err(|cause| {
                abort_all();
                not_started("a rank's", cause)
            })?;
            Ok::<Vec<_>, Error>(threads.into_iter().map(|thread| thread.join().flatten()).collect())
        })?;
        if let Some(&first) = first_panic.get().filter(|&&first| outcomes[first].is_err()) {
            outcomes.swap(0, first);
        }
        Ok(outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect())
    }
}
