//! GGUF's k-quants: blocks of 256 weights, whose small integer scales are multiplied by an f16 `d`, and whose minimums
//! by an f16 `dmin`.

use super::{BlockType, Codes, IQ4_VALUES, IntegerDequantizer, ONES, Row, Scaling, double_word, transposed, word};
use crate::simd::{Isa, Quads, at};

/// `factor · (byte − zero)` for each of eight bytes.
#[inline(always)]
pub(super) fn scaled<I: Isa>(isa: I, bytes: u64, zero: f32, factor: I::Floats) -> I::Floats {
    isa.mul(isa.sub(isa.widen_u8(&bytes.to_le_bytes()), isa.splat(zero)), factor)
}

/// The f16 at `start`, with its sign changed.
#[inline(always)]
fn negated<I: Isa>(isa: I, bytes: &[u8], start: usize) -> I::Floats {
    isa.sub(isa.splat(-0.0), isa.splat_f16(at(bytes, start)))
}

/// Reads a group's two-bit fields and moves them to bit `to`. Each 32 of the 64 `bytes` hold four groups.
#[inline(always)]
fn two_bits<I: Isa>(isa: I, bytes: &[u8], group: usize, to: usize) -> I::Bytes {
    isa.bits(isa.load_bytes(at(bytes, group / 4 * 32)), group % 4 * 2, 2, to)
}

/// Reads a group's one-bit fields and moves them to bit `to`. Each of the 32 `bytes` holds one bit of every group.
#[inline(always)]
fn one_bit<I: Isa>(isa: I, bytes: &[u8], group: usize, to: usize) -> I::Bytes {
    isa.bits(isa.load_bytes(at(bytes, 0)), group, 1, to)
}

/// Reads a group's nibbles. Each 32 of the 128 `bytes` hold one group in their low halves and the next in their high
/// halves.
#[inline(always)]
fn four_bits<I: Isa>(isa: I, bytes: &[u8], group: usize) -> I::Bytes {
    isa.bits(isa.load_bytes(at(bytes, group / 2 * 32)), group % 2 * 4, 4, 0)
}

/// [`two_bits`] for a pair of groups.
#[inline(always)]
fn paired_two_bits<I: Quads>(isa: I, bytes: &[u8], group: usize, to: usize) -> [I::Bytes; 2] {
    let [first, second] = transposed::paired(isa, bytes, 0, 32);
    [isa.bits(first, 2 * group, 2, to), isa.bits(second, 2 * group, 2, to)]
}

/// [`one_bit`] for a pair of groups.
#[inline(always)]
fn paired_one_bit<I: Quads>(isa: I, bytes: &[u8], group: usize, to: usize) -> [I::Bytes; 2] {
    [isa.bits(isa.nibbles(at(bytes, 0)), group, 1, to), isa.bits(isa.nibbles(at(bytes, 16)), group, 1, to)]
}

/// The low or the high nibbles of the 32 bytes from `start` on, paired with those that are 64 bytes further.
#[inline(always)]
fn paired_four_bits<I: Quads>(isa: I, bytes: &[u8], start: usize, high: bool) -> [I::Bytes; 2] {
    let ([first, second], from) = (transposed::paired(isa, bytes, start, 64), 4 * usize::from(high));
    [isa.bits(first, from, 4, 0), isa.bits(second, from, 4, 0)]
}

#[inline(always)]
fn joined<I: Isa>(isa: I, low: [I::Bytes; 2], high: [I::Bytes; 2]) -> [I::Bytes; 2] {
    [isa.or(low[0], high[0]), isa.or(low[1], high[1])]
}

/// A block is 16 bytes that each hold a scale (low) and a minimum (high), 64 bytes of codes, `d` and `dmin`.
pub struct Q2K;

impl IntegerDequantizer for Q2K {
    const SPAN_BYTES: usize = BlockType::Q2K.bytes();
    const CODES: Codes = Codes::Under16;
    const HALF_GROUPS: bool = true;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let (d, minus_dmin) = (isa.splat_f16(at(span, 80)), negated(isa, span, 82));
        let (mut scales, mut offsets) = ([d; 2], [minus_dmin; 2]);
        for half in 0..2 {
            let packed = double_word(span, 8 * half);
            scales[half] = scaled(isa, packed & (15 * ONES), 0.0, d);
            offsets[half] = scaled(isa, packed >> 4 & (15 * ONES), 0.0, minus_dmin);
        }
        Scaling { scales: isa.unzip(scales), offsets: isa.unzip(offsets) }
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        two_bits(isa, &span[16..], group, 0)
    }
    #[inline(always)]
    fn paired_codes<I: Quads>(isa: I, span: &[u8], group: usize) -> [I::Bytes; 2] {
        paired_two_bits(isa, &span[16..], group, 0)
    }
}

/// A block is 32 bytes of third bits, 64 of low bits, 12 with sixteen 6-bit scales, and `d`. A weight is
/// `d · (scale − 32) · (q − 4)`.
pub struct Q3K;

impl IntegerDequantizer for Q3K {
    const SPAN_BYTES: usize = BlockType::Q3K.bytes();
    const CODES: Codes = Codes::Under16;
    const HALF_GROUPS: bool = true;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let (low, high, d) = (double_word(span, 96), word(span, 104), isa.splat_f16(at(span, 108)));
        let high = high | (high >> 2) << 32;
        let first = low & (15 * ONES) | (high & (3 * ONES)) << 4;
        let second = low >> 4 & (15 * ONES) | high & (0x30 * ONES);
        Scaling::centred_halves(isa, [scaled(isa, first, 32.0, d), scaled(isa, second, 32.0, d)], 4.0)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.or(two_bits(isa, &span[32..], group, 0), one_bit(isa, span, group, 2))
    }
    #[inline(always)]
    fn paired_codes<I: Quads>(isa: I, span: &[u8], group: usize) -> [I::Bytes; 2] {
        joined(isa, paired_two_bits(isa, &span[32..], group, 0), paired_one_bit(isa, span, group, 2))
    }
}

/// A block is `d`, `dmin`, 12 bytes with eight 6-bit scales and minimums, and 128 bytes of codes. A weight is
/// `d · scale · q − dmin · minimum`.
pub struct Q4K;

impl IntegerDequantizer for Q4K {
    const SPAN_BYTES: usize = BlockType::Q4K.bytes();
    const CODES: Codes = Codes::Under16;
    const OCTETS: bool = true;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        // The first four 6-bit values each have a byte. The other four have a nibble in the last word, and their top
        // two bits in the spare bits of those bytes.
        let unpack =
            |whole: u64, nibbles: u64| whole & (63 * ONES) | (nibbles & (15 * ONES) | whole >> 2 & (0x30 * ONES)) << 32;
        let (scales, minimums) = (unpack(word(span, 4), word(span, 12)), unpack(word(span, 8), word(span, 12) >> 4));
        let (d, minus_dmin) = (isa.splat_f16(at(span, 0)), negated(isa, span, 2));
        Scaling::by_group(scaled(isa, scales, 0.0, d), scaled(isa, minimums, 0.0, minus_dmin))
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        four_bits(isa, &span[16..], group)
    }
    #[inline(always)]
    fn transposed_codes<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
        transposed::k_nibbles(isa, &span[16..])
    }
    #[inline(always)]
    fn nibble_octets<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 4] {
        transposed::k_nibble_octets(isa, &span[16..])
    }
}

/// A block is laid out as Q4_K's, with 32 bytes of fifth bits before the codes.
pub struct Q5K;

impl IntegerDequantizer for Q5K {
    const SPAN_BYTES: usize = BlockType::Q5K.bytes();
    const CODES: Codes = Codes::Under32;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], row: &Row, index: usize) -> Scaling<I> {
        Q4K::scaling(isa, span, row, index)
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.or(four_bits(isa, &span[48..], group), one_bit(isa, &span[16..], group, 4))
    }
    #[inline(always)]
    fn paired_codes<I: Quads>(isa: I, span: &[u8], group: usize) -> [I::Bytes; 2] {
        let low = paired_four_bits(isa, &span[48..], group / 2 * 32, group % 2 == 1);
        joined(isa, low, paired_one_bit(isa, &span[16..], group, 4))
    }
}

/// A block is 128 bytes of low nibbles, 64 of high bits, 16 signed scales and `d`. A weight is `d · scale · (q − 32)`.
pub struct Q6K;

impl IntegerDequantizer for Q6K {
    const SPAN_BYTES: usize = BlockType::Q6K.bytes();
    const CODES: Codes = Codes::Under64;
    const HALF_GROUPS: bool = true;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let d = isa.splat_f16(at(span, 208));
        Scaling::centred_halves(
            isa,
            [isa.mul(isa.widen_i8(at(span, 192)), d), isa.mul(isa.widen_i8(at(span, 200)), d)],
            32.0,
        )
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        // Each 64 bytes hold two groups in their low nibbles and the next two in their high nibbles.
        let low = isa.load_bytes(at(span, group / 4 * 64 + group % 2 * 32));
        isa.or(isa.bits(low, group % 4 / 2 * 4, 4, 0), two_bits(isa, &span[128..], group, 4))
    }
    #[inline(always)]
    fn paired_codes<I: Quads>(isa: I, span: &[u8], group: usize) -> [I::Bytes; 2] {
        joined(
            isa,
            paired_four_bits(isa, span, group % 2 * 32, group >= 2),
            paired_two_bits(isa, &span[128..], group, 4),
        )
    }
}

/// A block is `d`, the top two bits of eight scales, their low nibbles, and 128 bytes of nibbles. A weight is
/// `d · (scale − 32) · IQ4_VALUES[q]`.
pub struct Iq4Xs;

impl IntegerDequantizer for Iq4Xs {
    const SPAN_BYTES: usize = BlockType::Iq4Xs.bytes();
    const CODES: Codes = Codes::Signed;
    const OFFSETS: bool = false;

    #[inline(always)]
    fn scaling<I: Isa>(isa: I, span: &[u8], _: &Row, _: usize) -> Scaling<I> {
        let (high, low) = (word(span, 2), word(span, 4));
        let mut scales = 0;
        for group in 0..8 {
            scales |= (low >> (4 * group) & 15 | (high >> (2 * group) & 3) << 4) << (8 * group);
        }
        Scaling::by_group(scaled(isa, scales, 32.0, isa.splat_f16(at(span, 0))), isa.zero())
    }
    #[inline(always)]
    fn codes<I: Isa>(isa: I, span: &[u8], group: usize) -> I::Bytes {
        isa.look_up(bytemuck::cast_ref(&IQ4_VALUES), isa.nibbles(at(span, 8 + 16 * group)))
    }
    #[inline(always)]
    fn transposed_codes<I: Quads>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
        transposed::looked_up(isa, bytemuck::cast_ref(&IQ4_VALUES), transposed::block_nibbles(isa, &span[8..], 16))
    }
}
