//! The APIs that the server speaks. Each has a parser, from a request's fields to an [`Asked`], and an [`Output`].

mod asked;
pub mod chat;
pub mod completions;
mod conversation;
mod fields;
pub mod messages;
mod openai;
mod output;
pub mod responses;
mod settings;

use serde_json::{Value, json};

pub use self::asked::Asked;
pub use self::fields::Fields;
pub use self::output::{Block, Output, Reply, Sse};
use super::refusal::Refusal;

pub type Parsed = Result<(Asked, Box<dyn Output>), Refusal>;
/// Takes the fields that it knows. Those that it leaves are refused.
pub type Parser = fn(&mut Fields) -> Parsed;

/// The answer of `/v1/models`, from each model's name and its context if that is known.
pub fn model_list(models: &[(String, Option<usize>)], is_anthropic: bool) -> Value {
    let entry = |(name, context): &(String, Option<usize>)| match is_anthropic {
        true => json!({
            "type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active", "max_input_tokens": context,
        }),
        false => json!({"object": "model", "id": name, "created": 0, "owned_by": "sconce", "max_model_len": context}),
    };
    let data: Vec<_> = models.iter().map(entry).collect();
    if !is_anthropic {
        return json!({"object": "list", "data": data});
    }
    let [first, last] = [models.first(), models.last()].map(|model| model.map(|(name, _)| name));
    json!({"data": data, "has_more": false, "first_id": first, "last_id": last})
}
