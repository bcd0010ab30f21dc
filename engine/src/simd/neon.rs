//! NEON with the dot-product extension: every Apple chip, and Arm's cores from Cortex-A55 and Neoverse N1 on.
//!
//! Registers are 128 bits wide, so each vector is two of them.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Isa, at, entry, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

entry!(Neon, "neon,dotprod");

pub(super) type Floats = [float32x4_t; 2];
pub(super) type Bytes = [uint8x16_t; 2];

/// Evaluates `$body` for each of a vector's two registers, whose index is `$half`.
macro_rules! both {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half: usize = 0;
                $body
            },
            {
                let $half: usize = 1;
                $body
            },
        ]
    };
}
pub(super) use both;

/// The shuffles and the shifts that extract 16 codes of `bits` bits, starting at byte `first`. A shuffle picks the two
/// bytes that hold a code, and a shift brings the code down.
const fn code_windows(bits: usize, first: usize) -> ([[u8; 16]; 2], [[i16; 8]; 2]) {
    let (mut sources, mut shifts) = ([[0; 16]; 2], [[0; 8]; 2]);
    let mut code = 0;
    while code < 16 {
        let (bit, half, lane) = (8 * first + code * bits, code / 8, code % 8);
        sources[half][2 * lane] = (bit / 8) as u8;
        sources[half][2 * lane + 1] = (bit / 8 + 1) as u8;
        shifts[half][lane] = -((bit % 8) as i16);
        code += 1;
    }
    (sources, shifts)
}

impl Neon {
    intrinsics! {
        fn sixteen_bytes(self, bytes: &[u8; 16]) -> uint8x16_t { vld1q_u8(bytes.as_ptr()) }
        fn eight_bytes(self, bytes: &[u8; 8]) -> uint8x8_t { vld1_u8(bytes.as_ptr()) }
        fn widen_halves(self, halves: uint16x8_t) -> Floats {
            [vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves))), vcvt_high_f32_f16(vreinterpretq_f16_u16(halves))]
        }
        fn cut_codes(self, bytes: uint8x16_t, windows: ([[u8; 16]; 2], [[i16; 8]; 2])) -> uint8x16_t {
            let [low, high] = both!(|half| {
                let pairs = vreinterpretq_u16_u8(vqtbl1q_u8(bytes, self.sixteen_bytes(&windows.0[half])));
                vreinterpretq_u8_u16(vshlq_u16(pairs, vld1q_s16(windows.1[half].as_ptr())))
            });
            vuzp1q_u8(low, high)
        }
        fn transpose_fours(self, rows: [float32x4_t; 4]) -> [float32x4_t; 4] {
            let [a, b] = [vzip1q_f32(rows[0], rows[2]), vzip1q_f32(rows[1], rows[3])];
            let [c, d] = [vzip2q_f32(rows[0], rows[2]), vzip2q_f32(rows[1], rows[3])];
            [vzip1q_f32(a, b), vzip2q_f32(a, b), vzip1q_f32(c, d), vzip2q_f32(c, d)]
        }
    }
}

impl Isa for Neon {
    type Floats = Floats;
    type Bytes = Bytes;

    #[inline(always)]
    fn transpose(self, rows: [Floats; 8]) -> [Floats; 8] {
        let mut columns = rows;
        for side in 0..2 {
            for (half, four) in rows.as_chunks::<4>().0.iter().enumerate() {
                let square = self.transpose_fours([four[0][side], four[1][side], four[2][side], four[3][side]]);
                for index in 0..4 {
                    columns[4 * side + index][half] = square[index];
                }
            }
        }
        columns
    }
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 32]) -> Bytes {
        both!(|i| self.sixteen_bytes(at(bytes, 16 * i)))
    }

    intrinsics! {
        fn splat(self, value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn load(self, values: &[f32; 8]) -> Floats { both!(|i| vld1q_f32(at::<_, 4>(values, 4 * i).as_ptr())) }
        fn to_array(self, values: Floats) -> [f32; 8] { std::mem::transmute(values) }
        fn add(self, a: Floats, b: Floats) -> Floats { both!(|i| vaddq_f32(a[i], b[i])) }
        fn sub(self, a: Floats, b: Floats) -> Floats { both!(|i| vsubq_f32(a[i], b[i])) }
        fn mul(self, a: Floats, b: Floats) -> Floats { both!(|i| vmulq_f32(a[i], b[i])) }
        fn div(self, a: Floats, b: Floats) -> Floats { both!(|i| vdivq_f32(a[i], b[i])) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats { both!(|i| vfmaq_f32(c[i], a[i], b[i])) }
        fn at_least(self, values: Floats, bound: Floats) -> Floats { both!(|i| vmaxq_f32(values[i], bound[i])) }
        fn at_most(self, values: Floats, bound: Floats) -> Floats { both!(|i| vminq_f32(values[i], bound[i])) }
        fn abs(self, values: Floats) -> Floats { both!(|i| vabsq_f32(values[i])) }
        fn round(self, values: Floats) -> Floats { both!(|i| vrndnq_f32(values[i])) }
        fn power_of_two(self, n: Floats) -> Floats {
            both!(|i| vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(vcvtq_s32_f32(n[i]), vdupq_n_s32(127)))))
        }
        fn sum(self, values: Floats) -> f32 {
            let four = vaddq_f32(values[0], values[1]);
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn largest(self, values: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(values[0], values[1])) }
        fn pick(self, values: Floats, lanes: Floats) -> Floats {
            let table = uint8x16x2_t(vreinterpretq_u8_f32(values[0]), vreinterpretq_u8_f32(values[1]));
            both!(|i| {
                let sources = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vcvtq_u32_f32(lanes[i]), 0x0404_0404);
                vreinterpretq_f32_u8(vqtbl2q_u8(table, vreinterpretq_u8_u32(sources)))
            })
        }
        fn unzip(self, values: [Floats; 2]) -> [Floats; 2] {
            [both!(|i| vuzp1q_f32(values[i][0], values[i][1])), both!(|i| vuzp2q_f32(values[i][0], values[i][1]))]
        }

        fn widen_u8(self, bytes: &[u8; 8]) -> Floats {
            let wide = vmovl_u8(self.eight_bytes(bytes));
            [vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))), vcvtq_f32_u32(vmovl_high_u16(wide))]
        }
        fn widen_i8(self, bytes: &[u8; 8]) -> Floats {
            let wide = vmovl_s8(vreinterpret_s8_u8(self.eight_bytes(bytes)));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide))]
        }
        fn widen_e4m3(self, bytes: &[u8; 8]) -> Floats {
            // An e4m3 value that is moved into an f16, with the top exponent bit clear, is 256 times too small.
            let top_exponent_bit = vdupq_n_u16(0x4000);
            let moved = vreinterpretq_u16_s16(vshll_n_s8::<7>(vreinterpret_s8_u8(self.eight_bytes(bytes))));
            let halves = vbicq_u16(moved, top_exponent_bit);
            // Only e4m3's NaN carries into the top exponent bit, which makes it an f16 NaN.
            let nan = vandq_u16(vaddq_u16(halves, vdupq_n_u16(0x80)), top_exponent_bit);
            self.mul(self.widen_halves(vorrq_u16(halves, nan)), self.splat(256.0))
        }
        fn widen_f16(self, bytes: &[u8; 16]) -> Floats { self.widen_halves(vreinterpretq_u16_u8(self.sixteen_bytes(bytes))) }
        fn widen_bf16(self, bytes: &[u8; 16]) -> Floats {
            let halves = vreinterpretq_u16_u8(self.sixteen_bytes(bytes));
            [vreinterpretq_f32_u32(vshll_n_u16::<16>(vget_low_u16(halves))), vreinterpretq_f32_u32(vshll_high_n_u16::<16>(halves))]
        }
        fn widen_f32(self, bytes: &[u8; 32]) -> Floats { both!(|i| vreinterpretq_f32_u8(self.load_bytes(bytes)[i])) }
        fn splat_f16(self, bytes: &[u8; 2]) -> Floats { [self.widen_halves(vdupq_n_u16(u16::from_le_bytes(*bytes)))[0]; 2] }

        fn to_byte_array(self, bytes: Bytes) -> [u8; 32] { std::mem::transmute(bytes) }
        fn or(self, a: Bytes, b: Bytes) -> Bytes { both!(|i| vorrq_u8(a[i], b[i])) }
        fn flip_top_bits(self, bytes: Bytes) -> Bytes { both!(|i| veorq_u8(bytes[i], vdupq_n_u8(128))) }
        fn bits(self, bytes: Bytes, from: usize, width: usize, to: usize) -> Bytes {
            both!(|i| vandq_u8(vshlq_u8(bytes[i], vdupq_n_s8(to as i8 - from as i8)), vdupq_n_u8(((1 << width) - 1) << to)))
        }
        fn nibbles(self, bytes: &[u8; 16]) -> Bytes {
            let packed = self.sixteen_bytes(bytes);
            [vandq_u8(packed, vdupq_n_u8(15)), vshrq_n_u8::<4>(packed)]
        }
        fn bit_stream<const BITS: usize>(self, bytes: &[u8]) -> Bytes {
            let (first, last) = match BITS {
                4 => {
                    let [low, high] = self.nibbles(at(bytes, 0));
                    return [vzip1q_u8(low, high), vzip2q_u8(low, high)];
                }
                8 => return self.load_bytes(at(bytes, 0)),
                ..4 => {
                    let mut all = [0; 16];
                    all[..4 * BITS].copy_from_slice(&bytes[..4 * BITS]);
                    (self.sixteen_bytes(&all), self.sixteen_bytes(&all))
                }
                // The second register is loaded so that it ends with the last code.
                _ => (self.sixteen_bytes(at(bytes, 0)), self.sixteen_bytes(at(bytes, 4 * BITS - 16))),
            };
            let first = self.cut_codes(first, const { code_windows(BITS, 0) });
            let last = self.cut_codes(last, const { code_windows(BITS, 2 * BITS - (4 * BITS).saturating_sub(16)) });
            self.bits([first, last], 0, BITS, 0)
        }
        fn look_up(self, table: &[u8; 16], codes: Bytes) -> Bytes { both!(|i| vqtbl1q_u8(self.sixteen_bytes(table), codes[i])) }

        fn prefetch(self, address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}
