//! A dissemination barrier over channels.
//!
//! In round `k` a rank signals the rank `2^k` after it and waits for the one `2^k` before it. After the last round it
//! has heard, through others, from everyone. News of a lost rank spreads along the same channels.

use std::time::Duration;

use super::Job;
use super::waits::{await_message, overtime};
use crate::{Deadline, Error, ErrorKind, Receiver, Result, Sender};

const TAG: u64 = super::TAGS + 2;
/// A rank is at most one barrier ahead of another. This leaves room for that and for bad news.
const CAPACITY: usize = 16;
/// A message is this or the number of a lost rank, and then how many barriers its sender has passed.
const ARRIVED: u64 = u64::MAX;
/// How long passing bad news on to one rank may delay our own error.
const COURTESY: Duration = Duration::from_secs(5);

/// One rank's state, which lasts from one call to the next so that a call that timed out can be resumed.
pub(super) struct Barrier {
    rounds: Vec<Round>,
    passed: u64,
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
    sender: Option<Sender<u64>>,
    receiver: Option<Receiver<u64>>,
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
        Self { rounds: distances.map(round).collect(), passed: 0, round: 0, signalled: false, failure: None }
    }

    pub fn wait(&mut self, job: &Job) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let deadline = job.node().deadline();
        // A caller that tries again and again may never wait long enough for a glance.
        if self.signalled {
            self.glance(job).or_else(|error| if error.kind() == ErrorKind::Timeout { Ok(()) } else { Err(error) })?;
        }
        while let Some(round) = self.rounds.get_mut(self.round) {
            if !self.signalled {
                match round.send(job, [ARRIVED, self.passed]) {
                    // It may have left because it learnt of another's loss. What we receive tells who went first.
                    Err(error) if !is_gone(&error, job) => return Err(in_barrier(error, round.to)),
                    _ => self.signalled = true,
                }
            }
            while self.rounds[self.round].arrivals == self.passed {
                if !self.listen(job, self.round, Some(&deadline))? {
                    self.glance(job)?;
                }
            }
            (self.round, self.signalled) = (self.round + 1, false);
        }
        (self.round, self.passed) = (0, self.passed + 1);
        Ok(())
    }

    /// Takes what has come in every round.
    fn glance(&mut self, job: &Job) -> Result<()> {
        for index in 0..self.rounds.len() {
            while self.listen(job, index, None)? {}
        }
        Ok(())
    }

    /// Takes a round's next message, waiting a little if there is a `deadline`, and says whether there was one.
    fn listen(&mut self, job: &Job, index: usize, deadline: Option<&Deadline>) -> Result<bool> {
        let round = &mut self.rounds[index];
        let (from, has_come) = (round.from, round.arrivals > self.passed);
        match round.receive(job, self.passed, deadline) {
            Ok(None) => return Ok(false),
            Ok(Some(ARRIVED)) => round.arrivals += 1,
            Ok(Some(lost)) => return Err(self.fail(job, lost, format!("rank {from} says so, in a barrier"))),
            Err(error) if has_come && is_gone(&error, job) => return Ok(false),
            Err(Error::PeerLost { reason, .. }) => return Err(self.fail(job, from as u64, reason)),
            Err(error) if is_gone(&error, job) => {
                return Err(self.fail(job, from as u64, "it left the job without coming to the barrier".into()));
            }
            Err(error) => return Err(in_barrier(error, from)),
        }
        Ok(true)
    }

    /// Fails this and every later barrier, here and at each rank that waits for us.
    fn fail(&mut self, job: &Job, lost: u64, reason: String) -> Error {
        for round in self.rounds.iter_mut().filter(|round| round.to as u64 != lost) {
            let _ = overtime(COURTESY, || round.send(job, [lost, self.passed]));
        }
        job.report_lost(lost as usize);
        let peer = job.describe(lost as usize);
        self.failure.insert(Error::PeerLost { peer, reason }).clone()
    }

    pub fn close(&mut self) {
        self.rounds.clear();
        self.failure = Some(Error::Closed("the job is closed".into()));
    }
}

impl Round {
    fn send(&mut self, job: &Job, message: [u64; 2]) -> Result<()> {
        let sender = match &mut self.sender {
            Some(sender) => sender,
            unset => unset.insert(job.connect_tx(self.to, TAG, CAPACITY)?),
        };
        sender.write_remote(&message)
    }

    /// The next message, unless it is about a later barrier than the one after `passed`.
    fn receive(&mut self, job: &Job, passed: u64, deadline: Option<&Deadline>) -> Result<Option<u64>> {
        let receiver = match &mut self.receiver {
            Some(receiver) => receiver,
            unset => unset.insert(job.connect_rx(self.from, TAG, CAPACITY)?),
        };
        deadline.map(|deadline| await_message(receiver, deadline)).transpose()?;
        let Some(message) = receiver.try_peek()? else { return Ok(None) };
        match *message {
            [_, number] if number > passed && self.arrivals > passed => message.keep(),
            [news, _] => return Ok(Some(news)),
            _ => return Err(Error::Protocol(format!("rank {} sent a barrier message of the wrong length", self.from))),
        }
        Ok(None)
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
