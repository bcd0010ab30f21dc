//! Child processes that have no terminal, and that end with all their descendants when sconce does.

#[cfg(unix)]
mod keeper;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use serde::{Deserialize, Serialize};

#[cfg(windows)]
pub use self::windows::{Process, isolate};
#[cfg(unix)]
pub use self::{keeper::isolate, unix::Process};

#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    Exited {
        /// Such as `exit status 3`.
        how: String,
        is_success: bool,
        /// Whether the program left processes behind, which were then ended.
        left_processes: bool,
    },
    NotFound,
    /// The program could not be started or watched, for this reason.
    Failed(String),
}

impl Ending {
    fn of(status: std::process::ExitStatus, left_processes: bool) -> Self {
        Self::Exited { how: crate::attach::describe_exit(status), is_success: status.success(), left_processes }
    }
}
