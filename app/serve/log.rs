//! What the server tells the person who runs it. Nothing here holds the text of a prompt or of a reply.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use sconce_protocol::{Code, Diagnostic, FinishReason, Outcome};
use sconce_session::format;

pub enum Report {
    /// A line about a request or a model.
    Line(String),
    Diagnostic(Diagnostic),
    /// The number of requests that are running or waiting has changed to this.
    Requests(usize),
}

#[derive(Clone)]
pub struct Log(Arc<dyn Fn(Report) + Send + Sync>);

impl Log {
    pub fn new(report: impl Fn(Report) + Send + Sync + 'static) -> Self {
        Self(Arc::new(report))
    }

    pub fn line(&self, line: String) {
        self.0(Report::Line(line));
    }

    pub fn requests(&self, count: usize) {
        self.0(Report::Requests(count));
    }

    /// Logs a diagnostic that no request's text has gone into.
    pub fn diagnostic(&self, diagnostic: Diagnostic) {
        self.0(Report::Diagnostic(diagnostic));
    }

    /// Logs a diagnostic about a request. Its words are withheld unless its kind is known never to quote one.
    pub fn about_request(&self, diagnostic: &Diagnostic) {
        let never_quotes = matches!(
            diagnostic.code,
            Code::AccessDenied
                | Code::CacheNotSaved
                | Code::ContextExceeded
                | Code::DeviceFailed
                | Code::DraftUnused
                | Code::FieldUnsupported
                | Code::KernelFallback
                | Code::MemoryShort
                | Code::ModelChanged
                | Code::ModelNotFound
                | Code::NonFiniteLogits
                | Code::QueueFull
                | Code::ReplyCut
                | Code::SettingIgnored
                | Code::VisionUnavailable
        );
        let withheld = "Only the client was told the details, since they may quote its request.";
        let mut logged = diagnostic.clone();
        if !never_quotes {
            (logged.subject, logged.message, logged.hint) = ("request".into(), withheld.into(), String::new());
        }
        self.diagnostic(logged);
    }

    pub fn refused(&self, route: &str, status: StatusCode) {
        self.line(format!("{route} · refused with {status}"));
    }

    pub fn finished(&self, route: &str, model: &str, outcome: &Outcome, time: Duration) {
        let result = match outcome {
            Outcome::Replied { finish_reason, usage } => {
                let ending = match finish_reason {
                    FinishReason::Stop | FinishReason::ToolCalls => "",
                    FinishReason::Length => ", cut by a limit",
                    FinishReason::Cancelled => ", until the client left",
                    FinishReason::Error => ", and then failed",
                };
                let [prompt, cached, reply] =
                    [usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens].map(format::count);
                format!("read {prompt} tokens ({cached} cached), wrote {reply}{ending}")
            }
            Outcome::Prompt { tokens, .. } => format!("counted {} tokens", format::count(tokens.len())),
            Outcome::Cancelled => "the client left".to_owned(),
            _ => "failed".to_owned(),
        };
        self.line(format!("{route} · {model} · {result} · {:.1} s", time.as_secs_f64()));
    }
}
