//! Which parts of a model go to a GPU, and how much of the GPU's own memory they take.

use sconce_protocol::Memory;

use super::gpu::AnyGpu;
use crate::backend::check::{Heads, StreamedLayer, Workload};
use crate::backend::shaders::slab_bytes;
use crate::backend::{Boundary, Experts, Mlp};
use crate::load::memory::{self, MemoryEstimate};
use crate::model::weights::{
    Attention, DraftHead, Layer, Mixer, Projections, Recurrence, SharedExpertMerge, Weights, stored_bytes,
};
use crate::weights::Linear;

/// Activations take this many times their size, because the buffer pool rounds each buffer up and keeps it for the next
/// layer.
pub const WORKING_MEMORY_FACTOR: u64 = 3;
/// The possible numbers of tokens in a step of prefill, the fastest first.
const CHUNKS: [usize; 4] = [4096, 2048, 1024, 512];
/// Prefill multiplies by a 16-bit copy of each matrix, in pieces of at most this size.
const LARGEST_COPY: u64 = 256 << 20;
/// The memory that is left for cuBLAS, the kernels' code, and graphs.
const RESERVE: u64 = 300_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub boundary: Boundary,
    /// Whether the GPU has the embedding tables. Otherwise the host looks tokens up.
    pub tables: bool,
    pub chunk: usize,
}

impl Placement {
    /// The placement in which the GPU runs every layer and the output matrix.
    pub fn whole(weights: &Weights, tables: bool, chunk: usize) -> Self {
        let layers = weights.layers.len();
        Self { boundary: Boundary { layers, expert_layers: layers, output: true, streams: false }, tables, chunk }
    }

    /// The placement on a GPU that already runs another network: whole, or split at the same `split` as that one.
    pub fn within(split: Option<Boundary>, weights: &Weights, chunk: usize) -> Self {
        let whole = Self::whole(weights, false, chunk);
        let Some(split) = split else { return whole };
        let [layers, expert_layers] = [split.layers, split.expert_layers].map(|count| count.min(weights.layers.len()));
        Self { boundary: Boundary { layers, expert_layers, ..split }, ..whole }
    }

    /// All placements, the fastest first. Experts go to the CPU before all else, since a token reads few of them. Then
    /// goes the output matrix, which prefill hardly uses, and then the layers from the last one back. The slab goes
    /// last, when it does not fit beside even one layer.
    pub fn all(gpu: &dyn AnyGpu, weights: &Weights) -> Vec<Self> {
        let whole = |tables| CHUNKS.map(|chunk| Self::whole(weights, tables, chunk));
        let mut all: Vec<_> = [true, false].into_iter().flat_map(whole).collect();
        let (layers, smallest) = (weights.layers.len(), all[all.len() - 1]);
        for streams in [true, false].into_iter().filter(|&streams| !streams || gpu.may_stream()) {
            let with_experts = (0..layers).rev().filter(|&layer| weights.layers[layer].experts.is_some());
            let fewer_experts =
                with_experts.map(|expert_layers| Boundary { layers, expert_layers, output: true, streams });
            let fewer_layers =
                (1..=layers).rev().map(|layers| Boundary { layers, expert_layers: 0, output: false, streams });
            all.extend(fewer_experts.chain(fewer_layers).map(|boundary| Self { boundary, ..smallest }));
        }
        all
    }

    /// Whether this placement is the first of [`Self::all`].
    pub fn is_fastest(&self) -> bool {
        self.tables && self.chunk == CHUNKS[0]
    }

    /// Where the model is split between the GPU and the CPU. `None` if the GPU runs all of it.
    pub fn split(&self, weights: &Weights) -> Option<Boundary> {
        Some(self.boundary).filter(|it| !it.output || it.expert_layers < weights.layers.len())
    }

    /// The size of the slab that this placement has, or would need in order to stream.
    pub fn slab_bytes(&self, weights: &Weights) -> u64 {
        let streaming = Self { boundary: Boundary { streams: true, ..self.boundary }, ..*self };
        slab_bytes(&streaming.workload(weights).streamed) as u64
    }

    pub fn memory(&self, gpu: &dyn AnyGpu, estimate: &MemoryEstimate, context: usize) -> Memory {
        let (MemoryEstimate { weights, .. }, chunk) = (estimate, self.chunk.min(context));
        let (mut workload, layers) = (self.workload(weights), &weights.layers[..self.boundary.layers]);
        if let Some(head) = weights.draft_head.as_ref().filter(|_| self.split(weights).is_none()) {
            add_draft_head(&mut workload, head);
        }
        let over_linears = |bytes: fn(&Linear) -> usize| workload.linears.iter().map(move |it| bytes(it) as u64);
        let biases: u64 = over_linears(|it| if it.bias.is_some() { 4 * it.outputs() } else { 0 }).sum();
        let copy = over_linears(|it| 2 * it.inputs() * it.outputs()).max().unwrap_or(0).min(LARGEST_COPY);
        let scores = if workload.indexers.is_empty() { 0 } else { 4 * chunk as u64 * context as u64 };
        let streamed = stored_bytes(workload.streamed.iter().flat_map(StreamedLayer::linears));

        let mut memory = Memory::default();
        memory.weights_bytes = stored_bytes(workload.linears.iter().copied()) - streamed + biases;
        let updates =
            workload.linears.iter().map(|it| &it.matrix).chain((!weights.is_tied()).then_some(&weights.embedding));
        memory.weights_bytes += updates.filter_map(|it| Some(it.low_rank.as_ref()?.bytes())).sum::<u64>();
        memory.weights_bytes += if self.tables { weights.lookup_bytes() } else { 0 };
        memory.cache_bytes = gpu.state_bytes(layers, context, chunk);
        if self.split(weights).is_none() {
            memory.cache_bytes += gpu.state_bytes(weights.draft_layers(), context, context);
        }
        let computed = if self.boundary.streams { &weights.layers } else { layers };
        let pooled = WORKING_MEMORY_FACTOR * (estimate.activation_bytes(computed, chunk) + scores);
        memory.working_bytes = pooled + copy + slab_bytes(&workload.streamed) as u64 + RESERVE;
        if let Some(draft) = estimate.draft {
            let own = draft.plan.estimate();
            let placement = Self::within(self.split(weights), own.weights, own.chunk);
            memory::add(&mut memory, placement.memory(gpu, &own, draft.context_beside(context)));
            memory.working_bytes -= RESERVE;
        }
        memory
    }

    /// The model's work on the GPU, without that of its draft head.
    pub fn workload<'a>(&self, weights: &'a Weights) -> Workload<'a> {
        let (mut workload, boundary) = (Workload::default(), self.boundary);
        for (index, layer) in weights.layers.iter().enumerate() {
            let (holds_layer, holds_experts) = (index < boundary.layers, index < boundary.expert_layers);
            if holds_layer || boundary.streams {
                add_products(&mut workload, layer, holds_experts);
            }
            if holds_layer {
                add_state(&mut workload, layer);
            }
            if boundary.streams && !holds_experts {
                add_streamed(&mut workload, layer, holds_layer);
            }
        }
        // Attention runs where its KV cache is, even in a layer on the CPU that reads an earlier layer's cache.
        for (index, layer) in weights.layers.iter().enumerate() {
            let on_gpu = layer.attention().filter(|it| it.shares_cache_of().unwrap_or(index) < boundary.layers);
            workload.attention.extend(on_gpu.map(heads));
        }
        let head = boundary.output.then_some(&weights.head);
        for linear in weights.per_layer_embedding.iter().map(|it| &it.projection).chain(head) {
            workload.linears.push(linear);
            workload.projections.push(vec![linear]);
        }
        workload.tables.extend(weights.lookup_tables().filter(|_| self.tables));
        workload.tables.extend((boundary.output && weights.is_tied()).then_some(&weights.embedding));
        workload
    }
}

fn heads(attention: &Attention) -> Heads {
    Heads {
        queries: attention.spec.heads,
        cache: attention.cache,
        sinks: attention.sinks.is_some(),
        soft_cap: attention.spec.soft_cap.is_some(),
    }
}

pub fn add_draft_head<'a>(workload: &mut Workload<'a>, head: &'a DraftHead) {
    for layer in &head.layers {
        add_products(workload, layer, true);
        add_state(workload, layer);
        workload.attention.extend(layer.attention().map(heads));
    }
    for linear in head.projections() {
        workload.linears.push(linear);
        workload.projections.push(vec![linear]);
    }
}

/// All of a layer's matrices but those of its routed experts.
fn dense_linears(layer: &Layer) -> Vec<&Linear> {
    let mut linears = layer.always_read();
    linears.extend(layer.per_layer_input.iter().flat_map(|it| [&it.gate, &it.projection]));
    if let Some((_, SharedExpertMerge::Gated(gate))) = &layer.experts {
        linears.push(gate);
    }
    if let Some(indexer) = layer.attention().and_then(Attention::indexer) {
        linears.extend([&indexer.query, &indexer.key, &indexer.head_weights]);
    }
    linears
}

fn add_products<'a>(workload: &mut Workload<'a>, layer: &'a Layer, with_experts: bool) {
    workload.linears.extend(dense_linears(layer));
    workload.projections.extend(layer.projections());
    workload.mlps.extend(&layer.mlp);
    workload.dense.extend(&layer.mlp);
    if let Some(Projections::Latent(latent)) = layer.attention().map(|it| &it.projections) {
        workload.heads.extend([&latent.query_in[..], &latent.value_out]);
    }
    match &layer.experts {
        Some((experts, _)) if with_experts => add_experts(workload, experts),
        // The router also runs alone, to tell which experts to read from the disk.
        Some((experts, _)) => workload.projections.push(vec![&experts.router]),
        None => {}
    }
}

fn add_experts<'a>(workload: &mut Workload<'a>, experts: &'a Experts) {
    workload.linears.extend(experts.mlps.iter().flat_map(Mlp::linears));
    workload.mlps.extend(&experts.mlps);
    workload.experts.push(experts);
}

/// Streams a layer's routed experts, and its other matrices too unless the GPU holds those.
fn add_streamed<'a>(workload: &mut Workload<'a>, layer: &'a Layer, holds_dense: bool) {
    let dense = if holds_dense { Vec::new() } else { dense_linears(layer) };
    let mut streamed = StreamedLayer { dense, experts: &[] };
    if let Some((experts, _)) = &layer.experts {
        add_experts(workload, experts);
        streamed.experts = &experts.mlps;
    }
    workload.streamed.push(streamed);
}

/// Adds the kernels that work on a layer's recurrent state or on its indexer's cache.
fn add_state<'a>(workload: &mut Workload<'a>, layer: &'a Layer) {
    match &layer.mixer {
        Mixer::None => {}
        Mixer::Recurrent(it) => {
            workload.convolutions.push(&it.convolution);
            match &it.kind {
                Recurrence::DeltaNet { rule, .. } => workload.rules.push(rule),
                Recurrence::Mamba { scan, .. } => workload.scans.push(scan),
                Recurrence::ShortConv { .. } => {}
            }
        }
        Mixer::Attention(it) => workload.indexers.extend(it.indexer().map(|indexer| indexer.cache)),
    }
}
