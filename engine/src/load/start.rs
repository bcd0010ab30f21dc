//! Carries out a plan: takes the model's memory, and starts its back end.

use std::sync::Arc;

use sconce_protocol::{Code, Device, Diagnostic, HintPhrase, Kernels, LoadReport, Stage};

use super::device::{GpuPlan, Placement, add_draft_head};
use super::memory::MemoryEstimate;
use super::page_in::page_in;
use super::plan::CHUNK;
use super::{Blind, LoadedDraft, Plan, fold, head};
use crate::backend::check::Workload;
use crate::backend::{Cpu, Reference};
use crate::checkpoint::Findings;
use crate::generate::PictureEncoder;
use crate::job::{Abort, Job};
use crate::model::{CacheGrowth, MemoryGauge, Network, Prefetcher, Sequence, SharedBackend, StepCosts, device_errors};

/// A model that is ready to run.
pub struct Started {
    pub sequence: Sequence,
    /// How the model really runs.
    pub report: LoadReport,
    pub draft: Option<LoadedDraft>,
    /// It is absent if the model cannot see.
    pub picture_encoder: Option<PictureEncoder>,
}

impl Plan {
    /// Loads the model and its draft model on a back end of their own. With a `gauge`, their sequences check the free
    /// memory again as their caches grow.
    pub fn load(mut self, gauge: Option<MemoryGauge>, job: &mut Job<'_>) -> Result<Started, Abort> {
        page_in(&self, job)?;
        if let Some(adapter) = &self.adapter {
            adapter.read(job)?;
        }
        self.check_gpu(job)?;
        let mut report = self.report();
        let placement = self.gpu.as_ref().map(|gpu| gpu.placement);
        let backend = self.start_backend(&report)?;
        if !self.move_head_to_gpu(&backend, job) {
            report.drafter = None;
        }
        let draft = self.draft.take();
        let on_host = MemoryEstimate { gpu_share: placement.map(|it| it.boundary), ..self.estimate() };
        let weights_bytes = on_host.at(report.context).weights_bytes.saturating_sub(on_host.copied_bytes());
        let resident_bytes = weights_bytes.saturating_sub(on_host.at(report.context).streamable_bytes);
        let sight = std::mem::replace(&mut self.sight, Err(Blind::NoTower)).ok();
        let picture_encoder = sight.map(|sight| PictureEncoder::new(sight, report.clone(), gauge, resident_bytes));
        let network = self.into_network(backend, placement, &report, gauge)?;
        // The first sequence gets the caches that a GPU has reserved, so it must not be the draft model's.
        let sequence = Sequence::new(network)?;

        let Some(draft) = draft else { return Ok(Started { sequence, report, draft: None, picture_encoder }) };
        let draft = draft.load(sequence.network(), weights_bytes, gauge, job)?;
        if draft.is_none() {
            report.drafter = None;
        }
        Ok(Started { sequence, report, draft, picture_encoder })
    }

    /// Loads the model on the back end of another network, such as a draft model beside its target.
    ///
    /// The plan must have been made for the CPU, with the memory that the other network leaves. A back end that is
    /// split between a GPU and the CPU splits this network at the same layers.
    pub fn load_on(
        self,
        backend: &SharedBackend,
        gauge: Option<MemoryGauge>,
        job: &mut Job<'_>,
    ) -> Result<Arc<Network>, Abort> {
        page_in(&self, job)?;
        let placement = (backend.device != Device::Cpu).then(|| Placement::within(backend.split, &self.weights, CHUNK));
        if let Some(placement) = placement {
            job.progress(Stage::PreparingGpu, 0, 0);
            let fallbacks = backend.add_weights(&placement.workload(&self.weights));
            job.report_all(fallbacks.map_err(|error| device_errors::failure(backend.device, &error))?);
        }
        let report = self.report();
        self.into_network(backend.clone(), placement, &report, gauge)
    }

    /// Moves the model to the GPU and checks its kernels. If that fails, the CPU takes over unless the user named the GPU.
    fn check_gpu(&mut self, job: &mut Job<'_>) -> Result<(), Abort> {
        let context = self.report().context;
        let Some(gpu) = self.gpu.take() else { return job.unless_cancelled() };
        job.progress(Stage::PreparingGpu, 0, 0);
        let findings = Findings::default();
        self.gpu = gpu.if_it_works(&self.weights, context, &|| job.control.is_cancelled(), &findings);
        if self.gpu.is_none() {
            self.fit_to_cpu(&findings);
            self.give_up_spare_drafters(&findings);
        }
        job.unless_cancelled()?;
        if findings.has_errors() {
            return Err(Abort::Failed(findings.into_diagnostics()));
        }
        job.report_all(findings.into_diagnostics());
        Ok(())
    }

    /// The draft head follows the model to the GPU, so that a failure costs only the head. Returns false after one.
    fn move_head_to_gpu(&mut self, backend: &SharedBackend, job: &mut Job<'_>) -> bool {
        let Some(head) = self.weights.draft_head.as_ref().filter(|_| backend.device != Device::Cpu) else {
            return true;
        };
        let mut workload = Workload::default();
        add_draft_head(&mut workload, head);
        match backend.add_weights(&workload) {
            Ok(fallbacks) => job.report_all(fallbacks),
            Err(error) => {
                job.report(head::refused(head, device_errors::failure(backend.device, &error)));
                self.weights.draft_head = None;
            }
        }
        self.weights.draft_head.is_some()
    }

    fn start_backend(&mut self, report: &LoadReport) -> Result<SharedBackend, Diagnostic> {
        let cpu = || Cpu::new(self.instruction_set, report.threads).map_err(|error| threads_refused(report, &error));
        let hardware = report.instruction_set.clone();
        Ok(match self.gpu.take() {
            Some(GpuPlan { gpu, placement, .. }) => {
                let split = placement.split(&self.weights);
                let rest = split.map(|boundary| cpu().map(|cpu| (cpu, boundary))).transpose()?;
                gpu.backend.into_shared(report.device, rest)
            }
            None if report.kernels == Kernels::Reference => SharedBackend::new(Reference, Device::Cpu, hardware, None),
            None => SharedBackend::new(cpu()?, Device::Cpu, hardware, None),
        })
    }

    /// `placement` says what of the model a GPU holds, if one holds any.
    fn into_network(
        self,
        backend: SharedBackend,
        placement: Option<Placement>,
        report: &LoadReport,
        gauge: Option<MemoryGauge>,
    ) -> Result<Arc<Network>, Abort> {
        let context = report.context;
        let growth = gauge.map(|gauge| {
            let estimate = MemoryEstimate { gpu_share: placement.map(|it| it.boundary), ..self.estimate() };
            let memory = estimate.at(context);
            // The gauge counts mapped weights as free. It has already counted the copies as taken.
            let mapped_bytes = (memory.weights_bytes - memory.streamable_bytes).saturating_sub(estimate.copied_bytes());
            // A draft model also leaves room for its target, so that it is the first to give up.
            let resident_bytes = mapped_bytes + self.target_bytes;
            CacheGrowth::new(gauge, resident_bytes, context, |tokens| estimate.grown_bytes(tokens))
        });
        let Self { mut spec, mut weights, files, instruction_set, context_range, .. } = self;
        fold::fold_logit_divisors(&spec, &mut weights, instruction_set);
        let uses_long_rope = fold::choose_rope_factors(&mut spec, context);
        if let Some(head) = &mut weights.draft_head {
            fold::choose_rope_factors(&mut head.spec, context);
        }

        let step_costs = match (backend.device, backend.split) {
            (Device::Cuda, None) => StepCosts::on_cuda(&weights),
            (Device::Metal, _) => StepCosts::on_shaders(&weights, report.experts_on_disk),
            _ => StepCosts::on_cpu(&weights, report.experts_on_disk),
        };
        let first_cpu_experts = placement.map_or(0, |it| it.boundary.expert_layers);
        let prefetcher = report.experts_on_disk.then(|| Prefetcher::new(first_cpu_experts)).transpose();
        let prefetcher = prefetcher.map_err(|error| threads_refused(report, &error))?;
        files.check()?;
        Ok(Arc::new(Network {
            backend,
            spec,
            weights,
            has_adapter: report.adapter.is_some(),
            files,
            context,
            context_range,
            uses_long_rope,
            chunk: placement.map_or(CHUNK, |it| it.chunk),
            step_costs,
            prefetcher,
            growth,
        }))
    }
}

fn threads_refused(report: &LoadReport, error: &std::io::Error) -> Diagnostic {
    let message = format!("The system refused {} threads: {error}.", report.threads);
    let hint = format!("Use a shorter {} or fewer {}.", HintPhrase::Context, HintPhrase::Threads);
    Diagnostic::new(Code::MemoryShort, "memory", message, hint)
}
