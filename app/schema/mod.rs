//! JSON Schemas for answers: reading one from the user's file, and checking an answer against it.

#[cfg(test)]
mod tests;
mod validation;

use std::fs::File;
use std::path::Path;

use sconce_protocol::{Code, Diagnostic};
use sconce_session::Schema;
use serde_json::Value;

use crate::files;

/// The word that stands for no schema, in the place of a file's name.
pub const OFF: &str = "off";
/// The most bytes of a schema's file, with its white space.
const FILE_LIMIT: usize = 4_000_000;
const FORM: &str = r#"Write a JSON Schema such as {"type": "object", "properties": {"city": {"type": "string"}}}."#;

/// Reads a schema, and refuses one that cannot be enforced. The file may be a pipe, so this may block.
pub fn read(path: &Path) -> Result<Schema, Diagnostic> {
    if path.to_string_lossy().trim_start().starts_with('{') && !path.exists() {
        let (message, hint) = ("This is a schema, and not the name of a file.", "Save it in a file, and name that.");
        return Err(Diagnostic::new(Code::InputInvalid, "schema", message, hint));
    }
    let text = File::open(path).and_then(|file| files::read_text_within(file, FILE_LIMIT));
    let text = text.map_err(|error| files::read_failed(path, error))?;
    let subject = path.display().to_string();
    let invalid = |message: String| Diagnostic::new(Code::InputInvalid, &subject, message, FORM);
    let json =
        text.parse().map_err(|error| invalid(format!("It is not JSON: {}.", files::json_fault(&text, &error))))?;
    let json = unwrapped(json);
    if !json.is_object() && !json.is_boolean() {
        return Err(invalid("It is JSON, but a schema is an object.".to_owned()));
    }
    sconce_engine::check_schema(&json).map_err(|mut refusal| {
        refusal.subject = subject;
        refusal
    })?;
    Ok(Schema { name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(), json })
}

/// Takes the schema out of OpenAI's `response_format`, or out of the `{name, schema}` in that.
fn unwrapped(mut json: Value) -> Value {
    let is_named = json["name"].is_string() && json.get("type").is_none_or(|kind| kind == "json_schema");
    let place = if json["type"] == "json_schema" && !is_named { "/json_schema/schema" } else { "/schema" };
    let is_wrapped = is_named || json["type"] == "json_schema";
    json.pointer_mut(place).filter(|_| is_wrapped).map(Value::take).unwrap_or(json)
}

/// Checks that `answer` is one JSON value that obeys `schema`. The error is a clause that says where it does not.
pub fn check_answer(schema: &Value, answer: &str) -> Result<(), String> {
    let value = answer.parse().map_err(|error| format!("it is not JSON: {}", files::json_fault(answer, &error)))?;
    validation::validate(schema, &value)
}
