//! Which models can see pictures, and the `mmproj` files with which GGUFs do.

use std::path::{Path, PathBuf};

use sconce_protocol::{Device, LoadOptions, LoadReport, Outcome, Vision};
use sconce_session::Verdict;

use super::{Catalogue, InstalledModel, MemoryBudget, Modelfile, fit, hub};
use crate::memory;

/// The largest download that is suggested only so that a picture can be seen.
const MODEST_BYTES: u64 = 3_000_000_000;

/// The `mmproj` file that a load is given.
pub struct Projector {
    /// If this is unset, the engine looks beside the model.
    pub path: Option<PathBuf>,
    /// Whether the user has named the file. A fault in any other costs only the pictures.
    is_named: bool,
}

impl Projector {
    /// The file that the model's entry has `named`, or else the one that Ollama or the Hugging Face cache keeps for it.
    pub(super) fn new(named: Option<&Path>, model: &Path, modelfile: &Modelfile) -> Self {
        let stored = || modelfile.projector.clone().or_else(|| hub::projector::locate(model));
        Self { path: named.map(Path::to_owned).or_else(stored), is_named: named.is_some() }
    }

    pub fn add_to(self, options: &mut LoadOptions) {
        (options.projector, options.projector_is_optional) = (self.path, !self.is_named);
    }
}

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
            report_of(&model.path, self.projector_of(model)).is_some_and(|it| matches!(it.vision, Vision::Ready { .. }))
        };
        if let Some(model) = stored.into_iter().rfind(sees) {
            return Some(SeeingModel { name: model.name, is_here: true });
        }
        let is_modest = |bytes: u64| bytes <= MODEST_BYTES && fits(bytes);
        let offered = self.entries.iter().filter(|(_, entry)| entry.sees && entry.bytes.is_some_and(is_modest));
        let (name, _) = offered.max_by_key(|(_, entry)| entry.recommend)?;
        Some(SeeingModel { name: name.clone(), is_here: false })
    }

    pub(super) fn projector_of(&self, model: &InstalledModel) -> Projector {
        let named = self.entries.get(&model.name).and_then(|entry| entry.projector.as_deref());
        Projector::new(named, &model.path, &model.modelfile)
    }
}

/// What the headers of the model at `path` say, such as whether it can see. It is `None` if the model cannot be loaded.
pub fn report_of(path: &Path, projector: Projector) -> Option<LoadReport> {
    let mut options = LoadOptions::default();
    options.device = Device::Cpu;
    projector.add_to(&mut options);
    match fit::check(path, options).0 {
        Outcome::Loaded(report) => Some(*report),
        _ => None,
    }
}
