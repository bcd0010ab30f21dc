//! What it means for a case to hold.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::assemble::{Shard, adapter_cases, assemble, cases, expected, files};
use crate::pictures::{View, check_views};

/// The bounds on the error of a log-probability. README.md gives the reasons for them.
#[derive(Deserialize)]
struct Bounds {
    /// On the largest error under the reference kernels.
    reference_max: f64,
    /// On the mean error under the fast kernels, for a checkpoint of floats.
    float_mean: f64,
    /// The same for a quantized checkpoint, whose kernels also quantize the activations.
    quantized_mean: f64,
}

static BOUNDS: LazyLock<Bounds> = LazyLock::new(|| serde_json::from_str(include_str!("bounds.json")).unwrap());
const FLOAT_TYPES: [&str; 3] = ["F32", "F16", "BF16"];
const CHUNKS: [&[&str]; 3] = [&[], &["--chunk", "1"], &["--chunk", "7"]];
const FALLBACK: &str = "kernel-fallback";
const TIMEOUT: Duration = Duration::from_secs(120);

/// The first thing that is wrong, if any.
pub type Verdict<T = ()> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($complaint:tt)+) => {
        match $condition {
            true => {}
            false => return Err(format!($($complaint)+)),
        }
    };
}

/// The keys of `expected.json` that say what sconce must answer.
#[derive(Deserialize)]
pub struct Expected {
    pub group: String,
    pub loaded: bool,
    pub layers: Option<u64>,
    /// The adapter, in the model's folder.
    pub lora: Option<String>,
    /// A conversation's file, from the case's folder. It is scored in place of `tokens`, and must give them.
    pub messages: Option<PathBuf>,
    /// What the tower must be given of that conversation's pictures.
    #[serde(default)]
    pub views: Vec<View>,
    pub tokens: Vec<u32>,
    pub logprobs: Option<Vec<f64>>,
    pub diagnostics: Vec<Wanted>,
    #[serde(default)]
    pub tolerated: Vec<String>,
}

#[derive(Default, Deserialize)]
pub struct Wanted {
    pub code: String,
    pub subject: Option<String>,
    pub mentions: Vec<Value>,
    /// Set if loading alone cannot find the fault.
    pub during: Option<String>,
}

impl Expected {
    pub fn of(case: &str) -> Self {
        serde_json::from_value(expected(case)).unwrap()
    }
}

#[derive(Deserialize)]
struct Report {
    loaded: Option<bool>,
    layers: Option<u64>,
    format: Option<String>,
    tokens: Option<Vec<u32>>,
    logprobs: Option<Vec<f64>>,
    perplexity: Option<f64>,
    diagnostics: Vec<Found>,
}

#[derive(Debug, Deserialize)]
struct Found {
    severity: String,
    code: String,
    subject: Option<String>,
    message: String,
    hint: Option<String>,
}

/// The binary that is checked, and the device that runs its fast kernels.
#[derive(Deserialize)]
pub struct Target {
    binary: PathBuf,
    device: String,
}

impl Target {
    fn built(device: &str) -> Self {
        Self { binary: env!("CARGO_BIN_EXE_sconce").into(), device: device.into() }
    }

    /// The binary that cargo has built, on its GPU if this machine has one.
    pub fn of_this_build() -> Self {
        Self::built(*FAST_DEVICE)
    }
}

/// Runs `inspect`, then `score` with both kernels at each chunk size.
pub fn check(target: &Target, case: &str, expected: &Expected) -> Verdict {
    let mut sconce = Sconce::new(target, case);
    sconce.adapter = expected.lora.as_ref().map(|name| sconce.scratch.path().join("model").join(name));
    let report = check_inspect(&sconce, expected).map_err(|fault| format!("inspect: {fault}"))?;
    sconce.messages = expected.messages.as_ref().map(|file| cases().join(case).join(file));
    if let Some(messages) = &sconce.messages {
        check_views(&sconce.model, messages, &expected.views)?;
    }
    let is_quantized = expected.loaded && is_quantized(&sconce.model, &report);
    let fast_bound = if is_quantized { BOUNDS.quantized_mean } else { BOUNDS.float_mean };
    for (kernels, bound) in [("reference", BOUNDS.reference_max), ("fast", fast_bound)] {
        for chunk in if expected.loaded { &CHUNKS[..] } else { &CHUNKS[..1] } {
            check_score(&sconce, expected, kernels, chunk, bound)
                .map_err(|fault| format!("score --kernels {kernels} {}: {fault}", chunk.join(" ")))?;
        }
    }
    Ok(())
}

/// A folder is quantized if any of its tensors is, and a GGUF if the format that `inspect` names is.
fn is_quantized(model: &Path, report: &Report) -> bool {
    let is_float = |name: &str| FLOAT_TYPES.iter().any(|float| float.eq_ignore_ascii_case(name));
    if model.is_file() {
        return report.format.as_deref().is_some_and(|format| !is_float(format));
    }
    let shards = files(model, "*.safetensors").into_iter().map(Shard::read);
    shards.flat_map(|shard| shard.tensors.into_values()).any(|tensor| !is_float(tensor.dtype.as_str().unwrap()))
}

fn check_inspect(sconce: &Sconce, expected: &Expected) -> Verdict<Report> {
    let report = sconce.run("inspect", &[], expected.loaded)?;
    require!(report.loaded == Some(expected.loaded), "loaded is {:?}", report.loaded);
    require!(!expected.loaded || report.layers == expected.layers, "layers is {:?}", report.layers);
    let at_load = expected.diagnostics.iter().filter(|wanted| wanted.during.is_none());
    check_diagnostics(&report.diagnostics, at_load, &expected.tolerated)?;
    Ok(report)
}

fn check_score(sconce: &Sconce, expected: &Expected, kernels: &str, chunk: &[&str], bound: f64) -> Verdict {
    let tokens = expected.tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let input = match &sconce.messages {
        Some(file) => ["--messages", file.to_str().unwrap()],
        None => ["--tokens", &tokens],
    };
    let flags = [&input, &["--kernels", kernels][..], chunk].concat();
    let report = sconce.run("score", &flags, expected.logprobs.is_some())?;
    check_diagnostics(&report.diagnostics, expected.diagnostics.iter(), &expected.tolerated)?;
    let Some(wanted) = &expected.logprobs else { return Ok(()) };

    let found = report.logprobs.unwrap_or_default();
    let tokens = report.tokens.unwrap_or_default();
    let same = tokens.iter().zip(&expected.tokens).take_while(|(found, wanted)| found == wanted).count();
    require!(tokens == expected.tokens, "tokens differ from position {same} on: {:?}", &tokens[same..]);
    require!(found.len() == wanted.len(), "logprobs is not a list of {}", wanted.len());
    let errors: Vec<f64> = found.iter().zip(wanted).map(|(found, wanted)| (found - wanted).abs()).collect();
    let (measure, error) = match kernels {
        "reference" => ("max", errors.iter().copied().fold(0.0, f64::max)),
        _ => ("mean", mean(&errors)),
    };
    let first = errors.iter().take_while(|&&error| error <= bound).count();
    require!(error <= bound, "{measure} error {error:.4} > {bound}, first at position {first}");

    let (perplexity, implied) = (report.perplexity.unwrap_or(f64::NAN), (-mean(&found)).exp());
    let agrees = (perplexity - implied).abs() <= 1e-2 * perplexity.max(implied);
    require!(agrees, "perplexity {perplexity} does not follow from the log-probabilities");
    Ok(())
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn check_diagnostics<'a>(found: &[Found], wanted: impl Iterator<Item = &'a Wanted>, tolerated: &[String]) -> Verdict {
    let mut allowed: Vec<&str> = tolerated.iter().map(String::as_str).collect();
    for one in wanted {
        let same: Vec<_> = found.iter().filter(|it| it.code == one.code).collect();
        require!(same.len() == 1, "{} {}, not one, among {found:?}", same.len(), one.code);
        check_diagnostic(same[0], one)?;
        allowed.push(&one.code);
    }
    for it in found {
        let harmless = it.severity == "note" && mild_severity(&it.code).is_none() || is_expected_fallback(it);
        require!(harmless || allowed.contains(&it.code.as_str()), "unexpected {}: {:?}", it.code, it.message);
    }
    Ok(())
}

/// A fallback is expected in two places: CUDA's fast kernels decline the odd shapes of tiny models, and a processor may
/// lack the tuned instruction sets. A kernel that has failed its check is never expected.
fn is_expected_fallback(found: &Found) -> bool {
    found.code == FALLBACK
        && match found.subject.as_deref() {
            Some("cuda") => found.message.contains("does not take") && !found.message.contains("failed its check"),
            Some("cpu") => !has_tuned_instruction_set(),
            _ => false,
        }
}

fn has_tuned_instruction_set() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("dotprod");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

#[test]
fn only_a_kernel_that_declines_may_fall_back() {
    let verdict = |subject: &str, message: &str| {
        let (severity, code, subject) = ("warning".into(), FALLBACK.into(), Some(subject.into()));
        check_diagnostics(&[Found { severity, code, subject, message: message.into(), hint: None }], [].iter(), &[])
    };
    let declined = "CUDA's matvec does not take some of this model's work, so a plainer path runs.";
    let failed = "CUDA's matvec failed its check, so a plainer path runs.";
    assert_eq!(verdict("cuda", declined), Ok(()));
    assert!(verdict("cuda", failed).is_err() && verdict("cuda", &[declined, failed].join(" ")).is_err());
    assert!(verdict("metal", "Metal's multiply_tiles failed its check, so a plainer path runs.").is_err());
}

#[test]
fn only_quantized_cases_get_the_wider_bound() {
    let target = Target::built("cpu");
    let floats = ["llama", "gemma4-moe", "mask-dots1", "gguf-llama"].map(|case| (case, false));
    let quantized = ["mlx-mixed", "gemma4-modelopt-nvfp4", "fp8-deepseek_v3", "gguf-Q8_0"].map(|case| (case, true));
    for (case, expected) in floats.into_iter().chain(quantized) {
        let sconce = Sconce::new(&target, case);
        assert_eq!(is_quantized(&sconce.model, &sconce.run("inspect", &[], true).unwrap()), expected, "{case}");
    }
}

#[test]
fn adapter_cases_hold_and_fail_without_their_adapters() {
    let (target, cases) = (Target::of_this_build(), adapter_cases());
    assert!(!cases.is_empty());
    for case in cases {
        assert_eq!(check(&target, &case, &Expected::of(&case)), Ok(()), "{case}");
        let without = Expected { lora: None, tolerated: vec!["adapter-ignored".into()], ..Expected::of(&case) };
        let fault = check(&target, &case, &without).unwrap_err();
        assert!(fault.contains("max error"), "{case}: {fault}");
    }
}

/// The severity of the codes that cases ask for and that are not errors.
fn mild_severity(code: &str) -> Option<&'static str> {
    match code {
        "mtp-layers-ignored" => Some("note"),
        "group-mask-skipped" | "tensor-unused" => Some("warning"),
        _ => None,
    }
}

fn check_diagnostic(found: &Found, wanted: &Wanted) -> Verdict {
    let Found { code, message, .. } = found;
    let severity = mild_severity(code).unwrap_or("error");
    require!(found.severity == severity, "{code} has severity {}, not {severity}", found.severity);
    require!(severity == "note" || found.hint.as_ref().is_some_and(|hint| !hint.is_empty()), "{code} has no hint");
    if let Some(subject) = &wanted.subject {
        let blamed = found.subject.as_deref().unwrap_or_default();
        require!(Path::new(blamed).ends_with(subject), "{code} blames {blamed:?}, not {subject:?}");
    }
    for mention in &wanted.mentions {
        require!(mentions(message, mention), "{code} does not mention {mention}: {message:?}");
    }
    Ok(())
}

/// A number counts only where it stands whole: 4 is not in "-4" or "64".
fn mentions(message: &str, mention: &Value) -> bool {
    if let Some(text) = mention.as_str() {
        return message.contains(text);
    }
    message.match_indices(&mention.to_string()).any(|(start, number)| {
        !message[..start].ends_with(|c: char| c.is_ascii_digit() || c == '-')
            && !message[start + number.len()..].starts_with(|c: char| c.is_ascii_digit())
    })
}

struct Sconce<'a> {
    target: &'a Target,
    model: PathBuf,
    adapter: Option<PathBuf>,
    messages: Option<PathBuf>,
    scratch: TempDir,
}

/// The fast kernels run on the CPU, or with `SCONCE_REQUIRE_GPU` on this build's GPU, whose absence then fails the cases.
static FAST_DEVICE: LazyLock<&str> = LazyLock::new(|| {
    let requires_gpu = std::env::var_os("SCONCE_REQUIRE_GPU").is_some_and(|value| !value.is_empty());
    match requires_gpu {
        true if cfg!(target_os = "macos") => "metal",
        true if cfg!(feature = "cuda") => "cuda",
        _ => "cpu",
    }
});

impl<'a> Sconce<'a> {
    fn new(target: &'a Target, case: &str) -> Self {
        let scratch = TempDir::new().unwrap();
        Self { target, model: assemble(case, &scratch.path().join("model")), adapter: None, messages: None, scratch }
    }

    fn run(&self, command: &str, flags: &[&str], succeeds: bool) -> Verdict<Report> {
        let device = if flags.contains(&"reference") { "cpu" } else { &self.target.device };
        let [stdout, stderr, home] = ["stdout", "stderr", "home"].map(|name| self.scratch.path().join(name));
        let shared_kernels = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
        let mut child = Command::new(&self.target.binary)
            .arg(command)
            .arg(&self.model)
            .args(self.adapter.iter().flat_map(|path| [Path::new("--lora"), path]))
            .args(flags)
            .args(["--device", device, "--json"])
            .env("SCONCE_HOME", home)
            .env("SCONCE_KERNEL_CACHE", std::env::var_os("SCONCE_KERNEL_CACHE").unwrap_or(shared_kernels.into()))
            .env("HF_HUB_OFFLINE", "1")
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        let deadline = Instant::now() + TIMEOUT;
        while child.try_wait().unwrap().is_none() {
            if Instant::now() > deadline {
                child.kill().unwrap();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let status = child.wait().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|path| fs::read_to_string(path).unwrap());
        require!(Instant::now() <= deadline, "no answer in {TIMEOUT:?}");
        let as_expected = status.code() == Some(i32::from(!succeeds));
        require!(as_expected, "{status}: {stderr:.300} {stdout:.300}");
        serde_json::from_str(&stdout).map_err(|error| format!("standard output is no report: {error}: {stdout:.80}"))
    }
}
