//! The shared secret: a setting, or else a file that only this user can read.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::config::as_text;
use crate::error::{Error, Result};
use crate::sys::draft::Draft;
use crate::sys::random;

const MAX_FILE: u64 = 64 << 10;

pub(super) fn load(setting: Option<&str>) -> Result<Vec<u8>> {
    if let Some(secret) = setting {
        return Ok(secret.trim().into());
    }
    // Containers often have a home that cannot be written. The second place serves one machine only.
    let home = std::env::home_dir().map(|home| home.join(".config/farwrite/secret"));
    let spare = std::env::temp_dir().join(format!("farwrite-{}.secret", rustix::process::geteuid().as_raw()));
    let fresh = format!("{:032x}\n", u128::from_ne_bytes(random()?));
    let path = home.filter(|path| ensure(path, &fresh).is_ok()).unwrap_or(spare);
    ensure(&path, &fresh).and_then(|()| read(&path)).map_err(|cause| {
        Error::AccessDenied(format!(
            "cannot use the secret in {}: {cause}. Mend it, or set FARWRITE_SECRET.",
            path.display()
        ))
    })
}

/// Creates the file whole or not at all, so that ranks that start together agree on it.
fn ensure(path: &Path, fresh: &str) -> io::Result<()> {
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    if let Some(folder) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let mut draft = Draft::new(path, 0o600)?;
    draft.file.write_all(fresh.as_bytes())?;
    draft.publish_if_absent()
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other("it must be yours and have mode 0600"));
    }
    if !metadata.is_file() || metadata.len() > MAX_FILE {
        return Err(io::Error::other("it must be a plain file of at most 64 KiB"));
    }
    let mut contents = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut contents)?;
    if contents.starts_with(b"\xff\xfe") || contents.starts_with(b"\xfe\xff") {
        return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
    }
    // What an editor adds must not make this differ from the same secret in the variable.
    let text = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&contents);
    match as_text(text) {
        secret if secret.is_empty() => Err(io::Error::other("it is empty")),
        secret => Ok(secret.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn ranks_that_start_together_agree_on_a_private_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("new/secret");
        let secrets = std::thread::scope(|scope| {
            let rank = |text| scope.spawn(move || ensure(path, text).and_then(|()| read(path)).unwrap());
            ["a", "b", "c", "d"].map(rank).map(|rank| rank.join().unwrap())
        });
        assert!(secrets.iter().all(|secret| secret.len() == 1 && *secret == secrets[0]));
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn an_editors_marks_are_ignored_and_an_open_empty_or_huge_file_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("secret");
        ensure(&path, "\u{feff} sesame\r\n").unwrap();
        assert_eq!(read(&path).unwrap(), b"sesame");
        fs::write(&path, "\n").unwrap();
        assert!(read(&path).unwrap_err().to_string().contains("empty"));
        fs::write(&path, vec![b'x'; MAX_FILE as usize + 1]).unwrap();
        assert!(read(&path).unwrap_err().to_string().contains("at most 64 KiB"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(read(&path).unwrap_err().to_string().contains("0600"));
    }
}
