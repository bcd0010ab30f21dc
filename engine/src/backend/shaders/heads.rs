//! One launch for everything between a layer's projections and its attention.

use super::arguments::{HeadStep, HeadSteps};
use super::cache::Cache;
use super::driver::Driver;
use super::memory::{Memory, Rows};
use super::source::Shader;
use super::{Gpu, by_value};
use crate::backend::{HeadRows, KeysAndValues, Pairing, Result};

/// The queries of a step, and their copy in f16 if one has been made.
pub struct Queries<D: Driver> {
    pub rows: Rows<D>,
    pub halves: Option<Memory<D>>,
}

impl<D: Driver> Gpu<D> {
    /// Applies the norms and RoPE, and stores the `new` keys and values from `position` on.
    pub(super) fn prepare_heads(
        &self,
        queries: HeadRows<Rows<D>>,
        new: Option<KeysAndValues<Rows<D>>>,
        cache: &Cache<D>,
        position: usize,
    ) -> Result<Queries<D>> {
        let (tokens, shape) = (queries.rows.tokens, cache.shape);
        if new.is_some() {
            cache.claim(position..position + tokens)?;
        }
        let out = self.rows(tokens, queries.rows.width)?;
        let halves = self.scratch(2 * out.count())?;
        let (keys, values) = new.map_or((None, None), |new| (Some(new.keys), new.values));
        let kinds = [
            self.head_step(Some(queries), shape.key_width)?,
            self.head_step(keys, shape.key_width)?,
            self.head_step(values, shape.value_width())?,
        ];
        let steps = kinds.each_ref().map(|(step, _)| *step);
        let mut bindings = vec![by_value(HeadSteps { position, steps })?, by_value(cache.entries())?];
        bindings.extend(kinds.iter().flat_map(|(_, buffers)| buffers).map(Memory::bind));
        bindings.extend([&cache.keys, &cache.values, &halves, &out.memory].map(Memory::bind));
        self.run(Shader::Heads, [steps.iter().map(|step| step.heads).sum(), tokens, 1], bindings)?;
        Ok(Queries { rows: out, halves: Some(halves) })
    }

    /// What the kernel does to heads of this `width`, with the buffers of their rows, their norm and their angles. A
    /// norm or a RoPE that does not work on exactly these heads is applied here first.
    fn head_step(&self, x: Option<HeadRows<Rows<D>>>, width: usize) -> Result<(HeadStep, [Memory<D>; 3])> {
        let Some(mut x) = x else { return Ok((HeadStep::default(), [(); 3].map(|()| self.placeholder.clone()))) };
        let heads = x.rows.width / width;
        if x.rope.as_ref().is_some_and(|rope| rope.heads != heads) {
            x = HeadRows::new(x.apply(self)?);
        }
        if let Some(norm) = x.norm.take_if(|norm| norm.bias.is_some() || norm.weights.values().len() != width) {
            x.rows = self.normalize(&x.rows, &self.upload_norm(norm)?)?;
        }
        let step = HeadStep {
            heads,
            width,
            has_norm: x.norm.is_some(),
            epsilon: x.norm.map_or(0.0, |norm| norm.epsilon),
            pairs: x.rope.as_ref().map_or(0, |rope| rope.angles.width / 2),
            adjacent: x.rope.as_ref().is_some_and(|rope| rope.pairing == Pairing::Adjacent),
        };
        let angles = x.rope.map_or(&self.placeholder, |rope| &rope.angles.memory).clone();
        Ok((step, [x.rows.memory, self.vector(x.norm.map(|norm| &norm.weights))?, angles]))
    }
}
