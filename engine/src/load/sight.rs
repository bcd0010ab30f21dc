//! Finds out from headers whether a model can see: its vision tower, and the processor that prepares pictures for it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use sconce_protocol::{Code, Diagnostic, LoadOptions, Vision, format_bytes};
use serde_json::{Map, Value};

use super::TowerPlan;
use crate::checkpoint::{Checkpoint, Config, Findings, Source, corrupt, read_json};
use crate::family::{self, Spec};
use crate::picture::Processor;

/// All that a model needs for pictures. The tower has taken no memory yet.
pub struct Sight {
    pub tower: TowerPlan,
    pub processor: Arc<Processor>,
    /// The note for a folder without a processor's config. It matters only once there is a picture.
    pub note: Option<Diagnostic>,
}

/// Why a model cannot see.
#[derive(Clone)]
pub enum Blind {
    NoTower,
    NoProjector,
    /// The reason is a sentence or a few.
    Unusable(String),
}

impl Sight {
    /// A fault of the tower costs only the pictures, unless the user has named its file. Then it is added to `findings`.
    pub fn find(
        checkpoint: &Checkpoint,
        spec: &Spec,
        options: &LoadOptions,
        findings: &Findings,
    ) -> Result<Self, Blind> {
        match Self::check(checkpoint, spec, options) {
            Ok(Some(sight)) => Ok(sight),
            Ok(None) if lacks_projector(checkpoint) => Err(Blind::NoProjector),
            Ok(None) => Err(Blind::NoTower),
            Err(faults) => {
                let reason = faults.iter().map(|fault| fault.message.as_str()).collect::<Vec<_>>().join(" ");
                if options.projector.is_some() && !options.projector_is_optional {
                    faults.into_iter().for_each(|fault| findings.add_for("projector", fault));
                }
                Err(Blind::Unusable(reason))
            }
        }
    }

    /// Looks at the model at `path` without planning a load. It also returns the decoder's spec.
    pub fn of(path: &Path, projector: Option<&Path>) -> Result<(Result<Self, Blind>, Spec), Vec<Diagnostic>> {
        let (checkpoint, findings) = (Checkpoint::open(path)?, Findings::default());
        let family = checkpoint.config(&findings).and_then(|config| family::read(&config));
        let mut options = LoadOptions::default();
        options.projector = projector.map(Path::to_owned);
        match family.filter(|_| !findings.has_errors()) {
            Some((_, spec)) => Ok((Self::find(&checkpoint, &spec, &options, &findings), spec)),
            None => Err(findings.into_diagnostics()),
        }
    }

    fn check(checkpoint: &Checkpoint, spec: &Spec, options: &LoadOptions) -> Result<Option<Self>, Vec<Diagnostic>> {
        if let (Some(path), Source::Folder(folder)) = (&options.projector, checkpoint.source())
            && !options.projector_is_optional
        {
            let message = format!("{} serves a GGUF, and the model {} is a folder.", path.display(), folder.display());
            let hint = "Name no projector. A folder holds its own vision tower, if it has one.";
            return Err(vec![Diagnostic::new(Code::ProjectorMismatch, path.display().to_string(), message, hint)]);
        }
        let projector = checkpoint.open_vision(options.projector.as_deref())?;
        let files = projector.as_ref().unwrap_or(checkpoint);
        let Some(tower) = TowerPlan::find(files, spec, options)? else { return Ok(None) };
        let (settings, note) = match (&projector, checkpoint.source()) {
            (None, Source::Folder(folder)) => match folder_processor(folder).map_err(|fault| vec![fault])? {
                Some(settings) => (settings, None),
                None => (Map::new(), Some(processor_missing(folder))),
            },
            _ => (files.processor().cloned().unwrap_or_default(), None),
        };
        let findings = Findings::default();
        let config = Config::new(settings, HashMap::new(), &findings);
        let processor = Arc::new(Processor::new(&config, &tower.spec, files.files.stamps()));
        if findings.has_errors() { Err(findings.into_diagnostics()) } else { Ok(Some(Self { tower, processor, note })) }
    }

    /// The memory of the tower's weights, and of its work on a usual picture.
    pub fn bytes(&self) -> u64 {
        self.tower.weights_bytes() + self.tower.usual_working_bytes()
    }
}

impl Blind {
    /// For a tower that takes `tower` bytes, beside a model that takes at least `model`.
    pub fn no_room(tower: u64, model: u64, free: u64) -> Self {
        let [tower, model, free] = [tower, model, free].map(format_bytes);
        Self::Unusable(format!("Its vision tower needs {tower} beside the model's {model}, and {free} is free."))
    }

    pub fn vision(&self) -> Vision {
        match self {
            Self::NoTower => Vision::None,
            Self::NoProjector => Vision::NeedsProjector,
            Self::Unusable(reason) => Vision::Unusable { reason: reason.clone() },
        }
    }

    /// The note of a load that leaves a tower out.
    pub fn note(&self) -> Option<Diagnostic> {
        let Self::Unusable(reason) = self else { return None };
        Some(Diagnostic::new(Code::VisionIgnored, "vision", format!("The model runs on text alone. {reason}"), ""))
    }

    /// The error for a request that has pictures.
    pub fn refusal(&self) -> Diagnostic {
        let elsewhere = "Leave the pictures out, or choose a model that can see.";
        let (reason, hint) = match self {
            Self::NoTower => ("It has no vision tower.", elsewhere),
            Self::NoProjector => (
                "Its vision tower is in an mmproj file, and there is none for this model beside it.",
                "Put the mmproj file from the model's repository beside its GGUF, under the model's name with mmproj- \
                 before it, and load the model again.",
            ),
            Self::Unusable(reason) => (reason.as_str(), elsewhere),
        };
        Diagnostic::new(Code::VisionUnavailable, "pictures", format!("The model cannot see pictures. {reason}"), hint)
    }
}

/// Reads the image processor's settings. As in transformers, those inside `processor_config.json` come first.
fn folder_processor(folder: &Path) -> Result<Option<Map<String, Value>>, Diagnostic> {
    let whole = read_json(&folder.join("processor_config.json"))?;
    if let Some(settings) = whole.as_ref().and_then(|whole| whole["image_processor"].as_object()) {
        return Ok(Some(settings.clone()));
    }
    let path = folder.join("preprocessor_config.json");
    match read_json(&path)? {
        Some(Value::Object(settings)) => Ok(Some(settings)),
        Some(_) => Err(corrupt(&path, "is not a JSON object")),
        None => Ok(None),
    }
}

fn processor_missing(folder: &Path) -> Diagnostic {
    let message = "The folder has no preprocessor_config.json, so pictures get the sizes and colours that the family's \
                   published models use.";
    Diagnostic::new(Code::ProcessorMissing, folder.display().to_string(), message, "")
}

/// Whether this is a GGUF of a model that is published with a tower. The file itself says nothing of one.
fn lacks_projector(checkpoint: &Checkpoint) -> bool {
    let Source::Gguf { metadata, .. } = checkpoint.source() else { return false };
    let text = |key: &str| metadata.get(key).and_then(Value::as_str).unwrap_or_default();
    let (architecture, template) = (text("general.architecture"), text("tokenizer.chat_template"));
    let number = |key: &str| metadata.get(&format!("{architecture}.{key}")).and_then(Value::as_u64);
    match architecture {
        "qwen3vl" | "qwen3vlmoe" | "qwen35" | "qwen35moe" | "gemma4" => true,
        // These are the widths of the 270M and the 1B, which have no tower.
        "gemma3" => !matches!(number("embedding_length"), Some(640 | 1152)),
        "llama" => template.contains("<image>") && template.contains("<end_of_utterance>"),
        // Kimi K2, with its 61 layers, has Kimi-VL's template and no tower.
        "deepseek2" => {
            template.contains("<|image_pad|>")
                || template.contains("<|media_pad|>") && number("block_count") != Some(61)
        }
        _ => false,
    }
}
