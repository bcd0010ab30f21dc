//! Why a request gets no reply, and how each API spells that.

use hyper::StatusCode;
use sconce_protocol::{Code, Diagnostic};
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub cause: Box<Diagnostic>,
}

/// The status follows from the code. Clients repeat a request after 5xx, so that is kept for when a repeat can help.
impl From<Diagnostic> for Refusal {
    fn from(cause: Diagnostic) -> Self {
        let status = match cause.code {
            Code::ModelNotFound => StatusCode::NOT_FOUND,
            Code::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Code::MemoryShort | Code::ModelChanged => StatusCode::SERVICE_UNAVAILABLE,
            Code::InternalError | Code::DeviceFailed | Code::NonFiniteLogits => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, cause: Box::new(cause) }
    }
}

impl Refusal {
    pub fn invalid(subject: impl Into<String>, message: impl Into<String>, hint: &str) -> Self {
        Diagnostic::new(Code::InputInvalid, subject, message, hint).into()
    }

    pub fn denied(status: StatusCode, subject: &str, message: impl Into<String>, hint: &str) -> Self {
        Self::from(Diagnostic::new(Code::AccessDenied, subject, message, hint)).with(status)
    }

    pub fn with(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// The `error` object of OpenAI's APIs.
    pub fn for_openai(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let mut error = self.error(kind, "This model's maximum context length is exceeded.");
        error["param"] = json!(self.cause.subject);
        error
    }

    /// The whole body of an error of Anthropic's API.
    pub fn for_anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": self.error(kind, "The prompt is too long.")})
    }

    /// Clients show only the message, so it holds the subject and the hint too. They recognize a full context by the
    /// API's own words for it, `too_long`, and then shorten their conversation.
    fn error(&self, kind: &str, too_long: &str) -> Value {
        let Diagnostic { code, subject, message, hint, .. } = &*self.cause;
        let start = if *code == Code::ContextExceeded { too_long.to_owned() } else { format!("{subject}:") };
        json!({"type": kind, "code": code, "message": format!("{start} {message} {hint}"), "hint": hint})
    }
}
