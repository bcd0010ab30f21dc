//! The loop order of prefill. A panel of weights is unpacked once, and every token is run against it.
//!
//! A panel is strips of 16 outputs, which lie in the lanes of two vectors, so no sum across lanes is needed. One strip
//! fits the first-level cache. The panel and a batch of tokens fit the second.

use std::ops::Range;

use super::product::Piece;
use crate::kernels::simd::Isa;

pub const STRIP: usize = 16;

/// Tokens that meet one strip before the next strip is taken. A multiple of both kernels' tiles.
const BATCH: usize = 96;

pub trait Panel {
    /// Outputs and inputs in a panel.
    fn size(&self) -> (usize, usize);
    fn unpack(&mut self, outputs: Range<usize>, inputs: Range<usize>);
    /// Multiplies strip number `strip` of the panel by some tokens.
    fn multiply(&self, strip: usize, inputs: Range<usize>, target: Target);
}

/// Where a strip's sums go.
pub struct Target<'a, 'b> {
    piece: &'a mut Piece<'b>,
    /// Which of the piece's tokens.
    pub places: Range<usize>,
    /// Within the piece's outputs.
    outputs: Range<usize>,
    /// The first panel of a row overwrites; later ones add.
    first: bool,
}

impl Target<'_, '_> {
    /// The input row for `place`. Past the end it repeats the last, so that a kernel can always run a whole tile.
    #[inline(always)]
    pub fn token(&self, place: usize) -> usize {
        self.piece.tokens[place.min(self.places.end - 1)]
    }

    #[inline(always)]
    pub fn prefetch<I: Isa>(&mut self, isa: I, place: usize) {
        if place < self.places.end {
            isa.prefetch(self.piece.out(place)[self.outputs.start..].as_ptr().cast());
        }
    }

    #[inline(always)]
    pub fn add<I: Isa>(&mut self, isa: I, place: usize, sums: [I::Floats; 2]) {
        if place >= self.places.end {
            return;
        }
        let out = &mut self.piece.out(place)[self.outputs.clone()];
        if let [low, high] = out.as_chunks_mut::<8>().0 {
            *low = isa.to_array(if self.first { sums[0] } else { isa.add(sums[0], isa.load(low)) });
            *high = isa.to_array(if self.first { sums[1] } else { isa.add(sums[1], isa.load(high)) });
        } else {
            for (out, sum) in out.iter_mut().zip([isa.to_array(sums[0]), isa.to_array(sums[1])].as_flattened()) {
                *out = if self.first { *sum } else { *out + sum };
            }
        }
    }
}

pub fn steps(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

pub fn run(panel: &mut dyn Panel, piece: &mut Piece) {
    let ((height, width), base) = (panel.size(), piece.outputs.start);
    for outputs in steps(piece.outputs.clone(), height) {
        for inputs in steps(0..piece.linear.inputs(), width) {
            panel.unpack(outputs.clone(), inputs.clone());
            for places in steps(0..piece.tokens.len(), BATCH) {
                for (strip, outputs) in steps(outputs.start - base..outputs.end - base, STRIP).enumerate() {
                    let target = Target { piece, places: places.clone(), outputs, first: inputs.start == 0 };
                    panel.multiply(strip, inputs.clone(), target);
                }
            }
        }
    }
}
