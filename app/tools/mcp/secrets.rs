//! The secrets in a server's entry, which no diagnostic and no list may show.

use std::cmp::Reverse;

use crate::attach;
use crate::tools::environment::names_secret;

/// A shorter value is more likely a setting such as `true`, and hiding it would garble other words.
const LEAST_BYTES: usize = 6;

#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    /// Adds a secret. Of `Bearer TOKEN`, the token alone is one too.
    pub fn add(&mut self, value: &str) {
        let parts = [value.trim(), value.split_whitespace().last().unwrap_or_default()];
        self.0.extend(parts.into_iter().filter(|part| part.len() >= LEAST_BYTES).map(str::to_owned));
        self.0.sort_by_key(|secret| Reverse(secret.len()));
    }

    /// Adds what is secret in the value of a variable or a flag, as its name or its own form shows.
    pub fn find_in(&mut self, name: &str, value: &str) {
        if names_secret(name) || attach::holds_secret(value) {
            self.add(value);
        } else if let Some((_, address)) = value.split_once("://") {
            self.find_in_address(address);
        } else if let Some((name, value)) = value.split_once(['=', ':']).filter(|(name, _)| names_secret(name)) {
            self.find_in(name, value);
        }
    }

    fn find_in_address(&mut self, address: &str) {
        let (place, query) = address.split_once('?').unwrap_or((address, ""));
        if let Some((user, _)) = place.rsplit_once('@') {
            self.add(user);
            self.add(user.rsplit(':').next().unwrap_or_default());
        }
        // Hosted servers put a key in the path, or in a parameter of any name.
        let looks_like_key = |part: &&str| part.len() >= 20 && part.contains(|c: char| c.is_ascii_digit());
        place.split('/').skip(1).filter(looks_like_key).for_each(|part| self.add(part));
        query.split('&').for_each(|parameter| self.add(parameter.split_once('=').map_or(parameter, |(_, it)| it)));
    }

    pub fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }
}
