//! Writes past calls as the model writes them, for a template that does not.

use std::io;

use sconce_protocol::ToolCall;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use serde_json::{Map, Value, json};

use super::format::{Body, CDATA, CallFormat, GEMMA_QUOTE, IdShape, Piece, Tags};

impl CallFormat {
    /// Writes `calls`, whose ids must have the format's shape.
    pub fn write(&self, calls: &[ToolCall]) -> String {
        let write = |call| self.call.iter().map(|piece| write_piece(piece, call)).collect::<String>();
        let calls: Vec<_> = calls.iter().map(write).collect();
        [self.open, &calls.join(self.separator.unwrap_or_default()), self.close].concat()
    }
}

fn write_piece(piece: &Piece, call: &ToolCall) -> String {
    let arguments = call.arguments.as_object().into_iter().flatten();
    match piece {
        Piece::Text(text) => (*text).to_owned(),
        Piece::OneOf(texts) => texts[0].to_owned(),
        Piece::Name => call.name.clone(),
        Piece::Id(IdShape::Number) => call.id.rsplit(':').next().unwrap_or_default().to_owned(),
        Piece::Id(_) => call.id.clone(),
        Piece::Object { arguments, id } => {
            let mut object = json!({ "name": call.name, *arguments: call.arguments });
            if *id {
                object["id"] = call.id.as_str().into();
            }
            spaced_json(&object)
        }
        Piece::Arguments(Body::Json) => spaced_json(&call.arguments),
        Piece::Arguments(Body::Gemma) => gemma_value(&call.arguments),
        Piece::Arguments(Body::Tagged(tags)) => arguments.map(|(key, value)| tagged(tags, key, value)).collect(),
        Piece::Arguments(Body::Python) => {
            let arguments: Vec<_> = arguments.map(|(key, value)| format!("{key}={}", spaced_json(value))).collect();
            format!("({})", arguments.join(", "))
        }
    }
}

fn tagged(tags: &Tags, key: &str, value: &Value) -> String {
    let (before, text) = match value.as_str() {
        Some(text) if tags.cdata && text.contains(['<', '&', '\n']) => (tags.before_string, CDATA.join(text)),
        Some(text) => (tags.before_string, text.to_owned()),
        None => (tags.before_json, spaced_json(value)),
    };
    [tags.before_key, key, before, &text, tags.after_value, tags.between].concat()
}

/// Writes a value in Gemma's notation, which sorts keys without regard to case.
pub fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) => [GEMMA_QUOTE, text, GEMMA_QUOTE].concat(),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(",")),
        Value::Object(members) => gemma_members(members),
        _ => value.to_string(),
    }
}

fn gemma_members(members: &Map<String, Value>) -> String {
    let mut members: Vec<_> = members.iter().collect();
    members.sort_by_cached_key(|(key, _)| key.to_lowercase());
    let members: Vec<_> = members.into_iter().map(|(key, value)| format!("{key}:{}", gemma_value(value))).collect();
    format!("{{{}}}", members.join(","))
}

/// Writes JSON with a space after each comma and colon, as Python does, and as models are trained to read it.
pub fn spaced_json(value: &Value) -> String {
    struct Spaced;
    impl Formatter for Spaced {
        fn begin_array_value<W: io::Write + ?Sized>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
            out.write_all(if is_first { b"" } else { b", " })
        }

        fn begin_object_key<W: io::Write + ?Sized>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
            self.begin_array_value(out, is_first)
        }

        fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
            out.write_all(b": ")
        }
    }
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)).expect("any value can be written to memory");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}
