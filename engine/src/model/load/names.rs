//! What each weight is called. Families and converters spell them differently; the first spelling in the file counts.

pub struct Name {
    pub safetensors: &'static [&'static str],
    pub gguf: &'static [&'static str],
}

const fn name(safetensors: &'static [&'static str], gguf: &'static [&'static str]) -> Name {
    Name { safetensors, gguf }
}

/// What comes before `layers.N`, the embedding and the final norm.
pub const BODIES: [&str; 4] = ["model.", "language_model.model.", "model.language_model.", ""];
pub const VISION: [&str; 9] = [
    "vision_tower.",
    "vision_model.",
    "visual.",
    "multi_modal_projector.",
    "mm_projector.",
    "siglip2.",
    "merger.",
    "v.",
    "mm.",
];
/// Stored with healthy checkpoints and of no use here: scales for activations and caches, and derived tables.
pub const NEEDLESS: [&str; 4] = [".input_scale", ".k_scale", ".v_scale", "rotary_emb.inv_freq"];

pub const HEAD: Name = name(&["lm_head", "language_model.lm_head"], &["output"]);
pub const EMBEDDING: Name = name(&["embed_tokens", "word_embeddings"], &["token_embd"]);
pub const FINAL_NORM: Name = name(&["norm"], &["output_norm"]);
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

// The rest are within a layer.
pub const ATTENTION_NORM: Name = name(&["input_layernorm"], &["attn_norm"]);
pub const MLP_NORM: Name = name(&["post_attention_layernorm"], &["ffn_norm", "post_attention_norm"]);

pub const QUERY: Name = name(&["self_attn.q_proj"], &["attn_q"]);
pub const KEY: Name = name(&["self_attn.k_proj"], &["attn_k"]);
pub const VALUE: Name = name(&["self_attn.v_proj"], &["attn_v"]);
pub const QUERY_KEY_VALUE: Name = name(&["attention.query_key_value"], &["attn_qkv"]);
pub const OUTPUT: Name = name(&["self_attn.o_proj", "attention.dense"], &["attn_output"]);
pub const QUERY_NORM: Name = name(&["self_attn.q_norm", "attention.query_layernorm"], &["attn_q_norm"]);
pub const KEY_NORM: Name = name(&["self_attn.k_norm", "attention.key_layernorm"], &["attn_k_norm"]);
pub const SINKS: Name = name(&["self_attn.sinks"], &["attn_sinks.weight"]);

pub const QUERY_DOWN: Name = name(&["self_attn.q_a_proj"], &["attn_q_a"]);
pub const QUERY_LATENT_NORM: Name = name(&["self_attn.q_a_layernorm"], &["attn_q_a_norm"]);
pub const QUERY_UP: Name = name(&["self_attn.q_b_proj"], &["attn_q_b"]);
pub const LATENT_DOWN: Name = name(&["self_attn.kv_a_proj_with_mqa"], &["attn_kv_a_mqa"]);
pub const LATENT_NORM: Name = name(&["self_attn.kv_a_layernorm"], &["attn_kv_a_norm"]);
pub const LATENT_UP: Name = name(&["self_attn.kv_b_proj"], &["attn_kv_b"]);
pub const QUERY_IN: Name = name(&["self_attn.embed_q"], &["attn_k_b"]);
pub const VALUE_OUT: Name = name(&["self_attn.unembed_out"], &["attn_v_b"]);

pub const INDEXER: Name = name(&["self_attn.indexer."], &["indexer."]);
pub const INDEXER_QUERY: Name = name(&["self_attn.indexer.wq_b"], &["indexer.attn_q_b"]);
pub const INDEXER_KEY: Name = name(&["self_attn.indexer.wk"], &["indexer.attn_k"]);
pub const INDEXER_KEY_NORM: Name = name(&["self_attn.indexer.k_norm"], &["indexer.k_norm"]);
pub const INDEXER_WEIGHTS: Name = name(&["self_attn.indexer.weights_proj"], &["indexer.proj"]);

pub const ROUTER: Name = name(
    &[
        "mlp.gate",
        "mlp.gate.gate_proj",
        "mlp.router",
        "block_sparse_moe.gate",
        "block_sparse_moe.router.layer",
        "block_sparse_moe.router",
    ],
    &["ffn_gate_inp"],
);
pub const CHOICE_BIAS: Name = name(
    &["mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias", "mlp.gate.expert_bias"],
    &["exp_probs_b.bias"],
);

/// Gate, up and down.
pub type MlpNames = [Name; 3];

pub const DENSE: MlpNames = [
    name(&["mlp.gate_proj"], &["ffn_gate"]),
    name(&["mlp.up_proj"], &["ffn_up"]),
    name(&["mlp.down_proj"], &["ffn_down"]),
];
pub const SHARED: MlpNames = [
    name(&["mlp.shared_experts.gate_proj"], &["ffn_gate_shexp"]),
    name(&["mlp.shared_experts.up_proj"], &["ffn_up_shexp"]),
    name(&["mlp.shared_experts.down_proj"], &["ffn_down_shexp"]),
];
/// `#` stands for the expert's number.
pub const EACH_EXPERT: MlpNames = [
    name(&["mlp.experts.#.gate_proj", "block_sparse_moe.experts.#.w1"], &["ffn_gate.#"]),
    name(&["mlp.experts.#.up_proj", "block_sparse_moe.experts.#.w3"], &["ffn_up.#"]),
    name(&["mlp.experts.#.down_proj", "block_sparse_moe.experts.#.w2"], &["ffn_down.#"]),
];
pub const STACKED: MlpNames = [
    name(
        &["mlp.switch_mlp.gate_proj", "mlp.experts.gate_proj", "block_sparse_moe.switch_mlp.gate_proj"],
        &["ffn_gate_exps"],
    ),
    name(&["mlp.switch_mlp.up_proj", "mlp.experts.up_proj", "block_sparse_moe.switch_mlp.up_proj"], &["ffn_up_exps"]),
    name(
        &[
            "mlp.switch_mlp.down_proj",
            "mlp.experts.down_proj",
            "block_sparse_moe.switch_mlp.down_proj",
            "block_sparse_moe.output_linear",
            "block_sparse_moe.experts.down_proj",
        ],
        &["ffn_down_exps"],
    ),
];
pub const STACKED_GATE_UP: Name = name(
    &["mlp.experts.gate_up_proj", "block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"],
    &["ffn_gate_up_exps"],
);
