//! The built-in models: one for each kind of layer and of weights. They are made from seeded random numbers, and written
//! as the files that a download would give. Their widths are those that the fast GPU kernels take.

use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use sconce_engine::Control;
use sconce_engine::quantize::{Conversion, Mix};
use sconce_protocol::{Diagnostic, Event, Sampling};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::tensors::{AFFINE_GROUP, Tensors};
use crate::files::write_failed;

const HIDDEN: usize = 256;
const MLP_WIDTH: usize = 512;
const VOCABULARY: usize = 384;
const EXPERTS: usize = 8;
const LORA_RANK: usize = 16;
/// The scale of the queries. It makes attention favour a few positions, where a plain mean would hide a wrong one.
const QUERY_GAIN: f32 = 2.0;
pub const CONTEXT: usize = 1024;
pub const PICTURE_SIDE: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Attention and an MLP in bf16, with a long prompt
    Dense,
    /// The same in a Q4_K_M GGUF
    KQuants,
    /// The same in MLX's 4-bit affine format
    Mlx,
    /// Routed experts in a Q4_K_M GGUF
    Experts,
    /// MXFP4 experts, attention sinks and a sliding window, as in gpt-oss
    Mxfp4,
    /// Latent attention, as in DeepSeek
    Latent,
    /// The gated delta rule, as in Qwen3.5
    DeltaRule,
    /// Mamba-2, as in Granite 4
    Mamba,
    /// Short convolutions, as in LFM2
    Convolution,
    /// A vision tower and a picture, as in Gemma 3
    Vision,
    /// A LoRA adapter on a Q8_0 GGUF
    Lora,
}

impl Kind {
    pub fn name(self) -> String {
        self.to_possible_value().expect("no kind is hidden").get_name().to_owned()
    }

    fn mix(self) -> Option<Mix> {
        match self {
            Self::KQuants | Self::Experts => Some(Mix::Q4KM),
            Self::Lora => Some(Mix::Q8_0),
            _ => None,
        }
    }

    /// What to load of the files that [`BuiltIn::write`] has put in `folder`.
    pub fn model_in(self, folder: &Path) -> PathBuf {
        folder.join(if self.mix().is_some() { "model.gguf" } else { "model" })
    }

    pub fn adapter_in(self, folder: &Path) -> Option<PathBuf> {
        (self == Self::Lora).then(|| folder.join("adapter"))
    }
}

pub struct BuiltIn {
    kind: Kind,
    config: Value,
    pub weights: Tensors,
    pub adapter: Tensors,
}

impl BuiltIn {
    pub fn new(kind: Kind) -> Self {
        let (mut weights, mut adapter) = (Tensors::new(1), Tensors::new(2));
        weights.is_affine = kind == Kind::Mlx;
        let config = match kind {
            Kind::Dense | Kind::Mlx | Kind::Lora => qwen3(&mut weights, 1),
            // Q4_K_M gives the two layers different types.
            Kind::KQuants => qwen3(&mut weights, 2),
            Kind::Experts => qwen3_moe(&mut weights),
            Kind::Mxfp4 => gpt_oss(&mut weights),
            Kind::Latent => latent(&mut weights),
            Kind::DeltaRule => qwen3_5(&mut weights),
            Kind::Mamba => granite_hybrid(&mut weights),
            Kind::Convolution => lfm2(&mut weights),
            Kind::Vision => gemma3(&mut weights),
        };
        if kind == Kind::Lora {
            lora(&mut adapter);
        }
        Self { kind, config, weights, adapter }
    }

    /// Writes the model's files into `folder`.
    pub fn write(&self, folder: &Path) -> Result<(), Vec<Diagnostic>> {
        let write = |name: &str, bytes: &[u8]| {
            let path = folder.join(name);
            let written = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, bytes));
            written.map_err(|error| vec![write_failed(&path, error)])
        };
        let write_json = |name, value: &Value| write(name, value.to_string().as_bytes());
        write_json("model/config.json", &self.config)?;
        write_json("model/tokenizer.json", &tokenizer())?;
        let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
        write_json("model/tokenizer_config.json", &json!({"eos_token": SPECIAL_TOKENS[0], "chat_template": template}))?;
        write("model/model.safetensors", &self.weights.to_safetensors())?;
        if self.kind == Kind::Vision {
            let size = json!({"height": PICTURE_SIDE, "width": PICTURE_SIDE});
            write_json("model/preprocessor_config.json", &json!({"size": size}))?;
        }
        if self.kind == Kind::Lora {
            let config = json!({"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK});
            write_json("adapter/adapter_config.json", &config)?;
            write("adapter/adapter_model.safetensors", &self.adapter.to_safetensors())?;
        }

        let Some(mix) = self.kind.mix() else { return Ok(()) };
        let conversion = Conversion::plan(&folder.join("model"), mix, "doctor", &Sampling::default())?;
        write("model.gguf", &[])?;
        let mut diagnostics = Vec::new();
        let is_complete = conversion.write(&self.kind.model_in(folder), None, &Control::default(), |event| {
            if let Event::Diagnostic(diagnostic) = event {
                diagnostics.push(diagnostic);
            }
        });
        if is_complete { Ok(()) } else { Err(diagnostics) }
    }
}

/// The tokens after the 256 bytes.
const SPECIAL_TOKENS: [&str; 4] = ["<eos>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"];

/// A tokenizer with one token for each byte, in GPT-2's alphabet.
fn tokenizer() -> Value {
    let alphabet = ('!'..='~').chain('\u{A1}'..='\u{AC}').chain('\u{AE}'..='\u{143}');
    let vocabulary: Map<String, Value> = alphabet.zip(0..).map(|(symbol, id)| (symbol.into(), json!(id))).collect();
    let added = SPECIAL_TOKENS.iter().zip(vocabulary.len()..).map(|(content, id)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}

#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    keys: usize,
    width: usize,
}

const NARROW_HEADS: Heads = Heads { queries: 4, keys: 2, width: 64 };
const WIDE_HEADS: Heads = Heads { queries: 2, keys: 1, width: 128 };

/// A family's `own` keys, with those that all the models have.
fn config(model_type: &str, layers: usize, heads: Heads, own: Value) -> Value {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": layers, "hidden_size": HIDDEN, "intermediate_size": MLP_WIDTH,
        "vocab_size": VOCABULARY, "num_attention_heads": heads.queries, "num_key_value_heads": heads.keys,
        "head_dim": heads.width, "max_position_embeddings": CONTEXT, "rope_theta": 10000.0, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": false,
    });
    for (key, value) in own.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}

/// Adds the final norm and the output matrix. `one` is the weight with which the family's norms scale by one.
fn output(tensors: &mut Tensors, norm: &str, one: f32) {
    tensors.prefix.clear();
    tensors.norm(norm, HIDDEN, one);
    tensors.linear("lm_head", VOCABULARY, HIDDEN);
}

fn embedding(tensors: &mut Tensors) {
    tensors.matrix("model.embed_tokens", VOCABULARY, HIDDEN, 1.0);
}

/// Starts a layer, with the norms before its mixer and its MLP.
fn layer(tensors: &mut Tensors, index: usize, one: f32) {
    tensors.prefix = format!("model.layers.{index}.");
    tensors.norm("input_layernorm", HIDDEN, one);
    tensors.norm("post_attention_layernorm", HIDDEN, one);
}

fn keys_and_values(tensors: &mut Tensors, heads: Heads) {
    tensors.linear("self_attn.k_proj", heads.keys * heads.width, HIDDEN);
    tensors.linear("self_attn.v_proj", heads.keys * heads.width, HIDDEN);
}

fn attention(tensors: &mut Tensors, heads: Heads) {
    tensors.matrix("self_attn.q_proj", heads.queries * heads.width, HIDDEN, QUERY_GAIN / (HIDDEN as f32).sqrt());
    keys_and_values(tensors, heads);
    tensors.linear("self_attn.o_proj", HIDDEN, heads.queries * heads.width);
}

fn head_norms(tensors: &mut Tensors, heads: Heads, one: f32) {
    tensors.norm("self_attn.q_norm", heads.width, one + QUERY_GAIN - 1.0);
    tensors.norm("self_attn.k_norm", heads.width, one);
}

fn mlp(tensors: &mut Tensors, module: &str, width: usize) {
    tensors.linear(&format!("{module}.gate_proj"), width, HIDDEN);
    tensors.linear(&format!("{module}.up_proj"), width, HIDDEN);
    tensors.linear(&format!("{module}.down_proj"), HIDDEN, width);
}

/// Adds the embedding and the first layer's router. Each token's embedding leans towards the rows of two experts, by
/// far more than rounding could undo. With a plain random router, two right back ends would now and then choose
/// different experts, and their logits would differ as much as after a fault.
fn embedding_and_router(tensors: &mut Tensors, router: &str) {
    let directions = tensors.values(EXPERTS * HIDDEN, 0.0, 1.0);
    let mut table = tensors.values(VOCABULARY * HIDDEN, 0.0, 0.5);
    for row in table.chunks_mut(HIDDEN) {
        let first = tensors.random.usize(..EXPERTS);
        let second = (first + tensors.random.usize(1..EXPERTS)) % EXPERTS;
        for (column, value) in row.iter_mut().enumerate() {
            *value += 0.8 * directions[first * HIDDEN + column] + 0.6 * directions[second * HIDDEN + column];
        }
    }
    tensors.given("model.embed_tokens.weight", &[VOCABULARY, HIDDEN], &table);
    let rows: Vec<f32> = directions.iter().map(|value| value * 8.0 / HIDDEN as f32).collect();
    tensors.given(&format!("model.layers.0.{router}.weight"), &[EXPERTS, HIDDEN], &rows);
}

fn qwen3(tensors: &mut Tensors, layers: usize) -> Value {
    embedding(tensors);
    for index in 0..layers {
        layer(tensors, index, 1.0);
        attention(tensors, WIDE_HEADS);
        head_norms(tensors, WIDE_HEADS, 1.0);
        mlp(tensors, "mlp", MLP_WIDTH);
    }
    output(tensors, "model.norm", 1.0);
    let mut config = config("qwen3", layers, WIDE_HEADS, json!({}));
    if tensors.is_affine {
        config["quantization"] = json!({"group_size": AFFINE_GROUP, "bits": 4, "mode": "affine"});
    }
    config
}

/// An adapter for [`qwen3`].
fn lora(tensors: &mut Tensors) {
    tensors.prefix = "base_model.model.model.layers.0.".into();
    let modules = [
        ("self_attn.q_proj", WIDE_HEADS.queries * WIDE_HEADS.width, HIDDEN),
        ("self_attn.v_proj", WIDE_HEADS.keys * WIDE_HEADS.width, HIDDEN),
        ("mlp.up_proj", MLP_WIDTH, HIDDEN),
        ("mlp.down_proj", HIDDEN, MLP_WIDTH),
    ];
    for (module, outputs, inputs) in modules {
        tensors.linear(&format!("{module}.lora_A"), LORA_RANK, inputs);
        tensors.linear(&format!("{module}.lora_B"), outputs, LORA_RANK);
    }
}

fn qwen3_moe(tensors: &mut Tensors) -> Value {
    embedding_and_router(tensors, "mlp.gate");
    layer(tensors, 0, 1.0);
    attention(tensors, WIDE_HEADS);
    head_norms(tensors, WIDE_HEADS, 1.0);
    for expert in 0..EXPERTS {
        mlp(tensors, &format!("mlp.experts.{expert}"), HIDDEN);
    }
    output(tensors, "model.norm", 1.0);
    let own = json!({"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": HIDDEN, "norm_topk_prob": true});
    config("qwen3_moe", 1, WIDE_HEADS, own)
}

fn gpt_oss(tensors: &mut Tensors) -> Value {
    let heads = NARROW_HEADS;
    embedding_and_router(tensors, "mlp.router");
    layer(tensors, 0, 1.0);
    attention(tensors, heads);
    for (name, count) in [("q", heads.queries), ("k", heads.keys), ("v", heads.keys)] {
        tensors.bias(&format!("self_attn.{name}_proj"), count * heads.width);
    }
    tensors.bias("self_attn.o_proj", HIDDEN);
    // Sinks of this size take about as much attention as the window's positions together.
    tensors.floats("self_attn.sinks", &[heads.queries], 5.0, 0.5);
    tensors.bias("mlp.router", EXPERTS);
    tensors.mxfp4("mlp.experts.gate_up_proj", EXPERTS, 2 * HIDDEN);
    tensors.mxfp4("mlp.experts.down_proj", EXPERTS, HIDDEN);
    output(tensors, "model.norm", 1.0);
    let own = json!({
        "num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": HIDDEN,
        "layer_types": ["sliding_attention"], "sliding_window": 32, "rope_scaling": {"rope_type": "default"},
        "quantization_config": {"quant_method": "mxfp4"},
    });
    config("gpt_oss", 1, heads, own)
}

/// The widths of the heads and of the latent are DeepSeek's. Youtu is the family that has them without experts.
fn latent(tensors: &mut Tensors) -> Value {
    let (heads, rank, plain, rotated) = (Heads { queries: 2, keys: 2, width: 128 }, 512, 128, 64);
    embedding(tensors);
    layer(tensors, 0, 1.0);
    tensors.linear("self_attn.q_a_proj", HIDDEN, HIDDEN);
    tensors.norm("self_attn.q_a_layernorm", HIDDEN, QUERY_GAIN);
    tensors.linear("self_attn.q_b_proj", heads.queries * (plain + rotated), HIDDEN);
    tensors.linear("self_attn.kv_a_proj_with_mqa", rank + rotated, HIDDEN);
    tensors.norm("self_attn.kv_a_layernorm", rank, 1.0);
    tensors.linear("self_attn.kv_b_proj", heads.queries * (plain + heads.width), rank);
    tensors.linear("self_attn.o_proj", HIDDEN, heads.queries * heads.width);
    mlp(tensors, "mlp", MLP_WIDTH);
    output(tensors, "model.norm", 1.0);
    let own = json!({
        "q_lora_rank": HIDDEN, "kv_lora_rank": rank, "qk_nope_head_dim": plain, "qk_rope_head_dim": rotated,
        "v_head_dim": heads.width, "head_dim": rotated,
    });
    config("youtu", 1, heads, own)
}

/// Adds the decay of a recurrent mixer's heads, which then remember some tens of tokens.
fn decay(tensors: &mut Tensors, module: &str, heads: usize) {
    tensors.floats(&format!("{module}.A_log"), &[heads], -2.0, 0.5);
    tensors.floats(&format!("{module}.dt_bias"), &[heads], -1.0, 0.5);
}

fn qwen3_5(tensors: &mut Tensors) -> Value {
    let (heads, delta) = (Heads { queries: 2, keys: 1, width: 256 }, WIDE_HEADS);
    let (keys, values) = (delta.keys * delta.width, delta.queries * delta.width);
    embedding(tensors);
    layer(tensors, 0, 0.0);
    tensors.linear("linear_attn.in_proj_qkv", 2 * keys + values, HIDDEN);
    tensors.linear("linear_attn.in_proj_z", values, HIDDEN);
    tensors.linear("linear_attn.out_proj", HIDDEN, values);
    tensors.floats("linear_attn.conv1d.weight", &[2 * keys + values, 1, 4], 0.0, 0.5);
    tensors.norm("linear_attn.norm", delta.width, 1.0);
    tensors.linear("linear_attn.in_proj_a", delta.queries, HIDDEN);
    tensors.linear("linear_attn.in_proj_b", delta.queries, HIDDEN);
    mlp(tensors, "mlp", HIDDEN);

    layer(tensors, 1, 0.0);
    // Half of these rows are the output's gate.
    tensors.linear("self_attn.q_proj", 2 * heads.queries * heads.width, HIDDEN);
    keys_and_values(tensors, heads);
    tensors.linear("self_attn.o_proj", HIDDEN, heads.queries * heads.width);
    head_norms(tensors, heads, 0.0);
    mlp(tensors, "mlp", HIDDEN);
    output(tensors, "model.norm", 0.0);
    // These few bytes come last, so that the matrices stay aligned in the file.
    decay(tensors, "model.layers.0.linear_attn", delta.queries);
    let own = json!({
        "layer_types": ["linear_attention", "full_attention"], "intermediate_size": HIDDEN,
        "linear_num_key_heads": delta.keys, "linear_num_value_heads": delta.queries,
        "linear_key_head_dim": delta.width, "linear_value_head_dim": delta.width,
    });
    config("qwen3_5_text", 2, heads, own)
}

fn granite_hybrid(tensors: &mut Tensors) -> Value {
    let (heads, width, state) = (8, 64, 128);
    let (inner, convolved) = (heads * width, heads * width + 2 * state);
    embedding(tensors);
    layer(tensors, 0, 1.0);
    tensors.linear("mamba.in_proj", inner + convolved + heads, HIDDEN);
    tensors.floats("mamba.conv1d.weight", &[convolved, 1, 4], 0.0, 0.5);
    tensors.bias("mamba.conv1d", convolved);
    decay(tensors, "mamba", heads);
    tensors.floats("mamba.D", &[heads], 8.0, 2.0);
    tensors.norm("mamba.norm", inner, 1.0);
    tensors.linear("mamba.out_proj", HIDDEN, inner);
    tensors.linear("shared_mlp.input_linear", 2 * MLP_WIDTH, HIDDEN);
    tensors.linear("shared_mlp.output_linear", HIDDEN, MLP_WIDTH);
    output(tensors, "model.norm", 1.0);
    let own = json!({
        "layer_types": ["mamba"], "mamba_n_heads": heads, "mamba_d_head": width, "mamba_n_groups": 1,
        "mamba_d_state": state,
    });
    config("granitemoehybrid", 1, NARROW_HEADS, own)
}

fn lfm2(tensors: &mut Tensors) -> Value {
    embedding(tensors);
    tensors.prefix = "model.layers.0.".into();
    tensors.norm("operator_norm", HIDDEN, 1.0);
    tensors.linear("conv.in_proj", 3 * HIDDEN, HIDDEN);
    tensors.floats("conv.conv.weight", &[HIDDEN, 1, 3], 0.0, 0.6);
    tensors.linear("conv.out_proj", HIDDEN, HIDDEN);
    tensors.norm("ffn_norm", HIDDEN, 1.0);
    mlp(tensors, "feed_forward", MLP_WIDTH);
    output(tensors, "model.embedding_norm", 1.0);
    config("lfm2", 1, NARROW_HEADS, json!({"layer_types": ["conv"], "block_auto_adjust_ff_dim": false}))
}

fn gemma3(tensors: &mut Tensors) -> Value {
    let (heads, patch) = (NARROW_HEADS, 16);
    // Gemma multiplies its embeddings by the root of their width.
    tensors.linear("model.embed_tokens", VOCABULARY, HIDDEN);
    layer(tensors, 0, 0.0);
    attention(tensors, heads);
    head_norms(tensors, heads, 0.0);
    tensors.norm("pre_feedforward_layernorm", HIDDEN, 0.0);
    mlp(tensors, "mlp", MLP_WIDTH);
    tensors.norm("post_feedforward_layernorm", HIDDEN, 0.0);
    output(tensors, "model.norm", 0.0);
    siglip(tensors, patch);
    let text = config("gemma3_text", 1, heads, json!({"query_pre_attn_scalar": heads.width, "sliding_window": 64}));
    let vision = json!({
        "model_type": "siglip_vision_model", "num_hidden_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 4,
        "intermediate_size": MLP_WIDTH, "patch_size": patch, "image_size": PICTURE_SIDE,
    });
    json!({
        "model_type": "gemma3", "text_config": text, "vision_config": vision, "mm_tokens_per_image": 16,
        "tie_word_embeddings": false,
    })
}

/// Gemma 3's vision tower and its projector.
fn siglip(tensors: &mut Tensors, patch: usize) {
    tensors.prefix = "vision_tower.vision_model.".into();
    tensors.floats("embeddings.patch_embedding.weight", &[HIDDEN, 3, patch, patch], 0.0, 1.0 / patch as f32);
    tensors.bias("embeddings.patch_embedding", HIDDEN);
    tensors.matrix("embeddings.position_embedding", (PICTURE_SIDE / patch).pow(2), HIDDEN, 1.0);
    for norm in ["encoder.layers.0.layer_norm1", "encoder.layers.0.layer_norm2", "post_layernorm"] {
        tensors.norm(norm, HIDDEN, 1.0);
        tensors.bias(norm, HIDDEN);
    }
    let square = ["q", "k", "v", "out"].map(|name| (format!("self_attn.{name}_proj"), HIDDEN, HIDDEN));
    let mlp = [("mlp.fc1".into(), MLP_WIDTH, HIDDEN), ("mlp.fc2".into(), HIDDEN, MLP_WIDTH)];
    tensors.prefix += "encoder.layers.0.";
    for (module, outputs, inputs) in square.into_iter().chain(mlp) {
        let gain = if module == "self_attn.q_proj" { QUERY_GAIN } else { 1.0 };
        tensors.matrix(&module, outputs, inputs, gain / (inputs as f32).sqrt());
        tensors.bias(&module, outputs);
    }
    tensors.prefix = "multi_modal_projector.".into();
    tensors.norm("mm_soft_emb_norm", HIDDEN, 0.0);
    tensors.floats("mm_input_projection_weight", &[HIDDEN, HIDDEN], 0.0, (HIDDEN as f32).powf(-0.5));
}
