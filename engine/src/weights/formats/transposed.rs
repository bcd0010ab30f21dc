//! Decodes the common layouts of codes straight to the order of [`IntegerDequantizer::transposed_codes`]. Bytes are moved
//! while they are still packed, and never between the halves of a vector: the first half takes groups 0 to 3, and the
//! second the rest.

use super::IntegerDequantizer;
use crate::simd::{Isa, Quads, at, eight_times};

/// Transposes four rows of four quads, in each half of the vectors.
#[inline(always)]
fn fours<I: Quads>(isa: I, [a, b, c, d]: [I::Bytes; 4]) -> [I::Bytes; 4] {
    let (even, odd) = (isa.zip::<4>(a, c), isa.zip::<4>(b, d));
    let (first, second) = (isa.zip::<4>(even[0], odd[0]), isa.zip::<4>(even[1], odd[1]));
    [first[0], first[1], second[0], second[1]]
}

/// Transposes the codes of any format, once they are decoded.
#[inline(always)]
pub fn from_pairs<I: Quads, D: IntegerDequantizer>(isa: I, span: &[u8]) -> [I::Bytes; 8] {
    let (a, b) = (D::paired_codes(isa, span, 0), D::paired_codes(isa, span, 1));
    let (c, d) = (D::paired_codes(isa, span, 2), D::paired_codes(isa, span, 3));
    let halves = [fours(isa, [a[0], b[0], c[0], d[0]]), fours(isa, [a[1], b[1], c[1], d[1]])];
    *at(halves.as_flattened(), 0)
}

/// Loads the 16 bytes from `start` on beside the 16 that are `distance` further.
#[inline(always)]
fn beside<I: Quads>(isa: I, bytes: &[u8], start: usize, distance: usize) -> I::Bytes {
    isa.load_halves(at(bytes, start), at(bytes, start + distance))
}

/// Loads the 32 bytes from `start` on beside the 32 that are `distance` further: their first halves, then their second.
#[inline(always)]
pub fn paired<I: Quads>(isa: I, bytes: &[u8], start: usize, distance: usize) -> [I::Bytes; 2] {
    [beside(isa, bytes, start, distance), beside(isa, bytes, start + 16, distance)]
}

#[inline(always)]
fn both_nibbles<I: Quads, const BYTES: usize>(isa: I, packed: I::Bytes) -> [I::Bytes; 2] {
    isa.zip::<BYTES>(isa.bits(packed, 0, 4, 0), isa.bits(packed, 4, 4, 0))
}

/// Groups that are `stride` bytes apart, each with its first 16 codes in low nibbles and its last 16 in high ones.
#[inline(always)]
pub fn block_nibbles<I: Quads>(isa: I, bytes: &[u8], stride: usize) -> [I::Bytes; 8] {
    let mut pairs = [isa.load_bytes(&[0; 32]); 4];
    for (group, pair) in pairs.iter_mut().enumerate() {
        *pair = beside(isa, bytes, group * stride, 4 * stride);
    }
    let packed = fours(isa, pairs);
    let mut codes = [packed[0]; 8];
    eight_times!(|quad| {
        codes[quad] = isa.bits(packed[quad % 4], quad / 4 * 4, 4, 0);
    });
    codes
}

/// Runs of 32 bytes, each with one group in its low nibbles and the next in its high ones.
#[inline(always)]
pub fn k_nibbles<I: Quads>(isa: I, bytes: &[u8]) -> [I::Bytes; 8] {
    let (first, second) = (paired(isa, bytes, 0, 64), paired(isa, bytes, 32, 64));
    let ([a, b], [c, d]) = (isa.zip::<4>(first[0], second[0]), isa.zip::<4>(first[1], second[1]));
    let codes = [
        both_nibbles::<I, 4>(isa, a),
        both_nibbles::<I, 4>(isa, b),
        both_nibbles::<I, 4>(isa, c),
        both_nibbles::<I, 4>(isa, d),
    ];
    *at(codes.as_flattened(), 0)
}

/// The bytes of [`k_nibbles`], in the order of [`IntegerDequantizer::nibble_octets`].
#[inline(always)]
pub fn k_nibble_octets<I: Quads>(isa: I, bytes: &[u8]) -> [I::Bytes; 4] {
    let (first, second) = (paired(isa, bytes, 0, 64), paired(isa, bytes, 32, 64));
    let ([a, b], [c, d]) = (isa.zip::<8>(first[0], second[0]), isa.zip::<8>(first[1], second[1]));
    [a, b, c, d]
}

/// One stream of nibbles, low one first.
#[inline(always)]
pub fn stream_nibbles<I: Quads>(isa: I, bytes: &[u8]) -> [I::Bytes; 8] {
    let (first, second) = (paired(isa, bytes, 0, 64), paired(isa, bytes, 32, 64));
    let (first, second) = (isa.zip::<2>(first[0], first[1]), isa.zip::<2>(second[0], second[1]));
    let ([a, b], [c, d]) = (isa.zip::<4>(first[0], second[0]), isa.zip::<4>(first[1], second[1]));
    let codes = [
        both_nibbles::<I, 1>(isa, a),
        both_nibbles::<I, 1>(isa, b),
        both_nibbles::<I, 1>(isa, c),
        both_nibbles::<I, 1>(isa, d),
    ];
    *at(codes.as_flattened(), 0)
}

/// Replaces each of a span's codes by its entry in `table`.
#[inline(always)]
pub fn looked_up<I: Isa>(isa: I, table: &[u8; 16], mut codes: [I::Bytes; 8]) -> [I::Bytes; 8] {
    for codes in &mut codes {
        *codes = isa.look_up(table, *codes);
    }
    codes
}
