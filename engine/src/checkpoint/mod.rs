//! Reads a model's files into a config and named, checked weights. Past this module no code meets a file format or a
//! mode string.

pub mod adapter;
#[cfg(test)]
#[cfg_attr(
    not(any(feature = "cuda", target_os = "macos", all(target_os = "linux", target_arch = "x86_64"))),
    allow(dead_code)
)]
mod blank;
mod config;
mod embedding;
mod files;
mod findings;
pub mod gguf;
mod json;
mod legacy;
mod mapped;
pub mod names;
mod preview;
mod projector;
mod safetensors;
mod store;
mod tensor;
mod unsupported;
mod vision_family;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

pub use config::Config;
pub use files::{corrupt, read_text, sibling_parts};
pub use findings::{Findings, excerpt};
pub use gguf::HEADER_LIMIT as GGUF_HEADER_LIMIT;
pub use json::{read_json, read_json_text};
pub use mapped::MappedFiles;
pub use preview::Preview;
use sconce_protocol::{Code, Diagnostic};
use serde_json::{Map, Value};
pub use store::{Shape, Store};
pub use tensor::{Kind, Tensor, Tensors};
pub use unsupported::refusal as unsupported_family;
pub use vision_family::VisionFamily;

/// A model's headers, and its weights mapped but not yet read.
pub struct Checkpoint {
    path: PathBuf,
    container: Container,
    tensors: Tensors,
    pub files: MappedFiles,
    /// For the tower of a GGUF, its image processor's config. A folder has that in a file of its own.
    processor: Option<Map<String, Value>>,
    /// The diagnostics about the weights' files. Even after an error, the config and the tokenizer can be checked.
    findings: Vec<Diagnostic>,
}

enum Container {
    Folder {
        config: Map<String, Value>,
        /// ModelOpt's `hf_quant_config.json`.
        sidecar: Option<Value>,
        colibri_formats: BTreeMap<String, String>,
    },
    Gguf(gguf::Metadata),
}

/// Where the tokenizer, the template and the generation settings are.
pub enum Source<'a> {
    Folder(&'a Path),
    Gguf { path: &'a Path, metadata: &'a Map<String, Value> },
}

impl Checkpoint {
    /// Opens a folder that has a `config.json`, or a GGUF file.
    pub fn open(path: &Path) -> Result<Self, Vec<Diagnostic>> {
        let not_found = |message: String| {
            let hint = "Give a folder that has config.json and .safetensors files, or a .gguf file.";
            vec![Diagnostic::new(Code::ModelNotFound, path.display().to_string(), message, hint)]
        };
        let found =
            path.metadata().map_err(|error| not_found(format!("{} cannot be opened: {error}.", path.display())))?;
        if !found.is_dir() {
            if path.file_name().and_then(|name| name.to_str()).is_some_and(names::is_adapter) {
                return Err(vec![adapter::alone(path)]);
            }
            if path.extension().is_some_and(|it| it == "safetensors" || it == "json") {
                return Err(not_found(format!("{} is only one file of a model.", path.display())));
            }
            let mut files = MappedFiles::default();
            let (metadata, tensors) = gguf::read(path, &mut files).map_err(|fault| vec![fault])?;
            let container = Container::Gguf(metadata);
            return Ok(Self { path: path.into(), container, tensors, files, processor: None, findings: Vec::new() });
        }

        let (findings, config_path) = (Findings::default(), path.join("config.json"));
        let files = files::list(path).unwrap_or_default();
        if let Some(adapter) = files.iter().find(|name| names::is_adapter(name)) {
            let has_weights = files.iter().any(|name| name == safetensors::INDEX || names::is_model_safetensors(name));
            if !has_weights || !config_path.exists() {
                return Err(vec![adapter::alone(&path.join(adapter))]);
            }
            findings.add(adapter::ignored(&path.join(adapter)));
        }
        if let Some(refusal) = embedding::in_folder(path) {
            return Err(vec![refusal]);
        }
        let config = match read_json(&config_path) {
            Ok(Some(Value::Object(config))) => Ok(config),
            Ok(Some(_)) => Err(corrupt(&config_path, "is not a JSON object")),
            Ok(None) => {
                let gguf = files.iter().find(|name| names::is_model_gguf(name)).map(|name| path.join(name));
                let instead = gguf
                    .map_or(String::new(), |file| format!(" A GGUF is opened by its own path, as {}.", file.display()));
                return Err(not_found(format!("{} has no config.json.{instead}", path.display())));
            }
            Err(fault) => Err(fault),
        };
        let mut config = config.map_err(|fault| findings.add_for("config", fault)).unwrap_or_default();
        let sidecar = read_json(&path.join("hf_quant_config.json"));
        let sidecar = sidecar.map_err(|fault| findings.add_for("sidecar", fault)).unwrap_or_default();
        let unreadable = findings.has_errors();
        let safetensors::Contents { tensors, files, colibri_formats } = safetensors::read(path, &findings);
        if let Err(fault) = legacy::add_settings(path, &tensors, &mut config) {
            findings.add_for("settings", fault);
        }
        let findings = findings.into_diagnostics();
        if unreadable {
            return Err(findings);
        }
        let container = Container::Folder { config, sidecar, colibri_formats };
        Ok(Self { path: path.into(), container, tensors, files, processor: None, findings })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether this is a GGUF that has an MTP head and none of the model's own layers.
    pub fn is_mtp_head_alone(&self) -> bool {
        let has = |part: &str| self.tensors.keys().any(|name| name.contains(part));
        has(".nextn.") && !has("blk.0.")
    }

    /// The keys of `preprocessor_config.json`, if this came from [`Self::open_vision`].
    pub fn processor(&self) -> Option<&Map<String, Value>> {
        self.processor.as_ref()
    }

    pub fn source(&self) -> Source<'_> {
        match &self.container {
            Container::Folder { .. } => Source::Folder(&self.path),
            Container::Gguf(metadata) => Source::Gguf { path: &self.path, metadata },
        }
    }

    /// The model's config, with the keys of transformers whatever the container.
    pub fn config<'a>(&self, findings: &'a Findings) -> Option<Config<'a>> {
        match &self.container {
            Container::Folder { config, .. } => Some(Config::new(config.clone(), HashMap::new(), findings)),
            Container::Gguf(metadata) => gguf::config::translate(metadata, &self.tensors, findings),
        }
    }
}
