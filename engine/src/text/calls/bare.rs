//! Gives a type to an argument that was written without quotes. Only the tool's schema says whether `7` is a string.

use serde_json::Value;

/// How many schemas are looked at for one argument. References may form a cycle.
const MAX_VISITS: usize = 256;

/// The value of the argument `key`. `literal` reads its `text` as JSON or Python. Returns `None` if the argument may not
/// be a string, and is nothing else.
pub fn value(text: &str, literal: impl Fn() -> Option<Value>, parameters: Option<&Value>, key: &str) -> Option<Value> {
    let root = parameters.unwrap_or(&Value::Null);
    let (declared, text) = (declarations(root, key), Value::from(text));
    let is_allowed = |value: &Value| {
        declared.is_empty() || declared.iter().any(|schema| allows_type(root, schema, value, &mut { MAX_VISITS }))
    };
    if !is_allowed(&text) {
        return literal();
    }
    Some(literal().filter(|value| !value.is_string() && is_allowed(value)).unwrap_or(text))
}

/// The schemas that `root` has for its property `key`.
fn declarations<'a>(root: &'a Value, key: &str) -> Vec<&'a Value> {
    let objects = alternatives(root);
    let declared: Vec<_> = objects.iter().filter_map(|object| object["properties"].get(key)).collect();
    let others = || objects.iter().filter_map(|object| object.get("additionalProperties")).collect();
    if declared.is_empty() { others() } else { declared }
}

/// Whether `schema` allows some value of the type that `value` has.
fn allows_type(root: &Value, schema: &Value, value: &Value, visits_left: &mut usize) -> bool {
    let Some(left) = visits_left.checked_sub(1) else { return true };
    *visits_left = left;
    let is_named = |name: &Value| name == type_of(value) || name == "integer" && (value.is_i64() || value.is_u64());
    let is_alike = |other: &Value| type_of(other) == type_of(value);
    let mut allows = |inner: &Value| allows_type(root, inner, value, visits_left);
    schema.get("type").is_none_or(|names| one_or_many(names).iter().any(is_named))
        && schema.get("const").is_none_or(is_alike)
        && schema["enum"].as_array().is_none_or(|values| values.iter().any(is_alike))
        && referred(root, schema).is_none_or(&mut allows)
        && schema["allOf"].as_array().is_none_or(|all| all.iter().all(&mut allows))
        && ["anyOf", "oneOf"].iter().all(|key| schema[key].as_array().is_none_or(|any| any.iter().any(&mut allows)))
}

fn referred<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// `root`, and all the schemas that it refers to or combines.
fn alternatives(root: &Value) -> Vec<&Value> {
    let mut schemas = vec![root];
    let mut visited = 0;
    while let Some(&schema) = schemas.get(visited).filter(|_| schemas.len() < MAX_VISITS) {
        schemas.extend(referred(root, schema));
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|keyword| schema[keyword].as_array()).flatten());
        visited += 1;
    }
    schemas
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
