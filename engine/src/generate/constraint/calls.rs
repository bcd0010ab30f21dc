//! The grammar of a reply's calls, from the model's call format and the tools' schemas.

use std::borrow::Cow;
use std::collections::HashSet;

use sconce_protocol::Tool;
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::lark::{Lark, MAYBE_SPACE, literal};
use super::schema::Schema;
use crate::text::Tokenizer;
use crate::text::calls::{Body, CallFormat, GEMMA_QUOTE, IdShape, Piece, Place};

const NINE: &str = "[A-Za-z0-9]{9}";

/// A tool that the reply may call.
pub struct Callable<'a> {
    pub tool: &'a Tool,
    /// Why the grammar cannot use the tool's schema at all, as the end of a sentence about it. Any object is then allowed.
    pub fault: Option<String>,
    /// What the grammar leaves out of the schema, each as a sentence without its full stop.
    pub unenforced: Vec<String>,
}

/// Returns the rule for all calls of a reply, from the format's marker to the end.
pub fn write(lark: &mut Lark<'_>, format: &CallFormat, tools: &mut [Callable<'_>], single: bool) -> String {
    let calls = tools.iter_mut().map(|tool| call(lark, format, tool)).collect::<Vec<_>>().join(" | ");
    let call = lark.rule(calls);
    let more = match format.separator.filter(|_| !single) {
        Some(separator) => format!("({} {MAYBE_SPACE} {call})*", lark.exact(separator.trim())),
        None => String::new(),
    };
    // Models put white space after a marker and around a list's brackets as they please.
    let open = match format.open.strip_prefix(format.marker) {
        Some("[") => format!("{} {MAYBE_SPACE} \"[\" {MAYBE_SPACE}", lark.exact(format.marker)),
        Some("") => lark.exact(format.marker),
        _ => lark.marker(format.open),
    };
    let close = format!("{MAYBE_SPACE} {}", lark.exact(format.close.trim()));
    lark.rule(format!("{open} {call} {more} {close}"))
}

fn call(lark: &mut Lark<'_>, format: &CallFormat, callable: &mut Callable<'_>) -> String {
    let name = &callable.tool.name;
    let piece = |piece: &Piece| match piece {
        Piece::Text(text) => lark.marker(text),
        Piece::OneOf(texts) => format!("({})", texts.iter().map(|it| lark.marker(it)).collect::<Vec<_>>().join(" | ")),
        Piece::Name => literal(name),
        Piece::Id(IdShape::Number) => "/[0-9]{1,6}/".into(),
        Piece::Id(IdShape::Nine) => format!("/{NINE}/"),
        Piece::Id(IdShape::Word) => "/[A-Za-z0-9_-]{1,64}/".into(),
        Piece::Arguments(body) => arguments(lark, callable, body),
        Piece::Object { arguments: key, id } => {
            let string = |text: &str| literal(&Value::from(text).to_string());
            let member = |key: &str, value: &str| format!("{MAYBE_SPACE} {} \":\" {MAYBE_SPACE} {value}", string(key));
            let arguments = arguments(lark, callable, &Body::Json);
            let (mut name, mut rest) = (member("name", &string(name)), member(key, &arguments));
            // Without a marker, the parser also knows a call by these forms, which the model has written by then.
            if format.place == Place::AnswerStart {
                name = format!("({} \",\")? {name}", member("type", &string("function")));
                rest = format!("({rest} | {})", member("arguments", &arguments));
            }
            let id = if *id { format!("(\",\" {})?", member("id", &format!("/\"{NINE}\"/"))) } else { String::new() };
            format!("\"{{\" {name} \",\" {rest} {id} {MAYBE_SPACE} \"}}\"")
        }
    };
    let body = format.call.iter().map(piece).collect::<Vec<_>>().join(" ");
    lark.rule(body)
}

fn arguments(lark: &mut Lark<'_>, callable: &mut Callable<'_>, body: &Body) -> String {
    if callable.fault.is_none() {
        match Schema::read(&parameters(callable.tool)) {
            Ok(schema) => match Arguments::write(lark, &schema, body) {
                (Some(rule), left_out) => {
                    let in_syntax = |keyword| format!("`{keyword}` cannot be enforced in this model's call format");
                    let listed = schema.unenforced.iter().map(ToString::to_string);
                    callable.unenforced = listed.chain(left_out.into_iter().map(in_syntax)).collect();
                    return rule;
                }
                (None, _) => callable.fault = Some("allows no object".into()),
            },
            Err(fault) => callable.fault = Some(fault),
        }
    }
    let any = Schema::read(&true.into()).expect("`true` is a schema");
    Arguments::write(lark, &any, body).0.expect("`true` allows objects")
}

/// A tool's schema. One that names no argument, and says nothing of others, takes none.
fn parameters(tool: &Tool) -> Cow<'_, Value> {
    let is_empty = |(keyword, value): (&String, &Value)| match keyword.as_str() {
        "properties" => *value == json!({}),
        "required" => *value == json!([]),
        keyword => ["type", "title", "description", "$schema"].contains(&keyword),
    };
    let keywords = tool.parameters.as_object().filter(|keywords| keywords.contains_key("properties"));
    if tool.parameters.is_null() || keywords.is_some_and(|keywords| keywords.iter().all(is_empty)) {
        return Cow::Owned(json!({"additionalProperties": false}));
    }
    Cow::Borrowed(&tool.parameters)
}

/// The added tokens in a format's markers. The parser takes only these tokens for markers, and not their spelling.
pub fn markup_tokens(format: &CallFormat, tokenizer: &Tokenizer) -> HashSet<u32> {
    let mut markers = vec![format.marker, format.open, format.separator.unwrap_or_default(), format.close];
    for piece in format.call {
        match piece {
            Piece::Text(text) => markers.push(text),
            Piece::OneOf(texts) => markers.extend(*texts),
            Piece::Arguments(Body::Gemma) => markers.push(GEMMA_QUOTE),
            Piece::Arguments(Body::Tagged(tags)) => {
                markers.extend([tags.before_key, tags.before_string, tags.before_json, tags.after_value]);
            }
            _ => {}
        }
    }
    let tokens = markers.into_iter().flat_map(|marker| tokenizer.added_spans(marker, |_| true)).map(|(id, _)| id);
    // Some vocabularies list runs of white space as added tokens.
    tokens.filter(|&id| !tokenizer.label(id).trim().is_empty()).collect()
}
