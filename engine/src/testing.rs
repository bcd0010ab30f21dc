//! Loads the reference cases for the unit tests.

use std::fs;
use std::path::{Path, PathBuf};

use sconce_protocol::{Device, Diagnostic, Event, LoadOptions, LoadReport};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoint::Checkpoint;
use crate::job::{Abort, Control, Job};
use crate::load::{Plan, Started};
use crate::model::{Segment, Sequence};

pub fn copy_of(case: &str) -> TempDir {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/cases");
    let copy = TempDir::new().unwrap();
    for file in cases.join(case).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

pub fn config(folder: &TempDir) -> Value {
    serde_json::from_slice(&fs::read(folder.path().join("config.json")).unwrap()).unwrap()
}

/// Runs `work` as a request that is never cancelled, and adds the diagnostics that it reports to `diagnostics`.
pub fn with_job<T>(diagnostics: &mut Vec<Diagnostic>, work: impl FnOnce(&mut Job<'_>) -> T) -> T {
    let mut emit = |event| {
        if let Event::Diagnostic(diagnostic) = event {
            diagnostics.push(diagnostic);
        }
    };
    work(&mut Job { control: &Control::default(), emit: &mut emit })
}

/// Carries out `plan`, and gives an empty sequence on its network. `None` if an error is added to `diagnostics`.
pub fn start(plan: Plan, diagnostics: &mut Vec<Diagnostic>) -> Option<(Sequence, LoadReport)> {
    match with_job(diagnostics, |job| plan.load(None, job)) {
        Ok(Started { sequence, report, .. }) => Some((sequence, report)),
        Err(Abort::Failed(errors)) => {
            diagnostics.extend(errors);
            None
        }
        Err(Abort::Cancelled) => unreachable!("nothing cancels the job"),
    }
}

pub fn load_with_options(path: &Path, options: &LoadOptions) -> (Option<Sequence>, Vec<Diagnostic>) {
    let mut diagnostics = Vec::new();
    let plan = match Checkpoint::open(path) {
        Ok(checkpoint) => Plan::new(&checkpoint, options, &mut diagnostics),
        Err(faults) => return (None, faults),
    };
    (plan.and_then(|plan| start(plan, &mut diagnostics)).map(|(sequence, _)| sequence), diagnostics)
}

/// Loads a model on one thread of the CPU.
pub fn load_with_context(path: &Path, context: usize) -> (Option<Sequence>, Vec<Diagnostic>) {
    let mut options = LoadOptions::default();
    (options.device, options.threads, options.context) = (Device::Cpu, Some(1), Some(context));
    load_with_options(path, &options)
}

/// Returns a function that loads `case` afresh, with a context of 8,192 tokens.
pub fn with_long_context(case: &str) -> impl Fn() -> Sequence + use<> {
    let folder = copy_of(case);
    let mut changed = config(&folder);
    let text = if changed.get("text_config").is_some() { &mut changed["text_config"] } else { &mut changed };
    text["max_position_embeddings"] = json!(8192);
    fs::write(folder.path().join("config.json"), changed.to_string()).unwrap();
    move || load_with_context(folder.path(), 8192).0.unwrap()
}

/// A case in `tests/reference/heads`, in one of its containers.
#[derive(Debug)]
pub struct HeadCase {
    pub name: &'static str,
    model: &'static str,
    draft: Option<&'static str>,
}

const fn head_case(name: &'static str, model: &'static str, draft: Option<&'static str>) -> HeadCase {
    HeadCase { name, model, draft }
}

pub const HEADS: [HeadCase; 15] = [
    head_case("qwen3_5", "", None),
    head_case("qwen3_5", "model.gguf", None),
    head_case("qwen3_5", "model.gguf", Some("mtp-model.gguf")),
    head_case("qwen3_5_moe", "", None),
    head_case("qwen3_5_moe", "model.gguf", None),
    head_case("deepseek_v3", "", None),
    head_case("glm4_moe", "", None),
    head_case("glm4_moe", "model.gguf", None),
    head_case("glm_moe_dsa", "", None),
    head_case("glm_moe_dsa", "model.gguf", None),
    head_case("gemma4", "", Some("assistant")),
    head_case("gemma4", "model.gguf", Some("assistant.gguf")),
    head_case("gemma4", "model.gguf", Some("assistant")),
    head_case("gemma4-shared-kv", "", Some("assistant")),
    head_case("gemma4-shared-kv", "", Some("assistant.gguf")),
];

impl HeadCase {
    fn path(&self, file: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/heads").join(self.name).join(file)
    }

    pub fn model_path(&self) -> PathBuf {
        self.path(self.model)
    }

    pub fn draft_path(&self) -> Option<PathBuf> {
        self.draft.map(|draft| self.path(draft))
    }

    /// Runs the case's drafts on an empty `sequence`, which reads in steps of `chunk` tokens. Returns the largest and
    /// the mean error of the head's logits.
    pub fn errors(&self, sequence: &mut Sequence, chunk: usize) -> (f32, f32) {
        #[derive(Deserialize)]
        struct Expected {
            tokens: Vec<u32>,
            drafts: Vec<Draft>,
        }
        #[derive(Deserialize)]
        struct Draft {
            length: usize,
            fed: Vec<u32>,
            logits: Vec<Vec<f32>>,
        }
        let expected: Expected = serde_json::from_slice(&fs::read(self.path("expected.json")).unwrap()).unwrap();
        let mut errors = Vec::new();
        for Draft { length, fed, logits } in expected.drafts {
            for step in expected.tokens[sequence.tokens().len()..length].chunks(chunk) {
                let outputs = usize::from(sequence.tokens().len() + step.len() == length);
                sequence.step(Segment::Tokens(step), outputs, &|| false).unwrap();
            }
            for (depth, (token, wanted)) in fed.into_iter().zip(logits).enumerate() {
                assert!(sequence.draft(token, depth).unwrap(), "{self:?} has no guess");
                let found = sequence.draft_logits();
                assert_eq!(found.len(), wanted.len());
                errors.extend(found.iter().zip(wanted).map(|(a, b)| (a - b).abs()));
            }
        }
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        (errors.into_iter().max_by(f32::total_cmp).unwrap(), mean)
    }
}

/// A case of the group `vision` for each kind of tower.
pub const TOWERS: [&str; 10] = [
    "idefics3",
    "qwen3_5",
    "qwen3_vl",
    "gemma3",
    "gemma4-causal",
    "gemma4-two-way",
    "gemma4_unified",
    "kimi_vl",
    "minicpmv4_6",
    "youtu_vl",
];

/// All that `tower` makes of a view of random pixels, which has 5×6 cells if the tower takes any size.
pub fn tower_rows(tower: &crate::model::vision::Tower) -> Vec<f32> {
    let [width, height] = [5, 6].map(|cells| tower.spec.side.unwrap_or(cells * tower.spec.cell()));
    let mut rng = fastrand::Rng::with_seed(1);
    let pixels: Vec<f32> = (0..3 * width * height).map(|_| rng.f32()).collect();
    let encoded = tower.encode(&pixels, (width, height), &Default::default(), &mut |_, _| {}, &|| false).unwrap();
    assert_eq!(encoded.warnings, []);
    [encoded.rows, encoded.deepstack.concat()].concat()
}
