//! GGUF's blocks of 32 or 64 weights. Each type's comment lists a block's fields in order: `d` is an f16 scale and `m`
//! an f16 offset. In 16 bytes of nibbles, byte `j` holds weight `j` in its low half and weight `j + 16` in its high
//! half.

use super::{
    BlockType, Codes, E2M1, Format, IQ4_VALUES, IntegerDequantizer, ONES, Row, Scaling, double_word, eights,
    mxfp4_scaling, nvfp4_scaling, transposed,
};
use crate::simd::{Isa, Quads, at};

/// Gathers the f16 at `offset` from each of the span's eight blocks.
#[inline(always)]
fn gather_f16<I: Isa>(isa: I, span: &[u8], offset: usize) -> I::Floats {
    // Two words are built in general registers, which the products leave idle.
    let mut halves = [0u64; 2];
    for block in 0..8 {
        let half = u16::from_le_bytes(*at(span, block * (span.len() / 8) + offset));
        halves[block / 4] |= u64::from(half) << (block % 4 * 16);
    }
    let halves = halves.map(u64::to_le);
    isa.widen_f16(bytemuck::cast_ref(&halves))
}

/// The bytes of block number `group`, after its first `skip`.
#[inline(always)]
fn block(span: &[u8], group: usize, skip: usize) -> &[u8] {
    &span[group * (span.len() / 8) + skip..]
}

/// Reads 32 five-bit codes from four bytes of fifth bits, followed by 16 bytes of nibbles.
#[inline(always)]
fn five_bit_codes<I: Isa>(isa: I, bytes: &[u8]) -> I::Bytes {
    isa.or(isa.nibbles(at(bytes, 4)), isa.bits(isa.bit_stream::<1>(bytes), 0, 1, 4))
}

/// A block is `d` and 16 bytes of nibbles. A weight is `d · (q − 8)`.
pub struct Q4_0;

impl IntegerDequantizer for Q4_0 {
    const SPAN_BYTES: usize = 8 * BlockType::Q4_0.bytes();
    const CODES: Codes = Codes::Under16;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::centred(isa, gather_f16(isa, span, 0), 8.0)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.nibbles(at(block(span, group, 2), 0))
    }
    #[inline(always)]
    fn transposed_codes<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
        transposed::block_nibbles(isa, &span[2..], BlockType::Q4_0.bytes())
    }
}

/// A block is `d`, `m` and 16 bytes of nibbles. A weight is `d · q + m`.
pub struct Q4_1;

impl IntegerDequantizer for Q4_1 {
    const SPAN_BYTES: usize = 8 * BlockType::Q4_1.bytes();
    const CODES: Codes = Codes::Under16;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::by_group(gather_f16(isa, span, 0), gather_f16(isa, span, 2))
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.nibbles(at(block(span, group, 4), 0))
    }
    #[inline(always)]
    fn transposed_codes<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
        transposed::block_nibbles(isa, &span[4..], BlockType::Q4_1.bytes())
    }
}

/// A block is `d`, 4 bytes of fifth bits and 16 of nibbles. A weight is `d · (q − 16)`.
pub struct Q5_0;

impl IntegerDequantizer for Q5_0 {
    const SPAN_BYTES: usize = 8 * BlockType::Q5_0.bytes();
    const CODES: Codes = Codes::Under32;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::centred(isa, gather_f16(isa, span, 0), 16.0)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        five_bit_codes(isa, block(span, group, 2))
    }
}

/// A block is `d`, `m`, 4 bytes of fifth bits and 16 of nibbles. A weight is `d · q + m`.
pub struct Q5_1;

impl IntegerDequantizer for Q5_1 {
    const SPAN_BYTES: usize = 8 * BlockType::Q5_1.bytes();
    const CODES: Codes = Codes::Under32;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], row: &Row, index: usize) -> Scaling<I> {
        Q4_1::scaling(isa, span, row, index)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        five_bit_codes(isa, block(span, group, 4))
    }
}

/// A block is `d` and 32 signed bytes. A weight is `d · q`.
pub struct Q8_0;

impl IntegerDequantizer for Q8_0 {
    const SPAN_BYTES: usize = 8 * BlockType::Q8_0.bytes();
    const CODES: Codes = Codes::Signed;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::by_group(gather_f16(isa, span, 0), isa.zero())
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.load_bytes(at(block(span, group, 2), 0))
    }
    #[inline(always)]
    fn paired_codes<I: Quads>(isa: I, span: &[u8], group: usize) -> [I::Bytes; 2] {
        transposed::paired(isa, block(span, group, 2), 0, 4 * BlockType::Q8_0.bytes())
    }
}

/// A block is `d` and 16 bytes of nibbles. A weight is `d · IQ4_VALUES[q]`.
pub struct Iq4Nl;

impl IntegerDequantizer for Iq4Nl {
    const SPAN_BYTES: usize = 8 * BlockType::Iq4Nl.bytes();
    const CODES: Codes = Codes::Signed;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], row: &Row, index: usize) -> Scaling<I> {
        Q8_0::scaling(isa, span, row, index)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.look_up(bytemuck::cast_ref(&IQ4_VALUES), Q4_0::codes(isa, span, group))
    }
    #[inline(always)]
    fn transposed_codes<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
        transposed::looked_up(isa, bytemuck::cast_ref(&IQ4_VALUES), Q4_0::transposed_codes(isa, span))
    }
}

/// A block is an e8m0 scale and 16 bytes of e2m1 nibbles.
pub struct Mxfp4;

impl IntegerDequantizer for Mxfp4 {
    const SPAN_BYTES: usize = 8 * BlockType::Mxfp4.bytes();
    const CODES: Codes = Codes::Under32;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let mut exponents = [0; 8];
        for (group, exponent) in exponents.iter_mut().enumerate() {
            *exponent = block(span, group, 0)[0];
        }
        mxfp4_scaling(isa, &exponents)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.look_up(&E2M1, isa.nibbles(at(block(span, group, 1), 0)))
    }
    #[inline(always)]
    fn transposed_codes<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
        transposed::looked_up(isa, &E2M1, transposed::block_nibbles(isa, &span[1..], BlockType::Mxfp4.bytes()))
    }
}

/// A block is four e4m3 scales, and then eight bytes of e2m1 nibbles for each scale.
pub struct Nvfp4;

impl IntegerDequantizer for Nvfp4 {
    const SPAN_BYTES: usize = 4 * BlockType::Nvfp4.bytes();
    const CODES: Codes = Codes::Under32;
    const HALF_GROUPS: bool = true;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], row: &Row, _: usize) -> Scaling<I> {
        let mut stored = [[0u8; 4]; 4];
        for (index, scales) in stored.iter_mut().enumerate() {
            *scales = *at(span, index * BlockType::Nvfp4.bytes());
        }
        let global_scale = if let Format::ScaledNvfp4Blocks(scale) = row.format { scale } else { 1.0 };
        nvfp4_scaling(isa, bytemuck::cast_ref(&stored), global_scale)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        let start = group / 2 * BlockType::Nvfp4.bytes() + 4 + group % 2 * 16;
        isa.look_up(&E2M1, eights(isa, |run| double_word(span, start + run / 2 * 8) >> (run % 2 * 4) & (15 * ONES)))
    }
}
