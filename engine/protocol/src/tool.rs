//! The tools that a model is offered, and its calls of them.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A function that a model may ask its caller to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tool {
    /// The name by which the model calls the tool.
    pub name: String,
    /// What the tool does, in words for the model.
    pub description: String,
    /// The JSON Schema of the arguments, which are an object.
    pub parameters: Value,
}

impl Tool {
    /// Creates a tool.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: description.into(), parameters }
    }
}

/// A complete call of a tool. The engine never runs it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What the result's [`Message::tool_call_id`](crate::Message::tool_call_id) must be.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments: a JSON object, with its keys in the order in which the model wrote them.
    pub arguments: Value,
}

impl ToolCall {
    /// Creates a call.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> Self {
        Self { id: id.into(), name: name.into(), arguments }
    }
}

/// What a model began as a call, and what must not be run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BrokenCall {
    /// What the model wrote.
    pub text: String,
    /// Why it is no call, as a sentence.
    pub reason: String,
}

impl BrokenCall {
    /// Creates a broken call.
    pub fn new(text: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { text: text.into(), reason: reason.into() }
    }
}

/// A step in the writing of a call. Each call is some `Text`, and then one `Complete` or one `Broken`.
#[derive(Clone, Debug, PartialEq)]
pub enum CallEvent {
    /// The next piece of the call as the model writes it. It is only for showing progress.
    Text(String),
    /// The call is complete, and names a tool that was offered.
    Complete(ToolCall),
    /// The call was cut short or is malformed. A diagnostic says so too.
    Broken(BrokenCall),
}

/// Whether a reply must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The prompt lists the tools, so that the KV cache stays valid, but the reply calls none.
    None,
    /// The reply calls some tool.
    Required,
    /// The reply calls the tool of this name.
    Named(String),
}
