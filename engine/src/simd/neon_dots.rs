//! Byte products on NEON: `sdot`, and `smmla` where i8mm exists. Rust has no stable intrinsics for either.
//!
//! Both instructions take signed operands. An unsigned code under 64 is the same byte when read as signed.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::neon::{Bytes, Floats, Neon, both};
use super::{GroupDots, Isa, LineDots, Quads, Run, at, eight_times, entry, intrinsics};

/// Defines a function that runs one instruction, which adds products of `a` and `b` to `sums`.
macro_rules! product {
    ($(#[doc = $doc:literal])* $name:ident $(<$lane:ident>)?, $feature:literal, $instruction:literal) => {
        $(#[doc = $doc])*
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name $(<const $lane: usize>)? (mut sums: int32x4_t, a: uint8x16_t, b: uint8x16_t) -> int32x4_t {
            // SAFETY: the function has the instruction's feature, and it touches only these registers.
            unsafe {
                asm!($instruction, inout(vreg) sums, in(vreg) a, in(vreg) b, $(const $lane,)? options(pure, nomem, nostack));
            }
            sums
        }
    };
}

product!(
    /// The dot product of each four bytes of `a` with the same four of `b`.
    dot, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b"
);
product!(
    /// The dot product of each four bytes of `a` with the four bytes in lane `LANE` of `b`.
    dot_by_lane<LANE>, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]"
);
product!(
    /// A 2×2 matrix product: each eight bytes of `a` with each eight of `b`.
    two_by_two, "i8mm", "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b"
);

/// Loads the sixteen bytes from `16 · index` on.
#[inline(always)]
fn register(bytes: &[u8], index: usize) -> uint8x16_t {
    // SAFETY: every processor of this architecture has NEON, and the array is as long as the register.
    unsafe { vld1q_u8(at::<_, 16>(bytes, 16 * index).as_ptr()) }
}

impl Quads for Neon {
    #[inline(always)]
    fn load_halves(self, first: &[u8; 16], second: &[u8; 16]) -> Bytes {
        [register(first, 0), register(second, 0)]
    }
    #[inline(always)]
    fn pair_halves(self, a: Bytes, b: Bytes) -> [Bytes; 2] {
        [[a[0], b[0]], [a[1], b[1]]]
    }

    intrinsics! {
        fn narrow_to_i8(self, values: [Floats; 4]) -> Bytes {
            both!(|i| {
                let [low, high] = both!(|part| {
                    let [low, high] = both!(|half| vreinterpretq_u16_s32(vcvtq_s32_f32(values[2 * i + part][half])));
                    vreinterpretq_u8_u16(vuzp1q_u16(low, high))
                });
                vuzp1q_u8(low, high)
            })
        }
        fn transpose_quads(self, rows: [Bytes; 8]) -> [Bytes; 8] {
            std::mem::transmute(self.transpose(std::mem::transmute::<[Bytes; 8], [Floats; 8]>(rows)))
        }
        fn zip<const BYTES: usize>(self, a: Bytes, b: Bytes) -> [Bytes; 2] {
            let [first, second] = both!(|i| match BYTES {
                1 => [vzip1q_u8(a[i], b[i]), vzip2q_u8(a[i], b[i])],
                2 => {
                    let (a, b) = (vreinterpretq_u16_u8(a[i]), vreinterpretq_u16_u8(b[i]));
                    [vreinterpretq_u8_u16(vzip1q_u16(a, b)), vreinterpretq_u8_u16(vzip2q_u16(a, b))]
                }
                8 => [vcombine_u8(vget_low_u8(a[i]), vget_low_u8(b[i])), vcombine_u8(vget_high_u8(a[i]), vget_high_u8(b[i]))],
                _ => {
                    let (a, b) = (vreinterpretq_u32_u8(a[i]), vreinterpretq_u32_u8(b[i]));
                    [vreinterpretq_u8_u32(vzip1q_u32(a, b)), vreinterpretq_u8_u32(vzip2q_u32(a, b))]
                }
            });
            self.pair_halves(first, second)
        }
    }
}

impl GroupDots for Neon {
    type Isa = Self;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    intrinsics! {
        fn group_dots(self, codes: &[Bytes], values: &[[u8; 32]], _in_a_row: usize) -> Floats {
            let mut totals = [vdupq_n_s32(0); 2];
            eight_times!(|quad| {
                if quad < codes.len() {
                    totals = both!(|i| dot(totals[i], codes[quad][i], register(&values[quad], i)));
                }
            });
            both!(|i| vcvtq_f32_s32(totals[i]))
        }
        fn octet_dots(self, nibbles: [Bytes; 4], values: &[[u8; 32]; 8]) -> Floats {
            let mut totals = [[vdupq_n_s32(0); 2]; 2];
            eight_times!(|index| {
                let codes = self.bits(nibbles[index / 2], index % 2 * 4, 4, 0);
                totals[index % 2] = both!(|i| dot(totals[index % 2][i], codes[i], register(&values[index], i)));
            });
            let [even, odd] = totals;
            both!(|i| vcvtq_f32_s32(vaddq_s32(vtrn1q_s32(even[i], odd[i]), vtrn2q_s32(even[i], odd[i]))))
        }
    }
}

impl LineDots<4> for Neon {
    type Lines = Self;

    #[inline(always)]
    fn lines(self) -> Self {
        self
    }

    intrinsics! {
        fn line_dots<const IN_A_ROW: usize>(self, runs: &[Run], values: [&[u8]; 4]) -> [[Floats; 2]; 4] {
            let mut totals = [[vdupq_n_s32(0); 4]; 4];
            for (index, runs) in runs.as_chunks::<4>().0.iter().enumerate() {
                for quarter in 0..4 {
                    for (totals, values) in totals.iter_mut().zip(values) {
                        let (total, values) = (&mut totals[quarter], register(values, index));
                        *total = dot_by_lane::<0>(*total, register(&runs[0], quarter), values);
                        *total = dot_by_lane::<1>(*total, register(&runs[1], quarter), values);
                        *total = dot_by_lane::<2>(*total, register(&runs[2], quarter), values);
                        *total = dot_by_lane::<3>(*total, register(&runs[3], quarter), values);
                    }
                }
            }
            let mut floats = [[self.zero(); 2]; 4];
            for (floats, totals) in floats.iter_mut().zip(totals) {
                *floats = both!(|i| both!(|half| vcvtq_f32_s32(totals[2 * i + half])));
            }
            floats
        }
    }
}

/// The i8mm extension: Apple's chips from the M2 on, and Arm's cores from Cortex-A510 and Neoverse V1.
#[derive(Clone, Copy, Debug)]
pub struct I8mm(Neon);

impl I8mm {
    pub fn detect() -> Option<Self> {
        Neon::detect().filter(|_| is_aarch64_feature_detected!("i8mm")).map(Self)
    }

    intrinsics! {
        fn first_and_second_eights(self, a: uint8x16_t, b: uint8x16_t) -> Bytes {
            [vcombine_u8(vget_low_u8(a), vget_low_u8(b)), vcombine_u8(vget_high_u8(a), vget_high_u8(b))]
        }
    }
}

entry!(I8mm, "neon,dotprod,i8mm");

impl LineDots<4> for I8mm {
    type Lines = Neon;

    #[inline(always)]
    fn lines(self) -> Neon {
        self.0
    }

    intrinsics! {
        fn arrange(self, runs: &mut [Run; 8]) {
            // Two runs are interleaved, so that each output has eight consecutive codes.
            for pair in runs.as_chunks_mut::<2>().0 {
                let mut joined = [[0; 32]; 4];
                for (quarter, joined) in joined.iter_mut().enumerate() {
                    let [a, b] = both!(|run| vreinterpretq_u32_u8(register(&pair[run], quarter)));
                    *joined = self.0.to_byte_array([vreinterpretq_u8_u32(vzip1q_u32(a, b)), vreinterpretq_u8_u32(vzip2q_u32(a, b))]);
                }
                *pair = bytemuck::cast(joined);
            }
        }
        fn line_dots<const IN_A_ROW: usize>(self, runs: &[Run], values: [&[u8]; 4]) -> [[Floats; 2]; 4] {
            // There is one accumulator for each pair of tokens and pair of outputs.
            let mut totals = [[vdupq_n_s32(0); 8]; 2];
            for (index, runs) in runs.as_chunks::<4>().0.iter().enumerate() {
                let values = both!(|pair| {
                    self.first_and_second_eights(register(values[2 * pair], index), register(values[2 * pair + 1], index))
                });
                for eight in 0..2 {
                    for outputs in 0..8 {
                        let codes = register(runs.as_flattened(), 8 * eight + outputs);
                        for (totals, values) in totals.iter_mut().zip(values) {
                            totals[outputs] = two_by_two(totals[outputs], values[eight], codes);
                        }
                    }
                }
            }
            let mut floats = [[self.0.zero(); 2]; 4];
            for (floats, totals) in floats.as_chunks_mut::<2>().0.iter_mut().zip(totals) {
                for quarter in 0..4 {
                    let [a, b] = both!(|i| vreinterpretq_u8_s32(totals[2 * quarter + i]));
                    for (floats, sums) in floats.iter_mut().zip(self.first_and_second_eights(a, b)) {
                        floats[quarter / 2][quarter % 2] = vcvtq_f32_s32(vreinterpretq_s32_u8(sums));
                    }
                }
            }
            floats
        }
    }
}
