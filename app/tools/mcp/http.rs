//! The streamable HTTP transport: the SDK's, over sconce's own HTTP client with its proxies and certificates.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use rmcp::model::{ClientJsonRpcMessage, ClientRequest, ErrorData, ServerJsonRpcMessage};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::{
    SseError, StreamableHttpClient, StreamableHttpClientTransportConfig, StreamableHttpError,
    StreamableHttpPostResponse as Answer,
};
use sse_stream::{Sse, SseStream};
use tokio::sync::mpsc;
use ureq::http::{HeaderName, HeaderValue, Method, Request};

use super::entry::{Endpoint, OLD_TRANSPORT_HINT, SIGN_IN_HINT};
use super::link::{self, CHECK, Link, MESSAGE_LIMIT, Problem};
use crate::config::ToolSettings;
use crate::net::{self, Response};
use crate::tools::call::CancelOnDrop;

const SESSION_HEADER: &str = "mcp-session-id";
/// The longest silence of a server. Calls have limits of their own, so this only frees the thread of an abandoned one.
const SILENCE: Duration = Duration::from_secs(ToolSettings::MOST_SECONDS + 60);
const ERROR_BODY_BYTES: u64 = 64_000;

type Error = StreamableHttpError<Problem>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Events = BoxStream<'static, Result<Sse, SseError>>;

pub fn transport(endpoint: &Endpoint, link: Link) -> StreamableHttpClientTransport<Http> {
    let config = StreamableHttpClientTransportConfig::with_uri(endpoint.url.as_str());
    StreamableHttpClientTransport::with_client(Http { endpoint: Arc::new(endpoint.clone()), link }, config)
}

#[derive(Clone)]
pub struct Http {
    endpoint: Arc<Endpoint>,
    link: Link,
}

/// A response whose body is unread. Dropping it ends the reading.
struct Reply {
    response: Response,
    guard: CancelOnDrop,
}

impl StreamableHttpClient for Http {
    type Error = Problem;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<Answer, Error> {
        let reply = self.send(Method::POST, session.as_deref(), headers, Some(serde_json::to_vec(&message)?)).await?;
        let status = reply.response.status;
        let request = if let ClientJsonRpcMessage::Request(request) = &message { Some(request) } else { None };
        if status == 400
            && let Some(request) = request
        {
            // This is how a server refuses a version of the protocol, and it may not have read the request's id.
            let body = reply.error_body().await;
            let error = match serde_json::from_str(&body) {
                Ok(ServerJsonRpcMessage::Error(answer)) => answer.error,
                _ => ErrorData::invalid_request(format!("HTTP {status} {body}"), None),
            };
            return Ok(Answer::Json(ServerJsonRpcMessage::error(error, Some(request.id.clone())), None));
        }
        if !status.is_success() {
            let is_first = request.is_some_and(|it| matches!(it.request, ClientRequest::InitializeRequest(_)));
            return Err(Error::Client(self.refusal(reply, is_first).await));
        }
        if request.is_none() || (status == 202 && session.is_some()) {
            return Ok(Answer::Accepted);
        }
        let session = reply.response.header(SESSION_HEADER).map(str::to_owned);
        if reply.is_events() {
            return Ok(Answer::Sse(self.events(reply)?, session));
        }
        let kind = reply.response.header("content-type").unwrap_or("no content type").to_owned();
        let body = reply.body(MESSAGE_LIMIT as u64 + 1).await.map_err(|error| Error::Client(lost(&error)))?;
        if body.len() > MESSAGE_LIMIT {
            return Err(Error::Client(Problem::too_long()));
        }
        self.link.count(body.len(), None);
        let message = serde_json::from_str(&encoding_rs::UTF_8.decode(&body).0).map_err(|_| {
            let message = format!("It answered with something that is not MCP ({kind}).");
            Error::Client(Problem::new(message, "Check its url in mcp.json. It usually ends in /mcp."))
        })?;
        Ok(Answer::Json(message, session))
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Error> {
        self.send(Method::DELETE, Some(&session), headers, None).await.map(drop)
    }

    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        mut headers: Headers,
    ) -> Result<Events, Error> {
        if let Some(id) = last_event.and_then(|id| id.parse().ok()) {
            headers.insert(HeaderName::from_static("last-event-id"), id);
        }
        let reply = self.send(Method::GET, session.as_deref(), headers, None).await?;
        if reply.response.status.is_success() && reply.is_events() {
            self.events(reply)
        } else if reply.response.status.is_server_error() {
            Err(Error::Client(self.refusal(reply, false).await))
        } else {
            Err(Error::ServerDoesNotSupportSse)
        }
    }
}

impl Http {
    /// Sends one request to the entry's own address. No redirect is followed, so its headers go nowhere else.
    async fn send(
        &self,
        method: Method,
        session: Option<&str>,
        protocol_headers: Headers,
        body: Option<Vec<u8>>,
    ) -> Result<Reply, Error> {
        let mut headers: Headers = self.endpoint.headers.iter().cloned().collect();
        headers.extend(protocol_headers);
        let mut set =
            |name, value: &str| value.parse().map(|value| headers.insert(HeaderName::from_static(name), value));
        let _ = set("accept", "application/json, text/event-stream");
        if body.is_some() {
            let _ = set("content-type", "application/json");
        }
        if let Some(session) = session {
            let _ = set(SESSION_HEADER, session);
        }
        let request = Request::builder().method(method).uri(&self.endpoint.url);
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let guard = CancelOnDrop::default();
        let control = guard.0.clone();
        let sent = tokio::task::spawn_blocking(move || match body {
            Some(body) => net::send(request, body, SILENCE, &control),
            None => net::send(request, (), SILENCE, &control),
        });
        let response = sent.await?.map_err(|error| Error::Client(lost(&error)))?;
        if response.status == 404 && session.is_some() {
            return Err(Error::SessionExpired);
        }
        Ok(Reply { response, guard })
    }

    async fn refusal(&self, reply: Reply, is_first: bool) -> Problem {
        let status = reply.response.status;
        if status.is_redirection() {
            let place = reply.response.header("location").unwrap_or("another address");
            let place = place.split(['?', '#']).next().unwrap_or_default();
            let hint =
                "sconce follows no redirect, so that headers reach no other place. Put that address in mcp.json.";
            return Problem::new(format!("It redirects to {}", link::quote(place)), hint);
        }
        let challenge = reply.response.header("www-authenticate").unwrap_or_default().to_lowercase();
        let path = self.endpoint.url.split('?').next().unwrap_or_default().trim_end_matches('/');
        let (meaning, hint) = match status.as_u16() {
            401 if challenge.starts_with("bearer") && self.endpoint.headers.is_empty() => {
                ("It wants a token or a sign-in with OAuth, which sconce cannot do. ", SIGN_IN_HINT)
            }
            401 | 403 => ("It refused access. ", SIGN_IN_HINT),
            404 | 405 if is_first && path.ends_with("/sse") => {
                ("It seems to speak only the old HTTP+SSE transport. ", OLD_TRANSPORT_HINT)
            }
            404 | 405 => {
                ("", "Check its url in mcp.json. It usually ends in /mcp, and the old SSE transport will not do.")
            }
            _ => ("", CHECK),
        };
        let is_page = reply.response.header("content-type").is_some_and(|kind| kind.contains("html"));
        let body = if is_page { String::new() } else { reply.error_body().await };
        let words = if body.trim().is_empty() { ".".to_owned() } else { format!(": {}", link::quote(&body)) };
        Problem::new(format!("{meaning}It answered HTTP {status}{words}"), hint)
    }

    /// Reads a stream of events on a thread of its own. A flood or an endless event ends the link.
    fn events(&self, Reply { mut response, guard }: Reply) -> Result<Events, Error> {
        let (sender, mut pieces) = mpsc::channel(1);
        thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = response.read(&mut buffer)
                && sender.blocking_send(buffer[..length].to_vec()).is_ok()
            {}
        })?;
        let unfinished = Arc::new(AtomicUsize::new(0));
        let (link, counter) = (self.link.clone(), unfinished.clone());
        let pieces = stream::poll_fn(move |context| pieces.poll_recv(context)).map(move |piece| {
            let _keeps_reading = &guard;
            if counter.fetch_add(piece.len(), Relaxed) > MESSAGE_LIMIT {
                link.fail(Problem::too_long());
            }
            link.count(piece.len(), None);
            link.fault().map_or(Ok(io::Cursor::new(piece)), Err)
        });
        let link = self.link.clone();
        let events = SseStream::from_bytes_stream(pieces).inspect(move |event| {
            unfinished.store(0, Relaxed);
            let data = event.as_ref().ok().and_then(|event| event.data.as_deref()).unwrap_or_default();
            link.count(0, Some(&serde_json::from_str(data).unwrap_or_default()));
        });
        Ok(events.boxed())
    }
}

impl Reply {
    fn is_events(&self) -> bool {
        self.response.header("content-type").is_some_and(|kind| kind.to_lowercase().starts_with("text/event-stream"))
    }

    /// The body's first bytes, up to `limit`.
    async fn body(self, limit: u64) -> io::Result<Vec<u8>> {
        let Self { response, guard: _guard } = self;
        let read = move || {
            let mut body = Vec::new();
            response.take(limit).read_to_end(&mut body).map(|_| body)
        };
        tokio::task::spawn_blocking(read).await?
    }

    async fn error_body(self) -> String {
        String::from_utf8_lossy(&self.body(ERROR_BODY_BYTES).await.unwrap_or_default()).into_owned()
    }
}

fn lost(error: &io::Error) -> Problem {
    Problem::new(format!("It could not be reached: {error}."), "Check that it runs, and its url in mcp.json.")
}
