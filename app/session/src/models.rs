//! What a front end knows about a model.

use sconce_protocol::{Device, LoadReport};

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
    /// The `lora` that was chosen for this load, by a name that finds the adapter again from any folder. It is unset if
    /// the model's own settings decide.
    pub lora: Option<String>,
}

/// What the user is told before NVIDIA's compiler is downloaded.
#[derive(Clone, Debug, PartialEq)]
pub struct CompilerOffer {
    pub name: String,
    pub bytes: u64,
    /// The server or the file that it comes from.
    pub source: String,
    /// The address of its licence.
    pub licence: String,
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
    /// Whether the model can see pictures, if need be once its `mmproj` is downloaded.
    pub sees: bool,
    /// The model's rank, if the catalogue recommends it for this machine. The highest is offered first.
    pub rank: Option<u32>,
    /// The speed to expect on this machine. It is unset if the model cannot run, or if nothing tells its speed.
    pub speed: Option<Speed>,
    /// Whether the model is listed only because its path once loaded, so that the user can forget it.
    pub is_remembered: bool,
    /// The quantized copies that could be made of a float model that is too big or slow. None of them exists yet.
    pub copies: Vec<ModelEntry>,
}

impl ModelEntry {
    /// Whether the row stands for something that cannot be loaded as it is.
    pub fn is_unusable(&self) -> bool {
        self.place == Place::Problem || matches!(self.verdict, Some(Verdict::Unsupported | Verdict::Missing))
    }
}

/// How fast a model generates on this machine, and how that is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    pub tokens_per_second: f64,
    pub basis: SpeedBasis,
    /// The device that the figure is for.
    pub device: Device,
    /// Whether the figure is the CPU's, although a GPU that has not been timed would run the model.
    pub leaves_out_gpu: bool,
    /// Whether every weight was taken to be read for each token, although the model may be a mixture of experts.
    pub assumes_dense: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpeedBasis {
    /// This model has been timed on this hardware.
    Measured,
    /// The speed is estimated from another model's on this hardware.
    OtherModels,
    /// The speed is estimated from the memory's bandwidth.
    Bandwidth,
}

impl Speed {
    pub fn new(tokens_per_second: f64, basis: SpeedBasis, device: Device) -> Self {
        Self { tokens_per_second, basis, device, leaves_out_gpu: false, assumes_dense: false }
    }

    /// Spells the tokens a second, to two digits for an estimate and to three for a measurement.
    pub fn number(&self) -> String {
        let digits = if self.basis == SpeedBasis::Measured { 3 } else { 2 };
        let decimals = |rate: f64| (digits - 1 - rate.max(1.0).log10().floor() as i32).min(1);
        let step = 10f64.powi(-decimals(self.tokens_per_second));
        let rounded = (self.tokens_per_second / step).round() * step;
        format!("{rounded:.*}", decimals(rounded).max(0) as usize)
    }

    /// The number, with `~` before it if it is an estimate, and `+` after it if the model may well be faster.
    pub fn marked(&self) -> String {
        let before = if self.basis == SpeedBasis::Measured { "" } else { "~" };
        let after = if self.leaves_out_gpu || self.assumes_dense { "+" } else { "" };
        format!("{before}{}{after}", self.number())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    #[default]
    Local,
    /// The row is no model, but a folder or file that could not be listed.
    Problem,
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
    /// Nothing is at the model's path any more.
    Missing,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_estimate_is_marked_and_claims_only_two_digits() {
        let rates = [0.84, 6.66, 9.97, 21.34, 99.97, 187.2];
        let spelled = |basis| rates.map(|rate| Speed::new(rate, basis, Device::Cpu).marked());
        assert_eq!(spelled(SpeedBasis::Measured), ["0.8", "6.7", "10.0", "21.3", "100", "187"]);
        assert_eq!(spelled(SpeedBasis::Bandwidth), ["~0.8", "~6.7", "~10", "~21", "~100", "~190"]);
    }
}
