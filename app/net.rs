//! HTTP that can be cancelled at any moment, even while a server says nothing.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{env, thread};

use sconce_engine::Control;
use ureq::http::{HeaderMap, Request, StatusCode, Uri, request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Proxy};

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

/// Reading it gives the body. Dropping it closes the connection when the server next writes.
pub struct Response {
    pub status: StatusCode,
    headers: HeaderMap,
    pieces: Receiver<io::Result<Vec<u8>>>,
    unread: io::Cursor<Vec<u8>>,
    control: Control,
}

/// Sends a request through the proxy that the environment names. `patience` bounds each silence of the server.
pub fn send(
    request: request::Builder,
    body: impl AsSendBody + Send + 'static,
    patience: Duration,
    control: &Control,
) -> io::Result<Response> {
    let request = request.body(body).map_err(io::Error::other)?;
    let proxy = proxy_for(request.uri())?;
    let route = proxy.as_ref().map(|proxy| format!(" (through the proxy {}:{})", proxy.host(), proxy.port()));
    let explain = move |error: io::Error| {
        let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(ureq::Error::Timeout(ureq::Timeout::Connect)) => "the connection timed out".to_owned(),
            Some(ureq::Error::Timeout(_)) => format!("the server was silent for {} s", patience.as_secs_f32()),
            _ if error.kind() == io::ErrorKind::UnexpectedEof => "the server hung up".to_owned(),
            _ => error.to_string(),
        };
        io::Error::other(cause + route.as_deref().unwrap_or_default())
    };
    let configured = AGENT.configure_request(request).proxy(proxy);
    let request = configured.timeout_per_read(Some(patience)).timeout_per_write(Some(patience)).build();

    let (head_sender, head) = mpsc::sync_channel(1);
    let (piece_sender, pieces) = mpsc::sync_channel(8);
    thread::Builder::new().spawn(move || transfer(request, &head_sender, &piece_sender, explain))?;
    let (status, headers) = receive(&head, control)?.ok_or_else(|| io::Error::other("the request was lost"))?;
    Ok(Response { status, headers, pieces, unread: io::Cursor::default(), control: control.clone() })
}

/// Runs on its own thread, since ureq's calls cannot be interrupted. It ends when nobody listens any more.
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

/// The value of an environment variable that is set and not blank.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// ureq's own choice would send `http://` requests, as to a local server, through `HTTPS_PROXY`.
fn proxy_for(uri: &Uri) -> io::Result<Option<Proxy>> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    if either_case("no_proxy").is_some_and(|list| is_exempt(uri, &list)) {
        return Ok(None);
    }
    let names = [format!("{}_proxy", uri.scheme_str().unwrap_or("http")), "all_proxy".to_owned()];
    let Some((name, address)) = names.iter().find_map(|name| Some((name, either_case(name)?))) else { return Ok(None) };
    let proxy = Proxy::new(&address).ok().filter(|_| !address.to_lowercase().starts_with("socks"));
    proxy.map(Some).ok_or_else(|| io::Error::other(format!("{} is not an HTTP proxy's address", name.to_uppercase())))
}

fn is_exempt(uri: &Uri, no_proxy: &str) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let with_port = uri.port().map(|port| format!("{host}:{port}"));
    no_proxy.to_lowercase().split([',', ' ']).any(|entry| {
        let domain = entry.trim_start_matches(['*', '.']);
        let covers = |name: &String| name == domain || name.ends_with(&format!(".{domain}"));
        entry == "*" || !domain.is_empty() && (covers(&host) || with_port.as_ref().is_some_and(covers))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_domains_and_their_hosts() {
        let uri = Uri::from_static("http://hub.example.org:8080/x");
        for list in ["*", "localhost, example.org", ".example.org", "*.EXAMPLE.org", "hub.example.org:8080"] {
            assert!(is_exempt(&uri, list), "{list}");
        }
        for list in [",", "ample.org", "hub.example.org:80", "hub"] {
            assert!(!is_exempt(&uri, list), "{list}");
        }
    }
}
