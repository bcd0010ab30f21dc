//! The `[serve]` table of `config.toml`.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use sconce_session::toml_file::Table;

/// The key is no flag, since other users can read a command line.
pub const KEY_VARIABLE: &str = "SCONCE_API_KEY";

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub port: u16,
    /// How long an unused model stays loaded. `None` keeps it.
    pub idle: Option<Duration>,
    /// The origins of the web pages that may use the server.
    pub origins: Vec<String>,
    /// Further names by which clients may address the server.
    pub hosts: Vec<String>,
    /// The fields that are taken out of a request, with a warning, instead of being refused.
    pub ignored_fields: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            // Ollama's is 11434, so both can run while the user moves over.
            port: 11435,
            idle: Some(Duration::from_mins(30)),
            origins: Vec::new(),
            hosts: Vec::new(),
            ignored_fields: Vec::new(),
        }
    }
}

impl Options {
    pub fn read(table: &mut Table) -> Self {
        let defaults = Self::default();
        Self {
            port: table.get("port").unwrap_or(defaults.port),
            idle: table.checked("idle_minutes", idle_time).unwrap_or(defaults.idle),
            origins: table.checked("origins", origins).unwrap_or_default(),
            hosts: table.checked("hosts", hosts).unwrap_or_default(),
            ignored_fields: table.get("ignored_fields").unwrap_or_default(),
        }
    }
}

fn idle_time(minutes: f64) -> Result<Option<Duration>, String> {
    const YEAR: f64 = 525_600.0;
    if !(0.0..=YEAR).contains(&minutes) {
        return Err(format!("it must be from 0 to {YEAR}, not {minutes}"));
    }
    Ok((minutes > 0.0).then(|| Duration::from_secs_f64(60.0 * minutes)))
}

fn origins(listed: Vec<String>) -> Result<Vec<String>, String> {
    let origin = |text: &String| {
        // An address that is copied from a browser ends in a slash, and an origin does not.
        let origin = text.trim().trim_end_matches('/');
        match origin.split_once("://") {
            Some((_, host)) if !host.contains(['/', '*']) => Ok(origin.to_owned()),
            _ => Err(format!("{text:?} is not one origin, such as \"http://localhost:3000\"")),
        }
    };
    listed.iter().map(origin).collect()
}

fn hosts(listed: Vec<String>) -> Result<Vec<String>, String> {
    match listed.iter().find(|name| name.is_empty() || name.contains(['/', ':', '*', ' '])) {
        Some(name) => Err(format!("{name:?} is not a name without a port, such as \"desk.local\"")),
        None => Ok(listed),
    }
}

/// The addresses that a name or an IP address stands for, IPv4's first.
pub fn addresses(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> = (host.trim_matches(['[', ']']), port).to_socket_addrs()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}
