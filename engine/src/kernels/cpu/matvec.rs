//! Generation's kernel: each row is read once, in its stored width, and decoded in registers.

use std::borrow::Cow;

use super::input::{ByteSpan, Input};
use super::product::Piece;
use crate::kernels::formats::{
    Codes, FloatDecoder, GROUP, IntegerDecoder, Row, SPAN, Scaling, WithDecoder, dequantize,
};
use crate::kernels::simd::{ByteDots, InstructionSet, Isa, at, eight_times, vectorized};

/// The processor's own prefetching stops at the edge of each page.
const PREFETCH_BYTES: usize = 1024;

pub fn multiply(set: InstructionSet, input: &Input, piece: &mut Piece) {
    let format = piece.linear.matrix.format();
    if set.is_tuned() { Matvec { set, input, piece }.run(format) } else { by_way_of_floats(set, input, piece) }
}

fn by_way_of_floats(set: InstructionSet, input: &Input, piece: &mut Piece) {
    let (mut reader, mut weights) = (piece.linear.matrix.reader(), [0.0; SPAN]);
    for (output, index) in piece.outputs.clone().enumerate() {
        let row = reader.row(index);
        for (place, &token) in piece.tokens.iter().enumerate() {
            // Separate sums, which the compiler can keep in vectors.
            let mut sums = [0.0; GROUP];
            for (index, values) in input.floats(token).chunks(SPAN).enumerate() {
                dequantize(set, &row, index, &mut weights);
                for (weights, values) in weights.chunks(GROUP).zip(values.chunks(GROUP)) {
                    sums.iter_mut().zip(weights).zip(values).for_each(|((sum, weight), value)| *sum += weight * value);
                }
            }
            piece.out(place)[output] = sums.iter().sum();
        }
    }
}

struct Matvec<'a, 'b> {
    set: InstructionSet,
    input: &'a Input<'a>,
    piece: &'a mut Piece<'b>,
}

impl WithDecoder for Matvec<'_, '_> {
    type Output = ();

    fn integers<D: IntegerDecoder>(self) {
        let Self { set, input, piece } = self;
        let (mut reader, groups) = (piece.linear.matrix.reader(), piece.linear.inputs().div_ceil(GROUP));
        vectorized!(tuned set, |isa| {
            for (output, index) in piece.outputs.clone().enumerate() {
                let row = reader.row(index);
                for (place, &token) in piece.tokens.iter().enumerate() {
                    piece.out(place)[output] = integer_dot::<_, D>(isa, &row, input.spans(token), groups);
                }
            }
        })
    }

    fn floats<D: FloatDecoder>(self) {
        let Self { set, input, piece } = self;
        let mut reader = piece.linear.matrix.reader();
        let values: Vec<_> = piece.tokens.iter().map(|&token| in_whole_groups(input.floats(token))).collect();
        vectorized!(tuned set, |isa| {
            for (output, index) in piece.outputs.clone().enumerate() {
                let row = reader.row(index);
                for (place, values) in values.iter().enumerate() {
                    piece.out(place)[output] = float_dot::<_, D>(isa, &row, values.as_chunks().0);
                }
            }
        })
    }
}

fn in_whole_groups(values: &[f32]) -> Cow<'_, [f32]> {
    let mut padded = Cow::from(values);
    if !values.len().is_multiple_of(GROUP) {
        padded.to_mut().resize(values.len().next_multiple_of(GROUP), 0.0);
    }
    padded
}

#[inline(always)]
fn prefetch_beyond<I: Isa>(isa: I, bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(64) {
        isa.prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + 64 * line));
    }
}

#[inline(always)]
fn total<I: Isa>(isa: I, sums: [I::Floats; 4]) -> f32 {
    isa.sum(isa.add(isa.add(sums[0], sums[1]), isa.add(sums[2], sums[3])))
}

#[inline(always)]
fn integer_dot<I: ByteDots, D: IntegerDecoder>(isa: I, row: &Row, input: &[ByteSpan], groups: usize) -> f32 {
    let mut sums = [isa.zero(); 4];
    let (whole, last) = input.split_at(groups / 8);
    for (index, values) in whole.iter().enumerate() {
        add_span::<I, D>(isa, row, index, values, 8, &mut sums);
    }
    if let Some(values) = last.first() {
        add_span::<I, D>(isa, row, whole.len(), values, groups % 8, &mut sums);
    }
    total(isa, sums)
}

#[inline(always)]
fn add_span<I: ByteDots, D: IntegerDecoder>(
    isa: I,
    row: &Row,
    index: usize,
    values: &ByteSpan,
    groups: usize,
    sums: &mut [I::Floats; 4],
) {
    let span = &row.codes[index * D::SPAN_BYTES..][..D::SPAN_BYTES];
    prefetch_beyond(isa, span);
    let Scaling { scales, offsets } = D::scaling(isa, span, row, index);
    let mut both_scales = [[0.0; 8]; 2];
    for side in 0..if D::HALF_GROUPS { 2 } else { 1 } {
        let value_scales = if D::HALF_GROUPS { &values.half_scales[side] } else { &values.scales };
        let value_sums = if D::HALF_GROUPS { &values.half_sums[side] } else { &values.sums };
        both_scales[side] = isa.to_array(isa.mul(scales[side], isa.load(value_scales)));
        if D::OFFSETS {
            sums[side] = isa.mul_add(offsets[side], isa.load(value_sums), sums[side]);
        }
    }
    // Broadcasting from memory is a plain load. From a register it would take the units that the products need.
    let scales = std::hint::black_box(&both_scales).as_flattened();
    eight_times!(|group| {
        if group < groups {
            let (codes, values) = (D::codes(isa, span, group), isa.load_bytes(&values.codes[group]));
            let dots = if D::CODES == Codes::Signed { isa.signed_dots(codes, values) } else { isa.dots(codes, values) };
            let scale = if D::HALF_GROUPS { isa.splat_halves(at(scales, 2 * group)) } else { isa.splat(scales[group]) };
            sums[group % 4] = isa.mul_add(isa.integers_to_floats(isa.finish_dots(dots)), scale, sums[group % 4]);
        }
    });
}

#[inline(always)]
fn float_dot<I: Isa, D: FloatDecoder>(isa: I, row: &Row, input: &[[f32; GROUP]]) -> f32 {
    let mut sums = [isa.zero(); 4];
    for (index, groups) in input.chunks(SPAN / GROUP).enumerate() {
        let scales = D::scales(isa, row, index);
        let span = &row.codes[index * D::SPAN_BYTES..][..D::SPAN_BYTES];
        for (group, (bytes, values)) in span.chunks_exact(D::SPAN_BYTES / 8).zip(groups).enumerate() {
            prefetch_beyond(isa, bytes);
            for (part, sum) in sums.iter_mut().enumerate() {
                let mut weights = D::widen(isa, bytes, 8 * part);
                if let Some(scales) = &scales {
                    weights = isa.mul(weights, isa.splat(scales[group]));
                }
                *sum = isa.mul_add(weights, isa.load(at(values, 8 * part)), *sum);
            }
        }
    }
    total(isa, sums)
}
