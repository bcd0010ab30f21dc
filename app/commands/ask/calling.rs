//! The tools that `--allow-tool` names, and the calls of them that `ask` runs.

use sconce_protocol::{Code, Diagnostic, Tool, ToolCall};
use sconce_session::format::{bytes, plural};
use sconce_session::{CallResult, CallStatus, ToolServer};

use crate::commands::CommandError;
use crate::commands::runner::{GRACE, Runner};
use crate::tools::{ToolEvent, Toolbox};

/// The most lines and bytes that standard error shows of a result. The JSON and the history have all of it.
const SHOWN_LINES: usize = 8;
const SHOWN_BYTES: usize = 800;

#[derive(Default)]
pub struct AllowedTools {
    toolbox: Option<Toolbox>,
    pub offered: Vec<Tool>,
}

impl AllowedTools {
    /// Starts the servers that `names` need, and waits for their tools. Without a name it does nothing.
    pub async fn start(&mut self, runner: &mut Runner<'_>, names: &[String]) -> Result<(), CommandError> {
        if names.is_empty() {
            return Ok(());
        }
        let toolbox = self.toolbox.insert(Toolbox::allowing(names));
        let mut warnings = Vec::new();
        let servers = runner.until_interrupted(toolbox.ready(|warning| warnings.push(warning))).await;
        warnings.into_iter().for_each(|warning| runner.console.report(warning));
        self.offered = ToolServer::offered(&servers??);
        if self.offered.is_empty() {
            let (message, hint) = ("It offers no tool.", "Name another server, or leave --allow-tool out.");
            return Err(Diagnostic::new(Code::InputInvalid, names.join(", "), message, hint).into());
        }
        Ok(())
    }

    /// Runs a call, and shows it and its result. An interruption cancels it, and there is no result if that takes long.
    /// `room` is the most bytes of result that the context can take.
    pub async fn run(&mut self, runner: &mut Runner<'_>, call: ToolCall, room: Option<usize>) -> Option<CallResult> {
        let toolbox = self.toolbox.as_mut()?;
        runner.console.tell(&format!("Calling {} {}", call.name, call.arguments));
        let control = toolbox.run(call, room);
        let mut diagnostics = Vec::new();
        let result = match runner.until_interrupted(finished(toolbox, &mut diagnostics)).await {
            Ok(result) => Some(result),
            Err(_) => {
                control.cancel();
                tokio::time::timeout(GRACE, finished(toolbox, &mut diagnostics)).await.ok()
            }
        };
        if let Some(CallResult { status, text }) = &result {
            let heading = match status {
                CallStatus::Done => "Result",
                CallStatus::Cancelled => "Stopped",
                CallStatus::Started | CallStatus::Failed | CallStatus::Refused => "Failed",
            };
            runner.console.tell(&format!("  {heading}: {}", abridged(text)));
        }
        diagnostics.into_iter().for_each(|diagnostic| runner.console.report(diagnostic));
        result
    }

    /// Ends the servers.
    pub async fn close(self) {
        if let Some(toolbox) = self.toolbox {
            toolbox.close().await;
        }
    }
}

async fn finished(toolbox: &mut Toolbox, reported: &mut Vec<Diagnostic>) -> CallResult {
    loop {
        match toolbox.next().await {
            ToolEvent::Finished { result, diagnostics, .. } => {
                reported.extend(diagnostics);
                return result;
            }
            ToolEvent::Diagnostic(diagnostic) => reported.push(diagnostic),
            ToolEvent::Servers(_) | ToolEvent::Previewed { .. } => {}
        }
    }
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
