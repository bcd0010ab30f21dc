//! Products of a few tokens against the reference. Sizes are ragged on purpose.

use fastrand::Rng;

use super::{open, unchecked};
use crate::backend::check::Workload;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::packed::Packing;
use crate::backend::shaders::arguments::MatrixLayout;
use crate::backend::tests::{exact_in_bytes, random, random_vector};
use crate::backend::*;
use crate::weights::formats::tests::{all_formats, assert_close, fitting, random_matrix};
use crate::weights::*;

const F32: Format = Format::Float(FloatType::F32);
const BF16: Format = Format::Float(FloatType::Bf16);
const Q4_K: Format = Format::Blocks(BlockType::Q4K);
const Q6_K: Format = Format::Blocks(BlockType::Q6K);
const Q8_0: Format = Format::Blocks(BlockType::Q8_0);
const EXACT: f32 = 1e-4;
/// The tolerance where values are quantized with loss, such as an MLP's hidden activations.
const ROUNDED: f32 = 2e-2;

/// Runs `$body` with `$backend` as the reference and as `$cuda`, and gives the launches of `matvec`.
macro_rules! compare {
    ($cuda:expr, $tolerance:expr, $what:expr, |$backend:ident| $body:expr) => {{
        let $backend = &Reference;
        let expected: Vec<f32> = $body;
        let $backend = &$cuda;
        $backend.watch().launched.clear();
        assert_close(&$body, &expected, $tolerance, &$what.to_string());
        $backend.watch().launched.iter().filter(|&&name| name == "matvec").count()
    }};
}

fn linear(rng: &mut Rng, format: Format, outputs: usize, inputs: usize) -> Linear {
    let matrix = random_matrix(rng, format, outputs, fitting(format, inputs), None);
    Linear { bias: Some(random_vector(rng, outputs)), ..Linear::new(matrix) }
}

fn int4(group: usize) -> Format {
    Format::Int4(GroupSize::new(group).unwrap(), FloatType::F32)
}

/// A norm, and inputs that are exact in bytes once it has weighted them.
fn normed_inputs(rng: &mut Rng, tokens: usize, width: usize) -> (Norm, Vec<f32>) {
    let weights = random_vector(rng, width).map(|_, it| 1.0 + it / 2.0);
    let x =
        exact_in_bytes(rng, tokens, width).iter().zip(weights.values().iter().cycle()).map(|(x, w)| x / w).collect();
    (Norm { weights, epsilon: 0.01, bias: None }, x)
}

/// Uploads the linears into one buffer, as a model's weights are.
fn upload(cuda: &Cuda, linears: Vec<&Linear>) {
    cuda.upload_weights(&Workload { linears, ..Workload::default() }, &|| false).unwrap();
}

fn project<B: Backend>(backend: &B, x: &[f32], linear: &Linear) -> Vec<f32> {
    let [y] = backend.project(&backend.upload(x, linear.inputs()).unwrap(), [linear]).unwrap();
    backend.download(&y).unwrap()
}

fn launches_for(cuda: &Cuda, rng: &mut Rng, format: Format, [tokens, outputs, inputs]: [usize; 3]) -> usize {
    let linear = linear(rng, format, outputs, inputs);
    let (x, what) = (exact_in_bytes(rng, tokens, linear.inputs()), format!("{format}, {tokens}×{outputs}×{inputs}"));
    compare!(*cuda, EXACT, what, |backend| project(backend, &x, &linear))
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn every_format_multiplies_like_the_reference() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(1);
    for format in all_formats() {
        for shape in [[1, 133, 96], [1, 7, 2336], [1, 41, 768]] {
            assert_eq!(launches_for(&cuda, rng, format, shape), 1, "{format}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn several_tokens_share_the_weights() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(2);
    for format in [Q4_K, Q6_K, Q8_0, BF16, int4(48), Format::BlockFp8] {
        for shape in [[2, 35, 576], [4, 5, 2336], [5, 131, 96], [8, 9, 64]] {
            assert_eq!(launches_for(&cuda, rng, format, shape), 1, "{format}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn rows_may_be_few_or_many_and_short_or_long() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(3);
    let many = 2200 * cuda.stream().device.multiprocessors;
    for (format, shape) in [
        (Q4_K, [1, 1, 256]),
        (Q4_K, [1, 50, 14336]),
        (Q6_K, [1, 50, 14336]),
        (Q8_0, [1, many, 32]),
        (Q8_0, [3, many / 4, 32]),
        (BF16, [1, 3, 16]),
        (BF16, [1, 70, 48]),
        (Format::BlockFp8, [1, 300, 48]),
    ] {
        assert_eq!(launches_for(&cuda, rng, format, shape), 1, "{format} {shape:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn inputs_too_long_for_shared_memory_take_several_launches() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(4);
    for (format, shape) in [(BF16, [1, 3, 61_008]), (Q6_K, [4, 3, 53_248]), (int4(48), [2, 3, 53_280])] {
        assert!(launches_for(&cuda, rng, format, shape) > 1, "{format}");
    }
    // A norm needs the whole row, so tokens then go one by one.
    let (linear, (norm, x)) = (linear(rng, Q4_K, 3, 20_480), normed_inputs(rng, 2, 20_480));
    let launches = compare!(cuda, EXACT, "normed", |backend| {
        let x = backend.upload(&x, 20_480).unwrap();
        backend.download(&backend.norm_project(&Normed::new(&x, &norm), [&linear]).unwrap()[0]).unwrap()
    });
    assert_eq!(launches, 1);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_normed_input_too_long_for_shared_memory_is_normed_first() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(16);
    // The first is the width of SmolVLM's connector, which is too long for Turing. The second is for every GPU.
    for (inputs, tokens) in [(12_288, 1), (12_288, 3), (61_440, 1)] {
        let linear = linear(rng, BF16, 5, inputs);
        let (norm, x) = normed_inputs(rng, tokens, inputs);
        let launches = compare!(cuda, EXACT, format!("{tokens}×{inputs}"), |backend| {
            let x = backend.upload(&x, inputs).unwrap();
            backend.download(&backend.norm_project(&Normed::new(&x, &norm), [&linear]).unwrap()[0]).unwrap()
        });
        assert!(launches > 0 && cuda.new_fallbacks().is_empty(), "{tokens}×{inputs}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_slice_of_rows_keeps_its_scales_and_its_bias() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(5);
    for format in [Q6_K, Q8_0, Format::Blocks(BlockType::Mxfp4), Format::BlockFp8, int4(16)] {
        let linear = linear(rng, format, 150, 160).slice(121..148);
        let x = exact_in_bytes(rng, 1, linear.inputs());
        assert_eq!(compare!(cuda, EXACT, format, |backend| project(backend, &x, &linear)), 1, "{format}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn extreme_codes_and_activations_do_not_saturate() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(6);
    for format in all_formats() {
        for (fill, value) in [(0xFF, 1e20), (0x77, -1e-20), (0x87, -1.0), (0x00, 0.0)] {
            let linear = Linear::new(random_matrix(rng, format, 2, 256, Some(fill)));
            // If all the inputs were equal, some formats' weights would cancel out.
            let x: Vec<_> = (0..256).map(|column| if column < 3 { -value } else { value }).collect();
            compare!(cuda, EXACT, format!("{format} of {fill:x}"), |backend| project(backend, &x, &linear));
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn what_is_not_finite_reaches_all_of_its_tokens_outputs_and_no_others() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(7);
    for format in [Q4_K, Q6_K, Q8_0, BF16] {
        let linear = linear(rng, format, 3, 288);
        for (tokens, bad) in [(1, f32::NAN), (1, f32::INFINITY), (3, f32::NAN), (3, f32::NEG_INFINITY)] {
            let mut x = random(rng, tokens * linear.inputs());
            x[270] = bad;
            let y = project(&cuda, &x, &linear);
            assert!(y.iter().enumerate().all(|(i, value)| value.is_finite() == (i >= 3)), "{format}: {y:?}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn projections_of_a_normed_input_share_a_launch_if_they_have_two_formats() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(8);
    for (formats, expected) in [([Q4_K, Q4_K, Q6_K, Q4_K], 1), ([Q4_K, BF16, Q6_K, Q8_0], 3)] {
        let linears = [0, 1, 2, 3].map(|place| linear(rng, formats[place], [70, 17, 18, 1][place], 512));
        for tokens in [1, 6] {
            let (norm, x) = normed_inputs(rng, tokens, 512);
            let launches = compare!(cuda, EXACT, format!("{formats:?}"), |backend| {
                let x = backend.upload(&x, 512).unwrap();
                let outputs = backend.norm_project(&Normed::new(&x, &norm), linears.each_ref()).unwrap();
                outputs.iter().flat_map(|rows| backend.download(rows).unwrap()).collect::<Vec<_>>()
            });
            assert_eq!(launches, expected);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn each_head_has_its_own_matrix() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(9);
    for (format, tokens) in [(Q8_0, 1), (Q8_0, 3), (BF16, 2)] {
        let whole = linear(rng, format, 5 * 9, 96);
        let heads: Vec<_> = (0..5).map(|head| whole.slice(9 * head..9 * head + 9)).collect();
        upload(&cuda, vec![&whole]);
        let x = exact_in_bytes(rng, tokens * 5, 96);
        let launches = compare!(cuda, EXACT, format, |backend| {
            backend.download(&backend.project_heads(&backend.upload(&x, 5 * 96).unwrap(), &heads).unwrap()).unwrap()
        });
        assert_eq!(launches, 1);
    }
}

/// Gate and up are interleaved if the gating is shifted, and ReLU has no gate, as in the models that have it.
fn mlp(rng: &mut Rng, [gate, up, down]: [Format; 3], gating: Gating, width: usize, hidden: usize) -> Mlp {
    let gate_up = match gating {
        Gating::Shifted { .. } => GateUp::Interleaved(Box::new(linear(rng, gate, 2 * hidden, width))),
        Gating::Relu => GateUp::UpOnly(Box::new(linear(rng, up, hidden, width))),
        _ => GateUp::Separate(Box::new([gate, up].map(|format| linear(rng, format, hidden, width)))),
    };
    Mlp { gate_up, gating, down: linear(rng, down, width, hidden) }
}

const SHIFTED: Gating = Gating::Shifted { alpha: 1.702, limit: 7.0 };

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn an_mlp_and_its_residual_take_two_launches() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(10);
    for (formats, gating, hidden, tolerance) in [
        ([Q4_K, Q4_K, BF16], Gating::Silu, 112, EXACT),
        ([Q4_K, Q6_K, BF16], Gating::Gelu, 48, EXACT),
        ([int4(48), int4(64), BF16], Gating::Sigmoid, 16, EXACT),
        ([BF16; 3], SHIFTED, 80, EXACT),
        ([Q4_K, Q4_K, BF16], Gating::Relu, 48, EXACT),
        ([Q8_0; 3], Gating::Silu, 96, ROUNDED),
    ] {
        let mlp = mlp(rng, formats, gating, 256, hidden);
        for tokens in [1, 5] {
            let (norm, x) = normed_inputs(rng, tokens, 256);
            let launches = compare!(cuda, tolerance, format!("{formats:?}, {tokens} tokens"), |backend| {
                let mut x = backend.upload(&x, 256).unwrap();
                backend.norm_mlp_add(&mut x, &norm, &mlp, 0.7).unwrap();
                backend.download(&x).unwrap()
            });
            assert_eq!(launches, 2);
        }
    }
}

fn experts(rng: &mut Rng, router: Format, formats: [Format; 3], gating: Gating, hidden: usize) -> Experts {
    Experts {
        router: linear(rng, router, 7, 256),
        choice_bias: None,
        output_scales: Some(random_vector(rng, 7)),
        routing: Routing { scoring: Scoring::Softmax, mask: None, chosen: 3, normalize: true, scale: 1.5 },
        mlps: (0..7).map(|_| mlp(rng, formats, gating, 256, hidden)).collect(),
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn experts_are_weighted_and_summed_onto_the_residual() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(11);
    for (formats, gating, hidden, tolerance) in [
        ([Q4_K, Q4_K, BF16], Gating::Silu, 48, EXACT),
        ([Q8_0, Q8_0, BF16], SHIFTED, 32, EXACT),
        ([Q8_0, Q8_0, BF16], Gating::Relu, 48, EXACT),
        ([BF16, BF16, Q8_0], Gating::Silu, 96, ROUNDED),
    ] {
        let experts = experts(rng, F32, formats, gating, hidden);
        upload(&cuda, experts.mlps.iter().flat_map(Mlp::linears).collect());
        for tokens in [1, 3] {
            let (norm, x) = normed_inputs(rng, tokens, 256);
            let launches = compare!(cuda, tolerance, format!("{formats:?}, {tokens} tokens"), |backend| {
                let mut x = backend.upload(&x, 256).unwrap();
                backend.norm_experts_add(&mut x, &norm, &experts, 0.7).unwrap();
                backend.download(&x).unwrap()
            });
            assert_eq!(launches, 3);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_router_does_not_round_its_inputs() {
    let cuda = unchecked();
    let rng = &mut Rng::with_seed(12);
    for (format, tokens) in [(F32, 1), (BF16, 8), (Q6_K, 1), (Q8_0, 2)] {
        let router = linear(rng, format, 33, 2080);
        let x = random(rng, tokens * router.inputs());
        let rows = cuda.upload(&x, router.inputs()).unwrap();
        let product = cuda.linear_product(rows.into(), &router).unwrap();
        let logits = cuda.portable.download(&cuda.matvec_logits(&product).unwrap().unwrap()).unwrap();
        assert_close(&logits, &project(&Reference, &x, &router), 1e-5, &format.to_string());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn what_it_cannot_read_is_reported_and_takes_another_path() {
    let rng = &mut Rng::with_seed(13);
    for (format, inputs, reason) in [(BF16, 40, "no multiple of 16"), (int4(16), 48, "not aligned")] {
        let cuda = open();
        let linear = linear(rng, format, 9, inputs);
        let workload = Workload { linears: vec![&linear], projections: vec![vec![&linear]], ..Workload::default() };
        let failures = cuda.prepare(&workload, &|| false).unwrap();
        let declined = failures.iter().find(|it| it.kernel == "matvec").expect("it is reported");
        assert!(declined.declined && declined.reason.contains(reason), "{declined:?}");
        let x = random(rng, inputs);
        assert_eq!(compare!(cuda, ROUNDED, format, |backend| project(backend, &x, &linear)), 0);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_layout_that_would_be_misread_is_refused() {
    let cuda = open();
    let rng = &mut Rng::with_seed(14);
    type Damage = fn(&mut MatrixLayout);
    let damages: [(Damage, _); 6] = [
        (|it| it.group_size = 0, "its groups are empty"),
        (|it| it.group_size = 8, "its groups are too small"),
        (|it| it.group_size = 32, "its scales are cut short"),
        (|it| it.scales_low += 4, "its scales are cut short"),
        (|it| it.scales_low += 2, "its scales are not aligned"),
        (|it| it.codes_low += 16, "its codes are cut short"),
    ];
    for (damage, reason) in damages {
        let linear = linear(rng, int4(64), 5, 256);
        let group = cuda.portable.group([&linear].into_iter()).unwrap();
        let (packing, stack) = (Packing::of(&group).unwrap(), &group.stacks[0]);
        let mut layout = stack.layouts[0];
        damage(&mut layout);
        assert_eq!(packing.require_readable(&group, stack, &layout), Err(reason));
    }
}
