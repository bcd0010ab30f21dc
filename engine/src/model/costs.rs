//! What a step of several tokens costs, in steps of one. It follows from the model as loaded, never from the clock.

use super::weights::{ExpertBytes, Weights};

/// Tokens in a step that checks a draft, the one before the draft included.
pub const WIDEST_DRAFT_STEP: usize = 16;
/// Copying the recurrent state.
const MARKING: f64 = 0.1;
/// Each of the first two tokens of a draft costs nearly a step, as they do not pay for unpacking the weights.
const FIRST_TOKENS: f64 = 0.8;
/// On CUDA, one pass over the weights takes up to this many tokens, and each of them adds little.
const TOKENS_IN_A_PASS: usize = 4;
const CUDA_TOKEN: f64 = 0.06;
const CUDA_PASS: f64 = 0.6;

#[derive(Clone, Copy)]
pub struct StepCosts {
    /// The arithmetic for each token after the first.
    token: f64,
    /// The least for the second and the third token.
    first_tokens: f64,
    /// For each pass after the first.
    pass: f64,
    /// The share of one token's reading that goes to experts, and the share of a layer's experts that it chooses.
    expert_share: f64,
    chosen_share: f64,
    recurrent: bool,
}

impl StepCosts {
    pub fn dense(token: f64) -> Self {
        Self { token, first_tokens: FIRST_TOKENS, pass: 0.0, expert_share: 0.0, chosen_share: 1.0, recurrent: false }
    }

    pub fn new(weights: &Weights, token: f64, experts_on_disk: bool) -> Self {
        let recurrent = weights.layers.iter().any(|layer| layer.attention().is_none());
        let mut costs = Self { recurrent, ..Self::dense(token) };
        let experts = ExpertBytes::of(&weights.layers);
        if experts.chosen > 0 {
            // Beside the disk, memory takes no time.
            let others = if experts_on_disk { 0 } else { weights.always_read_bytes() };
            costs.expert_share = experts.chosen as f64 / (experts.chosen + others) as f64;
            costs.chosen_share = experts.chosen as f64 / experts.all as f64;
        }
        costs
    }

    pub fn on_cuda(weights: &Weights) -> Self {
        Self { first_tokens: 0.0, pass: CUDA_PASS, ..Self::new(weights, CUDA_TOKEN, false) }
    }

    /// Tokens are taken to choose their experts independently. In real text they agree more, and cost less.
    pub fn step(&self, tokens: usize) -> f64 {
        let more_experts = (1.0 - (1.0 - self.chosen_share).powi(tokens as i32)) / self.chosen_share - 1.0;
        let (more, more_passes) = ((tokens - 1) as f64, ((tokens - 1) / TOKENS_IN_A_PASS) as f64);
        let arithmetic = f64::max(self.token * more, self.first_tokens * more.min(2.0));
        1.0 + self.expert_share * more_experts + arithmetic + self.pass * more_passes
    }

    /// What it adds that a draft fails with `probability`. Recurrent state then has to read the step's good tokens
    /// again, `reread` on average, in a step that has no draft.
    pub fn undoing(&self, probability: f64, reread: f64) -> f64 {
        if self.recurrent { MARKING + self.token * reread + probability / 2.0 } else { 0.0 }
    }
}
