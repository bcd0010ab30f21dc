//! Prefill's products work on lines of 16 floats, one for each output: one register of AVX-512, two of AVX2, or four of
//! NEON.

use super::{Isa, at};

pub const LINE: usize = 16;

pub trait Lines: Copy {
    /// The instruction set for all other operations.
    type Isa: Isa;
    type Line: Copy;
    /// How many lines of running sums fit in the registers, beside one input value for each of their rows.
    const SUMS: usize;

    fn isa(self) -> Self::Isa;
    fn splat_line(self, value: f32) -> Self::Line;
    fn load_line(self, values: &[f32; LINE]) -> Self::Line;
    fn widen_f16_line(self, bytes: &[u8; 2 * LINE]) -> Self::Line;
    fn line_to_array(self, line: Self::Line) -> [f32; LINE];
    fn add_lines(self, a: Self::Line, b: Self::Line) -> Self::Line;
    fn mul_lines(self, a: Self::Line, b: Self::Line) -> Self::Line;
    /// `a · b + c`
    fn mul_add_lines(self, a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line;
}

impl<I: Isa> Lines for I {
    type Isa = I;
    type Line = [I::Floats; 2];
    const SUMS: usize = 4;

    #[inline(always)]
    fn isa(self) -> I {
        self
    }
    #[inline(always)]
    fn splat_line(self, value: f32) -> Self::Line {
        [self.splat(value); 2]
    }
    #[inline(always)]
    fn load_line(self, values: &[f32; LINE]) -> Self::Line {
        [self.load(at(values, 0)), self.load(at(values, 8))]
    }
    #[inline(always)]
    fn widen_f16_line(self, bytes: &[u8; 2 * LINE]) -> Self::Line {
        [self.widen_f16(at(bytes, 0)), self.widen_f16(at(bytes, 16))]
    }
    #[inline(always)]
    fn line_to_array(self, line: Self::Line) -> [f32; LINE] {
        bytemuck::cast([self.to_array(line[0]), self.to_array(line[1])])
    }
    #[inline(always)]
    fn add_lines(self, a: Self::Line, b: Self::Line) -> Self::Line {
        [self.add(a[0], b[0]), self.add(a[1], b[1])]
    }
    #[inline(always)]
    fn mul_lines(self, a: Self::Line, b: Self::Line) -> Self::Line {
        [self.mul(a[0], b[0]), self.mul(a[1], b[1])]
    }
    #[inline(always)]
    fn mul_add_lines(self, a: Self::Line, b: Self::Line, c: Self::Line) -> Self::Line {
        [self.mul_add(a[0], b[0], c[0]), self.mul_add(a[1], b[1], c[1])]
    }
}

/// The codes of four consecutive inputs, for each of a line's 16 outputs.
pub type Run = [u8; 4 * LINE];

/// Prefill's byte products, for `TOKENS` tokens at a time.
pub trait LineDots<const TOKENS: usize>: Copy {
    type Lines: Lines;
    /// Whether signed codes must first be made unsigned by adding 128.
    const UNSIGNED_CODES: bool = false;

    fn lines(self) -> Self::Lines;

    /// Puts a group's runs in the order that `line_dots` reads. No code moves to the other half of the group.
    #[inline(always)]
    fn arrange(self, _runs: &mut [Run; 8]) {}

    /// For each token, the dot products of its signed `values` with the weight codes of 16 outputs. Each of the four or
    /// eight `runs` covers four values. `IN_A_ROW` is how many pairs of products a 16-bit sum can hold: see
    /// [`Codes::dots_in_a_row`](crate::weights::formats::Codes::dots_in_a_row).
    fn line_dots<const IN_A_ROW: usize>(
        self,
        runs: &[Run],
        values: [&[u8]; TOKENS],
    ) -> [<Self::Lines as Lines>::Line; TOKENS];
}
