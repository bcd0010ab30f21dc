//! The body of a chat completion request. Beyond OpenAI's own fields, each server has its own spellings.

use sconce_protocol::{Message, ReplyOptions};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    LlamaCpp,
    /// Also SGLang.
    Vllm,
    Ollama,
    /// Gets every spelling of a setting.
    Unknown,
}

impl Dialect {
    pub fn of(owned_by: &Value) -> Self {
        match owned_by.as_str() {
            Some("llamacpp") => Self::LlamaCpp,
            Some("vllm" | "sglang") => Self::Vllm,
            Some("library") => Self::Ollama,
            _ => Self::Unknown,
        }
    }
}

/// The body, and the flags of the settings that it cannot carry. What the user left unset is left to the server.
pub fn build(
    model: &str,
    dialect: Dialect,
    messages: &[Message],
    options: &ReplyOptions,
) -> (Value, Vec<&'static str>) {
    use Dialect::{LlamaCpp, Ollama, Vllm};
    const ALL: &[Dialect] = &[LlamaCpp, Vllm, Ollama];

    let sampling = &options.sampling;
    // Widened directly, 0.2 would go out as 0.20000000298.
    let number = |value: Option<f32>| value.and_then(|value| value.to_string().parse().ok());
    let top_k = sampling.top_k.map(|k| json!(i32::try_from(k).ok().filter(|k| *k > 0).unwrap_or(-1)));
    let switch = options.think.map(|on| json!({"enable_thinking": on, "thinking": on}));
    let effort = options.think.filter(|_| dialect == Ollama).map(|on| json!(if on { "medium" } else { "none" }));
    let fields: [(&str, &str, Option<Value>, &[Dialect]); 12] = [
        ("temperature", "temperature", number(sampling.temperature), ALL),
        ("top-p", "top_p", number(sampling.top_p), ALL),
        ("seed", "seed", sampling.seed.map(Value::from), ALL),
        ("max-tokens", "max_tokens", options.max_tokens.map(Value::from), ALL),
        ("top-k", "top_k", top_k, &[LlamaCpp, Vllm]),
        ("min-p", "min_p", number(sampling.min_p), &[LlamaCpp, Vllm]),
        ("repeat-penalty", "repeat_penalty", number(sampling.repeat_penalty), &[LlamaCpp]),
        ("repeat-penalty", "repetition_penalty", number(sampling.repeat_penalty), &[Vllm]),
        ("xtc-probability", "xtc_probability", number(sampling.xtc_probability), &[LlamaCpp]),
        ("xtc-threshold", "xtc_threshold", number(sampling.xtc_threshold), &[LlamaCpp]),
        ("think", "chat_template_kwargs", switch, &[LlamaCpp, Vllm]),
        ("think", "reasoning_effort", effort, &[Ollama]),
    ];

    let turns: Vec<_> =
        messages.iter().map(|message| json!({"role": message.role, "content": message.content})).collect();
    let mut body =
        json!({"model": model, "messages": turns, "stream": true, "stream_options": {"include_usage": true}});
    let (mut sent, mut ignored) = (Vec::new(), Vec::new());
    for (flag, field, value, known_to) in fields {
        match value {
            Some(value) if dialect == Dialect::Unknown || known_to.contains(&dialect) => {
                body[field] = value;
                sent.push(flag);
            }
            Some(_) => ignored.push(flag),
            None => {}
        }
    }
    if options.continue_last {
        body["continue_final_message"] = json!(true);
        body["add_generation_prompt"] = json!(false);
    }
    ignored.retain(|flag| !sent.contains(flag));
    ignored.dedup();
    (body, ignored)
}
