//! A file that replaces another whole or not at all.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, linkat};

use crate::train::disk::sync_directory;

pub(super) struct Draft {
    pub file: File,
    target: PathBuf,
    /// The name that it has just before the target's.
    interim: PathBuf,
    is_named: bool,
}

fn directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Draft {
    /// Where the file system allows, the draft has no name, so a kill leaves nothing behind.
    pub fn new(target: &Path, id: u64) -> io::Result<Self> {
        // A link to the checkpoint stays a link.
        let target = fs::canonicalize(target).unwrap_or_else(|_| target.into());
        if fs::metadata(&target).is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("something other than a file has that name"));
        }
        let interim = directory(&target).join(format!(".farwrite-{id:016x}.partial"));
        let unnamed = File::options().write(true).custom_flags(OFlags::TMPFILE.bits() as i32).open(directory(&target));
        let (file, is_named) = match unnamed.ok().filter(|file| handle(file).exists()) {
            Some(file) => (file, false),
            None => (File::create_new(&interim)?, true),
        };
        Ok(Self { file, target, interim, is_named })
    }

    pub fn publish(mut self) -> io::Result<()> {
        if let Ok(existing) = fs::metadata(&self.target) {
            // Some file systems have no permissions to keep.
            let _ = self.file.set_permissions(existing.permissions());
        }
        self.file.sync_all()?;
        if !self.is_named {
            linkat(CWD, handle(&self.file), CWD, &self.interim, AtFlags::SYMLINK_FOLLOW)?;
            self.is_named = true;
        }
        fs::rename(&self.interim, &self.target)?;
        self.is_named = false;
        sync_directory(directory(&self.target))
    }
}

fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.is_named {
            let _ = fs::remove_file(&self.interim);
        }
    }
}
