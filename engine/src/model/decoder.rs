//! The one decoder. A [`Spec`] steers it, and a [`Backend`] does its arithmetic.

use std::io::{Read, Write};
use std::ops::Range;

use super::attention::{LayerCache, Step, attend};
use super::weights::Weights;
use crate::family::Spec;
use crate::kernels::{Backend, Result};

/// A decoder on any back end.
pub trait Decode: Send {
    /// Runs `tokens` from `position` on. False if it was cancelled.
    fn feed(&mut self, tokens: &[u32], position: usize, cancelled: &dyn Fn() -> bool) -> Result<bool>;
    /// For some of the tokens last fed.
    fn logits(&self, tokens: Range<usize>) -> Result<Vec<f32>>;
    fn export(&self, positions: usize, out: &mut dyn Write) -> Result<()>;
    fn import(&mut self, positions: usize, input: &mut dyn Read) -> Result<()>;
}

pub struct Decoder<B: Backend> {
    backend: B,
    spec: Spec,
    weights: Weights,
    caches: Vec<LayerCache<B>>,
    /// What the last layer made of the tokens last fed.
    hidden: Option<B::Rows>,
}

impl<B: Backend> Decoder<B> {
    pub fn new(backend: B, spec: Spec, weights: Weights, context: usize) -> Result<Self> {
        let caches =
            weights.layers.iter().map(|layer| LayerCache::new(&backend, layer, context)).collect::<Result<_>>()?;
        Ok(Self { backend, spec, weights, caches, hidden: None })
    }

    /// For each position, the cosines and then the sines of its rotary angles.
    fn angles(&self, positions: Range<usize>) -> Result<B::Rows> {
        let rope = &self.spec.rope;
        let mut values = Vec::with_capacity(2 * positions.len() * rope.frequencies.len());
        for position in positions {
            let angles = rope.frequencies.iter().map(|frequency| position as f32 * frequency);
            values.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|it| it * rope.magnitude));
        }
        self.backend.upload(&values, 2 * rope.frequencies.len())
    }
}

impl<B: Backend> Decode for Decoder<B> {
    fn feed(&mut self, tokens: &[u32], position: usize, cancelled: &dyn Fn() -> bool) -> Result<bool> {
        self.hidden = None;
        let angles = self.angles(position..position + tokens.len())?;
        let Self { backend, spec, weights, caches, .. } = self;
        let mut step =
            Step { backend: &*backend, spec, positions: position..position + tokens.len(), angles, selection: None };

        let mut x = backend.embed(&weights.embedding, tokens, spec.embedding_scale)?;
        for ((layer, layer_spec), cache) in weights.layers.iter().zip(&spec.layers).zip(caches) {
            if cancelled() {
                return Ok(false);
            }
            let normed = backend.norm(&x, &layer.attention_norm)?;
            backend.add(
                &mut x,
                &attend(&mut step, &normed, &layer.attention, layer_spec, cache)?,
                spec.residual_scale,
            )?;

            let normed = backend.norm(&x, &layer.mlp_norm)?;
            if let Some(experts) = &layer.experts {
                backend.add(&mut x, &backend.experts(&normed, experts)?, spec.residual_scale)?;
            }
            if let Some(mlp) = &layer.mlp {
                backend.add(&mut x, &backend.mlp(&normed, mlp)?, spec.residual_scale)?;
            }
        }
        self.hidden = Some(x);
        Ok(true)
    }

    fn logits(&self, tokens: Range<usize>) -> Result<Vec<f32>> {
        let Self { backend, weights, hidden: Some(hidden), .. } = self else { candle_core::bail!("no token was fed") };
        let normed = backend.norm(&backend.tokens(hidden, tokens)?, &weights.final_norm)?;
        let [logits] = backend.project(&normed, [&weights.head])?;
        backend.download(&logits)
    }

    fn export(&self, positions: usize, out: &mut dyn Write) -> Result<()> {
        self.caches.iter().flat_map(LayerCache::parts).try_for_each(|cache| self.backend.export(cache, positions, out))
    }

    fn import(&mut self, positions: usize, input: &mut dyn Read) -> Result<()> {
        let mut caches = self.caches.iter_mut().flat_map(LayerCache::parts_mut);
        caches.try_for_each(|cache| self.backend.import(cache, positions, input))
    }
}
