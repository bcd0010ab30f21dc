//! Turns paths, globs, folders and commands into attachments. Errors are whole sentences for the user, unless a
//! function says otherwise.

mod command;
mod complete;
mod gather;
mod gitignore;
mod glob;
mod names;
mod picture;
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

pub use self::command::{describe_exit, run_command, shell};
pub use self::complete::{FileIndex, paths_starting};
pub use self::gather::{PICTURE, gather, gather_with_pipes};
pub use self::glob::Pattern;
pub use self::picture::{attached as attached_picture, check_picture, picture_from};
pub use self::pipe::{Pipe, STANDARD_INPUT};
pub use self::read::{ALL_LINES, Reading, is_html, read_source, refuse_secret, reread, sniff, unreadable};
pub use self::secrets::{holds_secret, is_secret_name};
pub use self::target::exists;
pub use self::terminal_text::plain as plain_text;
pub use self::walk::{CREDENTIALS, Kind, UNREADABLE, Walk};
pub use self::words::{names_files, names_pictures, shell_words, split};

/// The error of work that was stopped through its `Control`.
const CANCELLED: &str = "Cancelled.";

fn refused(typed: &str, reason: &str) -> String {
    format!("{typed} cannot be attached: {reason}.")
}
