//! What a template is given: the messages, and the variables that hold the tools.

use sconce_protocol::{Message, Role};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Default, Serialize, Deserialize)]
pub struct TemplateInput {
    pub messages: Vec<TemplateMessage>,
    pub variables: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct TemplateMessage {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    /// The message's other keys, such as `tool_calls`.
    pub fields: Map<String, Value>,
}

impl TemplateMessage {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: String::new(), fields: Map::new() }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(key.to_owned(), value.into());
        self
    }
}

/// Takes only the message's texts.
impl From<Message> for TemplateMessage {
    fn from(message: Message) -> Self {
        Self { reasoning: message.reasoning_content, ..Self::new(message.role, message.content) }
    }
}

impl From<Vec<Message>> for TemplateInput {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages: messages.into_iter().map(TemplateMessage::from).collect(), variables: Map::new() }
    }
}

impl TemplateInput {
    /// The bytes of the messages' texts.
    pub fn text_bytes(&self) -> usize {
        self.messages.iter().map(|it| it.content.len() + it.reasoning.len()).sum()
    }

    /// The bytes of the tools and the calls, as JSON.
    pub fn data_bytes(&self) -> usize {
        let maps = self.messages.iter().map(|message| &message.fields).chain([&self.variables]);
        maps.flat_map(Map::values).map(|value| value.to_string().len()).sum()
    }
}
