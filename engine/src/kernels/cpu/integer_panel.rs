//! Prefill on integer formats. Unpacking gives all of them one layout, so only the range of the codes matters after it.

use std::ops::Range;

use super::Cpu;
use super::input::{ByteSpan, Input};
use super::panel::{self, Panel, STRIP, Target};
use super::product::Piece;
use crate::kernels::Matrix;
use crate::kernels::formats::{Codes, FloatDecoder, GROUP, IntegerDecoder, SPAN, Scaling, WithDecoder};
use crate::kernels::simd::{ByteDots, InstructionSet, Isa, at, eight_times, vectorized};

const STRIPS: usize = 4;
const GROUPS: usize = 32;
/// Tokens that share each load of weights.
const TILE: usize = 4;

/// One group of 32 inputs for the 16 outputs of a strip. The last index but one picks eight of those outputs.
#[derive(Clone, Copy)]
#[repr(C)]
struct Block {
    /// For each run of four inputs, those four codes of each output.
    codes: [[[u8; 32]; 2]; 8],
    /// Scales, then offsets. The second pair is for formats that scale each half group.
    scaling: [[[[f32; 8]; 2]; 2]; 2],
}

// SAFETY: it is `repr(C)` arrays of bytes and floats with no padding between them, so any bits are valid, zeros too.
unsafe impl bytemuck::Zeroable for Block {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Block {}

type Strip = [Block; GROUPS];
type Unpack = fn(InstructionSet, &Matrix, Range<usize>, Range<usize>, &mut [Strip]);
type Multiply = fn(InstructionSet, &[Block], &Input, usize, Target);

struct IntegerPanel<'a> {
    set: InstructionSet,
    matrix: &'a Matrix,
    input: &'a Input<'a>,
    strips: &'a mut [Strip],
    kernels: (Unpack, Multiply),
}

pub fn multiply(cpu: &Cpu, input: &Input, piece: &mut Piece) {
    let mut memory = cpu.memory.take(STRIPS * size_of::<Strip>() / size_of::<f32>());
    let (matrix, strips) = (&piece.linear.matrix, bytemuck::cast_slice_mut(&mut memory));
    panel::run(&mut IntegerPanel { set: cpu.set, matrix, input, strips, kernels: Kernels.run(matrix.format()) }, piece);
}

impl Panel for IntegerPanel<'_> {
    fn size(&self) -> (usize, usize) {
        (STRIPS * STRIP, GROUPS * GROUP)
    }

    fn unpack(&mut self, outputs: Range<usize>, inputs: Range<usize>) {
        self.kernels.0(self.set, self.matrix, outputs, inputs.start / SPAN..inputs.end.div_ceil(SPAN), self.strips);
    }

    fn multiply(&self, strip: usize, inputs: Range<usize>, target: Target) {
        let blocks = &self.strips[strip][..inputs.len().div_ceil(GROUP)];
        self.kernels.1(self.set, blocks, self.input, inputs.start / SPAN, target);
    }
}

struct Kernels;

impl WithDecoder for Kernels {
    type Output = (Unpack, Multiply);

    fn integers<D: IntegerDecoder>(self) -> Self::Output {
        let multiply = match (D::HALF_GROUPS, D::CODES.dots_in_a_row()) {
            (false, 1) => multiply_strip::<1, 1>,
            (false, 2) => multiply_strip::<1, 2>,
            (false, 4) => multiply_strip::<1, 4>,
            (false, _) => multiply_strip::<1, 8>,
            (true, 1) => multiply_strip::<2, 1>,
            (true, 2) => multiply_strip::<2, 2>,
            (true, _) => multiply_strip::<2, 4>,
        };
        (unpack::<D>, multiply)
    }

    fn floats<D: FloatDecoder>(self) -> Self::Output {
        unreachable!("float formats take the float panel")
    }
}

fn unpack<D: IntegerDecoder>(
    set: InstructionSet,
    matrix: &Matrix,
    outputs: Range<usize>,
    spans: Range<usize>,
    strips: &mut [Strip],
) {
    let (mut reader, eight_rows) = (matrix.reader(), 8 * matrix.row_bytes());
    vectorized!(tuned set, |isa| {
        let mut codes = [[isa.splat_quad(&[0; 4]); 8]; 8];
        let mut scaling = [[[isa.zero(); 8]; 2]; 2];
        for eighth in 0..2 * outputs.len().div_ceil(STRIP) {
            for (blocks, index) in strips[eighth / 2].chunks_exact_mut(8).zip(spans.clone()) {
                for lane in 0..8 {
                    // A strip that is not full repeats its last row, and those sums are never stored.
                    let row = reader.row((outputs.start + 8 * eighth + lane).min(outputs.end - 1));
                    let span = &row.codes[index * D::SPAN_BYTES..][..D::SPAN_BYTES];
                    for line in 0..D::SPAN_BYTES.div_ceil(64) {
                        isa.prefetch(span.as_ptr().wrapping_add(eight_rows + 64 * line));
                    }
                    let Scaling { scales, offsets } = D::scaling(isa, span, &row, index);
                    for side in 0..if D::HALF_GROUPS { 2 } else { 1 } {
                        (scaling[side][0][lane], scaling[side][1][lane]) = (scales[side], offsets[side]);
                    }
                    eight_times!(|group| {
                        codes[group][lane] = D::codes(isa, span, group);
                    });
                }
                scatter(isa, &codes, &scaling[..if D::HALF_GROUPS { 2 } else { 1 }], blocks, eighth % 2);
            }
        }
    })
}

/// Turns one span of eight rows so that the rows lie in the lanes, in vector number `vector` of each block.
#[inline(always)]
fn scatter<I: ByteDots>(
    isa: I,
    codes: &[[I::Bytes; 8]; 8],
    scaling: &[[[I::Floats; 8]; 2]],
    blocks: &mut [Block],
    vector: usize,
) {
    for (block, rows) in blocks.iter_mut().zip(codes) {
        for (out, quads) in block.codes.iter_mut().zip(isa.transpose_quads(*rows)) {
            out[vector] = isa.to_byte_array(quads);
        }
    }
    let parts = scaling.len();
    for (side, kinds) in scaling.iter().enumerate() {
        for (kind, rows) in kinds.iter().enumerate() {
            for (lane, column) in isa.transpose(*rows).into_iter().enumerate() {
                let part = 8 * side + lane;
                blocks[part / parts].scaling[part % parts][kind][vector] = isa.to_array(column);
            }
        }
    }
}

/// Each group has `PARTS` scales, and `IN_A_ROW` runs of four can be summed before the sums are widened.
fn multiply_strip<const PARTS: usize, const IN_A_ROW: usize>(
    set: InstructionSet,
    blocks: &[Block],
    input: &Input,
    first_span: usize,
    mut target: Target,
) {
    vectorized!(tuned set, |isa| {
            for first in target.places.clone().step_by(TILE) {
                let mut tokens: [&[ByteSpan]; TILE] = [&[]; TILE];
    let mut next_tile = [std::ptr::null(); TILE];
                for (token, spans) in tokens.iter_mut().enumerate() {
                    *spans = &input.spans(target.token(first + token))[first_span..][..blocks.len().div_ceil(8)];
                    next_tile[token] = input.spans(target.token(first + TILE + token))[first_span..].as_ptr();
    target.prefetch(isa, first + token);
                }
                let mut sums = [[isa.zero(); 2]; TILE];
                for (span, blocks) in blocks.chunks(8).enumerate() {
                    let values = [&tokens[0][span], &tokens[1][span], &tokens[2][span], &tokens[3][span]];
                    for next in next_tile {
    for line in 0..if PARTS == 1 { ByteSpan::LINES_BY_GROUP } else { size_of::<ByteSpan>() / 64 } {
    isa.prefetch(next.wrapping_add(span).cast::<u8>().wrapping_add(64 * line));
    }
    }
    for (group, block) in (0..8).zip(blocks) {
                        for part in 0..PARTS {
                            add_part::<_, PARTS, IN_A_ROW>(isa, block, values, group, part, &mut sums);
                        }
                    }
                }
                for (token, sums) in sums.into_iter().enumerate() {
                    target.add(isa, first + token, sums);
                }
            }
        })
}

#[inline(always)]
fn add_part<I: ByteDots, const PARTS: usize, const IN_A_ROW: usize>(
    isa: I,
    block: &Block,
    values: [&ByteSpan; TILE],
    group: usize,
    part: usize,
    sums: &mut [[I::Floats; 2]; TILE],
) {
    let runs = 8 / PARTS;
    let mut totals = [[isa.splat_quad(&[0; 4]); 2]; TILE];
    let mut dots = [[isa.no_dots(); 2]; TILE];
    eight_times!(|step| {
        if step < runs {
            let run = part * runs + step;
            let codes = [isa.load_bytes(&block.codes[run][0]), isa.load_bytes(&block.codes[run][1])];
            for token in 0..TILE {
                let quad = isa.splat_quad(at(&values[token].codes[group], 4 * run));
                for vector in 0..2 {
                    let dots = &mut dots[token][vector];
                    *dots = if IN_A_ROW == Codes::Signed.dots_in_a_row() {
                        isa.signed_dots(codes[vector], quad)
                    } else if step.is_multiple_of(IN_A_ROW) {
                        isa.dots(codes[vector], quad)
                    } else {
                        isa.more_dots(*dots, codes[vector], quad)
                    };
                    *dots = isa.settle(*dots);
                    if (step + 1).is_multiple_of(IN_A_ROW) {
                        totals[token][vector] = isa.add_integers(totals[token][vector], isa.finish_dots(*dots));
                    }
                }
            }
        }
    });
    let [scales, offsets] = &block.scaling[part];
    for token in 0..TILE {
        let value_scale = isa.splat(values[token].scales[group]);
        let value_sum = if PARTS == 2 {
            values[token].half_sums.as_flattened()[2 * group + part]
        } else {
            values[token].sums[group]
        };
        for vector in 0..2 {
            let products = isa.mul(isa.integers_to_floats(totals[token][vector]), value_scale);
            let sum = isa.mul_add(isa.load(&offsets[vector]), isa.splat(value_sum), sums[token][vector]);
            sums[token][vector] = isa.mul_add(products, isa.load(&scales[vector]), sum);
        }
    }
}
