//! The product with a transposed matrix, which has a row for each input. It is the one kernel for any number of tokens.

use super::Cpu;
use super::buffers::Aligned;
use super::input::Input;
use super::panel::{self, STRIP, steps};
use super::product::Piece;
use super::tile::{self, ROWS, Strips, Sums};
use crate::simd::vectorized;
use crate::weights::formats::{SPAN, dequantize};

/// The matrix is dequantized one span of outputs at a time.
const STRIPS: usize = SPAN / STRIP;

pub fn multiply(cpu: &Cpu, input: &Input, piece: &mut Piece) {
    let mut memory = cpu.memory.take(SPAN * SPAN);
    let strips: &mut [[[f32; STRIP]; SPAN]] = bytemuck::cast_slice_mut(&mut memory);
    let (mut reader, tokens) = (piece.linear.matrix.reader(), piece.tokens);
    let Aligned(sums) = &mut Aligned([[[0.0; STRIP]; STRIPS]; ROWS]);
    panel::for_each(piece, (SPAN, SPAN), |mut panel| {
        let (strips, inputs, mut row) = (&mut strips[..panel.strips()], panel.inputs.clone(), [0.0; SPAN]);
        for (k, input) in inputs.clone().enumerate() {
            dequantize(cpu.set, &reader.row(input), panel.outputs.start / SPAN, &mut row);
            strips.iter_mut().zip(row.as_chunks().0).for_each(|(strip, line)| strip[k] = *line);
        }
        let strips = Strips { lines: strips.as_flattened(), length: SPAN, used: inputs.len(), ahead: 0 };
        for places in steps(0..tokens.len(), ROWS) {
            let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
            for (row, &token) in rows.iter_mut().zip(&tokens[places.clone()]) {
                *row = &input.floats(token)[inputs.clone()];
            }
            let out = Sums { lines: sums.as_flattened_mut(), stride: STRIPS, factors: None };
            tile::multiply(cpu.set, &rows[..places.len()], strips, out);
            vectorized!(cpu.set, |_isa| {
                for (place, sums) in places.zip(&*sums) {
                    panel.add(place, sums.as_flattened());
                }
            })
        }
    });
}
