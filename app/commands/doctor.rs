//! `sconce doctor`, which checks this machine's devices and prints one report.

use std::io;
use std::path::Path;

use clap::ValueEnum;
use sconce_protocol::{Code, Device, Diagnostic, Kernels, Progress, Stage};
use serde_json::json;

use super::runner::Runner;
use super::{CommandError, internal};
use crate::cli::Doctor;
use crate::doctor::child::{self, Ended};
use crate::doctor::machine::Machine;
use crate::doctor::models::{BuiltIn, Kind};
use crate::doctor::redact::Redactor;
use crate::doctor::report::Report;
use crate::doctor::trial::{self, Trial};
use crate::doctor::verdict::{BOUND, Check, Verdict};
use crate::files;

const REFERENCE: &str = "reference";

pub async fn run(runner: &mut Runner<'_>, arguments: &Doctor) -> Result<(), CommandError> {
    let redactor = Redactor::for_this_machine();
    let mut report = Report {
        machine: Machine::describe(&redactor),
        gpu: None,
        gpu_absence: None,
        gpu_diagnostics: Vec::new(),
        checks: Vec::new(),
        is_complete: false,
    };
    // However the checks end, the report has those that were made.
    let result = check_all(runner, arguments, &mut report).await;
    report.is_complete = result.is_ok();
    report.prepare_to_publish(&redactor);
    let has_passed = report.is_complete && report.failures() == 0 && !report.lacks_its_gpu();
    runner.console.record(json!({"passed": has_passed, "bound": BOUND}));
    runner.console.record(json!(report));
    let printed = runner.console.print(&report.to_string());
    result?;
    if has_passed {
        return printed;
    }
    let (code, hint) = match report.failures() {
        0 => (Code::DeviceUnavailable, "The report says why the GPU cannot be used."),
        _ => (Code::DeviceFailed, "Please paste the whole report into a bug report."),
    };
    Err(Diagnostic::new(code, "doctor", report.summary(), hint).into())
}

async fn check_all(runner: &mut Runner<'_>, arguments: &Doctor, report: &mut Report) -> Result<(), CommandError> {
    find_gpu(runner, arguments.device, report).await?;
    let is_wanted = |kind: &&Kind| arguments.models.is_empty() || arguments.models.contains(kind);
    let kinds: Vec<Kind> = Kind::value_variants().iter().filter(is_wanted).copied().collect();
    if report.gpu.is_some() {
        runner.console.tell("The first run compiles the GPU's kernels, which can take a few minutes.");
    }
    for (done, &kind) in kinds.iter().enumerate() {
        runner.console.progress(Progress { stage: Stage::Measuring, done: done as u64, total: kinds.len() as u64 });
        let folder = tempfile::Builder::new().prefix("sconce-doctor-").tempdir();
        let folder = folder.map_err(|error| files::write_failed(Path::new("the temporary folder"), error))?;
        // This takes a moment and is not interrupted, so no thread still writes when the folder is removed.
        match BuiltIn::new(kind).write(folder.path()) {
            Ok(()) => check_model(runner, kind, folder.path(), !arguments.no_timing, report).await?,
            Err(faults) => report.checks.push(Check::unmeasured(kind, REFERENCE.into(), Verdict::Error, faults)),
        }
    }
    Ok(())
}

async fn find_gpu(runner: &mut Runner<'_>, wanted: Device, report: &mut Report) -> Result<(), CommandError> {
    if trial::options(wanted, Kernels::Fast).device == Device::Cpu {
        let absence = if wanted == Device::Cpu { "--device cpu was given" } else { "SCONCE_NO_GPU is set" };
        report.gpu_absence = Some(absence);
        return Ok(());
    }
    let mut ended = Ended::default();
    report.gpu_absence = Some("the search for it did not end");
    wait(runner, child::find_gpu(wanted, &mut ended)).await?;
    let Ended { answer, diagnostics, .. } = ended;
    report.gpu_absence = match (&answer, diagnostics.is_empty()) {
        (Some(_), _) => None,
        (None, true) => Some("this build has no GPU back end, and no NVIDIA driver was found"),
        (None, false) => Some("see below"),
    };
    (report.gpu, report.gpu_diagnostics) = (answer, diagnostics);
    Ok(())
}

/// Runs a model with the reference kernels, and holds the CPU and then the GPU to them.
async fn check_model(
    runner: &mut Runner<'_>,
    kind: Kind,
    folder: &Path,
    is_timed: bool,
    report: &mut Report,
) -> Result<(), CommandError> {
    let plain = Trial { kind, device: Device::Cpu, kernels: Kernels::Reference, is_timed: false };
    let mut ended = Ended::default();
    wait(runner, child::run(plain, folder, &mut ended)).await?;
    let reference = match ended {
        Ended { answer: Some(measured), .. } => measured.logits,
        failed => {
            report.checks.push(Check { device: REFERENCE.into(), ..Check::judge(plain, failed, &[]) });
            return Ok(());
        }
    };
    // The GPU is named, so that a load that fails there is an error and does not go to the CPU.
    for device in [Device::Cpu].into_iter().chain(report.gpu.as_ref().map(|gpu| gpu.device)) {
        let trial = Trial { kind, device, kernels: Kernels::Fast, is_timed };
        let mut ended = Ended::default();
        if let Err(error) = wait(runner, child::run(trial, folder, &mut ended)).await {
            // If a GPU hangs, this line says in which model.
            report.checks.push(Check::unmeasured(kind, device.to_string(), Verdict::Interrupted, ended.diagnostics));
            return Err(error);
        }
        if let Some(measured) = ended.answer.as_ref().filter(|_| device == Device::Cpu) {
            report.machine.instruction_set = Some(measured.report.instruction_set.clone());
            report.machine.threads = Some(measured.report.threads);
        }
        report.checks.push(Check::judge(trial, ended, &reference));
    }
    Ok(())
}

async fn wait<T>(runner: &mut Runner<'_>, child: impl Future<Output = io::Result<T>>) -> Result<T, CommandError> {
    runner.until_interrupted(child).await?.map_err(internal)
}
