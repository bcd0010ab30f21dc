//! The product of a few tokens with float weights, and with any weights where there are no byte products. Each weight is
//! read and widened once for all the tokens.

use std::borrow::Cow;
use std::ops::Range;

use super::chains::FLOAT_SECTION;
use super::input::Input;
use super::panel::steps;
use super::product::Piece;
use super::rows::{Band, prefetch};
use crate::simd::{InstructionSet, Isa, Portable, at, vectorized};
use crate::weights::formats::{FloatDequantizer, GROUP, IntegerDequantizer, Row, SPAN, WithDequantizer, dequantize};

/// With more tokens than this, their sums no longer fit the registers.
pub const MOST_TOKENS: usize = 8;

/// Each token's activations, padded with zeros to whole groups.
type Tokens<'a> = [Cow<'a, [f32]>];

pub fn multiply(set: InstructionSet, input: &Input, piece: &mut Piece) {
    let tokens: Vec<_> = piece.tokens.iter().map(|&token| in_whole_groups(input.floats(token))).collect();
    let format = piece.linear.matrix.format();
    if set.is_tuned() { Multiply { set, tokens: &tokens, piece }.run(format) } else { dequantize_first(&tokens, piece) }
}

fn in_whole_groups(values: &[f32]) -> Cow<'_, [f32]> {
    let mut padded = Cow::from(values);
    if !values.len().is_multiple_of(GROUP) {
        padded.to_mut().resize(values.len().next_multiple_of(GROUP), 0.0);
    }
    padded
}

struct Multiply<'a, 'b> {
    set: InstructionSet,
    tokens: &'a Tokens<'a>,
    piece: &'a mut Piece<'b>,
}

impl WithDequantizer for Multiply<'_, '_> {
    type Output = ();

    fn integers<D: IntegerDequantizer>(self) {
        unreachable!("integer formats take the integer kernels")
    }

    fn floats<D: FloatDequantizer>(self) {
        let Self { set, tokens, piece } = self;
        // Fewer tokens take more rows at a time, so that there are enough sums to hide the latency of each addition.
        match tokens.len() {
            1 => vectorized!(tuned set, |isa| in_registers::<_, D, 4, 1>(isa, tokens, piece)),
            2 => vectorized!(tuned set, |isa| in_registers::<_, D, 4, 2>(isa, tokens, piece)),
            3 | 4 => vectorized!(tuned set, |isa| in_registers::<_, D, 2, 4>(isa, tokens, piece)),
            _ => vectorized!(tuned set, |isa| in_registers::<_, D, 1, 8>(isa, tokens, piece)),
        }
    }
}

/// Cuts the piece into `ROWS` runs of rows, and reads a row of each at a time. So each run reads memory in order.
#[inline(always)]
fn in_registers<I: Isa, D: FloatDequantizer, const ROWS: usize, const TOKENS: usize>(
    isa: I,
    tokens: &Tokens,
    piece: &mut Piece,
) {
    let (matrix, outputs) = (&piece.linear.matrix, piece.outputs.clone());
    let mut readers: [_; ROWS] = std::array::from_fn(|_| matrix.reader());
    // A missing token or row repeats the last one, and those sums are never stored.
    let values: [_; TOKENS] = std::array::from_fn(|token| tokens[token.min(tokens.len() - 1)].as_chunks().0);
    let (run, groups) = (outputs.len().div_ceil(ROWS), values[0].len());
    let band = Band::new(if TOKENS == 1 { 0 } else { tokens.len() * size_of_val(values[0]) }, matrix.row_bytes());
    for firsts in steps(outputs.start..outputs.start + run, band.rows) {
        for section in steps(0..groups, FLOAT_SECTION / GROUP) {
            for first in firsts.clone() {
                let mut rows = [Row { codes: &[], scales: &[], biases: &[], format: matrix.format() }; ROWS];
                for (index, (row, reader)) in rows.iter_mut().zip(&mut readers).enumerate() {
                    *row = reader.row((first + index * run).min(outputs.end - 1));
                }
                let mut chains = [[isa.zero(); TOKENS]; ROWS];
                for groups in steps(section.clone(), SPAN / GROUP) {
                    add_span::<I, D, ROWS, TOKENS>(isa, &rows, values, groups, band.ahead, &mut chains);
                }
                for (index, chains) in chains.into_iter().enumerate() {
                    for (place, chains) in chains.into_iter().enumerate() {
                        if place < tokens.len() && first + index * run < outputs.end {
                            piece.add(place, first + index * run, section.start, isa.sum(chains));
                        }
                    }
                }
            }
        }
    }
}

/// Adds the products of some `groups`, which are the first of a span, to the `chains`.
#[inline(always)]
fn add_span<I: Isa, D: FloatDequantizer, const ROWS: usize, const TOKENS: usize>(
    isa: I,
    rows: &[Row; ROWS],
    mut values: [&[[f32; GROUP]]; TOKENS],
    groups: Range<usize>,
    ahead: usize,
    chains: &mut [[I::Floats; TOKENS]; ROWS],
) {
    let (index, count) = (groups.start / 8, groups.len().min(8));
    for values in &mut values {
        *values = &values[groups.start..][..count];
    }
    let (mut spans, mut scales): ([&[u8]; ROWS], _) = ([&[]; ROWS], [None; ROWS]);
    for row in 0..ROWS {
        spans[row] = &rows[row].codes[index * D::SPAN_BYTES..][..D::SPAN_BYTES];
        scales[row] = D::scales(isa, &rows[row], index);
    }
    for group in 0..count {
        let mut bytes = spans;
        for bytes in &mut bytes {
            *bytes = &bytes[group * (D::SPAN_BYTES / 8)..][..D::SPAN_BYTES / 8];
            prefetch(isa, bytes, ahead);
        }
        for part in 0..4 {
            for row in 0..ROWS {
                let mut weights = D::widen(isa, bytes[row], 8 * part);
                if let Some(scales) = &scales[row] {
                    weights = isa.mul(weights, isa.splat(scales[group]));
                }
                for token in 0..TOKENS {
                    let values = isa.load(at(&values[token][group], 8 * part));
                    chains[row][token] = isa.mul_add(weights, values, chains[row][token]);
                }
            }
        }
    }
}

/// Dequantizes a span of any format to memory first.
fn dequantize_first(tokens: &Tokens, piece: &mut Piece) {
    let (isa, mut reader, mut weights) = (Portable, piece.linear.matrix.reader(), [0.0; SPAN]);
    for output in piece.outputs.clone() {
        let row = reader.row(output);
        for section in steps(0..tokens[0].len(), FLOAT_SECTION) {
            let chains = &mut [isa.zero(); MOST_TOKENS][..tokens.len()];
            for span in steps(section.clone(), SPAN) {
                dequantize(InstructionSet::PORTABLE, &row, span.start / SPAN, &mut weights);
                for (chains, values) in chains.iter_mut().zip(tokens) {
                    for (weights, values) in weights.as_chunks().0.iter().zip(values[span.clone()].as_chunks().0) {
                        *chains = isa.mul_add(*weights, *values, *chains);
                    }
                }
            }
            for (place, chains) in chains.iter().enumerate() {
                piece.add(place, output, section.start, isa.sum(*chains));
            }
        }
    }
}
