//! Vision towers. Each family is a function from a config to a [`VisionSpec`], with the defaults that transformers has.

mod families;
mod keys;
mod spec;

use sconce_protocol::{Code, Diagnostic};
pub use spec::*;

use super::Spec;
use crate::checkpoint::{Config, excerpt};

type Family = fn(&Config, &Spec) -> VisionSpec;

/// The towers, by the `model_type` of the whole model.
const FAMILIES: &[(&str, Family)] = &[
    ("idefics3", families::smolvlm),
    ("smolvlm", families::smolvlm),
    ("qwen3_vl", families::qwen3_vl),
    ("qwen3_vl_moe", families::qwen3_vl),
    ("qwen3_5", families::qwen3_5),
    ("qwen3_5_moe", families::qwen3_5),
    ("gemma3", families::gemma3),
    ("gemma4", families::gemma4),
    ("gemma4_unified", families::gemma4_unified),
    ("kimi_vl", families::kimi_vl),
    ("minicpmv4_6", families::minicpm),
    ("youtu_vl", families::youtu_vl),
];

/// Returns the spec of the tower that feeds `decoder`, or `None` after an error, which has been reported.
pub fn read(config: &Config, decoder: &Spec) -> Option<VisionSpec> {
    let declared = config.get("model_type");
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| declared.is_some_and(|it| it == name)) else {
        let name = declared.map_or("missing".into(), excerpt);
        let message = format!("model_type is {name}, whose vision tower sconce cannot run.");
        let hint = "For pictures, choose Qwen3.5, Qwen3-VL, Gemma 4, Gemma 3 or SmolVLM.";
        config.findings.add(Diagnostic::new(Code::ArchitectureUnsupported, "model_type", message, hint));
        return None;
    };
    let spec = family(config, decoder);
    (!config.findings.has_errors()).then_some(spec)
}
