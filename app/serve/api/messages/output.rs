//! A reply as one of Anthropic's messages, and as the events that build one.

use sconce_protocol::{FinishReason, Limit};
use serde_json::{Value, json};

use crate::serve::api::{Block, Output, Reply, Sse};
use crate::serve::refusal::Refusal;

pub struct MessageOutput {
    pub only_count: bool,
}

fn content(block: &Block) -> Value {
    match block {
        // Clients keep a thinking block only if it has a signature, which nothing here checks.
        Block::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": "sconce"}),
        Block::Text(text, _) => json!({"type": "text", "text": text}),
        Block::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}),
    }
}

/// Unlike OpenAI's, these `input_tokens` leave out the cached ones.
fn usage(Reply { usage, .. }: &Reply) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    })
}

fn stop_reason(reply: &Reply) -> &'static str {
    match reply.finish_reason {
        FinishReason::ToolCalls => "tool_use",
        FinishReason::Length if reply.usage.cut_by == Some(Limit::Context) => "model_context_window_exceeded",
        FinishReason::Length => "max_tokens",
        _ if reply.usage.stop_string.is_some() => "stop_sequence",
        _ => "end_turn",
    }
}

fn message(reply: &Reply, stop_reason: Option<&str>) -> Value {
    json!({
        "id": format!("msg_{}", reply.id), "type": "message", "role": "assistant", "model": reply.model,
        "content": reply.blocks.iter().map(content).collect::<Value>(),
        "stop_reason": stop_reason, "stop_sequence": reply.usage.stop_string, "usage": usage(reply),
    })
}

fn send_delta(reply: &Reply, delta: Value, stream: &mut Sse) {
    stream.named(json!({"type": "content_block_delta", "index": reply.last().0, "delta": delta}));
}

impl Output for MessageOutput {
    fn whole(&self, reply: &Reply) -> Value {
        reply.with_warnings(match self.only_count {
            true => json!({"input_tokens": reply.usage.prompt_tokens}),
            false => message(reply, Some(stop_reason(reply))),
        })
    }

    fn begin(&mut self, reply: &Reply, stream: &mut Sse) {
        stream.named(json!({"type": "message_start", "message": message(reply, None)}));
    }

    fn open(&mut self, reply: &Reply, stream: &mut Sse) {
        let (index, block) = reply.last();
        let mut start = content(block);
        if let Block::Call(_) = block {
            start["input"] = json!({});
        }
        stream.named(json!({"type": "content_block_start", "index": index, "content_block": start}));
    }

    fn delta(&mut self, reply: &Reply, piece: &Block, stream: &mut Sse) {
        let delta = match piece {
            Block::Reasoning(text) => json!({"type": "thinking_delta", "thinking": text}),
            Block::Text(text, _) => json!({"type": "text_delta", "text": text}),
            Block::Call(call) => json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()}),
        };
        send_delta(reply, delta, stream);
    }

    fn close(&mut self, reply: &Reply, stream: &mut Sse) {
        let (index, block) = reply.last();
        if let Block::Reasoning(_) = block {
            send_delta(reply, json!({"type": "signature_delta", "signature": content(block)["signature"]}), stream);
        }
        stream.named(json!({"type": "content_block_stop", "index": index}));
    }

    fn end(&mut self, reply: &Reply, stream: &mut Sse) {
        let delta = json!({"stop_reason": stop_reason(reply), "stop_sequence": reply.usage.stop_string});
        stream.named(reply.with_warnings(json!({"type": "message_delta", "delta": delta, "usage": usage(reply)})));
        stream.named(json!({"type": "message_stop"}));
    }

    fn fail(&mut self, _reply: &Reply, refusal: &Refusal, stream: &mut Sse) {
        stream.named(refusal.for_anthropic());
    }

    fn keep_alive(&mut self, _reply: &Reply, stream: &mut Sse) {
        stream.named(json!({"type": "ping"}));
    }
}
