//! All that a command prints: its result on standard output, and everything else on standard error.

use std::borrow::Cow;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use sconce_protocol::{Diagnostic, Progress, Stage};
use serde_json::{Map, Value, json};

use super::CommandError;
use crate::doctor::redact::Redactor;
use crate::files;

pub const INTERRUPTED: u8 = 130;

const DOWNLOAD_BAR: &str =
    "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes} · {decimal_bytes_per_sec} · {eta}";
const COUNT_BAR: &str = "{msg} {wide_bar} {human_pos}/{human_len}";
const SHARE_BAR: &str = "{msg} {wide_bar} {percent}% · {eta}";
const CLOCK: &str = "{msg} {spinner} {elapsed}";

#[derive(Default)]
pub struct Console {
    /// The JSON object that is printed at the end, if `--json` is given.
    json: Option<Map<String, Value>>,
    diagnostics: Vec<Diagnostic>,
    /// It is set if the output is meant to be published.
    pub redactor: Option<Redactor>,
    bar: Option<(Stage, ProgressBar)>,
    /// Whether text has been left on the terminal without its newline.
    line_open: bool,
    /// Whether text has been left without its newline in a pipe or a file, which standard error may share.
    redirected_line_open: bool,
    in_aside: bool,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self { json: json.then(Map::new), ..Self::default() }
    }

    /// Sets keys of the JSON value. They are printed however the command ends.
    pub fn record(&mut self, fields: Value) {
        if let (Some(json), Value::Object(fields)) = (&mut self.json, fields) {
            json.extend(fields);
        }
    }

    /// Prints part of the result, unless JSON stands in for it. A pipe or a file gets the text unchanged.
    pub fn print(&mut self, text: &str) -> Result<(), CommandError> {
        if self.json.is_some() || text.is_empty() {
            return Ok(());
        }
        self.clear_bar();
        if std::mem::take(&mut self.in_aside) {
            self.close_line();
            to_stderr("\n");
        }
        if !io::stdout().is_terminal() {
            self.redirected_line_open = !text.ends_with('\n');
            return to_stdout(text);
        }
        self.line_open = !text.ends_with('\n');
        to_stdout(&escape_for_terminal(text))
    }

    /// Shows a person at a terminal what is not part of the result, such as reasoning.
    pub fn aside(&mut self, text: &str) {
        if self.json.is_none() && io::stderr().is_terminal() && !text.is_empty() {
            self.clear_bar();
            (self.in_aside, self.line_open) = (true, !text.ends_with('\n'));
            let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
            let (dim, normal) = if plain { ("", "") } else { ("\x1b[2m", "\x1b[22m") };
            to_stderr(&format!("{dim}{}{normal}", escape_for_terminal(text)));
        }
    }

    /// Prints a line for the user on standard error.
    pub fn tell(&mut self, line: &str) {
        self.clear_bar();
        self.close_line();
        let start = if std::mem::take(&mut self.redirected_line_open) { "\n" } else { "" };
        to_stderr(&format!("{start}{}\n", escape_for_terminal(line)));
    }

    pub fn report(&mut self, mut diagnostic: Diagnostic) {
        if let Some(redactor) = &self.redactor {
            diagnostic = redactor.diagnostic(diagnostic);
        }
        self.tell(&describe(&diagnostic));
        self.diagnostics.push(diagnostic);
    }

    /// The diagnostics that have been reported so far.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.diagnostics
    }

    /// Draws a progress bar, if standard error is a terminal.
    pub fn progress(&mut self, Progress { stage, done, total }: Progress) {
        if self.bar.as_ref().is_none_or(|(shown, _)| *shown != stage) {
            self.clear_bar();
            let (label, template) = match stage {
                Stage::Downloading => ("Downloading", DOWNLOAD_BAR),
                Stage::Verifying => ("Checking the cached files", DOWNLOAD_BAR),
                Stage::Quantizing => ("Quantizing", DOWNLOAD_BAR),
                Stage::Waiting => ("Waiting for the Hub", COUNT_BAR),
                Stage::Loading => ("Loading", COUNT_BAR),
                Stage::ReadingPrompt => ("Reading", COUNT_BAR),
                Stage::ReadingPictures => ("Looking at the pictures", SHARE_BAR),
                Stage::PreparingGpu => ("Preparing the GPU (a first load compiles its kernels)", CLOCK),
                _ => ("Measuring", COUNT_BAR),
            };
            let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::new(total).with_style(style.progress_chars("━╸─")).with_message(label);
            let bar = bar.with_position(done);
            // The bytes that a resumed download starts with are not part of its rate.
            bar.reset_eta();
            if template == CLOCK {
                bar.enable_steady_tick(Duration::from_millis(120));
            }
            self.bar = Some((stage, bar));
        }
        if let Some((_, bar)) = &self.bar {
            bar.set_length(total);
            bar.set_position(done);
        }
    }

    /// Reports how the command ended, prints the JSON value, and returns the exit status.
    pub fn finish(mut self, result: Result<(), CommandError>) -> ExitCode {
        self.clear_bar();
        self.close_line();
        let mut status = self.status_of(result);
        if let Some(mut fields) = self.json.take() {
            fields.insert("diagnostics".into(), json!(self.diagnostics));
            let printed = to_stdout(&(escape_controls(&Value::Object(fields).to_string()) + "\n"));
            status = status.max(self.status_of(printed));
        }
        ExitCode::from(status)
    }

    fn status_of(&mut self, result: Result<(), CommandError>) -> u8 {
        let (status, cause) = match result {
            Ok(()) | Err(CommandError::PipeClosed) => (0, None),
            Err(CommandError::Failed) => (1, None),
            Err(CommandError::Refused(cause)) => (1, Some(cause)),
            Err(CommandError::Usage(cause)) => (2, Some(cause)),
            Err(CommandError::Interrupted) => (INTERRUPTED, None),
        };
        if let Some(cause) = cause {
            self.report(cause);
        }
        status
    }

    fn clear_bar(&mut self) {
        if let Some((_, bar)) = self.bar.take() {
            bar.finish_and_clear();
        }
    }

    fn close_line(&mut self) {
        match (std::mem::take(&mut self.line_open), io::stdout().is_terminal()) {
            (true, true) => drop(to_stdout("\n")),
            (true, false) => to_stderr("\n"),
            (false, _) => {}
        }
    }
}

pub fn describe(Diagnostic { severity, code, subject, message, hint, .. }: &Diagnostic) -> String {
    let hint = if hint.is_empty() { String::new() } else { format!("\n  Hint: {hint}") };
    format!("{severity} {code} · {subject}\n  {message}{hint}")
}

fn to_stdout(text: &str) -> Result<(), CommandError> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => CommandError::PipeClosed,
        _ => files::write_failed(Path::new("standard output"), error).into(),
    })
}

/// Writes to standard error. A failure is ignored, since there is nowhere left to report it.
pub fn to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Shows control characters as symbols, so that text from a model or a file cannot drive the terminal.
pub fn escape_for_terminal(text: &str) -> Cow<'_, str> {
    let drives = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    let symbol = |character: char| match character {
        _ if !drives(character) => character,
        '\0'..' ' => char::from_u32(0x2400 + u32::from(character)).unwrap_or(char::REPLACEMENT_CHARACTER),
        _ => char::REPLACEMENT_CHARACTER,
    };
    if text.contains(drives) { text.chars().map(symbol).collect() } else { text.into() }
}

/// Escapes DEL and the C1 controls. JSON lets them through as they are, and terminals obey some of them.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}
