//! Unpacks every integer format to one layout for prefill. After that, formats differ only in the range of their codes.

use std::ops::Range;

use super::chains::{CHAINS, Chains};
use super::panel::STRIP;
use crate::simd::{InstructionSet, Isa, LineDots, Quads, Run, eight_times, vectorized};
use crate::weights::Matrix;
use crate::weights::formats::{Codes, IntegerDequantizer, Scaling};

/// The unpacked weights of one group of 32 inputs, for the 16 outputs of a strip.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block {
    pub codes: [Run; 8],
    /// The scales and then the offsets. The second pair is for formats that scale each half group.
    pub scaling: [[[f32; STRIP]; 2]; 2],
}

// SAFETY: it is `repr(C)` arrays of bytes and floats with no padding between them, so any bits are valid, zeros too.
unsafe impl bytemuck::Zeroable for Block {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Block {}

/// Fills `blocks` strip by strip, with a block for each of a section's `groups`, chain after chain.
pub fn unpack<D: IntegerDequantizer>(
    set: InstructionSet,
    matrix: &Matrix,
    outputs: Range<usize>,
    groups: Range<usize>,
    blocks: &mut [Block],
) {
    let (mut reader, eight_rows) = (matrix.reader(), 8 * matrix.row_bytes());
    let (spans, chains) = (groups.start / 8..groups.end.div_ceil(8), Chains::of(groups.len()));
    vectorized!(tuned set, |isa| {
        let mut codes = [[isa.load_bytes(&[0; 32]); 8]; 8];
        let mut scaling = [[[isa.zero(); 8]; 2]; 2];
        for eighth in 0..2 * outputs.len().div_ceil(STRIP) {
            let strip = &mut blocks[eighth / 2 * groups.len()..];
            for (link, index) in spans.clone().enumerate() {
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
                let scaling = &mut scaling[..if D::HALF_GROUPS { 2 } else { 1 }];
                for rows in scaling.as_flattened_mut() {
                    *rows = isa.transpose(*rows);
                }
                for (group, place) in chains.places(link) {
                    put(isa, &codes, scaling, group, &mut strip[place], eighth % 2);
                }
            }
        }
    });
    adapt(set, blocks, D::CODES);
}

/// Writes one group of eight rows to vector number `vector` of its block, with the rows in the lanes.
#[inline(always)]
fn put<I: Quads>(
    isa: I,
    codes: &[[I::Bytes; 8]; CHAINS],
    scaling: &[[[I::Floats; CHAINS]; 2]],
    group: usize,
    block: &mut Block,
    vector: usize,
) {
    for (out, quads) in block.codes.iter_mut().zip(isa.transpose_quads(codes[group])) {
        out.as_chunks_mut().0[vector] = isa.to_byte_array(quads);
    }
    for (out, groups) in block.scaling.as_flattened_mut().iter_mut().zip(scaling.as_flattened()) {
        out.as_chunks_mut().0[vector] = isa.to_array(groups[group]);
    }
}

/// Applies the instruction set's own changes to the layout: unsigned codes, and their order.
fn adapt(set: InstructionSet, blocks: &mut [Block], codes: Codes) {
    #[inline(always)]
    fn adapt<D: LineDots<TOKENS>, const TOKENS: usize>(dots: D, blocks: &mut [Block], codes: Codes) {
        for block in blocks {
            if D::UNSIGNED_CODES && codes == Codes::Signed {
                block.codes.as_flattened_mut().iter_mut().for_each(|code| *code ^= 128);
                for [scales, offsets] in &mut block.scaling {
                    offsets.iter_mut().zip(scales).for_each(|(offset, scale)| *offset -= 128.0 * *scale);
                }
            }
            dots.arrange(&mut block.codes);
        }
    }
    vectorized!(dots set, |dots| adapt(dots, blocks, codes))
}
