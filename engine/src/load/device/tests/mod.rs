//! Whole models on a GPU's back end.

mod catalogue;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_replies;
#[cfg(feature = "cuda")]
mod cuda_streaming;
mod drafters;
#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod metal;
mod rings;
mod sequences;
#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod split;
#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod streaming;
mod towers;

use std::fs;

use sconce_assemble as assemble;
use sconce_protocol::{Code, Device, Diagnostic, Division, LoadOptions, LoadReport};
use serde_json::Value;
use tempfile::TempDir;

use super::OpenGpu;
use super::gpu::AnyGpu;
use crate::backend::Result;
use crate::checkpoint::{Checkpoint, Findings};
use crate::job::Abort;
use crate::load::Plan;
use crate::model::{Segment, Sequence};
use crate::testing;

/// Every case allows this many tokens. For more, its config is changed.
const CONTEXT: usize = 128;

/// The bounds on the mean error of a log-probability: for float weights, and for weights whose inputs are quantized to
/// bytes.
const FLOAT_BOUND: f64 = 0.03;
const QUANTIZED_BOUND: f64 = 0.15;

type Opener<'a> = &'a dyn Fn() -> Result<Box<dyn AnyGpu>>;

struct Loaded {
    model: Option<(Sequence, LoadReport)>,
    diagnostics: Vec<Diagnostic>,
}

impl Loaded {
    fn codes(&self) -> Vec<Code> {
        self.diagnostics.iter().map(|it| it.code).collect()
    }

    #[track_caller]
    fn on(self, device: Device) -> Sequence {
        let (model, report) = self.model.unwrap_or_else(|| panic!("{:?}", self.diagnostics));
        assert_eq!(report.device, device, "{:?}", self.diagnostics);
        model
    }
}

fn options(device: Device) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.device, options.threads, options.context) = (device, Some(1), Some(CONTEXT));
    options
}

/// Opens a GPU as a stand-in for an NVIDIA GPU with `free` bytes of its own memory.
fn open_within(options: &LoadOptions, free: u64, open: Opener, findings: &Findings) -> Option<OpenGpu> {
    let gpu = OpenGpu::open(Device::Cuda, open, options, findings)?;
    Some(OpenGpu { working_set: free, unified_memory: false, ..gpu })
}

fn plan_with(
    case: &str,
    options: &LoadOptions,
    open_gpu: impl FnOnce(&Findings) -> Option<OpenGpu>,
) -> (Option<Plan>, Vec<Diagnostic>) {
    let (folder, mut diagnostics) = (TempDir::new().unwrap(), Vec::new());
    let path = assemble::assemble(case, folder.path());
    if let Some(context) = options.context.filter(|&context| context > CONTEXT) {
        let mut config: Value = serde_json::from_slice(&fs::read(path.join("config.json")).unwrap()).unwrap();
        config["max_position_embeddings"] = context.into();
        fs::write(path.join("config.json"), config.to_string()).unwrap();
    }
    let checkpoint = Checkpoint::open(&path).unwrap();
    let mut options = options.clone();
    options.adapter = assemble::adapter_in(case, folder.path());
    (Plan::with_gpu(&checkpoint, &options, open_gpu, &mut diagnostics), diagnostics)
}

/// Loads a case, and keeps only the diagnostics about the device and about memory.
fn load_with(
    case: &str,
    options: &LoadOptions,
    device: Device,
    open_gpu: impl FnOnce(&Findings) -> Option<OpenGpu>,
) -> Loaded {
    let (plan, mut diagnostics) = plan_with(case, options, open_gpu);
    let model = plan.and_then(|plan| testing::start(plan, &mut diagnostics));
    diagnostics.retain(|it| it.subject == device.to_string() || it.subject == "memory");
    Loaded { model, diagnostics }
}

/// Loads a case as a build whose GPU is `device` would.
fn load_on(case: &str, options: &LoadOptions, device: Device, open: Opener) -> Loaded {
    load_with(case, options, device, |findings| OpenGpu::open(device, open, options, findings))
}

fn load_within(case: &str, options: &LoadOptions, gpu_free: u64, open: Opener) -> Loaded {
    load_with(case, options, Device::Cuda, |findings| open_within(options, gpu_free, open, findings))
}

/// Holds the logits of each draft head to its reference, and checks that a model gives up its head before all else.
fn assert_heads_hold(open: Opener) {
    for case in &testing::HEADS {
        let mut options = options(Device::Cuda);
        options.draft = case.draft_path();
        let plan = |free| {
            let (checkpoint, mut diagnostics) = (Checkpoint::open(&case.model_path()).unwrap(), Vec::new());
            let open_gpu = |findings: &Findings| open_within(&options, free, open, findings);
            (Plan::with_gpu(&checkpoint, &options, open_gpu, &mut diagnostics).unwrap(), diagnostics)
        };
        let (whole, mut diagnostics) = plan(u64::MAX);
        let (mut model, report) = testing::start(whole, &mut diagnostics).unwrap();
        let (_, mean) = case.errors(&mut model, 7);
        assert!(report.device == Device::Cuda && f64::from(mean) <= FLOAT_BOUND, "{case:?}: {mean}");
        assert_eq!(model.network().backend.new_fallbacks(), [], "{case:?}");

        let (tighter, diagnostics) = plan(need(&report) - 1);
        assert_eq!(tighter.report().drafter, None, "{case:?}");
        assert!(diagnostics.iter().any(|it| it.code == Code::DraftUnused), "{case:?}");
        assert!(tighter.gpu.unwrap().placement.is_fastest(), "{case:?}");
    }
}

fn division(report: &LoadReport) -> Division {
    report.division.expect("it runs on the GPU")
}

fn need(report: &LoadReport) -> u64 {
    division(report).gpu_memory.total_bytes()
}

/// The report of each placement that is ever taken, the fastest first. Each is for one byte less than the last needs.
fn placements(case: &str, options: &LoadOptions, open: Opener) -> Vec<LoadReport> {
    let plan = |free| plan_with(case, options, |findings| open_within(options, free, open, findings)).0;
    std::iter::successors(plan(u64::MAX), |last| plan(need(&last.report()) - 1)).map(|plan| plan.report()).collect()
}

/// The reports of the placements in which the CPU runs a part.
fn splits(case: &str, options: &LoadOptions, open: Opener) -> Vec<LoadReport> {
    let mut splits = placements(case, options, open);
    splits.retain(|report| division(report).on_cpu().is_some());
    assert!(!splits.is_empty(), "{case}");
    splits
}

/// The report of the placement that streams the most weights through a slab.
fn most_streamed(case: &str, open: Opener) -> LoadReport {
    splits(case, &options(Device::Cuda), open).into_iter().rfind(|it| division(it).slab_bytes > 0).expect(case)
}

/// Takes snapshots, undoes drafts, restores saved caches and goes back, and holds each result to a cold run on the CPU.
fn assert_rewinds_hold(case: &str, fresh: &dyn Fn() -> Sequence) {
    let mut cold = load_on(case, &options(Device::Cpu), Device::Cuda, &|| unreachable!()).on(Device::Cpu);
    let (mut model, mut tokens, mut rng) = (fresh(), Vec::new(), fastrand::Rng::with_seed(3));
    for step in 0..9 {
        match step % 4 {
            0 => model.snapshot().unwrap(),
            1 => {
                model.mark().unwrap();
                model.feed(&[1, 2, 3], &|| false).unwrap();
            }
            2 => {
                let (contents, mut saved) = (model.contents().clone(), Vec::new());
                model.export_cache(&mut saved).unwrap();
                model = fresh();
                model.import_cache(contents, &mut &saved[..]).unwrap();
            }
            _ => tokens.truncate(tokens.len() - rng.usize(1..4)),
        }
        model.rewind(tokens.len());
        tokens.extend((0..rng.usize(3..9)).map(|_| rng.u32(..256)));
        cold.rewind(0);
        let [found, expected] = [&mut model, &mut cold].map(|model| {
            model.step(Segment::Tokens(&tokens[model.tokens().len()..]), 1, &|| false).unwrap();
            model.logits(0..1).unwrap()
        });
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.1), "{case} at step {step}");
    }
}

fn cases_with_numbers(groups: &[&str]) -> Vec<String> {
    let folders = assemble::files(&assemble::cases(), "*").into_iter().filter(|path| path.is_dir());
    let mut cases: Vec<_> = folders.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect();
    cases.retain(|case| {
        let expected = assemble::expected(case);
        groups.iter().any(|&group| expected["group"] == group) && expected["logprobs"].is_array()
    });
    assert!(!cases.is_empty());
    cases
}

/// Scores a case's tokens: all but the last four in one step, then two together, then one at a time.
#[track_caller]
fn assert_scores_as_expected(case: &str, model: &mut Sequence, bound: f64) {
    let expected = assemble::expected(case);
    let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].clone()).unwrap();
    let wanted: Vec<f64> = serde_json::from_value(expected["logprobs"].clone()).unwrap();
    let (fed, mut logits) = (wanted.len(), Vec::new());
    for step in [0..fed - 4, fed - 4..fed - 2, fed - 2..fed - 1, fed - 1..fed] {
        model.feed(&tokens[step.clone()], &|| false).unwrap();
        logits.extend(model.logits(0..step.len()).unwrap().into_iter().map(f64::from));
    }
    let error = |((row, &next), wanted): ((&[f64], &u32), f64)| {
        (row[next as usize] - row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - wanted).abs()
    };
    let mean = logits.chunks(model.network().spec.vocabulary).zip(&tokens[1..]).zip(wanted).map(error).sum::<f64>()
        / fed as f64;
    assert!(mean <= bound, "{case} has a mean error of {mean}");
}
