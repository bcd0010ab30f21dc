//! The body of a chat completion request. Beyond OpenAI's own fields, each server has its own spellings.

use sconce_protocol::{Message, Picture, PictureDetail, ReplyOptions, SAMPLER_SETTINGS};
use serde_json::{Value, json};

use super::pictures::PictureUrls;
use super::tools;
use crate::{call_form, content_parts};

/// The kind of server, which decides how settings are spelled in a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    LlamaCpp,
    /// vLLM or SGLang.
    Vllm,
    Ollama,
    /// `sconce serve`, which takes every setting as a local model does.
    Sconce,
    /// Any other server. It is sent every spelling of a setting.
    Unknown,
}

impl Dialect {
    /// Recognises a server by `card`, an entry in its list of models.
    pub fn of(card: &Value) -> Self {
        let id = card["id"].as_str().unwrap_or_default();
        // Ollama names a model [HOST/]OWNER/NAME:TAG, and leaves out its own `library`.
        let tagged_owner = id.rsplit('/').nth(1).filter(|_| id.contains(':'));
        match card["owned_by"].as_str() {
            Some("sconce") => Self::Sconce,
            Some("llamacpp") => Self::LlamaCpp,
            Some("vllm" | "sglang") => Self::Vllm,
            Some(owner) if owner == tagged_owner.unwrap_or("library") => Self::Ollama,
            _ => Self::Unknown,
        }
    }
}

/// Returns the request's body, and the names of the settings that it cannot carry. What the user left unset is left to
/// the server.
pub fn build(
    model: &str,
    dialect: Dialect,
    messages: &[Message],
    picture_urls: &PictureUrls,
    options: &ReplyOptions,
) -> (Value, Vec<&'static str>) {
    use Dialect::{LlamaCpp, Ollama, Sconce, Vllm};
    const ALL: &[Dialect] = &[LlamaCpp, Vllm, Ollama];
    const LONGEST_WINDOW: u64 = 1 << 20;

    let sampling = &options.sampling;
    // An f32 goes through its decimal text, because 0.2 widened to f64 would be sent as 0.20000000298.
    let number = |value: Option<f32>| value.and_then(|value| value.to_string().parse().ok());
    let top_k = sampling.top_k.map(|k| json!(i32::try_from(k).ok().filter(|k| *k > 0).unwrap_or(-1)));
    // vLLM and SGLang refuse a top-p of zero. A tiny share also keeps only the likeliest token.
    let top_p = sampling.top_p.map(|share| share.max(1e-6));
    // llama-server takes 0 for no penalties at all, and has no spelling for a window without a limit.
    let window = sampling
        .penalty_window
        .map(|tokens| json!(if tokens == 0 { LONGEST_WINDOW } else { tokens.min(LONGEST_WINDOW) }));
    let stop = (!options.stop.is_empty()).then(|| json!(options.stop));
    let level = options.reasoning_effort.filter(|_| options.think != Some(false));
    let mut switch = options.think.map(|on| json!({"enable_thinking": on, "thinking": on}));
    if let Some(level) = level {
        switch.get_or_insert_default()["reasoning_effort"] = json!(level);
    }
    // Only Ollama switches reasoning on and off by its effort.
    let as_effort = options.think.filter(|_| dialect == Ollama).map(|on| json!(if on { "medium" } else { "none" }));
    let effort = level.map(|level| json!(level)).or(as_effort);
    let fields: [(&str, &str, Option<Value>, &[Dialect]); _] = [
        ("temperature", "temperature", number(sampling.temperature), ALL),
        ("top-p", "top_p", number(top_p), ALL),
        ("seed", "seed", sampling.seed.map(Value::from), ALL),
        ("max-tokens", "max_tokens", options.max_tokens.map(Value::from), ALL),
        ("presence-penalty", "presence_penalty", number(sampling.presence_penalty), ALL),
        ("frequency-penalty", "frequency_penalty", number(sampling.frequency_penalty), ALL),
        ("stop", "stop", stop, ALL),
        ("penalty-window", "repeat_last_n", window, &[LlamaCpp]),
        ("top-k", "top_k", top_k, &[LlamaCpp, Vllm]),
        ("min-p", "min_p", number(sampling.min_p), &[LlamaCpp, Vllm]),
        ("repeat-penalty", "repeat_penalty", number(sampling.repeat_penalty), &[LlamaCpp]),
        ("repeat-penalty", "repetition_penalty", number(sampling.repeat_penalty), &[Vllm]),
        ("xtc-probability", "xtc_probability", number(sampling.xtc_probability), &[LlamaCpp]),
        ("xtc-threshold", "xtc_threshold", number(sampling.xtc_threshold), &[LlamaCpp]),
        ("think", "chat_template_kwargs", switch, &[LlamaCpp, Vllm]),
        ("think", "reasoning_effort", effort, &[Vllm, Ollama]),
    ];

    let has_pictures = messages.iter().any(|message| !message.pictures.is_empty());
    let detail = Some(options.picture_detail).filter(|detail| has_pictures && *detail != PictureDetail::Normal);
    let image_url = |picture: &Picture| match detail {
        // `detail` is OpenAI's own field, which none of the known kinds of server applies.
        Some(detail) if dialect == Dialect::Unknown => json!({"url": picture_urls.of(picture), "detail": detail}),
        _ => json!({"url": picture_urls.of(picture)}),
    };
    let turn = |message: &Message| {
        let mut turn = json!({"role": message.role, "content": content_parts::write(message, image_url)});
        call_form::write_calls(message, &mut turn);
        // A model goes on from its reasoning after a result, and some servers refuse a call that comes back without it.
        if (dialect == Sconce || !message.tool_calls.is_empty()) && !message.reasoning_content.is_empty() {
            let keys: &[&str] = match dialect {
                Ollama => &["reasoning"],
                Vllm => &["reasoning", "reasoning_content"],
                LlamaCpp | Sconce | Dialect::Unknown => &["reasoning_content"],
            };
            keys.iter().for_each(|key| turn[key] = json!(message.reasoning_content));
        }
        turn
    };
    let turns: Vec<_> = messages.iter().map(turn).collect();
    let mut body =
        json!({"model": model, "messages": turns, "stream": true, "stream_options": {"include_usage": true}});
    let mut sent = Vec::new();
    let mut ignored = tools::add_to_body(&mut body, dialect, options);
    if options.continue_last {
        body["continue_final_message"] = json!(true);
        body["add_generation_prompt"] = json!(false);
    }
    if dialect == Sconce {
        add_own_settings(&mut body, options);
        return (body, ignored);
    }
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
    if let (Dialect::Unknown, Some(on), None) = (dialect, options.think, level) {
        // This is OpenRouter's spelling. OpenRouter reads `reasoning_effort` too, and has refused requests that hold
        // both.
        body["reasoning"] = json!({"enabled": on});
    }
    if detail.is_some() && dialect != Dialect::Unknown {
        ignored.push("picture-detail");
    }
    // A sampler setting that has no field above is named too, and is not dropped in silence.
    let given = SAMPLER_SETTINGS.iter().filter(|setting| setting.show(sampling).is_some()).map(|setting| setting.flag);
    let without_field: Vec<_> = given.filter(|flag| !ignored.contains(flag)).collect();
    ignored.extend(without_field);
    ignored.retain(|flag| !sent.contains(flag));
    ignored.dedup();
    (body, ignored)
}

/// Adds the settings by sconce's own names. Those that are unset go as null.
fn add_own_settings(body: &mut Value, options: &ReplyOptions) {
    for setting in &SAMPLER_SETTINGS {
        body[setting.key()] = setting.show(&options.sampling).and_then(|text| text.parse().ok()).unwrap_or_default();
    }
    for (key, value) in [
        ("max_tokens", json!(options.max_tokens)),
        ("stop", json!(options.stop)),
        ("loop_guard", json!(options.loop_guard)),
        ("think", json!(options.think)),
        ("reasoning_effort", json!(options.reasoning_effort)),
        ("think_budget", json!(options.think_budget)),
        ("speculate", json!(options.speculate)),
        ("picture_detail", json!(options.picture_detail)),
    ] {
        body[key] = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ollama_is_known_whoever_published_the_model() {
        for (id, owner, dialect) in [
            ("qwen3:8b", "library", Dialect::Ollama),
            ("someone/tuned:latest", "someone", Dialect::Ollama),
            ("hf.co/unsloth/Qwen3-8B-GGUF:Q4_K_M", "unsloth", Dialect::Ollama),
            ("unsloth/Qwen3-8B-GGUF:Q4_K_M", "llamacpp", Dialect::LlamaCpp),
            ("qwen/qwen3-8b", "qwen", Dialect::Unknown),
        ] {
            assert_eq!(Dialect::of(&json!({"id": id, "owned_by": owner})), dialect, "{id}");
        }
    }

    #[test]
    fn a_top_p_of_zero_goes_out_as_a_share_that_servers_accept() {
        let mut options = ReplyOptions::default();
        options.sampling.top_p = Some(0.0);
        assert_eq!(build("model", Dialect::Vllm, &[], &PictureUrls::default(), &options).0["top_p"], 1e-6);
    }
}
