//! The description of a model that steers the decoder. It names features, never families.

use crate::backend::{Gating, Pairing, Routing};

#[derive(Clone, Debug)]
pub struct Spec {
    pub vocabulary: usize,
    pub hidden: usize,
    /// The longest context that the model declares.
    pub context_limit: usize,
    pub norm_epsilon: f32,
    /// An offset that is added to the weights of norms, unless a converter has done so.
    pub norm_offset: f32,
    /// Whether each branch normalizes its input.
    pub pre_norms: bool,
    /// Whether each branch is normalized before it joins the residual.
    pub post_norms: bool,
    /// Whether the embedding serves as the output projection when none is stored.
    pub tied: bool,
    /// Whether each column of the output projection is divided by its length.
    pub normalize_head: bool,
    pub embedding_scale: f32,
    /// A factor on each branch as it joins the residual.
    pub residual_scale: f32,
    pub logit_divisor: f32,
    pub logit_cap: Option<f32>,
    /// The model's RoPEs. An attention layer names one by its index.
    pub ropes: Vec<RopeSpec>,
    pub attention_temperature: Option<AttentionTemperature>,
    /// The activation of dense MLPs and shared experts.
    pub gating: Gating,
    /// Whether MLPs and experts have a gate projection. Without one, the up projection is its own gate.
    pub gated_mlps: bool,
    pub mlp_bias: bool,
    /// The width of the per-layer embedding, if each layer gets one for each token.
    pub per_layer_width: Option<usize>,
    /// The token whose per-layer embedding the rows of a picture take.
    pub pad_token: u32,
    /// Whether each layer's output has a stored factor.
    pub layer_scales: bool,
    pub layers: Vec<LayerSpec>,
    /// Whether layers that are stored after the last are for multi-token prediction (MTP).
    pub trailing_layers_are_mtp: bool,
    /// The layer of the MTP head, if sconce can run this family's. A checkpoint may still lack the head.
    pub mtp_layer: Option<LayerSpec>,
    pub diffusion: Option<Diffusion>,
}

/// Block diffusion: the model fills in a block of masked tokens, each predicted in place. A token sees all of its own
/// block.
#[derive(Clone, Copy, Debug)]
pub struct Diffusion {
    pub block: usize,
    pub mask_token: u32,
}

/// Llama 4's scaling of the queries, which sharpens attention as the position passes each multiple of `period`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionTemperature {
    pub beta: f32,
    pub period: usize,
}

impl AttentionTemperature {
    pub fn query_scale(&self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

impl Spec {
    /// The layers that have attention, with their numbers.
    pub(super) fn attentions(&mut self) -> impl Iterator<Item = (usize, &mut AttentionSpec)> {
        self.layers.iter_mut().enumerate().filter_map(|(index, layer)| match &mut layer.mixer {
            Mixer::Attention(attention) => Some((index, attention)),
            _ => None,
        })
    }

    /// Returns the spec with `change` made to each layer's attention.
    pub(super) fn with_attention(mut self, change: impl Fn(usize, &mut AttentionSpec)) -> Self {
        self.attentions().for_each(|(index, attention)| change(index, attention));
        self
    }

    /// Returns the spec with `change` made to each layer's grouped-query attention.
    pub(super) fn with_grouped(self, change: impl Fn(&mut Grouped)) -> Self {
        self.with_attention(|_, attention| {
            if let AttentionKind::Grouped(heads) = &mut attention.kind {
                change(heads);
            }
        })
    }

    /// Whether a picture has to be read in one step.
    pub fn has_two_way_pictures(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, Mixer::Attention(it) if it.two_way_pictures))
    }

    /// Gives `mixer` to the layers for which `has_it` is true.
    pub(super) fn with_mixer(mut self, mixer: Mixer, has_it: impl Fn(usize) -> bool) -> Self {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if has_it(index) {
                layer.mixer = mixer;
            }
        }
        self
    }

    pub(super) fn without_rope(self) -> Self {
        Self { ropes: Vec::new(), ..self.with_attention(|_, it| it.rope = None) }
    }

    /// Names an MTP head whose layer has the model's first attention and its last feed-forward part.
    pub(super) fn with_mtp_head(mut self) -> Self {
        let attention = self.attentions().next().map(|(_, attention)| Mixer::Attention(*attention));
        self.mtp_layer = attention.zip(self.layers.last()).map(|(mixer, last)| LayerSpec { mixer, ..*last });
        self
    }
}

/// Gemma 4's assistant: a draft head that is published apart from its model, and attends to that model's KV cache.
pub struct AssistantSpec {
    /// The assistant's own layers. Which of the model's caches each reads is settled when it is loaded.
    pub spec: Spec,
    /// The hidden width of the model that it was trained for.
    pub target_hidden: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerSpec {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

/// The token mixer: the part of a layer that lets a token see the earlier ones.
#[derive(Clone, Copy, Debug)]
pub enum Mixer {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
    Mamba(MambaSpec),
    ShortConv(ShortConvSpec),
    /// The layer has only a feed-forward part.
    None,
}

/// A Mamba-2 layer: a selective state-space model, with a recurrent state of fixed size.
#[derive(Clone, Copy, Debug)]
pub struct MambaSpec {
    pub heads: usize,
    pub head_width: usize,
    /// The number of runs of heads that share their `B` and `C`, and are normalized together.
    pub groups: usize,
    pub state_size: usize,
    pub conv_width: usize,
    pub conv_bias: bool,
    /// Whether the input and output projections have biases.
    pub bias: bool,
}

/// LFM2's short convolution, which has a gate before it and one after it.
#[derive(Clone, Copy, Debug)]
pub struct ShortConvSpec {
    pub conv_width: usize,
    /// Whether the convolution and both projections have biases.
    pub bias: bool,
}

/// A gated DeltaNet layer: linear attention with a recurrent state of fixed size.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
    /// The kernel width of the causal convolution that comes before the delta rule.
    pub conv_width: usize,
    /// Whether the fused input projections list their outputs key head by key head. A GGUF then keeps the value heads
    /// in their source's order.
    pub by_key_head: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum FeedForward {
    Dense {
        width: usize,
    },
    Experts(ExpertSpec),
    /// The layer has only a mixer.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub scale: f32,
    /// If set, each scaled score becomes `cap · tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Whether the projections that read the layer's input have biases.
    pub input_bias: bool,
    pub output_bias: bool,
    pub sinks: bool,
    /// The sliding window, including the current token.
    pub window: Option<usize>,
    /// Whether the rows of one picture see each other, and not only the earlier ones.
    pub two_way_pictures: bool,
    pub rope: Option<usize>,
    pub sparse: Option<Sparse>,
    pub kind: AttentionKind,
}

#[derive(Clone, Copy, Debug)]
pub enum AttentionKind {
    Grouped(Grouped),
    Latent(Latent),
}

/// Grouped-query attention: several query heads share each head of keys and values.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grouped {
    pub kv_heads: usize,
    pub head_width: usize,
    /// Whether queries and keys have an RMS norm before RoPE.
    pub qk_norm: bool,
    /// Whether that norm spans all heads, and not each head by itself.
    pub qk_norm_spans_heads: bool,
    /// Whether each head of values has an RMS norm without weights.
    pub value_norm: bool,
    /// Whether the keys' projection gives the values too.
    pub values_from_keys: bool,
    /// Whether each head of queries is followed by a gate for its output.
    pub output_gate: bool,
    /// The earlier layer whose KV cache this one reads, if it has no keys and values of its own.
    pub shares_cache_of: Option<usize>,
}

/// Multi-head latent attention (MLA): keys and values are projections of one small latent. Only the latent and one RoPE
/// key are cached.
#[derive(Clone, Copy, Debug)]
pub struct Latent {
    /// The rank of the queries' own latent, if they have one.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// A head of queries has `nope_width` values without RoPE, then `rope_width` values with it.
    pub nope_width: usize,
    pub rope_width: usize,
    pub value_width: usize,
}

/// Sparse attention: a token sees only the earlier tokens that an indexer selects.
#[derive(Clone, Copy, Debug)]
pub enum Sparse {
    Own(IndexerSpec),
    /// The layer reuses the selection of the last layer that has an indexer.
    Shared,
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerSpec {
    pub heads: usize,
    pub head_width: usize,
    /// How many earlier tokens the indexer selects.
    pub top_k: usize,
    pub pairing: Pairing,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertSpec {
    pub count: usize,
    pub width: usize,
    /// The width of the shared expert, which every token uses. Zero if there is none.
    pub shared_width: usize,
    pub shared_kind: SharedExpertKind,
    pub routing: Routing,
    pub gating: Gating,
    pub choice_bias: bool,
    pub router_bias: bool,
    pub expert_bias: bool,
    /// Whether a fused gate and up projection alternates their rows. Unquantized, it is then also stored transposed.
    pub interleaved: bool,
    /// Whether stacked experts may be stored transposed, which their shapes then show.
    pub maybe_transposed: bool,
    /// The width of the routed experts' input and output, if they work in a narrower space than the residual's.
    pub latent_width: Option<usize>,
}

/// How the shared expert's output is merged with that of the routed experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SharedExpertKind {
    Added,
    /// The shared expert has a sigmoid gate.
    Gated,
    /// The shared and the routed experts each have a norm before and after them. The router has a norm too, and each
    /// expert a factor.
    Normed,
}

#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// The frequency of each rotated pair, in radians for each position.
    pub frequencies: Vec<f32>,
    /// LongRoPE's original context, and the frequencies that are used if the context is longer than that.
    pub long: Option<(usize, Vec<f32>)>,
    /// A factor on the cosines and sines.
    pub magnitude: f32,
    pub pairing: Pairing,
    /// For M-RoPE, how many frequencies follow a picture's rows, and how many its columns.
    pub sections: Option<[usize; 2]>,
}

impl RopeSpec {
    /// The axis of a position that rotates a pair: 0 for time, 1 for the row, and 2 for the column. The axes take turns
    /// until their sections are used up, and time has the rest.
    pub fn axis(&self, pair: usize) -> usize {
        match (self.sections, pair % 3) {
            (Some(sections), axis @ 1..) if pair / 3 < sections[axis - 1] => axis,
            _ => 0,
        }
    }
}
