//! A vision tower's products, in 16-bit integers. Weights of any format are rounded as they are unpacked.
//!
//! Each span of a row is scaled by its Euclidean length. By the Cauchy–Schwarz inequality, the dot product of two spans
//! then fits 32 bits, so it is exact and needs no widening on the way. The rounding error is about 1e-4 of a span's root
//! mean square, for its large and its small values alike.
//!
//! This kernel serves any number of tokens, so a token's result has the same bits in any step.

use bytemuck::{Pod, Zeroable};

use super::Cpu;
use super::buffers::{Aligned, Rows};
use super::panel::{self, Panel, STRIP, steps};
use super::product::{self, Product};
use crate::simd::{Dots, InstructionSet, Isa, Lines, Pair, Quads, RUN, WordDots, at, vectorized};
use crate::weights::Linear;
use crate::weights::formats::{SPAN, dequantize};

const STRIPS: usize = 4;
/// The number of spans in a panel's width.
const SPANS: usize = 5;
const PAIRS: usize = SPAN / 2;
/// The length that a span is scaled to. Rounding adds at most `√SPAN / 2`, and the square of the sum is under 2³¹.
const LENGTH: f32 = 46_330.0;
/// With a smaller scale, values whose squares underflow could add to the length.
const LEAST_SCALE: f32 = 1e-15;

/// One span of one token. A tile has a span of each of its tokens, and then the next span.
#[derive(Clone, Copy)]
#[repr(C)]
struct Span {
    pairs: [Pair; PAIRS],
    scale: f32,
}

/// One span of 16 outputs.
#[derive(Clone, Copy)]
#[repr(C)]
struct Block {
    pairs: [[Pair; STRIP]; PAIRS],
    scales: [f32; STRIP],
}

// SAFETY: both are `repr(C)` arrays of 32-bit numbers, so they have no padding, and any bits are valid, zeros too.
unsafe impl Zeroable for Span {}
// SAFETY: as above.
unsafe impl Pod for Span {}
// SAFETY: as above.
unsafe impl Zeroable for Block {}
// SAFETY: as above.
unsafe impl Pod for Block {}

/// Whether this kernel takes `linear`. With VNNI, the byte kernels are much faster for quantized weights.
pub fn takes(set: InstructionSet, Linear { matrix, transposed, .. }: &Linear) -> bool {
    let is_plain = set.is_tuned() && !transposed && matrix.positions().is_none();
    is_plain && (matrix.format().is_float() || matches!(set.dots, Dots::Avx2(_)))
}

/// Runs `products` of all the rows of `x`, for which [`takes`] holds.
pub fn multiply(cpu: &Cpu, x: &Rows, products: Vec<Product>) {
    fn tile_tokens<D: WordDots<TOKENS>, const TOKENS: usize>(_: D) -> usize {
        TOKENS
    }
    let size = vectorized!(words cpu.set, |dots| tile_tokens(dots));
    let length = size * x.width.div_ceil(SPAN);
    let mut memory = cpu.memory.take(x.tokens().div_ceil(size) * length * size_of::<Span>() / size_of::<f32>());
    cpu.pool.rows(bytemuck::cast_slice_mut(&mut memory), length, |tile, spans: &mut [Span]| {
        for place in 0..size {
            // A tile that is not full repeats its last token, and those sums are never stored.
            let (whole, rest) = x.row((tile * size + place).min(x.tokens() - 1)).as_chunks::<SPAN>();
            let mut last = [0.0; SPAN];
            last[..rest.len()].copy_from_slice(rest);
            for (index, spans) in spans.chunks_mut(size).enumerate() {
                round(cpu.set, whole.get(index).unwrap_or(&last), &mut spans[place]);
            }
        }
    });
    let tiles: &[Span] = bytemuck::cast_slice(&memory);

    cpu.pool.chunks(&mut product::split(products, cpu.pool.threads()), 1, |_, pieces| {
        let mut memory = cpu.memory.take(STRIPS * SPANS * size_of::<Block>() / size_of::<f32>());
        let blocks: &mut [Block] = bytemuck::cast_slice_mut(&mut memory);
        for piece in pieces {
            panel::for_each(piece, (STRIPS * STRIP, SPANS * SPAN), |panel| {
                unpack(cpu.set, &panel, blocks);
                vectorized!(words cpu.set, |dots| multiply_tiles(dots, blocks, tiles, panel));
            });
        }
    });
}

fn round(set: InstructionSet, values: &[f32; SPAN], out: &mut Span) {
    /// Adding this leaves a small number's nearest integer in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;
    vectorized!(tuned set, |isa| {
        let (mut squares, mut peaks) = ([isa.zero(); 4], [isa.zero(); 4]);
        for run in values.as_chunks::<32>().0 {
            for part in 0..4 {
                let eight = isa.load(at(run, 8 * part));
                squares[part] = isa.mul_add(eight, eight, squares[part]);
                peaks[part] = isa.at_least(isa.abs(eight), peaks[part]);
            }
        }
        let squares = isa.sum(isa.add(isa.add(squares[0], squares[1]), isa.add(squares[2], squares[3])));
        let peak = isa.largest(isa.at_least(isa.at_least(peaks[0], peaks[1]), isa.at_least(peaks[2], peaks[3])));
        // A word cannot hold a NaN or an infinity. Either gives NaN when multiplied by zero, which the scale passes on.
        out.scale = (squares.sqrt() / LENGTH).max(peak / f32::from(i16::MAX)).max(LEAST_SCALE) + 0.0 * squares;
        let factor = out.scale.recip();
        for (word, value) in bytemuck::cast_slice_mut::<_, i16>(&mut out.pairs).iter_mut().zip(values) {
            *word = (value * factor + ROUNDER).to_bits() as i16;
        }
    })
}

/// Fills `SPANS` blocks for each strip of the panel.
fn unpack(set: InstructionSet, Panel { piece, outputs, inputs }: &Panel, blocks: &mut [Block]) {
    let (mut reader, Aligned(values)) = (piece.linear.matrix.reader(), &mut Aligned([0.0; SPAN]));
    let mut rows = [Span::zeroed(); STRIP];
    for (outputs, strip) in steps(outputs.clone(), STRIP).zip(blocks.chunks_mut(SPANS)) {
        for (span, block) in steps(inputs.clone(), SPAN).zip(strip) {
            for (output, rounded) in outputs.clone().zip(&mut rows) {
                dequantize(set, &reader.row(output), span.start / SPAN, values);
                values[span.len()..].fill(0.0);
                round(set, values, rounded);
            }
            block.scales = rows.each_ref().map(|row| row.scale);
            vectorized!(tuned set, |isa| {
                for (half, rows) in rows.as_chunks::<8>().0.iter().enumerate() {
                    for (index, lines) in block.pairs.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                        let mut square = [isa.load_bytes(&[0; 32]); 8];
                        for (vector, row) in square.iter_mut().zip(rows) {
                            *vector = isa.load_bytes(bytemuck::cast_ref(at::<_, 8>(&row.pairs, 8 * index)));
                        }
                        for (line, column) in lines.iter_mut().zip(isa.transpose_quads(square)) {
                            line.as_chunks_mut::<8>().0[half] = bytemuck::cast(isa.to_byte_array(column));
                        }
                    }
                }
            })
        }
    }
}

#[inline(always)]
fn multiply_tiles<D: WordDots<TOKENS>, const TOKENS: usize>(
    dots: D,
    blocks: &[Block],
    tiles: &[Span],
    mut panel: Panel,
) {
    let (lines, linear, inputs) = (dots.lines(), panel.piece.linear, panel.inputs.clone());
    // The sums of a row's first panel start from the bias.
    let mut start = [[0.0; STRIP]; STRIPS];
    if let Some(bias) = linear.bias.as_ref().filter(|_| inputs.start == 0) {
        start.as_flattened_mut()[..panel.outputs.len()].copy_from_slice(&bias.values()[panel.outputs.clone()]);
    }
    let length = linear.inputs().div_ceil(SPAN);
    let tiles = tiles.as_chunks::<TOKENS>().0.chunks(length);
    for (places, tile) in steps(0..panel.piece.tokens.len(), TOKENS).zip(tiles) {
        panel.prefetch(lines.isa(), places.clone());
        let Aligned(sums) = &mut Aligned([start; TOKENS]);
        for (strip, blocks) in blocks.chunks(SPANS).take(panel.strips()).enumerate() {
            for (span, block) in steps(inputs.clone(), SPAN).zip(blocks) {
                let (spans, mut values): (_, [&[_]; TOKENS]) = (&tile[span.start / SPAN], [&[]; TOKENS]);
                for (values, span) in values.iter_mut().zip(spans) {
                    *values = span.pairs.as_chunks().0;
                }
                // Each strip prefetches its share of the next tile.
                let next = std::ptr::from_ref(spans).wrapping_add(length).cast::<u8>();
                let share = size_of::<[Span; TOKENS]>().div_ceil(64 * STRIPS);
                for line in strip * share..(strip + 1) * share {
                    lines.isa().prefetch(next.wrapping_add(64 * line));
                }
                let products = dots.word_dots(&block.pairs.as_chunks().0[..span.len().div_ceil(2 * RUN)], values);
                for token in 0..TOKENS {
                    let scales = lines.mul_lines(lines.load_line(&block.scales), lines.splat_line(spans[token].scale));
                    let sum = &mut sums[token][strip];
                    *sum = lines.line_to_array(lines.mul_add_lines(products[token], scales, lines.load_line(sum)));
                }
            }
        }
        for (place, sums) in places.zip(&*sums) {
            panel.add(place, sums.as_flattened());
        }
    }
}
