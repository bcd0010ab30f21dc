//! Qwen3.5: gated DeltaNet layers, with full attention every few layers.

use serde_json::json;

use super::common::{HEAD_LIMIT, grouped};
use super::experts;
use super::spec::{AttentionKind, DeltaNetSpec, ExpertSpec, Mixer, SharedExpertKind, Spec};
use crate::checkpoint::Config;

fn text_config<'a>(config: &Config<'a>) -> Config<'a> {
    config.with_nested("text_config").with_defaults(json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768, "linear_conv_kernel_dim": 4,
    }))
}

fn hybrid(config: &Config) -> Spec {
    let delta = DeltaNetSpec {
        key_heads: config.size_up_to("linear_num_key_heads", HEAD_LIMIT),
        key_width: config.size_up_to("linear_key_head_dim", HEAD_LIMIT),
        value_heads: config.size_up_to("linear_num_value_heads", HEAD_LIMIT),
        value_width: config.size_up_to("linear_value_head_dim", HEAD_LIMIT),
        conv_width: config.count_in("linear_conv_kernel_dim", 2..=64).unwrap_or(4),
    };
    if !config.findings.has_errors() && !delta.value_heads.is_multiple_of(delta.key_heads) {
        config.reject("linear_num_value_heads", "a multiple of linear_num_key_heads");
    }
    let mut spec = grouped(config, true).with_attention(|_, attention| {
        if let AttentionKind::Grouped(heads) = &mut attention.kind {
            heads.output_gate = true;
        }
    });
    let kinds = [("linear_attention", true), ("full_attention", false)];
    let listed = config.layer_choices("layer_types", spec.layers.len(), &kinds);
    let period = config.optional_size("full_attention_interval").unwrap_or(4);
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if listed.as_ref().map_or(!(index + 1).is_multiple_of(period), |it| it[index]) {
            layer.mixer = Mixer::DeltaNet(delta);
        }
    }
    Spec { norm_offset: 1.0, ..spec }
}

pub fn qwen3_5(config: &Config) -> Spec {
    let config = &text_config(config);
    hybrid(config).with_dense_mlps(config).with_mtp_head()
}

pub fn qwen3_5_moe(config: &Config) -> Spec {
    let config = &text_config(config);
    let shared_width =
        config.size(config.any_of(&["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"]));
    let experts = ExpertSpec {
        shared_width,
        shared_kind: SharedExpertKind::Gated,
        ..experts::top_k(config, "moe_intermediate_size")
    };
    hybrid(config).with_experts(config, experts, |_| true).with_mtp_head()
}
