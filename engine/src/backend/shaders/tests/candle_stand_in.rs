//! candle's shaders are not emulated. This does what their signatures say, for the threadgroups that were launched, and
//! refuses what their source would get wrong. So it tests our side of the call, and nothing of theirs.

use half::f16;

use super::emulator::Buffer;
use crate::backend::Result;
use crate::backend::metal::CandleKernel;
use crate::backend::shaders::{Binding, Kernel, Launch};
use crate::weights::formats::tests::all_formats;
use crate::weights::{Bytes, Matrix};

struct Arguments<'a>(&'a [Binding<'a, Buffer>]);

impl Arguments<'_> {
    fn bytes(&self, index: usize) -> Vec<u8> {
        match &self.0[index] {
            Binding::Words(words) => bytemuck::cast_slice(words).to_vec(),
            Binding::Buffer(buffer, range) => {
                assert!(range.start.is_multiple_of(8));
                buffer.with_bytes(|bytes| bytes[range.clone()].to_vec())
            }
        }
    }

    /// Reads an argument that was passed by value, and panics unless it has the size of `T`.
    fn value<T: bytemuck::Pod>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(&self.bytes(index))
    }

    fn long(&self, index: usize) -> usize {
        self.value::<u64>(index) as usize
    }

    fn values<T: bytemuck::Pod>(&self, index: usize) -> Vec<T> {
        self.bytes(index).chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }

    fn write<T: bytemuck::Pod>(&self, index: usize, place: usize, value: T) {
        let Binding::Buffer(buffer, range) = &self.0[index] else { panic!("an output is a buffer") };
        let value = bytemuck::bytes_of(&value);
        buffer.change(|bytes| bytes[range.clone()][place * value.len()..][..value.len()].copy_from_slice(value));
    }
}

pub fn run(launch: &Launch<Buffer, CandleKernel>) -> Result<()> {
    let (Kernel::Library(kernel), a) = (launch.kernel, Arguments(&launch.bindings)) else { unreachable!() };
    let [across, down, _] = launch.groups;
    match kernel {
        CandleKernel::Matvec { format, .. } => {
            let (rows, threads) = match format {
                "q3_K" | "q5_K" => (4, 64),
                "q4_K" => (4, 32),
                "q6_K" => (2, 64),
                _ => (8, 64),
            };
            assert_eq!((launch.threads.iter().product::<usize>(), a.0.len()), (threads, 19));
            assert_eq!(([a.long(5), a.long(11)], [17, 18].map(|it| a.value::<u32>(it))), ([1; 2], [1; 2]));
            multiply(&a, format, [across * rows, a.long(3), down], a.long(9), a.long(15));
        }
        CandleKernel::Matmul { format } => {
            assert_eq!((launch.threads, launch.shared_bytes, a.0.len()), ([128, 1, 1], 8192, 17));
            assert_eq!(([a.long(8), a.long(9)], [15, 16].map(|it| a.value::<u32>(it))), ([1, 4], [1; 2]));
            let sizes = [a.long(13).min(64 * down), a.long(3), a.long(14).min(32 * across)];
            assert_eq!(multiply(&a, format, sizes, a.long(10) / 4, a.long(13)), a.long(5));
        }
        CandleKernel::DecodeAttention { width } => {
            assert_eq!((launch.threads, a.value::<f32>(9), a.0.len()), ([1024, 1, 1], 1.0, 10));
            let [sharing, keys] = [4, 5].map(|it| a.value::<u32>(it) as usize);
            for head in 0..down {
                let starts = [head * width, head / sharing * a.long(6), head / sharing * a.long(7), head * width];
                attend(&a, width, starts, [width; 2], keys, a.value(8));
            }
        }
        CandleKernel::PrefillAttention { width, whole_key_blocks, causal } => {
            let (ints, strides) = (a.values::<u32>(4), &a.values::<u64>(4)[8..]);
            let [tokens, keys, sharing, offset] = [3, 4, 5, 14].map(|it| ints[it] as usize);
            let block = if width < 128 { 32 } else { 16 };
            let counts = [tokens / 32, keys.div_ceil(block), tokens / 32, keys / block, 0, keys % block];
            assert_eq!((&ints[8..14], whole_key_blocks), (&counts.map(|it| it as u32)[..], keys % block == 0));
            assert_eq!((launch.threads, strides.len(), 32 * across), ([32, 4, 1], 12, tokens));
            let stride = |which: usize, axis: usize| strides[3 * which + axis] as usize;
            for (head, token) in (0..down).flat_map(|head| (0..tokens).map(move |token| (head, token))) {
                let own = |which| head * stride(which, 1) + token * stride(which, 2);
                let starts = [own(0), head / sharing * stride(1, 1), head / sharing * stride(2, 1), own(3)];
                let seen = if causal { offset + token + 1 } else { keys };
                attend(&a, width, starts, [stride(1, 2), stride(2, 2)], seen, f32::from_bits(ints[6]));
            }
        }
    }
    Ok(())
}

/// Runs a product, and returns the size in bytes of a row of weights.
fn multiply(a: &Arguments, format: &str, [rows, columns, tokens]: [usize; 3], x_stride: usize, stride: usize) -> usize {
    let format = all_formats().into_iter().find(|it| it.to_string().eq_ignore_ascii_case(format)).unwrap();
    let (row_bytes, x) = (format.row_bytes(columns)[0], a.values::<f32>(1));
    let planes = [Bytes::copy_of(&a.bytes(0)[..rows * row_bytes]), Bytes::default(), Bytes::default()];
    for (row, weights) in Matrix::new(format, rows, columns, planes).unwrap().to_floats().chunks(columns).enumerate() {
        for token in 0..tokens {
            let sum: f32 = weights.iter().zip(&x[token * x_stride..][..columns]).map(|(w, x)| w * x).sum();
            a.write(2, token * stride + row, sum);
        }
    }
    row_bytes
}

/// Runs attention for one query. `starts` are the offsets of the query, the keys, the values and the result.
fn attend(a: &Arguments, width: usize, starts: [usize; 4], strides: [usize; 2], keys: usize, scale: f32) {
    let row = |index: usize, start: usize| -> Vec<f32> {
        let Binding::Buffer(buffer, range) = &a.0[index] else { panic!("an input is a buffer") };
        let widen = |bytes: &[u8]| bytemuck::pod_read_unaligned::<f16>(bytes).to_f32();
        buffer.with_bytes(|all| all[range.clone()][2 * start..][..2 * width].chunks(2).map(widen).collect())
    };
    let (query, mut sums, mut total) = (row(0, starts[0]), vec![0.0; width], 0.0);
    for position in 0..keys {
        let score: f32 = row(1, starts[1] + position * strides[0]).iter().zip(&query).map(|(k, q)| k * q).sum();
        let weight = f64::from(scale * score).exp();
        total += weight;
        let values = row(2, starts[2] + position * strides[1]);
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * f64::from(value));
    }
    for (place, sum) in sums.into_iter().enumerate() {
        a.write(3, starts[3] + place, f16::from_f64(sum / total));
    }
}
