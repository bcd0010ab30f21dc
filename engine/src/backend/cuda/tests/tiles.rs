//! Products of many tokens, against the reference. While nothing is checked, a step of [`LONG`] tokens goes to cuBLAS.

use fastrand::Rng;

use super::{open, unchecked};
use crate::backend::check::{Random, Workload};
use crate::backend::cuda::{Cuda, tiles};
use crate::backend::*;
use crate::weights::formats::tests::{all_formats, assert_close, fitting, float_bytes, random_matrix};
use crate::weights::*;

const LONG: usize = tiles::PROBED_TOKENS[2];
const FUSED: &str = "multiply_on_tensor_cores";
/// The allowed errors, as shares of a token's largest output.
const F16_ERROR: f32 = 2e-3;
const BF16_ERROR: f32 = 1.5e-2;

const F32: Format = Format::Float(FloatType::F32);
const BF16: Format = Format::Float(FloatType::Bf16);
const Q8: Format = Format::Blocks(BlockType::Q8_0);

fn seeded(seed: u64) -> Random {
    Random(Rng::with_seed(seed))
}

fn linear(random: &mut Random, format: Format, outputs: usize, inputs: usize) -> Linear {
    let matrix = random_matrix(&mut random.0, format, outputs, fitting(format, inputs), None);
    Linear { bias: Some(random.vector(outputs).unwrap()), ..Linear::new(matrix) }
}

fn transposed(random: &mut Random, format: Format, outputs: usize, inputs: usize) -> Linear {
    let matrix = random_matrix(&mut random.0, format, inputs, fitting(format, outputs), None);
    Linear { bias: Some(random.vector(matrix.columns()).unwrap()), transposed: true, matrix }
}

/// `count` linears that lie in one buffer, as a layer's heads or experts do.
fn stacked(cuda: &Cuda, whole: Linear, count: usize) -> Vec<Linear> {
    cuda.portable.locate(&whole.matrix.planes()[0]).unwrap();
    let each = whole.matrix.rows() / count;
    let part = |rows| match whole.transposed {
        true => Linear { matrix: whole.matrix.slice(rows), ..whole.clone() },
        false => whole.slice(rows),
    };
    (0..count).map(|index| part(index * each..(index + 1) * each)).collect()
}

#[derive(Clone, Copy)]
enum Work<'a> {
    Linear(&'a Linear),
    Three(&'a [Linear; 3]),
    Heads(&'a [Linear]),
    Mlp(&'a Mlp),
    Experts(&'a Experts),
}

#[derive(Clone, Copy)]
struct Case<'a> {
    work: Work<'a>,
    x: &'a [f32],
    tokens: usize,
    norm: Option<&'a Norm>,
    /// The rows that the result is added to.
    residual: Option<&'a [f32]>,
}

impl<'a> Case<'a> {
    fn new(work: Work<'a>, x: &'a [f32], tokens: usize) -> Self {
        Self { work, x, tokens, norm: None, residual: None }
    }

    fn run<B: Backend>(self, backend: &B) -> Result<Vec<f32>> {
        let upload = |values: &[f32]| backend.upload(values, values.len() / self.tokens);
        let x = upload(self.x)?;
        let normed = self.norm.map(|norm| Normed::new(&x, norm));
        let join = |[a, b, c]: [B::Rows; 3]| backend.join(&backend.join(&a, &b, 1)?, &c, 1);
        let y = match (self.work, &normed, self.residual.map(upload).transpose()?) {
            (Work::Linear(linear), None, None) => backend.project(&x, [linear]).map(|[y]| y)?,
            (Work::Linear(linear), Some(x), None) => backend.norm_project(x, [linear]).map(|[y]| y)?,
            (Work::Linear(linear), None, Some(mut sum)) => {
                backend.project_add(&mut sum, &x, linear, -0.7)?;
                sum
            }
            (Work::Three(linears), Some(x), None) => join(backend.norm_project(x, linears.each_ref())?)?,
            (Work::Heads(linears), None, None) => backend.project_heads(&x, linears)?,
            (Work::Mlp(mlp), None, None) => backend.mlp(&x, mlp)?,
            (Work::Experts(experts), None, None) => backend.experts(&x, &x, experts)?,
            (Work::Experts(experts), Some(x), shared) => backend.norm_experts(x, x, experts, shared)?,
            _ => unreachable!("no operation takes this combination"),
        };
        backend.download(&y)
    }

    /// Holds each token to the reference, and gives the kernels that ran.
    #[track_caller]
    fn check(self, cuda: &Cuda, what: &str) -> Vec<&'static str> {
        let (found, expected) = (self.run(cuda).unwrap(), self.run(&Reference).unwrap());
        let launched = std::mem::take(&mut cuda.watch().launched);
        let by_blas = launched.contains(&"cublas");
        assert!(by_blas || launched.contains(&FUSED), "{what} took {launched:?}");
        let (width, error) = (expected.len() / self.tokens, if by_blas { BF16_ERROR } else { F16_ERROR });
        let products = if matches!(self.work, Work::Mlp(_) | Work::Experts(_)) { 3.0 } else { 1.0 };
        for (token, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
            let what = format!("{what}, token {token} of {}", self.tokens);
            match expected.iter().all(|it| it.is_finite()) {
                true => assert_close(found, expected, products * error, &what),
                false => assert!(found.iter().all(|it| !it.is_finite()), "{what}: {found:?}"),
            }
        }
        launched
    }
}

fn has_blas(cuda: &Cuda) -> bool {
    cuda.stream().device.capability >= 80
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn every_format_multiplies_on_both_paths() {
    let cuda = unchecked();
    let random = &mut seeded(1);
    for format in all_formats() {
        let linear = linear(random, format, 21, 288);
        for tokens in [11, LONG] {
            let x = random.values(tokens * linear.inputs());
            let launched = Case::new(Work::Linear(&linear), &x, tokens).check(&cuda, &format.to_string());
            assert_eq!(launched.contains(&"cublas"), tokens == LONG && has_blas(&cuda), "{format}");
            assert_eq!(launched.contains(&"expand_weights"), launched.contains(&"cublas") && format != BF16);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn ragged_and_unaligned_matrices_multiply() {
    let cuda = unchecked();
    let random = &mut seeded(2);
    let int4 = |group| Format::Int4(GroupSize::new(group).unwrap(), FloatType::F32);
    for (format, inputs) in [(BF16, 35), (BF16, 8), (F32, 133), (int4(32), 75), (int4(32), 160), (int4(128), 384)] {
        let linear = linear(random, format, 135, inputs).slice(1..134);
        for tokens in [9, 17, 33, 65, LONG] {
            let x = random.values(tokens * inputs);
            Case::new(Work::Linear(&linear), &x, tokens).check(&cuda, &format!("{inputs} of {format}"));
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn norms_biases_and_residuals_are_applied_once_however_the_product_is_cut() {
    let mut cuda = unchecked();
    let random = &mut seeded(3);
    cuda.tiles.copy_bytes = 1;
    for (tokens, outputs, inputs) in [(10, 6, 4256), (40, 12, 1056), (LONG, 260, 64), (LONG, 131, 32)] {
        let (linear, x) = (linear(random, Q8, outputs, inputs), random.values(tokens * inputs));
        let norm = Norm { weights: random.vector(inputs).unwrap(), epsilon: 0.01, bias: None };
        let (case, residual) = (Case::new(Work::Linear(&linear), &x, tokens), random.values(tokens * outputs));
        Case { norm: Some(&norm), ..case }.check(&cuda, "normed");
        let launched = Case { residual: Some(&residual), ..case }.check(&cuda, "added");
        assert_eq!(launched.contains(&"sum_parts"), inputs > 1000);
        let copies = launched.iter().filter(|&&it| it == "cublas").count();
        assert_eq!(copies, if tokens == LONG && has_blas(&cuda) { outputs.div_ceil(128) } else { 0 });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn projections_of_one_input_cast_it_once() {
    let cuda = unchecked();
    let random = &mut seeded(4);
    let linears = [(F32, 40), (BF16, 12), (F32, 13)].map(|(format, outputs)| linear(random, format, outputs, 48));
    let norm = Norm { weights: random.vector(48).unwrap(), epsilon: 0.01, bias: None };
    for tokens in [20, LONG] {
        let x = random.values(tokens * 48);
        let launched = Case { norm: Some(&norm), ..Case::new(Work::Three(&linears), &x, tokens) }.check(&cuda, "three");
        assert_eq!(launched.iter().filter(|&&it| it == "narrow_rows").count(), 1);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn huge_tiny_and_non_finite_activations_reach_the_outputs() {
    let cuda = unchecked();
    let random = &mut seeded(5);
    let linear = Linear { bias: None, ..linear(random, Q8, 16, 96) };
    let norm = Norm { weights: random.vector(96).unwrap(), epsilon: 0.01, bias: None };
    for tokens in [12, LONG] {
        let mut x = random.values(tokens * 96);
        for (row, scale) in x.chunks_mut(96).zip([1e5, 3e15, 1e-7, 1e-25, 0.0]) {
            row.iter_mut().for_each(|value| *value *= scale);
        }
        for (row, odd) in x.chunks_mut(96).skip(6).zip([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 4e5]) {
            row[77] = odd;
        }
        for norm in [None, Some(&norm)] {
            Case { norm, ..Case::new(Work::Linear(&linear), &x, tokens) }.check(&cuda, "extremes");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_scale_too_small_for_f16_keeps_its_digits() {
    let cuda = unchecked();
    let random = &mut seeded(6);
    let mut planes = random_matrix(&mut random.0, Format::Int8, 16, 64, None).planes().clone();
    planes[1] = Bytes::copy_of(&float_bytes(FloatType::F32, (0..16).map(|row| 1e-6 + 1.3e-8 * row as f32)));
    let (linear, x) = (Linear::new(Matrix::new(Format::Int8, 16, 64, planes).unwrap()), random.values(10 * 64));
    Case::new(Work::Linear(&linear), &x, 10).check(&cuda, "tiny scales");
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn heads_multiply_as_stored_and_transposed() {
    let mut cuda = unchecked();
    let random = &mut seeded(7);
    // The copy holds two of the five transposed heads.
    cuda.tiles.copy_bytes = 2 * 2 * 160 * 24;
    let wholes =
        [linear(random, Q8, 5 * 20, 64), transposed(random, Q8, 160, 5 * 19), transposed(random, F32, 21, 5 * 8)];
    for whole in wholes {
        let heads = stacked(&cuda, whole, 5);
        for tokens in [9, 70] {
            let x = random.values(tokens * 5 * heads[0].inputs());
            let launched = Case::new(Work::Heads(&heads), &x, tokens).check(&cuda, "heads");
            assert_eq!(launched.contains(&"flip_weights"), heads[0].transposed);
        }
    }
}

const GATINGS: [Gating; 5] = [
    Gating::Silu,
    Gating::Gelu,
    Gating::Sigmoid,
    Gating::ClippedSilu { limit: 0.5 },
    Gating::Shifted { alpha: 1.702, limit: 0.8 },
];

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn every_gated_activation_matches_the_reference() {
    let cuda = unchecked();
    let random = &mut seeded(8);
    for (gating, hidden) in GATINGS.into_iter().zip([48, 21, 20, 48, 21]) {
        let apart = GateUp::Separate(Box::new([F32, BF16].map(|format| linear(random, format, hidden, 32))));
        for gate_up in [apart, GateUp::Interleaved(Box::new(linear(random, F32, 2 * hidden, 32)))] {
            let mlp = Mlp { gate_up, gating, down: linear(random, F32, 32, hidden) };
            for tokens in [13, LONG] {
                let x = random.values(tokens * 32);
                Case::new(Work::Mlp(&mlp), &x, tokens).check(&cuda, &format!("{gating:?}"));
            }
        }
    }
}

fn experts(random: &mut Random, mlps: Vec<Mlp>, chosen: usize) -> Experts {
    Experts {
        router: linear(random, F32, mlps.len(), mlps[0].down.outputs()),
        choice_bias: None,
        output_scales: Some(random.vector(mlps.len()).unwrap()),
        routing: Routing { scoring: Scoring::Softmax, mask: None, chosen, normalize: true, scale: 1.5 },
        mlps,
    }
}

fn stacked_mlps(cuda: &Cuda, random: &mut Random, count: usize) -> Vec<Mlp> {
    let [gates, ups, downs] = [(); 3].map(|()| stacked(cuda, linear(random, BF16, count * 16, 16), count));
    let mlp = |((gate, up), down)| Mlp { gate_up: GateUp::Separate(Box::new([gate, up])), gating: Gating::Silu, down };
    gates.into_iter().zip(ups).zip(downs).map(mlp).collect()
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn crowded_and_empty_experts_take_one_launch_for_each_projection() {
    let cuda = unchecked();
    let random = &mut seeded(9);
    for (count, chosen, tokens) in [(7, 3, 9), (7, 3, 150), (1024, 2, 20), (2, 2, 64)] {
        let mlps = stacked_mlps(&cuda, random, count);
        // All tokens take the last expert, and none the first unless it must.
        let skew = move |expert, _| if expert == count - 1 { 2.0 } else { -2.0 * f32::from(expert == 0) };
        let experts =
            Experts { choice_bias: Some(random.vector(count).unwrap().map(skew)), ..experts(random, mlps, chosen) };
        let (x, residual) = (random.values(tokens * 16), random.values(tokens * 16));
        let norm = Norm { weights: random.vector(16).unwrap(), epsilon: 0.01, bias: None };
        let case = Case { norm: Some(&norm), ..Case::new(Work::Experts(&experts), &x, tokens) };
        let launched = Case { residual: Some(&residual), ..case }.check(&cuda, &format!("{count} experts"));
        let launches = |name| launched.iter().filter(|&&it| it == name).count();
        assert_eq!(["router_logits", "sort_slots", FUSED].map(launches), [1, 1, 3]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn experts_of_several_formats_and_transposed_ones_multiply() {
    let cuda = unchecked();
    let random = &mut seeded(10);
    for make in [linear, transposed] {
        let mut mlp = |format| {
            let gate_up = GateUp::Interleaved(Box::new(make(random, format, 64, 32)));
            Mlp { gate_up, gating: GATINGS[4], down: make(random, format, 32, 32) }
        };
        let mlps = [F32, BF16, BF16, F32].map(&mut mlp).into();
        let (experts, x) = (experts(random, mlps, 2), random.values(30 * 32));
        for tokens in [1, 30] {
            Case::new(Work::Experts(&experts), &x[..tokens * 32], tokens).check(&cuda, "mixed experts");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_router_keeps_to_f32() {
    let cuda = unchecked();
    let random = &mut seeded(11);
    for (format, experts, inputs, tokens) in [(F32, 36, 264, 70), (F32, 7, 35, 9), (BF16, 32, 136, 9), (Q8, 5, 416, 10)]
    {
        let (router, x) = (linear(random, format, experts, inputs), random.values(tokens * inputs));
        let product = cuda.linear_product(cuda.upload(&x, inputs).unwrap().into(), &router).unwrap();
        let found = cuda.portable.download(&cuda.tiled_logits(&product).unwrap().unwrap()).unwrap();
        let expected = Case::new(Work::Linear(&router), &x, tokens).run(&Reference).unwrap();
        assert_close(&found, &expected, 2e-6, &format.to_string());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn our_own_kernel_stands_in_for_a_cublas_that_is_missing_or_wrong() {
    let random = &mut seeded(12);
    let (linear, x) = (linear(random, Q8, 8, 32), random.values(1024 * 32));
    let workload = Workload { linears: vec![&linear], projections: vec![vec![&linear]], ..Workload::default() };
    for (missing, wrong) in [(false, false), (true, false), (false, true)] {
        let cuda = open();
        // Turing never uses cuBLAS, so there it has nothing to report.
        let has_blas = has_blas(&cuda);
        if missing {
            cuda.tiles.blas.get_or_init(|| Err("it is missing".into()));
        }
        cuda.watch().idle = wrong.then_some("cublas");
        let failures = cuda.prepare(&workload, &|| false).unwrap();
        let works = has_blas && !(missing || wrong);
        assert_eq!(failures.is_empty(), works || !has_blas, "{failures:?}");
        assert!(
            failures.is_empty() || failures.iter().any(|it| it.kernel == "cublas" && it.declined == missing),
            "{failures:?}"
        );
        cuda.watch().launched.clear();
        let launched = Case::new(Work::Linear(&linear), &x, 1024).check(&cuda, "a long step");
        assert_eq!((launched.contains(&"cublas"), launched.contains(&FUSED)), (works, !works));
    }
}
