//! The names by which models and users know servers and tools.
//!
//! A tool is offered as `SERVER__TOOL`, in the letters and the length that OpenAI's API allows. No server's name has two
//! underscores in a row or ends in one, so a tool's name tells its server before any server has started.

use std::collections::HashMap;

use sha2::{Digest, Sha256};

const SEPARATOR: &str = "__";
const TOOL_LENGTH: usize = 64;
const SERVER_LENGTH: usize = 32;
const HASH_LENGTH: usize = 6;

pub fn hash(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn server_of(tool: &str) -> Option<&str> {
    tool.split_once(SEPARATOR).map(|(server, _)| server)
}

/// Names the servers of `mcp.json`. None gets a `reserved` name.
pub fn for_servers<'a>(written: impl Iterator<Item = &'a str>, reserved: &[&str]) -> Vec<String> {
    unique(written, SERVER_LENGTH, |name| {
        let valid = valid(name, '-');
        let words: Vec<_> = valid.trim_matches('-').split('_').filter(|word| !word.is_empty()).collect();
        match words.join("_") {
            name if name.is_empty() => "server".to_owned(),
            name if reserved.contains(&name.as_str()) => name + "-mcp",
            name => name,
        }
    })
}

pub fn for_tools<'a>(server: &str, own_names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let room = TOOL_LENGTH - server.len() - SEPARATOR.len();
    unique(own_names, room, |name| valid(name, '_')).iter().map(|name| [server, SEPARATOR, name].concat()).collect()
}

fn valid(name: &str, stand_in: char) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() || matches!(c, '_' | '-') { c } else { stand_in }).collect()
}

/// Cleans names that differ from each other. One that is then too long or not unique ends in a hash of what was written,
/// so it does not depend on the order of the names.
fn unique<'a>(written: impl Iterator<Item = &'a str>, length: usize, clean: impl Fn(&str) -> String) -> Vec<String> {
    let names: Vec<_> = written.map(|name| (name, clean(name))).collect();
    let mut uses: HashMap<String, usize> = HashMap::new();
    names.iter().for_each(|(_, clean)| *uses.entry(clean.clone()).or_default() += 1);
    let settle = |(written, clean): (&str, String)| {
        if clean.len() <= length && (clean == written || uses[&clean] == 1) {
            return clean;
        }
        let stem = &clean[..clean.len().min(length - HASH_LENGTH - 1)];
        let mut digest = hash(written);
        loop {
            let name = format!("{stem}-{}", &digest[..HASH_LENGTH]);
            if !uses.contains_key(&name) {
                uses.insert(name.clone(), 1);
                return name;
            }
            digest = hash(&digest);
        }
    };
    names.into_iter().map(settle).collect()
}
