//! DeepSeek's models, and the others that have their multi-head latent attention.

use serde_json::json;

use super::common::{HEAD_LIMIT, attention, skeleton};
use super::experts;
use super::rope::Rope;
use super::spec::{AttentionKind, ExpertSpec, IndexerSpec, Latent, Sparse, Spec};
use crate::backend::{Gating, GroupScore, Pairing};
use crate::checkpoint::Config;

/// The limit on the routed experts' SiLU. Without it, their products pass the range of f16.
const SILU_CLIP: f32 = 100.0;

fn latent(config: &Config) -> Spec {
    let config = &config.with_defaults(json!({ "rope_interleave": true, "q_lora_rank": 1536 }));
    let latent = Latent {
        query_rank: config.optional_size("q_lora_rank"),
        rank: config.size("kv_lora_rank"),
        nope_width: config.size_up_to("qk_nope_head_dim", HEAD_LIMIT),
        rope_width: config.size_up_to("qk_rope_head_dim", HEAD_LIMIT),
        value_width: config.size_up_to("v_head_dim", HEAD_LIMIT),
    };
    if latent.rope_width % 2 == 1 && !config.findings.has_errors() {
        config.reject("qk_rope_head_dim", "even");
    }
    let rope = Rope::read(config);
    let scale = ((latent.nope_width + latent.rope_width) as f32).powf(-0.5) * rope.latent_scale();
    skeleton(config, attention(config, scale, AttentionKind::Latent(latent)), rope.spec(latent.rope_width))
}

pub fn youtu(config: &Config) -> Spec {
    latent(&config.with_defaults(json!({ "tie_word_embeddings": true, "max_position_embeddings": 131072 })))
        .with_dense_mlps(config)
}

pub fn deepseek_v2(config: &Config) -> Spec {
    let groups = config.choice("topk_method", &[("greedy", None), ("group_limited_greedy", Some(GroupScore::Best))]);
    let experts = experts::with_shared(&config.with_defaults(json!({ "n_shared_experts": 2 })), groups.flatten());
    latent(config).with_dense_prefix(config, experts)
}

pub fn deepseek_v3(config: &Config) -> Spec {
    let config = &config.with_defaults(json!({
        "n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "max_position_embeddings": 4096,
    }));
    let experts = ExpertSpec { gating: Gating::ClippedSilu { limit: SILU_CLIP }, ..experts::v3(config) };
    latent(config).with_dense_prefix(config, experts).with_mtp_head()
}

pub fn kimi_vl(config: &Config) -> Spec {
    deepseek_v3(&config.with_nested("text_config"))
}

pub fn deepseek_v32(config: &Config) -> Spec {
    deepseek_v3(config).with_indexers(config, Pairing::Halves, |_| true)
}

impl Spec {
    /// Makes attention sparse. The layers for which `own` is true have an indexer; the rest reuse the last one's
    /// selection. The MTP head has an indexer of its own.
    pub(super) fn with_indexers(self, config: &Config, pairing: Pairing, own: impl Fn(usize) -> bool) -> Self {
        let config = &config.with_defaults(json!({ "index_topk": 2048 }));
        let indexer = IndexerSpec {
            heads: config.size_up_to("index_n_heads", HEAD_LIMIT),
            head_width: config.size_up_to("index_head_dim", HEAD_LIMIT),
            top_k: config.size("index_topk"),
            pairing,
        };
        if indexer.head_width < 2 * self.ropes[0].frequencies.len() {
            config.reject("index_head_dim", "at least qk_rope_head_dim");
        }
        if !own(0) {
            config.reject(
                config.any_of(&["indexer_types", "index_topk_pattern", "index_skip_topk_offset"]),
                "such that the first layer has an indexer",
            );
        }
        self.with_attention(|index, it| {
            it.sparse = Some(if own(index) { Sparse::Own(indexer) } else { Sparse::Shared })
        })
        .with_mtp_head()
    }
}
