//! Turns paths, globs, folders and commands into attachments. Errors are whole sentences for the user, unless a
//! function says otherwise.

mod command;
mod complete;
mod gather;
mod gitignore;
mod glob;
mod names;
mod pipe;
mod read;
mod secrets;
mod size;
mod target;
mod terminal_text;
#[cfg(all(test, unix))]
mod tests;
mod walk;
mod words;

pub use self::command::run_command;
pub use self::complete::{FileIndex, paths_starting};
pub use self::gather::{gather, gather_with_pipes};
pub use self::pipe::{Pipe, STANDARD_INPUT};
pub use self::read::{ALL_LINES, reread};
pub use self::target::exists;
pub use self::words::{names_files, split};

/// The error of work that was stopped through its `Control`.
const CANCELLED: &str = "Cancelled.";
