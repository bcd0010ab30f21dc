//! One list of the catalogue and of every store on the machine.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use sconce_engine::Control;
use sconce_protocol::{Diagnostic, LoadOptions};
use sconce_session::{ModelEntry, Place, Verdict};

use super::catalogue::Entry;
use super::hub::{self, HubId, cache};
use super::stores::{self, InstalledModel};
use super::{Catalogue, MemoryBudget, Source, Speeds, remembered};
use crate::abort::Abort;

impl Catalogue {
    /// Lists the models of `stored`, then the catalogue's other entries, then what cannot be used. It reads no headers,
    /// so an installed model has no verdict before [`examine`](super::examine).
    pub fn list(&self, stored: &[InstalledModel], budget: &MemoryBudget) -> Vec<ModelEntry> {
        let mut rows: Vec<_> = stored.iter().map(|model| self.local_row(model)).collect();
        let local: HashSet<_> = rows.iter().map(|row| row.name.clone()).collect();
        let others = self.entries.iter().filter(|(name, _)| !local.contains(*name));
        let mut others: Vec<_> = others.map(|(name, entry)| distant_row(name, entry, budget)).collect();
        others.sort_by_key(|row| (row.place, row.bytes));
        rows.extend(others);
        let refused = stores::refused().filter(|(_, refusal)| !self.entries.contains_key(&refusal.subject));
        rows.extend(refused.map(|(store, refusal)| ModelEntry {
            origin: store.to_owned(),
            verdict: Some(Verdict::Unsupported),
            ..row_about(refusal)
        }));

        let (paths, mistakes) = remembered::all();
        rows.extend(paths.into_iter().filter(|path| !self.entries.contains_key(path)).filter_map(row_if_gone));
        let problems = stores::problems().into_iter().chain(mistakes);
        rows.extend(problems.map(|problem| ModelEntry { place: Place::Problem, ..row_about(problem) }));
        rows
    }

    /// The GGUF quantizations that a Hub repository offers, smallest first, each with its verdict and its speed on this
    /// machine.
    pub fn quantizations(
        &self,
        id: &HubId,
        options: &LoadOptions,
        control: &Control,
    ) -> Result<Vec<ModelEntry>, Abort> {
        let mut entries = hub::quantizations(id, control)?;
        let budget = MemoryBudget::new(options);
        let mut speeds = Speeds::load(options, &budget);
        let active_share = self.active_share(id);
        for entry in &mut entries {
            entry.verdict = entry.bytes.map(|bytes| budget.verdict(bytes));
            entry.speed = speeds.of_row(entry, active_share);
        }
        Ok(entries)
    }

    /// The models on this machine. One that the catalogue names is listed by that name.
    pub fn stored(&self) -> Vec<InstalledModel> {
        let found = stores::all();
        let by_path: HashMap<_, _> = found.iter().rev().map(|model| (&model.path, model)).collect();
        let mut named = Vec::new();
        for (name, entry) in &self.entries {
            let path = match entry.source() {
                Some(Source::Path(path)) => path,
                Some(Source::Hub(id)) if let Some(path) = cache::locate(&id) => path,
                _ => continue,
            };
            named.push(match by_path.get(&path) {
                Some(&model) => InstalledModel { name: name.clone(), ..model.clone() },
                None => InstalledModel::at(name, "path", &path),
            });
        }
        let taken: HashSet<_> = named.iter().map(|model| model.path.clone()).collect();
        let mut listed: HashSet<_> = named.iter().map(|model| real_path(&model.path)).collect();
        for mut model in found.into_iter().filter(|model| !taken.contains(&model.path)) {
            let real = real_path(&model.path);
            // The catalogue's names and the working folder's files come before the names in a store.
            let means_another = Path::new(&model.name).canonicalize().is_ok_and(|here| here != real);
            if self.entries.contains_key(&model.name) || means_another && model.store != cache::STORE {
                model.name = model.path.display().to_string();
            }
            if listed.insert(real) || model.store != stores::OWN_FOLDER {
                named.push(model);
            }
        }
        for name in remembered::all().0 {
            let path = Path::new(&name);
            if path.exists() && listed.insert(real_path(path)) {
                named.push(InstalledModel::at(&name, remembered::STORE, path));
            }
        }
        named
    }

    fn local_row(&self, model: &InstalledModel) -> ModelEntry {
        ModelEntry {
            about: self.entries.get(&model.name).map(|entry| entry.about.clone()).unwrap_or_default(),
            name: model.name.clone(),
            format: model.format.clone(),
            bytes: Some(model.bytes),
            place: Place::Local,
            origin: model.store.to_owned(),
            is_remembered: model.store == remembered::STORE,
            ..ModelEntry::default()
        }
    }
}

fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn row_about(problem: Diagnostic) -> ModelEntry {
    ModelEntry {
        about: format!("{} {}", problem.message, problem.hint),
        name: problem.subject,
        ..ModelEntry::default()
    }
}

/// The row of a remembered path that no longer leads to anything. It stays listed, since its disk may come back.
fn row_if_gone(path: String) -> Option<ModelEntry> {
    let about = match Path::new(&path).try_exists() {
        Ok(true) => return None,
        Ok(false) => "Nothing is at this path any more. It may have moved, or be on a disk that is not mounted.".into(),
        Err(error) => format!("The path cannot be reached: {error}."),
    };
    Some(ModelEntry {
        name: path,
        about,
        origin: remembered::STORE.to_owned(),
        verdict: Some(Verdict::Missing),
        is_remembered: true,
        ..ModelEntry::default()
    })
}

fn distant_row(name: &str, entry: &Entry, budget: &MemoryBudget) -> ModelEntry {
    let (name, about, format) = (name.to_owned(), entry.about.clone(), entry.format.clone());
    let row = ModelEntry { name, about, format, sees: entry.sees, ..ModelEntry::default() };
    match entry.source() {
        Some(Source::Server(server)) => ModelEntry { place: Place::Server, origin: server.host(), ..row },
        Some(Source::Hub(id)) => ModelEntry {
            format: id.tag().map_or(row.format, str::to_owned),
            bytes: entry.bytes,
            place: Place::Download,
            origin: entry.licence.clone(),
            verdict: entry.bytes.map(|bytes| budget.verdict(bytes)),
            ..row
        },
        _ => ModelEntry {
            origin: "missing".into(),
            verdict: Some(Verdict::Unsupported),
            about: entry.why_missing(),
            ..row
        },
    }
}
