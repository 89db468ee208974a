//! A dissemination barrier over channels.
//!
//! In round `k` a rank signals the rank `2^k` after it and waits for the one `2^k` before it. After the last round it
//! has heard, through others, from everyone.

use super::Job;
use super::waits::await_message;
use crate::node::membership::{Loss, job_closed};
use crate::{Deadline, Error, ErrorKind, Receiver, Result, Sender, tags};

/// One rank's state, which lasts from one call to the next so that a call that timed out can be resumed.
pub(super) struct Barrier {
    rounds: Vec<Round>,
    /// The round that the current barrier has reached, and whether its signal has gone.
    round: usize,
    signalled: bool,
    failure: Option<Error>,
}

struct Round {
    to: usize,
    from: usize,
    /// How many barriers `from` is known to have come to.
    arrivals: u64,
    sender: Option<Sender<u8>>,
    receiver: Option<Receiver<u8>>,
}

impl Barrier {
    pub fn new(rank: usize, size: usize) -> Self {
        let round = |distance| Round {
            to: (rank + distance) % size,
            from: (rank + size - distance) % size,
            arrivals: 0,
            sender: None,
            receiver: None,
        };
        let distances = (0..size.next_power_of_two().ilog2()).map(|round| 1 << round);
        Self { rounds: distances.map(round).collect(), round: 0, signalled: false, failure: None }
    }

    pub fn wait(&mut self, job: &Job) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        job.membership().check()?;
        let (deadline, passed) = (job.node().deadline(), job.0.everyone.calls());
        // A caller that tries again and again may never wait long enough for a glance.
        if self.signalled {
            self.glance(job).or_else(|error| if error.kind() == ErrorKind::Timeout { Ok(()) } else { Err(error) })?;
        }
        while let Some(round) = self.rounds.get_mut(self.round) {
            if !self.signalled {
                match round.signal(job) {
                    // It may have left because it learnt of another's loss. What we receive tells who went first.
                    Err(error) if !is_gone(&error, job) => return Err(in_barrier(error, round.to)),
                    _ => self.signalled = true,
                }
            }
            while self.rounds[self.round].arrivals == passed {
                if !self.listen(job, self.round, Some(&deadline))? {
                    self.glance(job)?;
                }
            }
            (self.round, self.signalled) = (self.round + 1, false);
        }
        self.round = 0;
        job.0.everyone.count_call();
        Ok(())
    }

    /// Takes what has come in every round, and fails if some rank can never come.
    fn glance(&mut self, job: &Job) -> Result<()> {
        let obstacle = job.0.everyone.obstacle();
        for index in 0..self.rounds.len() {
            while self.listen(job, index, None)? {}
        }
        let has_heard_all = self.rounds.iter().all(|round| round.arrivals > job.0.everyone.calls());
        obstacle.filter(|_| !has_heard_all).map_or(Ok(()), |loss| Err(self.fail(job, loss)))
    }

    /// Takes a round's next signal, waiting a little if there is a `deadline`, and says whether there was one.
    fn listen(&mut self, job: &Job, index: usize, deadline: Option<&Deadline>) -> Result<bool> {
        let round = &mut self.rounds[index];
        let (from, has_come) = (round.from, round.arrivals > job.0.everyone.calls());
        let reason = match round.receive(job, deadline) {
            Ok(heard) => return Ok(heard),
            Err(error) if !is_gone(&error, job) => return Err(in_barrier(error, from)),
            Err(_) if has_come => return Ok(false),
            Err(Error::PeerLost { reason, .. }) => reason,
            Err(_) => "it left the job without coming to the barrier".into(),
        };
        Err(self.fail(job, job.0.everyone.blame(from, reason)))
    }

    /// Fails this and every later barrier, here and at every other rank.
    fn fail(&mut self, job: &Job, loss: Loss) -> Error {
        job.0.everyone.fail(loss.clone());
        self.close();
        self.failure.insert(job.lost(loss)).clone()
    }

    pub fn close(&mut self) {
        for sender in self.rounds.drain(..).filter_map(|round| round.sender) {
            sender.close_in_background();
        }
        self.failure = Some(job_closed());
    }
}

impl Round {
    /// A rank is at most one barrier ahead of another, so the ring always has room.
    fn signal(&mut self, job: &Job) -> Result<()> {
        let sender = match &mut self.sender {
            Some(sender) => sender,
            unset => unset.insert(job.0.everyone.peer(&job.peer(self.to)?)?.connect_tx(tags::BARRIER, 0)?),
        };
        sender.write_remote(&[])
    }

    fn receive(&mut self, job: &Job, deadline: Option<&Deadline>) -> Result<bool> {
        let receiver = match &mut self.receiver {
            Some(receiver) => receiver,
            unset => unset.insert(job.0.everyone.peer(&job.peer(self.from)?)?.connect_rx(tags::BARRIER, 0)?),
        };
        if let Some(deadline) = deadline {
            await_message(receiver, deadline)?;
        }
        let heard = receiver.try_peek()?.is_some();
        self.arrivals += u64::from(heard);
        Ok(heard)
    }
}

/// Whether `error` says that the other rank has gone, and not that our own node was closed.
fn is_gone(error: &Error, job: &Job) -> bool {
    error.kind() == ErrorKind::PeerLost || matches!(error, Error::Closed(_)) && job.is_open()
}

fn in_barrier(error: Error, rank: usize) -> Error {
    match error {
        Error::Timeout { after, .. } => {
            Error::Timeout { what: format!("rank {rank}, or a rank that it waits for, to reach the barrier"), after }
        }
        other => other,
    }
}
