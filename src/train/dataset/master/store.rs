//! Where the stored form of the state is kept: the seam, and a directory.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::state::State;
use crate::address::expand_home;
use crate::sys::draft::Draft;
use crate::train::dataset::files::failed;
use crate::{Error, Result};

/// One run of bytes, which only this master may change. What a call wrote survives once it has returned.
///
/// [`Error::Unavailable`] means that the right to write is lost, or may be, and can be won again.
pub(super) trait Store: Send {
    fn load(&mut self) -> Result<Option<State>>;

    /// All or nothing. It comes before the first `append`.
    fn replace(&mut self, bytes: &[u8]) -> Result<()>;

    fn append(&mut self, bytes: &[u8]) -> Result<()>;

    /// Tells clients where to find this master.
    fn announce(&mut self, _address: &str) -> Result<()> {
        Ok(())
    }

    /// Fails if the right to write is known to be lost.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// Keeps nothing.
pub(super) struct Nowhere;

impl Store for Nowhere {
    fn load(&mut self) -> Result<Option<State>> {
        Ok(None)
    }

    fn replace(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn append(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// The file `state` in a directory, guarded by a lock on the file `lock`.
pub(super) struct Directory {
    path: PathBuf,
    lock: File,
    file: Option<File>,
}

impl Directory {
    pub fn open(directory: &Path) -> Result<Self> {
        if directory.as_os_str().is_empty() {
            return Err(Error::InvalidArgument("the path of the state directory is empty".into()));
        }
        // State that is in a directory named `~` stays there.
        let directory =
            &if directory.exists() { Ok(directory.into()) } else { expand_home(directory) }.map_err(|reason| {
                Error::InvalidArgument(format!("cannot keep state in {}: {reason}", directory.display()))
            })?;
        let unusable = |cause| failed("keep the master's state in", directory.display(), cause);
        fs::create_dir_all(directory).map_err(unusable)?;
        let lock = File::options().append(true).create(true).open(directory.join("lock")).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {
                Ok(Self { path: std::path::absolute(directory.join("state")).map_err(unusable)?, lock, file: None })
            }
            Err(TryLockError::Error(cause)) => Err(unusable(cause)),
            Err(TryLockError::WouldBlock) => Err(Error::InvalidArgument(format!(
                "another master keeps its state in {}; stop it, or use another directory",
                directory.display()
            ))),
        }
    }

    fn write_anew(&self, bytes: &[u8]) -> io::Result<File> {
        let mut draft = Draft::at(self.path.with_extension("new"), &self.path)?;
        draft.file.write_all(bytes)?;
        draft.replace_durably()
    }
}

impl Store for Directory {
    fn load(&mut self) -> Result<Option<State>> {
        match fs::read(&self.path) {
            Ok(bytes) => State::restore(&bytes, &self.path.display().to_string()).map(Some),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(failed("read", self.path.display(), cause)),
        }
    }

    fn replace(&mut self, bytes: &[u8]) -> Result<()> {
        self.file = Some(self.write_anew(bytes).map_err(|cause| failed("write", self.path.display(), cause))?);
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let file = self.file.as_mut().expect("a snapshot comes first");
        file.write_all(bytes)
            .and_then(|()| file.sync_data())
            .map_err(|cause| failed("write", self.path.display(), cause))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Closing would not release it while a forked child has the descriptor.
        let _ = self.lock.unlock();
    }
}
