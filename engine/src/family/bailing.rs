use serde_json::json;

use super::experts;
use super::llama::grouped;
use super::spec::Spec;
use crate::checkpoint::Config;
use crate::kernels::GroupScore;

pub fn bailing_moe(config: &Config) -> Spec {
    let config = &config.with_defaults(json!({ "moe_router_enable_shared_expert": true }));
    let bias = config.flag("use_bias");
    let mut experts = experts::with_shared(config, Some(GroupScore::BestTwo));
    experts.expert_bias = bias;
    experts.routing.normalize &= experts.routing.chosen > 1;
    if !config.flag("moe_router_enable_shared_expert") {
        experts.shared_width = 0;
    }
    let biases = (config.flag("use_qkv_bias"), bias);
    let spec =
        grouped(config, config.flag("use_qk_norm")).with_attention(|_, it| (it.input_bias, it.output_bias) = biases);
    Spec { mlp_bias: bias, normalize_head: config.flag("norm_head"), ..spec.with_dense_prefix(config, experts) }
}
