//! The float product at the heart of prefill and attention: a few rows times a strip that is 16 wide.

use half::f16;

use super::panel::STRIP;
use crate::kernels::simd::{Isa, at};

/// The most rows whose sums, with a line of the strip, fit in 16 registers.
pub const ROWS: usize = 6;

pub trait Element: Copy {
    fn widen<I: Isa>(isa: I, values: &[Self; 8]) -> I::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn widen<I: Isa>(isa: I, values: &[Self; 8]) -> I::Floats {
        isa.load(values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen<I: Isa>(isa: I, values: &[Self; 8]) -> I::Floats {
        isa.widen_f16(bytemuck::cast_ref(values))
    }
}

/// `sums[r] += Σ rows[r][k] · strip[k]`
#[inline(always)]
pub fn multiply<I: Isa, E: Element, const R: usize>(
    isa: I,
    mut rows: [&[f32]; R],
    strip: &[[E; STRIP]],
    mut sums: [[I::Floats; 2]; R],
) -> [[I::Floats; 2]; R] {
    for row in &mut rows {
        *row = &row[..strip.len()];
    }
    for (k, line) in strip.iter().enumerate() {
        // The cache is read from memory once for each token, and its strips follow each other.
        if size_of::<E>() == size_of::<f16>() {
            isa.prefetch(line.as_ptr().cast::<u8>().wrapping_add(2048));
        }
        let (low, high) = (E::widen(isa, at(line, 0)), E::widen(isa, at(line, 8)));
        for (row, sums) in rows.iter().zip(&mut sums) {
            let value = isa.splat(row[k]);
            *sums = [isa.mul_add(value, low, sums[0]), isa.mul_add(value, high, sums[1])];
        }
    }
    sums
}
