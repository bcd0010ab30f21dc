//! Turns a checkpoint into a [`Tower`].
//!
//! [`TowerPlan::find`] reads only headers and the config, and keeps its faults apart from the decoder's, so that a broken
//! tower never stops a chat in text. [`TowerPlan::load`] runs when the first picture needs it.

mod memory;
mod module;
mod tensors;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use module::Module;
use sconce_protocol::{Code, Device, Diagnostic, Kernels, LoadOptions, LoadReport, Stage, format_bytes};

use super::device::WORKING_MEMORY_FACTOR;
use super::page_in::touch;
use super::{cpu, names};
use crate::backend::check::Workload;
use crate::checkpoint::adapter::Adapter;
use crate::checkpoint::{Checkpoint, Findings, MappedFiles, Store, excerpt};
use crate::family::Spec;
use crate::family::vision::{self, VisionSpec};
use crate::job::{Abort, Job};
use crate::model::vision::order::CHUNK;
use crate::model::vision::weights::{Step, TowerWeights};
use crate::model::vision::{SpareCpu, Tower};
use crate::model::{SharedBackend, device_errors};

/// A tower that has passed every check of its headers, and has taken no memory yet.
pub struct TowerPlan {
    pub spec: VisionSpec,
    weights: TowerWeights,
    weights_bytes: u64,
    files: MappedFiles,
    is_reference: bool,
    spare_cpu: SpareCpu,
    /// The warnings that matter only once there is a picture.
    warnings: Vec<Diagnostic>,
}

impl TowerPlan {
    /// Checks the tower that feeds `decoder`. Returns `None` if the checkpoint has none, and all its faults if it cannot run.
    pub fn find(
        checkpoint: &Checkpoint,
        decoder: &Spec,
        options: &LoadOptions,
    ) -> Result<Option<Self>, Vec<Diagnostic>> {
        let findings = Findings::default();
        let plan = Self::check(checkpoint, decoder, options, &findings);
        // The warnings about the files themselves are the decoder's to give.
        let errors: Vec<_> = findings.into_diagnostics().into_iter().filter(Diagnostic::is_error).collect();
        if errors.is_empty() { Ok(plan) } else { Err(errors) }
    }

    fn check(checkpoint: &Checkpoint, decoder: &Spec, options: &LoadOptions, findings: &Findings) -> Option<Self> {
        let store = Store::new(checkpoint, findings)?;
        // A conversion for text alone often keeps the tower's config.
        store.names_from("").find(|name| names::is_vision(name))?;
        let spec = vision::read(&checkpoint.config(findings)?, decoder)?;
        let repacker = RefCell::default();
        let weights = tensors::load(&Module::root(&store, &repacker), &spec);
        let repacked_bytes = repacker.borrow().bytes();

        let instruction_set = cpu::instruction_set(options.kernels, findings);
        Some(Self {
            spec,
            weights,
            weights_bytes: store.used_bytes() + repacked_bytes,
            files: checkpoint.files.clone(),
            is_reference: options.kernels == Kernels::Reference,
            spare_cpu: SpareCpu { instruction_set, threads: cpu::threads(options.threads) },
            warnings: unused_tensors(&store).into_iter().chain(unapplied_adapter(options)).collect(),
        })
    }

    /// What the tower takes of a GPU for a usual picture.
    pub fn gpu_bytes(&self) -> u64 {
        self.weights_bytes + WORKING_MEMORY_FACTOR * self.usual_working_bytes()
    }

    /// Reads the weights, and puts them on the `backend` of the model that `report` describes. If that is a GPU that cannot
    /// take them, the CPU runs the tower, with a warning.
    pub fn load(&self, backend: &SharedBackend, report: &LoadReport, job: &mut Job<'_>) -> Result<Tower, Abort> {
        let workload = self.weights.workload(&self.spec);
        let tables =
            self.weights.steps().filter_map(|it| if let Step::AddPositions(it) = it { Some(it) } else { None });
        for matrix in tables.flat_map(|table| &table.matrices) {
            matrix.prepare(self.spare_cpu.threads)?;
        }
        for linear in &workload.linears {
            job.unless_cancelled()?;
            self.files.check()?;
            linear.matrix.prepare(self.spare_cpu.threads)?;
            linear.matrix.planes().iter().for_each(touch);
        }

        let mut backend = backend.clone();
        if backend.device != Device::Cpu {
            job.progress(Stage::PreparingGpu, 0, 0);
            match self.move_to_gpu(&backend, report, &workload) {
                Ok(fallbacks) => job.report_all(fallbacks),
                Err(mut refusal) => {
                    refusal.message += " So the CPU reads pictures, and the model stays on the GPU.";
                    job.report(refusal);
                    backend = self.spare_cpu.start()?;
                }
            }
        }
        job.report_all(self.warnings.iter().cloned());
        let (spec, weights, files) = (self.spec.clone(), self.weights.clone(), self.files.clone());
        Ok(Tower { spec, weights, files, backend, spare_cpu: self.spare_cpu, chunk: CHUNK })
    }

    /// Returns the warnings of the check at load, or the one that says why the GPU does not take the tower.
    fn move_to_gpu(
        &self,
        gpu: &SharedBackend,
        report: &LoadReport,
        workload: &Workload,
    ) -> Result<Vec<Diagnostic>, Diagnostic> {
        let fallback = |message: String, hint: &str| {
            let hint = format!("The answers are the same, but pictures take longer. {hint}");
            Diagnostic::new(Code::DeviceFallback, gpu.device.to_string(), message, hint)
        };
        // The model has not yet taken all the working memory that was planned for it, so what is free now would mislead.
        let room =
            gpu.gpu_bytes.saturating_sub(report.division.map_or(report.memory, |it| it.gpu_memory).total_bytes());
        let needed = self.gpu_bytes();
        if needed > room {
            let (needed, room) = (format_bytes(needed), format_bytes(room));
            let message = format!("The vision tower needs {needed}, and the model leaves {room} of the GPU.");
            return Err(fallback(message, &device_errors::take_less(gpu.device)));
        }
        gpu.add_weights(workload).map_err(|error| {
            let (api, machine) = (device_errors::name(gpu.device), device_errors::machine(&gpu.hardware));
            fallback(
                format!("{api} could not take the vision tower: {error} ({machine})."),
                &hint_after(&error, gpu.device),
            )
        })
    }
}

/// What to do about a GPU that could not take the tower.
fn hint_after(error: &crate::backend::Error, device: Device) -> String {
    match error {
        _ if error.is_out_of_memory() => device_errors::take_less(device),
        _ if error.lacks_compiler() => device_errors::get_compiler_and_reload(),
        _ => device_errors::REPORT_IT.to_owned(),
    }
}

fn unused_tensors(store: &Store) -> Vec<Diagnostic> {
    let findings = Findings::default();
    let is_needless = |name: &str| names::NEEDLESS.iter().chain(&[".position_ids"]).any(|it| name.ends_with(it));
    for name in store.unused().into_iter().filter(|name| names::is_vision(name) && !is_needless(name)).map(excerpt) {
        let message = format!("{name} is in the checkpoint, but the vision tower does not use it.");
        let hint = "The config may not belong to these weights, or the tower may have a part that sconce lacks. \
                    Be wary of answers about pictures.";
        findings.add(Diagnostic::new(Code::TensorUnused, name, message, hint));
    }
    findings.into_diagnostics()
}

/// The warning for an adapter that also updates the tower. The decoder's plan reports an adapter that cannot be opened.
fn unapplied_adapter(options: &LoadOptions) -> Option<Diagnostic> {
    let mut adapter = Adapter::open(options.adapter.as_ref()?).ok()?;
    let count = adapter.tensors.leave_out(names::is_vision);
    let message = format!(
        "The adapter also updates the vision tower ({count} tensors), and sconce applies only its updates to the language \
         model."
    );
    let hint = "Answers about pictures may differ from those that it was trained for. Merge the adapter into the model, \
                as PEFT's merge_and_unload does.";
    (count > 0).then(|| Diagnostic::new(Code::AdapterPartial, adapter.path.display().to_string(), message, hint))
}
