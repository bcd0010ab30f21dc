//! The settings that every API takes: OpenAI's, sconce's own, and the spellings of llama-server and vLLM.

use sconce_protocol::{ReasoningEffort, SAMPLER_SETTINGS, SamplerField, check_stop};
use sconce_session::Settings;
use serde::Deserialize;
use serde_json::{Number, json};

use super::Fields;
use crate::serve::refusal::Refusal;

/// The samplers that sconce lacks, each with the value that turns it off. Some clients always send them.
const OTHER_SAMPLERS: [(&str, f64); 8] = [
    ("typical_p", 1.0),
    ("tfs_z", 1.0),
    ("top_a", 0.0),
    ("mirostat", 0.0),
    ("dry_multiplier", 0.0),
    ("dynatemp_range", 0.0),
    ("top_n_sigma", -1.0),
    ("min_tokens", 0.0),
];

pub fn read(fields: &mut Fields) -> Result<Settings, Refusal> {
    let mut settings = Settings::default();
    for setting in &SAMPLER_SETTINGS {
        let key = setting.key();
        let other_key = match key.as_str() {
            "repeat_penalty" => "repetition_penalty",
            "penalty_window" => "repeat_last_n",
            _ => "",
        };
        for key in [other_key, &key].into_iter().filter(|key| !key.is_empty()) {
            let Some(number) = fields.take::<Number>(key)? else { continue };
            let text = match setting.field {
                SamplerField::Real(..) => Some(number.to_string()),
                SamplerField::Whole(_) => whole(key, &number).map_err(|problem| fields.invalid(key, problem))?,
            };
            let changed = setting.with(&settings.sampling, text.as_deref());
            settings.sampling = changed.map_err(|problem| fields.invalid(key, problem))?;
            // llama-server takes a window of 0 for no penalties at all.
            if key == "repeat_last_n" && number.as_f64() == Some(0.0) {
                let sampling = &mut settings.sampling;
                (sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty) =
                    (Some(1.0), Some(0.0), Some(0.0));
            }
        }
    }
    for (key, off) in OTHER_SAMPLERS {
        fields.only(key, &[json!(off)], "sconce does not have this sampler.")?;
    }
    fields.only("logit_bias", &[], "sconce does not bias logits.")?;
    settings.think = fields.take("think")?;
    settings.think_budget = fields.take("think_budget")?;
    settings.loop_guard = fields.take("loop_guard")?;
    settings.speculate = fields.take("speculate")?;
    settings.picture_detail = fields.take("picture_detail")?;
    // llama-server's and Ollama's hints about their caches.
    fields.skip(&["cache_prompt", "keep_alive"]);
    Ok(settings)
}

/// A whole-number setting as text. Other servers take -1 for "no limit", and for "no seed".
fn whole(key: &str, number: &Number) -> Result<Option<String>, &'static str> {
    let real = number.as_f64().unwrap_or_default();
    Ok(match (number.as_u64(), number.as_i64()) {
        (Some(whole), _) => Some(whole),
        _ if real.fract() != 0.0 => return Err("it is not a whole number"),
        _ if key == "seed" && real == -1.0 => None,
        (_, Some(negative)) if key == "seed" => Some(negative.cast_unsigned()),
        _ => Some(real as u64),
    }
    .map(|whole| whole.to_string()))
}

/// The limit on the reply's tokens. A negative one is llama-server's "no limit".
pub fn max_tokens(fields: &mut Fields, key: &str) -> Result<Option<usize>, Refusal> {
    Ok(fields.take::<i64>(key)?.and_then(|limit| usize::try_from(limit).ok()))
}

pub fn stop_strings(fields: &mut Fields, key: &str) -> Result<Option<Vec<String>>, Refusal> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a text or a list of texts")]
    enum Stop {
        One(String),
        Many(Vec<String>),
    }
    let mut stop = match fields.take(key)? {
        Some(Stop::One(text)) => vec![text],
        Some(Stop::Many(texts)) => texts,
        None => Vec::new(),
    };
    stop.retain(|text| !text.is_empty());
    check_stop(&stop).map_err(|problem| fields.invalid(key, problem))?;
    Ok((!stop.is_empty()).then_some(stop))
}

/// Reads a level of effort. The levels beyond sconce's three count as the nearest one.
pub fn effort(fields: &mut Fields, key: &str, settings: &mut Settings) -> Result<(), Refusal> {
    let Some(level) = fields.take::<String>(key)? else { return Ok(()) };
    match level.as_str() {
        "none" => settings.think = Some(false),
        "minimal" | "low" => settings.reasoning_effort = Some(ReasoningEffort::Low),
        "medium" => settings.reasoning_effort = Some(ReasoningEffort::Medium),
        "high" | "xhigh" | "max" => settings.reasoning_effort = Some(ReasoningEffort::High),
        _ => return Err(fields.invalid(key, "it is not none, minimal, low, medium, high, xhigh or max")),
    }
    Ok(())
}
