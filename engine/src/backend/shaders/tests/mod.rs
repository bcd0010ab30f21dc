//! Tests of what is particular to the shader path. On a Mac they run on Metal, and elsewhere on the emulator. Each
//! operation is held to the reference in `backend/tests.rs`.

mod attention;
#[cfg(not(target_os = "macos"))]
mod candle_stand_in;
mod compilers;
#[cfg(not(target_os = "macos"))]
mod emulator;
mod experts;
mod slab;
mod watched;

use attention::attention;
use fastrand::Rng;
pub use watched::{Fault, Watch, Watched};

use super::abi::Field;
use super::arguments::{Items, MapArgs, declarations};
use super::dequantizers::Dequantizer;
use super::source::first_error;
use super::weights::regions;
use super::{FastKernel, Gpu, LibraryKernel, ProductCall, Shader};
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
    for &shader in Shader::ALL {
        let words = all_dequantizers().filter_map(Dequantizer::by_words).map(|it| FastKernel::Words(shader, it));
        words.chain([FastKernel::Shader(shader)]).for_each(|kernel| fast.verified.borrow_mut().pass(kernel));
    }
    fast.driver.info.batch_work = 3000;
    vec![("the basic shaders", basic), ("the fast shaders", fast)]
}

fn all_dequantizers() -> impl Iterator<Item = Dequantizer> {
    all_formats().into_iter().map(Dequantizer::for_format).chain(Dequantizer::REORDERED)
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
    for (gap, by_candle) in [(16385, false), (2, false), (3, false), (32, true)] {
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
        assert_eq!(taken, if by_candle { [20, 21] } else { [0, 0] });
        assert!(watch.count("multiply_vector by words") >= 11);
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn projections_of_one_format_share_a_launch() {
    let mut rng = Rng::with_seed(10);
    let format = Format::Affine { bits: Bits::Four, group: GroupSize::new(64).unwrap(), scales: FloatType::Bf16 };
    let mut linears =
        [21, 8, 3, 6].map(|rows| Linear::new(moved(&random_matrix(&mut rng, format, rows, 576, None), rows)));
    linears[1].bias = Some(random_vector(&mut rng, 8));
    let watch = Watch::default();
    let gpu = prepared(&watch, &Workload { linears: linears.iter().collect(), ..Workload::default() });
    let x = random(&mut rng, 3 * 576);
    let found = gpu.project(&gpu.upload(&x, 576).unwrap(), linears.each_ref()).unwrap();
    assert_eq!(watch.log().launched, ["multiply_several by words", "multiply_vector by words"]);
    for (found, linear) in found.iter().zip(&linears) {
        assert_close(&gpu.download(found).unwrap(), &project(&Reference, &x, linear), 1e-4, "a projection");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_slower_path_that_is_first_taken_after_the_load_is_reported_once() {
    let mut rng = Rng::with_seed(11);
    let linear = Linear::new(random_matrix(&mut rng, Format::Blocks(BlockType::Q4_0), 8, 64, None));
    let (gpu, x) = (prepared(&Watch::default(), &Workload::default()), random(&mut rng, 64));
    for expected in [&["kernel_mul_mv_q4_0_f32"][..], &[]] {
        assert_close(&project(&gpu, &x, &linear), &project(&Reference, &x, &linear), 1e-4, "the basic shader");
        assert_eq!(gpu.new_fallbacks().iter().map(|it| &it.kernel).collect::<Vec<_>>(), expected);
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_kernel_that_cannot_read_a_layout_declines() {
    let mut rng = Rng::with_seed(2);
    let mut linear = |format, rows, columns| Linear::new(random_matrix(&mut rng, format, rows, columns, None));
    let (q4, grouped) = (Format::Blocks(BlockType::Q4_0), Format::Int4(GroupSize::new(48).unwrap(), FloatType::F32));
    let chosen = |linear: &Linear, tokens| {
        let call = ProductCall { linear, offset: 32, tokens, in_tiles: tokens > 1, experts: None };
        CandleKernel::for_product(&call).map(CandleKernel::name)
    };
    assert_eq!(chosen(&linear(q4, 8, 64), 1).unwrap(), "kernel_mul_mv_q4_0_f32");
    let transposed = Linear { transposed: true, ..linear(q4, 8, 64) };
    for unfit in [linear(q4, 9, 64), transposed, linear(grouped, 8, 96), linear(Format::ScaledNvfp4Blocks(2.0), 8, 64)]
    {
        assert_eq!([1, 32].map(|tokens| chosen(&unfit, tokens)), [None, None]);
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
    for (kernel, sinks, least_launches) in [("attend_tiles", Some(&sinks), 2), ("steel_attention", None, 2)] {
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
    use super::by_value;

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
