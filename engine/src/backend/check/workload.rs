//! What a model will ask of a GPU. The back end uploads these weights, and checks its kernels on these shapes.

use crate::backend::{CacheShape, Convolution, DeltaRule, Experts, Mlp, Scan};
use crate::weights::{Linear, Matrix};

/// The sizes of one layer's attention.
#[derive(Clone, Copy, PartialEq)]
pub struct Heads {
    /// The number of query heads.
    pub queries: usize,
    pub cache: CacheShape,
    pub sinks: bool,
    pub soft_cap: bool,
}

/// The matrices of one layer that stay on the host, and are copied to the GPU's slab whenever the GPU uses them.
#[derive(Clone)]
pub struct StreamedLayer<'a> {
    pub dense: Vec<&'a Linear>,
    pub experts: &'a [Mlp],
}

impl<'a> StreamedLayer<'a> {
    pub fn linears(&self) -> impl Iterator<Item = &'a Linear> {
        self.dense.iter().copied().chain(self.experts.iter().flat_map(Mlp::linears))
    }
}

/// The weights and shapes of the part of a model that a GPU runs.
#[derive(Clone, Default)]
pub struct Workload<'a> {
    /// Every linear layer, including those of MLPs and experts.
    pub linears: Vec<&'a Linear>,
    /// Those of the linears that the device does not keep.
    pub streamed: Vec<StreamedLayer<'a>>,
    /// The embedding tables that the device should hold, if it can look tokens up. The host reads any others.
    pub tables: Vec<&'a Matrix>,
    /// Each set of linears that the decoder projects in one call.
    pub projections: Vec<Vec<&'a Linear>>,
    /// Each set of linears that project one head each.
    pub heads: Vec<&'a [Linear]>,
    /// The MLPs that are not routed experts.
    pub dense: Vec<&'a Mlp>,
    /// Every MLP, including the routed experts.
    pub mlps: Vec<&'a Mlp>,
    pub experts: Vec<&'a Experts>,
    pub attention: Vec<Heads>,
    /// Whether the attention is a vision tower's, in which each query sees a whole view.
    pub sees_views: bool,
    pub indexers: Vec<CacheShape>,
    pub convolutions: Vec<&'a Convolution>,
    pub scans: Vec<&'a Scan>,
    pub rules: Vec<&'a DeltaRule>,
}
