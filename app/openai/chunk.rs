//! One event of a streamed chat completion, in the spellings of the servers that send it.

use sconce_protocol::{FinishReason, Usage};
use serde_json::Value;

use super::calls::CallPiece;

#[derive(Debug, PartialEq)]
pub struct Chunk {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<CallPiece>,
    /// The next pieces of OpenRouter's `reasoning_details`.
    pub reasoning_details: Vec<Value>,
    /// The diagnostics of `sconce serve`.
    pub warnings: Vec<Value>,
    pub finish_reason: Result<Option<FinishReason>, String>,
    usage_json: Value,
}

/// Reads the events of one completion.
#[derive(Default)]
pub struct ChunkParser {
    /// Whether reasoning, content and calls have each come in a `delta`. Some servers repeat them under `message` or
    /// `text`.
    streamed_reasoning: bool,
    streamed_content: bool,
    streamed_calls: bool,
}

impl ChunkParser {
    /// Parses the data of one event. The error says why the reply cannot go on.
    pub fn parse(&mut self, data: &str) -> Result<Chunk, String> {
        let mut event: Value = serde_json::from_str(data).map_err(|_| "an event is not JSON")?;
        let usage_json = event.get_mut("usage").map(Value::take).unwrap_or_default();
        let choice = event.get("choices").map_or(&event, |choices| &choices[0]);
        if let Some(failure) = [&event, choice].into_iter().find(|it| is_failure(it)) {
            return Err(message_of(failure));
        }
        if event.get("choices").is_none() && (event["message"].is_string() || is_given(&event["detail"])) {
            return Err(message_of(&event));
        }
        let finish_reason = match choice["finish_reason"].as_str() {
            None | Some("") => Ok(None),
            Some("length" | "model_length" | "max_tokens") => Ok(Some(FinishReason::Length)),
            Some("stop" | "eos" | "eos_token" | "end_turn" | "stop_sequence") => Ok(Some(FinishReason::Stop)),
            Some("tool_calls" | "tool_use") => Ok(Some(FinishReason::ToolCalls)),
            Some(other) => Err(format!("the server ended it with `{other}`")),
        };
        let (delta, mut whole) = (MessageText::of(&choice["delta"])?, MessageText::of(&choice["message"])?);
        if whole.content.is_empty() {
            whole.add(&choice["text"], false)?;
        }
        self.streamed_reasoning |= !delta.reasoning.is_empty();
        self.streamed_content |= !delta.content.is_empty();
        let items = |place: &str, key: &str| choice[place][key].as_array().map_or(&[][..], Vec::as_slice);
        self.streamed_calls |= !items("delta", "tool_calls").is_empty();
        let calls = items(if self.streamed_calls { "delta" } else { "message" }, "tool_calls");
        Ok(Chunk {
            calls: calls.iter().map(CallPiece::of).collect(),
            reasoning_details: items("delta", "reasoning_details").to_vec(),
            reasoning: if self.streamed_reasoning { delta.reasoning } else { whole.reasoning },
            content: if self.streamed_content { delta.content } else { whole.content },
            warnings: event["warnings"].as_array().cloned().unwrap_or_default(),
            finish_reason,
            usage_json,
        })
    }
}

#[derive(Default)]
struct MessageText {
    reasoning: String,
    content: String,
}

impl MessageText {
    fn of(message: &Value) -> Result<Self, String> {
        // A server that is changing a field's name sends the same text under both names.
        let either = |keys: [&str; 2]| keys.map(|key| &message[key]).into_iter().find(|value| is_given(value));
        let mut text = Self::default();
        text.add(either(["reasoning_content", "reasoning"]).unwrap_or(&Value::Null), true)?;
        text.add(either(["content", "refusal"]).unwrap_or(&Value::Null), false)?;
        if message.is_string() {
            text.add(message, false)?;
        }
        Ok(text)
    }

    /// Adds the text of `value`, which is a string or a list of typed parts. Parts may hold further parts.
    fn add(&mut self, value: &Value, is_reasoning: bool) -> Result<(), String> {
        match value {
            Value::Null => {}
            Value::String(text) if is_reasoning => self.reasoning += text,
            Value::String(text) => self.content += text,
            Value::Array(parts) => parts.iter().try_for_each(|part| self.add(part, is_reasoning))?,
            part => {
                let is_reasoning = match part["type"].as_str() {
                    Some("text" | "output_text" | "refusal") => is_reasoning,
                    Some("thinking" | "reasoning" | "reasoning_text" | "summary_text" | "redacted_thinking") => true,
                    Some(other) => return Err(format!("it has a part of the type `{other}`, which is not text")),
                    None => return Err("its content is not text".to_owned()),
                };
                let keys = ["text", "thinking", "reasoning", "summary", "refusal"];
                if let Some(inner) = keys.into_iter().map(|key| &part[key]).find(|inner| is_given(inner)) {
                    self.add(inner, is_reasoning)?;
                }
            }
        }
        Ok(())
    }
}

impl Chunk {
    /// Replaces the estimates in `usage` by the server's own counts. Those leave out the `earlier_tokens` of a
    /// completion that was broken off.
    pub fn update_usage(&self, usage: &mut Usage, earlier_tokens: usize) {
        for (count_field, place, earlier) in [
            (&mut usage.prompt_tokens, "/prompt_tokens", 0),
            (&mut usage.cached_tokens, "/prompt_tokens_details/cached_tokens", 0),
            (&mut usage.completion_tokens, "/completion_tokens", earlier_tokens),
            (&mut usage.reasoning_tokens, "/completion_tokens_details/reasoning_tokens", earlier_tokens),
        ] {
            let given = self.usage_json.pointer(place).and_then(Value::as_u64).and_then(|it| u32::try_from(it).ok());
            *count_field = given.map_or(*count_field, |count| earlier + count as usize);
        }
    }
}

fn is_given(value: &Value) -> bool {
    !value.is_null() && value != ""
}

fn is_failure(value: &Value) -> bool {
    !value["error"].is_null() || value["object"] == "error" || value["type"] == "error"
}

/// The message of an error, wherever this server puts it.
fn message_of(body: &Value) -> String {
    // Google wraps the error in a list.
    let body = body.get(0).unwrap_or(body);
    let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"], &body["text"], body];
    places.into_iter().find_map(Value::as_str).map_or_else(|| body.to_string(), str::to_owned)
}

/// The server's own words in the body of an error, which need not be JSON, on one line.
pub fn error_message(body: &str) -> String {
    let said = serde_json::from_str(body).map_or_else(|_| body.to_owned(), |body| message_of(&body));
    said.split_whitespace().collect::<Vec<_>>().join(" ")
}
