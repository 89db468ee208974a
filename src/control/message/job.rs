//! What nodes tell each other about a job.

use serde::{Deserialize, Serialize};

/// Which job is meant, between two nodes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Label {
    /// The same for jobs of the same members in which these two have the same ranks.
    pub key: u64,
    pub generation: u64,
    /// The sender's rank.
    pub from: usize,
}

impl Label {
    pub fn marks(&self, scope: Scope) -> bool {
        (self.key, self.generation) == (scope.key, scope.generation)
    }
}

/// Some ranks of a job that make calls together: its barrier, or a group. Each rank's nth of a family is the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PartId {
    pub family: u64,
    pub number: u64,
}

/// The job, and the part of it, that a ring belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scope {
    pub key: u64,
    pub generation: u64,
    pub part: Option<PartId>,
}

/// A rank that is to blame, and why.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Loss {
    pub rank: usize,
    pub peer_id: Option<u64>,
    pub reason: String,
}

/// Says that a member has left a part.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Note {
    /// How many calls that member had heard from everyone in. No later one can succeed.
    pub calls: u64,
    /// Whether it left because a call failed. If not, the loss names the member itself.
    pub is_failure: bool,
    pub loss: Loss,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum News {
    /// The sender has made the job, in which the receiver is rank `to`.
    Joined {
        to: usize,
    },
    /// The sender has left the job, and every other of its key below the generation `floor`.
    Left {
        floor: u64,
        is_explicit: bool,
    },
    /// Rank `witness` has lost another.
    Lost {
        loss: Loss,
        witness: usize,
    },
    /// Asks for a part's note, if it has one already. One that comes later is sent unasked.
    Watching(PartId),
    Ended(PartId, Note),
}

impl News {
    /// Whether a job that is made later should hear it, since its sender may be gone by then.
    pub fn is_worth_keeping(&self) -> bool {
        match self {
            Self::Joined { .. } | Self::Left { .. } | Self::Lost { .. } => true,
            Self::Ended(_, note) => note.is_failure,
            Self::Watching(_) => false,
        }
    }
}
