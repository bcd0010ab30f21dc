//! candle's shaders are not emulated. This does what their signatures say, for the threadgroups that were launched, and
//! refuses what their source would get wrong. So it tests our side of the call, and nothing of theirs.

use half::f16;

use super::emulator::Buffer;
use crate::backend::Result;
use crate::backend::metal::{AttentionKernel, CandleKernel, ProductKernel};
use crate::backend::shaders::{Binding, Kernel, Launch};
use crate::weights::formats::tests::all_formats;
use crate::weights::{Bytes, Matrix};

struct Arguments<'a>(&'a [Binding<'a, Buffer>]);

impl Arguments<'_> {
    fn bytes(&self, index: usize) -> Vec<u8> {
        match &self.0[index] {
            Binding::Words(words) => bytemuck::cast_slice(words).to_vec(),
            Binding::Buffer(buffer, range) => buffer.with_bytes(|bytes| bytes[range.clone()].to_vec()),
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
    match kernel {
        CandleKernel::Product(kernel) if kernel.routed => routed_product(kernel, launch, &a),
        CandleKernel::Product(kernel) => product(kernel, launch, &a),
        CandleKernel::Attention(kernel) => attention(kernel, launch, &a),
    }
    Ok(())
}

/// The rows that a matvec's threadgroup computes. Its threads and its memory must be what the kernel's source assumes.
fn matvec_rows(format: &str, launch: &Launch<Buffer, CandleKernel>) -> usize {
    let (rows, threads) = match format {
        "q3_K" | "q5_K" | "iq4_nl" | "iq4_xs" => (4, 64),
        "q4_K" => (4, 32),
        "q6_K" => (2, 64),
        "f16" => (1, 32),
        _ => (8, 64),
    };
    let codebook = match format {
        "iq2_xxs" => 2176,
        "iq2_xs" => 4224,
        "iq3_xxs" => 1152,
        "iq3_s" => 2048,
        "iq4_nl" | "iq4_xs" => 128,
        _ => 0,
    };
    assert_eq!(launch.threads.iter().product::<usize>(), threads);
    assert!(launch.shared_bytes >= codebook && launch.shared_bytes.is_multiple_of(16));
    rows
}

fn product(kernel: ProductKernel, launch: &Launch<Buffer, CandleKernel>, a: &Arguments) {
    let ([across, down, _], format) = (launch.groups, kernel.format);
    let (rows, tokens, row_bytes, x_stride, stride) = if kernel.matvec.is_some() {
        assert_eq!((a.0.len(), [a.long(5), a.long(11)], [17, 18].map(|it| a.value::<u32>(it))), (19, [1; 2], [1; 2]));
        assert_eq!(a.long(13), 4 * a.long(9));
        let tokens = if format == "f16" { a.long(10).min(4 * down) } else { down };
        (across * matvec_rows(format, launch), tokens, a.long(7), a.long(9), a.long(15))
    } else {
        assert_eq!((launch.threads, launch.shared_bytes, a.0.len()), ([128, 1, 1], 8192, 17));
        assert_eq!(([a.long(8), a.long(9)], [15, 16].map(|it| a.value::<u32>(it))), ([1, 4], [1; 2]));
        (a.long(13).min(64 * down), a.long(14).min(32 * across), a.long(5), a.long(10) / 4, a.long(13))
    };
    let places: Vec<_> = (0..tokens).map(|token| (token * x_stride, token * stride)).collect();
    multiply(a, format, 0, [rows, a.long(3), row_bytes], &places);
}

fn routed_product(kernel: ProductKernel, launch: &Launch<Buffer, CandleKernel>, a: &Arguments) {
    let [across, down, deep] = launch.groups;
    let [chosen, _, id_stride, columns, rows, experts, _, row_bytes, stride] = std::array::from_fn(|it| a.long(4 + it));
    let [inputs, input_rows, _, _, _, slot_bytes, token_bytes, outputs, output_rows, _] =
        std::array::from_fn(|index| a.long(13 + index));
    assert_eq!((a.0.len(), down, rows, inputs), (23, 1, outputs, columns));
    let (rows, slots) = (across * matvec_rows(kernel.format, launch), deep);
    let ids = a.values::<u32>(3);
    for expert in 0..experts {
        let slots = (0..slots).map(|slot| (slot / chosen, slot % chosen));
        let places: Vec<_> = slots
            .filter(|(token, place)| ids[token * id_stride / 4 + place] as usize == expert)
            .map(|(token, place)| {
                ((token * token_bytes + place % input_rows * slot_bytes) / 4, (token * output_rows + place) * outputs)
            })
            .collect();
        assert!((expert * stride).is_multiple_of(8));
        multiply(a, kernel.format, expert * stride, [rows, columns, row_bytes], &places);
    }
}

fn attention(kernel: AttentionKernel, launch: &Launch<Buffer, CandleKernel>, a: &Arguments) {
    let [across, down, _] = launch.groups;
    match kernel {
        AttentionKernel::Decode { width } => {
            assert_eq!((launch.threads, a.value::<f32>(9), a.0.len()), ([1024, 1, 1], 1.0, 10));
            let [sharing, keys] = [4, 5].map(|it| a.value::<u32>(it) as usize);
            for head in 0..down {
                let starts = [head * width, head / sharing * a.long(6), head / sharing * a.long(7), head * width];
                attend(a, width, starts, [width; 2], keys, a.value(8));
            }
        }
        AttentionKernel::Prefill { width, whole_key_blocks, causal } => {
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
                attend(a, width, starts, [stride(1, 2), stride(2, 2)], seen, f32::from_bits(ints[6]));
            }
        }
    }
}

/// Multiplies by the matrix that starts at byte `start`. `places` are the offsets of each slot's inputs and outputs.
fn multiply(
    a: &Arguments,
    format: &str,
    start: usize,
    [rows, columns, row_bytes]: [usize; 3],
    places: &[(usize, usize)],
) {
    let format = all_formats().into_iter().find(|it| it.to_string().eq_ignore_ascii_case(format)).unwrap();
    assert_eq!(row_bytes, format.row_bytes(columns)[0]);
    let Binding::Buffer(buffer, range) = &a.0[0] else { panic!("the weights are a buffer") };
    assert!(range.start.is_multiple_of(8));
    let codes = buffer.with_bytes(|all| Bytes::copy_of(&all[range.clone()][start..][..rows * row_bytes]));
    let (matrix, x) =
        (Matrix::new(format, rows, columns, [codes, Bytes::default(), Bytes::default()]), a.values::<f32>(1));
    for (row, weights) in matrix.unwrap().to_floats().chunks(columns).enumerate() {
        for &(inputs, outputs) in places {
            let sum: f32 = weights.iter().zip(&x[inputs..][..columns]).map(|(w, x)| w * x).sum();
            a.write(2, outputs + row, sum);
        }
    }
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
