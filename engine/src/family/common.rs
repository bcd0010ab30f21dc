//! The parts that most families share: the config keys of Llama, grouped-query attention, dense MLPs and sliding windows.

use serde_json::json;

use super::rope::Rope;
use super::spec::{AttentionKind, AttentionSpec, FeedForward, Grouped, LayerSpec, Mixer, RopeSpec, Spec};
use crate::backend::Gating;
use crate::checkpoint::Config;

pub const LAYER_LIMIT: usize = 1024;
const VOCABULARY_LIMIT: usize = 1 << 22;
pub const HEAD_LIMIT: usize = 4096;

/// The language model's part of a config that may be multimodal. Either part may say that the embedding is tied.
pub fn text_config<'a>(config: &Config<'a>) -> Config<'a> {
    let text = config.with_nested("text_config");
    if config.flag("tie_word_embeddings") { text.with(json!({ "tie_word_embeddings": true })) } else { text }
}

/// The kernel width of a mixer's causal convolution.
pub fn conv_width(config: &Config, key: &str, default: usize) -> usize {
    config.count_in(key, 2..=64).unwrap_or(default)
}

pub fn gating(config: &Config) -> Gating {
    let choices = [("silu", Gating::Silu), ("swish", Gating::Silu), ("gelu_pytorch_tanh", Gating::Gelu)];
    config.choice(config.any_of(&["hidden_activation", "hidden_act"]), &choices).unwrap_or(Gating::Silu)
}

/// Causal attention over all earlier tokens, with the spec's first RoPE.
pub fn attention(config: &Config, scale: f32, kind: AttentionKind) -> AttentionSpec {
    let (heads, bias) = (config.size_up_to("num_attention_heads", HEAD_LIMIT), config.flag("attention_bias"));
    AttentionSpec {
        heads,
        scale,
        soft_cap: None,
        input_bias: bias,
        output_bias: bias,
        sinks: false,
        window: None,
        two_way_pictures: false,
        rope: Some(0),
        sparse: None,
        kind,
    }
}

/// A spec with the same `attention` in every layer. The caller fills in the MLPs.
pub fn skeleton(config: &Config, attention: AttentionSpec, rope: RopeSpec) -> Spec {
    let layer = LayerSpec { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense { width: 0 } };
    Spec {
        vocabulary: config.size_up_to("vocab_size", VOCABULARY_LIMIT),
        hidden: config.size("hidden_size"),
        context_limit: Rope::read(config).context_limit(),
        norm_epsilon: config.number("rms_norm_eps").unwrap_or(1e-6) as f32,
        norm_offset: 0.0,
        pre_norms: true,
        post_norms: false,
        tied: config.flag("tie_word_embeddings"),
        normalize_head: false,
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_divisor: 1.0,
        logit_cap: None,
        ropes: vec![rope],
        attention_temperature: None,
        gating: gating(config),
        gated_mlps: true,
        mlp_bias: config.flag("mlp_bias"),
        per_layer_width: None,
        pad_token: 0,
        layer_scales: false,
        diffusion: None,
        layers: vec![layer; config.size_up_to("num_hidden_layers", LAYER_LIMIT)],
        trailing_layers_are_mtp: config.count("num_nextn_predict_layers") > Some(0),
        mtp_layer: None,
    }
}

pub fn grouped_heads(config: &Config, qk_norm: bool) -> Grouped {
    let heads = config.size_up_to("num_attention_heads", HEAD_LIMIT);
    let kv_heads = config.optional_size("num_key_value_heads").unwrap_or(heads);
    if !config.findings.has_errors() && !heads.is_multiple_of(kv_heads) {
        config.reject("num_key_value_heads", format!("a divisor of the {heads} attention heads"));
    }
    let head_width = config.count_in("head_dim", 2..=HEAD_LIMIT).unwrap_or(config.size("hidden_size") / heads);
    if !config.findings.has_errors() && head_width > HEAD_LIMIT {
        config.reject("hidden_size", format!("at most {HEAD_LIMIT} for each of the {heads} attention heads"));
    }
    Grouped { kv_heads, head_width: head_width.min(HEAD_LIMIT), qk_norm, ..Grouped::default() }
}

/// A [`skeleton`] with grouped-query attention.
pub fn grouped(config: &Config, qk_norm: bool) -> Spec {
    let (heads, rope) = (grouped_heads(config, qk_norm), Rope::read(config));
    let attention = attention(config, (heads.head_width as f32).powf(-0.5), AttentionKind::Grouped(heads));
    skeleton(config, attention, rope.spec(rope.width(heads.head_width)))
}

impl Spec {
    pub(super) fn with_dense_mlps(mut self, config: &Config) -> Self {
        let width = config.size("intermediate_size");
        self.layers.iter_mut().for_each(|layer| layer.feed_forward = FeedForward::Dense { width });
        self
    }

    /// Gives `sliding_window` to the layers that `layer_types` lists, or else to those for which `slides` is true.
    pub(super) fn with_windows(self, config: &Config, slides: impl Fn(usize) -> bool) -> Self {
        let window = config.count_in("sliding_window", 1..=1 << 30);
        let kinds = [("sliding_attention", true), ("full_attention", false)];
        let listed = config.layer_choices("layer_types", self.layers.len(), &kinds);
        self.with_attention(|index, attention| {
            attention.window = window.filter(|_| listed.as_ref().map_or(slides(index), |it| it[index]));
        })
    }
}
