//! Generates replies: the context window, prefix reuse, sampling and speculation.

mod constraint;
pub mod logits;
mod parked;
mod penalties;
mod pictures;
pub mod prefill;
mod reply;
pub mod sampler;
mod speculation;
pub mod window;

pub use constraint::{SCHEMA_BYTES, TokenTrie, check_schema, pattern_as_regex};
pub use parked::ParkedCaches;
pub use pictures::{PictureEncoder, PromptPictures};
pub use reply::{LoopGuard, Model, complete, reply};
pub use speculation::Drafters;
