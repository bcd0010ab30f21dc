//! What a reply's choices have in common: the rules, the random numbers, and the tokens so far.

use std::collections::HashSet;

use sconce_protocol::Sampling;

use crate::kernels::choice::{Draw, Rules};

/// `sampling`, with what transformers assumes for each setting that it leaves unset.
pub fn with_defaults(sampling: &Sampling) -> Sampling {
    let rules = Rules::new(sampling);
    let mut full = sampling.clone();
    full.temperature = Some(rules.temperature);
    full.top_k = Some(rules.top_k);
    full.top_p = Some(rules.top_p);
    full.min_p = Some(rules.min_p);
    full.repeat_penalty = Some(rules.repeat_penalty);
    full.xtc_probability = Some(rules.xtc_probability);
    full.xtc_threshold = Some(rules.xtc_threshold);
    full
}

pub struct Sampler {
    rules: Rules,
    random: fastrand::Rng,
    seeded: bool,
    /// The tokens that the repeat penalty applies to, in the order in which they first came.
    seen: Vec<u32>,
    in_seen: HashSet<u32>,
}

impl Sampler {
    /// `sampling` must have passed [`Sampling::check`].
    pub fn new(sampling: &Sampling) -> Self {
        let random = sampling.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let (rules, seeded) = (Rules::new(sampling), sampling.seed.is_some());
        Self { rules, random, seeded, seen: Vec::new(), in_seen: HashSet::new() }
    }

    /// Whether the same logits lead to the same tokens in every run.
    pub fn is_repeatable(&self) -> bool {
        self.seeded || self.rules.temperature == 0.0
    }

    /// Notes tokens that the model has read.
    pub fn observe(&mut self, tokens: &[u32]) {
        if self.rules.repeat_penalty != 1.0 {
            self.seen.extend(tokens.iter().filter(|&&token| self.in_seen.insert(token)));
        }
    }

    /// For the next token.
    pub fn draw(&mut self) -> Draw<'_> {
        let exclude_top = self.random.f32() < self.rules.xtc_probability;
        let point = self.random.f64();
        Draw { rules: self.rules, exclude_top, point, seen: &self.seen, forced: None, wants_odds: false }
    }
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
    fn a_token_is_penalized_once_however_often_it_came() {
        let mut sampler = sampler(1);
        sampler.observe(&[7, 7, 1]);
        sampler.observe(&[1, 3]);
        assert_eq!(sampler.draw().seen, [7, 1, 3]);
    }

    #[test]
    fn draws_follow_the_distribution_and_a_seed_repeats_them() {
        let logits = [0.5f32, 0.3, 0.2].map(f32::ln);
        let draws = |seed| {
            let mut sampler = sampler(seed);
            (0..20_000).map(|_| sampler.draw().choose(&logits).token).collect::<Vec<_>>()
        };
        for (id, expected) in [(0, 0.5), (1, 0.3), (2, 0.2)] {
            let share = draws(1).iter().filter(|&&drawn| drawn == id).count() as f64 / 20_000.0;
            assert!((share - expected).abs() < 0.015, "token {id} has a share of {share}");
        }
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }
}
