//! The catalogue: the built-in entries of `models.toml`, and the user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce_protocol::{Code, Diagnostic, Sampling};
use sconce_session::toml_file::{self, Table};
use sconce_session::{Settings, did_you_mean};
use toml_edit::{Item, TableLike};

use super::{Model, Source, stores};
use crate::models::hub::{HubId, link};
use crate::openai::Server;
use crate::{config, paths};

const BUILT_IN: &str = include_str!("../../models.toml");

#[derive(Clone, Debug, Default)]
pub struct Catalogue {
    pub(super) entries: BTreeMap<String, Entry>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Entry {
    /// The model's path, Hub id or name in another program's store. It is empty for a server.
    source: String,
    /// Whether the source is sconce's own choice, and not the user's.
    built_in: bool,
    server: Option<Server>,
    pub settings: Settings,
    /// The sampler settings of a built-in entry. They are not among `settings`, which win over the model's files.
    advised_sampling: Sampling,
    /// The model's `mmproj` file.
    pub projector: Option<PathBuf>,
    /// Whether the model can see pictures, which only its entry can say before it is downloaded.
    pub sees: bool,
    pub about: String,
    pub format: String,
    pub bytes: Option<u64>,
    pub licence: String,
    /// The share of the weights that a token reads, if that is not all of them.
    active_share: Option<f64>,
    pub recommend: Option<u32>,
    /// Whether the user gave the rank, which then holds at any speed and download size.
    pub is_ranked_by_user: bool,
}

impl Catalogue {
    /// Reads the catalogue. A mistake in the user's file costs a warning and that key or entry, never the rest.
    pub fn load() -> (Self, Vec<Diagnostic>) {
        let (mut catalogue, mut warnings) = Self::built_in();
        warnings.extend(config::read(&paths::models_file(), |root| catalogue.add_all(root)));
        (catalogue, warnings)
    }

    pub(super) fn built_in() -> (Self, Vec<Diagnostic>) {
        let mut catalogue = Self::default();
        let warnings = toml_file::read("the built-in models.toml", BUILT_IN, |root| catalogue.add_all(root));
        for entry in catalogue.entries.values_mut() {
            entry.advised_sampling = std::mem::take(&mut entry.settings.sampling);
            entry.built_in = true;
            entry.is_ranked_by_user = false;
        }
        (catalogue, warnings)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Resolves a MODEL. It tries a name in the catalogue, a path, a name in another program's store and a Hub id, in
    /// that order.
    pub fn resolve(&self, text: &str) -> Result<Model, Diagnostic> {
        self.resolve_from(text, Path::new(""))
    }

    /// Resolves a MODEL whose path, if it is a relative one, starts at `folder`.
    pub(super) fn resolve_from(&self, text: &str, folder: &Path) -> Result<Model, Diagnostic> {
        if let Some(entry) = self.entries.get(text) {
            let model = entry.model().ok_or_else(|| {
                let hint = format!("Correct its entry in {}.", paths::models_file().display());
                Diagnostic::new(Code::ModelNotFound, text, entry.why_missing(), hint)
            })?;
            let model = self.with_built_in_settings(model);
            // An entry whose name is its source only holds what `/set save` kept for that model.
            let inherited = if entry.source == text { model.entry } else { Settings::default() };
            let named_projector = entry.projector.clone();
            return Ok(Model { name: text.to_owned(), entry: entry.settings.or(&inherited), named_projector, ..model });
        }
        let model = locate(text, folder).ok_or_else(|| {
            if let Some(refusal) = refusal(text) {
                return refusal;
            }
            let stored = stores::of_other_programs();
            let close = did_you_mean(text, self.names().chain(stored.iter().map(|model| model.name.as_str())), "");
            let message = "It is not a folder, a file, a Hub id (owner/name) or a name in models.toml.";
            let hint = format!("{close} `sconce list --all` shows the names.");
            Diagnostic::new(Code::ModelNotFound, text, message, hint.trim_start())
        })?;
        // Settings saved for a path are kept under its full name.
        let saved = self.entries.get(&model.name).map(|entry| entry.settings.clone()).unwrap_or_default();
        let named_projector = self.entries.get(&model.name).and_then(|entry| entry.projector.clone());
        let model = self.with_built_in_settings(model);
        Ok(Model { entry: saved.or(&model.entry), named_projector, ..model })
    }

    /// Gives a model the settings of the built-in entry for its repository, with the user's changes. They apply under
    /// any name and in any store.
    fn with_built_in_settings(&self, model: Model) -> Model {
        let is_same = |entry: &&Entry| HubId::parse(&entry.source).is_some_and(|id| is_from(&model, id.repository()));
        match self.entries.values().filter(|entry| entry.built_in).find(is_same) {
            Some(it) => Model { entry: it.settings.clone(), advised_sampling: it.advised_sampling.clone(), ..model },
            None => model,
        }
    }

    /// The share of its weights that a token reads, if an entry describes the repository of `id`.
    pub fn active_share(&self, id: &HubId) -> Option<f64> {
        let is_same = |other: HubId| other.repository().eq_ignore_ascii_case(id.repository());
        let entries = self.entries.values().filter(|entry| HubId::parse(&entry.source).is_some_and(is_same));
        entries.filter_map(Entry::active_share).next()
    }

    fn add_all(&mut self, root: &mut Table) {
        root.table("models", |models| models.each_table(|name, table| self.add(name, table)));
    }

    fn add(&mut self, name: &str, table: &mut Table) {
        let source: Option<String> = table.get("source");
        let server = Server::read(table);
        let settings = Settings::read_toml(table);
        let (about, format, licence) = (table.get("about"), table.get("format"), table.get("licence"));
        let (bytes, recommend) = (table.checked("size_gb", config::gigabytes), table.get("recommend"));
        let active_share = table.checked("active_share", share);
        let sees: Option<bool> = table.get("sees");
        let projector = table
            .get("projector")
            .map(|path: String| paths::models_file().with_file_name("").join(paths::expand(&path)));
        let base = match (source, server, self.entries.get(name)) {
            (Some(_), Some(_), _) => return table.complain("has both a source and a url", "Remove one of them."),
            (Some(source), None, Some(known)) if source == known.source => known.clone(),
            (Some(source), None, _) => Entry { source, ..Entry::default() },
            (None, Some(server), _) => Entry { server: Some(server), ..Entry::default() },
            (None, None, Some(known)) => known.clone(),
            (None, None, None) => {
                return table.complain(
                    "is ignored: it has no usable source or url",
                    "Add one. A name with a dot in it goes in quotes, as [models.\"qwen2.5\"].",
                );
            }
        };
        let entry = Entry {
            settings: settings.or(&base.settings),
            projector: projector.or(base.projector),
            sees: sees.unwrap_or(base.sees),
            about: about.unwrap_or(base.about),
            format: format.unwrap_or(base.format),
            bytes: bytes.or(base.bytes),
            licence: licence.unwrap_or(base.licence),
            active_share: active_share.or(base.active_share),
            recommend: recommend.or(base.recommend),
            is_ranked_by_user: recommend.is_some(),
            ..base
        };
        self.entries.insert(name.to_owned(), entry);
    }
}

impl Entry {
    pub fn source(&self) -> Option<Source> {
        self.model().map(|model| model.source)
    }

    /// The share of its weights that a token reads. A built-in entry that gives none is a dense model.
    pub fn active_share(&self) -> Option<f64> {
        self.active_share.or(self.built_in.then_some(1.0))
    }

    pub fn why_missing(&self) -> String {
        match refusal(&self.source) {
            Some(refusal) => format!("Its source, {}, cannot be used. {}", self.source, refusal.message),
            None => format!("Its source, {}, is not a folder, a file or a Hub id.", self.source),
        }
    }

    /// The entry's model, without the entry's name and settings. A relative path starts at the folder of `models.toml`.
    fn model(&self) -> Option<Model> {
        match &self.server {
            Some(server) => Some(Model::new(server.url.clone(), Source::Server(server.clone()))),
            None => {
                let mut model = locate(&self.source, paths::models_file().parent()?)?;
                if let (Source::Hub(id), true) = (&mut model.source, self.built_in) {
                    *id = id.clone().or_nearest();
                }
                Some(model)
            }
        }
    }
}

fn share(value: f64) -> Result<f64, String> {
    if value > 0.0 && value <= 1.0 { Ok(value) } else { Err(format!("it must be above 0 and at most 1, not {value}")) }
}

/// Resolves any MODEL but a name in the catalogue. The model gets its full name.
fn locate(text: &str, folder: &Path) -> Option<Model> {
    let path = folder.join(paths::expand(text));
    if !text.is_empty() && path.exists() {
        let path: PathBuf = std::path::absolute(path).ok()?.components().collect();
        return Some(Model::new(path.display().to_string(), Source::Path(path)));
    }
    if let Some(stored) = stores::find(text) {
        let stored = stored.ok()?;
        return Some(Model { modelfile: stored.modelfile, ..Model::new(stored.name, Source::Path(stored.path)) });
    }
    // `models/tiny.gguf` is a mistyped path, and is not to be asked of the Hub.
    let id = HubId::parse(text).filter(|id| !id.repository().ends_with(".gguf"))?;
    Some(Model::new(id.to_string(), Source::Hub(id)))
}

/// Why `text` cannot be used, though it does name a model.
fn refusal(text: &str) -> Option<Diagnostic> {
    stores::find(text).and_then(Result::err).or_else(|| link::refusal(text))
}

/// Whether the model is a copy of a Hub repository's. Each store spells `owner/name` in its own way.
fn is_from(model: &Model, repository: &str) -> bool {
    let repository = repository.to_lowercase();
    let path = match &model.source {
        Source::Hub(id) => return id.repository().eq_ignore_ascii_case(&repository),
        Source::Server(_) => return false,
        Source::Path(path) => path.to_string_lossy().to_lowercase().replace('\\', "/") + "/",
    };
    let lm_studio = format!("/{repository}/");
    let hub_cache = format!("/models--{}/", repository.replace('/', "--"));
    let llama_cpp = format!("/{}_", repository.replace('/', "_"));
    let ollama = format!("hf.co/{repository}:");
    [lm_studio, hub_cache, llama_cpp].iter().any(|part| path.contains(part))
        || model.name.to_lowercase().starts_with(&ollama)
}

/// Puts `settings` over those of this model's entry in the user's `models.toml`, and returns that file's path.
pub fn save_settings(model: &Model, settings: &Settings) -> Result<PathBuf, Diagnostic> {
    let path = paths::models_file();
    let is_new = !Catalogue::load().0.entries.contains_key(&model.name);
    save_entry(&path, &model.name, is_new, &settings.or(&model.entry)).map(|()| path)
}

/// Writes `settings` into the entry `name`. A new entry also gets that name as its source.
fn save_entry(path: &Path, name: &str, is_new: bool, settings: &Settings) -> Result<(), Diagnostic> {
    config::edit(path, |root| {
        let entry = table_in(table_in(root, "models")?, name)?;
        if is_new {
            toml_file::set(entry, "source", name.into());
        }
        settings.write_toml(entry)
    })
}

fn table_in<'a>(parent: &'a mut dyn TableLike, key: &str) -> Result<&'a mut dyn TableLike, String> {
    if !parent.contains_key(key) {
        let mut table = toml_edit::Table::new();
        table.set_implicit(true);
        parent.insert(key, Item::Table(table));
    }
    parent.get_mut(key).and_then(Item::as_table_like_mut).ok_or_else(|| format!("{key} is not a table"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_entry_is_a_hub_id_with_a_size_and_a_licence() {
        let mut catalogue = Catalogue::default();
        assert_eq!(toml_file::read("models.toml", BUILT_IN, |root| catalogue.add_all(root)), []);
        assert!(catalogue.entries.values().any(|entry| entry.recommend.is_some()));
        for (name, entry) in &catalogue.entries {
            let id = HubId::parse(&entry.source).expect(name);
            assert!(id.tag().is_some() || !entry.format.is_empty(), "{name}");
            assert!(entry.bytes.is_some() && !entry.licence.is_empty() && !entry.about.is_empty(), "{name}");
        }
    }

    #[test]
    fn a_users_settings_go_over_the_built_in_ones_of_the_same_model() {
        let sampling = |entry: &str| {
            let (mut catalogue, text) = (Catalogue::built_in().0, format!("[models.smollm3-3b-q4]\n{entry}"));
            assert_eq!(toml_file::read("models.toml", &text, |root| catalogue.add_all(root)), []);
            let model = catalogue.resolve("smollm3-3b-q4").unwrap();
            (model.advised_sampling.temperature, model.entry.sampling.top_k)
        };
        assert_eq!(sampling("top_k = 5"), (Some(0.6), Some(5)));
        assert_eq!(sampling("source = 'other/model'"), (None, None));
    }

    #[test]
    fn saved_settings_read_back_and_keep_the_comments() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("models.toml");
        let before = "# Mine\n[models.small]\nsource = 'a/b'\n# Careful\ntop-p = 0.5 # low\nmin_p = 0.1\n";
        std::fs::write(&path, before).unwrap();
        let system = Some("Say \"hi\"\n[models.x]".to_owned());
        let mut settings = Settings { system, think: Some(false), context: Some(512), ..Settings::default() };
        settings.device = Some(sconce_protocol::Device::Cpu);
        (settings.sampling.top_p, settings.sampling.temperature) = (Some(0.9), Some(1e-7));
        (settings.sampling.presence_penalty, settings.sampling.penalty_window) = (Some(-1.0), Some(64));
        (settings.stop, settings.loop_guard) = (Some(vec!["\n\n".into(), "\"'\x7f".into()]), Some(false));
        save_entry(&path, "small", false, &settings).unwrap();
        let effort = Some(sconce_protocol::ReasoningEffort::High);
        let other = Settings { think: Some(true), reasoning_effort: effort, ..settings.clone() };
        save_entry(&path, "o/m-1.5:Q8_0", true, &other).unwrap();

        let after = std::fs::read_to_string(&path).unwrap();
        assert!(after.starts_with("# Mine\n[models.small]\nsource = 'a/b'\n# Careful\ntop-p = 0.9 # low\n"), "{after}");
        assert!(after.contains(r#"stop = ["\n\n","#), "{after}");
        let mut catalogue = Catalogue::default();
        assert_eq!(config::read(&path, |root| catalogue.add_all(root)), []);
        assert_eq!(catalogue.entries.values().map(|entry| &entry.settings).collect::<Vec<_>>(), [&other, &settings]);
        assert_eq!(catalogue.entries["o/m-1.5:Q8_0"].source, "o/m-1.5:Q8_0");
    }

    #[test]
    fn a_file_with_a_mistake_is_not_saved_over() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("models.toml");
        for text in ["[models.small", "models = 3"] {
            std::fs::write(&path, text).unwrap();
            assert_eq!(save_entry(&path, "small", true, &Settings::default()).unwrap_err().code, Code::WriteFailed);
            assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
        }
    }
}
