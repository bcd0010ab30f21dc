//! Whole models on a GPU's back end.

#[path = "../../../../../tests/reference/assemble.rs"]
mod assemble;
#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod metal;
#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod split;

use std::fs;

use sconce_protocol::{Code, Device, Diagnostic, LoadOptions, LoadReport};
use serde_json::Value;
use tempfile::TempDir;

use super::{Accelerator, Api};
use crate::checkpoint::Checkpoint;
use crate::kernels::Result;
use crate::model::{Model, Plan};

/// Every case allows this many tokens. For more, its config is changed.
const CONTEXT: usize = 128;

type Opener<'a> = &'a dyn Fn() -> Result<Box<dyn Accelerator>>;

struct Loaded {
    model: Option<(Model, LoadReport)>,
    diagnostics: Vec<Diagnostic>,
}

impl Loaded {
    fn codes(&self) -> Vec<Code> {
        self.diagnostics.iter().map(|it| it.code).collect()
    }

    #[track_caller]
    fn on(self, device: Device) -> Model {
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

/// As in a build whose GPU is `device`.
fn plan_on(case: &str, options: &LoadOptions, device: Device, open: Opener) -> (Option<Plan>, Vec<Diagnostic>) {
    let (folder, mut diagnostics) = (TempDir::new().unwrap(), Vec::new());
    let path = assemble::assemble(case, folder.path());
    if let Some(context) = options.context.filter(|&context| context > CONTEXT) {
        let mut config: Value = serde_json::from_slice(&fs::read(path.join("config.json")).unwrap()).unwrap();
        config["max_position_embeddings"] = context.into();
        fs::write(path.join("config.json"), config.to_string()).unwrap();
    }
    let checkpoint = Checkpoint::open(&path).unwrap();
    (Plan::with_gpu(&checkpoint, options, Some(Api { device, open: &|_| open() }), &mut diagnostics), diagnostics)
}

/// Only the diagnostics about the device and about memory are kept.
fn load_on(case: &str, options: &LoadOptions, device: Device, open: Opener) -> Loaded {
    let (plan, mut diagnostics) = plan_on(case, options, device, open);
    let model = plan.and_then(|mut plan| {
        plan.read_in(&mut |_| true).unwrap();
        let report = plan.check_device(&|| false, &mut diagnostics).then(|| plan.report())?;
        Some((plan.start().unwrap(), report))
    });
    diagnostics.retain(|it| it.subject == device.to_string() || it.subject == "memory");
    Loaded { model, diagnostics }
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

/// All but the last tokens in one step, then two together, then one at a time.
#[track_caller]
fn assert_scores_as_expected(case: &str, model: &mut Model, bound: f64) {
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
    let mean = logits.chunks(model.vocabulary()).zip(&tokens[1..]).zip(wanted).map(error).sum::<f64>() / fed as f64;
    assert!(mean <= bound, "{case} has a mean error of {mean}");
}
