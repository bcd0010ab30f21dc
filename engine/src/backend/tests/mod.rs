//! Each operation of each back end, and of each instruction set that this processor has, against the reference. Sizes
//! are ragged on purpose.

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

// These modules use the macros above.
mod attention;
mod products;
mod ring;
mod same_bits;

on_each_target!(
    norms_rope_and_heads_match_the_reference,
    experts_match_the_reference,
    a_single_gate_and_the_soft_cap_match_the_reference,
    the_delta_rule_matches_the_reference_across_steps,
    the_scan_and_its_norm_match_the_reference_across_steps,
    activations_and_clamps_match_the_reference,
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
