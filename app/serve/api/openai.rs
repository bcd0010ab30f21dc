//! What OpenAI's three APIs have in common.

use sconce_protocol::{Candidate, MAX_ALTERNATIVES, Role, TokenChoice, Tool, ToolChoice};
use serde_json::{Value, json};

use super::{Asked, Fields, Reply, Sse, settings};
use crate::serve::refusal::Refusal;

/// The fields for OpenAI's own billing, storage and caches.
const BOOKKEEPING: &[&str] = &[
    "client_metadata",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

pub fn common_fields(fields: &mut Fields) -> Result<Asked, Refusal> {
    fields.skip(BOOKKEEPING);
    for key in ["n", "best_of"] {
        fields.only(key, &[json!(1)], "sconce writes one reply for each request.")?;
    }
    let mut settings = settings::read(fields)?;
    settings.stop = settings::stop_strings(fields, "stop")?;
    Ok(Asked { settings, ..Asked::default() })
}

pub fn role(message: &mut Fields) -> Result<Role, Refusal> {
    match message.require::<String>("role")?.as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" => Ok(Role::Tool),
        _ => Err(message.invalid("role", "it is not system, developer, user, assistant or tool")),
    }
}

/// Reads a function's name, description and the schema under `schema_key`.
pub fn function(function: &mut Fields, schema_key: &str) -> Result<Tool, Refusal> {
    let parameters = function.take_value(schema_key).unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    let description: String = function.take("description")?.unwrap_or_default();
    Ok(Tool::new(function.require::<String>("name")?, description, parameters))
}

pub fn tool_choice(fields: &mut Fields, asked: &mut Asked) -> Result<(), Refusal> {
    asked.single_call = fields.take("parallel_tool_calls")? == Some(false);
    let Some(choice) = fields.take_value("tool_choice") else { return Ok(()) };
    let name = choice["function"]["name"].as_str().or(choice["name"].as_str());
    asked.tool_choice = match (choice.as_str(), name) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.to_owned()),
        _ => return Err(fields.unsupported("tool_choice", "sconce takes auto, none, required, or one function.")),
    };
    Ok(())
}

/// Reads the format of the answer, as a schema.
pub fn answer_format(mut format: Fields) -> Result<Option<Value>, Refusal> {
    let kind = format.take::<String>("type")?;
    // Chat Completions puts the schema one level deeper than Responses does.
    if format.peek("json_schema").is_object() {
        let inner = format.object("json_schema")?;
        std::mem::replace(&mut format, inner).finish()?;
    }
    let mut schema = match (kind.as_deref(), format.take_value("schema")) {
        (None | Some("text"), None) => None,
        (Some("json_object"), None) => Some(json!({"type": "object"})),
        (Some("json_object" | "json_schema"), Some(schema)) => Some(schema),
        (Some("json_schema"), None) => return Err(format.missing("schema")),
        _ => return Err(format.unsupported("type", "sconce takes text, json_object and json_schema.")),
    };
    // The model is shown the schema, and so reads the description there.
    if let (Some(Value::Object(schema)), Some(text)) = (&mut schema, format.take::<String>("description")?) {
        let own = schema.get("description").and_then(Value::as_str).unwrap_or_default();
        let description = format!("{text}\n{own}").trim().to_owned();
        schema.insert("description".into(), description.into());
    }
    // A schema is always enforced.
    format.skip(&["name", "strict"]);
    format.finish().map(|()| schema)
}

pub fn top_logprobs(fields: &mut Fields, key: &str) -> Result<Option<usize>, Refusal> {
    match fields.take(key)? {
        Some(count) if count > MAX_ALTERNATIVES => Err(fields.invalid(key, format!("it is over {MAX_ALTERNATIVES}"))),
        count => Ok(count),
    }
}

/// OpenAI gives -9999 for a probability that is too small to tell.
pub fn logprob(candidate: &Candidate) -> f64 {
    f64::from(candidate.probability).ln().clamp(-9999.0, 0.0)
}

/// The `count` likeliest tokens, among which the chosen one may or may not be.
pub fn likeliest(token: &TokenChoice, count: usize) -> Vec<&Candidate> {
    let mut candidates: Vec<_> = std::iter::once(&token.chosen).chain(&token.alternatives).collect();
    candidates.sort_by(|a, b| b.probability.total_cmp(&a.probability));
    candidates.truncate(count);
    candidates
}

/// The logprobs of some tokens, as Chat Completions and Responses list them.
pub fn logprobs(tokens: &[TokenChoice], count: usize) -> Value {
    let entry = |it: &Candidate| json!({"token": it.text, "logprob": logprob(it), "bytes": it.bytes});
    let with_top = |token: &TokenChoice| {
        let mut chosen = entry(&token.chosen);
        chosen["top_logprobs"] = likeliest(token, count).into_iter().map(entry).collect();
        chosen
    };
    tokens.iter().map(with_top).collect()
}

/// What surrounds the one choice of a completion or a chat completion.
pub struct Envelope {
    id_prefix: &'static str,
    /// The `object` of a whole reply, and of a chunk.
    objects: [&'static str; 2],
    streams_usage: bool,
}

impl Envelope {
    pub fn new(fields: &mut Fields, id_prefix: &'static str, objects: [&'static str; 2]) -> Result<Self, Refusal> {
        let streams_usage = fields.object("stream_options")?.take("include_usage")?.unwrap_or(false);
        Ok(Self { id_prefix, objects, streams_usage })
    }

    fn around(&self, reply: &Reply, object: &str, choices: Value) -> Value {
        let id = format!("{}-{}", self.id_prefix, reply.id);
        json!({"id": id, "object": object, "created": reply.created, "model": reply.model, "choices": choices})
    }

    pub fn whole(&self, reply: &Reply, choice: Value) -> Value {
        let mut whole = self.around(reply, self.objects[0], json!([choice]));
        whole["usage"] = usage(reply);
        reply.with_warnings(whole)
    }

    pub fn chunk(&self, reply: &Reply, choice: Value) -> Value {
        self.around(reply, self.objects[1], json!([choice]))
    }

    pub fn end(&self, reply: &Reply, choice: Value, stream: &mut Sse) {
        stream.data(reply.with_warnings(self.chunk(reply, choice)));
        if self.streams_usage {
            let mut chunk = self.around(reply, self.objects[1], json!([]));
            chunk["usage"] = usage(reply);
            stream.data(chunk);
        }
        stream.data("[DONE]");
    }
}

fn usage(Reply { usage, .. }: &Reply) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}
