//! Prefill on float formats, and any product with a matrix that is stored transposed.

use std::ops::Range;

use super::input::Input;
use super::panel::{self, Panel, STRIP, Target, steps};
use super::product::Piece;
use super::{Cpu, tile};
use crate::kernels::Linear;
use crate::kernels::formats::{SPAN, dequantize};
use crate::kernels::simd::{InstructionSet, Isa, at, vectorized};

/// For each of a span of inputs, the weights of 16 outputs.
type Strip = [[f32; STRIP]; SPAN];

struct FloatPanel<'a> {
    set: InstructionSet,
    linear: &'a Linear,
    input: &'a Input<'a>,
    strips: &'a mut [Strip],
}

pub fn multiply(cpu: &Cpu, input: &Input, piece: &mut Piece) {
    // The outputs of a transposed matrix are decoded a span at a time.
    let outputs = if piece.linear.transposed { SPAN } else { 8 * STRIP };
    let mut memory = cpu.memory.take(outputs * SPAN);
    let strips = bytemuck::cast_slice_mut(&mut memory);
    panel::run(&mut FloatPanel { set: cpu.set, linear: piece.linear, input, strips }, piece);
}

impl Panel for FloatPanel<'_> {
    fn size(&self) -> (usize, usize) {
        (self.strips.len() * STRIP, SPAN)
    }

    fn unpack(&mut self, outputs: Range<usize>, inputs: Range<usize>) {
        let (mut reader, mut rows) = (self.linear.matrix.reader(), [[0.0; SPAN]; 8]);
        if self.linear.transposed {
            for (k, input) in inputs.enumerate() {
                dequantize(self.set, &reader.row(input), outputs.start / SPAN, &mut rows[0]);
                self.strips.iter_mut().zip(rows[0].as_chunks().0).for_each(|(strip, line)| strip[k] = *line);
            }
            return;
        }
        for (eighth, outputs) in steps(outputs, 8).enumerate() {
            for (output, row) in outputs.zip(&mut rows) {
                dequantize(self.set, &reader.row(output), inputs.start / SPAN, row);
            }
            let strip = &mut self.strips[eighth / 2];
            vectorized!(self.set, |isa| {
                for (index, lines) in strip.chunks_exact_mut(8).enumerate() {
                    let mut square = [isa.zero(); 8];
                    for (vector, row) in square.iter_mut().zip(&rows) {
                        *vector = isa.load(at(row, 8 * index));
                    }
                    for (line, column) in lines.iter_mut().zip(isa.transpose(square)) {
                        line.as_chunks_mut().0[eighth % 2] = isa.to_array(column);
                    }
                }
            })
        }
    }

    fn multiply(&self, strip: usize, inputs: Range<usize>, mut target: Target) {
        let strip = &self.strips[strip][..inputs.len()];
        vectorized!(self.set, |isa| {
            if target.places.len() == 1 {
                self.multiply_tiles::<_, 1>(isa, strip, inputs.start, &mut target)
            } else {
                self.multiply_tiles::<_, { tile::ROWS }>(isa, strip, inputs.start, &mut target)
            }
        })
    }
}

impl FloatPanel<'_> {
    #[inline(always)]
    fn multiply_tiles<I: Isa, const R: usize>(
        &self,
        isa: I,
        strip: &[[f32; STRIP]],
        start: usize,
        target: &mut Target,
    ) {
        for first in target.places.clone().step_by(R) {
            let mut rows: [&[f32]; R] = [&[]; R];
            for (token, row) in rows.iter_mut().enumerate() {
                *row = &self.input.floats(target.token(first + token))[start..];
                target.prefetch(isa, first + token);
            }
            for (token, sums) in tile::multiply(isa, rows, strip, [[isa.zero(); 2]; R]).into_iter().enumerate() {
                target.add(isa, first + token, sums);
            }
        }
    }
}
