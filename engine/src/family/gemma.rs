//! Gemma 2, 3 and 4. From Gemma 3 on, sliding-window layers and full layers each have their own RoPE, and in Gemma 4 their
//! own head sizes.

use serde_json::{Value, json};

use super::common::{HEAD_LIMIT, attention, grouped, grouped_heads, skeleton};
use super::experts;
use super::rope::Rope;
use super::spec::{
    AssistantSpec, AttentionKind, AttentionSpec, ExpertSpec, FeedForward, Grouped, Mixer, RopeSpec, SharedExpertKind,
    Spec,
};
use crate::checkpoint::Config;

fn text_config<'a>(config: &Config<'a>) -> Config<'a> {
    let config = config.with_nested("text_config").with_defaults(json!({
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
    }));
    if config.get("use_bidirectional_attention").is_some_and(|it| it == true || it == "all") {
        config.reject("use_bidirectional_attention", "off: such a model embeds text, and cannot answer");
    }
    config
}

/// The RoPE of one kind of layer. `rope_theta` belongs to the full layers.
fn rope(config: &Config, sliding: bool, head_width: usize) -> RopeSpec {
    let rope = match sliding {
        true => Rope::of_sliding_layers(config, json!({ "rope_theta": config.positive("rope_local_base_freq") })),
        false => Rope::of_full_layers(&config.with_defaults(json!({ "rope_theta": 1e6 }))),
    };
    rope.spec(rope.width(head_width))
}

/// What every Gemma adds to a `spec` that has its attention.
fn with_gemma_layers(spec: Spec, config: &Config) -> Spec {
    let period =
        config.optional_size(config.any_of(&["sliding_window_pattern", "_sliding_window_pattern"])).unwrap_or(6);
    let spec = spec.with_windows(config, |layer| !(layer + 1).is_multiple_of(period)).with_dense_mlps(config);
    Spec {
        post_norms: true,
        embedding_scale: (spec.hidden as f32).sqrt(),
        logit_cap: config.positive("final_logit_softcapping").map(|cap| cap as f32),
        ..spec
    }
}

pub fn gemma2(config: &Config) -> Spec {
    let config = &text_config(&config.with_defaults(json!({
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "max_position_embeddings": 8192,
    })));
    let scale = config.factor("query_pre_attn_scalar").powf(-0.5);
    let soft_cap = config.positive("attn_logit_softcapping").map(|cap| cap as f32);
    let spec = grouped(config, false).with_attention(|_, it| (it.scale, it.soft_cap) = (scale, soft_cap));
    Spec { norm_offset: 1.0, ..with_gemma_layers(spec, config) }
}

/// What Gemma 3 and 4 share. The spec's first RoPE is that of the sliding-window layers.
fn gemma(config: &Config, scale: f32) -> Spec {
    if config.get("attn_logit_softcapping").is_some() {
        config.reject("attn_logit_softcapping", "null");
    }
    let heads = grouped_heads(config, true);
    let attention = attention(config, scale, AttentionKind::Grouped(heads));
    with_gemma_layers(skeleton(config, attention, rope(config, true, heads.head_width)), config)
}

pub fn gemma3(config: &Config) -> Spec {
    let defaults = json!({ "vocab_size": 262208, "query_pre_attn_scalar": 256, "sliding_window": 4096 });
    let config = &text_config(config).with_defaults(defaults);
    let mut spec = gemma(config, config.factor("query_pre_attn_scalar").powf(-0.5));
    spec.ropes.push(rope(config, false, grouped_heads(config, true).head_width));
    let spec = spec.with_attention(|_, it| {
        it.rope = Some(usize::from(it.window.is_none()));
        it.two_way_pictures = true;
    });
    Spec { norm_offset: 1.0, ..spec }
}

/// The config with one layer's own settings laid over it.
fn layer_config<'a>(config: &Config<'a>, layer: usize, sliding: bool) -> Config<'a> {
    let Some(listed) = config.read("per_layer_config", "an object", Value::as_object) else {
        let kv_heads = config.flag("attention_k_eq_v").then(|| config.optional_size("num_global_key_value_heads"));
        let kv_heads = kv_heads.flatten().or(config.optional_size("num_key_value_heads"));
        let head_width = config.count_in("global_head_dim", 2..=HEAD_LIMIT);
        let full = json!({ "head_dim": head_width, "num_key_value_heads": kv_heads });
        return config.with(if sliding { Value::Null } else { full });
    };
    // The layers' numbers may be padded with zeros.
    config.with((1..=4).find_map(|width| listed.get(&format!("{layer:0width$}"))).cloned().unwrap_or_default())
}

pub fn gemma4(config: &Config) -> Spec {
    let config = &text_config(config).with_defaults(json!({
        "vocab_size": 262144, "sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
        "rope_parameters": { "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 } },
    }));
    let mut spec = gemma(config, 1.0);
    let last = spec.layers.len() - 1;
    let first_sharing = last + 1 - config.count_in("num_kv_shared_layers", 0..=last).unwrap_or(0);
    let experts = config.flag("enable_moe_block").then(|| experts::top_k(config, "moe_intermediate_size"));

    // For each kind of layer so far: whether it has a sliding window, its head sizes, and the last such layer with a KV
    // cache of its own.
    let mut kinds: Vec<(bool, (usize, usize), Option<usize>)> = Vec::new();
    spec.ropes.clear();
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let Mixer::Attention(plain) = layer.mixer else { continue };
        let (sliding, shares) = (plain.window.is_some() && index < last, index >= first_sharing);
        let own = &layer_config(config, index, sliding);
        let heads = grouped_heads(own, true);
        let sizes = (heads.kv_heads, heads.head_width);
        let kind = kinds.iter().position(|it| (it.0, it.1) == (sliding, sizes)).unwrap_or_else(|| {
            kinds.push((sliding, sizes, None));
            spec.ropes.push(rope(config, sliding, heads.head_width));
            kinds.len() - 1
        });
        if !shares {
            kinds[kind].2 = Some(index);
        } else if kinds[kind].2.is_none() {
            config.reject("num_kv_shared_layers", "such that each kind of layer has one with keys of its own");
        }
        let values_from_keys = !sliding && config.flag("attention_k_eq_v");
        let heads =
            Grouped { value_norm: true, values_from_keys, shares_cache_of: kinds[kind].2.filter(|_| shares), ..heads };
        let (window, kind, rope) = (plain.window.filter(|_| sliding), AttentionKind::Grouped(heads), Some(kind));
        let two_way_pictures = sliding && config.get("use_bidirectional_attention").is_some_and(|it| it == "vision");
        layer.mixer = Mixer::Attention(AttentionSpec { window, two_way_pictures, rope, kind, ..plain });

        let width = own.size("intermediate_size") * if shares && config.flag("use_double_wide_mlp") { 2 } else { 1 };
        let beside = |experts| {
            FeedForward::Experts(ExpertSpec { shared_width: width, shared_kind: SharedExpertKind::Normed, ..experts })
        };
        layer.feed_forward = experts.map_or(FeedForward::Dense { width }, beside);
    }
    Spec {
        per_layer_width: config.count("hidden_size_per_layer_input").filter(|&it| it > 0),
        pad_token: config.count_in("pad_token_id", 0..=spec.vocabulary.saturating_sub(1)).unwrap_or(0) as u32,
        layer_scales: true,
        ..spec
    }
}

/// The Gemma 4 that has no encoders for images and sound.
pub fn gemma4_unified(config: &Config) -> Spec {
    gemma4(&config.with_defaults(json!({
        "sliding_window": 1024, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144,
        "use_bidirectional_attention": "vision",
    })))
}

/// No layer of an assistant has keys of its own, whatever `num_kv_shared_layers` says.
pub fn gemma4_assistant(config: &Config) -> AssistantSpec {
    let own = config.with_nested("text_config").with(json!({
        "text_config": null, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0,
    }));
    AssistantSpec { spec: gemma4(&own), target_hidden: config.size("backbone_hidden_size") }
}
