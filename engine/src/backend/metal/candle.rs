//! The kernels of candle-metal-kernels that we use: when each fits, and how it is launched.
//!
//! They are launched by name, because that crate's functions for products cannot bind weights at an offset in a buffer.
//! The arguments follow `quantized.metal` and `scaled_dot_product_attention.metal` of the version in `Cargo.toml`.

use crate::backend::shaders::arguments::{CacheLayout, LANES, split};
use crate::backend::shaders::{
    AttentionCall, Binding, Kernel, LEAST_VIEW, Launch, LibraryKernel, MANY_SLOTS, QUERY_BLOCK,
};
use crate::backend::{Attend, CacheShape, Values};
use crate::weights::{BlockType, FloatType, Format, Linear, Matrix};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CandleKernel {
    /// A matrix-vector product, in which a threadgroup computes `rows` outputs of one token.
    Matvec {
        format: &'static str,
        rows: usize,
        threads: [usize; 2],
    },
    Matmul {
        format: &'static str,
    },
    DecodeAttention {
        width: usize,
    },
    PrefillAttention {
        width: usize,
        whole_key_blocks: bool,
        /// Otherwise every query sees every position.
        causal: bool,
    },
}

impl CandleKernel {
    /// The kernel's Metal function constants, by index.
    pub fn switches(self) -> Vec<(usize, bool)> {
        match self {
            Self::Matvec { .. } | Self::Matmul { .. } => Vec::new(),
            // The constant says that there is no mask.
            Self::DecodeAttention { .. } => vec![(20, false)],
            // The constants say: whole blocks of queries, perhaps whole blocks of keys, no mask, and perhaps causal.
            Self::PrefillAttention { whole_key_blocks, causal, .. } => {
                vec![(200, true), (201, whole_key_blocks), (300, false), (301, causal)]
            }
        }
    }
}

impl LibraryKernel for CandleKernel {
    fn name(self) -> String {
        match self {
            Self::Matvec { format, .. } => format!("kernel_mul_mv_{format}_f32"),
            Self::Matmul { format } => format!("kernel_mul_mm_{format}_f32"),
            Self::DecodeAttention { width } => format!("sdpa_vector_float16_t_{width}"),
            Self::PrefillAttention { width, .. } => {
                format!("steel_attention_float16_bq32_bk{}_bd{width}_wm4_wn1_maskfloat16", key_block(width))
            }
        }
    }

    /// These kernels read no scales but those inside GGUF's blocks.
    fn for_product(linear: &Linear, offset: usize, tokens: usize) -> Option<Self> {
        let (format, matvec) = match linear.matrix.format() {
            Format::Blocks(BlockType::Q4_0) => ("q4_0", Some((8, [8, 8]))),
            Format::Blocks(BlockType::Q4_1) => ("q4_1", Some((8, [8, 8]))),
            Format::Blocks(BlockType::Q5_0) => ("q5_0", Some((8, [8, 8]))),
            Format::Blocks(BlockType::Q5_1) => ("q5_1", Some((8, [8, 8]))),
            Format::Blocks(BlockType::Q8_0) => ("q8_0", Some((8, [8, 8]))),
            Format::Blocks(BlockType::Q2K) => ("q2_K", Some((8, [2, 32]))),
            Format::Blocks(BlockType::Q3K) => ("q3_K", Some((4, [2, 32]))),
            Format::Blocks(BlockType::Q4K) => ("q4_K", Some((4, [4, 8]))),
            Format::Blocks(BlockType::Q5K) => ("q5_K", Some((4, [2, 32]))),
            Format::Blocks(BlockType::Q6K) => ("q6_K", Some((2, [2, 32]))),
            Format::Float(FloatType::F16) => ("f16", None),
            Format::Float(FloatType::Bf16) => ("bf16", None),
            _ => return None,
        };
        // The kernels load whole vectors, and run past the last row of a threadgroup that is not full.
        let (rows, columns) = (linear.matrix.rows(), linear.matrix.columns());
        if linear.transposed || !offset.is_multiple_of(8) || !rows.is_multiple_of(8) || !columns.is_multiple_of(32) {
            return None;
        }
        if tokens >= MANY_SLOTS {
            return (columns >= 64).then_some(Self::Matmul { format });
        }
        matvec.map(|(rows, threads)| Self::Matvec { format, rows, threads })
    }

    fn product<'a, B>(
        self,
        matrix: &Matrix,
        tokens: usize,
        work: usize,
        buffers: [Binding<'a, B>; 3],
    ) -> Launch<'a, B, Self> {
        let (outputs, inputs, row) = (matrix.rows(), matrix.columns(), matrix.row_bytes());
        let (weights, x) = (outputs * row, 4 * tokens * inputs);
        let (sizes, groups, threads, shared_bytes) = match self {
            Self::Matvec { rows, threads: [across, down], .. } => {
                // ne00, ne01, ne02, nb00, nb01, nb02, ne10, ne11, ne12, nb10, nb11, nb12, ne0, ne1. Strides are not
                // read.
                let sizes = vec![inputs, outputs, 1, 0, 0, 0, inputs, tokens, 1, 0, 0, 0, outputs, tokens];
                (sizes, [outputs / rows, tokens, 1], [across, down, 1], 0)
            }
            _ => {
                // ne00, ne02, nb01, nb02, nb03, ne12, nb10, nb11, nb12, nb13, ne0, ne1
                let sizes = vec![inputs, 1, row, weights, weights, 1, 4, 4 * inputs, x, x, outputs, tokens];
                (sizes, [tokens.div_ceil(32), outputs.div_ceil(64), 1], [128, 1, 1], 8192)
            }
        };
        // The last two are r2 and r3, which repeat the weights over a batch.
        let values = sizes.into_iter().map(long).chain([int(1), int(1)]).map(Binding::Words);
        let bindings = buffers.into_iter().chain(values).collect();
        Launch { kernel: Kernel::Library(self), bindings, groups, threads, shared_bytes, work }
    }

    fn for_attention(shape: CacheShape, how: &Attend, tokens: usize) -> Option<AttentionCall<Self>> {
        let (width, causal) = (shape.key_width, how.is_causal());
        let is_whole_view = how.block >= LEAST_VIEW && how.range(0) == (0..how.position + tokens);
        let is_plain =
            how.sinks.is_none() && how.selection.is_none() && how.soft_cap.is_none() && (causal || is_whole_view);
        if shape.values != Values::Own(width) || !is_plain {
            return None;
        }
        if tokens == 1 {
            let call = AttentionCall { kernel: Self::DecodeAttention { width }, tokens, positions: how.range(0) };
            // candle has a kernel for 512 too, but it needs more registers than an M1 has for 1,024 threads.
            return [32, 64, 96, 128, 256].contains(&width).then_some(call);
        }
        // With a last block of queries that is not full, the causal kernel reads past the last key.
        let tokens = tokens / QUERY_BLOCK * QUERY_BLOCK;
        let positions = how.range(tokens.checked_sub(1)?);
        let whole_key_blocks = positions.end.is_multiple_of(key_block(width));
        let kernel = Self::PrefillAttention { width, whole_key_blocks, causal };
        let fits = positions.start == 0 && [32, 64, 72, 80, 96, 128, 256].contains(&width);
        fits.then_some(AttentionCall { kernel, tokens, positions })
    }

    fn attention<'a, B>(
        call: &AttentionCall<Self>,
        heads: usize,
        cache: CacheLayout,
        scale: f32,
        work: usize,
        buffers: [Binding<'a, B>; 4],
    ) -> Launch<'a, B, Self> {
        const NO_SOFT_CAP: f32 = 1.0;
        let (tokens, keys, width) = (call.tokens, call.positions.len(), cache.key_width);
        let (sharing, head_stride) = (heads / cache.heads, cache.capacity * width);
        let (values, groups, threads) = if let Self::DecodeAttention { .. } = call.kernel {
            let values =
                vec![int(sharing), int(keys), long(head_stride), long(head_stride), float(scale), float(NO_SOFT_CAP)];
            (values, [1, heads, 1], [1024, 1, 1])
        } else {
            let (blocks, key_block) = (tokens / QUERY_BLOCK, key_block(width));
            // The strides are from batch to batch, from head to head, and from token to token.
            let (by_token, by_head) = ([0, width, heads * width].map(long), [0, head_stride, width].map(long));
            // These are the fields of candle's `AttnParams`.
            let fields = [
                [1, heads, width, tokens, keys, sharing].map(int).concat(),
                [scale, NO_SOFT_CAP].map(float).concat(),
                [blocks, keys.div_ceil(key_block), blocks, keys / key_block].map(int).concat(),
                [0, keys % key_block, keys - tokens].map(int).concat(),
                // This word is padding, since the strides are aligned to eight bytes.
                int(0),
                [&by_token, &by_head, &by_head, &by_token].map(|strides| strides.concat()).concat(),
            ];
            (vec![fields.concat()], [blocks, heads, 1], [LANES, 4, 1])
        };
        let bindings = buffers.into_iter().chain(values.into_iter().map(Binding::Words)).collect();
        Launch { kernel: Kernel::Library(call.kernel), bindings, groups, threads, shared_bytes: 0, work }
    }
}

fn key_block(width: usize) -> usize {
    if width < 128 { 32 } else { 16 }
}

fn long(number: usize) -> Vec<u32> {
    split(number).map(|half| half as u32).into()
}

fn int(number: usize) -> Vec<u32> {
    vec![number as u32]
}

fn float(number: f32) -> Vec<u32> {
    vec![number.to_bits()]
}
