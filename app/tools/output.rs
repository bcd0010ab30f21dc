//! Turns what a tool gave into a result. Whatever is cut or left out is told to both the model and the user.

use std::time::Duration;

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{CallResult, CallStatus, format};

/// The room for a result's text is never less, so that an error can be read.
const LEAST_BYTES: usize = 200;

#[derive(Clone, Copy)]
pub struct SizeLimit {
    pub bytes: usize,
    is_from_context: bool,
}

impl SizeLimit {
    pub fn new(setting: usize, room: Option<usize>) -> Self {
        let room = room.filter(|&room| room < setting);
        Self { bytes: room.unwrap_or(setting).max(LEAST_BYTES), is_from_context: room.is_some() }
    }
}

/// Why a call was ended from outside.
#[derive(Clone, Copy)]
pub enum Stop {
    Cancelled,
    TimedOut(Duration),
}

#[derive(Default)]
pub struct Output {
    pub text: String,
    pub is_error: bool,
    pub stop: Option<Stop>,
    /// The end of a server's log, for the user to see if the call's time ran out.
    pub last_words: String,
    /// What a tool that kept to the limit of size by itself has left out, as a sentence.
    pub cut: Option<String>,
    /// Sentences for the model, which follow the text and are never cut.
    pub notes: Vec<String>,
    /// What the user is told, each with its hint.
    pub alerts: Vec<(Code, String, String)>,
}

impl Output {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::text(text) }
    }

    pub fn stopped(stop: Stop) -> Self {
        Self { stop: Some(stop), ..Self::default() }
    }

    /// Tells the model and the user the same thing.
    pub fn tell(&mut self, code: Code, message: String, hint: &str) {
        self.notes.push(message.clone());
        self.alerts.push((code, message, hint.to_owned()));
    }

    pub fn finish(mut self, tool: &str, limit: SizeLimit) -> (CallResult, Vec<Diagnostic>) {
        if self.text.len() > limit.bytes {
            self.cut = Some(middle_left_out(self.text.len() as u64));
            self.text = excerpt(&self.text, &self.text, limit.bytes);
        }
        if let Some(cut) = self.cut.take() {
            let size = format::bytes(limit.bytes as u64);
            let (whose, hint) = match limit.is_from_context {
                true => ("the room in the context", "A larger context takes more of it."),
                false => ("the limit", "tool_result_kb in config.toml sets the limit."),
            };
            self.tell(Code::ToolResultCut, format!("The result was cut at {size}, {whose}. {cut}"), hint);
        }
        let status = match self.stop {
            Some(Stop::Cancelled) => {
                self.notes.push("The user stopped the call. It may have done part of its work.".to_owned());
                CallStatus::Cancelled
            }
            Some(Stop::TimedOut(time)) => {
                let seconds = time.as_secs_f64();
                let message = format!("The call was stopped after {seconds} s. It may have done part of its work.");
                let hint = "tool_seconds in config.toml sets the limit.".to_owned();
                self.alerts.push((Code::ToolTimedOut, message.clone() + &self.last_words, hint));
                self.notes.push(message);
                CallStatus::Failed
            }
            None if self.is_error => CallStatus::Failed,
            None => CallStatus::Done,
        };
        let mut text = self.text;
        for note in self.notes {
            let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
            text += &format!("{gap}[{note}]");
        }
        let describe = |(code, message, hint)| Diagnostic::new(code, tool, message, hint);
        (CallResult { status, text }, self.alerts.into_iter().map(describe).collect())
    }
}

pub fn middle_left_out(whole_bytes: u64) -> String {
    format!("It had {}, and its middle is left out.", format::bytes(whole_bytes))
}

/// The beginning of `start` and the end of `end`, in at most `limit` bytes. An error is often at the end of a text.
pub fn excerpt(start: &str, end: &str, limit: usize) -> String {
    const GAP: &str = "\n[…]\n";
    let room = limit.saturating_sub(GAP.len());
    let start = &start[..start.floor_char_boundary(room - room / 3)];
    let end = &end[end.ceil_char_boundary(end.len().saturating_sub(room / 3))..];
    [start, GAP, end].concat()
}

/// The beginning of a text that may be too long for a message.
pub fn shortened(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(limit)]) }
}
