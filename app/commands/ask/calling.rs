//! The tools that `--allow-tool` names, and the calls of them that `ask` runs.

use sconce_protocol::{Code, Diagnostic, Tool, ToolCall};
use sconce_session::CallResult;
use sconce_session::format::{bytes, plural};

use crate::commands::CommandError;
use crate::commands::runner::Runner;

/// The most lines and bytes that standard error shows of a result. The JSON and the history have all of it.
const SHOWN_LINES: usize = 8;
const SHOWN_BYTES: usize = 800;

#[derive(Default)]
pub struct AllowedTools {
    pub offered: Vec<Tool>,
}

impl AllowedTools {
    pub async fn start(&mut self, _: &mut Runner<'_>, names: &[String]) -> Result<(), CommandError> {
        let unknown = |name| Diagnostic::new(Code::InputInvalid, name, "There is no such tool.", "Leave it out.");
        names.first().map_or(Ok(()), |name| Err(unknown(name).into()))
    }

    pub async fn run(&mut self, _: &mut Runner<'_>, _: ToolCall, _: Option<usize>) -> Option<CallResult> {
        None
    }

    pub async fn close(self) {}
}

/// The start of a text. Its further lines are indented, so that none can pass for one of sconce's own.
pub fn abridged(text: &str) -> String {
    let text = text.trim();
    let start: Vec<_> = text[..text.floor_char_boundary(SHOWN_BYTES)].lines().take(SHOWN_LINES).collect();
    let lines = text.lines().count();
    let shown = start.join("\n    ");
    if text.len() <= SHOWN_BYTES && lines <= SHOWN_LINES {
        return shown;
    }
    format!("{shown}… ({}, {} in all)", plural(lines, "line"), bytes(text.len() as u64))
}
