//! From paths and globs to files, and errors that name them.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub(super) fn failed(action: &str, path: impl Display, cause: io::Error) -> Error {
    Error::System(format!("cannot {action} {path}: {cause}"))
}

/// Opens a regular file. Opening a pipe could block for ever.
pub(super) fn open(path: &Path) -> Result<File> {
    check_regular(path)?;
    File::open(path).map_err(|cause| failed("open", path.display(), cause))
}

fn check_regular(path: &Path) -> Result<()> {
    let (metadata, path) = (path.metadata().map_err(|cause| failed("open", path.display(), cause))?, path.display());
    if metadata.is_file() {
        return Ok(());
    }
    let hint = if metadata.is_dir() { "a directory; name its files with a glob" } else { "not a regular file" };
    Err(Error::InvalidArgument(format!("{path} is {hint}")))
}

/// The files that `patterns` name, as absolute paths, in the order given and each glob's in name order, each once.
pub(super) fn expand(patterns: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Vec<PathBuf>> {
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for pattern in patterns {
        for path in matches(pattern.as_ref())? {
            check_regular(&path)?;
            let unreadable = |cause| failed("open", path.display(), cause);
            // Links stay unresolved in the result, since they may lead elsewhere on another host.
            if seen.insert(path.canonicalize().map_err(unreadable)?) {
                files.push(std::path::absolute(&path).map_err(unreadable)?);
            }
        }
    }
    if files.is_empty() { Err(Error::InvalidArgument("the list of files is empty".into())) } else { Ok(files) }
}

fn matches(pattern: &Path) -> Result<Vec<PathBuf>> {
    if pattern.as_os_str().is_empty() {
        return Err(Error::InvalidArgument("a path is empty".into()));
    }
    let is_glob = |text: &&str| text.contains(['*', '?', '[']) && pattern.symlink_metadata().is_err();
    let Some(text) = pattern.to_str().filter(is_glob) else { return Ok(vec![pattern.into()]) };
    // A directory that exists means itself, even if its name has brackets.
    let known = pattern.ancestors().find(|ancestor| ancestor.is_dir()).and_then(Path::to_str).unwrap_or_default();
    let escaped = glob::Pattern::escape(known) + &text[known.len()..];
    let found = glob::glob(&escaped)
        .map_err(|cause| Error::InvalidArgument(format!("{text} is not a valid glob: {}", cause.msg)))?;
    let is_hidden = |path: &Path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
    let mut files = Vec::new();
    for path in found {
        let path = path.map_err(|cause| failed("list", cause.path().display().to_string(), cause.into()))?;
        if !path.is_dir() && (is_hidden(pattern) || !is_hidden(&path)) {
            files.push(path);
        }
    }
    if files.is_empty() { Err(Error::InvalidArgument(format!("no file matches {text}"))) } else { Ok(files) }
}
