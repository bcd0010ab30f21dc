//! Which models the server offers, and by which names. A request's `model` is only ever compared with these names: it
//! never reaches the file system or the Hub.

use std::path::{Path, PathBuf};

use sconce_protocol::{Code, Diagnostic, Kernels, LoadOptions};
use sconce_session::{Settings, did_you_mean};

use crate::load_options::load_options;
use crate::models::{self, Catalogue, InstalledModel, Model};

pub enum Offer {
    /// Every installed model, each loaded when it is asked for.
    Installed(Box<OnDemand>),
    /// Only the model that the chat has loaded.
    Loaded,
}

pub struct OnDemand {
    /// The model of the command line. It answers the requests that name none.
    pub first: Option<Model>,
    /// The load settings of the command line. Its draft model and its adapter are only for `first`.
    pub flags: Settings,
    pub kernels: Kernels,
}

/// The name by which clients ask for a model. A model that is known by its path goes by the path's last part.
pub fn public_name(name: &str) -> &str {
    if Path::new(name).is_absolute() { models::label(name) } else { name }
}

/// Whether `asked` is `name`, with Ollama's freedom of case and of leaving out `:latest`.
fn is_name(name: &str, asked: &str) -> bool {
    let [name, asked] = [public_name(name), asked].map(|text| text.trim_end_matches(":latest"));
    name.eq_ignore_ascii_case(asked)
}

/// Checks that a request is for the chat's `model`.
pub fn require_same(model: &Model, asked: Option<&str>) -> Result<(), Diagnostic> {
    let Some(asked) = asked.filter(|asked| !is_name(&model.name, asked)) else { return Ok(()) };
    if model.path().is_some_and(|own| other_paths(asked).contains(&own)) {
        return Ok(());
    }
    let message = format!("The chat shares only its loaded model, which is {}.", public_name(&model.name));
    let hint = "Ask for that one, or switch the chat with /model. `sconce serve` loads any installed model.";
    Err(Diagnostic::new(Code::ModelNotFound, format!("{asked:.200}"), message, hint))
}

/// The paths of the models that their stores call `asked`. The catalogue may list them by other names.
fn other_paths(asked: &str) -> Vec<PathBuf> {
    models::in_stores().into_iter().filter(|it| is_name(&it.name, asked)).map(|it| it.path).collect()
}

impl OnDemand {
    pub fn names(&self) -> Vec<String> {
        let stored = Catalogue::load().0.stored().into_iter().map(|model| model.name);
        let mut names: Vec<String> = Vec::new();
        for name in self.first.iter().map(|model| model.name.clone()).chain(stored) {
            if !names.iter().any(|known| known == public_name(&name)) {
                names.push(public_name(&name).to_owned());
            }
        }
        names
    }

    pub fn find(&self, asked: Option<&str>) -> Result<Model, Diagnostic> {
        if let Some(first) = self.first.as_ref().filter(|first| asked.is_none_or(|asked| is_name(&first.name, asked))) {
            return Ok(first.clone());
        }
        let hint = "/v1/models lists the names. `sconce pull` downloads a model.";
        let Some(asked) = asked else {
            return Err(Diagnostic::new(Code::ModelNotFound, "model", "The request names no model.", hint));
        };
        let (catalogue, _) = Catalogue::load();
        let stored = catalogue.stored();
        let among = |is_meant: &dyn Fn(&InstalledModel) -> bool| {
            Some(stored.iter().filter(|model| is_meant(model)).collect::<Vec<_>>()).filter(|found| !found.is_empty())
        };
        let found = among(&|model| model.name == asked && public_name(asked) == asked)
            .or_else(|| among(&|model| is_name(&model.name, asked)))
            .or_else(|| {
                let paths = other_paths(asked);
                Some(vec![stored.iter().find(|model| paths.contains(&model.path))?])
            });
        let refused =
            |message, hint: &str| Diagnostic::new(Code::ModelNotFound, format!("{asked:.200}"), message, hint);
        match found.as_deref() {
            Some([only]) => catalogue.resolve(&only.name).map(|model| self.or_first(model)),
            Some(_) => Err(refused("Several installed models go by this name.", "Give each a name in models.toml.")),
            None => {
                let close = did_you_mean(&format!("{asked:.200}"), stored.iter().map(|it| public_name(&it.name)), "");
                let message = "No installed model has this name. The server opens no path and downloads nothing.";
                Err(refused(message, format!("{close} {hint}").trim_start()))
            }
        }
    }

    /// The first model, if `model` is only another name for it. Going from one name to the other then loads nothing.
    fn or_first(&self, model: Model) -> Model {
        let real_path = |model: &Model| model.path().map(|path| path.canonicalize().unwrap_or(path));
        let is_same = |first: &&Model| real_path(first) == real_path(&model) && first.settings() == model.settings();
        self.first.as_ref().filter(is_same).filter(|_| self.flags.lora.is_none()).cloned().unwrap_or(model)
    }

    pub fn load_options(&self, model: &Model) -> Result<LoadOptions, Diagnostic> {
        let mut flags = self.flags.clone();
        if self.first.as_ref().is_none_or(|first| first.name != model.name) {
            (flags.draft, flags.lora) = (None, None);
        }
        let mut options = load_options(&flags.or(&model.settings()), self.kernels);
        options.draft = Catalogue::load().0.draft_for(model, &flags)?.and_then(|draft| draft.path());
        options.adapter = models::adapter_for(model, &flags)?.map(|adapter| adapter.path);
        Ok(options)
    }
}
