//! A model's weights in the one shape that the decoder runs, whatever file they came from.

use crate::backend::{CacheShape, DeltaRule, Experts, Mlp, Norm};
use crate::checkpoint::MappedFiles;
use crate::family::{AttentionSpec, Grouped, IndexerSpec, Latent, Spec};
use crate::weights::{Linear, Matrix, Vector};

pub struct Weights {
    pub embedding: Matrix,
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    /// The norm before the output matrix: the final norm, with any divisor of the logits folded in.
    pub head_norm: Norm,
    pub head: Linear,
    pub draft_head: Option<DraftHead>,
}

/// A few layers that guess the next tokens from the model's hidden state: an MTP head, or Gemma 4's assistant.
pub struct DraftHead {
    /// The description of the head's own layers.
    pub spec: Spec,
    pub kind: DraftHeadKind,
    /// The projection of a token's embedding, followed by the hidden state before that token.
    pub input: Linear,
    pub layers: Vec<Layer>,
    /// The norm after the last layer.
    pub norm: Norm,
    /// The size of the head's own tensors.
    pub stored_bytes: u64,
    /// The files of a head that is not stored with its model.
    pub files: MappedFiles,
}

pub enum DraftHeadKind {
    /// One layer with a KV cache of its own, before the model's output matrix.
    Mtp { embedding_norm: Norm, hidden_norm: Norm },
    /// Narrower layers that read the model's KV caches. `feedback` projects their result to the model's width.
    Assistant { output: Box<Linear>, feedback: Box<Linear> },
}

impl DraftHead {
    pub fn name(&self) -> &'static str {
        match self.kind {
            DraftHeadKind::Mtp { .. } => "MTP head",
            DraftHeadKind::Assistant { .. } => "Gemma 4 assistant",
        }
    }

    pub fn has_cache(&self) -> bool {
        matches!(self.kind, DraftHeadKind::Mtp { .. })
    }

    /// The head's own linears outside its layers. Each is projected alone.
    pub fn projections(&self) -> Vec<&Linear> {
        match &self.kind {
            DraftHeadKind::Mtp { .. } => vec![&self.input],
            DraftHeadKind::Assistant { output, feedback } => vec![&self.input, output, feedback],
        }
    }

    /// The head's own large matrices that every guess reads.
    pub fn always_read(&self) -> Vec<&Linear> {
        self.layers.iter().flat_map(Layer::always_read).chain(self.projections()).collect()
    }
}

/// Gemma 4's per-layer embedding: a small embedding of each token for each layer, made from a table and from the
/// token's main embedding.
pub struct PerLayerEmbedding {
    pub table: Matrix,
    pub projection: Linear,
    pub norm: Norm,
}

pub struct Layer {
    /// The norm before attention, or before the DeltaNet that takes its place.
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub mlp_norm: Norm,
    /// The dense MLP, or the shared expert.
    pub mlp: Option<Mlp>,
    pub experts: Option<(Experts, SharedExpertMerge)>,
    /// The norms on the mixer's output, and on the output of the MLP and experts.
    pub post_norms: [Option<Norm>; 2],
    pub per_layer_input: Option<PerLayerInput>,
    /// A factor on the layer's whole output.
    pub scale: Option<Vector>,
}

/// The token mixer: the part of a layer that lets a token see the earlier ones.
pub enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

/// The weights that merge the shared expert with the routed ones. See
/// [`SharedExpertKind`](crate::family::SharedExpertKind).
pub enum SharedExpertMerge {
    Added,
    Gated(Linear),
    Normed { after_mlp: Norm, before_router: Norm, before_experts: Norm, after_experts: Norm },
}

/// The weights that add a layer's part of the [`PerLayerEmbedding`] to the residual. The residual gates that part.
pub struct PerLayerInput {
    pub gate: Linear,
    pub projection: Linear,
    pub norm: Norm,
}

/// A gated DeltaNet layer: linear attention with a recurrent state of fixed size.
pub struct DeltaNet {
    /// Four projections: the fused queries, keys and values; the output's gate; and the delta rule's `a` and `b`,
    /// which set the state's decay and the strength of its update.
    pub inputs: [Linear; 4],
    pub conv_weights: Vector,
    /// How many earlier tokens the causal convolution sees.
    pub conv_history: usize,
    pub rule: DeltaRule,
    pub norm: Norm,
    pub output: Linear,
}

pub struct Attention {
    pub spec: AttentionSpec,
    pub projections: Projections,
    pub cache: CacheShape,
    pub sinks: Option<Vector>,
    pub output: Linear,
}

pub enum Projections {
    Grouped(Box<GroupedWeights>),
    Latent(Box<LatentWeights>),
}

pub struct GroupedWeights {
    pub sizes: Grouped,
    pub query: NormedLinear,
    /// `None` if the layer reads an earlier layer's KV cache.
    pub key_and_value: Option<[NormedLinear; 2]>,
}

pub struct NormedLinear {
    pub linear: Linear,
    /// A norm that is applied to each head of the projection.
    pub norm: Option<Norm>,
}

pub struct LatentWeights {
    pub sizes: Latent,
    /// The projection to the queries, or to their latent if `query_up` is set.
    pub query: Linear,
    pub query_up: Option<(Norm, Linear)>,
    /// The projection to the latent, followed by the RoPE key.
    pub down: Linear,
    pub norm: Norm,
    /// For each head, the projection of its query into the latent's space.
    pub query_in: Vec<Linear>,
    /// For each head, the projection of its result out of the latent's space.
    pub value_out: Vec<Linear>,
    pub indexer: Option<Indexer>,
}

/// The indexer of sparse attention, which scores the earlier tokens so that attention reads only the best.
pub struct Indexer {
    pub spec: IndexerSpec,
    pub query: Linear,
    pub key: Linear,
    pub key_norm: Norm,
    pub head_weights: Linear,
    pub cache: CacheShape,
}

/// The sizes of the routed experts.
#[derive(Clone, Copy, Default)]
pub struct ExpertBytes {
    pub all: u64,
    /// The bytes of the experts that one token reads.
    pub chosen: u64,
    /// The bytes of the experts of the largest layer.
    pub layer: u64,
}

impl ExpertBytes {
    pub fn of(layers: &[Layer]) -> Self {
        let mut bytes = Self::default();
        for (experts, _) in layers.iter().filter_map(|layer| layer.experts.as_ref()) {
            let layer = stored_bytes(experts.mlps.iter().flat_map(Mlp::linears));
            bytes.all += layer;
            bytes.chosen += layer / experts.mlps.len() as u64 * experts.routing.chosen as u64;
            bytes.layer = bytes.layer.max(layer);
        }
        bytes
    }
}

pub fn stored_bytes<'a>(linears: impl Iterator<Item = &'a Linear>) -> u64 {
    linears.flat_map(|linear| linear.matrix.planes()).map(|plane| plane.len() as u64).sum()
}

impl Weights {
    pub fn always_read_bytes(&self) -> u64 {
        stored_bytes(self.layers.iter().flat_map(Layer::always_read).chain([&self.head]))
    }

    /// The layers of the draft head, if there is one.
    pub fn draft_layers(&self) -> &[Layer] {
        self.draft_head.as_ref().map_or(&[], |head| &head.layers)
    }

    /// Whether the embedding is the output matrix too.
    pub fn is_tied(&self) -> bool {
        self.embedding.planes()[0].as_ptr() == self.head.matrix.planes()[0].as_ptr()
    }

    /// The embedding tables of which a token reads only its own row.
    pub fn lookup_tables(&self) -> impl Iterator<Item = &Matrix> {
        self.per_layer_embedding.iter().map(|it| &it.table).chain((!self.is_tied()).then_some(&self.embedding))
    }

    pub fn lookup_bytes(&self) -> u64 {
        self.lookup_tables().flat_map(Matrix::planes).map(|plane| plane.len() as u64).sum()
    }
}

impl Attention {
    pub fn indexer(&self) -> Option<&Indexer> {
        if let Projections::Latent(latent) = &self.projections { latent.indexer.as_ref() } else { None }
    }

    /// The sets of linears that attention projects together, including those of a step that only fills the KV cache.
    fn projections(&self) -> Vec<Vec<&Linear>> {
        let mut sets = vec![vec![&self.output]];
        match &self.projections {
            Projections::Grouped(it) => {
                let stored: Vec<_> = it.key_and_value.iter().flatten().map(|it| &it.linear).collect();
                sets.push([&[&it.query.linear], &stored[..]].concat());
                sets.extend((!stored.is_empty()).then_some(stored));
            }
            Projections::Latent(it) => {
                sets.extend([vec![&it.query, &it.down], vec![&it.down]]);
                sets.extend(it.query_up.as_ref().map(|(_, up)| vec![up]));
                if let Some(Indexer { query, key, head_weights, .. }) = &it.indexer {
                    sets.extend([vec![query], vec![key], vec![key, head_weights]]);
                }
            }
        }
        sets
    }

    /// The layer whose KV cache this attention reads, if it has none of its own.
    pub fn shares_cache_of(&self) -> Option<usize> {
        if let Projections::Grouped(grouped) = &self.projections { grouped.sizes.shares_cache_of } else { None }
    }
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    /// Whether the layer has a KV cache or recurrent state of its own.
    pub fn has_state(&self) -> bool {
        self.attention().is_none_or(|attention| attention.shares_cache_of().is_none())
    }

    /// The sets of linears that the decoder projects in one call. MLPs, experts and per-head projections are not
    /// listed.
    pub fn projections(&self) -> Vec<Vec<&Linear>> {
        let mut sets = match &self.mixer {
            Mixer::DeltaNet(delta) => vec![delta.inputs.iter().collect(), vec![&delta.output]],
            Mixer::Attention(attention) => attention.projections(),
        };
        sets.extend(self.per_layer_input.iter().flat_map(|it| [vec![&it.gate], vec![&it.projection]]));
        if let Some((_, SharedExpertMerge::Gated(gate))) = &self.experts {
            sets.push(vec![gate]);
        }
        sets
    }

    /// The large matrices that every token reads.
    pub fn always_read(&self) -> Vec<&Linear> {
        let routers = self.experts.iter().map(|(experts, _)| &experts.router);
        let mut linears: Vec<_> = self.mlp.iter().flat_map(Mlp::linears).chain(routers).collect();
        match &self.mixer {
            Mixer::DeltaNet(delta) => linears.extend(delta.inputs.iter().chain([&delta.output])),
            Mixer::Attention(attention) => {
                linears.push(&attention.output);
                match &attention.projections {
                    Projections::Grouped(it) => {
                        linears.extend(it.key_and_value.iter().flatten().chain([&it.query]).map(|it| &it.linear));
                    }
                    Projections::Latent(it) => {
                        linears.extend([&it.query, &it.down].into_iter().chain(it.query_up.as_ref().map(|(_, up)| up)));
                        linears.extend(it.query_in.iter().chain(&it.value_out));
                    }
                }
            }
        }
        linears
    }
}
