//! What a MODEL on the command line or in the chat stands for. Only [`hub`] touches the network.

mod adapter;
mod catalogue;
mod draft;
mod fit;
pub mod hub;
mod listing;
mod lock;
pub mod quantizing;
mod recommend;
mod recorder;
mod remembered;
mod seeing;
mod speed;
mod stores;

use std::path::{Path, PathBuf};

use sconce_protocol::Sampling;
use sconce_session::Settings;

pub use adapter::adapter_for;
pub use catalogue::{Catalogue, save_settings};
pub use draft::unused_on_server;
pub use fit::{MemoryBudget, examine};
pub use lock::while_locked;
pub use recorder::Recorder;
use seeing::Projector;
pub use seeing::report_of;
pub use speed::{Speeds, Stopwatch};
use stores::Modelfile;
pub use stores::{InstalledModel, all as in_stores, quantized};

use crate::files;
use crate::models::hub::{HubId, cache};
use crate::openai::Server;

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// A name that resolves to the same model again, from any folder.
    pub name: String,
    pub source: Source,
    /// The settings of its entry in `models.toml`.
    pub entry: Settings,
    /// The `mmproj` file that its entry names.
    named_projector: Option<PathBuf>,
    /// The model's Modelfile, which is empty unless the model is in Ollama's store.
    pub modelfile: Modelfile,
    /// The built-in catalogue's sampler settings, which give way to those in the model's files.
    pub advised_sampling: Sampling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Path(PathBuf),
    Hub(HubId),
    Server(Server),
}

impl Model {
    fn new(name: String, source: Source) -> Self {
        let (entry, modelfile, advised_sampling) = Default::default();
        Self { name, source, entry, named_projector: None, modelfile, advised_sampling }
    }

    /// The model's own settings, which apply where the flags or the chat set nothing.
    pub fn settings(&self) -> Settings {
        self.entry.or(&self.modelfile.settings)
    }

    /// The name without its folder or owner.
    pub fn label(&self) -> &str {
        label(&self.name)
    }

    /// The folder or file to load, if it is on this machine.
    pub fn path(&self) -> Option<PathBuf> {
        match &self.source {
            Source::Path(path) => Some(path.clone()),
            Source::Hub(id) => cache::locate(id),
            Source::Server(_) => None,
        }
    }

    pub fn projector(&self) -> Projector {
        Projector::new(self.named_projector.as_deref(), &self.path().unwrap_or_default(), &self.modelfile)
    }

    /// The model's Hub id, if it has to be downloaded before it can be loaded.
    pub fn missing(&self) -> Option<&HubId> {
        match &self.source {
            Source::Hub(id) if self.path().is_none() => Some(id),
            _ => None,
        }
    }
}

/// A model's name without its folder or owner.
pub fn label(name: &str) -> &str {
    Some(files::file_name(Path::new(name))).filter(|last| !last.is_empty()).unwrap_or(name).trim_end_matches(".gguf")
}
