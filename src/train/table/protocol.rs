//! What a rank asks of a shard. Its newest request is the only one that it wants answered.
//!
//! Whatever changes values takes two rounds: every shard first agrees to the change, and only then is any told to make
//! it. So a refusal by one shard, or a time-out in the first round, changes none.
//!
//! A shard usually holds the gradient from the first round on. A large array in async mode would hold one for each
//! worker, so its gradients come in the second round, one worker's [`Turn`](ShardRequest::Turn) at a time.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Init;
use super::solver::Rule;
use crate::control::obligations::Obligation;
use crate::train::buffer::Buffer;
use crate::train::rpc::WireError;
use crate::{Error, tags};

/// A client's id is even, and is the number of the stream that carries its messages. A message on the stream that has
/// this bit too has the gradient of a turn as its body.
pub(super) const IN_TURN: u64 = 1;
/// The answer to an [`Apply`](ShardRequest::Apply) whose turn had run out.
pub(super) const AGAIN: u64 = 1;

/// A shard's columns: one key and one count of steps for each row, its values, and then the solver's state.
/// A shard of an array is one row, with no key.
pub(super) const KEYS: usize = 0;
pub(super) const STEPS: usize = 1;
pub(super) const VALUES: usize = 2;

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    /// Comes back with the reply.
    pub serial: u64,
    /// The id of the table at the rank that is asked.
    pub shard: u64,
    pub request: ShardRequest,
}

/// What one table's client asks of one of its shards.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum ShardRequest {
    /// A client's first request, before its table exists. It names the channel for the replies.
    Open { replies: u64 },
    /// Its last, which has no reply.
    Close,
    /// Asks rank 0 for its verdict on the table that the body describes.
    Propose,
    /// Answers once the caller's adds have been applied.
    Settle,
    /// Then also gives the rows of the keys in the body, or a whole shard of an array.
    Get,
    /// Holds an add. The body is this many keys and then the gradients.
    Stage { keys: usize, rule: Rule },
    /// Makes the add that is held.
    Commit,
    /// Answers once the shard changes for nobody else. That lasts until the caller's next request, or until the shard
    /// has heard nothing from it for `patience`.
    Turn { patience: Duration },
    /// Makes the add whose gradient is the body, in the caller's turn.
    Apply { rule: Rule },
    /// The caller's adds have failed for good, so the steps that lack them will never be taken.
    Resign(WireError),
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

/// The head of a reply: a number whose meaning depends on the request, or why the request failed.
pub(super) type ShardReply = Result<u64, WireError>;

/// Whose request a reply is for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Asker {
    pub rank: usize,
    pub client: u64,
    pub serial: u64,
}

/// A reply on its way out.
pub(super) struct Answer {
    pub to: Asker,
    pub reply: ShardReply,
    pub body: Buffer,
    /// Holds up the end of the job until it has been sent.
    pub _obligation: Option<Obligation>,
}

impl Answer {
    pub fn new(to: Asker, outcome: Result<(u64, Buffer), Error>) -> Self {
        match outcome {
            Ok((number, body)) => Self { to, reply: Ok(number), body, _obligation: None },
            Err(error) => Self { to, reply: Err(for_other_rank(error)), body: Buffer::default(), _obligation: None },
        }
    }
}

/// An error as another rank gets it. A failure of this rank's own system is not that rank's, so it goes as text.
pub(super) fn for_other_rank(error: Error) -> WireError {
    match error {
        Error::System(_) | Error::Corrupt { .. } => WireError::Protocol(error.to_string()),
        other => other.into(),
    }
}

/// The channel for the replies on the connection that has the random number `id`.
pub(super) fn reply_tag(id: u64) -> u64 {
    let Range { start, end } = tags::TABLE_REPLIES;
    start + id % (end - start)
}

/// The name of a segment that belongs to the shard numbered `id`.
pub(super) fn segment_name(table: &str, id: u64, part: &str) -> String {
    format!("farwrite.table/{table}/{id:016x}/{part}")
}
