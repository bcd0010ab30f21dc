//! A model's weights in the one shape that the decoder runs, whatever file they came from.

use crate::family::{IndexerSpec, Latent};
use crate::kernels::{CacheShape, Experts, Linear, Matrix, Mlp, Norm, Vector};

pub struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    pub head: Linear,
    /// GGUF stores Llama 3's rope scaling as a divisor for each frequency.
    pub rope_divisors: Option<Vector>,
}

pub struct Layer {
    pub attention_norm: Norm,
    pub attention: Attention,
    pub mlp_norm: Norm,
    pub experts: Option<Experts>,
    /// The dense MLP, or the shared expert.
    pub mlp: Option<Mlp>,
}

pub struct Attention {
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
    /// Query, key and value.
    pub qkv: [Linear; 3],
    /// Of queries and of keys.
    pub norms: Option<[Norm; 2]>,
}

pub struct LatentWeights {
    pub sizes: Latent,
    /// Gives the queries, or their latent if `query_up` is set.
    pub query: Linear,
    pub query_up: Option<(Norm, Linear)>,
    /// Gives the latent, then the rotary key.
    pub down: Linear,
    pub norm: Norm,
    /// For each head: takes its query into the latent's space, and its result out again.
    pub query_in: Vec<Linear>,
    pub value_out: Vec<Linear>,
    pub indexer: Option<Indexer>,
}

pub struct Indexer {
    pub spec: IndexerSpec,
    pub query: Linear,
    pub key: Linear,
    pub key_norm: Norm,
    pub head_weights: Linear,
    pub cache: CacheShape,
}

impl Layer {
    pub fn indexer(&self) -> Option<&Indexer> {
        if let Projections::Latent(latent) = &self.attention.projections { latent.indexer.as_ref() } else { None }
    }

    /// The large matrices that every token reads.
    pub fn always_read(&self) -> Vec<&Linear> {
        let mut linears = vec![&self.attention.output];
        match &self.attention.projections {
            Projections::Grouped(it) => linears.extend(&it.qkv),
            Projections::Latent(it) => {
                linears.extend([&it.query, &it.down].into_iter().chain(it.query_up.as_ref().map(|(_, up)| up)));
                linears.extend(it.query_in.iter().chain(&it.value_out));
            }
        }
        linears.extend(self.mlp.iter().flat_map(|mlp| mlp.gate_up.linears().iter().chain([&mlp.down])));
        linears
    }
}
