//! Writes a grammar in llguidance's dialect of Lark.
//!
//! Its lexer is greedy and never backs up. So white space at the edge of a marker is always the one terminal
//! [`SPACE`], and never a part of a longer one.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use super::vocabulary::Span;

/// The white space that may stand in one place: a space, or a line break and an indent. It cannot run on.
const SPACE_PATTERN: &str = r"\x20|\x20?\n{1,2}[\x20\t]{0,40}";
pub const SPACE: &str = "SPACE";
pub const MAYBE_SPACE: &str = "SPACE?";
pub const ANY_TEXT: &str = "/(?s:.*)/";
pub const NO_TEXT: &str = "\"\"";

pub struct Lark<'a> {
    /// Splits a marker at its special tokens.
    spans: &'a dyn for<'t> Fn(&'t str) -> Vec<Span<'t>>,
    text: String,
    /// The name of each rule and terminal, by its body.
    names: HashMap<(char, String), String>,
    count: usize,
}

impl<'a> Lark<'a> {
    pub fn new(spans: &'a dyn for<'t> Fn(&'t str) -> Vec<Span<'t>>) -> Self {
        Self { spans, text: format!("{SPACE}: /{SPACE_PATTERN}/\n"), names: HashMap::new(), count: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    /// A name for a rule that is defined later, and may refer to itself.
    pub fn declare(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.text, "{name}: {body}");
    }

    pub fn rule(&mut self, body: String) -> String {
        self.named('r', body)
    }

    /// A regular expression, in which `&` and `~` may be used.
    pub fn terminal(&mut self, body: String) -> String {
        self.named('T', body)
    }

    fn named(&mut self, initial: char, body: String) -> String {
        let key = (initial, body);
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        self.count += 1;
        let name = format!("{initial}{}", self.count);
        self.define(&name, &key.1);
        self.names.insert(key, name.clone());
        name
    }

    /// A rule for any of `choices`, or `None` if there are none.
    pub fn one_of(&mut self, choices: Vec<String>) -> Option<String> {
        (!choices.is_empty()).then(|| self.rule(choices.join(" | ")))
    }

    /// The JSON texts that `schema`, an object, allows.
    pub fn json(&mut self, mut schema: Value) -> String {
        // Without the second option, a model that began `\u00e9` would have to end it as a control character.
        schema["x-guidance"] = json!({"whitespace_pattern": SPACE_PATTERN, "json_allow_general_unicode_escapes": true});
        // llguidance takes `"\u0061"` for another key than `"a"`, and would give it the schema of the other keys.
        if has_open_object(&schema) {
            schema["x-guidance"]["json_allowed_escapes"] = "nrbtf\\\"".into();
        }
        self.rule(format!("%json {schema}"))
    }

    pub fn spans<'t>(&self, marker: &'t str) -> Vec<Span<'t>> {
        (self.spans)(marker)
    }

    /// A marker, exactly as it is written.
    pub fn exact(&self, marker: &str) -> String {
        sequence(&self.spans(marker))
    }

    /// A marker, with any white space where it has some before or after its text.
    pub fn marker(&self, marker: &str) -> String {
        let space = |is_there: bool| if is_there { SPACE } else { "" };
        let (core, is_space) = (marker.trim(), char::is_whitespace);
        if core.is_empty() {
            return self.exact(marker);
        }
        format!("{} {} {}", space(marker.starts_with(is_space)), self.exact(core), space(marker.ends_with(is_space)))
    }
}

/// Whether an object anywhere in `schema` describes some keys, and allows others.
fn has_open_object(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(has_open_object),
        Value::Object(members) => {
            let describes_keys = schema["properties"].is_object() || schema["patternProperties"].is_object();
            (describes_keys && schema["additionalProperties"] != false) || members.values().any(has_open_object)
        }
        _ => false,
    }
}

pub fn sequence(spans: &[Span<'_>]) -> String {
    let item = |span: &Span<'_>| match span {
        Span::Text(text) => literal(text),
        Span::Special(id) => format!("<[{id}]>"),
    };
    if spans.is_empty() { NO_TEXT.into() } else { spans.iter().map(item).collect::<Vec<_>>().join(" ") }
}

/// Text as a Lark string, which is a JSON string without DEL.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', r"\u007F")
}
