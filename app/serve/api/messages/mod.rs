//! Anthropic's Messages.

mod output;

use sconce_protocol::{Role, ToolCall, ToolChoice};
use serde_json::{Value, json};

use self::output::MessageOutput;
use super::conversation::Conversation;
use super::{Asked, Fields, Parsed, openai, settings};
use crate::content_parts;
use crate::serve::refusal::Refusal;

/// The fields for Anthropic's own billing, routing and caches.
const BOOKKEEPING: &[&str] = &["cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"];
/// Claude Code starts its system prompt with such a block. It changes with each request, which would void the KV cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn parse(fields: &mut Fields) -> Parsed {
    Ok((read(fields)?, Box::new(MessageOutput { only_count: false })))
}

pub fn parse_count(fields: &mut Fields) -> Parsed {
    Ok((Asked { only_count: true, ..read(fields)? }, Box::new(MessageOutput { only_count: true })))
}

fn read(fields: &mut Fields) -> Result<Asked, Refusal> {
    fields.skip(BOOKKEEPING);
    let mut asked = Asked { settings: settings::read(fields)?, ..Asked::default() };
    asked.settings.max_tokens = settings::max_tokens(fields, "max_tokens")?;
    asked.settings.stop = settings::stop_strings(fields, "stop_sequences")?;
    read_thinking(fields.object("thinking")?, &mut asked)?;
    let mut output = fields.object("output_config")?;
    settings::effort(&mut output, "effort", &mut asked.settings)?;
    let older_format = openai::answer_format(fields.object("output_format")?)?;
    asked.schema = openai::answer_format(output.object("format")?)?.or(older_format);
    output.finish()?;
    for mut edit in fields.object("context_management")?.list("edits")? {
        if edit.take_value("keep").is_none_or(|keep| keep != "all") {
            return Err(fields.unsupported("context_management", "sconce never clears a part of a conversation."));
        }
    }
    read_tools(fields, &mut asked)?;

    let mut conversation = Conversation::default();
    if let Some(system) = fields.take_given("system") {
        read_content(fields, "system", system, Role::System, &mut conversation)?;
    }
    for mut message in fields.list("messages")? {
        let role = openai::role(&mut message)?;
        let content = message.take_value("content").ok_or_else(|| message.missing("content"))?;
        read_content(&message, "content", content, role, &mut conversation)?;
    }
    conversation.finish(fields, "messages", &mut asked)?;
    // A last message of the assistant is the start of its reply (a prefill).
    asked.continue_last = asked.messages.last().is_some_and(|last| last.role == Role::Assistant);
    Ok(asked)
}

/// In this API a model reasons only if it is asked to. A client that has not asked takes the first block for the answer.
fn read_thinking(mut thinking: Fields, asked: &mut Asked) -> Result<(), Refusal> {
    let settings = &mut asked.settings;
    settings.think = Some(match thinking.take::<String>("type")?.as_deref() {
        None => settings.think.unwrap_or(false),
        Some("disabled") => false,
        Some("enabled" | "adaptive") => true,
        Some(_) => return Err(thinking.invalid("type", "it is not enabled, adaptive or disabled")),
    });
    settings.think_budget = thinking.take("budget_tokens")?.or(settings.think_budget);
    // The client needs the text to send it back, as there is no signature that could stand for it.
    thinking.skip(&["display"]);
    thinking.finish()
}

fn read_tools(fields: &mut Fields, asked: &mut Asked) -> Result<(), Refusal> {
    for mut fields in fields.list("tools")? {
        fields.only("type", &[json!("custom")], "sconce takes only tools that come with their own input_schema.")?;
        let mut tool = openai::function(&mut fields, "input_schema")?;
        if let Some(examples) = fields.take_given("input_examples") {
            tool.description += &format!("\n\nExamples of its input: {examples}");
        }
        asked.tools.push(tool);
    }
    let mut choice = fields.object("tool_choice")?;
    asked.single_call = choice.take("disable_parallel_tool_use")?.unwrap_or(false);
    asked.tool_choice = match choice.take::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.require("name")?),
        Some(_) => return Err(choice.invalid("type", "it is not auto, any, tool or none")),
    };
    choice.finish()
}

/// The blocks of `content`, which is the value of `key`. A text is one block.
fn blocks(fields: &Fields, key: &str, content: Value) -> Result<Vec<Fields>, Refusal> {
    fields.items(key, if content.is_string() { json!([{"type": "text", "text": content}]) } else { content })
}

fn read_content(
    fields: &Fields,
    key: &str,
    content: Value,
    role: Role,
    conversation: &mut Conversation,
) -> Result<(), Refusal> {
    for mut block in blocks(fields, key, content)? {
        match (block.peek("type").as_str().unwrap_or_default(), role) {
            ("text", Role::System) if block.peek("text").as_str().is_some_and(|it| it.starts_with(BILLING_BLOCK)) => {}
            ("thinking", Role::Assistant) => conversation.reasoning(&block.require::<String>("thinking")?),
            // Only Anthropic's own models can read it.
            ("redacted_thinking", Role::Assistant) => {}
            ("tool_use", Role::Assistant) => {
                let arguments = Value::Object(block.take("input")?.unwrap_or_default());
                conversation.call(ToolCall::new(
                    block.require::<String>("id")?,
                    block.require::<String>("name")?,
                    arguments,
                ));
            }
            ("tool_result", Role::User) => {
                conversation.begin(Role::Tool).tool_call_id = block.require("tool_use_id")?;
                if block.take("is_error")? == Some(true) {
                    conversation.text("The tool failed.");
                }
                let content = block.take_value("content").unwrap_or_else(|| json!([]));
                for inner in blocks(&block, "content", content)? {
                    read_text_or_picture(inner, conversation)?;
                }
            }
            _ => {
                conversation.begin(role);
                read_text_or_picture(block, conversation)?;
            }
        }
    }
    Ok(())
}

fn read_text_or_picture(mut block: Fields, conversation: &mut Conversation) -> Result<(), Refusal> {
    let mut source = block.object("source")?;
    match (block.require::<String>("type")?.as_str(), source.take::<String>("type")?.as_deref()) {
        ("text", _) => conversation.text(&block.require::<String>("text")?),
        ("document", Some("text")) => {
            block.only("citations", &[json!({"enabled": false})], "sconce gives no citations.")?;
            for key in ["title", "context"] {
                conversation.text(&block.take::<String>(key)?.unwrap_or_default());
            }
            conversation.text(&source.require::<String>("data")?);
        }
        ("image", Some(kind @ ("base64" | "url"))) => {
            let url = match kind {
                "base64" => format!("data:;base64,{}", source.require::<String>("data")?),
                _ => source.require("url")?,
            };
            let bytes = content_parts::decode_data_url(&url).map_err(|problem| source.invalid("", problem))?;
            conversation.picture(&block, bytes)?;
        }
        _ => {
            return Err(block.unsupported(
                "type",
                "sconce reads text, pictures, thinking, calls and results, each from its own role.",
            ));
        }
    }
    Ok(())
}
