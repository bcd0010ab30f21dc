//! Generates replies: the context window, prefix reuse, sampling and speculation.

pub mod logits;
mod penalties;
pub mod prefill;
mod reply;
pub mod sampler;
mod speculation;
pub mod window;

pub use reply::{LoopGuard, reply};
pub use speculation::Drafters;
