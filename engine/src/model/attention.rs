//! Grouped-query, latent and sparse attention. Each makes queries and fills the KV cache; the back end applies the
//! causal mask.

use std::ops::Range;

use super::prefetch::Prefetcher;
use super::state::{KvCache, LayerState};
use super::weights::{Attention, GroupedWeights, Indexer, LatentWeights, NormedLinear, Projections};
use crate::backend::{Attend, Backend, Gating, HeadRows, KeysAndValues, Normed, Result, Rope, Selection};
use crate::family::{AttentionSpec, Latent, Spec};

/// What the layers of one step share.
pub struct Step<'a, B: Backend> {
    pub backend: &'a B,
    pub spec: &'a Spec,
    /// The KV cache slots that the step's rows fill. RoPE's positions are in `angles`, and may differ.
    pub slots: Range<usize>,
    /// The rows' cosines and sines, for each of the spec's RoPEs.
    pub angles: Vec<B::Rows>,
    /// A factor for each row's queries, from the attention temperature. `None` while every factor is one.
    pub query_scales: Option<B::Rows>,
    /// Whether the rows are embeddings, and not tokens.
    pub is_picture: bool,
    /// The slots that the last indexer selected. `None` while it would select every slot.
    pub selection: Option<Selection>,
    /// Set if the current layer's experts are read from disk.
    pub prefetcher: Option<&'a Prefetcher>,
}

impl<B: Backend> Step<'_, B> {
    /// Runs one layer's attention up to its output projection. The last of `states` is this layer's.
    pub fn attend(
        &mut self,
        x: &Normed<B::Rows>,
        weights: &Attention,
        states: &mut [LayerState<B>],
    ) -> Result<B::Rows> {
        let LayerState::KvCache(cache) = &mut states[weights.shares_cache_of().unwrap_or(states.len() - 1)] else {
            unreachable!("each state was made for its layer")
        };
        match &weights.projections {
            Projections::Grouped(grouped) => self.grouped(x, weights, grouped, &mut cache.attention),
            Projections::Latent(latent) => self.latent(x, weights, latent, cache),
        }
    }

    /// Fills the KV cache as [`Self::attend`] does, without attending.
    pub fn fill_cache(&self, x: &Normed<B::Rows>, weights: &Attention, cache: &mut KvCache<B>) -> Result<()> {
        let backend = self.backend;
        let new = match &weights.projections {
            Projections::Grouped(grouped) => {
                let Some(both @ [key, value]) = &grouped.key_and_value else { return Ok(()) };
                let projected = backend.norm_project(x, [&key.linear, &value.linear])?;
                self.grouped_entries(projected, both, grouped.sizes.kv_heads, &weights.spec)
            }
            Projections::Latent(latent) => {
                if let (Some(indexer), Some(cache)) = (&latent.indexer, &mut cache.indexer) {
                    let [keys] = backend.norm_project(x, [&indexer.key])?;
                    self.store_index(keys, indexer, cache)?;
                }
                let [down] = backend.norm_project(x, [&latent.down])?;
                self.latent_entries(&down, &weights.spec, latent)?
            }
        };
        backend.rotate_store(&mut cache.attention, self.slots.start, new)
    }

    fn grouped(
        &self,
        x: &Normed<B::Rows>,
        attention: &Attention,
        weights: &GroupedWeights,
        cache: &mut B::Cache,
    ) -> Result<B::Rows> {
        let backend = self.backend;
        let spec = &attention.spec;
        let GroupedWeights { sizes, query, key_and_value } = weights;
        let ([mut queries], new) = match key_and_value {
            None => (backend.norm_project(x, [&query.linear])?, None),
            Some(both @ [key, value]) => {
                let [queries, keys, values] = backend.norm_project(x, [&query.linear, &key.linear, &value.linear])?;
                ([queries], Some(self.grouped_entries([keys, values], both, sizes.kv_heads, spec)))
            }
        };
        let mut gate = None;
        if sizes.output_gate {
            gate = Some(backend.columns(&queries, spec.heads, sizes.head_width..2 * sizes.head_width)?);
            queries = backend.columns(&queries, spec.heads, 0..sizes.head_width)?;
        }
        let mut queries = HeadRows { rows: queries, norm: query.norm.as_ref(), rope: self.rope(spec.heads, spec) };
        if let Some(scales) = &self.query_scales {
            let scales = backend.tokens(scales, 0..self.slots.len())?;
            queries = HeadRows::new(backend.gate(scales, &queries.apply(backend)?, Gating::Product)?);
        }
        let mixed = backend.rotate_store_attend(queries, new, cache, &self.settings(attention))?;
        match gate {
            Some(gate) => backend.gate(gate, &mixed, Gating::Sigmoid),
            None => Ok(mixed),
        }
    }

    fn grouped_entries<'a>(
        &'a self,
        [keys, values]: [B::Rows; 2],
        [key, value]: &'a [NormedLinear; 2],
        heads: usize,
        spec: &AttentionSpec,
    ) -> KeysAndValues<'a, B::Rows> {
        KeysAndValues {
            keys: HeadRows { rows: keys, norm: key.norm.as_ref(), rope: self.rope(heads, spec) },
            values: Some(HeadRows { rows: values, norm: value.norm.as_ref(), rope: None }),
        }
    }

    /// Latent attention in absorbed form: the queries are projected into the latent's space and the results out of it,
    /// so that keys and values are never expanded.
    fn latent(
        &mut self,
        x: &Normed<B::Rows>,
        attention: &Attention,
        weights: &LatentWeights,
        cache: &mut KvCache<B>,
    ) -> Result<B::Rows> {
        let backend = self.backend;
        let spec = &attention.spec;
        let Latent { nope_width, rope_width, .. } = weights.sizes;
        let [projected, down] = backend.norm_project(x, [&weights.query, &weights.down])?;
        let [queries] = match &weights.query_up {
            Some((norm, up)) => {
                let query_latent = Normed::new(&projected, norm);
                self.select(x, &query_latent, weights, cache)?;
                backend.norm_project(&query_latent, [up])?
            }
            None => {
                self.select(x, x, weights, cache)?;
                [projected]
            }
        };
        let new = self.latent_entries(&down, spec, weights)?;

        let absorbed =
            backend.project_heads(&backend.columns(&queries, spec.heads, 0..nope_width)?, &weights.query_in)?;
        let rotary = backend.columns(&queries, spec.heads, nope_width..nope_width + rope_width)?;
        let queries = HeadRows::new(backend.join(&absorbed, &self.rotated(rotary, spec.heads, spec)?, spec.heads)?);
        let mixed = backend.rotate_store_attend(queries, Some(new), &mut cache.attention, &self.settings(attention))?;
        backend.project_heads(&mixed, &weights.value_out)
    }

    /// The cache's entries for latent attention: the normed latent, followed by the rotary part of the key.
    fn latent_entries(
        &self,
        down: &B::Rows,
        spec: &AttentionSpec,
        weights: &LatentWeights,
    ) -> Result<KeysAndValues<'_, B::Rows>> {
        let backend = self.backend;
        let Latent { rank, rope_width, .. } = weights.sizes;
        let latent = backend.norm(&backend.columns(down, 1, 0..rank)?, &weights.norm)?;
        let rotary_key = self.rotated(backend.columns(down, 1, rank..rank + rope_width)?, 1, spec)?;
        Ok(KeysAndValues { keys: HeadRows::new(backend.join(&latent, &rotary_key, 1)?), values: None })
    }

    /// If the layer has an indexer, stores its keys and selects the slots that each row attends to.
    fn select(
        &mut self,
        x: &Normed<B::Rows>,
        query_latent: &Normed<B::Rows>,
        weights: &LatentWeights,
        cache: &mut KvCache<B>,
    ) -> Result<()> {
        let (Some(indexer), Some(cache)) = (&weights.indexer, &mut cache.indexer) else { return Ok(()) };
        let backend = self.backend;
        let spec = indexer.spec;
        let Range { start, end } = self.slots;
        let [keys, head_weights] = backend.norm_project(x, [&indexer.key, &indexer.head_weights])?;
        self.store_index(keys, indexer, cache)?;
        if end <= spec.top_k {
            self.selection = None;
            return Ok(());
        }
        let [mut queries] = backend.norm_project(query_latent, [&indexer.query])?;
        backend.rotate(&mut queries, spec.heads, &self.angles[0], spec.pairing)?;
        let scores = backend.index(&queries, &head_weights, cache, start)?;
        let visible = scores.chunks(end).zip(start..).map(|(scores, position)| &scores[..=position]);
        self.selection = Some(Selection::best(visible, spec.top_k));
        Ok(())
    }

    fn store_index(&self, keys: B::Rows, indexer: &Indexer, cache: &mut B::Cache) -> Result<()> {
        let rope = Rope { heads: 1, angles: &self.angles[0], pairing: indexer.spec.pairing };
        let keys = HeadRows { rows: keys, norm: Some(&indexer.key_norm), rope: Some(rope) };
        self.backend.rotate_store(cache, self.slots.start, KeysAndValues { keys, values: None })
    }

    fn settings<'a>(&'a self, weights: &'a Attention) -> Attend<'a> {
        Attend {
            position: self.slots.start,
            block: self.spec.diffusion.map_or(1, |it| it.block),
            two_way_end: if self.is_picture && weights.spec.two_way_pictures { self.slots.end } else { 0 },
            scale: weights.spec.scale,
            soft_cap: weights.spec.soft_cap,
            window: weights.spec.window,
            sinks: weights.sinks.as_ref(),
            selection: weights.spec.sparse.and(self.selection.as_ref()),
        }
    }

    fn rope(&self, heads: usize, spec: &AttentionSpec) -> Option<Rope<'_, B::Rows>> {
        spec.rope.map(|rope| Rope { heads, angles: &self.angles[rope], pairing: self.spec.ropes[rope].pairing })
    }

    fn rotated(&self, rows: B::Rows, heads: usize, spec: &AttentionSpec) -> Result<B::Rows> {
        HeadRows { rows, norm: None, rope: self.rope(heads, spec) }.apply(self.backend)
    }
}
