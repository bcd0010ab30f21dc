//! Keeps two running copies of sconce from losing each other's changes to a small file.

use std::fs::TryLockError;
use std::path::Path;
use std::thread;
use std::time::Duration;

use sconce_protocol::Diagnostic;

use crate::files;

const PAUSE: Duration = Duration::from_millis(20);
/// How often the lock is tried. Its holder may be suspended, so the wait must end.
const ATTEMPTS: usize = 250;

/// Runs `change` while this process alone may change the file at `path`. The lock is a file beside it, since `change`
/// replaces the file itself.
pub fn while_locked(path: &Path, change: impl FnOnce() -> Result<(), Diagnostic>) -> Result<(), Diagnostic> {
    let lock = files::open_private(&path.with_extension("lock")).map_err(|error| files::write_failed(path, error))?;
    for _ in 0..ATTEMPTS {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(PAUSE),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => return change(),
        }
    }
    Err(files::write_failed(path, "another sconce has locked it"))
}
