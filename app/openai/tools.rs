//! Tools and schemas for a model on a server: whether it takes tools, and what its requests say of both.

use std::borrow::Cow;

use sconce_protocol::{Code, Diagnostic, Message, ReplyOptions, Role, Tool, ToolChoice};
use serde_json::{Value, json};

use super::body::Dialect;
use crate::call_form;

/// The tools of which the reply may call one.
pub fn callable(options: &ReplyOptions) -> &[Tool] {
    if options.tool_choice == ToolChoice::None { &[] } else { &options.tools }
}

/// Adds the tools and the schema to a request's body, and returns the names of the options that it cannot carry.
pub fn add_to_body(body: &mut Value, dialect: Dialect, options: &ReplyOptions) -> Vec<&'static str> {
    // Another server would begin the JSON anew after a continued answer.
    if let Some(schema) = options.schema.as_ref().filter(|_| !options.continue_last || dialect == Dialect::Sconce) {
        // With `strict`, OpenAI refuses most schemas, such as any with an optional property.
        body["response_format"] = json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    }
    // Ollama reads neither `tool_choice` nor `parallel_tool_calls`.
    let is_ollama = dialect == Dialect::Ollama;
    let tools = if is_ollama { callable(options) } else { &options.tools };
    if tools.is_empty() {
        return Vec::new();
    }
    body["tools"] = tools.iter().map(call_form::write_tool).collect();
    let choice = match &options.tool_choice {
        ToolChoice::None => Some(json!("none")),
        ToolChoice::Required => Some(json!("required")),
        ToolChoice::Named(name) => {
            // llama-server takes only a word here, so it is shown that tool alone.
            if dialect == Dialect::LlamaCpp {
                body["tools"] = tools.iter().filter(|it| it.name == *name).map(call_form::write_tool).collect();
                Some(json!("required"))
            } else {
                Some(json!({"type": "function", "function": {"name": name}}))
            }
        }
        _ => None,
    };
    let mut ignored = Vec::new();
    for (field, value) in
        [("tool_choice", choice), ("parallel_tool_calls", options.single_call.then_some(json!(false)))]
    {
        match value {
            Some(_) if is_ollama => ignored.push(field),
            Some(value) => body[field] = value,
            None => {}
        }
    }
    ignored
}

/// Tells the model of the schema in its system prompt. Most servers only bind its tokens, and it cannot see that.
pub fn with_schema_told<'a>(messages: &'a [Message], schema: Option<&Value>) -> Cow<'a, [Message]> {
    let Some(schema) = schema else { return messages.into() };
    let instruction = format!("Give your final answer as JSON alone, which must obey this JSON Schema:\n{schema}");
    let mut messages = messages.to_vec();
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => system.content = format!("{}\n\n{instruction}", system.content).trim_start().to_owned(),
        None => messages.insert(0, Message::new(Role::System, instruction)),
    }
    messages.into()
}

/// Names tools as the cause of a refusal that speaks of them, if the request had any.
pub fn explain_refusal(refusal: &mut Diagnostic, dialect: Dialect) {
    let said = refusal.message.to_lowercase();
    let is_about_support = ["support", "requires", "enable"].iter().any(|word| said.contains(word));
    if !said.starts_with("the server answered") || !said.contains("tool") || !is_about_support {
        return;
    }
    let remedy = match dialect {
        Dialect::LlamaCpp => "Start llama-server with --jinja",
        Dialect::Vllm => "Start the server with --tool-call-parser, and vLLM also with --enable-auto-tool-choice",
        Dialect::Ollama | Dialect::Sconce | Dialect::Unknown => "Choose a model that takes tools",
    };
    let message = format!("The server refuses tools. {}", refusal.message);
    *refusal =
        Diagnostic::new(Code::ToolsUnsupported, &refusal.subject, message, format!("{remedy}, or ask without tools."));
}
