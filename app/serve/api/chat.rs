//! OpenAI's Chat Completions.

use sconce_protocol::{Role, TokenChoice, ToolCall};
use sconce_session::Settings;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::openai::{self, Envelope};
use super::{Block, Fields, Output, Parsed, Reply, Sse, settings};
use crate::call_form;
use crate::serve::refusal::Refusal;

pub fn parse(fields: &mut Fields) -> Parsed {
    let mut asked = openai::common_fields(fields)?;
    let older_limit = settings::max_tokens(fields, "max_tokens")?;
    asked.settings.max_tokens = settings::max_tokens(fields, "max_completion_tokens")?.or(older_limit);
    read_reasoning(fields, &mut asked.settings)?;
    asked.schema = openai::answer_format(fields.object("response_format")?)?;
    let count = openai::top_logprobs(fields, "top_logprobs")?;
    let wants_logprobs = fields.take("logprobs")?.unwrap_or(count.is_some_and(|count| count > 0));
    asked.top_logprobs = wants_logprobs.then(|| count.unwrap_or(0));

    for mut tool in fields.list("tools")? {
        tool.only("type", &[json!("function")], "sconce takes only functions as tools here.")?;
        asked.tools.push(openai::function(&mut tool.object("function")?, "parameters")?);
    }
    openai::tool_choice(fields, &mut asked)?;
    for key in ["functions", "function_call"] {
        fields.only(key, &[], "sconce takes its successors, tools and tool_choice.")?;
    }
    // An empty object turns the search on.
    if fields.take_value("web_search_options").is_some() {
        return Err(fields.unsupported("web_search_options", "sconce runs no tool itself."));
    }
    fields.only("modalities", &[json!(["text"])], "sconce writes only text.")?;
    fields.only("verbosity", &[json!("medium")], "Local models have no such setting.")?;
    // A prediction changes only the speed.
    fields.skip(&["prediction"]);
    asked.continue_last = fields.take("continue_final_message")?.unwrap_or(false);
    fields.only(
        "add_generation_prompt",
        &[json!(!asked.continue_last)],
        "It must be the opposite of continue_final_message.",
    )?;

    let mut conversation = Conversation::default();
    for message in fields.list("messages")? {
        read_message(message, &mut conversation)?;
    }
    conversation.finish(fields, "messages", &mut asked)?;
    let envelope = Envelope::new(fields, "chatcmpl", ["chat.completion", "chat.completion.chunk"])?;
    let output = ChatOutput { envelope, top_logprobs: asked.top_logprobs, calls: 0 };
    Ok((asked, Box::new(output)))
}

/// Reads OpenAI's effort, vLLM's and llama-server's switch for the template, and OpenRouter's object.
fn read_reasoning(fields: &mut Fields, settings: &mut Settings) -> Result<(), Refusal> {
    settings::effort(fields, "reasoning_effort", settings)?;
    let mut template = fields.object("chat_template_kwargs")?;
    settings::effort(&mut template, "reasoning_effort", settings)?;
    settings.think = template.take("enable_thinking")?.or(template.take("thinking")?).or(settings.think);
    template.finish()?;
    let mut reasoning = fields.object("reasoning")?;
    settings::effort(&mut reasoning, "effort", settings)?;
    settings.think = reasoning.take("enabled")?.or(settings.think);
    settings.think_budget = reasoning.take("max_tokens")?.or(settings.think_budget);
    reasoning.finish()
}

fn read_message(mut message: Fields, conversation: &mut Conversation) -> Result<(), Refusal> {
    for key in ["audio", "function_call", "images"] {
        message.only(key, &[], "sconce reads only content, reasoning_content, tool_calls and tool_call_id.")?;
    }
    message.only("prefix", &[json!(false)], "sconce continues a message if continue_final_message is set.")?;
    let role = openai::role(&mut message)?;
    if role != Role::Assistant && message.peek("content").is_null() {
        return Err(message.missing("content"));
    }
    conversation.begin(role);
    match role {
        Role::System => {}
        // Templates have no place for the name that tells several speakers apart.
        Role::User => {
            if let Some(name) = message.take::<String>("name")?.filter(|name| !name.is_empty() && name != "user") {
                conversation.text(&format!("{name}:"));
            }
        }
        Role::Tool => conversation.last().tool_call_id = call_form::text_of(message.peek("tool_call_id")),
        Role::Assistant => {
            let reasoning = message.peek("reasoning_content").as_str().or(message.peek("reasoning").as_str());
            conversation.reasoning(reasoning.unwrap_or_default());
            conversation.text(message.peek("refusal").as_str().unwrap_or_default());
            for mut call in message.list("tool_calls")? {
                conversation.call(call_form::read_call(&call.rest()).map_err(|problem| call.invalid("", problem))?);
            }
        }
    }
    conversation.openai_content(&mut message, "content")
}

struct ChatOutput {
    envelope: Envelope,
    top_logprobs: Option<usize>,
    /// How many calls have been streamed. Clients merge the pieces of calls by their index.
    calls: usize,
}

impl ChatOutput {
    fn logprobs(&self, tokens: &[TokenChoice]) -> Value {
        self.top_logprobs.map(|count| json!({"content": openai::logprobs(tokens, count), "refusal": null})).into()
    }

    fn send(&self, reply: &Reply, delta: Value, logprobs: Value, stream: &mut Sse) {
        let choice = json!({"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": null});
        stream.data(self.envelope.chunk(reply, choice));
    }
}

impl Output for ChatOutput {
    fn whole(&self, reply: &Reply) -> Value {
        let (answer, tokens) = reply.answer();
        let (mut reasoning, mut calls) = (String::new(), Vec::<&ToolCall>::new());
        for block in &reply.blocks {
            match block {
                Block::Reasoning(text) => reasoning += text,
                Block::Call(call) => calls.push(call),
                Block::Text(..) => {}
            }
        }
        let content = (calls.is_empty() || !answer.is_empty()).then_some(answer);
        let mut message = json!({"role": "assistant", "content": content});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(call_form::write_call).collect();
        }
        let logprobs = self.logprobs(&tokens);
        let choice =
            json!({"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason});
        self.envelope.whole(reply, choice)
    }

    fn begin(&mut self, reply: &Reply, stream: &mut Sse) {
        self.send(reply, json!({"role": "assistant", "content": ""}), Value::Null, stream);
    }

    fn delta(&mut self, reply: &Reply, piece: &Block, stream: &mut Sse) {
        match piece {
            Block::Reasoning(text) => self.send(reply, json!({"reasoning_content": text}), Value::Null, stream),
            Block::Text(text, tokens) => self.send(reply, json!({"content": text}), self.logprobs(tokens), stream),
            Block::Call(call) => {
                let mut call = call_form::write_call(call);
                call["index"] = self.calls.into();
                self.calls += 1;
                self.send(reply, json!({"tool_calls": [call]}), Value::Null, stream);
            }
        }
    }

    fn end(&mut self, reply: &Reply, stream: &mut Sse) {
        let choice = json!({"index": 0, "delta": {}, "logprobs": null, "finish_reason": reply.finish_reason});
        self.envelope.end(reply, choice, stream);
    }
}
