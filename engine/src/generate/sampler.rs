//! The sampler state of one reply: its settings, its random numbers, and the tokens that the penalties count.

use sconce_protocol::Sampling;

use super::penalties::PenaltyWindow;
use crate::backend::sampling::{SampleRequest, SamplingParams, TokenCounts};

pub struct Sampler {
    rules: SamplingParams,
    random: fastrand::Rng,
    seeded: bool,
    window: PenaltyWindow,
}

impl Sampler {
    /// `sampling` must have passed [`Sampling::check`].
    pub fn new(sampling: &Sampling) -> Self {
        let random = sampling.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let (rules, seeded) = (SamplingParams::new(sampling), sampling.seed.is_some());
        Self { rules, random, seeded, window: PenaltyWindow::new(sampling.penalty_window.unwrap_or(0)) }
    }

    /// Makes sure that `tokens` are never sampled.
    pub fn suppress(&mut self, tokens: &[u32]) {
        tokens.iter().for_each(|&token| self.window.suppress(token));
    }

    /// Whether the same logits lead to the same tokens in every run.
    pub fn is_repeatable(&self) -> bool {
        self.seeded || self.rules.temperature == 0.0
    }

    pub fn observe_prompt(&mut self, tokens: &[u32]) {
        if self.rules.has_penalties() {
            self.window.extend(tokens, false);
        }
    }

    pub fn observe_reply(&mut self, tokens: &[u32]) {
        if self.rules.has_penalties() {
            self.window.extend(tokens, true);
        }
    }

    /// The settings and random numbers for sampling the next token.
    pub fn next_request(&mut self) -> SampleRequest<'_> {
        draw(self.rules, &mut self.random, self.window.uses())
    }

    /// As [`Self::next_request`], with a view of the requests that will follow.
    pub fn next_requests(&mut self) -> Requests<'_> {
        let next = draw(self.rules, &mut self.random, self.window.uses());
        Requests { next, expected: &[], random: self.random.clone() }
    }
}

/// The request for the next token, and the random numbers of the tokens after it.
pub struct Requests<'a> {
    pub next: SampleRequest<'a>,
    /// The tokens, from the next one on, of text that a grammar leaves no choice about. They make a draft.
    pub expected: &'a [u32],
    random: fastrand::Rng,
}

impl<'a> Requests<'a> {
    /// The request for the token that comes `distance` tokens after the next one. Its penalties do not count the tokens
    /// in between, and it has no mask, so it serves only to guess.
    pub fn ahead(&self, distance: usize) -> SampleRequest<'a> {
        let mut random = self.random.clone();
        let mut request = self.next;
        for _ in 0..distance {
            request = draw(request.rules, &mut random, request.seen);
        }
        request
    }
}

fn draw<'a>(rules: SamplingParams, random: &mut fastrand::Rng, seen: &'a [TokenCounts]) -> SampleRequest<'a> {
    let exclude_top = random.f32() < rules.xtc_probability;
    SampleRequest { rules, exclude_top, point: random.f64(), seen, allowed: None, forced: None, wants_logprobs: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(seed: u64) -> Sampler {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.repeat_penalty, sampling.seed) = (Some(1.0), Some(2.0), Some(seed));
        Sampler::new(&sampling)
    }

    #[test]
    fn draws_follow_the_distribution_and_a_seed_repeats_them() {
        let logits = [0.5f32, 0.3, 0.2].map(f32::ln);
        let draws = |seed| {
            let mut sampler = sampler(seed);
            (0..20_000).map(|_| sampler.next_request().sample(&logits).token).collect::<Vec<_>>()
        };
        for (id, expected) in [(0, 0.5), (1, 0.3), (2, 0.2)] {
            let share = draws(1).iter().filter(|&&sampled| sampled == id).count() as f64 / 20_000.0;
            assert!((share - expected).abs() < 0.015, "token {id} has a share of {share}");
        }
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }
}
