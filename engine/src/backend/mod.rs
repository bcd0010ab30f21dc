//! The [`Backend`] trait, whose operations the decoder is written in, and the back ends that implement it.
//!
//! `reference` reads like the arithmetic, and the others are tested against it. `cpu` is the default. `shaders` is the
//! portable GPU path; `metal` is a driver for it, and `cuda` is another, with fast kernels of its own in front. `split`
//! runs one model on a GPU and the CPU together.

// Where no instruction set is tuned, the integer kernels are compiled to nothing.
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused))]

mod adapted;
// Only CUDA uses all of the check.
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]
pub mod check;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod error;
mod fused;
#[cfg_attr(not(target_os = "macos"), allow(dead_code))]
mod gpu;
#[cfg(any(target_os = "macos", all(test, target_os = "linux", target_arch = "x86_64")))]
#[cfg_attr(not(target_os = "macos"), allow(dead_code))]
mod metal;
mod operands;
mod reference;
mod routing;
pub mod sampling;
mod scores;
// Some of the shader path serves only Metal, and some only CUDA.
#[cfg_attr(not(all(feature = "cuda", target_os = "macos")), allow(dead_code, unused_imports))]
pub mod shaders;
mod split;
#[cfg(test)]
mod tests;

use std::io::{Read, Write};
use std::ops::Range;

pub use adapted::Adapted;
pub use check::Fallback;
pub use cpu::Cpu;
pub use error::{Error, Result};
pub use fused::{HeadRows, KeysAndValues, Normed, Rope};
pub use gpu::{DeviceInfo, GpuBackend};
#[cfg(target_os = "macos")]
pub use metal::Metal;
pub use operands::{
    Attend, CacheShape, Convolution, DeltaRule, Experts, GateUp, Gating, Mlp, Norm, Pairing, Pointwise, Scan,
    Selection, Slide, Values, ring_capacity,
};
pub use reference::Reference;
pub use routing::{GroupFault, GroupScore, Routing, Scoring, plan_group_mask};
use sampling::{SampleRequest, Sampled};
pub use scores::exponentiate;
pub use split::{Boundary, MIN_STREAMED_ROWS, Split};

use crate::weights::{Linear, Matrix};

/// The end of the name of an NVIDIA GPU whose compiler is gone.
pub const CACHED_KERNELS: &str = "'s cached kernels";

/// A part of a model. The embedding lookup counts as a part of the first layer.
#[derive(Clone, Copy)]
pub enum Part {
    Layer(usize),
    /// The routed experts of a layer, while [`Adapted`] runs them one by one.
    Experts(usize),
    Output,
}

/// A device, with an implementation of each operation. Where `heads` is given, a row is that many heads of equal width.
pub trait Backend: Sized + Send + 'static {
    /// Activations: one row of f32 for each token.
    type Rows: Send;
    /// One layer's KV cache.
    type Cache: Send;

    /// Tells the back end which part of the model the next operations and caches belong to.
    fn enter(&self, _part: Part) {}
    /// Tells the back end that a step of this many rows begins, before its first layer's input is made.
    fn begin_step(&self, _rows: usize) -> Result<()> {
        Ok(())
    }
    /// Prepares for the weights of a further network, and returns the kernels that failed their check for it. The
    /// networks and sequences that the back end already runs go on as before.
    fn add_weights(&self, _workload: &check::Workload) -> Result<Vec<Fallback>> {
        Ok(Vec::new())
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Self::Rows>;
    fn download(&self, x: &Self::Rows) -> Result<Vec<f32>>;
    fn tokens(&self, x: &Self::Rows, range: Range<usize>) -> Result<Self::Rows>;
    /// Takes the same `range` of columns from each head.
    fn columns(&self, x: &Self::Rows, heads: usize, range: Range<usize>) -> Result<Self::Rows>;
    /// Concatenates each head of `a` with the same head of `b`.
    fn join(&self, a: &Self::Rows, b: &Self::Rows, heads: usize) -> Result<Self::Rows>;

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Self::Rows>;
    /// RoPE's cosines and sines, times `magnitude`: a row for each position, as [`Self::rotate`] takes them.
    fn angles(&self, frequencies: &[f32], magnitude: f32, positions: Range<usize>) -> Result<Self::Rows> {
        self.upload(&rotary_angles(frequencies, magnitude, positions), 2 * frequencies.len())
    }
    /// `x += scale · y`
    fn add(&self, x: &mut Self::Rows, y: &Self::Rows, scale: f32) -> Result<()>;
    fn map(&self, x: &mut Self::Rows, function: Pointwise) -> Result<()>;
    /// Applies a gated activation. A row of `gate` is as wide as one of `up`, or is one value for all of it.
    fn gate(&self, gate: Self::Rows, up: &Self::Rows, gating: Gating) -> Result<Self::Rows>;
    fn norm(&self, x: &Self::Rows, norm: &Norm) -> Result<Self::Rows>;
    /// An RMS norm whose weights span a row, but which normalizes each of so many `groups` of it by itself.
    fn group_norm(&self, x: &Self::Rows, norm: &Norm, groups: usize) -> Result<Self::Rows>;
    /// Projects one input by each of the `linears`.
    fn project<const N: usize>(&self, x: &Self::Rows, linears: [&Linear; N]) -> Result<[Self::Rows; N]>;
    /// The same as [`Self::project`], for a vision tower. It may round the weights and the input to 16 bits.
    fn project_rounded<const N: usize>(&self, x: &Self::Rows, linears: [&Linear; N]) -> Result<[Self::Rows; N]> {
        self.project(x, linears)
    }
    /// Projects each head by its own linear.
    fn project_heads(&self, x: &Self::Rows, linears: &[Linear]) -> Result<Self::Rows>;
    fn mlp(&self, x: &Self::Rows, mlp: &Mlp) -> Result<Self::Rows>;
    /// Routes each token by its row of `routed_by`, and sums its experts' weighted outputs. Only the chosen experts are
    /// read.
    fn experts(&self, x: &Self::Rows, routed_by: &Self::Rows, experts: &Experts) -> Result<Self::Rows>;

    /// `earlier` holds the convolution's history, the rows before `x`, and is advanced past `x`.
    fn convolve(&self, x: &Self::Rows, how: &Convolution, earlier: &mut Self::Rows) -> Result<Self::Rows>;
    /// Runs Mamba-2's selective scan. `memory` is its recurrent state, with one row for each head.
    fn scan(&self, xbc: &Self::Rows, dt: &Self::Rows, scan: &Scan, memory: &mut Self::Rows) -> Result<Self::Rows>;
    /// Runs the gated delta rule. `memory` is its recurrent state, with one row for each value head.
    fn delta(
        &self,
        qkv: &Self::Rows,
        a_and_b: [&Self::Rows; 2],
        rule: &DeltaRule,
        memory: &mut Self::Rows,
    ) -> Result<Self::Rows>;

    /// Applies RoPE to the first `2n` values of each head. A row of `angles` is `n` cosines, then `n` sines.
    fn rotate(&self, x: &mut Self::Rows, heads: usize, angles: &Self::Rows, pairing: Pairing) -> Result<()>;
    fn attend(&self, queries: &Self::Rows, cache: &Self::Cache, how: &Attend) -> Result<Self::Rows>;
    /// The indexer of sparse attention: scores each position up to the last query's as
    /// `Σ weights[head] · relu(query[head] · key)`.
    fn index(
        &self,
        queries: &Self::Rows,
        weights: &Self::Rows,
        cache: &Self::Cache,
        position: usize,
    ) -> Result<Vec<f32>>;

    // The fused operations, which the decoder is written in. A back end overrides those that it has one kernel for.

    /// `linear(norm(x))` for each of the `linears`.
    fn norm_project<const N: usize>(&self, x: &Normed<Self::Rows>, linears: [&Linear; N]) -> Result<[Self::Rows; N]> {
        fused::norm_project(self, x, linears)
    }
    /// `x += scale · linear(y)`
    fn project_add(&self, x: &mut Self::Rows, y: &Self::Rows, linear: &Linear, scale: f32) -> Result<()> {
        fused::project_add(self, x, y, linear, scale)
    }
    /// `x += scale · norm(y)`
    fn norm_add(&self, x: &mut Self::Rows, y: &Self::Rows, norm: &Norm, scale: f32) -> Result<()> {
        fused::norm_add(self, x, y, norm, scale)
    }
    /// `mlp(norm(x))`
    fn norm_mlp(&self, x: &Normed<Self::Rows>, mlp: &Mlp) -> Result<Self::Rows> {
        fused::norm_mlp(self, x, mlp)
    }
    /// `x += scale · mlp(norm(x))`
    fn norm_mlp_add(&self, x: &mut Self::Rows, norm: &Norm, mlp: &Mlp, scale: f32) -> Result<()> {
        fused::norm_mlp_add(self, x, norm, mlp, scale)
    }
    /// `shared + experts(norm(x))`, where `shared` is the output of a shared expert, if there is one.
    fn norm_experts(
        &self,
        x: &Normed<Self::Rows>,
        routed_by: &Normed<Self::Rows>,
        experts: &Experts,
        shared: Option<Self::Rows>,
    ) -> Result<Self::Rows> {
        fused::norm_experts(self, x, routed_by, experts, shared)
    }
    /// `x += scale · experts(norm(x))`
    fn norm_experts_add(&self, x: &mut Self::Rows, norm: &Norm, experts: &Experts, scale: f32) -> Result<()> {
        fused::norm_experts_add(self, x, norm, experts, scale)
    }
    /// Applies the norms and RoPE of the `new` keys and values, and stores them from `position` on.
    fn rotate_store(&self, cache: &mut Self::Cache, position: usize, new: KeysAndValues<Self::Rows>) -> Result<()> {
        fused::rotate_store(self, cache, position, new)
    }
    /// Stores the queries' own keys and values as [`Self::rotate_store`] does, and attends. `new` is `None` for a layer
    /// that reads another layer's cache.
    fn rotate_store_attend(
        &self,
        queries: HeadRows<Self::Rows>,
        new: Option<KeysAndValues<Self::Rows>>,
        cache: &mut Self::Cache,
        how: &Attend,
    ) -> Result<Self::Rows> {
        fused::rotate_store_attend(self, queries, new, cache, how)
    }

    /// Samples a token on the device from one row of `logits`, as [`SampleRequest::sample`] does. `None` leaves that to
    /// the host.
    fn sample(&self, _logits: &Self::Rows, _row: usize, _draw: &SampleRequest) -> Result<Option<Sampled>> {
        Ok(None)
    }

    /// The kernels that have begun to leave work to slower ones, since the load or the last call.
    fn new_fallbacks(&self) -> Vec<Fallback> {
        Vec::new()
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64;
    fn cache(&self, shape: CacheShape, positions: usize) -> Result<Self::Cache>;
    /// The cache of a sliding-window layer, whose steps each need up to `span` consecutive positions. A GPU makes it a
    /// ring of [`ring_capacity`] slots.
    fn sliding_cache(&self, shape: CacheShape, positions: usize, _span: usize) -> Result<Self::Cache> {
        self.cache(shape, positions)
    }
    /// Makes a [`Self::sliding_cache`] ready for a step or an import. The positions that `step` does not name may be lost.
    fn slide(&self, _cache: &mut Self::Cache, _step: &Slide) -> Result<()> {
        Ok(())
    }
    /// Writes the cache from `position` on, over whatever was there. `values` is `None` if the cache stores only keys.
    fn store(
        &self,
        cache: &mut Self::Cache,
        position: usize,
        keys: &Self::Rows,
        values: Option<&Self::Rows>,
    ) -> Result<()>;
    /// Gives back the memory of `positions`, which will be written again before they are read.
    fn release(&self, cache: &mut Self::Cache, positions: Range<usize>);
    fn export(&self, cache: &Self::Cache, positions: Range<usize>, out: &mut dyn Write) -> Result<()>;
    /// Reads what [`Self::export`] wrote. Ranges are imported in the order in which they were exported, which is that
    /// of their starts.
    fn import(&self, cache: &mut Self::Cache, positions: Range<usize>, input: &mut dyn Read) -> Result<()>;
}

fn embeddings(table: &Matrix, tokens: &[u32], scale: f32) -> Vec<f32> {
    let rows = tokens.iter().flat_map(|&token| table.slice(token as usize..token as usize + 1).to_floats());
    rows.map(|value| value * scale).collect()
}

pub fn rotary_angles(frequencies: &[f32], magnitude: f32, positions: impl ExactSizeIterator<Item = usize>) -> Vec<f32> {
    let mut values = Vec::with_capacity(2 * positions.len() * frequencies.len());
    for position in positions {
        let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
        values.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|it| it * magnitude));
    }
    values
}
