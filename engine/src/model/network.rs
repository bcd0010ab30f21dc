//! What all the sequences of one model share.

use sconce_protocol::{Code, Diagnostic};

use super::weights::Weights;
use super::{CacheGrowth, Prefetcher, SharedBackend, StepCosts, state};
use crate::backend::Cpu;
use crate::checkpoint::MappedFiles;
use crate::family::Spec;

/// A model's spec and weights, on a back end that is ready to run them.
pub struct Network {
    pub backend: SharedBackend,
    pub spec: Spec,
    pub weights: Weights,
    /// Whether any of the weights has an update from a LoRA adapter.
    pub has_adapter: bool,
    /// The files that the weights are mapped from.
    pub files: MappedFiles,
    /// The number of slots in each sequence's KV cache.
    pub context: usize,
    pub context_range: ContextRange,
    /// Whether the context is long enough that LongRoPE uses its long factors.
    pub uses_long_rope: bool,
    /// How many tokens a step of prefill should take.
    pub chunk: usize,
    pub step_costs: StepCosts,
    /// Set if experts are read from disk as they are chosen.
    pub prefetcher: Option<Prefetcher>,
    /// Set if free memory is checked as a KV cache grows. Each sequence starts from a copy.
    pub growth: Option<CacheGrowth>,
}

/// How far the context of a loaded model could be raised.
#[derive(Clone, Copy, Debug)]
pub struct ContextRange {
    /// The longest context with which the model would still run in the memory that was free at load.
    pub reachable: usize,
    /// The longest context that the model declares.
    pub limit: usize,
}

impl Network {
    /// Rounds `length` down to whole blocks if the model decodes by block diffusion.
    pub fn whole_blocks(&self, length: usize) -> usize {
        length - self.spec.diffusion.map_or(0, |it| length % it.block)
    }

    pub fn check_vocabulary(&self, tokens: &[u32]) -> Result<(), Diagnostic> {
        let vocabulary = self.spec.vocabulary;
        let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) else { return Ok(()) };
        let message = format!("Token {token} is outside the model's vocabulary of {vocabulary}.");
        let hint = "Use ids below that size, and the tokenizer that belongs to these weights.";
        Err(Diagnostic::new(Code::InputInvalid, "tokens", message, hint))
    }

    /// About the bytes of an exported KV cache of so many `tokens`, with its snapshots.
    pub fn cache_bytes(&self, tokens: usize) -> u64 {
        [&self.weights.layers[..], self.weights.draft_layers()]
            .map(|it| state::bytes::<Cpu>(it, tokens, 0))
            .iter()
            .sum()
    }

    /// Whether a rewind may keep far fewer tokens than asked for, unless the sequence has a snapshot.
    pub fn needs_snapshots(&self) -> bool {
        state::needs_snapshots(&self.weights.layers)
    }
}
