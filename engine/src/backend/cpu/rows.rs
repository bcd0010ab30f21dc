//! The order in which the row kernels read a matrix.

use crate::simd::Isa;

/// The bytes of activations that stay in the L1 cache while weights stream through it.
const L1_BYTES: usize = 24 << 10;
/// How far ahead a stream of weights is prefetched. The hardware prefetcher stops at the edge of each page.
pub const PREFETCH_BYTES: usize = 2048;

/// A few rows that are read together, section by section, so that they share the section's activations.
#[derive(Clone, Copy)]
pub struct Band {
    pub rows: usize,
    /// The distance in bytes to the weights to prefetch.
    pub ahead: usize,
}

impl Band {
    /// If all the activations fit the L1 cache, a band is one row, which reads memory in order.
    pub fn new(activation_bytes: usize, row_bytes: usize) -> Self {
        const ROWS: usize = 8;
        if activation_bytes <= L1_BYTES {
            Self { rows: 1, ahead: PREFETCH_BYTES }
        } else {
            Self { rows: ROWS, ahead: PREFETCH_BYTES.max(ROWS * row_bytes) }
        }
    }
}

/// Prefetches as many bytes as `bytes` has, from `ahead` bytes after its start.
#[inline(always)]
pub fn prefetch<I: Isa>(isa: I, bytes: &[u8], ahead: usize) {
    for line in 0..bytes.len().div_ceil(64) {
        isa.prefetch(bytes.as_ptr().wrapping_add(ahead + 64 * line));
    }
}
