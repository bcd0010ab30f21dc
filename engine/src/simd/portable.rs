//! Plain Rust for any processor. It is also the definition that the other sets are tested against.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Isa, at, sum_of_eight};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Portable {
    #[inline(never)]
    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }
}

type Floats = [f32; 8];
type Bytes = [u8; 32];

fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = match exponent {
        15 if byte & 7 == 7 => f32::NAN,
        0 => mantissa / 512.0,
        _ => (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7),
    };
    if byte < 128 { magnitude } else { -magnitude }
}

impl Isa for Portable {
    type Floats = Floats;
    type Bytes = Bytes;

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; 8]
    }
    #[inline]
    fn load(self, values: &Floats) -> Floats {
        *values
    }
    #[inline]
    fn to_array(self, values: Floats) -> Floats {
        values
    }
    #[inline]
    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] + b[i])
    }
    #[inline]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] - b[i])
    }
    #[inline]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] * b[i])
    }
    #[inline]
    fn div(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] / b[i])
    }
    #[inline]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|i| a[i] * b[i] + c[i])
    }
    fn at_least(self, values: Floats, bound: Floats) -> Floats {
        from_fn(|i| if bound[i] > values[i] { bound[i] } else { values[i] })
    }
    fn at_most(self, values: Floats, bound: Floats) -> Floats {
        from_fn(|i| if bound[i] < values[i] { bound[i] } else { values[i] })
    }
    fn abs(self, values: Floats) -> Floats {
        values.map(f32::abs)
    }
    fn round(self, values: Floats) -> Floats {
        values.map(f32::round_ties_even)
    }
    fn power_of_two(self, n: Floats) -> Floats {
        n.map(|n| f32::from_bits(((n as i32 + 127) as u32) << 23))
    }
    fn sum(self, values: Floats) -> f32 {
        sum_of_eight!(values, |a, b| a + b)
    }
    fn largest(self, values: Floats) -> f32 {
        values.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
    fn pick(self, values: Floats, lanes: Floats) -> Floats {
        lanes.map(|lane| values[lane as usize % 8])
    }
    fn transpose(self, rows: [Floats; 8]) -> [Floats; 8] {
        from_fn(|column| from_fn(|row| rows[row][column]))
    }
    fn unzip(self, values: [Floats; 2]) -> [Floats; 2] {
        from_fn(|side| from_fn(|i| values.as_flattened()[2 * i + side]))
    }

    fn widen_u8(self, bytes: &[u8; 8]) -> Floats {
        bytes.map(f32::from)
    }
    fn widen_i8(self, bytes: &[u8; 8]) -> Floats {
        bytes.map(|byte| f32::from(byte as i8))
    }
    fn widen_e4m3(self, bytes: &[u8; 8]) -> Floats {
        bytes.map(e4m3)
    }
    fn widen_f16(self, bytes: &[u8; 16]) -> Floats {
        from_fn(|i| f16::from_le_bytes(*at(bytes, 2 * i)).to_f32())
    }
    #[inline]
    fn widen_bf16(self, bytes: &[u8; 16]) -> Floats {
        from_fn(|i| bf16::from_le_bytes(*at(bytes, 2 * i)).to_f32())
    }
    #[inline]
    fn widen_f32(self, bytes: &[u8; 32]) -> Floats {
        from_fn(|i| f32::from_le_bytes(*at(bytes, 4 * i)))
    }
    fn splat_f16(self, bytes: &[u8; 2]) -> Floats {
        [f16::from_le_bytes(*bytes).to_f32(); 8]
    }

    #[inline]
    fn load_bytes(self, bytes: &Bytes) -> Bytes {
        *bytes
    }
    #[inline]
    fn to_byte_array(self, bytes: Bytes) -> Bytes {
        bytes
    }
    #[inline]
    fn or(self, a: Bytes, b: Bytes) -> Bytes {
        from_fn(|i| a[i] | b[i])
    }
    fn flip_top_bits(self, bytes: Bytes) -> Bytes {
        bytes.map(|byte| byte ^ 128)
    }
    #[inline]
    fn bits(self, bytes: Bytes, from: usize, width: usize, to: usize) -> Bytes {
        from_fn(|i| (bytes[i] >> from & ((1 << width) - 1)) << to)
    }
    fn nibbles(self, bytes: &[u8; 16]) -> Bytes {
        bytemuck::cast([bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)])
    }
    fn bit_stream<const BITS: usize>(self, bytes: &[u8]) -> Bytes {
        from_fn(|i| {
            let (first, last) = (i * BITS, (i + 1) * BITS - 1);
            let window = u16::from_le_bytes([bytes[first / 8], bytes[last / 8]]);
            (window >> (first % 8) & ((1 << BITS) - 1)) as u8
        })
    }
    fn look_up(self, table: &[u8; 16], codes: Bytes) -> Bytes {
        codes.map(|code| table[usize::from(code & 15)])
    }

    #[inline]
    fn prefetch(self, _address: *const u8) {}
}
