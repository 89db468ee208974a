//! What the stored formats share.

use std::fmt::Display;

use crate::Error;

pub(super) fn corrupt(path: impl Display, offset: u64, reason: impl Into<String>) -> Error {
    Error::Corrupt { path: path.to_string(), offset, reason: reason.into() }
}
