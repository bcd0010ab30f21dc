//! Sampling on the host, which is also the reference for a back end that samples on its device.

use std::time::Instant;

use super::logits::{self, Scored};
use super::{Choice, Logprobs, SampleRequest, SamplingParams, TOP_LOGPROBS, TokenCounts};
use crate::backend::exponentiate;

impl SampleRequest<'_> {
    /// `logits` must be finite, and not empty.
    pub fn sample(&self, logits: &[f32]) -> Choice {
        let start = Instant::now();
        let token = self.forced.unwrap_or_else(|| self.sample_token(logits));
        let logprobs = self.wants_logprobs.then(|| Logprobs::of(token, logits));
        Choice { token, logprobs, host_time: start.elapsed() }
    }

    fn sample_token(&self, logits: &[f32]) -> u32 {
        let candidates = self.candidates(logits);
        let mut left = self.point * total(&candidates);
        let chosen = candidates.iter().find(|candidate| {
            left -= f64::from(candidate.score);
            left < 0.0
        });
        chosen.unwrap_or(&candidates[0]).id
    }

    /// The tokens that may be drawn, at least one, each scored by a positive weight.
    pub(super) fn candidates(&self, logits: &[f32]) -> Vec<Scored> {
        let SamplingParams { temperature, top_p, min_p, xtc_threshold, .. } = self.rules;
        let penalized = self.penalized(logits);
        let logits = penalized.as_deref().unwrap_or(logits);
        let top_k = self.rules.top_k_among(logits.len());

        let best = logits::top(logits, top_k.filter(|_| temperature > 0.0).unwrap_or(1));
        let highest = best[0].score;
        if temperature == 0.0 {
            return vec![Scored { score: 1.0, ..best[0] }];
        }
        let mut candidates = match top_k {
            Some(_) => best,
            None => (0..).zip(logits).map(|(id, &score)| Scored { id, score }).collect(),
        };
        let mut weights: Vec<f32> = candidates.iter().map(|it| (it.score - highest) / temperature).collect();
        exponentiate(&mut weights);
        candidates.iter_mut().zip(weights).for_each(|(candidate, weight)| candidate.score = weight);
        if top_p < 1.0 {
            keep_nucleus(&mut candidates, top_p);
        }
        // The best token weighs 1, so a weight is also a share of the best token's probability.
        candidates.retain(|candidate| candidate.score > 0.0 && candidate.score >= min_p);
        if self.exclude_top {
            exclude_top_choices(&mut candidates, xtc_threshold);
        }
        candidates
    }

    /// The logits after the penalties and the mask, or `None` if there are neither.
    pub(super) fn penalized(&self, logits: &[f32]) -> Option<Vec<f32>> {
        let mut logits = (!self.seen.is_empty() || self.allowed.is_some()).then(|| logits.to_vec())?;
        for used in self.seen {
            if let Some(logit) = logits.get_mut(used.token as usize) {
                *logit = self.rules.penalize(*logit, used);
            }
        }
        if let Some(allowed) = self.allowed {
            allowed.apply(&mut logits);
        }
        Some(logits)
    }
}

impl SamplingParams {
    fn penalize(&self, mut logit: f32, used: &TokenCounts) -> f32 {
        if used.suppressed {
            return f32::MIN;
        }
        if used.in_window > 0 {
            logit = if logit > 0.0 { logit / self.repeat_penalty } else { logit * self.repeat_penalty };
        }
        if used.in_reply > 0 {
            // A fused multiply-add rounds once, as the GPU's sampler does.
            logit -= (used.in_reply as f32).mul_add(self.frequency_penalty, self.presence_penalty);
        }
        logit.clamp(f32::MIN, f32::MAX)
    }
}

impl Logprobs {
    pub fn of(token: u32, logits: &[f32]) -> Self {
        let best = logits::top(logits, TOP_LOGPROBS);
        Self { logit: logits[token as usize], log_total: logits::log_sum_exp(logits, best[0].score), best }
    }
}

pub(super) fn total(candidates: &[Scored]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}

/// Keeps the fewest best candidates whose share of the weight reaches `top_p`.
fn keep_nucleus(candidates: &mut Vec<Scored>, top_p: f32) {
    let (total, top_p) = (total(candidates), f64::from(top_p));
    // Candidates this light could not together outweigh what the nucleus leaves out, so they are dropped before the
    // sort.
    let too_light = ((1.0 - top_p) * total / candidates.len() as f64 / 2.0) as f32;
    candidates.retain(|candidate| candidate.score >= too_light);
    candidates.sort_unstable_by(logits::best_first);
    let mut sum = 0.0;
    let last = candidates.iter().position(|candidate| {
        sum += f64::from(candidate.score);
        sum >= top_p * total
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

/// XTC: of the candidates with a probability of `threshold` or more, only the least likely stays.
fn exclude_top_choices(candidates: &mut Vec<Scored>, threshold: f32) {
    let floor = f64::from(threshold) * total(candidates);
    let is_top = |candidate: &Scored| f64::from(candidate.score) >= floor;
    let spared = candidates.iter().copied().filter(is_top).max_by(logits::best_first);
    candidates.retain(|candidate| !is_top(candidate) || Some(*candidate) == spared);
}
