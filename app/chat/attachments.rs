//! Finds and reads the files that the user attaches, and completes their paths.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use sconce_session::{Attachment, MESSAGE_LIMIT};
use sconce_ui::unquoted;

use crate::{files, paths};

const MAX_PATHS: usize = 200;

/// Resolves a path that was typed, completed or dropped on the terminal. A name that exists as it stands is not
/// unquoted.
pub fn locate(typed: &str) -> PathBuf {
    let literal = paths::expand(typed);
    if literal.symlink_metadata().is_ok() {
        return literal;
    }
    let path = unquoted(typed);
    let in_url = path.strip_prefix("file://").map(|rest| rest.strip_prefix("localhost").unwrap_or(rest));
    match in_url.filter(|path| path.starts_with('/')).map(|path| percent_decode_str(path).decode_utf8_lossy()) {
        // On Windows the slash stands before a drive's letter.
        Some(path) => PathBuf::from(&path[usize::from(cfg!(windows))..]),
        None => paths::expand(path),
    }
}

/// Reads the file that `typed` names. The error is the reason, in words for the user.
pub fn attachment(typed: &str) -> Result<Attachment, String> {
    let path = locate(typed);
    let text = attached_text(&path).map_err(|reason| format!("{typed} cannot be attached: {reason}."))?;
    let path = std::path::absolute(&path).unwrap_or(path);
    Ok(Attachment {
        name: short_name(&path),
        path: Some(path.display().to_string()),
        text,
        is_fresh: true,
        ..Attachment::default()
    })
}

pub fn attached_text(path: &Path) -> Result<String, String> {
    match files::open_regular(path).and_then(|file| files::read_text_within(file, MESSAGE_LIMIT)) {
        Ok(text) if text.is_empty() => Err("it is empty".to_owned()),
        Ok(text) if text.contains('\0') => Err("it is binary, not text".to_owned()),
        text => text.map_err(|error| error.to_string()),
    }
}

/// Shortens a path to one from the working folder or from `~`, which tells files apart without telling a server who the
/// user is.
fn short_name(path: &Path) -> String {
    let below = |folder: PathBuf| path.strip_prefix(&folder).ok().filter(|_| folder.parent().is_some());
    match (std::env::current_dir().ok().and_then(below), below(paths::home())) {
        (Some(near), Some(at_home)) if near.as_os_str().len() > at_home.as_os_str().len() => {
            Path::new("~").join(at_home)
        }
        (Some(near), _) => near.to_owned(),
        (None, Some(at_home)) => Path::new("~").join(at_home),
        (None, None) => path.to_owned(),
    }
    .display()
    .to_string()
}

/// The paths that complete `typed`, and keep its spelling. A folder ends in a slash.
pub fn paths_starting(typed: &str) -> Vec<String> {
    let (folder, start) = typed.split_at(typed.rfind('/').map_or(0, |slash| slash + 1));
    let children = files::children(&paths::expand(if folder.is_empty() { "." } else { folder }));
    let is_wanted = |name: &str| name.starts_with(start) && (start.starts_with('.') || !name.starts_with('.'));
    let wanted = children.iter().filter(|path| is_wanted(files::file_name(path))).take(MAX_PATHS);
    wanted.map(|path| format!("{folder}{}{}", files::file_name(path), if path.is_dir() { "/" } else { "" })).collect()
}
