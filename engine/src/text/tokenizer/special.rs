//! Special tokens, as the files beside a vocabulary name them.

use serde_json::Value;

/// Control tokens that end a turn in some family. Files often fail to declare them.
pub const END_SPELLINGS: [&str; 19] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<eos>",
    "<|return|>",
    "<|call|>",
    "<|flush|>",
    "<|calls|>",
    "[EOT]",
    "[EOS]",
    "<EOT>",
    "[e~[",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// The spelling of a token in a config, where it is a string or an object with `content`.
pub fn token_spelling(entry: &Value) -> Option<&str> {
    entry.as_str().or_else(|| entry["content"].as_str()).filter(|spelling| !spelling.is_empty())
}

/// Whether a token is spelled like a tag around calls or results, as Qwen's `<tool_response>`. Few vocabularies mark
/// these as special.
pub fn is_call_marker(spelling: &str) -> bool {
    let is_about_calls = |word| spelling.to_ascii_lowercase().contains(word);
    spelling.starts_with(['<', '[']) && ["tool", "function", "arg_"].into_iter().any(is_about_calls)
}
