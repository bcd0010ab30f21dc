use serde_json::{Value, json};

use super::*;

/// Each row is a schema, values that obey it, and values that do not. Python's `jsonschema` gives the same verdicts.
const CASES: &str = r##"[
    [{"type": "integer"}, [1, 1.0, -7], [1.5, "1", null, true]],
    [{"type": ["string", "null"], "minLength": 2, "maxLength": 2}, ["é🦀", null], ["a", "abc", 2]],
    [{"enum": [1, {"a": [2]}]}, [1.0, {"a": [2.0]}], [true, {"a": [2], "b": 1}, {"a": []}]],
    [{"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]],
    [{"const": null}, [null], [0, false]],
    [{"minimum": 1, "exclusiveMaximum": 3, "multipleOf": 0.5}, [1, 2.5, "no number"], [0.5, 3, 1.2]],
    [{"exclusiveMinimum": 1, "maximum": 3}, [3], [1, 3.5]],
    [{"pattern": "^a+b"}, ["aabc", 3], ["cab"]],
    [{"prefixItems": [{"type": "string"}], "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
        [["a"], ["a", 1]], [[], [1], ["a", "b"], ["a", 1, 2]]],
    [{"properties": {"a": {"type": "integer"}, "b": true}, "required": ["a"], "additionalProperties": false},
        [{"b": 1, "a": 2}], [{}, {"a": "x"}, {"a": 1, "c": 1}]],
    [{"patternProperties": {"^x": {"type": "integer"}}, "additionalProperties": {"type": "string"}, "maxProperties": 2},
        [{"x1": 1, "y": "a"}], [{"x1": "a"}, {"y": 1}, {"x1": 1, "x2": 2, "x3": 3}]],
    [{"maximum": 9007199254740992}, [9007199254740992], [9007199254740993]],
    [{"oneOf": [{"type": "integer"}, {"minimum": 2}]}, [1, 2.5], [3, 1.5]],
    [{"allOf": [{"minimum": 1}, {"anyOf": [{"maximum": 2}, {"const": 9}]}]}, [2, 9], [0, 3]],
    [{"$defs": {"a b": {"type": "array", "items": {"$ref": "#"}}}, "$ref": "#/$defs/a%20b"}, [[[], [[]]]], [[[1]]]]
]"##;

#[test]
fn each_keyword_admits_what_the_specification_does() {
    for (schema, valid, invalid) in serde_json::from_str::<Vec<(Value, Vec<Value>, Vec<Value>)>>(CASES).unwrap() {
        valid.iter().for_each(|it| assert_eq!(check_answer(&schema, &format!("{it:#}\n")), Ok(()), "{schema} {it}"));
        invalid.iter().for_each(|it| assert!(check_answer(&schema, &it.to_string()).is_err(), "{schema} {it}"));
    }
    assert_eq!(check_answer(&json!({"multipleOf": 0.01}), "19.99"), Ok(()));
    // These verdicts are JavaScript's, whose classes are ASCII.
    let classes = json!({"pattern": r"^\W[\d/]\s.$"});
    assert_eq!(["\"é1 é\"", "\"é/ é\"", "\"é٣ é\""].map(|it| check_answer(&classes, it).is_ok()), [true, true, false]);
    for not_one_value in ["", "{} {}", "```json\n{}\n```", "{\"a\":"] {
        assert!(check_answer(&json!({}), not_one_value).unwrap_err().starts_with("it is not JSON"));
    }
}

#[test]
fn references_that_loop_or_multiply_end_quickly() {
    assert!(check_answer(&json!({"$ref": "#"}), "1").is_err());
    let branch = json!({"type": "array", "items": {"$ref": "#"}});
    let nested = format!("{}1{}", "[".repeat(100), "]".repeat(100));
    assert!(check_answer(&json!({"anyOf": [branch, branch]}), &nested).is_err());
    assert_eq!(check_answer(&json!({"anyOf": [branch, branch, {"const": 1}]}), &nested), Ok(()));
}

#[test]
fn a_schema_is_taken_out_of_openais_wrappers_and_otherwise_left_alone() {
    let schema = json!({"type": "object", "properties": {"name": {}, "schema": {}}});
    let named = json!({"name": "answer", "schema": schema});
    let flat = json!({"type": "json_schema", "name": "answer", "schema": schema});
    for file in [schema.clone(), json!({"type": "json_schema", "json_schema": named}), named, flat] {
        assert_eq!(unwrapped(file), schema);
    }
}
