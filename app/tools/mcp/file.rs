//! Reads `mcp.json`, which may have comments and trailing commas, as editors' own files do.

use std::io::ErrorKind;

use jsonc_parser::ast::{Object, ObjectProp, Value};
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use sconce_protocol::{Code, Diagnostic};
use sconce_session::did_you_mean;

use super::entry::{self, Entry};
use crate::files;
use crate::tools::Places;
use crate::tools::output::shortened;

const FILE_LIMIT: usize = 1_000_000;
const SERVERS_LIMIT: usize = 100;
const MISTAKES_LIMIT: usize = 20;
const SHAPE: &str = "Its form is {\"mcpServers\": {\"NAME\": {\"command\": \"PROGRAM\", \"args\": []}}}.";

/// Returns the entries, or `None` if the file is there and cannot be read, and the mistakes that belong to no entry.
pub fn read_entries(places: &Places) -> (Option<Vec<Entry>>, Vec<Diagnostic>) {
    let path = &places.mcp_file;
    let text = match files::open_regular(path).and_then(|file| files::read_text_within(file, FILE_LIMIT)) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => String::new(),
        Err(error) => return (None, vec![crate::config::unreadable(path, &error)]),
    };
    // A copy from a README may have its code fence, or lack the outer braces.
    let text: String = text.lines().flat_map(|line| [if line.starts_with("```") { "" } else { line }, "\n"]).collect();
    let text = if text.trim_start().starts_with('"') { format!("{{{text}\n}}") } else { text };
    let mut reader = Reader { places, text: &text, entries: Vec::new(), mistakes: Vec::new() };
    // A missing comma could join two arguments, and other escapes would change a Windows path.
    let options =
        ParseOptions { allow_missing_commas: false, allow_extended_string_escapes: false, ..Default::default() };
    let mistake = match parse_to_ast(&text, &CollectOptions::default(), &options).map(|parsed| parsed.value) {
        Ok(None) => None,
        Ok(Some(Value::Object(root))) => {
            reader.read_root(&root);
            None
        }
        Ok(Some(_)) => Some(reader.mistake(0, "The file is ignored: it is not a JSON object.".to_owned(), SHAPE)),
        Err(error) => {
            let line = text.lines().nth(error.line_display() - 1).unwrap_or_default();
            let hint = match line {
                _ if line.contains(['“', '”']) => "The line has curly quotes. Type straight ones.",
                _ if line.contains('\\') => "Correct the line. In JSON, each backslash of a path is written twice.",
                _ => "Correct that line, or the end of the one before it.",
            };
            let message = format!("The file is ignored: it is not valid JSON. {}.", error.kind());
            Some(reader.mistake(error.range().start, message, hint))
        }
    };
    mistake.map_or((Some(reader.entries), reader.mistakes), |mistake| (None, vec![mistake]))
}

struct Reader<'a> {
    places: &'a Places,
    text: &'a str,
    entries: Vec<Entry>,
    mistakes: Vec<Diagnostic>,
}

impl Reader<'_> {
    fn mistake(&self, offset: usize, message: String, hint: &str) -> Diagnostic {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Diagnostic::new(Code::SettingsInvalid, format!("{}:{line}", self.places.mcp_file.display()), message, hint)
    }

    fn ignore(&mut self, property: &ObjectProp, reason: &str, hint: &str) {
        if self.mistakes.len() < MISTAKES_LIMIT {
            let message = format!("{} is ignored: {reason}.", shortened(property.name.as_str(), 100));
            self.mistakes.push(self.mistake(property.name.start(), message, hint));
        }
    }

    fn read_root(&mut self, root: &Object) {
        for property in &root.properties {
            match (property.name.as_str(), &property.value) {
                // The second is VS Code's name for the table, and its settings have that inside `mcp`.
                ("mcpServers" | "servers", Value::Object(servers)) => {
                    servers.properties.iter().for_each(|server| self.read_entry(server));
                }
                ("mcp", Value::Object(inner)) if !is_entry(inner) => self.read_root(inner),
                (_, Value::Object(object)) if is_entry(object) => self.read_entry(property),
                ("mcpServers" | "servers", _) => self.ignore(property, "it is not an object", SHAPE),
                ("$schema", _) => {}
                (_, value) if entry::is_blank(&value.clone().into()) => {}
                (key, _) => {
                    let hint = did_you_mean(key, ["mcpServers"], "");
                    self.ignore(property, "it is not a known key", if hint.is_empty() { SHAPE } else { hint.trim() });
                }
            }
        }
    }

    fn read_entry(&mut self, server: &ObjectProp) {
        let name = server.name.as_str();
        let Value::Object(object) = &server.value else {
            return self.ignore(server, "a server's entry must be an object", SHAPE);
        };
        if self.entries.iter().any(|entry| entry.name == name) {
            return self.ignore(server, "an earlier server has that name", "Rename one of them, or remove it.");
        }
        if self.entries.len() == SERVERS_LIMIT {
            return self.ignore(server, &format!("the limit is {SERVERS_LIMIT} servers"), "Remove some servers.");
        }
        let mut entry = Entry::new(name, &server.value.clone().into(), self.places);
        let mut later = std::collections::HashSet::new();
        for property in object.properties.iter().rev() {
            let key = property.name.as_str();
            let hint = match later.insert(key) {
                true => entry.hint_if_ignored(key, &property.value.clone().into()),
                false => Some("The entry has this key twice, and the last one counts.".to_owned()),
            };
            if let Some(hint) = hint.filter(|_| entry.warnings.len() < MISTAKES_LIMIT) {
                let message = format!("{} is ignored.", shortened(&format!("{name}.{key}"), 200));
                entry.warnings.insert(0, self.mistake(property.name.start(), message, &hint));
            }
        }
        self.entries.push(entry);
    }
}

fn is_entry(object: &Object) -> bool {
    Entry::is_entry(|key| matches!(object.get(key).map(|property| &property.value), Some(Value::StringLit(_))))
}
