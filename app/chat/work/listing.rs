//! Lists models for the picker, and reads their headers.

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic};
use sconce_session::{ModelEntry, Settings};
use sconce_ui::Input;
use tokio::task::spawn_blocking;

use super::{ResultSender, Work};
use crate::abort::Abort;
use crate::load_options::load_options;
use crate::models::{self, MemoryBudget, Source, Speeds, quantizing};

impl Work {
    pub fn list_models(&mut self, settings: &Settings) {
        std::mem::take(&mut self.listing).cancel();
        let (catalogue, listing, results) = (self.catalogue(), self.listing.clone(), ResultSender(self.sender.clone()));
        let options = load_options(settings, self.kernels);
        let written = self.recorder.written();
        spawn_blocking(move || {
            let _ = written.blocking_recv();
            let stored = catalogue.stored();
            let budget = MemoryBudget::new(&options);
            let mut entries = catalogue.list(&stored, &budget);
            let mut speeds = Speeds::load(&options, &budget);
            let send = |entries: &[ModelEntry]| {
                results.input(Input::Models { entries: entries.to_vec(), free_bytes: options.memory_free });
            };
            // Models that are here can be chosen at once. An offer to download has to wait for its speed.
            if !stored.is_empty() && speeds.needs_measuring() {
                send(&entries);
            }
            catalogue.recommend(&mut entries, &mut speeds);
            send(&entries);
            let mut float_models = Vec::new();
            for (stored, mut entry) in stored.into_iter().zip(entries).take_while(|_| !listing.is_cancelled()) {
                models::examine(&catalogue, stored, &mut entry, options.clone(), &mut speeds);
                results.input(Input::Examined(Box::new(entry.clone())));
                if quantizing::is_worth_offering(&entry) {
                    float_models.push(entry);
                }
            }
            // Planning a copy reads a whole tokenizer, so it waits until every model has its verdict.
            for mut entry in float_models.into_iter().take_while(|_| !listing.is_cancelled()) {
                if let Ok(model) = catalogue.resolve(&entry.name) {
                    entry.copies = quantizing::offers(&model, &entry, &budget, &mut speeds);
                    results.input(Input::Examined(Box::new(entry)));
                }
            }
        });
    }

    pub fn find_seeing_model(&mut self) {
        let catalogue = self.catalogue();
        self.in_background(move || Input::SeeingModel(catalogue.model_that_sees().map(|model| model.name)));
    }

    /// Takes a remembered path off the list of models.
    pub fn forget_model(&self, path: String) {
        self.recorder.forget(path);
    }

    pub fn list_quantizations(&mut self, of: String, settings: &Settings) {
        let catalogue = self.catalogue();
        let (model, options) = (catalogue.resolve(&of), load_options(settings, self.kernels));
        self.in_background(move || {
            let found = model.and_then(|model| match &model.source {
                Source::Hub(id) => {
                    catalogue.quantizations(id, &options, &Control::default()).or_else(|abort| match abort {
                        Abort::Failed(diagnostic) => Err(diagnostic),
                        Abort::Cancelled => Ok(Vec::new()),
                    })
                }
                _ => {
                    let (message, hint) =
                        ("It is not from a Hub repository.", "Type a repository's id, then press Tab.");
                    Err(Diagnostic::new(Code::ModelNotFound, &of, message, hint))
                }
            });
            Input::Quantizations { of, found }
        });
    }
}
