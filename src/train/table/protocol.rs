//! What a rank asks of a shard. It has one request unanswered at most, so neither side's writes can block the other's.
//!
//! Whatever changes values takes two rounds: every shard first holds the change, and only then is any told to make
//! it. So a refusal by one shard, or a time-out in the first round, changes none.

use serde::{Deserialize, Serialize};

use super::Init;
use super::solver::Rule;
use crate::Error;

/// The channel on which ranks agree to make a table. The verdict comes back on the next.
pub(super) const TAGS: u64 = 1 << 63 | 3 << 56;

/// A shard's columns: one key and one count of steps for each row, its values, and then the solver's state.
/// A shard of an array is one row, with no key.
pub(super) const KEYS: usize = 0;
pub(super) const STEPS: usize = 1;
pub(super) const VALUES: usize = 2;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Request {
    /// Answers once the caller's adds have been applied.
    Settle,
    /// Then also gives the rows of the keys in the body, or a whole shard of an array.
    Get,
    /// Holds an add. The body is this many keys and then the gradients.
    Stage { keys: usize, rule: Rule },
    /// Makes the add that is held.
    Commit,
    /// Forgets whatever is held.
    Forget,
    /// Also removes the rows that the last request made, if nobody has used the shard since.
    Cancel,
    /// Gives the number of rows.
    Count,
    /// Holds a copy of the shard, and gives the number of its rows.
    Snapshot,
    /// Gives up a column of that copy.
    Fetch { column: usize },
    /// Appends the body to a column of a checkpoint that is being loaded.
    Offer { column: usize },
    /// Makes a shard of the columns offered, and holds it.
    Prepare { init: Init, seed: u64 },
    /// Replaces the shard by the one that is held.
    Install,
}

pub(super) type Reply = Result<u64, Fault>;

/// An error on its way to another rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Fault {
    Lost { peer: String, reason: String },
    Timeout { what: String, after: std::time::Duration },
    Exhausted(String),
    Invalid(String),
    Other(String),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::PeerLost { peer, reason } => Self::Lost { peer, reason },
            Error::Timeout { what, after } => Self::Timeout { what, after },
            Error::Exhausted(reason) => Self::Exhausted(reason),
            Error::InvalidArgument(reason) => Self::Invalid(reason),
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Lost { peer, reason } => Self::PeerLost { peer, reason },
            Fault::Timeout { what, after } => Self::Timeout { what, after },
            Fault::Exhausted(reason) => Self::Exhausted(reason),
            Fault::Invalid(reason) => Self::InvalidArgument(reason),
            Fault::Other(reason) => Self::Protocol(reason),
        }
    }
}

/// The channel for requests to the shards of the table that rank 0 numbered `id`. Replies come back on the next.
pub(super) fn request_tag(id: u64) -> u64 {
    TAGS | 1 << 55 | id >> 10 << 1
}

/// The name of a segment that belongs to the shard numbered `id`.
pub(super) fn segment_name(table: &str, id: u64, part: &str) -> String {
    format!("farwrite.table/{table}/{id:016x}/{part}")
}
