//! Writes a quantized copy of a model, and loads the copy.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use sconce_engine::Control;
use sconce_engine::quantize::Mix;
use sconce_protocol::{Code, Diagnostic, Event, Outcome};
use sconce_session::Settings;
use sconce_ui::Input;
use tokio::task::spawn_blocking;

use super::{ResultSender, TaskResult, Work};
use crate::abort::Abort;
use crate::models::quantizing::{self, Output};
use crate::models::{Model, quantized};

impl Work {
    /// Writes a quantized copy of the model `name` in the mix `format`, and then loads the copy.
    pub fn quantize(&mut self, name: &str, format: &str, settings: Settings) {
        self.listing.cancel();
        self.control = Control::default();
        let (control, results) = (self.control.clone(), ResultSender(self.sender.clone()));
        let model = self.catalogue().resolve(name);
        let mix = Mix::named(format).expect("the picker offers only the engine's mixes");
        self.task = Some(spawn_blocking(move || {
            let write = || write_copy(&model?, mix, settings.threads, &control, &results);
            let hint = "This is a bug in sconce; please report it.";
            let panicked = |_| Err(Diagnostic::new(Code::InternalError, "quantize", "Quantizing panicked.", hint));
            match catch_unwind(AssertUnwindSafe(write)).unwrap_or_else(panicked) {
                Ok(Some(path)) => results.send(TaskResult::Quantized(path, Box::new(settings))),
                Ok(None) if control.is_cancelled() => results.abort(Abort::Cancelled),
                Ok(None) => results.input(Input::Work(Event::Finished(Outcome::Failed))),
                Err(diagnostic) => results.abort(diagnostic.into()),
            }
        }));
    }

    pub(super) fn load_copy(&mut self, path: &Path, settings: &Settings) {
        // The copy's short name may already mean another model.
        let listed = self.catalogue().stored().into_iter().find(|model| model.path == path);
        self.load(&listed.map_or_else(|| path.display().to_string(), |model| model.name), settings, None, false);
    }
}

/// Returns the path of the copy, or `None` if it was cancelled or if the errors have been sent.
fn write_copy(
    model: &Model,
    mix: Mix,
    threads: Option<usize>,
    control: &Control,
    results: &ResultSender,
) -> Result<Option<PathBuf>, Diagnostic> {
    let emit = |event| results.input(Input::Work(event));
    quantizing::refuse_adapted(model)?;
    let path = quantized::path_of_copy(model, mix)?;
    let Some(conversion) = quantizing::plan(model, &model.path().unwrap_or_default(), mix, &emit) else {
        return Ok(None);
    };
    let output = Output::create(&path, conversion.bytes(), false)?;
    if !quantizing::write(conversion, &output.partial(), threads, control, &emit) {
        return Ok(None);
    }
    output.keep()?;
    if let Some(warning) = quantizing::settings_left_behind(model) {
        emit(Event::Diagnostic(warning));
    }
    results.input(Input::Note(format!("Wrote {}.", path.display())));
    Ok(Some(path))
}
