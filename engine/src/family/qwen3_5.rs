//! Qwen3-Next and Qwen3.5: gated DeltaNet layers, with full attention every few layers.

use serde_json::json;

use super::common::{HEAD_LIMIT, conv_width, grouped};
use super::qwen::with_gated_shared_expert;
use super::spec::{DeltaNetSpec, Mixer, Spec};
use crate::checkpoint::Config;

const SECTIONS: [usize; 2] = [11, 10];

fn text_config<'a>(config: &Config<'a>) -> Config<'a> {
    config.with_nested("text_config").with_defaults(json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
    }))
}

fn hybrid(config: &Config, by_key_head: bool) -> Spec {
    let delta = DeltaNetSpec {
        key_heads: config.size_up_to("linear_num_key_heads", HEAD_LIMIT),
        key_width: config.size_up_to("linear_key_head_dim", HEAD_LIMIT),
        value_heads: config.size_up_to("linear_num_value_heads", HEAD_LIMIT),
        value_width: config.size_up_to("linear_value_head_dim", HEAD_LIMIT),
        conv_width: conv_width(config, "linear_conv_kernel_dim", 4),
        by_key_head,
    };
    if !config.findings.has_errors() && !delta.value_heads.is_multiple_of(delta.key_heads) {
        config.reject("linear_num_value_heads", "a multiple of linear_num_key_heads");
    }
    let spec = grouped(config, true).with_grouped(|heads| heads.output_gate = true);
    let kinds = [("linear_attention", true), ("full_attention", false)];
    let listed = config.layer_choices("layer_types", spec.layers.len(), &kinds);
    let period = config.optional_size("full_attention_interval").unwrap_or(4);
    let is_linear = |layer: usize| listed.as_ref().map_or(!(layer + 1).is_multiple_of(period), |it| it[layer]);
    Spec { norm_offset: 1.0, ..spec.with_mixer(Mixer::DeltaNet(delta), is_linear) }
}

pub fn qwen3_next(config: &Config) -> Spec {
    let config = &text_config(config).with_defaults(json!({ "norm_topk_prob": true }));
    hybrid(config, true).with_qwen_experts(config, with_gated_shared_expert(config)).with_mtp_head()
}

pub fn qwen3_5(config: &Config) -> Spec {
    let config = &text_config(config);
    hybrid(config, false).with_dense_mlps(config).with_mrope(config, SECTIONS).with_mtp_head()
}

pub fn qwen3_5_moe(config: &Config) -> Spec {
    let config = &text_config(config);
    let spec = hybrid(config, false).with_experts(config, with_gated_shared_expert(config), |_| true);
    spec.with_mrope(config, SECTIONS).with_mtp_head()
}
