//! The models that are on this machine already. Other programs' stores are only ever read.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::hub::cache;
use crate::hub::layout::{self, Variant};
use crate::{files, paths};

const OLLAMA_HOST: &str = "registry.ollama.ai/";
const OLLAMA_LIBRARY: &str = "registry.ollama.ai/library/";

#[derive(Clone, Debug)]
pub struct Stored {
    /// A MODEL that resolves to it.
    pub name: String,
    /// As `Q4_K_M` or `bf16`, going by file names and configuration; empty if they do not say.
    pub format: String,
    pub bytes: u64,
    pub store: &'static str,
    pub path: PathBuf,
}

impl Stored {
    fn new(name: String, store: &'static str, folder: &Path, variant: &Variant) -> Self {
        let format = match &variant.entry {
            Some(file) => layout::gguf_stem(file).and_then(|(stem, _)| layout::tag_of(stem)),
            None => files::read_json(&folder.join(layout::CONFIG)).as_ref().and_then(declared_format),
        };
        let bytes = variant.files.iter().filter_map(|name| files::size(&folder.join(name))).sum();
        Self { name, format: format.unwrap_or_default(), bytes, store, path: variant.path_in(folder) }
    }

    /// A folder or file outside any store.
    pub(super) fn at(name: &str, path: &Path) -> Self {
        let (name, store) = (name.to_owned(), "path");
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        match variants_in(folder).iter().find(|variant| variant.path_in(folder) == path) {
            Some(variant) => Self::new(name, store, folder, variant),
            None => {
                Self { name, format: String::new(), bytes: files::size(path).unwrap_or(0), store, path: path.into() }
            }
        }
    }
}

pub fn all() -> Vec<Stored> {
    let cached = cache::models().into_iter();
    let cached = cached.map(|(id, variant, snapshot)| Stored::new(id.to_string(), cache::STORE, &snapshot, &variant));
    cached.chain(of_other_programs()).collect()
}

pub fn of_other_programs() -> Vec<Stored> {
    let mut models = Vec::new();
    for root in ollama_roots() {
        models.extend(files::names_under(&root.join("manifests")).iter().filter_map(|name| ollama(&root, name)));
    }
    models.extend(in_plain_folders());
    let mut taken = HashSet::new();
    for model in models.iter_mut().filter(|model| !taken.insert(model.name.clone())) {
        model.name = model.path.display().to_string();
    }
    models
}

/// The model of another program that goes by this name.
pub fn find(name: &str) -> Option<Stored> {
    let (repository, tag) = name.rsplit_once(':').unwrap_or((name, "latest"));
    let prefix = [OLLAMA_LIBRARY, OLLAMA_HOST].get(repository.matches('/').count()).unwrap_or(&"");
    let manifest = format!("{prefix}{repository}/{tag}");
    let is_plain = Path::new(&manifest).components().all(|part| matches!(part, Component::Normal(_)));
    let from_ollama = ollama_roots().iter().filter(|_| is_plain).find_map(|root| ollama(root, &manifest));
    if from_ollama.is_some() || name.contains('/') {
        return from_ollama;
    }
    in_plain_folders().into_iter().find(|model| model.name == name)
}

fn ollama_roots() -> Vec<PathBuf> {
    let usual = || vec![paths::home().join(".ollama/models"), "/usr/share/ollama/.ollama/models".into()];
    paths::from_env("OLLAMA_MODELS").map_or_else(usual, |root| vec![root])
}

fn in_plain_folders() -> Vec<Stored> {
    let home = paths::home();
    let mut models = Vec::new();
    for root in [home.join(".lmstudio/models"), home.join(".cache/lm-studio/models")] {
        let repositories = files::children(&root).into_iter().flat_map(|publisher| files::children(&publisher));
        models.extend(repositories.flat_map(|repository| named_by_file("LM Studio", &repository)));
    }
    let llama_cpp = || Some(directories::BaseDirs::new()?.cache_dir().join("llama.cpp"));
    models
        .extend(paths::from_env("LLAMA_CACHE").or_else(llama_cpp).iter().flat_map(|it| named_by_file("llama.cpp", it)));
    models
}

/// `manifest` is `HOST/NAMESPACE/NAME/TAG`.
fn ollama(root: &Path, manifest: &str) -> Option<Stored> {
    let blob = |descriptor: &Value| {
        let hash = descriptor["digest"].as_str()?.strip_prefix("sha256:")?;
        hash.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| root.join("blobs").join(format!("sha256-{hash}")))
    };
    let json = files::read_json(&root.join("manifests").join(manifest))?;
    let layers = json["layers"].as_array()?;
    let path = blob(layers.iter().find(|layer| layer["mediaType"] == "application/vnd.ollama.image.model")?)?;
    let config = blob(&json["config"]).and_then(|path| files::read_json(&path)).unwrap_or_default();
    let (name, tag) = manifest.rsplit_once('/')?;
    let name = name.trim_start_matches(OLLAMA_LIBRARY).trim_start_matches(OLLAMA_HOST);
    let format = config["file_type"].as_str().unwrap_or_default().to_owned();
    Some(Stored { name: format!("{name}:{tag}"), format, bytes: files::size(&path)?, store: "Ollama", path })
}

fn named_by_file(store: &'static str, folder: &Path) -> Vec<Stored> {
    let stored = |variant: &Variant| {
        let stem = variant.entry.as_deref().and_then(layout::gguf_stem).map(|(stem, _)| stem);
        Stored::new(stem.unwrap_or(files::file_name(folder)).to_owned(), store, folder, variant)
    };
    variants_in(folder).iter().map(stored).collect()
}

fn variants_in(folder: &Path) -> Vec<Variant> {
    let names: Vec<_> = files::children(folder).iter().map(|path| files::file_name(path).to_owned()).collect();
    let mut variants = layout::quantizations(&names);
    if layout::has_safetensors(&names) {
        variants.extend(layout::choose(&names, None, |name| files::read_json(&folder.join(name))));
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
