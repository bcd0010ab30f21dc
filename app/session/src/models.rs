//! What a front end knows about a model.

use sconce_protocol::LoadReport;

use crate::Settings;

/// What a name given to `/model` turned out to be.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelInfo {
    /// A name that finds the model again from any folder.
    pub name: String,
    /// A short name, for the status line.
    pub label: String,
    /// The server's address, if a server runs the model.
    pub server: Option<String>,
    /// The model's own settings, from `models.toml` and Ollama's Modelfile.
    pub defaults: Settings,
    /// The draft model that it is loaded with, by a name that finds it again from any folder.
    pub draft: Option<String>,
}

/// One row in a list of models.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelEntry {
    /// The model's name, as `/model` takes it.
    pub name: String,
    /// The format, as `Q4_K_M`. It is empty if unknown.
    pub format: String,
    pub bytes: Option<u64>,
    pub place: Place,
    /// The store, the licence of a download, or a server's host.
    pub origin: String,
    /// How well the model fits in memory. It is unset until the headers have been read.
    pub verdict: Option<Verdict>,
    /// The load report that the model's headers give.
    pub report: Option<LoadReport>,
    /// A sentence about the model, or why it is unsupported.
    pub about: String,
    /// The model's rank, if the catalogue recommends it for this machine. The highest is offered first.
    pub rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    #[default]
    Local,
    Server,
    Download,
}

/// How well a model fits in this machine's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fits,
    Tight,
    CpuOnly,
    /// The GPU has room for only a part of the model.
    PartlyOnCpu,
    /// The model runs, with some of its experts on disk.
    FromDisk,
    TooBig {
        by_bytes: u64,
    },
    Unsupported,
}
