//! OpenAI's form of tools, calls and results. `ask --messages` and the server read it, and exports and requests to servers write it.

mod pairing;

use std::hash::{BuildHasher, RandomState};

use sconce_protocol::{Message, Role, Tool, ToolCall};
use serde_json::{Value, json};

pub use self::pairing::pair_results;

pub fn write_tool(tool: &Tool) -> Value {
    let Tool { name, description, parameters, .. } = tool;
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

pub fn write_call(ToolCall { id, name, arguments, .. }: &ToolCall) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}})
}

/// Adds to a message's `entry` its calls, or the id of the call that it answers.
pub fn write_calls(message: &Message, entry: &mut Value) {
    if !message.tool_calls.is_empty() {
        entry["tool_calls"] = message.tool_calls.iter().map(write_call).collect();
    }
    if message.role == Role::Tool {
        entry["tool_call_id"] = json!(message.tool_call_id);
    }
}

/// Reads one item of `tool_calls`. The call's id is empty if it has none. The error is a clause.
pub fn read_call(call: &Value) -> Result<ToolCall, String> {
    if let Some(other) = call["type"].as_str().filter(|kind| *kind != "function") {
        return Err(format!("its type is \"{other:.40}\", and only \"function\" is read"));
    }
    let function = &call["function"];
    let name = function["name"].as_str().filter(|name| !name.is_empty());
    let name = name.ok_or("it has no \"name\" under \"function\"")?;
    // Ollama and transformers give the object itself.
    let arguments = read_arguments(&text_of(&function["arguments"]))?;
    Ok(ToolCall::new(text_of(&call["id"]), name, arguments))
}

/// Reads the text of a call's arguments. No text stands for no arguments. The error is a clause.
pub fn read_arguments(text: &str) -> Result<Value, String> {
    if text.trim().is_empty() {
        return Ok(json!({}));
    }
    match text.parse::<Value>() {
        Ok(arguments) if arguments.is_object() => sconce_engine::exact_json(text),
        Ok(_) => Err("its arguments are not a JSON object".to_owned()),
        Err(error) => Err(format!("its arguments are not JSON ({error})")),
    }
}

/// A string's own text, nothing for null, and the JSON of any other value.
pub fn text_of(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// An id for a call that came without one of its own. Mistral takes only ids of nine letters or digits.
pub fn new_id() -> String {
    format!("{:09x}", RandomState::new().hash_one(()) >> 28)
}
