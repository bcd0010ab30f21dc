//! Checks the host's memory as the KV cache grows.
//!
//! A cache on the CPU takes its pages only when tokens reach them. By then other programs may have the memory that
//! was free at load, and the system would kill a process rather than refuse a page.

use sconce_protocol::{Code, Diagnostic, format_bytes};

/// Gives the bytes that this process could still take, with mapped weights counted as available.
pub type MemoryGauge = fn() -> Option<u64>;

/// The fewest tokens between two checks.
const STRIDE: usize = 64;
const MOST_CHECKS: usize = 4096;
/// Memory that is left for the rest of the program, and for another process that grows at the same moment.
const SPARE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct CacheGrowth {
    gauge: MemoryGauge,
    /// The size of the weights that must stay in memory.
    weights_bytes: u64,
    stride: usize,
    /// The cache and working memory that a sequence holds after each whole number of strides.
    bytes: Vec<u64>,
    /// The most strides that have passed a check. A rewind keeps their pages.
    granted: usize,
}

impl CacheGrowth {
    /// `grown_bytes` gives the cache and working memory that a sequence holds after so many tokens.
    pub fn new(gauge: MemoryGauge, weights_bytes: u64, context: usize, grown_bytes: impl Fn(usize) -> u64) -> Self {
        let stride = context.div_ceil(MOST_CHECKS).next_multiple_of(STRIDE);
        let after = |strides: usize| grown_bytes((strides * stride).min(context));
        let bytes = std::iter::once(0).chain((1..=context.div_ceil(stride)).map(after)).collect();
        Self { gauge, weights_bytes, stride, bytes, granted: 0 }
    }

    /// The bytes that a cache of so many `tokens` takes beyond those that have passed a check.
    fn more_bytes(&self, tokens: usize) -> u64 {
        self.bytes[tokens.div_ceil(self.stride)].saturating_sub(self.bytes[self.granted])
    }

    pub fn spare_bytes(&self, tokens: usize) -> Option<i64> {
        (self.gauge)()?.checked_signed_diff(self.weights_bytes + self.more_bytes(tokens) + SPARE_BYTES)
    }

    /// Fails if the memory for a cache of so many `tokens`, which are within the context, is no longer there.
    pub fn make_room(&mut self, tokens: usize) -> Result<(), Diagnostic> {
        let strides = tokens.div_ceil(self.stride).max(self.granted);
        let more = self.more_bytes(tokens);
        if more > 0
            && let Some(available) = (self.gauge)()
            && available < self.weights_bytes + more + SPARE_BYTES
        {
            let message = format!(
                "Memory has run short since the model was loaded. To go on to {tokens} tokens it needs {} (weights {}, \
                 and {} more to work in), and {} is free.",
                format_bytes(self.weights_bytes + more + SPARE_BYTES),
                format_bytes(self.weights_bytes),
                format_bytes(more + SPARE_BYTES),
                format_bytes(available),
            );
            let hint = "Close another program and try again, or start a new conversation.";
            return Err(Diagnostic::new(Code::MemoryShort, "memory", message, hint));
        }
        self.granted = strides;
        Ok(())
    }
}
