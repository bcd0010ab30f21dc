//! What one typed path stands for: a file with its range, a folder, a glob, or a pipe.

use std::fs;
use std::path::{self, PathBuf};

use percent_encoding::percent_decode_str;
use sconce_engine::Control;
use sconce_session::Range;

use super::glob::{self, Pattern};
use super::pipe::Pipe;
use super::walk::{Kind, Walk};
use crate::paths;

/// How many entries [`exists`] looks at before it takes a glob to have a match.
const QUICK_LOOK: usize = 20_000;

pub enum Target {
    File(PathBuf, Option<Range>),
    Folder(PathBuf),
    Glob(Vec<Pattern>),
    Pipe(Pipe),
}

impl Target {
    /// Makes the paths absolute. A name that exists is never read as a range or a glob. The error is a clause.
    pub fn parse(typed: &str) -> Result<Self, String> {
        if let Some((path, range)) = existing(typed) {
            let path = path::absolute(&path).map_err(|error| error.to_string())?;
            return match (path.is_dir(), range) {
                (true, None) => Ok(Self::Folder(path)),
                (true, Some(_)) => Err("a range needs one file, and this is a folder".to_owned()),
                (false, range) => Ok(Self::File(path, range.map(checked).transpose()?)),
            };
        }
        if typed.starts_with("http://") || typed.starts_with("https://") {
            return Err("sconce does not fetch web addresses; save the page, and attach its file".to_owned());
        }
        match split_range(typed) {
            Some((name, _)) if glob::is_glob(name) => Err("a range needs one file, and this is a glob".to_owned()),
            None if glob::is_glob(typed) => glob::parse(typed).map(Self::Glob),
            _ => Err(why_absent(typed)),
        }
    }
}

/// Whether `typed` names anything: a path, with or without a range, or a glob that has a match.
pub fn exists(typed: &str) -> bool {
    let has_match = |pattern: &Pattern| {
        let control = Control::default();
        Walk::new(pattern, QUICK_LOOK, &control).is_ok_and(|mut walk| {
            walk.any(|entry| !matches!(entry.kind, Kind::Folder | Kind::NotSearched(_))) || walk.is_cut_short()
        })
    };
    existing(typed).is_some()
        || matches!(Target::parse(typed), Ok(Target::Glob(patterns)) if patterns.iter().any(has_match))
}

/// The path that `typed` names and the range after it, if something is at that path.
pub fn existing(typed: &str) -> Option<(PathBuf, Option<Range>)> {
    let find = |name: &str| Some(locate(name)).filter(|path| path.symlink_metadata().is_ok());
    if let Some(path) = find(typed) {
        return Some((path, None));
    }
    // Compilers and `grep -n` put a colon after the line too.
    let (name, range) = split_range(typed.strip_suffix(':').unwrap_or(typed))?;
    match find(name) {
        Some(path) => Some((path, Some(range))),
        // A compiler writes `path:line:column`.
        None => split_range(name).and_then(|(name, line)| Some((find(name)?, Some(line)))),
    }
}

/// Resolves `~` and a `file://` address.
pub fn locate(typed: &str) -> PathBuf {
    let in_url = typed.strip_prefix("file://").map(|rest| rest.strip_prefix("localhost").unwrap_or(rest));
    match in_url.filter(|path| path.starts_with('/')).map(|path| percent_decode_str(path).decode_utf8_lossy()) {
        // On Windows the slash stands before a drive's letter.
        Some(path) => PathBuf::from(&path[usize::from(cfg!(windows))..]),
        None => paths::expand(typed),
    }
}

pub fn split_range(typed: &str) -> Option<(&str, Range)> {
    let (name, range) = typed.rsplit_once(':')?;
    let (first, last) = range.split_once(['-', '–']).unwrap_or((range, range));
    let last = if last.is_empty() { None } else { Some(last.parse().ok()?) };
    Some((name, Range { first: first.parse().ok()?, last }))
}

pub fn checked(range: Range) -> Result<Range, String> {
    if range.first == 0 {
        Err("lines and pages are counted from 1".to_owned())
    } else if range.last.is_some_and(|last| last < range.first) {
        Err("its range ends before it starts".to_owned())
    } else {
        Ok(range)
    }
}

fn why_absent(typed: &str) -> String {
    if typed.rsplit_once(':').is_some_and(|(name, _)| locate(name).is_file()) {
        return "a range is written as :10-20, :10- or :10".to_owned();
    }
    fs::metadata(locate(typed)).map_or_else(|error| error.to_string(), |_| "it has only just appeared".to_owned())
}
