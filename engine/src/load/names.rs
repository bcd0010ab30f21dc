//! The tensor names of each weight. Families and converters spell them differently; the first spelling that the file
//! has is used.

pub struct Name {
    pub safetensors: &'static [&'static str],
    pub gguf: &'static [&'static str],
}

const fn name(safetensors: &'static [&'static str], gguf: &'static [&'static str]) -> Name {
    Name { safetensors, gguf }
}

/// The prefixes that can come before `layers.N`, the embedding and the final norm.
pub const BODIES: [&str; 7] = [
    "model.",
    "language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "language_model.",
    "backbone.",
    "",
];
/// The prefixes of a vision tower's tensors, and of those for sound. Either may follow `model.`.
const VISION: [&str; 15] = [
    "embed_vision.",
    "vision_embedder.",
    "vision_tower.",
    "vision_model.",
    "visual.",
    "language_model.visual.",
    "multi_modal_projector.",
    "mm_projector.",
    "connector.",
    "siglip2.",
    "merger.",
    "vit_merger.",
    "vpm.",
    "v.",
    "mm.",
];
const SOUND: [&str; 4] = ["audio_tower.", "embed_audio.", "a.", "mm.a."];

fn is_under(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.strip_prefix("model.").unwrap_or(name).starts_with(prefix))
}

pub fn is_vision(name: &str) -> bool {
    is_under(name, &VISION) && !is_sound(name)
}

pub fn is_sound(name: &str) -> bool {
    is_under(name, &SOUND)
}

/// The endings of tensors that healthy checkpoints have and the decoder does not need: scales for activations and
/// caches, and derived tables. GGUF's RoPE factors are read with the config.
pub const NEEDLESS: [&str; 7] = [
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
    ".input_scale",
    ".k_scale",
    ".v_scale",
    "rotary_emb.inv_freq",
];

pub const HEAD: Name = name(&["lm_head", "language_model.lm_head"], &["output"]);
pub const EMBEDDING: Name = name(&["embed_tokens", "word_embeddings", "embeddings"], &["token_embd"]);
pub const FINAL_NORM: Name = name(&["norm", "norm_f", "embedding_norm"], &["output_norm", "token_embd_norm"]);
pub const PER_LAYER_EMBEDDING: Name = name(&["embed_tokens_per_layer"], &["per_layer_token_embd"]);
pub const PER_LAYER_MODEL_PROJECTION: Name = name(&["per_layer_model_projection"], &["per_layer_model_proj"]);
pub const PER_LAYER_PROJECTION_NORM: Name = name(&["per_layer_projection_norm"], &["per_layer_proj_norm"]);

/// The prefixes of an MTP head that is not numbered after the model's layers.
pub const MTP: [&str; 3] = ["mtp.", "model.mtp.", "language_model.mtp."];
/// The parts of an MTP head around its layer: the norms of the embedding and of the hidden state, the projection of
/// both, and the last norm. These are the names under one of [`MTP`].
pub const MTP_PARTS: [Name; 4] = [
    name(&["pre_fc_norm_embedding"], &[]),
    name(&["pre_fc_norm_hidden"], &[]),
    name(&["fc"], &[]),
    name(&["norm"], &[]),
];
/// The same parts in a head that is stored as the layer after the last.
pub const TRAILING_MTP_PARTS: [Name; 4] = [
    name(&["enorm"], &["nextn.enorm"]),
    name(&["hnorm"], &["nextn.hnorm"]),
    name(&["eh_proj"], &["nextn.eh_proj"]),
    name(&["shared_head.norm"], &["nextn.shared_head_norm"]),
];
/// Such a head's copies of the model's embedding and output matrix.
pub const MTP_COPIES: [Name; 2] =
    [name(&["embed_tokens"], &["nextn.embed_tokens"]), name(&["shared_head.head"], &["nextn.shared_head_head"])];

pub const ASSISTANT_INPUT: Name = name(&["pre_projection"], &["nextn.pre_projection"]);
pub const ASSISTANT_FEEDBACK: Name = name(&["post_projection"], &["nextn.post_projection"]);
/// The prefixes of the tables with which an assistant can score only some clusters of tokens.
pub const ASSISTANT_CLUSTERS: [&str; 2] = ["masked_embedding.", "masked_embd_"];

// The remaining names are relative to a layer's prefix.
pub const MIXER_NORM: Name = name(&["input_layernorm", "operator_norm", "norm"], &["attn_norm"]);
pub const MLP_NORM: Name = name(&["post_attention_layernorm", "ffn_norm"], &["ffn_norm", "post_attention_norm"]);

/// The norm before the MLP in a layer that also has norms after its branches. There, `post_attention_layernorm` is the
/// first of those.
pub const INNER_MLP_NORM: Name = name(&["pre_feedforward_layernorm"], &["ffn_norm"]);
pub const POST_NORMS: [Name; 2] = [
    name(&["post_attention_layernorm"], &["post_attention_norm"]),
    name(&["post_feedforward_layernorm"], &["post_ffw_norm"]),
];
pub const PER_LAYER_INPUT_GATE: Name = name(&["per_layer_input_gate"], &["inp_gate"]);
pub const PER_LAYER_INPUT_PROJECTION: Name = name(&["per_layer_projection"], &["proj"]);
pub const PER_LAYER_INPUT_NORM: Name = name(&["post_per_layer_input_norm"], &["post_norm"]);
pub const LAYER_SCALE: Name = name(&["layer_scalar"], &["layer_output_scale.weight"]);

pub const DELTA_QKV: Name = name(&["linear_attn.in_proj_qkv"], &["attn_qkv"]);
pub const DELTA_GATE: Name = name(&["linear_attn.in_proj_z"], &["attn_gate"]);
pub const DELTA_A: Name = name(&["linear_attn.in_proj_a"], &["ssm_alpha"]);
pub const DELTA_B: Name = name(&["linear_attn.in_proj_b"], &["ssm_beta"]);
/// Newer GGUF files fuse the four input projections in pairs.
pub const DELTA_QKV_GATE: Name = name(&[], &["attn_qkv_gate"]);
pub const DELTA_B_A: Name = name(&[], &["ssm_beta_alpha"]);
/// Qwen3-Next's fused projections, which list their outputs key head by key head.
pub const DELTA_QKV_GATE_BY_HEAD: Name = name(&["linear_attn.in_proj_qkvz"], &["ssm_in"]);
pub const DELTA_B_A_BY_HEAD: Name = name(&["linear_attn.in_proj_ba"], &["ssm_ba"]);
pub const DELTA_CONV: Name = name(&["linear_attn.conv1d"], &["ssm_conv1d"]);
pub const DELTA_RATES: Name = name(&["linear_attn.A_log"], &["ssm_a"]);
pub const DELTA_BIASES: Name = name(&["linear_attn.dt_bias"], &["ssm_dt.bias"]);
pub const DELTA_NORM: Name = name(&["linear_attn.norm"], &["ssm_norm"]);
pub const DELTA_OUTPUT: Name = name(&["linear_attn.out_proj"], &["ssm_out"]);

pub const MAMBA_INPUT: Name = name(&["mamba.in_proj", "mixer.in_proj"], &["ssm_in"]);
pub const MAMBA_CONV: Name = name(&["mamba.conv1d", "mixer.conv1d"], &["ssm_conv1d"]);
pub const MAMBA_RATES: Name = name(&["mamba.A_log", "mixer.A_log"], &["ssm_a"]);
pub const MAMBA_BIASES: Name = name(&["mamba.dt_bias", "mixer.dt_bias"], &["ssm_dt.bias"]);
pub const MAMBA_SKIPS: Name = name(&["mamba.D", "mixer.D"], &["ssm_d"]);
pub const MAMBA_NORM: Name = name(&["mamba.norm", "mixer.norm"], &["ssm_norm"]);
pub const MAMBA_OUTPUT: Name = name(&["mamba.out_proj", "mixer.out_proj"], &["ssm_out"]);

pub const SHORT_CONV_INPUT: Name = name(&["conv.in_proj"], &["shortconv.in_proj"]);
pub const SHORT_CONV: Name = name(&["conv.conv"], &["shortconv.conv"]);
pub const SHORT_CONV_OUTPUT: Name = name(&["conv.out_proj"], &["shortconv.out_proj"]);

pub const QUERY: Name = name(&["self_attn.q_proj", "mixer.q_proj"], &["attn_q"]);
pub const KEY: Name = name(&["self_attn.k_proj", "mixer.k_proj"], &["attn_k"]);
pub const VALUE: Name = name(&["self_attn.v_proj", "mixer.v_proj"], &["attn_v"]);
pub const QUERY_KEY_VALUE: Name = name(&["attention.query_key_value", "self_attn.qkv_proj"], &["attn_qkv"]);
pub const OUTPUT: Name =
    name(&["self_attn.o_proj", "attention.dense", "self_attn.out_proj", "mixer.o_proj"], &["attn_output"]);
pub const QUERY_NORM: Name =
    name(&["self_attn.q_norm", "attention.query_layernorm", "self_attn.q_layernorm"], &["attn_q_norm"]);
pub const KEY_NORM: Name =
    name(&["self_attn.k_norm", "attention.key_layernorm", "self_attn.k_layernorm"], &["attn_k_norm"]);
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
        "router.proj",
        "block_sparse_moe.gate",
        "block_sparse_moe.router.layer",
        "block_sparse_moe.router",
        "feed_forward.gate",
        "mixer.gate",
    ],
    &["ffn_gate_inp"],
);
pub const CHOICE_BIAS: Name = name(
    &[
        "mlp.gate.e_score_correction_bias",
        "mlp.e_score_correction_bias",
        "mlp.gate.expert_bias",
        "block_sparse_moe.e_score_correction_bias",
        "feed_forward.expert_bias",
        "mixer.gate.e_score_correction_bias",
    ],
    &["exp_probs_b.bias"],
);

/// The projections into and out of the latent space in which the routed experts work.
pub const EXPERT_LATENT: [Name; 2] =
    [name(&["mixer.fc1_latent_proj"], &["ffn_latent_down"]), name(&["mixer.fc2_latent_proj"], &["ffn_latent_up"])];
pub const SHARED_GATE: Name = name(&["mlp.shared_expert_gate"], &["ffn_gate_inp_shexp"]);
pub const ROUTER_NORM: Name = name(&["router.scale"], &["ffn_gate_inp.scale"]);
pub const EXPERT_SCALES: Name = name(&["router.per_expert_scale"], &["ffn_down_exps.scale"]);
pub const AFTER_MLP_NORM: Name = name(&["post_feedforward_layernorm_1"], &["post_ffw_norm_1"]);
pub const BEFORE_EXPERTS_NORM: Name = name(&["pre_feedforward_layernorm_2"], &["pre_ffw_norm_2"]);
pub const AFTER_EXPERTS_NORM: Name = name(&["post_feedforward_layernorm_2"], &["post_ffw_norm_2"]);

/// The names of an MLP's gate, up and down projections.
pub type MlpNames = [Name; 3];

pub const DENSE: MlpNames = [
    name(&["mlp.gate_proj", "feed_forward.w1", "feed_forward.gate_proj"], &["ffn_gate"]),
    name(&["mlp.up_proj", "feed_forward.w3", "feed_forward.up_proj", "mixer.up_proj"], &["ffn_up"]),
    name(
        &["mlp.down_proj", "feed_forward.w2", "feed_forward.down_proj", "mixer.down_proj", "shared_mlp.output_linear"],
        &["ffn_down"],
    ),
];
/// The fused gate and up projection, in a checkpoint that has no separate gate.
pub const DENSE_GATE_UP: Name = name(&["mlp.gate_up_proj", "shared_mlp.input_linear"], &["ffn_up"]);
pub const SHARED: MlpNames = [
    name(&["mlp.shared_experts.gate_proj", "mlp.shared_expert.gate_proj"], &["ffn_gate_shexp"]),
    name(
        &["mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj", "mixer.shared_experts.up_proj"],
        &["ffn_up_shexp"],
    ),
    name(
        &[
            "mlp.shared_experts.down_proj",
            "mlp.shared_expert.down_proj",
            "mixer.shared_experts.down_proj",
            "shared_mlp.output_linear",
        ],
        &["ffn_down_shexp"],
    ),
];
pub const SHARED_GATE_UP: Name = name(&["shared_mlp.input_linear"], &[]);
/// The names of experts that are stored one by one. `#` stands for the expert's number.
pub const EACH_EXPERT: MlpNames = [
    name(
        &[
            "mlp.experts.#.gate_proj",
            "block_sparse_moe.experts.#.w1",
            "experts.#.gate_proj",
            "feed_forward.experts.#.w1",
        ],
        &["ffn_gate.#"],
    ),
    name(
        &[
            "mlp.experts.#.up_proj",
            "block_sparse_moe.experts.#.w3",
            "experts.#.up_proj",
            "feed_forward.experts.#.w3",
            "mixer.experts.#.up_proj",
        ],
        &["ffn_up.#"],
    ),
    name(
        &[
            "mlp.experts.#.down_proj",
            "block_sparse_moe.experts.#.w2",
            "experts.#.down_proj",
            "feed_forward.experts.#.w2",
            "mixer.experts.#.down_proj",
        ],
        &["ffn_down.#"],
    ),
];
pub const STACKED: MlpNames = [
    name(
        &[
            "mlp.switch_mlp.gate_proj",
            "mlp.experts.gate_proj",
            "block_sparse_moe.switch_mlp.gate_proj",
            "experts.switch_glu.gate_proj",
            "feed_forward.switch_mlp.gate_proj",
        ],
        &["ffn_gate_exps"],
    ),
    name(
        &[
            "mlp.switch_mlp.up_proj",
            "mlp.experts.up_proj",
            "block_sparse_moe.switch_mlp.up_proj",
            "experts.switch_glu.up_proj",
            "feed_forward.switch_mlp.up_proj",
            "mixer.switch_mlp.fc1",
            "mixer.experts.up_proj",
        ],
        &["ffn_up_exps"],
    ),
    name(
        &[
            "mlp.switch_mlp.down_proj",
            "mlp.experts.down_proj",
            "block_sparse_moe.switch_mlp.down_proj",
            "experts.switch_glu.down_proj",
            "block_sparse_moe.output_linear",
            "experts.down_proj",
            "block_sparse_moe.experts.down_proj",
            "feed_forward.switch_mlp.down_proj",
            "feed_forward.experts.down_proj",
            "mixer.switch_mlp.fc2",
            "mixer.experts.down_proj",
        ],
        &["ffn_down_exps"],
    ),
];
pub const STACKED_GATE_UP: Name = name(
    &[
        "mlp.experts.gate_up_proj",
        "block_sparse_moe.input_linear",
        "experts.gate_up_proj",
        "block_sparse_moe.experts.gate_up_proj",
        "feed_forward.experts.gate_up_proj",
    ],
    &["ffn_gate_up_exps"],
);
