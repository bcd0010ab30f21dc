//! Maps a model's files, and notices when another program later writes to one.
//!
//! A mapping shows a file as it is now. After a write in place the model would compute with other weights, and after a
//! truncation the system kills the process that reads past the new end.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use sconce_protocol::{Code, Diagnostic, HintPhrase, format_bytes};

use super::files::{corrupt, open, out_of_memory, refuse_lfs_pointer};
use crate::weights::Bytes;

/// How many files stay open. macOS lets a process have 256 by default, and two models are open during a switch.
const MOST_KEPT_OPEN: usize = 32;

#[derive(Clone, Default)]
pub struct MappedFiles(Vec<Arc<MappedFile>>);

struct MappedFile {
    path: PathBuf,
    /// An open handle, which follows the file when it is renamed. Without one, the file is looked up by its path.
    handle: Option<File>,
    when_mapped: Metadata,
}

impl MappedFiles {
    pub(super) fn map(&mut self, path: &Path) -> Result<Bytes, Diagnostic> {
        let file = open(path)?.ok_or_else(|| corrupt(path, "is missing"))?;
        let unmappable = |error: io::Error| match error.kind() {
            ErrorKind::OutOfMemory => out_of_memory(path, &file),
            _ => corrupt(path, format!("cannot be mapped: {error}")),
        };
        let when_mapped = file.metadata().map_err(unmappable)?;
        // SAFETY: sconce never writes to a model's files, and downloads replace them by renaming. If another program
        // writes to one before `check` notices, the results are wrong numbers and not wrong addresses: no index is
        // ever read from weights.
        let mapping = unsafe { Mmap::map(&file) }.map_err(unmappable)?;
        refuse_lfs_pointer(path, &mapping)?;
        let handle = (self.0.len() < MOST_KEPT_OPEN).then_some(file);
        self.0.push(Arc::new(MappedFile { path: path.into(), handle, when_mapped }));
        Ok(Bytes::new(mapping))
    }

    /// Watches the files of `other` too.
    pub fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// The path, size and modification time of each file as it was mapped, which tell it from any other.
    pub fn stamps(&self) -> String {
        let stamp = |file: &Arc<MappedFile>| {
            let path = file.path.canonicalize().unwrap_or_else(|_| file.path.clone());
            format!("{path:?} {} {:?}\n", file.when_mapped.len(), file.when_mapped.modified().ok())
        };
        self.0.iter().map(stamp).collect()
    }

    /// Fails if a file's size or modification time is no longer what it was when it was mapped.
    pub fn check(&self) -> Result<(), Diagnostic> {
        self.0.iter().try_for_each(|file| file.check())
    }
}

impl MappedFile {
    fn check(&self) -> Result<(), Diagnostic> {
        let before = &self.when_mapped;
        let now = match &self.handle {
            Some(handle) => handle.metadata().ok(),
            // A file that was removed, or replaced by a rename, stays mapped as it was.
            None => self.path.metadata().ok().filter(|now| is_same_file(before, now)),
        };
        let change = match now {
            Some(now) if now.len() != before.len() => {
                format!("went from {} to {}", format_bytes(before.len()), format_bytes(now.len()))
            }
            Some(now) if now.modified().ok() != before.modified().ok() => "was written to".to_owned(),
            _ => return Ok(()),
        };
        let name = self.path.file_name().unwrap_or_default().display();
        let message = format!("{name} {change} while the model was loaded, so its weights cannot be trusted.");
        let hint = format!("When the file is whole, {}.", HintPhrase::Reload);
        Err(Diagnostic::new(Code::ModelChanged, self.path.display().to_string(), message, hint))
    }
}

#[cfg(unix)]
fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

#[cfg(not(unix))]
fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.created().ok() == other.created().ok()
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn files_that_are_not_kept_open_are_watched_by_their_paths() {
        let (folder, mut files) = (tempfile::tempdir().unwrap(), MappedFiles::default());
        let path = |number: usize| folder.path().join(number.to_string());
        let map = |number| {
            fs::write(path(number), "weights").unwrap();
            files.map(&path(number)).unwrap()
        };
        let _mappings: Vec<_> = (0..MOST_KEPT_OPEN + 2).map(map).collect();
        fs::write(path(99), "other weights").unwrap();
        fs::rename(path(99), path(MOST_KEPT_OPEN)).unwrap();
        assert_eq!(files.check(), Ok(()));
        fs::write(path(MOST_KEPT_OPEN + 1), "cut").unwrap();
        assert_eq!(files.check().unwrap_err().code, Code::ModelChanged);
    }
}
