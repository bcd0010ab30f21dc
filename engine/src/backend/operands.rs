//! The operands of the back ends' operations: weights, grouped as they are used, and settings.

use std::ops::Range;

use super::Routing;
use crate::weights::{Linear, Vector};

/// An RMS norm or a layer norm. It normalizes as many values together as it has weights: a whole row, or each head of
/// it.
#[derive(Clone)]
pub struct Norm {
    pub weights: Vector,
    pub epsilon: f32,
    /// With a bias this is a layer norm, which also subtracts the mean. Without one it is an RMS norm.
    pub bias: Option<Vector>,
}

/// A gated activation, which combines an MLP's `gate` and `up` projections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `silu(gate) · up`
    Silu,
    /// `gelu(gate) · up`, in its tanh form
    Gelu,
    /// `sigmoid(gate) · up`
    Sigmoid,
    /// `min(silu(gate), limit) · up`. SiLU never falls under −0.28, so this is a clip at ±`limit`.
    ClippedSilu { limit: f32 },
    /// `g · sigmoid(alpha · g) · (clamp(up, ±limit) + 1)`, where `g = min(gate, limit)`
    Shifted { alpha: f32, limit: f32 },
    /// `relu(gate) · up`, which is the squared ReLU if both are the same
    Relu,
    /// `gate · up`
    Product,
}

/// An elementwise function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointwise {
    Scale(f32),
    /// `cap · tanh(x / cap)`
    SoftCap(f32),
    /// GELU in its tanh form.
    Gelu,
    /// `x · Φ(x)`, where `Φ` is the normal distribution.
    ExactGelu,
    /// A clamp that keeps a NaN.
    Clamp {
        least: f32,
        most: f32,
    },
}

pub enum GateUp {
    Separate(Box<[Linear; 2]>),
    /// One projection, whose even outputs are the gate and whose odd outputs are `up`.
    Interleaved(Box<Linear>),
    /// One projection, whose first half is the gate. It is stored transposed, so the halves cannot be sliced apart.
    Halves(Box<Linear>),
    /// One projection, which is its own gate.
    UpOnly(Box<Linear>),
}

impl GateUp {
    pub fn linears(&self) -> &[Linear] {
        match self {
            Self::Separate(both) => &**both,
            Self::Interleaved(one) | Self::Halves(one) | Self::UpOnly(one) => std::slice::from_ref(one),
        }
    }

    /// The same layout, with `change` made to each linear.
    pub fn map(&self, change: impl Fn(&Linear) -> Linear) -> Self {
        match self {
            Self::Separate(both) => Self::Separate(Box::new(both.each_ref().map(change))),
            Self::Interleaved(one) => Self::Interleaved(Box::new(change(one))),
            Self::Halves(one) => Self::Halves(Box::new(change(one))),
            Self::UpOnly(one) => Self::UpOnly(Box::new(change(one))),
        }
    }
}

pub struct Mlp {
    pub gate_up: GateUp,
    pub gating: Gating,
    pub down: Linear,
}

impl Mlp {
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.gate_up.linears().iter().chain([&self.down])
    }
}

/// A mixture of experts: MLPs of one shape, of which a router picks a few for each token.
pub struct Experts {
    pub router: Linear,
    /// A bias that is added to the router's scores to choose experts, but not to weight them.
    pub choice_bias: Option<Vector>,
    pub routing: Routing,
    /// An extra scale for each expert's output.
    pub output_scales: Option<Vector>,
    pub mlps: Vec<Mlp>,
}

impl Experts {
    /// Chooses one token's experts from its router logits, and returns each with its weight.
    pub fn route(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let mut routes = self.routing.route(logits, self.choice_bias.as_ref().map(Vector::values));
        if let Some(scales) = &self.output_scales {
            routes.iter_mut().for_each(|(expert, weight)| *weight *= scales.values()[*expert]);
        }
        routes
    }
}

/// A depthwise causal convolution.
pub struct Convolution {
    /// A row of weights for each input, oldest first.
    pub taps: Vector,
    pub bias: Option<Vector>,
    /// How many earlier tokens it sees, which is one fewer than it has taps.
    pub history: usize,
    /// Whether SiLU follows.
    pub silu: bool,
}

/// Mamba-2's selective scan. Each head keeps a recurrent state `S`, its memory, of `state_size` rows. For each token it
/// does `S ← exp(rate · Δ) · S + B · Δ · xᵀ`, and outputs `CᵀS + skip · x`, where `Δ = softplus(dt + bias)`.
pub struct Scan {
    pub heads: usize,
    pub head_width: usize,
    /// The number of runs of consecutive heads that share `B` and `C`.
    pub groups: usize,
    pub state_size: usize,
    /// For each head, the papers' `A`, the bias of `dt`, and `D`.
    pub rates: Vector,
    pub biases: Vector,
    pub skips: Vector,
}

impl Scan {
    /// The width of a row of all `x`, all `B`, then all `C`.
    pub fn input_width(&self) -> usize {
        self.heads * self.head_width + 2 * self.groups * self.state_size
    }

    /// Where a head's `x`, `B` and `C` start in such a row.
    pub fn starts(&self, head: usize) -> [usize; 3] {
        let b = self.heads * self.head_width + head / (self.heads / self.groups) * self.state_size;
        [head * self.head_width, b, b + self.groups * self.state_size]
    }

    pub fn decay_and_step(&self, head: usize, dt: f32) -> (f32, f32) {
        let step = softplus(dt + self.biases.values()[head]);
        ((self.rates.values()[head] * step).exp(), step)
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// The gated delta rule of linear attention. Each value head keeps a recurrent state `S`, its memory, of `key_width`
/// rows. For each token it does `S ← decay · S`, then `S ← S + k · strength · (v − kᵀS)`, and outputs `qᵀS`.
///
/// `k` is normalized to length one, and `q` to `key_width^−½`. `decay = exp(rate · softplus(a + bias))`, and
/// `strength = sigmoid(b)` is the papers' β.
pub struct DeltaRule {
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
    /// If true, value head `h` uses key head `h % key_heads`. Otherwise consecutive value heads share a key head.
    pub tiled: bool,
    pub rates: Vector,
    pub biases: Vector,
}

impl DeltaRule {
    /// The epsilon of the L2 norm of queries and keys.
    pub const EPSILON: f32 = 1e-6;

    /// Where a value head's query, key and value start in a row of all queries, all keys, then all values.
    pub fn starts(&self, head: usize) -> [usize; 3] {
        let key_head = if self.tiled { head % self.key_heads } else { head / (self.value_heads / self.key_heads) };
        let (query, keys) = (key_head * self.key_width, self.key_heads * self.key_width);
        [query, keys + query, 2 * keys + head * self.value_width]
    }

    pub fn decay_and_strength(&self, head: usize, a: f32, b: f32) -> (f32, f32) {
        let step = softplus(a + self.biases.values()[head]);
        ((self.rates.values()[head] * step).exp(), 1.0 / (1.0 + (-b).exp()))
    }
}

/// Which of a head's `2n` rotated values RoPE treats as pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Value `j` pairs with value `j + n`.
    Halves,
    /// Value `2j` pairs with value `2j + 1`.
    Adjacent,
}

/// What a KV cache holds for one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    pub heads: usize,
    pub key_width: usize,
    pub values: Values,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// The values are stored beside the keys, and have this width.
    Own(usize),
    /// The values are a prefix of the keys, of this width, as in latent attention.
    KeyPrefix(usize),
}

impl CacheShape {
    pub fn value_width(&self) -> usize {
        let (Values::Own(width) | Values::KeyPrefix(width)) = self.values;
        width
    }

    pub fn stored_value_width(&self) -> usize {
        if let Values::Own(width) = self.values { width } else { 0 }
    }
}

/// The slots of a ring that holds `span` consecutive positions out of so many `positions`. If they are fewer than the
/// positions, they are a multiple of 64, so that an aligned tile of attention never wraps.
pub fn ring_capacity(span: usize, positions: usize) -> usize {
    span.min(positions).next_multiple_of(64).min(positions)
}

/// What the next step needs of a sliding-window layer's cache.
pub struct Slide<'a> {
    /// The positions before the step that must stay readable. The step begins at their end.
    pub earlier: Range<usize>,
    /// The number of positions that the step writes.
    pub tokens: usize,
    /// The snapshots' windows, which an export or a later step may ask for.
    pub kept: &'a [Range<usize>],
}

/// The settings of one attention step. Query `t` is at `position + t`, and sees the positions up to the end of its
/// block.
pub struct Attend<'a> {
    pub position: usize,
    /// The size of the blocks within which attention is bidirectional; 1 makes it causal. Blocks count from position
    /// zero, and the last query ends one.
    pub block: usize,
    /// If this is not zero, the step ends here and each query also sees the rest of it, as a picture's rows do in Gemma.
    /// A window still counts back from the end of the query's block.
    pub two_way_end: usize,
    pub scale: f32,
    /// If set, each scaled score becomes `cap · tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The length of a sliding window, including the query's own position.
    pub window: Option<usize>,
    /// Attention sinks: one extra logit for each head, which has no value.
    pub sinks: Option<&'a Vector>,
    pub selection: Option<&'a Selection>,
}

/// The positions that sparse attention lets each query see, as one bit for each position.
pub struct Selection(Vec<Vec<u64>>);

impl Selection {
    /// Keeps the `count` best positions of each query; `scores` has one for each position that it could see.
    pub fn best<'a>(scores: impl Iterator<Item = &'a [f32]>, count: usize) -> Self {
        let keep = |scores: &[f32]| {
            let mut words = vec![0; scores.len().div_ceil(64)];
            for position in super::scores::best(scores, count) {
                words[position / 64] |= 1 << (position % 64);
            }
            words
        };
        Self(scores.map(keep).collect())
    }

    /// Drops the selections of the first `queries`.
    pub fn skip(&mut self, queries: usize) {
        self.0.drain(..queries);
    }
}

impl Attend<'_> {
    #[cfg_attr(not(target_os = "macos"), allow(dead_code))]
    pub fn is_causal(&self) -> bool {
        self.block == 1 && self.two_way_end == 0
    }

    /// The positions that query `token` may see, before any selection.
    pub fn range(&self, token: usize) -> Range<usize> {
        let end = (self.position + token + 1).next_multiple_of(self.block);
        self.window.map_or(0, |window| end.saturating_sub(window))..end.max(self.two_way_end)
    }

    /// The attention mask of query `token`, as one bit for each of the 64 positions from `64 · word` on.
    pub fn visible(&self, token: usize, word: usize) -> u64 {
        let from = |position: usize| u64::MAX.unbounded_shl(position.saturating_sub(64 * word).min(64) as u32);
        let Range { start, end } = self.range(token);
        let selected = self.selection.map_or(u64::MAX, |it| it.0[token].get(word).copied().unwrap_or(0));
        from(start) & !from(end) & selected
    }

    /// The first `words` words of [`Self::visible`], for each of the first `tokens` queries.
    pub fn all_visible(&self, tokens: usize, words: usize) -> Vec<u64> {
        (0..tokens * words).map(|i| self.visible(i / words, i % words)).collect()
    }
}
