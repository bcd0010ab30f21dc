//! Goes through a schema keyword by keyword, and keeps, restates or lists each.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value, json};

use super::one_of::Prover;
use super::size::{DEPTH, too_deep, unlisted_required};
use super::{APPLICATORS, DEFINITIONS, Types, Unenforced, constants, excerpt, formats, list, pattern};

/// The keywords that say nothing about which values are valid: the standard's, and those that common generators add.
#[rustfmt::skip]
const ANNOTATIONS: [&str; 26] = [
    "$anchor", "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description", "examples",
    "id", "readOnly", "title", "writeOnly",
    "components", "discriminator", "enumDescriptions", "enumNames", "errorMessage", "example", "externalDocs",
    "markdownDescription", "markdownEnumDescriptions", "nullable", "propertyOrdering", "xml",
];

/// The standard's keywords that a grammar cannot follow.
#[rustfmt::skip]
const UNSUPPORTED: [&str; 21] = [
    "$dynamicAnchor", "$dynamicRef", "$recursiveAnchor", "$recursiveRef", "contains", "contentEncoding",
    "contentMediaType", "contentSchema", "dependencies", "dependentRequired", "dependentSchemas", "else", "if",
    "maxContains", "minContains", "not", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties",
    "uniqueItems",
];

/// The keywords that say what an object or a list holds.
const STRUCTURE: [&str; 7] =
    ["properties", "required", "additionalProperties", "patternProperties", "minProperties", "items", "prefixItems"];

/// llguidance holds numbers as `f64`, which has every integer up to this one.
const EXACT: f64 = 9_007_199_254_740_991.0;
const PROPERTIES: usize = 1000;
/// Every two patterns of `patternProperties` are compared.
const PATTERNS: usize = 16;
/// The limit on all the patterns of a schema. One can take milliseconds to compile.
const ALL_PATTERNS: usize = 500;

const INVALID: &str = "has a value that JSON Schema does not allow";
const NOT_FOLLOWED: &str = "is invalid, or has a lookaround, a word boundary or a backreference";

pub struct Reader<'a> {
    document: &'a Value,
    /// Whether an object that lists its properties gets no others, which small models would invent without end. It
    /// must keep them where a second schema describes the same value, and may list more.
    closes_objects: bool,
    prover: Prover<'a>,
    /// The index of the definition that was read from each place, with its objects closed or open.
    indices: HashMap<(String, bool), usize>,
    patterns: usize,
    depth: usize,
    is_too_deep: bool,
    pub definitions: Vec<Value>,
    pub unenforced: Vec<Unenforced>,
    /// Whether two schemas describe the contents of one value anywhere.
    pub combines: bool,
    /// Whether llguidance may have to copy a schema, to join it with other keywords or to give it to a required key.
    pub inlines: bool,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Value) -> Self {
        Self {
            document,
            closes_objects: true,
            prover: Prover::new(document),
            indices: HashMap::new(),
            patterns: 0,
            depth: 0,
            is_too_deep: false,
            definitions: Vec::new(),
            unenforced: Vec::new(),
            combines: false,
            inlines: false,
        }
    }

    pub fn read_root(&mut self) -> Result<Value, String> {
        if !is_schema(self.document) {
            return Err("is neither a JSON object nor `true`".into());
        }
        let root = self.read(self.document, "#");
        if self.is_too_deep { Err(too_deep()) } else { Ok(root) }
    }

    fn read(&mut self, node: &'a Value, place: &str) -> Value {
        let Some(keywords) = node.as_object() else { return node.clone() };
        self.is_too_deep |= self.depth == DEPTH;
        if self.is_too_deep {
            return true.into();
        }
        self.depth += 1;
        let (closes_objects, combines) = (self.closes_objects, combines(node));
        self.closes_objects &= !combines;
        self.combines |= combines;
        let mut out = Map::new();
        for (keyword, value) in keywords {
            if let Err(reason) = self.keyword(node, place, keyword, value, &mut out) {
                self.unenforced.push(Unenforced { keyword: keyword.clone(), place: excerpt(place), reason });
            }
        }
        let read = self.finish(node, out);
        self.depth -= 1;
        self.closes_objects = closes_objects;
        read
    }

    /// Adds what `keyword` means to `out`. The error is the end of a sentence about the keyword.
    fn keyword(
        &mut self,
        node: &'a Value,
        place: &str,
        keyword: &str,
        value: &'a Value,
        out: &mut Map<String, Value>,
    ) -> Result<(), String> {
        let inner = || format!("{place}/{keyword}");
        let checked = |is_valid: bool| if is_valid { Ok(value.clone()) } else { Err(INVALID) };
        let mut name = keyword;
        let kept = match keyword {
            _ if ANNOTATIONS.contains(&keyword) || keyword.starts_with("x-") || has_no_effect(node, keyword) => {
                return Ok(());
            }
            "type" => checked(Types::named(value).is_some())?,
            "const" | "enum" if !is_exact(value) => return Err("has a number of 2⁵³ or more".into()),
            "const" => value.clone(),
            "enum" => checked(value.is_array())?,
            "required" => {
                // The schema of a property is walked once for each mention of its key.
                let mut known = BTreeSet::new();
                let keys = value.as_array().filter(|keys| keys.iter().all(Value::is_string)).ok_or(INVALID)?;
                keys.iter().filter(|&key| known.insert(key.as_str())).cloned().collect::<Value>()
            }
            "minProperties" | "maxProperties" if node.get("properties").is_some() => {
                return Err("cannot be enforced beside `properties`".into());
            }
            // A grammar cannot keep a model from writing the same key twice.
            "minProperties" if value.as_f64() > Some(1.0) => return Err("cannot be enforced above 1".into()),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0).ok_or(INVALID)?;
                // No reply is that long.
                json!(count.min(1e9) as u64)
            }
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => value.clone(),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                let bound = value.as_f64().ok_or(INVALID)?;
                match (bound.abs() <= EXACT, keyword.ends_with("inimum") == (bound < 0.0)) {
                    (true, _) => value.clone(),
                    (false, true) => json!(EXACT.copysign(bound)),
                    (false, false) => return Err("allows only numbers of 2⁵³ or more".into()),
                }
            }
            "multipleOf" => checked(value.as_f64() > Some(0.0))?,
            "pattern" => {
                self.count_patterns(1)?;
                pattern::translate(value.as_str().ok_or(INVALID)?).ok_or(NOT_FOLLOWED)?.into()
            }
            "format" => {
                let format = value.as_str().ok_or(INVALID)?;
                if formats::pattern(format).is_none() && formats::bounds(format).is_none() {
                    return Err(format!("is {:?}, which is not among the supported formats", excerpt(format)));
                }
                value.clone()
            }
            // Before draft 2020-12, `items` could be a list, and `additionalItems` described the items after those.
            "items" if value.is_array() => {
                name = "prefixItems";
                self.each(value, &inner())?
            }
            "items" | "additionalItems" => {
                name = "items";
                self.one(value, &inner())?
            }
            "additionalProperties" => self.one(value, &inner())?,
            "prefixItems" | "allOf" | "anyOf" => self.each(value, &inner())?,
            "oneOf" if node.get("anyOf").is_some() => return Err("cannot be enforced beside `anyOf`".into()),
            "oneOf" => {
                out.insert("anyOf".into(), self.each(value, &inner())?);
                return match self.prover.are_disjoint(node, list(value)) {
                    true => Ok(()),
                    false => Err("has branches that one value might both fit, which only `anyOf` allows".into()),
                };
            }
            "properties" => self.by_key(value, &inner(), PROPERTIES, |key| Some(key.to_owned()))?,
            "patternProperties" => {
                self.count_patterns(value.as_object().map_or(0, Map::len).min(PATTERNS))?;
                self.by_key(value, &inner(), PATTERNS, pattern::translate)?
            }
            "$ref" => format!("{DEFINITIONS}{}", self.define(value, place)?).into(),
            // This is how some generators write a schema that nothing fits.
            "not" if allows_all(value) => true.into(),
            _ if UNSUPPORTED.contains(&keyword) => return Err("cannot be enforced".into()),
            _ => return Err("is not a keyword of JSON Schema".into()),
        };
        out.insert(name.to_owned(), kept);
        Ok(())
    }

    fn count_patterns(&mut self, count: usize) -> Result<(), String> {
        self.patterns += count;
        if self.patterns > ALL_PATTERNS {
            return Err(format!("is past the limit of {ALL_PATTERNS} patterns in one schema"));
        }
        Ok(())
    }

    fn one(&mut self, value: &'a Value, place: &str) -> Result<Value, String> {
        if is_schema(value) { Ok(self.read(value, place)) } else { Err(INVALID.into()) }
    }

    fn each(&mut self, value: &'a Value, place: &str) -> Result<Value, String> {
        let schemas = value.as_array().ok_or(INVALID)?.iter().enumerate();
        schemas.map(|(index, schema)| self.one(schema, &format!("{place}/{index}"))).collect()
    }

    fn by_key(
        &mut self,
        value: &'a Value,
        place: &str,
        limit: usize,
        restate: fn(&str) -> Option<String>,
    ) -> Result<Value, String> {
        let schemas = value.as_object().ok_or(INVALID)?;
        if schemas.len() > limit {
            return Err(format!("has more than the limit of {limit} entries"));
        }
        let mut out = Map::new();
        for (key, schema) in schemas {
            if !is_schema(schema) {
                return Err(format!("has {:?}, whose value is not a schema", excerpt(key)));
            }
            let restated = restate(key).ok_or_else(|| format!("has a pattern that {NOT_FOLLOWED}"))?;
            out.insert(restated, self.read(schema, &format!("{place}/{}", escaped(key))));
        }
        Ok(out.into())
    }

    /// Reads the target of the `reference` at `place` once, and returns its index among the definitions.
    fn define(&mut self, reference: &Value, place: &str) -> Result<usize, String> {
        let reference = reference.as_str().ok_or(INVALID)?;
        let ends = place.match_indices('/').map(|(end, _)| end).chain([place.len()]).filter(|&end| end > 1);
        let mut ancestors = ends.filter_map(|end| self.document.pointer(&place[1..end]));
        if ancestors.any(|schema| schema["$id"].as_str().is_some_and(|id| !id.starts_with('#'))) {
            return Err("cannot be followed inside a schema that has its own `$id`".into());
        }
        let (target_place, target) = resolve(self.document, reference)
            .filter(|(_, target)| is_schema(target))
            .ok_or_else(|| format!("is {:?}, which is no JSON pointer to a part of this schema", excerpt(reference)))?;
        let key = (target_place.clone(), self.closes_objects);
        if let Some(&index) = self.indices.get(&key) {
            return Ok(index);
        }
        let index = self.definitions.len();
        self.indices.insert(key, index);
        self.definitions.push(Value::Null);
        self.definitions[index] = self.read(target, &target_place);
        Ok(index)
    }

    /// Settles what depends on several keywords of `node`.
    fn finish(&mut self, node: &Value, mut out: Map<String, Value>) -> Value {
        if out.contains_key("not") {
            return false.into();
        }
        if let (1, Some([only])) = (out.len(), out.get("allOf").map(list)) {
            return only.clone();
        }
        let is_lost = |keyword| node.get(keyword).is_some() && !out.contains_key(keyword);
        let has_lost_properties = is_lost("properties") || is_lost("patternProperties");
        if has_lost_properties {
            out.shift_remove("additionalProperties");
        }

        self.inlines |= applied(node) > 1 || (applied(node) == 1 && out.len() > 1);
        let describes_others = node["additionalProperties"].is_object() || node["patternProperties"].is_object();
        self.inlines |= describes_others && unlisted_required(node) > 0;

        let is_listed = |key: &Value| key.as_str().is_some_and(|key| node["properties"].get(key).is_some());
        if self.closes_objects
            && out.get("properties").and_then(Value::as_object).is_some_and(|properties| !properties.is_empty())
            && list(&node["required"]).iter().all(is_listed)
            && !has_lost_properties
        {
            out.entry("additionalProperties").or_insert(false.into());
        }
        if let Some(Value::String(format)) = out.shift_remove("format") {
            apply_format(&format, &mut out);
        }
        // llguidance joins keywords in their order, and those between two applicators would not see each other.
        let (applicators, own): (Vec<_>, Vec<_>) = out.into_iter().partition(|(key, _)| APPLICATORS.contains(&&**key));
        let (constants, own): (Vec<_>, Vec<_>) = own.into_iter().partition(|(key, _)| key == "const" || key == "enum");
        own.into_iter().chain(constants).chain(applicators).collect()
    }
}

/// How many other schemas, or choices among them, `node` applies to its own value.
fn applied(node: &Value) -> usize {
    list(&node["allOf"]).len() + ["$ref", "anyOf", "oneOf"].iter().filter(|keyword| node.get(keyword).is_some()).count()
}

/// Whether `node` describes the contents of an object or a list in more than one place.
fn combines(node: &Value) -> bool {
    let has_any = |keywords: &[&str]| keywords.iter().any(|keyword| node.get(keyword).is_some());
    let lists_contents = constants(node).unwrap_or_default().iter().any(|it| it.is_array() || it.is_object());
    let places = [has_any(&STRUCTURE), has_any(&["if", "dependencies", "dependentSchemas"]), lists_contents];
    applied(node) + places.into_iter().filter(|&is_there| is_there).count() > 1
}

fn apply_format(format: &str, out: &mut Map<String, Value>) {
    let mut tighten = |keyword: &str, bound: Value, is_tighter: fn(&f64, &f64) -> bool| {
        let stated = out.get(keyword).and_then(Value::as_f64);
        if stated.zip(bound.as_f64()).is_none_or(|(stated, bound)| is_tighter(&bound, &stated)) {
            out.insert(keyword.into(), bound);
        }
    };
    let (lowest, highest) = formats::bounds(format).unwrap_or_default();
    if let Some(lowest) = lowest {
        tighten("minimum", lowest.into(), f64::gt);
    }
    if let Some(highest) = highest {
        tighten("maximum", highest.into(), f64::lt);
    }
    if format == "hostname" {
        tighten("maxLength", formats::HOSTNAME_LENGTH.into(), f64::lt);
    }
    let Some(pattern) = formats::pattern(format) else { return };
    if !out.contains_key("pattern") {
        out.insert("pattern".into(), pattern.into());
    } else if let Value::Array(parts) = out.entry("allOf").or_insert(json!([])) {
        parts.push(json!({"pattern": pattern}));
    }
}

/// Whether every value passes this keyword of `node`, though it is not an annotation.
fn has_no_effect(node: &Value, keyword: &str) -> bool {
    let value = &node[keyword];
    match keyword {
        "uniqueItems" => value == false,
        "propertyNames" => allows_all(value) || *value == json!({"type": "string"}),
        "unevaluatedItems" | "unevaluatedProperties" => allows_all(value),
        "additionalItems" => !node["items"].is_array(),
        "minProperties" => value == 0,
        _ => false,
    }
}

fn is_schema(value: &Value) -> bool {
    value.is_object() || value.is_boolean()
}

fn allows_all(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Map::is_empty)
}

fn is_exact(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.as_f64().is_some_and(|number| number.abs() <= EXACT),
        Value::Array(items) => items.iter().all(is_exact),
        Value::Object(members) => members.values().all(is_exact),
        _ => true,
    }
}

/// A key as a part of a JSON pointer.
fn escaped(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// The place and the part of `document` that a `$ref` leads to.
pub fn resolve<'a>(document: &'a Value, reference: &str) -> Option<(String, &'a Value)> {
    let local = document["$id"].as_str().and_then(|id| reference.strip_prefix(id.trim_end_matches('#')));
    let pointer = local.unwrap_or(reference).strip_prefix('#').or(local.filter(|rest| rest.is_empty()))?;
    let pointer = percent_encoding::percent_decode_str(pointer).decode_utf8().ok()?;
    Some((format!("#{pointer}"), document.pointer(&pointer)?))
}
