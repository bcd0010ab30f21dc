//! Model families. A family is a function from a config to a [`Spec`], with the defaults that transformers has.

mod bailing;
mod common;
mod deepseek;
mod dots;
mod exaone;
mod experts;
mod gemma;
mod glm;
mod gpt_oss;
mod granite;
mod lfm;
mod llama;
mod mamba;
mod minimax;
mod nemotron;
mod olmo;
mod phi;
mod qwen;
mod qwen3_5;
mod rope;
mod sampling;
mod smollm;
mod spec;
pub mod vision;

pub use sampling::advised_sampling;
use sconce_protocol::{Code, Diagnostic};
pub use spec::*;

use crate::checkpoint::{Config, unsupported_family};

type Family = fn(&Config) -> Spec;

/// The families, by the `model_type` of their configs.
const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("mixtral", llama::mixtral),
    ("mistral3", llama::mistral3),
    ("ministral3", llama::ministral3),
    ("qwen2", qwen::qwen2),
    ("qwen2_moe", qwen::qwen2_moe),
    ("qwen2_vl", qwen::qwen2_vl),
    ("qwen2_vl_text", qwen::qwen2_vl),
    ("qwen2_5_vl", qwen::qwen2_vl),
    ("qwen2_5_vl_text", qwen::qwen2_vl),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_vl", qwen::qwen3_vl),
    ("qwen3_vl_text", qwen::qwen3_vl),
    ("qwen3_vl_moe", qwen::qwen3_vl_moe),
    ("qwen3_vl_moe_text", qwen::qwen3_vl_moe),
    ("qwen3_next", qwen3_5::qwen3_next),
    ("qwen3_5", qwen3_5::qwen3_5),
    ("qwen3_5_text", qwen3_5::qwen3_5),
    ("qwen3_5_moe", qwen3_5::qwen3_5_moe),
    ("qwen3_5_moe_text", qwen3_5::qwen3_5_moe),
    ("minicpmv4_6", qwen3_5::qwen3_5),
    ("gemma2", gemma::gemma2),
    ("gemma3", gemma::gemma3),
    ("gemma3_text", gemma::gemma3),
    ("gemma4", gemma::gemma4),
    ("gemma4_text", gemma::gemma4),
    ("gemma4_unified", gemma::gemma4_unified),
    ("gemma4_unified_text", gemma::gemma4_unified),
    ("olmo2", olmo::olmo2),
    ("olmo3", olmo::olmo3),
    ("lfm2", lfm::lfm2),
    ("lfm2_moe", lfm::lfm2_moe),
    ("nemotron_h", nemotron::nemotron_h),
    ("minimax_m2", minimax::minimax_m2),
    ("phi3", phi::phi3),
    ("smollm3", smollm::smollm3),
    ("idefics3", smollm::smolvlm),
    ("smolvlm", smollm::smolvlm),
    ("granite", granite::granite),
    ("granitemoe", granite::granitemoe),
    ("granitemoehybrid", granite::granitemoehybrid),
    ("gpt_oss", gpt_oss::gpt_oss),
    ("deepseek_v2", deepseek::deepseek_v2),
    ("deepseek_v3", deepseek::deepseek_v3),
    ("deepseek_v32", deepseek::deepseek_v32),
    ("kimi_k2", deepseek::deepseek_v3),
    ("kimi_vl", deepseek::kimi_vl),
    ("youtu", deepseek::youtu),
    ("youtu_llm", deepseek::youtu),
    ("youtu_vl", deepseek::youtu),
    ("glm4_moe", glm::glm4_moe),
    ("glm4_moe_lite", glm::glm4_moe_lite),
    ("glm_moe_dsa", glm::glm_moe_dsa),
    ("solar_open", glm::solar_open),
    ("dots1", dots::dots1),
    ("exaone_moe", exaone::exaone_moe),
    ("bailing_moe", bailing::bailing_moe),
    ("llada2_moe", bailing::llada2_moe),
];

/// Whether the config is that of Gemma 4's assistant, which is no model by itself.
pub fn is_assistant(config: &Config) -> bool {
    config.get("model_type").is_some_and(|it| it == "gemma4_assistant" || it == "gemma4_unified_assistant")
}

/// Returns an assistant's spec, or `None` after an error, which has been reported.
pub fn read_assistant(config: &Config) -> Option<AssistantSpec> {
    let spec = gemma::gemma4_assistant(config);
    (!config.findings.has_errors()).then_some(spec)
}

/// Returns the name of the config's family and its spec, or `None` after an error, which has been reported.
pub fn read(config: &Config) -> Option<(&'static str, Spec)> {
    if is_assistant(config) {
        let message = "This is Gemma 4's assistant, which drafts tokens for a model and cannot answer by itself.";
        let hint = "Open the Gemma 4 model that it was made for, and name the assistant as that model's draft.";
        config.findings.add(Diagnostic::new(Code::ArchitectureUnsupported, "model_type", message, hint));
        return None;
    }
    let declared = config.get("model_type");
    let Some(&(name, family)) = FAMILIES.iter().find(|(name, _)| declared.is_some_and(|it| it == name)) else {
        config.findings.add(unsupported_family("model_type", declared));
        return None;
    };
    let spec = family(config);
    (!config.findings.has_errors()).then_some((name, spec))
}
