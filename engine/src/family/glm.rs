//! GLM's expert models, and Solar Open, which has their layout.

use serde_json::{Value, json};

use super::common::grouped;
use super::deepseek::deepseek_v3;
use super::experts;
use super::spec::Spec;
use crate::backend::Pairing;
use crate::checkpoint::Config;

pub fn glm4_moe(config: &Config) -> Spec {
    let config = &config.with_defaults(json!({
        "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 1,
        "max_position_embeddings": 131072,
    }));
    let spec = grouped(config, config.flag("use_qk_norm")).with_attention(|_, it| it.output_bias = false);
    spec.with_dense_prefix(config, experts::v3(config)).with_mtp_head()
}

pub fn solar_open(config: &Config) -> Spec {
    let defaults =
        json!({ "partial_rotary_factor": 1.0, "first_k_dense_replace": 0, "rope_theta": 1e6, "head_dim": 128 });
    glm4_moe(&config.with_defaults(defaults))
}

pub fn glm4_moe_lite(config: &Config) -> Spec {
    deepseek_v3(&config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "routed_scaling_factor": 1.8, "q_lora_rank": 768,
        "max_position_embeddings": 202752,
    })))
}

pub fn glm_moe_dsa(config: &Config) -> Spec {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "q_lora_rank": 2048, "indexer_rope_interleave": true, "max_position_embeddings": 202752,
    }));
    let spec = deepseek_v3(config);
    let layers = spec.layers.len();
    let kinds = [("full", true), ("shared", false)];
    let letters = |pattern: &Value| {
        let own = pattern.as_str()?.get(..layers)?.chars().map(|letter| "SF".find(letter).map(|place| place == 1));
        own.collect::<Option<Vec<_>>>()
    };
    let listed =
        config.layer_choices("indexer_types", layers, &kinds).or_else(|| match config.get("index_topk_pattern") {
            Some(Value::Array(_)) => config.layer_choices("index_topk_pattern", layers, &kinds),
            _ => config.read("index_topk_pattern", format!("{layers} letters, each F or S"), letters),
        });
    let period = config.count("index_topk_freq").unwrap_or(1).max(1);
    let offset = config.count("index_skip_topk_offset").unwrap_or(2);
    let own = |layer: usize| {
        listed.as_ref().map_or((layer + 1).saturating_sub(offset).is_multiple_of(period), |it| it[layer])
    };
    let pairing = if config.flag("indexer_rope_interleave") { Pairing::Adjacent } else { Pairing::Halves };
    spec.with_indexers(config, pairing, own)
}
