//! What a [`Peer`](super::Peer) is made of, and what the queues and channels that are opened from it need.

use std::sync::Arc;

use super::Life;
use crate::control::PeerState;
use crate::control::jobs::JobState;
use crate::control::message::{Role, Scope};
use crate::error::{Error, Result};

/// A peer as one part of the program has it: from a node or from a job.
#[derive(Clone)]
pub(super) struct PeerHandle {
    pub state: Arc<PeerState>,
    /// Keeps that node or job open.
    pub life: Arc<Life>,
    /// The job that it was got from, to which its channels belong.
    pub seat: Option<Seat>,
    pub role: Role,
}

impl PeerHandle {
    /// The job that its channels belong to. Once that job has been left, the program's own channels belong to none.
    pub fn scope(&self) -> Option<Scope> {
        let seat = self.seat.as_ref()?;
        let is_the_programs = seat.scope.part.is_none() && self.role == Role::Plain;
        if is_the_programs && seat.job.has_ended() { None } else { Some(seat.scope) }
    }
}

/// A peer's place in a job.
#[derive(Clone)]
pub(super) struct Seat {
    pub job: Arc<JobState>,
    pub rank: usize,
    pub scope: Scope,
}

impl Seat {
    /// Fails if no sender will open a channel any more. A rank that only dropped its job may yet open one of the
    /// program's own through its node.
    pub fn check_sender_may_come(&self) -> Result<()> {
        self.check_open()?;
        match self.job.has_left(self.rank, self.scope.part.is_none()) {
            true => Err(self.job.error(self.job.loss(self.rank, "it has left the job"))),
            false => Ok(()),
        }
    }

    pub fn check_open(&self) -> Result<()> {
        if self.job.has_ended() { Err(job_closed()) } else { Ok(()) }
    }
}

pub(crate) fn job_closed() -> Error {
    Error::Closed("the job is closed".into())
}
