//! The constants and the argument structs that the host and the shaders share.

use super::abi::arguments;
use crate::backend::{Gating, Pairing};

arguments! {
    /// The number of threads in a SIMD-group, which CUDA calls a warp.
    const LANES = 32;
    /// The number of threads in a threadgroup that has more than one SIMD-group.
    const WIDE = 128;
    /// The number of weights that a dequantizer returns at once: one run.
    const RUN = 16;
    const DOT_ROWS = 4;
    const TILE_SLOTS = 32;
    const TILE_OUTPUTS = 64;
    /// The number of query heads that a threadgroup of tiled attention takes.
    const ATTENTION_ROWS = 8;
    const MAX_EXPERTS = 1024;
    /// The most rows in one head of a recurrent state.
    const MAX_STATE_ROWS = 256;

    const TYPE_F32 = 0;
    const TYPE_F16 = 1;
    const TYPE_BF16 = 2;

    const GATE_SILU = 0;
    const GATE_GELU = 1;
    const GATE_SIGMOID = 2;
    const GATE_CLIPPED_SILU = 3;
    const GATE_SHIFTED = 4;
    const GATE_RELU = 5;
    const GATE_PRODUCT = 6;

    const MAP_SCALE = 0;
    const MAP_SOFT_CAP = 1;
    const MAP_GELU = 2;
    const MAP_EXACT_GELU = 3;
    const MAP_CLAMP = 4;
    ---
    struct Items { count: usize }

    /// The arguments of a strided copy of `count` values, in runs of `width`.
    struct CopyArgs {
        count: usize,
        width: usize,
        from_start: usize,
        from_stride: usize,
        to_start: usize,
        to_stride: usize,
    }

    struct AddArgs { count: usize, period: usize, scale: f32 }

    /// An elementwise function. `first` is its factor, its cap or its lower bound, and `second` its upper bound.
    struct MapArgs { count: usize, kind: usize, first: f32, second: f32 }

    /// A gated activation. `stride` is 2 where gate and up are interleaved, and otherwise 1.
    struct Gate { kind: usize, alpha: f32, limit: f32, stride: usize }

    /// The sizes of a gated activation, in which `sharing` values of `up` use the same gate value.
    struct Gated { count: usize, sharing: usize }

    struct RopeLayout { heads: usize, head_width: usize, pairs: usize, adjacent: bool }

    /// A norm of runs of `width` values. Its weights span so many `groups` of runs.
    struct NormArgs { width: usize, groups: usize, epsilon: f32, centred: bool, adds: bool, branch_scale: f32 }

    /// Where one matrix lies in the buffers of a stack, and how its scales are laid out.
    struct MatrixLayout {
        /// False if the matrix belongs to another stack of its group.
        present: bool,
        codes_low: usize,
        codes_high: usize,
        scales_low: usize,
        scales_high: usize,
        biases_low: usize,
        biases_high: usize,
        code_stride: usize,
        /// The stride of the scales, and also of the biases.
        scale_stride: usize,
        skipped_rows: usize,
        rows_per_scale: usize,
        columns: usize,
        group_size: usize,
        scale_type: usize,
        factor: f32,
        has_bias: bool,
        bias_start: usize,
    }

    struct Product {
        /// An offset for `group.x`, since one launch may cover only a piece of the product.
        first_group: usize,
        tokens: usize,
        inputs: usize,
        outputs: usize,
        matrices: usize,
        slots_per_input: usize,
        /// Whether a router chose each slot's matrix. If not, slots take the matrices round-robin.
        routed: bool,
        transposed: bool,
    }

    /// Products of the same inputs. Those that are absent have no outputs.
    struct Several { first_group: usize, inputs: usize, outputs: [usize; 3] }

    struct CacheLayout { heads: usize, capacity: usize, key_width: usize, value_stride: usize }

    struct StoreArgs { count: usize, position: usize, value_width: usize }

    /// The norm and the RoPE of a step's queries, keys or values. Without RoPE, `pairs` is zero.
    struct HeadStep { heads: usize, width: usize, has_norm: bool, epsilon: f32, pairs: usize, adjacent: bool }

    struct HeadSteps { position: usize, steps: [HeadStep; 3] }

    struct Attention {
        heads: usize,
        value_width: usize,
        parts: usize,
        /// The first query that this launch computes.
        first_token: usize,
        position: usize,
        block: usize,
        two_way_end: usize,
        window: usize,
        scale: f32,
        /// Zero if the scores are not capped.
        soft_cap: f32,
        /// The 32-bit words of sparse selection for each query, or zero if attention is dense.
        selection_words: usize,
        has_sinks: bool,
    }

    struct IndexArgs { first_item: usize, count: usize, positions: usize, heads: usize, width: usize }

    struct Routes {
        experts: usize,
        chosen: usize,
        softmax: bool,
        normalized: bool,
        scale: f32,
        /// The number of experts in a group, or zero if no group is masked.
        group_size: usize,
        groups_kept: usize,
        best_two: bool,
        has_choice_bias: bool,
        has_output_scales: bool,
    }

    struct Members { count: usize, tokens: usize, slots: usize }

    struct Mixture { count: usize, width: usize, chosen: usize }

    struct ConvolutionArgs { tokens: usize, width: usize, held: usize, has_bias: bool, silu: bool }

    struct ScanArgs { tokens: usize, heads: usize, head_width: usize, groups: usize, state_size: usize }

    struct Delta {
        tokens: usize,
        key_heads: usize,
        key_width: usize,
        value_heads: usize,
        value_width: usize,
        tiled: bool,
        epsilon: f32,
    }
}

impl Gate {
    pub fn new(gating: Gating, stride: usize) -> Self {
        let (kind, alpha, limit) = match gating {
            Gating::Silu => (GATE_SILU, 0.0, 0.0),
            Gating::Gelu => (GATE_GELU, 0.0, 0.0),
            Gating::Sigmoid => (GATE_SIGMOID, 0.0, 0.0),
            Gating::ClippedSilu { limit } => (GATE_CLIPPED_SILU, 0.0, limit),
            Gating::Shifted { alpha, limit } => (GATE_SHIFTED, alpha, limit),
            Gating::Relu => (GATE_RELU, 0.0, 0.0),
            Gating::Product => (GATE_PRODUCT, 0.0, 0.0),
        };
        Self { kind, alpha, limit, stride }
    }
}

impl RopeLayout {
    /// `width` is the width of a row of heads, and `angles` that of a row of angles.
    pub fn new(heads: usize, width: usize, angles: usize, pairing: Pairing) -> Self {
        Self { heads, head_width: width / heads, pairs: angles / 2, adjacent: pairing == Pairing::Adjacent }
    }
}

/// Splits a number into its low and its high 32 bits.
pub fn split(number: usize) -> [usize; 2] {
    [number & 0xFFFF_FFFF, (number as u64 >> 32) as usize]
}

impl MatrixLayout {
    /// Where the codes begin in their buffer. Shaders get this offset in two 32-bit halves.
    pub fn code_start(&self) -> usize {
        self.codes_low | self.codes_high.unbounded_shl(32)
    }
}
