//! HTTP that can be cancelled at any moment, even while a server says nothing.

mod address;
mod proxy;
mod retry;

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use sconce_engine::Control;
use ureq::http::{HeaderMap, Request, StatusCode, Uri, request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody};

pub use self::address::{origin, redirected};

pub const MAX_REDIRECTS: usize = 8;
/// How often a wait looks for a cancellation.
pub const POLL: Duration = Duration::from_millis(25);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const PIECE_BYTES: usize = 128 * 1024;

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far less C to build than AWS-LC")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(cryptography));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("sconce/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        // Callers follow redirects themselves, to decide where a secret may go.
        .max_redirects(0)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .input_buffer_size(PIECE_BYTES)
        .build()
        .new_agent()
});

/// A response, whose body is read through `Read`. Dropping it closes the connection when the server next writes.
pub struct Response {
    pub status: StatusCode,
    headers: HeaderMap,
    pieces: Receiver<io::Result<Vec<u8>>>,
    unread: io::Cursor<Vec<u8>>,
    control: Control,
}

/// Sends a request through the proxy that the environment names. `timeout` bounds each silence of the server.
pub fn send(
    request: request::Builder,
    body: impl AsSendBody + Send + 'static,
    timeout: Duration,
    control: &Control,
) -> io::Result<Response> {
    let request = request.body(body).map_err(io::Error::other)?;
    let proxy = proxy::choose(request.uri(), variable)?;
    let route = proxy.as_ref().map(|proxy| format!(" (through the proxy {}:{})", proxy.host(), proxy.port()));
    let explain = move |error: io::Error| {
        let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(ureq::Error::Timeout(ureq::Timeout::Connect)) => "the connection timed out".to_owned(),
            Some(ureq::Error::Timeout(_)) => format!("the server was silent for {} s", timeout.as_secs_f32()),
            _ if error.kind() == io::ErrorKind::UnexpectedEof => "the server hung up".to_owned(),
            _ => error.to_string(),
        };
        io::Error::other(cause + route.as_deref().unwrap_or_default())
    };
    let configured = AGENT.configure_request(request).proxy(proxy);
    let request = configured.timeout_per_read(Some(timeout)).timeout_per_write(Some(timeout)).build();

    let (head_sender, head) = mpsc::sync_channel(1);
    let (piece_sender, pieces) = mpsc::sync_channel(8);
    thread::Builder::new().spawn(move || transfer(request, &head_sender, &piece_sender, explain))?;
    let (status, headers) = receive(&head, control)?.ok_or_else(|| io::Error::other("the request was lost"))?;
    Ok(Response { status, headers, pieces, unread: io::Cursor::default(), control: control.clone() })
}

/// Runs a request on a thread of its own, since ureq's calls cannot be interrupted. It ends when nobody listens any
/// more.
fn transfer(
    request: Request<impl AsSendBody>,
    head: &SyncSender<io::Result<(StatusCode, HeaderMap)>>,
    pieces: &SyncSender<io::Result<Vec<u8>>>,
    explain: impl Fn(io::Error) -> io::Error,
) {
    let (parts, body) = match AGENT.run(request) {
        Ok(response) => response.into_parts(),
        Err(error) => return drop(head.send(Err(explain(error.into_io())))),
    };
    if head.send(Ok((parts.status, parts.headers))).is_err() {
        return;
    }
    let mut body = body.into_reader();
    let mut buffer = vec![0; PIECE_BYTES];
    loop {
        match body.read(&mut buffer) {
            Ok(0) => return,
            Ok(length) if pieces.send(Ok(buffer[..length].to_vec())).is_err() => return,
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return drop(pieces.send(Err(explain(error)))),
        }
    }
}

fn receive<T>(channel: &Receiver<io::Result<T>>, control: &Control) -> io::Result<Option<T>> {
    while !control.is_cancelled() {
        match channel.recv_timeout(POLL) {
            Ok(value) => return value.map(Some),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
    Err(io::Error::other("cancelled"))
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// How long the server asks to be left alone, if it says.
    pub fn seconds_to_wait(&self) -> Option<u64> {
        retry::seconds_to_wait(&self.headers)
    }

    /// The whole body, which may have at most `limit` bytes.
    pub fn bytes(self, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
            return Err(io::Error::other(format!("the answer is over the limit of {limit} bytes")));
        }
        Ok(bytes)
    }
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            self.unread = io::Cursor::new(receive(&self.pieces, &self.control)?.unwrap_or_default());
        }
        self.unread.read(buffer)
    }
}

/// Whether a secret sent to `url` is encrypted or stays on this machine.
pub fn is_secure(url: &str) -> bool {
    url.parse().is_ok_and(|uri: Uri| uri.scheme_str() == Some("https") || proxy::is_loopback(&uri))
}

/// The value of an environment variable that is set and not blank.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether a variable is set to one of the words that `huggingface_hub` takes for true.
pub fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Sleeps for `duration`. Returns false if it was cancelled.
pub fn pause(duration: Duration, control: &Control) -> bool {
    let end = Instant::now() + duration;
    while Instant::now() < end && !control.is_cancelled() {
        thread::sleep(POLL);
    }
    !control.is_cancelled()
}
