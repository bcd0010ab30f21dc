//! Puts tools, calls and results into the form that a template takes.
//!
//! The usual form is that of transformers' `apply_chat_template`. Each field of [`Conventions`] names one way in which
//! some published templates need another.

use std::collections::HashMap;

use sconce_protocol::{Message, Role, Tool, ToolCall};
use serde_json::{Value, json};

use crate::text::calls::{CallFormat, IdShape, is_short_id, short_id, spaced_json};
use crate::text::template::{TemplateInput, TemplateMessage};

/// Writes the part of a prompt that describes the tools.
pub type Declare = fn(&[Tool], &CallFormat) -> String;

/// Where a template finds the tools.
#[derive(Clone, Copy)]
pub enum Listing {
    Tools,
    /// In `xml_tools`, without OpenAI's wrapper, as in the first template of SmolLM3.
    XmlTools,
    /// As JSON text in `functions`, as in FireFunction's.
    Functions,
    /// As JSON text under a key of the system message, as in Phi-4-mini's.
    SystemKey(&'static str),
    /// Nowhere: the model's makers put them into the system prompt, as DeepSeek does.
    SystemPrompt(Declare),
    /// As text in `declared`, for a built-in format.
    Declared(Declare),
}

/// How a template gets a message's calls.
#[derive(Clone, Copy, PartialEq)]
pub enum CallsAs {
    Objects,
    /// As objects whose arguments are JSON text, as in OpenAI's API.
    ObjectsWithText,
    /// Written out after the message's text, for a template that drops `tool_calls`.
    Content,
    /// Written out in `calls`, for a built-in format.
    Text,
}

#[derive(Clone, Copy)]
pub struct Conventions {
    pub format: &'static CallFormat,
    pub listing: Listing,
    pub calls: CallsAs,
    /// Whether the template writes a message with the role `tool`. Otherwise results are the user's.
    pub has_tool_role: bool,
    /// Whether one message can have several calls. Otherwise each call is followed by its own result.
    pub takes_several: bool,
    /// Whether a message can have both text and calls. Otherwise its text joins its reasoning.
    pub takes_text: bool,
    /// Whether a reply must stand between a result and the user's next message.
    pub needs_reply: bool,
    /// Whether the template numbers the calls of each message itself, so that results must be numbered alike.
    pub numbers_calls: bool,
}

impl Conventions {
    pub fn usual(format: &'static CallFormat) -> Self {
        Self {
            format,
            listing: Listing::Tools,
            calls: CallsAs::Objects,
            has_tool_role: true,
            takes_several: true,
            takes_text: true,
            needs_reply: false,
            numbers_calls: false,
        }
    }

    /// `messages` must have passed [`super::check_calls`].
    pub fn input(&self, messages: Vec<Message>, tools: &[Tool]) -> TemplateInput {
        let mut input = TemplateInput::default();
        let mut messages = messages.into_iter().peekable();
        let mut earlier_calls = 0;
        while let Some(mut message) = messages.next() {
            if message.tool_calls.is_empty() {
                input.messages.push(message.into());
                continue;
            }
            let results = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool));
            let mut results: HashMap<_, _> = results.map(|result| (result.tool_call_id, result.content)).collect();
            let mut calls = std::mem::take(&mut message.tool_calls);
            // Many templates match results to calls by their order alone.
            let results: Vec<_> = calls.iter().map(|call| results.remove(&call.id).unwrap_or_default()).collect();
            let first_number = if self.numbers_calls { 0 } else { earlier_calls };
            for (number, call) in (first_number..).zip(&mut calls) {
                self.fit_id(call, number);
            }
            earlier_calls += calls.len();

            let together = if self.takes_several { calls.len() } else { 1 };
            for (calls, results) in calls.chunks(together).zip(results.chunks(together)) {
                let texts = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
                input.messages.push(self.message_with_calls(texts, calls));
                self.push_results(calls, results, &mut input.messages);
            }
            if self.needs_reply && messages.peek().is_some_and(|next| next.role == Role::User) {
                // Ministral 3's template refuses one that is empty.
                input.messages.push(TemplateMessage::new(Role::Assistant, " "));
            }
        }
        if !tools.is_empty() {
            self.list(tools, &mut input);
        }
        input
    }

    /// Gives a call an id of the kind that the model is trained on. It may come from another model.
    fn fit_id(&self, call: &mut ToolCall, number: usize) {
        match self.format.id_shape() {
            Some(IdShape::Nine) if !is_short_id(&call.id) => {
                call.id = short_id(&mut fastrand::Rng::with_seed(crc32fast::hash(call.id.as_bytes()).into()));
            }
            Some(IdShape::Number) => call.id = format!("functions.{}:{number}", call.name),
            _ => {}
        }
    }

    fn message_with_calls(&self, mut message: Message, calls: &[ToolCall]) -> TemplateMessage {
        if !self.takes_text && !message.content.is_empty() {
            let between = if message.reasoning_content.is_empty() { "" } else { "\n\n" };
            message.reasoning_content.extend([between, &std::mem::take(&mut message.content)]);
        }
        match self.calls {
            CallsAs::Objects | CallsAs::ObjectsWithText => {
                let object = |call: &ToolCall| {
                    let arguments = if self.calls == CallsAs::Objects {
                        call.arguments.clone()
                    } else {
                        spaced_json(&call.arguments).into()
                    };
                    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
                };
                TemplateMessage::from(message).with("tool_calls", calls.iter().map(object).collect::<Value>())
            }
            CallsAs::Content => {
                if !message.content.is_empty() && self.format.separator == Some("\n") {
                    message.content.push('\n');
                }
                message.content.push_str(&self.format.write(calls));
                message.into()
            }
            CallsAs::Text => TemplateMessage::from(message).with("calls", self.format.write(calls)),
        }
    }

    fn push_results(&self, calls: &[ToolCall], results: &[String], messages: &mut Vec<TemplateMessage>) {
        if self.has_tool_role {
            messages.extend(calls.iter().zip(results).map(|(call, result)| {
                TemplateMessage::new(Role::Tool, result).with("tool_call_id", &*call.id).with("name", &*call.name)
            }));
        } else {
            let tagged: Vec<_> = results.iter().map(|it| format!("<tool_response>\n{it}\n</tool_response>")).collect();
            messages.push(TemplateMessage::new(Role::User, tagged.join("\n")));
        }
    }

    fn list(&self, tools: &[Tool], input: &mut TemplateInput) {
        let bare = || tools.iter().map(function).collect::<Value>();
        let (variable, value) = match self.listing {
            Listing::Tools => ("tools", tools.iter().map(wrapped).collect()),
            Listing::XmlTools => ("xml_tools", bare()),
            Listing::Functions => ("functions", format!("{:#}", bare()).into()),
            Listing::Declared(declare) => ("declared", declare(tools, self.format).into()),
            Listing::SystemKey(key) => {
                system_message(input).fields.insert(key.to_owned(), spaced_json(&bare()).into());
                return;
            }
            Listing::SystemPrompt(declare) => {
                let content = &mut system_message(input).content;
                let between = if content.is_empty() { "" } else { "\n\n" };
                return content.extend([between, &declare(tools, self.format)]);
            }
        };
        input.variables.insert(variable.to_owned(), value);
    }
}

/// The system message at the start, which is added if there is none.
fn system_message(input: &mut TemplateInput) -> &mut TemplateMessage {
    if input.messages.first().is_none_or(|first| first.role != Role::System) {
        input.messages.insert(0, TemplateMessage::new(Role::System, ""));
    }
    &mut input.messages[0]
}

pub fn function(tool: &Tool) -> Value {
    json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
}

/// A tool in OpenAI's form.
pub fn wrapped(tool: &Tool) -> Value {
    json!({"type": "function", "function": function(tool)})
}
