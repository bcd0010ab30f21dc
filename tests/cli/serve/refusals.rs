//! What the server cannot do, it refuses by name, in the API's own shape.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Served, asking, user, with, with_models};
use crate::assert_has;

#[test]
fn a_field_that_would_change_the_reply_is_refused_unless_it_asks_for_nothing() {
    let served = Served::configured("ignored_fields = ['odd']");
    let bodies = |path| match path {
        COMPLETIONS => json!({"model": "greeter", "prompt": ":"}),
        RESPONSES => json!({"model": "greeter", "input": "Q"}),
        _ => asking("greeter", "Q"),
    };
    for (path, key, refused, neutral) in [
        (CHAT, "n", json!(2), json!(1)),
        (CHAT, "logit_bias", json!({"1": 5}), json!({})),
        (CHAT, "typical_p", json!(0.5), json!(1)),
        (CHAT, "temprature", json!(0), Value::Null),
        (CHAT, "chat_template_kwargs", json!({"documents": ["x"]}), json!({"enable_thinking": false})),
        (CHAT, "response_format", json!({"type": "regex"}), json!({"type": "text"})),
        (COMPLETIONS, "suffix", json!("}"), json!("")),
        (RESPONSES, "previous_response_id", json!("resp_1"), Value::Null),
        (RESPONSES, "tools", json!([{"type": "code_interpreter"}]), json!([])),
        (MESSAGES, "mcp_servers", json!([{"type": "url"}]), json!([])),
        (
            MESSAGES,
            "context_management",
            json!({"edits": [{"type": "clear_tool_uses"}]}),
            json!({"edits": [{"keep": "all"}]}),
        ),
    ] {
        let refusal = served.post(path, &with(bodies(path), json!({key: refused}))).refusal(400);
        assert_has(&refusal, &[&format!("field-unsupported: {key}")]);
        served.post(path, &with(bodies(path), json!({key: neutral}))).json(200);
    }
    let ignored = served.post(CHAT, &with(bodies(CHAT), json!({"odd": 1}))).json(200);
    assert_eq!(
        (&ignored["warnings"][0]["code"], &ignored["warnings"][0]["subject"]),
        (&json!("setting-ignored"), &json!("odd"))
    );
    served.logs("warning setting-ignored · odd");
}

#[test]
fn a_bad_value_is_named_by_its_place() {
    let served = Served::new();
    let unenforced = json!({"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": true}}});
    for (more, words) in [
        (json!({"temperature": -1}), "temperature: It cannot be read: temperature must be from 0 to 100"),
        (json!({"top_k": 1.5}), "top_k: It cannot be read: it is not a whole number"),
        (json!({"top_logprobs": 21}), "top_logprobs: It cannot be read: it is over 20"),
        (json!({"messages": []}), "messages: The request lacks it."),
        (json!({"messages": [user("Q"), {"role": "narrator"}]}), "messages[1].role"),
        (json!({"messages": [{"role": "tool", "tool_call_id": "1", "content": "2"}]}), "no call before it"),
        (json!({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}), "messages[0].content[0]"),
        (json!({"messages": [{"role": "user", "contents": "Q"}]}), "messages[0].content: The request lacks it."),
        (json!({"messages": [user("Q"), {"role": "assistant", "prefix": true}]}), "messages[1].prefix"),
        (json!({"response_format": {"regex": "[0-9]+"}}), "response_format.regex"),
        (json!({"web_search_options": {}}), "web_search_options"),
        (json!({"response_format": unenforced}), "uniqueItems"),
    ] {
        for stream in [false, true] {
            let body = with(with(asking("greeter", "Q"), more.clone()), json!({"stream": stream}));
            assert_has(&served.post(CHAT, &body).refusal(400), &[words]);
        }
    }
    for prompt in [json!([1, 4_000_000_000_u32]), json!([]), json!(""), json!(["a", "b"])] {
        served.post(COMPLETIONS, &json!({"model": "greeter", "prompt": prompt})).refusal(400);
    }
    assert_has(&served.send("POST /api/chat", &[], b"{}").refusal(404), &[CHAT]);
    served.send("GET /v1/messages", &[], b"").refusal(405);
}

#[test]
fn a_prompt_that_is_too_long_is_refused_and_one_that_fits_is_read_whole() {
    let served = Served::start(with_models(), &["--context", "100"]);
    let turns =
        |length| json!({"messages": [user(&"a".repeat(length)), {"role": "assistant", "content": "b"}, user("c")]});
    let (long, fitting) = (with(asking("greeter", ""), turns(80)), with(asking("greeter", ""), turns(50)));
    let anthropic = served.post(MESSAGES, &with(long.clone(), json!({"stream": true})));
    assert_has(&anthropic.refusal(400), &["context-exceeded: The prompt is too long.", "holds 100"]);
    assert_eq!(
        (&anthropic.json(400)["type"], &anthropic.json(400)["error"]["type"]),
        (&json!("error"), &json!("invalid_request_error"))
    );
    assert_has(&served.post(CHAT, &long).refusal(400), &["context-exceeded", "maximum context length"]);
    assert_has(
        &served.post(COMPLETIONS, &json!({"model": "greeter", "prompt": "a".repeat(100)})).refusal(400),
        &["context-exceeded"],
    );
    assert_has(
        &served.post("/v1/messages/count_tokens", &asking("greeter", &"a".repeat(5 << 20))).refusal(400),
        &["not counted"],
    );
    let reply = served.post(CHAT, &fitting).json(200);
    let counted = served.post("/v1/messages/count_tokens", &fitting).json(200);
    assert!(counted["input_tokens"].as_u64() > Some(88), "the chat would have dropped a turn: {counted}");
    assert_eq!((&reply["usage"]["prompt_tokens"], &reply["warnings"]), (&counted["input_tokens"], &Value::Null));
}
