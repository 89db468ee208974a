//! What the stored formats share.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::Error;

pub(super) fn corrupt(path: impl Display, offset: u64, reason: impl Into<String>) -> Error {
    Error::Corrupt { path: path.to_string(), offset, reason: reason.into() }
}

/// Makes a rename last. Some network file systems cannot be asked to, and the rename has been done all the same.
pub(super) fn sync_directory(directory: &Path) -> io::Result<()> {
    match File::open(directory)?.sync_all() {
        Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        outcome => outcome,
    }
}
