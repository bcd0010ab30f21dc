//! Writes a float model as a quantized GGUF, with the keys, names and types that llama.cpp's tools would give it.
//!
//! [`Conversion::plan`] reads only headers and small tensors, and knows the size of the result. [`Conversion::write`]
//! writes the header, checks that it describes the same model, and only then streams the weights.

mod architectures;
mod check;
mod encode;
mod folder;
mod grid;
mod header;
mod metadata;
mod mix;
mod rewrite;
mod stream;
mod tensor;
mod tensors;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use sconce_protocol::{Code, Diagnostic, Event, LoadOptions, Sampling};

use self::check::Expected;
use self::header::Entries;
pub use self::mix::Mix;
use self::mix::Sizes;
use self::tensor::Planned;
use crate::checkpoint::{Checkpoint, Findings, Kind, MappedFiles, Source, Store};
use crate::family::Spec;
use crate::job::{Abort, Control, Job};
use crate::load::TowerPlan;
use crate::{family, load};

/// A model that can be quantized, and of which nothing has been written yet.
pub struct Conversion {
    contents: Contents,
    mix: Mix,
    notices: Vec<Diagnostic>,
}

/// What goes into the GGUF, whatever the mix.
struct Contents {
    entries: Entries,
    tensors: Vec<Planned>,
    sizes: Sizes,
    files: MappedFiles,
    /// What a folder's GGUF must describe. A GGUF's keys are copied, so they need no such check.
    expected: Option<Expected>,
}

impl Conversion {
    /// Plans the GGUF of the model at `path`. If that is a folder, `name` becomes the model's name, and `advised` fills
    /// in the sampler settings that its files leave out.
    pub fn plan(path: &Path, mix: Mix, name: &str, advised: &Sampling) -> Result<Self, Vec<Diagnostic>> {
        let (checkpoint, findings) = (Checkpoint::open(path)?, Findings::default());
        let contents = contents(&checkpoint, name, advised, &findings);
        match contents.filter(|_| !findings.has_errors()) {
            Some(contents) => Ok(Self { contents, mix, notices: findings.into_diagnostics() }.with_mix(mix)),
            None => Err(findings.into_diagnostics()),
        }
    }

    /// The same conversion to another mix of types.
    pub fn with_mix(mut self, mix: Mix) -> Self {
        mix.choose_types(&mut self.contents.tensors, self.contents.sizes);
        Self { mix, ..self }
    }

    /// Whether the model can see pictures, and its copy alone cannot.
    pub fn loses_sight(&self) -> bool {
        self.notices.iter().any(|notice| notice.code == Code::TowerNotCopied)
    }

    /// The size of the file that will be written.
    pub fn bytes(&self) -> u64 {
        header::lay_out(&self.contents.entries, self.mix, &self.contents.tensors).file_bytes
    }

    /// Fills the file at `path`, which must exist, and returns whether it is complete. If it is not, `control` has
    /// cancelled the work or an error has been emitted.
    pub fn write(self, path: &Path, threads: Option<usize>, control: &Control, mut emit: impl FnMut(Event)) -> bool {
        let mut job = Job { control, emit: &mut emit };
        let result = self.fill(path, load::threads(threads), &mut job);
        if let Err(Abort::Failed(diagnostics)) = &result {
            job.report_all(diagnostics.iter().cloned());
        }
        result.is_ok()
    }

    fn fill(self, path: &Path, threads: usize, job: &mut Job<'_>) -> Result<(), Abort> {
        let Contents { entries, tensors, files, expected, .. } = self.contents;
        job.report_all(self.notices);
        let layout = header::lay_out(&entries, self.mix, &tensors);
        let mut file = File::options().write(true).open(path).map_err(write_failed)?;
        file.write_all(&layout.header).and_then(|()| file.set_len(layout.file_bytes)).map_err(write_failed)?;

        // RoPE's factors are tensors that the check reads.
        let placed = tensors.iter().zip(layout.offsets);
        let (rope, weights): (Vec<_>, Vec<_>) = placed.partition(|(tensor, _)| tensor.name.starts_with("rope_"));
        stream::write(&file, &rope, 1, &files, &mut Job { control: job.control, emit: &mut drop })?;
        if let Some(expected) = expected {
            job.report_all(expected.check(path)?);
        }
        stream::write(&file, &weights, threads, &files, job)
    }
}

/// Returns `None` after an error, which has been reported.
fn contents(checkpoint: &Checkpoint, name: &str, advised: &Sampling, findings: &Findings) -> Option<Contents> {
    let config = checkpoint.config(findings)?;
    let (store, (model_type, spec)) = Store::new(checkpoint, findings).zip(family::read(&config))?;
    let weights = load::tensors::load(&store, &spec);
    if findings.has_errors() {
        return None;
    }
    if let Some(warning) = tower_left_behind(checkpoint, &spec) {
        findings.add(warning);
    }
    let contents = match checkpoint.source() {
        Source::Gguf { path, .. } => rewrite::contents(path),
        Source::Folder(_) => {
            let model = folder::Model { checkpoint, config, model_type, spec, weights, format: store.format_name() };
            folder::contents(model, name, advised, findings)
        }
    };
    contents.map_err(|refusal| findings.add(refusal)).ok()
}

/// The warning for a model that can see. Only a tower in a GGUF's own file, where Ollama puts it, is copied.
fn tower_left_behind(checkpoint: &Checkpoint, spec: &Spec) -> Option<Diagnostic> {
    let projector = checkpoint.open_vision(None).ok()?;
    let holder = projector.as_ref().unwrap_or(checkpoint);
    TowerPlan::find(holder, spec, &LoadOptions::default()).ok()??;
    let hint = match &projector {
        Some(_) if holder.path() == checkpoint.path() => return None,
        Some(_) => format!("For pictures, name {} as the copy's projector.", holder.path().display()),
        None => "For pictures, use the original, or name an mmproj file of this model as the copy's projector. \
                 llama.cpp's `convert_hf_to_gguf.py --mmproj` writes one."
            .to_owned(),
    };
    let message = "The quantized copy holds only the language model, so by itself it cannot see pictures.";
    Some(Diagnostic::new(Code::TowerNotCopied, checkpoint.path().display().to_string(), message, hint))
}

fn already_quantized(model: &Path, format: &str) -> Diagnostic {
    let message = format!("The model is already quantized ({format}). Quantizing it again would add a second error.");
    let hint = "Quantize the model's original release in bf16 or f16, or download a smaller GGUF of it.";
    Diagnostic::new(Code::InputInvalid, model.display().to_string(), message, hint)
}

/// Refuses a folder of which sconce cannot write a faithful GGUF.
fn unconvertible(subject: &str, message: String) -> Diagnostic {
    let hint = "Download a GGUF of the model. Or convert it with llama.cpp's convert_hf_to_gguf.py, and quantize that \
                float GGUF here.";
    Diagnostic::new(Code::ArchitectureUnsupported, subject, message, hint)
}

fn write_failed(error: io::Error) -> Diagnostic {
    let hint = "Check the free space on its disk, and its permissions.";
    Diagnostic::new(Code::WriteFailed, "GGUF", format!("The quantized model could not be written: {error}."), hint)
}

/// The type of every tensor that is neither quantized nor kept as it is stored.
const F32: Kind = Kind::Float(crate::weights::FloatType::F32);
