//! The one order in which every kernel adds up a product, so that a token's result has the same bits in any step.
//!
//! A row's inputs are cut into *sections*. A term is one input for float weights, and one group's exact integer sum for
//! quantized ones. Term `t` of a section joins *chain* `t mod 8`, which adds its terms in order, from zero. The eight
//! chains are added up by [`sum_of_eight`], and then the sections in order, from zero.
//!
//! A row kernel holds a row's chains in the lanes of a vector. A panel kernel holds outputs in its lanes, and takes the
//! chains one after another.

use std::ops::Range;

use crate::simd::{LINE, Lines, sum_of_eight};

pub const CHAINS: usize = 8;
/// The number of inputs in a section. A section of the activations of a few tokens fits the L1 cache.
pub const INTEGER_SECTION: usize = 2048;
pub const FLOAT_SECTION: usize = 768;

/// Where a section's terms lie when a panel stores them chain after chain.
#[derive(Clone, Copy)]
pub struct Chains {
    terms: usize,
}

impl Chains {
    #[inline(always)]
    pub fn of(terms: usize) -> Self {
        Self { terms }
    }

    #[inline(always)]
    fn start(self, chain: usize) -> usize {
        chain * (self.terms / CHAINS) + chain.min(self.terms % CHAINS)
    }

    #[inline(always)]
    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..CHAINS).map(move |chain| self.start(chain)..self.start(chain + 1))
    }

    /// Each chain that has a term number `link`, with the place of that term.
    #[inline(always)]
    pub fn places(self, link: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..CHAINS.min(self.terms - CHAINS * link)).map(move |chain| (chain, self.start(chain) + link))
    }
}

/// Adds up the chains of a line of outputs, as [`Isa::sum`](crate::simd::Isa::sum) does those of one.
#[inline(always)]
pub fn sum_of_chains<L: Lines>(lines: L, chains: &[[f32; LINE]; CHAINS]) -> [f32; LINE] {
    let mut loaded = [lines.splat_line(0.0); CHAINS];
    for (loaded, chain) in loaded.iter_mut().zip(chains) {
        *loaded = lines.load_line(chain);
    }
    lines.line_to_array(sum_of_eight!(loaded, |a, b| lines.add_lines(a, b)))
}
