//! Each API's requests and replies. The expected replies are those of `sconce ask` and `sconce score`, or of a script.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Served, asking, user, with};
use crate::pictures::png;

fn add() -> Value {
    json!({"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}})
}

fn anthropic_add() -> Value {
    json!({"name": "add", "description": "Adds.", "input_schema": add()["parameters"]})
}

/// The JSON of `sconce ask` for these messages.
fn asked(served: &Served, model: &str, messages: &Value, flags: &[&str]) -> Value {
    served.sandbox.write("messages.json", messages.to_string());
    let usual = ["ask", "-m", model, "--messages", "messages.json", "--max-tokens", "12", "--json"];
    served.sandbox.run(&[&usual, flags].concat()).expect(0).json()
}

/// The texts at `pointer` in a stream's events, joined.
fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn kinds(events: &[Value]) -> String {
    let mut kinds: Vec<_> =
        events.iter().map(|it| it["type"].as_str().unwrap().trim_start_matches("response.")).collect();
    kinds.dedup();
    kinds.join(" ")
}

fn streamed(served: &Served, path: &str, body: &Value) -> Vec<Value> {
    served.post(path, &with(body.clone(), json!({"stream": true}))).events()
}

/// The answer and the prompt's tokens from each of the three APIs for conversations, whole and streamed.
fn through_each(served: &Served, [chat, responses, messages]: [Value; 3]) -> Vec<(String, u64)> {
    let read = |value: &Value, text: &str, counts: &[&str]| {
        let count = counts.iter().map(|count| value.pointer(count).unwrap().as_u64().unwrap()).sum();
        (value.pointer(text).unwrap().as_str().unwrap().to_owned(), count)
    };
    let whole = [
        read(&served.post(CHAT, &chat).json(200), "/choices/0/message/content", &["/usage/prompt_tokens"]),
        read(&served.post(RESPONSES, &responses).json(200), "/output/0/content/0/text", &["/usage/input_tokens"]),
        read(
            &served.post(MESSAGES, &messages).json(200),
            "/content/0/text",
            &["/usage/input_tokens", "/usage/cache_read_input_tokens"],
        ),
    ];
    assert_eq!(joined(&streamed(served, CHAT, &chat), "/choices/0/delta/content"), whole[0].0);
    assert_eq!(joined(&streamed(served, RESPONSES, &responses), "/delta"), whole[1].0);
    assert_eq!(joined(&streamed(served, MESSAGES, &messages), "/delta/text"), whole[2].0);
    assert_eq!(served.post("/v1/messages/count_tokens", &messages).json(200)["input_tokens"], whole[2].1);
    whole.into()
}

fn of_ask(json: &Value) -> Vec<(String, u64)> {
    vec![(json["content"].as_str().unwrap().to_owned(), json["usage"]["prompt_tokens"].as_u64().unwrap()); 3]
}

#[test]
fn a_conversation_with_calls_gives_the_reply_of_ask_in_every_api() {
    let served = Served::new();
    let call = json!({"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{\"a\": 1}"}});
    let turns = |first: &str, late: Value| {
        json!([
            {"role": first, "content": "Be brief."},
            user("Add."),
            {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "2"},
            late,
        ])
    };
    let expected = asked(&served, "tiny", &turns("system", user("Later.")), &[]);
    let chat = json!({"model": "tiny", "max_completion_tokens": 12, "messages": turns("developer", json!({"role": "system", "content": "Later."}))});
    let responses = json!({"model": "tiny", "max_output_tokens": 12, "instructions": "Be brief.", "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Add."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
        {"type": "function_call", "call_id": "c1", "name": "add", "arguments": "{\"a\": 1}"},
        {"type": "function_call_output", "call_id": "c1", "output": "2"},
        {"role": "developer", "content": "Later."},
    ]});
    let system =
        json!([{"type": "text", "text": "x-anthropic-billing-header: 7"}, {"type": "text", "text": "Be brief."}]);
    let messages = json!({"model": "tiny", "max_tokens": 12, "system": system, "messages": [
        user("Add."),
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm", "signature": "sconce"},
            {"type": "text", "text": "So"},
            {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "2"}, {"type": "text", "text": "Later."}]},
    ]});
    assert_eq!(through_each(&served, [chat, responses, messages]), of_ask(&expected));
}

#[test]
fn a_picture_gives_the_reply_of_ask_in_every_api() {
    let served = Served::new();
    let data = BASE64_STANDARD.encode(png(64, 64));
    let url = format!("data:image/png;base64,{data}");
    let saying =
        |kind: &str, picture: Value| json!([{"role": "user", "content": [picture, {"type": kind, "text": "What?"}]}]);
    let turns = saying("text", json!({"type": "image_url", "image_url": {"url": url}}));
    let input = saying("input_text", json!({"type": "input_image", "image_url": url}));
    let blocks =
        saying("text", json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}));
    let bodies = [
        json!({"model": "seeing", "max_tokens": 12, "messages": turns}),
        json!({"model": "seeing", "max_output_tokens": 12, "input": input}),
        json!({"model": "seeing", "max_tokens": 12, "messages": blocks}),
    ];
    assert_eq!(through_each(&served, bodies), of_ask(&asked(&served, "seeing", &turns, &[])));
}

#[test]
fn every_sampler_setting_is_applied_and_a_url_entry_gives_the_local_reply() {
    let served = Served::new();
    let listed = std::fs::read_to_string(served.sandbox.path("sconce/models.toml")).unwrap();
    served
        .sandbox
        .write("sconce/models.toml", format!("{listed}[models.far]\nurl = 'http://{}/v1'\nmodel = 'tiny'", served.0));
    let messages = json!([user("abc abc abc")]);
    let mut settings = json!({"temperature": 1.5, "seed": 3, "top_k": 0, "top_p": 1, "min_p": 0});
    let changes = json!({
        "seed": 4, "temperature": 3, "top_k": 30, "top_p": 0.6, "min_p": 0.9, "repeat_penalty": 0.3, "penalty_window": 2,
        "presence_penalty": -2, "frequency_penalty": -2, "xtc_probability": 1, "xtc_threshold": 0.001,
    });
    let mut replies = std::collections::HashSet::new();
    for (key, value) in changes.as_object().unwrap() {
        settings[key] = value.clone();
        let flags =
            settings.as_object().unwrap().iter().map(|(key, value)| format!("--{}={value}", key.replace('_', "-")));
        let flags: Vec<_> = flags.collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let local = asked(&served, "tiny", &messages, &flags);
        assert_eq!(served.says(&with(asking("tiny", "abc abc abc"), settings.clone())), local["content"], "{key}");
        let remote = asked(&served, "far", &messages, &flags);
        assert_eq!(
            (&remote["content"], &remote["finish_reason"]),
            (&local["content"], &local["finish_reason"]),
            "{key}"
        );
        replies.insert(local["content"].to_string());
    }
    assert!(replies.len() > 5, "{replies:?}");

    let sampled = json!({"temperature": 1, "seed": 1, "xtc_probability": 1, "xtc_threshold": 0.001});
    let with_top_k =
        |top_k: Value| served.says(&with(with(asking("tiny", "Q"), sampled.clone()), json!({"top_k": top_k})));
    for beyond in [json!(-1), json!(100_000), json!(u64::MAX), json!(1e30)] {
        assert_eq!(with_top_k(beyond), with_top_k(json!(0)));
    }
}

#[test]
fn reasoning_comes_apart_from_the_answer() {
    let served = Served::new();
    let chat = served.post(CHAT, &asking("thinker", "Q")).json(200);
    assert_eq!(
        chat["choices"][0]["message"],
        json!({"role": "assistant", "content": "Yes", "reasoning_content": "Hm"})
    );
    let body = with(asking("thinker", "Q"), json!({"stream": true, "stream_options": {"include_usage": true}}));
    let answer = served.post(CHAT, &body);
    assert_eq!(joined(&answer.events(), "/choices/0/delta/reasoning_content"), "Hm");
    assert_eq!(answer.events().last().unwrap()["usage"]["completion_tokens"], 5);
    assert!(answer.body.ends_with("data: [DONE]\n\n"));

    let events = streamed(&served, RESPONSES, &json!({"model": "thinker", "input": "Q"}));
    let item = |text| {
        format!("output_item.added content_part.added {text}.delta {text}.done content_part.done output_item.done")
    };
    assert_eq!(
        kinds(&events),
        format!("created in_progress {} {} completed", item("reasoning_text"), item("output_text"))
    );
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));

    let thinking = with(asking("thinker", "Q"), json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}));
    let events = streamed(&served, MESSAGES, &thinking);
    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(kinds(&events), format!("message_start {block} {block} message_delta message_stop"));
    assert_eq!((joined(&events, "/delta/thinking"), joined(&events, "/delta/text")), ("Hm".into(), "Yes".into()));
    let unasked = served.post(MESSAGES, &asking("thinker", "Q")).json(200);
    assert_eq!(unasked["content"], json!([{"type": "text", "text": "Yes"}]));
}

#[test]
fn calls_are_returned_and_a_cut_one_is_only_text() {
    let served = Served::new();
    let chat = with(asking("caller", "Q"), json!({"tools": [{"type": "function", "function": add()}]}));
    let choice = &served.post(CHAT, &chat).json(200)["choices"][0];
    let function = json!({"name": "add", "arguments": r#"{"a":1}"#});
    assert_eq!(
        (&choice["message"]["tool_calls"][0]["function"], &choice["finish_reason"]),
        (&function, &json!("tool_calls"))
    );
    assert_eq!(
        joined(&streamed(&served, CHAT, &chat), "/choices/0/delta/tool_calls/0/function/arguments"),
        r#"{"a":1}"#
    );
    let cut = served.post(CHAT, &with(chat, json!({"max_tokens": 3}))).json(200);
    assert_eq!(
        cut["choices"][0]["message"],
        json!({"role": "assistant", "content": "So<tool_call>\n{\"name\": \"add\", "})
    );
    assert_eq!(
        (&cut["choices"][0]["finish_reason"], &cut["warnings"][0]["code"]),
        (&json!("length"), &json!("call-broken"))
    );

    let message = served.post(MESSAGES, &with(asking("caller", "Q"), json!({"tools": [anthropic_add()]}))).json(200);
    assert_eq!((&message["content"][1]["input"], &message["stop_reason"]), (&json!({"a": 1}), &json!("tool_use")));

    let custom = json!({"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]});
    let response = served
        .post(RESPONSES, &json!({"model": "patcher", "input": "Q", "tools": [custom, {"type": "web_search"}]}))
        .json(200);
    let call = ["type", "namespace", "name", "input"].map(|key| response["output"][0][key].as_str().unwrap());
    assert_eq!(
        (call, &response["warnings"][0]["subject"]),
        (["custom_tool_call", "files", "patch", "+x"], &json!("web_search"))
    );
}

#[test]
fn a_schema_and_a_named_tool_bind_a_model_that_writes_noise() {
    let served = Served::new();
    let schema =
        json!({"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "name": "seven", "schema": schema});
    let long = with(asking("tiny", "Q"), json!({"max_tokens": 200}));
    let bodies = [
        with(
            long.clone(),
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "seven", "schema": schema}}}),
        ),
        json!({"model": "tiny", "input": "Q", "text": {"format": format}}),
        with(long.clone(), json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}})),
    ];
    for (answer, _) in through_each(&served, bodies) {
        assert_eq!(answer.parse::<Value>().unwrap(), json!({"a": 7}));
    }
    let choice = json!({"type": "tool", "name": "f", "disable_parallel_tool_use": true});
    let forced =
        with(long, json!({"tools": [anthropic_add(), {"name": "f", "input_schema": schema}], "tool_choice": choice}));
    let call = &served.post(MESSAGES, &forced).json(200)["content"][0];
    assert_eq!((&call["name"], &call["input"]), (&json!("f"), &json!({"a": 7})));
}

#[test]
fn stop_strings_limits_and_a_prefill_are_told_in_each_apis_words() {
    let served = Served::new();
    assert_eq!(served.says(&with(asking("greeter", "Q"), json!({"stop": "o, w"}))), "Hell");
    let stopped =
        served.post(MESSAGES, &with(asking("greeter", "Q"), json!({"stop_sequences": ["x", " w"]}))).json(200);
    assert_eq!((&stopped["stop_reason"], &stopped["stop_sequence"]), (&json!("stop_sequence"), &json!(" w")));
    let cut = served.post(RESPONSES, &json!({"model": "greeter", "input": "Q", "max_output_tokens": 2})).json(200);
    assert_eq!((&cut["status"], &cut["output"][0]["content"][0]["text"]), (&json!("incomplete"), &json!("Hello,")));
    let begun = json!({"messages": [user("Q"), {"role": "assistant", "content": "Hello"}]});
    let rest = served.post(MESSAGES, &with(asking("greeter", ""), begun)).json(200);
    assert_eq!((&rest["content"][0]["text"], &rest["stop_reason"]), (&json!(", world"), &json!("end_turn")));
}

#[test]
fn a_completion_continues_the_text_as_it_is() {
    let served = Served::new();
    let body = json!({"model": "thinker", "prompt": "assistant:", "echo": true});
    assert_eq!(served.post(COMPLETIONS, &body).json(200)["choices"][0]["text"], "assistant:<think>Hm</think>Yes");
    assert_eq!(joined(&streamed(&served, COMPLETIONS, &body), "/choices/0/text"), "assistant:<think>Hm</think>Yes");

    let prompt = asked(&served, "tiny", &json!([user("Q")]), &["--dry-run"]);
    let expected = served.says(&asking("tiny", "Q"));
    for prompt in [&prompt["prompt"], &prompt["tokens"], &json!([prompt["tokens"]])] {
        let completion =
            served.post(COMPLETIONS, &json!({"model": "tiny", "prompt": prompt, "max_tokens": 12})).json(200);
        assert_eq!(completion["choices"][0]["text"], expected);
    }
}

#[test]
fn logprobs_are_those_of_score_and_cover_only_the_answer() {
    let served = Served::new();
    let body = with(asking("thinker", "Q"), json!({"logprobs": true, "top_logprobs": 20}));
    let content = &served.post(CHAT, &body).json(200)["choices"][0]["logprobs"]["content"];
    let [token] = &content.as_array().unwrap()[..] else { panic!("{content}") };
    assert_eq!((&token["token"], &token["bytes"]), (&json!("Yes"), &json!(b"Yes")));
    assert_eq!(
        (token["top_logprobs"].as_array().unwrap().len(), &token["top_logprobs"][0]["token"]),
        (20, &json!("Yes"))
    );

    served.sandbox.write("text", "Hello,");
    let scored = served.sandbox.run(&["score", "greeter", "--text-file", "text", "--json"]).expect(0).json();
    let body = json!({"model": "greeter", "prompt": "Hello", "logprobs": 2});
    let logprobs = &served.post(COMPLETIONS, &body).json(200)["choices"][0]["logprobs"];
    assert_eq!((&logprobs["tokens"], &logprobs["text_offset"]), (&json!([",", " world"]), &json!([5, 6])));
    let [found, expected] = [&logprobs["token_logprobs"][0], &scored["logprobs"][0]].map(|it| it.as_f64().unwrap());
    assert!(expected < 0.0 && (found - expected).abs() < 1e-6, "{found} {expected}");
}
