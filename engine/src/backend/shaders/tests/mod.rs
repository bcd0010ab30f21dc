//! Tests of what is particular to the shader path. On a Mac they run on Metal, and elsewhere on the emulator. Each
//! operation is held to the reference in `backend/tests.rs`.

#[cfg(not(target_os = "macos"))]
mod candle_stand_in;
#[cfg(not(target_os = "macos"))]
mod emulator;
mod slab;
mod watched;

use fastrand::Rng;
pub use watched::{Fault, Watch, Watched};

use super::abi::Field;
use super::arguments::{Items, MapArgs, declarations};
use super::dequantizers::Dequantizer;
use super::source::first_error;
use super::weights::regions;
use super::{FastKernel, Gpu, LibraryKernel};
use crate::backend::check::{Heads, Workload};
use crate::backend::metal::CandleKernel;
use crate::backend::*;
use crate::weights::formats::tests::{all_formats, assert_close, fitting, random_matrix};
use crate::weights::*;

const F32: Format = Format::Float(FloatType::F32);

/// One back end with only the basic shaders, and one with our fast shaders too. The second has batches so small that
/// operations are launched in pieces.
pub fn basic_and_fast() -> Vec<(&'static str, Gpu<Watched>)> {
    let [basic, mut fast] = [(); 2].map(|()| Gpu::new(Watch::default().driver()).unwrap());
    fast.verified.borrow_mut().pass(FastKernel::Tiles);
    fast.verified.borrow_mut().pass(FastKernel::Gated);
    fast.driver.info.batch_work = 3000;
    vec![("the basic shaders", basic), ("the fast shaders", fast)]
}

fn random(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

fn random_vector(rng: &mut Rng, count: usize) -> Vector {
    Vector::new(FloatType::F32, Bytes::copy_of(bytemuck::cast_slice(&random(rng, count)))).unwrap()
}

fn project<B: Backend>(backend: &B, x: &[f32], linear: &Linear) -> Vec<f32> {
    backend.download(&backend.project(&backend.upload(x, linear.inputs()).unwrap(), [linear]).unwrap()[0]).unwrap()
}

fn prepared(watch: &Watch, workload: &Workload) -> Gpu<Watched> {
    let gpu = Gpu::new(watch.driver()).unwrap();
    let failures = gpu.prepare(workload, &|| false).unwrap();
    assert!(failures.is_empty(), "{failures:?}");
    watch.log().launched.clear();
    gpu
}

/// Copies a matrix into one file, with each plane `gap` bytes after the last.
fn moved(matrix: &Matrix, gap: usize) -> Matrix {
    let file = Bytes::copy_of(&matrix.planes().each_ref().map(|plane| [&vec![0xFF; gap], &**plane].concat()).concat());
    let mut end = 0;
    let planes = matrix.planes().each_ref().map(|plane| {
        end += gap + plane.len();
        file.part(end - plane.len()..end).unwrap()
    });
    Matrix::new(matrix.format(), matrix.rows(), matrix.columns(), planes).unwrap()
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn every_format_is_read_where_it_is_mapped_at_any_offset() {
    let mut rng = Rng::with_seed(1);
    for (gap, by_candle) in [(16385, false), (32, true)] {
        let sliced = |format| Linear::new(moved(&random_matrix(&mut rng, format, 152, fitting(format, 96), None), gap));
        let mut linears: Vec<_> = all_formats().into_iter().map(sliced).map(|it| it.slice(120..144)).collect();
        linears.iter_mut().step_by(2).for_each(|linear| linear.bias = Some(random_vector(&mut rng, 24)));
        let watch = Watch::default();
        let gpu = prepared(&watch, &Workload { linears: linears.iter().collect(), ..Workload::default() });
        for (linear, tokens) in linears.iter().flat_map(|linear| [(linear, 1), (linear, 33)]) {
            let (x, what) = (random(&mut rng, tokens * linear.inputs()), linear.matrix.format().to_string());
            let tolerance = if by_candle { 1e-2 } else { 1e-4 };
            assert_close(&project(&gpu, &x, linear), &project(&Reference, &x, linear), tolerance, &what);
        }
        let taken = [watch.count("kernel_mul_mv"), watch.count("kernel_mul_mm")];
        assert_eq!(taken, if by_candle { [10, 12] } else { [0, 0] });
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_kernel_that_cannot_read_a_layout_declines() {
    let mut rng = Rng::with_seed(2);
    let mut linear = |format, rows, columns| Linear::new(random_matrix(&mut rng, format, rows, columns, None));
    let (q4, grouped) = (Format::Blocks(BlockType::Q4_0), Format::Int4(GroupSize::new(48).unwrap(), FloatType::F32));
    assert!(matches!(CandleKernel::for_product(&linear(q4, 8, 64), 32, 1), Some(CandleKernel::Matvec { .. })));
    let transposed = Linear { transposed: true, ..linear(q4, 8, 64) };
    for unfit in [linear(q4, 9, 64), transposed, linear(grouped, 8, 96), linear(Format::ScaledNvfp4Blocks(2.0), 8, 64)]
    {
        assert_eq!([1, 32].map(|tokens| CandleKernel::for_product(&unfit, 32, tokens)), [None; 2]);
        assert!(Dequantizer::of(&unfit.matrix).is_some());
    }

    let torn = linear(q4, 8, 40);
    let gpu = Gpu::new(Watch::default().driver()).unwrap();
    let refusal = gpu.prepare(&Workload { linears: vec![&torn], ..Workload::default() }, &|| false).unwrap_err();
    assert!(refusal.to_string().ends_with("no shader reads the scales of Q4_0 with 40 columns"), "{refusal}");
}

#[test]
fn regions_join_what_touches_within_the_largest_buffer() {
    assert_eq!(regions(vec![250..420, 130..250, 410..415, 900..950], 100, 1000), [100..420, 900..950]);
    assert_eq!(regions(vec![10..250, 250..390, 390..610, 610..700], 100, 400), [0..390, 300..700]);
}

#[test]
fn arguments_are_declared_as_they_are_sent() {
    assert!(declarations().contains("struct MapArgs { uint count; uint kind; float first; float second; };"));
    assert_eq!(MapArgs { count: 7, kind: 1, first: 1.0, second: 0.0 }.words().unwrap(), [7, 1, 0x3F80_0000, 0]);
    assert!(Items { count: 1 << 32 }.words().is_err());
}

fn mixture<B: Backend>(backend: &B, x: &[f32], experts: &Experts) -> Vec<f32> {
    let x = backend.upload(x, experts.router.inputs()).unwrap();
    backend.download(&backend.experts(&x, &x, experts).unwrap()).unwrap()
}

/// Builds experts of which number `n` has `formats[n % formats.len()]`. The experts of one format lie in one tensor,
/// which `gpu` has wrapped.
fn stacked_experts(rng: &mut Rng, gpu: &Gpu<Watched>, formats: &[Format], count: usize, routing: Routing) -> Experts {
    let (width, inner) = (fitting(formats[0], 64), 64);
    let mut stacks = |rows: usize, columns: usize| -> Vec<Linear> {
        let mut stack = |&format: &Format| Linear {
            bias: Some(random_vector(rng, count * rows)),
            ..Linear::new(random_matrix(rng, format, count * rows, columns, None))
        };
        let stacks: Vec<_> = formats.iter().map(&mut stack).collect();
        gpu.wrap(&stacks.iter().collect::<Vec<_>>()).unwrap();
        (0..count).map(|n| stacks[n % formats.len()].slice(n * rows..(n + 1) * rows)).collect()
    };
    let (gate_ups, downs) = (stacks(2 * inner, width), stacks(width, inner));
    let mlp = |(both, down)| Mlp { gate_up: GateUp::Interleaved(Box::new(both)), gating: Gating::Sigmoid, down };
    Experts {
        mlps: gate_ups.into_iter().zip(downs).map(mlp).collect(),
        router: Linear::new(random_matrix(rng, F32, count, width, None)),
        choice_bias: Some(random_vector(rng, count)),
        output_scales: None,
        routing,
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn experts_of_mixed_formats_are_routed_by_groups_like_the_reference() {
    let mut rng = Rng::with_seed(3);
    let affine = Format::Affine { bits: Bits::Four, group: GroupSize::new(32).unwrap(), scales: FloatType::Bf16 };
    let trials: [(&[Format], _, _, _); 3] = [
        (&[affine], 70, Scoring::Sigmoid, GroupScore::BestTwo),
        (&[Format::BlockFp8], 14, Scoring::Softmax, GroupScore::Best),
        (&[affine, Format::Int8, Format::Mxfp4], 14, Scoring::Sigmoid, GroupScore::Best),
    ];
    for (formats, count, scoring, score) in trials {
        let mask = plan_group_mask(7, 3, &[1, count], score).unwrap();
        let routing = Routing { scoring, mask, chosen: 5, normalize: count == 14, scale: 2.5 };
        for (path, gpu) in &basic_and_fast() {
            let experts = stacked_experts(&mut rng, gpu, formats, count, routing);
            for tokens in [1, 41] {
                let x: Vec<_> = random(&mut rng, tokens * 64).into_iter().map(|it| it / 64.0).collect();
                let what = format!("{formats:?}, {tokens} tokens on {path}");
                assert_close(&mixture(gpu, &x, &experts), &mixture(&Reference, &x, &experts), 1e-4, &what);
            }
        }
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_tie_goes_to_the_earlier_expert_and_a_nan_reaches_the_output() {
    let routing = Routing { scoring: Scoring::Softmax, mask: None, chosen: 3, normalize: true, scale: 1.0 };
    for (path, gpu) in &basic_and_fast() {
        let experts =
            Experts { choice_bias: None, ..stacked_experts(&mut Rng::with_seed(4), gpu, &[F32], 40, routing) };
        let mut x = vec![0.0; 2 * 64];
        let tied = mixture(&Reference, &x[..64], &experts);
        x[70] = f32::NAN;
        let found = mixture(gpu, &x, &experts);
        assert_close(&found[..64], &tied, 1e-5, path);
        assert!(found[64..].iter().all(|value| value.is_nan()), "{path}");
    }
}

fn attention<B: Backend>(backend: &B, width: usize, tokens: usize, how: &Attend) -> Vec<f32> {
    let (mut rng, length) = (Rng::with_seed(5), how.position + tokens);
    let mut rows = |count: usize, width: usize| backend.upload(&random(&mut rng, count * width), width).unwrap();
    let shape = CacheShape { heads: 2, key_width: width, values: Values::Own(width) };
    let mut cache = backend.cache(shape, length + 9).unwrap();
    backend.store(&mut cache, 0, &rows(length, 2 * width), Some(&rows(length, 2 * width))).unwrap();
    backend.download(&backend.attend(&rows(tokens, 4 * width), &cache, how).unwrap()).unwrap()
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn candle_takes_the_attention_that_fits_it_and_our_shader_the_rest() {
    for width in [64, 128] {
        let (watch, cache) = (Watch::default(), CacheShape { heads: 2, key_width: width, values: Values::Own(width) });
        let heads = Heads { queries: 4, cache, sinks: false, soft_cap: false };
        let gpu = prepared(&watch, &Workload { attention: vec![heads], sees_views: true, ..Workload::default() });
        let sinks = random_vector(&mut Rng::with_seed(6), 4);
        let at = |position| Attend {
            position,
            block: 1,
            two_way_end: 0,
            scale: 0.3,
            soft_cap: None,
            window: None,
            sinks: None,
            selection: None,
        };
        let trials = [
            (1, Attend { window: Some(20), ..at(90) }, [1, 0, 0]),
            (1, Attend { sinks: Some(&sinks), ..at(300) }, [0, 0, 1]),
            (64, at(16), [0, 1, 0]),
            (45, at(3), [0, 1, 1]),
            (45, Attend { window: Some(40), ..at(3) }, [0, 1, 1]),
            (45, Attend { window: Some(30), ..at(3) }, [0, 0, 1]),
            (32, Attend { block: 16, ..at(16) }, [0, 0, 1]),
            (45, Attend { block: 150, ..at(105) }, [0, 1, 1]),
        ];
        for (trial, (tokens, how, launches)) in trials.into_iter().enumerate() {
            watch.log().launched.clear();
            let expected = attention(&Reference, width, tokens, &how);
            assert_close(&attention(&gpu, width, tokens, &how), &expected, 1e-2, &format!("trial {trial}"));
            assert_eq!(["sdpa_vector", "steel_attention", "attend_part"].map(|it| watch.count(it)), launches);
        }
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_long_operation_is_cut_into_batches_and_gives_the_same_values() {
    const BUDGET: usize = 200_000;
    let (mut rng, watch) = (Rng::with_seed(7), Watch::default());
    let cache = CacheShape { heads: 2, key_width: 64, values: Values::Own(64) };
    let formats = [F32, Format::Blocks(BlockType::Q8_0)];
    let [ours, candles] = formats.map(|format| Linear::new(random_matrix(&mut rng, format, 400, 128, None)));
    let attention_layers = vec![Heads { queries: 4, cache, sinks: false, soft_cap: false }];
    let workload = Workload { linears: vec![&ours, &candles], attention: attention_layers, ..Workload::default() };
    let mut gpu = prepared(&watch, &workload);
    gpu.driver.info.batch_work = BUDGET;

    let check = |kernel: &str, least_launches: usize, found: Vec<f32>, expected: Vec<f32>| {
        assert_close(&found, &expected, 1e-2, kernel);
        assert!(watch.count(kernel) >= least_launches, "{kernel}: {:?}", watch.log().launched);
        let log = std::mem::take(&mut *watch.log());
        assert!(log.batches.iter().all(|batch| batch.iter().sum::<usize>() <= BUDGET), "{kernel}: {:?}", log.batches);
    };
    *watch.log() = Default::default();
    // The least number of launches is the multiply-adds over the budget, which is 16 times as large for a fast kernel.
    let products =
        [("multiply_vector", &ours, 7, 2), ("multiply_tiles", &ours, 150, 3), ("kernel_mul_mm", &candles, 150, 3)];
    for (kernel, linear, tokens, least_launches) in products {
        let x = random(&mut rng, tokens * 128);
        check(kernel, least_launches, project(&gpu, &x, linear), project(&Reference, &x, linear));
    }
    let sinks = random_vector(&mut rng, 4);
    for (kernel, sinks, least_launches) in [("attend_part", Some(&sinks), 30), ("steel_attention", None, 2)] {
        let how = Attend {
            position: 21,
            block: 1,
            two_way_end: 0,
            scale: 0.3,
            soft_cap: None,
            window: None,
            sinks,
            selection: None,
        };
        check(kernel, least_launches, attention(&gpu, 64, 100, &how), attention(&Reference, 64, 100, &how));
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn rows_of_padding_or_damage_do_not_let_a_wrong_kernel_pass() {
    let (mut rng, format) = (Rng::with_seed(8), Format::Blocks(BlockType::Q8_0));
    // A block's scale with all bits set is NaN.
    for (filling, fault) in [(0, Fault::WritesZeros), (0xFF, Fault::WritesNothing)] {
        let mut filled_from = |row: usize| {
            let mut codes = random_matrix(&mut rng, format, 400, 64, None).planes()[0].to_vec();
            codes[row * format.row_bytes(64)[0]..].fill(filling);
            let planes = [Bytes::copy_of(&codes), Bytes::default(), Bytes::default()];
            Linear::new(Matrix::new(format, 400, 64, planes).unwrap())
        };
        let (blank, padded) = (filled_from(0), filled_from(300));
        let prepare = |kernel: &'static str| {
            let watch = Watch::default();
            watch.log().fault = Some((kernel, fault));
            let workload = Workload { linears: vec![&blank, &padded], ..Workload::default() };
            Gpu::new(watch.driver()).unwrap().prepare(&workload, &|| false)
        };
        assert!(prepare("no kernel").unwrap().is_empty());
        assert_eq!(prepare("kernel_mul_m").unwrap().len(), 2, "{fault:?}");
        assert!(prepare("multiply_vector").is_err(), "{fault:?}");
    }
}

#[test]
fn a_report_starts_at_the_first_error() {
    let (warning, error) = ("rows.metal:1:2: warning: unused\n", "rows.metal:3:4: error: no such name\n  x\n");
    assert_eq!(first_error(&(warning.repeat(100) + error)), error);
    assert_eq!(first_error("no cause\ngiven"), "no cause\ngiven");
    assert!(first_error(&error.repeat(100)).len() < 1000);
}

#[cfg(not(target_os = "macos"))]
#[test]
fn the_emulator_notices_a_wrong_launch() {
    use super::{Shader, by_value};

    let gpu = Gpu::new(Watch::default().driver()).unwrap();
    let (from, to) = (gpu.scratch(2 * 10).unwrap(), gpu.rows(1, 10).unwrap());
    let widen = |bindings| gpu.run_items(Shader::CastToF32, 10, bindings).map_err(|error| error.to_string());
    let items = |count| by_value(Items { count }).unwrap();
    assert!(widen(vec![items(11), from.bind(), to.bind()]).unwrap_err().ends_with("out of bounds"));
    assert!(widen(vec![items(10), from.bind()]).unwrap_err().ends_with("not as many as the arguments"));
    assert!(widen(vec![by_value(MapArgs::default()).unwrap(), from.bind(), to.bind()]).unwrap_err().ends_with("size"));
    widen(vec![items(0), from.bind(), to.bind()]).unwrap();
    assert!(gpu.download(&to).unwrap().iter().all(|unwritten| unwritten.is_nan()));
}
