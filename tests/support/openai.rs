//! An OpenAI-compatible server with scripted replies.

use std::collections::VecDeque;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::{MockServer, Response, Step};

pub const MODEL: &str = "scripted";

/// Starts a server that gives these replies in turn, and the last one again after that.
pub fn serve(replies: impl IntoIterator<Item = Response>) -> MockServer {
    serve_as("vllm", replies)
}

/// Starts a server like [`serve`]. `owner` is how a server gives its kind away in its list of models.
pub fn serve_as(owner: &str, replies: impl IntoIterator<Item = Response>) -> MockServer {
    let models = json!({"object": "list", "data": [{"id": MODEL, "owned_by": owner, "max_model_len": 4096}]});
    let replies = Mutex::new(VecDeque::from_iter(replies));
    MockServer::start(move |request| match request.path.as_str() {
        "/v1/models" => Response::new(200, models.to_string()),
        "/v1/chat/completions" => {
            let mut replies = replies.lock().unwrap();
            if replies.len() > 1 { replies.pop_front().unwrap() } else { replies[0].clone() }
        }
        _ => Response::new(404, ""),
    })
}

/// The server's entry for `models.toml`.
pub fn entry(name: &str, server: &MockServer) -> String {
    format!("[models.{name}]\nurl = \"{}/v1\"\n", server.url())
}

/// A whole reply of one piece.
pub fn says(answer: &str) -> Response {
    stream([text(answer), end("stop")])
}

/// A whole reply that calls these tools, each in the three pieces that vLLM might send. The ids are `call_1` and so on.
pub fn calls(calls: &[(&str, Value)]) -> Response {
    let pieces = |(index, (name, arguments)): (usize, &(&str, Value))| {
        let arguments = arguments.to_string();
        let (start, rest) = arguments.split_at(arguments.floor_char_boundary(arguments.len() / 2));
        let more = |text| delta(json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]}));
        [call(index, &format!("call_{}", index + 1), name, ""), more(start), more(rest)]
    };
    stream(calls.iter().enumerate().flat_map(pieces).chain([end("tool_calls")]))
}

/// The first piece of a call, which may hold all of its `arguments`.
pub fn call(index: usize, id: &str, name: &str, arguments: &str) -> Step {
    let function = json!({"name": name, "arguments": arguments});
    delta(json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}))
}

pub fn stream(steps: impl IntoIterator<Item = Step>) -> Response {
    Response::stream(200, steps.into_iter().collect()).with("content-type", "text/event-stream")
}

pub fn text(piece: &str) -> Step {
    delta(json!({"content": piece}))
}

pub fn reasoning(piece: &str) -> Step {
    delta(json!({"reasoning_content": piece}))
}

pub fn delta(delta: Value) -> Step {
    Step::send(event(&json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]})))
}

/// The end of a stream: the finish reason, a usage of 11 prompt and 7 completion tokens, and the end mark.
pub fn end(finish_reason: &str) -> Step {
    let last = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]});
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}});
    Step::send(event(&last) + &event(&usage) + "data: [DONE]\n\n")
}

pub fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}
