//! Refuses a model of a family that sconce does not run, and offers the nearest way forward.

use sconce_protocol::{Code, Diagnostic, HintPhrase};
use serde_json::Value;

use super::excerpt;

/// Models that do not chat: what each is, and parts of the names of its types.
const OTHER_KINDS: [(&str, &[&str]); 6] = [
    (
        "an embedding model or a text classifier",
        &["bert", "embed", "mpnet", "electra", "t5encoder", "colpali", "colqwen"],
    ),
    ("a speech or sound model", &["whisper", "wav", "speech", "tts", "asr", "parakeet", "kokoro", "moshi", "musicgen"]),
    ("an image encoder, such as a chat model's mmproj file", &["clip", "siglip"]),
    ("a model that classifies images", &["resnet", "convnext", "dinov", "detr", "mobilenet", "timm"]),
    ("a model that makes images or video", &["flux", "sdxl", "sd1", "sd3", "hidream", "ltxv", "hyvid", "qwenimage"]),
    ("a draft model, which only guesses tokens for another", &["eagle", "dflash"]),
];

/// Starts of the names of types, and the nearest models that sconce runs. The first match decides.
const RELATIVES: [(&[&str], &str); 19] = [
    (&["gemma3n"], "Gemma 4 E2B or E4B"),
    (&["paligemma", "recurrentgemma", "t5gemma", "vaultgemma", "gemma"], "Gemma 3 or Gemma 4"),
    (&["phi"], "Phi-4 or Phi-4-mini"),
    (&["mllama"], "Llama 3.1, on which it is built"),
    (&["llama", "deci"], "Llama 3.3, 3.2 or 3.1"),
    (&["qwen"], "Qwen3.5 or Qwen3"),
    (&["mistral", "ministral", "pixtral", "voxtral"], "Ministral 3 or Mistral Small 3.2"),
    (&["deepseek"], "DeepSeek-V3.2, or a distillation of DeepSeek-R1"),
    (&["glm", "chatglm"], "GLM-4.7-Flash"),
    (&["granite", "bamba"], "Granite 4"),
    (&["olmo", "flexolmo", "molmo"], "Olmo 3 or OLMo 2"),
    (&["nemotron"], "Nemotron 3 Nano"),
    (&["lfm"], "LFM2 or LFM2.5"),
    (&["minimax"], "MiniMax-M2"),
    (&["kimi"], "Kimi K2 or Kimi-VL"),
    (&["minicpm"], "MiniCPM-V 4.6"),
    (&["smolvlm", "idefics"], "SmolVLM"),
    (&["starcoder", "gptbigcode", "codegen", "codeshell", "refact"], "Qwen3-Coder or Qwen2.5-Coder, for code"),
    (&["mamba", "falconmamba", "falconh1", "jamba", "zamba"], "Granite 4-H or Nemotron 3 Nano, which use Mamba-2"),
];

/// The error for the type that a model declares under `key`, which is `model_type` or `general.architecture`.
pub fn refusal(key: &str, declared: Option<&Value>) -> Diagnostic {
    let refuse = |message: String, hint: &str| Diagnostic::new(Code::ArchitectureUnsupported, key, message, hint);
    let Some(declared) = declared.filter(|it| !it.is_null()) else {
        let hint = "Check that this is a chat model, saved by transformers or MLX or converted by llama.cpp.";
        return refuse(format!("{key} is missing, so the model's family is unknown."), hint);
    };
    // Ollama's later files of this architecture have been restated as llama.cpp's by now.
    if key != "model_type" && declared == "gptoss" {
        let message =
            format!("{key} is {declared}, in Ollama's first layout of the experts, which sconce does not read.");
        return refuse(message, "Pull the model again with Ollama, whose current files of gpt-oss run.");
    }
    let declared = excerpt(declared);
    // transformers and llama.cpp punctuate the same name differently.
    let name: String = declared.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
    // A model that is "embedded" is a chat model for small devices.
    let has = |part: &&str| name.replace("embedded", "").contains(part);
    if let Some((kind, _)) = OTHER_KINDS.iter().find(|(_, parts)| parts.iter().any(has)) {
        let message = format!("{key} is {declared}, so this is {kind}. sconce runs only models that chat.");
        return refuse(message, "Choose an instruct or chat model.");
    }
    let server = if key == "model_type" { "a server such as vLLM" } else { "llama-server or Ollama" };
    let serve = format!("run it in {server}, and {}", HintPhrase::ConnectToServer);
    let hint = match RELATIVES.iter().find(|(starts, _)| starts.iter().any(|start| name.starts_with(start))) {
        Some((_, nearest)) => format!("The nearest that sconce runs is {nearest}. To keep this model, {serve}."),
        None => format!("To chat with this model, {serve}."),
    };
    refuse(format!("{key} is {declared}, which sconce cannot run."), &hint)
}
