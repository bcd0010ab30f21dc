//! Instruction sets, each described once as an [`Isa`]. Kernels and format dequantizers are generic over it.
//!
//! Generic code only becomes vector instructions if all of it is inlined into [`vectorized!`]. So everything that takes
//! an `Isa` is `#[inline(always)]`, and uses plain loops where a closure could stay a call.

// Where no instruction set is tuned, the integer kernels are compiled to nothing.
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused))]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod lines;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_dots;
mod portable;
mod set;
#[cfg(target_arch = "x86_64")]
mod vnni;
#[cfg(target_arch = "x86_64")]
mod words;

pub use lines::{LINE, LineDots, Lines, Run};
pub use portable::Portable;
pub(crate) use set::vectorized;
pub use set::{Dots, InstructionSet, Vectors};
#[cfg(target_arch = "x86_64")]
pub use words::{Pair, RUN, WordDots};

/// SIMD operations on 256-bit vectors. A value of the implementing type proves that the processor has them.
pub trait Isa: Copy {
    /// Eight floats.
    type Floats: Copy;
    /// Thirty-two bytes, or eight 32-bit integers.
    type Bytes: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; 8]) -> Self::Floats;
    fn to_array(self, values: Self::Floats) -> [f32; 8];
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a · b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The lane-wise maximum. A NaN in `values` stays, here and in `at_most`.
    fn at_least(self, values: Self::Floats, bound: Self::Floats) -> Self::Floats;
    fn at_most(self, values: Self::Floats, bound: Self::Floats) -> Self::Floats;
    fn abs(self, values: Self::Floats) -> Self::Floats;
    /// Rounds to the nearest integer, with ties to even.
    fn round(self, values: Self::Floats) -> Self::Floats;
    /// `2ⁿ` for whole `n` up to 127, and zero for −127.
    fn power_of_two(self, n: Self::Floats) -> Self::Floats;
    /// Adds up the lanes in the order of [`sum_of_eight`].
    fn sum(self, values: Self::Floats) -> f32;
    fn largest(self, values: Self::Floats) -> f32;
    /// Lane `i` becomes lane `⌊lanes[i]⌋` of `values`.
    fn pick(self, values: Self::Floats, lanes: Self::Floats) -> Self::Floats;
    fn transpose(self, rows: [Self::Floats; 8]) -> [Self::Floats; 8];
    /// Splits sixteen values into the even ones and the odd ones.
    fn unzip(self, values: [Self::Floats; 2]) -> [Self::Floats; 2];

    fn widen_u8(self, bytes: &[u8; 8]) -> Self::Floats;
    fn widen_i8(self, bytes: &[u8; 8]) -> Self::Floats;
    fn widen_e4m3(self, bytes: &[u8; 8]) -> Self::Floats;
    fn widen_f16(self, bytes: &[u8; 16]) -> Self::Floats;
    fn widen_bf16(self, bytes: &[u8; 16]) -> Self::Floats;
    fn widen_f32(self, bytes: &[u8; 32]) -> Self::Floats;
    fn splat_f16(self, bytes: &[u8; 2]) -> Self::Floats;

    fn load_bytes(self, bytes: &[u8; 32]) -> Self::Bytes;
    fn to_byte_array(self, bytes: Self::Bytes) -> [u8; 32];
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn flip_top_bits(self, bytes: Self::Bytes) -> Self::Bytes;
    /// In each byte, keeps the `width` bits from bit `from` on, and moves them to bit `to`.
    fn bits(self, bytes: Self::Bytes, from: usize, width: usize, to: usize) -> Self::Bytes;
    /// Unpacks the sixteen low nibbles, followed by the sixteen high ones.
    fn nibbles(self, bytes: &[u8; 16]) -> Self::Bytes;
    /// Unpacks 32 codes of `BITS` bits from the first `4 · BITS` bytes, low bit first.
    fn bit_stream<const BITS: usize>(self, bytes: &[u8]) -> Self::Bytes;
    /// Replaces each code, which must be under 16, by its entry in `table`.
    fn look_up(self, table: &[u8; 16], codes: Self::Bytes) -> Self::Bytes;

    /// Prefetches the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    #[inline(always)]
    fn zero(self) -> Self::Floats {
        self.splat(0.0)
    }

    /// The exponential, with a relative error under 2e-7. It is exactly zero from −88 down, so that a masked score has
    /// no weight at all.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        // ln 2 is split in two parts. The first has so few bits that its product with `n` is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = self.at_most(self.at_least(x, self.splat(-88.0)), self.splat(88.0));
        let n = self.round(self.mul(x, self.splat(std::f32::consts::LOG2_E)));
        let rest = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), x));
        let mut series = self.splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(1.0 / factorial));
        }
        self.mul(series, self.power_of_two(n))
    }
}

/// The operations on quads, which are runs of four bytes, that the integer kernels need. An instruction set without them
/// runs every format through the float kernels.
pub trait Quads: Isa {
    /// Converts whole numbers within ±127 to signed bytes.
    fn narrow_to_i8(self, values: [Self::Floats; 4]) -> Self::Bytes;
    /// Transposes eight rows of eight quads.
    fn transpose_quads(self, rows: [Self::Bytes; 8]) -> [Self::Bytes; 8];
    /// Loads a vector from its two halves.
    fn load_halves(self, first: &[u8; 16], second: &[u8; 16]) -> Self::Bytes;
    /// The first halves of `a` and `b`, and then their second halves.
    fn pair_halves(self, a: Self::Bytes, b: Self::Bytes) -> [Self::Bytes; 2];
    /// Interleaves `a` and `b` in runs of 1, 2, 4 or 8 `BYTES`. Each half of a result comes from the same half of them: the
    /// first result from its first eight bytes, and the second from its last eight.
    fn zip<const BYTES: usize>(self, a: Self::Bytes, b: Self::Bytes) -> [Self::Bytes; 2];
}

/// The byte products of a few tokens, with one group of a span in each lane.
pub trait GroupDots: Copy {
    type Isa: Quads;
    /// Whether signed codes must first be made unsigned by adding 128.
    const UNSIGNED_CODES: bool = false;

    fn isa(self) -> Self::Isa;

    /// Multiplies four or eight vectors of weight `codes` by as many of signed `values`, and sums each lane's quads. For
    /// `in_a_row`, see [`Codes::dots_in_a_row`](crate::weights::formats::Codes::dots_in_a_row).
    fn group_dots(
        self,
        codes: &[<Self::Isa as Isa>::Bytes],
        values: &[[u8; 32]],
        in_a_row: usize,
    ) -> <Self::Isa as Isa>::Floats;

    /// The same sums for a whole span, from [its nibbles](crate::weights::formats::IntegerDequantizer::nibble_octets).
    /// The low nibbles of vector `k` meet vector `2k` of `values`, and the high ones meet vector `2k + 1`.
    fn octet_dots(self, nibbles: [<Self::Isa as Isa>::Bytes; 4], values: &[[u8; 32]; 8]) -> <Self::Isa as Isa>::Floats;
}

/// Defines an instruction set's `enter` method, which runs a closure that is compiled for `$features`.
macro_rules! entry {
    ($set:ty, $features:literal) => {
        impl $set {
            #[inline(always)]
            pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                #[inline(never)]
                fn with_features<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: only the set's `detect` makes a value of this type, after it has found these features.
                unsafe { with_features(body) }
            }
        }
    };
}
use entry;

/// Defines methods whose bodies are intrinsics. Any pointer that a body reads or writes through must be to an array of
/// exactly the size that is accessed.
macro_rules! intrinsics {
    ($(fn $name:ident $(<$(const $constant:ident: usize),+>)? ($this:ident $(, $argument:ident: $kind:ty)* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<$(const $constant: usize),+>)? ($this $(, $argument: $kind)*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and memory is reached as said above.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Repeats `$body` with `$index` a constant from 0 to 7, where a loop might not be unrolled.
macro_rules! eight_times {
    (|$index:ident| $body:block) => {
        $crate::simd::eight_times!($index, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $body:block, $($value:literal)*) => {{
        $({
            let $index: usize = $value;
            $body
        })*
    }};
}
pub(crate) use eight_times;

/// The one order in which eight terms are added up, whether they are the lanes of a vector or vectors themselves.
macro_rules! sum_of_eight {
    ($terms:expr, |$a:ident, $b:ident| $add:expr) => {{
        let mut terms = $terms;
        for distance in [4, 2, 1] {
            for index in 0..distance {
                let ($a, $b) = (terms[index], terms[index + distance]);
                terms[index] = $add;
            }
        }
        terms[0]
    }};
}
pub(crate) use sum_of_eight;

/// The `N` values from `start` on.
#[inline(always)]
pub fn at<T, const N: usize>(values: &[T], start: usize) -> &[T; N] {
    values[start..start + N].try_into().expect("the range has N values")
}
