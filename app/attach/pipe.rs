//! Pipes that are named as files, such as a shell's `<(command)`. Only `ask` reads them: in the chat, standard input is
//! the keyboard, and a pipe that stays silent could not be cancelled.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use sconce_engine::Control;
use sconce_session::Range;

use super::read::{Reading, read_source, unreadable};
use super::target::{checked, existing, split_range};
use crate::documents::Refusal;

pub const STANDARD_INPUT: &str = "standard input";
const NAMES_OF_STANDARD_INPUT: [&str; 4] = ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"];

#[derive(Clone, PartialEq)]
pub struct Pipe {
    /// It is unset for standard input.
    pub path: Option<PathBuf>,
    pub range: Option<Range>,
}

impl Pipe {
    /// The pipe that `typed` names, if it names one and any range after it is valid.
    pub fn parse(typed: &str) -> Option<Self> {
        let (name, range) = split_range(typed).map_or((typed, None), |(name, range)| (name, Some(range)));
        let pipe = if NAMES_OF_STANDARD_INPUT.contains(&name) {
            Self { path: None, range }
        } else {
            let (path, range) = existing(typed).filter(|(path, _)| is_pipe(path))?;
            Self { path: Some(path), range }
        };
        pipe.range.is_none_or(|range| checked(range).is_ok()).then_some(pipe)
    }

    pub fn is_standard_input(&self) -> bool {
        self.path.is_none()
    }

    pub fn name(&self) -> PathBuf {
        self.path.clone().unwrap_or(STANDARD_INPUT.into())
    }

    pub(super) fn read(&self, control: &Control) -> Result<Reading, Refusal> {
        let Some(path) = &self.path else {
            return read_source(io::stdin(), Some(&self.name()), self.range, control);
        };
        read_source(File::open(path).map_err(unreadable)?, Some(path), self.range, control)
    }
}

#[cfg(unix)]
fn is_pipe(path: &Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo())
}

#[cfg(not(unix))]
fn is_pipe(_: &Path) -> bool {
    false
}
