//! The limits on a schema's size, which are checked before llguidance sees it.

use serde_json::Value;

use super::{Schema, list};

/// The limit on a JSON Schema, in bytes of JSON without white space.
pub const SCHEMA_BYTES: usize = 256_000;
/// The limit on the levels of JSON in a schema, and on the schemas inside each other when references are followed.
pub const DEPTH: usize = 100;
/// The limit on the schemas that llguidance makes as it copies definitions and multiplies alternatives out.
const EXPANDED: f64 = 500_000.0;

pub fn too_deep() -> String {
    format!("is nested deeper than the limit of {DEPTH} levels")
}

pub fn check_written(schema: &Value) -> Result<(), String> {
    let too_large = || format!("is larger than the limit of {} kB", SCHEMA_BYTES / 1000);
    let (mut open, mut least_bytes) = (vec![(schema, 0)], 0);
    while let Some((value, depth)) = open.pop() {
        least_bytes += match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.len(),
            Value::Object(members) => members.len(),
            _ => 0,
        };
        if least_bytes > SCHEMA_BYTES {
            return Err(too_large());
        }
        if depth > DEPTH {
            return Err(too_deep());
        }
        open.extend(list(value).iter().chain(members(value)).map(|child| (child, depth + 1)));
    }
    if schema.to_string().len() > SCHEMA_BYTES { Err(too_large()) } else { Ok(()) }
}

fn members(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(|members| members.values())
}

/// Refuses a schema that grows too large once its references are replaced by copies. If it `combines` schemas, each
/// way through their alternatives may get a copy of the rest.
pub fn check_expanded(schema: &Schema, combines: bool) -> Result<(), String> {
    let Expansion { size, ways } = expand(schema, &schema.root, &mut vec![None; schema.definitions.len()]);
    if size * if combines { ways } else { 1.0 } > EXPANDED {
        return Err(format!(
            "grows past the limit of {EXPANDED} parts when its `$ref`, `allOf` and `anyOf` are expanded"
        ));
    }
    Ok(())
}

/// How many required keys `properties` does not list. Each gets a copy of the schema of the other keys.
pub fn unlisted_required(node: &Value) -> usize {
    list(&node["required"])
        .iter()
        .filter_map(Value::as_str)
        .filter(|&key| node["properties"].get(key).is_none())
        .count()
}

#[derive(Clone, Copy)]
struct Expansion {
    size: f64,
    ways: f64,
}

fn expand(schema: &Schema, node: &Value, known: &mut [Option<Expansion>]) -> Expansion {
    let mut all = Expansion { size: 1.0 + list(&node["enum"]).len() as f64, ways: 1.0 };
    let once = members(&node["properties"]).chain(list(&node["prefixItems"])).chain(node.get("items"));
    let of_other_keys = members(&node["patternProperties"]).chain(node.get("additionalProperties"));
    let copies = 1.0 + unlisted_required(node) as f64;
    for (child, copies) in once.map(|child| (child, 1.0)).chain(of_other_keys.map(|child| (child, copies))) {
        let child = expand(schema, child, known);
        all = Expansion { size: all.size + child.size * copies, ways: all.ways.max(child.ways) };
    }
    let mut parts: Vec<_> = list(&node["allOf"]).iter().map(|part| expand(schema, part, known)).collect();
    let branches = list(&node["anyOf"]).iter().map(|branch| expand(schema, branch, known));
    parts.extend(branches.reduce(|a, b| Expansion { size: a.size + b.size, ways: a.ways + b.ways }));
    if let Some((index, target)) = schema.target(node) {
        if known[index].is_none() {
            // A definition is not copied into itself.
            known[index] = Some(Expansion { size: 1.0, ways: 1.0 });
            known[index] = Some(expand(schema, target, known));
        }
        parts.extend(known[index]);
    }
    parts.into_iter().fold(all, |all, part| Expansion { size: all.size + part.size, ways: all.ways * part.ways })
}
