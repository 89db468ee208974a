//! The file that the page goes to. An earlier report stays whole until the new one is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use farwrite::__private::Draft;
use farwrite::{Error, Result};

pub struct Report(PathBuf);

impl Report {
    /// Fails now if it could not be written later.
    pub fn at(path: &Path) -> Result<Self> {
        // A link is followed, and not replaced.
        let report = Self(fs::canonicalize(path).unwrap_or_else(|_| path.into()));
        let checked = match fs::metadata(&report.0) {
            Ok(known) if known.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Ok(known) if !known.is_file() => Ok(()),
            Ok(_) => File::options().append(true).open(&report.0).and_then(|_| report.draft()).map(drop),
            Err(_) => report.draft().map(drop),
        };
        checked.map_err(|cause| Error::InvalidArgument(format!("cannot write {}: {cause}", path.display())))?;
        Ok(report)
    }

    fn draft(&self) -> io::Result<Draft> {
        Draft::new(&self.0, fs::metadata(&self.0).map_or(Draft::ORDINARY, |known| known.permissions().mode()))
    }

    pub fn write(&self, page: &str) -> Result<()> {
        let written = match fs::metadata(&self.0) {
            // A pipe or a terminal cannot be replaced.
            Ok(known) if !known.is_file() => fs::write(&self.0, page),
            _ => self.draft().and_then(|mut draft| {
                draft.file.write_all(page.as_bytes())?;
                draft.replace().map(drop)
            }),
        };
        written.map_err(|cause| Error::System(format!("cannot write {}: {cause}", self.0.display())))
    }
}
