//! The checks that every request passes before it is routed: its `Host`, its `Origin` and its key.

use std::net::{IpAddr, SocketAddr};

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue, ORIGIN};
use hyper::http::uri::Authority;
use sconce_protocol::{Code, Diagnostic};
use sha2::{Digest, Sha256};

use super::refusal::Refusal;
use super::{KEY_VARIABLE, Options};

/// A shorter key on a network could be guessed.
const SHORTEST_KEY: usize = 16;

pub struct Guard {
    /// The key's hash. The time that comparing hashes takes tells nothing about the key.
    key: Option<[u8; 32]>,
    is_loopback: bool,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Guard {
    pub fn new(host: &str, addresses: &[SocketAddr], options: &Options) -> Result<Self, Diagnostic> {
        let key = std::env::var_os(KEY_VARIABLE).unwrap_or_default();
        let key = key.as_encoded_bytes().trim_ascii();
        let is_loopback = addresses.iter().all(|address| address.ip().is_loopback());
        if !is_loopback && key.len() < SHORTEST_KEY {
            let message =
                format!("Other machines can reach it, so it needs a key of at least {SHORTEST_KEY} characters.");
            let hint = format!("Set {KEY_VARIABLE}, for example to the output of `openssl rand -hex 16`.");
            return Err(Diagnostic::new(Code::ServeFailed, host, message, hint));
        }
        Ok(Self {
            key: (!key.is_empty()).then(|| Sha256::digest(key).into()),
            is_loopback,
            hosts: options.hosts.iter().cloned().chain([host.to_owned()]).collect(),
            origins: options.origins.clone(),
        })
    }

    /// Refuses a name that is not this server's. A web page could have pointed it here (DNS rebinding).
    pub fn check_host(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let mut given = headers.get_all(HOST).iter();
        let authority = given.next().filter(|_| given.next().is_none());
        let authority = authority.and_then(|value| Authority::try_from(value.as_bytes()).ok());
        let name = authority.as_ref().map_or("", Authority::host).trim_matches(['[', ']']);
        let is_own = match name.parse::<IpAddr>() {
            Ok(address) => address.is_loopback() || !self.is_loopback,
            Err(_) => {
                self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|it| it.eq_ignore_ascii_case(name))
            }
        };
        if is_own {
            return Ok(());
        }
        let message = format!("The request is addressed to {name:.80?}, which is not a name of this server.");
        let hint = "Use localhost, or add the name to `hosts` under [serve] in config.toml.";
        Err(Refusal::denied(StatusCode::FORBIDDEN, "Host", message, hint))
    }

    /// Returns the origin of the web page that sent the request, if one did and it is listed.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, Refusal> {
        let is_listed =
            |origin: &HeaderValue| self.origins.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
        let Some(origin) = headers.get_all(ORIGIN).iter().find(|origin| !is_listed(origin)) else {
            return Ok(headers.get(ORIGIN).cloned());
        };
        let origin = String::from_utf8_lossy(origin.as_bytes());
        let message = format!("The request comes from the web page {origin:.80}, which may not use this server.");
        let hint = "If you trust that page, add it to `origins` under [serve] in config.toml.";
        Err(Refusal::denied(StatusCode::FORBIDDEN, "Origin", message, hint))
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(key) = &self.key else { return Ok(()) };
        let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map(|(_, token)| token);
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        if given.any(|given| Sha256::digest(given.trim_ascii()) == *key) {
            return Ok(());
        }
        let hint = format!("Send the server's {KEY_VARIABLE} as `Authorization: Bearer KEY` or as `x-api-key`.");
        Err(Refusal::denied(StatusCode::UNAUTHORIZED, "key", "The request has no key, or a wrong one.", &hint))
    }
}
