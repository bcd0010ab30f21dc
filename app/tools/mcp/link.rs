//! What all tasks of one server share: the limits on its output, its last words, and the fault that ended it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rmcp::ServiceError;
use rmcp::transport::DynamicTransportError;
use rmcp::transport::streamable_http_client::StreamableHttpError;
use sconce_session::format;
use serde_json::Value;
use tokio::sync::watch;

use super::secrets::Secrets;
use crate::attach;
use crate::tools::output::shortened;

pub const MESSAGE_LIMIT: usize = 16_000_000;
pub const CHECK: &str = "Check its entry in mcp.json. In the chat, /tools starts it again.";

/// A server that writes more than these bytes, messages or requests within the window is stopped.
const FLOOD_WINDOW: Duration = Duration::from_secs(10);
const FLOOD_BYTES: usize = 64_000_000;
const FLOOD_MESSAGES: usize = 20_000;
/// Each request of a server takes an answer, which waits in memory until the server reads it.
const FLOOD_REQUESTS: usize = 100;
/// How much of a server's log is kept, and how much of that is quoted.
const LOG_BYTES: usize = 8192;
const QUOTED_LINES: usize = 8;
const QUOTED_LINE_BYTES: usize = 300;
const PROBLEM_BYTES: usize = 1000;

/// What went wrong with a server, in whole sentences.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub message: String,
    pub hint: String,
}

impl Problem {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into() }
    }

    pub fn too_long() -> Self {
        let limit = format::bytes(MESSAGE_LIMIT as u64);
        Self::new(format!("It was stopped for a message of over {limit}."), CHECK)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    fault: watch::Sender<Option<Problem>>,
    secrets: Secrets,
    traffic: Mutex<Traffic>,
}

struct Traffic {
    window_start: Instant,
    bytes: usize,
    messages: usize,
    requests: usize,
    log: VecDeque<u8>,
}

impl Link {
    pub fn new(secrets: Secrets) -> Self {
        let traffic =
            Traffic { window_start: Instant::now(), bytes: 0, messages: 0, requests: 0, log: VecDeque::new() };
        Self(Arc::new(Shared { fault: watch::Sender::new(None), secrets, traffic: Mutex::new(traffic) }))
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.0.traffic.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Ends the link. Only the first problem counts, since the others follow from it.
    pub fn fail(&self, problem: Problem) {
        if self.fault().is_none() {
            let Problem { message, hint } = self.redacted(problem);
            self.0.fault.send_replace(Some(Problem { message: message + &self.last_words(), hint }));
        }
    }

    pub fn fault(&self) -> Option<Problem> {
        self.0.fault.borrow().clone()
    }

    pub async fn failed(&self) -> Problem {
        let mut fault = self.0.fault.subscribe();
        let fault = fault.wait_for(Option::is_some).await.ok().and_then(|fault| fault.clone());
        fault.expect("the link holds the sender")
    }

    /// Counts what the server has written, and ends the link if that is a flood. Returns whether to read on. A message that
    /// is not JSON is given as null.
    pub fn count(&self, bytes: usize, message: Option<&Value>) -> bool {
        let mut traffic = self.traffic();
        if traffic.window_start.elapsed() > FLOOD_WINDOW {
            traffic.window_start = Instant::now();
            (traffic.bytes, traffic.messages, traffic.requests) = (0, 0, 0);
        }
        traffic.bytes += bytes;
        if let Some(message) = message {
            traffic.messages += 1;
            traffic.requests += usize::from(message.get("method").is_some() && message.get("id").is_some());
        }
        let excess = match *traffic {
            Traffic { bytes, .. } if bytes > FLOOD_BYTES => format::bytes(FLOOD_BYTES as u64),
            Traffic { messages, .. } if messages > FLOOD_MESSAGES => format::plural(FLOOD_MESSAGES, "message"),
            Traffic { requests, .. } if requests > FLOOD_REQUESTS => format::plural(FLOOD_REQUESTS, "request"),
            _ => return true,
        };
        drop(traffic);
        let seconds = FLOOD_WINDOW.as_secs();
        self.fail(Problem::new(format!("It was stopped for a flood of over {excess} in {seconds} s."), CHECK));
        false
    }

    /// Keeps the end of what the server writes besides its messages.
    pub fn log(&self, bytes: &[u8]) {
        let log = &mut self.traffic().log;
        log.extend(&bytes[bytes.len().saturating_sub(LOG_BYTES)..]);
        log.drain(..log.len().saturating_sub(LOG_BYTES));
    }

    /// The end of the log as a sentence with a space before it, or nothing.
    pub fn last_words(&self) -> String {
        let bytes: Vec<u8> = self.traffic().log.iter().copied().collect();
        let text = self.0.secrets.hide(&attach::plain_text(&String::from_utf8_lossy(&bytes)));
        // The first word of a full log is cut, and may be the end of a secret.
        let text = match text.split_once(char::is_whitespace) {
            Some((_, rest)) if bytes.len() == LOG_BYTES => rest,
            _ => &text,
        };
        // The frames of a JavaScript stack would push the error itself out.
        let mut lines: Vec<_> = text.lines().filter(|line| !line.starts_with("    at ")).map(str::trim).collect();
        lines.retain(|line| !line.is_empty());
        lines.dedup();
        let last = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
        let last: Vec<_> = last.iter().map(|line| shortened(line, QUOTED_LINE_BYTES)).collect();
        if last.is_empty() { String::new() } else { format!(" Its last words: {}", last.join(" | ")) }
    }

    /// Makes a problem that quotes the server fit for a diagnostic.
    pub fn redacted(&self, problem: Problem) -> Problem {
        Problem { message: shortened(&self.hide(&problem.message), PROBLEM_BYTES), ..problem }
    }

    /// Replaces the entry's secrets in a text.
    pub fn hide(&self, text: &str) -> String {
        self.0.secrets.hide(text)
    }
}

/// A server's text as the end of a sentence, on one line.
pub fn quote(text: &str) -> String {
    let text = attach::plain_text(&shortened(text, LOG_BYTES));
    text.split_whitespace().collect::<Vec<_>>().join(" ").trim_end_matches('.').to_owned() + "."
}

pub fn transport_problem(error: &DynamicTransportError) -> Problem {
    match error.error.downcast_ref() {
        Some(StreamableHttpError::<Problem>::Client(problem)) => problem.clone(),
        _ => Problem::new(format!("The connection failed: {}", quote(&error.error.to_string())), CHECK),
    }
}

pub fn service_problem(error: ServiceError) -> Problem {
    let message = match error {
        ServiceError::TransportSend(error) => return transport_problem(&error),
        ServiceError::McpError(error) => format!("It answered with an error: {}", quote(&error.message)),
        ServiceError::TransportClosed => "It closed the connection before it answered.".to_owned(),
        ServiceError::UnexpectedResponse => "Its answer does not have the form that MCP prescribes.".to_owned(),
        other => format!("The request failed: {}", quote(&other.to_string())),
    };
    Problem::new(message, CHECK)
}
