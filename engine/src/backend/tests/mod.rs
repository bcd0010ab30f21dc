//! Each operation of each back end, and of each instruction set that this processor has, against the reference. Sizes
//! are ragged on purpose.

mod same_bits;

use fastrand::Rng;

use super::*;
use crate::simd::{InstructionSet, Isa, vectorized};
use crate::weights::formats::tests::{all_formats, assert_close, fitting, float_bytes, random_matrix};
use crate::weights::*;

const F32: Format = Format::Float(FloatType::F32);

/// An emulator names the sets that it is there for, so that it spends no time on others and cannot pass without them.
fn tested_sets() -> Vec<InstructionSet> {
    let sets = InstructionSet::available();
    let Ok(names) = std::env::var("SCONCE_TEST_SETS") else { return sets };
    names.split(',').map(|name| *sets.iter().find(|set| set.name() == name).expect("the processor has it")).collect()
}

/// The back ends that a test holds to the reference.
#[derive(Clone, Copy)]
enum Target {
    Cpu,
    #[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
    Shaders,
    #[cfg(feature = "cuda")]
    Cuda,
}

/// Runs `$body` with `$backend` as the reference and as each back end of `$target`, and compares the results.
macro_rules! compare {
    ($target:expr, $tolerance:expr, $what:expr, |$backend:ident| $body:expr) => {{
        let $backend = &Reference;
        let expected: Vec<f32> = $body;
        match $target {
            Target::Cpu => {
                for set in tested_sets() {
                    let $backend = &Cpu::new(set, 3).unwrap();
                    assert_close(&$body, &expected, $tolerance, &format!("{} on {}", $what, set.name()));
                }
            }
            #[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
            Target::Shaders => {
                for (path, $backend) in &shaders::tests::basic_and_fast() {
                    assert_close(&$body, &expected, $tolerance, &format!("{} on {path}", $what));
                }
            }
            #[cfg(feature = "cuda")]
            Target::Cuda => {
                let $backend = &cuda::tests::open();
                assert_close(&$body, &expected, $tolerance, &format!("{} on CUDA's portable path", $what));
            }
        }
    }};
}

/// Makes one test of each function for each [`Target`], so that those for absent hardware count as ignored.
macro_rules! on_each_target {
    ($($test:ident),* $(,)?) => {
        mod on_cpu {
            $(#[test]
            fn $test() {
                super::$test(super::Target::Cpu);
            })*
        }

        #[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
        mod on_shaders {
            $(#[test]
            #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
            fn $test() {
                super::$test(super::Target::Shaders);
            })*
        }

        #[cfg(feature = "cuda")]
        mod on_cuda {
            $(#[test]
            #[ignore = "needs an NVIDIA GPU or the simulator"]
            fn $test() {
                super::$test(super::Target::Cuda);
            })*
        }
    };
}

on_each_target!(
    every_format_multiplies_like_the_reference,
    a_product_of_several_panels_multiplies_like_the_reference,
    extreme_codes_and_activations_do_not_saturate,
    a_transposed_matrix_multiplies_like_the_reference,
    reordered_columns_multiply_like_the_reference,
    norms_rope_and_heads_match_the_reference,
    experts_match_the_reference,
    a_single_gate_and_the_soft_cap_match_the_reference,
    the_delta_rule_matches_the_reference_across_steps,
    the_scan_and_its_norm_match_the_reference_across_steps,
    attention_matches_the_reference,
    attention_within_a_view_or_its_windows_matches_the_reference,
    activations_and_clamps_match_the_reference,
    the_indexer_scores_like_the_reference,
);

pub fn random(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

pub fn random_vector(rng: &mut Rng, count: usize) -> Vector {
    Vector::new(FloatType::F32, Bytes::copy_of(&float_bytes(FloatType::F32, random(rng, count).into_iter()))).unwrap()
}

fn random_linear(rng: &mut Rng, outputs: usize, inputs: usize) -> Linear {
    Linear { bias: Some(random_vector(rng, outputs)), ..Linear::new(random_matrix(rng, F32, outputs, inputs, None)) }
}

/// Activations that quantize to bytes without loss: each group of 32 holds whole multiples of one step, and reaches 127
/// steps.
pub fn exact_in_bytes(rng: &mut Rng, tokens: usize, width: usize) -> Vec<f32> {
    let mut values = vec![0.0; tokens * width];
    for group in values.chunks_mut(width).flat_map(|row| row.chunks_mut(32)) {
        let step = 0.01 + rng.f32();
        group.fill_with(|| step * rng.i32(-127..=127) as f32);
        group[rng.usize(..group.len())] = -127.0 * step;
    }
    values
}

fn project<B: Backend>(backend: &B, x: &[f32], linear: &Linear) -> Vec<f32> {
    let [y] = backend.project(&backend.upload(x, linear.inputs()).unwrap(), [linear]).unwrap();
    backend.download(&y).unwrap()
}

fn every_format_multiplies_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(1);
    for format in all_formats() {
        for (tokens, outputs, inputs) in [(1, 131, 1301), (3, 7, 31), (5, 37, 1301), (17, 19, 1301), (101, 19, 290)] {
            let matrix = random_matrix(&mut rng, format, outputs, fitting(format, inputs), None);
            let linear = Linear { bias: Some(random_vector(&mut rng, outputs)), ..Linear::new(matrix) };
            let x = exact_in_bytes(&mut rng, tokens, linear.inputs());
            compare!(target, 1e-4, format!("{format}, {tokens} tokens"), |backend| project(backend, &x, &linear));
        }
    }
}

fn reordered_columns_multiply_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(13);
    for (bits, tokens) in [(Bits::Four, 1), (Bits::Four, 35), (Bits::Eight, 3), (Bits::Eight, 17)] {
        let format = Format::Affine { bits, group: GroupSize::new(64).unwrap(), scales: FloatType::F32 };
        let mut reordered = || {
            let mut positions: Vec<u32> = (0..352).collect();
            rng.shuffle(&mut positions);
            let stored = random_matrix(&mut rng, format, 37, 352, None);
            Linear::new(stored.reordered(Bytes::copy_of(bytemuck::cast_slice(&positions))).unwrap())
        };
        let heads = [reordered(), reordered()];
        let transposed = Linear { transposed: true, ..heads[0].slice(3..35) };
        // These stay exact in bytes however they are grouped.
        let x: Vec<f32> = (0..tokens * 2 * 352).map(|_| if rng.bool() { 0.5 } else { -0.5 }).collect();
        let what = format!("{format}, {tokens} tokens");
        compare!(target, 1e-4, what, |backend| project(backend, &x, &heads[0]));
        compare!(target, 1e-4, what, |backend| project(backend, &x[..tokens * 32], &transposed));
        compare!(target, 1e-4, what, |backend| {
            backend.download(&backend.project_heads(&backend.upload(&x, 2 * 352).unwrap(), &heads).unwrap()).unwrap()
        });
    }
}

fn a_product_of_several_panels_multiplies_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(12);
    for format in [Format::Int8, Format::Blocks(BlockType::Q6K), F32] {
        for (tokens, outputs, inputs) in [(1, 33, 8400), (5, 33, 8400), (17, 33, 8400), (35, 850, 1100)] {
            let linear = Linear::new(random_matrix(&mut rng, format, outputs, fitting(format, inputs), None));
            let x = exact_in_bytes(&mut rng, tokens, linear.inputs());
            compare!(target, 1e-4, format!("{format}, {tokens} tokens"), |backend| project(backend, &x, &linear));
        }
    }
}

fn extreme_codes_and_activations_do_not_saturate(target: Target) {
    let mut rng = Rng::with_seed(2);
    for format in all_formats() {
        for (fill, tokens, value) in [
            (0xFF, 1, 1.0),
            (0xFF, 4, -1.0),
            (0xFF, 17, -1.0),
            (0x77, 4, 1.0),
            (0x77, 17, 1.0),
            (0x80, 1, -1.0),
            (0x80, 4, -1.0),
            (0x80, 17, -1.0),
        ] {
            // In e2m1, 0x80 is two zeros, which would leave nothing to compare with.
            let e2m1 = format.to_string().to_lowercase().ends_with("fp4");
            let fill = if e2m1 && fill == 0x80 { 0x87 } else { fill };
            let linear = Linear::new(random_matrix(&mut rng, format, 9, 256, Some(fill)));
            let x = vec![value; tokens * 256];
            compare!(target, 1e-4, format!("{format} of {fill:x}"), |backend| project(backend, &x, &linear));
        }
    }
}

fn a_transposed_matrix_multiplies_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(3);
    for format in all_formats() {
        let matrix = random_matrix(&mut rng, format, 261, fitting(format, 300), None);
        let linear = Linear { transposed: true, ..Linear::new(matrix) };
        for tokens in [1, 7] {
            let x = random(&mut rng, tokens * 261);
            compare!(target, 1e-5, format, |backend| project(backend, &x, &linear));
        }
    }
}

#[test]
fn rounding_to_bytes_passes_on_what_is_not_finite() {
    let mut rng = Rng::with_seed(4);
    for (format, set) in all_formats().into_iter().flat_map(|it| tested_sets().into_iter().map(move |set| (it, set))) {
        let linear = Linear::new(random_matrix(&mut rng, format, 3, fitting(format, 288), None));
        for (tokens, bad) in [(1, f32::NAN), (1, f32::INFINITY), (4, f32::NAN), (17, f32::NAN), (17, f32::NEG_INFINITY)]
        {
            let mut x = random(&mut rng, tokens * linear.inputs());
            x[270] = bad;
            let y = project(&Cpu::new(set, 1).unwrap(), &x, &linear);
            assert!(y.iter().enumerate().all(|(i, value)| value.is_finite() == (i >= 3)), "{format}: {y:?}");
        }
    }
}

fn project_rounded(set: InstructionSet, x: &[f32], linear: &Linear) -> Vec<f32> {
    let cpu = Cpu::new(set, 3).unwrap();
    let [y] = cpu.project_rounded(&cpu.upload(x, linear.inputs()).unwrap(), [linear]).unwrap();
    cpu.download(&y).unwrap()
}

#[test]
fn rounded_products_are_close_to_the_reference() {
    let mut rng = Rng::with_seed(15);
    for format in all_formats() {
        for (tokens, outputs, inputs) in [(1, 7, 31), (13, 70, 4304), (26, 131, 588)] {
            let matrix = random_matrix(&mut rng, format, outputs, fitting(format, inputs), None);
            let linear = Linear { bias: Some(random_vector(&mut rng, outputs)), ..Linear::new(matrix) };
            let x = exact_in_bytes(&mut rng, tokens, linear.inputs());
            for set in tested_sets() {
                let what = format!("{format}, {tokens} tokens on {}", set.name());
                assert_close(&project_rounded(set, &x, &linear), &project(&Reference, &x, &linear), 5e-4, &what);
            }
        }
    }
}

/// A row's product with itself is the largest sum that words can have.
#[test]
fn rounded_products_neither_overflow_nor_hide_what_is_not_finite() {
    let mut rng = Rng::with_seed(16);
    let mut rows: Vec<Vec<f32>> = (0..40).map(|_| random(&mut rng, 256)).collect();
    rows.extend((1..=256).map(|filled| (0..256).map(|index| if index < filled { -1.0 } else { 0.0 }).collect()));
    for (row, set) in rows.iter().flat_map(|row| tested_sets().into_iter().map(move |set| (row, set))) {
        let planes = [Bytes::copy_of(bytemuck::cast_slice(row)), Bytes::default(), Bytes::default()];
        let linear = Linear::new(Matrix::new(F32, 1, 256, planes).unwrap());
        let x: Vec<f32> =
            [1.0, -1.0, 0.0, f32::NAN, f32::INFINITY].iter().flat_map(|it| row.iter().map(move |x| it * x)).collect();
        let (y, square) = (project_rounded(set, &x, &linear), row.iter().map(|x| x * x).sum::<f32>());
        assert_close(&y[..3], &[square, -square, 0.0], 5e-4, set.name());
        assert!(!y[3].is_finite() && !y[4].is_finite());
    }
}

#[test]
fn exp_is_accurate_and_ends_in_zero() {
    for set in tested_sets() {
        let exp = |x: f32| vectorized!(set, |isa| isa.to_array(isa.exp(isa.splat(x))))[0];
        for x in (-8700..8700).map(|x| x as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}

fn norms_rope_and_heads_match_the_reference(target: Target) {
    let mut rng = Rng::with_seed(5);
    let (x, angles) = (random(&mut rng, 5 * 3 * 22), random(&mut rng, 5 * 18));
    let heads: Vec<_> = (0..3).map(|_| random_linear(&mut rng, 9, 27)).collect();
    for (pairing, width, layer_norm) in
        [(Pairing::Halves, 66, false), (Pairing::Adjacent, 22, false), (Pairing::Halves, 22, true)]
    {
        let bias = layer_norm.then(|| random_vector(&mut rng, width));
        let norm = Norm { weights: random_vector(&mut rng, width), epsilon: 0.01, bias };
        compare!(target, 1e-5, format!("{pairing:?} {width}"), |backend| {
            let x = backend.upload(&x, 66).unwrap();
            let mut y = backend.norm(&x, &norm).unwrap();
            backend.rotate(&mut y, 3, &backend.upload(&angles, 18).unwrap(), pairing).unwrap();
            backend.add(&mut y, &x, 0.7).unwrap();
            let joined = backend.join(&y, &backend.columns(&x, 3, 4..9).unwrap(), 3).unwrap();
            backend.download(&backend.project_heads(&joined, &heads).unwrap()).unwrap()
        });
    }
}

fn experts_match_the_reference(target: Target) {
    let mut rng = Rng::with_seed(6);
    for gating in [
        Gating::Silu,
        Gating::Gelu,
        Gating::Sigmoid,
        Gating::ClippedSilu { limit: 0.5 },
        Gating::Shifted { alpha: 1.702, limit: 0.8 },
        Gating::Relu,
        Gating::Product,
    ] {
        let mlp = |rng: &mut Rng| {
            let gate_up = match gating {
                Gating::Shifted { .. } => GateUp::Interleaved(Box::new(random_linear(rng, 42, 35))),
                Gating::Relu => GateUp::UpOnly(Box::new(random_linear(rng, 21, 35))),
                Gating::Product => {
                    GateUp::Halves(Box::new(Linear { transposed: true, bias: None, ..random_linear(rng, 35, 42) }))
                }
                _ => GateUp::Separate(Box::new([(); 2].map(|()| random_linear(rng, 21, 35)))),
            };
            Mlp { gate_up, gating, down: random_linear(rng, 35, 21) }
        };
        let experts = Experts {
            router: random_linear(&mut rng, 7, 35),
            choice_bias: None,
            output_scales: Some(random_vector(&mut rng, 7)),
            routing: Routing { scoring: Scoring::Softmax, mask: None, chosen: 3, normalize: true, scale: 1.5 },
            mlps: (0..7).map(|_| mlp(&mut rng)).collect(),
        };
        for tokens in [1, 9, 40] {
            let x = random(&mut rng, tokens * 35);
            compare!(target, 1e-5, format!("{gating:?}, {tokens} tokens"), |backend| {
                let x = backend.upload(&x, 35).unwrap();
                backend.download(&backend.experts(&x, &x, &experts).unwrap()).unwrap()
            });
        }
    }
}

fn a_single_gate_and_the_soft_cap_match_the_reference(target: Target) {
    let mut rng = Rng::with_seed(10);
    let (gate, up) = (random(&mut rng, 3), random(&mut rng, 3 * 21));
    compare!(target, 1e-5, "gated and capped", |backend| {
        let mut x = backend
            .gate(backend.upload(&gate, 1).unwrap(), &backend.upload(&up, 21).unwrap(), Gating::Sigmoid)
            .unwrap();
        backend.map(&mut x, Pointwise::Scale(200.0)).unwrap();
        backend.map(&mut x, Pointwise::SoftCap(30.0)).unwrap();
        backend.download(&x).unwrap()
    });
}

fn the_delta_rule_matches_the_reference_across_steps(target: Target) {
    let mut rng = Rng::with_seed(11);
    for (value_width, tiled) in [(9, false), (64, true), (70, false)] {
        let rates = random_vector(&mut rng, 4).map(|_, it| -it.abs());
        let rule = DeltaRule {
            key_heads: 2,
            key_width: 19,
            value_heads: 4,
            value_width,
            tiled,
            rates,
            biases: random_vector(&mut rng, 4),
        };
        let width = 2 * 2 * 19 + 4 * value_width;
        let (x, gates, taps) =
            (random(&mut rng, 20 * width), random(&mut rng, 21 * 4), random_vector(&mut rng, 4 * width));
        let how = Convolution { taps, bias: None, history: 3, silu: true };
        compare!(target, 1e-5, format!("values of {value_width}"), |backend| {
            let zeros = |rows: usize, width: usize| backend.upload(&vec![0.0; rows * width], width).unwrap();
            let (mut earlier, mut memory, mut out) = (zeros(3, width), zeros(4, 19 * value_width), Vec::new());
            for tokens in [0..1, 1..3, 3..19, 19..20] {
                let rows = |all: &[f32], width: usize| {
                    backend.upload(&all[tokens.start * width..tokens.end * width], width).unwrap()
                };
                let qkv = backend.convolve(&rows(&x, width), &how, &mut earlier).unwrap();
                let read = backend.delta(&qkv, [&rows(&gates, 4), &rows(&gates[4..], 4)], &rule, &mut memory).unwrap();
                out.extend(backend.download(&read).unwrap());
            }
            out
        });
    }
}

fn the_scan_and_its_norm_match_the_reference_across_steps(target: Target) {
    let mut rng = Rng::with_seed(16);
    for (head_width, state_size, groups, history) in [(9, 19, 2, 2), (64, 40, 1, 3), (83, 7, 4, 1)] {
        let [rates, biases, skips] = [(); 3].map(|()| random_vector(&mut rng, 4));
        let (rates, biases) = (rates.map(|_, it| -it.abs()), biases.map(|head, it| it - 3.0 * head as f32));
        let scan = Scan { heads: 4, head_width, groups, state_size, rates, biases, skips };
        let width = scan.input_width();
        let (taps, bias) = (random_vector(&mut rng, (history + 1) * width), random_vector(&mut rng, width));
        let how = Convolution { taps, bias: Some(bias), history, silu: groups > 1 };
        let norm = Norm { weights: random_vector(&mut rng, 4 * head_width), epsilon: 1e-3, bias: None };
        let (x, dt) = (random(&mut rng, 12 * width), random(&mut rng, 12 * 4));
        compare!(target, 1e-5, format!("heads of {head_width}"), |backend| {
            let zeros = |rows: usize, width: usize| backend.upload(&vec![0.0; rows * width], width).unwrap();
            let (mut earlier, mut memory, mut out) =
                (zeros(history, width), zeros(4, state_size * head_width), Vec::new());
            for tokens in [0..1, 1..3, 3..11, 11..12] {
                let rows = |all: &[f32], width: usize| {
                    backend.upload(&all[tokens.start * width..tokens.end * width], width).unwrap()
                };
                let xbc = backend.convolve(&rows(&x, width), &how, &mut earlier).unwrap();
                let read = backend.scan(&xbc, &rows(&dt, 4), &scan, &mut memory).unwrap();
                out.extend(backend.download(&backend.group_norm(&read, &norm, groups).unwrap()).unwrap());
            }
            out
        });
    }
}

#[test]
fn only_the_chosen_experts_are_read() {
    // A blank matrix has no bytes to read, and the router's bias rules its expert out.
    let mut rng = Rng::with_seed(7);
    let mlp = |mut linear: Box<dyn FnMut() -> Linear + '_>| Mlp {
        gate_up: GateUp::Separate(Box::new([linear(), linear()])),
        gating: Gating::Silu,
        down: linear(),
    };
    let mlps = vec![mlp(Box::new(|| Linear::new(Matrix::blank(8)))), mlp(Box::new(|| random_linear(&mut rng, 8, 8)))];
    let choice_bias = Vector::new(FloatType::F32, Bytes::copy_of(bytemuck::cast_slice(&[0f32, 9.0])));
    let routing = Routing { scoring: Scoring::Sigmoid, mask: None, chosen: 1, normalize: true, scale: 1.0 };
    let (experts, x) = (
        Experts { router: random_linear(&mut rng, 2, 8), choice_bias, routing, output_scales: None, mlps },
        random(&mut rng, 48),
    );
    let expected = Reference.mlp(&Reference.upload(&x, 8).unwrap(), &experts.mlps[1]).unwrap();
    let cpu = Cpu::new(InstructionSet::best(), 2).unwrap();
    let x = cpu.upload(&x, 8).unwrap();
    let found = cpu.experts(&x, &x, &experts).unwrap();
    assert_close(&cpu.download(&found).unwrap(), &Reference.download(&expected).unwrap(), 1e-5, "the second expert");
}

/// A cache that held other entries, NaN among them, before it was given `keys` and `values` in two steps.
fn refilled<B: Backend>(backend: &B, shape: CacheShape, keys: &[f32], values: &[f32]) -> B::Cache {
    let (key_width, value_width) = (shape.heads * shape.key_width, shape.heads * shape.stored_value_width());
    let length = keys.len() / key_width;
    let mut cache = backend.cache(shape, length + 70).unwrap();
    let stale = vec![f32::NAN; (length + 70) * key_width.max(value_width)];
    for (range, keys, values) in
        [(0..length + 70, &stale[..], &stale[..]), (0..length / 2, keys, values), (length / 2..length, keys, values)]
    {
        let rows =
            |all: &[f32], width: usize| backend.upload(&all[range.start * width..range.end * width], width).unwrap();
        let values = (value_width > 0).then(|| rows(values, value_width));
        backend.store(&mut cache, range.start, &rows(keys, key_width), values.as_ref()).unwrap();
    }
    cache
}

fn attention_matches_the_reference(target: Target) {
    let mut rng = Rng::with_seed(8);
    for trial in 0..40 {
        let (key_width, sharing) = (rng.usize(8..50), [1, 2, 3, 4, 5, 8, 16][trial % 7]);
        let latent = trial % 4 == 3;
        let values = if latent { Values::KeyPrefix(rng.usize(1..key_width)) } else { Values::Own(rng.usize(1..50)) };
        let shape = CacheShape { heads: if latent { 1 } else { rng.usize(1..4) }, key_width, values };
        let (position, tokens) = ([2, 63, 64, 700, 130][trial % 5], [1, 2, 37][trial % 3]);
        let (length, heads) = (position + tokens, shape.heads * sharing);

        let keys = random(&mut rng, length * shape.heads * key_width);
        let values = random(&mut rng, length * shape.heads * shape.stored_value_width());
        let (queries, sinks) = (random(&mut rng, tokens * heads * key_width), random_vector(&mut rng, heads));
        let (scores, sparse) = (random(&mut rng, length), rng.u8(..4) == 0);
        let selection = Selection::best((position..length).map(|last| &scores[..=last]), 9);
        let how = Attend {
            position,
            block: 1,
            two_way_end: if trial % 9 == 2 || trial % 9 == 5 { length } else { 0 },
            scale: 0.9,
            soft_cap: (trial % 6 == 1).then_some(1.5),
            window: [None, Some(1), Some(70), None][rng.usize(..4)].filter(|_| !sparse),
            sinks: rng.bool().then_some(&sinks),
            selection: sparse.then_some(&selection),
        };
        compare!(target, 3e-3, format!("trial {trial}"), |backend| {
            let queries = backend.upload(&queries, heads * key_width).unwrap();
            backend
                .download(&backend.attend(&queries, &refilled(backend, shape, &keys, &values), &how).unwrap())
                .unwrap()
        });
    }
}

/// A tower's heads are 72 wide, and its queries come in chunks that all see the same positions.
fn attention_within_a_view_or_its_windows_matches_the_reference(target: Target) {
    let mut rng = Rng::with_seed(14);
    let (shape, length) = (CacheShape { heads: 2, key_width: 72, values: Values::Own(72) }, 276);
    let (keys, values) = (random(&mut rng, length * 2 * 72), random(&mut rng, length * 2 * 72));
    for (tokens, block, window) in [(37, length, None), (1, length, None), (36, 4, Some(4)), (92, 46, Some(46))] {
        let queries = random(&mut rng, tokens * 2 * 72);
        let position = length - tokens;
        let how = Attend {
            position,
            block,
            two_way_end: 0,
            scale: 0.4,
            soft_cap: None,
            window,
            sinks: None,
            selection: None,
        };
        compare!(target, 3e-3, format!("{tokens} queries in blocks of {block}"), |backend| {
            let (queries, cache) =
                (backend.upload(&queries, 2 * 72).unwrap(), refilled(backend, shape, &keys, &values));
            backend.download(&backend.attend(&queries, &cache, &how).unwrap()).unwrap()
        });
    }
}

fn activations_and_clamps_match_the_reference(target: Target) {
    // The two forms of GELU differ by up to 5e-4, which is far more than is tolerated here.
    let x: Vec<f32> = (-301..302).map(|step| step as f32 / 50.0).chain([-1e4, -60.0, -0.0]).collect();
    let open = Pointwise::Clamp { least: f32::NEG_INFINITY, most: f32::INFINITY };
    for function in [Pointwise::Gelu, Pointwise::ExactGelu, Pointwise::Clamp { least: -0.5, most: 2.0 }, open] {
        compare!(target, 1e-6, format!("{function:?}"), |backend| {
            let mut x = backend.upload(&x, x.len() / 2).unwrap();
            backend.map(&mut x, function).unwrap();
            backend.download(&x).unwrap()
        });
    }
}

fn the_indexer_scores_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(9);
    let shape = CacheShape { heads: 1, key_width: 21, values: Values::Own(0) };
    let (keys, queries, weights) = (random(&mut rng, 150 * 21), random(&mut rng, 3 * 6 * 21), random(&mut rng, 3 * 6));
    compare!(target, 2e-3, "scores", |backend| {
        let (queries, weights) = (backend.upload(&queries, 6 * 21).unwrap(), backend.upload(&weights, 6).unwrap());
        backend.index(&queries, &weights, &refilled(backend, shape, &keys, &[]), 147).unwrap()
    });
}

#[test]
fn a_query_sees_its_window_and_nothing_later() {
    let how = Attend {
        position: 62,
        block: 1,
        two_way_end: 0,
        scale: 1.0,
        soft_cap: None,
        window: Some(4),
        sinks: None,
        selection: None,
    };
    assert_eq!([0, 1, 2].map(|word| how.visible(0, word)), [0b1111 << 59, 0, 0]);
    assert_eq!([0, 1, 2].map(|word| how.visible(3, word)), [0b11 << 62, 0b11, 0]);
    assert_eq!([0, 1, 2].map(|word| Attend { window: None, ..how }.visible(3, word)), [u64::MAX, 0b11, 0]);
    let in_blocks = Attend { position: 32, block: 32, window: None, ..how };
    assert_eq!([0, 31, 32].map(|token| in_blocks.range(token)), [0..64, 0..64, 0..96]);
    let two_way = Attend { two_way_end: 70, ..how };
    assert_eq!([0, 7].map(|token| two_way.range(token)), [59..70, 66..70]);
}
