//! A loaded model, in three parts.
//!
//! - A [`SharedBackend`] is a device and its one thread pool. Several networks can run on it.
//! - A [`Network`] is a [`Spec`](crate::family::Spec) and its weights on a back end. Running it never changes it.
//! - A [`Sequence`] is one conversation's KV cache, recurrent state and snapshots. A network can have several.
//!
//! A sequence reads a prompt, which is a list of [`Segment`]s, in steps. Each step is one pass through the decoder.

mod attention;
mod costs;
mod decoder;
pub mod device_errors;
mod feed_forward;
mod growth;
mod head;
#[cfg(test)]
mod head_tests;
mod network;
mod output;
mod prefetch;
mod recurrent;
mod recurrent_state;
mod segment;
mod sequence;
mod shared_backend;
pub mod state;
#[cfg(test)]
mod tests;
pub mod vision;
pub mod weights;

pub use costs::{StepCosts, WIDEST_DRAFT_STEP};
pub use growth::{CacheGrowth, MemoryGauge};
pub use network::{ContextRange, Network};
pub use prefetch::Prefetcher;
use segment::Position;
pub use segment::{Contents, Embeddings, Grid, Segment, common_prefix};
pub use sequence::Sequence;
pub use shared_backend::SharedBackend;
