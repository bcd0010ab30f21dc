//! Whether a model will fit in memory.

use std::path::Path;

use sconce_engine::{Control, CudaMemory, Engine, USUAL_CONTEXT, with_room_to_spare};
use sconce_protocol::{Code, Device, Diagnostic, Event, LoadOptions, LoadReport, Memory, Outcome, Request, Vision};
use sconce_session::{ModelEntry, Verdict};

use super::{Catalogue, InstalledModel, Speeds};

/// The working memory that a download is taken to need, on the host and on a GPU. Only its headers would tell.
const USUAL_WORKING_BYTES: u64 = 100_000_000;
const USUAL_GPU_WORKING_BYTES: u64 = 1_000_000_000;

/// Reads the headers of a model on this machine, and fills in `entry` from them. It never waits for the chat's engine.
pub fn examine(
    catalogue: &Catalogue,
    stored: InstalledModel,
    entry: &mut ModelEntry,
    mut options: LoadOptions,
    speeds: &mut Speeds,
) {
    let of_entry = catalogue.entries.get(&stored.name).map(|entry| entry.settings.clone()).unwrap_or_default();
    let own = of_entry.or(&stored.modelfile.settings);
    options.context = options.context.or(own.context);
    options.threads = options.threads.or(own.threads);
    if options.device == Device::Auto {
        options.device = own.device.unwrap_or_default();
    }
    catalogue.projector_of(&stored).add_to(&mut options);
    let free = options.memory_free;
    let (mut outcome, mut diagnostics) = check(&stored.path, options.clone());
    // With its memory unchecked, a model that is too big still gives its report.
    if diagnostics.iter().any(|diagnostic| diagnostic.code == Code::MemoryShort) {
        options.memory_free = None;
        options.context.get_or_insert(USUAL_CONTEXT);
        (outcome, diagnostics) = check(&stored.path, options.clone());
    }
    let Outcome::Loaded(report) = outcome else {
        entry.verdict = Some(Verdict::Unsupported);
        entry.about = diagnostics.into_iter().find(|it| it.is_error()).map(|it| it.message).unwrap_or_default();
        return;
    };
    let falls_back = diagnostics.iter().any(|diagnostic| diagnostic.code == Code::DeviceFallback);
    let mut verdict = verdict_for_report(&report, falls_back, free);
    if verdict == Verdict::Fits && tower_overfills_gpu(&report, || sconce_engine::gpu_memory_free(&options)) {
        verdict = Verdict::Tight;
    }
    entry.verdict = Some(verdict);
    if !matches!(verdict, Verdict::TooBig { .. }) {
        entry.speed = speeds.of_installed(&stored.path, &report);
    }
    entry.sees = matches!(report.vision, Vision::Ready { .. } | Vision::NeedsProjector);
    entry.format.clone_from(&report.format);
    entry.report = Some(*report);
}

pub(super) fn check(path: &Path, options: LoadOptions) -> (Outcome, Vec<Diagnostic>) {
    let (request, mut diagnostics) = (Request::Check { path: path.to_owned(), options }, Vec::new());
    let outcome = Engine::new().run(request, &Control::default(), |event| {
        if let Event::Diagnostic(diagnostic) = event {
            diagnostics.push(diagnostic);
        }
    });
    (outcome, diagnostics)
}

/// The verdict on a model from its report. What a GPU holds in its own memory does not count against the host's.
fn verdict_for_report(report: &LoadReport, falls_back: bool, free: Option<u64>) -> Verdict {
    let memory = report.division.map_or(report.memory, |it| it.host_memory);
    let tower_bytes = match report.vision {
        Vision::Ready { bytes } if report.division.is_none() => bytes,
        _ => 0,
    };
    let on_host = match verdict_for_headers(memory, free) {
        // The tower is loaded with the first picture, so a model that lacks room only for that still runs.
        Verdict::Fits if verdict(memory.total_bytes() + tower_bytes, free) != Verdict::Fits => Verdict::Tight,
        verdict => verdict,
    };
    match on_host {
        Verdict::Fits | Verdict::Tight if falls_back && report.division.is_some() => Verdict::PartlyOnCpu,
        Verdict::Fits | Verdict::Tight if falls_back => Verdict::CpuOnly,
        verdict => verdict,
    }
}

/// Whether a GPU with memory of its own lacks room for the tower beside the model, so that the CPU would read pictures.
fn tower_overfills_gpu(report: &LoadReport, gpu_free: impl FnOnce() -> Option<u64>) -> bool {
    let (Vision::Ready { bytes }, Some(division)) = (&report.vision, report.division) else { return false };
    gpu_free().is_some_and(|free| division.gpu_memory.total_bytes() + bytes > free)
}

fn verdict_for_headers(memory: Memory, free: Option<u64>) -> Verdict {
    match (verdict(memory.total_bytes(), free), verdict(memory.least_bytes(), free)) {
        (_, too_big @ Verdict::TooBig { .. }) => too_big,
        (Verdict::TooBig { .. }, _) => Verdict::FromDisk,
        (whole, _) => whole,
    }
}

/// The memory that a download could have.
#[derive(Default)]
pub struct MemoryBudget {
    pub host: Option<u64>,
    pub gpu: Option<CudaMemory>,
    pub context: Option<usize>,
}

impl MemoryBudget {
    /// Measures the free memory, which may start the GPU's driver.
    pub fn new(options: &LoadOptions) -> Self {
        Self { host: options.memory_free, gpu: sconce_engine::cuda_memory(options), context: options.context }
    }

    /// Whether a download would run on CUDA, if it fits.
    pub(super) fn uses_cuda(&self) -> bool {
        self.gpu == Some(CudaMemory::Unified) || self.gpu_room().is_some()
    }

    /// The GPU's own memory that is left for a model. It is `None` if there is no such memory, or if it is full.
    fn gpu_room(&self) -> Option<u64> {
        self.gpu?.own_bytes()?.checked_sub(USUAL_GPU_WORKING_BYTES)
    }

    /// The verdict on a download. Only the size of its weights is known, so its KV cache is taken to be typical for
    /// that size.
    pub fn verdict(&self, weights_bytes: u64) -> Verdict {
        let usual_cache = (weights_bytes / 4).clamp(200_000_000, 1_200_000_000);
        let cache = (usual_cache / USUAL_CONTEXT as u64).saturating_mul(self.context.unwrap_or(USUAL_CONTEXT) as u64);
        let needed = weights_bytes.saturating_add(cache).saturating_add(USUAL_WORKING_BYTES);
        let Some(gpu) = self.gpu_room() else {
            return verdict(needed, self.host);
        };
        match verdict(needed, Some(gpu)) {
            Verdict::TooBig { by_bytes } => match verdict(by_bytes, self.host) {
                too_big @ Verdict::TooBig { .. } => too_big,
                _ => Verdict::PartlyOnCpu,
            },
            whole => whole,
        }
    }
}

fn verdict(needed: u64, free: Option<u64>) -> Verdict {
    match free {
        Some(free) if needed > free => Verdict::TooBig { by_bytes: needed - free },
        Some(free) if needed > with_room_to_spare(free) => Verdict::Tight,
        _ => Verdict::Fits,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn experts_that_do_not_fit_are_read_from_disk() {
        let mut memory = Memory::default();
        (memory.weights_bytes, memory.streamable_bytes) = (1000, 800);
        let verdicts = [2000, 1000, 999, 200, 150].map(|free| verdict_for_headers(memory, Some(free)));
        let too_big = Verdict::TooBig { by_bytes: 50 };
        assert_eq!(verdicts, [Verdict::Fits, Verdict::Tight, Verdict::FromDisk, Verdict::FromDisk, too_big]);
    }

    #[test]
    fn only_the_hosts_part_is_held_to_the_hosts_memory() {
        let mut report = LoadReport::default();
        report.memory.weights_bytes = 1000;
        assert_eq!(verdict_for_report(&report, true, Some(2000)), Verdict::CpuOnly);
        report.division.insert(Default::default()).host_memory.weights_bytes = 100;
        let verdicts = [(false, 200), (true, 200), (true, 90)].map(|it| verdict_for_report(&report, it.0, Some(it.1)));
        assert_eq!(verdicts, [Verdict::Fits, Verdict::PartlyOnCpu, Verdict::TooBig { by_bytes: 10 }]);
    }

    #[test]
    fn a_tower_counts_but_does_not_keep_a_model_from_running() {
        let mut report = LoadReport::default();
        report.memory.weights_bytes = 1000;
        assert_eq!(verdict_for_report(&report, false, Some(1500)), Verdict::Fits);
        report.vision = Vision::Ready { bytes: 600 };
        let verdicts = [2500, 1700, 1500].map(|free| verdict_for_report(&report, false, Some(free)));
        assert_eq!(verdicts, [Verdict::Fits, Verdict::Tight, Verdict::Tight]);
    }

    #[test]
    fn a_tower_needs_room_on_the_gpu_that_holds_its_model() {
        let mut report = LoadReport::default();
        report.division.insert(Default::default()).gpu_memory.weights_bytes = 1000;
        assert!(!tower_overfills_gpu(&report, || Some(1000)));
        report.vision = Vision::Ready { bytes: 600 };
        assert_eq!([1600, 1599].map(|free| tower_overfills_gpu(&report, || Some(free))), [false, true]);
    }

    #[test]
    fn a_download_has_the_gpus_memory_and_then_the_hosts() {
        const GB: u64 = 1_000_000_000;
        let budget = MemoryBudget { host: Some(8 * GB), gpu: Some(CudaMemory::Own(24 * GB)), context: None };
        let verdicts = [16, 21, 26].map(|weights| budget.verdict(weights * GB));
        assert_eq!(verdicts, [Verdict::Fits, Verdict::Tight, Verdict::PartlyOnCpu]);
        assert!(matches!(budget.verdict(32 * GB), Verdict::TooBig { by_bytes } if by_bytes / GB == 2));
    }

    #[test]
    fn verdicts_follow_the_share_of_free_memory() {
        let verdicts = [500, 900, 1000, 1200].map(|needed| verdict(needed, Some(1000)));
        assert_eq!(verdicts, [Verdict::Fits, Verdict::Tight, Verdict::Tight, Verdict::TooBig { by_bytes: 200 }]);
    }
}
