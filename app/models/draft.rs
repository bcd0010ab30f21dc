//! Finds the draft model that a model is to be loaded with.

use sconce_protocol::{Code, Diagnostic};
use sconce_session::Settings;
use sconce_session::settings::NO_DRAFT;

use super::{Catalogue, Model, Source};
use crate::paths;

impl Catalogue {
    /// Resolves the draft model that `chosen` names, or else the model's entry. It must be on this machine already.
    ///
    /// A model on a server has none. [`unused_on_server`] gives the warning for that.
    pub fn draft_for(&self, model: &Model, chosen: &Settings) -> Result<Option<Model>, Diagnostic> {
        let Some(text) = named(model, chosen).filter(|_| !matches!(model.source, Source::Server(_))) else {
            return Ok(None);
        };
        let (found, without) = if chosen.draft.is_some() {
            (self.resolve(text), format!("leave --draft out (in the chat, /set draft {NO_DRAFT})"))
        } else {
            let file = paths::models_file();
            let folder = file.parent().unwrap_or(&file);
            (self.resolve_from(text, folder), format!("remove draft from its entry in {}", file.display()))
        };
        let refusal = |code, problem: &str, remedy: &str| {
            let message = format!("The draft model of {} cannot be used. {problem}", model.label());
            Diagnostic::new(code, text, message, format!("{remedy} To go on without a draft model, {without}."))
        };
        let draft = found.map_err(|cause| refusal(cause.code, &cause.message, &cause.hint))?;
        if matches!(draft.source, Source::Server(_)) {
            return Err(refusal(Code::InputInvalid, "It runs on a server.", "Name a model on this machine."));
        }
        if draft.missing().is_some() {
            let remedy = format!("Download it with `sconce pull {text}`.");
            return Err(refusal(Code::ModelNotFound, "It is not on this machine.", &remedy));
        }
        Ok(Some(draft))
    }
}

/// Warns if a draft model is named for a model on a server.
pub fn unused_on_server(model: &Model, chosen: &Settings) -> Option<Diagnostic> {
    let text = named(model, chosen).filter(|_| matches!(model.source, Source::Server(_)))?;
    let message = format!("{} runs on a server, which cannot use a draft model on this machine.", model.label());
    Some(Diagnostic::new(Code::DraftUnused, text, message, "Set the draft model where the server is started."))
}

fn named<'a>(model: &'a Model, chosen: &'a Settings) -> Option<&'a str> {
    chosen.draft.as_deref().or(model.entry.draft.as_deref()).filter(|text| *text != NO_DRAFT)
}
