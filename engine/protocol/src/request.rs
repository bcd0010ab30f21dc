use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Message;

/// One piece of work for the engine. Each ends in exactly one [`Outcome`](crate::Outcome).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Request {
    /// Replace the loaded model by the folder or GGUF file at `path`. A refused model leaves the old one loaded.
    Load { path: PathBuf, options: LoadOptions },
    /// Report what `Load` would, from headers alone. The loaded model stays.
    ///
    /// No shader is compiled, so a GPU in the report is only the device that `Load` would try first.
    Check { path: PathBuf, options: LoadOptions },
    /// Answer a conversation. It is always sent whole; the engine reuses what it has already read.
    Reply { messages: Vec<Message>, options: ReplyOptions },
    /// Render and tokenize a conversation for the model at `path`, without loading its weights.
    Prompt { path: PathBuf, messages: Vec<Message>, options: ReplyOptions },
    /// Give the log-probability of each token after the first, feeding `chunk` tokens a step.
    Score { input: ScoreInput, chunk: Option<usize> },
    /// Measure speed on random tokens.
    Bench(BenchPlan),
    /// Count the tokens that a text takes inside a message.
    Count { text: String },
    /// Write what the loaded model has read to `path`, whole or not at all, unless it takes over `limit_bytes`.
    SaveCache { path: PathBuf, limit_bytes: Option<u64> },
    /// Read back a file of `SaveCache`. One that is absent, stale or damaged restores nothing, and is not a failure.
    RestoreCache { path: PathBuf },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Metal,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kernels {
    #[default]
    Fast,
    /// Plain candle operations in f32.
    Reference,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadOptions {
    pub device: Device,
    pub kernels: Kernels,
    /// One for each physical core if unset.
    pub threads: Option<usize>,
    /// In tokens. If unset, the model's own limit or 8,192, whichever is less.
    pub context: Option<usize>,
    /// Bytes of the host's memory that the model may take, with those that the loaded one gives back. Unchecked if unset.
    pub memory_free: Option<u64>,
    /// A folder in which compiled GPU kernels are kept. If unset, each load compiles them again.
    pub kernel_cache: Option<PathBuf>,
}

/// Sampler settings. One that is unset takes the model's own default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_k: Option<u64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub xtc_probability: Option<f32>,
    pub xtc_threshold: Option<f32>,
    pub seed: Option<u64>,
}

impl Sampling {
    /// These settings, with the unset ones taken from `defaults`.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty),
            xtc_probability: self.xtc_probability.or(defaults.xtc_probability),
            xtc_threshold: self.xtc_threshold.or(defaults.xtc_threshold),
            seed: self.seed.or(defaults.seed),
        }
    }

    /// Names the first setting that is out of range, by its flag.
    pub fn check(&self) -> Result<(), String> {
        const SHARE: (f32, f32) = (0.0, 1.0);
        let limits = [
            ("temperature", self.temperature, (0.0, 100.0)),
            ("top-p", self.top_p, SHARE),
            ("min-p", self.min_p, SHARE),
            ("repeat-penalty", self.repeat_penalty, (0.01, 100.0)),
            ("xtc-probability", self.xtc_probability, SHARE),
            ("xtc-threshold", self.xtc_threshold, SHARE),
        ];
        for (name, value, (least, most)) in limits {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(format!("{name} must be from {least} to {most}, not {value}"));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ReplyOptions {
    pub sampling: Sampling,
    /// If unset, the reply may fill the context.
    pub max_tokens: Option<usize>,
    /// If unset, the template decides.
    pub think: Option<bool>,
    /// Reasoning is closed after this many tokens, and the model goes on to answer.
    pub think_budget: Option<usize>,
    /// The time that templates see, in seconds since 1970. Keep it fixed in a conversation: a template that prints the
    /// date would void the cache at midnight. If unset, now.
    pub started_at: Option<i64>,
    /// The last message is a reply that was cut: go on with it, inside its reasoning if it has no answer yet. Events
    /// carry only what is new, to be appended as it is.
    pub continue_last: bool,
    /// Send an [`Event::Token`](crate::Event::Token) for each generated token.
    pub token_probabilities: bool,
    /// Whether to check several guessed tokens in one step, where the text repeats itself. That changes the speed, and
    /// not the distribution. On if unset.
    pub speculate: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ScoreInput {
    Tokens(Vec<u32>),
    Text(String),
}

/// Sizes in tokens, as in `llama-bench`. Zero skips a phase.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BenchPlan {
    pub prompt: usize,
    pub generate: usize,
    /// Tokens already in the cache.
    pub depth: usize,
    pub repeats: usize,
}

impl Default for BenchPlan {
    fn default() -> Self {
        Self { prompt: 512, generate: 128, depth: 0, repeats: 5 }
    }
}
