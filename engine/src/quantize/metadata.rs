//! Restates a [`Spec`] in the keys of its GGUF architecture. It is the reverse of `checkpoint/gguf/config`.

use serde_json::{Value, json};

use super::architectures::Architecture;
use crate::backend::Scoring;
use crate::checkpoint::Config;
use crate::checkpoint::gguf::Metadata;
use crate::checkpoint::gguf::config::keys::{EQUIVALENT_KEYS, ROPE_SCALING};
use crate::family::{
    AttentionKind, AttentionSpec, FeedForward, Grouped, LayerSpec, Mixer, RopeSpec, SharedExpertKind, Spec,
};

/// The sections of M-RoPE in Qwen3.5 and Qwen3-VL, for a config that leaves them out.
const QWEN35_SECTIONS: [u32; 4] = [11, 11, 10, 0];
const QWEN3_VL_SECTIONS: [u32; 4] = [24, 20, 20, 0];
/// The divisor of a frequency that is zero.
const UNROTATED: f32 = 1e30;

/// A model's keys, and the tensors of factors that describe its RoPE.
pub struct Description {
    pub metadata: Metadata,
    pub rope_tensors: Vec<(&'static str, Vec<f32>)>,
}

/// `mtp_layers` counts the layers of a draft head, which follow the model's own.
pub fn describe(architecture: Architecture, spec: &Spec, config: &Config, mtp_layers: usize) -> Description {
    let config = config.with_nested("text_config").with_nested("rope_parameters");
    let config = &config.with_nested("full_attention").with_nested("rope_scaling");
    let out = Description { metadata: Metadata::new(), rope_tensors: Vec::new() };
    let mut writer = Writer { architecture, spec, config, out };
    writer.sizes(mtp_layers);
    writer.attention();
    writer.windows();
    writer.rope();
    writer.feed_forward();
    writer.recurrent_layers(mtp_layers);
    writer.out
}

struct Writer<'a> {
    architecture: Architecture,
    spec: &'a Spec,
    /// The config, with the keys of the text model and of its full layers' RoPE at the top level.
    config: &'a Config<'a>,
    out: Description,
}

fn attention_of(layer: &LayerSpec) -> Option<(AttentionSpec, Grouped)> {
    match layer.mixer {
        Mixer::Attention(it @ AttentionSpec { kind: AttentionKind::Grouped(heads), .. }) => Some((it, heads)),
        _ => None,
    }
}

/// One number if all layers have the same, and otherwise a list.
fn by_layer(sizes: Vec<usize>) -> Value {
    if sizes.iter().all(|&size| size == sizes[0]) { sizes[0].into() } else { sizes.into() }
}

/// The base of RoPE's frequencies, to four digits. Configs leave it out where it is the family's default.
fn base_of(rope: &RopeSpec) -> Option<f64> {
    let ratio = f64::from(*rope.frequencies.first()?) / f64::from(*rope.frequencies.get(1)?);
    format!("{:.3e}", ratio.powi(rope.frequencies.len() as i32)).parse().ok().filter(|it: &f64| it.is_finite())
}

impl<'a> Writer<'a> {
    /// Sets one of the architecture's keys, unless `value` is null.
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.out.metadata.insert(format!("{}.{key}", self.architecture.0), value);
        }
    }

    /// Sets the keys that mean the same as these keys of `config.json`.
    fn restate(&mut self, settings: Value) {
        for (key, value) in settings.as_object().into_iter().flatten() {
            let equivalent = EQUIVALENT_KEYS.iter().find(|it| it.0 == key).expect("the key has an equivalent");
            self.set(equivalent.1, value.clone());
        }
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.config.get(key)?.as_f64()
    }

    fn count(&self, key: &str) -> Option<usize> {
        self.number(key).map(|it| it as usize)
    }

    fn attentions(&self) -> impl Iterator<Item = (AttentionSpec, Grouped)> + use<'a> {
        self.spec.layers.iter().filter_map(attention_of)
    }

    /// The attention that the plain keys describe: that of a layer without a sliding window, if there is one.
    fn main_attention(&self) -> Option<(AttentionSpec, Grouped)> {
        self.attentions().min_by_key(|(it, _)| (it.rope.is_none(), it.window.is_some()))
    }

    fn sliding_attention(&self) -> Option<(AttentionSpec, Grouped)> {
        self.attentions().find(|(it, _)| it.window.is_some())
    }

    fn sizes(&mut self, mtp_layers: usize) {
        let spec = self.spec;
        let context = self.count("max_position_embeddings").unwrap_or(usize::MAX).min(spec.context_limit);
        self.restate(json!({
            "num_hidden_layers": spec.layers.len() + mtp_layers,
            "num_nextn_predict_layers": (mtp_layers > 0).then_some(mtp_layers),
            "max_position_embeddings": context,
            "hidden_size": spec.hidden,
            "final_logit_softcapping": spec.logit_cap,
        }));
        self.set("attention.layer_norm_rms_epsilon", spec.norm_epsilon);
        if self.architecture.is("nemotron_h") {
            self.set("attention.layer_norm_epsilon", spec.norm_epsilon);
        }
        self.set("vocab_size", spec.vocabulary);
        if self.architecture.is("granite") {
            self.restate(json!({
                "embedding_multiplier": spec.embedding_scale,
                "residual_multiplier": spec.residual_scale,
                "logits_scaling": spec.logit_divisor,
            }));
        }
        if self.architecture.is("gemma4") {
            let sharing = self.attentions().filter(|(_, heads)| heads.shares_cache_of.is_some()).count();
            let width = spec.per_layer_width.unwrap_or(0);
            self.restate(json!({ "num_kv_shared_layers": sharing, "hidden_size_per_layer_input": width }));
        }
        if self.architecture.is("qwen3vl") {
            let vision = self.config.get("vision_config").and_then(|it| it["deepstack_visual_indexes"].as_array());
            self.set("n_deepstack_layers", vision.map_or(0, Vec::len));
        }
    }

    fn attention(&mut self) {
        let Some((main, heads)) = self.main_attention() else { return };
        let absent = if self.architecture.lists_key_heads() { 0 } else { heads.kv_heads };
        let key_heads = self.spec.layers.iter().map(|it| attention_of(it).map_or(absent, |(_, it)| it.kv_heads));
        self.restate(json!({
            "num_attention_heads": main.heads,
            "num_key_value_heads": by_layer(key_heads.collect()),
            "head_dim": heads.head_width,
            "v_head_dim": heads.head_width,
            "attn_logit_softcapping": main.soft_cap,
            "attention_multiplier": self.architecture.is("granite").then_some(main.scale),
            "llama_4_scaling_beta": self.spec.attention_temperature.map(|it| it.beta),
        }));
        if self.architecture.is("smollm3") {
            let rotated: Vec<_> = self.attentions().map(|(it, _)| it.rope.is_some()).collect();
            self.restate(json!({ "no_rope_layers": rotated }));
        }
    }

    fn windows(&mut self) {
        let Some((sliding, heads)) = self.sliding_attention() else {
            return self.restate(json!({ "sliding_window": self.architecture.is("phi3").then_some(0) }));
        };
        self.restate(json!({ "sliding_window": sliding.window }));
        let slides: Vec<_> = self.attentions().map(|(it, _)| it.window.is_some()).collect();
        let has_period = |period: usize| (1..).zip(&slides).all(|(layer, &slides)| slides == (layer % period != 0));
        let is_implied = match self.architecture.0 {
            "gemma2" => has_period(2),
            "gemma3" => has_period(6),
            "phi3" => slides.iter().all(|&slides| slides),
            _ => false,
        };
        if !is_implied {
            self.set("attention.sliding_window_pattern", slides);
        }
        let own_rope = sliding.rope.filter(|_| self.spec.ropes.len() > 1);
        let Some(rope) = own_rope.map(|index| &self.spec.ropes[index]) else { return };
        self.restate(json!({ "rope_local_base_freq": base_of(rope) }));
        if self.architecture.is("gemma4") {
            self.set("attention.key_length_swa", heads.head_width);
            self.set("attention.value_length_swa", heads.head_width);
            self.set("rope.dimension_count_swa", 2 * rope.frequencies.len());
        }
    }

    fn rope(&mut self) {
        let rope = self.main_attention().and_then(|(it, _)| it.rope).map(|index| &self.spec.ropes[index]);
        // The files of Granite and Nemotron say with this key whether they have RoPE at all.
        if self.architecture.0 == "granitehybrid" || rope.is_none() {
            self.set("rope.scaling.finetuned", rope.is_some());
        }
        let Some(rope) = rope else { return };
        let pairs = rope.frequencies.len();
        let base = self.number("rope_theta").or(base_of(rope)).unwrap_or(10_000.0);
        self.restate(json!({ "rope_theta": base, "rotary_dim": 2 * pairs }));
        if self.architecture.has_rope_sections() {
            self.rope_sections(pairs);
        }
        let divisors = |frequencies: &[f32]| -> Vec<f32> {
            let plain = |pair: usize| base.powf(-(pair as f64) / pairs as f64) as f32;
            frequencies.iter().enumerate().map(|(pair, frequency)| (plain(pair) / frequency).min(UNROTATED)).collect()
        };
        let kind = self.config.get(self.config.any_of(&["rope_type", "type"])).and_then(Value::as_str);
        let original_context = self.count("original_max_position_embeddings");
        match (&rope.long, kind) {
            (Some((original_context, long)), _) if self.architecture.is("phi3") => {
                self.set("rope.scaling.original_context_length", *original_context);
                self.set("rope.scaling.attn_factor", rope.magnitude);
                self.out.rope_tensors.push(("rope_factors_long.weight", divisors(long)));
                self.out.rope_tensors.push(("rope_factors_short.weight", divisors(&rope.frequencies)));
            }
            (None, Some(kind @ ("linear" | "yarn"))) => self.rope_scaling(kind),
            _ if self.architecture.is("phi3") => self.set("rope.scaling.original_context_length", original_context),
            _ => {
                let divisors = divisors(&rope.frequencies);
                let is_needed = self.architecture.is("gemma4") || divisors.iter().any(|it| (it - 1.0).abs() > 1e-5);
                if is_needed && self.architecture.has_rope_divisors() {
                    self.out.rope_tensors.push(("rope_freqs.weight", divisors));
                }
            }
        }
    }

    fn rope_sections(&mut self, pairs: usize) {
        let declared = self.config.get("mrope_section").and_then(|it| serde_json::from_value(it.clone()).ok());
        let mut sections: Vec<u32> = match declared {
            Some(declared) => declared,
            None if self.architecture.is("qwen35") => QWEN35_SECTIONS.into(),
            None if self.architecture.is("qwen3vl") => QWEN3_VL_SECTIONS.into(),
            None => vec![pairs as u32],
        };
        sections.resize(4, 0);
        self.set("rope.dimension_sections", sections);
    }

    fn rope_scaling(&mut self, kind: &str) {
        self.set("rope.scaling.type", kind);
        for (key, stored) in ROPE_SCALING {
            let value = match key {
                "factor" => self.number(key).into(),
                _ if kind != "yarn" => Value::Null,
                "original_max_position_embeddings" => self.count(key).or(self.count("max_position_embeddings")).into(),
                "truncate" => self.config.get(key).map(|_| self.config.flag(key)).into(),
                _ => self.number(key).into(),
            };
            self.set(&format!("rope.scaling.{stored}"), value);
        }
        if self.architecture.is("mistral3") {
            self.set("rope.scaling.yarn_log_multiplier", self.number("mscale_all_dim"));
        }
    }

    fn feed_forward(&mut self) {
        let (layers, is_nemotron) = (&self.spec.layers, self.architecture.is("nemotron_h"));
        let dense_width = |layer: &LayerSpec| match layer.feed_forward {
            FeedForward::Dense { width } => Some(width),
            FeedForward::Experts(it) if it.shared_kind == SharedExpertKind::Normed => Some(it.shared_width),
            FeedForward::Experts(it) if is_nemotron => Some(it.width),
            FeedForward::Experts(_) => None,
            FeedForward::None => Some(0),
        };
        let widths: Vec<_> = layers.iter().filter_map(dense_width).collect();
        let leading_dense = widths.len();
        let width = if widths.is_empty() { self.count("intermediate_size").into() } else { by_layer(widths) };
        self.restate(json!({ "intermediate_size": width }));

        let experts_of =
            |layer: &LayerSpec| if let FeedForward::Experts(it) = layer.feed_forward { Some(it) } else { None };
        let Some(experts) = layers.iter().find_map(experts_of) else { return };
        // In these architectures the experts have the width of a dense MLP.
        let has_own_width = !self.architecture.is("llama") && !self.architecture.is("granite");
        self.restate(json!({
            "num_experts": experts.count,
            "num_experts_per_tok": experts.routing.chosen,
            "moe_intermediate_size": has_own_width.then_some(experts.width),
            "moe_latent_size": experts.latent_width,
        }));
        if experts.shared_width > 0 && experts.shared_kind != SharedExpertKind::Normed {
            self.set("expert_shared_feed_forward_length", experts.shared_width);
        }
        if self.architecture.is("lfm2") {
            self.set("expert_gating_func", if experts.routing.scoring == Scoring::Sigmoid { 2 } else { 1 });
            self.restate(json!({ "first_k_dense_replace": leading_dense }));
        }
        if is_nemotron {
            self.restate(json!({
                "n_shared_experts": 1,
                "norm_topk_prob": experts.routing.normalize,
                "routed_scaling_factor": experts.routing.scale,
                "n_group": self.count("n_group"),
                "topk_group": self.count("topk_group"),
            }));
        }
    }

    fn recurrent_layers(&mut self, mtp_layers: usize) {
        let is_recurrent = |layer: &LayerSpec| !matches!(layer.mixer, Mixer::Attention(_) | Mixer::None);
        match self.spec.layers.iter().find(|layer| is_recurrent(layer)).map(|layer| layer.mixer) {
            Some(Mixer::DeltaNet(delta)) => {
                let mut recurrent: Vec<_> = self.spec.layers.iter().map(is_recurrent).collect();
                self.restate(json!({
                    "linear_conv_kernel_dim": delta.conv_width,
                    "linear_num_key_heads": delta.key_heads,
                    "linear_key_head_dim": delta.key_width,
                    "linear_num_value_heads": delta.value_heads,
                    "full_attention_interval": self.count("full_attention_interval").unwrap_or(4),
                }));
                self.set("ssm.inner_size", delta.value_heads * delta.value_width);
                recurrent.resize(recurrent.len() + mtp_layers, false);
                self.set("attention.recurrent_layers", recurrent);
            }
            Some(Mixer::Mamba(mamba)) => {
                self.restate(json!({
                    "mamba_d_conv": mamba.conv_width,
                    "mamba_n_groups": mamba.groups,
                    "mamba_d_state": mamba.state_size,
                    "mamba_n_heads": mamba.heads,
                }));
                self.set("ssm.inner_size", mamba.heads * mamba.head_width);
            }
            Some(Mixer::ShortConv(conv)) => self.restate(json!({ "conv_L_cache": conv.conv_width })),
            _ => {}
        }
    }
}
