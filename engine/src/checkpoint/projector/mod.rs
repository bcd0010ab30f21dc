//! Opens the vision tower of a GGUF model: an `mmproj` file, or the tower that Ollama keeps in the model's own file.
//!
//! The result is a checkpoint with transformers' keys and tensor names, so one function serves a family's towers in every
//! kind of file.

mod config;
mod pairing;
mod tensors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce_protocol::{Code, Diagnostic};
use serde_json::Value;

use super::gguf::{self, Metadata};
use super::{Checkpoint, Container, MappedFiles, Tensors, VisionFamily, excerpt};

/// Each `clip.projector_type`, and the architectures of the models that it serves.
const FAMILIES: [(&str, VisionFamily, &[&str]); 8] = [
    ("idefics3", VisionFamily::SmolVlm, &["llama"]),
    ("qwen3vl_merger", VisionFamily::Qwen, &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"]),
    ("gemma3", VisionFamily::Gemma3, &["gemma3"]),
    ("gemma4v", VisionFamily::Gemma4, &["gemma4"]),
    ("gemma4uv", VisionFamily::Gemma4Unified, &["gemma4"]),
    ("kimivl", VisionFamily::KimiVl, &["deepseek2"]),
    ("minicpmv4_6", VisionFamily::MiniCpm, &["qwen35"]),
    ("youtuvl", VisionFamily::YoutuVl, &["deepseek2"]),
];

impl Checkpoint {
    /// Opens the vision tower of a GGUF model. That is the `projector` if one is given, or else a tower in the model's own
    /// file, or else the `mmproj` file beside it that belongs to it. Returns `None` if there is none, and for a folder.
    pub fn open_vision(&self, projector: Option<&Path>) -> Result<Option<Self>, Vec<Diagnostic>> {
        let Container::Gguf(model) = &self.container else { return Ok(None) };
        let file = match projector {
            Some(path) => Some(File::open(path)),
            None if self.tensors.keys().any(|name| name.starts_with("v.")) => Some(Ok(self.own_tower(model))),
            None => pairing::beside(&self.path, model),
        };
        file.map(|file| file?.restated(&self.path, model)).transpose().map_err(|fault| vec![fault])
    }

    fn own_tower(&self, model: &Metadata) -> File {
        let keys = model.iter().filter(|(key, _)| !key.starts_with("tokenizer."));
        let metadata = keys.map(|(key, value)| (key.clone(), value.clone())).collect();
        File { path: self.path.clone(), metadata, tensors: self.tensors.clone(), files: self.files.clone() }
    }
}

/// A GGUF that holds a tower, under its own keys and names.
struct File {
    path: PathBuf,
    metadata: Metadata,
    tensors: Tensors,
    files: MappedFiles,
}

impl File {
    fn open(path: &Path) -> Result<Self, Diagnostic> {
        let mut files = MappedFiles::default();
        let (metadata, tensors) = gguf::read(path, &mut files)?;
        Ok(Self { path: path.into(), metadata, tensors, files })
    }

    /// A key of the tower. llama.cpp puts it under `clip`, and Ollama under the model's architecture.
    fn get(&self, key: &str) -> Option<&Value> {
        self.metadata.get(&format!("{}.vision.{key}", architecture(&self.metadata)))
    }

    /// The name of the kind of tower. Ollama's files are known by their architecture.
    fn projector_type(&self) -> Option<&str> {
        let declared = self.get("projector_type").or(self.metadata.get("clip.projector_type"));
        let by_architecture = || {
            let own = architecture(&self.metadata);
            usual_projector_type(own).unwrap_or(own)
        };
        let has_tower = self.tensors.keys().any(|name| name.starts_with("v."));
        has_tower.then(|| declared.and_then(Value::as_str).unwrap_or_else(by_architecture))
    }

    /// Says why this cannot be the tower of `model`, in words that follow the file's name.
    fn mismatch(&self, model: &Metadata) -> Option<String> {
        let Some(kind) = self.projector_type() else { return Some("holds no vision tower".into()) };
        let served = architecture(model);
        let width = |file: &Metadata| file.get(&format!("{}.embedding_length", architecture(file)))?.as_u64();
        let made = self.get("projection_dim").and_then(Value::as_u64).or(width(&self.metadata));
        if let Some((made, needed)) = made.zip(width(model)).filter(|(made, needed)| made != needed) {
            return Some(format!("makes embeddings of {made} values, and the model takes {needed}"));
        }
        let (_, family, architectures) = FAMILIES.iter().find(|it| it.0 == kind)?;
        if !architectures.contains(&served) {
            return Some(format!("is a {kind} tower, which no {} model has", excerpt(served)));
        }
        // Qwen3-VL and Qwen3.5 share their kind of tower and some widths, and only deepstack tells them apart.
        let has_deepstack = self.tensors.keys().any(|name| name.starts_with("v.deepstack"));
        let needs_none = model.get(&format!("{served}.n_deepstack_layers")).is_some_and(|it| it == 0);
        let needs_deepstack = served.starts_with("qwen3vl") && !needs_none;
        (*family == VisionFamily::Qwen && has_deepstack != needs_deepstack)
            .then(|| format!("is the tower of a {} model", if has_deepstack { "Qwen3-VL" } else { "Qwen3.5" }))
    }

    fn check_fit(&self, model_path: &Path, model: &Metadata) -> Result<(), Diagnostic> {
        let Some(mismatch) = self.mismatch(model) else { return Ok(()) };
        let [own, model] = [&self.path, model_path].map(|path| path.file_name().unwrap_or_default().display());
        let message = format!("{own} does not belong to {model}: it {mismatch}.");
        let hint = "Use the mmproj file that was published with this model.";
        Err(Diagnostic::new(Code::ProjectorMismatch, self.path.display().to_string(), message, hint))
    }

    fn restated(self, model_path: &Path, model: &Metadata) -> Result<Checkpoint, Diagnostic> {
        self.check_fit(model_path, model)?;
        let (subject, name) = (self.path.display().to_string(), self.path.file_name().unwrap_or_default().display());
        let kind = self.projector_type().unwrap_or_default();
        let Some(&(_, family, _)) = FAMILIES.iter().find(|it| it.0 == kind) else {
            let message = format!("{name} has a vision tower of the kind {}, which sconce cannot run.", excerpt(kind));
            let hint = "For pictures, choose Qwen3.5, Qwen3-VL, Gemma 4, Gemma 3 or SmolVLM.";
            return Err(Diagnostic::new(Code::ArchitectureUnsupported, subject, message, hint));
        };
        let tower = config::Tower::new(&self, family);
        let (config, processor) = tower.restate()?;
        let tensors = tensors::restate(&self.tensors, family, &tower.deepstack_blocks());
        let container = Container::Folder { config, sidecar: None, colibri_formats: BTreeMap::new() };
        let Self { path, files, .. } = self;
        Ok(Checkpoint { path, container, tensors, files, processor: Some(processor), findings: Vec::new() })
    }
}

/// The kind of tower that an architecture usually has. Most models of `llama` and `deepseek2` have none.
fn usual_projector_type(architecture: &str) -> Option<&'static str> {
    let (kind, ..) = FAMILIES.iter().find(|(.., architectures)| architectures.contains(&architecture))?;
    (!matches!(architecture, "llama" | "deepseek2")).then_some(kind)
}

fn architecture(metadata: &Metadata) -> &str {
    metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default()
}
