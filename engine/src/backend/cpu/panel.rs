//! The loop order of prefill. A panel of weights is unpacked once, and every token is run against it.
//!
//! A panel is made of strips of 16 outputs. The outputs lie in the vector lanes, so no sum across lanes is needed. A
//! panel fits the L2 cache, and a tile of a few tokens stays in L1 while the strips are read.

use std::ops::Range;

use super::product::Piece;
use crate::simd::{Isa, LINE};

pub const STRIP: usize = LINE;

/// The weights of one panel, and where their sums go.
pub struct Panel<'a, 'b> {
    pub piece: &'a mut Piece<'b>,
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

impl Panel<'_, '_> {
    pub fn strips(&self) -> usize {
        self.outputs.len().div_ceil(STRIP)
    }

    #[inline(always)]
    fn out(&mut self, place: usize) -> &mut [f32] {
        let base = self.piece.outputs.start;
        &mut self.piece.out(place)[self.outputs.start - base..self.outputs.end - base]
    }

    #[inline(always)]
    pub fn prefetch<I: Isa>(&mut self, isa: I, places: Range<usize>) {
        for place in places {
            for line in self.out(place).chunks(STRIP) {
                isa.prefetch(line.as_ptr().cast());
            }
        }
    }

    /// Accumulates one token's `sums` into the panel's outputs. Sums past the last output are dropped.
    #[inline(always)]
    pub fn add(&mut self, place: usize, sums: &[f32]) {
        let overwrite = self.inputs.start == 0;
        for (out, sum) in self.out(place).iter_mut().zip(sums) {
            *out = if overwrite { 0.0 } else { *out } + sum;
        }
    }
}

pub fn steps(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Cuts `piece` into panels of at most `height` outputs and `width` inputs.
pub fn for_each(piece: &mut Piece, (height, width): (usize, usize), mut work: impl FnMut(Panel)) {
    for outputs in steps(piece.outputs.clone(), height) {
        for inputs in steps(0..piece.linear.inputs(), width) {
            work(Panel { piece, outputs: outputs.clone(), inputs });
        }
    }
}
