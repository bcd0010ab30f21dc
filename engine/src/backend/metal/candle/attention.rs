//! candle's attention, which has neither sinks nor windows of its own.

use super::{CandleKernel, int, long};
use crate::backend::shaders::arguments::{CacheLayout, LANES};
use crate::backend::shaders::{AttentionCall, Binding, Kernel, LEAST_VIEW, LONG_DECODE, Launch, QUERY_BLOCK};
use crate::backend::{Attend, CacheShape, Values};

/// The number of parts into which the first of two passes splits a head's positions.
const PARTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// One query, with one threadgroup for each head.
    Decode { width: usize },
    /// One query, with one threadgroup for each part of each head.
    FirstPass { width: usize },
    /// Merges the parts into results in f32.
    SecondPass { width: usize },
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
            Self::FirstPass { width } => format!("sdpa_vector_2pass_1_float16_t_{width}"),
            Self::SecondPass { width } => format!("sdpa_vector_2pass_2_float_{width}"),
            Self::Prefill { width, .. } => {
                format!("steel_attention_float16_bq32_bk{}_bd{width}_wm4_wn1_maskfloat16", key_block(width))
            }
        }
    }

    /// The kernel's Metal function constants, by index.
    pub fn switches(self) -> Vec<(usize, bool)> {
        match self {
            // The constant says that there is no mask.
            Self::Decode { .. } | Self::FirstPass { .. } => vec![(20, false)],
            Self::SecondPass { .. } => Vec::new(),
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
        let positions = how.range(0);
        let (kernel, parts) = match positions.len() {
            ..LONG_DECODE => (AttentionKernel::Decode { width }, None),
            _ => (AttentionKernel::FirstPass { width }, Some(PARTS)),
        };
        let call = AttentionCall { kernel: CandleKernel::Attention(kernel), tokens, positions, parts };
        // candle has kernels for 512 too, but they need more registers than an M1 has for 1,024 threads.
        return [32, 64, 96, 128, 256].contains(&width).then_some(call);
    }
    // With a last block of queries that is not full, the causal kernel reads past the last key.
    let tokens = tokens / QUERY_BLOCK * QUERY_BLOCK;
    let positions = how.range(tokens.checked_sub(1)?);
    let whole_key_blocks = positions.end.is_multiple_of(key_block(width));
    let kernel = CandleKernel::Attention(AttentionKernel::Prefill { width, whole_key_blocks, causal });
    let fits = positions.start == 0 && [32, 64, 72, 80, 96, 128, 256].contains(&width);
    fits.then_some(AttentionCall { kernel, tokens, positions, parts: None })
}

pub fn launch<'a, B>(
    call: &AttentionCall<CandleKernel>,
    heads: usize,
    cache: CacheLayout,
    scale: f32,
    work: usize,
    mut bindings: Vec<Binding<'a, B>>,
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
        match call.parts {
            Some(parts) => (values, [1, heads, parts], [8 * LANES, 1, 1]),
            None => (values, [1, heads, 1], [32 * LANES, 1, 1]),
        }
    };
    bindings.extend(values.into_iter().map(Binding::Words));
    Launch { kernel: Kernel::Library(call.kernel), bindings, groups, threads, shared_bytes: 0, work }
}

pub fn merge<B>(width: usize, heads: usize, bindings: Vec<Binding<'_, B>>) -> Launch<'_, B, CandleKernel> {
    let kernel = Kernel::Library(CandleKernel::Attention(AttentionKernel::SecondPass { width }));
    Launch { kernel, bindings, groups: [1, heads, 1], threads: [PARTS * LANES, 1, 1], shared_bytes: 0, work: 0 }
}

fn key_block(width: usize) -> usize {
    if width < 128 { 32 } else { 16 }
}

fn float(number: f32) -> Vec<u32> {
    vec![number.to_bits()]
}
