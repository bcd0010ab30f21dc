//! What a MODEL on the command line or in the chat stands for. Nothing here touches the network.

mod catalogue;
mod fit;
mod listing;
mod stores;

use std::path::{Path, PathBuf};

use sconce_ui::Settings;

pub use catalogue::{Catalogue, save_settings};
pub use fit::{Room, examine};
pub use stores::Stored;

use crate::files;
use crate::hub::{HubId, cache};
use crate::remote::Server;

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// Resolves to the same model again, from any folder.
    pub name: String,
    pub source: Source,
    /// Those of its entry in `models.toml`, then those of its store.
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Path(PathBuf),
    Hub(HubId),
    Server(Server),
}

impl Model {
    fn new(name: String, source: Source) -> Self {
        Self { name, source, settings: Settings::default() }
    }

    /// The name without its folder or owner.
    pub fn label(&self) -> &str {
        file_name_or_all(&self.name).trim_end_matches(".gguf")
    }

    /// The folder or file to load, if it is on this machine.
    pub fn path(&self) -> Option<PathBuf> {
        match &self.source {
            Source::Path(path) => Some(path.clone()),
            Source::Hub(id) => cache::locate(id),
            Source::Server(_) => None,
        }
    }

    /// What has to be downloaded before it can be loaded.
    pub fn missing(&self) -> Option<&HubId> {
        match &self.source {
            Source::Hub(id) if self.path().is_none() => Some(id),
            _ => None,
        }
    }
}

fn file_name_or_all(name: &str) -> &str {
    Some(files::file_name(Path::new(name))).filter(|last| !last.is_empty()).unwrap_or(name)
}
