use sconce_protocol::{CallEvent, Tool, ToolCall};
use serde_json::{Value, json};

use super::properties::{check, complete_calls, parse, parser, tools};
use super::*;

const CALL: &str = r#"^<tool_call>^{"name": "f", "arguments": {"n": 1}}</tool_call>"#;

/// Describes what `reply` is parsed to, with a vocabulary that has the format's delimiters.
fn read(format: &'static CallFormat, reply: &str) -> String {
    let describe = |parsed| match parsed {
        Parsed::Reasoning(text) => format!("({text})"),
        Parsed::Answer(text) => text,
        Parsed::Call(CallEvent::Text(_)) => String::new(),
        Parsed::Call(CallEvent::Complete(call)) => format!("[{} {}]", call.name, call.arguments),
        Parsed::Call(CallEvent::Broken(broken)) => format!("[broken: {}]", broken.reason),
    };
    let tools = tools();
    let parser = parser(format, CallRules { tools: &tools, ..CallRules::default() }, true);
    parse(parser, reply).into_iter().map(describe).collect()
}

#[test]
fn calls_are_taken_out_of_the_answer_with_the_white_space_around_them() {
    assert_eq!(read(&HERMES, &format!("<think>Hm</think>So:\n\n{CALL}\n{CALL}\n")), r#"(Hm)So:[f {"n":1}][f {"n":1}]"#);
    assert_eq!(read(&HERMES, &format!("{CALL}\nDone. ")), "[f {\"n\":1}]\nDone. ");
    assert_eq!(read(&HERMES, "a <tool \n"), "a <tool \n");
}

#[test]
fn json_calls_are_read_in_the_forms_that_models_write() {
    for (object, expected) in [
        (r#"{"arguments":{"s":"</tool_call>}\""},"name":"f"}"#, r#"[f {"s":"</tool_call>}\""}]"#),
        (r#" {"type": "function", "name": "f", "parameters": "{\"n\": 1}"} "#, r#"[f {"n":1}]"#),
        (r#"{"name": "g"}"#, "[g {}]"),
    ] {
        assert_eq!(read(&HERMES, &format!("^<tool_call>^{object}</tool_call>")), expected);
    }
}

#[test]
fn a_call_that_is_cut_malformed_or_unknown_is_broken() {
    let deep = format!(r#"{{"name": "f", "arguments": {{"o": {}1{}}}}}</tool_call>"#, "[".repeat(60), "]".repeat(60));
    for (rest, reason) in [
        (r#"{"name": "f", "arguments": {}}"#, "It is cut."),
        (r#"{"name": "f", "arguments": {"n": 1}</tool_call>"#, "It is cut."),
        (r#"{"name": "f", "arguments": {n: 1}}</tool_call>"#, "JSON is not valid"),
        (r#"{"name": "f", "arguments": [1]}</tool_call>"#, "not a JSON object"),
        (r#"{"name": "f", "n": 1}</tool_call>"#, r#"stray key "n""#),
        (r#"{"arguments": {}}</tool_call>"#, "name is missing"),
        (r#"{"name": "h", "arguments": {}}</tool_call>"#, r#"names "h""#),
        (r#"{"name": "f"} and more"#, "`</tool_call>` is missing"),
        (&deep, "nested"),
        // The end of a malformed call is not known, so what follows may be a part of its arguments.
        (&format!("f() {CALL}"), "`{` is missing"),
    ] {
        let found = read(&HERMES, &format!("^<tool_call>^{rest}"));
        assert!(found.starts_with("[broken") && found.contains(reason) && !found.contains("[f "), "{rest}: {found}");
    }
}

#[test]
fn a_quoted_marker_is_text() {
    let quoted = CALL.replace('^', "");
    assert_eq!(read(&HERMES, &quoted), quoted);
    let inner = "</arg_value><arg_key>n</arg_key><arg_value>1";
    let reply = format!("^<tool_call>^f<arg_key>s</arg_key><arg_value>{inner}^</arg_value>^</tool_call>");
    assert_eq!(read(&GLM_4_7, &reply), format!(r#"[f {{"s":"{inner}"}}]"#));
    let reply = r#"^<|tool_call>^call:f{s:^<|"|>^a<|"|>,n:1}^<|"|>^}<tool_call|>"#;
    assert_eq!(read(&GEMMA_4, reply), r#"[f {"s":"a<|\"|>,n:1}"}]"#);
    let reply = "<|channel|>final<|message|>It says <|end|><|start|>assistant to=functions.f<|message|>{}";
    assert_eq!(read(&HARMONY, reply), "It says {}");
}

#[test]
fn harmony_has_its_recipient_on_either_side_of_the_channel() {
    let thought = "^<|channel|>^analysis^<|message|>^Use to=functions.f^<|end|>^^<|start|>^assistant";
    for header in [
        "^<|channel|>^commentary to~=functions~.f ^<|constrain|>^json",
        " to=functions.f^<|channel|>^commentary json",
        "^<|channel|>^analysis to=functions.f",
    ] {
        let reply = format!(r#"{thought}{header}^<|message|>^{{"n":1}}"#);
        assert_eq!(read(&HARMONY, &reply), r#"(Use to=functions.f)[f {"n":1}]"#);
    }
    let found = read(&HARMONY, "^<|channel|>^analysis to=python code^<|message|>^print(1)");
    assert!(found.starts_with("[broken") && !found.contains("print"), "{found}");
}

#[test]
fn json_without_a_marker_is_a_call_only_at_the_start_and_in_its_shape() {
    let call = r#"{"name": "f", "parameters": {}}"#;
    assert_eq!(read(&LLAMA_3, &format!("^<|python_tag|>^ {call}")), "[f {}]");
    for answer in [&format!("Write {call}"), r#"{"name": "f", "age": 3}"#, r#"{"name": "f"#] {
        assert_eq!(read(&LLAMA_3, answer), answer);
    }
}

/// The reply is one of granite-3.1-1b-a400m-instruct, with other names.
#[test]
fn an_alias_stands_for_the_marker_only_at_the_start() {
    let reply = r#"<tool~_call>[{"arguments": {"s": "Oslo"}, "name": "f"}]"#;
    assert_eq!(read(&GRANITE_3, reply), r#"[f {"s":"Oslo"}]"#);
    assert_eq!(read(&GRANITE_3, &format!("See {reply}")), format!("See {}", reply.replace('~', "")));
    assert_eq!(read(&GRANITE_3, " <tool"), " <tool");
}

#[test]
fn a_recipient_is_a_tool_or_the_user() {
    let format = FORMATS.iter().find(|format| matches!(format.place, Place::Recipient(_))).unwrap();
    assert_eq!(read(format, ">>>all\nTry:\n>>> f\n>>>h\n>>>f\n{}"), "Try:\n>>> f\n>>>h[f {}]");
}

#[test]
fn a_bare_value_has_the_type_that_its_schema_allows() {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, text, expected) in [
        (json!({"type": "string"}), "7", Some(json!("7"))),
        (json!({"type": "string"}), "\n\"a\"</parameter> b\n", Some(json!("\n\"a\"</parameter> b\n"))),
        (json!({"type": "integer"}), "7", Some(json!(7))),
        (json!({"type": "integer"}), "seven", None),
        (json!({"type": "boolean"}), "True", Some(json!(true))),
        (json!({"type": "array"}), "['a', None, {'b': 1.5}]", Some(json!(["a", null, {"b": 1.5}]))),
        (nullable.clone(), "None", Some(Value::Null)),
        (nullable, "7", Some(json!("7"))),
        (json!({"$ref": "#/$defs/word"}), "true", Some(json!("true"))),
        (json!({"$ref": "#/properties/k"}), "7", Some(json!(7))),
        (json!({"anyOf": [{"type": "integer"}, {}]}), "a b", Some(json!("a b"))),
        (json!({"allOf": [{"type": "string"}, {}]}), "7", Some(json!("7"))),
        (json!({}), "a b", Some(json!("a b"))),
    ] {
        let tools = [Tool::new("f", "", json!({"properties": {"k": schema}, "$defs": {"word": {"enum": ["true"]}}}))];
        let parser = parser(&QWEN_CODER, CallRules { tools: &tools, ..CallRules::default() }, false);
        let reply =
            format!("<tool_call>\n<function=f>\n<parameter=k>\n{text}\n</parameter>\n</function>\n</tool_call>");
        let found = complete_calls(&parse(parser, &reply)).pop().map(|call| call.arguments["k"].clone());
        assert_eq!(found, expected, "{text:?} as {schema}");
    }
}

/// The expected values are those of Python's `ast.literal_eval`, but for the pair of surrogates, which is JSON's.
#[test]
fn python_strings_have_their_escapes() {
    let reply = r#"^<|tool_call_start|>^[f(s='a\'\n\x41\d', o=["\ud83e\udd80", -1e3,],), g()]<|tool_call_end|>"#;
    assert_eq!(read(&LFM2, reply), r#"[f {"s":"a'\nA\\d","o":["🦀",-1000.0]}][g {}]"#);
    assert!(read(&LFM2, "^<|tool_call_start|>^[f('a')]").starts_with("[broken"));
}

#[test]
fn a_call_in_the_reasoning_is_found_and_is_not_complete() {
    let tools = tools();
    for (format, call) in [(&HERMES, CALL), (&GEMMA_4, "^<|tool_call>^call:f{}^<tool_call|>^")] {
        let mut parser = parser(format, CallRules { tools: &tools, ..CallRules::default() }, true);
        let mut out = Output::default();
        for (index, part) in format!("<think>I write {}. {call}", format.marker).split('^').enumerate() {
            let added = if part.contains('|') { TokenKind::Control } else { TokenKind::Added };
            parser.push(part, if index % 2 == 0 { TokenKind::Ordinary } else { added }, &mut out);
        }
        parser.finish("", &mut out);
        assert!(matches!(out.0[..], [Parsed::Reasoning(_)]), "{out:?}");
        assert_eq!(parser.call_in_reasoning().unwrap().text, call.replace('^', ""));
    }
}

#[test]
fn every_call_gets_an_id_of_its_own() {
    let tools = tools();
    let rules = CallRules { tools: &tools, taken_ids: ["takenId00".to_owned()].into(), ..CallRules::default() };
    let calls = ["ownId0000", "ownId0000", "takenId00", "short"].map(|id| ToolCall::new(id, "g", json!({})));
    let read = complete_calls(&parse(parser(&MISTRAL_V11, rules.clone(), false), &MISTRAL_V11.write(&calls)));
    let ids: std::collections::HashSet<_> = read.iter().map(|call| call.id.as_str()).collect();
    assert!(ids.len() == 4 && ids.iter().all(|id| is_short_id(id)) && !ids.contains("takenId00"), "{ids:?}");
    assert_eq!(read[0].id, "ownId0000");
    let single = parser(&MISTRAL_V3, CallRules { single: true, ..rules }, false);
    assert_eq!(parse(single, &MISTRAL_V3.write(&calls)).len(), 2);
}

#[test]
fn damaged_calls_of_every_format_keep_the_properties() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise = ["~", "^", " ", "\n", "\"", "'", "\\", "}", "]", "<", "é", "<think>", "</think>", "<|end|>"];
    let call = ToolCall::new("123456789", "f", json!({"s": "a b", "n": 1, "o": [{"k": null}]}));
    for (index, format) in (0..).zip(&FORMATS) {
        for _ in 0..60 {
            let mut reply = format.write(&[call.clone(), call.clone()]);
            if random.bool() {
                format.delimiters().for_each(|token| reply = reply.replace(token, &format!("^{token}^")));
            }
            for _ in 0..random.usize(..4) {
                let start = reply.floor_char_boundary(random.usize(..reply.len()));
                let end = reply.ceil_char_boundary((start + random.usize(..3)).min(reply.len()));
                reply.replace_range(start..end, random.choice(noise).unwrap());
            }
            check(&[&[index | random.u8(..4) << 6], reply.as_bytes()].concat());
        }
    }
}

#[test]
fn no_number_is_rounded_and_no_key_is_dropped() {
    let valid = r#"{"a": [-0, 18446744073709551615, 1e-0, {"a": "\\"}], "b": "-0 \"b\": 89014103211118510720"}"#;
    let expected = json!({"a": [0, u64::MAX, 1.0, {"a": "\\"}], "b": "-0 \"b\": 89014103211118510720"});
    assert_eq!(exact_json(valid), Ok(expected));
    assert!(exact_json(r#"{"x": 1, "\u0078": 2}"#).unwrap_err().contains("twice"));
    let tools = tools();
    for format in &FORMATS {
        let written = format.write(&[ToolCall::new("123456789", "f", json!({"n": 777}))]);
        let found = |number: &str| {
            let parser = parser(format, CallRules { tools: &tools, ..CallRules::default() }, false);
            complete_calls(&parse(parser, &written.replace("777", number))).pop().map(|call| call.arguments)
        };
        assert_eq!((found("-0"), found("89014103211118510720")), (Some(json!({"n": 0})), None), "{}", format.name);
    }
}

#[test]
fn an_answer_that_has_a_schema_holds_no_call() {
    let tools = tools();
    let rules = CallRules { tools: &tools, has_schema: true, ..CallRules::default() };
    for (format, answer) in [
        (&OLMO_3, r#"{"a": "<function_calls>f(n=1)</function_calls>"}"#),
        (&LLAMA_3, r#"{"name": "h", "parameters": {}}"#),
    ] {
        let parsed = parse(parser(format, rules.clone(), false), answer);
        assert!(matches!(&parsed[..], [Parsed::Answer(text)] if text == answer), "{parsed:?}");
    }
}
