//! Errors that come from the other end.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Node, Peer};

/// An [`Error`] in the form in which it travels to another node.
///
/// Each variant arrives as the variant of `Error` with the same name. Any other error travels as its text, and arrives
/// as [`Error::Protocol`]. That variant stays first in every version, because it is how a wrong version is refused.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum WireError {
    Protocol(String),
    InvalidArgument(String),
    Exhausted(String),
    System(String),
    Corrupt { path: String, offset: u64, reason: String },
    Timeout { what: String, after: Duration },
    PeerLost { peer: String, reason: String, peer_id: Option<u64>, rank: Option<usize> },
    Handler { worker: String, reason: String },
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidArgument(text) => Self::InvalidArgument(text),
            Error::Exhausted(text) => Self::Exhausted(text),
            Error::System(text) => Self::System(text),
            Error::Corrupt { path, offset, reason } => Self::Corrupt { path, offset, reason },
            Error::Timeout { what, after } => Self::Timeout { what, after },
            Error::PeerLost { peer, reason, peer_id, rank } => Self::PeerLost { peer, reason, peer_id, rank },
            Error::Handler { worker, reason } => Self::Handler { worker, reason },
            other => Self::Protocol(other.to_string()),
        }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        match error {
            WireError::Protocol(text) => Self::Protocol(text),
            WireError::InvalidArgument(text) => Self::InvalidArgument(text),
            WireError::Exhausted(text) => Self::Exhausted(text),
            WireError::System(text) => Self::System(text),
            WireError::Corrupt { path, offset, reason } => Self::Corrupt { path, offset, reason },
            WireError::Timeout { what, after } => Self::Timeout { what, after },
            WireError::PeerLost { peer, reason, peer_id, rank } => Self::PeerLost { peer, reason, peer_id, rank },
            WireError::Handler { worker, reason } => Self::Handler { worker, reason },
        }
    }
}

/// Turns an error that says that `peer` closed its end into the loss of `peer`, for `reason`.
///
/// Closing our own `node` gives the same errors. Those are returned unchanged, as are all others.
pub(crate) fn blame(error: Error, node: &Node, peer: &Peer, reason: &str) -> Error {
    match error {
        Error::Closed(_) | Error::Released { .. } if node.check().is_ok() => peer.loss(reason),
        other => other,
    }
}
