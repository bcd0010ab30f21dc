//! Tuned kernels that a driver may bring from a library. Each is optional: our shaders do what it declines or fails.

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;

use super::arguments::CacheLayout;
use super::launch::{Binding, Launch};
use crate::backend::{Attend, CacheShape};
use crate::weights::{Linear, Matrix};

/// A library's kernel takes many tokens in whole blocks of this size.
pub const QUERY_BLOCK: usize = 32;
/// A library's kernel takes two-way attention over a view of at least this many patches. A decoder's blocks are shorter, so
/// only a tower's load has to check that kernel.
pub const LEAST_VIEW: usize = 128;

/// The part of an attention step that a library's kernel takes: the first `tokens` queries.
pub struct AttentionCall<L> {
    pub kernel: L,
    pub tokens: usize,
    /// The positions that the last of those queries sees.
    pub positions: Range<usize>,
}

pub trait LibraryKernel: Copy + Eq + Hash + Debug + Send + 'static {
    fn name(self) -> String;

    /// The kernel for a product, if one fits. `offset` is where the weights start in their buffer.
    fn for_product(linear: &Linear, offset: usize, tokens: usize) -> Option<Self>;
    /// `buffers` are the weights, the inputs and the outputs.
    fn product<'a, B>(
        self,
        matrix: &Matrix,
        tokens: usize,
        work: usize,
        buffers: [Binding<'a, B>; 3],
    ) -> Launch<'a, B, Self>;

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

    fn for_product(_: &Linear, _: usize, _: usize) -> Option<Self> {
        None
    }

    fn product<'a, B>(self, _: &Matrix, _: usize, _: usize, _: [Binding<'a, B>; 3]) -> Launch<'a, B, Self> {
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
