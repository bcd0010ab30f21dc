//! Which models can see pictures.

use std::path::{Path, PathBuf};

use sconce_protocol::{Device, LoadOptions, Outcome, Vision};
use sconce_session::Verdict;

use super::{Catalogue, InstalledModel, MemoryBudget, fit, stores};
use crate::memory;

/// The largest download that is suggested only so that a picture can be seen.
const MODEST_BYTES: u64 = 3_000_000_000;

/// A model to name when another cannot see a picture.
pub struct SeeingModel {
    pub name: String,
    /// Whether it can see as it is, without a download.
    pub is_here: bool,
}

impl Catalogue {
    /// The largest model on this machine that can see and fits in memory, or else the catalogue's best modest download.
    /// It reads models' headers, so it blocks.
    pub fn model_that_sees(&self) -> Option<SeeingModel> {
        let budget = MemoryBudget { host: memory::free(), ..MemoryBudget::default() };
        let fits = |bytes: u64| budget.verdict(bytes) == Verdict::Fits;
        let mut stored = self.stored();
        stored.sort_by_key(|model| (fits(model.bytes), model.bytes));
        let sees = |model: &InstalledModel| {
            matches!(vision_of(&model.path, self.projector_of(model)), Some(Vision::Ready { .. }))
        };
        if let Some(model) = stored.into_iter().rfind(sees) {
            return Some(SeeingModel { name: model.name, is_here: true });
        }
        let is_modest = |bytes: u64| bytes <= MODEST_BYTES && fits(bytes);
        let offered = self.entries.iter().filter(|(_, entry)| entry.sees && entry.bytes.is_some_and(is_modest));
        let (name, _) = offered.max_by_key(|(_, entry)| entry.recommend)?;
        Some(SeeingModel { name: name.clone(), is_here: false })
    }

    /// The `mmproj` file that a load of this model is given.
    pub(super) fn projector_of(&self, model: &InstalledModel) -> Option<PathBuf> {
        let named = self.entries.get(&model.name).and_then(|entry| entry.projector.clone());
        named.or_else(|| stores::projector(&model.path, &model.modelfile))
    }
}

/// Whether the model at `path` can see, by its headers. It is `None` if the model cannot be loaded.
pub fn vision_of(path: &Path, projector: Option<PathBuf>) -> Option<Vision> {
    let mut options = LoadOptions::default();
    (options.device, options.projector) = (Device::Cpu, projector);
    match fit::check(path, options).0 {
        Outcome::Loaded(report) => Some(report.vision),
        _ => None,
    }
}
