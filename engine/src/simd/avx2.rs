//! AVX2 with FMA and F16C: Intel from Haswell on, and every AMD Zen.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{GroupDots, Isa, LineDots, Quads, Run, at, eight_times, entry, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

entry!(Avx2, "avx2,fma,f16c");

/// The shuffle and the multipliers that extract eight codes of `bits` bits, from code `first` on, from each 16-byte
/// half. The shuffle picks the two bytes that hold a code, and the multiplier moves the code to the upper byte.
const fn code_windows(bits: usize, first: usize) -> ([u8; 32], [u16; 16]) {
    let (mut sources, mut factors) = ([0; 32], [0; 16]);
    let mut lane = 0;
    while lane < 16 {
        // The upper half is loaded so that it ends with the last code.
        let skipped = if lane < 8 { 0 } else { 16 * bits - 8 * (4 * bits).saturating_sub(16) };
        let bit = (first + lane % 8) * bits + skipped;
        sources[2 * lane] = (bit / 8) as u8;
        sources[2 * lane + 1] = (bit / 8 + 1) as u8 % 16;
        factors[lane] = 1 << (8 - bit % 8);
        lane += 1;
    }
    (sources, factors)
}

impl Avx2 {
    intrinsics! {
        fn eight_bytes(self, bytes: &[u8; 8]) -> __m128i {
            _mm_cvtsi64_si128(i64::from_le_bytes(*bytes))
        }
        fn both_halves(self, bytes: &[u8; 16]) -> __m256i {
            _mm256_broadcastsi128_si256(cast(*bytes))
        }
        fn signed_pairs(self, codes: __m256i, values: __m256i) -> __m256i {
            // The instruction takes one side unsigned, so the codes' signs move to the values.
            _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(values, codes))
        }
        fn add_pairs(self, pairs: __m256i) -> __m256i {
            _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
        }
        fn keep_bits(self, bytes: __m256i, mask: u8) -> __m256i {
            _mm256_and_si256(bytes, _mm256_set1_epi8(mask as i8))
        }
        fn cut_codes(self, halves: __m256i, windows: ([u8; 32], [u16; 16])) -> __m256i {
            _mm256_srli_epi16::<8>(_mm256_mullo_epi16(_mm256_shuffle_epi8(halves, cast(windows.0)), cast(windows.1)))
        }
        fn transpose_fours(self, rows: [__m256; 4]) -> [__m256; 4] {
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm256_shuffle_ps::<0xEE>(ab_low, cd_low),
                _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm256_shuffle_ps::<0xEE>(ab_high, cd_high),
            ]
        }
    }
}

impl Avx2 {
    /// Takes two quads for each even group and two for each odd one, and gives two vectors with a group in each lane.
    #[inline(always)]
    pub(super) fn by_group(self, [even, odd]: [__m256i; 2]) -> [__m256i; 2] {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            [_mm256_blend_epi32::<0xAA>(even, odd), _mm256_shuffle_epi32::<0xB1>(_mm256_blend_epi32::<0x55>(even, odd))]
        }
    }
}

impl Isa for Avx2 {
    type Floats = __m256;
    type Bytes = __m256i;

    #[inline(always)]
    fn load(self, values: &[f32; 8]) -> __m256 {
        cast(*values)
    }
    #[inline(always)]
    fn to_array(self, values: __m256) -> [f32; 8] {
        cast(values)
    }
    #[inline(always)]
    fn widen_f32(self, bytes: &[u8; 32]) -> __m256 {
        cast(*bytes)
    }
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 32]) -> __m256i {
        cast(*bytes)
    }
    #[inline(always)]
    fn to_byte_array(self, bytes: __m256i) -> [u8; 32] {
        cast(bytes)
    }

    intrinsics! {
        fn splat(self, value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(self, a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(self, a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(self, a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(self, a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        // With a NaN, these two instructions return their second operand.
        fn at_least(self, values: __m256, bound: __m256) -> __m256 { _mm256_max_ps(bound, values) }
        fn at_most(self, values: __m256, bound: __m256) -> __m256 { _mm256_min_ps(bound, values) }
        fn abs(self, values: __m256) -> __m256 { _mm256_andnot_ps(_mm256_set1_ps(-0.0), values) }
        fn round(self, values: __m256) -> __m256 {
            _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(values)
        }
        fn power_of_two(self, n: __m256) -> __m256 {
            cast(_mm256_slli_epi32::<23>(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127))))
        }
        fn sum(self, values: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self, values: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn pick(self, values: __m256, lanes: __m256) -> __m256 {
            _mm256_permutevar8x32_ps(values, _mm256_cvttps_epi32(lanes))
        }
        fn transpose(self, rows: [__m256; 8]) -> [__m256; 8] {
            let upper = self.transpose_fours([rows[0], rows[1], rows[2], rows[3]]);
            let lower = self.transpose_fours([rows[4], rows[5], rows[6], rows[7]]);
            let mut columns = rows;
            for i in 0..4 {
                columns[i] = _mm256_permute2f128_ps::<0x20>(upper[i], lower[i]);
                columns[i + 4] = _mm256_permute2f128_ps::<0x31>(upper[i], lower[i]);
            }
            columns
        }
        fn unzip(self, values: [__m256; 2]) -> [__m256; 2] {
            let left = _mm256_permute2f128_ps::<0x20>(values[0], values[1]);
            let right = _mm256_permute2f128_ps::<0x31>(values[0], values[1]);
            [_mm256_shuffle_ps::<0x88>(left, right), _mm256_shuffle_ps::<0xDD>(left, right)]
        }

        fn widen_u8(self, bytes: &[u8; 8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(self.eight_bytes(bytes)))
        }
        fn widen_i8(self, bytes: &[u8; 8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(self.eight_bytes(bytes)))
        }
        fn widen_e4m3(self, bytes: &[u8; 8]) -> __m256 {
            // An e4m3 value that is moved into an f16, with the top exponent bit clear, is 256 times too small.
            let top_exponent_bit = _mm_set1_epi16(0x4000);
            let moved = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(self.eight_bytes(bytes)));
            let halves = _mm_andnot_si128(top_exponent_bit, moved);
            // Only e4m3's NaN carries into the top exponent bit, which makes it an f16 NaN.
            let nan = _mm_and_si128(_mm_add_epi16(halves, _mm_set1_epi16(0x80)), top_exponent_bit);
            _mm256_mul_ps(_mm256_cvtph_ps(_mm_or_si128(halves, nan)), _mm256_set1_ps(256.0))
        }
        fn widen_f16(self, bytes: &[u8; 16]) -> __m256 { _mm256_cvtph_ps(cast(*bytes)) }
        fn widen_bf16(self, bytes: &[u8; 16]) -> __m256 {
            // One shuffle moves each value to the top of its lane.
            let sources = [0x0100u32, 0x0302, 0x0504, 0x0706, 0x0908, 0x0B0A, 0x0D0C, 0x0F0E];
            let sources = _mm256_or_si256(_mm256_slli_epi32::<16>(cast(sources)), _mm256_set1_epi32(0x8080));
            cast(_mm256_shuffle_epi8(self.both_halves(bytes), sources))
        }
        fn splat_f16(self, bytes: &[u8; 2]) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(*bytes))) }

        fn or(self, a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn flip_top_bits(self, bytes: __m256i) -> __m256i { _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN)) }
        fn bits(self, bytes: __m256i, from: usize, width: usize, to: usize) -> __m256i {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from < to { _mm256_sll_epi16(bytes, distance) } else { _mm256_srl_epi16(bytes, distance) };
            self.keep_bits(moved, ((1 << width) - 1) << to)
        }
        fn nibbles(self, bytes: &[u8; 16]) -> __m256i {
            self.keep_bits(_mm256_srlv_epi64(self.both_halves(bytes), _mm256_setr_epi64x(0, 0, 4, 4)), 15)
        }
        fn bit_stream<const BITS: usize>(self, bytes: &[u8]) -> __m256i {
            let halves = match BITS {
                1 => {
                    let sources = _mm256_setr_epi64x(0, 0x0101_0101_0101_0101, 0x0202_0202_0202_0202, 0x0303_0303_0303_0303);
                    let spread = _mm256_shuffle_epi8(_mm256_set1_epi32(quad(bytes, 0)), sources);
                    let own_bit = _mm256_and_si256(spread, cast([0x8040_2010_0804_0201_u64; 4]));
                    return _mm256_min_epu8(own_bit, _mm256_set1_epi8(1));
                }
                4 => {
                    let wide = _mm256_cvtepu8_epi16(cast(*at::<u8, 16>(bytes, 0)));
                    return self.keep_bits(_mm256_or_si256(wide, _mm256_slli_epi16::<4>(wide)), 15);
                }
                8 => return self.load_bytes(at(bytes, 0)),
                2 => _mm256_broadcastq_epi64(self.eight_bytes(at(bytes, 0))),
                3 => {
                    let last = i32::from_le_bytes(*at(bytes, 8));
                    _mm256_broadcastsi128_si256(_mm_insert_epi32::<2>(self.eight_bytes(at(bytes, 0)), last))
                }
                _ => _mm256_set_m128i(cast(*at::<u8, 16>(bytes, 4 * BITS - 16)), cast(*at::<u8, 16>(bytes, 0))),
            };
            let first = self.cut_codes(halves, const { code_windows(BITS, 0) });
            let second = self.cut_codes(halves, const { code_windows(BITS, 8) });
            self.keep_bits(_mm256_packus_epi16(first, second), u8::MAX >> (8 - BITS))
        }
        fn look_up(self, table: &[u8; 16], codes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(self.both_halves(table), codes)
        }

        fn prefetch(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

/// The four bytes from `4 · index` on, as one integer.
#[inline(always)]
pub(super) fn quad(bytes: &[u8], index: usize) -> i32 {
    i32::from_le_bytes(*at(bytes, 4 * index))
}

/// Makes the compiler finish `value` before it goes on. Left to itself, it reorders a tile's products until they no
/// longer fit in the registers.
#[inline]
#[target_feature(enable = "avx")]
pub(super) fn through_a_register(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}

impl Quads for Avx2 {
    #[inline(always)]
    fn transpose_quads(self, rows: [__m256i; 8]) -> [__m256i; 8] {
        cast(self.transpose(cast(rows)))
    }

    intrinsics! {
        fn narrow_to_i8(self, values: [__m256; 4]) -> __m256i {
            let first = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
            let second = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2]), _mm256_cvtps_epi32(values[3]));
            _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
        fn load_halves(self, first: &[u8; 16], second: &[u8; 16]) -> __m256i { _mm256_set_m128i(cast(*second), cast(*first)) }
        fn pair_halves(self, a: __m256i, b: __m256i) -> [__m256i; 2] {
            [_mm256_permute2x128_si256::<0x20>(a, b), _mm256_permute2x128_si256::<0x31>(a, b)]
        }
        fn zip<const BYTES: usize>(self, a: __m256i, b: __m256i) -> [__m256i; 2] {
            match BYTES {
                1 => [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)],
                2 => [_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)],
                4 => [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)],
                _ => [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)],
            }
        }
    }
}

impl GroupDots for Avx2 {
    type Isa = Self;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    intrinsics! {
        fn group_dots(self, codes: &[__m256i], values: &[[u8; 32]], in_a_row: usize) -> __m256 {
            let (mut pairs, mut total) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            eight_times!(|quad| {
                if quad < codes.len() {
                    let values = self.load_bytes(&values[quad]);
                    let products = match in_a_row {
                        1 => self.signed_pairs(codes[quad], values),
                        _ => _mm256_maddubs_epi16(codes[quad], values),
                    };
                    pairs = if quad.is_multiple_of(in_a_row) { products } else { _mm256_add_epi16(pairs, products) };
                    if (quad + 1).is_multiple_of(in_a_row) || quad + 1 == codes.len() {
                        total = _mm256_add_epi32(total, self.add_pairs(pairs));
                    }
                }
            });
            _mm256_cvtepi32_ps(total)
        }
        fn octet_dots(self, nibbles: [__m256i; 4], values: &[[u8; 32]; 8]) -> __m256 {
            let mut pairs = [_mm256_setzero_si256(); 2];
            eight_times!(|index| {
                let codes = self.bits(nibbles[index / 2], index % 2 * 4, 4, 0);
                pairs[index % 2] = _mm256_add_epi16(pairs[index % 2], _mm256_maddubs_epi16(codes, cast(values[index])));
            });
            let [first, second] = self.by_group(pairs);
            _mm256_cvtepi32_ps(self.add_pairs(_mm256_add_epi16(first, second)))
        }
    }
}

impl LineDots<4> for Avx2 {
    type Lines = Self;

    #[inline(always)]
    fn lines(self) -> Self {
        self
    }

    intrinsics! {
        fn line_dots<const IN_A_ROW: usize>(self, runs: &[Run], values: [&[u8]; 4]) -> [[__m256; 2]; 4] {
            let mut pairs = [[_mm256_setzero_si256(); 2]; 4];
            let mut totals = pairs;
            eight_times!(|run| {
                if run < runs.len() {
                    let codes: [__m256i; 2] = cast(runs[run]);
                    for token in 0..4 {
                        let values = _mm256_set1_epi32(quad(values[token], run));
                        for half in 0..2 {
                            let (pairs, total) = (&mut pairs[token][half], &mut totals[token][half]);
                            *pairs = if IN_A_ROW == 1 {
                                self.signed_pairs(codes[half], values)
                            } else if run.is_multiple_of(IN_A_ROW) {
                                through_a_register(_mm256_maddubs_epi16(codes[half], values))
                            } else {
                                through_a_register(_mm256_add_epi16(*pairs, _mm256_maddubs_epi16(codes[half], values)))
                            };
                            if (run + 1).is_multiple_of(IN_A_ROW) {
                                *total = through_a_register(_mm256_add_epi32(*total, self.add_pairs(*pairs)));
                            }
                        }
                    }
                }
            });
            let mut floats = [[self.zero(); 2]; 4];
            for (floats, total) in floats.as_flattened_mut().iter_mut().zip(totals.as_flattened()) {
                *floats = _mm256_cvtepi32_ps(*total);
            }
            floats
        }
    }
}
