//! The decoder's kinds of attention. Each makes queries, fills the cache, and leaves causality to the back end.

use std::ops::Range;

use super::weights::{Attention, GroupedWeights, Indexer, LatentWeights, Layer, Projections};
use crate::family::{Latent, LayerSpec, Spec};
use crate::kernels::{Attend, Backend, Result, Selection};

/// What the layers of one pass share.
pub struct Step<'a, B: Backend> {
    pub backend: &'a B,
    pub spec: &'a Spec,
    pub positions: Range<usize>,
    pub angles: B::Rows,
    /// The picks of the last indexer. `None` while it would pick every position.
    pub selection: Option<Selection>,
}

pub struct LayerCache<B: Backend> {
    attention: B::Cache,
    indexer: Option<B::Cache>,
}

impl<B: Backend> LayerCache<B> {
    pub fn new(backend: &B, layer: &Layer, context: usize) -> Result<Self> {
        let indexer = layer.indexer().map(|indexer| backend.cache(indexer.cache, context)).transpose()?;
        Ok(Self { attention: backend.cache(layer.attention.cache, context)?, indexer })
    }

    pub fn bytes(layer: &Layer, context: usize) -> u64 {
        let indexer = layer.indexer().map_or(0, |indexer| B::cache_bytes(indexer.cache, context));
        B::cache_bytes(layer.attention.cache, context).saturating_add(indexer)
    }

    pub fn parts(&self) -> impl Iterator<Item = &B::Cache> {
        [&self.attention].into_iter().chain(&self.indexer)
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut B::Cache> {
        [&mut self.attention].into_iter().chain(&mut self.indexer)
    }
}

pub fn attend<B: Backend>(
    step: &mut Step<B>,
    x: &B::Rows,
    weights: &Attention,
    layer: &LayerSpec,
    cache: &mut LayerCache<B>,
) -> Result<B::Rows> {
    let queries = match &weights.projections {
        Projections::Grouped(grouped) => {
            step.grouped(x, grouped, weights.cache.heads, layer.rope, &mut cache.attention)?
        }
        Projections::Latent(latent) => step.latent(x, latent, cache)?,
    };
    let how = Attend {
        position: step.positions.start,
        scale: step.spec.attention.scale,
        window: layer.window,
        sinks: weights.sinks.as_ref(),
        selection: layer.sparse.and(step.selection.as_ref()),
    };
    let mut mixed = step.backend.attend(&queries, &cache.attention, &how)?;
    if let Projections::Latent(latent) = &weights.projections {
        mixed = step.backend.project_heads(&mixed, &latent.value_out)?;
    }
    let [out] = step.backend.project(&mixed, [&weights.output])?;
    Ok(out)
}

impl<B: Backend> Step<'_, B> {
    fn rotate(&self, x: &mut B::Rows, heads: usize) -> Result<()> {
        self.backend.rotate(x, heads, &self.angles, self.spec.rope.pairing)
    }

    fn grouped(
        &self,
        x: &B::Rows,
        weights: &GroupedWeights,
        kv_heads: usize,
        rope: bool,
        cache: &mut B::Cache,
    ) -> Result<B::Rows> {
        let [mut queries, mut keys, values] = self.backend.project(x, weights.qkv.each_ref())?;
        if let Some([query_norm, key_norm]) = &weights.norms {
            (queries, keys) = (self.backend.norm(&queries, query_norm)?, self.backend.norm(&keys, key_norm)?);
        }
        if rope {
            self.rotate(&mut queries, self.spec.attention.heads)?;
            self.rotate(&mut keys, kv_heads)?;
        }
        self.backend.store(cache, self.positions.start, &keys, Some(&values))?;
        Ok(queries)
    }

    /// Absorbed: the queries are taken into the latent's space, so keys and values are never expanded.
    fn latent(&mut self, x: &B::Rows, weights: &LatentWeights, cache: &mut LayerCache<B>) -> Result<B::Rows> {
        let (backend, heads) = (self.backend, self.spec.attention.heads);
        let Latent { rank, plain_width, rope_width, .. } = weights.sizes;
        let [mut queries, down] = backend.project(x, [&weights.query, &weights.down])?;
        let mut query_latent = None;
        if let Some((norm, up)) = &weights.query_up {
            [queries] = backend.project(query_latent.insert(backend.norm(&queries, norm)?), [up])?;
        }
        if let (Some(indexer), Some(cache)) = (&weights.indexer, &mut cache.indexer) {
            self.selection = self.select(x, query_latent.as_ref().unwrap_or(x), indexer, cache)?;
        }

        let latent = backend.norm(&backend.columns(&down, 1, 0..rank)?, &weights.norm)?;
        let mut rotary_key = backend.columns(&down, 1, rank..rank + rope_width)?;
        self.rotate(&mut rotary_key, 1)?;
        backend.store(&mut cache.attention, self.positions.start, &backend.join(&latent, &rotary_key, 1)?, None)?;

        let absorbed = backend.project_heads(&backend.columns(&queries, heads, 0..plain_width)?, &weights.query_in)?;
        let mut rotary = backend.columns(&queries, heads, plain_width..plain_width + rope_width)?;
        self.rotate(&mut rotary, heads)?;
        backend.join(&absorbed, &rotary, heads)
    }

    fn select(
        &self,
        x: &B::Rows,
        query_latent: &B::Rows,
        indexer: &Indexer,
        cache: &mut B::Cache,
    ) -> Result<Option<Selection>> {
        let (backend, spec, Range { start, end }) = (self.backend, indexer.spec, self.positions.clone());
        let [keys, head_weights] = backend.project(x, [&indexer.key, &indexer.head_weights])?;
        let mut keys = backend.norm(&keys, &indexer.key_norm)?;
        backend.rotate(&mut keys, 1, &self.angles, spec.pairing)?;
        backend.store(cache, start, &keys, None)?;
        if end <= spec.picks {
            return Ok(None);
        }
        let [mut queries] = backend.project(query_latent, [&indexer.query])?;
        backend.rotate(&mut queries, spec.heads, &self.angles, spec.pairing)?;
        let scores = backend.index(&queries, &head_weights, cache, start)?;
        let visible = scores.chunks(end).zip(start..).map(|(scores, position)| &scores[..=position]);
        Ok(Some(Selection::best(visible, spec.picks)))
    }
}
