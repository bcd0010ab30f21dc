//! Checks a model from its headers and config, and chooses its device and context.

use sconce_protocol::{Device, Diagnostic, LoadOptions, LoadReport, Vision};

use super::adapter::AdapterPlan;
use super::context::{self, ContextChoice, Fit};
use super::device::{GpuPlan, OpenGpu};
use super::draft::DraftPlan;
use super::memory::MemoryEstimate;
use super::{Blind, Sight, cpu, head, tensors};
use crate::checkpoint::{Checkpoint, Findings, MappedFiles, Store};
use crate::family::{self, Spec};
use crate::model::ContextRange;
use crate::model::weights::{DraftHead, Weights};
use crate::simd::InstructionSet;
use crate::text::{ChatFormat, Tokenizer};

/// The tokens in a step of prefill on the CPU. More would unpack the weights less often, but take more working memory.
pub(super) const CHUNK: usize = 512;

/// A tower counts as usable if it fits in memory beside a KV cache of this many tokens, since a cache grows as it fills.
const CONTEXT_FOR_PICTURES: usize = 2048;

/// A model that has passed every check of its headers, and has taken no memory yet.
pub struct Plan {
    pub(super) spec: Spec,
    pub(super) weights: Weights,
    pub(super) files: MappedFiles,
    pub(super) adapter: Option<AdapterPlan>,
    pub(super) sight: Result<Sight, Blind>,
    pub(super) instruction_set: InstructionSet,
    /// The host's free memory, if it is known.
    pub(super) memory_free: Option<u64>,
    pub(super) context_range: ContextRange,
    /// The GPU that has room for the model. Without one, the CPU runs it.
    pub(super) gpu: Option<GpuPlan>,
    /// The draft head while it has no place in `weights`, so that it has no say in the context and the device.
    spare_head: Option<DraftHead>,
    pub(super) draft: Option<Box<DraftPlan>>,
    /// The draft model while it has no room.
    spare_draft: Option<Box<DraftPlan>>,
    /// For a draft model, the host memory that its target's weights take.
    pub(super) target_bytes: u64,
    /// The size of the tensors that the model and its adapter use.
    stored_bytes: u64,
    context_choice: ContextChoice,
    /// The report as it would be for the CPU, which takes over if the GPU fails its check.
    cpu_report: LoadReport,
}

impl Plan {
    /// Adds all that it finds to `diagnostics`, and returns `None` if any of that is an error.
    pub fn new(checkpoint: &Checkpoint, options: &LoadOptions, diagnostics: &mut Vec<Diagnostic>) -> Option<Self> {
        Self::with_gpu(checkpoint, options, |findings| OpenGpu::built_in(options, findings), diagnostics)
    }

    pub(super) fn with_gpu(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        open_gpu: impl FnOnce(&Findings) -> Option<OpenGpu>,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let findings = Findings::default();
        let mut plan = Self::check(checkpoint, options, &findings);
        let opened = open_gpu(&findings);
        if let Some(plan) = &mut plan {
            plan.apply_adapter(checkpoint, options, &findings);
            plan.draft = DraftPlan::find(checkpoint, &plan.spec, options, &findings).map(Box::new);
            plan.sight = Sight::find(checkpoint, &plan.spec, options, &findings);
            if let Some(opened) = opened {
                plan.choose_context(Some(&opened));
                plan.gpu = opened.if_it_fits(&plan.estimate(), plan.cpu_report.context, plan.memory_free, &findings);
            }
            if plan.gpu.is_none() {
                plan.fit_to_cpu(&findings);
            }
            plan.give_up_spare_drafters(&findings);
        }
        let plan = plan.filter(|_| !findings.has_errors());
        diagnostics.extend(findings.into_diagnostics());
        plan
    }

    pub(super) fn check(checkpoint: &Checkpoint, options: &LoadOptions, findings: &Findings) -> Option<Self> {
        let family = checkpoint.config(findings).and_then(|config| family::read(&config));
        let (store, (architecture, spec)) = Store::new(checkpoint, findings).zip(family)?;
        let weights = tensors::load(&store, &spec);
        if findings.has_errors() {
            return None;
        }

        let spare_head = head::find(checkpoint, &spec, options, findings);
        let context_choice = ContextChoice::new(options.context, options.min_context, &spec, findings);
        let instruction_set = cpu::instruction_set(options.kernels, findings);

        let mut report = LoadReport::default();
        report.architecture = architecture.into();
        report.layers = spec.layers.len();
        report.format = store.format_name();
        report.device = Device::Cpu;
        report.kernels = options.kernels;
        report.instruction_set = instruction_set.name().into();
        report.threads = cpu::threads(options.threads);
        report.context_limit = spec.context_limit;
        Some(Self {
            context_range: ContextRange { reachable: spec.context_limit, limit: spec.context_limit },
            spec,
            weights,
            files: checkpoint.files.clone(),
            adapter: None,
            sight: Err(Blind::NoTower),
            instruction_set,
            memory_free: options.memory_free,
            gpu: None,
            spare_head,
            draft: None,
            spare_draft: None,
            target_bytes: 0,
            stored_bytes: store.used_bytes(),
            context_choice,
            cpu_report: report,
        })
    }

    fn apply_adapter(&mut self, checkpoint: &Checkpoint, options: &LoadOptions, findings: &Findings) {
        let Some(path) = &options.adapter else { return };
        self.adapter = AdapterPlan::apply(path, checkpoint, &self.spec, &mut self.weights, findings);
        if let Some(adapter) = &self.adapter {
            self.files.extend(&adapter.files);
            self.stored_bytes = (self.stored_bytes + adapter.report.bytes).saturating_sub(adapter.replaced_bytes);
            self.cpu_report.adapter = Some(adapter.report.clone());
        }
    }

    /// Chooses the context for `gpu`, or for the CPU if there is none. The draft head is used if it then fits too,
    /// and takes nothing from the model.
    fn choose_context(&mut self, gpu: Option<&OpenGpu>) {
        let fit = |plan: &Self, context| {
            let (estimate, free, sight) = (plan.estimate(), plan.memory_free, plan.sight.as_ref());
            let [alone, with_tower] = match gpu {
                Some(gpu) => {
                    [0, sight.map_or(0, |it| it.tower.gpu_bytes())].map(|room| gpu.fit(&estimate, context, free, room))
                }
                None => [0, sight.map_or(0, Sight::bytes)]
                    .map(|room| estimate.fit(context, free.map(|free| free.saturating_sub(room)))),
            };
            // The room that a long default context leaves has to hold the tower too.
            alone.max(with_tower.min(Fit::Tight))
        };
        let head = self.weights.draft_head.take().or(self.spare_head.take());
        // The user has named the draft model, so the default context leaves room for it if any context does.
        self.draft = self.draft.take().or(self.spare_draft.take());
        let mut context = self.context_choice.choose(|context| fit(self, context));
        if self.draft.is_some() && fit(self, context) > Fit::Tight {
            self.spare_draft = self.draft.take();
            context = self.context_choice.choose(|context| fit(self, context));
        }
        self.context_range = context::range(context, self.spec.context_limit, |context| fit(self, context));
        let placement = |plan: &Self| gpu.and_then(|gpu| gpu.fastest_placement(&plan.estimate(), context));
        let without_head = placement(self);
        self.weights.draft_head = head;
        if fit(self, context) > Fit::Tight || placement(self) != without_head {
            self.spare_head = self.weights.draft_head.take();
        }
        self.cpu_report.context = context;
        self.cpu_report.memory = self.estimate().at(context);
    }

    /// Warns of a draft head or a draft model that has found no room.
    pub(super) fn give_up_spare_drafters(&mut self, findings: &Findings) {
        if let Some(spare) = self.spare_draft.take().filter(|_| !findings.has_errors()) {
            findings.add(spare.no_room(self.cpu_report.context));
        }
        if let Some(spare) = self.spare_head.take().filter(|_| !findings.has_errors()) {
            findings.add(head::no_room(&spare));
        }
    }

    /// Refuses a draft model whose tokens are not those of this model's `tokenizer`.
    pub fn check_draft_vocabulary(&self, tokenizer: &Tokenizer) -> Result<(), Diagnostic> {
        self.draft.as_ref().map_or(Ok(()), |draft| draft.check_vocabulary(tokenizer, self.spec.vocabulary))
    }

    /// Tells `chat` how the model takes pictures. Returns the note for a tower that cannot be used.
    pub fn prepare_pictures(&mut self, chat: Option<&mut ChatFormat>) -> Option<Diagnostic> {
        if let (Ok(sight), Some(free), None) = (&self.sight, self.memory_free, self.report().division) {
            let model = self.estimate().at(self.cpu_report.context.min(CONTEXT_FOR_PICTURES)).least_bytes();
            if model + sight.bytes() > free {
                self.sight = Err(Blind::no_room(sight.bytes(), model, free));
            }
        }
        match chat {
            Some(chat) => chat.take_pictures(&mut self.sight, self.spec.vocabulary),
            None if self.sight.is_ok() => self.sight = Err(Blind::Unusable("It has no tokenizer.".into())),
            None => {}
        }
        self.sight.as_ref().err()?.note()
    }

    /// Makes this the plan of a draft model with this `context`, beside a target whose weights take `target_bytes`.
    pub(super) fn place_beside(&mut self, context: usize, target_bytes: u64) {
        self.cpu_report.context = context;
        self.target_bytes = target_bytes;
    }

    /// The host memory that the model needs if the CPU runs all of it.
    pub(super) fn estimate(&self) -> MemoryEstimate<'_> {
        MemoryEstimate {
            spec: &self.spec,
            weights: &self.weights,
            stored_bytes: self.stored_bytes,
            update_bytes: self.adapter.as_ref().map_or(0, AdapterPlan::update_bytes),
            kernels: self.cpu_report.kernels,
            chunk: CHUNK,
            gpu_share: None,
            draft: self.draft.as_deref(),
        }
    }

    /// Plans to run the whole model on the CPU, and reports a shortage of memory unless the load has already failed.
    pub(super) fn fit_to_cpu(&mut self, findings: &Findings) {
        self.choose_context(None);
        let free = self.memory_free.filter(|_| !findings.has_errors());
        if let Some(shortage) = free.and_then(|free| self.estimate().shortage(self.cpu_report.context, free)) {
            self.cpu_report.experts_on_disk = true;
            findings.add(shortage);
        }
    }

    /// How the model would run, if the GPU passes its check at load.
    pub fn report(&self) -> LoadReport {
        let mut report = self.cpu_report.clone();
        let head = self.weights.draft_head.as_ref().map(|head| head.name().into());
        report.drafter = self.draft.as_ref().map(|draft| draft.name.clone()).or(head);
        if let Some(gpu) = &self.gpu {
            gpu.describe(&mut report);
        }
        report.vision = match &self.sight {
            Ok(sight) if report.division.is_some() => Vision::Ready { bytes: sight.tower.gpu_bytes() },
            Ok(sight) => Vision::Ready { bytes: sight.bytes() },
            Err(blind) => blind.vision(),
        };
        report
    }
}
