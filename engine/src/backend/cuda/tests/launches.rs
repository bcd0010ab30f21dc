//! Graphs, the cache of compiled kernels, and the check at load.

use fastrand::Rng;

use super::{open, unchecked};
use crate::backend::check::Workload;
use crate::backend::cuda::program::{Entry, Kernel, PORTABLE_WORDS};
use crate::backend::cuda::{Cuda, Grid};
use crate::backend::shaders::Shader;
use crate::backend::*;
use crate::weights::formats::tests::{assert_close, random_matrix};
use crate::weights::*;

fn step<B: Backend>(backend: &B, table: &Matrix, position: usize) -> Result<Vec<f32>> {
    let angles = backend.angles(&[1.0, 0.1], 1.0, position..position + 1)?;
    let mut x = backend.embed(table, &[3 * position as u32], 1.0)?;
    backend.rotate(&mut x, 2, &angles, Pairing::Halves)?;
    backend.add(&mut x, &backend.upload(&[position as f32; 32], 32)?, 0.01)?;
    backend.download(&x)
}

fn table() -> Matrix {
    random_matrix(&mut Rng::with_seed(1), Format::Blocks(BlockType::Q8_0), 40, 32, None)
}

fn prepare(cuda: &Cuda, table: &Matrix) -> Result<Vec<check::Fallback>> {
    cuda.prepare(&Workload { tables: vec![table], ..Workload::default() }, &|| false)
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_step_that_repeats_is_one_graph_and_reads_its_new_inputs() {
    let cuda = open();
    let table = table();
    assert!(prepare(&cuda, &table).unwrap().is_empty());
    assert!(cuda.counts().graph_launches > 0, "the check has tried a graph");
    let run = |positions: std::ops::Range<usize>| {
        for position in positions {
            let [found, expected] = [step(&cuda, &table, position), step(&Reference, &table, position)];
            assert_close(&found.unwrap(), &expected.unwrap(), 1e-5, &format!("position {position}"));
        }
        cuda.counts()
    };
    let (early, late) = (run(0..6), run(6..12));
    assert_eq!((late.graph_launches - early.graph_launches, late.waits - early.waits), (6, 6));
    assert_eq!(late.allocations, early.allocations);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_kernel_that_writes_nothing_is_named_and_never_run_again() {
    for kernel in ["look_up_tokens", "fill_angles"] {
        let cuda = open();
        let table = table();
        cuda.watch().idle = Some(kernel);
        let failures = prepare(&cuda, &table).unwrap();
        assert_eq!(failures.iter().map(|it| (&*it.kernel, it.declined)).collect::<Vec<_>>(), [(kernel, false)]);
        cuda.watch().launched.clear();
        assert_close(&step(&cuda, &table, 4).unwrap(), &step(&Reference, &table, 4).unwrap(), 1e-5, kernel);
        assert!(cuda.watch().launched.len() == 1 && !cuda.watch().launched.contains(&kernel));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_program_that_was_never_checked_does_not_run_and_is_reported_once() {
    let cuda = open();
    let table = table();
    assert_close(&step(&cuda, &table, 4).unwrap(), &step(&Reference, &table, 4).unwrap(), 1e-5, "the portable path");
    assert!(cuda.watch().launched.is_empty());
    let reasons: Vec<_> = cuda.new_fallbacks().into_iter().map(|it| it.reason).collect();
    assert_eq!(reasons, ["the check at load did not reach fill_angles"]);
    step(&cuda, &table, 5).unwrap();
    assert!(cuda.new_fallbacks().is_empty());
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_check_can_be_cancelled() {
    let cuda = open();
    let table = table();
    let workload = Workload { tables: vec![&table], ..Workload::default() };
    assert!(cuda.prepare(&workload, &|| true).unwrap_err().to_string().ends_with("cancelled"));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_compiler_error_names_its_file_and_line() {
    static TORN: Kernel =
        Kernel { name: "torn", declarations: String::new, files: &["#line 1 \"torn.cu\"\n\nint x = y;"] };
    let cuda = unchecked();
    let grid = Grid { blocks: [1; 3], threads: 32, shared_bytes: 0 };
    let error = cuda.launch(TORN.program(), grid, &0usize).unwrap_err().to_string();
    assert!(error.contains("torn.cu(2): error: identifier \"y\" is undefined"), "{error}");
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn launches_that_a_refusal_took_with_it_are_not_forgotten() {
    let cuda = open();
    let mut x = cuda.upload(&[1.0; 4], 4).unwrap();
    let too_wide = Grid { blocks: [1; 3], threads: 2048, shared_bytes: 0 };
    cuda.stream().enqueue(Entry::Portable(Shader::Map, None), too_wide, vec![0; PORTABLE_WORDS]).unwrap();
    cuda.map(&mut x, Pointwise::Scale(2.0)).unwrap();
    assert!(cuda.stream().flushed().is_err());
    assert!(cuda.download(&x).unwrap_err().to_string().starts_with("launching a kernel failed"));
}
