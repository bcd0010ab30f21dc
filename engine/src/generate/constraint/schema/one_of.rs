//! Proves that no value fits two branches of a `oneOf`, which then means the same as `anyOf`.

use serde_json::Value;

use super::reader::resolve;
use super::{Types, constants, list};

/// How many objects deep a property that tells two branches apart is sought.
const LEVELS: usize = 3;
/// The most schemas that are gathered for one value. Leaving out more only makes a proof harder.
const GATHERED: usize = 32;

pub struct Prover<'a> {
    document: &'a Value,
    /// How many more comparisons may be made for this document.
    fuel: usize,
}

impl<'a> Prover<'a> {
    pub fn new(document: &'a Value) -> Self {
        Self { document, fuel: 1_000_000 }
    }

    /// Whether the `branches` exclude each other among the values that the other keywords of `parent` allow.
    pub fn are_disjoint(&mut self, parent: &'a Value, branches: &'a [Value]) -> bool {
        let all: Vec<_> = branches.iter().map(|branch| self.gather(vec![branch, parent])).collect();
        (0..all.len()).all(|index| all[..index].iter().all(|other| self.excludes(&all[index], other, LEVELS)))
    }

    /// Adds the schemas that `$ref` and `allOf` apply to the same value.
    fn gather(&self, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
        let mut next = 0;
        while let Some(&schema) = schemas.get(next) {
            schemas.extend(schema["$ref"].as_str().and_then(|to| resolve(self.document, to)).map(|found| found.1));
            schemas.extend(list(&schema["allOf"]).iter().take(GATHERED));
            schemas.truncate(GATHERED);
            next += 1;
        }
        schemas
    }

    fn excludes(&mut self, one: &[&'a Value], other: &[&'a Value], levels: usize) -> bool {
        let both = || one.iter().chain(other).copied();
        let count = |schema: &Value| constants(schema).map_or(0, <[_]>::len);
        if !self.spend(both().map(|schema| 1 + count(schema)).sum()) {
            return false;
        }
        let shared = both().map(Types::stated).fold(Types::ALL, |all, types| all & types);
        if shared == Types::NONE {
            return true;
        }
        let [ours, theirs] = [one, other].map(|schemas| schemas.iter().find_map(|&schema| constants(schema)));
        if let (Some(ours), Some(theirs)) = (ours, theirs) {
            return self.spend(ours.len() * theirs.len())
                && !ours.iter().any(|a| theirs.iter().any(|b| may_equal(a, b)));
        }
        let mut required = both().flat_map(|schema| list(&schema["required"])).filter_map(Value::as_str);
        let mut tells_apart = |key| {
            let [ours, theirs] = [one, other].map(|all| all.iter().filter_map(|&it| property(it, key)).collect());
            let (ours, theirs) = (self.gather(ours), self.gather(theirs));
            self.excludes(&ours, &theirs, levels - 1)
        };
        shared == Types::OBJECT && levels > 0 && required.any(&mut tells_apart)
    }

    fn spend(&mut self, fuel: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(fuel.max(1));
        self.fuel > 0
    }
}

fn property<'a>(schema: &'a Value, key: &str) -> Option<&'a Value> {
    let additional = schema.get("additionalProperties").filter(|_| schema.get("patternProperties").is_none());
    schema["properties"].get(key).or(additional)
}

/// JSON Schema counts 1 and 1.0 as equal, also inside lists and objects.
fn may_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => true,
        _ => a == b,
    }
}
