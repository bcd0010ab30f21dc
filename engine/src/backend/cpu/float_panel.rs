//! Prefill on float formats, and on any format where there are no byte products.

use super::Cpu;
use super::buffers::Aligned;
use super::chains::{CHAINS, Chains, FLOAT_SECTION, sum_of_chains};
use super::input::Input;
use super::packed::Packed;
use super::panel::{self, Panel, STRIP, steps};
use super::product::Piece;
use super::rows::prefetch;
use crate::simd::{InstructionSet, Isa, Lines, at, vectorized};
use crate::weights::formats::{SPAN, dequantize};

const STRIPS: usize = 4;
const TOKENS: usize = 6;

/// The weights of 16 outputs, for each chain of a section. A chain has one spare line, as chains that are 4 kB apart
/// would compete for the same few places in the L1 cache.
type Strip = [[[f32; STRIP]; FLOAT_SECTION / CHAINS + 1]; CHAINS];
/// One input of each token of a tile.
pub type Column = [f32; TOKENS];

pub fn pack<'a>(cpu: &Cpu, input: &Input, lists: impl Iterator<Item = &'a [usize]>) -> Packed<'a, Column> {
    Packed::new(cpu, lists, (TOKENS, input.width()), |tokens, tile: &mut [Column]| {
        // A tile that is not full repeats its last token, and those sums are never stored.
        let rows: [_; TOKENS] = std::array::from_fn(|place| input.floats(tokens[place.min(tokens.len() - 1)]));
        for (inputs, section) in steps(0..input.width(), FLOAT_SECTION).zip(tile.chunks_mut(FLOAT_SECTION)) {
            for (chain, places) in Chains::of(inputs.len()).ranges().enumerate() {
                for (column, input) in section[places].iter_mut().zip((inputs.start + chain..).step_by(8)) {
                    *column = rows.map(|row| row[input]);
                }
            }
        }
    })
}

pub fn multiply(cpu: &Cpu, tiles: &[Column], piece: &mut Piece) {
    let mut memory = cpu.memory.take(STRIPS * size_of::<Strip>() / size_of::<f32>());
    let strips: &mut [Strip] = bytemuck::cast_slice_mut(&mut memory);
    panel::for_each(piece, (STRIPS * STRIP, FLOAT_SECTION), |panel| {
        let strips = &mut strips[..panel.strips()];
        unpack(cpu.set, &panel, strips);
        vectorized!(lines cpu.set, |lines| multiply_tiles(lines, strips, tiles, panel));
    });
}

fn unpack(set: InstructionSet, Panel { piece, outputs, inputs }: &Panel, strips: &mut [Strip]) {
    let matrix = &piece.linear.matrix;
    let (mut reader, Aligned(rows)) = (matrix.reader(), &mut Aligned([[0.0; SPAN]; STRIP]));
    let (span_bytes, ahead) = (matrix.format().row_bytes(SPAN)[0], STRIP * matrix.row_bytes());
    for (outputs, strip) in steps(outputs.clone(), STRIP).zip(strips) {
        for span in steps(0..inputs.len(), SPAN) {
            let index = (inputs.start + span.start) / SPAN;
            for (output, values) in outputs.clone().zip(&mut *rows) {
                let row = reader.row(output);
                vectorized!(set, |isa| prefetch(isa, &row.codes[index * span_bytes..][..span_bytes], ahead));
                dequantize(set, &row, index, values);
            }
            vectorized!(set, |isa| {
                for link in 0..span.len().div_ceil(CHAINS).min(SPAN / CHAINS) {
                    for (half, rows) in rows.as_chunks::<8>().0.iter().enumerate() {
                        let mut square = [isa.zero(); 8];
                        for (vector, row) in square.iter_mut().zip(rows) {
                            *vector = isa.load(at(row, CHAINS * link));
                        }
                        for (chain, column) in strip.iter_mut().zip(isa.transpose(square)) {
                            chain[span.start / CHAINS + link].as_chunks_mut().0[half] = isa.to_array(column);
                        }
                    }
                }
            })
        }
    }
}

/// Each token's chains, for each strip of a panel.
type Sums = [[[[f32; STRIP]; CHAINS]; STRIPS]; TOKENS];

#[inline(always)]
fn multiply_tiles<L: Lines>(lines: L, strips: &[Strip], tiles: &[Column], mut panel: Panel) {
    let (length, inputs) = (panel.piece.linear.inputs(), panel.inputs.clone());
    let Aligned(sums) = &mut Aligned([[[[0.0; STRIP]; CHAINS]; STRIPS]; TOKENS]);
    for (places, tile) in steps(0..panel.piece.tokens.len(), TOKENS).zip(tiles.chunks(length)) {
        panel.prefetch(lines.isa(), places.clone());
        let tile = &tile[inputs.clone()];
        // The loop keeps as many sums as the registers hold.
        if const { STRIPS * TOKENS <= L::SUMS } && strips.len() == STRIPS {
            multiply_strips::<L, STRIPS>(lines, strips, 0, tile, length, sums);
        } else {
            for first in 0..strips.len() {
                multiply_strips::<L, 1>(lines, strips, first, tile, length, sums);
            }
        }
        for (place, sums) in places.zip(&*sums) {
            let mut totals = [[0.0; STRIP]; STRIPS];
            for (total, chains) in totals.iter_mut().zip(sums) {
                *total = sum_of_chains(lines, chains);
            }
            panel.add(place, totals.as_flattened());
        }
    }
}

/// Fills in the chains of `tile` with `S` strips from number `first` on. The next tile is `stride` columns ahead.
#[inline(always)]
fn multiply_strips<L: Lines, const S: usize>(
    lines: L,
    strips: &[Strip],
    first: usize,
    tile: &[Column],
    stride: usize,
    out: &mut Sums,
) {
    let strips: &[Strip; S] = at(strips, first);
    for (number, chain) in Chains::of(tile.len()).ranges().enumerate() {
        // Each chain of each strip prefetches its share of the next tile.
        let share = (FLOAT_SECTION * size_of::<Column>() * S).div_ceil(64 * STRIPS * 8);
        let next = tile.as_ptr().wrapping_add(stride).cast::<u8>().wrapping_add(64 * share * (8 * first + number));
        for line in 0..share {
            lines.isa().prefetch(next.wrapping_add(64 * line));
        }
        let (mut weights, values): ([&[_]; S], _) = ([&[]; S], &tile[chain]);
        for (weights, strip) in weights.iter_mut().zip(strips) {
            *weights = &strip[number][..values.len()];
        }
        let mut sums = [[lines.splat_line(0.0); S]; TOKENS];
        for (k, column) in values.iter().enumerate() {
            for strip in 0..S {
                let line = lines.load_line(&weights[strip][k]);
                for (sums, value) in sums.iter_mut().zip(column) {
                    sums[strip] = lines.mul_add_lines(lines.splat_line(*value), line, sums[strip]);
                }
            }
        }
        for (out, sums) in out.iter_mut().zip(sums) {
            for (out, sum) in out[first..][..S].iter_mut().zip(sums) {
                out[number] = lines.line_to_array(sum);
            }
        }
    }
}
