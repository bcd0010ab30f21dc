//! A server's entry in `models.toml`, and the requests to it. Its key is read when needed and never shown.

use std::io::Read;
use std::time::Duration;

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic};
use sconce_session::settings;
use sconce_session::toml_file::Table;
use serde_json::{Value, json};
use ureq::http::{Request, Uri, request};

use super::chunk::error_message;
use crate::abort::Abort;
use crate::net::{self, Response};

const DEFAULT_TIMEOUT_S: usize = 300;
const LISTING_LIMIT: u64 = 16_000_000;
const DETAILS_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_MESSAGE: usize = 600;

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub url: String,
    pub(super) model: Option<String>,
    key_variable: Option<String>,
    /// Whether the user lets the key go unencrypted to another host.
    key_over_http: bool,
    /// How long the server may stay silent.
    timeout: Duration,
}

impl Server {
    pub fn read(table: &mut Table) -> Option<Self> {
        let url = table.checked("url", base_url);
        let (model, key_variable) = (table.get("model"), table.get("api_key_env"));
        let key_over_http = table.get("api_key_over_http").unwrap_or(false);
        let seconds = table.checked("timeout_s", |value| settings::count(value, 86_400));
        if url.is_none() && (model.is_some() || key_variable.is_some() || seconds.is_some()) {
            table.complain(
                "has no usable url, so its model, api_key_env and timeout_s are ignored",
                "They are for servers. A local model is named by source.",
            );
        }
        let timeout = Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_S) as u64);
        Some(Self { url: url?, model, key_variable, key_over_http, timeout })
    }

    pub fn host(&self) -> String {
        self.url.split('/').nth(2).unwrap_or_default().to_owned()
    }
}

fn base_url(text: String) -> Result<String, String> {
    let uri = text.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri = uri.ok_or("it must be an address such as http://127.0.0.1:8000/v1")?;
    if uri.query().is_some() || uri.authority().is_some_and(|authority| authority.as_str().contains('@')) {
        return Err("it must hold no password and no query; name a key's variable in api_key_env".into());
    }
    let base = text.trim_end_matches('/').trim_end_matches("/chat/completions");
    Ok(if uri.path() == "/" { format!("{base}/v1") } else { base.to_owned() })
}

pub(super) struct Connection {
    server: Server,
    key: Option<String>,
}

impl Connection {
    pub fn new(server: &Server) -> Result<Self, Diagnostic> {
        let connection = Self { server: server.clone(), key: server.key_variable.as_deref().and_then(net::variable) };
        if server.key_variable.is_some() && connection.key.is_none() {
            let hint = "Export the key under that name. api_key_env takes the name of a variable, not the key.";
            return Err(connection.failed(&format!("Its key is missing: {} is not set", connection.variable()), hint));
        }
        if connection.key.is_some() && !server.key_over_http && !net::is_secure(&server.url) {
            let problem = "Its key is not sent, because anyone on the way could read it in plain HTTP to another host";
            let hint = "Use an https:// url or an ssh tunnel. On a network that you trust, add \
                        `api_key_over_http = true` to its entry in models.toml.";
            return Err(connection.failed(problem, hint));
        }
        Ok(connection)
    }

    /// Fetches the server's list of models. It is null if the server keeps none and the entry names a model.
    pub fn models(&self, control: &Control) -> Result<Value, Abort> {
        let response = net::send(self.request("GET", "models"), (), self.server.timeout, control);
        let response = response.map_err(|error| self.unreachable(&error, control))?;
        if matches!(response.status.as_u16(), 404 | 405 | 501) && self.server.model.is_some() {
            return Ok(Value::Null);
        }
        let bytes = self.accept(response)?.bytes(LISTING_LIMIT).map_err(|error| self.unreachable(&error, control))?;
        let hint = "Check its url in models.toml, which usually ends in /v1.";
        serde_json::from_slice(&bytes).map_err(|_| self.failed("Its list of models is not JSON", hint).into())
    }

    /// Asks Ollama's own API about a model.
    pub fn ollama_details(&self, model: &str, control: &Control) -> Value {
        self.details("POST", "api/show", json!({"model": model}).to_string(), control)
    }

    /// Asks llama-server's own API about its model and its chat template.
    pub fn llama_properties(&self, control: &Control) -> Value {
        self.details("GET", "props", String::new(), control)
    }

    /// Fetches a `path` that is beside `/v1`. The answer is null if there is none, as behind a proxy that serves only `/v1`.
    fn details(&self, method: &str, path: &str, body: String, control: &Control) -> Value {
        let fetch = || {
            let url = format!("{}/{path}", self.server.url.strip_suffix("/v1")?);
            let request = self.request(method, "").uri(url).header("content-type", "application/json");
            let timeout = self.server.timeout.min(DETAILS_TIMEOUT);
            let response = net::send(request, body, timeout, control).ok().filter(|it| it.status.is_success())?;
            serde_json::from_slice(&response.bytes(LISTING_LIMIT).ok()?).ok()
        };
        fetch().unwrap_or_default()
    }

    pub fn complete(&self, body: &Value, control: &Control) -> Result<Response, Abort> {
        let request = self.request("POST", "chat/completions").header("content-type", "application/json");
        let response = net::send(request, body.to_string(), self.server.timeout, control);
        Ok(self.accept(response.map_err(|error| self.unreachable(&error, control))?)?)
    }

    /// Makes the diagnostic for `problem`, with the key taken out: `problem` may quote the server, and servers quote
    /// wrong keys.
    pub fn failed(&self, problem: &str, hint: &str) -> Diagnostic {
        let problem = self.key.as_ref().map_or_else(|| problem.to_owned(), |key| problem.replace(key, "[key]"));
        let problem: String = problem.chars().take(LONGEST_MESSAGE).collect();
        Diagnostic::new(Code::ServerFailed, &self.server.url, format!("{}.", problem.trim_end_matches('.')), hint)
    }

    fn request(&self, method: &str, path: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(format!("{}/{path}", self.server.url));
        self.key.iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")))
    }

    fn unreachable(&self, error: &std::io::Error, control: &Control) -> Abort {
        if control.is_cancelled() {
            return Abort::Cancelled;
        }
        let hint = "Check that the server is running at that url. For a slow one, raise timeout_s in its entry.";
        self.failed(&format!("The request failed: {error}"), hint).into()
    }

    fn accept(&self, response: Response) -> Result<Response, Diagnostic> {
        let status = response.status;
        let hint = match (status.as_u16(), response.seconds_to_wait()) {
            (200..=299, _) => return Ok(response),
            (401 | 403, _) if self.key.is_some() => format!("Check the key in {}.", self.variable()),
            (401 | 403, _) => "Put its key in a variable, and name that in api_key_env in models.toml.".into(),
            (300..=399 | 404 | 405, _) => "Check url, which usually ends in /v1, and model in models.toml.".into(),
            (429 | 503, Some(seconds)) => format!("The server is busy. Try again in {seconds} s."),
            (429 | 503, None) => "The server is busy. Try again shortly.".into(),
            (500.., _) => "See the server's log, and try again.".into(),
            _ => {
                "Change what the server names. If the conversation is too long, unpin turns or start a new one.".into()
            }
        };
        let mut bytes = Vec::new();
        // The status alone will do if the body does not come.
        let _ = response.take(64 * 1024).read_to_end(&mut bytes);
        let said = error_message(&String::from_utf8_lossy(&bytes));
        Err(self.failed(format!("The server answered {status}: {said}").trim_end_matches([':', ' ']), &hint))
    }

    /// The name of the key's variable, for messages. A value that does not look like such a name is not shown, as it
    /// may be the key itself.
    fn variable(&self) -> &str {
        let is_usual = |name: &&str| name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        self.server.key_variable.as_deref().filter(is_usual).unwrap_or("the variable that api_key_env names")
    }
}
