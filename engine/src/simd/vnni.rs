//! The two sets that multiply and sum bytes in one instruction: AVX-VNNI (Intel from Alder Lake on), and AVX-512 with
//! VNNI (Intel's servers from Cascade Lake on, AMD from Zen 4). All other operations are AVX2's.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::{Avx2, quad, through_a_register};
use super::{GroupDots, Isa, LINE, LineDots, Lines, Run, eight_times, entry, intrinsics};

/// Implements [`GroupDots`] with the set's own encoding of `vpdpbusd` on 256 bits.
macro_rules! group_dots {
    ($set:ty, $instruction:ident) => {
        impl GroupDots for $set {
            type Isa = Avx2;
            const UNSIGNED_CODES: bool = true;

            #[inline(always)]
            fn isa(self) -> Avx2 {
                self.0
            }

            intrinsics! {
                fn group_dots(self, codes: &[__m256i], values: &[[u8; 32]], _in_a_row: usize) -> __m256 {
                    // Two sums halve the wait for each product.
                    let mut totals = [_mm256_setzero_si256(); 2];
                    eight_times!(|quad| {
                        if quad < codes.len() {
                            totals[quad % 2] = $instruction(totals[quad % 2], codes[quad], cast(values[quad]));
                        }
                    });
                    _mm256_cvtepi32_ps(_mm256_add_epi32(totals[0], totals[1]))
                }
                fn octet_dots(self, nibbles: [__m256i; 4], values: &[[u8; 32]; 8]) -> __m256 {
                    let mut totals = [_mm256_setzero_si256(); 2];
                    eight_times!(|index| {
                        let codes = self.0.bits(nibbles[index / 2], index % 2 * 4, 4, 0);
                        totals[index % 2] = $instruction(totals[index % 2], codes, cast(values[index]));
                    });
                    let [first, second] = self.0.by_group(totals);
                    _mm256_cvtepi32_ps(_mm256_add_epi32(first, second))
                }
            }
        }
    };
}

#[derive(Clone, Copy, Debug)]
pub struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avxvnni")).map(Self)
    }
}

entry!(AvxVnni, "avx2,fma,f16c,avxvnni");
group_dots!(AvxVnni, _mm256_dpbusd_avx_epi32);

impl LineDots<6> for AvxVnni {
    type Lines = Avx2;
    const UNSIGNED_CODES: bool = true;

    #[inline(always)]
    fn lines(self) -> Avx2 {
        self.0
    }

    intrinsics! {
        fn line_dots<const IN_A_ROW: usize>(self, runs: &[Run], values: [&[u8]; 6]) -> [[__m256; 2]; 6] {
            let mut totals = [[_mm256_setzero_si256(); 2]; 6];
            eight_times!(|run| {
                if run < runs.len() {
                    let codes: [__m256i; 2] = cast(runs[run]);
                    for (totals, values) in totals.iter_mut().zip(values) {
                        let values = _mm256_set1_epi32(quad(values, run));
                        for (total, codes) in totals.iter_mut().zip(codes) {
                            *total = through_a_register(_mm256_dpbusd_avx_epi32(*total, codes, values));
                        }
                    }
                }
            });
            let mut floats = [[self.0.zero(); 2]; 6];
            for (floats, total) in floats.as_flattened_mut().iter_mut().zip(totals.as_flattened()) {
                *floats = _mm256_cvtepi32_ps(*total);
            }
            floats
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

entry!(Avx512, "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni");
group_dots!(Avx512, _mm256_dpbusd_epi32);

impl Lines for Avx512 {
    type Isa = Avx2;
    type Line = __m512;
    const SUMS: usize = 24;

    #[inline(always)]
    fn isa(self) -> Avx2 {
        self.0
    }

    intrinsics! {
        fn splat_line(self, value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load_line(self, values: &[f32; LINE]) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
        fn widen_f16_line(self, bytes: &[u8; 2 * LINE]) -> __m512 { _mm512_cvtph_ps(cast(*bytes)) }
        fn line_to_array(self, line: __m512) -> [f32; LINE] {
            let mut values = [0.0; LINE];
            _mm512_storeu_ps(values.as_mut_ptr(), line);
            values
        }
        fn add_lines(self, a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul_lines(self, a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add_lines(self, a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
    }
}

impl LineDots<8> for Avx512 {
    type Lines = Self;
    const UNSIGNED_CODES: bool = true;

    #[inline(always)]
    fn lines(self) -> Self {
        self
    }

    intrinsics! {
        fn line_dots<const IN_A_ROW: usize>(self, runs: &[Run], values: [&[u8]; 8]) -> [__m512; 8] {
            let mut totals = [_mm512_setzero_si512(); 8];
            eight_times!(|run| {
                if run < runs.len() {
                    let codes = _mm512_loadu_si512(runs[run].as_ptr().cast());
                    for (total, values) in totals.iter_mut().zip(values) {
                        *total = _mm512_dpbusd_epi32(*total, codes, _mm512_set1_epi32(quad(values, run)));
                    }
                }
            });
            let mut floats = [_mm512_setzero_ps(); 8];
            for (floats, total) in floats.iter_mut().zip(totals) {
                *floats = _mm512_cvtepi32_ps(total);
            }
            floats
        }
    }
}
