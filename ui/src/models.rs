//! What the chat knows about a model.

use sconce_protocol::LoadReport;

use crate::Settings;

/// What a name given to `/model` turned out to be.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelInfo {
    /// Finds the model again from any folder.
    pub name: String,
    /// Short, for the status line.
    pub label: String,
    /// The address, if a server runs it.
    pub server: Option<String>,
    /// From `models.toml`.
    pub defaults: Settings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelEntry {
    /// As `/model` takes it.
    pub name: String,
    /// As `Q4_K_M`; empty if unknown.
    pub format: String,
    pub bytes: Option<u64>,
    pub place: Place,
    /// The store, the licence of a download, or a server's host.
    pub origin: String,
    /// Unset until the headers have been read.
    pub verdict: Option<Verdict>,
    /// What the headers say.
    pub report: Option<LoadReport>,
    /// A sentence about the model, or why it is unsupported.
    pub about: String,
    /// Set if the catalogue recommends it for this machine. The highest is offered first.
    pub rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    #[default]
    Local,
    Server,
    Download,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fits,
    Tight,
    CpuOnly,
    /// The GPU has room for only a part.
    PartlyOnCpu,
    /// It runs, with some of its experts on disk.
    FromDisk,
    TooBig {
        by_bytes: u64,
    },
    Unsupported,
}
