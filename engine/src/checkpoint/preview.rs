//! A checkpoint of which only the config or the GGUF header has been downloaded. Its tensors have no bytes, so it
//! cannot be loaded.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::gguf::{self, Header, Metadata};
use super::store::{Declared, report_unsupported_type};
use super::tensor::{Kind, Tensors};
use super::{Checkpoint, Config, Container, Findings, Source, excerpt, json};

pub struct Preview(Checkpoint);

impl Preview {
    /// Returns `None` unless `config` is a JSON object. `sidecar` is the text of ModelOpt's `hf_quant_config.json`.
    pub fn of_config(config: &str, sidecar: Option<&str>) -> Option<Self> {
        let path = Path::new("");
        let parse = |text: &str| json::check_size(path, text.as_bytes()).ok().and_then(|()| json::parse(text).ok());
        let Value::Object(config) = parse(config)? else { return None };
        let container =
            Container::Folder { config, sidecar: sidecar.and_then(parse), colibri_formats: BTreeMap::new() };
        Some(Self(Checkpoint {
            path: path.into(),
            container,
            tensors: Tensors::new(),
            files: Default::default(),
            processor: None,
            findings: Vec::new(),
        }))
    }

    /// Returns `None` if the header goes on past `start`.
    pub fn of_gguf(name: &str, start: &[u8]) -> Result<Option<Self>, String> {
        let Some(Header { metadata, tensors, .. }) = gguf::read_start(start)? else { return Ok(None) };
        let container = Container::Gguf(metadata);
        Ok(Some(Self(Checkpoint {
            path: name.into(),
            container,
            tensors,
            files: Default::default(),
            processor: None,
            findings: Vec::new(),
        })))
    }

    pub fn source(&self) -> Source<'_> {
        self.0.source()
    }

    pub fn config<'a>(&self, findings: &'a Findings) -> Option<Config<'a>> {
        self.0.config(findings)
    }

    /// Whether the config is fully known. A GGUF's also depends on the values of its RoPE tensors, and on the tensors
    /// of its other parts.
    pub fn has_whole_config(&self) -> bool {
        let Container::Gguf(metadata) = &self.0.container else { return true };
        let is_split = metadata.get("split.count").and_then(Value::as_u64) > Some(1);
        !is_split && !self.0.tensors.keys().any(|name| name.starts_with("rope_"))
    }

    /// Reports a quantization method or a tensor type that sconce does not read.
    pub fn check_quantization(&self, findings: &Findings) {
        match &self.0.container {
            Container::Folder { config, sidecar, .. } => _ = Declared::read(config, sidecar.as_ref(), findings),
            Container::Gguf(metadata) => {
                for (name, tensor) in &self.0.tensors {
                    if matches!(tensor.kind, Kind::Unsupported(_)) && is_always_read(name, metadata) {
                        report_unsupported_type(findings, &excerpt(name), &tensor.kind);
                    }
                }
            }
        }
    }
}

/// Whether a load needs `tensor`. It can do without a vision tower or an MTP layer, so their types do not matter.
fn is_always_read(tensor: &str, metadata: &Metadata) -> bool {
    let architecture = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
    let count = |key: &str| metadata.get(&format!("{architecture}.{key}")).and_then(Value::as_u64).unwrap_or(0);
    let layer = tensor.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<u64>().ok());
    match layer {
        Some(layer) => layer < count("block_count").saturating_sub(count("nextn_predict_layers")),
        None => ["token_embd.weight", "output.weight"].contains(&tensor),
    }
}
