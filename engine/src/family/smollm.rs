//! SmolLM3, which is Llama without RoPE in some layers, and SmolVLM's language model.

use serde_json::json;

use super::common::text_config;
use super::llama::llama;
use super::spec::Spec;
use crate::checkpoint::Config;

pub fn smollm3(config: &Config) -> Spec {
    let config = &config
        .with_defaults(json!({ "rope_theta": 2e6, "tie_word_embeddings": true, "max_position_embeddings": 32768 }));
    let spec = llama(config);
    let period = config.optional_size("no_rope_layer_interval").unwrap_or(4);
    // Despite its name, a one in this list means that the layer has rope.
    let rotated = config.layer_flags("no_rope_layers", spec.layers.len());
    let rotated = rotated.unwrap_or_else(|| (1..=spec.layers.len()).map(|it| !it.is_multiple_of(period)).collect());
    let spec = spec.with_attention(|layer, it| it.rope = rotated[layer].then_some(0));
    if config.flag("use_sliding_window") { spec.with_windows(config, |layer| !rotated[layer]) } else { spec }
}

/// A wrapper for images around a Llama.
pub fn smolvlm(config: &Config) -> Spec {
    let text = text_config(&config.with(json!({ "model_type": "llama" })));
    text.choice("model_type", &[("llama", ())]);
    llama(&text.with_defaults(json!({ "num_attention_heads": 32 })))
}
