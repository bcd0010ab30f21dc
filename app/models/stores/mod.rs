//! The models that are on this machine already. Other programs' stores are only ever read.

mod folders;
mod modelfile;
mod ollama;
mod own;
pub mod quantized;
mod split;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use sconce_protocol::Diagnostic;
use serde_json::Value;

pub use self::modelfile::Modelfile;
pub use self::own::STORE as OWN_FOLDER;
use crate::files;
use crate::models::hub::cache;
use crate::models::hub::layout::{self, Variant};

/// A model that is on this machine.
#[derive(Clone, Debug)]
pub struct InstalledModel {
    /// A MODEL that resolves to this model.
    pub name: String,
    /// The format, as `Q4_K_M` or `bf16`, going by file names and configuration. It is empty if they do not say.
    pub format: String,
    pub bytes: u64,
    pub store: &'static str,
    pub path: PathBuf,
    /// The model's Modelfile, which is empty outside Ollama's store.
    pub modelfile: Modelfile,
}

impl InstalledModel {
    fn new(name: String, store: &'static str, folder: &Path, variant: &Variant) -> Self {
        let format = match &variant.entry {
            Some(file) => layout::gguf_stem(file).and_then(|(stem, _)| layout::tag_of(stem)),
            None => files::read_json(&folder.join(layout::CONFIG)).as_ref().and_then(declared_format),
        };
        let bytes = variant.files.iter().filter_map(|name| files::size(&folder.join(name))).sum();
        let (format, path) = (format.unwrap_or_default(), variant.path_in(folder));
        Self { name, format, bytes, store, path, modelfile: Modelfile::default() }
    }

    /// Describes a folder or file outside any store.
    pub(super) fn at(name: &str, store: &'static str, path: &Path) -> Self {
        let name = name.to_owned();
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let names: Vec<_> = files::children(folder).iter().map(|path| files::file_name(path).to_owned()).collect();
        if let Some(variant) = variants_in(folder, &names).iter().find(|variant| variant.path_in(folder) == path) {
            return Self::new(name, store, folder, variant);
        }
        let bytes = files::size(path).unwrap_or(0);
        Self { name, format: String::new(), bytes, store, path: path.into(), modelfile: Modelfile::default() }
    }
}

pub fn all() -> Vec<InstalledModel> {
    let cached = cache::models().into_iter();
    let cached =
        cached.map(|(id, variant, snapshot)| InstalledModel::new(id.to_string(), cache::STORE, &snapshot, &variant));
    cached.chain(of_other_programs()).collect()
}

/// The models of other programs and of the user's own folders. One whose name stands for another goes by its path.
pub fn of_other_programs() -> Vec<InstalledModel> {
    let mut models: Vec<_> = ollama::all().into_iter().flatten().collect();
    let in_ollama = models.len();
    models.extend(in_folders());
    let mut taken = HashSet::new();
    for (index, model) in models.iter_mut().enumerate() {
        // Ollama's names come first, in any case and without their `:latest`.
        let means_ollama = index >= in_ollama && ollama::find(&model.name).is_some();
        if !taken.insert(model.name.clone()) || means_ollama || model.name.is_empty() {
            model.name = model.path.display().to_string();
        }
    }
    models
}

fn in_folders() -> impl Iterator<Item = InstalledModel> {
    // The user's folders are searched only if the caller reads that far.
    let stores = folders::all().into_iter().chain(quantized::all());
    stores.chain(std::iter::once_with(|| own::search().models).flatten())
}

/// The user's own folders, and the files in them, that could not be listed.
pub fn problems() -> Vec<Diagnostic> {
    own::search().problems
}

/// The models of other programs that sconce cannot run, each as its store and a diagnostic whose subject is the model's
/// name.
pub fn refused() -> impl Iterator<Item = (&'static str, Diagnostic)> {
    ollama::all().into_iter().filter_map(Result::err).map(|refusal| (ollama::STORE, refusal))
}

/// The model of another program or of the user's own folders that goes by this name, or why sconce cannot
/// run it.
pub fn find(name: &str) -> Option<Result<InstalledModel, Diagnostic>> {
    let named = || in_folders().find(|model| model.name == name).map(Ok);
    ollama::find(name).or_else(|| if name.is_empty() || name.contains('/') { None } else { named() })
}

/// The models that the files `names` in `folder` make up.
fn variants_in(folder: &Path, names: &[String]) -> Vec<Variant> {
    let mut variants = layout::quantizations(names);
    if layout::has_safetensors(names) {
        variants.extend(layout::choose(names, None, |name| files::read_json(&folder.join(name))));
    }
    variants
}

fn declared_format(config: &Value) -> Option<String> {
    if let Some(bits) = config["quantization"]["bits"].as_u64() {
        return Some(format!("{bits}-bit"));
    }
    let declared = [&config["quantization_config"]["quant_method"], &config["dtype"], &config["torch_dtype"]];
    Some(declared.into_iter().find_map(Value::as_str)?.replace("float", "f"))
}
