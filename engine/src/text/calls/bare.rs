//! Gives a type to an argument that was written without quotes. Only the tool's schema says whether `7` is a string.

use serde_json::Value;

/// How many schemas are looked at for one argument. References may form a cycle.
const MAX_VISITS: usize = 256;

/// The value of the argument `key`. `literal` reads its `text` as JSON or Python. Returns `None` if the argument may not
/// be a string, and is nothing else.
pub fn value(text: &str, literal: impl Fn() -> Option<Value>, parameters: Option<&Value>, key: &str) -> Option<Value> {
    let types = parameters.map(|root| types(root, key)).unwrap_or_default();
    if !types.is_empty() && !types.contains(&"string") {
        return literal();
    }
    let is_allowed = |value: &Value| {
        let is_whole = value.is_i64() || value.is_u64();
        types.is_empty() || types.contains(&type_of(value)) || is_whole && types.contains(&"integer")
    };
    Some(literal().filter(|value| !value.is_string() && is_allowed(value)).unwrap_or_else(|| text.into()))
}

/// The types that the schema `root` names for its property `key`. They are none if it leaves the type open.
fn types<'a>(root: &'a Value, key: &str) -> Vec<&'a str> {
    let property = |object: &'a Value| object["properties"].get(key);
    let objects = alternatives(root, vec![root]);
    let mut declared: Vec<_> = objects.iter().copied().filter_map(property).collect();
    if declared.is_empty() {
        declared.extend(objects.iter().filter_map(|object| object.get("additionalProperties")));
    }
    let mut types = Vec::new();
    for schema in alternatives(root, declared) {
        types.extend(one_or_many(&schema["type"]).iter().filter_map(Value::as_str));
        types.extend(schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).map(type_of));
    }
    types
}

/// `schemas`, and all that they refer to or combine.
fn alternatives<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    let mut visited = 0;
    while let Some(&schema) = schemas.get(visited).filter(|_| schemas.len() < MAX_VISITS) {
        schemas.extend(schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|keyword| schema[keyword].as_array()).flatten());
        visited += 1;
    }
    schemas
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn type_of<'a>(value: &Value) -> &'a str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
