//! The product of a few tokens with integer weights. Each row is read once, in its stored format, and each span of it
//! is decoded once, in registers, for all the tokens.

use std::borrow::Cow;

use super::chains::INTEGER_SECTION;
use super::input::{ByteSpan, Input};
use super::panel::steps;
use super::product::Piece;
use super::rows::{Band, PREFETCH_BYTES, prefetch};
use crate::simd::{GroupDots, InstructionSet, Isa, vectorized};
use crate::weights::formats::{Codes, FloatDequantizer, IntegerDequantizer, Row, SPAN, Scaling, WithDequantizer};

/// With more tokens than this, it is faster to unpack a panel.
pub const MOST_TOKENS: usize = 16;
/// The number of spans in a section.
const SPANS: usize = INTEGER_SECTION / SPAN;

pub fn multiply(set: InstructionSet, input: &Input, piece: &mut Piece) {
    let format = piece.linear.matrix.format();
    Multiply { set, input, piece }.run(format)
}

struct Multiply<'a, 'b> {
    set: InstructionSet,
    input: &'a Input<'a>,
    piece: &'a mut Piece<'b>,
}

impl WithDequantizer for Multiply<'_, '_> {
    type Output = ();

    fn integers<D: IntegerDequantizer>(self) {
        let Self { set, input, piece } = self;
        match *piece.tokens {
            [token] => vectorized!(groups set, |dots| one_token::<_, D>(dots, input.spans(token), piece)),
            _ => vectorized!(groups set, |dots| several_tokens::<_, D>(dots, input, piece)),
        }
    }

    fn floats<D: FloatDequantizer>(self) {
        unreachable!("float formats take the float kernels")
    }
}

type Floats<G> = <<G as GroupDots>::Isa as Isa>::Floats;

#[inline(always)]
fn one_token<G: GroupDots, D: IntegerDequantizer>(dots: G, values: &[ByteSpan], piece: &mut Piece) {
    let (isa, mut reader, outputs) = (dots.isa(), piece.linear.matrix.reader(), piece.outputs.clone());
    let mut values = Cow::from(values);
    if D::OCTETS {
        for span in values.to_mut() {
            span.arrange_in_octets(isa);
        }
    }
    for (out, output) in piece.out(0).iter_mut().zip(outputs) {
        let row = reader.row(output);
        let (mut total, mut bytes, mut index) = (0.0, row.codes, 0);
        for section in values.chunks(SPANS) {
            let mut chains = isa.zero();
            for values in section {
                let (span, rest) = bytes.split_at(D::SPAN_BYTES);
                prefetch(isa, span, PREFETCH_BYTES);
                chains = if D::OCTETS {
                    let (nibbles, scaling) = (D::nibble_octets(isa, span), D::scaling(isa, span, &row, index));
                    let products = dots.octet_dots(nibbles, &values.codes);
                    let chains = isa.mul_add(scaling.offsets[0], isa.load(&values.sums[0]), chains);
                    isa.mul_add(isa.mul(products, isa.load(&values.scales)), scaling.scales[0], chains)
                } else {
                    Span::decode::<D>(dots, span, &row, index).add::<D>(values, chains)
                };
                (bytes, index) = (rest, index + 1);
            }
            total += isa.sum(chains);
        }
        *out = total;
    }
}

#[inline(always)]
fn several_tokens<G: GroupDots, D: IntegerDequantizer>(dots: G, input: &Input, piece: &mut Piece) {
    let (isa, matrix, count) = (dots.isa(), &piece.linear.matrix, piece.tokens.len());
    let (mut reader, spans) = (matrix.reader(), input.width().div_ceil(SPAN));
    let by_span = input.by_span(piece.tokens);
    let band = Band::new(by_span.len() * size_of::<ByteSpan>(), matrix.row_bytes());
    let chains = &mut [isa.zero(); MOST_TOKENS][..count];
    for outputs in steps(piece.outputs.clone(), band.rows) {
        for section in steps(0..spans, SPANS) {
            let values = &by_span[section.start * count..section.end * count];
            for output in outputs.clone() {
                let (row, mut values) = (reader.row(output), values);
                let bytes = &row.codes[section.start * D::SPAN_BYTES..section.end * D::SPAN_BYTES];
                for (span, index) in bytes.chunks_exact(D::SPAN_BYTES).zip(section.start..) {
                    prefetch(isa, span, band.ahead);
                    let (span, (now, later)) = (Span::decode::<D>(dots, span, &row, index), values.split_at(count));
                    for (chains, values) in chains.iter_mut().zip(now) {
                        *chains = span.add::<D>(values, *chains);
                    }
                    values = later;
                }
                for (place, chains) in chains.iter_mut().enumerate() {
                    piece.add(place, output, section.start, isa.sum(std::mem::replace(chains, isa.zero())));
                }
            }
        }
    }
}

/// One decoded span of a row, with a group in each lane.
struct Span<G: GroupDots> {
    dots: G,
    codes: [<G::Isa as Isa>::Bytes; 8],
    scaling: Scaling<G::Isa>,
}

impl<G: GroupDots> Span<G> {
    #[inline(always)]
    fn is_shifted<D: IntegerDequantizer>() -> bool {
        G::UNSIGNED_CODES && D::CODES == Codes::Signed
    }

    #[inline(always)]
    fn decode<D: IntegerDequantizer>(dots: G, span: &[u8], row: &Row, index: usize) -> Self {
        let isa = dots.isa();
        let mut scaling = D::scaling(isa, span, row, index);
        let mut codes = D::transposed_codes(isa, span);
        if Self::is_shifted::<D>() {
            for codes in &mut codes {
                *codes = isa.flip_top_bits(*codes);
            }
            for (offset, scale) in scaling.offsets.iter_mut().zip(scaling.scales) {
                *offset = isa.sub(*offset, isa.mul(scale, isa.splat(128.0)));
            }
        }
        Self { dots, codes, scaling }
    }

    /// Adds the span's products with one token's `values` to that token's `chains`.
    #[inline(always)]
    fn add<D: IntegerDequantizer>(&self, values: &ByteSpan, mut chains: Floats<G>) -> Floats<G> {
        let (isa, parts) = (self.dots.isa(), if D::HALF_GROUPS { 2 } else { 1 });
        for part in 0..parts {
            let quads = part * 8 / parts..(part + 1) * 8 / parts;
            let products =
                self.dots.group_dots(&self.codes[quads.clone()], &values.codes[quads], D::CODES.dots_in_a_row());
            if D::OFFSETS || Self::is_shifted::<D>() {
                chains = isa.mul_add(self.scaling.offsets[part], isa.load(&values.sums[parts - 1 + part]), chains);
            }
            chains = isa.mul_add(isa.mul(products, isa.load(&values.scales)), self.scaling.scales[part], chains);
        }
        chains
    }
}
