//! A reply as a response object, and as the events that build one.

use sconce_protocol::{FinishReason, ToolCall};
use serde_json::{Map, Value, json};

use super::tools::{INPUT, Kinds};
use crate::serve::api::{Block, Output, Reply, Sse, openai};
use crate::serve::refusal::Refusal;

pub struct ResponseOutput {
    /// The fields that the response repeats from the request.
    repeated: Map<String, Value>,
    kinds: Kinds,
    top_logprobs: usize,
    events_sent: usize,
}

impl ResponseOutput {
    pub fn new(repeated: Map<String, Value>, kinds: Kinds, top_logprobs: usize) -> Self {
        Self { repeated, kinds, top_logprobs, events_sent: 0 }
    }

    fn response(&self, reply: &Reply, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", reply.id), "object": "response", "created_at": reply.created, "status": status,
            "model": reply.model, "output": [], "error": null, "incomplete_details": null, "store": false,
        });
        self.repeated.iter().for_each(|(key, value)| response[key] = value.clone());
        response
    }

    /// The key of the text that a call carries, the start of the names of its events, and that text.
    fn call_text(&self, call: &ToolCall) -> (&'static str, &'static str, String) {
        match self.kinds.get(&call.name).is_some_and(|kind| kind.is_custom) {
            true => ("input", "custom_tool_call_input", call.arguments[INPUT].as_str().unwrap_or_default().to_owned()),
            false => ("arguments", "function_call_arguments", call.arguments.to_string()),
        }
    }

    /// The one part of a block of text.
    fn part(&self, block: &Block) -> Option<Value> {
        match block {
            Block::Reasoning(text) => Some(json!({"type": "reasoning_text", "text": text})),
            Block::Text(text, tokens) => {
                let logprobs = openai::logprobs(tokens, self.top_logprobs);
                Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}))
            }
            Block::Call(_) => None,
        }
    }

    /// A block as an item of the output. One that is not done has no content yet.
    fn item(&self, reply: &Reply, index: usize, is_done: bool) -> Value {
        let block = &reply.blocks[index];
        let content: Value = self.part(block).into_iter().filter(|_| is_done).collect();
        let mut item = match block {
            Block::Reasoning(_) => json!({"type": "reasoning", "summary": [], "content": content}),
            Block::Text(..) => json!({"type": "message", "role": "assistant", "content": content}),
            Block::Call(call) => {
                let (kind, (key, _, text)) = (self.kinds.get(&call.name), self.call_text(call));
                let mut item = json!({
                    "type": if key == "input" { "custom_tool_call" } else { "function_call" },
                    "call_id": call.id,
                    "name": kind.map_or(&call.name, |kind| &kind.name),
                    key: if is_done { text } else { String::new() },
                });
                if let Some(namespace) = kind.and_then(|kind| kind.namespace.as_deref()) {
                    item["namespace"] = namespace.into();
                }
                item
            }
        };
        let is_cut = reply.finish_reason == FinishReason::Length && index + 1 == reply.blocks.len();
        item["id"] = item_id(reply, index).into();
        item["status"] = json!(match (is_done, is_cut && !matches!(block, Block::Call(_))) {
            (false, _) => "in_progress",
            (true, true) => "incomplete",
            (true, false) => "completed",
        });
        item
    }

    fn send(&mut self, kind: &str, mut event: Value, stream: &mut Sse) {
        event["type"] = format!("response.{kind}").into();
        event["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        stream.named(event);
    }

    /// Sends an event about the content of the last block.
    fn send_content(&mut self, reply: &Reply, kind: &str, mut event: Value, stream: &mut Sse) {
        let (index, block) = reply.last();
        (event["item_id"], event["output_index"]) = (item_id(reply, index).into(), index.into());
        if !matches!(block, Block::Call(_)) {
            event["content_index"] = 0.into();
        }
        self.send(kind, event, stream);
    }
}

fn item_id(reply: &Reply, index: usize) -> String {
    let prefix = match reply.blocks[index] {
        Block::Reasoning(_) => "rs",
        Block::Text(..) => "msg",
        Block::Call(_) => "fc",
    };
    format!("{prefix}_{}{index:04}", reply.id)
}

fn status(reply: &Reply) -> &'static str {
    if reply.finish_reason == FinishReason::Length { "incomplete" } else { "completed" }
}

impl Output for ResponseOutput {
    fn whole(&self, reply: &Reply) -> Value {
        let (mut response, usage) = (self.response(reply, status(reply)), &reply.usage);
        response["output"] = (0..reply.blocks.len()).map(|index| self.item(reply, index, true)).collect();
        if reply.finish_reason == FinishReason::Length {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        reply.with_warnings(response)
    }

    fn begin(&mut self, reply: &Reply, stream: &mut Sse) {
        self.send("created", json!({"response": self.response(reply, "in_progress")}), stream);
        self.keep_alive(reply, stream);
    }

    fn open(&mut self, reply: &Reply, stream: &mut Sse) {
        let (index, block) = reply.last();
        self.send("output_item.added", json!({"output_index": index, "item": self.item(reply, index, false)}), stream);
        if let Some(part) = self.part(block) {
            self.send_content(reply, "content_part.added", json!({"part": part}), stream);
        }
    }

    fn delta(&mut self, reply: &Reply, piece: &Block, stream: &mut Sse) {
        let (kind, event) = match piece {
            Block::Reasoning(text) => ("reasoning_text", json!({"delta": text})),
            Block::Text(text, tokens) => {
                ("output_text", json!({"delta": text, "logprobs": openai::logprobs(tokens, self.top_logprobs)}))
            }
            Block::Call(call) => {
                let (_, kind, text) = self.call_text(call);
                (kind, json!({"delta": text}))
            }
        };
        self.send_content(reply, &format!("{kind}.delta"), event, stream);
    }

    fn close(&mut self, reply: &Reply, stream: &mut Sse) {
        let (index, block) = reply.last();
        let item = self.item(reply, index, true);
        let (kind, event) = match block {
            Block::Reasoning(text) => ("reasoning_text", json!({"text": text})),
            Block::Text(text, _) => ("output_text", json!({"text": text, "logprobs": item["content"][0]["logprobs"]})),
            Block::Call(call) => {
                let (key, kind, text) = self.call_text(call);
                (kind, json!({key: text}))
            }
        };
        self.send_content(reply, &format!("{kind}.done"), event, stream);
        if let Some(part) = self.part(block) {
            self.send_content(reply, "content_part.done", json!({"part": part}), stream);
        }
        self.send("output_item.done", json!({"output_index": index, "item": item}), stream);
    }

    fn end(&mut self, reply: &Reply, stream: &mut Sse) {
        self.send(status(reply), json!({"response": self.whole(reply)}), stream);
    }

    fn fail(&mut self, reply: &Reply, refusal: &Refusal, stream: &mut Sse) {
        let mut response = self.response(reply, "failed");
        response["error"] = refusal.for_openai();
        // OpenAI's libraries raise an event's own `error`, and would pass over the one inside the response.
        self.send("failed", json!({"response": response, "error": refusal.for_openai()}), stream);
    }

    /// Codex does not count a comment as a sign of life.
    fn keep_alive(&mut self, reply: &Reply, stream: &mut Sse) {
        self.send("in_progress", json!({"response": self.response(reply, "in_progress")}), stream);
    }
}
