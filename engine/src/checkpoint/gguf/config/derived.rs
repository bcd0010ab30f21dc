//! Settings that have no key of their own in a GGUF, and follow from other keys or from its tensors.

use serde_json::{Map, Value, json};

use super::Translation;
use super::keys::{ASSISTANT, ROPE_SCALING};
use crate::checkpoint::excerpt;

impl Translation<'_> {
    pub(super) fn sizes(&mut self) {
        let embedded = self.tensors.get("token_embd.weight").and_then(|table| table.shape.first());
        self.set(json!({ "vocab_size": embedded.map_or(self.get("vocab_size").cloned(), |&rows| Some(rows.into())) }));
        self.spellings.insert("vocab_size", "the height of token_embd.weight".into());
        // The count of blocks includes the multi-token-prediction layers. An assistant counts all of its own as such.
        if let (Some(blocks), Some(mtp_layers)) = (self.integer("block_count"), self.integer("nextn_predict_layers"))
            && self.architecture != ASSISTANT.0
        {
            self.set(json!({ "num_hidden_layers": blocks - mtp_layers }));
        }
        let key_width =
            self.integer("attention.key_length_mla").filter(|&it| it > 0).or(self.integer("attention.key_length"));
        if let (Some(key), Some(rope)) = (key_width, self.integer("rope.dimension_count")) {
            self.set(json!({ "qk_nope_head_dim": key - rope }));
        }
    }

    pub(super) fn rope_scaling(&mut self) {
        let stored = |key: &str| self.get(&format!("rope.scaling.{key}")).cloned();
        let mut scaling: Map<_, _> =
            ROPE_SCALING.iter().filter_map(|(key, name)| Some((key.to_string(), stored(name)?))).collect();
        if let Some(factor) = self.get("rope.scale_linear") {
            scaling.entry("factor").or_insert(factor.clone());
        }
        let unscaled = scaling.get("factor").is_none_or(|factor| factor.as_f64() == Some(0.0));
        let kind = stored("type").unwrap_or("linear".into());
        scaling.insert("rope_type".into(), if unscaled || kind == "none" { "default".into() } else { kind });
        scaling.entry("truncate").or_insert((self.architecture != "gpt-oss").into());
        if let Some(multiplier) = stored("yarn_log_multiplier").and_then(|it| it.as_f64()) {
            // Mistral's converter stores `mscale_all_dim` itself, and DeepSeek's a tenth of both factors.
            let (own, all) =
                if self.architecture == "mistral3" { (1.0, multiplier) } else { (multiplier / 0.1, multiplier / 0.1) };
            scaling.extend([("mscale".into(), own.into()), ("mscale_all_dim".into(), all.into())]);
        }
        let lists = [
            ("frequency_divisors", "rope_freqs.weight"),
            ("short_factor", "rope_factors_short.weight"),
            ("long_factor", "rope_factors_long.weight"),
        ];
        for (key, tensor) in lists {
            self.spellings.insert(key, tensor.into());
            scaling.extend(self.list(tensor).map(|list| (key.into(), list)));
        }
        if scaling.contains_key("long_factor") {
            scaling.insert("rope_type".into(), "longrope".into());
            scaling
                .insert("attention_factor".into(), self.get("rope.scaling.attn_factor").cloned().unwrap_or(1.into()));
        }
        // llama.cpp's key for M-RoPE's sections is the first, and the others are Ollama's.
        let sections = ["rope.dimension_sections", "rope.mrope_section", "mrope_sections"];
        if let Some((key, value)) = sections.into_iter().find_map(|key| Some((key, self.get(key)?))) {
            self.spellings.insert("mrope_section", format!("{}.{key}", self.architecture));
            scaling.insert("mrope_section".into(), value.clone());
        }
        self.set(json!({ "rope_scaling": scaling }));
    }

    pub(super) fn routing(&mut self) {
        let has_experts = self.values.contains_key("num_experts");
        let by_default =
            !matches!(self.architecture, "deepseek2" | "bailingmoe") || self.has_tensor("exp_probs_b.bias");
        let scoring = match self.get("expert_gating_func") {
            Some(function) if function == 1 => "softmax".into(),
            Some(function) if function == 2 => "sigmoid".into(),
            Some(function) if function != 0 => function.clone(),
            _ => Value::from(if by_default { "sigmoid" } else { "softmax" }),
        };
        self.spellings.insert("scoring_func", format!("{}.expert_gating_func", self.architecture));
        match self.architecture {
            "llama" if has_experts => self.set(json!({ "model_type": "mixtral" })),
            "deepseek2" if !has_experts => self.set(json!({ "model_type": "youtu" })),
            "deepseek2" if scoring == "softmax" => {
                self.set(json!({ "model_type": "deepseek_v2", "topk_method": "group_limited_greedy" }));
            }
            _ => {}
        }
        self.set(json!({ "scoring_func": scoring }));
        // The first files of Qwen2's experts have no key for either width.
        let is_qwen2 = self.architecture == "qwen2moe";
        let shared = self.shape_of("ffn_up_shexp.weight");
        if let Some(shape) = shared.filter(|_| is_qwen2 || self.get("expert_shared_feed_forward_length").is_some()) {
            // Converters differ on whether that key counts one shared expert or all of them.
            self.set(json!({ "n_shared_experts": 1, "moe_shared_expert_intermediate_size": shape.first() }));
        }
        if is_qwen2 && self.get("expert_feed_forward_length").is_none() {
            self.set(json!({ "moe_intermediate_size": self.shape_of("ffn_up_exps.weight").and_then(|it| it.get(1)) }));
        }
    }

    pub(super) fn gemma(&mut self) {
        let layers = self.blocks();
        if self.architecture == "gemma2" && self.get("attention.sliding_window").is_none() {
            self.set(json!({ "sliding_window": 4096 }));
        }
        if matches!(self.architecture, "gemma2" | "gemma3") {
            // The attention scale is not stored. It follows from the head width in every model but the 27B.
            let is_27b = layers == if self.architecture == "gemma2" { 46 } else { 62 };
            let shared_out = self.integer("embedding_length").zip(self.integer("attention.head_count"));
            let shared_out = shared_out.and_then(|(hidden, heads)| hidden.checked_div(heads)).filter(|_| is_27b);
            self.set(json!({ "query_pre_attn_scalar": shared_out.or(self.integer("attention.key_length")) }));
        }
        if !self.architecture.starts_with("gemma4") {
            return;
        }
        let of_layer = |key: &str, layer: i64| {
            self.get(key).and_then(|value| if value.is_array() { value.get(layer as usize) } else { Some(value) })
        };
        let own = |layer: i64| {
            let sliding = of_layer("attention.sliding_window_pattern", layer).is_some_and(|it| it == true || it == 1);
            // A value that is not a number will be refused, and is not worth a whole copy for each layer.
            let size =
                |key| of_layer(key, layer).map(|it| if it.is_number() { it.clone() } else { excerpt(it).into() });
            json!({
                "head_dim": size(if sliding { "attention.key_length_swa" } else { "attention.key_length" }),
                "num_key_value_heads": size("attention.head_count_kv"),
                "intermediate_size": size("feed_forward_length"),
            })
        };
        let has = |layer: i64, name: &str| self.tensors.contains_key(&format!("blk.{layer}.{name}.weight"));
        let settings = json!({
            "per_layer_config": (0..layers).map(|layer| (layer.to_string(), own(layer))).collect::<Map<_, _>>(),
            "attention_k_eq_v": (0..layers).any(|layer| has(layer, "attn_k") && !has(layer, "attn_v")),
            "enable_moe_block": self.values.contains_key("num_experts"),
            // GGUF has no key for this. Of the published models, those with per-layer inputs read pictures causally.
            "use_bidirectional_attention": (self.integer("embedding_length_per_layer_input") < Some(1)).then_some("vision"),
            "pad_token_id": self.gemma_pad_token(),
            // The frequency divisors already say which pairs are rotated.
            "rope_parameters": null,
            "rotary_dim": null,
        });
        let first = own(0);
        self.set(settings);
        self.set(first);
        self.spellings.insert("pad_token_id", "tokenizer.ggml.padding_token_id".into());
    }

    /// The token whose per-layer input a picture takes. Fine-tunes declare other tokens for padding, so its text comes first.
    fn gemma_pad_token(&self) -> Option<Value> {
        let tokens = self.metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array);
        let by_text = tokens.and_then(|tokens| tokens.iter().position(|token| token == "<pad>"));
        by_text.map(Value::from).or_else(|| self.metadata.get("tokenizer.ggml.padding_token_id").cloned())
    }

    pub(super) fn layer_patterns(&mut self) {
        let names = |flags: &[Value], yes: &str, no: &str| -> Vec<Value> {
            flags.iter().map(|flag| if flag == true || flag == 1 { yes } else { no }.into()).collect()
        };
        match self.get("attention.sliding_window_pattern") {
            Some(Value::Array(flags)) => {
                self.set(json!({ "layer_types": names(flags, "sliding_attention", "full_attention") }))
            }
            Some(period) => self.set(json!({ "sliding_window_pattern": period })),
            None => {}
        }
        if let Some(Value::Array(flags)) = self.get("attention.recurrent_layers") {
            self.set(json!({ "layer_types": names(flags, "linear_attention", "full_attention") }));
        }
        match self.get("attention.indexer.types") {
            Some(Value::Array(flags)) => self.set(json!({ "indexer_types": names(flags, "full", "shared") })),
            // GLM-5.2 was converted before that key existed, and is known by its context.
            _ if self.integer("context_length") >= Some(1 << 20) => {
                self.set(json!({ "index_topk_freq": 4, "index_skip_topk_offset": 3 }));
            }
            _ => {}
        }
        if self.architecture.starts_with("granite") {
            let has_rope = self.get("rope.scaling.finetuned") != Some(&Value::Bool(false));
            self.set(json!({ "position_embedding_type": if has_rope { "rope" } else { "nope" } }));
        }
        if self.architecture == "olmo2" && self.integer("attention.sliding_window") > Some(0) {
            self.set(json!({ "model_type": "olmo3" }));
        }
    }
}
