//! Rank 0's address in a file on a shared file system.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use crate::config::bad_setting;
use crate::sys::draft::Draft;
use crate::{Error, Result};

const MARK: &str = "farwrite rendezvous ";
const VERSION: &str = "1";

/// The address in the file. A file that is absent, empty, cut short or of another version has none.
pub(super) fn read(path: &Path) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    // NFS remembers for up to a minute that a name was absent, but looks again when its directory is opened.
    let _ = fs::read_dir(Path::new(".").join(path.parent().unwrap_or(path)));
    // Opening a pipe or a device could block.
    let is_file = fs::metadata(path).and_then(|about| {
        if about.is_file() {
            fs::File::open(path)?.take(64 << 10).read_to_end(&mut bytes)?;
        }
        Ok(about.is_file())
    });
    match is_file {
        Ok(true) => {}
        Ok(false) => return Err(unusable(path, "it is not a regular file".into())),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => {
            return Ok(None);
        }
        Err(cause) => return Err(unusable(path, format!("cannot read it: {cause}"))),
    }
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}').trim();
    match text.strip_prefix(MARK).map(|rest| rest.split_whitespace().collect::<Vec<_>>()).as_deref() {
        Some([VERSION, address]) => Ok(Some((*address).to_owned())),
        None if !MARK.starts_with(text) => {
            Err(unusable(path, "the file holds something else, which would be lost; name another or remove it".into()))
        }
        _ => Ok(None),
    }
}

/// Replaces the file in one step, so that nobody reads half of it.
pub(super) fn write(path: &Path, address: &str) -> Result<()> {
    // This fails if the file holds something that is not ours.
    read(path)?;
    let text = format!("{MARK}{VERSION}\n{address}\n");
    replace(path, &text).map_err(|cause| unusable(path, format!("cannot write it: {cause}")))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut draft = Draft::new(path, Draft::ORDINARY)?;
    draft.file.write_all(text.as_bytes())?;
    draft.replace()?;
    Ok(())
}

pub(super) fn remove(path: &Path, address: &str) {
    if read(path).is_ok_and(|posted| posted.as_deref() == Some(address)) {
        let _ = fs::remove_file(path);
    }
}

fn unusable(path: &Path, reason: String) -> Error {
    bad_setting("FARWRITE_RENDEZVOUS", format_args!("file:{}", path.display()), reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_files_are_replaced_or_removed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/meet");
        write(&path, "a:1").unwrap();
        write(&path, "b:2").unwrap();
        remove(&path, "a:1");
        assert_eq!(read(&path), Ok(Some("b:2".into())));
        remove(&path, "b:2");
        assert_eq!(fs::read_dir(directory.path().join("new")).unwrap().count(), 0);

        fs::write(&path, "results").unwrap();
        assert!(write(&path, "a:1").unwrap_err().to_string().contains("FARWRITE_RENDEZVOUS"));
        assert_eq!(fs::read(&path).unwrap(), b"results");
        assert!(write(directory.path(), "a:1").is_err());
    }

    #[test]
    fn an_empty_cut_or_foreign_version_file_has_no_address() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["", "\n", "farwrite ren", "farwrite rendezvous 1\n", "farwrite rendezvous 2\na:1\n"] {
            fs::write(&file, text).unwrap();
            assert_eq!(read(file.path()), Ok(None), "{text:?}");
        }
    }
}
