//! What a model will need, worked out from the same spec and weights that will run.

use sconce_protocol::{Code, Diagnostic, Kernels, Memory};

use super::attention::LayerCache;
use super::weights::{Layer, Weights};
use crate::family::Spec;
use crate::kernels::{Cpu, Reference};

/// The program itself, with a large tokenizer.
const BASE_BYTES: u64 = 80 << 20;

pub struct Needs<'a> {
    pub spec: &'a Spec,
    pub weights: &'a Weights,
    pub weights_bytes: u64,
    pub kernels: Kernels,
    pub chunk: usize,
}

impl Needs<'_> {
    pub fn at(&self, context: usize) -> Memory {
        let cache =
            if self.kernels == Kernels::Reference { LayerCache::<Reference>::bytes } else { LayerCache::<Cpu>::bytes };
        let layers = &self.weights.layers;
        let widest = layers.iter().map(|layer| self.floats_for_a_token(layer)).max().unwrap_or(0);
        let mut memory = Memory::default();
        memory.weights_bytes = self.weights_bytes;
        memory.cache_bytes = layers.iter().fold(0, |sum, layer| cache(layer, context).saturating_add(sum));
        memory.working_bytes = BASE_BYTES + 4 * (self.chunk.min(context) * widest + 4 * self.spec.vocabulary) as u64;
        memory
    }

    /// The activations that are alive at once in a layer.
    fn floats_for_a_token(&self, layer: &Layer) -> usize {
        let hidden = self.spec.hidden;
        let attention = 3 * self.spec.attention.heads * layer.attention.cache.key_width;
        // Gate, up, and the rounded input of the down projection.
        let dense = layer.mlp.as_ref().map_or(0, |mlp| 5 * mlp.down.inputs() / 2);
        let experts =
            layer.experts.as_ref().map_or(0, |it| it.routing.chosen * (5 * it.mlps[0].down.inputs() / 2 + hidden));
        4 * hidden + attention + dense + experts
    }

    pub fn check(&self, context: usize, free: u64) -> Result<(), Diagnostic> {
        let memory = self.at(context);
        if memory.total_bytes() <= free {
            return Ok(());
        }
        let message = format!(
            "The model needs {} (weights {}, cache {} for {context} tokens, working memory {}), and {} is free.",
            size(memory.total_bytes()),
            size(memory.weights_bytes),
            size(memory.cache_bytes),
            size(memory.working_bytes),
            size(free),
        );
        let shorter = (8..=context.ilog2()).rev().map(|power| 1 << power).find(|&it| self.at(it).total_bytes() <= free);
        let hint = match shorter {
            Some(context) => {
                format!("A context of {context} tokens would fit: use --context {context}, or /set context {context}.")
            }
            None => format!(
                "Free some memory, or choose a model or a quantization whose weights are under {}.",
                size(free.saturating_sub(memory.cache_bytes + memory.working_bytes).max(free / 2)),
            ),
        };
        Err(Diagnostic::new(Code::MemoryShort, "memory", message, hint))
    }
}

fn size(bytes: u64) -> String {
    if bytes < 1_000_000_000 {
        format!("{:.0} MB", bytes as f64 / 1e6)
    } else {
        format!("{:.1} GB", bytes as f64 / 1e9)
    }
}
