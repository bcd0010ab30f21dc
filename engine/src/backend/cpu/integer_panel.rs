//! Prefill on integer formats: byte products, which are scaled once for each group.

use std::ops::Range;

use super::Cpu;
use super::buffers::Aligned;
use super::chains::{CHAINS, Chains, INTEGER_SECTION, sum_of_chains};
use super::input::Input;
use super::integer_unpack::{Block, unpack};
use super::packed::Packed;
use super::panel::{self, Panel, STRIP, steps};
use super::product::Piece;
use crate::simd::{InstructionSet, Isa, LineDots, Lines, Quads, vectorized};
use crate::weights::Matrix;
use crate::weights::formats::{Codes, FloatDequantizer, GROUP, IntegerDequantizer, WithDequantizer};

const STRIPS: usize = 4;
/// The number of groups in a section, which is as wide as a panel.
const GROUPS: usize = INTEGER_SECTION / GROUP;
/// Up to this many tokens, reading the weights takes as long as multiplying them, so a panel is one strip.
const FEW_TOKENS: usize = 32;

/// One group of one token's activations. A tile has a group of each of its tokens, then the next group in the order of
/// the chains.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Group {
    codes: [u8; GROUP],
    scale: f32,
    /// The sum of the whole group, and then that of each half.
    sums: [f32; 3],
}

// SAFETY: it is `repr(C)` bytes and floats with no padding between them, so any bits are valid, zeros too.
unsafe impl bytemuck::Zeroable for Group {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Group {}

pub fn pack<'a>(cpu: &Cpu, input: &Input, lists: impl Iterator<Item = &'a [usize]>) -> Packed<'a, Group> {
    fn tile_tokens<D: LineDots<TOKENS>, const TOKENS: usize>(_: D) -> usize {
        TOKENS
    }
    let size = vectorized!(dots cpu.set, |dots| tile_tokens(dots));
    let length = input.width().div_ceil(GROUP);
    Packed::new(cpu, lists, (size, size * length), |tokens, tile: &mut [Group]| {
        vectorized!(tuned cpu.set, |isa| {
            for place in 0..size {
                // A tile that is not full repeats its last token, and those sums are never stored.
                let spans = input.spans(tokens[place.min(tokens.len() - 1)]);
                for (spans, section) in spans.chunks(GROUPS / 8).zip(tile.chunks_mut(GROUPS * size)) {
                    let chains = Chains::of(section.len() / size);
                    for (link, span) in spans.iter().enumerate() {
                        let mut codes = [isa.load_bytes(&span.codes[0]); 8];
                        for (codes, stored) in codes.iter_mut().zip(&span.codes) {
                            *codes = isa.load_bytes(stored);
                        }
                        let codes = isa.transpose_quads(codes);
                        for (group, index) in chains.places(link) {
                            let sums = [span.sums[0][group], span.sums[1][group], span.sums[2][group]];
                            section[index * size + place] =
                                Group { codes: isa.to_byte_array(codes[group]), scale: span.scales[group], sums };
                        }
                    }
                }
            }
        })
    })
}

pub fn multiply(cpu: &Cpu, tiles: &[Group], piece: &mut Piece) {
    let mut memory = cpu.memory.take(STRIPS * GROUPS * size_of::<Block>() / size_of::<f32>());
    let (matrix, blocks): (_, &mut [Block]) = (&piece.linear.matrix, bytemuck::cast_slice_mut(&mut memory));
    let (unpack, multiply) = Kernels.run(matrix.format());
    let strips = if piece.tokens.len() <= FEW_TOKENS { 1 } else { STRIPS };
    panel::for_each(piece, (strips * STRIP, INTEGER_SECTION), |panel| {
        let groups = panel.inputs.start / GROUP..panel.inputs.end.div_ceil(GROUP);
        let blocks = &mut blocks[..panel.strips() * groups.len()];
        unpack(cpu.set, matrix, panel.outputs.clone(), groups, blocks);
        multiply(cpu.set, blocks, tiles, panel);
    });
}

type Unpack = fn(InstructionSet, &Matrix, Range<usize>, Range<usize>, &mut [Block]);
type Multiply = fn(InstructionSet, &[Block], &[Group], Panel);

struct Kernels;

impl WithDequantizer for Kernels {
    type Output = (Unpack, Multiply);

    fn integers<D: IntegerDequantizer>(self) -> Self::Output {
        let multiply = match (D::HALF_GROUPS, D::CODES.dots_in_a_row()) {
            (false, 1) if !D::OFFSETS => multiply_panel::<1, 1, false>,
            (false, 1) => multiply_panel::<1, 1, true>,
            (false, 2) => multiply_panel::<1, 2, true>,
            (false, 4) => multiply_panel::<1, 4, true>,
            (false, _) => multiply_panel::<1, 8, true>,
            (true, 1) => multiply_panel::<2, 1, true>,
            (true, 2) => multiply_panel::<2, 2, true>,
            (true, _) => multiply_panel::<2, 4, true>,
        };
        (unpack::<D>, multiply)
    }

    fn floats<D: FloatDequantizer>(self) -> Self::Output {
        unreachable!("float formats take the float panel")
    }
}

/// Multiplies one panel by every tile of tokens. Each group has `PARTS` scales. For `IN_A_ROW`, see
/// [`Codes::dots_in_a_row`].
fn multiply_panel<const PARTS: usize, const IN_A_ROW: usize, const OFFSETS: bool>(
    set: InstructionSet,
    blocks: &[Block],
    tiles: &[Group],
    panel: Panel,
) {
    vectorized!(dots set, |dots| multiply_tiles::<_, _, PARTS, IN_A_ROW, OFFSETS>(dots, blocks, tiles, panel))
}

#[inline(always)]
fn multiply_tiles<
    D: LineDots<TOKENS>,
    const TOKENS: usize,
    const PARTS: usize,
    const IN_A_ROW: usize,
    const OFFSETS: bool,
>(
    dots: D,
    blocks: &[Block],
    tiles: &[Group],
    mut panel: Panel,
) {
    let (lines, length) = (dots.lines(), panel.piece.linear.inputs().div_ceil(GROUP));
    let (groups, strips) = (panel.inputs.start / GROUP..panel.inputs.end.div_ceil(GROUP), panel.strips());
    let mut chains = Aligned([[[0.0; STRIP]; CHAINS]; TOKENS]);
    let mut out = Aligned([[[0.0; STRIP]; STRIPS]; TOKENS]);
    for (places, tile) in steps(0..panel.piece.tokens.len(), TOKENS).zip(tiles.as_chunks::<TOKENS>().0.chunks(length)) {
        panel.prefetch(lines.isa(), places.clone());
        for (index, strip) in blocks.chunks_exact(groups.len()).enumerate() {
            // Each strip prefetches its share of the next tile.
            let next = tile.as_ptr().wrapping_add(length + groups.start).cast::<u8>();
            let share = (groups.len() * size_of::<[Group; TOKENS]>()).div_ceil(64 * strips);
            for line in index * share..(index + 1) * share {
                lines.isa().prefetch(next.wrapping_add(64 * line));
            }
            for (number, chain) in Chains::of(groups.len()).ranges().enumerate() {
                let mut sums = [lines.splat_line(0.0); TOKENS];
                for (block, values) in strip[chain.clone()].iter().zip(&tile[groups.clone()][chain]) {
                    for part in 0..PARTS {
                        add_part::<D, TOKENS, PARTS, IN_A_ROW, OFFSETS>(dots, block, values, part, &mut sums);
                    }
                }
                for (chains, sums) in chains.0.iter_mut().zip(sums) {
                    chains[number] = lines.line_to_array(sums);
                }
            }
            for (out, chains) in out.0.iter_mut().zip(&chains.0) {
                out[index] = sum_of_chains(lines, chains);
            }
        }
        for (place, sums) in places.zip(&out.0) {
            panel.add(place, sums.as_flattened());
        }
    }
}

#[inline(always)]
fn add_part<
    D: LineDots<TOKENS>,
    const TOKENS: usize,
    const PARTS: usize,
    const IN_A_ROW: usize,
    const OFFSETS: bool,
>(
    dots: D,
    block: &Block,
    values: &[Group; TOKENS],
    part: usize,
    sums: &mut [<D::Lines as Lines>::Line; TOKENS],
) {
    let (lines, runs) = (dots.lines(), 8 / PARTS);
    let mut codes: [&[u8]; TOKENS] = [&[]; TOKENS];
    for (codes, values) in codes.iter_mut().zip(values) {
        *codes = &values.codes[4 * runs * part..];
    }
    let products = dots.line_dots::<IN_A_ROW>(&block.codes[runs * part..][..runs], codes);
    let [scales, offsets] = &block.scaling[part];
    for token in 0..TOKENS {
        let (values, sum) = (&values[token], &mut sums[token]);
        if OFFSETS || D::UNSIGNED_CODES && IN_A_ROW == Codes::Signed.dots_in_a_row() {
            let total = lines.splat_line(values.sums[PARTS - 1 + part]);
            *sum = lines.mul_add_lines(lines.load_line(offsets), total, *sum);
        }
        let products = lines.mul_lines(products[token], lines.splat_line(values.scale));
        *sum = lines.mul_add_lines(products, lines.load_line(scales), *sum);
    }
}
