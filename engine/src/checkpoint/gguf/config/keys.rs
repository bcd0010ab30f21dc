//! GGUF's names for the architectures and for the keys of `config.json`.

/// Each `general.architecture`, its `model_type`, and whether RoPE rotates adjacent pairs.
pub const ARCHITECTURES: [(&str, &str, bool); 21] = [
    ("qwen35", "qwen3_5", false),
    ("qwen35moe", "qwen3_5_moe", false),
    ("gemma3", "gemma3", false),
    ("gemma4", "gemma4", false),
    ("phi3", "phi3", false),
    ("llama", "llama", true),
    ("qwen2", "qwen2", false),
    ("qwen3", "qwen3", false),
    ("qwen3moe", "qwen3_moe", false),
    ("smollm3", "smollm3", true),
    ("granite", "granite", true),
    ("granitemoe", "granitemoe", true),
    ("gpt-oss", "gpt_oss", false),
    ("deepseek2", "deepseek_v3", true),
    ("deepseek32", "deepseek_v32", true),
    ("glm-dsa", "glm_moe_dsa", true),
    ("glm4moe", "glm4_moe", false),
    ("dots1", "dots1", false),
    ("exaone-moe", "exaone_moe", false),
    ("bailingmoe", "bailing_moe", true),
    ("bailingmoe2", "bailing_moe", false),
];

/// The same for Gemma 4's assistant, which is not offered as a model.
pub const ASSISTANT: (&str, &str, bool) = ("gemma4-assistant", "gemma4_assistant", false);

/// Each key of `config.json`, the GGUF key that means the same, and whether zero there stands for "not set".
pub const EQUIVALENT_KEYS: [(&str, &str, bool); 44] = [
    ("num_hidden_layers", "block_count", false),
    ("num_nextn_predict_layers", "nextn_predict_layers", true),
    ("max_position_embeddings", "context_length", false),
    ("hidden_size", "embedding_length", false),
    ("intermediate_size", "feed_forward_length", false),
    ("num_attention_heads", "attention.head_count", false),
    ("num_key_value_heads", "attention.head_count_kv", false),
    ("head_dim", "attention.key_length", false),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon", false),
    ("sliding_window", "attention.sliding_window", true),
    ("no_rope_layers", "attention.rope_pattern", false),
    ("rope_theta", "rope.freq_base", false),
    ("rotary_dim", "rope.dimension_count", false),
    ("attention_multiplier", "attention.scale", true),
    ("embedding_multiplier", "embedding_scale", true),
    ("residual_multiplier", "residual_scale", true),
    ("logits_scaling", "logit_scale", true),
    ("num_experts", "expert_count", true),
    ("num_experts_per_tok", "expert_used_count", true),
    ("moe_intermediate_size", "expert_feed_forward_length", true),
    ("n_shared_experts", "expert_shared_count", false),
    ("first_k_dense_replace", "leading_dense_block_count", false),
    ("n_group", "expert_group_count", true),
    ("topk_group", "expert_group_used_count", false),
    ("routed_scaling_factor", "expert_weights_scale", true),
    ("norm_topk_prob", "expert_weights_norm", false),
    ("q_lora_rank", "attention.q_lora_rank", true),
    ("kv_lora_rank", "attention.kv_lora_rank", false),
    ("qk_rope_head_dim", "rope.dimension_count", false),
    ("v_head_dim", "attention.value_length", false),
    ("v_head_dim", "attention.value_length_mla", true),
    ("index_n_heads", "attention.indexer.head_count", false),
    ("index_head_dim", "attention.indexer.key_length", false),
    ("index_topk", "attention.indexer.top_k", false),
    ("linear_conv_kernel_dim", "ssm.conv_kernel", false),
    ("linear_num_key_heads", "ssm.group_count", false),
    ("linear_key_head_dim", "ssm.state_size", false),
    ("linear_num_value_heads", "ssm.time_step_rank", false),
    ("full_attention_interval", "full_attention_interval", false),
    ("rope_local_base_freq", "rope.freq_base_swa", false),
    ("final_logit_softcapping", "final_logit_softcapping", true),
    ("num_kv_shared_layers", "attention.shared_kv_layers", false),
    ("hidden_size_per_layer_input", "embedding_length_per_layer_input", false),
    ("backbone_hidden_size", "embedding_length_out", false),
];

/// Keys that llama.cpp reads either as one number or as a list with one for each layer.
pub const PER_LAYER: [&str; 5] = [
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
];

pub const ROPE_SCALING: [(&str, &str); 6] = [
    ("factor", "factor"),
    ("original_max_position_embeddings", "original_context_length"),
    ("beta_fast", "yarn_beta_fast"),
    ("beta_slow", "yarn_beta_slow"),
    ("truncate", "yarn_truncate"),
    ("attn_factor", "yarn_attn_factor"),
];
