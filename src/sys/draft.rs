//! Files that appear whole or not at all.
#![cfg_attr(not(feature = "train"), allow(dead_code, reason = "only checkpoints and the master's state must last"))]

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, linkat};

/// A file that is being written in its target's directory, and that takes the target's name when it is complete.
///
/// Whoever opens the target finds the old file or all of the new one. A draft that is dropped is removed.
pub struct Draft {
    /// What is being written.
    pub file: File,
    target: PathBuf,
    interim: InterimName,
}

/// The name that a draft has before it gets the target's. Dropping this removes that name.
struct InterimName {
    path: PathBuf,
    exists: bool,
}

impl Drop for InterimName {
    fn drop(&mut self) {
        if self.exists {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Draft {
    /// The mode of an ordinary file, before the umask is applied.
    pub const ORDINARY: u32 = 0o666;

    /// A draft with a random name, so that several processes can each write one for the same target.
    pub fn new(target: &Path, mode: u32) -> io::Result<Self> {
        let path = random_name_beside(target)?;
        let file = File::options().write(true).create_new(true).mode(mode).open(&path)?;
        Ok(Self { file, target: target.into(), interim: InterimName { path, exists: true } })
    }

    /// A draft at `path`, for a target that has one writer. It overwrites the draft of a writer that was killed.
    pub(crate) fn at(path: PathBuf, target: &Path) -> io::Result<Self> {
        let file = File::create(&path)?;
        Ok(Self { file, target: target.into(), interim: InterimName { path, exists: true } })
    }

    /// A draft with no name, so that a kill leaves nothing behind. Where the file system has no such files, it is as
    /// [`new`](Self::new).
    pub(crate) fn unnamed(target: &Path) -> io::Result<Self> {
        let opened = File::options().write(true).custom_flags(OFlags::TMPFILE.bits() as i32).open(directory(target));
        match opened {
            // It can be given a name only through /proc, which may not be mounted.
            Ok(file) if proc_path(&file).exists() => {
                let interim = InterimName { path: random_name_beside(target)?, exists: false };
                Ok(Self { file, target: target.into(), interim })
            }
            _ => Self::new(target, Self::ORDINARY),
        }
    }

    /// Puts the draft in the place of the target, and returns it still open.
    pub fn replace(mut self) -> io::Result<File> {
        self.finish()?;
        fs::rename(&self.interim.path, &self.target)?;
        self.interim.exists = false;
        Ok(self.file)
    }

    /// As [`replace`](Self::replace), and the new file is still the target after a power failure.
    pub(crate) fn replace_durably(self) -> io::Result<File> {
        let directory = directory(&self.target).to_owned();
        let file = self.replace()?;
        match File::open(directory)?.sync_all() {
            Ok(()) => Ok(file),
            // Some network file systems cannot sync a directory, and the rename has been done all the same.
            Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(file),
            Err(cause) => Err(cause),
        }
    }

    /// Makes the draft the target unless there is one, so that the first of several writers wins. It does so with a
    /// link, which is atomic on NFS too.
    pub(crate) fn publish_if_absent(mut self) -> io::Result<()> {
        self.finish()?;
        match fs::hard_link(&self.interim.path, &self.target) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// Writes the contents out, and makes sure that the draft has its interim name.
    fn finish(&mut self) -> io::Result<()> {
        self.file.sync_all()?;
        if !self.interim.exists {
            linkat(CWD, proc_path(&self.file), CWD, &self.interim.path, AtFlags::SYMLINK_FOLLOW)?;
            self.interim.exists = true;
        }
        Ok(())
    }
}

fn directory(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

fn random_name_beside(target: &Path) -> io::Result<PathBuf> {
    let id = u64::from_ne_bytes(super::random().map_err(io::Error::other)?);
    Ok(directory(target).join(format!(".farwrite-{id:016x}.partial")))
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn every_kind_of_draft_appears_whole_or_leaves_nothing_behind() {
        let kinds: [fn(&Path) -> io::Result<Draft>; 3] = [
            |target| Draft::new(target, Draft::ORDINARY),
            |target| Draft::at(target.with_extension("new"), target),
            Draft::unnamed,
        ];
        for make in kinds {
            let folder = tempfile::tempdir().unwrap();
            let target = folder.path().join("target");
            let draft_of = |text: &str| {
                let mut draft = make(&target).unwrap();
                draft.file.write_all(text.as_bytes()).unwrap();
                draft
            };
            let assert_only_file_holds = |text: &str| {
                assert_eq!(fs::read_to_string(&target).unwrap(), text);
                assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
            };
            draft_of("first").publish_if_absent().unwrap();
            draft_of("too late").publish_if_absent().unwrap();
            drop(draft_of("given up"));
            assert_only_file_holds("first");

            let mut file = draft_of("second").replace_durably().unwrap();
            file.write_all(b", and more").unwrap();
            assert_only_file_holds("second, and more");
        }
    }
}
