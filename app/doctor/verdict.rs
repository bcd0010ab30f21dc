//! Compares a trial's logits with the reference kernels', and decides whether the trial has passed.

use sconce_engine::REPORT_IT;
use sconce_protocol::{Code, Device, Diagnostic};
use serde::Serialize;

use super::child::Ended;
use super::models::Kind;
use super::trial::{FEW_TOKENS, Measured, SINGLE_TOKENS, Trial};

/// The largest difference that passes. The fast kernels round activations to 8 or 16 bits, and the KV cache to 16.
pub const BOUND: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    /// The logits differ by more than [`BOUND`].
    Wrong,
    /// The logits are right, but only because the check at load took a faulty kernel out.
    FaultyKernel,
    /// The CPU did some or all of a GPU's work.
    RanOnCpu,
    Error,
    Crashed,
    Interrupted,
}

/// For each size of step, the largest difference of any token's logits.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Differences {
    pub many: f64,
    pub few: f64,
    pub single: f64,
}

/// One line of the report.
#[derive(Serialize)]
pub struct Check {
    pub model: Kind,
    /// A device, or `reference` if the reference kernels themselves gave no logits.
    pub device: String,
    pub result: Verdict,
    pub differences: Option<Differences>,
    pub load_ms: Option<u64>,
    pub prefill_tps: Option<f64>,
    pub decode_tps: Option<f64>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Check {
    pub fn unmeasured(model: Kind, device: String, result: Verdict, diagnostics: Vec<Diagnostic>) -> Self {
        Self {
            model,
            device,
            result,
            differences: None,
            load_ms: None,
            prefill_tps: None,
            decode_tps: None,
            diagnostics,
        }
    }

    pub fn judge(trial: Trial, ended: Ended<Measured>, reference: &[Vec<f32>]) -> Self {
        let Ended { answer, diagnostics, has_crashed } = ended;
        let without_logits = if has_crashed { Verdict::Crashed } else { Verdict::Error };
        let mut check = Self::unmeasured(trial.kind, trial.device.to_string(), without_logits, diagnostics);
        let Some(Measured { report, logits, prefill_tps, decode_tps }) = answer else { return check };

        let differences = Differences::between(&logits, reference);
        let fell_back = report.device != trial.device
            || report.division.is_some_and(|division| division.on_cpu().is_some())
            || trial.device != Device::Cpu && check.diagnostics.iter().any(|it| it.code == Code::DeviceFallback);
        check.result = if has_crashed {
            Verdict::Crashed
        } else if !differences.are_within(BOUND) {
            Verdict::Wrong
        } else if check.diagnostics.iter().any(Diagnostic::is_error) {
            Verdict::Error
        } else if fell_back {
            Verdict::RanOnCpu
        } else if check.diagnostics.iter().any(|it| it.hint.contains(REPORT_IT)) {
            Verdict::FaultyKernel
        } else {
            Verdict::Passed
        };
        Self { differences: Some(differences), load_ms: Some(report.load_ms), prefill_tps, decode_tps, ..check }
    }

    pub fn has_failed(&self) -> bool {
        !matches!(self.result, Verdict::Passed | Verdict::Interrupted)
    }
}

impl Differences {
    pub fn between(found: &[Vec<f32>], reference: &[Vec<f32>]) -> Self {
        let of_row =
            |row: usize| found.get(row).map_or(f64::INFINITY, |found: &Vec<f32>| difference(found, &reference[row]));
        let largest = |rows: std::ops::Range<usize>| rows.map(of_row).fold(0.0, f64::max);
        let first_single = reference.len() - SINGLE_TOKENS;
        let first_few = first_single - FEW_TOKENS;
        Self {
            many: largest(0..first_few),
            few: largest(first_few..first_single),
            single: largest(first_single..reference.len()),
        }
    }

    pub fn are_within(self, bound: f64) -> bool {
        [self.many, self.few, self.single].iter().all(|&difference| difference <= bound)
    }
}

/// The root mean square of the error, as a share of that of the reference.
fn difference(found: &[f32], reference: &[f32]) -> f64 {
    let error: f64 = found.iter().zip(reference).map(|(found, wanted)| f64::from(found - wanted).powi(2)).sum();
    let size: f64 = reference.iter().map(|&wanted| f64::from(wanted).powi(2)).sum();
    let share = (error / size).sqrt();
    if found.len() == reference.len() && share.is_finite() { share } else { f64::INFINITY }
}
