//! Tuned kernels that a driver may bring from a library. Each is optional: our shaders do what it declines or fails.

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;

use super::arguments::CacheLayout;
use super::launch::{Binding, Launch};
use crate::backend::{Attend, CacheShape};
use crate::weights::Linear;

/// A library's kernel takes many tokens in whole blocks of this size.
pub const QUERY_BLOCK: usize = 32;
/// A library's kernel takes two-way attention over a view of at least this many patches. A decoder's blocks are shorter, so
/// only a tower's load has to check that kernel.
pub const LEAST_VIEW: usize = 128;

/// A product that is offered to a library's kernel.
#[derive(Clone, Copy)]
pub struct ProductCall<'a> {
    /// The matrix, or the first of the experts. The kernel does not add the bias.
    pub linear: &'a Linear,
    /// Where the weights start in their buffer.
    pub offset: usize,
    pub tokens: usize,
    /// Whether each matrix has so many slots that it pays to work in tiles.
    pub in_tiles: bool,
    pub experts: Option<StackedExperts>,
}

/// Experts that are evenly spaced in one buffer, and the slots that choose among them.
#[derive(Clone, Copy)]
pub struct StackedExperts {
    pub count: usize,
    /// The bytes from one expert's weights to the next one's.
    pub stride: usize,
    pub per_token: usize,
    /// One if a token's slots share their inputs, and otherwise `per_token`.
    pub inputs_per_token: usize,
}

/// The part of an attention step that a library's kernel takes: the first `tokens` queries.
pub struct AttentionCall<L> {
    pub kernel: L,
    pub tokens: usize,
    /// The positions that the last of those queries sees.
    pub positions: Range<usize>,
}

pub trait LibraryKernel: Copy + Eq + Hash + Debug + Send + 'static {
    fn name(self) -> String;

    /// The kernel for a product, if one fits.
    fn for_product(call: &ProductCall) -> Option<Self>;
    /// `buffers` are the weights, the inputs, the outputs and, for experts, each slot's choice.
    fn product<'a, B>(self, call: &ProductCall, work: usize, buffers: Vec<Binding<'a, B>>) -> Launch<'a, B, Self>;

    /// The kernel for the attention of `tokens` queries, if one fits at least the first of them.
    fn for_attention(shape: CacheShape, how: &Attend, tokens: usize) -> Option<AttentionCall<Self>>;
    /// `buffers` are the queries, the keys, the values and the results, all in f16. The keys and the values start at
    /// the call's first position.
    fn attention<'a, B>(
        call: &AttentionCall<Self>,
        heads: usize,
        cache: CacheLayout,
        scale: f32,
        work: usize,
        buffers: [Binding<'a, B>; 4],
    ) -> Launch<'a, B, Self>;
}

/// The library of a driver that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NoLibrary {}

impl LibraryKernel for NoLibrary {
    fn name(self) -> String {
        match self {}
    }

    fn for_product(_: &ProductCall) -> Option<Self> {
        None
    }

    fn product<'a, B>(self, _: &ProductCall, _: usize, _: Vec<Binding<'a, B>>) -> Launch<'a, B, Self> {
        match self {}
    }

    fn for_attention(_: CacheShape, _: &Attend, _: usize) -> Option<AttentionCall<Self>> {
        None
    }

    fn attention<'a, B>(
        call: &AttentionCall<Self>,
        _: usize,
        _: CacheLayout,
        _: f32,
        _: usize,
        _: [Binding<'a, B>; 4],
    ) -> Launch<'a, B, Self> {
        match call.kernel {}
    }
}
