//! candle's attention, which has neither sinks nor windows of its own.

use super::{CandleKernel, int, long};
use crate::backend::shaders::arguments::{CacheLayout, LANES};
use crate::backend::shaders::{AttentionCall, Binding, Kernel, LEAST_VIEW, Launch, QUERY_BLOCK};
use crate::backend::{Attend, CacheShape, Values};

/// From this many positions, one threadgroup for each head leaves too much of the GPU idle. The number is MLX's. candle's
/// kernel for longer decodes rounds sums to f16 before it divides them, where they can overflow, so ours takes those.
const LONG_DECODE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// One query, with one threadgroup for each head.
    Decode { width: usize },
    Prefill {
        width: usize,
        whole_key_blocks: bool,
        /// Otherwise every query sees every position.
        causal: bool,
    },
}

impl AttentionKernel {
    pub fn name(self) -> String {
        match self {
            Self::Decode { width } => format!("sdpa_vector_float16_t_{width}"),
            Self::Prefill { width, .. } => {
                format!("steel_attention_float16_bq32_bk{}_bd{width}_wm4_wn1_maskfloat16", key_block(width))
            }
        }
    }

    /// The kernel's Metal function constants, by index.
    pub fn switches(self) -> Vec<(usize, bool)> {
        match self {
            // The constant says that there is no mask.
            Self::Decode { .. } => vec![(20, false)],
            // The constants say: whole blocks of queries, perhaps whole blocks of keys, no mask, and perhaps causal.
            Self::Prefill { whole_key_blocks, causal, .. } => {
                vec![(200, true), (201, whole_key_blocks), (300, false), (301, causal)]
            }
        }
    }
}

pub fn choose(shape: CacheShape, how: &Attend, tokens: usize) -> Option<AttentionCall<CandleKernel>> {
    let (width, causal) = (shape.key_width, how.is_causal());
    let is_whole_view = how.block >= LEAST_VIEW && how.range(0) == (0..how.position + tokens);
    let is_plain =
        how.sinks.is_none() && how.selection.is_none() && how.soft_cap.is_none() && (causal || is_whole_view);
    if shape.values != Values::Own(width) || !is_plain {
        return None;
    }
    if tokens == 1 {
        let (kernel, positions) = (CandleKernel::Attention(AttentionKernel::Decode { width }), how.range(0));
        // candle has a kernel for 512 too, but it needs more registers than an M1 has for 1,024 threads.
        let fits = positions.len() < LONG_DECODE && [32, 64, 96, 128, 256].contains(&width);
        return fits.then_some(AttentionCall { kernel, tokens, positions });
    }
    // With a last block of queries that is not full, the causal kernel reads past the last key.
    let tokens = tokens / QUERY_BLOCK * QUERY_BLOCK;
    let positions = how.range(tokens.checked_sub(1)?);
    let whole_key_blocks = positions.end.is_multiple_of(key_block(width));
    let kernel = CandleKernel::Attention(AttentionKernel::Prefill { width, whole_key_blocks, causal });
    let fits = positions.start == 0 && [32, 64, 72, 80, 96, 128, 256].contains(&width);
    fits.then_some(AttentionCall { kernel, tokens, positions })
}

pub fn launch<'a, B>(
    call: &AttentionCall<CandleKernel>,
    heads: usize,
    cache: CacheLayout,
    scale: f32,
    work: usize,
    buffers: [Binding<'a, B>; 4],
) -> Launch<'a, B, CandleKernel> {
    const NO_SOFT_CAP: f32 = 1.0;
    let (tokens, keys, width) = (call.tokens, call.positions.len(), cache.key_width);
    let (sharing, head_stride) = (heads / cache.heads, cache.capacity * width);
    let (values, groups, threads) = if let CandleKernel::Attention(AttentionKernel::Prefill { .. }) = call.kernel {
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
    } else {
        let values =
            vec![int(sharing), int(keys), long(head_stride), long(head_stride), float(scale), float(NO_SOFT_CAP)];
        (values, [1, heads, 1], [32 * LANES, 1, 1])
    };
    let bindings = buffers.into_iter().chain(values.into_iter().map(Binding::Words)).collect();
    Launch { kernel: Kernel::Library(call.kernel), bindings, groups, threads, shared_bytes: 0, work }
}

fn key_block(width: usize) -> usize {
    if width < 128 { 32 } else { 16 }
}

fn float(number: f32) -> Vec<u32> {
    vec![number.to_bits()]
}
