//! The requests that sconce makes of the Hub.

use std::io;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Event, Progress, Stage};
use serde::Deserialize;
use serde_json::Value;
use ureq::http::{Method, Request, StatusCode};

use super::id::is_name;
use super::token::Token;
use super::{HubId, cache};
use crate::abort::Abort;
use crate::files;
use crate::net::{self, MAX_REDIRECTS, Response, origin, redirected};

/// How often one request waits for a busy Hub.
const MAX_WAITS: usize = 5;
/// The longest wait for a busy Hub: twice the five minutes over which it counts requests.
const LONGEST_WAIT_S: u64 = 600;
/// A 429 that names no time is tried again after each of these pauses.
const BACKOFF_S: [u64; 3] = [1, 2, 4];
const JSON_LIMIT: u64 = 64_000_000;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn is_offline() -> bool {
    offline_variable().is_some()
}

/// The variable that forbids requests, if one does.
fn offline_variable() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    names.find(|name| net::variable(name).is_some()).filter(|name| net::is_on(name))
}

/// The client for one repository on the Hub.
pub struct Hub<'a> {
    id: &'a HubId,
    endpoint: String,
    token: Token,
    pub control: &'a Control,
    /// Reports events to the user. If it is `None`, a busy Hub is not waited for.
    emit: Option<&'a dyn Fn(Event)>,
}

#[derive(Deserialize)]
pub struct Listing {
    /// The repository's `owner/name`, in the case that its owner wrote it in.
    pub id: Option<String>,
    pub sha: Option<String>,
    siblings: Vec<Sibling>,
    #[serde(default, rename = "cardData")]
    card: Value,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    size: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct RemoteFile {
    pub name: String,
    pub size: u64,
    /// The blob's name in the cache, and as a rule a hash of its contents.
    pub etag: String,
    pub commit: Option<String>,
}

impl Listing {
    /// The names of the repository's files, without any that could lead outside a snapshot's folder.
    pub fn names(&self) -> Vec<String> {
        // Windows drops the dots and spaces that end a name.
        let is_plain =
            |part: &str| !part.is_empty() && !part.ends_with(['.', ' ']) && !part.contains(['\\', ':', '\0']);
        let names = self.siblings.iter().map(|sibling| &sibling.rfilename);
        names.filter(|name| name.split('/').all(is_plain)).cloned().collect()
    }

    /// The size of a file, if the listing has it. Mirrors tend to leave sizes out.
    pub fn size(&self, name: &str) -> Option<u64> {
        self.siblings.iter().find(|sibling| sibling.rfilename == name)?.size
    }

    pub fn licence(&self) -> &str {
        self.card["license"].as_str().unwrap_or("Hub")
    }
}

impl<'a> Hub<'a> {
    /// Fails if the user has asked to stay offline. Every request needs a `Hub`, so none is made then.
    pub fn new(id: &'a HubId, control: &'a Control, emit: Option<&'a dyn Fn(Event)>) -> Result<Self, Diagnostic> {
        if let Some(variable) = offline_variable() {
            let message = format!("It is not complete in {}, and {variable} is set.", cache::root().display());
            let hint = format!("Unset {variable} to download it. `sconce list` shows what is here.");
            return Err(Diagnostic::new(Code::ModelNotFound, id.to_string(), message, hint));
        }
        let endpoint = net::variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = Token::for_endpoint(&endpoint);
        Ok(Self { id, endpoint: endpoint.trim_end_matches('/').to_owned(), token, control, emit })
    }

    pub fn emit(&self, event: Event) {
        if let Some(emit) = self.emit {
            emit(event);
        }
    }

    pub fn note_withheld_token(&self) {
        if let Token::Withheld = self.token {
            let message = format!("Your token is not sent to {}, since plain HTTP would expose it.", self.host());
            let hint = "Public models need none. For the others, use the mirror's https:// address.";
            self.emit(Event::Diagnostic(Diagnostic::new(Code::TokenWithheld, "HF_ENDPOINT", message, hint)));
        }
    }

    pub fn listing(&self) -> Result<Listing, Abort> {
        let bytes = self.fetch(format!("{}/api/models/{}?blobs=true", self.endpoint, self.id.repository()), None)?;
        serde_json::from_slice(&bytes).map_err(|error| self.failed(None, format!("its listing is not valid ({error})")))
    }

    /// Downloads a small file as text. Returns `None` if it is not text.
    pub fn read_text(&self, name: &str) -> Result<Option<String>, Abort> {
        Ok(files::decode(&self.fetch(self.file_url(name), Some(name))?).ok())
    }

    pub fn describe(&self, name: &str) -> Result<RemoteFile, Abort> {
        let (mut commit, mut etag, mut size) = (None, None, None);
        // The Hub describes a large file in its redirect. The storage behind that has other tags.
        let response = self.follow(Method::HEAD, self.file_url(name), None, |hop| {
            for (found, header) in [(&mut commit, "x-repo-commit"), (&mut etag, "x-linked-etag")] {
                *found = found.take().or(hop.header(header).map(str::to_owned));
            }
            size = size.or(hop.header("x-linked-size").and_then(|size| size.parse().ok()));
            etag.is_some() && size.is_some()
        });
        let response = self.accept(response.map_err(|error| self.failed(Some(name), error))?, Some(name))?;
        let size = size.or_else(|| response.header("content-length")?.parse().ok());
        let etag =
            etag.as_deref().or(response.header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        match (size, etag.filter(|etag| is_name(etag))) {
            (Some(size), Some(etag)) => Ok(RemoteFile { name: name.to_owned(), size, etag: etag.to_owned(), commit }),
            (None, _) => Err(self.failed(Some(name), "it gave no size")),
            (_, None) => Err(self.failed(Some(name), "it gave no usable ETag")),
        }
    }

    /// Asks for the file from `offset` on. The status is the caller's to check.
    pub fn open(&self, name: &str, offset: u64) -> io::Result<Response> {
        let range = (offset > 0).then(|| format!("bytes={offset}-"));
        self.follow(Method::GET, self.file_url(name), range.as_deref(), |_| false)
    }

    /// Asks for the file's first `length` bytes. The status is the caller's to check.
    pub fn open_start(&self, name: &str, length: u64) -> io::Result<Response> {
        self.follow(Method::GET, self.file_url(name), Some(&format!("bytes=0-{}", length - 1)), |_| false)
    }

    /// Turns a refusal into its diagnostic.
    pub fn accept(&self, response: Response, name: Option<&str>) -> Result<Response, Abort> {
        let access = self.token.hint();
        let (code, hint) = match (response.status.as_u16(), name) {
            (200..=399, _) => return Ok(response),
            (401 | 403 | 404, None) => (Code::ModelNotFound, format!("Check the spelling. {access}")),
            (401 | 403, Some(_)) => (Code::DownloadFailed, access.to_owned()),
            (429 | 503, _) if let Some(seconds) = response.seconds_to_wait() => {
                (Code::DownloadFailed, format!("Try again in {seconds} s; the download resumes."))
            }
            _ => (Code::DownloadFailed, "Try again later; the download resumes.".to_owned()),
        };
        let said = response.header("x-error-message").map(|text| format!(": {}", text.trim_end_matches('.')));
        let message = format!("{} answered {}{}.", self.host(), response.status, said.unwrap_or_default());
        Err(Diagnostic::new(code, self.subject(name), message, hint).into())
    }

    pub fn failed(&self, name: Option<&str>, cause: impl std::fmt::Display) -> Abort {
        if self.control.is_cancelled() {
            return Abort::Cancelled;
        }
        let message = format!("The download from {} failed: {cause}.", self.host());
        let hint = "Check the network, HF_ENDPOINT and the proxy variables, then try again; the download resumes.";
        Diagnostic::new(Code::DownloadFailed, self.subject(name), message, hint).into()
    }

    fn subject(&self, name: Option<&str>) -> String {
        name.map_or_else(|| self.id.to_string(), |name| format!("{}/{name}", self.id.repository()))
    }

    /// The endpoint for messages, without any password that it may hold.
    fn host(&self) -> &str {
        self.endpoint.rsplit('@').next().unwrap_or_default()
    }

    /// The address of a file. It is always at `main`, since a mirror may not know its files by the commit that it
    /// reports.
    fn file_url(&self, name: &str) -> String {
        let name = utf8_percent_encode(name, ESCAPED_IN_PATHS);
        format!("{}/{}/resolve/main/{name}", self.endpoint, self.id.repository())
    }

    fn fetch(&self, url: String, name: Option<&str>) -> Result<Vec<u8>, Abort> {
        let response = self.follow(Method::GET, url, None, |_| false).map_err(|error| self.failed(name, error))?;
        self.accept(response, name)?.bytes(JSON_LIMIT).map_err(|error| self.failed(name, error))
    }

    /// Sends a request, and follows redirects until `enough` accepts a response.
    fn follow(
        &self,
        method: Method,
        mut url: String,
        range: Option<&str>,
        mut enough: impl FnMut(&Response) -> bool,
    ) -> io::Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_when_ready(&method, &url, range)?;
            if enough(&response) || !response.status.is_redirection() {
                return Ok(response);
            }
            let location = response.header("location").ok_or_else(|| io::Error::other("a redirect led nowhere"))?;
            url = redirected(&url, location);
        }
        Err(io::Error::other("there were too many redirects"))
    }

    /// Waits as long as a busy server asks, within limits, and sends the request again.
    fn send_when_ready(&self, method: &Method, url: &str, range: Option<&str>) -> io::Result<Response> {
        let mut waits = 0;
        loop {
            let response = self.send(method, url, range)?;
            let seconds = match response.status.as_u16() {
                429 => response.seconds_to_wait().or(BACKOFF_S.get(waits).copied()),
                503 => response.seconds_to_wait(),
                _ => None,
            };
            match seconds {
                Some(seconds @ ..=LONGEST_WAIT_S) if waits < MAX_WAITS && self.emit.is_some() => {
                    self.wait(response.status, seconds.max(1))?;
                }
                _ => return Ok(response),
            }
            waits += 1;
        }
    }

    fn wait(&self, status: StatusCode, seconds: u64) -> io::Result<()> {
        let message = format!("{} answered {status}. sconce waits {seconds} s, and then goes on.", self.host());
        self.emit(Event::Diagnostic(Diagnostic::new(Code::DownloadDelayed, self.subject(None), message, "")));
        for done in 0..=seconds {
            self.emit(Event::Progress(Progress { stage: Stage::Waiting, done, total: seconds }));
            if done < seconds && !net::pause(Duration::from_secs(1), self.control) {
                return Err(io::Error::other("cancelled"));
            }
        }
        Ok(())
    }

    /// Sends one request. The token goes only to the endpoint's own scheme, host and port.
    fn send(&self, method: &Method, url: &str, range: Option<&str>) -> io::Result<Response> {
        let variable = if method == Method::HEAD { "HF_HUB_ETAG_TIMEOUT" } else { "HF_HUB_DOWNLOAD_TIMEOUT" };
        let seconds = net::variable(variable).and_then(|text| text.parse().ok()).unwrap_or(30_u64);
        let is_home = origin(url)? == origin(&self.endpoint)?;
        let mut request = Request::builder().method(method).uri(url);
        if let (Token::Sent(token), true) = (&self.token, is_home) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", range);
        }
        net::send(request, (), Duration::from_secs(seconds.clamp(1, 3600)), self.control)
    }
}
