//! The back end for a model that is too large for its GPU. This file decides which device runs an operation.
//!
//! Attention runs where its KV cache is, and a recurrence where its state is. Any other operation runs where its layer's
//! weights are, except that the GPU takes it if it has many rows. The host's weights are then streamed to the GPU.

mod backend;
mod rows;

use std::cell::Cell;

use rows::{Half, Rows};

use super::{Backend, Cpu, Part};

/// From this many rows on, the GPU runs the host's layers and experts too. It is ggml's threshold for the same choice.
pub const MIN_STREAMED_ROWS: usize = 32;

/// The part of a model that the GPU holds. The host holds the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Boundary {
    /// The number of leading layers, with their caches, on the GPU. It is never zero.
    pub layers: usize,
    /// The number of leading layers whose routed experts are on the GPU too.
    pub expert_layers: usize,
    /// Whether the output matrix is on the GPU, which needs every layer to be there.
    pub output: bool,
    /// Whether the GPU has a slab through which the host's layers and experts are streamed in long steps.
    pub streams: bool,
}

#[derive(Clone, Copy)]
enum Side {
    Gpu,
    Cpu,
}

pub struct Split<G> {
    gpu: G,
    cpu: Cpu,
    boundary: Boundary,
    part: Cell<Part>,
}

impl<G: Backend> Split<G> {
    pub fn new(gpu: G, cpu: Cpu, boundary: Boundary) -> Self {
        Self { gpu, cpu, boundary, part: Cell::new(Part::Layer(0)) }
    }

    fn if_gpu(&self, side: Side) -> Option<Half<'_, G, G>> {
        matches!(side, Side::Gpu).then(|| self.gpu_half())
    }

    /// The side that holds the weights, the KV cache and the recurrent state of the current part of the model.
    fn home(&self) -> Side {
        match self.part.get() {
            Part::Layer(index) if index < self.boundary.layers => Side::Gpu,
            Part::Experts(index) if index < self.boundary.expert_layers => Side::Gpu,
            Part::Output if self.boundary.output => Side::Gpu,
            _ => Side::Cpu,
        }
    }

    /// Whether the GPU runs an operation on `x` even if the host holds its weights. The output matrix is never
    /// streamed, since a prompt needs the logits of only its last token.
    fn streams(&self, x: &Rows<G>) -> bool {
        self.boundary.streams && x.tokens >= MIN_STREAMED_ROWS && !matches!(self.part.get(), Part::Output)
    }

    /// The side that runs an operation on `x` which reads no state.
    fn side(&self, x: &Rows<G>) -> Side {
        if self.streams(x) { Side::Gpu } else { self.home() }
    }

    fn side_of_experts(&self, x: &Rows<G>) -> Side {
        match self.part.get() {
            Part::Layer(index) if index < self.boundary.expert_layers || self.streams(x) => Side::Gpu,
            _ => Side::Cpu,
        }
    }

    /// The side on which a slice can be taken from `x` without copying all of it across.
    fn side_that_has(&self, x: &Rows<G>) -> Side {
        match (x.on_gpu.get(), x.on_cpu.get()) {
            (None, _) => Side::Cpu,
            (_, None) => Side::Gpu,
            _ => self.side(x),
        }
    }
}
