//! Validates a JSON value by the keywords that the engine can enforce, since a schema with any other is refused.
//!
//! The engine's grammar cannot do this: it admits only some spellings of a valid value, such as one order of the keys.
//! `format` is an annotation here, as it is by default in the specification.

use std::cmp::Ordering;
use std::collections::HashMap;

use fancy_regex::Regex;
use percent_encoding::percent_decode_str;
use sconce_engine::pattern_as_regex;
use serde_json::Number;
use serde_json::{Map, Value};

/// The most schemas that may be open at once, which keeps a chain of `$ref`s from overflowing the stack.
const DEEPEST: usize = 400;

/// The error is a clause that names the first place at fault.
pub fn validate(schema: &Value, value: &Value) -> Result<(), String> {
    let mut validator = Validator { root: schema, depth: 0, referred: HashMap::new(), patterns: HashMap::new() };
    validator.check(schema, value).map_err(|Fault { place, problem }| match place.as_str() {
        "" => format!("it {problem}"),
        _ => format!("the value at {place:.200} {problem}"),
    })
}

#[derive(Clone)]
struct Fault {
    /// The JSON Pointer of the value.
    place: String,
    problem: String,
}

impl Fault {
    fn new(problem: String) -> Self {
        Self { place: String::new(), problem }
    }

    fn within(self, key: impl std::fmt::Display) -> Self {
        Self { place: format!("/{key}{}", self.place), ..self }
    }
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::new(problem())) }
}

struct Validator<'a> {
    root: &'a Value,
    depth: usize,
    /// The verdict for each pair of a `$ref`'s target and a value. Without it, alternatives could take exponential time.
    referred: HashMap<(*const Value, *const Value), Result<(), Fault>>,
    patterns: HashMap<&'a str, Option<Regex>>,
}

impl<'a> Validator<'a> {
    fn check(&mut self, schema: &'a Value, value: &Value) -> Result<(), Fault> {
        require(*schema != false, || "is not allowed".to_owned())?;
        require(self.depth < DEEPEST, || "is nested too deeply to be checked".to_owned())?;
        self.depth += 1;
        let verdict = self.check_any(schema, value).and_then(|()| match value {
            Value::Number(number) => check_number(schema, number),
            Value::String(text) => self.check_string(schema, text),
            Value::Array(items) => self.check_array(schema, items),
            Value::Object(fields) => self.check_object(schema, fields),
            Value::Null | Value::Bool(_) => Ok(()),
        });
        self.depth -= 1;
        verdict
    }

    /// Checks the keywords that apply to values of every type.
    fn check_any(&mut self, schema: &'a Value, value: &Value) -> Result<(), Fault> {
        if let Some(types) = schema.get("type") {
            let names = types.as_array().map_or(std::slice::from_ref(types), Vec::as_slice);
            require(names.iter().any(|name| has_type(value, name)), || format!("is not of the type {types}"))?;
        }
        if let Some(constant) = schema.get("const") {
            require(are_equal(constant, value), || "is not the schema's const".to_owned())?;
        }
        if let Some(choices) = schema["enum"].as_array() {
            require(choices.iter().any(|it| are_equal(it, value)), || "is not in the schema's enum".to_owned())?;
        }
        if let Some(reference) = schema["$ref"].as_str() {
            self.check_reference(reference, value)?;
        }
        if let Some(excluded) = schema.get("not") {
            require(self.check(excluded, value).is_err(), || "is not allowed".to_owned())?;
        }
        list(&schema["allOf"]).iter().try_for_each(|part| self.check(part, value))?;
        for (keyword, most) in [("anyOf", usize::MAX), ("oneOf", 1)] {
            if let Some(choices) = schema[keyword].as_array() {
                let fitting = choices.iter().filter(|choice| self.check(choice, value).is_ok()).count();
                require((1..=most).contains(&fitting), || format!("fits {fitting} of the schemas under {keyword}"))?;
            }
        }
        Ok(())
    }

    fn check_reference(&mut self, reference: &str, value: &Value) -> Result<(), Fault> {
        let local = reference.strip_prefix(self.root["$id"].as_str().unwrap_or_default()).unwrap_or(reference);
        let pointer = percent_decode_str(local.strip_prefix('#').unwrap_or(local)).decode_utf8_lossy();
        let unknown = || Fault::new(format!("cannot be checked, because the $ref {reference:.80} leads nowhere"));
        let target = self.root.pointer(&pointer).ok_or_else(unknown)?;
        let key = (std::ptr::from_ref(target), std::ptr::from_ref(value));
        if let Some(verdict) = self.referred.get(&key) {
            return verdict.clone();
        }
        self.referred.insert(key, Err(Fault::new("has a schema that refers only to itself".to_owned())));
        let verdict = self.check(target, value);
        self.referred.insert(key, verdict.clone());
        verdict
    }

    fn check_string(&mut self, schema: &'a Value, text: &str) -> Result<(), Fault> {
        check_size(schema, ["minLength", "maxLength"], text.chars().count())?;
        let Some(pattern) = schema["pattern"].as_str() else { return Ok(()) };
        require(self.matches(pattern, text)?, || format!("does not match the pattern {pattern:.80}"))
    }

    fn check_array(&mut self, schema: &'a Value, items: &[Value]) -> Result<(), Fault> {
        check_size(schema, ["minItems", "maxItems"], items.len())?;
        // Drafts before 2020 list the first items under `items`.
        let (first, rest) =
            if schema["items"].is_array() { ("items", "additionalItems") } else { ("prefixItems", "items") };
        for (index, item) in items.iter().enumerate() {
            let schema = list(&schema[first]).get(index).unwrap_or(&schema[rest]);
            self.check(schema, item).map_err(|fault| fault.within(index))?;
        }
        Ok(())
    }

    fn check_object(&mut self, schema: &'a Value, fields: &Map<String, Value>) -> Result<(), Fault> {
        check_size(schema, ["minProperties", "maxProperties"], fields.len())?;
        for name in list(&schema["required"]).iter().filter_map(Value::as_str) {
            require(fields.contains_key(name), || format!("lacks the required property \"{name:.80}\""))?;
        }
        for (name, field) in fields {
            let mut schemas = Vec::from_iter(schema["properties"].get(name));
            for (pattern, schema) in schema["patternProperties"].as_object().into_iter().flatten() {
                if self.matches(pattern, name)? {
                    schemas.push(schema);
                }
            }
            if schemas.is_empty() {
                schemas.push(&schema["additionalProperties"]);
            }
            schemas.into_iter().try_for_each(|it| self.check(it, field)).map_err(|fault| fault.within(name))?;
        }
        Ok(())
    }

    fn matches(&mut self, pattern: &'a str, text: &str) -> Result<bool, Fault> {
        let regex = self.patterns.entry(pattern).or_insert_with(|| Regex::new(&pattern_as_regex(pattern)?).ok());
        let found = regex.as_ref().and_then(|regex| regex.is_match(text).ok());
        found.ok_or_else(|| Fault::new(format!("cannot be checked by the pattern {pattern:.80}")))
    }
}

fn check_number(schema: &Value, number: &Number) -> Result<(), Fault> {
    let real = |number: &Number| number.as_f64().unwrap_or_default();
    let check = |keyword: &str, holds: &dyn Fn(&Number) -> bool| match schema[keyword].as_number() {
        Some(bound) => require(holds(bound), || format!("is {number}, and the schema's {keyword} is {bound}")),
        None => Ok(()),
    };
    // Beyond 2⁵³, neighbouring integers are one float.
    let wholes = |bound: &Number| number.as_i128().zip(bound.as_i128());
    let compare = |bound: &Number| match wholes(bound) {
        Some((number, bound)) => number.cmp(&bound),
        None => real(number).partial_cmp(&real(bound)).unwrap_or(Ordering::Equal),
    };
    let bound = |keyword, holds: fn(Ordering) -> bool| check(keyword, &|bound| holds(compare(bound)));
    // In draft 4, the exclusive keywords are switches on the other two.
    bound("minimum", if schema["exclusiveMinimum"] == true { Ordering::is_gt } else { Ordering::is_ge })?;
    bound("maximum", if schema["exclusiveMaximum"] == true { Ordering::is_lt } else { Ordering::is_le })?;
    bound("exclusiveMinimum", Ordering::is_gt)?;
    bound("exclusiveMaximum", Ordering::is_lt)?;
    check("multipleOf", &|step| {
        // A decimal such as 0.01 has no exact float, so the quotient may be a few roundings off.
        let quotient = real(number) / real(step);
        let is_close = (quotient - quotient.round()).abs() <= quotient.abs() * 4.0 * f64::EPSILON;
        wholes(step).map_or(is_close, |(number, step)| number.checked_rem(step) == Some(0))
    })
}

fn check_size(schema: &Value, [least, most]: [&str; 2], size: usize) -> Result<(), Fault> {
    let problem = |keyword: &str| format!("has the size {size}, and the schema's {keyword} is {}", schema[keyword]);
    require(schema[least].as_f64().is_none_or(|bound| size as f64 >= bound), || problem(least))?;
    require(schema[most].as_f64().is_none_or(|bound| size as f64 <= bound), || problem(most))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn has_type(value: &Value, name: &Value) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number" || name == "integer" && number.as_f64().is_some_and(|x| x.fract() == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

/// Equality as JSON Schema has it, in which `1` is `1.0`.
fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        _ => a == b,
    }
}
