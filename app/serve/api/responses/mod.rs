//! OpenAI's Responses, without the state that OpenAI keeps between requests.

mod output;
mod tools;

use sconce_protocol::Role;
use serde_json::{Value, json};

use self::output::ResponseOutput;
use super::conversation::Conversation;
use super::{Fields, Parsed, openai, settings};
use crate::serve::refusal::Refusal;

/// The fields of a request that its response repeats, with their defaults as JSON.
const REPEATED: [(&str, &str); 9] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("temperature", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_p", "null"),
];

pub fn parse(fields: &mut Fields) -> Parsed {
    let repeated = |(key, default): (&str, &str)| match fields.peek(key) {
        Value::Null => (key.to_owned(), default.parse().unwrap_or_default()),
        given => (key.to_owned(), given.clone()),
    };
    let repeated = REPEATED.into_iter().map(repeated).collect();
    let mut asked = openai::common_fields(fields)?;
    asked.settings.max_tokens = settings::max_tokens(fields, "max_output_tokens")?;
    for key in ["previous_response_id", "conversation", "prompt", "background"] {
        fields.only(
            key,
            &[json!(false)],
            "sconce stores nothing, so each request must hold its whole conversation.",
        )?;
    }
    // A prompt that is too long is refused whatever `truncation` says, and `max_tool_calls` limits only hosted tools.
    fields.skip(&["max_tool_calls", "stream_options", "truncation"]);

    let mut reasoning = fields.object("reasoning")?;
    settings::effort(&mut reasoning, "effort", &mut asked.settings)?;
    // The reasoning goes out whole, so there is nothing to summarize.
    reasoning.skip(&["generate_summary", "summary"]);
    reasoning.only("context", &[json!("auto")], "The chat template decides which reasoning the model sees again.")?;
    reasoning.finish()?;
    let mut text = fields.object("text")?;
    asked.schema = openai::answer_format(text.object("format")?)?;
    text.only("verbosity", &[json!("medium")], "Local models have no such setting.")?;
    text.finish()?;
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    let wants_logprobs = included.iter().any(|name| name == "message.output_text.logprobs");
    asked.top_logprobs =
        openai::top_logprobs(fields, "top_logprobs")?.filter(|&count| count > 0).or(wants_logprobs.then_some(0));
    let kinds = tools::read(fields, &mut asked)?;
    openai::tool_choice(fields, &mut asked)?;

    let mut conversation = Conversation::default();
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        conversation.begin(Role::System).content = instructions;
    }
    match fields.take_value("input").ok_or_else(|| fields.missing("input"))? {
        Value::String(text) => conversation.begin(Role::User).content = text,
        items => fields.items("input", items)?.into_iter().try_for_each(|item| read_item(item, &mut conversation))?,
    }
    conversation.finish(fields, "input", &mut asked)?;
    let output = ResponseOutput::new(repeated, kinds, asked.top_logprobs.unwrap_or(0));
    Ok((asked, Box::new(output)))
}

fn read_item(mut item: Fields, conversation: &mut Conversation) -> Result<(), Refusal> {
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => {
            conversation.begin(openai::role(&mut item)?);
            conversation.openai_content(&mut item, "content")?;
        }
        "reasoning" => {
            for mut part in item.list("content")? {
                conversation.reasoning(&part.require::<String>("text")?);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => conversation.call(tools::read_call(item, kind)?),
        "function_call_output" | "custom_tool_call_output" => {
            conversation.begin(Role::Tool).tool_call_id = item.require("call_id")?;
            conversation.openai_content(&mut item, "output")?;
        }
        _ => return Err(item.unsupported("type", "sconce reads only messages, reasoning, calls and their outputs.")),
    }
    Ok(())
}
