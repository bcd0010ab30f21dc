//! Reads a model's calls of tools out of its reply, and writes past calls as the model would.

mod bare;
mod buffer;
mod call;
mod format;
mod json;
mod literal;
mod output;
mod parser;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reply;
#[cfg(test)]
mod tests;
mod write;

pub use buffer::TokenKind;
pub use format::*;
pub use json::exact_json;
pub use output::{Output, Parsed};
pub use parser::{CallParser, CallRules};
pub use reply::ReplyParser;
use serde_json::Value;
pub use write::{gemma_value, spaced_json};

/// The limit on the nesting of a schema and of a call's arguments. It is below what a template can write as JSON.
pub const MAX_DEPTH: usize = 48;
/// The limit on a tool's name, which is MCP's.
pub const MAX_NAME_BYTES: usize = 128;

/// Whether a tool's name may have `character`. No format ends a name with one of these.
pub fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-./".contains(character)
}

pub fn is_deeper_than(value: &Value, depth: usize) -> bool {
    let is_too_deep = |inner| depth == 0 || is_deeper_than(inner, depth - 1);
    match value {
        Value::Array(items) => items.iter().any(is_too_deep),
        Value::Object(members) => members.values().any(is_too_deep),
        _ => false,
    }
}

/// Whether `id` is nine letters or digits. Mistral's models take no other ids, so the engine makes all of its own so.
pub fn is_short_id(id: &str) -> bool {
    id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

pub fn short_id(random: &mut fastrand::Rng) -> String {
    (0..9).map(|_| random.alphanumeric()).collect()
}
