//! GGUF's i-quants: blocks of 256 weights at under four bits each. Every eight or four weights are one entry of a
//! codebook, and `d` is a block's f16 scale.
//!
//! The codebooks are ggml's, under the MIT licence that lies beside them.

use super::k_quants::scaled;
use super::{BlockType, Codes, IntegerDequantizer, ONES, Row, Scaling, double_word, eights, word};
use crate::simd::{Isa, at};

/// IQ1's codebook. Its values are −1, 0 and 1, stored as 0, 8 and 16.
static IQ1: &[u8; 2048 * 8] = include_bytes!("codebooks/iq1_s.bin");
// The other codebooks hold magnitudes, none of which is zero.
static IQ2_XXS: &[u8; 256 * 8] = include_bytes!("codebooks/iq2_xxs.bin");
static IQ2_XS: &[u8; 512 * 8] = include_bytes!("codebooks/iq2_xs.bin");
static IQ2_S: &[u8; 1024 * 8] = include_bytes!("codebooks/iq2_s.bin");
static IQ3_XXS: &[u8; 256 * 4] = include_bytes!("codebooks/iq3_xxs.bin");
static IQ3_S: &[u8; 512 * 4] = include_bytes!("codebooks/iq3_s.bin");

/// A table that spreads the eight bits of its index to the low bits of eight bytes.
static BITS_AS_BYTES: [u64; 256] = {
    let (mut table, mut index) = ([0; 256], 1);
    while index < 256 {
        table[index] = table[index / 2] << 8 | (index % 2) as u64;
        index += 1;
    }
    table
};

#[inline(always)]
fn half_word(bytes: &[u8], start: usize) -> u64 {
    u16::from_le_bytes(*at(bytes, start)).into()
}

/// Negates the bytes whose bit in `signs` is set. No magnitude is zero, so nothing carries between bytes.
#[inline(always)]
fn signed(magnitudes: u64, signs: u8) -> u64 {
    let negative = BITS_AS_BYTES[usize::from(signs)];
    (magnitudes ^ (negative * 0xFF)) + negative
}

/// Completes seven sign bits with a parity bit, so that an even number is set.
#[inline(always)]
fn even_signs(bits: u64) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

/// Computes `d · step · (scale + ½)` for eight scales. `scale` returns the one with a given index.
#[inline(always)]
fn steps<I: Isa>(isa: I, d: &[u8; 2], step: f32, scale: impl Fn(usize) -> u64) -> I::Floats {
    let mut scales = 0;
    for index in 0..8 {
        scales |= scale(index) << (8 * index);
    }
    scaled(isa, scales, -0.5, isa.mul(isa.splat_f16(d), isa.splat(step)))
}

/// [`steps`] for the eight 4-bit scales from byte `start` on, with the `d` that starts the block.
#[inline(always)]
fn nibble_steps<I: Isa>(isa: I, span: &[u8], start: usize, step: f32) -> I::Floats {
    steps(isa, at(span, 0), step, |index| word(span, start) >> (4 * index) & 15)
}

/// The scaling of IQ2_XS and IQ2_S, whose blocks end in a 4-bit scale for each half group.
#[inline(always)]
fn iq2_scaling<I: Isa>(isa: I, span: &[u8]) -> Scaling<I> {
    let scales = [nibble_steps(isa, span, span.len() - 8, 0.25), nibble_steps(isa, span, span.len() - 4, 0.25)];
    Scaling { scales: isa.unzip(scales), offsets: [isa.zero(); 2] }
}

/// The code of a weight of zero in IQ1, whose codes count eighths.
const IQ1_ZERO: f32 = 9.0;

/// An entry of IQ1's codebook, shifted down by an eighth if `down` is 1, and up by an eighth if it is 0.
#[inline(always)]
fn shifted(index: u64, down: u64) -> u64 {
    double_word(IQ1, 8 * index as usize) + (1 - down) * 2 * ONES
}

/// A block is `d`, 32 low bytes of indices, and a u16 for each group. That u16 has the three high bits of four indices,
/// a 3-bit scale, and the shift's sign.
pub struct Iq1S;

impl IntegerDequantizer for Iq1S {
    const SPAN_BYTES: usize = BlockType::Iq1S.bytes();
    const CODES: Codes = Codes::Under32;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let scales = steps(isa, at(span, 0), 0.25, |group| half_word(span, 34 + 2 * group) >> 12 & 7);
        Scaling::centred(isa, scales, IQ1_ZERO)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        let high = half_word(span, 34 + 2 * group);
        eights(isa, |run| shifted(u64::from(span[2 + 4 * group + run]) | (high >> (3 * run) & 7) << 8, high >> 15))
    }
}

/// A block is 32 low bytes of indices, a nibble for each index with its high bits and its shift's sign, and four u16.
/// Each u16 has four 3-bit scales and one nibble of `d`.
pub struct Iq1M;

impl IntegerDequantizer for Iq1M {
    const SPAN_BYTES: usize = BlockType::Iq1M.bytes();
    const CODES: Codes = Codes::Under32;
    const HALF_GROUPS: bool = true;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let packed = double_word(span, 48);
        let d = [span[49] >> 4 | span[51] & 0xF0, span[53] >> 4 | span[55] & 0xF0];
        let scale = |half: usize| packed >> (half / 4 * 16 + half % 4 * 3) & 7;
        Scaling::centred_halves(
            isa,
            [steps(isa, &d, 0.25, scale), steps(isa, &d, 0.25, |half| scale(half + 8))],
            IQ1_ZERO,
        )
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        eights(isa, |run| {
            let high = half_word(span, 32 + 2 * group) >> (4 * run);
            shifted(u64::from(span[4 * group + run]) | (high & 7) << 8, high >> 3 & 1)
        })
    }
}

/// A block is `d`, and for each group four indices and a u32. That u32 has seven sign bits for each index, and a scale.
pub struct Iq2Xxs;

impl IntegerDequantizer for Iq2Xxs {
    const SPAN_BYTES: usize = BlockType::Iq2Xxs.bytes();
    const CODES: Codes = Codes::Signed;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::by_group(steps(isa, at(span, 0), 0.25, |group| word(span, 6 + 8 * group) >> 28), isa.zero())
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        eights(isa, |run| {
            let index = usize::from(span[2 + 8 * group + run]);
            signed(double_word(IQ2_XXS, 8 * index), even_signs(word(span, 6 + 8 * group) >> (7 * run)))
        })
    }
}

/// A block is `d`, 32 u16 that each hold a 9-bit index and seven sign bits, and 16 scales.
pub struct Iq2Xs;

impl IntegerDequantizer for Iq2Xs {
    const SPAN_BYTES: usize = BlockType::Iq2Xs.bytes();
    const CODES: Codes = Codes::Signed;
    const HALF_GROUPS: bool = true;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        iq2_scaling(isa, span)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        eights(isa, |run| {
            let packed = half_word(span, 2 + 8 * group + 2 * run);
            signed(double_word(IQ2_XS, 8 * (packed as usize & 511)), even_signs(packed >> 9))
        })
    }
}

/// A block is `d`, 32 low bytes of indices, 32 bytes of signs, 8 bytes with two high bits of each index, and 16 scales.
pub struct Iq2S;

impl IntegerDequantizer for Iq2S {
    const SPAN_BYTES: usize = BlockType::Iq2S.bytes();
    const CODES: Codes = Codes::Signed;
    const HALF_GROUPS: bool = true;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        iq2_scaling(isa, span)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        eights(isa, |run| {
            let index = usize::from(span[2 + 4 * group + run]) | usize::from(span[66 + group] >> (2 * run) & 3) << 8;
            signed(double_word(IQ2_S, 8 * index), span[34 + 4 * group + run])
        })
    }
}

/// A block is `d`, 64 indices of four weights each, and a u32 for each group as in IQ2_XXS.
pub struct Iq3Xxs;

impl IntegerDequantizer for Iq3Xxs {
    const SPAN_BYTES: usize = BlockType::Iq3Xxs.bytes();
    const CODES: Codes = Codes::Signed;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::by_group(steps(isa, at(span, 0), 0.5, |group| word(span, 66 + 4 * group) >> 28), isa.zero())
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        let four = |which: usize| word(IQ3_XXS, 4 * usize::from(span[2 + 8 * group + which]));
        eights(isa, |run| {
            signed(four(2 * run) | four(2 * run + 1) << 32, even_signs(word(span, 66 + 4 * group) >> (7 * run)))
        })
    }
}

/// A block is `d`, 64 low bytes of indices of four weights each, 8 bytes of their high bits, 32 bytes of signs, and 8
/// scales.
pub struct Iq3S;

impl IntegerDequantizer for Iq3S {
    const SPAN_BYTES: usize = BlockType::Iq3S.bytes();
    const CODES: Codes = Codes::Signed;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        Scaling::by_group(nibble_steps(isa, span, 106, 2.0), isa.zero())
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        let four = |which: usize| {
            let index = usize::from(span[2 + 8 * group + which]) | usize::from(span[66 + group] >> which & 1) << 8;
            word(IQ3_S, 4 * index)
        };
        eights(isa, |run| signed(four(2 * run) | four(2 * run + 1) << 32, span[74 + 4 * group + run]))
    }
}
