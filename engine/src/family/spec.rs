//! What steers the decoder. It names features, never families.

use crate::kernels::{Gating, Pairing, Routing};

pub struct Spec {
    pub vocabulary: usize,
    pub hidden: usize,
    /// The longest context that the model declares.
    pub context_limit: usize,
    pub norm_epsilon: f32,
    /// Whether the embedding serves as the output projection when none is stored.
    pub tied: bool,
    /// Whether each column of the output projection is divided by its length.
    pub normalize_head: bool,
    pub embedding_scale: f32,
    /// On each branch, as it joins the residual.
    pub residual_scale: f32,
    pub logit_divisor: f32,
    pub attention: AttentionSpec,
    pub rope: RopeSpec,
    pub mlp_bias: bool,
    pub layers: Vec<LayerSpec>,
    /// Whether layers stored beyond the last are a multi-token-prediction trailer.
    pub trailer: bool,
}

#[derive(Clone, Copy)]
pub struct LayerSpec {
    /// Counts the current token.
    pub window: Option<usize>,
    pub rope: bool,
    pub sparse: Option<Sparse>,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Copy)]
pub enum FeedForward {
    Dense { width: usize },
    Experts(ExpertSpec),
}

#[derive(Clone, Copy)]
pub struct AttentionSpec {
    pub heads: usize,
    pub scale: f32,
    /// On the projections that read the layer's input.
    pub input_bias: bool,
    pub output_bias: bool,
    pub sinks: bool,
    pub kind: AttentionKind,
}

#[derive(Clone, Copy)]
pub enum AttentionKind {
    Grouped(Grouped),
    Latent(Latent),
}

/// Several query heads share each head of keys and values.
#[derive(Clone, Copy)]
pub struct Grouped {
    pub kv_heads: usize,
    pub head_width: usize,
    /// An RMS norm on each head of queries and keys, before rope.
    pub qk_norm: bool,
}

/// Keys and values are projections of one small latent, which is all that is cached, with one rotary key.
#[derive(Clone, Copy)]
pub struct Latent {
    /// Queries have a latent of their own, if this is set.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// A head of queries is `plain_width` values without rope, then `rope_width` with it.
    pub plain_width: usize,
    pub rope_width: usize,
    pub value_width: usize,
}

/// Attention sees only the positions that an indexer picks.
#[derive(Clone, Copy)]
pub enum Sparse {
    Own(IndexerSpec),
    /// Takes the picks of the last layer that has an indexer.
    Shared,
}

#[derive(Clone, Copy)]
pub struct IndexerSpec {
    pub heads: usize,
    pub head_width: usize,
    pub picks: usize,
    pub pairing: Pairing,
}

#[derive(Clone, Copy)]
pub struct ExpertSpec {
    pub count: usize,
    pub width: usize,
    /// Of the MLP that every token takes besides. Zero if there is none.
    pub shared_width: usize,
    pub routing: Routing,
    pub gating: Gating,
    pub choice_bias: bool,
    pub router_bias: bool,
    pub expert_bias: bool,
    /// Where gate and up are stored as one, they alternate, and floats are stored transposed.
    pub interleaved: bool,
}

pub struct RopeSpec {
    /// In radians a position, for each rotated pair.
    pub frequencies: Vec<f32>,
    /// Multiplies cosine and sine.
    pub magnitude: f32,
    pub pairing: Pairing,
}
