//! Sampling the next token: a grammar's mask, then penalties, temperature, top-k, top-p and min-p as in transformers,
//! then XTC.

mod host;
mod logits;
mod mask;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use logits::{Scored, count_not_finite, log_sum_exp, top};
pub use mask::TokenMask;
use sconce_protocol::Sampling;

/// How many of the likeliest tokens [`Logprobs`] lists.
pub const TOP_LOGPROBS: usize = sconce_protocol::MAX_ALTERNATIVES + 1;

#[derive(Clone, Copy, Debug)]
pub struct SamplingParams {
    pub temperature: f32,
    pub top_k: u64,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
}

impl SamplingParams {
    /// Fills each unset setting with transformers' default. `sampling` must have passed [`Sampling::check`].
    pub fn new(sampling: &Sampling) -> Self {
        Self {
            temperature: sampling.temperature.unwrap_or(0.0),
            top_k: sampling.top_k.unwrap_or(50),
            top_p: sampling.top_p.unwrap_or(1.0),
            min_p: sampling.min_p.unwrap_or(0.0),
            repeat_penalty: sampling.repeat_penalty.unwrap_or(1.0),
            presence_penalty: sampling.presence_penalty.unwrap_or(0.0),
            frequency_penalty: sampling.frequency_penalty.unwrap_or(0.0),
            xtc_probability: sampling.xtc_probability.unwrap_or(0.0),
            xtc_threshold: sampling.xtc_threshold.unwrap_or(0.1),
        }
    }

    pub fn has_penalties(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// The top-k limit, or `None` if it leaves out no token of this vocabulary.
    pub fn top_k_among(&self, vocabulary: usize) -> Option<usize> {
        usize::try_from(self.top_k).ok().filter(|top_k| (1..vocabulary).contains(top_k))
    }
}

/// How often one token has been used, for the penalties.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenCounts {
    pub token: u32,
    /// How often the token occurs in the penalty window.
    pub in_window: u32,
    /// How many of those occurrences are in the reply.
    pub in_reply: u32,
    /// Whether the model's files forbid the token.
    pub suppressed: bool,
}

impl TokenCounts {
    /// The counts of tokens that each occurred once, in the prompt.
    #[cfg(test)]
    pub fn in_prompt(tokens: impl IntoIterator<Item = u32>) -> Vec<Self> {
        tokens.into_iter().map(|token| Self { token, in_window: 1, ..Self::default() }).collect()
    }
}

/// Everything that decides the next token, apart from the logits.
#[derive(Clone, Copy, Debug)]
pub struct SampleRequest<'a> {
    pub rules: SamplingParams,
    /// Whether XTC (exclude top choices) applies to this token.
    pub exclude_top: bool,
    /// A uniform random number in `[0, 1)`, which picks a candidate by cumulative weight. Candidates are ordered best
    /// first under top-k or top-p, and otherwise by id.
    pub point: f64,
    /// The tokens that may be penalized, each once. Within a reply a token keeps its place, and new ones come last.
    pub seen: &'a [TokenCounts],
    /// The only tokens that may be sampled, if a grammar limits them.
    pub allowed: Option<&'a TokenMask>,
    /// A token that is output whatever the logits are.
    pub forced: Option<u32>,
    pub wants_logprobs: bool,
}

#[derive(Debug)]
pub enum Sampled {
    Token(Choice),
    /// The number of logits that are NaN or infinite.
    NotFinite(usize),
}

#[derive(Debug)]
pub struct Choice {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
    /// The time that the host spent sampling. It is zero if the back end sampled on its device.
    pub host_time: Duration,
}

/// The model's probabilities, before any mask, penalties, temperature and truncation.
#[derive(Clone, Debug)]
pub struct Logprobs {
    /// The logit of the chosen token.
    pub logit: f32,
    /// The softmax's normalizer, `ln Σ exp(logit)`.
    pub log_total: f64,
    /// The highest logits, best first.
    pub best: Vec<Scored>,
}

impl Logprobs {
    pub fn probability(&self, logit: f32) -> f64 {
        (f64::from(logit) - self.log_total).exp()
    }
}
