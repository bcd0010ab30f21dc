//! The saved KV caches, one file for each conversation. The engine writes and checks them.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sconce_protocol::Diagnostic;
use sconce_ui::Id;

use crate::{files, paths};

/// An unfinished file this old was left by a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// Makes the folder. If that fails, the engine says so when it comes to write.
pub fn cache_file(conversation: Id) -> PathBuf {
    let mut builder = DirBuilder::new();
    // A cache holds the conversation's tokens.
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    let _ = builder.recursive(true).create(paths::caches_dir());
    path_of(conversation)
}

fn path_of(conversation: Id) -> PathBuf {
    paths::caches_dir().join(format!("{conversation}.kv"))
}

pub(super) fn remove(conversation: Id) -> Result<(), Diagnostic> {
    let path = path_of(conversation);
    if path.exists() { fs::remove_file(&path).map_err(|error| files::write_failed(&path, error)) } else { Ok(()) }
}

/// Removes the oldest caches until the rest fit. That costs no text: their conversations are read again.
pub fn trim_caches(limit_bytes: u64) {
    trim(&paths::caches_dir(), limit_bytes);
}

pub(super) fn trim(folder: &Path, limit_bytes: u64) {
    let described = files::children(folder).into_iter().filter_map(|path| {
        let metadata = fs::metadata(&path).ok()?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    });
    let mut newest_first: Vec<_> = described.collect();
    newest_first.sort_by_key(|(modified, ..)| Reverse(*modified));
    let mut total = 0;
    for (modified, bytes, path) in newest_first {
        let surplus = match path.extension().and_then(|extension| extension.to_str()) {
            Some("kv") => {
                total += bytes;
                total > limit_bytes
            }
            Some("partial") => modified.elapsed().is_ok_and(|age| age > ABANDONED_AFTER),
            _ => false,
        };
        if surplus {
            let _ = fs::remove_file(path);
        }
    }
}
