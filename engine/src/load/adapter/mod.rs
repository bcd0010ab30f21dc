//! Puts a LoRA adapter on a model's weights.
//!
//! The weights are already in the decoder's one shape by then. So an update is found by its matrix's role, and it makes no
//! difference how the model's own file names, fuses or stacks that matrix.

mod fit;
mod order;

use std::path::Path;
use std::sync::Arc;

use fit::Fit;
use sconce_protocol::{AdapterReport, Code, Diagnostic};

use super::names;
use crate::checkpoint::adapter::{Adapter, no_memory, not_finite};
use crate::checkpoint::{Checkpoint, Findings, MappedFiles, excerpt};
use crate::family::Spec;
use crate::job::{Abort, Job};
use crate::model::weights::Weights;
use crate::weights::LowRank;

/// An adapter that is on a model's weights, and whose updates have not been read yet.
pub struct AdapterPlan {
    pub report: AdapterReport,
    pub files: MappedFiles,
    /// The size of the model's matrices that the adapter's own have replaced.
    pub replaced_bytes: u64,
    updates: Vec<Arc<LowRank>>,
}

impl AdapterPlan {
    /// Puts the adapter at `path` on the `weights` of `model`. They may be run only if no error was reported.
    pub fn apply(
        path: &Path,
        model: &Checkpoint,
        spec: &Spec,
        weights: &mut Weights,
        findings: &Findings,
    ) -> Option<Self> {
        let mut adapter = Adapter::open(path).map_err(|fault| findings.add_for("adapter", fault)).ok()?;
        if let Some((own, models)) = adapter.architecture.as_deref().zip(model.gguf_architecture())
            && own != models
        {
            let message = format!("The adapter is for the architecture {}, and the model is {models}.", excerpt(own));
            let hint = "Open the base model that the adapter was trained on.";
            findings.add(Diagnostic::new(Code::AdapterMismatch, "general.architecture", message, hint));
            return None;
        }
        let left_out = adapter.tensors.leave_out(|module| names::is_vision(module) || names::is_sound(module));

        let faults = Findings::default();
        let mut fit = Fit::new(&mut adapter, model.gguf_architecture(), &faults);
        fit.model(spec, weights);
        let Fit { updates, tables, table_bytes, replaced_bytes, stops_after, .. } = fit;
        adapter.tensors.refuse_leftovers(&faults);
        let subject = adapter.path.display().to_string();
        if updates.len() + tables == 0 && !faults.has_errors() {
            let message = "The adapter has no tensor for the language model, so it would change no answer.";
            let hint = "Check that it was saved whole, or open the model without it.";
            faults.add(Diagnostic::new(Code::AdapterMismatch, &subject, message, hint));
        }
        for mut fault in faults.into_diagnostics() {
            if let Some(base) = adapter.base.as_ref().filter(|_| fault.code == Code::AdapterMismatch) {
                fault.message += &format!(" The adapter names {base} as its base model.");
            }
            findings.add_for("adapter", fault);
        }
        if findings.has_errors() {
            return None;
        }

        if let Some(last) = stops_after.filter(|_| adapter.reaches_last_layer) {
            let message = format!(
                "The adapter's updates end with layer {} of the model's {}, although its config leaves no layer out.",
                last + 1,
                spec.layers.len()
            );
            let hint =
                "It may be incomplete, or made for a model with fewer layers. Check that this is its base model.";
            findings.add(Diagnostic::new(Code::AdapterPartial, &subject, message, hint));
        }
        if left_out > 0 {
            let message = format!("The adapter's parts for images or sound ({left_out} tensors) were left out.");
            findings.add(Diagnostic::new(Code::VisionIgnored, &subject, message, ""));
        }
        if let Some(warning) = adapter.other_template(model) {
            findings.add(warning);
        }
        let mut report = AdapterReport::default();
        report.path = subject;
        report.format = adapter.format.name().into();
        report.rank = updates.iter().map(|update| update.rank()).max().unwrap_or(0);
        report.bytes = updates.iter().map(|update| update.bytes()).sum::<u64>() + table_bytes;
        Some(Self { report, files: adapter.files, replaced_bytes, updates })
    }

    /// The host memory that the updates take, wherever they run.
    pub fn update_bytes(&self) -> u64 {
        self.updates.iter().map(|update| update.bytes()).sum()
    }

    /// Reads the updates into memory.
    pub fn read(&self, job: &Job<'_>) -> Result<(), Abort> {
        for update in &self.updates {
            job.unless_cancelled()?;
            self.files.check()?;
            update.read().map_err(|error| no_memory(&error))?;
            if !update.is_finite() {
                return Err(not_finite(&self.report.path).into());
            }
        }
        Ok(())
    }
}
