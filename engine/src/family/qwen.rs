//! Qwen2 and Qwen3, and the language models of their VL editions.

use serde_json::json;

use super::common::{grouped, text_config};
use super::experts;
use super::rope::Rope;
use super::spec::{ExpertSpec, SharedExpertKind, Spec};
use crate::checkpoint::Config;

const VL_SECTIONS: [usize; 2] = [20, 20];

/// Published configs declare a sliding window and switch it off, so the window counts only with `use_sliding_window`.
fn windowed(config: &Config, qk_norm: bool, slides: impl Fn(usize) -> bool) -> Spec {
    let config = &config.with_defaults(json!({ "sliding_window": 4096, "max_position_embeddings": 32768 }));
    let spec = grouped(config, qk_norm);
    if config.flag("use_sliding_window") { spec.with_windows(config, slides) } else { spec }
}

fn max_window_layers(config: &Config) -> usize {
    config.count("max_window_layers").unwrap_or(28)
}

fn dense(config: &Config, qk_norm: bool) -> Spec {
    let first_sliding = max_window_layers(config);
    windowed(config, qk_norm, |layer| layer >= first_sliding).with_dense_mlps(config)
}

pub fn qwen2(config: &Config) -> Spec {
    dense(config, false).with_attention(|_, it| (it.input_bias, it.output_bias) = (true, false))
}

pub fn qwen2_vl(config: &Config) -> Spec {
    let defaults = json!({ "rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80 });
    qwen2(&text_config(config).with_defaults(defaults))
}

pub fn qwen3(config: &Config) -> Spec {
    dense(&config.with_defaults(json!({ "head_dim": 128 })), true)
}

fn qwen3_vl_text<'a>(config: &Config<'a>) -> Config<'a> {
    text_config(config).with_defaults(json!({ "rope_theta": 5e5, "max_position_embeddings": 128000 }))
}

pub fn qwen3_vl(config: &Config) -> Spec {
    let config = &qwen3_vl_text(config);
    qwen3(config).with_mrope(config, VL_SECTIONS)
}

/// Routed experts beside a shared one that has a sigmoid gate.
pub fn with_gated_shared_expert(config: &Config) -> ExpertSpec {
    let width_key = config.any_of(&["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"]);
    let routed = experts::top_k(config, "moe_intermediate_size");
    ExpertSpec { shared_width: config.size(width_key), shared_kind: SharedExpertKind::Gated, ..routed }
}

impl Spec {
    /// Gives RoPE three axes for pictures. For text they are equal, which is the usual RoPE.
    pub(super) fn with_mrope(mut self, config: &Config, default_sections: [usize; 2]) -> Self {
        self.ropes[0].sections = Rope::read(config).sections().or(Some(default_sections));
        self
    }

    /// Gives `experts` to the layers that Qwen's keys make sparse, with the config's choice of normalizing.
    pub(super) fn with_qwen_experts(self, config: &Config, mut experts: ExpertSpec) -> Self {
        experts.routing.normalize = config.flag("norm_topk_prob");
        let period = config.optional_size("decoder_sparse_step").unwrap_or(1);
        let dense = config.layer_numbers("mlp_only_layers").unwrap_or_default();
        let sparse = |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as u64));
        self.with_experts(config, experts, sparse)
    }
}

pub fn qwen2_moe(config: &Config) -> Spec {
    let first_full = max_window_layers(config);
    let bias = config.with_defaults(json!({ "qkv_bias": true })).flag("qkv_bias");
    windowed(config, false, |layer| layer % 2 == 0 && layer < first_full)
        .with_attention(|_, it| (it.input_bias, it.output_bias) = (bias, false))
        .with_qwen_experts(config, with_gated_shared_expert(config))
}

pub fn qwen3_moe(config: &Config) -> Spec {
    windowed(config, true, |_| true).with_qwen_experts(config, experts::top_k(config, "moe_intermediate_size"))
}

pub fn qwen3_vl_moe(config: &Config) -> Spec {
    let config = &qwen3_vl_text(config).with(json!({ "norm_topk_prob": true }));
    let experts = ExpertSpec { maybe_transposed: true, ..experts::top_k(config, "moe_intermediate_size") };
    grouped(config, true).with_qwen_experts(config, experts).with_mrope(config, VL_SECTIONS)
}
