//! Products of 16-bit integers, of which x86 does twice as many in a cycle as of floats.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::{Avx2, through_a_register};
use super::vnni::{Avx512, AvxVnni};
use super::{Isa, LINE, Lines, eight_times, intrinsics};

/// Two consecutive 16-bit integers.
pub type Pair = i32;
/// The number of pairs that one turn of a loop takes.
pub const RUN: usize = 4;

/// The products of words, for `TOKENS` tokens at a time.
pub trait WordDots<const TOKENS: usize>: Copy {
    type Lines: Lines;

    fn lines(self) -> Self::Lines;

    /// For each token, the dot products of its `values` with the `weights` of 16 outputs, which have a line for each pair
    /// of inputs. Each sum must fit 32 bits.
    fn word_dots(
        self,
        weights: &[[[Pair; LINE]; RUN]],
        values: [&[[Pair; RUN]]; TOKENS],
    ) -> [<Self::Lines as Lines>::Line; TOKENS];
}

/// Implements [`WordDots`] on 256 bits. `$add` adds the products of `$a` and `$b` to `$sum`.
macro_rules! word_dots {
    ($set:ty, $tokens:literal, |$this:ident| $lines:expr, |$sum:ident, $a:ident, $b:ident| $add:expr) => {
        impl WordDots<$tokens> for $set {
            type Lines = Avx2;

            #[inline(always)]
            fn lines(self) -> Avx2 {
                let $this = self;
                $lines
            }

            intrinsics! {
                fn word_dots(self, weights: &[[[Pair; LINE]; RUN]], values: [&[[Pair; RUN]]; $tokens]) -> [[__m256; 2]; $tokens] {
                    let mut sums = [[_mm256_setzero_si256(); 2]; $tokens];
                    let values = cut(values, weights.len());
                    for (run, lines) in weights.iter().enumerate() {
                        eight_times!(|pair| {
                            if pair < RUN {
                                let halves: [__m256i; 2] = cast(lines[pair]);
                                for token in 0..$tokens {
                                    let $b = _mm256_set1_epi32(values[token][run][pair]);
                                    for half in 0..2 {
                                        let ($sum, $a) = (sums[token][half], halves[half]);
                                        sums[token][half] = through_a_register($add);
                                    }
                                }
                            }
                        });
                    }
                    let mut floats = [[WordDots::lines(self).zero(); 2]; $tokens];
                    for (floats, sum) in floats.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                        *floats = _mm256_cvtepi32_ps(*sum);
                    }
                    floats
                }
            }
        }
    };
}

// AVX2 needs registers for the products too, so it has room for one token fewer.
word_dots!(Avx2, 5, |set| set, |sum, a, b| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)));
word_dots!(AvxVnni, 6, |set| super::LineDots::lines(set), |sum, a, b| _mm256_dpwssd_avx_epi32(sum, a, b));

impl WordDots<12> for Avx512 {
    type Lines = Self;

    #[inline(always)]
    fn lines(self) -> Self {
        self
    }

    intrinsics! {
        fn word_dots(self, weights: &[[[Pair; LINE]; RUN]], values: [&[[Pair; RUN]]; 12]) -> [__m512; 12] {
            let mut sums = [_mm512_setzero_si512(); 12];
            let values = cut(values, weights.len());
            for (run, lines) in weights.iter().enumerate() {
                for (pair, line) in lines.iter().enumerate() {
                    let line = _mm512_loadu_si512(line.as_ptr().cast());
                    for token in 0..12 {
                        sums[token] = _mm512_dpwssd_epi32(sums[token], line, _mm512_set1_epi32(values[token][run][pair]));
                    }
                }
            }
            let mut floats = [_mm512_setzero_ps(); 12];
            for (floats, sum) in floats.iter_mut().zip(sums) {
                *floats = _mm512_cvtepi32_ps(sum);
            }
            floats
        }
    }
}

/// Cuts each slice to `length`, so that a loop over that length needs no checks of bounds.
#[inline(always)]
fn cut<const N: usize>(mut slices: [&[[Pair; RUN]]; N], length: usize) -> [&[[Pair; RUN]]; N] {
    for slice in &mut slices {
        *slice = &slice[..length];
    }
    slices
}
