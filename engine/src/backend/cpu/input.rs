//! Activations as the product kernels read them: f32 for float weights, and quantized to bytes for integer weights.

use super::Cpu;
use super::buffers::Buffer;
use crate::simd::{Quads, at, vectorized};
use crate::weights::formats::{GROUP, SPAN};

/// One span of activations as signed bytes, with a scale for each group. Each group lies in one lane of every field.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct ByteSpan {
    pub codes: [[u8; GROUP]; 8],
    pub scales: [f32; 8],
    /// The sums of the quantized values, which a weight's offset multiplies: of the whole group, then of each half.
    pub sums: [[f32; 8]; 3],
}

// SAFETY: it is `repr(C)` arrays of bytes and floats, which fill six cache lines. So it has no padding, and any
// bits are valid, zeros too.
unsafe impl bytemuck::Zeroable for ByteSpan {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for ByteSpan {}

impl ByteSpan {
    /// Puts the codes in the order that [`octet_dots`](crate::simd::GroupDots::octet_dots) reads.
    #[inline(always)]
    pub fn arrange_in_octets<I: Quads>(&mut self, isa: I) {
        for [first, second] in self.codes.as_chunks_mut().0 {
            let [low, high] = isa.zip::<4>(isa.load_bytes(first), isa.load_bytes(second));
            let [even, odd] = isa.zip::<8>(low, high);
            (*first, *second) = (isa.to_byte_array(even), isa.to_byte_array(odd));
        }
    }
}

pub struct Input<'a> {
    floats: &'a [f32],
    width: usize,
    spans: Buffer,
}

impl<'a> Input<'a> {
    /// The activations are quantized only if some of the weights are `integers`.
    pub fn new(cpu: &Cpu, floats: &'a [f32], width: usize, integers: bool) -> Self {
        let for_each_token = width.div_ceil(SPAN);
        let count = if integers { floats.len() / width * for_each_token } else { 0 };
        let mut spans = cpu.memory.take(count * size_of::<ByteSpan>() / size_of::<f32>());
        cpu.pool.rows(bytemuck::cast_slice_mut(&mut spans), for_each_token, |token, spans: &mut [ByteSpan]| {
            let (whole, rest) = floats[token * width..][..width].as_chunks::<SPAN>();
            let mut last = [0.0; SPAN];
            last[..rest.len()].copy_from_slice(rest);
            vectorized!(tuned cpu.set, |isa| {
                for (index, span) in spans.iter_mut().enumerate() {
                    round(isa, whole.get(index).unwrap_or(&last), span);
                }
            })
        });
        Self { floats, width, spans }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    #[inline]
    pub fn floats(&self, token: usize) -> &[f32] {
        &self.floats[token * self.width..][..self.width]
    }

    #[inline]
    pub fn spans(&self, token: usize) -> &[ByteSpan] {
        let (count, floats) = (self.width.div_ceil(SPAN), size_of::<ByteSpan>() / size_of::<f32>());
        bytemuck::cast_slice(&self.spans[token * count * floats..][..count * floats])
    }

    /// The first span of each of `tokens`, then the second of each, and so on.
    pub fn by_span(&self, tokens: &[usize]) -> Vec<&ByteSpan> {
        let mut spans = Vec::with_capacity(self.width.div_ceil(SPAN) * tokens.len());
        for index in 0..self.width.div_ceil(SPAN) {
            spans.extend(tokens.iter().map(|&token| &self.spans(token)[index]));
        }
        spans
    }
}

#[inline(always)]
fn round<I: Quads>(isa: I, values: &[f32; SPAN], out: &mut ByteSpan) {
    // A byte cannot hold a NaN or an infinity. Either gives NaN when multiplied by zero, and that NaN is passed on in
    // the scales.
    let mut not_finite = isa.zero();
    let mut peaks = [isa.zero(); 8];
    for (index, eight) in values.as_chunks::<8>().0.iter().enumerate() {
        not_finite = isa.mul_add(isa.load(eight), isa.zero(), not_finite);
        peaks[index / 4] = isa.at_least(isa.abs(isa.load(eight)), peaks[index / 4]);
    }
    let mut peak = isa.splat(1e-30);
    for lane in isa.transpose(peaks) {
        peak = isa.at_least(lane, peak);
    }
    let scales = isa.mul_add(peak, isa.splat(1.0 / 127.0), isa.splat(isa.sum(not_finite)));
    let factors = isa.to_array(isa.div(isa.splat(127.0), peak));

    let (mut codes, mut halves) = ([isa.load_bytes(&[0; GROUP]); 8], [[isa.zero(); 8]; 2]);
    for group in 0..8 {
        let mut rounded = [isa.splat(factors[group]); 4];
        for (part, value) in rounded.iter_mut().enumerate() {
            *value = isa.round(isa.mul(isa.load(at(values, GROUP * group + 8 * part)), *value));
        }
        codes[group] = isa.narrow_to_i8(rounded);
        halves[0][group] = isa.add(rounded[0], rounded[1]);
        halves[1][group] = isa.add(rounded[2], rounded[3]);
    }
    for (out, quads) in out.codes.iter_mut().zip(isa.transpose_quads(codes)) {
        *out = isa.to_byte_array(quads);
    }
    let mut sums = [isa.zero(); 2];
    for (sum, half) in sums.iter_mut().zip(halves) {
        for lane in isa.transpose(half) {
            *sum = isa.add(*sum, lane);
        }
    }
    out.scales = isa.to_array(scales);
    for (out, sum) in out.sums.iter_mut().zip([isa.add(sums[0], sums[1]), sums[0], sums[1]]) {
        *out = isa.to_array(isa.mul(sum, scales));
    }
}
